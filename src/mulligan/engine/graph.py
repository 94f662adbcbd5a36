"""The dependencies between a run's jobs, and which jobs they allow to start.

Jobs do not point at one another. Each job or table that others depend on has one gate, which counts its members that
have yet to settle. So an event costs only the edges that it touches, and two tables that are joined all to all have as
many edges as rows.
"""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from mulligan.backends.registry import keeps_jobs
from mulligan.ledger.records import AttemptRecord, JobRecord
from mulligan.model.jobs import Job, TableSource
from mulligan.model.states import ENDED, LIVE, JobState


class JobNode(Struct, eq=False, gc=False):
    """A JobNode is one job in a controller's graph: its record, its definition and its place among the others."""

    record: JobRecord
    planned: Job | None  # None if the plan no longer has it. It is then in the graph only for its live attempt.
    attempt: AttemptRecord | None = None  # The live one.
    pending_hooks: int = 0  # Until they have run, nothing follows from its state.
    unmet: int = 0  # How many of its dependencies it still waits for.
    blocker: JobRecord | None = None  # The job that it depends on, directly or not, and that gave up.
    is_ready: bool = False  # It is waiting, but no longer for its dependencies.
    generation: int = 0  # Raised at each change, which voids the timers and queue entries that were made before.
    is_settled: bool = False  # It has ended, and its dependants have been told.

    @property
    def is_removed(self) -> bool:
        return self.planned is None

    @property
    def job(self) -> Job:
        """The job's definition. A node that `is_removed` has none."""
        assert self.planned, f"{self.record.name} is not in the plan"
        return self.planned

    @property
    def keeper(self) -> str | None:
        """The backend that holds this job and its dependencies, if one does."""
        backend = self.planned.spec.ladder[0].pool.backend if self.planned else None
        return backend if backend and keeps_jobs(backend) else None


class _Gate(Struct):
    """A _Gate stands for a job or a table that others wait for. Its members are that job, or that table's rows."""

    unsettled: int = 0  # How many members have yet to settle.
    blocker: JobRecord | None = None  # Set once a member has ended without succeeding.
    needed_by: list[JobNode] = []  # The dependants that need every member to succeed.
    followed_by: list[JobNode] = []  # Those that only wait for every member to end, by `after_any`.
    chain_parents: dict[JobNode, AttemptRecord] = {}  # The members' live attempts that others may be queued behind.
    chain_keys: dict[str, tuple[str, ...] | None] = {}  # A cache of those attempts' keys, by backend.
    last_end: float = 0

    @property
    def is_all_launched(self) -> bool:
        """Whether dependants could be queued behind each of the members that have yet to settle."""
        return len(self.chain_parents) == self.unsettled

    def settle(self, member: JobNode) -> list[JobNode]:
        """Take in a member that has ended, and return the dependants that this affects."""
        self.unsettled -= 1
        self.last_end = max(self.last_end, member.record.ended or 0)
        was_chain_parent = self.chain_parents.pop(member, None) is not None
        self.chain_keys.clear()
        affected = []
        state = member.record.state
        # A row that has left its table keeps the table's dependants waiting while it runs, but cannot block them.
        if state is not JobState.SUCCEEDED and not member.is_removed and not self.blocker:
            self.blocker = member.blocker if state is JobState.BLOCKED else member.record
            for dependant in self.needed_by:
                dependant.blocker = dependant.blocker or self.blocker
            affected += self.needed_by
        if not self.unsettled:
            freed = self.followed_by if self.blocker else self.followed_by + self.needed_by
            for dependant in freed:
                dependant.unmet -= 1
            affected += freed
        elif self.is_all_launched and not was_chain_parent:
            affected += self.needed_by
        return affected

    def keys_on(self, backend: str) -> tuple[str, ...] | None:
        """Return the keys of the unsettled members' attempts, if each has one on this backend to be queued behind."""
        if backend not in self.chain_keys and self.is_all_launched:
            attempts = self.chain_parents.values()
            are_all_there = all(attempt.backend == backend for attempt in attempts)
            self.chain_keys[backend] = tuple(attempt.key for attempt in attempts) if are_all_there else None
        return self.chain_keys.get(backend)


