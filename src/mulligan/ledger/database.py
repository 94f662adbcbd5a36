"""Opening the SQLite file safely, and changing it atomically."""

import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from mulligan.ledger import filesystems
from mulligan.ledger.migrations import APPLICATION_ID, MIGRATIONS
from mulligan.model.errors import StateError

IN_MEMORY = ":memory:"
_PATIENCE = 60.0
_ELSEWHERE = "or keep the state elsewhere with --state"
DAMAGED = "Restore it from a backup, or move it aside to start again. The logs beside it are intact."
_FIXES = {
    sqlite3.SQLITE_FULL: "Free some space and run the same command again; nothing is lost.",
    sqlite3.SQLITE_IOERR: "Check that its disk is healthy and has space, then run the same command again.",
    sqlite3.SQLITE_READONLY: f"Make it and its directory writable, {_ELSEWHERE}.",
    sqlite3.SQLITE_CANTOPEN: f"Check the permissions of it and its directory, {_ELSEWHERE}.",
    sqlite3.SQLITE_BUSY: "Another process has held it for a minute. End or resume that one, and try again.",
    sqlite3.SQLITE_CORRUPT: DAMAGED,
    sqlite3.SQLITE_NOTADB: DAMAGED,
}
NO_LOCKS = "Its filesystem has no working locks (Lustre needs the `flock` mount option). Choose another with --state."
_LOCK_ERRORS = (sqlite3.SQLITE_IOERR_LOCK, sqlite3.SQLITE_IOERR_RDLOCK, sqlite3.SQLITE_IOERR_CHECKRESERVEDLOCK)


class Database:
    def __init__(self, path: str, migrations: Sequence[str] = MIGRATIONS, is_scratch: bool = False) -> None:
        """If `is_scratch`, the file is copied into memory, and no change reaches it."""
        self.path = path
        self._remembered: dict[object, list[Any]] | None = None
        is_writable = path == IN_MEMORY or _is_writable(path)
        with self._explained():
            address = path if is_writable else _read_only(path)
            self._connection = sqlite3.connect(address, timeout=_PATIENCE, isolation_level=None, uri=not is_writable)
        try:
            is_current = self._format(len(migrations)) == len(migrations)
            if is_scratch or not (is_writable or is_current):  # An older format is read through a migrated copy.
                self._move_into_memory()
            elif is_writable:
                self._configure()
            if not is_current:
                self._migrate(migrations)
            if not (is_writable or is_scratch):
                self.change("PRAGMA query_only = ON")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._connection.close()

    def rows(self, sql: str, *parameters: object) -> Iterator[Any]:
        with self._explained():
            # `yield from` would close the cursor of a half-read result, perhaps after the connection.
            for row in self._connection.execute(sql, parameters):  # noqa: UP028
                yield row

    def remembered_rows(self, sql: str, *parameters: object) -> list[Any]:
        """Within a transaction that only reads, the answer cannot change."""
        known = {} if self._remembered is None else self._remembered
        if (sql, parameters) not in known:
            known[sql, parameters] = list(self.rows(sql, *parameters))
        return known[sql, parameters]

    def value(self, sql: str, *parameters: object) -> Any:
        rows = list(self.rows(sql, *parameters))
        return rows[0][0] if rows else None

    def change(self, sql: str, *parameters: object) -> int:
        """Returns the id of the last row inserted."""
        try:
            return self._connection.execute(sql, parameters).lastrowid or 0
        except sqlite3.DatabaseError as error:
            raise self._explanation(error) from error

    def change_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        with self._explained():
            self._connection.executemany(sql, rows)

    @contextmanager
    def transaction(self, *, writes: bool = True) -> Iterator[None]:
        """One inside another is part of it."""
        if self._connection.in_transaction:
            yield
            return
        self.change("BEGIN IMMEDIATE" if writes else "BEGIN")
        self._remembered = None if writes else {}
        try:
            yield
            self.change("COMMIT")
        except BaseException:
            with suppress(sqlite3.Error):
                self._connection.rollback()
            raise
        finally:
            self._remembered = None

    def _format(self, newest: int) -> int:
        [(version, owner, tables)] = self.rows(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version, pragma_application_id"
        )
        if version > newest:
            raise StateError(
                f"{self.path} has format {version}, from a newer mulligan; this one reads up to format {newest}. "
                "Upgrade mulligan. The ledger was not changed."
            )
        if tables and owner != APPLICATION_ID:
            raise StateError(f"{self.path} belongs to another program. Move it, {_ELSEWHERE}.")
        return int(version)

    def _move_into_memory(self) -> None:
        with self._explained(), closing(self._connection) as on_disk:
            self._connection = sqlite3.connect(IN_MEMORY, isolation_level=None)
            on_disk.backup(self._connection)

    def _configure(self) -> None:
        # WAL relies on shared memory, which hosts do not share.
        mode = "wal" if filesystems.is_local(os.path.dirname(self.path)) else "truncate"
        deadline = time.monotonic() + _PATIENCE
        with self._explained():
            while not self._try_journal_mode(mode, is_last_try=time.monotonic() > deadline):
                time.sleep(0.01)
        # A remote job outlives this host, so the intent to launch it must outlive a loss of power.
        self.change("PRAGMA synchronous = FULL")
        # A short log is soon reused, and syncing what is overwritten takes a third of the time of what is appended.
        self.change("PRAGMA wal_autocheckpoint = 100")
        self.change("PRAGMA foreign_keys = ON")

    def _try_journal_mode(self, mode: str, is_last_try: bool) -> bool:
        """SQLite does not wait for this lock as it does for others."""
        try:
            self._connection.execute(f"PRAGMA journal_mode = {mode}").fetchall()
        except sqlite3.OperationalError as error:
            if is_last_try or error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                raise
            return False
        return True

    def _migrate(self, migrations: Sequence[str]) -> None:
        with self.transaction():
            for script in migrations[self._format(len(migrations)) :]:
                for statement in _statements(script):
                    self.change(statement)
            self.change(f"PRAGMA application_id = {APPLICATION_ID}")
            self.change(f"PRAGMA user_version = {len(migrations)}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise self._explanation(error) from error

    def _explanation(self, error: sqlite3.DatabaseError) -> StateError:
        code = getattr(error, "sqlite_errorcode", 0)
        fix = NO_LOCKS if code in _LOCK_ERRORS else _FIXES.get(code & 0xFF, "Nothing was changed.")
        return StateError(f"Cannot use the ledger {self.path}: {error}. {fix}")


def _is_writable(path: str) -> bool:
    return os.access(os.path.dirname(path), os.W_OK) and (os.access(path, os.W_OK) or not os.path.exists(path))


def _read_only(path: str) -> str:
    """Even to read in WAL mode, SQLite makes files. It need not if nobody is writing."""
    from urllib.parse import quote

    return f"file:{quote(os.fsencode(path))}?{'mode=ro' if os.path.exists(f'{path}-wal') else 'immutable=1'}"


def _statements(script: str) -> Iterator[str]:
    """`executescript` would commit first, and a crash could then leave half a migration."""
    statement = ""
    for line in script.splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
    yield statement
