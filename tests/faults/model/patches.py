"""Putting a trial's clocks, hosts, randomness and commits under the engine and the ledger, which are otherwise real."""

import fcntl
import os
import socket
import sqlite3
import sys
import time
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace

import pytest
from faults.model.backend import BACKENDS

from mulligan.backends.registry import backend_class
from mulligan.engine import plans, saved_environment
from mulligan.engine.results import files, outputs
from mulligan.model.pools import BackendCapabilities
from mulligan.spec.plans import load_plan

SECRET = "hunter2-hunter2"
_OVERSLEEP = 20  # The lease polls four times a second. That would be most of a trial's cost.
_NO_SYNCING = "PRAGMA synchronous = OFF"  # No loss of power is played.
_PATCHED_MODULES = ("mulligan.engine.", "mulligan.ledger.", "mulligan.backends.registry")
_SCHEMA = BackendCapabilities(submits_ahead=True, shares_a_disk=True)


class _Connection(sqlite3.Connection):
    """Real SQLite, which tells the trial of each commit."""

    def __init__(self, trial, *args, **options):
        super().__init__(*args, **options)
        self._trial, self._changes = trial, 0
        super().execute(_NO_SYNCING)

    def execute(self, sql, *parameters):
        if sql == "COMMIT":
            return self._commit()
        if sql.startswith("BEGIN"):
            self._trial.process.in_transaction, self._changes = True, self.total_changes
            self._trial.process.decided_at = self._trial.moment()
        return super().execute(_NO_SYNCING if sql.startswith("PRAGMA synchronous") else sql, *parameters)

    def rollback(self):
        self._trial.process.in_transaction, self._trial.process.on_commit = False, None
        super().rollback()

    def _commit(self):
        trial = self._trial
        trial.point("before commit")
        cursor = super().execute("COMMIT")
        trial.process.in_transaction = False
        trial.committed(has_changes=self.total_changes != self._changes)
        trial.point("after commit")
        return cursor


@contextmanager
def installed(trial):
    clock = SimpleNamespace(**vars(time))
    clock.time, clock.monotonic = trial.wall_clock, lambda: trial.scheduler.now
    clock.sleep = lambda seconds: trial.process.sleep(_OVERSLEEP * seconds)
    with pytest.MonkeyPatch.context() as patch:
        _replace_everywhere(patch, "time", time, clock)
        _replace_everywhere(patch, "backend_class", backend_class, lambda _: SimpleNamespace(capabilities=_SCHEMA))
        patch.setattr(os, "urandom", lambda size: trial.dice.randbytes(min(size, 64)))
        patch.setattr(saved_environment, "save", lambda *_: None)  # No trial resumes, and it would use up the dice.
        patch.setattr(socket, "gethostname", lambda: trial.process.host)
        patch.setattr(sqlite3, "connect", partial(_Connection, trial))
        _track_locks(patch, trial)
        _track_readings(patch, trial)
        _track_files(patch, trial)
        patch.setenv("API_TOKEN", SECRET)
        yield


def _replace_everywhere(patch, attribute, real, model):
    for name, module in list(sys.modules.items()):
        if name.startswith(_PATCHED_MODULES) and vars(module).get(attribute) is real:
            patch.setattr(module, attribute, model)


def _track_readings(patch, trial):
    """Note when each process reads the jobs file. To save time, each text is parsed only once."""
    parse = cache(lambda _: load_plan(trial.project.source, dict.fromkeys(BACKENDS, _SCHEMA)))

    def plan_from(_):
        plan = parse(trial.project.text)
        trial.process.read_at = trial.moment()
        return plan.expand({}) if plan.table_sources else plan  # A glob's rows change while the text does not.

    patch.setattr(plans, "plan_from", plan_from)


def _track_files(patch, trial):
    """Give files virtual times, and let a process die before and after each rename and deletion."""
    real_rename = os.rename
    real_move = outputs._move
    real_remove = outputs.remove_tree

    def rename(old, new):
        trial.cluster.checkpoints.pop(old, None)  # A checkpoint is only a number, kept by its directory's name.
        if not os.path.lexists(old):
            raise FileNotFoundError(old)
        trial.point("before rename")
        real_rename(old, new)
        trial.disk.note_change(old)
        trial.disk.note_change(new)
        if ".removed-" in os.path.basename(new):
            trial.process.uncommitted_removals.append(old.partition("/out/")[2])
        trial.point("after rename")

    def remove_tree(path):
        trial.point("before deletion")
        real_remove(path)
        trial.files.require_nothing_lost()
        trial.point("after deletion")

    patch.setattr(os, "rename", rename)
    patch.setattr(outputs, "_move", lambda _, path, place: real_move(rename, path, place))
    patch.setattr(outputs, "remove_tree", remove_tree)
    patch.setattr(files, "os", SimpleNamespace(**vars(os) | {"stat": trial.disk.stat}))


def _track_locks(patch, trial):
    """So that a process's exit can drop them, as the kernel would."""
    real_flock, real_close = fcntl.flock, os.close

    def flock(fd, kind):
        if kind & fcntl.LOCK_EX:
            trial.process.locks.add(fd)
        real_flock(fd, kind)

    def close(fd):
        if trial.process:
            trial.process.locks.discard(fd)
        real_close(fd)

    patch.setattr(fcntl, "flock", flock)
    patch.setattr(os, "close", close)
