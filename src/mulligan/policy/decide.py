"""The one decision after a failure: whether to retry, and where, how large and when.

A failure is charged to one budget of its own job. The job goes on only if, in this order, that cause may be retried,
its budget and the overall cap both allow it, what was too small can grow, and a step can take the result.
A launch that never started is charged to nothing; it is bounded by the clock instead.
"""

from collections.abc import Callable
from math import inf

from msgspec.structs import replace

from mulligan.model.decisions import Action, Decision, Failure, History, Placement
from mulligan.model.evidence import Basis, Cause, Diagnosis
from mulligan.model.resources import DAY, MINUTE, describe_amount, format_amount, format_duration
from mulligan.model.retry import Backoff
from mulligan.model.text import plural
from mulligan.policy import growth, ladder
from mulligan.policy.retry_policy import (
    RetryPolicy,
    budget_spent,
    count_failures,
    failures_in_current_wait,
    is_lack_of_a_machine,
    started_failures,
    with_failure,
)

# `ladder.place`, or a version of it that also uses what was learned from other jobs.
Placer = Callable[[RetryPolicy, History, float], Placement | None]

_MAX_WAIT_FOR_A_MACHINE = DAY
_MIN_WAIT_AFTER_A_REFUSED_LAUNCH = 1
_MAX_RETRY_AFTER = 10 * MINUTE  # Unless the user's own backoff goes higher.
_SIGNS_OF_A_MISSING_POOL = (Cause.CAPACITY, Cause.CONFIG)  # It has no machine, or the platform refuses to use it.
_NOT_RETRIED_BY_DEFAULT = {
    Cause.CONFIG: "it cannot work until someone fixes this",
    Cause.CANCELLED: "it was cancelled",
}


def decide(
    retry_policy: RetryPolicy,
    history: History,
    failed: Placement,
    diagnosis: Diagnosis,
    *,
    now: float,
    jitter: float,
    started: bool = True,
    node: str | None = None,
    made_progress: bool = False,
    place: Placer = ladder.place,
    names_pool: bool = True,
) -> Decision:
    """Decide what follows the attempt at `failed`, which ended at `now`.

    `jitter` is a random number from 0 to 1. Without `names_pool` the reason leaves the pool out, as suits a caller
    that has only one.
    """
    cause = diagnosis.cause
    is_step_missing = not started and cause in _SIGNS_OF_A_MISSING_POOL and retry_policy.is_optional(failed.step)
    if is_step_missing and (way_back := move_on(retry_policy, history, failed, now)):
        return way_back

    amount = growth.insufficient_amount(retry_policy, failed, cause, diagnosis.basis) if started else None
    budget = _budget_to_charge(retry_policy, diagnosis, can_grow=amount is not None) if started else cause
    failure = Failure(cause, budget, failed.step, now, started, node, diagnosis.fingerprint, made_progress)
    history = with_failure(history, failure)
    if reason := reason_to_give_up(retry_policy, history):
        return _give_up(reason, history)

    grown_dimension = None
    if budget is Cause.GPU_MEMORY or amount is not None:
        grown = growth.next_amount(retry_policy, history, cause, amount or 0)
        if grown is not None:
            grown_dimension = growth.DIMENSION[cause]
            history = replace(history, size=history.size.at_least(history.size.with_amount(grown_dimension, grown)))
        elif not made_progress and not _deserves_a_restart(history, failed):
            return _give_up(_explain_no_growth(retry_policy, history, cause, amount), history)

    placement = place(retry_policy, history, now)
    if placement is None:
        return _give_up(ladder.explain_no_fit(retry_policy, history), history)

    wait = _wait_before_retry(retry_policy, history, placement, jitter)
    where = f" on {placement.pool.name}" if names_pool else ""
    size = f" with {describe_amount(placement.resources, grown_dimension)}" if grown_dimension else ""
    when = f" in {format_duration(wait)}" if wait else ""
    charge = _describe_charge(retry_policy, history, placement, failed)
    return Decision(f"retry{where}{size}{when} ({charge})", history, placement, wait, budget=budget)


def not_before(seconds: float, retry_policy: RetryPolicy, decide: Callable[[RetryPolicy], Decision]) -> Decision:
    """Decide as usual, but wait at least as long as a server asked with Retry-After. If that is too long, give up."""
    decision = decide(retry_policy)
    if decision.budget is None or decision.action is not Action.RETRY or decision.wait >= seconds:
        return decision
    longest = max(_MAX_RETRY_AFTER, retry_policy.by_cause[decision.budget].backoff.max)
    if seconds > longest:
        asked = f"the server asks for a wait of {format_duration(seconds)}"
        return _give_up(f"{asked}, and the backoff allows {format_duration(longest)}", decision.history)
    backoff = Backoff.fixed(seconds)
    by_cause = {cause: replace(cause_policy, backoff=backoff) for cause, cause_policy in retry_policy.by_cause.items()}
    return decide(replace(retry_policy, by_cause=by_cause))


