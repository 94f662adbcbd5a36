"""What other threads ask of a background run, until its controller's thread takes that up."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor
from typing import Any

from msgspec import Struct, field

from mulligan.api.job_futures import JobFuture, JobOutcome
from mulligan.model.errors import MulliganError
from mulligan.model.jobs import Job

Again = bool | Callable[[JobOutcome], bool]


class RunClosedError(MulliganError, BrokenExecutor):
    """The run is no longer driven, so it takes no jobs, and the end of those that it had will not be heard of."""


class Submission(Struct, frozen=True):
    """A job that has been asked for, and is not yet in the ledger."""

    job: Job
    keys: Mapping[str, Any]
    again: Again
    future: JobFuture[Any]


class Requests(Struct):
    """Requests holds all that the threads of a background run share. Hold its lock to use it."""

    lock: "threading.RLock" = field(default_factory=threading.RLock)  # A finalizer may run in a thread that holds it.
    futures: dict[str, JobFuture[Any]] = {}  # By name, until the job has finished.
    submissions: list[Submission] = []
    cancellations: set[str] = set()
    barriers: list[threading.Event] = []  # Each is set once the controller has acted on the requests before it.
    inherited: frozenset[str] = frozenset()  # The jobs that an earlier program left live.
    held_groups: set[str] = set()
    open_batches: int = 0  # While there are any, no request is taken up.
    is_closing: bool = False
    is_complete: bool = True  # The program asked for all of its jobs before it closed the run.
    must_interrupt: bool = False
    must_leave: bool = False
    error: RunClosedError | None = None  # Why the controller has left.
