"""What the ledger knows of the user's files: those that jobs read, those that they wrote, and those set aside."""

import os
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from mulligan.ledger.database import Database
from mulligan.ledger.records import KEPT_FILES, OUTPUTS, KeptKind, KeptRecord, OutputRecord

_WORK = "name, identity, json_extract(source, '$.params', '$.arguments')"
# The ids of the earlier runs that one replaces, given its id twice. Other params or arguments are other work.
PREDECESSORS = f"SELECT id FROM runs WHERE id < ? AND ({_WORK}) = (SELECT {_WORK} FROM runs WHERE id = ?)"


class FileRecords:
    """FileRecords reads and writes one run's manifests, outputs and kept files.

    Paths are absolute here. They are stored relative to the project, so that it can be moved.
    """

    def __init__(self, database: Database, state: str, run_id: int) -> None:
        self._database = database
        self._base = os.path.join(os.path.dirname(state), "")
        self._run_id = run_id

    def manifest(self, run_id: int, number: int) -> str | None:
        """Return the JSON that lists the files which a job ran with."""
        sql = "SELECT contents FROM manifests WHERE run_id = ? AND id = ?"
        contents: str | None = self._database.value(sql, run_id, number)
        return contents

    def add_manifest(self, number: int, contents: str) -> None:
        self._database.change("INSERT OR IGNORE INTO manifests VALUES (?, ?, ?)", self._run_id, number, contents)

    def outputs_of(self, job_id: int) -> list[OutputRecord]:
        return self._outputs("outputs WHERE run_id = ? AND job_id = ?", self._run_id, job_id)

    def outputs_of_predecessors(self) -> list[OutputRecord]:
        """Return what still stands of the work of the earlier runs that have this one's name, source and params."""
        standing = f"outputs WHERE run_id IN ({PREDECESSORS}) AND NOT overwritten AND claim IS NULL"
        return self._outputs(standing, self._run_id, self._run_id)

    def overwritten_outputs(self) -> list[OutputRecord]:
        """Return this run's outputs that another job has since written."""
        return self._outputs("outputs INDEXED BY overwritten_outputs WHERE run_id = ? AND overwritten", self._run_id)

    def outputs_held_by_rivals(self) -> Iterator[OutputRecord]:
        """Yield this run's outputs that an attempt of another run holds, and so may already have written."""
        held = "outputs INDEXED BY claimed_outputs WHERE run_id != ? AND claim NOT NULL"
        for rival in self._outputs(held, self._run_id):
            for condition, parameters in self._overlapping(rival.path):
                ours = f"outputs INDEXED BY current_outputs WHERE NOT overwritten AND {condition} AND run_id = ?"
                yield from self._outputs(ours, *parameters, self._run_id)

    def claimed_outputs(self) -> list[OutputRecord]:
        """Return this run's outputs that an attempt holds."""
        return self._outputs("outputs INDEXED BY claimed_outputs WHERE run_id = ? AND claim NOT NULL", self._run_id)

    def last_writer(self, path: str) -> OutputRecord | None:
        """Return the record of whichever job, of any run, wrote this path last."""
        source = "outputs INDEXED BY current_outputs WHERE path = ? AND NOT overwritten ORDER BY run_id DESC LIMIT 1"
        return next(iter(self._outputs(source, self._stored(path))), None)

    def rival_claim(self, path: str) -> OutputRecord | None:
        """Find a claim on this path, above it or below it, by another run or by a job that has left this one."""
        for condition, parameters in self._overlapping(path):
            rivals = self._outputs(
                f"""outputs INDEXED BY claimed_outputs
                    CROSS JOIN jobs ON jobs.id = job_id AND jobs.run_id = outputs.run_id
                    WHERE claim NOT NULL AND {condition} AND (jobs.run_id != ? OR removed) LIMIT 1""",
                *parameters,
                self._run_id,
            )
            if rivals:
                return rivals[0]
        return None

    def mark_overwritten(self, output: OutputRecord, spares_this_run: bool) -> None:
        """Record that what other jobs wrote at this path, above it or below it, is no longer as they left it."""
        others = "run_id != ?" if spares_this_run else "(run_id, job_id) != (?, ?)"
        ours = [self._run_id] if spares_this_run else [self._run_id, output.job_id]
        for condition, parameters in self._overlapping(output.path):
            self._database.change(
                f"""UPDATE outputs INDEXED BY current_outputs SET overwritten = 1
                    WHERE NOT overwritten AND {condition} AND {others}""",
                *parameters,
                *ours,
            )

    def save_output(self, output: OutputRecord) -> None:
        row = OUTPUTS.row(replace(output, path=self._stored(output.path)))
        self._database.change(OUTPUTS.insert.replace("INSERT", "REPLACE"), *row)

    def forget_output(self, output: OutputRecord) -> None:
        sql = "DELETE FROM outputs WHERE run_id = ? AND job_id = ? AND path = ?"
        self._database.change(sql, output.run_id, output.job_id, self._stored(output.path))

    def kept(self, job_id: int | None = None) -> list[KeptRecord]:
        """Return what was set aside for one job, or for the whole run, oldest first."""
        return self._kept("1") if job_id is None else self._kept("job_id = ?", job_id)

    def kept_of_returned_rows(self) -> list[KeptRecord]:
        """Return the outputs that were set aside for rows which left their table, and have come back."""
        return self._kept("kind = 'removed' AND (SELECT NOT removed FROM jobs WHERE id = job_id)")

    def obsolete(self) -> list[KeptRecord]:
        """Return the kept files that a later success has replaced, and that are to be deleted."""
        return self._kept("obsolete")

    def add_kept(self, kept: KeptRecord) -> None:
        row = KEPT_FILES.row(replace(kept, path=self._stored(kept.path), place=self._stored(kept.place)))
        self._database.change(KEPT_FILES.insert.replace("INSERT", "INSERT OR IGNORE"), *row)

    def set_obsolete(self, kept: KeptRecord, is_obsolete: bool) -> None:
        sql = "UPDATE kept_files SET obsolete = ? WHERE place = ?"
        self._database.change(sql, is_obsolete, self._stored(kept.place))

    def set_kind(self, kept: KeptRecord, kind: KeptKind) -> None:
        self._database.change("UPDATE kept_files SET kind = ? WHERE place = ?", str(kind), self._stored(kept.place))

    def forget_kept(self, kept: KeptRecord) -> None:
        self._database.change("DELETE FROM kept_files WHERE place = ?", self._stored(kept.place))

    def _outputs(self, source: str, *parameters: object) -> list[OutputRecord]:
        outputs = list(map(OUTPUTS.record, self._database.rows(f"SELECT {OUTPUTS.columns} FROM {source}", *parameters)))
        for output in outputs:
            output.path = self._absolute(output.path)
        return outputs

    def _kept(self, condition: str, *parameters: object) -> list[KeptRecord]:
        sql = f"SELECT {KEPT_FILES.columns} FROM kept_files WHERE run_id = ? AND {condition} ORDER BY rowid"
        files = list(map(KEPT_FILES.record, self._database.rows(sql, self._run_id, *parameters)))
        for kept in files:
            kept.path = self._absolute(kept.path)
            kept.place = self._absolute(kept.place)
        return files

    def _overlapping(self, path: str) -> Iterator[tuple[str, Iterable[bytes]]]:
        """Yield conditions, each of which can use an index, that together find the paths that overlap this one."""
        stored = self._stored(path)
        parts = stored.split(b"/")
        yield f"path IN ({', '.join('?' * len(parts))})", [b"/".join(parts[: n + 1]) for n in range(len(parts))]
        yield "path > ? AND path < ?", (stored + b"/", stored + b"0")  # "0" is the character after "/".

    def _stored(self, path: str) -> bytes:
        return os.fsencode(path.removeprefix(self._base))

    def _absolute(self, stored: str) -> str:
        return os.path.join(self._base, os.fsdecode(stored))
