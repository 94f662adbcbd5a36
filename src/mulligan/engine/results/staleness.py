"""Finding the jobs whose results are not what running them now would give, and making them run again.

The check has two passes. The first examines each job by itself. The second follows the edges from each job that is to
run: its dependants become stale, and so do the jobs whose deleted outputs it needs. All of them wait again, so the
graph then runs them in order like any others.
"""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Sequence
from enum import Enum, auto
from functools import cached_property
from itertools import accumulate, chain
from math import inf

from mulligan.engine.graph import JobNode
from mulligan.engine.results.files import changed_at
from mulligan.engine.results.intermediates import DependencyIndex, Intermediates
from mulligan.engine.results.outputs import Outputs
from mulligan.engine.results.paths import JobPaths
from mulligan.engine.results.versions import Change, Versions
from mulligan.engine.sync import SyncResult, release_held, withdraw_if_queued
from mulligan.ledger.records import LOOPING, Claim, JobRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.jobs import Job, Plan, Script
from mulligan.model.states import LIVE, JobState

# How often in a row its own run may make a job stale. People do edit code while it runs, so that is given longer.
_MAX_LOOPS = 2
_MAX_LOOPS_FOR_CODE = 4


class CheckMode(Enum):
    """A CheckMode says why a run is being checked for stale jobs, which decides how much is done about them."""

    ATTENDED = auto()  # A person wants it up to date, so final outputs that are gone are made again too.
    UNATTENDED = auto()  # By `--once`, or after another command's change. Stale jobs run again.
    MID_RUN = auto()  # By a controller that has checked before, so any change was made while the run ran.
    MARK_ONLY = auto()  # Stale jobs are marked so, and nothing runs again.
    SUPERSEDED = auto()  # The run only finishes what it has begun, so a job is stale only if its output was taken.

    @property
    def allows_reruns(self) -> bool:
        return self not in (CheckMode.MARK_ONLY, CheckMode.SUPERSEDED)


