from math import inf

import pytest

from mulligan.model.decisions import History
from mulligan.model.evidence import Basis, Cause, Diagnosis
from mulligan.model.pools import Pool, Price, Step
from mulligan.model.resources import DAY, GIB, HOUR, MINUTE, NO_RESOURCES, Resources
from mulligan.model.retry import Backoff, Budget, Retry
from mulligan.policy import decide, move_on, place, worst_case
from mulligan.policy.ladder import explain_no_fit
from mulligan.policy.retry_policy import RetryPolicy

SPOT, SPOT_B, REGULAR = Pool("spot", spot=True), Pool("spot-b", spot=True), Pool("regular")
JUST_REGULAR, SPOT_THEN_REGULAR = (Step(REGULAR),), (Step(SPOT), Step(REGULAR))


class Replay:
    """One job, failed step by step."""

    def __init__(self, ladder=JUST_REGULAR, size=NO_RESOURCES, budgets=None, **retry):
        budgets = {Cause(cause): budget for cause, budget in (budgets or {}).items()}
        self.terms = RetryPolicy.of(ladder, Retry(budgets=budgets, **retry))
        self.history, self.now = History(size), 0.0
        self.placement = place(self.terms, self.history, self.now)
        self.attempts, self.waits = [], []

    def fail(self, cause, fingerprint=None, basis=Basis.PLATFORM, **facts):
        self.attempts.append(self.placement)
        diagnosis = Diagnosis(Cause(cause), "", basis, fingerprint)
        decision = decide(self.terms, self.history, self.placement, diagnosis, now=self.now, jitter=0, **facts)
        self.history, self.placement, self.reason = decision.history, decision.placement, decision.reason
        self.waits.append(decision.wait)
        self.now += decision.wait
        return self

    def always(self, cause, **facts):
        while self.placement:
            self.fail(cause, **facts)
        return self

    @property
    def pools(self):
        return [attempt.pool.name for attempt in self.attempts]


@pytest.mark.parametrize(
    ("cause", "attempts"),
    [
        ("preempted", 20),
        ("node", 4),
        ("memory", 4),
        ("gpu_memory", 1),
        ("disk", 3),
        ("timeout", 3),
        ("transient", 9),
        ("unknown", 3),
        ("error", 3),
        ("config", 1),
        ("cancelled", 1),
    ],
)
def test_default_budgets(cause, attempts):
    assert len(Replay(size=Resources(memory=GIB, time=60)).always(cause).attempts) == attempts


def test_the_sentences_of_a_typical_job():
    job = Replay(SPOT_THEN_REGULAR, Resources(memory=4 * GIB))
    assert job.fail("memory").reason == "retry on spot with 8G (memory retry 1 of 3)"
    assert job.fail("preempted").reason == "retry on spot (try 2 of 3)"
    assert job.fail("transient").reason == "retry on spot in 2s (transient retry 1 of 8)"
    assert job.placement.resources == Resources(memory=8 * GIB)
    assert job.fail("config").reason == "give up: it cannot work until someone fixes this"


def test_default_tries_depend_on_the_next_step():
    job = Replay((Step(SPOT), Step(SPOT_B), Step(REGULAR)), max_attempts=7).always("preempted")
    assert job.pools == ["spot"] + ["spot-b"] * 3 + ["regular"] * 3


def test_a_pool_that_is_on_the_ladder_twice_has_tries_for_each_step():
    job = Replay((Step(SPOT, 1), Step(REGULAR, 1), Step(SPOT, 2))).always("preempted")
    assert job.pools == ["spot", "regular", "spot", "spot"]
    assert job.reason == "give up: every step of the ladder has used its tries"


def test_a_bug_stays_on_spot_unless_any_failure_climbs():
    ladder = (Step(SPOT, 1), Step(SPOT_B, 1), Step(REGULAR))
    assert Replay(ladder).always("error").pools == ["spot"] * 3
    assert Replay(ladder, climb_on=frozenset(Cause)).always("error").pools == ["spot", "spot-b", "regular"]


@pytest.mark.parametrize(
    ("ladder", "pools"),
    [
        ((Step(SPOT), Step(SPOT_B), Step(REGULAR)), ["spot", "spot-b", "regular"]),
        ((Step(SPOT, 3), Step(SPOT_B, 2), Step(REGULAR)), ["spot"] * 3 + ["spot-b"] * 2 + ["regular"]),
        ((Step(REGULAR, 3), Step(Pool("large"), 2)), ["regular"] * 3 + ["large"] * 2),
        (JUST_REGULAR, ["regular"] * 2),
    ],
)
def test_a_repeated_error_climbs_the_whole_ladder_if_any_failure_climbs(ladder, pools):
    assert Replay(ladder, climb_on=frozenset(Cause)).always("error", fingerprint="same").pools == pools


