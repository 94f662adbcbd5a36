"""Reading a log from start to end, and quoting the line that says why the job failed."""

import re
from collections.abc import Sequence

from msgspec import Struct

from mulligan.diagnosis.cascades import choose_root
from mulligan.diagnosis.false_positives import follows_frames, is_frame
from mulligan.diagnosis.findings import Finding, Weight, collect_findings
from mulligan.diagnosis.fingerprints import source_location
from mulligan.diagnosis.lines import (
    Environments,
    is_normal_end,
    is_progress,
    is_warning,
    mask_line,
    message_of,
    quote,
    split_lines,
    without_image_pulls,
)
from mulligan.diagnosis.matching import find_matches, lines_to_search
from mulligan.diagnosis.noise import is_usual
from mulligan.diagnosis.notebooks import with_plain_tracebacks
from mulligan.diagnosis.phrases import WORD
from mulligan.diagnosis.runs import last_recorded_run, since_last_restart
from mulligan.diagnosis.snakemake_logs import without_snakemake
from mulligan.model.evidence import Cause

_MAX_LINES_OF_A_BARE_MESSAGE = 5
_ONLY_LEAVES = re.compile(r"(?i)(?:exiting|quitting|stopping|stop(?: \d++)?)\W*+")
_OBJECTION = re.compile(
    r"(?i)\b(?:no|not|bad|wrong|missing|must|too|unknown|unexpected|unsupported|illegal|expected|empty|requires?d?)\b"
    r"|n't\b"
)
# Two lines of one sentence, which was wrapped to fit a terminal.
_WRAPPED_SENTENCE = re.compile(r"[A-Z][^:\n]{58,78}[a-z,]\n[a-z]++ [^:\n]*?\.(?: |$)")
# A line whose message is in the next: a bare "*** ERROR ***", or MATLAB's, which names only the function.
_ERROR_HEADING = re.compile(r"(?i:\W*+(?:(?:[a-z]++ )?error(?: message)?\W*+)++)|Error using ++\S++(?: \(line \d++\))?")


class RootCause(Struct, frozen=True):
    """A RootCause is what a log says about why a job failed. The fields that a Finding has too mean the same here."""

    cause: Cause
    weight: Weight
    evidence: str  # The line, short and masked, for a person to read.
    identity: str  # The text that tells this failure from others, for its fingerprint.
    location: str  # Where in its source the program failed, if the log says.
    advice: str | None
    lasts: bool  # As its signature says.
    is_outlived: bool
    is_guess: bool


def find_root_cause(
    text: str, environments: Environments = (), successful_logs: Sequence[str] = (), is_one_run: bool = False
) -> RootCause | None:
    """Read a cleaned log, and return its root cause, or None if it has no text. Only what is quoted is masked."""
    text = with_plain_tracebacks(without_snakemake(without_image_pulls(last_recorded_run(text))))
    lines = split_lines(text)
    if not lines:
        return None
    lowered = lines_to_search(lines)
    matches = find_matches(lines, lowered)
    findings = collect_findings(lines, lowered, matches, successful_logs)
    if not is_one_run:
        findings = since_last_restart(findings, lines)
    root = choose_root(findings, lines) if findings else _last_words(lines, successful_logs)

    line = mask_line(lines[root.index], text, environments).rstrip()
    if root.index + 1 < len(lines):
        line = _join_continuation(line, mask_line(lines[root.index + 1], text, environments))
    position_after_masking = len(mask_line(lines[root.index], text, environments, end=root.position))
    evidence = quote(line, position_after_masking)
    if root.index and _WRAPPED_SENTENCE.match(f"{lines[root.index - 1]}\n{line}"):
        evidence = quote(f"{mask_line(lines[root.index - 1], text, environments)} {line}")
    if root.index + 1 < len(lines) and _ERROR_HEADING.fullmatch(message_of(line)):
        evidence = quote(f"{line}: {message_of(mask_line(lines[root.index + 1], text, environments))}")
    message = message_of(line)
    return RootCause(
        root.cause,
        root.weight,
        evidence,
        identity=evidence if message.startswith("{") else message,  # Of JSON, only the message field counts.
        location=source_location(lines, root.index),
        advice=root.advice,
        lasts=root.index in matches and matches[root.index][0].signature.lasts,
        is_outlived=root.is_outlived,
        is_guess=root.is_guess,
    )


def _last_words(lines: list[str], successful_logs: Sequence[str]) -> Finding:
    """Return the last line of a log that reports no trouble: as an `error` if it may be why, and else as `unknown`.

    It may be why if it objects to something, ends a traceback, or is nearly all that the program printed.
    """
    index = len(lines) - 1
    if index and _ONLY_LEAVES.fullmatch(message_of(lines[index])):
        index -= 1
    line = lines[index]
    is_routine = not WORD.search(line.lower()) or is_progress(line) or is_normal_end(line) or is_warning(lines, index)
    is_message = len(lines) <= _MAX_LINES_OF_A_BARE_MESSAGE or follows_frames(lines, index) or _OBJECTION.search(line)
    may_be_why = is_message and not is_routine and not is_usual(line, successful_logs)
    return Finding(index, 0, Cause.ERROR if may_be_why else Cause.UNKNOWN, Weight.NONE)


def _join_continuation(line: str, next_line: str) -> str:
    """Append the next line if it holds the message that this one announces, as in Rust, R and C++."""
    continuation = message_of(next_line)
    if continuation and (line.endswith(":") or continuation.startswith("what():")) and not is_frame(continuation):
        return f"{line} {continuation}"
    return line
