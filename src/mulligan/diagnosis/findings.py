"""Finding the lines of a log that report trouble, and weighing each by what it says and by what follows it."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import islice

from msgspec import Struct

from mulligan.diagnosis.false_positives import (
    SHORTAGES,
    follows_frames,
    is_impossible_request,
    is_one_guess_of_many,
    is_quotation,
)
from mulligan.diagnosis.lines import (
    announces_shutdown,
    ends_background_traceback,
    ends_ignored_traceback,
    ends_table_of_results,
    find_complaint,
    is_carrying_on,
    is_error_heading,
    is_exception,
    is_narration,
    is_normal_end,
    is_objection,
    is_progress,
    is_retrying,
    is_routine_record,
    is_set_up,
    is_warning,
    may_be_trouble,
    message_of,
    reports_lost_work,
    reports_missing_file,
)
from mulligan.diagnosis.matching import Kind, Match
from mulligan.diagnosis.noise import is_usual
from mulligan.diagnosis.phrases import WORD
from mulligan.model.evidence import Cause

# These do not clear up by themselves, so they still count for something after progress.
LASTING_CAUSES = frozenset({Cause.MEMORY, Cause.GPU_MEMORY, Cause.DISK, Cause.NODE})
_MISTAKES = frozenset({Cause.CONFIG, Cause.ERROR})

_LAST_LINES_READ_WITHOUT_A_MATCH = 150
_MAX_MATCHED_LINES = 200
_MAX_LINES_OF_A_BARE_MESSAGE = 5
_MAX_LINES_SEARCHED_FOR_PROGRESS = 300
_SUSTAINED_LINES = 10  # More than a dying program, or the script around it, usually prints.
_IMPOSSIBLE_REQUEST_ADVICE = (
    "The program asked for a size that no machine has, so more memory will not help. "
    "Look for an overflow, a negative length, a corrupt input or an accidental cross product."
)


class Weight(IntEnum):
    """A Weight says how strongly a line suggests that it is why the job failed. The heaviest lines are considered."""

    NONE = 0
    ECHO = 1  # "Command exited with status 1"
    FAINT = 2  # Trouble that the program seems to have got past.
    COMPLAINT = 3  # An unrecognised line that says "error" or the like.
    LINGERING = 4  # A lack of some resource, though work went on after it.
    VAGUE = 5  # A hint.
    EXCEPTION = 6  # An unrecognised exception.
    SYMPTOM = 7  # A known message that is often the consequence of another failure.
    WEAK = 8  # A known message in general wording.
    WARNED = 9  # A clear cause, in a warning or a retry with no progress after it.
    CLEAR = 10  # A known message that names its cause.
    PLATFORM = 11  # Whatever ended the job says why.


_WEIGHT_BY_KIND = {
    Kind.PLATFORM: Weight.PLATFORM,
    Kind.CLEAR: Weight.CLEAR,
    Kind.WEAK: Weight.WEAK,
    Kind.SYMPTOM: Weight.SYMPTOM,
    Kind.VAGUE: Weight.VAGUE,
    Kind.ECHO: Weight.ECHO,
    Kind.HARMLESS: Weight.NONE,
    Kind.REBUTTAL: Weight.CLEAR,
}


class Finding(Struct):
    """A Finding is a line that reports trouble, with the cause that it suggests."""

    index: int  # Of the line in the log.
    position: int  # Of the telling words in the line.
    cause: Cause
    weight: Weight
    advice: str | None = None
    overrides: bool = False  # Its signature overrides or rebuts others.
    is_mild: bool = False  # It is a warning, or something that the program meant to retry.
    is_outlived: bool = False  # The program made progress afterwards.
    is_guess: bool = False  # Its signature is only a hint of its cause.


def collect_findings(
    lines: list[str], lowered: dict[int, str], matches: dict[int, list[Match]], successful_logs: Sequence[str]
) -> list[Finding]:
    """Return the findings that carry any weight, in the log's order."""
    matched_indexes = sorted(matches)[-_MAX_MATCHED_LINES:]
    last_indexes = list(lowered)[-_LAST_LINES_READ_WITHOUT_A_MATCH:]
    findings = []
    for index in sorted({*matched_indexes, *last_indexes}):
        if index in matches:
            finding: Finding | None = _from_matches(lines, index, matches[index])
        elif index + 1 in matches and is_error_heading(lines[index]):
            continue
        else:
            finding = _from_unmatched_line(lines[index], index, lowered[index])
        if not finding or is_quotation(lines, index):
            continue
        if finding.weight is Weight.PLATFORM or not is_usual(lines[index], successful_logs):
            _discount_if_mild(finding, lines)
            findings.append(finding)
    if findings:
        _discount_for_later_progress(findings, lines)
        _discount_around_exception(findings, lines)
        _dismiss_survived(findings, lines)
    return [finding for finding in findings if finding.weight]


