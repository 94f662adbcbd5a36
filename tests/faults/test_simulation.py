"""The engine keeps its promises under every seed. `python -m faults.model --tell SEED` shows one that fails."""

from collections import Counter

import pytest
from faults.model.faults import KINDS
from faults.model.trial import Trial, sweep

pytestmark = pytest.mark.timeout(600)  # On a busy machine.

SEEDS = 140
# Each once broke a promise: an old plan applied over a newer, a removed row gathered, and so on.
RARE_SEEDS = (167, 231, 311, 635, 849, 1665, 31859, 33735, 34541)
SWEPT_SEED = 721  # A short one, in which a person's files are set aside.
ACTS = {"run --once", "cancel", "retry", "retry --force", "edit", "interrupt", "clock jump"}
REACHED = {"lease taken from the living", "job held", "refund for outage", "refund for node", "refund for progress"}
MEDDLING = {"change a source", "touch a source", "delete an intermediate", "delete a final output", "drop a file"}
REASONS = "it was edited", "a source changed", "a parent ran again", "its output is gone and wanted"
RERUNS = {f"rerun since {reason}" for reason in REASONS}


def play(trial):
    try:
        return trial.play()
    except Exception as error:
        error.add_note(str(trial))
        raise


@pytest.mark.slow
def test_every_promise_is_kept_through_every_kind_of_fault():
    struck = sum((play(Trial(seed)).faults.struck for seed in [*range(SEEDS), *RARE_SEEDS]), Counter())
    assert {*KINDS, *ACTS, *REACHED, *MEDDLING, *RERUNS} - struck.keys() == set()
    assert struck["comparison with a clean run"] >= SEEDS / 5


@pytest.mark.slow
def test_a_crash_at_each_commit_backend_call_and_rename_of_one_run():
    crashes = sum((play(trial).crashes for trial in sweep(SWEPT_SEED)), Counter())
    assert crashes.keys() >= {"before commit", "after commit", "reserve", "submit", "after submit", "updates", "close"}
    assert crashes.keys() >= {"before rename", "after rename", "before deletion", "after deletion"}


@pytest.mark.slow
def test_a_seed_always_gives_the_same_run():
    def story(seed):
        return list(play(Trial(seed)).story())

    stories = [story(seed) for seed in range(3)]
    assert stories == [story(seed) for seed in range(3)]
    assert stories[0] != stories[1]
