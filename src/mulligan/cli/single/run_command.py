"""Running a single command: finding or starting its run, and exiting as the command did."""

from contextlib import suppress

from mulligan.cli.foreground import COMMAND_LINE, RunOptions, reconcile_run
from mulligan.cli.hints import Hints
from mulligan.cli.single.relay import OutputRelay
from mulligan.cli.single.stdin import CommandInput, current_input, discard_spool, whole_input
from mulligan.cli.terminal import format_time, say
from mulligan.cli.views import status
from mulligan.engine import runs
from mulligan.engine.controller import Mode
from mulligan.engine.observer import Observer
from mulligan.engine.open_run import OpenRun, RunInterrupted
from mulligan.engine.operations import cancel_run
from mulligan.engine.probing import has_ended_unseen
from mulligan.engine.results.files import program_digest
from mulligan.engine.variables import Variables, environment_digest
from mulligan.ledger.ledger import Ledger
from mulligan.ledger.records import AttemptRecord, JobRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.errors import BusyError
from mulligan.model.jobs import Plan, PlanSource
from mulligan.model.states import RETRIABLE, JobState, RunState

_PROGRAM_TAG = "program:"  # In a run's identity, it comes before the digest of the program that the command runs.


def run_command(ledger: Ledger, source: PlanSource, plan: Plan, options: RunOptions, fresh: bool) -> int:
    """Pick up the command's orphan or start a new run, and return the exit status.

    An orphan is a run of the same command whose controller died. It is picked up only if its program, its variables and
    its input are the same too, and these are part of its identity.
    """
    if options.detach:
        stdin = whole_input(ledger.directory)
    else:
        stdin = current_input(ledger.directory, is_local=source.backend in (None, "local"))
    program = f"{_PROGRAM_TAG}{program_digest(plan.jobs[0].spec.command, plan.directory):x}"
    # An orphan from before ledger format 2 has the second digest, and no program.
    environments = [environment_digest(), environment_digest(masks_secrets=False)]
    suffixes = tuple(f" {environment:x} {stdin.identity}." for environment in environments)
    unfinished = []
    for store in [] if fresh else runs.orphans(ledger, source, plan.name):
        identity = store.run().identity
        is_same_work = identity.endswith(suffixes)
        is_same_program = f" {program} " in identity or _PROGRAM_TAG not in identity
        with suppress(BusyError):  # Another invocation got there first.
            if is_same_work and not (options.once or _is_live(store)):
                _close_orphan(store, plan, options)
            elif is_same_work and is_same_program and (run := _adopt(ledger, store, source, plan, stdin, options)):
                return drive_command(run, stdin, options)
            elif store.run().state is RunState.RUNNING:
                unfinished.append(store)
    for store in unfinished:
        if options.once:
            _refuse_blanks(store, plan)
        other = "an earlier start of this command, with another script, variables or input, was left unfinished"
        say(f"mulligan: {other}. To dismiss it: {store.command('cancel')}")
    store, lease = runs.start_run(ledger, source, plan, identity_suffix=program + suffixes[0])
    return drive_command(OpenRun(ledger, store, lease, plan, COMMAND_LINE), stdin, options)


def drive_command(run: OpenRun, stdin: CommandInput, options: RunOptions) -> int:
    """Drive a single command's run while passing its output on, and return the exit status. It is -N for signal N."""
    store = run.store
    if options.detach:
        from mulligan.cli.background import detach

        stdin.for_run(store)  # This keeps the input where the detached controller looks for it.
        return detach(run, options)
    relay = OutputRelay(store, options)
    relay.on_closed_pipe = lambda: cancel_run(store)
    signal_number = None
    try:
        run.drive(options.mode, relay, stdin.for_run(store))
    except RunInterrupted as interruption:
        signal_number = interruption.signal_number
    [job] = store.jobs()
    attempts = store.attempts(job)
    last = attempts[-1] if attempts else None
    if last and last.ended:
        relay.finish(job, last)
    relay.discard_output(job, attempts)
    _report_outcome(run, relay, job, last)
    if options.as_json:
        status.show_json(store)
    if signal_number:
        return -signal_number
    return relay.failure_status or _exit_status(job, last)


def _report_outcome(run: OpenRun, relay: OutputRelay, job: JobRecord, last: AttemptRecord | None) -> None:
    """Tell the user what to do next, if anything. After a clean success, delete the saved input instead."""
    if job.state is JobState.SUCCEEDED and job.stale:
        relay.say(f"it exited 0, but its result cannot be trusted, since {job.stale} while it ran. Run it again.")
    elif job.state is JobState.SUCCEEDED:
        discard_spool(run.store)
    elif job.state is JobState.FAILED and last and last.advice:
        relay.say_unless_quiet(last.advice)
    elif job.state not in RETRIABLE:
        hints = Hints(run.ledger, run.store)
        relay.say_unless_quiet(f"it is {job.state}. To continue: {hints.run_again()}")
        relay.say_unless_quiet(f"to cancel: {hints.command('cancel')}")


def _is_live(store: RunStore) -> bool:
    """Return whether an orphan's attempt is really still queued or running."""
    attempts = store.live_attempts()
    return any(not has_ended_unseen(store, attempt) for attempt in attempts)


def _close_orphan(store: RunStore, plan: Plan, options: RunOptions) -> None:
    """Record how an orphan ended, and give it no more attempts. Its result may be out of date, so it is not used."""
    reconcile_run(store, plan)
    if cancel_run(store):
        reconcile_run(store, plan)
    if not options.quiet:
        say(f"mulligan: an earlier start of this command has ended, so this is a new run. See {store.command('logs')}")


def _refuse_blanks(store: RunStore, plan: Plan) -> None:
    """Raise InputError if an orphan differs only by a variable that is now unset.

    `--once` is meant to continue, so a variable that was forgotten must not start a new run with a blank.
    """
    variables = Variables(plan)
    difference = variables.compared_with(store.run().variables)
    if difference.missing and not (difference.changed or difference.added):
        runs.require_variables(store, variables)


def _adopt(
    ledger: Ledger, store: RunStore, source: PlanSource, plan: Plan, stdin: CommandInput, options: RunOptions
) -> OpenRun | None:
    """Take control of an orphan, or return None if its input proves to differ from this invocation's."""
    if not stdin.matches_input_of(store):
        return None
    run = OpenRun(ledger, store, runs.continue_run(store, source, plan, None, say), plan, COMMAND_LINE)
    say(f"mulligan: picking up this command as started at {format_time(store.run().created)}. --fresh would not.")
    if stdin.is_fully_recorded_in(store) or options.once:
        return run
    run.drive(Mode.WATCH, Observer())  # Its live attempt may yet read input that differs from this.
    if stdin.matches_input_of(store):
        return run
    run.close()
    return None


def _exit_status(job: JobRecord, last: AttemptRecord | None) -> int:
    """Return the last attempt's own status if the job gave up, 1 if its result is stale, and otherwise 0."""
    if job.state not in RETRIABLE:
        return int(job.stale is not None)
    return (last and last.exit_code) or 1
