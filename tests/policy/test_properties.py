"""Random ladders, policies and failures, from fixed seeds."""

from collections import Counter
from random import Random

import pytest

from mulligan.model.decisions import History
from mulligan.model.evidence import Basis, Cause, Diagnosis
from mulligan.model.pools import Pool, Step
from mulligan.model.resources import GIB, HOUR, NO_RESOURCES, Resources
from mulligan.model.retry import Backoff, Budget, Retry
from mulligan.policy import decide, place, worst_case
from mulligan.policy.retry_policy import RetryPolicy

SEEDS = range(1500)
RETRIED = [cause for cause in Cause if cause not in (Cause.CONFIG, Cause.CANCELLED)]
GROWS = {Cause.MEMORY: "memory", Cause.TIMEOUT: "time", Cause.DISK: "disk", Cause.GPU_MEMORY: "gpu_memory"}
DEFAULT_RETRIES = {"node": 3, "memory": 3, "gpu_memory": 2, "disk": 2, "timeout": 2, "transient": 8, "unknown": 2}
DEFAULT_RETRIES |= {"error": 2, "config": 0, "cancelled": 0}


def maybe(random, value, chance=0.4):
    return value if random.random() < chance else None


def some_resources(random, low, high, chance):
    def amount(unit):
        return maybe(random, random.randint(low, high) * unit, chance)

    return Resources(memory=amount(GIB), time=amount(HOUR), disk=amount(GIB), gpu_memory=amount(GIB))


def some_terms(random):
    pools = [Pool(f"p{n}", spot=random.random() < 0.5, max=some_resources(random, 3, 20, 0.5)) for n in range(4)]
    ladder = tuple(
        Step(pool, maybe(random, random.randint(1, 4)), some_resources(random, 1, 3, 0.1))
        for pool in pools[: random.randint(1, 4)]
    )
    budgets = {
        cause: Budget(maybe(random, random.randint(0, 6), 0.7), grow=maybe(random, random.uniform(1.1, 4)))
        for cause in random.sample(RETRIED, random.randint(0, 4))
    }
    retry = Retry(
        retries=maybe(random, random.randint(0, 8), 0.2),
        max_attempts=maybe(random, random.randint(1, 15)),
        only=maybe(random, frozenset(random.sample(RETRIED, 7)), 0.2),
        climb_on=maybe(random, frozenset(random.sample(RETRIED, random.randint(0, 10)))),
        backoff=maybe(random, Backoff(initial=random.choice([0, 1, 60])), 0.2),
        budgets=budgets,
    )
    return ladder, retry, RetryPolicy.of(ladder, retry)


def life(terms, seed):
    """Yield (placement, decision) for a job that never succeeds."""
    random = Random(seed)
    history, now = History(some_resources(random, 1, 4, 0.7)), 0.0
    causes = random.sample(RETRIED, random.randint(1, 6)) * 10 + [Cause.CONFIG]
    placement = place(terms, history, now)
    while placement:
        diagnosis = Diagnosis(random.choice(causes), "", random.choice(list(Basis)), maybe(random, "same", 0.1))
        now += random.uniform(1, HOUR)
        started = random.random() < 0.9
        decision = decide(terms, history, placement, diagnosis, now=now, jitter=random.random(), started=started)
        yield placement, decision
        history, placement, now = decision.history, decision.placement, now + decision.wait


@pytest.fixture(scope="module")
def lives():
    found = []
    for seed in SEEDS:
        ladder, retry, terms = some_terms(Random(seed))
        # A bound on the test itself: a policy that does not end fails `test_it_always_ends`.
        steps = [step for step, _ in zip(life(terms, seed), range(500), strict=False)]
        if steps:
            found.append((seed, ladder, retry, terms, steps))
    assert sum(len(steps) for *_, steps in found) > 3 * len(SEEDS)
    return found


def test_it_always_ends_with_a_reason(lives):
    for seed, *_, steps in lives:
        assert steps[-1][1].placement is None, seed
        assert steps[-1][1].reason.startswith("give up: "), seed


def test_no_budget_is_exceeded(lives):
    for seed, ladder, retry, _, steps in lives:
        started = [d for _, d in steps if d.history.failures[-1].started]
        retried = Counter(
            d.history.failures[-1].budget for _, d in steps if d.placement and d.history.failures[-1].started
        )
        for cause, count in retried.items():
            written = retry.budgets.get(cause, Budget()).retries
            default = DEFAULT_RETRIES.get(cause, 1000)
            if default and cause in (retry.climb_on or ()):
                default = max(default, sum(step.tries or 1 for step in ladder) - 1)
            allowed = (
                written if written is not None else default if retry.retries is None else default and retry.retries
            )
            assert count <= allowed, (seed, cause)
        if retry.max_attempts:
            assert len(started) <= retry.max_attempts, seed
        elif not retry.budgets and retry.retries is not None:
            assert len(started) <= retry.retries + 1, seed


def test_no_step_is_tried_more_than_it_allows(lives):
    for seed, ladder, _, terms, steps in lives:
        failures = (d.history.failures[-1] for _, d in steps)
        used = Counter(f.step for f in failures if f.started and f.cause in terms.climb_on)
        assert all(used[step.pool.name] <= step.tries for step in ladder if step.tries), seed


def test_sizes_never_shrink_and_only_their_own_cause_grows_them(lives):
    for seed, *_, steps in lives:
        for (_, before), (_, after) in zip(steps, steps[1:], strict=False):  # noqa: RUF007
            for cause, dimension in GROWS.items():
                old, new = before.history.size.get(dimension) or 0, after.history.size.get(dimension) or 0
                assert new >= old if after.history.failures[-1].cause is cause else new == old, seed


def test_no_attempt_outgrows_its_pool(lives):
    for seed, *_, steps in lives:
        assert all(placement.resources.exceeding(placement.pool.max) == [] for placement, _ in steps), seed


def test_the_worst_case_is_never_exceeded(lives):
    for seed, _, _, terms, steps in lives:
        started = sum(d.history.failures[-1].started for _, d in steps)
        assert started <= worst_case(terms, NO_RESOURCES).attempts, seed


def test_no_jobs_failures_change_anothers_decisions():
    for seed in SEEDS[:200]:
        alone = [list(life(some_terms(Random(seed))[2], seed + job)) for job in range(3)]
        shared_terms, order = some_terms(Random(seed))[2], Random(seed)
        running = {job: life(shared_terms, seed + job) for job in range(3)}
        together = [[], [], []]
        while running:
            job = order.choice(list(running))
            if step := next(running[job], None):
                together[job].append(step)
            else:
                del running[job]
        assert together == alone, seed
