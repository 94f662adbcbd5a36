"""Advice on sizes is enough for every job that is known, and claims no more than the measurements show."""

import random

import pytest

from mulligan.model.evidence import Cause
from mulligan.model.resources import GIB, HOUR, MINUTE, Resources
from mulligan.policy.advice import advise_size
from mulligan.policy.needs import Run


def run(memory=4, peak=3, hours=1, limit=2, cpus=1, busy=1, shortage=None, succeeded=True, sampled=True, gpus=0):
    given = Resources(cpus=cpus, memory=memory * GIB, time=limit * HOUR, gpus=gpus)
    seconds = hours * HOUR
    return Run(given, seconds, succeeded and not shortage, shortage, int(peak * GIB), busy * seconds, sampled)


def amounts(*jobs, **options):
    return {advice.dimension: advice.amount for advice in advise_size(jobs, **options)}


KILLED = run(peak=0.1, shortage=Cause.MEMORY)


def test_a_request_that_fits_is_left_alone():
    assert amounts([run()], [run()], [run()]) == {}


def test_a_killed_jobs_peak_is_ignored_and_the_advice_is_called_a_guess():
    [advice] = advise_size([[KILLED], [run(peak=0.2)]])
    assert advice.amount == 8 * GIB
    assert "guess" in advice.reason


@pytest.mark.parametrize(
    ("success", "gib"),
    [
        (run(memory=32, peak=6), 10),
        (run(memory=32, peak=3.9), 32),  # Below what killed it, so the samples missed the peak.
        (run(memory=32, peak=6, sampled=False), 32),
        (run(memory=7, peak=6), 7),
        (run(memory=4), 8),  # Success with the same size proves nothing.
    ],
)
def test_a_job_that_then_succeeded_shows_what_is_enough(success, gib):
    assert amounts([KILLED, success]) == {"memory": gib * GIB}


def test_more_for_one_job_is_also_enough_for_the_others():
    assert amounts([KILLED], [run(memory=64, peak=20)]) == {"memory": 32 * GIB}


def test_a_few_outliers_do_not_raise_everyones_request():
    [advice] = advise_size([[KILLED], *[[run()]] * 99])
    assert (advice.amount, advice.is_for_outliers) == (8 * GIB, True)


def test_an_old_shortage_does_not_keep_a_far_larger_request():
    assert amounts([KILLED], *[[run(memory=64)]] * 99) == {"memory": 8 * GIB}


def test_less_takes_several_well_sampled_runs():
    roomy = [run(memory=64, peak=2)]
    brief = [run(memory=64, peak=0, sampled=False)]
    assert amounts(roomy, roomy, roomy) == {"memory": 3 * GIB}
    assert amounts(roomy, roomy) == {}
    assert amounts(*[roomy] * 3, *[brief] * 4) == {}


def test_a_run_that_did_not_finish_keeps_the_limits_up():
    quick = [run(memory=64, hours=0.1, limit=24)]
    assert amounts(quick, quick, quick) == {"memory": 5 * GIB, "time": 10 * MINUTE}
    assert amounts(quick, quick, quick, [run(memory=64, peak=40, hours=20, limit=24, succeeded=False)]) == {}


def test_a_job_that_may_have_resumed_needs_the_time_of_all_its_runs():
    resumed = [*[run(limit=48, succeeded=False)] * 7, run(limit=48)]
    assert amounts(resumed, resumed, resumed) == {"time": 12 * HOUR}


def test_an_idle_job_that_timed_out_may_have_hung():
    idle, busy = (advise_size([[run(hours=2, busy=busy, shortage=Cause.TIMEOUT)]])[0] for busy in (0.001, 1))
    assert idle.amount == busy.amount == 4 * HOUR
    assert "hung" in idle.reason
    assert "hung" not in busy.reason


@pytest.mark.parametrize(("limit", "amount"), [(6, 6 * GIB), (4, None)])
def test_advice_stays_within_what_is_allowed(limit, amount):
    assert amounts([KILLED], limits=Resources(memory=limit * GIB)) == {"memory": amount}


def test_cpus_are_lowered_only_where_the_job_would_still_end_in_time():
    assert amounts(*[[run(cpus=16, busy=2.5, limit=24)]] * 3) == {"cpus": 3, "memory": 4 * GIB}
    assert amounts(*[[run(cpus=16, busy=2.5, limit=1.5)]] * 3) == {}
    assert amounts(*[[run(cpus=16, busy=2.5, gpus=1)]] * 3) == {}


@pytest.mark.parametrize("seed", range(3))
def test_every_job_that_has_succeeded_fits_in_the_advice(seed):
    chance = random.Random(seed)
    advised = 0
    for _ in range(100):
        needs = [chance.lognormvariate(1, 1) for _ in range(chance.randint(1, 8))]
        first = chance.choice([1, 4, 256])
        jobs = []
        for need in needs:
            memory, job = first, []
            while memory < need:
                job.append(run(memory, chance.uniform(0, memory), shortage=Cause.MEMORY))
                memory *= 2
            sampled = chance.random() < 0.8
            jobs.append([*job, run(memory, need * chance.uniform(0.7, 1), sampled=sampled)])
        if amount := amounts(*jobs).get("memory"):
            advised += 1
            assert amount >= max(needs) * GIB
    assert advised > 50
