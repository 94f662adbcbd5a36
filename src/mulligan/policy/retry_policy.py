"""A job's retry policy with the defaults filled in, and how much of it the job has used.

What has been used is never stored. It is counted afresh from the job's failures, so it cannot drift from them.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from mulligan.model.decisions import Failure, History
from mulligan.model.evidence import Cause
from mulligan.model.pools import Ladder, Pool, Step
from mulligan.model.resources import MINUTE, Resources
from mulligan.model.retry import Backoff, Budget, Retry

_NO_BACKOFF = Backoff.fixed(0)
_SHORT_BACKOFF = Backoff(initial=1, factor=1, max=2)
_OUTAGE_BACKOFF = Backoff(initial=2, factor=3, max=10 * MINUTE)  # Eight waits add up to 32 minutes.
_CAPACITY_BACKOFF = Backoff(initial=10, factor=2, max=10 * MINUTE)

_DEFAULT_RETRIES_AND_BACKOFF: Mapping[Cause, tuple[float, Backoff]] = {
    Cause.PREEMPTED: (inf, _NO_BACKOFF),
    Cause.NODE: (3, _NO_BACKOFF),
    Cause.CAPACITY: (inf, _CAPACITY_BACKOFF),
    Cause.MEMORY: (3, _NO_BACKOFF),
    Cause.GPU_MEMORY: (2, _NO_BACKOFF),
    Cause.DISK: (2, _NO_BACKOFF),
    Cause.TIMEOUT: (2, _NO_BACKOFF),
    Cause.TRANSIENT: (8, _OUTAGE_BACKOFF),
    Cause.UNKNOWN: (2, _SHORT_BACKOFF),
    Cause.ERROR: (2, _SHORT_BACKOFF),
    Cause.CONFIG: (0, _SHORT_BACKOFF),
    Cause.CANCELLED: (0, _NO_BACKOFF),
}
_DEFAULT_MAX_ATTEMPTS = 20
_DEFAULT_GROWTH = 2
_DEFAULT_CLIMB_ON = frozenset({Cause.PREEMPTED, Cause.NODE, Cause.UNKNOWN})
_CURED_IN_PLACE = frozenset({Cause.MEMORY, Cause.TIMEOUT})
_CURED_BY_ANOTHER_NODE = frozenset({Cause.NODE, Cause.UNKNOWN, Cause.ERROR, Cause.DISK})
_DEFAULT_TRIES_BEFORE_MORE_SPOT = 1
_DEFAULT_TRIES_BEFORE_REGULAR = 3


class CausePolicy(Struct, frozen=True):
    """How the failures of one cause are retried."""

    retries: float
    is_explicit: bool  # The user wrote the count for this very cause.
    backoff: Backoff
    shares_backoff: bool  # One backoff was written for all causes, so a failure of any cause lengthens it.
    stop_on_repeat: bool
    grow: float  # The factor by which what ran short is multiplied.
    max: float  # Where that growth stops.


class ResolvedStep(Struct, frozen=True):
    """A step of a ladder, with its tries decided. Its name outlasts edits that add or reorder other pools."""

    name: str
    pool: Pool
    tries: float
    floor: Resources  # The least that an attempt gets here.
    has_written_tries: bool = False
    is_optional: bool = False


class RetryPolicy(Struct, frozen=True):
    """A job's ladder and `retry:` settings, with a default for everything that the user did not write."""

    steps: tuple[ResolvedStep, ...]
    by_cause: Mapping[Cause, CausePolicy]
    max_attempts: float
    climb_on: frozenset[Cause]  # The causes that use up a step's tries.
    only: frozenset[Cause]  # The causes that may be retried at all.
    has_one_count: bool  # The user wrote `retry: N`.
    has_hard_cap: bool  # The user wrote `max_attempts` or `retry: N`, so it counts every attempt that started.
    in_place: frozenset[Cause] = frozenset()  # The shortages that may be averted by raising a running attempt's limit.
    watched_pools: frozenset[str] = frozenset()  # Those in which something will be there to raise a memory limit.

    @classmethod
    def of(cls, ladder: Ladder, retry: Retry, limits: Mapping[str, Resources] | None = None) -> "RetryPolicy":
        """Fill in the defaults. `limits` has, by pool, the most that its backend says it can give."""
        return cls(
            steps=tuple(_resolve_steps(ladder, limits or {})),
            by_cause={cause: _resolve_cause(cause, retry, ladder) for cause in Cause},
            max_attempts=_resolve_max_attempts(ladder, retry),
            climb_on=_DEFAULT_CLIMB_ON if retry.climb_on is None else retry.climb_on,
            only=frozenset(Cause) if retry.only is None else retry.only,
            has_one_count=retry.retries is not None,
            has_hard_cap=retry.retries is not None or retry.max_attempts is not None,
            in_place=frozenset() if retry.in_place is False else _CURED_IN_PLACE,
        )

    def starting_at(self, start: int) -> "RetryPolicy":
        """Return the policy of a job that skips its first steps.

        If only optional steps follow, the skipped ones stay with no tries, so that the job can go back to them.
        """
        skipped, later = self.steps[:start], self.steps[start:]
        if all(step.is_optional for step in later):
            later = (*(replace(step, tries=0) for step in skipped), *later)
        return replace(self, steps=later)

    def is_optional(self, step_name: str) -> bool:
        return any(step.is_optional for step in self.steps if step.name == step_name)

    def attempts_used(self, history: History) -> int:
        """Count the attempts that go towards `max_attempts`. A cap that the user wrote counts refunded ones too."""
        uncharged = history.uncharged if self.has_hard_cap else 0
        return count_failures(started_failures(history)) + uncharged

    def climbs_on(self, failure: Failure) -> bool:
        """Return whether a failure is of a kind that moves a job up its ladder."""
        return failure.started and (failure.cause in self.climb_on or failure.budget in self.climb_on)

    def uses_a_try(self, failure: Failure) -> bool:
        """Return whether a failure counts against the tries of the step on which it happened."""
        return self.climbs_on(failure) and not failure.made_progress

    def tries_used(self, history: History, step: ResolvedStep) -> int:
        return count_failures(each for each in history.failures if each.step == step.name and self.uses_a_try(each))

    def steps_with_tries_left(self, history: History) -> list[ResolvedStep]:
        return [step for step in self.steps if self.tries_used(history, step) < step.tries]


