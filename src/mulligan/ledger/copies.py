"""Noticing that a state directory is a copy, and making its runs independent of the original.

Each state directory has a marker with a random id, its own inode number and the paths at which it has been used. A copy
inherits that marker. It is known as a copy only while the original can be found: a different directory with the same
id, which fits its marker better. With no original, the directory was moved, restored or mounted at another path, and is
the run's new home.
"""

import glob
import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress

import msgspec
from msgspec import Struct

from mulligan.ledger.records import AttemptRecord, HookKind, HookRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.errors import StateError
from mulligan.model.evidence import Cause
from mulligan.model.states import JobState, Stop
from mulligan.private_files import replace_file

_MARKER = "origin.json"
_MAX_PATHS = 16


class _Marker(Struct, frozen=True):
    """The contents of the file that identifies a state directory."""

    id: str
    inode: int  # Without the device number, which differs between the hosts that mount one disk.
    paths: tuple[str, ...]

    def fit(self, directory: str) -> tuple[bool, bool]:
        """Return how well it describes a directory. The path counts most, since live attempts were given that."""
        return directory in self.paths, os.stat(directory).st_ino == self.inode


def find_original(directory: str) -> str | None:
    """Return the state directory that this one was copied from, or None if it is not a copy."""
    marker = _read_marker(directory)
    if marker is None:
        return None
    fit = marker.fit(directory)
    if all(fit):
        return None
    for other in _places_to_look(directory, marker):
        theirs = _read_marker(other)
        if theirs and theirs.id == marker.id and theirs.fit(other) > fit and not _is_same_directory(directory, other):
            return other
    return None


def record_place(directory: str) -> None:
    """Note where a directory that is not a copy is now. A full or read-only disk is no reason to stop."""
    with suppress(OSError):
        marker = _read_marker(directory)
        if marker is None:
            mark_as_new(directory)
        elif not all(marker.fit(directory)):
            paths = (*(path for path in marker.paths if path != directory), directory)
            _write_marker(directory, _Marker(marker.id, os.stat(directory).st_ino, paths[-_MAX_PATHS:]))


def mark_as_new(directory: str) -> None:
    """Give a directory an id of its own, so that it is no longer a copy of anything."""
    _write_marker(directory, _Marker(os.urandom(8).hex(), os.stat(directory).st_ino, (directory,)))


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
    for made_in, sought_in in (directory, other), (other, directory):  # One of the mounts may be read-only.
        name = f"probe.{os.urandom(8).hex()}"  # NFS would remember that an earlier name was missing.
        try:
            os.close(os.open(os.path.join(made_in, name), os.O_CREAT | os.O_EXCL, 0o600))
        except OSError:
            continue
        try:
            return os.path.lexists(os.path.join(sought_in, name))
        finally:
            os.unlink(os.path.join(made_in, name))
    return False


def _read_marker(directory: str) -> _Marker | None:
    with suppress(OSError, ValueError), open(os.path.join(directory, _MARKER), "rb") as file:
        marker = msgspec.convert(json.load(file), _Marker)
        return marker if marker.paths else None
    return None


def _write_marker(directory: str, marker: _Marker) -> None:
    text = json.dumps(msgspec.to_builtins(marker))  # The standard encoder takes paths that are not UTF-8.
    replace_file(os.path.join(directory, _MARKER), text.encode())


_HOOKS_BACKEND = "local"


def refuse_if_linked(directory: str, original: str, ledger_name: str) -> None:
    """Refuse a copy made of links, as `cp -al` makes: any change to it would change the original."""
    for name in ledger_name, "runs", *glob.glob("runs/*", root_dir=directory):
        if _is_shared(name, directory, original):
            raise StateError(
                f"{directory} is a copy of {original}, and shares {name} with it through a link. "
                "Copy the files themselves, or delete this copy's state directory to start afresh."
            )


def detach(store: RunStore, original: str) -> None:
    """Drop all that ties a copied run to the original's controller, attempts and files. Call it in a transaction."""
    run = store.run()
    run.holder_host = None
    run.holder_pid = None
    run.renewed = None
    store.save_run(run)
    for hook in store.pending_hooks():
        hook.key = None
        store.save_hook(hook)
    attempts = store.live_attempts()
    for attempt in attempts:
        _disown_attempt(store, attempt, original)
    # A backend finds its processes, cluster jobs and pods through the files in its directory.
    backends = {
        _HOOKS_BACKEND,
        *(pool.backend for pool in run.pools.values()),
        *(attempt.backend for attempt in attempts),
    }
    _set_aside(store, [*map(store.layout.backend, backends), store.layout.unpacked_bundles])
    _set_aside(store, _shared_checkpoints(store, original))


def _disown_attempt(store: RunStore, attempt: AttemptRecord, original: str) -> None:
    """End an attempt in the ledger as Ctrl-C would, so that it spends no budget."""
    job = store.job_by_id(attempt.job_id)
    attempt.ended = time.time()
    attempt.cause = Cause.CANCELLED
    attempt.evidence = f"it belongs to {original}, of which this is a copy"
    job.due = None
    if attempt.stop is Stop.CANCEL:
        attempt.decision = "give up: it was cancelled"
        job.end(JobState.CANCELLED, attempt.ended)
    else:
        attempt.stop = Stop.INTERRUPT
        attempt.decision = "start again here (no budget is spent)"
        job.set_state(JobState.WAITING)
    store.save_attempt(attempt)
    store.save_jobs([job])
    if attempt.started or os.path.isfile(store.layout.log(job, attempt)):  # Its partial work was copied too.
        store.add_hook(HookRecord(0, store.id, job.id, attempt.number, HookKind.CLEANUP))


def _shared_checkpoints(store: RunStore, original: str) -> list[str]:
    """Return the checkpoint directories that are links to the very ones that the original uses."""
    state = store.state_directory
    parent = os.path.relpath(store.layout.checkpoints, state)
    is_whole = _is_shared(parent, state, original)
    names = [parent] if is_whole else glob.glob(f"{parent}/*", root_dir=state)
    return [os.path.join(state, name) for name in names if _is_shared(name, state, original)]


def _set_aside(store: RunStore, paths: list[str]) -> None:
    """Rename files to where nothing looks for them. They go when the run is cleaned."""
    for path in filter(os.path.lexists, paths):
        os.makedirs(store.layout.from_original, exist_ok=True)
        os.rename(path, os.path.join(store.layout.from_original, f"{os.path.basename(path)}.{os.urandom(4).hex()}"))


def _is_shared(name: str, directory: str, original: str) -> bool:
    try:
        return os.path.samefile(os.path.join(directory, name), os.path.join(original, name))
    except OSError:
        return False
