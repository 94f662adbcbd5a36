"""What the engine lets an attempt grow to, and what it makes of a growth. Real growth is tested with each backend."""

import pytest
from engine.scripted import Outcome, killed

from mulligan.ledger.documents import job_documents
from mulligan.ledger.size_advice import SizeAdviser
from mulligan.model.evidence import Cause
from mulligan.model.resources import GIB, HOUR

SIZE = {"memory": "4G", "time": "1h"}
HEAP_IS_FULL = "java.lang.OutOfMemoryError: Java heap space\n"


def growing(*sizes):
    """Return the growths of an attempt that is given each of these numbers of GiB, an hour apart."""
    return tuple((hours * HOUR, {"memory": size * GIB}) for hours, size in enumerate(sizes, 1))


def steps_of(launch):
    return [size / GIB for size in launch.growth.memory], [time / HOUR for time in launch.growth.time]


def sizes_launched(world):
    return [launch.handle.resources.memory / GIB for launch in world.launches]


@pytest.mark.parametrize(
    ("keys", "memory", "time"),
    [
        ({}, [8, 16, 32], [2, 4]),
        ({"retry": 0}, [], []),
        ({"retry": 1}, [8], [2]),
        ({"retry": {"in_place": False}}, [], []),
        ({"retry": {"memory": 0}}, [], [2, 4]),
        ({"retry": {"timeout": 0}}, [8, 16, 32], []),
        ({"retry": {"max_attempts": 3}}, [8, 16], [2, 4]),
        ({"retry": {"only": "timeout"}}, [], [2, 4]),
        ({"retry": {"memory": {"grow": 1.5, "max": "10G"}, "timeout": {"grow": 1}}}, [6, 9, 10], []),
        ({"warning": "5m"}, [8, 16, 32], []),
        ({"run": 'timeout "$MULLIGAN_TIME_S" ./fit'}, [8, 16, 32], []),
        ({"run": ["java", "-Xmx{mulligan.memory_mb}m"]}, [], [2, 4]),
        ({"run": 'sort -S "${MULLIGAN_MEMORY_MB}M"'}, [], [2, 4]),
        ({"env": {"JAVA_OPTS": "-Xmx{mulligan.memory_mb}m"}}, [], [2, 4]),
        ({"run": "bash told.sh"}, [], [2, 4]),
    ],
)
def test_an_attempt_may_grow_to_the_sizes_that_its_retries_could_reach(world, keys, memory, time):
    (world.directory / "told.sh").write_text('java "-Xmx${MULLIGAN_MEMORY_MB}m"\n')
    world.drive({"a": {"resources": SIZE} | keys})
    assert steps_of(world.launches[0]) == (memory, time)


def test_growth_stops_at_the_pools_max_even_if_the_ladder_goes_higher(world):
    pools = {"small": {"max": {"memory": "10G", "time": "90m"}}, "large": {}}
    world.drive({"a": {"resources": SIZE, "ladder": ["small", "large"]}}, pools=pools)
    assert steps_of(world.launches[0]) == ([8, 10], [1.5])


def test_time_does_not_grow_where_max_cost_could_have_held_the_retry(world):
    world.drive({"a": {"resources": SIZE, "pool": "paid"}}, pools={"paid": {"price": {"cpu": 1}}}, max_cost=100)
    assert steps_of(world.launches[0]) == ([8, 16, 32], [])


def test_auto_memory_reaches_the_same_ceiling_in_small_steps(world):
    world.drive({"a": {"resources": {"memory": "auto 4G"}}})
    steps, _ = steps_of(world.launches[0])
    assert (steps[:2], steps[-1]) == ([5, 6.25], 32)