def move_on(retry_policy: RetryPolicy, history: History, waiting: Placement, now: float) -> Decision | None:
    """Send a job that has waited past its pool's `max_wait` to another step. Return None if it has nowhere to go."""
    failure = Failure(Cause.CAPACITY, Cause.CAPACITY, waiting.step, now, started=False)
    history = with_failure(history, failure)
    placement = ladder.place(retry_policy, history, now)
    if placement is None:
        return None
    if retry_policy.is_optional(waiting.step):  # It is better to wait in a pool that is known to exist.
        reason = f"go back to {placement.pool.name}, since it cannot start on {waiting.pool.name} (no budget is spent)"
    elif placement.step in ladder.steps_out_of_capacity(history, now):
        return None
    else:
        reason = f"move on to {placement.pool.name} (no budget is spent)"
    return Decision(reason, history, placement, budget=Cause.CAPACITY)


def may_restart(retry_policy: RetryPolicy, cause: Cause) -> bool:
    """Return whether the user allows any retry for this cause, even one that would spend no budget."""
    has_retries = retry_policy.max_attempts > 1 and retry_policy.by_cause[cause].retries > 0
    return has_retries and cause in retry_policy.only


def has_attempts_left(retry_policy: RetryPolicy, history: History) -> bool:
    return retry_policy.attempts_used(history) < retry_policy.max_attempts


def reason_to_give_up(retry_policy: RetryPolicy, history: History) -> str | None:
    """Say why the budgets allow no retry after the last failure in the history, or return None if they allow one."""
    failure = history.failures[-1]
    cause_policy = retry_policy.by_cause[failure.budget]
    if failure.budget in _NOT_RETRIED_BY_DEFAULT and not (cause_policy.is_explicit and cause_policy.retries):
        return _NOT_RETRIED_BY_DEFAULT[failure.budget]
    if failure.cause not in retry_policy.only:
        allowed = ", ".join(cause for cause in Cause if cause in retry_policy.only)
        return f"only {allowed or 'nothing'} may be retried"
    if is_lack_of_a_machine(failure):
        waiting_since = failures_in_current_wait(history)[-1].ended
        if failure.ended - waiting_since >= _MAX_WAIT_FOR_A_MACHINE:
            return f"no machine could be had for {format_duration(_MAX_WAIT_FOR_A_MACHINE)}"
    if not failure.started:
        # Only a count that the user wrote for this cause limits launches that never started.
        launches = count_failures(earlier for earlier in history.failures if earlier.budget is failure.budget)
        is_spent = cause_policy.is_explicit and launches > cause_policy.retries
        return _describe_spent_budget(failure.budget, cause_policy.retries) if is_spent else None
    if cause_policy.stop_on_repeat and _is_a_repeat(history) and not failure.made_progress:
        return "it failed in the same way twice"
    if budget_spent(history, failure.budget) > cause_policy.retries:
        return _describe_spent_budget(failure.budget, cause_policy.retries) + _explain_other_budget(failure)
    if not has_attempts_left(retry_policy, history):
        return f"it has had all of its {plural(retry_policy.attempts_used(history), 'attempt')}"
    return None


def _deserves_a_restart(history: History, failed: Placement) -> bool:
    """Tell whether a job's first timeout came only after its limit had been raised in place as far as it goes.

    A program can be stuck and still print or spin, as a stalled download does. Its retries would have started it again.
    """
    has_grown = failed.launched_with is not None and failed.launched_with.time != failed.resources.time
    return has_grown and history.failures[-1].budget is Cause.TIMEOUT and budget_spent(history, Cause.TIMEOUT) == 1


def _is_a_repeat(history: History) -> bool:
    """Return whether the last failure has the fingerprint of an earlier one."""
    *earlier, last = started_failures(history)
    was_seen = last.count > 1 or any(failure.fingerprint == last.fingerprint for failure in earlier)
    return bool(last.fingerprint) and was_seen