@pytest.mark.parametrize(("budget", "attempts"), [(Budget(0), 1), (Budget(1), 2), (Budget(stop_on_repeat=True), 2)])
def test_a_written_budget_holds_even_if_any_failure_climbs(budget, attempts):
    job = Replay((Step(SPOT, 5), Step(REGULAR)), budgets={"error": budget}, climb_on=frozenset(Cause))
    assert len(job.always("error", fingerprint="same").attempts) == attempts


@pytest.mark.parametrize("cause", ["capacity", "config"])
@pytest.mark.parametrize("written", [{}, {"retries": 1}, {"only": frozenset({Cause.PREEMPTED})}])
def test_a_job_goes_back_from_an_optional_step_on_which_it_cannot_start(cause, written):
    job = Replay((Step(SPOT, 1), Step(REGULAR, is_optional=True)), **written)
    job.fail("preempted").fail(cause, started=False)
    assert job.reason == "go back to spot, since it cannot start on regular (no budget is spent)"
    assert (job.pools, job.placement.pool, job.waits) == (["spot", "regular"], SPOT, [0, 0])


def test_an_optional_step_is_tried_again_only_after_a_while():
    job = Replay((Step(SPOT, 1), Step(REGULAR, is_optional=True))).fail("preempted").fail("capacity", started=False)
    assert job.fail("preempted").placement.pool == SPOT
    job.now += HOUR
    assert job.fail("preempted").placement.pool == REGULAR


def test_a_job_with_no_machine_anywhere_waits_on_the_step_that_is_known_to_exist():
    job = Replay((Step(SPOT), Step(REGULAR, is_optional=True)))
    for _ in range(4):
        job.fail("capacity", started=False)
    assert job.pools == ["spot", "regular", "spot", "spot"]
    assert job.always("capacity", started=False).reason == "give up: no machine could be had for 1d"


def test_spot_never_has_the_last_word():
    ladder = (Step(SPOT, 10), Step(REGULAR))
    assert Replay(ladder, max_attempts=3).always("preempted").pools == ["spot", "spot", "regular"]
    assert Replay(ladder, retries=1).always("preempted").pools == ["spot", "regular"]
    assert Replay(ladder).always("unknown").pools == ["spot", "spot", "regular"]
    too_small = (Step(SPOT, 10), Step(Pool("regular", max=Resources(cpus=1))))
    assert Replay(too_small, Resources(cpus=2)).always("unknown").pools == ["spot"] * 3


@pytest.mark.parametrize(
    ("written", "attempts"),
    [
        ({}, 2),
        ({"budgets": {"error": Budget(3)}}, 4),
        ({"budgets": {"error": Budget(3, stop_on_repeat=True)}}, 2),
        ({"budgets": {"error": Budget(30)}}, 31),
        ({"budgets": {"error": Budget(30)}, "max_attempts": 5}, 5),
        ({"retries": 3}, 4),
        ({"retries": 0}, 1),
        ({"only": frozenset({Cause.NODE})}, 1),
    ],
)
def test_a_written_number_is_honoured_for_a_repeating_error(written, attempts):
    assert len(Replay(**written).always("error", fingerprint="same").attempts) == attempts


def test_one_count_covers_all_causes_together_but_never_config():
    assert Replay(retries=2).fail("node").fail("transient").fail("error").placement is None
    assert Replay(retries=2).fail("config").placement is None


def test_config_that_rests_on_the_log_alone_is_budgeted_as_error():
    job = Replay().always("config", basis=Basis.LOG, fingerprint="same")
    assert [(failure.budget, failure.count) for failure in job.history.failures] == [(Cause.ERROR, 2)]
    assert Replay(budgets={"config": Budget(0)}).fail("config", basis=Basis.LOG).placement is None


def test_growth_moves_to_a_larger_step_and_stops_at_the_largest():
    small, big = Pool("small", max=Resources(memory=2 * GIB)), Pool("big", max=Resources(memory=6 * GIB))
    job = Replay((Step(small), Step(big)), Resources(memory=GIB), {"memory": Budget(9)}).always("memory")
    assert [(a.pool.name, a.resources.memory / GIB) for a in job.attempts] == [
        ("small", 1),
        ("small", 2),
        ("big", 4),
        ("big", 6),
    ]
    assert job.reason == "give up: 6G is the most that a step with tries left can give"


