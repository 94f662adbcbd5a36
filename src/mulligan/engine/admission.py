"""Admission control: keeping back jobs that are ready, when to launch them would waste compute.

A job is held, which is a state that it keeps until something changes, if its table seems wholly broken or the run has
spent its `max_cost`. It is only delayed during an outage, while the first rows of its table show how much memory they
need, while as many of its table's rows are live as `max_running` allows, or while the live attempts are expected to
spend what is left.
"""

from collections import Counter, deque
from collections.abc import Iterable
from math import inf

from mulligan.engine.graph import JobNode
from mulligan.engine.hooks import Hooks, held_message
from mulligan.engine.learning import LearningTracker
from mulligan.engine.state import LiveRun
from mulligan.ledger.records import AttemptRecord
from mulligan.model.evidence import Refund
from mulligan.model.retry import LearningFeature
from mulligan.model.states import LIVE, JobState, Pause, Stop
from mulligan.model.text import plural
from mulligan.policy import outcomes
from mulligan.policy.learning.cost import CostLimit, LiveAttempt
from mulligan.policy.learning.outages import Outage

_RECHECK_INTERVAL = 2.0  # For what depends on a backend that has yet to answer.
_MIN_RECOUNT_INTERVAL = 0.05
_DELAY_NOTICES = {
    Pause.COST_COMMITTED: "Launches wait, since the attempts under way are expected to reach max_cost. "
    "A job of unknown length is taken to run for its `time`, or else for a day.",
    Pause.SIZING: "Rows with `memory: auto` wait until the first few have shown what they need.",
}


