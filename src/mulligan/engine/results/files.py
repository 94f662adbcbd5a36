"""Reading the user's files: what a directory holds, whether a file has changed, and what a script runs.

Nothing here knows about runs, and nothing here changes a file.
"""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from mulligan.engine.digests import digest
from mulligan.ledger.layout import is_deleted_on_nfs
from mulligan.ledger.records import Contents
from mulligan.model.commands import helpers_in, programs_in
from mulligan.model.jobs import Command, Script
from mulligan.model.resources import KIB, MIB

_TOOL_FILES = re.compile(r"\.mulligan(-.*)?|\.git|__pycache__|\.DS_Store")
_MAX_WHOLE_READ_BYTES = 32 * MIB
_SAMPLE_BYTES = 64 * KIB
_STDOUT_AND_STDERR = (1, 2)

_MAX_SCRIPT_BYTES = MIB
_MAX_HELPERS = 200
_SCRIPT_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm", ".py", ".R", ".r", ".pl", ".rb", ".js", ".jl")
_SHEBANG = "#!"


# Paths and directories.


def is_device_path(path: str) -> bool:
    """Return whether a path names a device, such as /dev/null, whatever is there now. /dev/shm has ordinary files."""
    return path.startswith("/dev/") and not path.startswith("/dev/shm/")


def is_special_file(path: str) -> bool:
    """Return whether a path is a device, a pipe or a socket, which holds no result and must stay where it is.

    The name counts too, since /dev/stdout looks like an ordinary file while this process prints to one.
    """
    return is_device_path(path) or (os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)))


def files_in(path: str, follows_links: bool) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the file at a path, or all the files below it, each with its status.

    Links are followed only to list what a job reads. So `follows_links` also leaves out the files that tools such as
    git keep for themselves, which are not the job's data.
    """
    pending = [path]
    seen_directories = set()
    while pending:
        current = pending.pop()
        with suppress(OSError, ValueError):
            status = os.stat(current, follow_symlinks=follows_links)
            if not stat.S_ISDIR(status.st_mode):
                yield current, status
            elif (status.st_dev, status.st_ino) not in seen_directories:
                seen_directories.add((status.st_dev, status.st_ino))
                names = (name for name in os.listdir(current) if not (follows_links and _TOOL_FILES.fullmatch(name)))
                pending += (f"{current}/{name}" for name in sorted(names, reverse=True) if not is_deleted_on_nfs(name))


def refresh(path: str) -> None:
    """Make this host see a path as another host left it.

    For up to a minute NFS answers from its cache, even that a name is missing. Opening a directory or a file makes it
    ask the server again.
    """
    directory = os.path.dirname(path)
    if directory != path and not os.path.isdir(directory):
        refresh(directory)
    with suppress(OSError, ValueError):
        os.close(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))
        if os.path.isfile(path):
            os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))


def contents_of(path: str) -> Contents:
    """Return the size and time of each file in an output, by its path within it. A plain file's own path is ""."""
    files = files_in(path, follows_links=False)
    return {name[len(path) + 1 :]: (status.st_size, status.st_mtime_ns) for name, status in files}


def changed_at(path: str) -> float:
    """Return when a file was last written or moved. If it is gone, return when its directory was."""
    for candidate in path, os.path.dirname(path):
        with suppress(OSError):
            return os.stat(candidate).st_ctime
    return 0


def own_log_files() -> set[tuple[int, int]]:
    """Return the device and inode of each file that this process prints to, such as a cron line's log."""
    found = set()
    for descriptor in _STDOUT_AND_STDERR:
        with suppress(OSError):
            status = os.fstat(descriptor)
            found.add((status.st_dev, status.st_ino))
    return found


# Fingerprints.


class Fingerprint(Struct, frozen=True, array_like=True):
    """A Fingerprint holds enough of a file to tell later whether it has changed. Manifests store it as an array."""

    size: int
    modified: int
    sha256: str | None = None  # Of a large file, only its first and last bytes. None if the file was not read.
    is_whole: bool = False  # The hash covers the whole file.


def read_fingerprint(path: str, status: os.stat_result) -> Fingerprint:
    """Fingerprint a file by hashing all of it if it is small, and only its two ends if it is large."""
    from hashlib import sha256

    is_whole = status.st_size <= _MAX_WHOLE_READ_BYTES
    try:
        with open(path, "rb") as file:
            hasher = sha256(file.read(-1 if is_whole else _SAMPLE_BYTES))
            if not is_whole:
                file.seek(-_SAMPLE_BYTES, os.SEEK_END)
                hasher.update(file.read())
    except OSError:
        return Fingerprint(status.st_size, status.st_mtime_ns)
    return Fingerprint(status.st_size, status.st_mtime_ns, hasher.hexdigest(), is_whole)


