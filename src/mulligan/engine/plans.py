"""Making a run's plan: from its source, the rows that its tables have in this run, and the jobs added to it."""

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from msgspec.structs import replace

from mulligan import debug
from mulligan.backends.registry import InstalledBackends
from mulligan.engine import bundle_snapshots
from mulligan.engine.results import tables
from mulligan.engine.results.files import changed_at
from mulligan.engine.secrets import hide_from_debug_log
from mulligan.ledger.records import AddedJob, path_of, source_of
from mulligan.ledger.run_store import RunStore
from mulligan.model.errors import InputError
from mulligan.model.jobs import Absence, Job, Plan, PlanSource, Rows, Script
from mulligan.spec.plans import load_plan

_MAX_FINAL_TABLE_READINGS = 3  # Jobs that add to their own table would otherwise never let the run end.


def plan_from(source: PlanSource) -> Plan:
    """Read a source as it is now."""
    return load_plan(source, InstalledBackends())


def plan_of(store: RunStore) -> Plan:
    """Read a run's source as it is now, and take any snapshot of its code that the run lacks."""
    plan = plan_from(source_of(store.run(), store.state_directory))
    bundle_snapshots.ensure_snapshots(store, plan)
    return plan


def full_plan(store: RunStore, plan: Plan) -> Plan:
    """Return a plan with all the jobs that this run has: its tables' rows, and those that were added."""
    return with_added_jobs(store, _with_rows(store, plan))


def hide_secrets_of(store: RunStore) -> None:
    """Mask a run's secrets in the debug log, for a command that asks a backend without otherwise needing the plan."""
    if debug.is_on():
        with suppress(InputError):
            plan = plan_from(source_of(store.run(), store.state_directory))
            hide_from_debug_log(with_added_jobs(store, plan).jobs)


def with_added_jobs(store: RunStore, plan: Plan) -> Plan:
    """Append the jobs that were added to a run. One whose dependency has since left the plan becomes a placeholder."""
    added_jobs = store.jobs_added_after(0)
    if not added_jobs:
        return plan
    jobs = list(_without_added_jobs(plan).jobs)
    names = {job.name for job in jobs}
    own_names = {job.spec.name for job in jobs}
    pools = dict(plan.pools)
    for added in added_jobs:
        if any(name in names or name in own_names for name in (added.name, added.group)):
            raise InputError(
                f'The jobs file now uses the name or the group of "{added.name}", which was added to this run. '
                "Rename that in the file, or start a new run with --fresh."
            )
        try:
            job = read_added_job(plan, added)
        except InputError as error:
            if store.run().source.is_from_program:  # The program asks again, in its new terms, for what it still wants.
                continue
            raise InputError(
                f'"{added.name}" was added to this run, and no longer fits the jobs file. {error} '
                "Undo that edit, or start a new run with --fresh."
            ) from None
        if gone := [name for name in job.needs + job.after_any if name not in names]:
            absence = Absence(job.name, f'it depends on "{gone[0]}", which is no longer in the run', is_error=True)
            job = replace(job, needs=(), after_any=(), absence=absence)
        jobs.append(job)
        names.add(job.name)
        pools |= {step.pool.name: step.pool for step in job.spec.ladder}
    return replace(plan, jobs=jobs, pools=pools, last_added_id=added_jobs[-1].job_id)


def read_added_job(plan: Plan, added: AddedJob) -> Job:
    """Read an added job with the plan's defaults and pools."""
    if plan.read_job is None:
        raise InputError("No job can be added to the run of a single command.")
    job = plan.read_job(added.name, added.keys, added.group)
    return replace(job, added_id=added.job_id)


