"""Reading what the last few runs of the same source have shown about the sizes of their jobs."""

import json
from collections.abc import Collection, Iterator

from mulligan.ledger.database import Database
from mulligan.ledger.records import ATTEMPTS, JOBS, AttemptRecord, JobRecord, group_attempts_by_job

_JobWithAttempts = tuple[JobRecord, list[AttemptRecord]]

_MAX_JOBS = 20_000  # Each controller reads them again.
_RAN_SHORT = """cause IN ('memory', 'gpu_memory', 'disk', 'timeout')
    OR peak_memory > json_extract(requested, '$.memory')
    OR attempts.ended - started > json_extract(requested, '$.time')"""


class EarlierRuns:
    """EarlierRuns gives jobs of the `count` runs of a source that came last, other than the present one."""

    def __init__(self, database: Database, run_id: int, count: int) -> None:
        self._database = database
        sql = """SELECT id FROM runs WHERE id != ? AND identity = (SELECT identity FROM runs WHERE id = ?)
                 ORDER BY id DESC LIMIT ?"""
        self._run_ids = json.dumps([found for (found,) in database.rows(sql, run_id, run_id, count)])

    def jobs_that_ran_short(self) -> Iterator[_JobWithAttempts]:
        """Yield the jobs that ran out of something, or that used more than they asked for, oldest first."""
        return self._with_attempts(
            f"""SELECT DISTINCT id FROM jobs INDEXED BY jobs_by_run CROSS JOIN attempts ON id = job_id
                WHERE run_id IN (SELECT value FROM json_each(?)) AND ({_RAN_SHORT}) ORDER BY id DESC LIMIT ?""",
            _MAX_JOBS,
        )

    def latest_jobs(self, names: Collection[str], count: int) -> Iterator[_JobWithAttempts]:
        """Yield the last `count` jobs that had attempts, of each table or job with one of these names, oldest first."""
        return self._with_attempts(
            """SELECT id FROM (
                   SELECT id, row_number() OVER (PARTITION BY coalesce(table_name, name) ORDER BY id DESC) AS age
                   FROM jobs WHERE run_id IN (SELECT value FROM json_each(?)) AND attempts
                   AND coalesce(table_name, name) IN (SELECT value FROM json_each(?))
               ) WHERE age <= ?""",
            json.dumps(list(names)),
            count,
        )

    def _with_attempts(self, job_ids: str, *parameters: object) -> Iterator[_JobWithAttempts]:
        """Yield the jobs that a query selects, with the attempts that ran. Its first parameter is the runs' ids."""
        rows = self._database.rows(
            f"""SELECT {JOBS.columns}, {ATTEMPTS.columns} FROM jobs CROSS JOIN attempts ON jobs.id = job_id
                WHERE jobs.id IN ({job_ids}) AND started AND attempts.ended ORDER BY jobs.id, number""",
            self._run_ids,
            *parameters,
        )
        yield from group_attempts_by_job(rows)
