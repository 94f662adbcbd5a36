"""An open run that is driven on a thread. The Executor and the plugins for other tools are built on it.

    with BackgroundRun({"pools": {"cluster": {"backend": "slurm"}}}, name="nightly") as run:
        outcome = run.submit("align/1", {"run": "./align.sh 1"}, group="align").result()
        print(outcome.succeeded, outcome.why)

Only the controller's thread touches the ledger. Other threads leave requests, which it carries out together between two
steps. Futures are settled on a second thread, so that a slow callback never holds the run up.
"""

import json
import os
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, Self, TypeVar, overload

from msgspec import Struct

from mulligan.api.job_futures import JobFuture, JobOutcome
from mulligan.api.logging_observer import LoggingObserver
from mulligan.api.runs import check_name
from mulligan.engine import operations
from mulligan.engine.client import read_job
from mulligan.engine.controller import Mode
from mulligan.engine.graph import JobNode
from mulligan.engine.open_run import Caller, OpenRun
from mulligan.ledger.ledger import STATE_DIRECTORY
from mulligan.ledger.records import AttemptRecord, JobRecord
from mulligan.model.errors import InputError, MulliganError
from mulligan.model.jobs import Job, PlanSource
from mulligan.model.states import ENDED, LIVE, JobState, RunState, Stop
from mulligan.model.text import plural
from mulligan.spec.nodes import as_written

T = TypeVar("T")

Settings = Mapping[str, Any] | str | os.PathLike[str]


class RunClosedError(MulliganError):
    """The run is no longer driven, so it takes no jobs, and the end of those that it had will not be heard of."""


class _Submission(Struct, frozen=True):
    """A job that has been asked for, and is not yet in the ledger."""

    job: Job
    keys: Mapping[str, Any]
    again: bool
    future: JobFuture[Any]


