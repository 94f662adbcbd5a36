"""Letting a Unix group read how the runs of a state directory stand.

The state directory stays private, since even to read SQLite is to take locks that could block its owner. Instead,
whoever controls a run publishes what `shared_run` allows, in a directory beside the state directory. The group
can read that directory, and only the owner can write it. Nothing there is ever read back by the owner's commands.
"""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mulligan.ledger.run_store import RunStore
from mulligan.ledger.shared_run import encode_run
from mulligan.model.errors import StateError
from mulligan.private_files import replace_file

_PREFIX = ".mulligan-shared"  # Bundles and `sources` pass over whatever starts with ".mulligan-".
_GROUP_FILE = "shared-with"  # In the state directory. It holds the group's id.
_OUR_FILES = r"(\d+\.json|\.gitignore)(\.\w+)?"  # A crash may leave a draft.
_DIRECTORY_MODE = 0o750
_ACLS = ("system.posix_acl_default", "system.posix_acl_access")
_MIN_INTERVAL = 1.0
_MAX_INTERVAL = 30.0  # A reader takes a controller for dead when its lease seems not to have been renewed.
_INTERVAL_PER_SECOND_SPENT = 20


def shared_directory(state: str) -> str:
    """Return where a state directory's runs are published."""
    parent, name = os.path.split(os.path.realpath(state))
    return os.path.join(parent, _PREFIX if name == ".mulligan" else f"{_PREFIX}-{name}")


def file_name(run_id: int) -> str:
    return f"{run_id}.json"


def group_of(state: str) -> int | None:
    """Return the id of the group with which a state directory is shared, or None if it is private."""
    with suppress(OSError, ValueError), open(os.path.join(state, _GROUP_FILE)) as file:
        return int(file.read())
    return None


def start(state: str, group: int) -> None:
    """Share a state directory with this group and no other. Call it in a transaction, and then publish each run."""
    stop(state)
    path = shared_directory(state)
    os.mkdir(path, 0o700)
    try:
        with _opened(state) as directory:
            os.fchown(directory, -1, group)
            for acl in _ACLS if hasattr(os, "removexattr") else ():  # Inherited ones could let others in, or write.
                with suppress(OSError):
                    os.removexattr(directory, acl)
            os.fchmod(directory, _DIRECTORY_MODE)
            replace_file(".gitignore", b"*\n", directory, group)
        replace_file(os.path.join(state, _GROUP_FILE), str(group).encode())
    except BaseException:
        stop(state)
        raise


def stop(state: str) -> None:
    """Make a state directory private again, and delete all that was published."""
    with suppress(FileNotFoundError):
        os.unlink(os.path.join(state, _GROUP_FILE))
    with suppress(FileNotFoundError), _opened(state) as directory:
        for name in os.listdir(directory):
            if re.fullmatch(_OUR_FILES, name):
                os.unlink(name, dir_fd=directory)
        os.fchmod(directory, 0o700)
        os.rmdir(shared_directory(state))


def publish(store: RunStore) -> None:
    """Write a run's file, if its state directory is shared."""
    if group_of(store.state_directory) is None:
        return
    # The ledger's write lock keeps an older copy from replacing a newer, or from appearing after a withdrawal.
    with store.transaction():
        group = group_of(store.state_directory)
        if group is not None:
            with _opened(store.state_directory) as directory:
                replace_file(file_name(store.id), encode_run(store), directory, group)


def publish_if_possible(store: RunStore) -> None:
    """Publish a run, but never let a failure stop it. Readers see how old the file is."""
    with suppress(OSError, StateError):
        publish(store)


def withdraw(store: RunStore) -> None:
    """Delete the file of a run that has been removed."""
    with suppress(OSError, StateError), _opened(store.state_directory) as directory:
        os.unlink(file_name(store.id), dir_fd=directory)


class Publisher:
    """A Publisher keeps a live run's file up to date, and spends at most a small part of its controller's time."""

    def __init__(self, store: RunStore) -> None:
        self._store = store
        self._due = 0.0
        self.has_news = True

    def publish_if_due(self) -> None:
        began = time.monotonic()
        if self.has_news and began >= self._due:
            self.has_news = False
            publish_if_possible(self._store)
            interval = (time.monotonic() - began) * _INTERVAL_PER_SECOND_SPENT
            self._due = began + min(max(interval, _MIN_INTERVAL), _MAX_INTERVAL)


@contextmanager
def _opened(state: str) -> Iterator[int]:
    """Yield a descriptor of the shared directory. Where others can write beside it, they could put theirs there."""
    path = shared_directory(state)
    directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if os.fstat(directory).st_uid != os.stat(state).st_uid:
            raise StateError(f"{path} does not belong to the owner of {state}. Move it away.")
        yield directory
    finally:
        os.close(directory)