class AdmissionControl:
    """AdmissionControl holds or delays ready jobs as the learner advises, and tells the user why."""

    def __init__(self, run: LiveRun, learning: LearningTracker, hooks: Hooks) -> None:
        self._run = run
        self._learning = learning
        self._learner = learning.learner
        self._hooks = hooks
        self.next_due = inf  # When `review` should be called, even if nothing happens.

        max_cost = run.plan.max_cost if run.has_plan else None
        spent = None if max_cost is None else run.store.cost()
        self._cost = CostLimit(max_cost, spent or 0)
        self._is_cost_reached = self._cost.is_spent

        self._live_by_table = Counter[str | None]()
        self._outage_probes: set[JobNode] = set()  # Launched during the outage, to find out whether it is over.
        self._held_tables: set[str] = set()
        self._reported_tables: set[str] = set()  # The held tables whose canaries have all failed too.
        self._last_delayed: JobNode | None = None

        # What an earlier controller announced is not announced again.
        record = run.store.run()
        self._pause = record.pause
        self._notice = record.notice
        self._announced: set[Pause] = set()
        if self._is_cost_reached or self._pause is Pause.COST_REACHED:
            self._announced.add(Pause.COST_REACHED)
        for node, attempt in run.live_attempts():
            self.on_launch(node, attempt)

    def restore_holds(self) -> None:
        """Hold again what was held before the run was loaded. Call it once the graph says which jobs are ready."""
        self._held_tables = set(filter(self._learning.is_table_held, self._learning.rows_by_table))
        self.hold_ready_jobs()
        self._reported_tables = set(filter(self._have_canaries_failed, self._held_tables))

    def hold_ready_jobs(self) -> None:
        """Hold any of the jobs that have just become ready, if their table or the run's cost calls for it."""
        if self._is_cost_reached or self._held_tables:
            graph = self._run.graph
            self._hold_if_due(graph.ready)
            graph.ready = deque(node for node in graph.ready if node.is_ready)

    def must_delay(self, node: JobNode, now: float) -> bool:
        """Return whether a ready job must wait for now, although it is not held."""
        if self._is_throttled(node):
            return True
        if pause := self._reason_to_delay(node):
            self._last_delayed = node
            if self._pause is None:
                self._save_notice(pause, _DELAY_NOTICES[pause])
            self._announce_once(pause, _DELAY_NOTICES[pause])
            return True
        outage = self._outage_pausing(node)
        if outage is None:
            return False
        # One job that the outage struck may probe it at a time, and so may one that it did not.
        was_struck = node.record.id in outage.jobs
        probes = (probe for probe in self._outage_probes if self._outage_pausing(probe))
        is_probing = any((probe.record.id in outage.jobs) == was_struck for probe in probes)
        return is_probing or now < outage.next_probe(was_struck)

    def should_withdraw(self, node: JobNode) -> bool:
        """Return whether a job should not be in a backend's queue, since it is to be held or an outage pauses it."""
        is_paused = self._outage_pausing(node) is not None and node not in self._outage_probes
        return is_paused or self._reason_to_hold(node) is not None

    def on_job_added(self, node: JobNode) -> None:
        """Take in a job that was added to the run. It may make its table large enough to hold, or be a new canary."""
        table = node.job.table
        if table and self._learning.is_table_held(table):
            self._update_table(table)
            canaries = self._learner.breakers[table].canaries()
            self._release(self._learning.nodes_by_id[job_id] for job_id in canaries)

    def on_launch(self, node: JobNode, attempt: AttemptRecord) -> None:
        self._live_by_table[node.record.table_name] += 1
        outage = self._outage_pausing(node)
        if outage and attempt.created >= outage.noticed:
            self._outage_probes.add(node)
        if self._cost.max_cost < inf:
            self._count_cost(node, attempt, elapsed=None)

    def on_exit(self, node: JobNode, attempt: AttemptRecord) -> None:
        """Take in an attempt that is no longer live. Call it once its job's state says what became of it."""
        table = node.record.table_name
        self._live_by_table[table] -= 1
        self._outage_probes.discard(node)
        self._cost.settled += attempt.cost or 0
        if table and (table in self._held_tables or self._learning.is_table_held(table)):
            self._hold_if_due([node])
            self._update_table(table)

    def review(self, now: float) -> None:
        """Bring the holds, the pause and its notice up to date. It is called after the updates of each step."""
        self.next_due = inf
        self._review_outage(now)
        if self._cost.max_cost < inf:
            self._review_cost(now)
        self.hold_ready_jobs()
        self._update_notice()

    # Outages.

    def _review_outage(self, now: float) -> None:
        """End the outage if a probe has lasted long enough, and otherwise work out when to look again."""
        outages = self._learner.outages
        running = self._learner.running.values()
        # A backend that has yet to answer may know that the probe has failed.
        if outages.current and not self._run.backends.is_busy():
            outages.check_running(running, now)
        outage = outages.current
        if outage is None:
            self._outage_probes.clear()
            return
        next_check = outages.next_check(running)
        self.next_due = next_check if next_check > now else now + _RECHECK_INTERVAL
        for next_probe in outage.next_probe(was_struck=True), outage.next_probe(was_struck=False):
            if next_probe > now:
                self.next_due = min(self.next_due, next_probe)

    def _outage_pausing(self, node: JobNode) -> Outage | None:
        """Return the current outage, if it pauses this job."""
        outage = self._learner.outages.current
        if outage is None or node.is_removed or LearningFeature.OUTAGES not in node.job.spec.learn:
            return None
        return outage if outage.pauses(node.job.table or node.job.name) else None

    # Cost.

    def _review_cost(self, now: float) -> None:
        """Count what the live attempts have cost so far, and hold every other job once the money is spent."""
        cost = self._cost
        cost.forget_live_attempts()
        is_spent_by_ended_attempts = cost.is_spent
        for node, attempt in self._run.live_attempts():
            self._count_cost(node, attempt, None if attempt.started is None else max(0, now - attempt.started))
        self.next_due = min(self.next_due, now + max(cost.seconds_left, _MIN_RECOUNT_INTERVAL))
        if cost.is_spent == self._is_cost_reached:
            return
        if cost.is_spent and not is_spent_by_ended_attempts and self._run.backends.is_busy():
            # A backend that has yet to answer may know that an attempt ended long ago.
            self.next_due = min(self.next_due, now + _RECHECK_INTERVAL)
            return
        self._is_cost_reached = cost.is_spent
        if self._is_cost_reached:
            self._hold_if_due(self._run.graph.nodes)
        else:
            self._release(self._run.graph.nodes)

    def _count_cost(self, node: JobNode, attempt: AttemptRecord, elapsed: float | None) -> None:
        """Add a live attempt to what the run is expected to spend. `elapsed` is None if it has not started."""
        price = self._run.pools[attempt.pool].price
        if not price:
            return
        name = node.record.table_name or node.record.name
        estimator = self._learner.estimators.get(name)
        live = LiveAttempt(
            spec_name=name,
            rate=price.of(attempt.resources, seconds=1),
            elapsed=elapsed,
            spent=attempt.cost_until(price, (attempt.started or 0) + (elapsed or 0)),
            time_limit=attempt.resources.time,
            usual_duration=estimator.usual_duration(node.job.resources) if estimator and node.planned else None,
            finished_siblings=estimator.finished if estimator else 0,
        )
        self._cost.add(live)

    # Broken tables.

    def _update_table(self, table: str) -> None:
        """Hold or release a table's rows as its breaker says, and report it once its canaries have failed too."""
        rows = self._learning.rows_by_table[table]
        if not self._learning.is_table_held(table):
            self._held_tables.discard(table)
            self._reported_tables.discard(table)
            self._release(rows)
            return
        if table not in self._held_tables:
            self._held_tables.add(table)
            self._hold_if_due(rows)
        if table not in self._reported_tables and self._have_canaries_failed(table):
            self._reported_tables.add(table)
            self._report_broken_table(table, [node for node in rows if node.record.state is JobState.HELD])

    def _have_canaries_failed(self, table: str) -> bool:
        """Return whether a held table has no row left that could still show it to work."""
        if self._live_by_table[table]:
            return False
        canaries = self._learner.breakers[table].canaries()
        states = {self._learning.nodes_by_id[job_id].record.state for job_id in canaries}
        return states.isdisjoint(LIVE | {JobState.WAITING})

    def _report_broken_table(self, table: str, held: list[JobNode]) -> None:
        if not held:
            return
        self._run.events.message(f"{table} seems wholly broken, so {plural(len(held), 'row is', 'rows are')} held.")
        if self._run.plan.notify:
            self._hooks.notify(held_message(self._run.store, table, len(held), held[0].record.note))

    # Holding and delaying.

    def _reason_to_hold(self, node: JobNode) -> str | None:
        if self._is_cost_reached:
            return f"the run has reached its max_cost of {self._cost.max_cost:g} (raise it to go on)"
        breaker = self._learner.breakers.get(node.record.table_name or "")
        if breaker and breaker.holds(node.record.id):
            first = next(iter(breaker.alike_failures.values()))
            return f"no row of {first.spec_name} has succeeded, and several failed alike ({first.evidence})"
        return None

    def _is_throttled(self, node: JobNode) -> bool:
        """Return whether a row must wait for one of its table's attempts to end, because of `max_running`."""
        job = node.job
        if job.spec.max_running is None or job.spec.is_throttled_by_backend or not job.table:
            return False
        return self._live_by_table[job.table] >= job.spec.max_running

    def _reason_to_delay(self, node: JobNode) -> Pause | None:
        """Return why a job must wait for attempts that are live, if it must. Outages are dealt with apart."""
        job = node.job
        if self._cost.is_committed and any(step.pool.price for step in job.spec.ladder):
            return Pause.COST_COMMITTED
        if not job.table or node.record.attempts or self._learning.deadline < inf:
            return None
        if self._live_by_table[job.table] < self._learner.max_live_rows(job):
            return None
        # A row that may not be restarted is never given less memory, so it would wait for nothing.
        return Pause.SIZING if outcomes.may_refund(self._run.retry_policy(node), Refund.SIZING) else None

    def _hold_if_due(self, nodes: Iterable[JobNode]) -> None:
        """Hold those of these jobs that should be.

        One with an attempt that has not started has that withdrawn first.
        """
        for node in nodes:
            attempt = node.attempt
            is_withdrawable = attempt is not None and not (attempt.started or attempt.stop)
            reason = self._reason_to_hold(node) if node.is_ready or is_withdrawable else None
            if reason and attempt:
                self._run.stop_attempt(attempt, Stop.REVISE)
            elif reason:
                self._run.hold(node, reason)

    def _release(self, nodes: Iterable[JobNode]) -> None:
        """Make held jobs wait again. Any that has another reason to be held will be, before it can be launched."""
        self._run.release([node for node in nodes if node.record.state is JobState.HELD])

    # Telling the user.

    def _update_notice(self) -> None:
        """Announce the start or end of a pause, and keep the run's notice true to the strongest reason for one."""
        outage = self._learner.outages.current
        if outage is None and self._pause is Pause.OUTAGE:
            self._run.events.message("The outage is over. Launches go on.")
        notices: dict[Pause, str] = {}
        if outage:
            paused = "Launches are paused for an outage, while a job or two at a time probe it"
            notices[Pause.OUTAGE] = f"{paused}: {outage.first.evidence}"
            if self._pause is not Pause.OUTAGE:
                self._run.events.message(notices[Pause.OUTAGE])
        if self._is_cost_reached:
            reached = f"The run has passed its max_cost of {self._cost.max_cost:g}, so no more attempts start."
            self._announce_once(Pause.COST_REACHED, reached)
            if not self._run.graph.is_finished:
                notices[Pause.COST_REACHED] = reached
        delayed = self._last_delayed
        if delayed and delayed.is_ready and (pause := self._reason_to_delay(delayed)):
            notices[pause] = _DELAY_NOTICES[pause]
        self._save_notice(*next(iter(notices.items()), (None, None)))

    def _announce_once(self, pause: Pause, notice: str) -> None:
        if pause not in self._announced:
            self._announced.add(pause)
            self._run.events.message(notice)

    def _save_notice(self, pause: Pause | None, notice: str | None) -> None:
        """Record why launches are paused, for `status` to show."""
        if (pause, notice) == (self._pause, self._notice):
            return
        self._pause = pause
        self._notice = notice
        record = self._run.store.run()
        record.pause = pause
        record.notice = notice
        self._run.store.save_run(record)
