"""`mulligan.attempts`, and the retry loop that the decorator, `Job` and Flyte share with it.

A `Retrier` decides what follows each exception. An `AttemptLoop` waits as it says, and yields an `Attempt`, whose
`with` block hands the next exception back to it.
"""

import logging
import os
import random
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager
from types import TracebackType
from typing import Any, Self, Unpack

from msgspec.structs import asdict, replace

from mulligan.api.diagnose import diagnose_exception
from mulligan.api.exceptions import GAVE_UP_NOTE, evidence_from_exception, is_interruption, retry_after, set_note
from mulligan.api.settings import DEFAULT_POOL, RetrySettings, merge_policy, read_ladder, read_settings, read_size
from mulligan.api.types import Count, Policy, PoolsByName, Resources, Steps
from mulligan.model.decisions import Action, Decision
from mulligan.model.evidence import Cause, Diagnosis, Evidence
from mulligan.model.pools import Pool
from mulligan.model.text import plural
from mulligan.policy.retry_state import give_up_instead

# It takes the exception, and the one that the caller was already handling.
EvidenceReader = Callable[[BaseException, BaseException | None], Evidence]

# The note on an exception lists this many of the first attempts, and this many of the last.
_FIRST_ATTEMPTS_SHOWN = 5
_LAST_ATTEMPTS_SHOWN = 20
_REPLAY_ADVICE = "Open or make that input inside the code that is retried, or read it into a file, a list or bytes."

_log = logging.getLogger("mulligan")
_random = random.SystemRandom()  # It leaves the program's own generator alone, so a seeded run stays repeatable.


class Retrier:
    """A Retrier follows one call through its attempts. It diagnoses each exception, asks the policy, and logs."""

    def __init__(
        self, name: str, settings: RetrySettings, read_evidence: EvidenceReader = evidence_from_exception
    ) -> None:
        self.state = settings.initial_state
        self.attempt_number = 1
        self.wait = 0.0  # The seconds to wait before the attempt with that number.
        self.last_diagnosis: Diagnosis | None = None
        # This is called before each retry. It rewinds the inputs, and describes one that cannot be rewound.
        self.restore_inputs: Callable[[], str | None] = lambda: None
        self._name = name
        self._rules = settings.rules
        self._read_evidence = read_evidence
        self._failure_lines: list[str] = []

    def handle_failure(self, error: BaseException, already_handling: BaseException | None) -> bool:
        """Record the current attempt's exception, and return whether another attempt follows.

        On giving up, the exception gets the history as a note, and is left for the caller to raise.
        """
        if is_interruption(error, already_handling):
            return False
        diagnosis, decision = self.diagnose_and_decide(error, already_handling)
        used_up_input = self.restore_inputs() if decision.action is Action.RETRY else None
        if used_up_input:
            decision = give_up_instead(decision, f"{used_up_input} cannot be replayed")
            diagnosis = replace(diagnosis, advice=_REPLAY_ADVICE)
        self.last_diagnosis = diagnosis
        self._log_failure(diagnosis, decision)
        if decision.action is Action.GIVE_UP:
            set_note(error, self._history_note(diagnosis))
            return False
        self.state = self.state.after(decision)
        self.attempt_number += 1
        self.wait = decision.wait
        return True

    def diagnose_and_decide(
        self, error: BaseException, already_handling: BaseException | None
    ) -> tuple[Diagnosis, Decision]:
        """Return the cause of an exception, and what the policy would do about it. Nothing is recorded."""
        diagnosis = diagnose_exception(error, self._read_evidence(error, already_handling), self._rules)
        has_pools = any(step.pool.name != DEFAULT_POOL for step in self.state.retry_policy.steps)
        decision = self.state.decide(
            diagnosis, now=time.time(), jitter=_random.random(), retry_after=retry_after(error), names_pool=has_pools
        )
        return diagnosis, decision

    def log_success(self) -> None:
        """Log a success, if it took more than one attempt."""
        if self.attempt_number > 1:
            _log.info("%s succeeded on attempt %d", self._name, self.attempt_number)

    def log_abandoned_retry(self) -> None:
        """Log a failure that was swallowed for the sake of a retry, when the loop ends without that retry."""
        assert self.last_diagnosis
        _log.error(
            "%s left its loop after attempt %d failed, so this was neither retried nor raised: %s. "
            "Put `break` or `return` inside `with attempt:`.",
            self._name,
            self.attempt_number - 1,
            self.last_diagnosis.evidence,
        )

    def _log_failure(self, diagnosis: Diagnosis, decision: Decision) -> None:
        """Log a failed attempt, and keep its line for the note on giving up."""
        line = f"attempt {self.attempt_number}: {diagnosis.cause}: {diagnosis.evidence} -> {decision.reason}"
        self._failure_lines.append(line)
        will_retry = decision.action is Action.RETRY
        fields = {
            "name": self._name,
            "attempt": self.attempt_number,
            "pool": self.state.placement.pool.name,
            "cause": diagnosis.cause,
            "wait": decision.wait if will_retry else None,
        }
        level = logging.WARNING if will_retry else logging.ERROR
        _log.log(level, "%s, %s", self._name, line, extra={"mulligan": fields})

    def _history_note(self, last_diagnosis: Diagnosis) -> str:
        """Return the note for the last exception: a line for each attempt, and then any specific advice."""
        from mulligan.diagnosis.classify import ADVICE_BY_CAUSE  # It is loaded only once something has failed.

        lines = self._failure_lines.copy()
        if len(lines) > _FIRST_ATTEMPTS_SHOWN + _LAST_ATTEMPTS_SHOWN:
            lines[_FIRST_ATTEMPTS_SHOWN:-_LAST_ATTEMPTS_SHOWN] = ["..."]
        # A cause's general advice is left out, since it speaks of jobs files.
        if last_diagnosis.advice and last_diagnosis.advice != ADVICE_BY_CAUSE[last_diagnosis.cause]:
            lines.append(last_diagnosis.advice)
        heading = f"{GAVE_UP_NOTE} on {self._name} after {plural(self.attempt_number, 'attempt')}:"
        return "\n  ".join([heading, *lines])


