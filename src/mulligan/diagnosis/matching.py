"""The built-in signatures, and finding them in the lines of a log.

A signature is a known message, with the cause that it shows. They are data, in `signatures/*.toml`. There are too many
to try each on every line, so both the phrases and the log are first indexed by their words.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from enum import StrEnum
from functools import cache
from string import ascii_lowercase

from msgspec import Struct, convert

from mulligan.diagnosis import phrases
from mulligan.diagnosis.false_positives import SHORTAGES, is_denied, is_hedged, is_only_named
from mulligan.diagnosis.phrases import MIN_WORD_LENGTH, TERMS, WORD
from mulligan.model.evidence import Cause

_LAST_LINES_ALWAYS_SEARCHED = 80
_LAST_LINES_SEARCHED_FOR_HINTS = 40  # A mere hint says nothing about an end that came much later.
_MAX_EARLIER_LINES = 1000
_LINES_TRIED_AT_EACH_END = 12  # Of those that have the words of one phrase.
_NEARBY_LINES = 6

# A line that names two causes usually explains the later of these by the earlier.
_CAUSE_PRECEDENCE = [
    Cause.PREEMPTED,
    Cause.DISK,
    Cause.GPU_MEMORY,
    Cause.MEMORY,
    Cause.CAPACITY,
    Cause.TIMEOUT,
    Cause.NODE,
    Cause.CONFIG,
    Cause.TRANSIENT,
    Cause.CANCELLED,
    Cause.UNKNOWN,
    Cause.ERROR,
]
_INTRODUCES_A_REASON = re.compile(r"(?:: |\d\] |\()['\"]?$")
_KEEP_ONLY_LETTERS = bytes(byte if chr(byte) in ascii_lowercase else ord(" ") for byte in range(256))


class Kind(StrEnum):
    """A Kind says how much the match of a signature proves. Within one line, an earlier kind beats a later one."""

    PLATFORM = "platform"  # Whatever ended the job says why.
    CLEAR = "clear"  # A message that names its cause.
    WEAK = "weak"  # General wording, which anything clear outranks.
    SYMPTOM = "symptom"  # Often just the consequence of another failure.
    VAGUE = "vague"  # A hint, which any exception elsewhere outranks.
    ECHO = "echo"  # Says only that something else failed.
    HARMLESS = "harmless"  # Sounds bad, but programs print it and go on.
    REBUTTAL = "rebuttal"  # Counts only in a line that claims a shortage, and then replaces that claim.


_KIND_PRECEDENCE = list(Kind)


class Signature(Struct, frozen=True, forbid_unknown_fields=True):
    """A Signature describes one known failure message. Its phrases and examples are written one to a line."""

    name: str
    cause: Cause
    match: str  # One of these phrases must be in the line.
    examples: str  # Each is a test.
    kind: Kind = Kind.CLEAR
    also: str = ""  # One of these must be in the same line, before or after.
    near: str = ""  # One of these must be in the same line or close to it.
    unless: str = ""  # None of these may be in the same line.
    unless_after: str = ""  # None of these may be in the few lines before.
    overrides: bool = False  # It wins its line, whatever else the line seems to say.
    lasts: bool = False  # This lack of disk follows the job to any node and any size, so no retry can cure it.
    advice: str | None = None


class Match(Struct, frozen=True):
    """A Match says where in a line a signature was found."""

    signature: Signature
    start: int
    end: int
    is_hedged: bool = False  # The line is unsure of it, as in "may be out of memory".


@cache
def load_signatures() -> tuple[Signature, ...]:
    """Read the built-in signatures, once. A process that only checks a rule's pattern never pays for this."""
    import tomllib
    from importlib.resources import files

    signatures = []
    for file in sorted((files("mulligan.diagnosis") / "signatures").iterdir(), key=lambda file: file.name):
        if file.name.endswith(".toml"):
            tables = tomllib.loads(file.read_text(encoding="utf-8"))
            signatures += [convert({"name": name, **fields}, Signature) for name, fields in tables.items()]
    return tuple(signatures)


def split_entries(field: str) -> list[str]:
    """Return the phrases or the examples in a field of a Signature."""
    return [entry for entry in field.split("\n") if entry]


