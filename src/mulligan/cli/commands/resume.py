"""`mulligan resume`, which drives every unfinished run of a state directory.

Each run gets a process of its own, with the environment that the run has kept. So the runs go on together, and one
that breaks cannot stop the others. Such a process is this same command, with `--in-process`.
"""

import os
import signal
import subprocess
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from math import inf

import click

from mulligan import detached
from mulligan.cli import options, terminal
from mulligan.cli.background import DetachedProgress, controller_arguments
from mulligan.cli.foreground import COMMAND_LINE, exit_status_of, reconcile_run
from mulligan.cli.hints import Hints
from mulligan.cli.lookup import choose_run, open_ledger, require_nearby, unfinished_runs
from mulligan.cli.single.stdin import discard_spool, recorded_input
from mulligan.cli.views import summary
from mulligan.cli.views.progress import MessagesOnly, NamedProgress
from mulligan.engine import saved_environment
from mulligan.engine.controller import Mode
from mulligan.engine.observer import Observer
from mulligan.engine.open_run import OpenRun
from mulligan.engine.probing import has_ended_unseen
from mulligan.engine.refusals import notifying_of_refusal
from mulligan.ledger.lease import busy_error, is_driven
from mulligan.ledger.ledger import Ledger
from mulligan.ledger.run_store import RunStore
from mulligan.model.errors import BusyError, InputError, MulliganError
from mulligan.model.exit_statuses import BAD_INPUT_STATUS, BUSY_STATUS
from mulligan.model.states import RunState

_MAX_AT_ONCE = 8  # With --once. A login node should not get a process for each of a hundred runs at the same time.
_POLL_INTERVAL = 0.05
_LOCAL_POLL_INTERVAL = 1.0
_STATUSES_BY_SEVERITY = (0, BUSY_STATUS, 1, BAD_INPUT_STATUS)


@click.command()
@options.once
@options.quiet
@click.option(
    "--run",
    "run_name",
    metavar="RUN",
    shell_complete=options.complete_run_names,
    help="Only the runs with this name, jobs file, id or PARAM=VALUE.",
)
@options.state
@click.option("--in-process", is_flag=True, hidden=True)
@click.option("--in-batch-job", is_flag=True, hidden=True)
@click.option("--accepted-fd", type=int, hidden=True)
def resume(
    once: bool,
    quiet: bool,
    run_name: str | None,
    state: str | None,
    in_process: bool,
    in_batch_job: bool,
    accepted_fd: int | None,
) -> None:
    """Drive every unfinished run of this state directory.

    A run that has a controller is left alone. Each of the others gets back the environment that it was run with,
    less its secrets, so this works from cron. If there is nothing to do, it prints nothing.

    \b
    Examples:
      mulligan resume
      mulligan resume --once --quiet --state /data/.mulligan
    """
    with open_ledger(state, run_name) as ledger:
        if in_process:
            store = ledger.store_of(choose_run(ledger, run_name))
            if accepted_fd is not None:
                raise SystemExit(_control_detached(ledger, store, accepted_fd))
            with notifying_of_refusal("resume", lambda: nullcontext(store), terminal.say):
                exit_status = _control(ledger, store, once, quiet, in_batch_job)
            raise SystemExit(exit_status)
        records = unfinished_runs(ledger, run_name)
        if not run_name:
            require_nearby(ledger, records, "resume", state)
        statuses = [0]
        for store, status in _Controllers(once, quiet).run(list(map(ledger.store_of, records))):
            statuses.append(_report(ledger, store, status, once, quiet))
    raise SystemExit(max(statuses, key=_STATUSES_BY_SEVERITY.index))


# The command that the user ran.


class _Controllers:
    """The processes that drive the runs."""

    def __init__(self, once: bool, quiet: bool) -> None:
        self._once = once
        self._quiet = quiet
        self._running: dict[subprocess.Popen[bytes], RunStore] = {}
        self._signal_number: int | None = None

    def run(self, stores: Sequence[RunStore]) -> Iterator[tuple[RunStore, int]]:
        """Yield each run with its exit status, as its process ends. After a signal, wait for them, and die of it."""
        for number in COMMAND_LINE.signals:
            signal.signal(number, self._pass_on)
        waiting = deque(stores)
        limit = _MAX_AT_ONCE if self._once else inf
        while self._running or (waiting and not self._signal_number):
            if waiting and len(self._running) < limit and not self._signal_number:
                store = waiting.popleft()
                if status := self._start(store):
                    yield store, status
                continue
            time.sleep(_POLL_INTERVAL)
            for process in [process for process in self._running if process.poll() is not None]:
                store = self._running.pop(process)
                if not self._signal_number:
                    yield store, process.returncode
        if self._signal_number:
            raise SystemExit(-self._signal_number)

    def _start(self, store: RunStore) -> int:
        """Start a run's process and return 0, or else return the exit status that says why not."""
        try:
            if is_driven(store, store.run()):
                return BUSY_STATUS
            saved = saved_environment.load(store)
            switches = {"--once": self._once, "--in-batch-job": _is_in_a_batch_job()}
            arguments = controller_arguments(store, self._quiet) + [name for name, is_on in switches.items() if is_on]
            process = subprocess.Popen(
                detached.command_line(arguments),
                stdin=subprocess.DEVNULL,
                env=saved.restored(),
                umask=saved.umask,
                start_new_session=True,  # Otherwise it would get Ctrl-C twice, which means not to wait for attempts.
            )
        except (MulliganError, OSError) as error:
            terminal.say(str(error))
            return BAD_INPUT_STATUS
        self._running[process] = store
        return 0

    def _pass_on(self, number: int, _frame: object) -> None:
        self._signal_number = number
        for process in self._running:
            process.send_signal(number)


