"""Handling what a backend reports about an attempt: recording it, diagnosing a failure, and applying the decision."""

from functools import partial

from mulligan import policy
from mulligan.backends.base import AttemptUpdate, Ended, Grown, Queued, Started, StartedWithSize
from mulligan.backends.files import stdout_path_for
from mulligan.backends.registry import backend_class
from mulligan.engine.admission import AdmissionControl
from mulligan.engine.advice import advice_for
from mulligan.engine.checkpoints import record_own_checkpoint
from mulligan.engine.graph import JobNode
from mulligan.engine.hooks import Hooks, gave_up_message
from mulligan.engine.learning import LearningTracker
from mulligan.engine.log_ends import save_log_end
from mulligan.engine.log_files import LogFiles
from mulligan.engine.secrets import environments_of, safe_text
from mulligan.engine.siblings import SiblingLogs
from mulligan.engine.state import LiveRun
from mulligan.ledger.records import CANCELLED_BY_OWNER, AttemptRecord, HookKind
from mulligan.model.decisions import Action, Decision
from mulligan.model.evidence import Basis, Cause, Diagnosis, Evidence
from mulligan.model.jobs import Job
from mulligan.model.resources import Resources, format_duration
from mulligan.model.retry import LearningFeature
from mulligan.model.states import JobState, Stop
from mulligan.policy import growth, outcomes

_INTERRUPTED = "its controller was interrupted"
_STALL_ADVICE = "If it was only quiet, raise `stall`, or have it print as it goes (for Python, PYTHONUNBUFFERED=1)."