def lines_to_search(lines: list[str]) -> dict[int, str]:
    """Return the lines that are worth searching, in lower case and by index.

    They are the last few, and before those only the last of any lines that differ in nothing but their digits.
    The JVM's stack frames are left out, since a few of its traces would fill the allowance.
    """
    tail_start = max(len(lines) - _LAST_LINES_ALWAYS_SEARCHED, 0)
    earlier_text = "\n".join(lines[:tail_start]).encode(errors="replace")
    shapes = earlier_text.translate(None, delete=b"0123456789").split(b"\n")
    last_index_by_shape = dict(zip(shapes, range(tail_start), strict=False))
    kept = sorted(index for shape, index in last_index_by_shape.items() if not shape.startswith(b"\tat "))
    earlier = kept[-_MAX_EARLIER_LINES:]
    return {index: lines[index].lower() for index in [*earlier, *range(tail_start, len(lines))]}


def find_matches(lines: list[str], lowered: dict[int, str]) -> dict[int, list[Match]]:
    """Return the matches of each line that has any, the most telling first. `lowered` is from `lines_to_search`."""
    matches_by_line: defaultdict[int, list[Match]] = defaultdict(list)
    word_index = _WordIndex(lowered)
    for phrase, signature in word_index.candidate_phrases():
        indexes = word_index.lines_with(phrases.required_words(phrase))
        if signature.kind is Kind.VAGUE:
            indexes = [index for index in indexes if index >= len(lines) - _LAST_LINES_SEARCHED_FOR_HINTS]
        del indexes[_LINES_TRIED_AT_EACH_END:-_LINES_TRIED_AT_EACH_END]
        for index in indexes:
            match = _match_line(phrase, signature, lines, index, lowered[index])
            if match:
                matches_by_line[index].append(match)
    ranked = {
        index: _drop_false_shortages(lines[index], sorted(matches, key=_precedence))
        for index, matches in matches_by_line.items()
    }
    return {index: matches for index, matches in ranked.items() if matches}


def _match_line(phrase: str, signature: Signature, lines: list[str], index: int, lowered: str) -> Match | None:
    """Return the match of one phrase in one line, if it meets the signature's conditions and is no false positive."""
    line = lines[index]
    if signature.also and not _has_any_phrase(signature.also, [line]):
        return None
    span = phrases.find(phrase, line, lowered)
    if span and is_only_named(line, *span):  # The message may follow a name that has the same words.
        span = phrases.find(phrase, line, lowered, start=span[1])
    if not span or is_only_named(line, *span) or not _fits_context(signature, lines, index):
        return None
    start, end = span
    # With `also`, the phrase is only a subject, such as "memory" or "hosts".
    if signature.also and line.startswith("=", end):  # A field such as mem=64gb is not what the line is about.
        return None
    # "No timeout" denies a failure, but "no hosts" reports one.
    is_lack_of_subject = signature.also and lowered.endswith("no ", 0, start)
    if is_denied(line, start) and not is_lack_of_subject:
        return None
    return Match(signature, start, end, is_hedged(line, start))


def _fits_context(signature: Signature, lines: list[str], index: int) -> bool:
    """Check a signature's `unless`, `unless_after` and `near`."""
    before = lines[max(index - _NEARBY_LINES, 0) : index]
    if _has_any_phrase(signature.unless, [lines[index]]) or _has_any_phrase(signature.unless_after, before):
        return False
    nearby = before + lines[index : index + _NEARBY_LINES + 1]
    return not signature.near or _has_any_phrase(signature.near, nearby)


def _has_any_phrase(field: str, lines: list[str]) -> bool:
    """Tell whether any phrase in a field of a Signature is in any of the lines."""
    if not field:
        return False
    pairs = [(line, line.lower()) for line in lines]
    return any(
        phrases.could_match(phrase, lowered) and phrases.find(phrase, line, lowered)
        for phrase in split_entries(field)
        for line, lowered in pairs
    )


