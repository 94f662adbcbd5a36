"""Keeping a run's results whole and current: what is done about a job's files as its attempts start and end."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from msgspec import Struct

from mulligan.backends.registry import shares_a_disk
from mulligan.engine.checkpoints import retire_own_checkpoints
from mulligan.engine.graph import JobNode
from mulligan.engine.launch_wrappers import collect_kept_files
from mulligan.engine.results import tables
from mulligan.engine.results.conflicts import CONFLICT_ADVICE, Conflicts
from mulligan.engine.results.files import changed_at
from mulligan.engine.results.listings import Listings
from mulligan.engine.results.outputs import Outputs
from mulligan.engine.results.paths import MULLIGAN_PLACEHOLDER, JobPaths, Output, declares_outputs
from mulligan.engine.results.removed_rows import RemovedRows
from mulligan.engine.results.staleness import CheckMode, StalenessCheck
from mulligan.engine.results.versions import Versions
from mulligan.engine.sync import sync_jobs
from mulligan.ledger.lease import is_driven
from mulligan.ledger.records import AttemptRecord, JobRecord, OutputRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.jobs import Job, Plan
from mulligan.model.paths import path_and_parents
from mulligan.model.pools import Pool
from mulligan.model.states import JobState
from mulligan.model.text import printable

_USED_UP_ADVICE = (
    "Put the file back, from the job's partial output if it was moved there. Or go on without it by `retry`."
)

# Returns what is filled into an attempt's templates. It is called only if an output's name needs that.
_AttemptValues = Callable[[], Mapping[str, str]]


class Obstacle(Struct, frozen=True):
    """An Obstacle says why a job's outputs cannot be cleared now, so that it cannot be launched."""

    reason: str
    holding_run: int | None = None  # The id of the run that holds one. Without it, waiting would not help.
    advice: str = CONFLICT_ADVICE