def test_a_growth_is_recorded_once_and_is_paid_for_from_its_own_time(world):
    repeated = (2.5 * HOUR, {"memory": 8 * GIB})
    world.script["a"] = [Outcome(runs_for=3 * HOUR, grows=(*growing(8, 16), repeated))]
    world.drive({"a": {"resources": {"memory": "4G"}, "pool": "paid"}}, pools={"paid": {"price": {"memory": 1}}})
    with world.store() as store:
        [job] = job_documents(store)
    [attempt] = job["attempts"]
    assert [growth["resources"]["memory"] / GIB for growth in attempt["grown"]] == [8, 16]
    assert attempt["resources"]["memory"] == 16 * GIB
    assert attempt["cost"] == pytest.approx(4 + 8 + 16)


@pytest.mark.parametrize(("peak", "advice"), [(3.9, []), (5, ["memory: 8G"])])
def test_more_memory_is_advised_only_if_the_request_was_too_little(world, peak, advice):
    world.script["a"] = [Outcome(runs_for=1.5 * HOUR, peak=int(peak * GIB), grows=growing(8))]
    world.drive({"a": {"resources": SIZE}})
    with world.store() as store:
        assert [each.setting for each in SizeAdviser(store).advice_for(world.job("a"), world.attempts("a"))] == advice


def test_a_job_that_is_killed_at_its_ceiling_gives_up(world):
    world.script["a"] = [killed(Cause.MEMORY, runs_for=4 * HOUR, grows=growing(8, 16, 32))]
    world.drive({"a": {"resources": {"memory": "4G"}}})
    [attempt] = world.attempts("a")
    assert attempt.decision == "give up: it has grown to 32G, which is as far as its memory retries go"


def test_growth_and_retries_together_go_no_further_than_retries_alone(world):
    world.script["a"] = [killed(Cause.MEMORY), killed(Cause.MEMORY, runs_for=2 * HOUR, grows=growing(16))]
    world.script["a"] += [killed(Cause.MEMORY)] * 3
    world.drive({"a": {"resources": {"memory": "4G"}}})
    assert sizes_launched(world) == [4, 8, 32]
    assert [steps_of(launch)[0] for launch in world.launches] == [[8, 16, 32], [16, 32], []]


def test_a_job_keeps_what_it_grew_to_after_another_kind_of_failure(world):
    world.script["a"] = [killed(Cause.PREEMPTED, runs_for=2 * HOUR, grows=growing(8))]
    world.drive({"a": {"resources": {"memory": "4G"}}})
    assert sizes_launched(world) == [4, 8]
    assert steps_of(world.launches[1])[0] == [16, 32]


def test_a_program_with_a_limit_of_its_own_is_still_started_at_every_size(world):
    world.script["a"] = [Outcome(1, log=HEAP_IS_FULL, runs_for=2 * HOUR, grows=growing(size)) for size in (8, 16, 32)]
    assert world.drive({"a": {"resources": {"memory": "4G"}}}) == "succeeded"
    assert sizes_launched(world) == [4, 8, 16, 32]


def test_siblings_start_larger_once_two_have_had_to_grow(world):
    world.slots = 1
    for row in 1, 2:
        grows = (*growing(8), (HOUR, {"time": 2 * HOUR}))
        world.script[f"t/{row}"] = [Outcome(runs_for=1.2 * HOUR, peak=6 * GIB, grows=grows)]
    world.drive({"t": {"each": "1..3", "resources": SIZE}})
    assert sizes_launched(world) == [4, 4, 7]
    assert world.launches[-1].handle.resources.time == 2 * HOUR


def last_start_of_a_table(world, keys):
    """Drive 61 rows with `memory: auto`, of which the first 60 peak between 1G and 7G, and return the last's memory."""
    world.slots = 1
    for row in range(1, 61):
        world.script[f"t/{row}"] = [Outcome(peak=int((1 + (row * 37 % 60 / 60) ** 3 * 6) * GIB))]
    world.drive({"t": {"each": "1..61", "resources": {"memory": "auto 16G"}} | keys})
    return sizes_launched(world)[-1]


