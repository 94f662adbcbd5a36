"""A run's progress on standard error: plain lines, below which a terminal also gets a live view."""

import sys
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from mulligan.cli import terminal
from mulligan.engine.graph import JobNode
from mulligan.engine.observer import Observer
from mulligan.ledger.documents import describe_counts, describe_last_growth, describe_reasons
from mulligan.ledger.records import AttemptRecord, JobRecord
from mulligan.model.resources import format_duration
from mulligan.model.states import JobState

if TYPE_CHECKING:
    from mulligan.cli.views.live import LiveView

_MAX_SUCCESSES_LISTED = 100
_COUNTS_INTERVAL = 60.0


class MessagesOnly(Observer):
    """An observer that shows no progress, and prints only what has gone wrong outside the jobs."""

    def on_message(self, message: str) -> None:
        terminal.say(message)


class LineProgress(Observer):
    """An observer that prints a line when an attempt ends, and the counts of jobs about once a minute.

    In a large run, a success is printed only if it took a retry, and a growth is not.
    With a live view, the counts go there instead.
    """

    def __init__(self, run_name: str, job_count: int, live_view: "LiveView | None" = None) -> None:
        self._run_name = run_name
        self._lists_successes = job_count <= _MAX_SUCCESSES_LISTED
        self._live_view = live_view
        self._last_counts = ""
        self._last_counts_at = time.monotonic()

    def on_attempt_grown(self, job: JobRecord, attempt: AttemptRecord) -> None:
        if self._lists_successes:
            self.on_message(f"{job.name} {describe_last_growth(attempt)}")

    def on_attempt_ended(self, job: JobRecord, attempt: AttemptRecord) -> None:
        is_retry = attempt.number > 1
        if attempt.cause:
            outcome = f"{attempt.cause}: {attempt.evidence} -> {attempt.decision}"
            self.on_message(f"{job.name}, attempt {attempt.number}: {outcome}")
        elif self._lists_successes or is_retry:
            duration = format_duration((attempt.ended or 0) - (attempt.started or 0))
            which_attempt = f", on attempt {attempt.number}" if is_retry else ""
            self.on_message(f"{job.name} succeeded in {duration}{which_attempt}")

    def on_jobs_restarted(self, jobs: Sequence[JobRecord]) -> None:
        for line in describe_reasons(jobs):
            self.on_message(f"Running again {line}")

    def on_message(self, message: str) -> None:
        print_line = self._live_view.print_line if self._live_view else terminal.say
        print_line(f"{time.strftime('%H:%M:%S')} {message}")

    def on_information(self, message: str) -> None:
        self.on_message(message)

    def on_tick(self, counts: Counter[JobState], live: Collection[JobNode]) -> None:
        if self._live_view:
            self._live_view.redraw(counts, ((job.record, job.attempt) for job in live if job.attempt))
        elif time.monotonic() - self._last_counts_at > _COUNTS_INTERVAL:
            self._say_counts_if_changed(describe_counts(counts))

    def _say_counts_if_changed(self, counts: str) -> None:
        if counts != self._last_counts:
            self._last_counts = counts
            self._last_counts_at = time.monotonic()
            self.on_message(f"{self._run_name}: {counts}")


class NamedProgress(LineProgress):
    """A LineProgress that starts each line with its run's name, since several runs may share the stream."""

    def on_message(self, message: str) -> None:
        super().on_message(f"{self._run_name}: {message.removeprefix(f'{self._run_name}: ')}")


@contextmanager
def open_progress(run_name: str, job_count: int, quiet: bool) -> Iterator[Observer]:
    """Yield the observer that suits `--quiet` and standard error, and clear any live view afterwards."""
    if quiet:
        yield MessagesOnly()
    elif sys.stderr and sys.stderr.isatty():
        from mulligan.cli.views.live import LiveView  # rich is slow to import.

        with LiveView(run_name) as live_view:
            yield LineProgress(run_name, job_count, live_view)
    else:
        yield LineProgress(run_name, job_count)
