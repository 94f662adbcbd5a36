"""Reading the runs that another user shares, as if from their ledger."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import msgspec

from mulligan.ledger import sharing
from mulligan.ledger.ledger import Ledger
from mulligan.ledger.migrations import MIGRATIONS
from mulligan.ledger.records import ATTEMPTS, HOOKS, JOBS, RUNS, RunRecord
from mulligan.ledger.run_store import RunStore
from mulligan.ledger.shared_run import Body, Header
from mulligan.model.errors import StateError


class SharedLedger(Ledger):
    """A SharedLedger is a ledger in memory, filled from the files that `sharing` publishes. It touches no other."""

    def __init__(self, directory: str) -> None:
        super().__init__(directory, in_memory=True, read_only=True)
        self._folder = sharing.shared_directory(directory)
        self._loaded: dict[int, float] = {}  # For each run whose jobs have been read, when its file was written.
        for name in os.listdir(self._folder):
            if re.fullmatch(r"\d+\.json", name):
                with self._reading(name) as (header, _):
                    self._database.change(RUNS.insert, *RUNS.row(header.run))

    @staticmethod
    def is_offered(directory: str) -> bool:
        """Return whether this user can read runs that the owner of a state directory shares."""
        folder = sharing.shared_directory(directory)
        return os.access(folder, os.R_OK | os.X_OK) and os.lstat(folder).st_uid == os.stat(directory).st_uid

    def store_of(self, run: RunRecord) -> RunStore:
        store = super().store_of(run)
        if run.id not in self._loaded:
            self.refresh(store)
        return store

    def written(self, store: RunStore) -> float:
        """Return when the run stood as it is shown."""
        return self._loaded[store.id]

    def refresh(self, store: RunStore) -> None:
        """Replace a run's records with those of its file, if that is new."""
        with self._reading(sharing.file_name(store.id)) as (header, file):
            if header.written == self._loaded.get(store.id):
                return
            body = msgspec.json.decode(file.read(), type=Body, strict=False)  # SQLite has 0 and 1 for false and true.
        with self.transaction():
            self._database.change("DELETE FROM runs WHERE id = ?", store.id)
            self._database.change(RUNS.insert, *RUNS.row(header.run))
            self._database.change_many(JOBS.insert, map(JOBS.row, body.jobs))
            self._database.change_many(ATTEMPTS.insert, map(ATTEMPTS.row, body.attempts))
            self._database.change_many(HOOKS.insert, map(HOOKS.row, body.failed_hooks))
        self._loaded[store.id] = header.written

    @contextmanager
    def _reading(self, name: str) -> Iterator[tuple[Header, BinaryIO]]:
        """Yield the header of a run's file, and the file at the start of its body."""
        path = os.path.join(self._folder, name)
        try:
            with open(path, "rb") as file:
                document = json.loads(file.readline())
                if document["format"] > len(MIGRATIONS):
                    raise StateError(f"{path} is from a newer mulligan. Upgrade yours.")
                yield msgspec.convert(document, Header), file
        except FileNotFoundError:
            raise StateError(f"The run has been cleaned away, or {self.directory} is no longer shared.") from None
        except (ValueError, LookupError, TypeError):
            raise StateError(f"{path} is damaged. Its owner can write it again with `mulligan share GROUP`.") from None
