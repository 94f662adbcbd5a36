"""`mulligan cancel`."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Timer

import click

from mulligan.adoption.parked import cancel_parked
from mulligan.backends.slurm.commands import SlurmCommandError
from mulligan.cli import options, terminal
from mulligan.cli.foreground import reconcile_run
from mulligan.cli.lookup import choose_run, find_unfinished_run, open_ledger, require_nearby, select_jobs
from mulligan.cli.options import complete_job_names
from mulligan.engine import operations
from mulligan.engine.backend_set import stop_attempts
from mulligan.engine.plans import plan_of
from mulligan.ledger.lease import is_driven, suspended_controller
from mulligan.ledger.records import JobRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.errors import BusyError, InputError
from mulligan.model.jobs import Plan
from mulligan.model.states import LIVE, JobState, RunState, Stop
from mulligan.model.text import plural

_STOP_TIMEOUT = 30.0
_POLL_INTERVAL = 0.05
_EXPLAIN_AFTER = 2.0


@click.command()
@click.argument("jobs", nargs=-1, metavar="[JOB]...", shell_complete=complete_job_names)
@options.which_run
def cancel(jobs: tuple[str, ...], run_name: str | None, state: str | None) -> None:
    """Stop jobs, or the whole run.

    JOB is a job, a table, a glob or a backend's id. `mulligan retry` brings them back. The exit status is 1 if one may
    still be running.

    \b
    Examples:
      mulligan cancel
      mulligan cancel 'align/NA128*'
    """
    with open_ledger(state, run_name, make_room=True) as ledger:
        record = find_unfinished_run(ledger, run_name) or choose_run(ledger, run_name)
        if not (run_name or jobs):
            require_nearby(ledger, [record], "cancel", state)
        store = ledger.store_of(record)
        cancelled = _mark_as_cancelled(store, jobs)
        if not cancelled:
            if not _cancel_parked(store, jobs):
                _say_nothing_to_cancel(store, jobs)
            return
        were_live = {job.name for job in cancelled if job.state in LIVE}
        with _explaining_a_wait(f"Waiting for {terminal.join_names(sorted(were_live)) or 'the run'} to stop."):
            stopped_unrecorded = _wait_until_stopped(store)
        _cancel_parked(store, jobs)

        ids = {job.id for job in cancelled}
        cancelled = [job for job in store.jobs() if job.id in ids and job.state is not JobState.SUCCEEDED]
        if not cancelled:
            _say_nothing_to_cancel(store, jobs)
            return
        running = [job.name for job in cancelled if job.state in LIVE and job.id not in stopped_unrecorded]
        unconfirmed = [job.name for job in cancelled if job.name in were_live and _went_unanswered(store, job)]
        _report(store, cancelled, running, unconfirmed)
    if running or unconfirmed:
        raise SystemExit(1)


def _mark_as_cancelled(store: RunStore, patterns: tuple[str, ...]) -> list[JobRecord]:
    """Cancel the named jobs in the ledger, or the whole run if none is named, and return those that had not ended."""
    plan = _plan_if_unfinished(store)
    with _explaining_a_wait(_describe_wait_for_ledger(store)), store.transaction():
        if plan:
            operations.sync_plan(store, plan)
        if patterns:
            return operations.cancel_jobs(store, select_jobs(store, patterns), plan)
        return operations.cancel_run(store, plan)


def _cancel_parked(store: RunStore, patterns: tuple[str, ...]) -> bool:
    """Take jobs from sbatch that have given up out of Slurm's queue, and return whether there were any."""
    try:
        names = cancel_parked(store, {job.name for job in select_jobs(store, patterns)} if patterns else None)
    except SlurmCommandError as error:
        raise InputError(f"Jobs that gave up may still be held, since Slurm failed: {error.last_line}") from None
    if names:
        terminal.show(f"Took {plural(len(names), 'failed job')} out of Slurm's queue: {terminal.join_names(names)}")
    return bool(names)


def _say_nothing_to_cancel(store: RunStore, patterns: tuple[str, ...]) -> None:
    terminal.show(f'Nothing to cancel in "{store.name}": {"those jobs" if patterns else "its jobs"} had ended.')


def _report(store: RunStore, cancelled: list[JobRecord], running: list[str], unconfirmed: list[str]) -> None:
    """Say which jobs have stopped, which are still running, and which may be."""
    doubtful = {*running, *unconfirmed}
    if stopped := [job.name for job in cancelled if job.name not in doubtful]:
        terminal.show(f'Cancelled {plural(len(stopped), "job")} of "{store.name}": {terminal.join_names(stopped)}')
    if pid := suspended_controller(store):
        terminal.say(f"Its controller is suspended, and records this once it is resumed: kill -CONT {pid}")
    if running:
        terminal.say(f"Not stopped yet: {terminal.join_names(running)}. The order stands. To check, cancel again.")
    if unconfirmed:
        terminal.say(f"Their host did not answer, so these may still be running: {terminal.join_names(unconfirmed)}")


def _plan_if_unfinished(store: RunStore) -> Plan | None:
    with suppress(InputError):  # A broken file must not stand in the way of stopping its jobs.
        return plan_of(store) if store.run().state is RunState.RUNNING else None
    return None


def _describe_wait_for_ledger(store: RunStore) -> str:
    if pid := suspended_controller(store):
        return f"Waiting for the ledger, which a suspended controller holds. To resume that: kill -CONT {pid}"
    return "Waiting for the ledger, which another process holds."


@contextmanager
def _explaining_a_wait(message: str) -> Iterator[None]:
    """Say the message if the block is still running after a short while."""
    timer = Timer(_EXPLAIN_AFTER, terminal.say, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _wait_until_stopped(store: RunStore) -> set[int]:
    """Wait for the cancelled attempts to end. Return the ids of jobs that have stopped, but not yet in the ledger."""
    deadline = time.monotonic() + _STOP_TIMEOUT
    while time.monotonic() < deadline:
        if not is_driven(store, store.run()):
            with suppress(BusyError):
                reconcile_run(store)
                break
        elif not (stopping := [attempt for attempt in store.live_attempts() if attempt.stop is Stop.CANCEL]):
            break
        elif suspended_controller(store):
            return {attempt.job_id for attempt in stop_attempts(store, stopping, _STOP_TIMEOUT)}
        time.sleep(_POLL_INTERVAL)
    return set()


def _went_unanswered(store: RunStore, job: JobRecord) -> bool:
    """Return whether a job's attempt was a process on another host, and was written off without a report of its end."""
    if job.state in LIVE or not job.attempts:
        return False
    last = store.attempts(job)[-1]
    return last.backend == "local" and last.node not in (None, socket.gethostname()) and last.exit_code is None