class PlanReader:
    """A PlanReader holds a controller's plan, and reads it again when its files may have changed.

    The run's plan version keeps readers in order. Each process that reads the jobs file raises it, and a controller
    that finds it raised reads the file again, since to apply an older plan would undo the newer one.
    """

    def __init__(self, store: RunStore, plan: Plan) -> None:
        self._store = store
        self._version = store.plan_version_seen
        self._final_readings = 0
        source = source_of(store.run(), store.state_directory)
        self._jobs_file = path_of(source) if source.file else None
        self._last_read_edit = self._last_edit()
        self.unreadable_edit: InputError | None = None  # What is wrong with an edit that `read_before_ending` found.
        self.plan = plan  # Added jobs are not kept here. `with_added_jobs` reads them afresh for each load.

    @property
    def is_behind(self) -> bool:
        """Whether another process has read the jobs file since this one did."""
        return self._store.run().rereads != self._version

    def resolve_rows(self) -> None:
        """Give the plan's tables the rows that they have in this run."""
        self.plan = _with_rows(self._store, self.plan)

    def catch_up(self) -> None:
        """Read the jobs file again, after another process has."""
        self._bump_version()
        self.plan = _with_rows(self._store, plan_of(self._store))
        self.unreadable_edit = None

    def with_added_jobs(self) -> Plan:
        """Return the plan with the run's added jobs. One that does not fit it may be for a newer jobs file."""
        try:
            return with_added_jobs(self._store, self.plan)
        except InputError:
            self.catch_up()
            return with_added_jobs(self._store, self.plan)

    def read_tables(self, names: Collection[str]) -> None:
        """Read these tables and every script again, but not the jobs file. The other tables keep their rows."""
        if self.plan.expand:
            pinned = tables.current_rows(self.plan, self.plan.table_sources.keys() - names)
            self.plan = _with_rows(self._store, self.plan.expand(pinned), pinned)

    def read_globs(self) -> None:
        """Read again the globs that match other jobs' outputs, after some of those have been moved."""
        self.read_tables([name for name, table in self.plan.table_sources.items() if table.is_glob and table.parents])

    def read_before_ending(self, say: Callable[[str], None]) -> None:
        """Read the jobs file and its tables again, so that a run that was edited does not end with stale results.

        A glob keeps its rows, since jobs may have moved its files or added to them. After a few such readings every
        table keeps its rows, so that the run can end. If the reading fails, keep the old plan. A file that is gone
        holds no edit, since a job may well archive its table, so only tell `say`. Otherwise set `unreadable_edit`.
        """
        self.unreadable_edit = None
        self._final_readings += 1
        keeps_all_rows = self._final_readings > _MAX_FINAL_TABLE_READINGS
        before = self.plan.table_sources
        try:
            plan = plan_of(self._store)
            now = plan.table_sources
            unmoved = (name for name in now if name in before and now[name].path == before[name].path)
            pinned = tables.current_rows(
                self.plan, [name for name in unmoved if keeps_all_rows or before[name].is_glob]
            )
            self.plan = _with_rows(self._store, plan, pinned)
        except InputError as error:
            if self._may_hold_an_edit():
                self.unreadable_edit = error
            else:
                say(unreadable_warning(error))
        else:
            self._bump_version()

    def _may_hold_an_edit(self) -> bool:
        """Return whether the files that cannot be read may have been edited, and are not merely gone."""
        if self._jobs_file and not os.path.exists(self._jobs_file):
            return False
        if self._last_edit() != self._last_read_edit:
            return True
        files = {table.path for table in self.plan.table_sources.values() if table.rows and not table.is_glob}
        scripts = {job.spec.command.path for job in self.plan.jobs if isinstance(job.spec.command, Script)}
        files |= {os.path.join(self.plan.directory, os.path.expanduser(script)) for script in scripts}
        return all(map(os.path.exists, files))

    def _last_edit(self) -> float:
        return changed_at(self._jobs_file) if self._jobs_file else 0

    def _bump_version(self) -> None:
        """Record that this process has read the jobs file as it is now."""
        self._last_read_edit = self._last_edit()
        run = self._store.run()
        self._store.bump_plan_version(run)
        self._store.save_run(run)
        self._version = run.rereads


def unreadable_warning(error: InputError) -> str:
    """Return what to say when a run ends although its source could not be read once more."""
    return f"The jobs cannot be read again, so the results are those of the jobs as they were. {error}"


def _with_rows(store: RunStore, plan: Plan, pinned: Mapping[str, Rows] = {}) -> Plan:
    return tables.resolve(store, _without_added_jobs(plan), pinned)


def _without_added_jobs(plan: Plan) -> Plan:
    if not plan.last_added_id:
        return plan
    return replace(plan, jobs=[job for job in plan.jobs if not job.added_id], last_added_id=0)
