"""A state directory and the runs in it."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from mulligan.ledger import copies, sharing
from mulligan.ledger.database import DAMAGED, IN_MEMORY, Database
from mulligan.ledger.directory import STATE_DIRECTORY, make_state_directory
from mulligan.ledger.layout import remove_tree
from mulligan.ledger.records import RUNS, RunRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.errors import StateError
from mulligan.model.jobs import PlanSource

_LEDGER_FILE = "ledger.sqlite"
_RESERVE = "reserve"  # A file that is deleted to make room on a full disk.
_RESERVE_BYTES = 512 * 1024


class PrivateStateError(StateError):
    """A state directory is another user's."""

    def __init__(self, directory: str) -> None:
        super().__init__(
            f"{directory} is private to its owner. Run this as that user. "
            "With `mulligan share GROUP`, they can let a group use status, why, runs and report, but nothing else."
        )
        self.directory = directory


def state_directory_for(source: PlanSource, chosen: str | None = None) -> str:
    """Return where a new run keeps its state: where the user chose, or else beside its jobs file or table."""
    path = os.path.join(source.directory, source.file or source.table or "")
    is_file = os.path.isfile(path) or os.path.isfile(path.rpartition("#")[0])  # It may be a glob or a range.
    return chosen or os.path.join(os.path.dirname(path) if is_file else source.directory, STATE_DIRECTORY)


class Ledger:
    """The ledger of one state directory.

    Opening a copy of a state directory makes it independent of the original. With `read_only` the caller promises to
    change nothing, and a copy stays as it is, so that looking at a backup does not spoil it. `original` then names
    the directory to which its live attempts belong.
    """

    def __init__(
        self,
        directory: str,
        in_memory: bool = False,
        is_new: bool = False,
        read_only: bool = False,
        is_scratch: bool = False,
    ) -> None:
        self.directory = os.path.realpath(directory)
        self.original = None if in_memory else copies.find_original(self.directory)
        if self.original:
            copies.refuse_if_linked(self.directory, self.original, _LEDGER_FILE)
        if not (in_memory or is_new):
            _refuse_if_emptied(self.directory)
        self._database = Database(
            IN_MEMORY if in_memory else os.path.join(self.directory, _LEDGER_FILE), is_scratch=is_scratch
        )
        self.transaction = self._database.transaction
        if not (in_memory or read_only):
            try:
                self._take_ownership()
            except BaseException:
                self._database.close()
                raise

    @classmethod
    def create(cls, directory: str) -> Self:
        """Open the ledger of a state directory, making both if they do not exist."""
        try:
            is_new = _prepare_directory(directory)
        except OSError as error:
            raise StateError(
                f"Cannot keep state in {directory}: {error.strerror}. Choose another directory with --state."
            ) from error
        if is_new:
            with suppress(OSError, StateError):  # What a deleted ledger had shared would pass for this one's runs.
                sharing.stop(directory)
        return cls(directory, is_new=is_new)

    @classmethod
    def scratch_copy(cls, directory: str) -> Self:
        """Return a copy in memory, which is empty if there is no ledger yet."""
        return cls(directory, in_memory=not cls.exists_in(directory), read_only=True, is_scratch=True)

    @staticmethod
    def exists_in(directory: str) -> bool:
        """Return whether a directory has a ledger. Raise PrivateStateError if this user may not read it."""
        path = os.path.join(directory, _LEDGER_FILE)
        try:
            is_file = stat.S_ISREG(os.stat(path).st_mode)
        except PermissionError:
            raise PrivateStateError(directory) from None
        except OSError:
            return False
        if is_file and not os.access(path, os.R_OK) and os.stat(path).st_uid != os.geteuid():
            raise PrivateStateError(directory)
        return is_file

    @classmethod
    def plan_versions(cls, directory: str) -> dict[int, int]:
        """Return how often each run's jobs file has been read again, by the run's id.

        A plan that is read after this call is at least that new.
        """
        if not cls.exists_in(directory):
            return {}
        with cls(directory, read_only=True) as ledger:
            return dict(ledger._database.rows("SELECT id, rereads FROM runs WHERE rereads"))

    @staticmethod
    def make_room_in(directory: str) -> None:
        """Free the reserved space, so that even on a full disk the ledger can record a `cancel` or a `clean`."""
        with suppress(OSError):
            os.unlink(os.path.join(directory, _RESERVE))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.close()

    def runs(self, name: str | None = None) -> list[RunRecord]:
        """Return all runs, or those with this name, oldest first."""
        return self._runs("name = ?", name) if name else self._runs("1")

    def runs_of(self, identity: str) -> list[RunRecord]:
        """Return the runs of one jobs file, or of one table and command, oldest first."""
        return self._runs("identity = ?", identity)

    def unsettled_runs(self, prefix: str) -> list[RunRecord]:
        """Return the runs whose identity starts so, if they are running or their controller was not seen to leave."""
        unsettled = "state = 'running' OR holder_host IS NOT NULL"
        return self._runs(f"identity BETWEEN ? AND ? AND ({unsettled})", prefix, f"{prefix}~")

    def store_of(self, run: RunRecord) -> RunStore:
        return RunStore(self._database, self.directory, run)

    def refresh(self, store: RunStore) -> None:
        """Bring a run up to date. A ledger on disk always is, unlike a `SharedLedger`."""

    def store_by_id(self, run_id: int) -> RunStore:
        for run in self._runs("id = ?", run_id):
            return self.store_of(run)
        raise StateError(f"{self.directory} has no run id:{run_id}.")

    def add(self, run: RunRecord) -> RunStore:
        """Insert a new run, and set its id."""
        run.id = self._database.change(RUNS.insert, self._first_id(), *RUNS.row(run)[1:])
        return self.store_of(run)

    def remove(self, store: RunStore, precondition: Callable[[], None] = lambda: None) -> None:
        """Delete a run and its files, unless `precondition` raises.

        The record goes first. After a crash, stray files do no harm, but a record without its files would.
        """
        with self.transaction():
            precondition()
            self._database.change("DELETE FROM runs WHERE id = ?", store.id)
        sharing.withdraw(store)
        remove_tree(store.layout.directory)

    def shrink(self) -> None:
        """Give the space of deleted runs back to the disk.

        That needs the ledger to itself, and spare room. Without them, the space is reused later.
        """
        with suppress(StateError):
            if not self._runs("state = 'running'"):
                self._database.change("VACUUM")

    def _take_ownership(self) -> None:
        """Record that the state directory is in use here, first detaching its runs if it is a copy."""
        if self.original is None:
            copies.record_place(self.directory)
            return
        with self.transaction():
            original = copies.find_original(self.directory)  # Another command may have got here first.
            if original:
                for run in self.runs():
                    copies.detach(self.store_of(run), original)
        if original:
            copies.mark_as_new(self.directory)  # Last, so that after a crash it is all done again.
        self.original = None

    def _first_id(self) -> int | None:
        """Return the id for a ledger's first run, or None to let SQLite choose.

        A ledger that replaces a lost one must not reuse the directories of that one's runs.
        """
        if self._database.value("SELECT 1 FROM sqlite_sequence WHERE name = 'runs'"):
            return None
        return max(_numbers_on_disk(self.directory), default=0) + 1

    def _runs(self, condition: str, *parameters: object) -> list[RunRecord]:
        rows = self._database.rows(f"SELECT {RUNS.columns} FROM runs WHERE {condition} ORDER BY id", *parameters)
        return [RUNS.record(row) for row in rows]


