"""Keeping a run to one controller at a time.

On one host a file lock settles it at once, and dies with its process. Across hosts, locks and process ids cannot be
trusted, so the holder also renews a lease in the ledger. Each new holder raises the lease's generation, and each commit
checks that the generation is still its own.
"""

import fcntl
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from mulligan.ledger import sharing
from mulligan.ledger.database import NO_LOCKS
from mulligan.ledger.records import RunRecord, source_of
from mulligan.ledger.run_store import RunStore
from mulligan.model.errors import BusyError, StateError

LEASE_DURATION = 60.0
_RENEW_INTERVAL = 10.0
_DYING_HOLDER_TIMEOUT = 0.5  # A process that was just killed may still hold its lock.
_LOCK_POLL_INTERVAL = 0.02
_LEASE_POLL_INTERVAL = 0.25


class Lease:
    """A Lease is the right to control one run. Making one takes it, or raises BusyError.

    `on_wait` is told if that means waiting for the lease of another host to expire.
    """

    def __init__(self, store: RunStore, on_wait: Callable[[str], None] = lambda _: None) -> None:
        self._store = store
        self._host = socket.gethostname()
        source = source_of(store.run(), store.state_directory)
        self._is_single_command = source.is_single_command
        self._project = source.directory
        self._project_id = _directory_id(self._project)
        self._state_id = _directory_id(store.state_directory)
        if self._state_id is None:
            raise _moved_error(store, store.state_directory)
        self._lock = self._lock_out_this_host()
        try:
            self._generation = self._take(on_wait)
        except BaseException:
            os.close(self._lock)
            raise
        self._renewed = time.monotonic()
        self._is_held = True
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the lease and the file lock.

        A run that has ended needs its private variables no more. One that is shared is published as it has been left.
        """
        if self._is_closed:
            return
        self._is_closed = True
        with suppress(StateError):
            self.release()
            run = self._store.run()
            if run.ended and run.generation == self._generation:
                self._store.layout.remove_private_environment()
        sharing.publish_if_possible(self._store)
        os.close(self._lock)

    def check(self) -> int:
        """Raise unless this controller may go on, and return the run's revision. Call it in every transaction."""
        self._check_directories()
        counters = self._store.counters()
        if counters is None or counters[0] != self._generation:
            raise BusyError(f'Another controller has taken over "{self._store.name}", so this one has stopped.')
        return counters[1]

    @property
    def needs_renewing(self) -> bool:
        return time.monotonic() - self._renewed > _RENEW_INTERVAL

    def renew(self) -> None:
        self._renewed = time.monotonic()
        self._update(renewed=time.time())

    def release(self) -> None:
        """Tell other commands that this controller is leaving, so that they wait for it and hand it no work.

        It may go on committing until another takes over.
        """
        if self._is_held:
            self._is_held = False
            self._update(holder_host=None, holder_pid=None, renewed=None)

    def _check_directories(self) -> None:
        """Stop if the project has moved: every path that the controller holds is then wrong."""
        if self._project_id and _directory_id(self._project) != self._project_id:
            raise _moved_error(self._store, self._project)
        if _directory_id(self._store.state_directory) != self._state_id and not self._has_deleted_its_own_state():
            raise _moved_error(self._store, self._store.state_directory)

    def _has_deleted_its_own_state(self) -> bool:
        """Return whether a single command deleted the state, as `git clean -x` does. Its status must still be passed
        on.
        """
        return self._is_single_command and os.fstat(self._lock).st_nlink == 0

    def _update(self, **fields: object) -> None:
        """Set fields of the run's record, unless another controller has taken over."""
        with self._store.transaction():
            run = self._store.run()
            if run.generation == self._generation:
                for name, value in fields.items():
                    setattr(run, name, value)
                self._store.save_run(run)

    def _lock_out_this_host(self) -> int:
        """Take the file lock that excludes this host's other controllers, and return its descriptor."""
        os.makedirs(self._store.layout.directory, exist_ok=True)
        fd = os.open(self._store.layout.lock(self._host), os.O_RDWR | os.O_CREAT, 0o600)
        began = time.monotonic()
        while not _try_lock(fd, fcntl.LOCK_EX, self._store):
            run = self._store.run()
            # With no holder, the lock is that of a controller on its way in or out.
            if time.monotonic() - began > (_DYING_HOLDER_TIMEOUT if run.holder_host else LEASE_DURATION):
                os.close(fd)
                raise busy_error(self._store, run)
            time.sleep(_LOCK_POLL_INTERVAL)
        return fd

    def _take(self, on_wait: Callable[[str], None]) -> int:
        """Take the lease in the ledger, and return its new generation.

        A lease that another host holds is waited out. If it is renewed meanwhile, its holder is alive, and this one is
        refused.
        """
        first = self._store.run()
        # By this host's clock from here on, since the other's may be ahead.
        remaining = min(LEASE_DURATION, LEASE_DURATION - (time.time() - (first.renewed or 0)))
        expires = time.monotonic() + remaining
        if first.holder_host not in (None, self._host) and remaining > 0:
            on_wait(f'"{first.name}" was being driven from {first.holder_host}. Waiting up to {remaining:.0f}s for it.')
        while True:
            with self._store.transaction():
                run = self._store.run()
                is_elsewhere = run.holder_host not in (None, self._host)
                if is_elsewhere and (run.generation, run.renewed) != (first.generation, first.renewed):
                    raise busy_error(self._store, run)
                if not is_elsewhere or time.monotonic() >= expires:
                    run.generation += 1
                    run.holder_host = self._host
                    run.holder_pid = os.getpid()
                    run.renewed = time.time()
                    self._store.save_run(run)
                    return run.generation
            time.sleep(_LEASE_POLL_INTERVAL)


def is_driven(store: RunStore, run: RunRecord) -> bool:
    """Return whether the run has a live controller, as far as this host can tell."""
    if run.holder_host is None:
        return False
    is_recent = time.time() - (run.renewed or 0) < LEASE_DURATION
    if run.holder_host != socket.gethostname():
        return is_recent
    try:
        with open(store.layout.lock(run.holder_host), "rb") as lock:
            return not _try_lock(lock.fileno(), fcntl.LOCK_SH, store)
    except PermissionError:  # The run is another user's, who shares it.
        return is_recent
    except FileNotFoundError:
        return False


def suspended_controller(store: RunStore) -> int | None:
    """Return the process id of the run's controller, if it is on this host and stopped, as by Ctrl-Z."""
    import psutil

    run = store.run()
    if run.holder_host == socket.gethostname() and is_driven(store, run):
        with suppress(psutil.Error):
            if psutil.Process(run.holder_pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                return run.holder_pid
    return None


def _directory_id(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _moved_error(store: RunStore, directory: str) -> StateError:
    return StateError(
        f'{directory} has been moved or deleted, so the controller of "{store.name}" has stopped. '
        "Live attempts run on. To continue, run the same command where the project is now."
    )


def _try_lock(fd: int, kind: int, store: RunStore) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise StateError(f"Cannot lock {store.layout.directory}: {error.strerror}. {NO_LOCKS}") from error
    return True


def busy_error(store: RunStore, run: RunRecord) -> BusyError:
    """Return the error that says who controls a run, and how to follow it."""
    return BusyError(
        f'Another controller is driving "{run.name}" (process {run.holder_pid} on {run.holder_host}). '
        f"To follow it: {store.command('status --watch')}"
    )
