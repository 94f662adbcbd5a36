"""Adding jobs to a run one at a time, from any thread or process.

A job is added by one transaction, which stores its definition and its record. So it is durable once `add_job` returns,
and `status` and `cancel` know it at once. A live controller takes it in within a tick. Without one, the job waits for
the next controller of the run.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from mulligan.engine.digests import NeedsDigests, command_digest
from mulligan.engine.plans import plan_from, read_added_job
from mulligan.ledger.ledger import Ledger
from mulligan.ledger.records import AddedJob, JobRecord, RunRecord, source_of
from mulligan.model.errors import InputError
from mulligan.model.jobs import Job, Plan
from mulligan.model.states import RETRIABLE, JobState, RunState
from mulligan.model.text import mask_name


def read_job(plan: Plan, name: str, keys: Mapping[str, Any], group: str | None) -> tuple[Job, Mapping[str, Any]]:
    """Check a job that is to be added to a run with this plan. Return it, and its keys as the ledger will hold them."""
    if mask_name(name) != name:
        raise InputError(f'"{mask_name(name)}" cannot be added, since its name holds a secret. Choose another.')
    try:
        keys = json.loads(json.dumps(keys))  # As the controller will read them.
    except (TypeError, ValueError) as error:
        raise InputError(f'"{name}" cannot be added, since its keys are not plain JSON: {error}.') from None
    return read_added_job(plan, AddedJob(0, name, group, keys)), keys


class RunClient:
    """A RunClient adds jobs to one run. It needs no lease, and has its own connection, so give each thread its own.

    An added job is like one of the jobs file: it gets the file's defaults and pools, runs with the environment of the
    controller, and runs again when it is stale. It may depend only on single jobs that the run already has, so no cycle
    can arise. The cost of adding one does not grow with the run.
    """

    def __init__(
        self, state_directory: str, run_id: int, plan: Plan | None = None, wake: Callable[[], None] = lambda: None
    ) -> None:
        """Connect to a run. A caller in the controller's process can pass its plan, and a way to wake it."""
        if not Ledger.exists_in(state_directory):
            raise InputError(f"There is no run in {state_directory}.")
        self._ledger = Ledger(state_directory)
        try:
            self.store = self._ledger.store_by_id(run_id)
            self._plan = plan or plan_from(source_of(self.store.run(), self._ledger.directory))
        except BaseException:
            self._ledger.close()
            raise
        self._wake = wake
        self._needs = NeedsDigests(self._plan)
        self._source_names = {job.spec.name for job in self._plan.jobs if not job.added_id}
        with self.store.transaction(writes=False):
            self._groups = {group for _, group in self.store.names() if group}
            self._last_seen_id = self.store.last_added_id()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._ledger.close()

    def add_job(self, name: str, keys: Mapping[str, Any], group: str | None = None) -> JobRecord:
        """Add a job with these keys of the jobs file, and return its record.

        The jobs of one `group` are siblings, as a table's rows are, and learn from one another. To add the same job
        again changes nothing, so a caller that has crashed can simply repeat all that it did.
        """
        job, keys = read_job(self._plan, name, keys, group)
        with self.store.transaction():
            record = self.store.job(name)
            if record is None:
                record = self._insert(job, keys)
            elif (self.store.keys_of_added_job(record), record.table_name) != (keys, group):
                raise InputError(
                    f'"{self.store.name}" already has a different job named "{name}". Choose another name.'
                )
        self._wake()
        return record

    def put_job(self, job: Job, keys: Mapping[str, Any], again: bool = False) -> None:
        """Add a job that `read_job` has read, or ask once more for the one of its name.

        A known job takes the new keys, as if its jobs file had been edited. If it had given up it gets fresh budgets,
        and with `again` it starts over even if it had succeeded.
        """
        with self.store.transaction():
            record = self.store.job(job.name)
            if record is None:
                self._insert(job, keys)
            else:
                self._admit(job)
                if record.state in RETRIABLE:
                    record.reset_budgets()
                elif again and record.state is JobState.SUCCEEDED:
                    record.start_over("it was asked for again")
                self.store.save_jobs([record])
                self.store.save_keys(record, keys)
                self._raise_revision()
        self._wake()

    def remove_jobs(self, jobs: Sequence[JobRecord]) -> None:
        """Take added jobs out of the plan, as if they had left the jobs file. `put_job` brings one back as it was."""
        if jobs:
            with self.store.transaction():
                self.store.forget_keys(jobs)
                self._raise_revision()
            self._wake()

    def _raise_revision(self) -> None:
        run = self.store.run()
        run.revision += 1
        self.store.save_run(run)

    def _insert(self, job: Job, keys: Mapping[str, Any]) -> JobRecord:
        self._admit(job)
        digests = command_digest(job), self._needs.of(job)
        record = JobRecord(0, self.store.id, job.name, job.table, *digests, job.resources)
        self.store.add_job_with_keys(record, keys)
        return record

    def _admit(self, job: Job) -> None:
        """Check a job against the run. A run that had ended is running again."""
        run = self.store.run()
        if run.cancelled or run.superseded or self._was_replaced(run):
            how = "was cancelled" if run.cancelled else "has been followed by a later run"
            raise InputError(f'"{job.name}" cannot be added, since "{run.name}" {how}. Start a new run.')
        if taken := self._source_names.intersection([job.name, job.table]):
            raise InputError(f'"{job.name}" cannot be added, since the jobs file has a "{min(taken)}". Rename it.')
        self._require_distinct_group(job)
        for name in job.needs + job.after_any:
            parent = self.store.job(name)
            if parent is None or self.store.has_left_plan(parent):
                raise InputError(
                    f'"{job.name}" depends on "{name}", which is not a job of "{run.name}". '
                    "Add that first, and name single jobs, not tables or groups."
                )
        if run.state is not RunState.RUNNING:
            run.state = RunState.RUNNING
            run.ended = None
            self.store.save_run(run)

    def _was_replaced(self, run: RunRecord) -> bool:
        """Return whether a run has ended and its source has a later one, so that no call would continue this one."""
        if run.state is RunState.RUNNING:
            return False
        return any(other.id > run.id and other.identity == run.identity for other in self._ledger.runs(run.name))

    def _require_distinct_group(self, job: Job) -> None:
        """Refuse to give a job and a group one name, since a dependency on that job would be met by the group's."""
        for added in self.store.jobs_added_after(self._last_seen_id):
            self._last_seen_id = added.job_id
            if added.group:
                self._groups.add(added.group)
        if job.name in self._groups or job.name == job.table:
            raise InputError(f'"{job.name}" cannot be added, since a group has that name. Choose another name.')
        if job.table and self.store.job(job.table):
            raise InputError(f'"{job.name}" cannot be added, since "{job.table}" is a job. Choose another group.')
