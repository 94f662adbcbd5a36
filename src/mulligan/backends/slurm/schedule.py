"""When to ask Slurm about jobs."""

import time
from collections.abc import Sized
from math import inf

from mulligan.backends.slurm.commands import SlurmCommandError

# How long after a job's end accounting and the shared disk may take to show it.
USUAL_LAG = 5.0
MAX_LAG = 60.0
RECOVERY_NOTICE = "Slurm answers again."

_MIN_POLL_INTERVAL = 1.0
_MAX_POLL_INTERVAL = 30.0
_MAX_BUSY_POLL_INTERVAL = 10.0  # While jobs keep ending.
# The interval grows by a second for each of these.
_JOBS_PER_SECOND_OF_INTERVAL = 200  # A poll costs Slurm in proportion to the jobs that it lists.
_AGE_PER_SECOND_OF_INTERVAL = 60
_QUIET_PER_SECOND_OF_INTERVAL = 8
_POLLS_BEFORE_SLURM_FORGETS = 3
_FOLLOW_UP_INTERVAL = 0.5
_MAX_FOLLOW_UP_TIME = 3.0
_MAX_BACKOFF_DOUBLINGS = 10


def outage_notice(error: SlurmCommandError) -> str:
    return f"Slurm does not answer, which costs no job anything: {error.last_line}"


class PollSchedule:
    """A PollSchedule says when to ask Slurm next. A cluster's administrators count the requests.

    Polls slow down while nothing happens, as the controller ages, with more jobs, and while Slurm fails. A follow-up is
    a quick extra poll, for a job that has just ended or been cancelled.
    """

    def __init__(self, live_attempts: Sized) -> None:
        self._live_attempts = live_attempts
        self._created_at = time.monotonic()
        self._last_news_at = self._created_at
        self._due_at = inf
        self._backoff_until = -inf
        self._follow_up_until = -inf
        self._min_interval = 0.0
        self._max_interval = _MAX_POLL_INTERVAL
        self._failure_count = 0
        self._is_poll_requested = False
        self._is_following_up = False

    def raise_min_interval(self, seconds: float) -> None:
        """Keep routine polls at least this far apart from now on."""
        self._min_interval = max(self._min_interval, seconds)

    def keep_ahead_of(self, min_job_age: float) -> None:
        """Poll often enough from now on to see a job that has ended before slurmctld forgets it."""
        self._max_interval = min(self._max_interval, min_job_age / _POLLS_BEFORE_SLURM_FORGETS)

    def poll_now(self) -> None:
        """Make a poll due at once, or as soon as a backoff is over."""
        self._due_at = -inf
        self._is_poll_requested = not self.is_backing_off()

    def follow_up(self) -> None:
        """Have a poll fairly soon, and in any case before the controller leaves."""
        self._is_following_up = not self.is_backing_off()
        self._due_at = min(self._due_at, time.monotonic() + self._routine_interval(time.monotonic()) / 2)

    def is_poll_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def is_backing_off(self) -> bool:
        """Return whether Slurm is being left alone after a failure."""
        return time.monotonic() < self._backoff_until

    def seconds_until_due(self) -> float:
        return max(self._due_at, self._backoff_until) - time.monotonic()

    def has_urgent_poll(self) -> bool:
        """Return whether the next poll is one that a controller should stay for, even under `--once`."""
        return self._is_poll_requested or self._is_following_up

    def on_poll(self, has_news: bool, expects_news: bool, is_queue_empty: bool) -> None:
        """Set the time of the next poll, after one that worked.

        Some job of a busy array has always just ended, so follow-ups go on for only a short time after a requested
        poll, unless nothing else is in the queue.
        """
        now = time.monotonic()
        if has_news:
            self._last_news_at = now
        if self._is_poll_requested:
            self._follow_up_until = now + _MAX_FOLLOW_UP_TIME
        self._is_poll_requested = False
        may_follow_up = (is_queue_empty or now < self._follow_up_until) and self._min_interval <= _MAX_FOLLOW_UP_TIME
        self._is_following_up = expects_news and may_follow_up
        if self._is_following_up:
            self._due_at = now + max(_FOLLOW_UP_INTERVAL, self._min_interval)
        else:
            self._due_at = now + self._routine_interval(now)

    def on_submit(self) -> None:
        """Bring the next poll forward, since a job that was just submitted may soon have news."""
        now = time.monotonic()
        self._last_news_at = now
        self._due_at = min(self._due_at, now + self._routine_interval(now))

    def on_failure(self) -> bool:
        """Back off after a command has failed, and return whether this is the start of an outage."""
        backoff = _MIN_POLL_INTERVAL * 2 ** min(self._failure_count, _MAX_BACKOFF_DOUBLINGS)
        self._backoff_until = time.monotonic() + min(backoff, _MAX_POLL_INTERVAL)
        self._failure_count += 1
        self._due_at = -inf
        self._is_poll_requested = False
        self._is_following_up = False
        return self._failure_count == 1

    def on_success(self) -> bool:
        """Note that Slurm answers, and return whether that ends an outage."""
        was_failing = self._failure_count > 0
        self._failure_count = 0
        return was_failing

    def _routine_interval(self, now: float) -> float:
        """Return the seconds between two routine polls."""
        for_age = (now - self._created_at) / _AGE_PER_SECOND_OF_INTERVAL
        for_load = len(self._live_attempts) / _JOBS_PER_SECOND_OF_INTERVAL
        for_quiet = (now - self._last_news_at) / _QUIET_PER_SECOND_OF_INTERVAL
        while_busy = min(max(for_age, for_load), _MAX_BUSY_POLL_INTERVAL)
        interval = min(max(while_busy, for_quiet), self._max_interval)
        return max(_MIN_POLL_INTERVAL, self._min_interval, interval)
