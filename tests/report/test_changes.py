import random
from itertools import pairwise

import pytest

from mulligan.cli.report.changes import suggest_changes
from mulligan.ledger.ledger import Ledger
from mulligan.ledger.size_advice import SizeAdviser, advise_run, keys_that_concern
from mulligan.model.evidence import Refund
from mulligan.model.growth import Growth
from mulligan.model.jobs import PlanSource
from mulligan.model.resources import GIB, HOUR, MIB, MINUTE, Resources
from mulligan.model.states import JobState

KILLED = {"cause": "memory"}


def advice(recorded):
    return [(change.action, change.spec_name, change.setting) for change in suggest_changes(recorded.snapshot())]


def test_a_job_is_given_the_size_that_worked(recorded):
    recorded.job("sort", KILLED, {"memory": 8 * GIB, "peak_memory": 5 * GIB})
    recorded.job("fit", {"cause": "timeout", "took": MINUTE}, {"time": 2 * MINUTE, "took": 70}, time=MINUTE)
    assert advice(recorded) == [("Raise", "sort", "memory: 8G"), ("Raise", "fit", "time: 2m")]


def test_a_job_from_sbatch_is_given_sbatchs_options(recorded):
    sbatch = {"backend": "sbatch"}
    recorded.job("sort", KILLED | sbatch, {"memory": 8 * GIB, "peak_memory": 5 * GIB} | sbatch)
    recorded.job("fit", {"cause": "timeout"} | sbatch, time=HOUR)
    changes = suggest_changes(recorded.snapshot())
    assert {change.setting for change in changes} == {"--mem=8G", "--time=2:00:00"}
    assert not any("`retry`" in change.reason for change in changes)


def test_a_request_that_a_flag_made_is_changed_by_that_flag(recorded):
    recorded.source = PlanSource(".", "jobs.yaml", resources=Resources(memory=4 * GIB))
    recorded.job("sort", KILLED, {"memory": 8 * GIB, "peak_memory": 5 * GIB})
    assert advice(recorded) == [("Raise", "sort", "--memory 8G")]


def test_a_table_is_sized_for_all_of_its_rows_and_told_what_most_need(recorded):
    for row in range(40):
        recorded.job(f"align/{row}", KILLED, {"memory": 64 * GIB, "peak_memory": (5 if row else 50) * GIB})
    [change] = suggest_changes(recorded.snapshot())
    assert change.setting == "memory: 64G"
    assert "All but 1 fit in 8G." in change.reason


def test_only_a_rare_outlier_is_told_to_ask_for_more(recorded):
    for row in range(100):
        recorded.job(f"call/{row}", *([{"peak_memory": 3 * GIB}] if row != 7 else [KILLED, {"memory": 8 * GIB}]))
    [change] = suggest_changes(recorded.snapshot())
    assert (change.setting, change.jobs, change.is_for_some_rows) == ("memory: 8G", [7], True)


def test_rows_that_ask_for_different_amounts_are_advised_apart(recorded):
    recorded.job("fit/a", KILLED, {"memory": 8 * GIB})
    recorded.job("fit/b", {"peak_memory": 30 * GIB}, memory=32 * GIB)
    recorded.job("fit/c", KILLED, {"memory": 128 * GIB}, memory=64 * GIB)
    changes = suggest_changes(recorded.snapshot())
    assert [(change.jobs, change.setting) for change in changes] == [([2], "memory: 128G"), ([0], "memory: 8G")]
    assert all(change.is_for_some_rows for change in changes)


@pytest.mark.parametrize(
    ("attempt", "settings"),
    [
        ({"peak_memory": 5 * GIB}, ["memory: 8G"]),
        ({"peak_memory": GIB, "took": 1}, ["memory: 16G"]),  # Too brief for its peak to be believed.
        ({"peak_memory": GIB}, []),
        ({"peak_memory": GIB, "took": 1, "lesson": None}, []),  # Its step gave it more, and not for a need.
    ],
)
def test_a_row_that_was_launched_larger_counts(recorded, attempt, settings):
    lesson = {"memory": 16 * GIB, "lesson": "with 16G, which it needed in an earlier run"}
    recorded.job("fit/a", {**lesson, "peak_memory": MIB, "took": HOUR})
    recorded.job("fit/b", {**lesson, **attempt})
    assert [setting for *_, setting in advice(recorded)] == settings


