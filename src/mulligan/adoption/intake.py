"""The run that holds a state directory's Slurm jobs: finding it, starting it, and adding jobs to it."""

import json
import os
import time
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Self

from mulligan.adoption.jobs import FoundJob
from mulligan.adoption.parked import parked_tasks
from mulligan.backends.slurm.commands import SlurmCommandError
from mulligan.backends.slurm.requeue.schema import BACKEND, SubmittedJob
from mulligan.engine import runs
from mulligan.engine.client import RunClient
from mulligan.engine.plans import plan_from
from mulligan.ledger.documents import count_states
from mulligan.ledger.ledger import Ledger
from mulligan.ledger.records import RunRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.jobs import PlanSource
from mulligan.model.resources import HOUR
from mulligan.model.states import JobState
from mulligan.sbatch.options import FALLBACK_POOL, MAIN_POOL, RUN_NAME
from mulligan.sbatch.submissions import Submission

_DOCUMENT = {"pools": {pool: {"backend": BACKEND} for pool in (MAIN_POOL, FALLBACK_POOL)}, "defaults": {"rerun": False}}
_PAUSE_BETWEEN_RUNS = 6 * HOUR  # So each night's jobs are a run of their own.
_STILL_IN_THE_QUEUE = (JobState.BLOCKED, JobState.HELD)


class Intake:
    """An Intake adds Slurm jobs to a state directory's run of them. It needs no lease, and adds no job twice."""

    def __init__(self, state_directory: str) -> None:
        self.ledger = Ledger.create(state_directory)
        self.state_directory = self.ledger.directory
        self.added: list[str] = []  # The names of the jobs that it has added.
        project = os.path.dirname(self.state_directory)
        self._source = PlanSource(project, name=RUN_NAME, document=json.dumps(_DOCUMENT), accepts_jobs=True)
        self._plan = plan_from(self._source)
        self._known: set[tuple[str, str | int]] = set()  # The identities of the jobs of every such run.
        self._last_read: dict[int, int] = {}  # By run, the last of its jobs that is in `_known`.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.ledger.close()

    def runs(self) -> list[RunRecord]:
        """Return the runs of Slurm jobs, oldest first."""
        return [run for run in self.ledger.runs(RUN_NAME) if holds_slurm_jobs(run)]

    def is_known(self, job: SubmittedJob) -> bool:
        """Return whether a job was in a run at the last `refresh`."""
        return _identity(job) in self._known

    def refresh(self) -> None:
        """Read which jobs have been added since the last call, by any process."""
        for run in self.runs():
            for added in self.ledger.store_of(run).jobs_added_after(self._last_read.get(run.id, 0)):
                self._last_read[run.id] = added.job_id
                self._known.add(_identity(SubmittedJob.of(added.keys[BACKEND])))

    def add(self, jobs: Sequence[FoundJob]) -> None:
        """Add those of these jobs that no run has, all in one transaction."""
        self.refresh()
        if all(self.is_known(found.job) for found in jobs):
            return
        store = self._current_run()
        with RunClient(self.state_directory, store.id, self._plan) as client, client.store.transaction():
            self.refresh()
            held_groups = {group for group, _, _ in client.store.held_counts()}
            for found in jobs:
                if not self.is_known(found.job):
                    name = _unused_name(client.store, found.name)
                    group = found.group and _open_group(found.group, held_groups)
                    self.added.append(client.add_job(name, found.keys, group).name)

    def _current_run(self) -> RunStore:
        """Return the run that new jobs join, after starting one if the last is over."""
        with self.ledger.transaction():
            last = next(reversed(self.runs()), None)
            if last and not _is_over(self.ledger.store_of(last), last):
                return self.ledger.store_of(last)
            store, lease = runs.start_run(self.ledger, self._source, self._plan)
            lease.close()
        return store


def holds_slurm_jobs(run: RunRecord) -> bool:
    """Return whether a run is one of `mulligan sbatch` and `mulligan adopt`."""
    with suppress(ValueError):
        return run.name == RUN_NAME and json.loads(run.source.document or "") == _DOCUMENT
    return False


def has_queued_jobs(store: RunStore) -> bool:
    """Return whether a run has jobs that wait in Slurm's queue for `mulligan retry`, or may have."""
    if not holds_slurm_jobs(store.run()):
        return False
    try:
        return any(count_states(store)[state] for state in _STILL_IN_THE_QUEUE) or bool(parked_tasks(store))
    except SlurmCommandError:
        return True


def submissions_of(store: RunStore, names: Container[str] | None = None) -> list[Submission]:
    """Return the submissions of the named jobs of a run, or else of all its jobs."""
    added = store.jobs_added_after(0) if holds_slurm_jobs(store.run()) else ()
    tokens = {SubmittedJob.of(job.keys[BACKEND]).submission for job in added if names is None or job.name in names}
    return [Submission(store.state_directory, token) for token in tokens if token]


def _is_over(store: RunStore, run: RunRecord) -> bool:
    has_long_ended = run.ended is not None and time.time() - run.ended > _PAUSE_BETWEEN_RUNS
    return run.cancelled or (has_long_ended and not has_queued_jobs(store))


def _identity(job: SubmittedJob) -> tuple[str, str | int]:
    return job.id, job.submission or job.paths


def _open_group(group: str, held_groups: Container[str | None]) -> str:
    """Return a group's name, marked if it is held as broken.

    A later submission is usually the same work after a fix. It must not be held, nor must its success release the rest.
    """
    while group in held_groups:
        group += "+"
    return group


def _unused_name(store: RunStore, name: str) -> str:
    """Return a job's name, marked if Slurm has given its id to an earlier job too."""
    while store.job(name):
        name += "+"
    return name
