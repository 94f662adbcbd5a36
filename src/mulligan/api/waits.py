"""Every wait of the in-process API passes through here."""

import time
from _thread import allocate_lock
from collections.abc import Iterator
from contextlib import contextmanager

_lock = allocate_lock()
_suspensions: list[None] = []
_next_launch: dict[str, float] = {}


@contextmanager
def no_waits() -> Iterator[None]:
    """For tests: retry at once, in every thread. The decisions stay the same."""
    _suspensions.append(None)
    try:
        yield
    finally:
        _suspensions.pop()


def sleep(seconds: float) -> None:
    if seconds > 0 and not _suspensions:
        time.sleep(seconds)


async def async_sleep(seconds: float) -> None:
    """It yields even for no time, so that a loop of retries can be cancelled."""
    import asyncio

    await asyncio.sleep(0 if _suspensions else seconds)


def turn(pool: str, interval: float | None) -> float:
    """Take the pool's next launch, and say how long it is until then."""
    if not interval or _suspensions:
        return 0
    with _lock:
        now = time.monotonic()
        launch = max(now, _next_launch.get(pool, now))
        _next_launch[pool] = launch + interval
    return launch - now
