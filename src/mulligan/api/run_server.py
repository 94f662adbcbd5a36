"""The half of a background run that is in its controller's thread, and so is the only one to touch the ledger."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from math import inf
from typing import Any

from msgspec.structs import replace

from mulligan.api.job_futures import JobFuture, JobOutcome
from mulligan.api.job_requests import Requests, RunClosedError, Submission
from mulligan.api.logging_observer import LoggingObserver
from mulligan.api.replays import Replays
from mulligan.engine import operations
from mulligan.engine.bundle_snapshots import bundle_store, take_snapshots
from mulligan.engine.client import RunClient
from mulligan.engine.controller import Mode
from mulligan.engine.graph import JobNode
from mulligan.engine.open_run import OpenRun
from mulligan.ledger.records import AttemptRecord, JobRecord
from mulligan.model.errors import InputError
from mulligan.model.jobs import Bundle, Job
from mulligan.model.states import ENDED, LIVE, JobState, RunState, Stop
from mulligan.model.text import plural


class _Leave(Exception):  # noqa: N818
    """It ends the controller and leaves every attempt running. An interrupt would stop the local ones."""


class RunServer(LoggingObserver):
    """A RunServer carries out requests between the controller's steps, and passes each job's events to its future."""

    def __init__(
        self,
        run: OpenRun,
        client: RunClient,
        requests: Requests,
        notify: Callable[[Callable[[], None]], None],
        patience: float,
    ) -> None:
        """`notify` runs a function on the thread that settles futures."""
        self._run = run
        self._client = client
        self._store = client.store
        self._requests = requests
        self._notify = notify
        self._patience = patience
        self._replays = Replays(client)

        self._awaited: dict[str, JobFuture[Any]] = {}  # The futures whose jobs are in the ledger.
        self._known: list[str] = []  # The jobs just asked for that the run already had, which may get no event.
        self._inherited: set[str] = set()  # The jobs that were live at the start, and have not been asked for.
        self._new_and_waiting: set[str] = set()
        self._last_asked_at = inf
        self._bundles: set[Bundle] = set()
        self._barriers: list[threading.Event] = []  # Those that wait only for the next step.
        self._has_stopped_serving = False
        self._has_interrupted = False

    def take_over(self, slots: int | None) -> None:
        """Reopen a run that had ended, with only its live jobs, so that none starts which is no longer wanted."""
        with self._store.transaction():
            reopened = replace(self._store.run(), state=RunState.RUNNING, ended=None, cancelled=False, slots=slots)
            self._store.save_run(reopened)
            jobs = [job for job in self._store.jobs() if job.state in LIVE or not job.removed]
            self._inherited = {job.name for job in jobs if job.state in LIVE}
            self._client.remove_jobs([job for job in jobs if job.name not in self._inherited])
        self._requests.inherited = frozenset(self._inherited)

    def serve(self) -> RunClosedError:
        """Drive the run until the controller leaves, and return the error for any future that is then unfinished."""
        try:
            self._run.drive(Mode.SERVE, self)
        except _Leave:
            pass
        finally:
            self._pass_barriers()
        how = "was cancelled" if self._store.run().cancelled else "is no longer driven"
        return RunClosedError(f'"{self._store.name}" {how}.')

    def admit_launch(self, job: JobRecord, backend: str, reserve: Callable[[], bool]) -> bool:
        future = self._awaited.get(job.name)
        return future.admit_launch(reserve, starts_at_once=backend == "local") if future else reserve()

    def on_attempt_started(self, job: JobRecord, attempt: AttemptRecord) -> None:
        self._mark_running(job.name)

    def on_attempt_ended(self, job: JobRecord, attempt: AttemptRecord) -> None:
        if attempt.stop is not Stop.CANCEL:
            super().on_attempt_ended(job, attempt)

    def on_job_finished(self, job: JobRecord) -> None:
        if job.state is JobState.HELD and job.table_name:
            with self._requests.lock:
                self._requests.held_groups.add(job.table_name)
        if job.name in self._awaited:
            self._replays.on_job_finished(job)
            self._settle(job.name, JobOutcome.of(self._store, job))

    def on_tick(self, counts: Counter[JobState], live: Collection[JobNode]) -> None:
        for node in live:
            if node.attempt and node.attempt.backend == "local":  # It has no queue, so it is too late to withdraw this.
                self._mark_running(node.record.name)
        self._catch_up_on_known_jobs()
        self._pass_barriers()
        if self._requests.must_leave:
            raise _Leave
        if not self._requests.must_interrupt:
            self._take_requests()
        elif not self._has_interrupted:
            self._has_interrupted = True
            self._run.interrupt()

    def _catch_up_on_known_jobs(self) -> None:
        """Report the starts and ends that came before their jobs were asked for. A step has since seen any edit."""
        while self._known:
            record = self._store.job(self._known.pop())
            if record and record.state in ENDED:
                self.on_job_finished(record)
            elif record and record.state is JobState.RUNNING:
                self._mark_running(record.name)

    def _pass_barriers(self) -> None:
        while self._barriers:
            self._barriers.pop().set()

    def _take_requests(self) -> None:
        """Carry out what other threads have asked for, in one transaction."""
        requests = self._requests
        with requests.lock:
            if requests.open_batches:
                return
            submissions, requests.submissions = requests.submissions, []
            cancellations, requests.cancellations = requests.cancellations, set()
            self._barriers, requests.barriers = requests.barriers, []
            is_closing = requests.is_closing and not self._has_stopped_serving
            if is_closing and self._inherited and not requests.is_complete:
                if not requests.futures:
                    raise _Leave
                is_closing = False
        postponed = []
        if submissions or cancellations:
            with self._store.transaction():
                postponed = [submission for submission in submissions if not self._put(submission)]
                self._cancel(cancellations)
        self._replays.put_back(only_if_due=not is_closing)
        if postponed:
            with requests.lock:
                requests.submissions[:0] = postponed
                requests.cancellations |= cancellations & {submission.job.name for submission in postponed}
        elif is_closing:
            self._drop_inherited_jobs()
            self._has_stopped_serving = True
            self._run.stop_serving()
        elif self._new_and_waiting and time.monotonic() - self._last_asked_at > self._patience:
            self._drop_inherited_jobs()

    def _put(self, submission: Submission) -> bool:
        """Put a job in the ledger. Return False if that must wait, since an earlier cancel is still stopping it."""
        name = submission.job.name
        known = self._store.job(name)
        if known and known.state in LIVE and self._store.attempts(known)[-1].stop is Stop.CANCEL:
            return False
        again = submission.again
        if callable(again):
            again = bool(known and known.state is JobState.SUCCEEDED and again(JobOutcome.of(self._store, known)))
        self._awaited[name] = submission.future
        try:
            if known and known.removed and not again and self._replays.is_current(submission, known):
                self.on_job_finished(known)
                return True
            self._replays.put_back()  # This job may need one of those.
            self._renew_snapshot(submission.job)
            self._client.put_job(submission.job, submission.keys, again)
        except InputError as error:
            self._settle(name, error)
            return True
        self._inherited.discard(name)
        self._last_asked_at = time.monotonic()
        if known:
            self._known.append(name)
        else:
            self._new_and_waiting.add(name)
        return True

    def _renew_snapshot(self, job: Job) -> None:
        """Take a bundle's snapshot when it is first asked for, since the run may hold an earlier program's."""
        if job.spec.bundle and job.spec.bundle not in self._bundles:
            bundle_store(self._store).pin(take_snapshots(self._store, replace(self._run.plan, jobs=[job])))
            self._bundles.add(job.spec.bundle)

    def _cancel(self, names: Collection[str]) -> list[JobRecord]:
        records = self._records(names)
        return operations.cancel_jobs(self._store, records, None) if records else []

    def _drop_inherited_jobs(self) -> None:
        """Cancel and remove what an earlier program left live, and this one has not asked for."""
        if not self._inherited:
            return
        with self._store.transaction():
            cancelled = self._cancel(self._inherited)
            self._client.remove_jobs(self._records(self._inherited))
        self._inherited.clear()
        if cancelled:
            count = plural(len(cancelled), "job")
            self.on_message(f'Cancelled {count} of "{self._store.name}" that only an earlier program asked for.')

    def _records(self, names: Collection[str]) -> list[JobRecord]:
        return [record for record in map(self._store.job, names) if record]

    def _mark_running(self, name: str) -> None:
        self._new_and_waiting.discard(name)
        if future := self._awaited.get(name):
            future.mark_running()

    def _settle(self, name: str, outcome: JobOutcome | BaseException) -> None:
        future = self._awaited.pop(name)
        self._new_and_waiting.discard(name)
        with self._requests.lock:
            if self._requests.futures.get(name) is future:
                del self._requests.futures[name]
        self._notify(partial(future.settle, outcome))