def test_one_missed_peak_discredits_those_of_its_siblings(recorded):
    recorded.job("fit/a", KILLED, {"memory": 8 * GIB, "peak_memory": MIB})
    recorded.job("fit/b", {"memory": 16 * GIB, "peak_memory": MIB, "lesson": "with 16G"})
    assert advice(recorded) == [("Raise", "fit", "memory: 16G")]


def test_a_running_row_that_has_grown_needs_more_than_it_had(recorded):
    growth = Growth(recorded.started_at, Resources(memory=4 * GIB), Resources(memory=8 * GIB))
    recorded.job("fit/a", {"peak_memory": GIB})
    recorded.job("fit/b", {"memory": 8 * GIB, "grown": (growth,), "ended": None}, state=JobState.RUNNING)
    [change] = suggest_changes(recorded.snapshot())
    assert (change.more_than, change.setting) == ("4G", "memory: 8G")


def test_memory_that_was_gained_only_as_a_precaution_is_not_advised(recorded):
    sizes = [Resources(memory=size * GIB) for size in (4, 8, 16, 32)]
    growths = tuple(Growth(recorded.started_at, before, after) for before, after in pairwise(sizes))
    recorded.job("fit", {"memory": 32 * GIB, "grown": growths, "peak_memory": 7.5 * GIB, "took": 1})
    assert advice(recorded) == [("Raise", "fit", "memory: 12G")]


def test_a_job_that_resumed_needs_the_time_of_all_its_attempts(recorded):
    resumed = {"cause": "timeout", "refund": Refund.PROGRESS}
    recorded.job("fit", resumed, resumed, resumed, {"time": 2 * HOUR}, time=HOUR)
    assert advice(recorded) == [("Raise", "fit", "time: 6h")]


def test_a_limit_that_was_only_just_met_is_not_advised(recorded):
    recorded.job("fit", {"cause": "timeout"}, {"time": 2 * HOUR, "took": 2 * HOUR - 5}, time=HOUR)
    assert advice(recorded) == [("Raise", "fit", "time: 3h")]


def test_a_limit_of_the_programs_own_is_not_cured_by_a_request(recorded):
    recorded.job("java", {**KILLED, "fingerprint": "heap", "peak_memory": GIB})
    recorded.job(
        "curl", {"cause": "timeout", "fingerprint": "slow", "took": 5}, {"time": 2 * HOUR, "took": 5}, time=HOUR
    )
    assert advice(recorded) == []


def test_a_shortage_that_an_edit_has_mended_is_forgotten(recorded):
    recorded.job("fit", {**KILLED, "version": "old"}, {"version": "new", "peak_memory": 3 * GIB})
    assert advice(recorded) == []


def test_automatic_memory_is_kept_and_is_not_blamed_on_the_request(recorded):
    cut = {"memory": GIB, "is_sized_down": True}
    recorded.job("roomy/a", {**KILLED, **cut}, {"peak_memory": 2 * GIB}, memory=64 * GIB)
    recorded.job("tight/a", {**KILLED, **cut}, KILLED, {"memory": 8 * GIB})
    recorded.job("plain/a", {**KILLED, **cut}, {"memory": 4 * GIB}, memory=None)
    assert advice(recorded) == [("Raise", "tight", "memory: auto 8G")]


@pytest.mark.parametrize(("most", "setting"), [(6 * GIB, "memory: 6G"), (4 * GIB, None)])
def test_advice_stays_within_the_pool(recorded, most, setting):
    recorded.most = Resources(memory=most)
    recorded.job("fit", KILLED)
    [change] = suggest_changes(recorded.snapshot())
    assert (change.more_than, change.setting) == ("4G", setting)


def test_an_amount_is_never_rounded_down(recorded):
    recorded.job("sort", KILLED, {"memory": 1050 * MIB}, memory=525 * MIB)
    recorded.job("fit", {"cause": "timeout"}, time=12 * HOUR + 10 * MINUTE, memory=None)
    assert sorted(setting for *_, setting in advice(recorded)) == ["memory: 1050M", "time: 24h20m"]