def _numbers_on_disk(directory: str) -> list[int]:
    """Return the ids of the runs that have a directory."""
    runs = os.path.join(directory, "runs")
    numbers = (name.partition("-")[0] for name in (os.listdir(runs) if os.path.isdir(runs) else ()))
    return [int(number) for number in numbers if number.isdecimal()]


def _refuse_if_emptied(directory: str) -> None:
    """Refuse a ledger that was truncated. SQLite would take it for a new one, and every job would run again."""
    path = os.path.join(directory, _LEDGER_FILE)
    if os.path.exists(path) and not os.path.getsize(path) and _numbers_on_disk(directory):
        raise StateError(f"Cannot use the ledger {path}: it is empty, but has had runs. {DAMAGED}")


def _prepare_directory(directory: str) -> bool:
    """Make the state directory and an empty ledger file if they are missing, and return whether the ledger is new."""
    make_state_directory(directory)
    os.makedirs(os.path.join(directory, "runs"), 0o700, exist_ok=True)
    with suppress(OSError), open(os.path.join(directory, _RESERVE), "xb") as reserve:
        reserve.write(os.urandom(_RESERVE_BYTES // 4) * 4)  # Zeros, or shorter repeats, would be compressed away.
    # Never reopened: closing any descriptor of the file would drop SQLite's locks on it.
    with suppress(FileExistsError):
        os.close(os.open(os.path.join(directory, _LEDGER_FILE), os.O_CREAT | os.O_EXCL, 0o600))
        return True
    return False
