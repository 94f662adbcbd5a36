"""`mulligan status`, `runs` and `why`, which read the ledger and change nothing."""

import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from math import inf
from typing import Any

import click

from mulligan.cli import options, terminal
from mulligan.cli.hints import Hints
from mulligan.cli.lookup import select_job_ids, view_ledger, view_run
from mulligan.cli.views import job as job_view
from mulligan.cli.views import status as status_view
from mulligan.cli.views import summary
from mulligan.cli.views.live_jobs import LiveJobs
from mulligan.cli.views.status import Selection
from mulligan.engine.probing import Probe, probe_attempts
from mulligan.ledger import documents
from mulligan.ledger.ledger import Ledger
from mulligan.ledger.records import AttemptRecord, RunRecord, path_of, source_of
from mulligan.ledger.run_store import RunStore
from mulligan.ledger.shared_ledger import SharedLedger
from mulligan.model.states import RunState

_WATCH_INTERVAL = 1.0
_REMOTE_PROBE_INTERVAL = 30.0  # A cluster's administrators count the requests.
_LINES_AROUND_A_LIST = 7
_RUNS_HEADER = ("ID", "RUN", "STARTED", "STATE", "JOBS")


@click.command()
@click.argument("jobs", nargs=-1, metavar="[JOB]...", shell_complete=options.complete_job_names)
@click.option("--failed", is_flag=True, help="List the jobs that failed.")
@click.option("--running", is_flag=True, help="List the jobs that are running, the longest first.")
@options.as_json
@click.option("--watch", is_flag=True, help="Keep showing it until the run ends. With --json, print it only then.")
@options.which_run
def status(
    jobs: tuple[str, ...],
    failed: bool,
    running: bool,
    as_json: bool,
    watch: bool,
    run_name: str | None,
    state: str | None,
) -> None:
    """Show how a run stands.

    JOB is a job, a table, a glob or a backend's id. With one, or with --failed or --running, this lists each job with
    its backend's id and how long it has run. If the run has no controller, the backend is asked what is still running.

    \b
    Examples:
      mulligan status --watch
      mulligan status align --running
      mulligan status --failed --run nightly --json
    """
    selection = Selection(jobs, failed, running)
    with view_run(state, run_name) as (ledger, store):
        hints = Hints(ledger, store)
        select_job_ids(store, jobs if watch else ())  # A misspelt name must not show only after hours of waiting.
        if watch and not ledger.original:  # A copy of a ledger never changes.
            if as_json:
                for _ in _ticks(ledger, store):
                    pass
            elif sys.stdout.isatty():
                _watch_on_terminal(ledger, store, hints, selection)
                return
            else:
                _watch_in_file(ledger, store, hints, selection)
        probe = _probe(ledger, store, store.live_attempts())
        if as_json:
            status_view.show_json(store, probe, selection)
        else:
            status_view.show(store, hints, probe, selection)


def _probe(ledger: Ledger, store: RunStore, attempts: Sequence[AttemptRecord]) -> Probe:
    """Ask the backends about live attempts, unless those belong to another user or to the original of this copy."""
    if not (ledger.original or isinstance(ledger, SharedLedger)):
        return probe_attempts(store, attempts)
    is_unknown = attempts and summary.lacks_controller(store, store.run())
    return Probe(trouble="Only the run's own state directory can be used for that." if is_unknown else None)


def _ticks(ledger: Ledger, store: RunStore) -> Iterator[None]:
    """Yield once a second, until the run ends."""
    while store.run().state is RunState.RUNNING:
        yield
        time.sleep(_WATCH_INTERVAL)
        ledger.refresh(store)


def _probes(ledger: Ledger, store: RunStore) -> Iterator[Probe]:
    """Yield the latest probe once a second, until the run ends. A cluster or a service is asked less often."""
    probe = Probe()
    probed_at = -inf
    for _ in _ticks(ledger, store):
        attempts = store.live_attempts() if summary.lacks_controller(store, store.run()) else []
        is_remote = any(attempt.backend != "local" for attempt in attempts)
        if not is_remote or time.monotonic() - probed_at >= _REMOTE_PROBE_INTERVAL:
            probe = _probe(ledger, store, attempts)
            probed_at = time.monotonic() if is_remote else -inf
        yield probe


def _watch_in_file(ledger: Ledger, store: RunStore, hints: Hints, selection: Selection) -> None:
    """Print the status whenever the counts change, until the run ends."""
    shown_counts = None
    for probe in _probes(ledger, store):
        with store.transaction(writes=False):
            counts = LiveJobs(store, probe).total_counts()
        if counts != shown_counts:
            shown_counts = counts
            status_view.show(store, hints, probe, selection)
            click.echo()


def _watch_on_terminal(ledger: Ledger, store: RunStore, hints: Hints, selection: Selection) -> None:
    """Redraw as much of the status as fits until the run ends. Then print it all, and leave the headline in view."""
    from mulligan.cli.views import screen  # rich is slow to import.

    click.clear()
    for probe in _probes(ledger, store):
        height = terminal.size(terminal.STDOUT).lines
        # An overview leaves most of the screen to what follows its list.
        max_rows = height // 3 if selection == status_view.EVERYTHING else height - _LINES_AROUND_A_LIST
        screen.draw(screen.capture(partial(status_view.show, store, hints, probe, selection, max(1, max_rows))))
    lines = screen.capture(partial(status_view.show, store, hints, Probe(), selection))
    screen.draw([])
    click.echo("\n".join(lines))
    if len(lines) >= terminal.size(terminal.STDOUT).lines:
        click.echo()
        summary.show_headline(store)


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

    JOB is a job, a table, a glob or a backend's id. Without one, this explains one job for each kind of failure.

    \b
    Examples:
      mulligan why
      mulligan why align/NA12878 'call/*'
      mulligan why 4812337_7
    """
    with view_run(state, run_name) as (ledger, store):
        ids = select_job_ids(store, jobs)
        named = set(ids)
        probe = _probe(ledger, store, [each for each in store.live_attempts() if not jobs or each.job_id in named])
        with store.transaction(writes=False):
            if jobs:
                job_view.show_jobs(store, map(store.job_by_id, ids), probe)
            else:
                job_view.show_run(store, Hints(ledger, store), probe)