class UpdateHandler:
    """An UpdateHandler takes an attempt from its launch to its end, as its backend reports.

    It gathers the facts, and applies what the policy decides. It makes no decision about a retry itself.
    """

    def __init__(self, run: LiveRun, hooks: Hooks, learning: LearningTracker, admission: AdmissionControl) -> None:
        self._run = run
        self._hooks = hooks
        self._learning = learning
        self._admission = admission
        self._siblings = SiblingLogs(run)
        self.log_files = LogFiles(run)
        for node, attempt in run.live_attempts():
            self._watch_for_stall(node, attempt)

    def handle(self, update: AttemptUpdate, now: float) -> None:
        """Apply one update. One about an attempt that is no longer live is late, and is ignored."""
        node = self._run.live.get(update.key)
        if node is None or node.attempt is None:
            return
        attempt = node.attempt
        if isinstance(update, Queued):
            reason = update.reason and safe_text(update.reason, node.planned)
            self._run.mark_queued(node, attempt, update.backend_id, reason)
        elif isinstance(update, Started):
            self._handle_start(node, attempt, update)
        elif isinstance(update, Grown):
            self._handle_growth(node, attempt, update)
        else:
            self._handle_last_update(node, attempt, update.evidence if isinstance(update, Ended) else None, now)

    def fail_unlaunched(self, node: JobNode, reason: str, advice: str | None, now: float) -> None:
        """Give up on a job for which no attempt can be launched, and tell those who asked to know."""
        self._run.fail_unlaunched(node, reason, advice, now)
        self._add_give_up_hooks(node)
        self._run.events.message(f"{node.record.name} cannot run: {reason}")
        self._run.graph.propagate(node)

    def move_on(self, node: JobNode, attempt: AttemptRecord, decision: Decision, now: float) -> None:
        """End a wait that has passed `max_wait`. It is kept as an attempt that never started, for `why` to show."""
        waited = format_duration(now - (node.record.due or attempt.created))
        attempt.ended = now
        attempt.cause = Cause.CAPACITY
        attempt.evidence = f"waited {waited} for {attempt.pool}, past its max_wait"
        self._apply(node, attempt, decision, now)

    def _handle_start(self, node: JobNode, attempt: AttemptRecord, update: Started) -> None:
        was_known_to_run = attempt.started is not None
        if isinstance(update, StartedWithSize) and update.size:
            attempt.resources = update.size
        self._run.mark_started(node, attempt, update.at, update.node, update.backend_id)
        if not was_known_to_run:
            self._learning.on_start(node, attempt)
            self._watch_for_stall(node, attempt)

    def _handle_growth(self, node: JobNode, attempt: AttemptRecord, update: Grown) -> None:
        size = attempt.resources.at_least(Resources(memory=update.memory, time=update.time))
        if size != attempt.resources:  # Otherwise an earlier controller has recorded it.
            self._run.mark_grown(node, attempt, size, update.at)
            self._learning.on_growth(node, attempt)

    def _handle_last_update(self, node: JobNode, attempt: AttemptRecord, evidence: Evidence | None, now: float) -> None:
        """Handle an attempt that has ended with this evidence, or that was withdrawn if there is none."""
        self._run.unfollow_attempt(attempt, has_succeeded=evidence is not None and evidence.succeeded)
        self._learning.on_exit(node)
        if evidence is None:
            self._handle_withdrawal(node, attempt, now)
        else:
            self._handle_end(node, attempt, evidence, now)
        has_cleanup = attempt.started and attempt.cause and node.planned and node.planned.spec.cleanup
        if not has_cleanup:  # A cleanup must see the outputs in place, so they are released after it.
            self._run.outputs.release(node.record, attempt)
        self._run.graph.propagate(node)
        self._admission.on_exit(node, attempt)

    def _handle_withdrawal(self, node: JobNode, attempt: AttemptRecord, now: float) -> None:
        """Handle an attempt that is certain never to start."""
        run = self._run
        if attempt.stop is Stop.MAX_WAIT and not node.is_removed:
            decision = policy.move_on(run.retry_policy(node), run.history(node), run.placement_of(attempt), now)
            if decision:
                self.move_on(node, attempt, decision, now)
                return
        run.forget_attempt(node, attempt)
        if node.is_removed:
            run.request_reload()  # A removed row gets its outputs back, and they must be set aside.
        if attempt.stop is Stop.CANCEL:
            run.end_job(node, JobState.CANCELLED, now, note=CANCELLED_BY_OWNER)
        else:
            run.set_waiting(node, node.record.due)

    def _handle_end(self, node: JobNode, attempt: AttemptRecord, evidence: Evidence, now: float) -> None:
        """Handle an attempt that has succeeded, been stopped by mulligan, or failed."""
        ended = evidence.ended or now
        self._copy_evidence(node, attempt, evidence, ended)
        if backend_class(attempt.backend).capabilities.own_disk:
            record_own_checkpoint(self._run.store, node.record, attempt, evidence)
        if not node.is_removed:
            self._run.results.record_end(node, attempt, self._run.graph.needs_ended_at(node.job))
        if evidence.succeeded:
            self._run.keep_growth(node, attempt)
            self._handle_success(node, attempt, ended)
            return
        if attempt.started:
            self._hooks.add(HookKind.CLEANUP, node, attempt.number)
        # This comes first for any failure, or this attempt's progress would pass for the next one's.
        made_progress = self._has_made_progress(node, attempt, evidence)
        was_stopped = attempt.stop and evidence.verdict and evidence.verdict.cause is Cause.CANCELLED
        if was_stopped and attempt.stop is not Stop.STALL:
            self._run.keep_growth(node, attempt)
            decision = self._decide_after_stop(node, attempt)
        else:
            has_stalled = was_stopped or evidence.has_stalled
            if has_stalled:
                diagnosis = _diagnose_stall(node.planned)
            else:
                evidence = self.log_files.added_to(evidence, node, attempt)
                diagnosis = _diagnose(node.planned, evidence, self._siblings.read(node))
            _copy_diagnosis(attempt, diagnosis, evidence)
            save_log_end(self._run.store.layout.log_end(node.record, attempt), evidence.log, node.planned)
            self._run.keep_growth(node, attempt)
            decision = self._decide_after_failure(node, attempt, diagnosis, ended, made_progress)
        self._apply(node, attempt, decision, ended)

    def _handle_success(self, node: JobNode, attempt: AttemptRecord, ended: float) -> None:
        run = self._run
        if run.has_plan and (node.is_removed or not run.results.record_success(node, attempt)):
            run.request_reload()  # What it ran is no longer what the plan asks for.
        self._learning.observe(node, attempt)
        self._siblings.add(node)
        run.end_job(node, JobState.SUCCEEDED, ended)
        run.end_attempt(node, attempt)

    def _copy_evidence(self, node: JobNode, attempt: AttemptRecord, evidence: Evidence, ended: float) -> None:
        """Fill in what the backend reports of an attempt that has ended, and what that cost."""
        attempt.started = evidence.started
        attempt.ended = ended
        attempt.node = evidence.node or attempt.node
        attempt.exit_code = evidence.exit_code
        attempt.peak_memory = evidence.peak_memory
        attempt.remark = evidence.remark and safe_text(evidence.remark, node.planned)
        price = self._run.pools[attempt.pool].price
        if price and attempt.started:
            attempt.cost = attempt.cost_until(price, ended)

    def _has_made_progress(self, node: JobNode, attempt: AttemptRecord, evidence: Evidence) -> bool:
        """Record the job's checkpoint as a failed attempt left it, and return whether it has advanced."""
        is_tracked = node.is_removed or LearningFeature.PROGRESS in node.job.spec.learn
        return bool(attempt.started) and is_tracked and (self._run.update_checkpoint(node) or evidence.made_progress)

    def _decide_after_stop(self, node: JobNode, attempt: AttemptRecord) -> Decision:
        """Ask the policy about an attempt that mulligan stopped, for a cancel or for Ctrl-C."""
        attempt.cause = Cause.CANCELLED
        if attempt.stop is Stop.CANCEL:
            attempt.evidence = CANCELLED_BY_OWNER
            return outcomes.CANCEL_JOB
        attempt.evidence = _INTERRUPTED
        if node.is_removed:
            return outcomes.RESUME_LATER
        run = self._run
        return outcomes.decide_after_interrupt(run.retry_policy(node), run.history(node), bool(attempt.started))

    def _decide_after_failure(
        self, node: JobNode, attempt: AttemptRecord, diagnosis: Diagnosis, ended: float, made_progress: bool
    ) -> Decision:
        """Show a failure to the learner, ask the policy about it, and record the size that the job has grown to."""
        if attempt.stop is Stop.CANCEL:
            return outcomes.CANCEL_JOB
        if node.is_removed:
            return outcomes.DROP_REMOVED_JOB
        run = self._run
        job = node.job
        attempt.refund = outcomes.own_refund(
            diagnosis.cause, attempt.exit_code, made_progress=made_progress, was_sized_down=attempt.is_sized_down
        )
        learned_refund = self._learning.observe(node, attempt)
        failed = outcomes.FailedAttempt(
            placement=run.placement_of(attempt),
            diagnosis=diagnosis,
            started=attempt.started,
            ended=ended,
            node=attempt.node,
            own_refund=attempt.refund,
            learned_refund=learned_refund,
            was_edited=job.spec.reruns and run.results.versions.command_digest(job) != node.record.digest,
        )
        place = partial(self._learning.place, node)
        jitter = run.environment.random()
        decision = outcomes.decide_after_failure(run.retry_policy(node), run.history(node), failed, jitter, place)
        run.set_size(node, decision.history.size)
        return decision

    def _apply(self, node: JobNode, attempt: AttemptRecord, decision: Decision, ended: float) -> None:
        """Save a decision with the attempt that it is about, and put the job in the state that it calls for."""
        run = self._run
        attempt.decision = decision.reason
        attempt.budget = decision.budget
        attempt.refund = decision.refund
        run.end_attempt(node, attempt)
        match decision.action:
            case Action.RETRY:
                run.set_waiting(node, due=ended + decision.wait)
            case Action.RETRY_AFRESH:
                run.renew_budgets(node)
                run.set_waiting(node, due=ended)
            case Action.POSTPONE:
                run.set_waiting(node)
            case Action.CANCEL:
                run.end_job(node, JobState.CANCELLED, ended)
            case Action.GIVE_UP:
                was_cancelled = attempt.cause is Cause.CANCELLED  # From outside, as by `scancel`.
                run.end_job(node, JobState.CANCELLED if was_cancelled else JobState.FAILED, ended)
                self._add_give_up_hooks(node)

    def _add_give_up_hooks(self, node: JobNode) -> None:
        self._hooks.add(HookKind.ON_GIVE_UP, node, node.record.attempts or None)
        if self._run.plan.notify:
            self._hooks.notify(gave_up_message(self._run.store, node.record))

    def _watch_for_stall(self, node: JobNode, attempt: AttemptRecord) -> None:
        stall = node.planned and node.planned.spec.stall
        if stall and attempt.started and not backend_class(attempt.backend).capabilities.watches_attempts:
            self._run.timers.call_at(attempt.started + stall, partial(self._stop_if_stalled, node, attempt, stall))

    def _stop_if_stalled(self, node: JobNode, attempt: AttemptRecord, stall: float, now: float) -> None:
        """Stop an attempt whose log and checkpoint have both stood still for `stall` seconds, or look again later."""
        run = self._run
        if node.attempt is not attempt or attempt.stop:
            return
        log = run.store.layout.log(node.record, attempt)
        due = run.environment.last_change([log, stdout_path_for(log), run.store.layout.checkpoint(node.record)]) + stall
        if due > now:
            run.timers.call_at(min(due, now + stall), partial(self._stop_if_stalled, node, attempt, stall))
        else:
            run.stop_attempt(attempt, Stop.STALL)


