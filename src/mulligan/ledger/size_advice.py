"""The advice on sizes for a run's jobs, as `why` and the report show it. `policy/advice.py` chooses the amounts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from math import ceil

from msgspec import Struct
from msgspec.structs import replace

from mulligan.ledger.records import AttemptRecord, JobRecord, RunRecord
from mulligan.ledger.run_store import RunStore
from mulligan.ledger.usage import JobUsage, runs_of
from mulligan.model.evidence import Cause
from mulligan.model.pools import Pool
from mulligan.model.resources import (
    HOUR,
    MIB,
    MINUTE,
    NO_RESOURCES,
    Resources,
    describe_amount,
    format_amount,
    parse_duration,
    parse_size,
)
from mulligan.model.states import JobState
from mulligan.policy.advice import KnownWork, SizeAdvice, advise_size, is_far_too_much
from mulligan.policy.growth import DIMENSION
from mulligan.policy.needs import Need, need_of, with_headroom
from mulligan.sbatch.sizes import size_option

_FOR_OUTLIERS = 'The other rows need no more, so take it from a column of the table, as in `{0}: "{{{0}}}"`.'
_NO_ROOM = "Raise the pool's `max`, or add a larger pool to its ladder."
_CHECK_RETRY = "Retries can find the rest, so lift any limit on them under `retry`."
_NO_ROOM_IN_PARTITION = "Name a partition that allows more."
_REPLACES_PER_CPU = "It is for each node, and takes the place of any `--mem-per-cpu`."

# Advice is for the rows of one table, or the one job, that ask for one amount of what this cause is the lack of.
GroupKey = tuple[str, Cause, float]


class Advice(Struct, frozen=True):
    """A change to the request of one job, or of the rows of a table that share that request."""

    size: SizeAdvice
    setting: str | None  # As a jobs file, a flag or sbatch would say it. There is none if no request would help.
    reason: str
    is_for_whole_table: bool  # Otherwise other rows ask for other amounts, or need no change.

    @property
    def too_little(self) -> str | None:
        """If the need is not known, the most that was too little, such as "80M" or "200G of disk"."""
        dimension, amount = self.size.dimension, self.size.more_than
        return None if amount is None else describe_amount(NO_RESOURCES.with_amount(dimension, amount), dimension)

    def __str__(self) -> str:
        if self.too_little is None:
            return f"Next time, ask for {self.setting}"
        guess = f". Try {self.setting}" if self.setting else ""
        return f"Next time, ask for more than {self.too_little}{guess}"


def advise_run(run: RunRecord, histories: Iterable[tuple[JobRecord, list[AttemptRecord]]]) -> dict[GroupKey, Advice]:
    """Return the advice for all of a run's jobs and tables. One figure would not suit rows whose requests differ."""
    tables: defaultdict[str, list[JobUsage]] = defaultdict(list)
    for job, attempts in histories:
        if not job.removed:
            tables[job.table_name or job.name].append(JobUsage(job, attempts))
    advice = {}
    for rows in tables.values():
        for cause in _causes_to_weigh(rows):
            groups: defaultdict[GroupKey, list[JobUsage]] = defaultdict(list)
            concerned = dict.fromkeys(group_key(row.job, cause) for row in rows if _may_concern(row, cause))
            for row in rows if concerned else ():
                groups[group_key(row.job, cause)].append(row)
            for key in concerned:
                if found := _advise(run, groups[key], cause, is_whole_table=len(groups) == 1):
                    advice[key] = found
    return advice


class SizeAdviser:
    """A SizeAdviser gives the advice for one job after another, and reads only what that takes, once."""

    def __init__(self, store: RunStore) -> None:
        self._store = store
        self._usage = cache(store.usage)
        self._advise_rows = cache(self._read_and_advise)

    def advice_for(self, job: JobRecord, attempts: list[AttemptRecord]) -> list[Advice]:
        """Return the advice that concerns a job. That of a row is drawn from all the rows of its table."""
        row = JobUsage(job, attempts)
        if job.table_name:
            keys = (group_key(job, cause) for cause in DIMENSION if _may_concern(row, cause))
            advice = {key: found for key in keys if (found := self._advise_rows(*key))}
        else:
            advice = advise_run(self._store.run(), [(job, attempts)])
        return [advice[key] for key in keys_that_concern(job, attempts, advice)]

    def _read_and_advise(self, table: str, cause: Cause, requested: float) -> Advice | None:
        usage = self._usage(table, DIMENSION[cause])
        return _advise(self._store.run(), list(usage.rows_that_ask_for(requested)), cause, usage.has_one_request)


def group_key(job: JobRecord, cause: Cause) -> GroupKey:
    return job.table_name or job.name, cause, job.requested.get(DIMENSION[cause]) or 0


def keys_that_concern(
    job: JobRecord, attempts: list[AttemptRecord], advice: Mapping[GroupKey, Advice]
) -> Iterator[GroupKey]:
    """Yield the keys of the advice to show with a job. Advice to raise is only for the rows that gave cause for it."""
    for cause in DIMENSION if advice and not job.removed else ():
        key = group_key(job, cause)
        if key not in advice:
            continue
        if advice[key].size.is_less or (not _ran_as_requested(job, attempts) and _need(job, attempts, cause)):
            yield key


