"""The engine keeps its promises under every seed. `python -m faults.model --tell SEED` shows one that fails."""

from collections import Counter

import pytest
from faults.model.faults import KINDS
from faults.model.trial import Trial, sweep

pytestmark = pytest.mark.timeout(600)  # On a busy machine.

SEEDS = 200
# Each once broke a promise: an old plan applied over a newer, a cancel undone or endless, a wrong refund, and so on.
RARE_SEEDS = (390, 833, 1824, 3162, 4986, 5217, 5430, 5598, 6060, 7219, 9876, 12557, 15655, 16071)
SWEPT_SEED = 9  # A short one, with failures and a hook.
ACTS = {"run --once", "cancel", "retry", "retry --force", "edit", "interrupt", "clock jump"}
REACHED = {"lease taken from the living", "job held", "refund for outage", "refund for node", "refund for progress"}


def play(trial):
    try:
        return trial.play()
    except Exception as error:
        error.add_note(str(trial))
        raise


def test_every_promise_is_kept_through_every_kind_of_fault():
    struck = sum((play(Trial(seed)).faults.struck for seed in [*range(SEEDS), *RARE_SEEDS]), Counter())
    assert {*KINDS, *ACTS, *REACHED} - struck.keys() == set()


def test_a_crash_at_each_commit_and_backend_call_of_one_run():
    crashes = sum((play(trial).crashes for trial in sweep(SWEPT_SEED)), Counter())
    assert crashes.keys() >= {"before commit", "after commit", "reserve", "submit", "after submit", "updates", "close"}


def test_a_seed_always_gives_the_same_run():
    def story(seed):
        return list(play(Trial(seed)).story())

    stories = [story(seed) for seed in range(3)]
    assert stories == [story(seed) for seed in range(3)]
    assert stories[0] != stories[1]
