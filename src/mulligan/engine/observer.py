"""The events that a controller reports to whoever is watching."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

from msgspec.structs import replace

from mulligan.engine.graph import JobNode
from mulligan.ledger.records import AttemptRecord, JobRecord
from mulligan.model.states import ENDED, JobState


class Observer:
    """An Observer hears of each event once that is in the ledger. This one ignores them all, so override what matters.

    It is called in the controller's thread. The records are the controller's own, so copy what must be kept.
    """

    def admit_launch(self, job: JobRecord, backend: str, reserve: Callable[[], bool]) -> bool:
        """Return whether an attempt is launched now, for which `reserve` must find room. This precedes the commit."""
        return reserve()

    def on_attempt_started(self, job: JobRecord, attempt: AttemptRecord) -> None:
        """Handle the start of an attempt. A controller also reports those that it adopts while they run."""

    def on_attempt_grown(self, job: JobRecord, attempt: AttemptRecord) -> None:
        """Handle a running attempt whose limits have been raised, as the last item of its `grown` says."""

    def on_attempt_ended(self, job: JobRecord, attempt: AttemptRecord) -> None:
        """Handle the end of an attempt, which has its cause and its decision by now."""

    def on_job_finished(self, job: JobRecord) -> None:
        """Handle a job for which nothing more will happen unless somebody acts.

        Every job gets this event, even one that had ended before this controller began, or that never had an attempt.
        A job that has succeeded, failed, been cancelled or been blocked gets it as soon as its hooks have run. One that
        is held or stale, or that waits for such a job, gets it when nothing else in the run can move. A job that is
        later run again gets another.
        """

    def on_jobs_restarted(self, jobs: Sequence[JobRecord]) -> None:
        """Handle jobs that had ended, and that now run again. Each one's `stale` says why."""

    def on_message(self, message: str) -> None:
        """Handle a sentence for the user that is about no single attempt, such as that a service cannot be reached."""

    def on_information(self, message: str) -> None:
        """Handle a sentence for the user that tells of nothing wrong, and that a quiet run leaves out."""

    def on_tick(self, counts: Counter[JobState], live: Collection[JobNode]) -> None:
        """Handle the passing of time. It is called after each step, and several times a second."""


class PendingEvents:
    """PendingEvents holds a step's events until its transaction has committed, so that none tells of a lost change."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.admit_launch = observer.admit_launch
        self._calls: list[Callable[[], None]] = []
        self._reported_ends: dict[int, tuple[JobState, int]] = {}  # By job: its state, and its count of attempts.

    def attempt_started(self, job: JobRecord, attempt: AttemptRecord) -> None:
        self._calls.append(lambda: self._observer.on_attempt_started(job, attempt))

    def attempt_grown(self, job: JobRecord, attempt: AttemptRecord) -> None:
        as_grown = replace(attempt)  # It may grow again in the same step.
        self._calls.append(lambda: self._observer.on_attempt_grown(job, as_grown))

    def attempt_ended(self, job: JobRecord, attempt: AttemptRecord) -> None:
        self._calls.append(lambda: self._observer.on_attempt_ended(job, attempt))

    def jobs_restarted(self, jobs: Iterable[JobRecord]) -> None:
        as_found = [replace(job) for job in jobs]  # A launch in the same step would clear `stale`.
        self._calls.append(lambda: self._observer.on_jobs_restarted(as_found))

    def message(self, text: str) -> None:
        self._calls.append(lambda: self._observer.on_message(text))

    def inform(self, text: str) -> None:
        self._calls.append(lambda: self._observer.on_information(text))

    def forget_undone_ends(self, nodes: Iterable[JobNode]) -> None:
        """Forget the ends of jobs that are to run again, since one may end in the same way without a new attempt."""
        for node in nodes if self._reported_ends else ():
            end = self._reported_ends.get(node.record.id)
            if end and end[0] in ENDED and node.record.state not in ENDED:
                del self._reported_ends[node.record.id]

    def deliver(self, finished: Iterable[JobRecord]) -> None:
        """Send the pending events, and then one for each finished job whose end has not been reported.

        A reload of the run finds every finished job again, so the ends that were reported are remembered.
        """
        for call in self._calls:
            call()
        self._calls.clear()
        for job in finished:
            end = job.state, job.attempts
            if self._reported_ends.get(job.id) != end:
                self._reported_ends[job.id] = end
                self._observer.on_job_finished(job)