def without_missed_peaks(job: JobRecord, attempts: list[AttemptRecord]) -> list[AttemptRecord]:
    """Return a job's attempts without the peaks of memory that the samples have missed, or may have.

    Those are the peaks within a size that was too little for the job, or that it was started above.
    """
    need = None if _ran_as_requested(job, attempts) else _need(job, attempts, Cause.MEMORY)
    if need is None:
        return attempts
    too_little = need.ran_out_at or job.requested.memory or 0
    return [each if (each.peak_memory or 0) >= too_little else replace(each, peak_memory=None) for each in attempts]


def _ran_as_requested(job: JobRecord, attempts: list[AttemptRecord]) -> bool:
    return all(each.resources == job.requested and each.cause is None for each in attempts)


def _need(job: JobRecord, attempts: list[AttemptRecord], cause: Cause) -> Need | None:
    runs = runs_of(job, attempts)
    return need_of(runs, cause, job.requested.get(DIMENSION[cause]) or 0) if runs else None


def _causes_to_weigh(rows: Sequence[JobUsage]) -> list[Cause]:
    """Return the shortages of the resources that any row asks for, and those that any has met."""
    requests = {row.job.requested for row in rows}
    met = {attempt.cause for row in rows for attempt in row.attempts}
    return [cause for cause, name in DIMENSION.items() if cause in met or any(each.get(name) for each in requests)]


def _may_concern(row: JobUsage, cause: Cause) -> bool:
    """Tell cheaply whether a job may have needed more than its request, or far less. Most jobs did neither."""
    job, attempts, _ = row
    dimension = DIMENSION[cause]
    requested = job.requested.get(dimension)
    if any(each.cause is cause or each.resources.get(dimension) != requested for each in attempts):
        return True
    if not (requested and attempts and job.state is JobState.SUCCEEDED):
        return False
    last = attempts[-1]
    used = (last.ended or 0) - (last.started or 0) if dimension == "time" else last.peak_memory or 0
    return is_far_too_much(dimension, requested, with_headroom(dimension, used))


def _advise(run: RunRecord, rows: Sequence[JobUsage], cause: Cause, is_whole_table: bool) -> Advice | None:
    """Ask the policy about rows that share a request."""
    jobs = [runs for row in rows if (runs := runs_of(*row))]
    if not jobs:
        return None
    dimension = DIMENSION[cause]
    requested = rows[0].job.requested.get(dimension) or 0
    unfinished = sum(row.jobs for row in rows if row.job.state is not JobState.SUCCEEDED)
    pools = [run.pools[name] for name in {each.pool for row in rows for each in row.attempts} if name in run.pools]
    for size in advise_size(jobs, _most_allowed(pools, dimension), KnownWork(dimension, requested, unfinished)):
        # `memory: auto` gives less by itself, so all rows can ask for enough for the largest.
        # With no request, it also finds enough for the rows that succeed.
        is_automatic = dimension == "memory" and any(each.is_sized_down for row in rows for each in row.attempts)
        key = f"--{dimension} " if run.source.resources.get(dimension) else f"{dimension}: "  # A flag overrides a file.
        if not is_automatic:
            return _put_in_words(size, rows, is_whole_table, key)
        if not size.is_less and (requested or size.more_than):
            prefix = key if run.source.has_auto_memory else f"{key}auto "
            return _put_in_words(replace(size, is_for_outliers=False), rows, is_whole_table, prefix)
    return None


def _most_allowed(pools: Sequence[Pool], dimension: str) -> Resources:
    """Return the most of a resource that any of these pools gives, unless one has no limit."""
    limits = [pool.max.get(dimension) or 0 for pool in pools]
    return NO_RESOURCES.with_amount(dimension, max(limits)) if limits and all(limits) else NO_RESOURCES


def _put_in_words(size: SizeAdvice, rows: Sequence[JobUsage], is_whole_table: bool, prefix: str) -> Advice:
    """Add the setting, which is `prefix` and the amount, and what else there is to do in the jobs file."""
    is_for_whole_table = is_whole_table and not size.is_for_outliers
    if any(attempt.backend == "sbatch" for row in rows for attempt in row.attempts):
        return _put_for_sbatch(size, is_for_whole_table)
    if size.amount is None:
        return Advice(size, None, f"{size.reason} {_NO_ROOM}", is_for_whole_table)
    setting = prefix + _exactly(size.dimension, size.amount)
    sentences = [size.reason]
    if size.more_than is not None and any(row.job.state is JobState.FAILED for row in rows):
        sentences.append(_CHECK_RETRY)
    if size.is_for_outliers and is_whole_table:
        sentences.append(_FOR_OUTLIERS.format(size.dimension))
    return Advice(size, setting, " ".join(sentences), is_for_whole_table)


def _put_for_sbatch(size: SizeAdvice, is_for_whole_table: bool) -> Advice:
    """Add the option for jobs that sbatch submitted, since those have no jobs file."""
    if size.amount is None:
        return Advice(size, None, f"{size.reason} {_NO_ROOM_IN_PARTITION}", is_for_whole_table)
    reason = f"{size.reason} {_REPLACES_PER_CPU}" if size.dimension == "memory" else size.reason
    return Advice(size, size_option(size.dimension, size.amount), reason, is_for_whole_table)


def _exactly(dimension: str, amount: int) -> str:
    """Write an amount so that it is read back as no less. The usual form rounds 1050M down to 1G."""
    usual = format_amount(dimension, amount)
    if (parse_duration if dimension == "time" else parse_size)(usual) == amount:
        return usual
    if dimension != "time":
        return f"{ceil(amount / MIB)}M"
    return f"{amount // HOUR}h{ceil(amount % HOUR / MINUTE)}m"