def fingerprint_cost(status: os.stat_result) -> int:
    """Estimate the bytes that `read_fingerprint` reads. Opening the file counts as much as reading one sample."""
    read = status.st_size if status.st_size <= _MAX_WHOLE_READ_BYTES else 2 * _SAMPLE_BYTES
    return _SAMPLE_BYTES + read


def is_unchanged(old: Fingerprint, new: Fingerprint) -> bool:
    """Return whether two fingerprints show the same file.

    Where both cover the whole file only the contents count, so that touching a file changes nothing.
    """
    if old.is_whole and new.is_whole:
        return old.sha256 == new.sha256
    is_same_sample = old.sha256 == new.sha256 or None in (old.sha256, new.sha256)
    return is_same_sample and (old.size, old.modified) == (new.size, new.modified)


# Scripts.


class ScriptReader:
    """A ScriptReader finds and reads the scripts of a project. Each is read once, however many commands name it.

    A helper is a script or a module of the project that another script runs or imports.
    """

    def __init__(self, project: str) -> None:
        self._project = os.path.join(project, "")
        self._texts: dict[str, str | None] = {}
        self._helpers: dict[tuple[str, str], list[str]] = {}

    def texts_run_by(self, command: Command, workdir: str) -> tuple[str, ...]:
        """Return the text of each script that a command runs, and of those scripts' helpers.

        The modules that a Python script imports are left out. A library reads optional settings from the environment,
        and those are no part of what the command names.
        """
        directory = os.path.join(self._project, workdir)
        if isinstance(command, Script):
            programs = [_absolute(self._project, command.path)]
        else:
            programs = [_absolute(directory, word) for word in programs_in(command)]
        helpers = (helper for path in programs if not path.endswith(".py") for helper in self.helpers(path, directory))
        texts = map(self.read, dict.fromkeys([*programs, *helpers]))
        return tuple(filter(None, texts))

    def helpers(self, script: str, workdir: str) -> list[str]:
        """Return the project's files that a script runs or imports, directly or not."""
        if (script, workdir) not in self._helpers:
            self._helpers[script, workdir] = self._find_helpers(script, workdir)
        return self._helpers[script, workdir]

    def read(self, path: str) -> str | None:
        """Return a script's text, or None for anything else, such as a data file, a device or a compiled program."""
        if path not in self._texts:
            self._texts[path] = _read_script(path)
        return self._texts[path]

    def _find_helpers(self, script: str, workdir: str) -> list[str]:
        """Follow the names in a script, trying each in every directory to which it could be relative."""
        found = [script]
        for path in found:  # The loop also reaches what is appended.
            if len(found) > _MAX_HELPERS:
                break
            script_directories = map(os.path.dirname, (path, os.path.realpath(path), script))
            bases = (*script_directories, workdir, os.path.join(workdir, "src"))
            names = helpers_in(path, self.read(path) or "")
            for helper in dict.fromkeys(_absolute(base, name) for name in names for base in bases):
                if helper.startswith(self._project) and helper not in found and os.path.isfile(helper):
                    found.append(helper)
        return found[1:]


def program_digest(command: Command, directory: str) -> int:
    """Return a number that changes when the command's program is replaced, or one of its scripts is edited."""
    from shutil import which

    scripts = ScriptReader(directory)
    program = which(command[0]) if isinstance(command, tuple) and command else None
    version: object = None
    if program:
        status = os.stat(program)
        version = scripts.read(program) or (status.st_size, status.st_mtime_ns)
    return digest(scripts.texts_run_by(command, "."), version)


def _read_script(path: str) -> str | None:
    """Return the text of a small file that starts with `#!`, or that has a script's suffix."""
    with suppress(OSError, ValueError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and 0 < status.st_size <= _MAX_SCRIPT_BYTES:
            with open(path, errors="replace") as file:
                start = file.read(len(_SHEBANG))
                if start == _SHEBANG or path.endswith(_SCRIPT_SUFFIXES):
                    return start + file.read()
    return None


def _absolute(directory: str, word: str) -> str:
    return os.path.normpath(os.path.join(directory, os.path.expanduser(word)))
