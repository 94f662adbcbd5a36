"""Keeping the outputs of rows that have left their tables out of what later jobs gather.

A job such as `cat out/* > all` would otherwise still merge a sample that has been taken out of the table.
"""

import os
from collections.abc import Iterator
from functools import cached_property

from msgspec.structs import replace

from mulligan.engine.results.outputs import Outputs
from mulligan.engine.results.paths import JobPaths, Output
from mulligan.engine.results.versions import Versions
from mulligan.ledger.records import JobRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.jobs import Job, JobSpec, Plan
from mulligan.model.states import LIVE

_UNKNOWN_VALUE = "\0"  # No path can hold this character.


class RemovedRows:
    """RemovedRows picks out the removed rows of one load whose outputs must go, and has `Outputs` move them."""

    def __init__(
        self,
        store: RunStore,
        plan: Plan,
        paths: JobPaths,
        versions: Versions,
        outputs: Outputs,
        removed: list[JobRecord],
    ) -> None:
        self._store = store
        self._plan = plan
        self._paths = paths
        self._versions = versions
        self._outputs = outputs
        self._pending = removed  # The removed jobs whose outputs may still be in place.
        self._has_inherited = False

    def set_aside(self) -> bool:
        """Move the outputs of removed rows away, and return whether any moved. Only the first call has work to do."""
        if not self._has_inherited:
            self._has_inherited = True
            self._inherit_outputs()
        has_moved = False
        while self._pending:
            has_moved |= self._set_aside_row(self._pending.pop())
        return has_moved

    def _set_aside_row(self, record: JobRecord) -> bool:
        """Move a removed job's outputs away if it was a row that others gather, and return whether any moved."""
        spec = self._spec_if_gathered(record)
        if spec is None or spec.keeps_outputs or record.state in LIVE or self._has_used_up_its_file(record):
            return False
        if record.attempts and record.stamps is None:  # A ledger of format 1 has no record of its outputs.
            self._outputs.adopt(record, list(self._guess_outputs(record, spec)))
            record.stamps = 0
            self._store.save_jobs([record])
        outputs = self._store.files.outputs_of(record.id)
        if not outputs:
            return False
        if any(output.claim for output in outputs):  # Its cleanup is not waited for.
            self._outputs.release(record, self._store.attempts(record)[-1])
        return self._outputs.set_aside_removed(record, self._paths.producers, self._paths.shared_directories(spec))

    def _has_used_up_its_file(self, record: JobRecord) -> bool:
        """Return whether a glob's row has left by its own doing, as with `gzip`, so that its outputs are wanted."""
        table = self._plan.table_sources.get(record.table_name or "")
        return bool(table and table.is_glob and not table.parents and self._versions.used_up_files(record))

    def _inherit_outputs(self) -> None:
        """Take over what the runs that this one replaces made under names that are no longer declared.

        They are then set aside as this run's own would be, so that `--fresh` does not merge a row that was removed.
        """
        store = self._store
        for output in store.files.outputs_of_predecessors():
            earlier_run = None if output.path in self._paths.producers else store.other(output.run_id)
            if earlier_run is None or not os.path.lexists(output.path):
                continue
            old = earlier_run.job_by_id(output.job_id)
            record = store.job(old.name)
            if self._has_used_up_its_file(old) or not (record or self._spec_if_gathered(old)):
                continue
            if record is None:
                record = JobRecord(0, store.id, old.name, old.table_name, 0, 0, old.requested, removed=True)
                store.add_jobs([record])
                self._pending.append(record)
            store.files.forget_output(output)
            store.files.save_output(replace(output, run_id=store.id, job_id=record.id))

    def _spec_if_gathered(self, record: JobRecord) -> JobSpec | None:
        """Return the spec of a removed row's table, if other jobs gather that table or the row's group.

        The one row that is left of a group may have the group's name, as `align/liver` does after `align/liver/2` goes.
        """
        if record.table_name in self._gathered_tables:
            return self._gathered_tables[record.table_name]
        groups = (record.name[:end] for end, character in enumerate(record.name) if character == "/")
        specs = (self._needed_rows[name] for name in groups if name in self._needed_rows)
        return next((spec for spec in specs if spec.name == record.table_name), None)

    @cached_property
    def _needed_rows(self) -> dict[str, JobSpec]:
        """The spec of each row that some job depends on, by the row's name."""
        needed = {name for job in self._plan.jobs for name in job.needs + job.after_any}
        return {job.name: job.spec for job in self._plan.jobs if job.table and job.name in needed}

    @cached_property
    def _gathered_tables(self) -> dict[str | None, JobSpec]:
        """The spec of each table that some job depends on as a whole or in groups, or that leads to such a table.

        A table that cannot be read, or is empty without `allow_empty`, is left out.
        """
        jobs = self._plan.jobs
        gathered = {name for job in jobs for name in job.needs + job.after_any if name in self._plan.tables}
        gathered |= self._plan.gathered
        last_rows = {job.table: job for job in jobs if job.table}
        readable = {name: job for name, job in last_rows.items() if not job.absence or job.absence.is_allowed}
        return {name: job.spec for name, job in readable.items() if self._paths.downstream(name) & gathered}

    def _guess_outputs(self, record: JobRecord, spec: JobSpec) -> Iterator[Output]:
        """Yield the outputs that can be told from a row's key alone, which is all that format 1 kept of it."""
        table = self._plan.table_sources.get(spec.name)
        key_column = table.rows.key if table and table.rows else 0
        values = [_UNKNOWN_VALUE] * len(spec.columns)
        values[key_column] = record.name.removeprefix(f"{spec.name}/")
        for output in self._paths.outputs(Job(record.name, spec, values=tuple(values))):
            if _UNKNOWN_VALUE not in output.path and output.path not in self._paths.producers:
                yield output
