"""Telling which lines of a log successful jobs print too, and so are not about this failure."""

import re
from collections.abc import Sequence
from functools import lru_cache

from mulligan.diagnosis.lines import clean, message_of, split_lines

DATE_WORDS = r"\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)\b(?: ++\d++)?"
# Times, measures, ids and numbered names differ between jobs. A short number on its own may be a status, so it stays.
_VARYING_NUMBER = re.compile(DATE_WORDS + r"|\d++(?:[-:./]\d++)++|\d{4,}+|(?<=[A-Za-z_])\d++")
_LOGS_CACHED = 16  # Every failure in a table is compared with the same few logs.


def is_usual(line: str, successful_logs: Sequence[str]) -> bool:
    """Tell whether a job that succeeded printed this line too, in which case it explains no failure."""
    return any(_shape(line) in _shapes_in(log) for log in successful_logs)


@lru_cache(maxsize=_LOGS_CACHED)
def _shapes_in(log: str) -> frozenset[str]:
    return frozenset(map(_shape, split_lines(clean(log))))


def _shape(line: str) -> str:
    return _VARYING_NUMBER.sub("#", message_of(line))
