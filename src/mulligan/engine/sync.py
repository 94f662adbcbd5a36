"""Bringing the ledger into line with the jobs file as it is now."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from msgspec.structs import replace

from mulligan.engine.digests import NeedsDigests, command_digests
from mulligan.ledger.book import Book
from mulligan.ledger.records import JobRecord
from mulligan.model.jobs import Job, Plan
from mulligan.model.resources import DIMENSIONS
from mulligan.model.states import GAVE_UP, LIVE, JobState, Stop


def sync(book: Book, plan: Plan) -> list[JobRecord]:
    """Returns the record of each of the plan's jobs, in the plan's order."""
    known, needs = {record.name: record for record in book.jobs()}, NeedsDigests(plan)
    records, added, changed, edited_tables = [], [], [], set()
    digests = list(command_digests(plan))
    for job, digest in zip(plan.jobs, digests, strict=True):
        record, needs_digest = known.pop(job.name, None), needs.of(job)
        if record is None:
            record = JobRecord(0, book.id, job.name, job.table, digest, needs_digest, job.resources)
            added.append(record)
        elif not _is_settled(record, job, digest, needs_digest):
            before = replace(record)
            _apply_edits(book, record, job, digest, needs_digest)
            if record != before:
                changed.append(record)
            if record.digest != before.digest:
                edited_tables.add(job.table)
        records.append(record)
    for record in known.values():
        if not record.removed:
            record.removed = True
            _take_back_if_queued(book, record)
            changed.append(record)
    book.add_jobs(added)
    changed += release_held(records, edited_tables)
    book.save_jobs(changed)
    book.save_jobs(list(_newly_stale_or_fresh(plan, records, digests, needs)))
    return records


def release_held(records: Iterable[JobRecord], tables: Collection[str | None]) -> list[JobRecord]:
    """With fresh budgets, their failures no longer count against their table."""
    held = [it for it in records if it.state is JobState.HELD and it.table_name in tables] if tables else []
    for record in held:
        record.grant()
    return held


def mark_stale(book: Book, plan: Plan, records: Sequence[JobRecord]) -> None:
    book.save_jobs(list(_newly_stale_or_fresh(plan, records, command_digests(plan), NeedsDigests(plan))))


def _is_settled(record: JobRecord, job: Job, digest: int, needs_digest: int) -> bool:
    """As nearly all are."""
    is_same = record.digest == digest and record.needs_digest == needs_digest and record.requested == job.resources
    return is_same and record.table_name == job.table and not record.removed


def _apply_edits(book: Book, record: JobRecord, job: Job, digest: int, needs_digest: int) -> None:
    record.name, record.table_name, record.removed = job.name, job.table, False
    is_edited, is_resized = digest != record.digest, job.resources != record.requested
    if is_resized:
        for dimension in DIMENSIONS:
            if job.resources.get(dimension) != record.requested.get(dimension):
                record.grown = record.grown.having(dimension, None)
        record.requested = job.resources
    if is_edited or is_resized or needs_digest != record.needs_digest:
        _take_back_if_queued(book, record)
    fitted_nowhere = record.state is JobState.FAILED and record.note is not None
    if (record.state in GAVE_UP and is_edited) or (fitted_nowhere and is_resized):
        record.grant()
    if is_edited and record.state is JobState.WAITING:
        record.due = None  # The wait was for the old command.
    if record.state not in LIVE and record.state is not JobState.SUCCEEDED:
        record.digest, record.needs_digest = digest, needs_digest


def _take_back_if_queued(book: Book, record: JobRecord) -> None:
    if record.state is JobState.QUEUED:
        attempt = book.attempts(record)[-1]
        attempt.stop = attempt.stop or Stop.REVISE
        book.save_attempt(attempt)


def _newly_stale_or_fresh(
    plan: Plan, records: Sequence[JobRecord], digests: Iterable[int], needs: NeedsDigests
) -> Iterator[JobRecord]:
    last_success = {name: 0.0 for job in plan.jobs for name in job.needs + job.after_any}
    for record in records if last_success else ():
        for name in record.name, record.table_name:
            if name in last_success and record.state is JobState.SUCCEEDED:
                last_success[name] = max(last_success[name], record.ended or 0)
    for job, record, digest in zip(plan.jobs, records, digests, strict=True):
        if record.state is JobState.SUCCEEDED:
            reason = _staleness(job, record, digest, needs.of(job), last_success)
            if reason != record.stale:
                record.stale = reason
                yield record


def _staleness(job: Job, record: JobRecord, digest: int, needs: int, last_success: dict[str, float]) -> str | None:
    if digest != record.digest:
        return f"its command {'or row ' if job.table else ''}has changed"
    if needs != record.needs_digest:
        return "its dependencies have changed"
    for name in job.needs + job.after_any:
        if last_success[name] > (record.ended or 0):
            return f'"{name}" has run since'
    return None
