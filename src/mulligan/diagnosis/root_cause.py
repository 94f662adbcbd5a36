"""Choosing the one finding in a log that explains the others."""

import re
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from mulligan.diagnosis.false_positives import is_frame, is_quotation
from mulligan.diagnosis.findings import LASTING_CAUSES, Finding, Weight, collect_findings, is_aftermath
from mulligan.diagnosis.fingerprints import source_location
from mulligan.diagnosis.lines import (
    Environments,
    is_chain_link,
    is_normal_end,
    is_progress,
    is_warning,
    mask_line,
    message_of,
    quote,
    rank_of,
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

_MAX_CHAIN_LINES = 400  # Between two exceptions of one chain.
_MAX_REPORT_LINES = 15  # Between two lines that report one error.
_LAUNCHER = re.compile(r"mpirun|mpiexec|prterun|srun:|KILLED BY SIGNAL")
_FAILED_TASK = re.compile(r"(?i)(?:exited|terminated) with (?:an error )?(?:exit )?(?:code|status)")
_MAX_LINES_OF_A_BARE_MESSAGE = 5
_MAX_LINES_OF_A_FRAME = 5  # Python follows each with its source, and with marks under that.
_ONLY_LEAVES = re.compile(r"(?i)(?:exiting|quitting|stopping|stop(?: \d++)?)\W*+")
_OBJECTION = re.compile(
    r"(?i)\b(?:no|not|bad|wrong|missing|must|too|unknown|unexpected|unsupported|illegal|expected|empty|requires?d?)\b"
    r"|n't\b"
)
# Two lines of one sentence, which was wrapped to fit a terminal.
_WRAPPED_SENTENCE = re.compile(r"[A-Z][^:\n]{58,78}[a-z,]\n[a-z]++ [^:\n]*?\.(?: |$)")
_NAMES_ONLY_A_FUNCTION = re.compile(r"Error using ++\S++(?: \(line \d++\))?")  # MATLAB's message is in the next line.
_SPACE_SHORTAGES = frozenset({Cause.MEMORY, Cause.GPU_MEMORY, Cause.DISK})
# Each of these can lead to the messages of the other causes, but is never the result of one.
_UNDERLYING_CAUSES = LASTING_CAUSES | {Cause.PREEMPTED, Cause.CAPACITY, Cause.TIMEOUT}
# When platforms give two reasons, the earlier of these explains the later.
_PLATFORM_PRECEDENCE = [
    Cause.ERROR,
    Cause.PREEMPTED,
    Cause.MEMORY,
    Cause.DISK,
    Cause.CAPACITY,
    Cause.TIMEOUT,
    Cause.NODE,
]

# How the line that joins two exceptions begins.
_CAUSED_BY = ("Caused", "Original", "-- Process")  # Java, PyTorch and others: the later exception caused the earlier.
_RAISED_FROM = "The above"  # Python: the earlier exception caused the later.
_RAISED_WHILE_HANDLING = "During"  # Python: the earlier exception was caught, and the later is the failure.


class RootCause(Struct, frozen=True):
    """A RootCause is what a log says about why a job failed. The fields that a Finding has too mean the same here."""

    cause: Cause
    weight: Weight
    evidence: str  # The line, short and masked, for a person to read.
    identity: str  # The text that tells this failure from others, for its fingerprint.
    location: str  # Where in its source the program failed, if the log says.
    advice: str | None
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
    root = _choose_root(findings, lines) if findings else _last_words(lines, successful_logs)

    line = mask_line(lines[root.index], text, environments).rstrip()
    if root.index + 1 < len(lines):
        line = _join_continuation(line, mask_line(lines[root.index + 1], text, environments))
    position_after_masking = len(mask_line(lines[root.index], text, environments, end=root.position))
    evidence = quote(line, position_after_masking)
    if root.index and _WRAPPED_SENTENCE.match(f"{lines[root.index - 1]}\n{line}"):
        evidence = quote(f"{mask_line(lines[root.index - 1], text, environments)} {line}")
    if root.index + 1 < len(lines) and _NAMES_ONLY_A_FUNCTION.fullmatch(message_of(line)):
        evidence = quote(f"{line}: {mask_line(lines[root.index + 1], text, environments)}")
    message = message_of(line)
    return RootCause(
        root.cause,
        root.weight,
        evidence,
        identity=evidence if message.startswith("{") else message,  # Of JSON, only the message field counts.
        location=source_location(lines, root.index),
        advice=root.advice,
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
    ends_traceback = any(map(is_frame, lines[max(0, index - _MAX_LINES_OF_A_FRAME) : index]))
    is_message = len(lines) <= _MAX_LINES_OF_A_BARE_MESSAGE or ends_traceback or _OBJECTION.search(line)
    may_be_why = is_message and not is_routine and not is_usual(line, successful_logs)
    return Finding(index, 0, Cause.ERROR if may_be_why else Cause.UNKNOWN, Weight.NONE)


def _join_continuation(line: str, next_line: str) -> str:
    """Append the next line if it holds the message that this one announces, as in Rust, R and C++."""
    continuation = message_of(next_line)
    if continuation and (line.endswith(":") or continuation.startswith("what():")) and not is_frame(continuation):
        return f"{line} {continuation}"
    return line


def _choose_root(findings: list[Finding], lines: list[str]) -> Finding:
    """Choose among the heaviest findings, and then look for a lighter one that caused it."""
    max_weight = max(finding.weight for finding in findings)
    heaviest = [finding for finding in findings if finding.weight == max_weight]
    if max_weight is Weight.PLATFORM:
        return _failure_behind_hang(min(heaviest, key=_platform_precedence), findings)
    if max_weight is Weight.ECHO:
        return _line_behind_echo(heaviest[0], lines)
    if max_weight in (Weight.FAINT, Weight.LINGERING, Weight.WARNED):
        return heaviest[-1]  # None of them stopped the program outright, so the last is the likeliest.
    if max_weight is Weight.COMPLAINT:
        heaviest = _last_report(heaviest)
    root = heaviest[0]
    for later in heaviest[1:]:
        if _is_better_root(later, root, lines):
            root = later
    root = _exception_behind_aftermath(root, findings, lines)
    if root.cause is Cause.ERROR:
        return _unwrap_exception(root, findings, lines)
    if root.cause in (Cause.UNKNOWN, Cause.CANCELLED) and root.weight is Weight.VAGUE:
        return _failure_behind_stop(root, findings, lines)
    return _first_rank_to_fail(root, findings, lines)


def _last_report(findings: list[Finding]) -> list[Finding]:
    """Return the last findings that stand close together. A complaint that much other output followed was not fatal."""
    start = len(findings) - 1
    while start and findings[start].index - findings[start - 1].index <= _MAX_REPORT_LINES:
        start -= 1
    return findings[start:]


def _exception_behind_aftermath(root: Finding, findings: list[Finding], lines: list[str]) -> Finding:
    """Return an earlier exception that the program did not get past, if `root` may be its effect, or else `root`."""
    if root.weight is Weight.SYMPTOM or not is_aftermath(root, lines):  # A symptom counts only from another process.
        return root
    for finding in findings:
        is_fatal = finding.weight is Weight.EXCEPTION and not finding.is_outlived
        is_separate = finding.index < root.index and not _chain_link(finding, root, lines)
        if is_fatal and is_separate and _has_ended_a_program(finding, root, lines):
            return finding
    return root


def _has_ended_a_program(exception: Finding, later: Finding, lines: list[str]) -> bool:
    """Tell whether an exception's report was complete before a later finding, which is then no part of it."""
    follows_frames = any(map(is_frame, lines[max(0, exception.index - _MAX_LINES_OF_A_FRAME) : exception.index]))
    return follows_frames or "Execution halted" in lines[exception.index : later.index]


def _failure_behind_stop(stop: Finding, findings: list[Finding], lines: list[str]) -> Finding:
    """Return the failure just before a stop that gives no reason, if there is one, and otherwise `stop`.

    When one process of a parallel job fails, its launcher terminates the rest, and each of them may say so.
    """
    report = _last_report([finding for finding in findings if finding.index <= stop.index])
    for finding in report:
        message = message_of(lines[finding.index])
        if message == message_of(lines[stop.index]):
            break
        if finding.weight is Weight.COMPLAINT and not finding.is_outlived:
            return finding
        if finding.weight is Weight.ECHO and _FAILED_TASK.search(message):
            return finding
    return stop


def _platform_precedence(finding: Finding) -> int:
    if finding.cause in _PLATFORM_PRECEDENCE:
        return _PLATFORM_PRECEDENCE.index(finding.cause)
    return len(_PLATFORM_PRECEDENCE)


def _failure_behind_hang(ending: Finding, findings: list[Finding]) -> Finding:
    """Return an earlier fatal failure in place of a timeout or a cancel, if there is one, and otherwise `ending`.

    When one process of a job dies, the rest often wait until the time limit, or until someone cancels them.
    """
    if ending.cause not in (Cause.TIMEOUT, Cause.CANCELLED):
        return ending
    before = [finding for finding in findings if finding.index < ending.index and not finding.is_outlived]
    last_exit = max((finding.index for finding in before if finding.weight is Weight.ECHO), default=-1)
    for finding in before:
        is_uncaught_exception = finding.weight is Weight.EXCEPTION and finding.index < last_exit
        is_fatal = finding.weight is Weight.CLEAR or is_uncaught_exception
        if is_fatal and (finding.cause in LASTING_CAUSES or finding.cause is Cause.ERROR):
            return finding
    return ending


def _line_behind_echo(echo: Finding, lines: list[str]) -> Finding:
    """Return a command's last words, if it had any, in place of its wrapper's report that it failed."""
    following = [message_of(line) for line in lines[echo.index + 1 : echo.index + 3]]
    if len(following) > 1 and following[0] == "Caused by:" and not _FAILED_TASK.search(following[1]):
        return Finding(echo.index + 2, 0, Cause.ERROR, Weight.ECHO)
    index = echo.index - 1
    if echo.cause is Cause.UNKNOWN or index < 0:  # A platform's record does not follow the command's output.
        return echo
    if is_quotation(lines, index) or is_progress(lines[index]) or is_warning(lines, index):
        return echo
    has_words = WORD.search(message_of(lines[index]))
    return Finding(index, 0, Cause.ERROR, Weight.ECHO) if has_words else echo


def _is_better_root(later: Finding, earlier: Finding, lines: list[str]) -> bool:
    """Tell whether a finding should replace an earlier one of the same weight.

    Usually it should not: the first failure is the root, and the rest are its cascade.
    """
    if later.cause is earlier.cause:
        return _is_more_exact(later, earlier, lines)
    if earlier.overrides != later.overrides and _are_one_report(earlier, later):
        return later.overrides
    if earlier.cause is Cause.MEMORY:
        return later.cause is Cause.GPU_MEMORY
    if earlier.cause is Cause.NODE:
        return later.cause in _UNDERLYING_CAUSES
    if earlier.cause in _UNDERLYING_CAUSES:
        return False
    if later.cause in _UNDERLYING_CAUSES:
        # To grow a job costs money, so a hint of a shortage does not excuse a mistake.
        return later.weight > Weight.WEAK or earlier.cause not in (Cause.CONFIG, Cause.ERROR)
    if later.cause is Cause.ERROR:
        # Programs log a failed request and go on, but they do not go on from their last traceback.
        return earlier.cause is Cause.TRANSIENT and later.overrides and _starts_new_traceback(earlier, later, lines)
    link = _chain_link(earlier, later, lines)
    return bool(link) and (earlier.cause is not Cause.TRANSIENT or link.startswith(_CAUSED_BY))


def _are_one_report(earlier: Finding, later: Finding) -> bool:
    """Tell whether two findings, of which one overrides, are about the same error.

    A report often repeats its error's general name, such as ENOSPC, near the line that says what it really means.
    """
    exact = earlier if earlier.overrides else later
    general = later if earlier.overrides else earlier
    are_close = later.index - earlier.index <= _MAX_REPORT_LINES
    return are_close and general.cause in _SPACE_SHORTAGES and exact.cause in (Cause.CONFIG, Cause.MEMORY)


def _is_more_exact(later: Finding, earlier: Finding, lines: list[str]) -> bool:
    """Tell whether the later of two findings with one cause says more."""
    if later.cause is Cause.ERROR:
        return _chain_link(earlier, later, lines).startswith((*_CAUSED_BY, _RAISED_WHILE_HANDLING))
    return earlier.advice is None and later.advice is not None


def _chain_link(earlier: Finding, later: Finding, lines: list[str]) -> str:
    """Return the words that join two findings in one chain of exceptions, or nothing if they are not in one."""
    if later.index - earlier.index > _MAX_CHAIN_LINES or rank_of(lines[earlier.index]) != rank_of(lines[later.index]):
        return ""
    for line in lines[earlier.index + 1 : later.index + 1]:
        if is_chain_link(line):
            return message_of(line)
    return ""


def _unwrap_exception(error: Finding, findings: list[Finding], lines: list[str]) -> Finding:
    """Return the finding that an exception was raised from, if it has another cause, and otherwise `error`.

    Such an exception is only a wrapper, however clear its own words.
    """
    for other in findings:
        if other.cause is Cause.ERROR or other.weight < Weight.SYMPTOM:
            continue
        if error.index < other.index:
            is_wrapped = _chain_link(error, other, lines).startswith(_CAUSED_BY)
        else:
            is_wrapped = _chain_link(other, error, lines).startswith(_RAISED_FROM)
        if is_wrapped:
            return other
    return error


def _first_rank_to_fail(root: Finding, findings: list[Finding], lines: list[str]) -> Finding:
    """Return an earlier exception in another process of a parallel job, if `root` is only its effect, or else `root`.

    The peers of a process that raised an exception report only that they lost it, or are killed.
    """
    exceptions = [finding for finding in findings if finding.index < root.index and finding.weight is Weight.EXCEPTION]
    is_bare_kill = root.cause is Cause.MEMORY and root.weight is Weight.WEAK
    if exceptions and is_bare_kill and _LAUNCHER.search(lines[root.index]):
        return replace(exceptions[0], weight=Weight.CLEAR)  # Heavy enough to explain the exit status of a kill, too.
    if root.cause is Cause.TRANSIENT or root.weight is Weight.SYMPTOM:
        for exception in exceptions:
            if _are_on_different_ranks(exception, root, lines):
                return exception
    return root


def _are_on_different_ranks(earlier: Finding, later: Finding, lines: list[str]) -> bool:
    earlier_rank = rank_of(lines[earlier.index])
    later_rank = rank_of(lines[later.index])
    if earlier_rank and later_rank and earlier_rank != later_rank:
        return True
    # Where ranks are not marked, each still prints a traceback of its own.
    return later.cause is Cause.NODE and _starts_new_traceback(earlier, later, lines)


def _starts_new_traceback(earlier: Finding, later: Finding, lines: list[str]) -> bool:
    """Tell whether the later finding ends a Python traceback that is not chained to the earlier one."""
    between = lines[max(earlier.index, later.index - _MAX_CHAIN_LINES) : later.index]
    return any("Traceback (most" in line for line in between) and not _chain_link(earlier, later, lines)
