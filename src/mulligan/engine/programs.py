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
_WORD = r"[\w.~/+-]+"


class Scripts:
    """The scripts of a project. Each file is read once, however many commands name it."""

    def __init__(self, project: str) -> None:
        self._project = os.path.join(project, "")
        self._texts: dict[str, str | None] = {}

    def texts(self, command: Command, workdir: str) -> list[str]:
        """Return the command's own text, then that of each script that it runs.

        A script's helpers are followed only inside the project, since those outside it belong to installed software.
        """
        directory = os.path.join(self._project, workdir)
        if isinstance(command, Script):
            own = []
            paths = [_absolute(self._project, command.path)]
        else:
            own = [command] if isinstance(command, str) else list(command)
            words = [*own, *re.findall(_WORD, " ".join(own))]
            paths = [_absolute(directory, word) for word in words if _may_be_script(word)]
            if own and own[0].startswith(("/", "~/", "../")):
                paths.append(_absolute(directory, own[0].split()[0]))
        found: dict[str, str] = {}
        for _ in range(_DEPTH):
            new = {path: text for path in paths if path not in found and (text := self._read(path))}
            found |= new
            words = [word for text in new.values() for word in re.findall(_WORD, text) if _may_be_script(word)]
            paths = [path for word in words if (path := _absolute(directory, word)).startswith(self._project)]
        return [*own, *found.values()]

    def _read(self, path: str) -> str | None:
        if path not in self._texts:
            self._texts[path] = _read_script(path)
        return self._texts[path]


def program_digest(command: Command, directory: str) -> int:
    """Return a number that changes when the command's program is replaced, or one of its scripts is edited."""
    from shutil import which

    program = which(command[0]) if isinstance(command, tuple) and command else None
    version: object = None
    if program:
        facts = os.stat(program)
        version = _read_script(program) or (facts.st_size, facts.st_mtime_ns)
    return digest(Scripts(directory).texts(command, "."), version)


def _may_be_script(word: str) -> bool:
    return word.endswith(_SUFFIXES) or ("/" in word and "." not in os.path.basename(word))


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
