"""Reading and writing one run's rows of the ledger."""

import json
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

from mulligan.ledger.database import Database
from mulligan.ledger.earlier_runs import EarlierRuns
from mulligan.ledger.files import PREDECESSORS, FileRecords
from mulligan.ledger.layout import Layout
from mulligan.ledger.records import (
    ATTEMPTS,
    HOOKS,
    JOBS,
    RUNS,
    AddedJob,
    AttemptRecord,
    HookRecord,
    JobRecord,
    RunRecord,
    damage_error,
    group_attempts_by_job,
)
from mulligan.ledger.usage import TableUsage
from mulligan.model.backend_ids import is_meant_by, stem_of
from mulligan.model.errors import StateError
from mulligan.model.evidence import Cause
from mulligan.model.states import JobState

# Each of these goes through an index that holds only what it wants, so it is quick in a run of any size.
_OF_THE_RUN = "jobs INDEXED BY jobs_by_run CROSS JOIN attempts ON jobs.id = job_id WHERE run_id = ?"
_OF_SOME = "attempts INDEXED BY {} CROSS JOIN jobs ON jobs.id = job_id WHERE run_id = ? AND {}"
_LIVE = _OF_SOME.format("one_live_attempt_a_job", "attempts.ended IS NULL")
_FAILED = _OF_SOME.format("failed_attempts", "cause NOT NULL")
_NAMED = "(name IN (SELECT value FROM json_each(?)) OR table_name IN (SELECT value FROM json_each(?)))"
_STATES = frozenset(JobState)
_NOTABLE = "(state IN ('failed', 'held', 'cancelled') OR stale NOT NULL OR removed)"
_NOTABLE_JOBS = f"jobs INDEXED BY notable_jobs WHERE run_id = ? AND {_NOTABLE}"
_JOBS_SORTED_AT_ONCE = 1000


class AttemptKey(NamedTuple):
    """What tells an attempt from all others in a ledger."""

    run_id: int
    job_id: int
    number: int


