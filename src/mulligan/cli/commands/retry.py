"""`mulligan retry`."""

import shlex
from contextlib import suppress

import click
from msgspec.structs import replace

from mulligan.adoption.intake import submissions_of
from mulligan.cli import options, terminal
from mulligan.cli.background import detach
from mulligan.cli.foreground import COMMAND_LINE, RunOptions, drive_jobs
from mulligan.cli.hints import Hints, flags_of
from mulligan.cli.lookup import choose_run_to_retry, open_ledger, require_nearby, select_jobs
from mulligan.cli.options import complete_job_names
from mulligan.cli.single.run_command import drive_command
from mulligan.cli.single.stdin import recorded_input
from mulligan.cli.views import status
from mulligan.engine import bundle_snapshots, operations, runs
from mulligan.engine.open_run import OpenRun
from mulligan.engine.plans import full_plan, plan_from
from mulligan.engine.variables import Variables, environment_digest
from mulligan.ledger.documents import failure_of
from mulligan.ledger.lease import is_driven, suspended_controller
from mulligan.ledger.ledger import Ledger
from mulligan.ledger.records import JobRecord, source_of
from mulligan.ledger.run_store import RunStore
from mulligan.model.errors import BusyError, InputError
from mulligan.model.evidence import Cause
from mulligan.model.jobs import Plan
from mulligan.model.resources import Resources
from mulligan.model.states import RETRIABLE, JobState
from mulligan.model.text import plural


@click.command()
@click.argument("jobs", nargs=-1, metavar="[JOB]...", shell_complete=complete_job_names)
@click.option(
    "--cause",
    "causes",
    multiple=True,
    type=click.Choice([cause.value for cause in Cause]),
    metavar="CAUSE",
    help="Only jobs whose last failure had this cause. May be repeated.",
)
@click.option("--memory", type=options.SIZE, help="Start from this much memory.")
@click.option("--time", type=options.TIME_LIMIT, help="Start from this time limit.")
@click.option("--pool", metavar="POOL", help="Use this pool instead of the ladder.")
@click.option("--force", is_flag=True, help="Run JOB and its dependants even if they succeeded. No JOB: the stale.")
@options.controller
@options.which_run
def retry(
    jobs: tuple[str, ...],
    causes: tuple[str, ...],
    memory: int | None,
    time: float | None,
    pool: str | None,
    force: bool,
    slots: int | None,
    run_name: str | None,
    state: str | None,
    **run_flags: bool,
) -> None:
    """Give jobs that gave up fresh budgets, and go on.

    JOB is a job, a table, a glob or a backend's id. The default is all that failed, were cancelled or are held.
    The file is read again, a bundle gets a new snapshot, and their dependants are unblocked.

    \b
    Examples:
      mulligan retry
      mulligan retry --cause memory --memory 64G
      mulligan retry --force index
    """
    run_options = RunOptions(**run_flags)
    with open_ledger(state, run_name) as ledger:
        record = choose_run_to_retry(ledger, run_name, jobs, force)
        if not (run_name or jobs):
            require_nearby(ledger, [record], "retry", state)
        store = ledger.store_of(record)
        source = source_of(record, ledger.directory)
        plan = full_plan(store, plan_from(source))
        if not is_driven(store, record):  # A live controller launches with its own variables.
            runs.require_variables(store, Variables(plan))
        stdin = recorded_input(store) if source.is_single_command else None
        if stdin and run_name != f"id:{record.id}":
            _require_the_same_environment(store)

        _reset_budgets(store, plan, jobs, causes, Resources(memory=memory, time=time), pool, force)
        if source.file and (flags := flags_of(replace(source, name=None, params={}))):
            terminal.say(f"These flags of its last `run` still override the file: {shlex.join(flags)}")

        lease = None
        if not is_driven(store, store.run()):
            with suppress(BusyError):
                lease = runs.continue_run(store, source, plan, slots, terminal.say)
        if lease is None:
            _hand_over_to_controller(ledger, store, run_options)
            return
        run = OpenRun(ledger, store, lease, plan, COMMAND_LINE)
        if run_options.detach:
            raise SystemExit(detach(run, run_options))
        raise SystemExit(drive_command(run, stdin, run_options) if stdin else drive_jobs(run, run_options))


