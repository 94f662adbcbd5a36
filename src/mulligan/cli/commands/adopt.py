"""`mulligan adopt`, which looks after jobs that other code has submitted to Slurm.

With the hidden `--lock-fd`, it is the detached controller that `mulligan sbatch` starts.
"""

import os
import signal
from functools import partial
from math import inf
from typing import NoReturn

import click

from mulligan import detached
from mulligan.adoption.inbox import expire_submissions
from mulligan.adoption.intake import Intake
from mulligan.adoption.selection import Selection
from mulligan.adoption.serving import Server, ServerObserver
from mulligan.backends.slurm.commands import SlurmCommandError
from mulligan.cli import options, terminal
from mulligan.cli.foreground import COMMAND_LINE, exit_status_of, refuse_detach_with_once
from mulligan.cli.hints import Hints
from mulligan.cli.sbatch import main as submit
from mulligan.cli.views import summary
from mulligan.cli.views.progress import LineProgress, MessagesOnly
from mulligan.engine.open_run import RunInterrupted
from mulligan.ledger.directory import STATE_DIRECTORY
from mulligan.model.errors import InputError
from mulligan.model.text import plural
from mulligan.sbatch import controller_lock
from mulligan.sbatch.options import RUN_NAME, read_options

_LINGER = 3.0  # A driver's next submission would otherwise have to start another controller.


@click.command()
@click.argument("job_ids", nargs=-1, metavar="[JOBID]...")
@click.option("--me", is_flag=True, help="Your batch jobs from under this directory, now and until it is stopped.")
@click.option("--name", "pattern", metavar="GLOB", help="With --me: your jobs with such a name, from any directory.")
@click.option("--retries", type=options.BoundedInt(0), help="At most N retries of each job, whatever the cause.")
@options.once
@click.option("--detach", is_flag=True, help="Return once the jobs are adopted. It goes on after you log out.")
@options.quiet
@options.state
@click.option("--lock-fd", type=int, hidden=True)
def adopt(
    job_ids: tuple[str, ...],
    me: bool,
    pattern: str | None,
    retries: int | None,
    once: bool,
    detach: bool,
    quiet: bool,
    state: str | None,
    lock_fd: int | None,
) -> None:
    """Look after Slurm jobs that other code submitted.

    A job that fails is requeued with the same id, script and environment, in the way that cures its cause, and its
    dependants are repaired. It may be pending or running, or have just failed. An array is adopted whole.

    \b
    Examples:
      mulligan adopt 4411 4412
      mulligan adopt --me --detach
      mulligan adopt --me --name 'night-*'
    """
    state_directory = state or STATE_DIRECTORY
    signal.signal(signal.SIGTERM, _interrupt)
    if lock_fd is not None:
        _serve_submissions(state_directory, lock_fd)
        return
    me = me or pattern is not None
    if me == bool(job_ids):
        raise InputError("Give the ids of the jobs to adopt, or else --me for all of yours from this directory.")
    refuse_detach_with_once(detach, once)
    own_options = read_options(os.environ) | ({} if retries is None else {"retries": str(retries)})
    with Intake(state_directory) as intake:
        selection = Selection(intake, own_options, terminal.say)
        look_for_jobs = partial(selection.adopt_mine_if_due, os.getcwd(), pattern) if me else None
        try:
            if look_for_jobs:
                look_for_jobs()
            else:
                selection.adopt_ids(job_ids)
        except SlurmCommandError as error:
            raise InputError(f"Slurm does not answer, so nothing was adopted: {error.last_line}") from None
        if not quiet and (intake.added or not once):
            terminal.say(_describe_adopted(intake.added, is_watching=me and not once))
        if detach:
            _detach(intake, me, pattern, retries, quiet)
            return
        server = Server(intake, COMMAND_LINE, _QuietProgress if quiet else _make_progress, look_for_jobs)
        if once:
            server.do_what_is_due()
        else:
            server.serve(linger=inf if me else 0)
        raise SystemExit(_report(intake, shows_summary=not (once and quiet)))


@click.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="[SBATCH OPTIONS] SCRIPT [ARG]...")
def sbatch(words: tuple[str, ...]) -> None:
    """Submit a Slurm job as sbatch does, and retry it if it fails.

    The entry point usually goes straight to `cli.sbatch`, without loading click. This is for `mulligan -v sbatch`.
    """
    raise SystemExit(submit(words))


class _Progress(ServerObserver, LineProgress):
    """A _Progress prints a line when an attempt ends."""


class _QuietProgress(ServerObserver, MessagesOnly):
    """A _QuietProgress prints only what has gone wrong outside the jobs."""


_make_progress = partial(_Progress, run_name=RUN_NAME, job_count=0)


def _serve_submissions(state_directory: str, lock_fd: int) -> None:
    """Be the controller of `mulligan sbatch` until it is idle. A submission that arrives as it leaves keeps it."""
    os.set_inheritable(lock_fd, False)
    expire_submissions(state_directory)
    with Intake(state_directory) as intake:
        server = Server(intake, COMMAND_LINE, _make_progress)
        lock: int | None = lock_fd
        while lock is not None:
            server.serve(_LINGER)
            os.close(lock)
            lock = None if server.is_idle else controller_lock.try_lock(state_directory)


def _detach(intake: Intake, me: bool, pattern: str | None, retries: int | None, quiet: bool) -> None:
    """Leave the adopted jobs to a controller in the background, and say how to watch them."""
    state_directory = intake.state_directory
    log = controller_lock.log_of(state_directory)
    controller_lock.ensure_controller(state_directory)
    lines = [f"A controller looks after them in the background. Its log is {log}"]
    if me:
        flags = {"--state": state_directory, "--name": pattern, "--retries": retries}
        arguments = ["adopt", "--me", *(f"{flag}={value}" for flag, value in flags.items() if value is not None)]
        watcher = detached.start(arguments, log, os.getcwd())
        lines.append(f"To stop adopting new jobs: kill {watcher.pid}")
    if not quiet:
        terminal.say(*lines)


def _describe_adopted(names: list[str], is_watching: bool) -> str:
    adopted = f"Adopted {plural(len(names), 'job')}: {terminal.join_names(names)}." if names else "No job is new."
    return adopted + (" Later ones are adopted as they appear." if is_watching else "")


def _report(intake: Intake, shows_summary: bool) -> int:
    """Show how the latest run stands, and return the exit status."""
    runs = intake.runs()
    if not runs:
        return 0
    store = intake.ledger.store_of(runs[-1])
    with store.transaction(writes=False), terminal.ignoring_closed_output():
        if shows_summary:
            summary.show(store, Hints(intake.ledger, store), max_cost=None)
        return exit_status_of(store)


def _interrupt(number: int, _frame: object) -> NoReturn:
    raise RunInterrupted(number)
