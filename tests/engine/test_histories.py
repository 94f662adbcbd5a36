"""What the policy is told of a job with many attempts, and what that costs."""

import pytest
from engine.scripted import BUG, ScriptedWorld, killed

from mulligan.ledger.run_store import RunStore
from mulligan.model.evidence import Cause
from mulligan.model.states import JobState


def attempts_read(directory, monkeypatch, failures):
    """Run a job that fails so many times, and return how many attempts were read from the ledger."""
    counts = []
    read = RunStore.attempts

    def counting_read(*arguments, **keywords):
        attempts = read(*arguments, **keywords)
        counts.append(len(attempts))
        return attempts

    directory.mkdir()
    world = ScriptedWorld(directory)
    world.script["a"] = [killed(Cause.PREEMPTED)] * failures
    job = {"retry": {"preempted": failures}, "resources": {"memory": "1G"}, "cleanup": "true"}
    with monkeypatch.context() as patch:
        patch.setattr(RunStore, "attempts", counting_read)
        world.drive({"a": job})
    assert world.job("a").attempts == failures + 1
    return sum(counts)


@pytest.mark.slow
def test_ten_times_the_attempts_take_about_ten_times_the_reading(tmp_path, monkeypatch):
    few = attempts_read(tmp_path / "few", monkeypatch, 5)
    many = attempts_read(tmp_path / "many", monkeypatch, 50)
    assert 0 < many < 13 * few


def test_each_budget_is_counted_across_failures_of_other_causes(world):
    world.script["a"] = [BUG, killed(Cause.PREEMPTED)] * 9
    world.drive({"a": {"retry": {"error": 4}}})
    assert world.states() == {"a": JobState.FAILED}
    decisions = [attempt.decision for attempt in world.attempts("a")]
    assert len(decisions) == 9
    assert "error retry 4 of 4" in decisions[6]
