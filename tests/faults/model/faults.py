"""Which faults a trial has, and how often.

Each seed switches most kinds off. That reaches states which a steady rain of them all would never let a run get to.
"""

from collections import Counter

_RATES = {
    # At each point: a commit or a backend call.
    "crash": (0.003, 0.02),
    "crash at a file": (0.1, 0.3),  # At each rename or deletion.
    "freeze": (0.002, 0.01),
    "order at a point": (0.003, 0.02),
    # For each request or poll.
    "lost submit": (0.05, 0.3),
    "late submit": (0.05, 0.3),
    "lost reply": (0.05, 0.3),
    "late reply": (0.1, 0.6),
    "stale lookup": (0.1, 0.5),
    "stale poll": (0.05, 0.4),
    "failed poll": (0.05, 0.4),
    "late report": (1,),
}
KINDS = tuple(_RATES)
_MOST = {"crash": 12, "crash at a file": 8, "freeze": 3, "order at a point": 6}


class Faults:
    def __init__(self, dice):
        self._dice = dice
        self._rates = {kind: dice.choice(rates) for kind, rates in _RATES.items() if dice.random() < 0.5}
        self.reuses_ids = dice.random() < 0.5
        self.struck = Counter()

    def strikes(self, kind):
        if kind not in self._rates or self._dice.random() >= self._rates[kind]:
            return False
        self.struck[kind] += 1
        if self.struck[kind] == _MOST.get(kind):
            del self._rates[kind]
        return True

    def delay(self):
        return self._dice.uniform(1, 20) if self.strikes("late reply") else 0

    def cease(self):
        self._rates = {}
