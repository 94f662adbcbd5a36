"""Finding the last run in a file to which several were appended.

A scheduler's own records may divide the runs. Otherwise a new run shows itself by beginning as the file began.
"""

import re

from mulligan.diagnosis.false_positives import is_frame
from mulligan.diagnosis.findings import Finding, Weight, is_aftermath
from mulligan.diagnosis.lines import is_chain_link, is_progress, may_be_trouble, message_of, rank_of
from mulligan.diagnosis.noise import DATE_WORDS
from mulligan.model.evidence import Cause

_LSF_REPORT = "Sender: LSF System"
_LSF_OUTPUT_ABOVE = "The output (if any) is above this job summary.\n"
_LSF_OUTPUT_FOLLOWS = "The output (if any) follows:"
_LSF_POSTSCRIPT = re.compile(r"\s*+(?:PS:\s++(?:Read file|Unable to read|Fail to open) .*+\s*+)?")
_LSF_SCRIPT = re.compile(r"(?m)^# LSBATCH: User input\n(?:(?!-{60}$|# LSBATCH).*+\n)*+(?=-{60}$)")
_SLURM_ENDING = re.compile(r"\*\*\* JOB \d++ ON \S++ CANCELLED AT [\d:T-]++")

_MAX_LINES_TO_THE_OPENING = 5
_MAX_RESTARTS_TRIED = 3
_MAX_LINES_SEARCHED_FOR_PROGRESS = 300
_MIN_LINES_OF_PROGRESS = 5  # More than the footer of a job usually has.
_MIN_LETTERS_IN_THE_OPENING = 10  # A bare date or a rule of dashes is printed at the end of a run too.
# Dates, ids, numbered hosts and a script's line numbers differ between runs. Another short number counts a loop.
_VARIES_BETWEEN_RUNS = re.compile(DATE_WORDS + r"|\d++(?:[-:./]\d++)++|\d{4,}+|(?<=[A-Za-z])\d++|(?<=line )\d++")


def last_recorded_run(text: str) -> str:
    """Return the last run that a scheduler's records mark in a log, without LSF's copy of the job's script."""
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


def since_last_restart(findings: list[Finding], lines: list[str]) -> list[Finding]:
    """Return the findings since the log last began again, which is all of them if it never did.

    A footer, a later step or another process can also repeat the opening. So what follows counts as a run only if it
    makes progress, or has a failure that the earlier ones do not explain.
    """
    if not findings:
        return findings
    failure_weight = min(Weight.EXCEPTION, max(finding.weight for finding in findings))
    for start in _repeats_of_opening(lines, findings)[:_MAX_RESTARTS_TRIED]:
        later = [finding for finding in findings if finding.index >= start]
        failures = [finding for finding in later if finding.weight >= failure_weight]
        if failures and failures[0].cause is not Cause.NODE and not is_aftermath(failures[0], lines):
            return later
        first_lines = lines[start : start + _MAX_LINES_SEARCHED_FOR_PROGRESS]
        if not failures and sum(map(is_progress, first_lines)) >= _MIN_LINES_OF_PROGRESS:
            return later
    return findings


def _repeats_of_opening(lines: list[str], findings: list[Finding]) -> list[int]:
    """Return the indexes of the lines that repeat the log's first words after some trouble, the last first.

    If it opens with a traceback, those are the outermost frame, which names the script.
    """
    first_shapes = [_shape(line) for line in lines[:_MAX_LINES_TO_THE_OPENING]]
    opening = next(filter(_may_be_an_opening, first_shapes), None)
    if not opening:
        return []
    opening_index = first_shapes.index(opening)
    first_trouble = next((finding.index for finding in findings if finding.index > opening_index), len(lines))
    fixed_text = max(opening.split("#"), key=len)  # It rules most lines out quickly.
    return [
        index
        for index in range(len(lines) - 1, first_trouble, -1)
        if fixed_text in lines[index] and _shape(lines[index]) == opening and _may_begin_a_run(lines, index)
    ]


def _may_be_an_opening(shape: str) -> bool:
    """Tell whether a line has enough words to mark a run, and is not a heading that each failure would repeat."""
    is_heading = shape.startswith("Traceback") or (may_be_trouble(shape.lower()) and not is_frame(shape))
    return not is_heading and sum(map(str.isalpha, shape)) >= _MIN_LETTERS_IN_THE_OPENING


def _may_begin_a_run(lines: list[str], index: int) -> bool:
    """Tell whether a line is neither from one process of many, nor a frame within a traceback or a chain of them."""
    if message_of(lines[index]).startswith('File "'):
        return lines[index - 1].startswith("Traceback") and not is_chain_link(lines[index - 2])
    return not rank_of(lines[index])


def _shape(line: str) -> str:
    return _VARIES_BETWEEN_RUNS.sub("#", message_of(line))
