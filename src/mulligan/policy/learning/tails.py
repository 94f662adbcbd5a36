"""The amount that nearly all of a kind stay below, from the few that have been seen.

Only the largest are looked at (Hill's estimator). Most tools' peaks crowd under a ceiling, with small inputs far
below it, so a fit to them all would see a spread where there is none.
"""

from collections.abc import Iterable
from math import exp, isqrt, log

_ONE_IN = 50
_PRIOR_GAPS, _PRIOR_GAP = 3, 0.05  # As if it had seen this many lie that far above the rest, as logarithms.
_LEAST_ABOVE, _MOST_ABOVE = 1.02, 1.25


def nearly_all(amounts: Iterable[float]) -> float:
    descending = sorted(amounts, reverse=True)
    count = len(descending)
    top = min(count - 1, max(1, min(count // 3, isqrt(4 * count))))
    base = descending[top]
    gaps = sum(log(amount / base) for amount in descending[:top]) + _PRIOR_GAPS * _PRIOR_GAP
    rarer = _ONE_IN * (top + 1) / (count + 1)
    # The predictive quantile of an exponential tail. It allows for how little a few gaps say of their mean.
    reach = gaps * (rarer ** (1 / (top + _PRIOR_GAPS)) - 1)
    fitted = min(base * exp(reach), descending[0] * (_MOST_ABOVE + 3 / count))
    return max(fitted, descending[count // _ONE_IN] * _LEAST_ABOVE)
