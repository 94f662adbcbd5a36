"""Launches that may start only once others here have succeeded. To refuse one is always safe: it is sent again."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Generic, TypeVar

Held = TypeVar("Held")

_SUCCESSES_REMEMBERED = 4096  # A launch can arrive just after its parent has ended.


class Followers(Generic[Held]):
    def __init__(self) -> None:
        self._unended: set[str] = set()
        self._succeeded: dict[str, None] = {}
        self._held: dict[str, tuple[Held, set[str]]] = {}  # Each with the parents that it still waits for.
        self._behind: defaultdict[str, list[str]] = defaultdict(list)

    def admit(self, key: str, after: list[str], launch: Held) -> Iterator[tuple[str, Held | None]]:
        """This and `settle` yield the launches whose fate is now known, with None for one that must not start."""
        waits_for = {parent for parent in after if parent not in self._succeeded}
        if not waits_for <= self._unended:
            yield key, None
            return
        self._unended.add(key)
        for parent in waits_for:
            self._behind[parent].append(key)
        if waits_for:
            self._held[key] = launch, waits_for
        else:
            yield key, launch

    def held(self) -> list[tuple[str, Held]]:
        return [(key, launch) for key, (launch, _) in self._held.items()]

    def settle(self, key: str, has_succeeded: bool) -> Iterator[tuple[str, Held | None]]:
        if key not in self._unended:
            return
        if has_succeeded:
            self._succeeded[key] = None
            if len(self._succeeded) > _SUCCESSES_REMEMBERED:
                del self._succeeded[next(iter(self._succeeded))]
        if self._held.pop(key, None):
            yield key, None
        ended = [key]
        for parent in ended:  # Grows as it is walked.
            self._unended.discard(parent)
            for follower in filter(self._held.__contains__, self._behind.pop(parent, ())):
                launch, waits_for = self._held[follower]
                waits_for.discard(parent)
                if not (has_succeeded and waits_for):
                    del self._held[follower]
                    ended += [] if has_succeeded else [follower]
                    yield follower, launch if has_succeeded else None
