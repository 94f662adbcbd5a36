"""submitit's view of a job. The program that submitted it has its future, and any other reads the ledger."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from submitit.core.core import Job
from submitit.core.utils import JobPaths, UncompletedJobError, pickle_load

from mulligan import detached
from mulligan.api.background_run import BackgroundRun
from mulligan.api.job_futures import JobOutcome
from mulligan.engine import operations
from mulligan.ledger.lease import is_driven
from mulligan.ledger.ledger import Ledger
from mulligan.ledger.records import JobRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.errors import StateError
from mulligan.model.states import ENDED, JobState, RunState

R = TypeVar("R", covariant=True)

_POLL_INTERVAL = 0.5
_START_TIMEOUT = 30.0  # How long a controller that was started is given to take its run.
_SLURM_STATES = {
    JobState.WAITING: "PENDING",
    JobState.QUEUED: "PENDING",
    JobState.RUNNING: "RUNNING",
    JobState.SUCCEEDED: "COMPLETED",
    JobState.CANCELLED: "CANCELLED",
}

_futures: dict[str, futures.Future[JobOutcome]] = {}  # By the job's id. A Job cannot hold one, since it may be pickled.
_controller_starts: dict[tuple[str, int], float] = {}


def submit(run: BackgroundRun, folder: Path, job_id: str, name: str, keys: Mapping[str, Any], group: str) -> None:
    """Ask a run for a job, and write beside its pickle where any program can find it."""
    _address_path(JobPaths(folder, job_id)).write_text(json.dumps([run.state_directory, run.id, name]))
    _futures[job_id] = run.submit(name, keys, group)


def start_controller(state_directory: str, run_id: int) -> None:
    """Start a controller that goes on after logout, unless one was started just now."""
    if time.monotonic() - _controller_starts.get((state_directory, run_id), -_START_TIMEOUT) >= _START_TIMEOUT:
        _controller_starts[state_directory, run_id] = time.monotonic()
        with Ledger(state_directory) as ledger:
            log = ledger.store_by_id(run_id).layout.controller_log
        controller = detached.start(["resume", f"--state={state_directory}", f"--run=id:{run_id}"], log, os.getcwd())
        controller.returncode = 0  # Nobody is to wait for it, so Python must not warn that nobody has.


class MulliganJob(Job[R]):
    """A MulliganJob is done when mulligan has no more attempts to make, and not as soon as one has left a result."""

    @property
    def state(self) -> str:
        return self.get_info()["State"]

    def get_info(self, mode: str = "force") -> dict[str, str]:
        with self._record() as (store, job):
            node = store.attempts(job)[-1].node if job.attempts else None
        return {"JobID": self.job_id, "State": _SLURM_STATES.get(job.state, "FAILED"), "NodeList": node or ""}

    def done(self, force_check: bool = False) -> bool:
        return self._outcome() is not None

    def wait(self) -> None:
        if self.job_id in _futures:
            futures.wait([_futures[self.job_id]])
        while not self.done():
            time.sleep(_POLL_INTERVAL)

    def cancel(self, check: bool = True) -> None:
        with self._record() as (store, job), store.transaction():
            operations.cancel_jobs(store, [store.job_by_id(job.id)], None)
        self.done()  # This starts a controller, if there is none to stop the attempt.

    def __del__(self) -> None:
        if self._cancel_at_deletion and not self.done():
            self.cancel()

    def _register_in_watcher(self) -> None:
        """Do nothing, since the run's controller watches the job."""

    def _get_outcome_and_result(self) -> tuple[str, Any]:
        """Return what the last attempt left, with mulligan's account of any failure."""
        outcome = self._outcome()
        assert outcome
        if outcome.state is JobState.CANCELLED or not self.paths.result_pickle.exists():
            raise UncompletedJobError(outcome.why or f"{outcome.name} exited 0, but left no result.")
        kind, result = pickle_load(self.paths.result_pickle)
        return kind, f"{result}\n{outcome.why}" if kind == "error" else result

    def _outcome(self) -> JobOutcome | None:
        """Return how the job ended, or None if it has not. A run that has lost its controller gets another."""
        if future := _futures.get(self.job_id):
            if not future.done():
                return None
            if not isinstance(future.exception(), futures.BrokenExecutor):
                return future.result()
        with self._record() as (store, job):
            run = store.run()
            if job.state in ENDED or run.state is not RunState.RUNNING:
                return JobOutcome.of(store, job)
            if not is_driven(store, run):
                start_controller(store.state_directory, store.id)
        return None

    @contextmanager
    def _record(self) -> Iterator[tuple[RunStore, JobRecord]]:
        state_directory, run_id, name = json.loads(_address_path(self.paths).read_text())
        if not Ledger.exists_in(state_directory):
            raise StateError(f"The job {self.job_id} was kept in {state_directory}, which is gone.")
        with Ledger(state_directory) as ledger:
            store = ledger.store_by_id(run_id)
            job = store.job(name)
            if job is None:
                raise StateError(f'"{store.name}" never took the job {self.job_id}. Submit it again.')
            yield store, job


def _address_path(paths: JobPaths) -> Path:
    return paths.folder / f"{paths.job_id}_mulligan.json"
