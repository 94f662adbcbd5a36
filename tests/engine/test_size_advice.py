"""Random tables run on the real engine, and then again with the sizes that were advised."""

import random

import pytest
from engine.scripted import Outcome, ScriptedWorld, killed

from mulligan.ledger.size_advice import advise_run
from mulligan.model.evidence import Cause
from mulligan.model.resources import GIB, HOUR


class WorldOfNeeds(ScriptedWorld):
    """Each row needs so much memory and time. A brief one's peak is missed, as samples would miss it."""

    def __init__(self, directory, needs):
        directory.mkdir()
        super().__init__(directory)
        self.slots = 3
        self._needs = needs

    def note_launch(self, launch):
        super().note_launch(launch)
        memory, seconds = self._needs[int(launch.job.partition("/")[2])]
        given = launch.handle.resources
        if memory > given.memory:
            return killed(Cause.MEMORY, runs_for=min(seconds, given.time) / 2, peak=1000)
        peak = memory if seconds > 10 else 1000
        if seconds > given.time:
            return killed(Cause.TIMEOUT, runs_for=given.time, peak=peak // 10)
        return Outcome(runs_for=seconds, peak=peak)

    def run(self, resources, **keys):
        """Run the table, and return the causes of its failures, and the advice."""
        self.drive({"t": {"each": f"0..{len(self._needs) - 1}", "resources": resources, **keys}})
        with self.store() as store:
            histories = list(store.jobs_with_attempts())
            advice = advise_run(store.run(), histories).values()
        return {attempt.cause for _, attempts in histories for attempt in attempts if attempt.cause}, list(advice)


@pytest.mark.slow
def test_advice_that_is_not_called_a_guess_spares_the_next_run_that_failure(tmp_path):
    kinds = set()
    for seed in range(20):
        chance = random.Random(seed)
        seconds = chance.choice([4, HOUR / 10, HOUR])
        needs = [
            (int(GIB * chance.lognormvariate(1, 0.8)), seconds * chance.lognormvariate(0, 0.5))
            for _ in range(chance.choice([1, 4, 20]))
        ]
        resources = {"memory": chance.choice(["2G", "4G", "128G"]), "time": chance.choice(["1h", "12h"])}
        keys = chance.choice([{}, {}, {"retry": {"memory": 1}}, {"learn": False}])
        _, advice = WorldOfNeeds(tmp_path / f"first{seed}", needs).run(resources, **keys)
        resources |= dict(each.setting.split(": ") for each in advice)
        causes, _ = WorldOfNeeds(tmp_path / f"next{seed}", needs).run(resources, learn=False)
        if not any(each.too_little for each in advice):
            assert not causes, (seed, advice)
        kinds |= {(each.size.dimension, each.size.is_less, bool(each.too_little)) for each in advice}
    assert len(kinds) >= 5
