"""Finding the rows of a table that have run far longer than their siblings."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

MIN_STRAGGLER_TIME = 10.0  # Below this, a busy machine explains any ratio.

_MIN_FINISHED = 3
_TIMES_THE_USUAL = 5
_TIMES_THE_SLOW = 1.5
_MEDIAN = 0.5
_SLOW = 0.9

_Row = TypeVar("_Row")


def find_stragglers(finished: Sequence[float], running: Mapping[_Row, float]) -> dict[_Row, float]:
    """Return the stragglers among a table's running rows, each with the time that its siblings usually take.

    `finished` has the run times of the rows that succeeded, and `running` the time so far of each other row.
    A straggler has run five times as long as the median row, and half as long again as nine rows in ten took, so that
    a table whose rows differ widely has none. The quickest rows finish first, so those still running count too where
    that raises the median.
    """
    if len(finished) < _MIN_FINISHED:
        return {}
    usual = max(_quantile(finished, _MEDIAN), _quantile([*finished, *running.values()], _MEDIAN))
    threshold = max(_TIMES_THE_USUAL * usual, _TIMES_THE_SLOW * _quantile(finished, _SLOW), MIN_STRAGGLER_TIME)
    return {row: usual for row, seconds in running.items() if seconds >= threshold}


def _quantile(values: Sequence[float], share: float) -> float:
    return sorted(values)[int(share * (len(values) - 1))]
