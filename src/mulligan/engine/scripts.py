"""Finding the scripts that a command runs, and reading them."""

import os
import re
import stat
from contextlib import suppress

from mulligan.engine.digests import digest
from mulligan.model.jobs import Command, Script

_LONGEST_SCRIPT = 1024 * 1024
_DEPTH = 3  # A command, its script, that script's helpers, and theirs.
_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm", ".py", ".R", ".r", ".pl", ".rb", ".js", ".jl")
_PATH_LIKE = re.compile(r"(?<![\w~+-])[\w~+-]*+[./][\w.~/+-]*+")
_PROGRAM_BY_PATH = re.compile(r"(?m)(?:^|[;&|(]|\b(?:sh|bash|source|exec|srun) )[ \t]*+([\w.~+-]*+/[\w.~/+-]++)")


class Scripts:
    """The scripts of a project. They are read once, however many commands name them."""

    def __init__(self, project: str) -> None:
        self._project = os.path.join(project, "")
        self._found: dict[tuple[str, ...], tuple[str, ...]] = {}

    def run_by(self, command: Command, workdir: str) -> tuple[str, ...]:
        """Return the text of each script that the command runs."""
        if isinstance(command, Script):
            words = [_absolute(self._project, command.path)]
        elif isinstance(command, str):
            words = _script_words(command)
        else:
            whole = [word for word in command if word.endswith(_SUFFIXES)]  # These may have spaces.
            words = [*whole, *(word for word in command[:1] if "/" in word), *_script_words(own_text(command))]
        key = (workdir, *words)
        if key not in self._found:
            self._found[key] = self._follow(words, os.path.join(self._project, workdir))
        return self._found[key]

    def _follow(self, words: list[str], directory: str) -> tuple[str, ...]:
        """Read the scripts and their helpers. Helpers outside the project belong to installed software."""
        paths = [_absolute(directory, word) for word in words]
        found: dict[str, str] = {}
        for _ in range(_DEPTH):
            new = {path: text for path in paths if path not in found and (text := _read_script(path))}
            found |= new
            helpers = (_absolute(directory, word) for text in new.values() for word in _script_words(text))
            paths = [path for path in helpers if path.startswith(self._project)]
        return tuple(found.values())


def own_text(command: Command) -> str:
    """Return what is written in the command itself, which is nothing for a `script`."""
    if isinstance(command, Script):
        return ""
    return command if isinstance(command, str) else " ".join(command)


def program_digest(command: Command, directory: str) -> int:
    """Return a number that changes when the command's program is replaced, or one of its scripts is edited."""
    from shutil import which

    program = which(command[0]) if isinstance(command, tuple) and command else None
    version: object = None
    if program:
        facts = os.stat(program)
        version = _read_script(program) or (facts.st_size, facts.st_mtime_ns)
    return digest(Scripts(directory).run_by(command, "."), version)


def _script_words(text: str) -> list[str]:
    """Return the words that may name a script, by their form or by their place in a command."""
    if "/" not in text and "." not in text:
        return []
    by_form = [word for word in _PATH_LIKE.findall(text) if word.endswith(_SUFFIXES) or word.startswith("./")]
    return list(dict.fromkeys(by_form + _PROGRAM_BY_PATH.findall(text)))


def _absolute(directory: str, word: str) -> str:
    return os.path.normpath(os.path.join(directory, os.path.expanduser(word)))


def _read_script(path: str) -> str | None:
    """Return None for anything else, such as a data file, a device or a compiled program."""
    with suppress(OSError, ValueError):
        facts = os.stat(path)
        if stat.S_ISREG(facts.st_mode) and facts.st_size <= _LONGEST_SCRIPT and facts.st_size:
            with open(path, errors="replace") as file:
                start = file.read(2)
                return start + file.read() if start == "#!" or path.endswith(_SUFFIXES) else None
    return None