def _precedence(match: Match) -> tuple[int, ...]:
    """Return a key that sorts the matches of one line with the most telling first."""
    signature = match.signature
    # An exception's message says more than its type.
    is_only_exception_type = signature.cause is Cause.ERROR and not signature.advice
    length = match.end - match.start
    return (
        not signature.overrides,
        signature.kind is Kind.ECHO,
        match.is_hedged or signature.kind is Kind.VAGUE or is_only_exception_type,
        _KIND_PRECEDENCE.index(signature.kind),
        _CAUSE_PRECEDENCE.index(signature.cause),
        signature.advice is None,
        -length,
    )


def _drop_false_shortages(line: str, matches: list[Match]) -> list[Match]:
    """Replace a line's sorted matches, if the best claims a shortage, with any that give another reason for it."""
    claims = [match for match in matches if match.signature.kind is not Kind.REBUTTAL]
    if not claims or claims[0].signature.cause not in SHORTAGES:
        return claims
    rebuttals = [match for match in matches if _rebuts(match, claims[0], line)]
    return rebuttals or claims


def _rebuts(match: Match, shortage: Match, line: str) -> bool:
    if match.signature.kind is Kind.REBUTTAL:
        return True
    # "Cannot allocate the buffer: Permission denied" names what failed, and then why.
    is_mistake = match.signature.cause is Cause.CONFIG and match.signature.kind is Kind.CLEAR
    return is_mistake and match.start > shortage.end and bool(_INTRODUCES_A_REASON.search(line, 0, match.start))


class _WordIndex:
    """A _WordIndex knows which lines of a log hold which of the signatures' words.

    For speed, a set of lines is held as an integer, whose Nth bit stands for the Nth of the lines searched.
    """

    def __init__(self, lowered: dict[int, str]) -> None:
        self._line_indexes = list(lowered)
        lines_by_run: defaultdict[bytes, int] = defaultdict(int)  # By each run of letters.
        for number, line in enumerate(lowered.values()):
            bit = 1 << number
            for run in line.encode(errors="replace").translate(_KEEP_ONLY_LETTERS).split():
                lines_by_run[run] |= bit
        every_line = (1 << len(lowered)) - 1
        self._lines_by_word = {"": every_line}  # The empty word stands for a phrase that needs no particular word.
        for run, line_bits in lines_by_run.items():
            for word in _signature_words_in(run.decode()):
                self._lines_by_word[word] = self._lines_by_word.get(word, 0) | line_bits

    def candidate_phrases(self) -> Iterator[tuple[str, Signature]]:
        """Yield each phrase whose longest fixed word is somewhere in the log, with its signature."""
        for word, entries in _phrases_by_longest_word().items():
            if word in self._lines_by_word:
                yield from entries

    def lines_with(self, required_words: list[list[str]]) -> list[int]:
        """Return the indexes of the lines that have a word from each list."""
        with_all = self._lines_by_word[""]
        for words in required_words:
            with_any = 0
            for word in words:
                with_any |= self._lines_by_word.get(word, 0)
            with_all &= with_any
            if not with_all:
                return []
        return [self._line_indexes[number] for number in _set_bits(with_all)]


@cache
def _phrases_by_longest_word() -> dict[str, list[tuple[str, Signature]]]:
    index: dict[str, list[tuple[str, Signature]]] = {}
    for signature in load_signatures():
        for phrase in split_entries(signature.match):
            longest_word = next(iter(phrases.fixed_words(phrase)), "")
            index.setdefault(longest_word, []).append((phrase, signature))
    return index


def _signature_words_in(run: str) -> list[str]:
    """Return the signatures' words that are inside a run of letters. "outofmemoryerror" holds several."""
    words_by_prefix = _signature_words_by_prefix()
    return [
        word
        for start in range(len(run) - MIN_WORD_LENGTH + 1)
        for word in words_by_prefix.get(run[start : start + MIN_WORD_LENGTH], ())
        if run.startswith(word, start)
    ]


@cache
def _signature_words_by_prefix() -> dict[str, list[str]]:
    all_phrases = [*TERMS.values(), *(signature.match for signature in load_signatures())]
    index: dict[str, list[str]] = {}
    for word in set(WORD.findall(" ".join(all_phrases))):
        index.setdefault(word[:MIN_WORD_LENGTH], []).append(word)
    return index


def _set_bits(bits: int) -> Iterator[int]:
    """Yield the position of each bit that is set, lowest first."""
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest
