"""Keeping the supervisor supplied while jobs are too short to wait for the controller between them."""

import time

_BRIEF = 0.05
_LONGEST_HOLD = 1.0
_STREAK, _STREAK_FOR_FOLLOWERS = 32, 8
_MOST = 64


class Lookahead:
    """A queued job cannot be overtaken by a retry that is not yet known of, so any failure ends it at once."""

    def __init__(self) -> None:
        self._streak = 0

    @property
    def depth(self) -> int:
        """How many jobs may wait there for room."""
        return min(self._streak, _MOST) if self._streak >= _STREAK else 0

    @property
    def followers(self) -> int:
        """How many may wait there for their parents."""
        return min(self._streak, _MOST) if self._streak >= _STREAK_FOR_FOLLOWERS else 0

    @staticmethod
    def held_until() -> float:
        """Behind a parent that proves slow, a job is better off with the controller, where it can be changed."""
        return time.time() + _LONGEST_HOLD

    def saw(self, has_succeeded: bool, duration: float = 0) -> None:
        self._streak = self._streak + 1 if has_succeeded and duration < _BRIEF else self._streak // 2 * has_succeeded
