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
    """A JobFuture is running from its job's first start, through any retries. Until then `cancel` withdraws the job."""

    def __init__(self, name: str, conclude: Callable[[JobOutcome], T], on_cancel: Callable[[str], None]) -> None:
        """`conclude` turns the job's outcome into the future's result, or raises its exception."""
        super().__init__()
        self.name = name
        self._conclude = conclude
        self._on_cancel = on_cancel
        self._is_claimed = False
        self._claim_lock = threading.Lock()

    def cancel(self) -> bool:
        """Cancel the job unless it has been seen to start. If it has started unseen, it is stopped."""
        if not super().cancel():
            return False
        if self._claim():
            self._on_cancel(self.name)
        return True

    def mark_running(self) -> None:
        if self._claim() and self.cancelled():  # `cancel` is under way, and now leaves this step to its rival.
            self._on_cancel(self.name)

    def settle(self, outcome: JobOutcome | BaseException) -> None:
        """Give the future its result, or the error that keeps its job's outcome from being known."""
        self.mark_running()
        if self.cancelled():
            return
        try:
            if isinstance(outcome, BaseException):
                raise outcome
            result = self._conclude(outcome)
        except BaseException as error:
            self.set_exception(error)
        else:
            self.set_result(result)

    def _claim(self) -> bool:
        """Move on from pending, which must be done once, or `wait` misses a cancel. Return whether this call did."""
        with self._claim_lock:
            if self._is_claimed:
                return False
            self._is_claimed = True
            self.set_running_or_notify_cancel()
            return True
