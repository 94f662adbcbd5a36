"""A run as `status` shows it: its summary with a line for each job or table, or else a list of chosen jobs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from mulligan.cli import terminal
from mulligan.cli.hints import Hints
from mulligan.cli.lookup import select_job_ids
from mulligan.cli.views import summary
from mulligan.cli.views.live_jobs import LiveJobs
from mulligan.engine.probing import Probe
from mulligan.ledger import documents
from mulligan.ledger.records import AttemptRecord, JobRecord
from mulligan.ledger.run_store import RunStore
from mulligan.ledger.why import UNRECORDED_END, describe_state, seconds_so_far, shown_state
from mulligan.model.backend_ids import short_id
from mulligan.model.resources import format_duration
from mulligan.model.states import LIVE, JobState
from mulligan.model.text import clipped, plural

_MAX_LINES = 40
_MAX_STRAGGLERS = 5
_MAX_EVIDENCE_LENGTH = 80
_ROWS_ALIGNED_TOGETHER = 5000  # A longer list is never held whole.
_STATES_BY_URGENCY = [
    *("failed", UNRECORDED_END, "running", "queued", "held"),
    *("cancelled", "waiting", "blocked", "succeeded"),
]
_STATE_WIDTH = max(map(len, _STATES_BY_URGENCY))
_LIST_HEADER = ["JOB", "STATE", "ID", "NODE", "TIME", ""]


class Selection(NamedTuple):
    """The jobs that `status` is to list: those that the patterns name, and that are in either of the chosen states."""

    patterns: Sequence[str] = ()
    failed: bool = False
    running: bool = False


EVERYTHING = Selection()


def show(
    store: RunStore, hints: Hints, probe: Probe, selection: Selection = EVERYTHING, max_rows: int | None = None
) -> None:
    """Print a run's status, as of one instant. `max_rows` shortens its list of jobs."""
    with store.transaction(writes=False):
        live = LiveJobs(store, probe)
        ids = _selected_ids(store, live, selection)
        summary.show_live_headline(store, live)
        if ids is None:
            _show_overview(store, live, min(max_rows or _MAX_LINES, _MAX_LINES))
            _show_stragglers(live, hints)
            summary.show_details(store, hints)
        else:
            _show_list(store, live, ids, max_rows)


def show_json(store: RunStore, probe: Probe | None = None, selection: Selection = EVERYTHING) -> None:
    """Print a run, its jobs and their attempts as one JSON document, as of one instant."""
    with store.transaction(writes=False):
        live = LiveJobs(store, probe or Probe())
        jobs = documents.listed_jobs(store, _selected_ids(store, live, selection))
        run = documents.run_document(store) | {"backend_error": live.probe.trouble}
        terminal.show_json(run, jobs=(_job_document(store, live, job, attempts) for job, attempts in jobs))


def _selected_ids(store: RunStore, live: LiveJobs, selection: Selection) -> list[int] | None:
    """Return the ids of the jobs to list, in order, or None if there is no selection."""
    named = select_job_ids(store, selection.patterns) if selection.patterns else None
    if not (selection.failed or selection.running):
        return named
    ids = []
    if selection.failed:
        ids += [job.id for job in store.jobs_in([JobState.FAILED])]
        ids += [job.id for job, attempt in live.ended() if attempt.cause]
    if selection.running:
        ids += [job.id for job, _ in live.running()]
    return ids if named is None else list(filter(set(named).__contains__, ids))


# The overview.


def _show_overview(store: RunStore, live: LiveJobs, max_lines: int) -> None:
    """Print a line for each job or table. If there are too many, the most urgent are shown."""
    counts = live.counts()
    names = list(counts)
    if len(names) > max_lines:
        names.sort(key=lambda name: min(map(_STATES_BY_URGENCY.index, counts[name])))
    # A group's name need not begin its jobs' names, so a group of one is shown as that job.
    members = {group: name for name, group in store.names()} if store.run().source.accepts_jobs else {}
    rows = [_job_or_table_row(store, live, name, counts[name], members.get(name)) for name in names[:max_lines]]
    terminal.show("", *terminal.align_columns(rows))
    if len(names) > max_lines:
        terminal.show(f"  and {len(names) - max_lines:,} more; `mulligan status '*'` lists them all")


