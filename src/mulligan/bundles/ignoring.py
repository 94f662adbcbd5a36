"""The patterns of a .gitignore, read as git reads them.

Each is asked about one path, never about its parents: the walk has already left out an ignored directory.
"""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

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
    def __init__(self, base: str, lines: Iterable[bytes]) -> None:
        self._base = base
        self._patterns = [_pattern(line) for line in lines if line.strip() and not line.startswith(b"#")][::-1]

    def ignore(self, path: str, is_directory: bool) -> bool | None:
        """None if no pattern speaks of it."""
        whole = os.fsencode(path[len(self._base) :].lstrip("/"))
        last = whole.rpartition(b"/")[2]
        for pattern, ignores, is_anchored, needs_directory in self._patterns:
            if (is_directory or not needs_directory) and pattern.fullmatch(whole if is_anchored else last):
                return ignores
        return None


def is_ignored(path: str, is_directory: bool, ignores: Sequence[Patterns]) -> bool:
    """The nearest file that speaks of it decides."""
    answers = (patterns.ignore(path, is_directory) for patterns in reversed(ignores))
    return next((answer for answer in answers if answer is not None), False)


def within(directory: str, outer: Sequence[Patterns]) -> list[Patterns]:
    """What applies to its entries. A repository inside another has only its own."""
    if os.path.exists(f"{directory}/.git"):
        outer = _read(directory, f"{_git_directory(directory)}/info/exclude")
    return [*outer, *_read(directory, f"{directory}/.gitignore")]


def inherited(root: str) -> list[Patterns]:
    """From the enclosing repository, unless that ignores the root itself."""
    chain = [root]
    while not os.path.exists(f"{chain[0]}/.git"):
        if chain[0] == "/":
            return []
        chain.insert(0, os.path.dirname(chain[0]))
    ignores: list[Patterns] = []
    for parent, child in pairwise(chain):
        ignores = within(parent, ignores)
        if is_ignored(child, True, ignores):
            return []
    return ignores


def _git_directory(top: str) -> str:
    """That of a submodule or a worktree is named by a file, and a worktree's names the one that it shares."""
    named = os.fsdecode(_bytes(f"{top}/.git")).removeprefix("gitdir:").strip()
    own = os.path.join(top, named or ".git")
    return os.path.join(own, os.fsdecode(_bytes(f"{own}/commondir")).strip())


def _read(base: str, path: str) -> list[Patterns]:
    lines = _bytes(path).removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
    return [Patterns(base, lines.split(b"\n"))] if lines else []


def _bytes(path: str) -> bytes:
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        return file.read()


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