def _is_in_a_batch_job() -> bool:
    """Return whether this is a Slurm batch job, as under scrontab, whose end kills every process that it started."""
    return "SLURM_JOB_ID" in os.environ and os.environ.get("ENVIRONMENT") == "BATCH"


def _report(ledger: Ledger, store: RunStore, status: int, once: bool, quiet: bool) -> int:
    """Say what came of a run, if there is news, and return what it counts as in the command's exit status."""
    if store.counters() is None:  # It has been cleaned away.
        return status if status in _STATUSES_BY_SEVERITY else BAD_INPUT_STATUS
    run = store.run()
    if status == BUSY_STATUS:
        if not (once or quiet):
            terminal.say(str(busy_error(store, run)))
        return 0 if once else status
    hints = Hints(ledger, store)
    if status not in (0, 1):
        reason = f", since signal {-status} killed its controller" if status < 0 else ""
        terminal.say(f'"{run.name}" is left unfinished{reason}. To give it up: {hints.command("cancel")}')
        return BAD_INPUT_STATUS
    if run.ended and (status or not quiet):
        with store.transaction(writes=False), terminal.ignoring_closed_output():
            summary.show(store, hints, max_cost=None)
    return status


# The process that drives one run.


def _control(ledger: Ledger, store: RunStore, once: bool, quiet: bool, in_batch_job: bool) -> int:
    """Drive a run to its end, or do what is due in it, and return the exit status."""
    started = time.time()
    try:
        if store.run().cancelled:  # Only its attempts are left to stop, which needs no jobs file.
            reconcile_run(store)
            return exit_status_of(store)
        if names := saved_environment.load(store).differing():
            return _collect_without_launching(store, names, once)
        _drive_if_unfinished(ledger, store, once, quiet)
        while once and in_batch_job and _wait_for_local_attempts(store, started):
            _drive_if_unfinished(ledger, store, once, quiet)
    except BusyError:
        return BUSY_STATUS
    return exit_status_of(store)


def _collect_without_launching(store: RunStore, names: Sequence[str], once: bool) -> int:
    """Record what has ended in a run that lacks some of its variables. A new attempt would be other work."""
    reconcile_run(store)
    if store.run().source.is_single_command and store.run().state is RunState.SUCCEEDED:
        discard_spool(store)
    if store.run().ended or (once and store.live_attempts()):
        return exit_status_of(store)
    raise InputError(
        f'Nothing was launched: "{store.name}" was run with other values of {terminal.join_names(names)}. '
        f"Set the same again, or use the present ones with: {store.command('retry')}"
    )


def _drive_if_unfinished(ledger: Ledger, store: RunStore, once: bool, quiet: bool) -> None:
    with OpenRun.resume(ledger, store, COMMAND_LINE) as run:
        if store.run().state is RunState.RUNNING:  # Another controller may have ended it just now.
            observer = MessagesOnly() if quiet else NamedProgress(store.name, len(run.plan.jobs))
            _drive(run, Mode.ONCE if once else Mode.UNTIL_DONE, observer)


def _control_detached(ledger: Ledger, store: RunStore, accepted_fd: int) -> int:
    """Drive the run that `--detach` has handed over, and return the exit status. Its output goes to a log."""
    with OpenRun.resume(ledger, store, COMMAND_LINE) as run:
        saved_environment.save(store, run.plan)  # A run that had ended lost part of it, when it was handed over.
        observer = DetachedProgress(store.name, len(run.plan.jobs), accepted_fd)
        _drive(run, Mode.UNTIL_DONE, observer)
    if observer.has_accepted:  # Otherwise the command that is still waiting shows this.
        summary.show(store, Hints(ledger, store), run.plan.max_cost)
    return exit_status_of(store)


def _drive(run: OpenRun, mode: Mode, observer: Observer) -> None:
    """Drive a run of any kind. A single command gets the input that was kept, and its output stays in its log."""
    store = run.store
    is_single_command = store.run().source.is_single_command
    run.drive(mode, observer, recorded_input(store).for_run(store) if is_single_command else None)
    if is_single_command and store.run().state is RunState.SUCCEEDED:
        discard_spool(store)


def _wait_for_local_attempts(store: RunStore, since: float) -> bool:
    """Wait until one of the local attempts that were launched since then has ended. Return False if there are none."""
    attempts = [each for each in store.live_attempts() if each.backend == "local" and each.created >= since]
    jobs = [(store.job_by_id(attempt.job_id), attempt) for attempt in attempts]
    while jobs and not any(store.attempts(job)[-1].ended or has_ended_unseen(store, each) for job, each in jobs):
        time.sleep(_LOCAL_POLL_INTERVAL)
    return bool(jobs)