class RunStore:
    """A RunStore reads and writes one run's jobs, attempts and hooks.

    It caches nothing, so what it returns is a copy, and a change to a record is lost unless that is saved.
    """

    def __init__(self, database: Database, state: str, run: RunRecord) -> None:
        self._database = database
        self.transaction = database.transaction
        self.id = run.id
        self.name = run.name
        self.state_directory = state
        self.layout = Layout(state, run)
        self.files = FileRecords(database, state, run.id)
        self.plan_version_seen = run.rereads  # If the run's is higher, another process may have read a newer file.

    def command(self, verb: str) -> str:
        """Return a `mulligan` command line that acts on this very run, wherever it is typed."""
        return f"mulligan {verb} --state {shlex.quote(self.state_directory)} --run id:{self.id}"

    def run(self) -> RunRecord:
        """Read the run's own record."""
        for row in list(self._database.rows(f"SELECT {RUNS.columns} FROM runs WHERE id = ?", self.id)):
            return RUNS.record(row)
        raise StateError(f'The run "{self.name}" has been cleaned away.')

    def other(self, run_id: int) -> "RunStore | None":
        """Return another run of the same ledger, unless it has been cleaned away."""
        rows = list(self._database.rows(f"SELECT {RUNS.columns} FROM runs WHERE id = ?", run_id))
        return RunStore(self._database, self.state_directory, RUNS.record(rows[0])) if rows else None

    def predecessor(self) -> "RunStore | None":
        """Return the last run before this one with the same name, source and params."""
        number = self._database.value(f"SELECT max(id) FROM ({PREDECESSORS})", self.id, self.id)
        return self.other(number) if number else None

    def save_run(self, run: RunRecord) -> None:
        self._database.change(RUNS.update, *RUNS.row(run))

    def bump_plan_version(self, run: RunRecord) -> None:
        """Record in `run` that this process has read the jobs file, so that any that read it earlier does so again."""
        run.rereads += 1
        self.plan_version_seen += 1

    def counters(self) -> tuple[int, int] | None:
        """Return the lease's generation and the run's revision, or None if the run has been cleaned away."""
        rows = list(self._database.rows("SELECT generation, revision FROM runs WHERE id = ?", self.id))
        return rows[0] if rows else None

    def jobs(self) -> Iterator[JobRecord]:
        """Return all of the run's jobs, the removed ones too, in the order in which they were added."""
        return self._jobs("")

    def job(self, name: str) -> JobRecord | None:
        return next(iter(list(self._jobs("AND name = ?", name))), None)

    def job_by_id(self, number: int) -> JobRecord:
        [job] = self._jobs("AND id = ?", number)
        return job

    def jobs_in(self, states: Iterable[JobState]) -> Iterator[JobRecord]:
        """Return the jobs in these states, which must be failed, held or cancelled, as only those are indexed."""
        return self._notable_jobs(f"NOT removed AND state IN ({', '.join(repr(state.value) for state in states)})")

    def removed_unfinished_jobs(self) -> Iterator[JobRecord]:
        """Return the jobs that left the plan after they had been tried, and before they succeeded."""
        return self._notable_jobs("removed AND attempts > granted_after AND state != 'succeeded'")

    def stale_jobs(self) -> Iterator[JobRecord]:
        """Return the jobs that succeeded, and whose results are marked as out of date."""
        return self._notable_jobs("NOT removed AND stale IS NOT NULL AND state = 'succeeded'")

    def held_counts(self) -> Iterator[tuple[str | None, str | None, int]]:
        """Count the held jobs, as rows of table, note and count."""
        held = f"{_NOTABLE_JOBS} AND NOT removed AND state = 'held'"
        return self._database.rows(f"SELECT table_name, note, count(*) FROM {held} GROUP BY 1, 2", self.id)

    def last_failures(self) -> Iterator[tuple[str, str | None, str | None, str | None, str | None]]:
        """Return a row for each failed job.

        It has the job's name, why it could not be launched if so, and its last attempt's cause, fingerprint and
        evidence.
        """
        return self._database.rows(
            f"""SELECT name, CASE WHEN could_not_launch THEN note END, cause, fingerprint, evidence
                FROM jobs INDEXED BY notable_jobs
                LEFT JOIN attempts ON job_id = id AND number = jobs.attempts
                WHERE run_id = ? AND {_NOTABLE} AND NOT removed AND state = 'failed' ORDER BY id""",
            self.id,
        )

    def survived_failures(self) -> Iterator[tuple[str, Cause, str | None]]:
        """Return a job's name, a cause and some evidence, for each cause of failure in each job that has not failed."""
        sql = f"""SELECT name, cause, evidence, min(number) FROM {_FAILED} AND NOT removed AND state != 'failed'
                  GROUP BY job_id, cause ORDER BY job_id"""
        return ((name, Cause(cause), evidence) for name, cause, evidence, _ in self._database.rows(sql, self.id))

    def names(self) -> Iterator[tuple[str, str | None]]:
        """Return each job's name, with its table's."""
        return self._database.rows("SELECT name, table_name FROM jobs WHERE run_id = ? ORDER BY id", self.id)

    def ids_and_names(self) -> Iterator[tuple[int, str, str | None]]:
        """Return each job's id and name, with its table's name."""
        return self._database.rows("SELECT id, name, table_name FROM jobs WHERE run_id = ? ORDER BY id", self.id)

    def attempts_known_as(self, typed: str, in_any_run: bool = False) -> list[AttemptKey]:
        """Return the attempts that a backend's id means. Of those that have had the same id, only the last counts."""
        sql = """SELECT backend_id, run_id, job_id, number FROM attempts CROSS JOIN jobs ON jobs.id = job_id
                 WHERE instr(backend_id, ?) AND (? OR run_id = ?) ORDER BY created, number"""
        rows = self._database.rows(sql, stem_of(typed), in_any_run, self.id)
        return sorted({name: AttemptKey(*key) for name, *key in rows if is_meant_by(name, typed)}.values())

    def run_times(self, tables: Sequence[str]) -> dict[str, list[float]]:
        """Return, for each of these tables, the seconds that each row took in the attempt with which it succeeded."""
        sql = f"""SELECT table_name, attempts.ended - started FROM {_OF_THE_RUN} AND number = jobs.attempts
                  AND state = 'succeeded' AND cause IS NULL AND started NOT NULL AND NOT removed
                  AND table_name IN (SELECT value FROM json_each(?))"""
        run_times: dict[str, list[float]] = {}
        for table, seconds in self._database.rows(sql, self.id, json.dumps(tables)):
            run_times.setdefault(table, []).append(seconds)
        return run_times

    def counts(self) -> dict[str, Counter[JobState]]:
        """Count the jobs in each state, by table, or by job where it is in none.

        The placeholder of a table that may be empty is left out.
        """
        counts: dict[str, Counter[JobState]] = {}
        for name, state, count in self._database.cached_rows(
            """SELECT coalesce(table_name, name), state, count(*) FROM jobs INDEXED BY jobs_by_run WHERE run_id = ?
               AND (NOT removed OR state IN ('queued', 'running'))
               AND NOT (state = 'succeeded' AND NOT attempts AND name IS table_name || '/')
               GROUP BY 1, 2 ORDER BY min(id)""",
            self.id,
        ):
            if state not in _STATES:
                raise damage_error(state)
            counts.setdefault(name, Counter())[JobState(state)] = count
        return counts

    def add_jobs(self, jobs: Sequence[JobRecord]) -> None:
        """Insert new jobs, and set their ids."""
        for number, job in enumerate(jobs, (self._database.value("SELECT max(id) FROM jobs") or 0) + 1):
            job.id = number
        self._database.change_many(JOBS.insert, map(JOBS.row, jobs))

    def save_jobs(self, jobs: Iterable[JobRecord]) -> None:
        self._database.change_many(JOBS.update, map(JOBS.row, jobs))

    def add_job_with_keys(self, job: JobRecord, keys: Mapping[str, Any]) -> None:
        """Add a job that is not in the run's source, together with its definition."""
        self.add_jobs([job])
        self.save_keys(job, keys)

    def save_keys(self, job: JobRecord, keys: Mapping[str, Any]) -> None:
        """Store the definition of an added job, in place of any that it had."""
        self._database.change("INSERT OR REPLACE INTO added_jobs VALUES (?, ?, ?)", self.id, job.id, json.dumps(keys))

    def forget_keys(self, jobs: Iterable[JobRecord]) -> None:
        """Delete the definitions of added jobs, which then leave the plan. Their history is kept."""
        self._database.change_many("DELETE FROM added_jobs WHERE job_id = ?", ((job.id,) for job in jobs))

    def keys_of_added_job(self, job: JobRecord) -> Mapping[str, Any] | None:
        """Return the definition with which a job was added, or None if it came from the run's source."""
        text = self._database.value("SELECT keys FROM added_jobs WHERE job_id = ?", job.id)
        return None if text is None else dict(json.loads(text))

    def has_left_plan(self, job: JobRecord) -> bool:
        """Return whether a job was removed, and not added again. Its record shows that only after the next reload."""
        return job.removed and self.keys_of_added_job(job) is None

    def jobs_added_after(self, job_id: int) -> list[AddedJob]:
        """Return the jobs that were added after the one with this id, in order. Those after 0 are all of them."""
        sql = """SELECT job_id, name, table_name, keys FROM added_jobs CROSS JOIN jobs ON jobs.id = job_id
                 WHERE added_jobs.run_id = ? AND job_id > ? ORDER BY job_id"""
        rows = self._database.rows(sql, self.id, job_id)
        return [AddedJob(number, name, group, json.loads(keys)) for number, name, group, keys in rows]

    def last_added_id(self) -> int:
        """Return the id of the job that was added last, or 0 if none was."""
        return self._database.value("SELECT max(job_id) FROM added_jobs WHERE run_id = ?", self.id) or 0

    def rename_job(self, job: JobRecord, name: str) -> None:
        """Give a job a new name. Its logs and its checkpoint keep the first."""
        job.first_name = job.first_name or job.name
        job.name = name
        self._database.change("UPDATE jobs SET name = ? WHERE id = ?", name, job.id)

    def attempts_of(self, names: Sequence[str]) -> tuple[int, int, bool]:
        """Count the jobs and the attempts of these jobs and tables, and say whether any is under way."""
        [(jobs, attempts, unfinished)] = self._database.rows(
            f"""SELECT count(*), total(attempts), total(state NOT IN ('succeeded', 'failed', 'cancelled')) FROM jobs
                WHERE run_id = ? AND NOT removed AND {_NAMED}""",
            self.id,
            json.dumps(names),
            json.dumps(names),
        )
        return jobs, int(attempts), bool(unfinished)

    def revision_of(self, names: Sequence[str]) -> int:
        """Return a number that changes when one of these jobs or rows starts over or is removed, but not when added."""
        sql = f"""SELECT total(granted_after + removed * (attempts << 24)) FROM jobs
                  WHERE run_id = ? AND {_NAMED}"""
        return int(self._database.value(sql, self.id, json.dumps(names), json.dumps(names)))

    def activity(self) -> list[tuple[float, float]]:
        """Return when each attempt was launched and when it ended, in the order of launch. A live one never ends."""
        sql = f"SELECT created, attempts.ended FROM {_OF_THE_RUN} ORDER BY created"
        return [(created, ended or inf) for created, ended in self._database.rows(sql, self.id)]

    def last_hook_end(self) -> float:
        return self._database.value("SELECT max(ended) FROM hooks WHERE run_id = ?", self.id) or 0

    def attempts(self, job: JobRecord, after: int = 0) -> list[AttemptRecord]:
        """Return a job's attempts in order, less those whose numbers are up to `after`."""
        sql = f"SELECT {ATTEMPTS.columns} FROM attempts WHERE job_id = ? AND number > ? ORDER BY number"
        return [ATTEMPTS.record(row) for row in self._database.rows(sql, job.id, after)]

    def has_started(self, job: JobRecord) -> bool:
        """Return whether any attempt of a job has started."""
        return bool(self._database.value("SELECT 1 FROM attempts WHERE job_id = ? AND started LIMIT 1", job.id))

    def live_attempts(self) -> list[AttemptRecord]:
        sql = f"SELECT {ATTEMPTS.columns} FROM {_LIVE}"
        return [ATTEMPTS.record(row) for row in self._database.rows(sql, self.id)]

    def ended_attempts(self) -> Iterator[AttemptRecord]:
        """Return the attempts that have ended, in the order in which they did."""
        sql = f"SELECT {ATTEMPTS.columns} FROM {_OF_THE_RUN} AND attempts.ended NOT NULL ORDER BY attempts.ended"
        return map(ATTEMPTS.record, self._database.rows(sql, self.id))

    def earlier_runs(self, count: int) -> EarlierRuns:
        """Return the last few other runs of the same source."""
        return EarlierRuns(self._database, self.id, count)

    def usage(self, table: str, dimension: str) -> TableUsage:
        """Return how much of a resource a table's rows were given, and how much they used."""
        return TableUsage(self._database, self.id, table, dimension)

    def jobs_with_attempts(self, ids: Sequence[int] | None = None) -> Iterator[tuple[JobRecord, list[AttemptRecord]]]:
        """Yield every job, or these in this order, with its attempts, in one pass and without holding them all."""
        columns = f"{JOBS.columns}, {ATTEMPTS.columns}"
        with_attempts = "LEFT JOIN attempts ON jobs.id = job_id"
        if ids is None:
            sql = f"SELECT {columns} FROM jobs {with_attempts} WHERE run_id = ? ORDER BY jobs.id, number"
            yield from group_attempts_by_job(self._database.rows(sql, self.id))
            return
        chosen = "json_each(?) AS chosen CROSS JOIN jobs ON jobs.id = chosen.value"
        sql = f"SELECT {columns} FROM {chosen} {with_attempts} ORDER BY chosen.key, number"
        for start in range(0, len(ids), _JOBS_SORTED_AT_ONCE):
            batch = json.dumps(ids[start : start + _JOBS_SORTED_AT_ONCE])
            yield from group_attempts_by_job(self._database.rows(sql, batch))

    def failed_attempts_by_cause(self) -> dict[str, int]:
        """Count the attempts that failed, by cause, the most frequent first.

        Those that mulligan stopped are left out.
        """
        failed = "budget NOT NULL OR refund NOT NULL"
        sql = f"SELECT cause, count(*) FROM {_FAILED} AND ({failed}) GROUP BY 1 ORDER BY 2 DESC, 1"
        return dict(self._database.rows(sql, self.id))

    def cost(self) -> float | None:
        """Return what the ended attempts have cost, or None if no pool has a price."""
        if not any(pool.price for pool in self.run().pools.values()):
            return None
        total: float | None = self._database.value(f"SELECT sum(cost) FROM {_OF_THE_RUN}", self.id)
        return total

    def last_launch(self, pool: str) -> float | None:
        """Return when an attempt was last launched in a pool."""
        at: float | None = self._database.value(f"SELECT max(created) FROM {_OF_THE_RUN} AND pool = ?", self.id, pool)
        return at

    def add_attempt(self, attempt: AttemptRecord) -> None:
        self._database.change(ATTEMPTS.insert, *ATTEMPTS.row(attempt))

    def save_attempt(self, attempt: AttemptRecord) -> None:
        self._database.change(ATTEMPTS.update, *ATTEMPTS.row(attempt))

    def forget_attempt(self, attempt: AttemptRecord) -> None:
        """Delete an attempt that was withdrawn before it started, so that its number is used again."""
        self._database.change("DELETE FROM attempts WHERE job_id = ? AND number = ?", attempt.job_id, attempt.number)

    def pending_hooks(self) -> list[HookRecord]:
        return self._hooks("run_id = ? AND ended IS NULL", self.id)

    def failed_hooks(self, job: JobRecord | None = None) -> list[HookRecord]:
        return self._hooks(f"{'job_id' if job else 'run_id'} = ? AND failure IS NOT NULL", job.id if job else self.id)

    def add_hook(self, hook: HookRecord) -> None:
        hook.id = self._database.change(HOOKS.insert, None, *HOOKS.row(hook)[1:])

    def save_hook(self, hook: HookRecord) -> None:
        self._database.change(HOOKS.update, *HOOKS.row(hook))

    def _jobs(self, condition: str, *parameters: object) -> Iterator[JobRecord]:
        sql = f"SELECT {JOBS.columns} FROM jobs WHERE run_id = ? {condition} ORDER BY id"
        return map(JOBS.record, self._database.rows(sql, self.id, *parameters))

    def _notable_jobs(self, condition: str) -> Iterator[JobRecord]:
        sql = f"SELECT {JOBS.columns} FROM {_NOTABLE_JOBS} AND {condition} ORDER BY id"
        return map(JOBS.record, self._database.rows(sql, self.id))

    def _hooks(self, condition: str, *parameters: object) -> list[HookRecord]:
        sql = f"SELECT {HOOKS.columns} FROM hooks WHERE {condition} ORDER BY id"
        return [HOOKS.record(row) for row in self._database.rows(sql, *parameters)]