class ResultTracker:
    """A ResultTracker looks after the files of one load of a run, and is the engine's way in to this package.

    To build one is to check the run for stale jobs, so do it inside a transaction. After that it must be told of each
    attempt before its launch and at its end.
    """

    def __init__(
        self, store: RunStore, plan: Plan, outputs: Outputs, check_mode: CheckMode, is_dry_run: bool = False
    ) -> None:
        """Bring the ledger into line with the plan and with the disk. A dry run moves no file."""
        self._store = store
        self._plan = plan
        self._outputs = outputs
        synced = sync_jobs(store, plan)
        self.has_returned_rows = bool(synced.returned)  # Their files are put back, where a glob may match them.
        self.nodes = [JobNode(record, job) for job, record in zip(plan.jobs, synced.records, strict=True)]
        self.paths = JobPaths(plan, store.name)
        self._listings = Listings(store, plan, self.paths, uses_snapshots=not is_dry_run)
        self.versions = Versions(store, plan, self.paths, self._listings, synced.records)
        self.removed_rows = RemovedRows(store, plan, self.paths, self.versions, outputs, synced.removed)
        self._conflicts = Conflicts(store, plan, self.paths, outputs)
        self._is_generated: dict[str, bool] = {}  # Whether its parents write each table.
        self._specs_with_checked_sources: set[str] = set()
        self._remarks: list[str] = []
        if not is_dry_run:
            outputs.restore(store.files.kept_of_returned_rows())
        self._staleness = StalenessCheck(store, plan, self.nodes, self.paths, self.versions, check_mode)
        self.restarted = self._staleness.run(outputs, synced)  # They had ended, and are now to run again.

    def add(self, node: JobNode, parents: Sequence[JobRecord]) -> None:
        """Take in a job that was added to the live run, at a cost that does not depend on how many it has."""
        self._staleness.add(node)
        self._conflicts.add(node.job)
        self.paths.add(node.job)
        self.versions.count_attempts_of(parents)

    # Errors and warnings for the user.

    def refuse_conflicts(self, is_starting: bool) -> None:
        """Raise InputError for a job that is to run, and whose outputs cannot be set aside.

        Once the run is under way, what is on the disk fails only the job that it concerns. So does any conflict of a
        job that was added to the run, since nobody could edit that one out again.
        """
        for node in self.nodes:
            if node.record.state is JobState.WAITING and not node.job.added_id:
                self._conflicts.refuse(node.job, node.record, checks_the_disk=is_starting)

    def warnings(self) -> Iterator[str]:
        """Point out sources that match nothing, since a misspelt one would never make its job stale.

        One new row stands for its table. A job with parents is checked at its launch, since they may make the files.
        """
        new_jobs = (node.job for node in self.nodes if node.job.spec.sources and not node.record.attempts)
        for job in {job.spec.name: job for job in new_jobs}.values():
            if not (job.needs or job.after_any):
                yield from self._unmatched_source_warnings(job)

    def take_remarks(self) -> list[str]:
        """Return what the user should be told about the jobs that were launched since the last call."""
        remarks = self._remarks
        self._remarks = []
        return remarks

    def _unmatched_source_warnings(self, job: Job) -> Iterator[str]:
        for path in map(self.paths.relative, self._listings.unmatched_sources(job)):
            yield printable(f'"{job.name}" reads "{path}", which matches no file. Check its name.')

    # Before a launch.

    def must_reload_before(self, node: JobNode, now: float) -> bool:
        """Return whether files that a job would read have gone, so that the run must be loaded again before it starts.

        This first sets aside the outputs of any removed rows. The load may have left them in place, since no job was
        waiting then, and a job that was live may have come to wait since.
        """
        return self.removed_rows.set_aside() or self._staleness.lacks_an_input(node, now)

    def find_obstacle(self, node: JobNode, pool: Pool) -> Obstacle | None:
        """Return why it is not safe to clear a job's outputs for an attempt in this pool, if it is not."""
        job = node.job
        record = node.record
        outputs = self.paths.outputs(job)
        if not (outputs and shares_a_disk(pool.backend)):
            return None
        for output in outputs:
            rival = None if output.is_merged else self._store.files.rival_claim(output.path)
            if rival:
                return Obstacle(printable(self._describe_rival(rival, output)), holding_run=rival.run_id)
        if job.spec.keeps_outputs:
            return None
        for output in outputs:
            earlier = None if output.is_merged else self._earlier_run_using(output)
            if earlier:
                path = self.paths.relative(output.path)
                reason = f'the run "{earlier.name}" (id:{earlier.id}) wrote its output "{path}", and is not over'
                return Obstacle(printable(reason), holding_run=earlier.id)
        is_retry = record.attempts > record.granted_after
        used_up = self.versions.used_up_files(record) if is_retry else []
        if used_up:
            name = self.paths.relative(used_up[0])
            problem = f'"{name}" went while its last attempt ran, so a retry would leave it out'
            return Obstacle(printable(problem), advice=_USED_UP_ADVICE)
        conflict = self._conflicts.find_in_plan(job, outputs) if job.added_id else None
        conflict = conflict or self._conflicts.find_on_disk(job, record, outputs)
        return Obstacle(printable(conflict)) if conflict else None

    def _earlier_run_using(self, output: Output) -> RunStore | None:
        """Return an earlier run whose controller is at work, and would have to make this output again if it were taken.

        Only the later of two runs waits, so they cannot wait for each other.
        """
        writer = self._store.files.last_writer(output.path)
        if writer is None or writer.run_id >= self._store.id or writer.contents is None:
            return None
        other = self._store.other(writer.run_id)
        if other is None:
            return None
        run = other.run()
        return other if not (run.ended or run.superseded) and is_driven(other, run) else None

    def can_submit_ahead(self, node: JobNode, pool: Pool) -> bool:
        """Return whether a job can wait for its parents in a backend's queue. It cannot if they write its table."""
        name = node.job.spec.name
        table = self._plan.table_sources.get(name)
        if table and table.parents and name not in self._is_generated:
            self._is_generated[name] = table.is_glob or tables.is_generated(self._store, self.paths, name, table)
        if node.job.absence or self._is_generated.get(name) or node.record.is_looping:
            return False
        return self.find_obstacle(node, pool) is None

    def prepare_attempt(self, node: JobNode, attempt: AttemptRecord, attempt_values: _AttemptValues) -> None:
        """Record the version that a new attempt is to run, and set aside what is under its outputs' names."""
        job = node.job
        record = node.record
        clears_outputs = declares_outputs(job.spec) and shares_a_disk(attempt.backend)
        has_lost_sources = clears_outputs and self.versions.has_lost_sources(record)  # This needs the old version.
        if attempt.number > 1 and (record.starts_afresh or not self.versions.is_as_launched(job, record)):
            self._retire_checkpoint(record, attempt)
        record.starts_afresh = False
        attempt.reason = record.stale
        record.stale = None
        self.versions.record_launch(job, record, attempt)
        has_parents = job.needs or job.after_any
        if job.spec.sources and has_parents and job.spec.name not in self._specs_with_checked_sources:
            self._specs_with_checked_sources.add(job.spec.name)
            if attempt.number == 1:
                self._remarks += self._unmatched_source_warnings(job)
        if clears_outputs:
            self._clear_outputs(job, record, attempt_values, has_lost_sources)

    def _clear_outputs(
        self, job: Job, record: JobRecord, attempt_values: _AttemptValues, has_lost_sources: bool
    ) -> None:
        """Claim a job's outputs for its new attempt, and set aside any that it made earlier and no longer declares."""
        spec = job.spec
        uses_attempt_values = MULLIGAN_PLACEHOLDER in repr((spec.outputs, spec.staging.outputs))
        outputs = self.paths.outputs(job, attempt_values() if uses_attempt_values else None)
        if not (uses_attempt_values or spec.keeps_outputs) and self.paths.has_dependants(spec.name):
            self._outputs.set_aside_undeclared(record, self.paths.producers)

        # An old result cannot be made again if its sources are gone, or if the job has been adding to it.
        paths = {output.path for output in outputs}
        irreplaceable = paths
        if not has_lost_sources:
            existing = set(filter(os.path.lexists, paths))
            irreplaceable = self.paths.outputs_appended_to(job, existing) if existing else set()
        self._outputs.claim(record, outputs, spec.keeps_outputs, irreplaceable)

        if spec.workdir != ".":
            workdir = self.paths.workdir(job)
            if not paths.isdisjoint(path_and_parents(workdir)):  # It has been set aside with the output that holds it.
                with suppress(OSError):  # The attempt then fails, and says why.
                    os.makedirs(workdir, exist_ok=True)

    def _retire_checkpoint(self, record: JobRecord, attempt: AttemptRecord) -> None:
        """Rename a checkpoint that another version of the job wrote. It stays beside the new one until `clean`."""
        checkpoint = self._store.layout.checkpoint(record)
        record.checkpoint = 0
        retire_own_checkpoints(self._store, record)
        with suppress(FileNotFoundError):
            os.rename(checkpoint, f"{checkpoint}.before-{attempt.number}.{attempt.key}")

    def _describe_rival(self, rival: OutputRecord, output: Output) -> str:
        """Say which job of which run has claimed a path that overlaps this output."""
        other = self._store.other(rival.run_id)
        assert other
        whose = f'"{other.job_by_id(rival.job_id).name}" of the run "{other.name}" (id:{rival.run_id})'
        return f'an attempt of {whose} holds its output "{self.paths.relative(output.path)}"'

    # After an attempt.

    def record_end(self, node: JobNode, attempt: AttemptRecord, parents_ended: float) -> None:
        """Record which version an ended attempt really ran, and which files its wrappers kept."""
        if attempt.started:
            self.versions.record_end(node.job, node.record, attempt, parents_ended)
        if node.job.spec.bundle or node.job.spec.staging:
            log = self._store.layout.log(node.record, attempt)
            self._outputs.record_kept_by_wrapper(node.record, collect_kept_files(log))

    def record_success(self, node: JobNode, attempt: AttemptRecord) -> bool:
        """Take in a successful attempt, and return whether its result is current. If not, the run must be reloaded."""
        if node.job.spec.outputs and not shares_a_disk(attempt.backend):  # Its volume may be mounted here too.
            self._outputs.adopt(node.record, self.paths.outputs(node.job))
        return not (node.unmet or node.blocker) and self.versions.is_as_launched(node.job, node.record)

    def record_giving_up(self, node: JobNode, ended: float, was_unlaunched: bool) -> None:
        """Record a job's version as it was when it gave up, so that only a later change revives it."""
        job = node.job
        record = node.record
        command_digest = self.versions.command_digest(job)
        if command_digest != record.digest:
            record.starts_afresh = True
            record.digest = command_digest
        change = self.versions.files_change(job, record)
        is_new_snapshot = change and change.is_code and job.spec.bundle
        if change and not is_new_snapshot and max(map(changed_at, change.paths), default=0) <= ended:
            record.starts_afresh = True
            self.versions.record_files(job, record, record.manifest)
        if was_unlaunched:  # Its parents have been taken into account, although it had no attempt to record that.
            record.parent_attempts = self.versions.parent_attempts(job)
