"""Setting aside what in a log is not about this failure: earlier runs, and what successful jobs print too."""

import re
from collections.abc import Sequence
from functools import lru_cache

from mulligan.diagnosis.lines import clean, message_of, split_lines

# Schedulers can append to a log. Their own records then show where one run ends and the next begins.
_LSF_REPORT = "Sender: LSF System"
_LSF_OUTPUT_ABOVE = "The output (if any) is above this job summary.\n"
_LSF_OUTPUT_FOLLOWS = "The output (if any) follows:"
_LSF_POSTSCRIPT = re.compile(r"\s*+(?:PS:\s++(?:Read file|Unable to read|Fail to open) .*+\s*+)?")
_LSF_SCRIPT = re.compile(r"(?m)^# LSBATCH: User input\n(?:(?!-{60}$|# LSBATCH).*+\n)*+(?=-{60}$)")
_SLURM_ENDING = re.compile(r"\*\*\* JOB \d++ ON \S++ CANCELLED AT [\d:T-]++")

# Times, measures, ids and numbered names differ between jobs. A short number on its own may be a status, so it stays.
_VARYING_NUMBER = re.compile(r"\d++(?:[-:./]\d++)++|\d{4,}+|(?<=[A-Za-z_])\d++")
_LOGS_CACHED = 16  # Every failure in a table is compared with the same few logs.


def last_run(text: str) -> str:
    """Return the part of a log that its last run wrote, without the copy of the job's script that LSF adds."""
    if _LSF_REPORT in text:
        return _LSF_SCRIPT.sub("", text[_start_of_last_lsf_run(text) :])
    endings = list(_SLURM_ENDING.finditer(text))
    earlier = [ending for ending in endings if ending[0] != endings[-1][0]]
    return text[earlier[-1].end() :].partition("\n")[2] if earlier else text


def _start_of_last_lsf_run(text: str) -> int:
    """Return where the last run begins. LSF writes its report either before a run's output or after it."""
    last_report = text.rfind(_LSF_REPORT)
    if _LSF_OUTPUT_FOLLOWS in text[last_report:]:
        return last_report
    end = len(text)
    while (position := text.rfind(_LSF_OUTPUT_ABOVE, 0, end)) >= 0:
        start = position + len(_LSF_OUTPUT_ABOVE)
        if not _LSF_POSTSCRIPT.fullmatch(text, start):
            return start
        end = position
    return 0


def is_usual(line: str, successful_logs: Sequence[str]) -> bool:
    """Tell whether a job that succeeded printed this line too, in which case it explains no failure."""
    return any(_shape(line) in _shapes_in(log) for log in successful_logs)


@lru_cache(maxsize=_LOGS_CACHED)
def _shapes_in(log: str) -> frozenset[str]:
    return frozenset(map(_shape, split_lines(clean(log))))


def _shape(line: str) -> str:
    return _VARYING_NUMBER.sub("#", message_of(line))
