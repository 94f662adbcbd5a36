"""What is kept on the controller's disk for each attempt that was sent: its record and its log.

A record is written before the request is sent, so an attempt without one was never sent. Creating it is atomic, and
an adopting controller that finds none puts a claim in its place. Whichever comes first wins, so an attempt that was
declared never started cannot be sent later by a controller that was only slow.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from mulligan.backends.base import BackendContext, Handle
from mulligan.backends.files import claim_never_started, is_never_started, make_directory
from mulligan.model.errors import StateError
from mulligan.model.evidence import Verdict


class SubmissionRecord(Struct, kw_only=True, omit_defaults=True):
    """What a later controller must know of a live attempt, and neither the ledger nor the service can tell it.

    Each service adds where the attempt was sent, since the jobs file and the environment may both change meanwhile.
    """

    sent: float  # Just before its request, in seconds since the epoch.
    started: float | None = None  # Set once it has been seen running.
    node: str | None = None
    pod: str | None = None  # On Kubernetes, the one pod that may run the command.
    stop: Verdict | None = None  # Why mulligan is stopping it. This is saved before the service is asked to.


RecordT = TypeVar("RecordT", bound=SubmissionRecord)


class SubmissionStore(Generic[RecordT]):
    """A SubmissionStore keeps one JSON file for each live attempt, in the backend's directory.

    The file's name is the attempt's key and `suffix`. A service's other files for the attempt, which are removed with
    it, end in one of `side_suffixes`. In a read-only context nothing is ever written or removed.
    """

    def __init__(
        self, context: BackendContext, record_type: type[RecordT], suffix: str = "", side_suffixes: tuple[str, ...] = ()
    ) -> None:
        self._directory = context.directory
        self._is_read_only = context.is_read_only
        self._record_type = record_type
        self._suffix = suffix
        self._side_suffixes = side_suffixes

    def path(self, key: str, suffix: str | None = None) -> str:
        """Return the path of an attempt's record, or of its side file with this suffix."""
        return os.path.join(self._directory, key + (self._suffix if suffix is None else suffix))

    def read(self, key: str) -> RecordT | None:
        """Return an attempt's record, or None if it has none."""
        path = self.path(key)
        try:
            with open(path, "rb") as file:
                return msgspec.json.decode(file.read(), type=self._record_type)
        except FileNotFoundError:
            return None
        except (OSError, msgspec.DecodeError) as error:
            raise StateError(f"Cannot read {path}: {error}") from None

    def read_or_claim(self, key: str) -> RecordT | None:
        """Return an attempt's record. If it has none, make sure that it never gets one, and return None."""
        if not self._is_read_only:
            with self._writing(key):
                claim_never_started(self.path(key))
        return self.read(key)

    def create(self, key: str, record: RecordT) -> bool:
        """Write a new record. Return False if the attempt has been declared never started, and must not be sent."""
        if self._is_read_only:
            return False
        with self._writing(key), self._draft(key, record) as draft:
            try:
                os.link(draft, self.path(key))
            except FileExistsError:
                return False
        self._sync_directory()
        return True

    def save(self, key: str, record: RecordT) -> None:
        """Replace an attempt's record in one step."""
        if not self._is_read_only:
            with self._writing(key), self._draft(key, record) as draft:
                os.replace(draft, self.path(key))

    def discard(self, key: str) -> None:
        """Remove the files of an attempt whose end is in the ledger. A claim stays, to stop a late submit."""
        if self._is_read_only or is_never_started(self.path(key)):
            return
        for suffix in *self._side_suffixes, self._suffix:
            with suppress(FileNotFoundError):
                os.unlink(self.path(key, suffix))

    @contextmanager
    def _writing(self, key: str) -> Iterator[None]:
        """Make the directory, and turn a failure to write into a StateError."""
        try:
            make_directory(self._directory, self._directory)
            yield
        except OSError as error:
            raise StateError(f"Cannot write {self.path(key)}: {error.strerror}.") from None

    @contextmanager
    def _draft(self, key: str, record: RecordT) -> Iterator[str]:
        """Yield the path of a temporary file that holds the whole record."""
        draft = f"{self.path(key)}.{os.getpid()}"
        try:
            with open(draft, "wb") as file:
                file.write(msgspec.json.encode(record))
                file.flush()
                os.fsync(file)
            yield draft
        finally:
            with suppress(OSError):
                os.unlink(draft)

    def _sync_directory(self) -> None:
        """Make a new record's name outlast a power cut, on the filesystems that can."""
        with suppress(OSError):
            fd = os.open(self._directory, os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)


class Submission(Generic[RecordT]):
    """An attempt that has a record, as an Endpoint sees it."""

    def __init__(
        self,
        handle: Handle,
        record: RecordT,
        store: SubmissionStore[RecordT],
        context: BackendContext,
        notify: Callable[[str], None],
        wake: Callable[[], None],
    ) -> None:
        self.handle = handle
        self.key = handle.key
        self.record = record
        self.backend_id = handle.backend_id  # None for as long as it is in doubt.
        self.request: Mapping[str, Any] | None = None  # Kept while it is in doubt and still wanted, to send again.
        self.is_stop_requested = False  # The engine has asked to withdraw or cancel it.
        self.log_path = handle.stdout or handle.log  # A service has one log for both streams, so it counts as output.
        self.wake = wake  # Any thread may call this, to have the attempt looked at soon.
        self._store = store
        self._context = context
        self._notify = notify
        self._has_log_failed = False

    def save_record(self) -> None:
        """Write the record after a change to it. Do so before acting on that change."""
        self._store.save(self.key, self.record)

    def write_log(self, data: bytes, *, append: bool = False) -> bool:
        """Save the attempt's output, and return whether that worked. Any thread may call this.

        A full disk is only a notice, since the attempt's result matters more than its log.
        """
        if self._context.is_read_only:
            return False
        try:
            make_directory(os.path.dirname(self.handle.log), self._context.directory)
            with open(self.handle.log, "ab"), open(self.log_path, "ab" if append else "wb") as file:  # Both must exist.
                file.write(data)
        except OSError as error:
            if not self._has_log_failed:
                self._has_log_failed = True
                self._notify(f"Cannot write {self.log_path}: {error.strerror}.")
            return False
        return True
