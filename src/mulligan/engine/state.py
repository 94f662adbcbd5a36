"""A run as its controller holds it in memory, and every change that the controller makes to its jobs and attempts.

All of it is read from the ledger and the plan, so it can be thrown away and built again at any time. That is how a
controller recovers from a crash, and how it takes in an edit, a cancel or a retry. `model/states.py` has the table of
legal changes.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from heapq import heappop, heappush
from itertools import count
from math import inf

from msgspec.structs import replace

from mulligan.backends.base import Handle, JobStatus
from mulligan.backends.registry import keeps_jobs
from mulligan.engine.backend_set import BackendSet, handle_of, pool_of
from mulligan.engine.environment import Environment
from mulligan.engine.graph import Graph, JobNode
from mulligan.engine.hard_limits import HardLimits
from mulligan.engine.histories import Histories
from mulligan.engine.observer import PendingEvents
from mulligan.engine.past_runs import size_needed
from mulligan.engine.results.outputs import Outputs
from mulligan.engine.results.staleness import CheckMode
from mulligan.engine.results.tracker import ResultTracker
from mulligan.engine.secrets import hide_from_debug_log
from mulligan.ledger.documents import count_states
from mulligan.ledger.records import AttemptRecord, JobRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.decisions import History, Placement
from mulligan.model.evidence import Refund
from mulligan.model.growth import Growth
from mulligan.model.jobs import Job, JobSpec, Plan
from mulligan.model.pools import Ladder, Pool, Step
from mulligan.model.resources import DIMENSIONS, Resources
from mulligan.model.states import GAVE_UP, LIVE, JobState, Stop
from mulligan.policy import in_place
from mulligan.policy.retry_policy import RetryPolicy

_MAX_CACHED_POLICIES = 256


class Timers:
    """Timers holds actions to take later. None is stored, since each controller sets its own from the ledger."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Callable[[float], None]]] = []
        self._numbers = count()  # They keep actions that are due together in order.

    @property
    def next_due(self) -> float:
        return self._heap[0][0] if self._heap else inf

    def call_at(self, time: float, action: Callable[[float], None]) -> None:
        """Arrange for an action to be called at this time or soon after, with the time that it then is."""
        heappush(self._heap, (time, next(self._numbers), action))

    def run_due(self, now: float) -> None:
        while self.next_due <= now:
            _, _, action = heappop(self._heap)
            action(now)


