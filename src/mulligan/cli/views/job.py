"""One job, as `why` prints it."""

from functools import cache

from mulligan.cli import terminal
from mulligan.ledger.records import JobRecord
from mulligan.ledger.run_store import RunStore
from mulligan.ledger.size_advice import SizeAdviser
from mulligan.ledger.why import explain_job

_adviser_of = cache(SizeAdviser)  # So that the stories of many rows read their table once.


def show_job(store: RunStore, job: JobRecord) -> None:
    """Print a job's headline, a table of its attempts, and any advice."""
    explanation = explain_job(store, job, _adviser_of(store))
    terminal.show_headline(explanation.subject, explanation.state, explanation.detail)
    terminal.show(*explanation.lines)