class BackgroundRun:
    """A BackgroundRun takes jobs from any thread, and gives a future for each.

    A run with a `name` is continued by the next program that opens it. That run then holds only the jobs which the new
    program asks for: one that has succeeded is not run again, a live one is adopted, and any other gets fresh budgets.
    Live jobs that nobody has asked for by `close` are cancelled.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        name: str | None = None,
        label: str = "jobs",
        state: str | os.PathLike[str] | None = None,
        slots: int | None = None,
        fresh: bool = False,
        on_message: Callable[[str], None] | None = None,
    ) -> None:
        """Open the run, or raise why it cannot be opened.

        `settings` has the top-level keys of a jobs file without `jobs`, or is the path of such a file. Without a `name`
        the run is a new one, which is listed under `label`. With `fresh`, a new run replaces the last of its name.
        Warnings go to `on_message`, or else to the log.
        """
        check_name(name)
        source = _source_of(settings or {}, name or label)
        chosen = os.path.abspath(state or os.environ.get("MULLIGAN_STATE") or STATE_DIRECTORY)
        self._observer = _Observer(self, on_message)
        open_run = partial(OpenRun.open, fresh=fresh) if name else OpenRun.start
        self._open = partial(open_run, source, chosen, Caller(observer=self._observer), slots=slots)

        self._lock = threading.RLock()  # It guards the next six.
        self._futures: dict[str, JobFuture[Any]] = {}  # By name, until the job has finished.
        self._submissions: list[_Submission] = []
        self._cancellations: set[str] = set()
        self._open_batches = 0
        self._is_closing = False
        self._error: BaseException | None = None  # Why the controller has left.

        # These belong to the controller's thread.
        self._asked: set[str] = set()
        self._awaited: dict[str, JobFuture[Any]] = {}  # The futures whose jobs are in the ledger.
        self._known: list[str] = []  # The jobs just asked for that the run already had, which may get no event.
        self._has_stopped_serving = False

        self._notices = SimpleQueue[Callable[[], None] | None]()
        self._notifier = threading.Thread(target=self._notify, name="mulligan-futures", daemon=True)
        opened = Future[None]()
        threading.Thread(target=self._control, args=[opened], name="mulligan-controller", daemon=True).start()
        opened.result()
        self._notifier.start()
        self.plan = self._run.plan
        self.directory = self._run.store.layout.directory  # The run's own, which `mulligan clean` removes with it.
        self.command = self._run.store.command  # It gives the command line that applies a verb to this run.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            self.detach()
        else:
            self.close()

    @overload
    def submit(
        self, name: str, keys: Mapping[str, Any], group: str | None = None, *, again: bool = False
    ) -> JobFuture[JobOutcome]: ...

    @overload
    def submit(
        self,
        name: str,
        keys: Mapping[str, Any],
        group: str | None = None,
        *,
        again: bool = False,
        conclude: Callable[[JobOutcome], T],
    ) -> JobFuture[T]: ...

    def submit(
        self,
        name: str,
        keys: Mapping[str, Any],
        group: str | None = None,
        *,
        again: bool = False,
        conclude: Callable[[JobOutcome], Any] = lambda outcome: outcome,
    ) -> JobFuture[Any]:
        """Ask for a job with these keys of the jobs file. Keys that are wrong raise InputError at once.

        The future gives a JobOutcome, also if the job gives up, or else what `conclude` makes of that. It raises if the
        run refuses the job or loses its controller. New keys for a known name count as an edit. With `again`, a job
        that has already succeeded runs again, and a live one is still adopted.
        """
        job, keys = read_job(self.plan, name, as_written(keys, name), group)
        future = JobFuture(name, conclude, self.cancel)
        with self._lock:
            if self._error or self._is_closing:
                raise RunClosedError(str(self._error or f'"{self.plan.name}" is closed, so it takes no more jobs.'))
            if name in self._futures and not self._futures[name].cancelled():
                raise InputError(f'"{name}" has already been asked for, and has not finished.')
            self._futures[name] = future
            self._cancellations.discard(name)
            self._submissions.append(_Submission(job, keys, again, future))
        self._wake()
        return future

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Add the jobs that are submitted within the block in one transaction, so that Slurm gets them as an array."""
        with self._lock:
            self._open_batches += 1
        try:
            yield
        finally:
            with self._lock:
                self._open_batches -= 1
            self._wake()

    def cancel(self, name: str) -> None:
        """Stop a job, even if it is running. Its future is settled once it has stopped."""
        with self._lock:
            self._cancellations.add(name)
        self._wake()

    def close(self, *, cancel: bool = False, wait: bool = True) -> None:
        """Take no more jobs, and end the run once they have all finished. With `cancel`, stop them all first."""
        with self._lock:
            self._is_closing = True
            if cancel:
                self._cancellations.update(self._futures)
        self._wake()
        if wait:
            self._join()

    def detach(self) -> None:
        """Leave as Ctrl-C would: local attempts are stopped, others run on, and unfinished futures raise."""
        with self._lock:
            self._is_closing = True
        self._observer.must_interrupt = True
        self._run.wake()
        self._join()

    def _wake(self) -> None:
        if not self._open_batches:
            self._run.wake()

    def _join(self) -> None:
        if threading.current_thread() is not self._notifier:
            self._notifier.join()

    def _notify(self) -> None:
        for notice in iter(self._notices.get, None):
            notice()
            del notice  # It would keep the last future and its result alive.

    # All that follows runs in the controller's thread.

    def _control(self, opened: Future[None]) -> None:
        """Open the run and drive it. However that ends, no future is left waiting."""
        error: BaseException
        try:
            with self._open() as self._run, self._run.client() as self._client:
                self._take_over()
                opened.set_result(None)
                self._run.drive(Mode.SERVE, self._observer)
                how = "was cancelled" if self._run.store.run().cancelled else "is no longer driven"
                error = RunClosedError(f'"{self._run.plan.name}" {how}.')
        except BaseException as failure:
            if not opened.done():
                opened.set_exception(failure)
                return
            error = RunClosedError(f'The controller of "{self._run.plan.name}" has stopped: {failure}')
            error.__cause__ = failure
            self._observer.on_message(str(error))
        with self._lock:
            self._error = error
            for future in self._futures.values():
                self._notices.put(partial(future.settle, error))
            self._futures.clear()
        self._notices.put(None)

    def _take_over(self) -> None:
        """Reopen a run that had ended, with only its live jobs, so that none starts which is no longer wanted."""
        store = self._client.store
        with store.transaction():
            if self._run.plan.jobs:
                raise InputError("These are settings, so they cannot have jobs of their own. Remove `jobs`.")
            record = store.run()
            record.state = RunState.RUNNING
            record.ended = None
            record.cancelled = False
            store.save_run(record)
            self._client.remove_jobs([job for job in store.jobs() if not (job.removed or job.state in LIVE)])

    def _serve(self) -> None:
        """Carry out the requests that other threads have left, in one transaction."""
        store = self._client.store
        while self._known:
            record = store.job(self._known.pop())
            if record and record.state in ENDED:
                self._finish(record)
            elif record and record.state is JobState.RUNNING:
                self._start(record)
        with self._lock:
            if self._open_batches:
                return
            submissions, self._submissions = self._submissions, []
            cancellations, self._cancellations = self._cancellations, set()
            is_last = self._is_closing and not self._has_stopped_serving
        if not (submissions or cancellations or is_last):
            return
        with store.transaction():
            postponed = [submission for submission in submissions if not self._put(submission)]
            if records := [record for record in map(store.job, cancellations) if record]:
                operations.cancel_jobs(store, records, None)
            if is_last and not postponed:
                self._drop_unasked_jobs()
        with self._lock:
            self._submissions[:0] = postponed
            self._cancellations |= cancellations & {submission.job.name for submission in postponed}
        if is_last and not postponed:
            self._has_stopped_serving = True
            self._run.stop_serving()

    def _put(self, submission: _Submission) -> bool:
        """Put a job in the ledger. Return False if that must wait, since an earlier cancel is still stopping it."""
        store = self._client.store
        name = submission.job.name
        known = store.job(name)
        if known and known.state in LIVE and store.attempts(known)[-1].stop is Stop.CANCEL:
            return False
        self._awaited[name] = submission.future
        try:
            _, is_new = self._client.put_job(submission.job, submission.keys, submission.again)
        except InputError as error:
            self._settle(name, error)
            return True
        self._asked.add(name)
        if not is_new:
            self._known.append(name)
        return True

    def _drop_unasked_jobs(self) -> None:
        """Cancel and remove what an earlier program left live, and this one has not asked for."""
        store = self._client.store
        unasked = [job for job in store.jobs() if not job.removed and job.name not in self._asked]
        if unasked and (cancelled := operations.cancel_jobs(store, unasked, None)):
            count = plural(len(cancelled), "job")
            self._observer.on_message(f'Cancelled {count} of "{store.name}" that only an earlier program asked for.')
        self._client.remove_jobs(unasked)

    def _start(self, job: JobRecord) -> None:
        if future := self._awaited.get(job.name):
            future.mark_running()

    def _finish(self, job: JobRecord) -> None:
        if job.name in self._awaited:
            self._settle(job.name, JobOutcome.of(self._client.store, job))

    def _settle(self, name: str, outcome: JobOutcome | BaseException) -> None:
        future = self._awaited.pop(name)
        with self._lock:
            if self._futures.get(name) is future:
                del self._futures[name]
        self._notices.put(partial(future.settle, outcome))


class _Observer(LoggingObserver):
    """An observer that passes the controller's events on to its BackgroundRun, and logs them."""

    def __init__(self, run: BackgroundRun, on_message: Callable[[str], None] | None) -> None:
        self._run = run
        self._on_message = on_message or super().on_message
        self._has_interrupted = False
        self.must_interrupt = False

    def on_attempt_started(self, job: JobRecord, attempt: AttemptRecord) -> None:
        self._run._start(job)

    def on_job_finished(self, job: JobRecord) -> None:
        self._run._finish(job)

    def on_message(self, message: str) -> None:
        self._on_message(message)

    def on_tick(self, counts: Counter[JobState], live: Collection[JobNode]) -> None:
        if not self.must_interrupt:
            self._run._serve()
        elif not self._has_interrupted:
            self._has_interrupted = True
            self._run._run.interrupt()


def _source_of(settings: Settings, name: str) -> PlanSource:
    if isinstance(settings, Mapping):
        document = json.dumps(as_written(settings, "the settings"))
        return PlanSource(os.getcwd(), document=document, name=name, accepts_jobs=True)
    return PlanSource(os.getcwd(), file=os.fspath(settings), name=name, accepts_jobs=True)
