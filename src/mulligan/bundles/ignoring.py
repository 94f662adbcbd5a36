"""What git would leave out of a directory, whether or not it is a repository."""

import os
import subprocess
from contextlib import suppress
from itertools import accumulate, pairwise

from msgspec import Struct
from msgspec.structs import replace

from mulligan.bundles.patterns import Patterns


class Ignores(Struct, frozen=True):
    """The rules for the entries of one directory."""

    files: tuple[Patterns, ...] = ()  # The nearest is last.
    tracked: frozenset[str] = frozenset()  # With the directories above them.
    is_all_ignored: bool = False  # The directory is ignored, and was entered only for its tracked files.

    def leaves_out(self, path: str, is_directory: bool) -> bool:
        return path not in self.tracked and self._matches(path, is_directory)

    def within(self, directory: str) -> "Ignores":
        """Return the rules for a subdirectory. A repository inside another has only its own."""
        if os.path.exists(f"{directory}/.git"):
            return _at_top(directory)
        is_all_ignored = directory in self.tracked and self._matches(directory, True)
        return replace(self, files=self.files + _read(directory, ".gitignore"), is_all_ignored=is_all_ignored)

    def _matches(self, path: str, is_directory: bool) -> bool:
        answers = (patterns.ignore(path, is_directory) for patterns in reversed(self.files))
        return self.is_all_ignored or next((answer for answer in answers if answer is not None), False)


def ignores_of(root: str) -> Ignores:
    """Return the rules for the root. They include the enclosing repository's, unless that ignores the root itself."""
    chain = [root]
    while not os.path.exists(f"{chain[0]}/.git"):
        if chain[0] == "/":
            return _at_top(root)
        chain.insert(0, os.path.dirname(chain[0]))
    ignores = _at_top(chain[0])
    for _, child in pairwise(chain):
        if ignores.leaves_out(child, True):
            return _at_top(root)
        ignores = ignores.within(child)
    return ignores


def _at_top(top: str) -> Ignores:
    usual = os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git/ignore")
    everywhere = _git(top, "config", "--path", "core.excludesFile").rstrip("\n") or usual
    files = _read(top, everywhere) + _read(top, f"{_git_directory(top)}/info/exclude") + _read(top, ".gitignore")
    names = filter(None, _git(top, "ls-files", "-z").split("\0"))
    tracked = {place for name in names for place in accumulate(name.split("/"), os.path.join)}
    return Ignores(files, frozenset(os.path.join(top, place) for place in tracked))


def _git(directory: str, *arguments: str) -> str:
    """Return git's answer, or nothing where there is no git or no repository."""
    env = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE")}
    with suppress(OSError):
        argv = ["git", "-C", directory, *arguments]
        return os.fsdecode(subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True).stdout)
    return ""


def _git_directory(top: str) -> str:
    """That of a submodule or a worktree is named by a file, and a worktree's names the one that it shares."""
    named = _text(f"{top}/.git").removeprefix("gitdir:").strip()
    own = os.path.join(top, named or ".git")
    return os.path.join(own, _text(f"{own}/commondir").strip())


def _read(base: str, path: str) -> tuple[Patterns, ...]:
    text = _text(os.path.join(base, path)).removeprefix("\ufeff").replace("\r\n", "\n")
    return (Patterns(base, text.split("\n")),) if text else ()


def _text(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    with open(path, "rb") as file:
        return os.fsdecode(file.read())
