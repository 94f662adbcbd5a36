"""`mulligan logs`, which prints an attempt's output, or follows a job through its retries."""

import os
import time
from itertools import count

import click

from mulligan.backends.files import stdout_path_for
from mulligan.cli import options, terminal
from mulligan.cli.lookup import select_attempts, view_run
from mulligan.cli.options import complete_job_names
from mulligan.engine.probing import has_ended_unseen
from mulligan.ledger.lease import is_driven
from mulligan.ledger.records import AttemptRecord, JobRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.errors import InputError
from mulligan.model.states import ENDED, LIVE
from mulligan.model.text import plural

_POLL_INTERVAL = 0.2
_MAX_POLLS_BETWEEN_PROBES = 128
_RESET_COLOURS = b"\x1b[0m"


@click.command()
@click.argument("job", required=False, shell_complete=complete_job_names)
@click.option("--attempt", "number", type=options.BoundedInt(1), help="Which attempt. Default: the last.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing, through any retries, until the job ends.")
@click.option("-n", "--tail", type=options.BoundedInt(0), metavar="N", help="Start at the last N lines.")
@options.which_run
def logs(
    job: str | None, number: int | None, follow: bool, tail: int | None, run_name: str | None, state: str | None
) -> None:
    """Print an attempt's output.

    JOB is a job, a table or a glob, or a backend's id, which also chooses the attempt. A run of one job needs none.

    \b
    Examples:
      mulligan logs align/NA12878 --attempt 1
      mulligan logs index --follow --tail 20
      mulligan logs 4812337_7
    """
    with view_run(state, run_name, reads_logs=True) as (ledger, store):
        numbers = select_attempts(store, job or "*")
        records = list(map(store.job_by_id, numbers))
        if len(records) > 1 and (follow or job is None):
            raise InputError(f"Name one job: {terminal.join_names([record.name for record in records])}.")
        for record in records:
            chosen = number or numbers[record.id]
            if follow and not ledger.original:  # A copy's logs do not grow, and its attempts are not its own to probe.
                _follow_job(store, record, chosen, tail)
            elif len(records) == 1 or record.attempts >= (chosen or 1):
                _print_log(store, record, _require_attempt(store, record, chosen), follow=False, last_lines=tail)


def _require_attempt(store: RunStore, job: JobRecord, number: int | None) -> AttemptRecord:
    """Return the attempt with this number, or by default the last, or fail with the reason that there is none."""
    attempts = store.attempts(job)
    if not attempts:
        raise InputError(f'"{job.name}" has no log: it is {job.state}, and has not been started.')
    if number is None:
        return attempts[-1]
    if number > len(attempts):
        raise InputError(f'"{job.name}" has had only {plural(len(attempts), "attempt")}.')
    return attempts[number - 1]


def _follow_job(store: RunStore, job: JobRecord, only_number: int | None, last_lines: int | None) -> None:
    """Print logs as they grow: that of one attempt, or else those of the latest attempt and of every later one.

    `last_lines` applies only to a log that has already begun.
    """
    number = only_number or max(1, job.attempts)
    if not _wait_for_attempt(store, job, number):
        _require_attempt(store, job, number)
    while _wait_for_attempt(store, job, number):
        attempt = store.attempts(job)[number - 1]
        if not _print_log(store, job, attempt, follow=True, last_lines=last_lines if number <= job.attempts else None):
            continue  # It was withdrawn, and the next launch will have its number.
        if only_number:
            return
        number += 1


def _wait_for_attempt(store: RunStore, job: JobRecord, number: int) -> bool:
    """Wait while a controller may be about to launch this attempt, and return whether it exists."""
    while True:
        has_controller = is_driven(store, store.run())
        job = store.job_by_id(job.id)
        if job.attempts >= number:
            return True
        if job.state in ENDED or job.state in LIVE or not has_controller:
            return False
        time.sleep(_POLL_INTERVAL)


def _print_log(store: RunStore, job: JobRecord, attempt: AttemptRecord, follow: bool, last_lines: int | None) -> bool:
    """Print an attempt's output, until its end if `follow`. Return False if it was withdrawn before it started."""
    terminal.say(f'==> {job.name}, attempt {attempt.number}, in the run "{store.name}" <==')
    is_terminal = os.isatty(terminal.STDOUT)
    write = terminal.sanitized_writer(terminal.STDOUT) if is_terminal else terminal.raw_writer(terminal.STDOUT)
    log = store.layout.log(job, attempt)
    tails = [terminal.Tail(stdout_path_for(log), write), terminal.Tail(log, write)]
    if last_lines is not None:
        for tail in tails:
            tail.skip_to_last(last_lines)
    try:
        for poll in count():
            # The end is checked before the log is read, so that its last lines are not missed.
            current = next((other for other in store.attempts(job) if other.key == attempt.key), None)
            is_over = not follow or current is None or _has_ended(store, current, poll)
            for tail in tails:
                tail.drain()
            if is_over:
                break
            time.sleep(_POLL_INTERVAL)
    finally:
        if is_terminal:
            write(_RESET_COLOURS)
    return current is not None


def _has_ended(store: RunStore, attempt: AttemptRecord, poll: int) -> bool:
    """Return whether the ledger, or else the backend, says that an attempt has ended.

    Without a controller, only the backend knows. That may mean a call to a cluster's scheduler, so it is asked less
    and less often: at polls 0, 1, 2, 4, 8 and so on.
    """
    if attempt.ended:
        return True
    is_power_of_two = poll.bit_count() == 1
    is_probe_due = is_power_of_two or poll % _MAX_POLLS_BETWEEN_PROBES == 0
    return is_probe_due and has_ended_unseen(store, attempt)
