"""Dividing sbatch's command line into its options, its script and that script's arguments.

No value is interpreted here. sbatch gets every option as it was typed, and so is the one to refuse a bad one.
"""

import os
import re
from collections.abc import Callable, Sequence

# The options that do not take the next word as their value, up to Slurm 25.11.
_SHORT_FLAGS = "hHOQsvVW"
_SHORT_WITH_OPTIONAL_VALUE = "k"
# fmt: off
_LONG_FLAGS = (
    "consolidate-segments", "contiguous", "exclusive", "external", "get-user-env", "help", "hold", "ignore-pbs", "nice",
    "no-kill", "no-requeue", "oom-kill-step", "overcommit", "oversubscribe", "parsable", "propagate", "quiet", "reboot",
    "requeue", "resv-ports", "spread-job", "spread-segments", "stepmgr", "test-only", "usage", "use-min-nodes",
    "verbose", "version", "wait",
)
# fmt: on
_SUBMITS_NOTHING = ("h", "V", "help", "test-only", "usage", "version")
_COMPONENT_SEPARATOR = ":"  # Between the parts of a heterogeneous job.
_HEADER = re.compile(rb"#![^\n]*(?:\n|\Z)(?:[ \t]*+(?:#[^\n]*+)?(?:\n|\Z))*+")
_MIN_WRAP_ABBREVIATION = "wr"


class CommandLine:
    """A CommandLine is the words after `sbatch`, divided as sbatch's own getopt would divide them.

    `ask_for_help` returns what `sbatch --help` prints. It is called only for a doubt about one of a site's own options.
    """

    def __init__(self, words: Sequence[str], ask_for_help: Callable[[], str]) -> None:
        self.options: list[str] = []  # As typed, but without --wrap.
        self.wrap: str | None = None
        self.is_heterogeneous = _COMPONENT_SEPARATOR in words  # sbatch looks among the script's arguments too.
        self.submits_nothing = False  # It asks for help or for a test, or its last option lacks a value.
        self._ask_for_help = ask_for_help
        self._rest = list(words)
        while self._rest and self._rest[0].startswith("-") and self._rest[0] != "-":
            word = self._rest.pop(0)
            if word == "--":
                break
            if word.startswith("--"):
                self._take_long_option(word)
            else:
                self._take_short_options(word)
        self.script = self._rest[0] if self._rest else None
        self.arguments = self._rest[1:]

    def _take_long_option(self, word: str) -> None:
        name, equals, value = word[2:].partition("=")
        flags = [flag for flag in _LONG_FLAGS if flag.startswith(name)]
        self.submits_nothing |= any(flag in _SUBMITS_NOTHING for flag in flags)
        values = [] if equals or flags or self._is_site_flag(name) else self._take_value()
        if "wrap".startswith(name) and name.startswith(_MIN_WRAP_ABBREVIATION):
            self.wrap = "".join([value, *values])
        else:
            self.options += [word, *values]

    def _take_short_options(self, word: str) -> None:
        self.options.append(word)
        after_flags = word[1:].lstrip(_SHORT_FLAGS)
        flags = word[1:].removesuffix(after_flags)
        self.submits_nothing |= any(letter in _SUBMITS_NOTHING for letter in flags)
        if len(after_flags) == 1 and after_flags != _SHORT_WITH_OPTIONAL_VALUE:
            self.options += self._take_value()

    def _take_value(self) -> list[str]:
        self.submits_nothing |= not self._rest
        return [self._rest.pop(0)] if self._rest else []

    def _is_site_flag(self, name: str) -> bool:
        """Return whether an option that seems to take a script or an option as its value is a flag from a plugin."""
        following = self._rest[0] if self._rest else "-"
        if not (following.startswith("-") or _is_script(find_script(following))):
            return False
        from_plugins = self._ask_for_help().partition("Options provided by plugins:")[2]
        return re.search(rf"--{re.escape(name)}(\s|\[=)", from_plugins) is not None


def find_script(word: str) -> str:
    """Return the path of the script that a word names. As sbatch does, look in this directory and then on the PATH."""
    if word.startswith((".", "/")):
        return word
    candidates = (os.path.join(directory, word) for directory in (os.curdir, *os.get_exec_path()))
    return next(filter(os.path.exists, candidates), word)


def header_of(script: bytes) -> bytes:
    """Return a script's `#!` line with the comments that follow it, which is where sbatch looks for options."""
    header = _HEADER.match(script)
    return header[0] if header else b""


def last_value(name: str, letter: str, options: Sequence[str], header: bytes) -> str | None:
    """Return the value that one option was last given in `#SBATCH` lines and then on the command line, if any.

    A flag's value is blank. This is only for the few options that Slurm does not report, so it is not exact.
    """
    text = _all_options(options, header)
    short = rf"|-{letter}\s*" if letter else ""
    values = re.findall(rf"""\s(?:--{name}(?:=|\s+(?!-)|(?=\s|$)){short})["']?([^\s"']*)""", text)
    return values[-1] if values else None


def forbids_requeue(options: Sequence[str], header: bytes) -> bool:
    return last_value("no-r[a-z]*", "", options, header) is not None


def asks_to_wait(options: Sequence[str], header: bytes) -> bool:
    return re.search(rf"\s(--wait(?!\S)|-[{_SHORT_FLAGS}]*W)", _all_options(options, header)) is not None


def _all_options(options: Sequence[str], header: bytes) -> str:
    lines = re.findall(r"(?m)^#SBATCH([^#\n]*)", os.fsdecode(header))
    return " ".join(["", *lines, *options])


def _is_script(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(len(b"#!")) == b"#!"