def test_growth_stops_at_the_written_max():
    job = Replay(size=Resources(time=HOUR), budgets={"timeout": Budget(5, grow=3, max=4 * HOUR)}).always("timeout")
    assert [attempt.resources.time / HOUR for attempt in job.attempts] == [1, 3, 4]
    assert job.reason == "give up: 4h is the most that retry.timeout.max allows"


def test_growth_starts_from_the_floor_that_proved_too_small():
    job = Replay((Step(REGULAR, floor=Resources(memory=8 * GIB)),), Resources(memory=GIB)).fail("memory")
    assert job.placement.resources.memory == 16 * GIB


def test_with_nothing_to_grow_the_failure_is_budgeted_as_unknown():
    job = Replay().fail("memory")
    assert job.reason == "retry on regular in 1s (unknown retry 1 of 2; there is no memory request to grow)"
    assert job.fail("unknown").fail("timeout").placement is None
    assert Replay(budgets={"memory": Budget(0)}).fail("memory").placement is None


def test_disk_grows_where_requested_and_otherwise_changes_node():
    assert Replay(size=Resources(disk=GIB)).fail("disk").placement.resources.disk == 2 * GIB
    assert Replay().fail("disk", node="n1").fail("node", node="n2").placement.avoid == ("n2", "n1")
    assert Replay().fail("preempted", node="n1").placement.avoid == ()


def test_gpu_memory_goes_to_the_next_larger_accelerator():
    ladder = (Step(REGULAR), *(Step(Pool(f"g{n}", max=Resources(gpu_memory=n * GIB))) for n in (80, 16)))
    job = Replay(ladder).always("gpu_memory")
    assert job.pools == ["regular", "g80"]
    assert job.reason == "give up: no step with tries left has more gpu_memory"


def test_default_backoff_outlasts_a_twenty_minute_outage():
    assert sum(Replay().always("transient").waits) > 20 * MINUTE


def test_a_written_backoff_applies_to_every_cause():
    job = Replay(backoff=Backoff(initial=1, factor=2, max=5)).fail("preempted").fail("node").fail("error").fail("disk")
    assert job.waits == [1, 2, 4, 5]


def test_capacity_moves_on_at_once_then_backs_off_for_a_day_at_no_cost():
    job = Replay(SPOT_THEN_REGULAR, retries=0).always("capacity", started=False)
    assert job.pools[:4] == ["spot", "regular", "spot", "regular"]
    assert job.waits[0] == 0 < job.waits[1]
    assert DAY <= job.now < DAY + HOUR
    assert job.reason == "give up: no machine could be had for 1d"


def test_a_capacity_mark_expires():
    job = Replay(SPOT_THEN_REGULAR).fail("capacity", started=False)
    assert job.fail("transient").placement.pool == REGULAR
    job.now += HOUR
    assert job.fail("transient").placement.pool == SPOT


def test_a_waiting_job_moves_on_only_if_it_has_somewhere_to_go():
    job = Replay(SPOT_THEN_REGULAR)
    moved = move_on(job.terms, job.history, job.placement, 0)
    assert moved.placement.pool == REGULAR
    assert move_on(job.terms, moved.history, moved.placement, 1) is None


def test_a_job_too_large_for_what_the_backend_reports_is_told_so():
    terms = RetryPolicy.of((Step(REGULAR),), Retry(), {"regular": Resources(memory=GIB)})
    history = History(Resources(memory=2 * GIB))
    assert place(terms, history, 0) is None
    assert explain_no_fit(terms, history) == "no step can give memory: 2G (regular has 1G)"


def test_worst_case():
    ladder = (Step(Pool("paid", price=Price(cpu=1), max=Resources(memory=6 * GIB))),)
    worst = worst_case(RetryPolicy.of(ladder, Retry(max_attempts=5)), Resources(cpus=2, memory=GIB, time=HOUR))
    assert (worst.attempts, worst.resources, worst.cost) == (5, Resources(2, 6 * GIB, 4 * HOUR), 5 * 2 * 4)
    assert worst_case(RetryPolicy.of(ladder, Retry(max_attempts=inf)), NO_RESOURCES).attempts == inf


def test_a_history_does_not_grow_with_failures_that_are_alike():
    job = Replay(retries=100)
    for number in range(50):
        job.fail("transient").fail("preempted", node=f"spot-{number}")
    assert [(failure.cause, failure.count) for failure in job.history.failures] == [
        ("transient", 50),
        ("preempted", 50),
    ]
    assert job.fail("transient").reason == "give up: it has had all of its 101 attempts"