class LiveRun:
    """A LiveRun holds a run's jobs and live attempts, and makes every change to their states.

    Each method that changes something also sees that it is saved, and queues its event. The rest of the engine decides
    which to call. It must all happen inside the controller's transaction.
    """

    def __init__(
        self,
        store: RunStore,
        plan: Plan | None,
        backends: BackendSet,
        environment: Environment,
        events: PendingEvents,
        check_mode: CheckMode,
        adopted: Container[str] | None = None,
    ) -> None:
        """Bring the ledger into line with the plan, and load the run.

        Without a plan nothing can be decided, so only the attempts that were cancelled are followed. If the backends
        have already `adopted` attempts, any others are left to a later controller.
        """
        self.store = store
        self.backends = backends
        self.environment = environment
        self.events = events
        self.timers = Timers()
        self.needs_reload = False
        self.has_plan = plan is not None
        self._plan = plan
        hide_from_debug_log(plan.jobs if plan else ())
        self._retry_policies: dict[object, RetryPolicy] = {}
        self._histories = Histories(store)
        self._hard_limits = HardLimits(plan) if plan else None
        self.pools = self._save_pools(plan.pools if plan else {})
        self.outputs = Outputs(store, plan.directory if plan else None)
        self._results = ResultTracker(store, plan, self.outputs, check_mode) if plan else None

        attempts = store.live_attempts()
        if not plan:
            cancelled = (attempt for attempt in attempts if attempt.stop is Stop.CANCEL)
            attempts = [attempt for attempt in cancelled if adopted is None or attempt.key in adopted]
        nodes = list(self.results.nodes) if plan else []
        live_nodes = {node.record.id: node for node in nodes if node.record.state in LIVE}
        for job_id in {attempt.job_id for attempt in attempts} - live_nodes.keys():
            live_nodes[job_id] = JobNode(store.job_by_id(job_id), None)
            nodes.append(live_nodes[job_id])
        submits_ahead = any(pool.submit_ahead for pool in self.pools.values())
        tables = plan.table_sources if plan else {}
        self.graph = Graph(nodes, count_states(store), submits_ahead, tables, plan.left_out if plan else ())

        self.live: dict[str, JobNode] = {}  # By the key of the live attempt.
        self.live_by_pool = Counter[str]()
        self._unstarted: dict[str, JobNode] = {}
        for attempt in attempts:
            self._follow_attempt(live_nodes[attempt.job_id], attempt)

    @property
    def plan(self) -> Plan:
        """The plan as it was at loading. There is none unless `has_plan`, and then no job is launched or retried."""
        assert self._plan, "this controller has no plan"
        return self._plan

    @property
    def results(self) -> ResultTracker:
        """What is known of the jobs' files. Like `plan`, it is there only if `has_plan`."""
        assert self._results, "this controller has no plan"
        return self._results

    # Changes to the run as a whole.

    def propagate_all(self) -> None:
        """Work out which jobs are ready or blocked. Call it once after loading, when the pending hooks are known."""
        self.graph.propagate(*self.graph.nodes)
        self._release_abandoned_outputs()
        self._tell_keepers(node.record for node in self.graph.nodes)

    def add_job(self, job: Job, record: JobRecord) -> JobNode:
        """Take in a job that was added to the run after it was loaded."""
        hide_from_debug_log([job])
        node = JobNode(record, job)
        self.results.add(node, [self.graph.by_name[name].record for name in job.needs + job.after_any])
        self.graph.add(node)
        self._tell_keepers([record])
        return node

    def request_reload(self) -> None:
        """Have the controller load the run again, for a change that the graph cannot follow step by step."""
        self.needs_reload = True

    def save_jobs(self) -> None:
        """Write the records of the jobs that have changed. They are saved together, since one may change many times."""
        changed = self.graph.take_dirty()
        self.store.save_jobs(changed)
        self._tell_keepers(changed)

    # Changes to an attempt.

    def new_attempt(self, node: JobNode, placement: Placement, key: str, now: float) -> AttemptRecord:
        """Make the record of a job's next attempt. Pass it to `launch_attempt`, or to `record_abandoned_wait`."""
        record = node.record
        self._count_attempt(record, +1)
        return AttemptRecord(
            job_id=record.id,
            number=record.attempts,
            key=key,
            step=placement.step,
            pool=placement.pool.name,
            backend=placement.pool.backend,
            resources=placement.resources,
            created=now,
            lesson=placement.lesson,
            is_sized_down=placement.is_sized_down,
        )

    def launch_attempt(self, node: JobNode, attempt: AttemptRecord) -> None:
        """Record the intent to launch a new attempt, which makes it live and its job queued."""
        self.store.add_attempt(attempt)
        self._follow_attempt(node, attempt)
        self.graph.set_state(node, JobState.QUEUED)

    def record_abandoned_wait(self, node: JobNode, attempt: AttemptRecord) -> None:
        """Record a new attempt that is never submitted, and stands for a wait for room that was given up."""
        self.store.add_attempt(attempt)
        self.graph.mark_dirty(node)

    def mark_queued(self, node: JobNode, attempt: AttemptRecord, backend_id: str | None, reason: str | None) -> None:
        """Record that a backend has accepted an attempt, and why it has not started it yet."""
        attempt.backend_id = backend_id or attempt.backend_id
        self.store.save_attempt(attempt)
        if attempt.started is None:
            self.graph.set_state(node, JobState.QUEUED, reason)

    def mark_started(
        self, node: JobNode, attempt: AttemptRecord, at: float, machine: str | None, backend_id: str | None
    ) -> None:
        """Record that an attempt is running. If it was to be withdrawn, it is too late, and it runs on."""
        attempt.started = at
        attempt.node = machine
        attempt.backend_id = backend_id or attempt.backend_id
        if attempt.stop and attempt.stop.is_withdrawal:
            attempt.stop = None
        self.store.save_attempt(attempt)
        self.graph.set_state(node, JobState.RUNNING)
        self.events.attempt_started(node.record, attempt)

    def mark_grown(self, node: JobNode, attempt: AttemptRecord, size: Resources, at: float) -> None:
        """Record that a running attempt's limits have been raised."""
        record = node.record
        attempt.grown = (*(attempt.grown or ()), Growth(at, attempt.resources, size))
        attempt.resources = size
        if (size.memory or 0) >= (record.requested.memory or inf):
            attempt.is_sized_down = False
        self.store.save_attempt(attempt)
        self.events.attempt_grown(record, attempt)

    def keep_growth(self, node: JobNode, attempt: AttemptRecord) -> None:
        """Give a job the size that its attempt grew to and needed. Call it once the peak and the cause are known."""
        if attempt.grown:
            self.set_size(node, in_place.kept_size(node.record.size, attempt.launched_with, size_needed(attempt)))

    def stop_attempt(self, attempt: AttemptRecord, why: Stop) -> None:
        """Ask for a live attempt to be stopped. It stays live until its backend confirms that."""
        attempt.stop = why
        self.store.save_attempt(attempt)
        self.backends.stop(attempt)

    def unfollow_attempt(self, attempt: AttemptRecord, has_succeeded: bool) -> None:
        """Stop counting an attempt as live. Then call `end_attempt` or `forget_attempt`."""
        node = self.live.pop(attempt.key)
        node.attempt = None
        self._unstarted.pop(attempt.key, None)
        self.live_by_pool[attempt.pool] -= 1
        if not has_succeeded:
            self.graph.set_chain_parent(node, None)

    def end_attempt(self, node: JobNode, attempt: AttemptRecord) -> None:
        """Save an attempt whose end, cause and decision have been filled in."""
        self.store.save_attempt(attempt)
        self.events.attempt_ended(node.record, attempt)

    def forget_attempt(self, node: JobNode, attempt: AttemptRecord) -> None:
        """Delete an attempt that was withdrawn before it started, as though it had never been launched."""
        self.store.forget_attempt(attempt)
        self._count_attempt(node.record, -1)
        node.record.stale = attempt.reason

    def refund_attempt(self, attempt: AttemptRecord, refund: Refund, reason: str) -> None:
        """Give back the budget that an earlier attempt was charged."""
        attempt.budget = None
        attempt.refund = refund
        attempt.decision = f"{attempt.decision}; refunded later, since {reason}"
        self.store.save_attempt(attempt)
        self._histories.forget(attempt.job_id)

    # Changes to a job.

    def set_waiting(self, node: JobNode, due: float | None = None) -> None:
        """Make a job wait for its next attempt, which may not be launched before `due`."""
        node.record.due = due
        node.record.ended = None
        self.graph.set_state(node, JobState.WAITING)

    def end_job(self, node: JobNode, state: JobState, ended: float, note: str | None = None) -> None:
        """Put a job in a final state."""
        node.record.ended = ended
        node.record.due = None
        if state in GAVE_UP and not node.is_removed:
            self.results.record_giving_up(node, ended, was_unlaunched=note is not None)
        self.graph.set_state(node, state, note)

    def fail_unlaunched(self, node: JobNode, reason: str, advice: str | None, now: float) -> None:
        """Give up on a job for which no attempt can be launched."""
        node.record.advice = advice
        node.record.stale = None
        self.end_job(node, JobState.FAILED, now, reason)
        node.record.could_not_launch = True

    def set_blocked(self, name: str, reason: str | None) -> None:
        """Block a job, or free it if there is no reason, as its backend says. That may be late, and is then ignored."""
        node = self.graph.by_name.get(name)
        if node is None or node.record.state not in (JobState.WAITING, JobState.BLOCKED):
            return
        if node.record.state is JobState.BLOCKED:
            self.graph.set_state(node, JobState.WAITING)
            self.request_reload()  # The graph has settled it.
        if reason:
            self.graph.set_state(node, JobState.BLOCKED, reason)
            self.graph.propagate(node)

    def hold(self, node: JobNode, reason: str) -> None:
        self.graph.set_state(node, JobState.HELD, reason)

    def release(self, nodes: list[JobNode]) -> None:
        """Make held jobs wait again."""
        for node in nodes:
            self.graph.set_state(node, JobState.WAITING)
        self.graph.propagate(*nodes)

    def set_size(self, node: JobNode, size: Resources) -> None:
        """Record the size that a job has grown to. Only the amounts that differ from its request are stored."""
        for dimension in DIMENSIONS:
            if size.get(dimension) == node.record.requested.get(dimension):
                size = size.with_amount(dimension, None)
        node.record.grown = size
        self.graph.mark_dirty(node)

    def renew_budgets(self, node: JobNode) -> None:
        """Stop charging a job for the attempts that it has had so far."""
        node.record.granted_after = node.record.attempts
        node.record.remakes_output = False
        self.graph.mark_dirty(node)

    def note_wait(self, node: JobNode, *, since: float | None = None, reason: str | None = None) -> None:
        """Record since when a ready job has waited for room, or what else it waits for."""
        node.record.due = node.record.due or since
        node.record.note = reason or node.record.note
        self.graph.mark_dirty(node)

    def update_checkpoint(self, node: JobNode) -> bool:
        """Record what a job's checkpoint holds now, and return whether it has advanced."""
        record = node.record
        before = record.checkpoint
        record.checkpoint = self.environment.checkpoint(self.store.layout.checkpoint(record))
        self.graph.mark_dirty(node)
        return record.checkpoint not in (0, before)

    # Questions.

    def live_attempts(self) -> list[tuple[JobNode, AttemptRecord]]:
        return [(node, node.attempt) for node in self.live.values() if node.attempt]

    def withdrawable_attempts(self) -> list[tuple[JobNode, AttemptRecord]]:
        """Return the live attempts of the plan's jobs that have neither started nor been asked to stop."""
        self._unstarted = {
            key: node for key, node in self._unstarted.items() if node.attempt and not node.attempt.started
        }
        nodes = (node for node in self._unstarted.values() if not node.is_removed)
        return [(node, node.attempt) for node in nodes if node.attempt and not node.attempt.stop]

    def pending_tables(self) -> list[str]:
        """Return the tables that are to be read again, since their parents have yet to end."""
        tables = self.plan.table_sources if self.has_plan else {}
        return [name for name, table in tables.items() if not self.graph.have_ended(table.parents)]

    def retry_policy(self, node: JobNode) -> RetryPolicy:
        """Return a job's retry policy, within the limits that its backends report now. Equal ones are one object."""
        spec = node.job.spec
        pinned = node.record.pinned_pool
        ladder = self._ladder(spec, pinned)
        limits = {step.pool.name: self._limits(step.pool, spec) for step in ladder}
        hard_limits = self._hard_limits.of(node.job) if self._hard_limits else frozenset()
        watched_pools = self._watched_pools(ladder, spec) if spec.has_auto_memory else frozenset()
        key = id(spec.ladder), id(spec.retry), pinned, hard_limits, watched_pools, *limits.values()
        if key not in self._retry_policies:
            if len(self._retry_policies) > _MAX_CACHED_POLICIES:
                self._retry_policies.clear()
            written = RetryPolicy.of(ladder, spec.retry, limits)
            may_grow = written.in_place - hard_limits
            self._retry_policies[key] = replace(written, in_place=may_grow, watched_pools=watched_pools)
        return self._retry_policies[key]

    def history(self, node: JobNode) -> History:
        """Return what the ledger has of a job's attempts since it was last given fresh budgets."""
        record = node.record
        if record.attempts <= record.granted_after:
            return History(record.size)
        return self._histories.of(record, self.retry_policy(node))

    def placement_of(self, attempt: AttemptRecord) -> Placement:
        launched_with = attempt.launched_with if attempt.grown else None
        return Placement(attempt.step, pool_of(attempt, self.pools), attempt.resources, launched_with=launched_with)

    def handle_of(self, node: JobNode, attempt: AttemptRecord) -> Handle:
        return handle_of(node.record, attempt, self.pools, self.store.layout)

    def _tell_keepers(self, records: Iterable[JobRecord]) -> None:
        """Queue the states of those of these jobs that their backends hold."""
        if any(keeps_jobs(pool.backend) for pool in self.pools.values()):
            for record in records:
                node = self.graph.by_name.get(record.name)
                if node and (keeper := node.keeper):
                    settings = node.job.spec.settings[keeper]
                    self.backends.tell(keeper, JobStatus(record.name, record.state, record.note, settings))

    def _follow_attempt(self, node: JobNode, attempt: AttemptRecord) -> None:
        """Count an attempt as live, and let its job's dependants queue behind it if its pool submits ahead."""
        node.attempt = attempt
        self.live[attempt.key] = node
        self.live_by_pool[attempt.pool] += 1
        self._unstarted[attempt.key] = node
        if self.pools[attempt.pool].submit_ahead and not attempt.stop:
            self.graph.set_chain_parent(node, attempt)

    def _count_attempt(self, record: JobRecord, change: int) -> None:
        if self.has_plan:
            self.results.versions.count_attempt(record, change)
        record.attempts += change

    def _release_abandoned_outputs(self) -> None:
        """Release the outputs of attempts that were ended without a controller, as when a project is copied."""
        busy = {attempt.job_id for attempt in self.store.live_attempts()}
        busy.update(hook.job_id for hook in self.store.pending_hooks() if hook.job_id)
        for job_id in {output.job_id for output in self.store.files.claimed_outputs()} - busy:
            record = self.store.job_by_id(job_id)
            self.outputs.release(record, self.store.attempts(record)[-1])

    def _limits(self, pool: Pool, spec: JobSpec) -> Resources:
        return self.backends[pool.backend].limits(pool, spec.settings.get(pool.backend, {}))

    def _watched_pools(self, ladder: Ladder, spec: JobSpec) -> frozenset[str]:
        """Return the pools in which something will be there to raise the memory limit of such a job."""
        return frozenset(
            pool.name
            for pool in (step.pool for step in ladder)
            if self.backends[pool.backend].will_grow_memory(pool, spec.settings.get(pool.backend, {}))
        )

    def _ladder(self, spec: JobSpec, pinned: str | None) -> Ladder:
        """Return a job's own ladder, or one step with unlimited tries if `retry --pool` has pinned it to a pool."""
        if pinned is None or pinned not in self.plan.pools:
            return spec.ladder
        steps = (step for step in spec.ladder if step.pool.name == pinned)
        return (replace(next(steps, Step(self.pools[pinned])), tries=None),)

    def _save_pools(self, current: Mapping[str, Pool]) -> Mapping[str, Pool]:
        """Add the plan's pools to those that the run has had, so that live attempts can be found without the plan."""
        run = self.store.run()
        run.pools = {**run.pools, **current}
        self.store.save_run(run)
        return run.pools
