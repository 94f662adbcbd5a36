"""The patterns of a .gitignore, read as git reads them.

git may not be installed, and the pathspec library disagrees with it on some, such as `[[:alpha:]]`.
A pattern is asked about one path, never about its parents: the walk has already left out an ignored directory.
"""

import os
import re
from collections.abc import Iterable

_CLASSES = {
    b"alnum": rb"0-9A-Za-z",
    b"alpha": rb"A-Za-z",
    b"blank": rb" \t",
    b"cntrl": rb"\x00-\x1f\x7f",
    b"digit": rb"0-9",
    b"graph": rb"!-\x7e",
    b"lower": rb"a-z",
    b"print": rb" -\x7e",
    b"punct": rb"!-/:-@\[-`{-\x7e",
    b"space": rb"\s",
    b"upper": rb"A-Z",
    b"xdigit": rb"0-9A-Fa-f",
}
_TOKEN = re.compile(
    rb"(?P<folders>(?<![^/])(?:\*\*+/)+)|(?P<rest>(?<![^/])\*\*+$)|(?P<star>\*+)|(?P<one>\?)"
    rb"|\[(?P<set>[!^]?+\]?+(?:\[:[a-z]+:\]|\\.|[^\]\\])*+)\]|(?P<plain>\\.|[^\[\\])|(?P<broken>.)",
    re.DOTALL,
)
_WILD = {"folders": rb"(?:[^/]+/)*", "rest": rb".+", "star": rb"[^/]*", "one": rb"[^/]", "broken": rb"(?!)"}
_IN_SET = re.compile(rb"\[:([a-z]+):\]|\\?(.)(?:-\\?(.))?", re.DOTALL)
_UP_TO_SPACES = re.compile(rb"(?:\\.?|[^\\ ]| +(?=[^ ]))*+", re.DOTALL)


class Patterns:
    """The lines of one ignore file, which are relative to `base`."""

    def __init__(self, base: str, lines: Iterable[str]) -> None:
        self._base = base
        encoded = map(os.fsencode, lines)
        self._patterns = [_pattern(line) for line in encoded if line.strip() and not line.startswith(b"#")][::-1]

    def ignore(self, path: str, is_directory: bool) -> bool | None:
        """Say whether the path is ignored, or return None if no pattern speaks of it."""
        whole = os.fsencode(path[len(self._base) :].lstrip("/"))
        last = whole.rpartition(b"/")[2]
        for pattern, ignores, is_anchored, needs_directory in self._patterns:
            if (is_directory or not needs_directory) and pattern.fullmatch(whole if is_anchored else last):
                return ignores
        return None


def _pattern(line: bytes) -> tuple[re.Pattern[bytes], bool, bool, bool]:
    """One that is malformed matches nothing."""
    trimmed = _UP_TO_SPACES.findall(line)[0]
    glob = trimmed.removeprefix(b"!").removesuffix(b"/")
    pattern = re.compile(b"".join(map(_translated, _TOKEN.finditer(glob.removeprefix(b"/")))), re.DOTALL)
    return pattern, not line.startswith(b"!"), b"/" in glob, trimmed.endswith(b"/")


def _translated(token: re.Match[bytes]) -> bytes:
    if token["plain"]:
        return re.escape(token["plain"][-1:])
    if not token["set"]:
        return _WILD[token.lastgroup or "broken"]
    is_negated = token["set"][:1] in b"!^"
    members = [_member(*found) for found in _IN_SET.findall(token["set"][is_negated:])]
    return rb"(?!/)[" + b"^" * is_negated + b"".join(members) + b"]" if all(members) else _WILD["broken"]


def _member(name: bytes, low: bytes, high: bytes) -> bytes:
    return _CLASSES.get(name, b"") if name else rb"\x%02x-\x%02x" % (low[0], max(low, high)[0])