def is_aftermath(finding: Finding, lines: list[str]) -> bool:
    """Tell whether a finding is of a kind that an earlier failure leaves behind.

    The next step misses a file, peers lose their connections, and background threads lose the main one.
    """
    if finding.weight is Weight.SYMPTOM or ends_background_traceback(lines, finding.index):
        return True
    return finding.cause is Cause.CONFIG and reports_missing_file(lines[finding.index])


def may_be_a_reason(lines: list[str], index: int) -> bool:
    """Tell whether a program's last line may say why it failed, though it is not worded as an error.

    It may if it objects to something, ends a traceback, or is a few plain words from a script that printed little else.
    """
    line = lines[index]
    has_words = WORD.search(message_of(line).lower())
    if not has_words or is_progress(line) or is_normal_end(line) or is_warning(lines, index):
        return False
    is_bare_message = index < _MAX_LINES_OF_A_BARE_MESSAGE and not is_narration(line)
    return is_bare_message or is_objection(line) or follows_frames(lines, index)


def _from_matches(lines: list[str], index: int, matches: list[Match]) -> Finding:
    best = matches[0]
    signature = best.signature
    if is_impossible_request(signature.cause, lines, index):
        # It weighs the most, so that it also outranks a platform's report of the kill that followed.
        return Finding(index, best.start, Cause.ERROR, Weight.PLATFORM, _IMPOSSIBLE_REQUEST_ADVICE)
    overrides = signature.overrides or signature.kind is Kind.REBUTTAL
    weight = _weigh(lines[index], matches)
    is_guess = signature.kind is Kind.VAGUE and signature.cause not in (Cause.ERROR, Cause.UNKNOWN)
    return Finding(index, best.start, signature.cause, weight, signature.advice, overrides, is_guess=is_guess)


def _weigh(line: str, matches: list[Match]) -> Weight:
    """Return the weight of a line's best match: less if the line is unsure, and more if it is also an exception."""
    best = matches[0]
    signature = best.signature
    weight = _WEIGHT_BY_KIND[signature.kind]
    if signature.cause in SHORTAGES and weight < Weight.PLATFORM and is_one_guess_of_many(line, best.start, best.end):
        return min(weight, Weight.FAINT)
    if best.is_hedged and signature.cause is Cause.CONFIG and find_complaint(line[: best.start]) is None:
        return min(weight, Weight.FAINT)  # A tool's stock guess, which its actual complaint outranks.
    if best.is_hedged:
        weight = min(weight, Weight.SYMPTOM if signature.cause is Cause.NODE else Weight.VAGUE)
    if weight is Weight.VAGUE and is_exception(line):
        return Weight.EXCEPTION
    if weight is Weight.WEAK and not signature.overrides and any(map(_is_clear_bug, matches)):
        return Weight.CLEAR
    return weight


def _is_clear_bug(match: Match) -> bool:
    return match.signature.cause is Cause.ERROR and match.signature.kind is Kind.CLEAR


def _from_unmatched_line(line: str, index: int, lowered: str) -> Finding | None:
    """Return an `error` finding for an exception or a complaint that no signature knows."""
    if not may_be_trouble(lowered):
        return None
    if is_exception(line):
        return Finding(index, 0, Cause.ERROR, Weight.EXCEPTION)
    position = find_complaint(line)
    return None if position is None else Finding(index, position, Cause.ERROR, Weight.COMPLAINT)


def _discount_if_mild(finding: Finding, lines: list[str]) -> None:
    """Mark a finding that the program did not treat as fatal, and lighten it if the program says that it went on."""
    line = lines[finding.index]
    if finding.weight is Weight.PLATFORM:
        carries_on = is_carrying_on(line[: finding.position])
    else:
        carries_on = is_carrying_on(line) and not is_exception(line)
    if carries_on or is_set_up(line) or ends_ignored_traceback(lines, finding.index):
        finding.is_mild = True
        finding.weight = min(finding.weight, Weight.FAINT)
        return
    next_line = lines[finding.index + 1] if finding.index + 1 < len(lines) else ""
    finding.is_mild = is_warning(lines, finding.index) or is_retrying(line) or _promises_recovery(next_line)
    if (finding.weight < Weight.CLEAR or finding.cause is Cause.CONFIG) and is_routine_record(line):
        finding.weight = Weight.NONE
    is_general = finding.weight is Weight.COMPLAINT or (finding.cause is Cause.CONFIG and finding.weight < Weight.CLEAR)
    if is_general and is_warning(lines, finding.index):
        finding.weight = Weight.NONE  # Libraries warn of settings and of odd values all the time.
    if finding.is_mild and _is_only_tight_memory(finding, line):
        finding.weight = min(finding.weight, Weight.LINGERING)


def _promises_recovery(line: str) -> bool:
    """Tell whether a line says that the program will get round the trouble in the line before."""
    return (is_retrying(line) or is_carrying_on(line)) and find_complaint(line) is None


def _is_only_tight_memory(finding: Finding, line: str) -> bool:
    """Tell whether a warning says no more than that memory is tight. Programs often do, and then manage."""
    is_memory = finding.cause in (Cause.MEMORY, Cause.GPU_MEMORY)
    return is_memory and finding.weight is not Weight.PLATFORM and not reports_lost_work(line)


def _discount_for_later_progress(findings: list[Finding], lines: list[str]) -> None:
    """Lower the weight of the findings after which the program made progress.

    Progress between two troubles shows that the first was not the end. Progress after the last serious trouble shows
    less, since it may come from another process of the same job.
    """
    troubled = {finding.index for finding in findings}
    serious = [finding.index for finding in findings if not finding.is_mild and finding.weight >= Weight.COMPLAINT]
    first = findings[0].index
    last_progress = next(_progress_lines(lines, first, len(lines), troubled), -1)
    last_recovery = next(_progress_lines(lines, first, serious[-1], troubled), -1) if serious else -1
    for finding in findings:
        finding.is_outlived = finding.index < last_progress
        finding.weight = min(finding.weight, _max_weight(finding, has_recovered=finding.index < last_recovery))


def _discount_around_exception(findings: list[Finding], lines: list[str]) -> None:
    """Lower the weight of the errors that came before the failed program started, or while it shut down.

    A job that lived to print a traceback got past the commands that complained earlier. A shortage, a network failure
    or a missing file keeps its weight, since it can explain an exception.
    """
    exceptions = (finding for finding in findings if finding.weight >= Weight.EXCEPTION and not finding.is_mild)
    exception = next((finding for finding in exceptions if is_exception(lines[finding.index])), None)
    if not exception or exception.cause not in _MISTAKES or is_aftermath(exception, lines):
        return
    # A library may print its own message in the line before a traceback.
    start = next((index - 1 for index in reversed(range(exception.index)) if "Traceback (most" in lines[index]), 0)
    end = next((index for index in range(exception.index, len(lines)) if announces_shutdown(lines[index])), len(lines))
    for finding in findings:
        is_outside = finding.index > end or (finding.index < start and not reports_missing_file(lines[finding.index]))
        if is_outside and finding.cause in _MISTAKES and finding.weight is not Weight.PLATFORM:
            finding.weight = min(finding.weight, Weight.FAINT)


def _dismiss_survived(findings: list[Finding], lines: list[str]) -> None:
    """Take all weight from the trouble that the job plainly survived, even if nothing else explains its failure.

    An exception or a crash is never dismissed here, since buffered output often follows it. Nor is anything in a log
    where a wrapper reports a failure, since a workflow's other tasks go on after one has failed.
    """
    if any(finding.weight is Weight.ECHO for finding in findings):
        return
    troubled = {finding.index for finding in findings}
    ends_in_trouble = any(finding.weight >= Weight.COMPLAINT and not finding.is_outlived for finding in findings)
    progress = () if ends_in_trouble else _progress_lines(lines, findings[0].index, len(lines), troubled)
    sustained_progress = next(islice(progress, _SUSTAINED_LINES - 1, None), -1)
    for finding in findings:
        line = lines[finding.index]
        if finding.is_mild:
            later = lines[finding.index + 1 : finding.index + 1 + _SUSTAINED_LINES]
            went_on = len(later) == _SUSTAINED_LINES and finding.weight <= Weight.LINGERING
            has_survived = went_on or any(map(is_normal_end, later))
        elif finding.cause is Cause.TRANSIENT:
            has_survived = findings[-1].is_outlived
        else:
            went_on = finding.is_outlived if _is_only_a_remark(finding, line) else finding.index < sustained_progress
            has_survived = went_on and not _is_fatal_by_nature(finding)
        if has_survived and (finding.is_mild or not is_exception(line)):
            finding.weight = Weight.NONE


def _is_only_a_remark(finding: Finding, line: str) -> bool:
    """Tell whether a line has only general wording, such as "not configured", and does not complain."""
    return finding.weight < Weight.CLEAR and find_complaint(line) is None and not reports_missing_file(line)


def _is_fatal_by_nature(finding: Finding) -> bool:
    is_clear = finding.weight >= Weight.WEAK or finding.weight is Weight.LINGERING
    return finding.weight is Weight.PLATFORM or (is_clear and finding.cause in LASTING_CAUSES | {Cause.ERROR})


def _max_weight(finding: Finding, has_recovered: bool) -> Weight:
    """Return the most that a finding may weigh. `has_recovered` means that progress, then other trouble, followed."""
    if finding.weight is Weight.PLATFORM and finding.cause is not Cause.ERROR:
        return Weight.WARNED if has_recovered else Weight.PLATFORM
    if finding.is_mild:
        return _max_weight_if_mild(finding)
    if has_recovered:
        may_linger = finding.cause in LASTING_CAUSES and finding.weight >= Weight.CLEAR
        return Weight.LINGERING if may_linger else Weight.FAINT
    return Weight.PLATFORM


def _max_weight_if_mild(finding: Finding) -> Weight:
    if finding.is_outlived:
        return Weight.NONE
    if finding.cause in _MISTAKES or finding.weight <= Weight.VAGUE:
        return Weight.FAINT
    return Weight.WARNED if finding.weight >= Weight.CLEAR else Weight.LINGERING


def _progress_lines(lines: list[str], start: int, end: int, troubled: set[int]) -> Iterator[int]:
    """Yield the indexes of the lines from `start` to `end` that show progress and no trouble, the last first."""
    for index in reversed(range(max(end - _MAX_LINES_SEARCHED_FOR_PROGRESS, start), end)):
        if index in troubled:
            continue
        if ends_table_of_results(lines, index) or (is_progress(lines[index]) and not is_quotation(lines, index)):
            yield index
