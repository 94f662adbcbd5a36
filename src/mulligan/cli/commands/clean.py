"""`mulligan clean`, which deletes runs from the state directory."""

import os
import time

import click

from mulligan.adoption.intake import has_queued_jobs, submissions_of
from mulligan.cli import options, terminal
from mulligan.cli.foreground import reconcile_run
from mulligan.cli.lookup import choose_run, find_unfinished_run, open_ledger, require_nearby
from mulligan.engine.checkpoints import describe_own_checkpoints, has_own_checkpoint
from mulligan.engine.operations import require_idle
from mulligan.ledger.lease import is_driven
from mulligan.ledger.ledger import Ledger
from mulligan.ledger.run_store import RunStore
from mulligan.model.errors import InputError
from mulligan.model.states import RETRIABLE, RunState
from mulligan.model.text import plural


@click.command()
@click.option("--all", "everything", is_flag=True, help="Every run that has finished.")
@click.option("--older-than", type=options.DURATION, help="Every run that finished this long ago, like 30d.")
@options.which_run
def clean(everything: bool, older_than: float | None, run_name: str | None, state: str | None) -> None:
    """Delete a run's history, logs and checkpoints.

    What its jobs wrote elsewhere is not touched. Running its file again starts from the beginning. A run that is
    unfinished, or that `retry` could resume from a checkpoint, must be named with --run.

    \b
    Examples:
      mulligan clean --run nightly
      mulligan clean --older-than 30d
    """
    is_many = everything or older_than is not None
    if is_many and run_name:
        raise InputError("Give --run for one run, or --all or --older-than for many, but not both.")
    with open_ledger(state, run_name, make_room=True) as ledger:
        if is_many:
            _remove_runs_ended_before(ledger, time.time() - (older_than or 0), state)
        else:
            _remove_chosen_run(ledger, run_name, state)
        ledger.shrink()


def _remove_chosen_run(ledger: Ledger, run_name: str | None, state: str | None) -> None:
    """Remove the run that `--run` names, or else the latest."""
    find_unfinished_run(ledger, run_name)  # This refuses to guess among several.
    run = choose_run(ledger, run_name)
    store = ledger.store_of(run)
    if not run_name:
        require_nearby(ledger, [run], "clean", state)
    if store.live_attempts():
        reconcile_run(store)  # They may have ended while no controller was there to record it.
    _remove_run(ledger, store, even_if_resumable=bool(run_name))


def _remove_runs_ended_before(ledger: Ledger, cutoff: float, state: str | None) -> None:
    runs = ledger.runs()
    old = [run for run in runs if run.ended and run.ended <= cutoff and not is_driven(ledger.store_of(run), run)]
    old = [run for run in old if not has_queued_jobs(ledger.store_of(run))]
    require_nearby(ledger, old, "clean", state)
    for run in old:
        _remove_run(ledger, ledger.store_of(run), even_if_resumable=True)
    if len(old) < len(runs) or not runs:
        terminal.say(f"Kept {plural(len(runs) - len(old), 'unfinished or recent run')}.")


def _remove_run(ledger: Ledger, store: RunStore, even_if_resumable: bool) -> None:
    """Delete one run, unless it has a controller or a live attempt."""

    def precondition() -> None:
        require_idle(store, "clean it")
        if has_queued_jobs(store):  # Nothing would ever release them.
            raise InputError(
                f'"{store.name}" has jobs that wait in Slurm for a retry. First: {store.command("cancel")}'
            )
        if not even_if_resumable:
            _require_nothing_to_resume(store)

    checkpoints = describe_own_checkpoints(store)
    submissions = submissions_of(store)
    ledger.remove(store, precondition)
    for submission in submissions:
        submission.delete()
    terminal.show(f'Removed the run "{store.name}" (id:{store.id}) and its logs.')
    if checkpoints:
        terminal.show(checkpoints)


def _require_nothing_to_resume(store: RunStore) -> None:
    """Refuse a run that is unfinished, or that has a checkpoint from which `retry` would resume."""
    advice = f"To delete it all the same: {store.command('clean')}"
    if store.run().state is RunState.RUNNING:
        raise InputError(f'"{store.name}" is unfinished. {advice}')
    for job in store.jobs_in(RETRIABLE):
        checkpoint = store.layout.checkpoint(job)
        if (os.path.isdir(checkpoint) and os.listdir(checkpoint)) or has_own_checkpoint(store, job):
            raise InputError(f'"{job.name}" of "{store.name}" has a checkpoint that `retry` would resume. {advice}')
