"""When ready jobs are launched, where they go, and when they are moved."""

from unittest.mock import patch

import pytest
from engine.scripted import BUG, Outcome, killed

from mulligan.engine.learning import LearningTracker
from mulligan.model.evidence import Cause
from mulligan.model.resources import GIB

TWO_POOLS = {"spot": {"spot": True, "max_wait": "1m"}, "regular": {}}


def names(world):
    return [name for name, _ in world.launched()]


def test_max_running_limits_the_live_attempts_of_a_pool(world):
    world.drive({"t": {"each": [1, 2, 3]}}, pools={"small": {"max_running": 2}})
    assert [time for _, time in world.launched()] == [0, 0, 1]


def test_max_running_of_a_table_holds_back_only_its_own_rows(world):
    world.drive({"t": {"each": [1, 2, 3], "max_running": 2}, "other": {}})
    assert dict(world.launched()) == {"t/1": 0, "t/2": 0, "other": 0, "t/3": 1}


def test_launch_interval_spaces_the_launches_of_a_pool(world):
    world.drive({"t": {"each": [1, 2, 3]}}, pools={"paced": {"launch_interval": "30s"}})
    assert [time for _, time in world.launched()] == [0, 30, 60]


def test_a_retry_waits_out_its_backoff(world):
    world.script["a"] = [BUG, BUG]
    world.drive({"a": {"retry": {"retries": 2, "backoff": {"initial": "10s", "factor": 3}}}})
    assert world.launched() == [("a", 0), ("a", 11), ("a", 42)]


def test_a_retry_goes_before_the_first_attempts_that_wait(world):
    world.slots = 1
    world.script["a"] = [killed(Cause.NODE)]
    world.drive({"a": {}, "b": {}, "c": {}})
    assert names(world) == ["a", "a", "b", "c"]


def test_tables_take_turns(world):
    world.slots = 1
    world.drive({"a": {"each": [1, 2]}, "b": {"each": [1, 2]}})
    assert names(world) == ["a/1", "b/1", "a/2", "b/2"]


def test_a_job_that_ran_out_of_memory_is_launched_larger(world):
    world.script["a"] = [killed(Cause.MEMORY)] * 2
    world.drive({"a": {"resources": {"memory": "1G"}}})
    assert [launch.handle.resources.memory for launch in world.launches] == [GIB, 2 * GIB, 4 * GIB]


def test_a_retry_avoids_the_node_that_failed(world):
    world.script["a"] = [killed(Cause.NODE, node="n7")]
    world.drive({"a": {}})
    assert [launch.avoid for launch in world.launches] == [(), ("n7",)]


def test_an_attempt_that_is_queued_past_max_wait_moves_to_the_next_pool(world):
    world.script["a"] = [Outcome(queued_for=3600)]
    assert world.drive({"a": {"ladder": ["spot", "regular"]}}, pools=TWO_POOLS) == "succeeded"
    assert world.launched() == [("a", 0), ("a", 60)]
    waited, ran = world.attempts("a")
    assert (waited.pool, waited.cause, waited.started, ran.pool) == ("spot", "capacity", None, "regular")


def test_a_job_that_waits_for_room_past_max_wait_moves_on_without_a_launch(world):
    world.script["hog"] = [Outcome(runs_for=3600)]
    pools = TWO_POOLS | {"spot": TWO_POOLS["spot"] | {"max_running": 1}}
    world.drive({"hog": {}, "a": {}}, pools=pools, defaults={"ladder": ["spot", "regular"]})
    assert world.launched() == [("hog", 0), ("a", 60)]
    assert [attempt.pool for attempt in world.attempts("a")] == ["spot", "regular"]


def test_a_job_with_nowhere_else_to_go_stays_in_its_queue(world):
    world.script["a"] = [Outcome(queued_for=3600)]
    assert world.drive({"a": {"pool": "spot"}}, pools=TWO_POOLS) == "succeeded"
    assert world.launched() == [("a", 0)]


def test_queued_rows_are_launched_again_once_their_siblings_have_shown_a_larger_need(world):
    rows = range(1, 7)
    for row in rows:
        world.script[f"t/{row}"] = [killed(Cause.MEMORY) if row < 6 else Outcome(queued_for=3600)]
    world.drive({"t": {"each": list(rows), "resources": {"memory": "1G"}}})
    sizes = [launch.handle.resources.memory for launch in world.launches if launch.job == "t/6"]
    assert sizes[0] == GIB < sizes[-1]
    assert len(world.attempts("t/6")) == 1


@pytest.mark.slow
def test_a_long_queue_is_not_placed_again_at_every_end_and_still_learns_in_time(world):
    rows = 120
    for row in range(1, rows):
        world.script[f"t/{row}"] = [Outcome(queued_for=row / 1000)]
    world.script["t/1"] = [killed(Cause.PREEMPTED, runs_for=0.5)]  # From here on, each end may teach something.
    for row in range(100, rows):
        world.script[f"t/{row}"] = [killed(Cause.MEMORY, queued_for=row / 1000)]
    waiting = {f"t/{row}": [Outcome(queued_for=3600)] for row in range(rows, 2 * rows)}
    world.script.update(waiting)
    with patch.object(LearningTracker, "place", autospec=True, side_effect=LearningTracker.place) as place:
        world.drive({"t": {"each": f"1..{2 * rows - 1}", "resources": {"memory": "1G"}}})
    assert place.call_count < 25 * len(world.launches)
    assert all(world.attempts(name)[0].resources.memory > GIB for name in list(waiting)[-3:])
