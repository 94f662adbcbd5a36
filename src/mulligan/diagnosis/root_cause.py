"""Reading a log from start to end, and quoting the line that says why the job failed."""

import re
from collections.abc import Sequence

from msgspec import Struct

from mulligan.diagnosis.cascades import choose_root
from mulligan.diagnosis.false_positives import is_frame
from mulligan.diagnosis.findings import Finding, Weight, collect_findings, may_be_a_reason
from mulligan.diagnosis.fingerprints import source_location
from mulligan.diagnosis.lines import (
    Environments,
    is_error_heading,
    mask_line,
    message_of,
    quote,
    split_lines,
    without_image_pulls,
)
from mulligan.diagnosis.matching import find_matches, lines_to_search
from mulligan.diagnosis.nextflow_logs import without_nextflow
from mulligan.diagnosis.noise import is_usual
from mulligan.diagnosis.notebooks import with_plain_tracebacks
from mulligan.diagnosis.runs import last_recorded_run, since_last_restart
from mulligan.diagnosis.snakemake_logs import without_snakemake
from mulligan.model.evidence import Cause

_ONLY_LEAVES = re.compile(r"(?i)(?:exiting|quitting|stopping|stop(?: \d++)?)\W*+")
# Two lines of one sentence, which was wrapped to fit a terminal.
_WRAPPED_SENTENCE = re.compile(r"[A-Z][^:\n]{58,78}[a-z,]\n[a-z]++ [^:\n]*?\.(?: |$)")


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
    text = without_snakemake(without_nextflow(last_recorded_run(text)))
    text = with_plain_tracebacks(without_image_pulls(text))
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
    if root.index + 1 < len(lines) and is_error_heading(line):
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
    """Return the last line of a log that reports no trouble: as an `error` if it may be why, and else as `unknown`."""
    index = len(lines) - 1
    if index and _ONLY_LEAVES.fullmatch(message_of(lines[index])):
        index -= 1
    may_be_why = may_be_a_reason(lines, index) and not is_usual(lines[index], successful_logs)
    return Finding(index, 0, Cause.ERROR if may_be_why else Cause.UNKNOWN, Weight.NONE)


def _join_continuation(line: str, next_line: str) -> str:
    """Append the next line if it holds the message that this one announces, as in Rust, R and C++."""
    continuation = message_of(next_line)
    if continuation and (line.endswith(":") or continuation.startswith("what():")) and not is_frame(continuation):
        return f"{line} {continuation}"
    return line
