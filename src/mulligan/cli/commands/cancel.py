import time
from contextlib import suppress

import click

from mulligan.cli import options, terminal
from mulligan.cli.completing import job_names
from mulligan.cli.driving import settle
from mulligan.cli.finding import choose_run, only_unfinished, open_ledger, select_jobs
from mulligan.engine import orders
from mulligan.engine.runs import plan_of
from mulligan.ledger.book import Book
from mulligan.ledger.lease import is_driven
from mulligan.model.errors import BusyError, InputError
from mulligan.model.jobs import Plan
from mulligan.model.states import JobState, RunState, Stop
from mulligan.model.text import plural

_PATIENCE = 30.0


@click.command()
@click.argument("jobs", nargs=-1, metavar="[JOB]...", shell_complete=job_names)
@options.which_run
def cancel(jobs: tuple[str, ...], run_name: str | None, state: str | None) -> None:
    """Stop jobs, or the whole run.

    JOB is a job, a table or a glob. `mulligan retry` brings them back.

    \b
    Examples:
      mulligan cancel
      mulligan cancel 'align/NA128*'
    """
    with open_ledger(state, run_name, make_room=True) as ledger:
        book = ledger.book(only_unfinished(ledger, run_name) or choose_run(ledger, run_name))
        plan = _plan_if_unfinished(book)
        with book.transaction():
            if plan:
                orders.catch_up(book, plan)
            stopped = orders.cancel(book, select_jobs(book, jobs), plan) if jobs else orders.cancel_run(book, plan)
        if stopped:
            _see_it_through(book)
        names = {job.name for job in stopped}
        cancelled = [job.name for job in book.jobs() if job.name in names and job.state is not JobState.SUCCEEDED]
        if cancelled:
            terminal.show(f'Cancelled {plural(len(cancelled), "job")} of "{book.name}": {terminal.some(cancelled)}')
        else:
            terminal.show(f'Nothing to cancel in "{book.name}": {"those jobs" if jobs else "its jobs"} had ended.')
        if stopping := _stopping(book):
            terminal.say(f"{plural(stopping, 'attempt is', 'attempts are')} still stopping.")


def _plan_if_unfinished(book: Book) -> Plan | None:
    with suppress(InputError):  # A broken file must not stand in the way of stopping its jobs.
        return plan_of(book) if book.run().state is RunState.RUNNING else None
    return None


def _see_it_through(book: Book) -> None:
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        if not is_driven(book, book.run()):
            with suppress(BusyError):
                settle(book)
                return
        elif not _stopping(book):
            return
        time.sleep(0.05)


def _stopping(book: Book) -> int:
    return sum(attempt.stop is Stop.CANCEL for attempt in book.live_attempts())