def test_a_size_that_has_been_raised_since_is_left_alone(recorded):
    recorded.job("sort", {**KILLED, "memory": 4 * GIB}, {"peak_memory": 5 * GIB}, memory=8 * GIB)
    assert advice(recorded) == []


def test_memory_that_went_unused_is_priced(recorded):
    recorded.job("count", {"peak_memory": 3 * GIB}, memory=64 * GIB)
    [change] = suggest_changes(recorded.snapshot())
    assert (change.setting, change.reason) == ("memory: 5G", "It used at most 3G of 64G. The excess cost $5.90.")


def test_memory_is_not_lowered_on_weak_evidence(recorded):
    recorded.job("brief", {"peak_memory": GIB, "took": 1}, memory=64 * GIB)
    recorded.job("unmeasured", {}, memory=64 * GIB)
    recorded.job("unlimited", {"peak_memory": GIB}, memory=None)
    assert advice(recorded) == []


@pytest.mark.parametrize(
    ("state", "attempts"),
    [
        (JobState.FAILED, [{"cause": "timeout", "peak_memory": GIB}]),
        (JobState.FAILED, [{"cause": "error", "peak_memory": GIB}]),
        (JobState.RUNNING, [{"ended": None}]),
        (JobState.WAITING, []),
        (JobState.SUCCEEDED, [{"peak_memory": 40 * GIB}]),
        (JobState.SUCCEEDED, [{"peak_memory": GIB, "took": 1}]),
    ],
)
def test_memory_is_not_lowered_while_any_row_may_need_it(recorded, state, attempts):
    for row in range(5):
        recorded.job(f"fit/{row}", {"peak_memory": GIB}, memory=64 * GIB)
    recorded.job("fit/other", *attempts, state=state, memory=64 * GIB)
    assert advice(recorded) == []


def test_why_gives_each_row_the_reports_advice_though_it_reads_only_sums(recorded):
    chance = random.Random(0)
    for table in range(40):
        troubles = chance.choice([0, 0.1, 0.5])
        requests = chance.choice([[4], [64], [4, 64]])
        for row in range(12):
            memory = chance.choice(requests) * GIB
            last = {"peak_memory": chance.randrange(GIB, 3 * GIB), "took": chance.uniform(20, HOUR)}
            larger = {**last, "memory": 2 * memory, "peak_memory": chance.randrange(2 * memory), "lesson": "with more"}
            odd = [[], [KILLED], [KILLED, larger], [larger], [{**larger, "took": 1}], [{"cause": "timeout"}]]
            attempts = chance.choice(odd) if chance.random() < troubles else [last]
            state = {} if attempts else {"state": JobState.WAITING}
            recorded.job(f"t{table}/{row}", *attempts, memory=memory, time=4 * HOUR, **state)
    snapshot = recorded.snapshot()
    in_report = advise_run(snapshot.run, snapshot.histories)
    assert {(cause, advice.size.is_less) for (_, cause, _), advice in in_report.items()} == {
        (cause, is_less) for cause in ("memory", "timeout") for is_less in (False, True)
    }
    with Ledger(recorded.state) as ledger:
        adviser = SizeAdviser(ledger.store_of(ledger.runs()[0]))
        for history in snapshot.histories:
            assert adviser.advice_for(*history) == [in_report[key] for key in keys_that_concern(*history, in_report)]


def test_lost_work_and_bad_nodes_are_named_dearest_first(recorded):
    recorded.job("train", {"cause": "preempted", "took": 9 * HOUR}, {})
    for row in range(3):
        recorded.job(f"call/{row}", {"cause": "unknown", "node": "n7", "refund": Refund.NODE}, {})
    assert [setting for *_, setting in advice(recorded)] == ["$MULLIGAN_CHECKPOINT", "n7"]


def test_a_job_that_saves_its_progress_is_not_told_to(recorded):
    recorded.job("train", {"cause": "preempted", "refund": Refund.PROGRESS}, {})
    assert advice(recorded) == []
