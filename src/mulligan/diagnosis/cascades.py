"""Choosing the one finding that explains the others, by following chains of exceptions and cascades of failures."""

import re

from msgspec.structs import replace

from mulligan.diagnosis.false_positives import follows_frames, is_quotation
from mulligan.diagnosis.findings import LASTING_CAUSES, Finding, Weight, is_aftermath, may_be_a_reason
from mulligan.diagnosis.lines import (
    is_chain_link,
    message_of,
    rank_of,
)
from mulligan.model.evidence import Cause

_MAX_CHAIN_LINES = 400  # Between two exceptions of one chain.
_MAX_REPORT_LINES = 15  # Between two lines that report one error.
_LAUNCHER = re.compile(r"mpirun|mpiexec|prterun|srun:|KILLED BY SIGNAL")
_FAILED_TASK = re.compile(r"(?i)(?:exited|terminated) with (?:an error )?(?:exit )?(?:code|status)")
_DECLARES_AN_ERROR = re.compile(r"(?i)\W*+(?:fatal )?error\b")
_ABORTED = re.compile(r"line \d++: ++\d++ Aborted")
_FILE_UTILITY = re.compile(r"(?:cp|mv|ln|ls|cat|tar|gzip|head|tail|wc|grep|sed|sort): ")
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
_PASSED_ON = ("Original", "-- Process")  # PyTorch: the earlier exception only passes on a worker's.
_CAUSED_BY = ("Caused", *_PASSED_ON)  # Java and others: the later exception caused the earlier.
_RAISED_FROM = "The above"  # Python: the earlier exception caused the later.
_RAISED_WHILE_HANDLING = "During"  # Python: the earlier exception was caught, and the later is the failure.


def choose_root(findings: list[Finding], lines: list[str]) -> Finding:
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
    root = _failure_behind_aftermath(root, findings, lines)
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


def _failure_behind_aftermath(root: Finding, findings: list[Finding], lines: list[str]) -> Finding:
    """Return an earlier failure that ended a program, if `root` may be its effect, and otherwise `root`."""
    if root.weight is Weight.SYMPTOM or not is_aftermath(root, lines):  # A symptom counts only from another process.
        return root
    for finding in findings:
        is_earlier = finding.index < root.index and not finding.is_outlived and not finding.is_mild
        if is_earlier and _ended_a_program(finding, root, lines) and not _chain_link(finding, root, lines):
            return finding
    return root


def _ended_a_program(failure: Finding, later: Finding, lines: list[str]) -> bool:
    """Tell whether a failure ended its program, so that a later finding is no part of the same report."""
    if _ABORTED.search(lines[failure.index]):
        return True
    if failure.weight is Weight.EXCEPTION and follows_frames(lines, failure.index):
        return True
    is_from_next_step = _FILE_UTILITY.match(message_of(lines[later.index]))
    return bool(is_from_next_step) and _is_declared_error(failure, later, lines)


def _is_declared_error(finding: Finding, later: Finding, lines: list[str]) -> bool:
    """Tell whether a finding is an exception, or a line shortly before `later` that a program began with "Error"."""
    if finding.weight is not Weight.COMPLAINT:
        return finding.weight is Weight.EXCEPTION
    is_close = later.index - finding.index <= _MAX_REPORT_LINES
    return is_close and bool(_DECLARES_AN_ERROR.match(message_of(lines[finding.index])))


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
    index = echo.index - 1
    following = [message_of(line) for line in lines[echo.index + 1 : echo.index + 3]]
    if len(following) > 1 and following[0] == "Caused by:":
        echo = replace(echo, index=echo.index + 2, position=0)
        if not _FAILED_TASK.search(following[1]):
            return echo
    if echo.cause is Cause.UNKNOWN or index < 0:  # A platform's record does not follow the command's output.
        return echo
    has_last_words = may_be_a_reason(lines, index) and not is_quotation(lines, index)
    return Finding(index, 0, Cause.ERROR, Weight.ECHO) if has_last_words else echo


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
    hides_network_failure = earlier.cause is Cause.TRANSIENT and later.cause is not Cause.CANCELLED
    return bool(link) and (not hides_network_failure or link.startswith(_CAUSED_BY))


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
    if _chain_link(earlier, later, lines).startswith(_PASSED_ON):
        return True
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
    earlier = [finding for finding in findings if finding.index < root.index]
    errors = [finding for finding in earlier if _is_declared_error(finding, root, lines)]
    is_bare_kill = root.cause is Cause.MEMORY and root.weight is Weight.WEAK
    if errors and is_bare_kill and _LAUNCHER.search(lines[root.index]):
        return replace(errors[0], weight=Weight.CLEAR)  # Heavy enough to explain the exit status of a kill, too.
    if root.cause is Cause.TRANSIENT or root.weight is Weight.SYMPTOM:
        for error in errors:
            if error.weight is Weight.EXCEPTION and _are_on_different_ranks(error, root, lines):
                return error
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
