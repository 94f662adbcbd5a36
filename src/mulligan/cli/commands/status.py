"""`mulligan status`, `runs` and `why`, which read the ledger and change nothing."""

import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import click

from mulligan.cli import options, terminal
from mulligan.cli.hints import Hints
from mulligan.cli.lookup import select_jobs, view_ledger, view_run
from mulligan.cli.views import status as status_view
from mulligan.cli.views import summary
from mulligan.cli.views.job import show_job
from mulligan.ledger import documents
from mulligan.ledger.ledger import Ledger
from mulligan.ledger.records import JobRecord, RunRecord, path_of, source_of
from mulligan.ledger.run_store import RunStore
from mulligan.model.states import RunState
from mulligan.model.text import plural

_WATCH_INTERVAL = 1.0
_MAX_RETRIED_JOBS_SHOWN = 10
_RUNS_HEADER = ("ID", "RUN", "STARTED", "STATE", "JOBS")


@click.command()
@options.as_json
@click.option("--watch", is_flag=True, help="Keep showing it until the run ends. With --json, print it only then.")
@options.which_run
def status(as_json: bool, watch: bool, run_name: str | None, state: str | None) -> None:
    """Show how a run stands.

    \b
    Examples:
      mulligan status --watch
      mulligan status --run nightly --json
    """
    with view_run(state, run_name) as (ledger, store):
        hints = Hints(ledger, store)
        if watch and not ledger.original:  # A copy of a ledger never changes.
            _watch_until_ended(ledger, store, hints, is_silent=as_json)
        if as_json:
            status_view.show_json(store)
        else:
            status_view.show(store, hints)


def _watch_until_ended(ledger: Ledger, store: RunStore, hints: Hints, is_silent: bool) -> None:
    """Wait for the run to end. A terminal is redrawn each second, and a file gets a status when the counts change."""
    shown_counts = None
    while store.run().state is RunState.RUNNING:
        counts = None if is_silent else documents.count_states(store)
        if not is_silent and (sys.stdout.isatty() or counts != shown_counts):
            shown_counts = counts
            status_view.show(store, hints)
            click.echo()
        time.sleep(_WATCH_INTERVAL)
        ledger.refresh(store)
        if not is_silent:
            click.clear()


@click.command()
@options.as_json
@options.state
def runs(as_json: bool, state: str | None) -> None:
    """List the runs, oldest first.

    \b
    Example:
      mulligan runs
    """
    with view_ledger(state) as ledger, ledger.transaction(writes=False):
        records = ledger.runs()
        if as_json:
            terminal.show_json({}, runs=(_run_document(ledger, run) for run in records))
        elif records:
            rows = [_run_row(ledger, run) for run in records]
            terminal.show(*terminal.align_columns([_RUNS_HEADER, *rows], right=[0], indent=""))
        else:
            terminal.say(f"There are no runs in {ledger.directory}.")


def _run_document(ledger: Ledger, run: RunRecord) -> dict[str, Any]:
    return documents.run_document(ledger.store_of(run)) | {"file": path_of(source_of(run, ledger.directory))}


def _run_row(ledger: Ledger, run: RunRecord) -> list[str]:
    store = ledger.store_of(run)
    state = "running (no controller)" if summary.lacks_controller(store, run) else run.state
    counts = documents.describe_counts(documents.count_states(store))
    title = run.name + documents.describe_values(run.source.params, run.source.arguments)
    return [str(run.id), title, terminal.format_time(run.created), state, counts]


@click.command()
@click.argument("jobs", nargs=-1, metavar="[JOB]...", shell_complete=options.complete_job_names)
@options.which_run
def why(jobs: tuple[str, ...], run_name: str | None, state: str | None) -> None:
    """Explain each attempt: its evidence, cause and decision.

    JOB is a job, a table or a glob. Without one, this explains the jobs that were retried, then each kind of failure.

    \b
    Examples:
      mulligan why
      mulligan why align/NA12878 'call/*'
    """
    with view_run(state, run_name) as (ledger, store), store.transaction(writes=False):
        if jobs:
            _explain_named_jobs(store, select_jobs(store, jobs))
        else:
            _explain_run(store, Hints(ledger, store))


class _Example(NamedTuple):
    """A job that `why` explains in full, with a remark on the other jobs that it stands for."""

    job: JobRecord
    remark: str | None


def _explain_named_jobs(store: RunStore, jobs: list[JobRecord]) -> None:
    terminal.say(f'In the run "{store.name}":')
    for position, job in enumerate(jobs):
        if position:
            terminal.show("")
        show_job(store, job)


def _explain_run(store: RunStore, hints: Hints) -> None:
    """Print the run's headline, some of the jobs that were retried, and one job for each kind of failure."""
    examples = [*_retried_examples(store, hints), *_failed_examples(store)]
    summary.show_headline(store)
    for job, remark in examples:
        terminal.show("")
        show_job(store, job)
        if remark:
            terminal.show("", remark)
    if not examples:
        terminal.show("No job has failed or been retried.")


def _retried_examples(store: RunStore, hints: Hints) -> list[_Example]:
    """Return the first few jobs that had failed attempts. The last one's remark counts the rest."""
    job_ids = store.troubled_job_ids()
    examples = [_Example(store.job_by_id(job_id), None) for job_id in job_ids[:_MAX_RETRIED_JOBS_SHOWN]]
    if omitted := len(job_ids) - len(examples):
        remark = f"{plural(omitted, 'more job')} had failed attempts. For all: {hints.command('why', '*')}"
        examples[-1] = _Example(examples[-1].job, remark)
    return examples


def _failed_examples(store: RunStore) -> Iterator[_Example]:
    """Yield the first job of each group that gave up in the same way."""
    for group in documents.failure_groups(store):
        first, *others = group.jobs
        if job := store.job(first):
            yield _Example(job, f"Failed in the same way: {terminal.join_names(others)}" if others else None)
