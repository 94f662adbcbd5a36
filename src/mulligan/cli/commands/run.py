"""`mulligan run`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import click
from msgspec.structs import replace

from mulligan.cli import options
from mulligan.cli.foreground import COMMAND_LINE, RunOptions, drive_jobs
from mulligan.cli.terminal import say
from mulligan.cli.views.progress import LineProgress
from mulligan.engine.open_run import OpenRun, read_plan
from mulligan.engine.refusals import notifying_of_refusal
from mulligan.engine.runs import identity_of
from mulligan.ledger.directory import STATE_DIRECTORY
from mulligan.ledger.ledger import Ledger, state_directory_for
from mulligan.ledger.run_store import RunStore
from mulligan.model.errors import InputError
from mulligan.model.jobs import PlanSource
from mulligan.model.states import GAVE_UP

_STDIN = 0


@click.command(cls=options.PlanCommand)
@options.plan_source
@options.controller
@click.option("--fresh", is_flag=True, help="Start a new run, instead of continuing the last one.")
@click.option("--stream", is_flag=True, help="For one command: pass on every attempt's output as it comes.")
@options.state
def run(slots: int | None, fresh: bool, state: str | None, **flags: Any) -> None:
    """Run a jobs file, a table or one command.

    Running the same file, or the same table and command, again continues its run, and runs what is stale again.
    An sbatch script that has finished is submitted again, unless --once or --name is given.

    \b
    Examples:
      mulligan run jobs.yaml
      mulligan run jobs.yaml --detach
      mulligan run jobs.yaml --once --name "night-$(date +%F)"
      mulligan run jobs.yaml --param night=2027-01-05
      mulligan run job.sbatch liver -- --threads 4
      mulligan run --each samples.csv --memory 4G -- ./align.sh {sample}
      mulligan run --retries 3 --delay 5s -- ./fetch.sh > data.json
    """
    run_options = RunOptions(**{name: flags.pop(name) for name in RunOptions.__struct_fields__})
    source = options.source_from(**flags)
    state_directory = state_directory_for(source, state)
    if source.is_single_command:
        raise SystemExit(_run_single_command(source, state_directory, run_options, fresh))
    if run_options.stream:
        raise InputError("--stream is for a single command. To watch a job, use `mulligan logs JOB --follow`.")
    is_unattended = run_options.once or not os.isatty(_STDIN)
    open_last_run = partial(_last_run_of, source, state)
    with notifying_of_refusal("run", open_last_run, say) if is_unattended else nullcontext():
        exit_status = _run_jobs(source, state_directory, run_options, slots, fresh)
    raise SystemExit(exit_status)


@contextmanager
def _last_run_of(source: PlanSource, state: str | None) -> Iterator[RunStore | None]:
    """Open the latest run of a jobs file or table that may be unreadable or gone, with the same params if one has."""
    beside = os.path.join(os.path.dirname(os.path.join(source.directory, source.file or "")), STATE_DIRECTORY)
    directory = state or (beside if source.file else state_directory_for(source))
    if not Ledger.exists_in(directory):
        yield None
        return
    with Ledger(directory, read_only=True) as ledger:
        runs = ledger.runs_of(identity_of(source, ledger.directory))
        alike = [run for run in runs if source.params.items() <= run.source.params.items()]
        latest = max(alike or runs, key=lambda run: run.driven, default=None)
        yield ledger.store_of(latest) if latest and not ledger.original else None


def _run_single_command(source: PlanSource, state_directory: str, run_options: RunOptions, fresh: bool) -> int:
    from mulligan.cli.single.run_command import run_command

    plan = read_plan(source, COMMAND_LINE)
    with Ledger.create(state_directory) as ledger:
        return run_command(ledger, source, plan, run_options, fresh)


def _run_jobs(source: PlanSource, state_directory: str, run_options: RunOptions, slots: int | None, fresh: bool) -> int:
    """Run a jobs file or a table, and return the exit status."""
    caller = (
        COMMAND_LINE
        if run_options.quiet
        else replace(COMMAND_LINE, earlier_runs_observer=LineProgress("Earlier run", 0))
    )
    with OpenRun.open(source, state_directory, caller, slots=slots, once=run_options.once, fresh=fresh) as run:
        if run_options.detach:
            from mulligan.cli.background import detach

            return detach(run, run_options)
        exit_status = drive_jobs(run, run_options)
        if run.had_already_ended and not run_options.quiet:
            has_failures = any(run.store.jobs_in(GAVE_UP))
            way_on = "`mulligan retry` runs what gave up, and --fresh" if has_failures else "--fresh"
            say("", f'"{run.plan.name}" had already finished, so nothing was run. {way_on} starts a new run.')
    return exit_status
