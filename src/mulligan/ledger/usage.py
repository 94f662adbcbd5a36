"""Reading what the jobs of a run were given and what they used, in the form that the policy's advice takes."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mulligan.ledger.database import Database
from mulligan.ledger.records import ATTEMPTS, JOBS, AttemptRecord, JobRecord, group_attempts_by_job
from mulligan.model.evidence import Cause, Refund
from mulligan.model.resources import NO_RESOURCES, Resources
from mulligan.model.states import JobState
from mulligan.policy.growth import DIMENSION
from mulligan.policy.in_place import size_needed
from mulligan.policy.needs import Run, with_headroom

# Samples can miss the peak of a shorter attempt. Other backends sample less often: Slurm does every 30 seconds.
_MIN_SECONDS_SAMPLED_LOCALLY = 10
_MIN_SECONDS_SAMPLED = 90
_FAR_BELOW_THE_LIMIT = 0.5

_SECONDS = "attempts.ended - started"
# Nearly all the rows of a large table have had one attempt at most, so SQLite adds up those that ran alike.
# Each kind is given by its request, its first job, its count and its largest use.
_KINDS = f"""SELECT coalesce(json_extract(requested, ?1), 0) AS request,
        min(id), count(*), max(peak_memory), max({_SECONDS})
    FROM jobs INDEXED BY jobs_by_run LEFT JOIN attempts ON job_id = id AND number = 1
    WHERE run_id = ?2 AND table_name = ?3 AND NOT removed
    GROUP BY request, json_extract(resources, ?1), CASE WHEN attempts > 1 OR attempts.grown NOT NULL THEN id END,
        state, pool, cause, fingerprint NOT NULL, lesson NOT NULL OR jobs.grown != '{{}}', is_sized_down,
        peak_memory > 0, started NOT NULL,
        ({_SECONDS} >= {_MIN_SECONDS_SAMPLED_LOCALLY}) + ({_SECONDS} >= {_MIN_SECONDS_SAMPLED}),
        CASE ?1 WHEN '$.time' THEN {_SECONDS} ELSE peak_memory END >= request"""
_HISTORIES = f"""SELECT {JOBS.columns}, {ATTEMPTS.columns} FROM jobs LEFT JOIN attempts ON job_id = id
    WHERE id IN (SELECT value FROM json_each(?)) ORDER BY id, number"""


class JobUsage(NamedTuple):
    """A job with its attempts. It stands for so many `jobs` that ran alike, and has the largest use among them."""

    job: JobRecord
    attempts: list[AttemptRecord]
    jobs: int = 1


class TableUsage:
    """TableUsage reads how a table's rows used one resource, without a record for each row of a large table."""

    def __init__(self, database: Database, run_id: int, table: str, dimension: str) -> None:
        self._database = database
        self._kinds: defaultdict[float, dict[int, Any]] = defaultdict(dict)
        for request, job_id, *totals in database.rows(_KINDS, f"$.{dimension}", run_id, table):
            self._kinds[request][job_id] = totals

    @property
    def has_one_request(self) -> bool:
        return len(self._kinds) == 1

    def rows_that_ask_for(self, amount: float) -> Iterator[JobUsage]:
        kinds = self._kinds.get(amount, {})
        for job, attempts in group_attempts_by_job(self._database.rows(_HISTORIES, json.dumps(list(kinds)))):
            count, peak, seconds = kinds[job.id]
            if count > 1 and seconds is not None and attempts and attempts[0].started:
                attempts[0].peak_memory = peak
                attempts[0].ended = attempts[0].started + seconds
            yield JobUsage(job, attempts, count)


def runs_of(job: JobRecord, attempts: Sequence[AttemptRecord], count: int = 1) -> list[Run]:
    """Describe a job's attempts to the policy, without those of an earlier version, which an edit may have mended."""
    started = [attempt for attempt in attempts if attempt.started]
    return [_as_run(job, attempt, count) for attempt in started if attempt.version == started[-1].version]


def _as_run(job: JobRecord, attempt: AttemptRecord, count: int) -> Run:
    """Describe an attempt that has started. Until it ends, only the limits that it has outgrown tell its use."""
    outgrown = NO_RESOURCES
    for growth in attempt.grown or ():
        for dimension in growth.after.exceeding(growth.before):
            outgrown = outgrown.with_amount(dimension, growth.before.get(dimension))
    seconds = max(0, attempt.ended - (attempt.started or 0)) if attempt.ended else outgrown.time or 0
    min_seconds = _MIN_SECONDS_SAMPLED_LOCALLY if attempt.backend == "local" else _MIN_SECONDS_SAMPLED
    has_succeeded = job.state is JobState.SUCCEEDED
    return Run(
        given=_without_precautions(attempt),
        seconds=seconds,
        succeeded=bool(attempt.ended) and attempt.cause is None,
        shortage=_shortage(attempt, seconds, has_succeeded),
        peak_memory=attempt.peak_memory or outgrown.memory or 0,
        is_well_sampled=bool(attempt.peak_memory) and seconds >= min_seconds,
        saved_progress=attempt.refund is Refund.PROGRESS,
        was_raised=attempt.lesson is not None or job.grown != NO_RESOURCES,
        count=count,
    )


def _without_precautions(attempt: AttemptRecord) -> Resources:
    """Return an attempt's size, less any memory that a success gained in place and never came near to using."""
    size = attempt.resources
    if attempt.cause or not (attempt.grown and attempt.peak_memory and size.memory):
        return size
    with_room = Resources(memory=min(size.memory, with_headroom("memory", attempt.peak_memory)))
    return size_needed(size, attempt.grown, attempt.peak_memory, None).at_least(with_room)


def _shortage(attempt: AttemptRecord, seconds: float, has_succeeded: bool) -> Cause | None:
    """Return what an attempt ran out of, unless it met a limit of the program's own, which no request would raise.

    Such a failure is read from the log, and so has a fingerprint, and it comes far below the attempt's limit. But so
    does one large allocation, which shows when more memory cures it.
    """
    if attempt.cause not in DIMENSION:
        return None
    limit = attempt.resources.get(DIMENSION[attempt.cause]) or 0
    used = seconds if attempt.cause is Cause.TIMEOUT else None
    if attempt.cause is Cause.MEMORY and not has_succeeded:
        used = attempt.peak_memory
    is_own_limit = attempt.fingerprint and used is not None and used < _FAR_BELOW_THE_LIMIT * limit
    return None if is_own_limit else attempt.cause