def with_failure(history: History, failure: Failure) -> History:
    """Add a failure to a history. It takes in any earlier one that is alike, so a long history stays short.

    Failures to get a machine stay apart, since it matters when a series of them began.
    """
    failures = list(history.failures)
    kind = _kind_of(failure)
    for position, earlier in enumerate(() if is_lack_of_a_machine(failure) else failures):
        if _kind_of(earlier) == kind:
            del failures[position]
            failure = replace(failure, count=earlier.count + failure.count)
            break
    return replace(history, failures=(*failures, failure))


def _kind_of(failure: Failure) -> Failure:
    """Return a failure without the details that no decision depends on, unless it is the latest."""
    return replace(failure, ended=0, count=1, node=suspect_node(failure))


def suspect_node(failure: Failure) -> str | None:
    """Return the node of a failure, if the node may have caused it."""
    return failure.node if failure.budget in _CURED_BY_ANOTHER_NODE else None


def count_failures(failures: Iterable[Failure]) -> int:
    return sum(failure.count for failure in failures)


def started_failures(history: History) -> list[Failure]:
    """Return the failures of attempts that started. A launch that never started counts towards no budget."""
    return [failure for failure in history.failures if failure.started]


def budget_spent(history: History, budget: Cause) -> int:
    """Count the failures that were charged to one cause's budget."""
    return count_failures(
        each for each in started_failures(history) if each.budget is budget and not each.made_progress
    )


