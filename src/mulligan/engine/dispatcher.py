"""Taking jobs from ready to launched: when each is due, where it goes, and whether there is room."""

from collections import defaultdict
from functools import partial
from math import inf

from mulligan import policy
from mulligan.engine.admission import AdmissionControl
from mulligan.engine.graph import JobNode
from mulligan.engine.launch_builder import attempt_launch, attempt_values
from mulligan.engine.learning import LearningTracker
from mulligan.engine.queue import MIN_RECHECK_INTERVAL, LaunchQueue, LaunchResult, QueueEntry, Requeuer
from mulligan.engine.results.tracker import Obstacle
from mulligan.engine.state import LiveRun
from mulligan.engine.updates import UpdateHandler
from mulligan.model.decisions import Placement
from mulligan.model.pools import Pool
from mulligan.model.retry import LearningFeature
from mulligan.model.states import JobState

_LOOP_ADVICE = (
    "If this job or a later one writes that file, declare it under that job's `outputs`, or leave it out of `sources`. "
    "If another run writes it, give each its own. If you were only editing it, run the job again."
)
_VANISHING_ADVICE = "Something removes that file before any job reads it. Once that has stopped, run the job again."


class Dispatcher:
    """A Dispatcher places each ready job in the queue of a pool, and launches from those queues as room allows.

    Retries go before first attempts, so that a job which has grown is not starved by the smaller ones behind it.
    """

    def __init__(
        self, run: LiveRun, updates: UpdateHandler, learning: LearningTracker, admission: AdmissionControl
    ) -> None:
        self._run = run
        self._graph = run.graph
        self._updates = updates
        self._learning = learning
        self._admission = admission
        self._requeuer = Requeuer(run, updates, learning, admission)
        self._retries: defaultdict[str, LaunchQueue] = defaultdict(LaunchQueue)  # By pool.
        self._first_attempts: defaultdict[str, LaunchQueue] = defaultdict(LaunchQueue)
        paced_pools = (name for name, pool in run.pools.items() if pool.launch_interval)
        self._last_launch = {name: run.store.last_launch(name) or -inf for name in paced_pools}
        self._max_running = run.store.run().source.max_running or inf
        self._now = -inf  # The time of the present step.
        self.awaited_runs: set[int] = set()  # The ids of the runs with an attempt that holds an output of this one.

    def next_due(self) -> float:
        """Return when `dispatch` should next be called, even if nothing happens."""
        return min(
            self._run.timers.next_due, self._admission.next_due, self._requeuer.next_review, self.next_paced_launch()
        )

    def next_paced_launch(self) -> float:
        """Return when the next launch can go that only a pool's `launch_interval` holds back."""
        soonest = inf
        for name in self._last_launch:
            pool = self._run.pools[name]
            is_wanted = self._retries[name] or self._first_attempts[name] or self._graph.submit_ahead_candidates
            if is_wanted and not self._is_full(pool) and self._opens_at(pool) > self._now:
                soonest = min(soonest, self._opens_at(pool))
        return soonest

    def dispatch(self, now: float) -> None:
        """Launch every job that can be launched now, and run the timers that are due."""
        self._now = now
        self._requeuer.review(now)
        while True:
            self._enqueue_ready_jobs()
            self._launch_from_queues()
            self._run.timers.run_due(now)  # Only now, so that a job moves on only if its pool has just refused it.
            if not self._graph.ready:
                break
        self._submit_ahead()

    def _enqueue_ready_jobs(self) -> None:
        """Queue each job that has become ready, or set a timer if it is still backing off."""
        while self._graph.ready:
            self._admission.hold_ready_jobs()
            nodes = sorted(self._graph.ready, key=_retry_order)
            self._graph.ready.clear()
            for node in nodes:
                if not node.is_ready:
                    continue
                node.generation += 1  # It may already be in a queue, or have a timer.
                if node.record.due and node.record.due > self._now:
                    self._enqueue_again_at(node, node.record.due)
                else:
                    self._enqueue(node)

    def _enqueue_again_at(self, node: JobNode, time: float) -> None:
        """Have a ready job placed anew at this time, unless it has changed by then."""
        generation = node.generation

        def enqueue_again(_now: float) -> None:
            if node.generation == generation:
                self._graph.ready.append(node)

        self._run.timers.call_at(time, enqueue_again)

    def _enqueue(self, node: JobNode) -> None:
        """Place a job that is due and put it in its pool's queue, or give up on it if it cannot run."""
        run = self._run
        job = node.job
        if node.record.is_looping:
            reason = f"its own run keeps making it stale ({node.record.stale})"
            advice = _VANISHING_ADVICE if node.record.remakes_output else _LOOP_ADVICE
            self._updates.fail_unlaunched(node, reason, advice, self._now)
            return
        placement = self._learning.place_next(node, self._now)
        if placement is None:
            reason = policy.explain_no_fit(run.retry_policy(node), run.history(node))
            run.set_size(node, node.record.requested)  # If `retry --memory` was to blame, a plain `retry` can now work.
            self._updates.fail_unlaunched(node, reason, None, self._now)
            return
        entry = QueueEntry(node, placement, node.generation)
        if node.record.attempts:
            self._retries[placement.pool.name].add(entry, kind=job.table or job.name, takes_turns_as=None)
        else:
            takes_turns_as = job.table if LearningFeature.SIZING in job.spec.learn else None
            self._first_attempts[placement.pool.name].add(entry, kind=job.table, takes_turns_as=takes_turns_as)
        self._requeuer.watch_entry(entry, self._now)
        leaves_spot_at = self._learning.leaves_spot_at(node, placement, self._now)
        if self._now < leaves_spot_at < inf:
            self._enqueue_again_at(node, max(leaves_spot_at, self._now + MIN_RECHECK_INTERVAL))

    def _launch_from_queues(self) -> None:
        """Serve each pool's retries, and then its first attempts unless a retry waits for room on the same backend."""
        kept_for_retries = set()
        for name, queue in self._retries.items():
            pool = self._run.pools[name]
            if queue.serve(partial(self._is_open, pool), self._launch_entry):
                kept_for_retries.add(pool.backend)
        for name, queue in self._first_attempts.items():
            pool = self._run.pools[name]
            if pool.backend not in kept_for_retries:
                queue.serve(partial(self._is_open, pool), self._launch_entry)

    def _launch_entry(self, entry: QueueEntry) -> LaunchResult:
        """Try to launch the job at the head of a queue. It is placed again first, since more may be known by now."""
        node = entry.node
        if self._admission.must_delay(node, self._now):
            return LaunchResult.DELAYED
        placement = self._learning.place_next(node, self._now) or entry.placement
        pool = placement.pool
        queued_for = entry.placement.pool
        can_go_at_once = pool.name == queued_for.name or (pool.backend == queued_for.backend and self._is_open(pool))
        if not can_go_at_once:
            self._graph.ready.append(node)  # It joins the queue of its new pool.
        elif self._must_reload_before(node):
            pass  # The reload makes it ready again.
        elif obstacle := self._run.results.find_obstacle(node, pool):
            self._handle_obstacle(node, obstacle)
        elif not self._launch(node, placement):
            return LaunchResult.NO_ROOM
        return LaunchResult.DEQUEUED

    def _must_reload_before(self, node: JobNode) -> bool:
        """Return whether the run must be loaded again before this job is launched, as when a file it reads is gone."""
        if not self._run.needs_reload and self._run.results.must_reload_before(node, self._now):
            self._run.request_reload()
        return self._run.needs_reload

    def _handle_obstacle(self, node: JobNode, obstacle: Obstacle) -> None:
        """Give up on a job whose outputs cannot be cleared, or look again later if another attempt holds one."""
        if obstacle.holding_run is None:
            self._updates.fail_unlaunched(node, obstacle.reason, obstacle.advice, self._now)
            return
        if obstacle.holding_run not in self.awaited_runs:
            self.awaited_runs.add(obstacle.holding_run)
            self._run.events.message(f"{node.record.name} waits: {obstacle.reason}")
        self._run.note_wait(node, reason=obstacle.reason)
        node.generation += 1
        self._enqueue_again_at(node, self._now + MIN_RECHECK_INTERVAL)

    def _submit_ahead(self) -> None:
        """Queue jobs in a backend behind their live parents, with whatever room the ready jobs have left."""
        candidates = self._graph.submit_ahead_candidates
        while candidates:
            node = candidates.popleft()
            placement = self._place_ahead(node)
            after = placement and self._graph.chain_parent_keys(node.job, placement.pool.backend)
            if placement and after and not (self._is_open(placement.pool) and self._launch(node, placement, after)):
                candidates.appendleft(node)
                return

    def _place_ahead(self, node: JobNode) -> Placement | None:
        """Return where a job that still waits for its parents could be queued, if anywhere."""
        record = node.record
        only_awaits_parents = node.unmet and record.state is JobState.WAITING and not node.blocker
        is_due = not node.pending_hooks and (record.due or 0) <= self._now
        if not (only_awaits_parents and is_due) or self._admission.should_withdraw(node):
            return None
        placement = self._learning.place_next(node, self._now)
        if placement is None or not placement.pool.submit_ahead or self._admission.must_delay(node, self._now):
            return None
        if not self._run.results.can_submit_ahead(node, placement.pool) or self._must_reload_before(node):
            return None
        return placement

    def _launch(self, node: JobNode, placement: Placement, after: tuple[str, ...] = ()) -> bool:
        """Record an attempt and queue its submission, or return False if its backend has no room for it."""
        run = self._run
        key = run.environment.new_key()
        backend = placement.pool.backend
        reserve = partial(run.backends[backend].reserve, key, placement.resources)
        if not run.events.admit_launch(node.record, backend, reserve):
            return False
        attempt = run.new_attempt(node, placement, key, self._now)
        run.results.prepare_attempt(node, attempt, partial(attempt_values, run, node, attempt))
        self._updates.log_files.on_launch(node, attempt)
        run.launch_attempt(node, attempt)
        run.backends.submit(attempt_launch(run, node, attempt, placement, after))
        if placement.pool.launch_interval:
            self._last_launch[placement.pool.name] = self._now
        self._learning.on_launch(node, placement)
        self._admission.on_launch(node, attempt)
        self._requeuer.watch_attempt(node, attempt)
        return True

    def _is_open(self, pool: Pool) -> bool:
        """Return whether a pool's `max_running` and `launch_interval` allow a launch now."""
        return not self._is_full(pool) and self._opens_at(pool) <= self._now

    def _is_full(self, pool: Pool) -> bool:
        if len(self._run.live) >= self._max_running:
            return True
        return pool.max_running is not None and self._run.live_by_pool[pool.name] >= pool.max_running

    def _opens_at(self, pool: Pool) -> float:
        return self._last_launch[pool.name] + pool.launch_interval if pool.launch_interval else -inf


def _retry_order(node: JobNode) -> float:
    """Order retries by when they fell due, so that a new controller keeps the order of the one before it."""
    return (node.record.due or 0) if node.record.attempts else 0