def _reset_budgets(
    store: RunStore,
    plan: Plan,
    patterns: tuple[str, ...],
    causes: tuple[str, ...],
    size: Resources,
    pool: str | None,
    force: bool,
) -> None:
    """Take a new snapshot of the code, give the chosen jobs fresh budgets, and say which they are."""
    archives = bundle_snapshots.take_snapshots(store, plan)
    with store.transaction():
        # A job may be stale only in the new snapshot. Named jobs may be refused, and then nothing changes.
        bundle_snapshots.bundle_store(store).pin({} if patterns else archives)
        names = [job.name for job in _choose(store, plan, patterns, force) if _has_cause(store, job, causes)]
        retried = operations.retry_jobs(store, plan, names, size, pool, force)
        bundle_snapshots.bundle_store(store).pin(archives)
    bundle_snapshots.ensure_snapshots(store, plan)
    terminal.say(_announcement(store, retried, causes, force))
    if archives:
        terminal.say("Attempts from now on get a new snapshot of the code.")
    submissions = submissions_of(store, {job.name for job in retried})
    for script in sorted({path for submission in submissions if (path := submission.edited_script())}):
        terminal.say(
            f"{script} has been edited, but a retry runs it as it was submitted. For the edit, submit it again."
        )


def _hand_over_to_controller(ledger: Ledger, store: RunStore, run_options: RunOptions) -> None:
    """Say that the run's live controller will launch the retries."""
    terminal.say(f"Its controller takes it from here. To follow it: {Hints(ledger, store).command('status --watch')}")
    if pid := suspended_controller(store):
        terminal.say(f"That controller is suspended, so nothing starts until it is resumed: kill -CONT {pid}")
    if run_options.as_json:
        status.show_json(store)


def _require_the_same_environment(store: RunStore) -> None:
    """Refuse to rerun `SAMPLE=a ./tool` without its `SAMPLE`. Only a digest of the variables was recorded."""
    if f"{environment_digest():x}" not in store.run().identity.split():
        raise InputError(
            f'"{store.name}" was started with other environment variables than are set now. '
            f"Run its command line again, or use the present ones with: {store.command('retry')}"
        )


def _choose(store: RunStore, plan: Plan, patterns: tuple[str, ...], force: bool) -> list[JobRecord]:
    """Return the jobs to retry: those named, or else all that gave up, or with `force` all that are stale."""
    if not patterns:
        return operations.find_stale_jobs(store, plan) if force else list(store.jobs_in(RETRIABLE))
    named = select_jobs(store, patterns)
    if left_out := [job.name for job in named if job.name in plan.left_out]:
        raise InputError(f'The last `run` had an --only that leaves out "{left_out[0]}". Run it again without that.')
    current = {job.name for job in plan.jobs}
    eligible = [
        job for job in named if job.name in current and (force or job.state in RETRIABLE or _is_backing_off(job))
    ]
    if not eligible:
        raise InputError(_refusal(named[0], named[0].name in current))
    return eligible


def _is_backing_off(job: JobRecord) -> bool:
    return job.state is JobState.WAITING and job.attempts > job.granted_after


def _refusal(job: JobRecord, is_current: bool) -> str:
    """Say why a job that was named cannot be retried."""
    if not is_current:
        return f'"{job.name}" is no longer in the jobs file.'
    if job.state is JobState.SUCCEEDED:
        return f'"{job.name}" succeeded. To run it and its dependants again, add --force.'
    if job.state is JobState.BLOCKED:
        return f'"{job.name}" is blocked: {job.note}. Retry that one.'
    return f'"{job.name}" is {job.state}, and has not given up.'


def _has_cause(store: RunStore, job: JobRecord, causes: tuple[str, ...]) -> bool:
    """Return whether a job gave up for one of these causes. Without any, every job counts."""
    if not causes:
        return True
    if job.state is JobState.FAILED:
        return failure_of(job, store.attempts(job)).cause in causes
    return job.state is JobState.CANCELLED and Cause.CANCELLED in causes


def _announcement(store: RunStore, retried: list[JobRecord], causes: tuple[str, ...], force: bool) -> str:
    if retried:
        names = terminal.join_names([job.name for job in retried])
        return f'Retrying {plural(len(retried), "job")} of "{store.name}": {names}'
    if causes:
        return f'No job of "{store.name}" has given up for {" or ".join(causes)}.'
    if force:
        return f'No job of "{store.name}" is stale. To run one again from the start, name it.'
    return f'No job of "{store.name}" has given up.'