class Graph:
    """A Graph works out which jobs are ready, blocked or finished, as their dependencies end.

    `LiveRun` is the only caller that changes it.
    """

    def __init__(
        self,
        nodes: list[JobNode],
        counts: Counter[JobState],
        submits_ahead: bool,
        tables: Mapping[str, TableSource],
        left_out: Collection[str] = (),
    ) -> None:
        """Connect the jobs. Nothing is ready until `propagate` has been called for them."""
        self.nodes = nodes
        self.counts = counts
        self.ready: deque[JobNode] = deque()  # They have become ready, and the dispatcher has yet to take them.
        self.submit_ahead_candidates: deque[JobNode] = deque()  # They may be able to queue behind their parents.
        self.was_blocked: list[JobNode] = []  # Those that the ledger had as blocked, whatever they are now.
        self.has_stale = False  # Some job has succeeded, but its dependants cannot use its result.
        self._submits_ahead = submits_ahead
        self._left_out = left_out
        self._ready_count = 0
        self._dirty: dict[int, JobRecord] = {}
        self._newly_settled: list[JobNode] = []
        self._searched_for_stuck = 0  # How many of the nodes `take_stuck` has been through.
        self._glob_parents = _find_glob_parents(nodes, tables)

        jobs = [(node, self._with_implied_dependencies(node.planned)) for node in nodes if node.planned]
        self._gates = {name: _Gate() for _, job in jobs for name in job.needs + job.after_any}
        self._gates |= {name: _Gate() for table in tables.values() for name in table.parents}
        for node in nodes:
            for gate in self._gates_of(node):
                gate.unsettled += 1
        for node, job in jobs:
            self._connect(node, job)

    @property
    def is_finished(self) -> bool:
        """Whether no job can move. One that waits for a job which is held or stale would wait for ever."""
        if self._ready_count or any(self.counts[state] for state in LIVE):
            return False
        has_held = bool(self.counts[JobState.HELD] and self.nodes)
        return not self.counts[JobState.WAITING] or has_held or self.has_stale

    @property
    def has_finished_selection(self) -> bool:
        """Whether the jobs that `--only` chose all have current results, and some that it left out have none."""
        if not (self._left_out and self.is_finished):
            return False
        records = (node.record for node in self.nodes if node.planned)
        undone = [record.name for record in records if record.state is not JobState.SUCCEEDED or record.stale]
        return bool(undone) and all(name in self._left_out for name in undone)

    @cached_property
    def by_name(self) -> dict[str, JobNode]:
        """The plan's jobs. Only a run to which jobs are added needs this."""
        return {node.record.name: node for node in self.nodes if node.planned}

    def add(self, node: JobNode) -> None:
        """Add a job that depends only on single jobs which are already here, in constant time."""
        for name in node.job.needs + node.job.after_any:
            if name not in self._gates:
                self._gates[name] = _Gate(unsettled=1)
                if self.by_name[name].is_settled:
                    self._gates[name].settle(self.by_name[name])
        self.by_name[node.record.name] = node
        self.nodes.append(node)
        self.counts[node.record.state] += 1
        self._connect(node, node.job)

    def set_state(self, node: JobNode, state: JobState, note: str | None = None) -> None:
        """Change a job's state. Its dependants do not know until `propagate`, so that hooks can be added first."""
        record = node.record
        if _is_counted(record):
            self.counts[record.state] -= 1
        record.set_state(state, note)
        if _is_counted(record):
            self.counts[record.state] += 1
        if node.is_ready:
            node.is_ready = False
            self._ready_count -= 1
        node.generation += 1
        self.mark_dirty(node)

    def mark_dirty(self, node: JobNode) -> None:
        """Note that a job's record has changed, and must be saved before the commit."""
        self._dirty[node.record.id] = node.record

    def take_dirty(self) -> list[JobRecord]:
        """Return the records that have changed since the last call."""
        dirty = list(self._dirty.values())
        self._dirty.clear()
        return dirty

    def take_settled(self) -> list[JobRecord]:
        """Return the plan's jobs that have settled since the last call."""
        settled = [node.record for node in self._newly_settled if node.planned]
        self._newly_settled.clear()
        return settled

    def take_stuck(self) -> list[JobRecord]:
        """Return the jobs that have not settled although the graph is finished, each only the first time."""
        unsearched = self.nodes[self._searched_for_stuck :]
        self._searched_for_stuck = len(self.nodes)
        return [node.record for node in unsearched if node.planned and not node.is_settled]

    def propagate(self, *nodes: JobNode) -> None:
        """Follow through what these jobs' states now mean, for them and for their dependants."""
        pending = deque(nodes)
        while pending:
            node = pending.popleft()
            if node.pending_hooks or node.is_settled:
                continue
            record = node.record
            if node.planned and record.state is JobState.WAITING:
                self._review_waiting(node)
            if node.planned and record.stale and record.state is JobState.SUCCEEDED:
                self.has_stale = True
            elif _has_ended(node):
                node.is_settled = True
                self._newly_settled.append(node)
                for gate in self._gates_of(node):
                    pending += gate.settle(node)

    def set_chain_parent(self, node: JobNode, attempt: AttemptRecord | None) -> None:
        """Say which attempt of this job its dependants may be queued behind, if any."""
        for gate in self._gates_of(node):
            gate.chain_keys.clear()
            if attempt is None:
                gate.chain_parents.pop(node, None)
                continue
            gate.chain_parents[node] = attempt
            if gate.is_all_launched:
                self.submit_ahead_candidates += gate.needed_by

    def chain_parent_keys(self, job: Job, backend: str) -> tuple[str, ...] | None:
        """Return the keys of the attempts whose success is all that a job still needs, if all are on this backend."""
        in_full = self._with_implied_dependencies(job)
        implied_needs = in_full.needs[len(job.needs) :]
        if not self.have_ended(in_full.after_any + implied_needs):
            return None
        keys: tuple[str, ...] = ()
        for name in job.needs:
            more = self._gates[name].keys_on(backend)
            if more is None:
                return None
            keys += more
        return keys

    def is_needed(self, node: JobNode) -> bool:
        """Return whether any job needs this one to succeed."""
        return any(gate.needed_by for gate in self._gates_of(node))

    def have_ended(self, names: Iterable[str]) -> bool:
        """Return whether all of these jobs and tables have ended. Each must be a dependency, or a table's parent."""
        return not any(self._gates[name].unsettled for name in names)

    def needs_ended_at(self, job: Job) -> float:
        """Return when the last of a job's `needs` ended, so far."""
        return max((self._gates[name].last_end for name in job.needs), default=0)

    def _with_implied_dependencies(self, job: Job) -> Job:
        """Make a job that depends on all of a glob's rows depend on that glob's parents too, as they may add rows."""
        if self._glob_parents.keys().isdisjoint(job.needs + job.after_any):
            return job
        needs = list(job.needs)
        after_any = list(job.after_any)
        for names in needs, after_any:
            for name in names:  # The loop also reaches what is appended.
                for parent, must_succeed in self._glob_parents.get(name, {}).items():
                    dependencies = names if must_succeed else after_any
                    if parent not in dependencies:
                        dependencies.append(parent)
        return replace(job, needs=tuple(needs), after_any=tuple(after_any))

    def _connect(self, node: JobNode, job: Job) -> None:
        """Attach a job to the gates that it waits for.

        One that was blocked or held waits again, as the reason may be gone, unless only its backend can tell that.
        """
        if node.record.state is JobState.BLOCKED and node.keeper:
            return
        if node.record.state is JobState.BLOCKED:
            self.was_blocked.append(node)
        if node.record.state in (JobState.BLOCKED, JobState.HELD):
            self.set_state(node, JobState.WAITING)
        for name in job.needs:
            self._gates[name].needed_by.append(node)
            node.blocker = node.blocker or self._gates[name].blocker
        for name in job.after_any:
            self._gates[name].followed_by.append(node)
        node.unmet = sum(1 for name in job.needs + job.after_any if self._gates[name].unsettled)

    def _gates_of(self, node: JobNode) -> list[_Gate]:
        """Return the gates of which a job is a member: its own, and its table's."""
        return [self._gates[name] for name in (node.record.name, node.record.table_name) if name in self._gates]

    def _review_waiting(self, node: JobNode) -> None:
        """Block a waiting job, or make it ready, if its dependencies now call for that."""
        absence = node.job.absence
        if node.blocker:
            how = "failed" if node.blocker.state is JobState.FAILED else "was cancelled"
            self.set_state(node, JobState.BLOCKED, f'it depends on "{node.blocker.name}", which {how}')
        elif node.record.name in self._left_out:
            self.set_state(node, JobState.HELD, "--only chose other jobs")
        elif node.unmet:
            if self._submits_ahead:
                self.submit_ahead_candidates.append(node)
        elif absence and absence.is_allowed:
            self.set_state(node, JobState.SUCCEEDED)
        elif absence:
            self.set_state(node, JobState.HELD, absence.reason)
        elif not node.is_ready:
            node.is_ready = True
            self._ready_count += 1
            self.ready.append(node)


def _is_counted(record: JobRecord) -> bool:
    """Return whether a job shows in the run's counts. One that was removed does so only while it is live."""
    return not record.removed or record.state in LIVE


def _has_ended(node: JobNode) -> bool:
    return node.attempt is None if node.is_removed else node.record.state in ENDED


def _find_glob_parents(nodes: Iterable[JobNode], tables: Mapping[str, TableSource]) -> dict[str, dict[str, bool]]:
    """Return the tables that each glob follows row by row, each with whether its rows must succeed."""
    globs = {name: table.parents for name, table in tables.items() if table.is_glob and table.parents}
    found: dict[str, dict[str, bool]] = {}
    if not globs:
        return found
    for job in (node.planned for node in nodes if node.planned):
        if job.table and job.table in globs and job.table not in found:
            followed = (parent for parent in globs[job.table] if parent not in job.needs + job.after_any)
            found[job.table] = {parent: any(name.startswith(f"{parent}/") for name in job.needs) for parent in followed}
    return found
