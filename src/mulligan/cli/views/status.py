"""A run as `status` shows it: its summary, with a line for each job or table."""

from collections import Counter

from mulligan.cli import terminal
from mulligan.cli.hints import Hints
from mulligan.cli.views import summary
from mulligan.ledger.documents import describe_counts, job_documents, run_document
from mulligan.ledger.run_store import RunStore
from mulligan.ledger.why import describe_state
from mulligan.model.states import LIVE, JobState

_MAX_LINES = 40
_STATES_BY_URGENCY = ["failed", "running", "queued", "held", "cancelled", "waiting", "blocked", "succeeded"]
_STATE_WIDTH = max(map(len, _STATES_BY_URGENCY))


def show(store: RunStore, hints: Hints) -> None:
    """Print a run's status, as of one instant. If there are too many lines, the most urgent are shown."""
    with store.transaction(writes=False):
        summary.show_headline(store)
        if summary.lacks_controller(store, store.run()):
            terminal.show("No controller is driving it now, so attempts may have ended since this was recorded.")
        counts = store.counts()
        names = list(counts)
        if len(names) > _MAX_LINES:
            names.sort(key=lambda name: min(map(_STATES_BY_URGENCY.index, counts[name])))
        # A group's name need not begin its jobs' names, so a group of one is shown as that job.
        members = {group: name for name, group in store.names()} if store.run().source.accepts_jobs else {}
        rows = [_job_or_table_row(store, name, counts[name], members.get(name)) for name in names[:_MAX_LINES]]
        terminal.show("", *terminal.align_columns(rows))
        if len(names) > _MAX_LINES:
            terminal.show(f"  and {len(names) - _MAX_LINES:,} more; --json lists them all")
        summary.show_details(store, hints)


def show_json(store: RunStore) -> None:
    """Print a run, its jobs and their attempts as one JSON document, as of one instant."""
    with store.transaction(writes=False):
        terminal.show_json(run_document(store), jobs=job_documents(store))


def _job_or_table_row(store: RunStore, name: str, counts: Counter[JobState], member: str | None) -> list[str]:
    """Return the two cells for a job, or for a table, whose rows are counted by state."""
    placeholder = summary.placeholder_of(store, name)
    if placeholder and counts.total() == 1:
        return [f"{name}/*", f"{placeholder.state:{_STATE_WIDTH}}  it has no rows yet"]
    is_alone = member is not None and counts.total() == 1
    job = store.job(member if member and is_alone else name)
    if job is None or (job.table_name and not is_alone) or (job.removed and job.state not in LIVE):
        return [f"{name}/*", describe_counts(counts)]
    last_attempt = store.attempts(job)[-1] if job.attempts else None
    return [job.name, f"{job.state:{_STATE_WIDTH}}  {describe_state(job, last_attempt)}"]
