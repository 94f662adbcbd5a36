"""Bringing the ledger's jobs into line with the plan: adding new ones, marking removed ones, and applying edits."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from mulligan.engine.digests import NeedsDigests, command_digests
from mulligan.ledger.records import JobRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.jobs import Job, JobSpec, Plan
from mulligan.model.resources import DIMENSIONS
from mulligan.model.states import GAVE_UP, LIVE, JobState, Stop
from mulligan.model.text import public_name
from mulligan.policy.growth import DIMENSION


class SyncResult(Struct, frozen=True):
    """The ledger's jobs, once they have been brought into line with a plan."""

    records: list[JobRecord]  # Of the plan's jobs, in the plan's order.
    digests: list[int]  # Of their commands as they are now.
    removed: list[JobRecord]
    returned: set[int]  # The ids of those that were removed, and are in the plan again.


def sync_jobs(store: RunStore, plan: Plan) -> SyncResult:
    """Add, remove and edit the ledger's jobs. Whether one that succeeded is now stale is for `staleness` to say."""
    unmatched = {record.name: record for record in store.jobs()}
    digests = list(command_digests(plan))
    needs = NeedsDigests(plan)
    _mask_names(store, plan, unmatched)
    _follow_renames(store, plan, unmatched, digests)
    were_removed = {record.id for record in unmatched.values() if record.removed}

    records = []
    added = []
    changed = []
    edited_tables = set()
    for job, digest in zip(plan.jobs, digests, strict=True):
        record = unmatched.pop(job.name, None)
        needs_digest = needs.of(job)
        if record is None:
            record = JobRecord(0, store.id, job.name, job.table, digest, needs_digest, job.resources)
            added.append(record)
        elif not _matches(record, job, digest, needs_digest):
            before = replace(record)
            _apply_edits(store, record, job, digest, needs_digest)
            if record != before:
                changed.append(record)
            if record.digest != before.digest or record.state is not before.state:
                edited_tables.add(job.table)
        records.append(record)

    removed = list(unmatched.values())
    for record in removed:
        if not record.removed:
            record.removed = True
            withdraw_if_queued(store, record)
            changed.append(record)
    store.add_jobs(added)
    store.save_jobs(changed + release_held(records, edited_tables))
    return SyncResult(records, digests, removed, returned=were_removed - {record.id for record in removed})


def release_held(records: Iterable[JobRecord], tables: Collection[str | None]) -> list[JobRecord]:
    """Give the held rows of these tables fresh budgets, so that their failures no longer count, and return them."""
    if not tables:
        return []
    held = [record for record in records if record.state is JobState.HELD and record.table_name in tables]
    for record in held:
        record.reset_budgets()
    return held


def withdraw_if_queued(store: RunStore, record: JobRecord) -> None:
    """Mark a queued job's attempt to be withdrawn.

    The controller asks its backend for that when it next loads the run.
    """
    if record.state is JobState.QUEUED:
        attempt = store.attempts(record)[-1]
        attempt.stop = attempt.stop or Stop.REVISE
        store.save_attempt(attempt)


def _matches(record: JobRecord, job: Job, digest: int, needs_digest: int) -> bool:
    """Return whether a record is already what the plan has for its job, as nearly every one is."""
    is_same = record.digest == digest and record.needs_digest == needs_digest and record.requested == job.resources
    return is_same and record.table_name == job.table and not record.removed


def _apply_edits(store: RunStore, record: JobRecord, job: Job, digest: int, needs_digest: int) -> None:
    """Update a job's record after an edit, and give it fresh budgets if the edit may cure why it gave up.

    A job that is live or has succeeded keeps the digests of what it really ran, so that it is later found to be stale.
    """
    record.name = job.name
    record.table_name = job.table
    record.removed = False
    is_edited = digest != record.digest
    is_resized = job.resources != record.requested
    for dimension in DIMENSIONS:
        if job.resources.get(dimension) != record.requested.get(dimension):
            record.grown = record.grown.with_amount(dimension, None)
    record.requested = job.resources
    if is_edited or is_resized or needs_digest != record.needs_digest:
        withdraw_if_queued(store, record)
    may_now_fit = is_resized and (record.could_not_launch or _is_given_what_it_lacked(store, record, job))
    if (record.state in GAVE_UP and is_edited) or may_now_fit:
        record.reset_budgets()
    if record.state in LIVE or record.state is JobState.SUCCEEDED:
        return
    if is_edited:
        record.starts_afresh = True
    if is_edited and record.state is JobState.WAITING:
        record.due = None  # The wait was for the old command.
    record.digest = digest
    record.needs_digest = needs_digest


def _is_given_what_it_lacked(store: RunStore, record: JobRecord, job: Job) -> bool:
    """Return whether a job gave up for lack of a resource, and now asks for more of it than its last attempt had."""
    if record.state is not JobState.FAILED or not (record.attempts and job.spec.reruns):
        return False
    last = store.attempts(record)[-1]
    dimension = DIMENSION.get(last.cause) if last.cause else None
    return bool(dimension and (job.resources.get(dimension) or 0) > (last.resources.get(dimension) or 0))


def _mask_names(store: RunStore, plan: Plan, known: dict[str, JobRecord]) -> None:
    """Rename the rows whose names hold a secret, as they may in format 1, so that they do not run again."""
    if not known:
        return
    for name in known.keys() - {job.name for job in plan.jobs}:
        masked = public_name(name)
        if masked not in known:
            known[masked] = known.pop(name)
            store.rename_job(known[masked], masked)


def _follow_renames(store: RunStore, plan: Plan, known: dict[str, JobRecord], digests: Sequence[int]) -> None:
    """Give a live job its new name, so that the same command does not start again beside it."""
    live = [record for record in known.values() if record.state in LIVE]
    if not live:
        return
    planned = {job.name for job in plan.jobs}
    missing_by_digest = defaultdict(list)
    for record in live:
        if record.name not in planned:
            missing_by_digest[record.digest].append(record)
    for job, digest in zip(plan.jobs, digests, strict=True):
        if missing_by_digest.get(digest) and job.name not in known and not _uses_its_name(job.spec):
            record = known.pop(missing_by_digest[digest].pop(0).name)
            store.rename_job(record, job.name)
            known[job.name] = record


def _uses_its_name(spec: JobSpec) -> bool:
    """Return whether a job's name is part of what it runs, so that under another name it is other work."""
    written = repr((spec.command, spec.env, spec.workdir, spec.outputs, spec.staging))
    return "MULLIGAN_JOB" in written or "mulligan.job" in written