def _diagnose(job: Job | None, evidence: Evidence, successful_logs: list[str]) -> Diagnosis:
    """Find the cause of a failure, by the job's own rules too if the plan still has the job."""
    from mulligan.diagnosis import diagnose  # A run without failures never pays for loading it.

    if job is None:
        return diagnose(evidence, environments=environments_of(job), is_one_run=True)
    return diagnose(evidence, job.spec.rules, job.values, environments_of(job), successful_logs, is_one_run=True)


def _diagnose_stall(job: Job | None) -> Diagnosis:
    duration = f" for {format_duration(job.spec.stall)}" if job and job.spec.stall else ""
    evidence = f"its log and checkpoint stood still{duration}"
    return Diagnosis(Cause.UNKNOWN, evidence, Basis.MEASUREMENT, advice=_STALL_ADVICE)


def _copy_diagnosis(attempt: AttemptRecord, diagnosis: Diagnosis, evidence: Evidence) -> None:
    """Fill in an attempt's cause.

    After a shortage it also takes the limit that was imposed, so a site's default can grow.
    """
    attempt.cause = diagnosis.cause
    attempt.evidence = diagnosis.evidence
    attempt.fingerprint = diagnosis.fingerprint
    attempt.advice = diagnosis.advice and advice_for(attempt.backend, diagnosis.advice)
    dimension = growth.DIMENSION.get(diagnosis.cause)
    has_grown = dimension and attempt.resources.get(dimension) != attempt.launched_with.get(dimension)
    if dimension and evidence.limits.get(dimension) and not has_grown:
        attempt.resources = attempt.resources.with_amount(dimension, evidence.limits.get(dimension))