def is_lack_of_a_machine(failure: Failure) -> bool:
    """Return whether a failure only means that the job did not get a machine."""
    return failure.cause is Cause.CAPACITY or not failure.started


def failures_in_current_wait(history: History) -> list[Failure]:
    """Return the latest unbroken series of failures to get a machine, newest first."""
    return list(takewhile(is_lack_of_a_machine, reversed(history.failures)))


def _resolve_cause(cause: Cause, retry: Retry, ladder: Ladder) -> CausePolicy:
    """Combine what was written for one cause, what was written for all, and the default, in that order.

    A cause that the user put in `climb_on` is meant to go up the ladder, so no default stops it on the way.
    """
    retries, backoff = _DEFAULT_RETRIES_AND_BACKOFF[cause]
    retries_to_climb = _retries_to_climb(ladder) if cause in (retry.climb_on or ()) else 0
    budget = retry.budgets.get(cause, Budget())
    if budget.retries is not None:
        retries = budget.retries
    elif retry.retries is not None and retries:
        retries = retry.retries
    elif retries:
        retries = max(retries, retries_to_climb)
    stop_on_repeat = budget.stop_on_repeat
    if stop_on_repeat is None:
        has_written_count = budget.retries is not None or retry.retries is not None
        stop_on_repeat = cause is Cause.ERROR and not has_written_count and not retries_to_climb
    return CausePolicy(
        retries=retries,
        is_explicit=budget.retries is not None,
        backoff=budget.backoff or retry.backoff or backoff,
        shares_backoff=budget.backoff is None and retry.backoff is not None,
        stop_on_repeat=stop_on_repeat,
        grow=budget.grow or _DEFAULT_GROWTH,
        max=budget.max or inf,
    )


def _retries_to_climb(ladder: Ladder) -> float:
    """Return the retries that give a job each written try, and one on each other step that it can reach."""
    attempts: float = 0
    for step, following in zip(ladder, [*ladder[1:], None], strict=True):
        if _resolve_tries(step, following) == inf:  # A job never leaves this step, so one attempt completes the climb.
            return attempts
        attempts += step.tries or 1
    return attempts - 1


def _resolve_max_attempts(ladder: Ladder, retry: Retry) -> float:
    """Return the cap on attempts. A default cap is raised, so that it never cuts short a count that was written."""
    if retry.max_attempts is not None:
        return retry.max_attempts
    written_retries = sum(budget.retries or 0 for budget in retry.budgets.values())
    if retry.retries is not None:
        return 1 + max(retry.retries, written_retries)
    written_tries = sum(step.tries for step in ladder if step.tries and step.tries != inf)
    return max(_DEFAULT_MAX_ATTEMPTS, 1 + written_retries + written_tries)


def _resolve_steps(ladder: Ladder, limits: Mapping[str, Resources]) -> Iterator[ResolvedStep]:
    """Name each step after its pool, as in `spot` and `spot#2`, and lower the pool's `max` to its backend's limit."""
    uses = Counter[str]()
    for step, following in zip(ladder, [*ladder[1:], None], strict=True):
        pool = step.pool
        uses[pool.name] += 1
        if pool.name in limits:
            pool = replace(pool, max=pool.max.at_most(limits[pool.name]))
        name = pool.name if uses[pool.name] == 1 else f"{pool.name}#{uses[pool.name]}"
        tries = _resolve_tries(step, following)
        yield ResolvedStep(name, pool, tries, step.floor, step.tries is not None, step.is_optional)


def _resolve_tries(step: Step, following: Step | None) -> float:
    """Return a step's tries. By default a job leaves only a spot pool, and only if another step follows."""
    if step.tries is not None:
        return step.tries
    if following is None or not step.pool.spot:
        return inf
    return _DEFAULT_TRIES_BEFORE_MORE_SPOT if following.pool.spot else _DEFAULT_TRIES_BEFORE_REGULAR