class Attempt:
    """An Attempt says where to run a block this time, and how large. mulligan makes it.

    `with attempt:` swallows an exception only if another attempt will follow.
    """

    number: int  # From 1.
    pool: str
    spot: bool
    resources: Resources
    last_cause: Cause | None

    def __init__(self, retrier: Retrier, /) -> None:
        placement = retrier.state.placement
        self.number = retrier.attempt_number
        self.pool = placement.pool.name
        self.spot = placement.pool.spot
        self.resources = Resources(**asdict(placement.resources))
        self.last_cause = retrier.last_diagnosis.cause if retrier.last_diagnosis else None
        self._retrier = retrier
        self._already_handling: BaseException | None = None
        self._will_retry: bool | None = None  # None until its `with` block has ended.

    def __repr__(self) -> str:
        return f"<Attempt {self.number} on {self.pool}>"

    def __enter__(self) -> Self:
        if self._will_retry is not None:
            raise RuntimeError("An attempt can be entered only once. Put all of its work under one `with attempt:`.")
        self._already_handling = sys.exception()
        return self

    def __exit__(self, error_class: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if error is None:
            self._retrier.log_success()
            self._will_retry = False
        else:
            self._will_retry = self._retrier.handle_failure(error, self._already_handling)
        return self._will_retry


class AttemptLoop:
    """An AttemptLoop yields a Retrier's attempts to `for` or `async for`, and waits before each.

    It reports a loop that is left while a retry is due. That is why it is not a generator: an async one does not
    learn at once that its loop was left.
    """

    def __init__(self, retrier: Retrier) -> None:
        self._retrier = retrier
        self._attempt: Attempt | None = None
        self._is_in_body = False

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Attempt:
        if not self._finish_attempt():
            raise StopIteration
        _waiter.sleep(self._retrier.wait)
        _waiter.sleep(_waiter.reserve_launch(self._retrier.state.placement.pool))
        return self._start_attempt()

    async def __anext__(self) -> Attempt:
        if not self._finish_attempt():
            raise StopAsyncIteration
        await _waiter.async_sleep(self._retrier.wait)
        await _waiter.async_sleep(_waiter.reserve_launch(self._retrier.state.placement.pool))
        return self._start_attempt()

    def __del__(self) -> None:
        if self._is_in_body and self._attempt and self._attempt._will_retry:
            self._retrier.log_abandoned_retry()

    def close(self) -> None:
        """Leave the loop on purpose, so that a retry that is still due is not reported as the user's mistake."""
        self._is_in_body = False

    def _finish_attempt(self) -> bool:
        """Note that the loop's body has ended, and return whether there is an attempt to come."""
        self._is_in_body = False
        if self._attempt is None:
            return True
        if self._attempt._will_retry is None:
            raise RuntimeError("The loop did not enter its attempt, so nothing can be retried. Add `with attempt:`.")
        return self._attempt._will_retry

    def _start_attempt(self) -> Attempt:
        self._attempt = Attempt(self._retrier)
        self._is_in_body = True
        return self._attempt


class Attempts:
    """Attempts is what `mulligan.attempts` returns. Each loop over it starts afresh, with whole budgets."""

    def __init__(self, name: str, settings: RetrySettings) -> None:
        self._name = name
        self._settings = settings

    def __iter__(self) -> Iterator[Attempt]:
        return AttemptLoop(Retrier(self._name, self._settings))

    def __aiter__(self) -> AsyncIterator[Attempt]:
        return AttemptLoop(Retrier(self._name, self._settings))


def attempts(
    policy: Count | Policy | None = None,
    /,
    *,
    name: str | None = None,
    ladder: Steps | None = None,
    pools: PoolsByName | None = None,
    resources: Mapping[str, Any] | Resources | None = None,
    **keywords: Unpack[Policy],
) -> Attempts:
    """Retry a block: `for attempt in mulligan.attempts(): with attempt: ...`, or the same with `async for`.

    `ladder`, `pools` and `resources` are as in a jobs file. Each attempt says where to run, and how large.
    """
    settings = read_settings(merge_policy(policy, keywords), read_ladder(ladder, pools), read_size(resources))
    if not name:
        caller = sys._getframe(1).f_code
        name = os.path.basename(caller.co_filename) if caller.co_name == "<module>" else caller.co_qualname
    return Attempts(name, settings)


class _Waiter:
    """The _Waiter does all of a process's waiting between attempts, so that `no_waits` can switch it off."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open_suspensions = 0
        self._next_launch_by_pool: dict[str, float] = {}

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Skip every wait, in every thread, until the block ends."""
        with self._lock:
            self._open_suspensions += 1
        try:
            yield
        finally:
            with self._lock:
                self._open_suspensions -= 1

    def sleep(self, seconds: float) -> None:
        if seconds > 0 and not self._open_suspensions:
            time.sleep(seconds)

    async def async_sleep(self, seconds: float) -> None:
        """Wait without blocking. Yield to the event loop even for no time, so that retries can be cancelled."""
        import asyncio  # It is slow to import, and a program that gets here has imported it already.

        await asyncio.sleep(0 if self._open_suspensions else seconds)

    def reserve_launch(self, pool: Pool) -> float:
        """Reserve the next launch that the pool's `launch_interval` allows, and return the seconds until then."""
        if not pool.launch_interval or self._open_suspensions:
            return 0
        with self._lock:
            now = time.monotonic()
            launch_time = max(now, self._next_launch_by_pool.get(pool.name, now))
            self._next_launch_by_pool[pool.name] = launch_time + pool.launch_interval
        return launch_time - now


_waiter = _Waiter()


@contextmanager
def no_waits() -> Iterator[None]:
    """Make every retry immediate, in every thread, until the block ends. It is for tests, and changes no decision."""
    with _waiter.suspended():
        yield
