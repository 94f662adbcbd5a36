"""Cancelling and retrying jobs, from outside a run's controller.

Each operation is only a change to the ledger, and raises the run's revision. A live controller then loads the run
again, and otherwise the next controller finds it so.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable

from mulligan import policy
from mulligan.backends.registry import keeps_jobs
from mulligan.engine.digests import OUTDATED, command_digest
from mulligan.engine.plans import full_plan
from mulligan.engine.results import tables
from mulligan.engine.results.outputs import Outputs
from mulligan.engine.results.staleness import CheckMode
from mulligan.engine.results.tracker import ResultTracker
from mulligan.engine.sync import release_held, sync_jobs
from mulligan.ledger.lease import busy_error, is_driven
from mulligan.ledger.records import CANCELLED_BY_OWNER, JobRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.decisions import History
from mulligan.model.errors import InputError
from mulligan.model.jobs import Plan
from mulligan.model.pools import Step
from mulligan.model.resources import Resources
from mulligan.model.states import FINAL, LIVE, JobState, RunState, Stop
from mulligan.model.text import did_you_mean, plural


def sync_plan(store: RunStore, plan: Plan) -> tuple[Plan, list[JobRecord]]:
    """Take the jobs file's edits into the ledger, and return the run's whole plan with the records of its jobs.

    This comes before an operation, so that no edit which was made before it can later pass for one made since.
    """
    run = store.run()
    run.revision += 1
    store.bump_plan_version(run)
    store.save_run(run)
    plan = full_plan(store, plan)
    tables.save_rows(store, plan)
    return plan, sync_jobs(store, plan).records


def cancel_run(store: RunStore, plan: Plan | None = None) -> list[JobRecord]:
    """Cancel every job that has not ended, and return those.

    Blocked jobs stay so, to go on saying what blocked them, unless they are waiting in a backend's queue.
    """
    with store.transaction():
        are_kept = any(keeps_jobs(pool.backend) for pool in store.run().pools.values())
        jobs = cancel_jobs(store, [job for job in store.jobs() if are_kept or job.state is not JobState.BLOCKED], plan)
        run = store.run()
        awaits_jobs = run.source.accepts_jobs and run.state is RunState.RUNNING
        run.cancelled = run.cancelled or bool(jobs) or awaits_jobs
        store.save_run(run)
    return jobs


def cancel_jobs(store: RunStore, jobs: Iterable[JobRecord], plan: Plan | None) -> list[JobRecord]:
    """Cancel those of these jobs that have not ended, and return them. Call it in the transaction that read them.

    A live job is only marked, and is cancelled once a controller has seen its attempt end.
    """
    unfinished = [job for job in jobs if job.state in LIVE or not (job.state in FINAL or store.has_left_plan(job))]
    live = [job for job in unfinished if job.state in LIVE]
    for job in unfinished:
        if job.state in LIVE:
            attempt = store.attempts(job)[-1]
            attempt.stop = Stop.CANCEL
            store.save_attempt(attempt)
        else:
            job.end(JobState.CANCELLED, time.time(), CANCELLED_BY_OWNER)
    if plan:
        _absorb_earlier_edits(live, full_plan(store, plan))
    store.save_jobs(unfinished)
    run = store.run()
    run.revision += 1
    store.save_run(run)
    return unfinished


def supersede(store: RunStore) -> None:
    """Close a run for good, to make way for a fresh one."""
    require_idle(store, "start afresh")
    if store.run().state is RunState.RUNNING:
        cancel_run(store)
        run = store.run()
        run.state = RunState.CANCELLED
        run.ended = time.time()
        store.save_run(run)
        store.layout.remove_private_environment()


def require_idle(store: RunStore, purpose: str) -> None:
    """Raise an error if a run has a controller or a live attempt. `purpose` says what it is then too soon to do."""
    run = store.run()
    if is_driven(store, run):
        raise busy_error(store, run)
    if live := len(store.live_attempts()):
        raise InputError(
            f'"{store.name}" has {plural(live, "live attempt")}, so it is too soon to {purpose}. '
            f"Wait, or first: {store.command('cancel')}"
        )


def find_stale_jobs(store: RunStore, plan: Plan) -> list[JobRecord]:
    """Return the jobs that have succeeded and are now stale, without making any of them run again."""
    plan, _ = sync_plan(store, plan)
    results = ResultTracker(store, plan, Outputs(store, plan.directory), CheckMode.MARK_ONLY)
    return [node.record for node in results.nodes if node.record.stale and node.record.state is JobState.SUCCEEDED]


def retry_jobs(
    store: RunStore, plan: Plan, names: Collection[str], size: Resources, pool: str | None, force: bool
) -> list[JobRecord]:
    """Give jobs fresh budgets, and return all that got them. Call it in a transaction.

    They start from `size`, and in `pool` if one is given. With `force`, their dependants run again too.
    """
    if pool is not None and pool not in plan.pools:
        raise InputError(
            f'There is no pool "{pool}". The pools are {", ".join(plan.pools)}.' + did_you_mean(pool, plan.pools)
        )
    plan, synced = sync_plan(store, plan)
    _require_a_fit(plan, names, size, pool)
    records = {record.name: record for record in synced}
    chosen = [records[name] for name in names if name in records]
    dependants = [records[name] for name in _dependants_of(plan, names)] if force else []
    for job in chosen + dependants:
        if job.state in LIVE:
            raise InputError(f'"{job.name}" is {job.state}. Wait for it, or stop that job with `mulligan cancel`.')
    retried = chosen + [job for job in dependants if job.state in FINAL]
    for job in retried:
        job.reset_budgets()
        job.loops = 0
        job.starts_afresh |= force  # One that resumed from the end of its last success would do nothing.
    for job in chosen:
        job.grown = job.grown.overlaid(size)
        job.pinned_pool = pool
    retried += release_held(synced, {job.table_name for job in chosen if job.table_name})
    store.save_jobs(retried)
    if retried:
        run = store.run()
        run.state = RunState.RUNNING
        run.ended = None
        run.cancelled = False
        store.save_run(run)
    return retried


def _absorb_earlier_edits(live: list[JobRecord], plan: Plan) -> None:
    """Record the edits that were made under live jobs before their cancel, since only a later edit may revive one.

    A job that succeeds after all has still not run its edit, so it is marked as stale through its dependencies.
    """
    by_name = {record.name: record for record in live}
    for job in plan.jobs:
        record = by_name.get(job.name)
        if record and record.digest != command_digest(job):
            record.digest = command_digest(job)
            record.needs_digest = OUTDATED


def _require_a_fit(plan: Plan, names: Collection[str], size: Resources, pool: str | None) -> None:
    """Refuse a retry at a size, or in a pool, that no step could take. One row stands for each table."""
    wanted = set(names)
    for job in {job.spec.name: job for job in plan.jobs if job.name in wanted}.values():
        ladder = (Step(plan.pools[pool]),) if pool else job.spec.ladder
        retry_policy = policy.RetryPolicy.of(ladder, job.spec.retry)
        history = History(job.resources.overlaid(size))
        if policy.place(retry_policy, history, now=0) is None:
            reason = policy.explain_no_fit(retry_policy, history)
            raise InputError(f'"{job.name}" cannot be retried so: {reason}. Ask for less.')


def _dependants_of(plan: Plan, names: Collection[str]) -> list[str]:
    """Return the jobs that depend on these, directly or not, but not these themselves."""
    waiting_for = defaultdict(list)
    for job in plan.jobs:
        for name in job.needs + job.after_any:
            waiting_for[name].append(job)
    seen = set(names)
    reached = [job for job in plan.jobs if job.name in seen]
    first_dependant = len(reached)
    for job in reached:  # It grows as it is walked.
        for dependant in waiting_for.pop(job.name, []) + waiting_for.pop(job.spec.name, []):
            if dependant.name not in seen:
                seen.add(dependant.name)
                reached.append(dependant)
    return [job.name for job in reached[first_dependant:]]