class StalenessCheck:
    """A StalenessCheck finds the stale jobs of one load of a run. It changes their records, and never a file."""

    def __init__(
        self,
        store: RunStore,
        plan: Plan,
        nodes: Sequence[JobNode],
        paths: JobPaths,
        versions: Versions,
        mode: CheckMode,
    ) -> None:
        self._store = store
        self._plan = plan
        self._nodes = nodes
        self._paths = paths
        self._versions = versions
        self._mode = mode
        self._index = DependencyIndex(nodes)
        self._intermediates = Intermediates(store, plan, nodes, self._index, paths, versions)

        self._restarted: list[JobRecord] = []
        self._dirty: dict[int, JobRecord] = {}
        self._to_propagate: deque[JobNode] = deque()  # The jobs that are to run, for the second pass.
        self._enqueued_ids: set[int] = set()
        self._propagated_names: set[str] = set()  # The jobs and tables whose dependants have been made stale.
        self._returned_ids: set[int] = set()  # The rows that had left their table, and are back.
        self._overwritten = defaultdict[int, set[str]](set)  # The outputs that others have since taken, by job id.
        for output in chain(store.files.overwritten_outputs(), store.files.outputs_held_by_rivals()):
            self._overwritten[output.job_id].add(output.path)

    def run(self, outputs: Outputs, synced: SyncResult) -> list[JobRecord]:
        """Check every job and save what changes. Return the jobs that had ended, and are now to run again."""
        self._returned_ids = synced.returned
        for node, command_digest in zip(self._nodes, synced.digests, strict=True):
            if node.record.stamps is None:
                self._adopt_from_format_1(node.job, node.record, outputs)
            if self._mode is not CheckMode.SUPERSEDED:
                self._examine(node, command_digest)
            elif node.record.id in self._overwritten and self._is_result_awaited(node):
                self._restart_or_mark(node, self._outputs_change(node.job, node.record))
        while self._to_propagate:
            self._propagate(self._to_propagate.popleft())
        tables = {record.table_name for record in self._restarted if record.table_name}
        for record in release_held((node.record for node in self._nodes), tables):
            self._mark_dirty(record)
        self._store.save_jobs(self._dirty.values())
        return self._restarted

    def add(self, node: JobNode) -> None:
        """Take in a job that was added to the live run, so that its parents' outputs are checked before it starts."""
        self._index.add(node)
        self._intermediates.add(node.job)

    def lacks_an_input(self, node: JobNode, now: float) -> bool:
        """Return whether a job needs an output that was deleted after this check, and that a new check would remake."""
        return self._mode.allows_reruns and self._intermediates.lacks_an_input(node, now)

    # The first pass: each job by itself.

    def _adopt_from_format_1(self, job: Job, record: JobRecord, outputs: Outputs) -> None:
        """Record a job's files and outputs as they are now, since a ledger of format 1 did not record them."""
        self._mark_dirty(record)
        record.stamps = 0
        if not record.attempts:
            return
        record.parent_attempts = self._versions.parent_attempts(job)
        self._versions.record_files(job, record)
        for output in self._paths.outputs_on_this_disk(job):
            claim = Claim.KEPT if job.spec.keeps_outputs or output.is_published else Claim.UNKNOWN
            outputs.adopt(record, [output], claim if record.state in LIVE else None)

    def _examine(self, node: JobNode, command_digest: int) -> None:
        """Compare one job with the version that it last ran, and act on any change as its state requires."""
        job = node.job
        record = node.record
        if record.loops and self._mode is CheckMode.ATTENDED:
            record.loops = 0
            self._mark_dirty(record)
        if job.absence:
            self._examine_placeholder(node)
        elif record.state is JobState.SUCCEEDED:
            change = self._own_change(job, record, command_digest) or self._parents_change(job, record)
            self._restart_or_mark(node, change or self._outputs_change(job, record))
        elif record.state is JobState.FAILED and record.attempts:
            change = self._files_change(job, record) or self._parents_change(job, record)
            if change and (change.is_code or job.spec.reruns):
                self._restart(node, change)
        elif record.state is JobState.WAITING:
            change = self._files_change(job, record) if record.due and record.attempts else None
            if change and change.is_code:
                record.due = None  # The wait was for the old version.
                self._mark_dirty(record)
            self._enqueue(node)

    def _examine_placeholder(self, node: JobNode) -> None:
        """Examine the job that stands in for the rows of a table that has none, or cannot be read."""
        if node.record.state is JobState.SUCCEEDED:
            node.record.reset_budgets()  # The graph says again whether its rows may be absent.
            self._mark_dirty(node.record)
        else:
            self._remake_deleted_inputs(node)

    def _own_change(self, job: Job, record: JobRecord, command_digest: int) -> Change | None:
        """Return how a job's command or row has changed, or else its files or software."""
        if command_digest == record.digest:
            return self._files_change(job, record)
        table = self._plan.table_sources.get(job.spec.name)
        files = [table.path] if table and not table.is_glob else []
        what = "command"
        if isinstance(job.spec.command, Script):
            files.append(self._paths.real(job.spec.command.path))
            what = "script"
        if job.table:
            what += " or row"
        return Change(f"its {what} has changed", tuple(files), is_code=True)

    def _files_change(self, job: Job, record: JobRecord) -> Change | None:
        """Return how a job's files or software have changed, and see that any new times of its files are saved."""
        before = record.stamps, record.manifest
        change = self._versions.files_change(job, record)
        if (record.stamps, record.manifest) != before:
            self._mark_dirty(record)
        return change

    def _parents_change(self, job: Job, record: JobRecord) -> Change | None:
        """Return how a job's dependencies have changed: it has other ones, or one of them has run since it did."""
        if record.needs_digest != self._versions.needs_digests.of(job):
            return Change("its dependencies, or the rows that they have, have changed")
        if not (job.needs or job.after_any) or record.parent_attempts == self._versions.parent_attempts(job):
            return None
        latest = max(job.needs + job.after_any, key=self._last_ends.__getitem__)
        return Change(f'"{latest}" has run since')

    def _outputs_change(self, job: Job, record: JobRecord) -> Change | None:
        """Return which of a job's outputs another run has written, or which is gone although it is wanted.

        Intermediate files are not wanted for their own sake, so they are left to the second pass.
        """
        if record.id in self._overwritten and not job.spec.keeps_outputs:
            for output in self._paths.outputs(job):
                if output.path in self._overwritten[record.id] and not output.is_merged:
                    reason = f'another run has written its output "{self._paths.relative(output.path)}"'
                    return Change(reason, (output.path,))
        if record.id in self._returned_ids:  # Without its files, a glob that follows it would not get its rows back.
            return self._intermediates.missing_output(job, record)
        is_wanted = self._mode is CheckMode.ATTENDED or record.stale
        if is_wanted and (job.spec.outputs or job.spec.staging) and not self._index.has_dependants(job):
            return self._intermediates.missing_output(job, record)
        return None

    def _is_result_awaited(self, node: JobNode) -> bool:
        """Return whether a job has succeeded, and a dependant has yet to finish with its result."""
        if node.record.state is not JobState.SUCCEEDED:
            return False
        names = node.record.name, node.record.table_name
        dependants = (other for name in names for other in self._index.dependants.get(name, ()))
        return any(other.record.state in (JobState.WAITING, *LIVE) for other in dependants)

    # The second pass: what follows from a job's being about to run.

    def _enqueue(self, node: JobNode) -> None:
        """Queue a job that is to run for the second pass, unless it has been queued before."""
        if node.record.id not in self._enqueued_ids:
            self._enqueued_ids.add(node.record.id)
            self._to_propagate.append(node)

    def _propagate(self, node: JobNode) -> None:
        """Have the deleted inputs of a job that is to run made again, and make its dependants stale."""
        self._remake_deleted_inputs(node)
        for name in node.job.name, node.job.table:
            if name and name in self._index.dependants and name not in self._propagated_names:
                self._propagated_names.add(name)
                change = Change(f'"{name}" runs again')
                for dependant in self._index.dependants[name]:
                    self._invalidate_dependant(dependant, change)

    def _invalidate_dependant(self, node: JobNode, change: Change) -> None:
        """Act on a job whose parent is to run. One that is running is left alone, and is found stale when it ends."""
        state = node.record.state
        if node.job.absence:
            self._enqueue(node)
        elif state is JobState.SUCCEEDED and not node.record.stale:
            self._restart_or_mark(node, change)
        elif state is JobState.FAILED and node.record.attempts and node.job.spec.reruns:
            self._restart(node, change)
        elif state is JobState.QUEUED and self._mode is not CheckMode.MARK_ONLY:
            withdraw_if_queued(self._store, node.record)

    def _remake_deleted_inputs(self, node: JobNode) -> None:
        """Restart the jobs that made the intermediate files which this job needs, if those were deleted."""
        may_repeat = self._mode is CheckMode.ATTENDED
        for producer, change in self._intermediates.producers_to_rerun(node, may_repeat):
            self._restart_or_mark(producer, change)

    # Acting on a change.

    def _restart_or_mark(self, node: JobNode, change: Change | None) -> None:
        """Restart a succeeded job that has changed, or mark it stale if it may not run. Unmark one that has not."""
        reason = change.reason if change else None
        if change and node.job.spec.reruns and self._mode.allows_reruns:
            self._restart(node, change)
        elif reason != node.record.stale:
            node.record.stale = reason
            self._mark_dirty(node.record)

    def _restart(self, node: JobNode, change: Change) -> None:
        """Make a job that has ended wait again. If its own run keeps causing that, flag it to give up instead."""
        if self._mode is CheckMode.MARK_ONLY:
            return
        record = node.record
        could_loop = change.is_gone_unread or self._is_caused_by_own_run(record, change)
        record.loops = record.loops + 1 if could_loop else 0
        if record.loops >= (_MAX_LOOPS_FOR_CODE if change.is_code else _MAX_LOOPS):
            record.loops = LOOPING
        record.start_over(change.reason, remakes_output=change.is_output_gone)
        self._mark_dirty(record)
        self._restarted.append(record)
        self._enqueue(node)

    def _is_caused_by_own_run(self, record: JobRecord, change: Change) -> bool:
        """Return whether a change may have been made by this job, by one launched after it, or by a hook.

        An output that another run overwrote counts too, since the two runs could take turns at that for ever.
        """
        if self._mode is CheckMode.ATTENDED or not change.paths:
            return False
        if self._mode is CheckMode.MID_RUN or not self._overwritten[record.id].isdisjoint(change.paths):
            return True
        attempts = self._store.attempts(record)
        if not attempts:
            return False
        launched = attempts[-1].created
        launches, latest_ends = self._launches_and_latest_ends
        active_until = max(latest_ends[bisect_left(launches, launched)], self._last_hook_end)
        return launched <= max(map(changed_at, change.paths)) <= active_until

    def _mark_dirty(self, record: JobRecord) -> None:
        """Note that a record has changed, and must be saved at the end of the check."""
        self._dirty[record.id] = record

    @cached_property
    def _last_ends(self) -> defaultdict[str | None, float]:
        """When each job, or the last row of each table, ended. One that is live counts as the latest of all."""
        found = defaultdict[str | None, float](float)
        for record in (node.record for node in self._nodes):
            ended = inf if record.state in LIVE else record.ended or 0
            for name in record.name, record.table_name:
                found[name] = max(found[name], ended)
        return found

    @cached_property
    def _launches_and_latest_ends(self) -> tuple[list[float], list[float]]:
        """When each attempt was launched, in order, and for each the latest end among it and those launched later."""
        activity = self._store.activity()
        latest_ends = list(accumulate((ended for _, ended in reversed(activity)), max))
        return [created for created, _ in activity], latest_ends[::-1]

    @cached_property
    def _last_hook_end(self) -> float:
        return self._store.last_hook_end()
