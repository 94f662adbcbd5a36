"""The future of a job in a background run, and the outcome that it gives."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from msgspec import Struct

from mulligan.api.runs import job_result
from mulligan.api.types import JobResult
from mulligan.ledger.documents import job_document
from mulligan.ledger.records import AttemptRecord, JobRecord
from mulligan.ledger.run_store import RunStore
from mulligan.ledger.why import explain_job
from mulligan.model.states import JobState

T = TypeVar("T")


class JobOutcome(Struct, frozen=True):
    """A JobOutcome describes a job for which nothing more will happen: it has succeeded, or it will not."""

    name: str
    state: JobState
    succeeded: bool  # A job that is stale and may not run again has not, whatever its state.
    last_attempt: AttemptRecord | None
    log: str | None  # The last attempt's.
    why: str  # What `mulligan why` prints. It is empty after a success.
    result: JobResult

    @classmethod
    def of(cls, store: RunStore, job: JobRecord) -> "JobOutcome":
        attempts = store.attempts(job)
        last = attempts[-1] if attempts else None
        log = store.layout.log(job, last) if last else None
        succeeded = job.state is JobState.SUCCEEDED and not job.stale
        why = "" if succeeded else str(explain_job(store, job))
        result = job_result(job_document(store, job, attempts))
        return cls(job.name, job.state, succeeded, last, log, why, result)


class JobFuture(Future[T]):
    """A JobFuture is running from its job's first start, through any retries. If it is cancelled, its job never ran."""

    def __init__(
        self,
        name: str,
        conclude: Callable[[JobOutcome], T],
        stop: Callable[[str], None],
        prevent_start: Callable[[], bool] | None,
        is_launched: bool,
    ) -> None:
        """`conclude` turns the job's outcome into the future's result, or raises its exception.

        `prevent_start` keeps a job that a backend already has from doing its work, or returns False if it is too late.
        """
        super().__init__()
        self.name = name
        self._conclude = conclude
        self._stop = stop
        self._prevent_start = prevent_start
        self._lock = threading.RLock()  # A finalizer may cancel the future in a thread that holds it.
        self._is_launched = is_launched
        self._is_pending = True
        self._is_withdrawn = False

    def cancel(self) -> bool:
        """Cancel the job, and return True, if it is certain never to run.

        Without `prevent_start`, that cannot be known of a job in a cluster's queue. It is stopped all the same, and the
        future gives its outcome.
        """
        with self._lock:
            if not self._is_pending:
                return self._is_withdrawn and super().cancel()
            self._is_withdrawn = not self._is_launched or bool(self._prevent_start and self._prevent_start())
            self._is_pending = not self._is_withdrawn
            is_withdrawn = self._is_withdrawn
        if is_withdrawn or not self._prevent_start:
            self._stop(self.name)
        if is_withdrawn:
            super().cancel()
            self.set_running_or_notify_cancel()  # Otherwise `wait` misses it.
        return is_withdrawn

    def admit_launch(self, reserve: Callable[[], bool], starts_at_once: bool) -> bool:
        """Return whether an attempt is launched: the future must not be cancelled, and `reserve` must find room."""
        with self._lock:
            if self._is_withdrawn or not reserve():
                return False
            self._is_launched = True
            if starts_at_once:
                self.mark_running()
            return True

    def mark_running(self) -> None:
        with self._lock:
            if self._is_pending:
                self._is_pending = False
                self.set_running_or_notify_cancel()

    def settle(self, outcome: JobOutcome | BaseException) -> None:
        """Give the future its result, or the error that keeps its job's outcome from being known."""
        self.mark_running()
        if self._is_withdrawn:
            return
        try:
            if isinstance(outcome, BaseException):
                raise outcome
            result = self._conclude(outcome)
        except BaseException as error:
            self.set_exception(error)
        else:
            self.set_result(result)