@pytest.mark.parametrize(
    ("is_watched", "keys", "starts_small"),
    [
        (True, {}, True),
        (False, {}, False),
        (True, {"retry": {"in_place": False}}, False),
        (True, {"run": "java -Xmx${MULLIGAN_MEMORY_MB}m"}, False),
    ],
)
def test_auto_starts_below_the_largest_peaks_only_if_the_row_can_grow(world, is_watched, keys, starts_small):
    world.grows_memory = is_watched
    assert (last_start_of_a_table(world, keys) < 6) == starts_small


def test_a_row_that_started_small_and_is_killed_gets_one_larger_size_and_then_its_request(world):
    world.grows_memory = True
    world.script["t/61"] = [killed(Cause.MEMORY)] * 2
    last_start_of_a_table(world, {})
    first, second, third = sizes_launched(world)[-3:]
    assert (second, third) == (2 * first, 16)
    assert [attempt.refund for attempt in world.attempts("t/61")] == ["sizing", "sizing", None]


def test_memory_that_was_only_a_precaution_does_not_bar_a_smaller_pool(world):
    world.script["a"] = [killed(Cause.PREEMPTED, runs_for=2 * HOUR, peak=int(3.7 * GIB), grows=growing(8))]
    pools = {"spot": {"spot": True}, "small": {"max": {"memory": "4G"}}}
    job = {"resources": {"memory": "4G"}, "ladder": [{"pool": "spot", "tries": 1}, "small"]}
    assert world.drive({"a": job}, pools=pools) == "succeeded"


@pytest.mark.parametrize("fresh", [False, True])
def test_a_rerun_starts_with_the_step_that_held_the_peak(world, fresh):
    world.script["a"] = [Outcome(runs_for=3 * HOUR, peak=int(7.5 * GIB), grows=growing(8, 16))]
    world.drive({"a": {"resources": {"memory": "4G"}}})
    world.drive({"a": {"resources": {"memory": "4G"}, "run": "echo edited"}}, fresh=fresh)
    assert sizes_launched(world) == [4, 8]


@pytest.mark.parametrize(
    ("first_grows", "second_grows", "sizes"), [((8,), (), [4, 64, 128, 256]), ((), (128,), [4, 64, 256, 512])]
)
def test_growth_costs_no_retries_on_a_step_that_starts_larger(world, first_grows, second_grows, sizes):
    world.script["a"] = [
        killed(Cause.PREEMPTED, runs_for=2 * HOUR, grows=growing(*first_grows)),
        killed(Cause.MEMORY, runs_for=2 * HOUR, grows=growing(*second_grows)),
        *[killed(Cause.MEMORY)] * 3,
    ]
    ladder = [{"pool": "spot", "tries": 1}, {"pool": "large", "resources": {"memory": "64G"}}]
    world.drive({"a": {"resources": {"memory": "4G"}, "ladder": ladder}}, pools={"spot": {"spot": True}, "large": {}})
    assert sizes_launched(world) == sizes


def test_a_shortage_that_climbs_the_ladder_grows_in_place_only_on_the_last_step(world):
    world.script["a"] = [killed(Cause.TIMEOUT)]
    job = {"resources": SIZE, "ladder": [{"pool": "slow", "tries": 1}, "fast"], "retry": {"climb_on": "timeout"}}
    world.drive({"a": job}, pools={"slow": {}, "fast": {}})
    assert [steps_of(launch) for launch in world.launches] == [([8, 16, 32], []), ([8, 16, 32], [4])]


def test_a_job_that_used_all_its_time_in_one_attempt_is_started_once_more(world):
    grows = ((HOUR, {"time": 2 * HOUR}), (2 * HOUR, {"time": 4 * HOUR}))
    world.script["a"] = [killed(Cause.TIMEOUT, runs_for=4 * HOUR, grows=grows), *[killed(Cause.TIMEOUT)] * 2]
    assert world.drive({"a": {"resources": SIZE}}) == "failed"
    assert [launch.handle.resources.time / HOUR for launch in world.launches] == [1, 4]
