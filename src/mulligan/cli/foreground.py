"""Driving a run in the foreground: showing its progress, handling signals, and choosing the exit status."""

import signal

from msgspec import Struct

from mulligan.cli import terminal
from mulligan.cli.hints import Hints
from mulligan.cli.views import status, summary
from mulligan.cli.views.progress import MessagesOnly, open_progress
from mulligan.engine.controller import Mode
from mulligan.engine.open_run import Caller, OpenRun, RunInterrupted, reconcile
from mulligan.ledger.documents import count_states
from mulligan.ledger.run_store import RunStore
from mulligan.model.errors import InputError
from mulligan.model.jobs import Plan
from mulligan.model.states import GAVE_UP, RunState

COMMAND_LINE = Caller(observer=MessagesOnly(), signals=(signal.SIGINT, signal.SIGTERM))


class RunOptions(Struct, frozen=True):
    """The flags that say how a run is driven and shown."""

    once: bool
    quiet: bool
    as_json: bool
    stream: bool = False
    detach: bool = False

    def __post_init__(self) -> None:
        refuse_detach_with_once(self.detach, self.once)
        if self.detach and self.stream:
            raise InputError("A detached command has nowhere to --stream to. Use `mulligan logs --follow` instead.")

    @property
    def mode(self) -> Mode:
        return Mode.ONCE if self.once else Mode.UNTIL_DONE


def refuse_detach_with_once(detach: bool, once: bool) -> None:
    if detach and once:
        raise InputError("--detach leaves a controller running, and --once leaves none. Give one of them.")


def drive_jobs(run: OpenRun, options: RunOptions) -> int:
    """Drive a run with its progress on view, show the summary, and return the exit status. It is -N for signal N."""
    store = run.store
    signal_number = None
    try:
        with open_progress(store.name, len(run.plan.jobs), options.quiet) as observer:
            run.drive(options.mode, observer)
    except RunInterrupted as interruption:
        signal_number = interruption.signal_number
    exit_status = show_outcome(run, options)
    return -signal_number if signal_number else exit_status


def show_outcome(run: OpenRun, options: RunOptions) -> int:
    """Show the summary of a run whose controller has exited, and return the exit status."""
    store = run.store
    with store.transaction(writes=False):
        exit_status = exit_status_of(store)
        with terminal.ignoring_closed_output():
            if options.as_json:
                status.show_json(store)
            else:
                summary.show(store, Hints(run.ledger, store), run.plan.max_cost)
    return exit_status


def reconcile_run(store: RunStore, plan: Plan | None = None) -> None:
    """Record what has ended, and carry out cancellations, for a run that has no controller."""
    reconcile(store, COMMAND_LINE, plan)


def exit_status_of(store: RunStore) -> int:
    """Return 1 if the run ended without succeeding, or if it goes on and a job has given up. Otherwise return 0."""
    state = store.run().state
    if state is RunState.RUNNING:
        counts = count_states(store)
        return int(any(counts[job_state] for job_state in GAVE_UP))
    return int(state is not RunState.SUCCEEDED)