def _budget_to_charge(retry_policy: RetryPolicy, diagnosis: Diagnosis, can_grow: bool) -> Cause:
    """Return the budget that pays for a failure. It is that of its cause, with three exceptions.

    A `config` that was only read from the log may be wrong, so it gets the retries of an `error`. A shortage with
    nothing to grow would fail in the same way again, so it gets the few retries of `unknown`. A shortage that
    lasts until someone acts, such as a disk quota, is treated as `config`, unless the user wrote a count for it.
    """
    cause = diagnosis.cause
    cause_policy = retry_policy.by_cause[cause]
    if cause is Cause.CONFIG and diagnosis.basis is Basis.LOG and not cause_policy.is_explicit:
        return Cause.ERROR
    if diagnosis.lasts and not (cause_policy.is_explicit or retry_policy.has_one_count):
        return Cause.CONFIG
    # Disk has another remedy, and so has accelerator memory unless the user asked for retries of any kind.
    needs_growth = cause in (Cause.MEMORY, Cause.TIMEOUT) or (cause is Cause.GPU_MEMORY and retry_policy.has_one_count)
    return Cause.UNKNOWN if needs_growth and not can_grow and cause_policy.retries else cause


def _give_up(reason: str, history: History) -> Decision:
    return Decision(f"give up: {reason}", history, action=Action.GIVE_UP, budget=history.failures[-1].budget)


def _wait_before_retry(retry_policy: RetryPolicy, history: History, placement: Placement, jitter: float) -> float:
    """Return the seconds to wait after the last failure. A job that can try another pool's capacity does not wait."""
    failure = history.failures[-1]
    if is_lack_of_a_machine(failure):
        has_moved_on = placement.step not in ladder.steps_out_of_capacity(history, failure.ended)
        if failure.cause is Cause.CAPACITY and has_moved_on:
            return 0
        backoff = retry_policy.by_cause[Cause.CAPACITY].backoff
        wait = _backoff_delay(backoff, len(failures_in_current_wait(history)), jitter)
        # No budget counts the launches that never start, so even `backoff: 0s` must not spin.
        return wait if failure.started else max(wait, _MIN_WAIT_AFTER_A_REFUSED_LAUNCH)
    cause_policy = retry_policy.by_cause[failure.budget]
    count = budget_spent(history, failure.budget)
    if cause_policy.shares_backoff:
        count = count_failures(started_failures(history))
    return _backoff_delay(cause_policy.backoff, max(1, count), jitter)


def _backoff_delay(backoff: Backoff, failures: int, jitter: float) -> float:
    """Return the exponential delay after this many failures."""
    try:
        return min(backoff.max, backoff.initial * backoff.factor ** (failures - 1) * (1 + backoff.jitter * jitter))
    except OverflowError:
        return backoff.max


def _describe_spent_budget(budget: Cause, retries: float) -> str:
    if not retries:
        return f"{budget} gets no retries"
    return f"its {plural(int(retries), f'{budget} retry is', f'{budget} retries are')} spent"


def _explain_other_budget(failure: Failure) -> str:
    """Return a clause that says why a shortage was charged to `unknown`, or nothing if it was not."""
    if failure.budget is Cause.UNKNOWN and failure.cause in growth.DIMENSION:
        return f"; there is no {growth.DIMENSION[failure.cause]} request to grow"
    return ""


def _explain_no_growth(retry_policy: RetryPolicy, history: History, cause: Cause, amount: float | None) -> str:
    if cause is Cause.GPU_MEMORY or amount is None:
        return "no step with tries left has more gpu_memory"
    reached = format_amount(growth.DIMENSION[cause], amount)
    if amount >= retry_policy.by_cause[cause].max:
        return f"{reached} is the most that retry.{cause}.max allows"
    if amount >= growth.ceiling(retry_policy, history, cause):
        return f"it has grown to {reached}, which is as far as its {cause} retries go"
    return f"{reached} is the most that a step with tries left can give"


def _describe_charge(retry_policy: RetryPolicy, history: History, placement: Placement, failed: Placement) -> str:
    """Say which budget and which step's tries pay for a retry, as in "memory retry 1 of 3"."""
    failure = history.failures[-1]
    if not failure.started:
        return "it never started, so no budget is spent"
    retries = retry_policy.by_cause[failure.budget].retries
    step = next(step for step in retry_policy.steps if step.name == placement.step)
    tries_used = retry_policy.tries_used(history, step)
    parts = []
    if failure.made_progress:
        parts.append("its checkpoint advanced, so no budget is spent")
    elif retries != inf:
        parts.append(f"{failure.budget} retry {budget_spent(history, failure.budget)} of {retries:g}")
    if retry_policy.uses_a_try(failure) and tries_used < step.tries < inf:
        parts.append(f"try {tries_used + 1} of {step.tries:g}")
    if not parts:
        cap = "" if retry_policy.max_attempts == inf else f" of at most {retry_policy.max_attempts:g}"
        parts.append(f"attempt {retry_policy.attempts_used(history) + 1}{cap}")
    if failed.pool.spot and not step.pool.spot and ladder.is_last_chance(retry_policy, history):
        parts.append("the last chance, so not on spot")
    return ", ".join(parts) + _explain_other_budget(failure)
