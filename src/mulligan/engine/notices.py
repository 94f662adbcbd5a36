"""What `notify` is given. It is public: fields may be added, but never changed."""

from typing import Any

from msgspec.structs import asdict

from mulligan.ledger import reports
from mulligan.ledger.book import Book
from mulligan.ledger.records import JobRecord
from mulligan.model.masking import mask_name
from mulligan.model.states import JobState
from mulligan.model.text import plural, printable

_MOST_FAILURES_IN_TEXT = 5


def gave_up(book: Book, job: JobRecord) -> dict[str, Any]:
    attempts = book.attempts(job)
    failure = reports.failure_of(job, attempts)
    name = mask_name(job.name)
    text = f"{book.name}: {name} gave up after {plural(len(attempts), 'attempt')}. {_cause(failure)}"
    return {
        "event": "gave_up",
        "run": book.name,
        "job": name,
        "state": job.state,
        **{key: value for key, value in asdict(failure).items() if key != "jobs"},
        "attempts": reports.job_document(book, job, attempts)["attempts"],
        "text": printable(text),
    }


def held(book: Book, table: str, rows: int, reason: str | None) -> dict[str, Any]:
    text = printable(f"{book.name}: {plural(rows, 'row')} of {table} are held, since {reason}")
    return {"event": "held", "run": book.name, "state": JobState.HELD, "table": table, "rows": rows, "text": text}


def run_ended(book: Book) -> dict[str, Any]:
    run = reports.run_document(book)
    failures = reports.failure_groups(book)
    for failure in failures:
        failure.jobs = list(map(mask_name, failure.jobs))
    lines = [f"{book.name} {run['state']}: {reports.describe_counts(reports.totals(book))}"]
    for failure in failures[:_MOST_FAILURES_IN_TEXT]:
        others = f" and {len(failure.jobs) - 1:,} more" if len(failure.jobs) > 1 else ""
        lines.append(f"{failure.jobs[0]}{others}. {_cause(failure)}")
    text = "\n".join(map(printable, lines))
    return {"event": "run_ended", **run, "failures": [asdict(failure) for failure in failures], "text": text}


def _cause(failure: reports.FailureGroup) -> str:
    return f"{failure.cause}: {failure.evidence}"
