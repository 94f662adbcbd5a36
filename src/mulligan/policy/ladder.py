"""Choosing the step of its ladder on which a job's next attempt runs."""

from math import inf

from mulligan.model.decisions import History, Placement
from mulligan.model.evidence import Cause
from mulligan.model.resources import MINUTE, Resources, format_amount
from mulligan.policy.retry_policy import ResolvedStep, RetryPolicy, budget_spent, started_failures, suspect_node

_OUT_OF_CAPACITY_FOR = 10 * MINUTE  # How long a step is passed over after it had no machine.


def place(retry_policy: RetryPolicy, history: History, now: float, shuns_spot: bool = False) -> Placement | None:
    """Return where the next attempt should run, or None if no step with tries left is large enough.

    It is the first such step that has not lately been out of capacity. If all have, it is the one that has had the
    longest to recover. Spot is passed over if `shuns_spot`, or for a last chance, unless there is nothing else.
    While an optional step is out of capacity, the job goes back to the others, even if it has used their tries.
    """
    out_since = steps_out_of_capacity(history, now)
    steps = retry_policy.steps_with_tries_left(history)
    if any(map(retry_policy.is_optional, out_since)):
        steps = [step for step in retry_policy.steps if not step.is_optional]
    usable = [step for step in steps if fits(retry_policy, step, history.size)]
    if not usable:
        return None
    if shuns_spot or is_last_chance(retry_policy, history):
        usable = [step for step in usable if not step.pool.spot] or usable
    chosen = min(usable, key=lambda step: out_since.get(step.name, -1))
    return Placement(chosen.name, chosen.pool, history.size.at_least(chosen.floor), _suspect_nodes(history))


def steps_out_of_capacity(history: History, now: float) -> dict[str, int]:
    """Return the steps that lately had no machine, each with the position in the history of the failure to get one."""
    return {
        failure.step: position
        for position, failure in enumerate(history.failures)
        if failure.cause is Cause.CAPACITY and now - failure.ended < _OUT_OF_CAPACITY_FOR
    }


def is_last_chance(retry_policy: RetryPolicy, history: History) -> bool:
    """Return whether the job would give up if its next attempt failed as the last did, for a cause that climbs."""
    failures = started_failures(history)
    if not failures or not retry_policy.climbs_on(failures[-1]):
        return False
    budget = failures[-1].budget
    is_last_attempt = retry_policy.attempts_used(history) + 1 >= retry_policy.max_attempts
    return is_last_attempt or budget_spent(history, budget) >= retry_policy.by_cause[budget].retries


def fits(retry_policy: RetryPolicy, step: ResolvedStep, size: Resources) -> bool:
    """Return whether a step can give an attempt this size."""
    return not size.at_least(step.floor).exceeding(_limit_of(retry_policy, step))


def largest_amount(retry_policy: RetryPolicy, dimension: str) -> float:
    """Return the most of one resource that any step can give."""
    return max(step.pool.max.get(dimension) or inf for step in retry_policy.steps)


def gpu_memory_of(step: ResolvedStep) -> int:
    """Return the memory of a step's accelerators, or 0 if it does not say."""
    return step.pool.max.gpu_memory or step.floor.gpu_memory or 0


def explain_no_fit(retry_policy: RetryPolicy, history: History) -> str:
    """Say why `place` found no step."""
    steps = retry_policy.steps_with_tries_left(history)
    if not steps:
        return "every step of the ladder has used its tries"
    step = steps[-1]
    size = history.size.at_least(step.floor)
    limit = _limit_of(retry_policy, step)
    dimension = size.exceeding(limit)[0]
    asked = format_amount(dimension, size.get(dimension) or 0)
    given = format_amount(dimension, limit.get(dimension) or 0)
    subject = "no step" if len(steps) == len(retry_policy.steps) else "no step with tries left"
    return f"{subject} can give {dimension}: {asked} ({step.pool.name} has {given})"


def _limit_of(retry_policy: RetryPolicy, step: ResolvedStep) -> Resources:
    """Return the most that a step can give.

    Asking does not make an accelerator larger. So once a ladder says how much memory some steps' accelerators have,
    the other steps are taken to have none.
    """
    if any(gpu_memory_of(other) for other in retry_policy.steps):
        return step.pool.max.with_amount("gpu_memory", gpu_memory_of(step))
    return step.pool.max


def _suspect_nodes(history: History) -> tuple[str, ...]:
    """Return the nodes on which the job failed in a way that the node may have caused, latest first."""
    return tuple(dict.fromkeys(filter(None, map(suspect_node, reversed(history.failures)))))
