"""Telling a copy of a state directory from one that was moved, restored or mounted at another path.

Each state directory has a marker with a random id, its own inode number and the paths at which it has been used.
A copy inherits that marker. It is known as a copy only while the original can be found: a different directory with
the same id, which fits its marker better. With no original, a directory is the run's new home.
"""

import glob
import json
import os
from collections.abc import Iterator
from contextlib import suppress

import msgspec
from msgspec import Struct

_MARKER = "origin.json"
_MOST_PATHS = 16


class _Marker(Struct, frozen=True):
    id: str
    inode: int  # Without the device number, which differs between the hosts that mount one disk.
    paths: tuple[str, ...]

    def fit(self, directory: str) -> tuple[bool, bool]:
        """Return how well it describes a directory. The path counts most, since live attempts were given that."""
        return directory in self.paths, os.stat(directory).st_ino == self.inode


def find_original(directory: str) -> str | None:
    """Return the state directory that this one was copied from, or None if it is not a copy."""
    marker = _read(directory)
    if marker is None or all(fit := marker.fit(directory)):
        return None
    for other in _places_to_look(directory, marker):
        theirs = _read(other)
        if theirs and theirs.id == marker.id and theirs.fit(other) > fit and not _is_same_directory(directory, other):
            return other
    return None


def record_place(directory: str) -> None:
    """Note where a directory that is not a copy is now. A full or read-only disk is no reason to stop."""
    with suppress(OSError):
        marker = _read(directory)
        if marker is None:
            mark_as_new(directory)
        elif not all(marker.fit(directory)):
            paths = (*(path for path in marker.paths if path != directory), directory)
            _write(directory, _Marker(marker.id, os.stat(directory).st_ino, paths[-_MOST_PATHS:]))


def mark_as_new(directory: str) -> None:
    """Give a directory an id of its own, so that it is no longer a copy of anything."""
    _write(directory, _Marker(os.urandom(8).hex(), os.stat(directory).st_ino, (directory,)))


def _places_to_look(directory: str, marker: _Marker) -> Iterator[str]:
    """Yield the marker's paths, and then their neighbours, in case the original has since been renamed."""
    yield from reversed(marker.paths)
    for path in marker.paths[-1], directory:
        project, name = os.path.split(path)
        yield from glob.iglob(os.path.join(glob.escape(os.path.dirname(project)), "*", glob.escape(name)))


def _is_same_directory(directory: str, other: str) -> bool:
    """Say whether a file made in one appears in the other. Two mounts of one directory need not share inodes."""
    if os.path.samefile(directory, other):
        return True
    name = f"probe.{os.urandom(8).hex()}"
    try:
        os.close(os.open(os.path.join(directory, name), os.O_CREAT | os.O_EXCL, 0o600))
    except OSError:
        return False
    try:
        return os.path.lexists(os.path.join(other, name))
    finally:
        os.unlink(os.path.join(directory, name))


def _read(directory: str) -> _Marker | None:
    with suppress(OSError, ValueError), open(os.path.join(directory, _MARKER), "rb") as file:
        marker = msgspec.convert(json.load(file), _Marker)
        return marker if marker.paths else None
    return None


def _write(directory: str, marker: _Marker) -> None:
    draft = os.path.join(directory, f"{_MARKER}.{os.urandom(4).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            json.dump(msgspec.to_builtins(marker), file)  # The standard encoder takes paths that are not UTF-8.
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, os.path.join(directory, _MARKER))
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