def _job_or_table_row(
    store: RunStore, live: LiveJobs, name: str, counts: Counter[str], member: str | None
) -> list[str]:
    """Return the two cells for a job, or for a table, whose rows are counted by state."""
    placeholder = summary.placeholder_of(store, name)
    if placeholder and counts.total() == 1:
        return [f"{name}/*", f"{placeholder.state:{_STATE_WIDTH}}  it has no rows yet"]
    is_alone = member is not None and counts.total() == 1
    job = store.job(member if member and is_alone else name)
    if job is None or (job.table_name and not is_alone) or (job.removed and job.state not in LIVE):
        return [f"{name}/*", documents.describe_counts(counts)]
    last = live.probe.updated(store.attempts(job)[-1]) if job.attempts else None
    return [job.name, f"{shown_state(job, last):{_STATE_WIDTH}}  {describe_state(job, last)}"]


def _show_stragglers(live: LiveJobs, hints: Hints) -> None:
    """Print the rows that have run far longer than their siblings, the longest first."""
    stragglers = [(job, attempt) for job, attempt in live.running() if job.id in live.stragglers]
    if not stragglers:
        return
    rows = []
    for job, attempt in stragglers[:_MAX_STRAGGLERS]:
        times = f"{format_duration(seconds_so_far(attempt))} so far, {_describe_usual(live, job)}"
        rows.append([job.name, short_id(attempt.backend_id), attempt.node or "", times])
    subject = plural(len(stragglers), "row has run far longer than its", "rows have run far longer than their")
    terminal.show("", f"{subject} siblings:", *terminal.align_columns(rows))
    if len(stragglers) > len(rows):
        terminal.show(f"  and {len(stragglers) - len(rows):,} more: {hints.command('status --running')}", wrap=False)


def _describe_usual(live: LiveJobs, job: JobRecord) -> str:
    return f"where most take {format_duration(live.stragglers[job.id])}"


# The list.


def _show_list(store: RunStore, live: LiveJobs, ids: list[int], max_rows: int | None) -> None:
    """Print a line for each of these jobs, with the backend's id, the node and the run time of its last attempt."""
    rows = _list_rows(store, live, ids[:max_rows])
    has_rows = False
    while batch := list(islice(rows, _ROWS_ALIGNED_TOGETHER)):
        lines = terminal.align_columns([_LIST_HEADER, *batch], right=[_LIST_HEADER.index("TIME")], indent="")
        header = next(lines)
        terminal.show(*([] if has_rows else ["", header]), *lines)
        has_rows = True
    if max_rows and len(ids) > max_rows:
        terminal.show(f"and {len(ids) - max_rows:,} more")
    elif not has_rows:
        terminal.show("", "No job matches.")


def _list_rows(store: RunStore, live: LiveJobs, ids: list[int]) -> Iterator[list[str]]:
    for job, attempts in documents.listed_jobs(store, ids):
        last = live.probe.updated(attempts[-1]) if attempts else None
        detail = describe_state(job, last, says_run_time=False)
        if job.id in live.stragglers:
            detail = f"a straggler, {_describe_usual(live, job)}"
        elif job.state is JobState.FAILED and last and not job.note:
            detail += f": {clipped(last.evidence or '', _MAX_EVIDENCE_LENGTH)}"
        if last is None:
            yield [job.name, job.state, "-", "-", "-", detail]
            continue
        run_time = format_duration(seconds_so_far(last)) if last.started else "-"
        yield [job.name, shown_state(job, last), short_id(last.backend_id) or "-", last.node or "-", run_time, detail]


def _job_document(store: RunStore, live: LiveJobs, job: JobRecord, attempts: list[AttemptRecord]) -> dict[str, Any]:
    """Return a job as the ledger has it, with what is known of its last attempt now."""
    last = live.probe.updated(attempts[-1]) if attempts else None
    document = documents.job_document(store, job, attempts)
    document["backend_id"] = last.backend_id if last else None
    document["elapsed"] = round(seconds_so_far(last), 3) if last and last.started else None
    document["straggler"] = job.id in live.stragglers
    document["observed"] = None
    if last and job.state in LIVE and last.key in live.probe.attempts:
        document["observed"] = {
            "state": shown_state(job, last),
            "started": documents.timestamp(last.started),
            "ended": documents.timestamp(last.ended),
            "exit_code": last.exit_code,
            "failed": last.cause is not None,
        }
    return document
