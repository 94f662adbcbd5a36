"""`mulligan audit`, which says what failed in Slurm's history, what that cost, and what to ask for."""

import os
import pwd
import re
import time
from datetime import datetime

import click

from mulligan.audit.auditor import make_audit
from mulligan.cli import options, terminal
from mulligan.cli.report import saving
from mulligan.cli.views.audit import show_attempts, show_audit
from mulligan.model.errors import InputError
from mulligan.model.resources import parse_duration
from mulligan.model.text import quoted

_EARLIEST_YEAR = 2000


@click.command()
@click.option("--since", default="30d", show_default=True, metavar="WHEN", help="How far back to go, or a date.")
@click.option("-u", "--user", metavar="USER", help="Whose jobs to audit. Default: yours.")
@click.option("--all", "is_for_all", is_flag=True, help="Audit every user's jobs that Slurm lets you see.")
@click.option("--attempts", "lists_attempts", is_flag=True, help="List each attempt, with what it used, instead.")
@click.option("--full", "is_full", is_flag=True, help="Read every log and every job's steps, however many there are.")
@click.option(
    "-o",
    "--output",
    metavar="FILE.html",
    type=click.Path(dir_okay=False, readable=False, allow_dash=True),
    help="Also write it as one HTML page. - is standard output.",
)
@options.as_json
def audit(
    since: str,
    user: str | None,
    is_for_all: bool,
    lists_attempts: bool,
    is_full: bool,
    output: str | None,
    as_json: bool,
) -> None:
    """Say why past Slurm jobs failed, what that cost, and what to ask for next time.

    It reads Slurm's accounting and the jobs' logs, whoever submitted them, and changes nothing.

    \b
    Examples:
      mulligan audit
      mulligan audit --since 7d -o audit.html
      mulligan audit --all --since 2027-01-01 --json
    """
    if user is not None and (is_for_all or not user.strip()):
        raise InputError("Give either --user with a name, or --all.")
    if output == saving.STANDARD_OUTPUT and (as_json or lists_attempts):
        raise InputError("Standard output cannot take both the page and the rest. Give -o a file.")
    if output is not None:
        saving.refuse_another_file(output)
    now = int(time.time()) + 1  # sacct leaves out the last second.
    result = make_audit(_parse_since(since, now), now, None if is_for_all else user or _own_name(), is_full)
    if output is not None:
        from mulligan.cli.report import audit_page

        saving.save_page(output, audit_page.render(result))
    if output == saving.STANDARD_OUTPUT:
        return
    if as_json:
        from mulligan.audit import documents

        workloads = map(documents.workload_document, result.workloads)
        attempts = documents.attempt_documents(result)
        terminal.show_json(documents.audit_document(result), workloads=workloads, attempts=attempts)
    elif lists_attempts:
        show_attempts(result)
    else:
        show_audit(result)
    if output is not None:
        terminal.say(f"Wrote the page to {os.path.abspath(output)}")


def _parse_since(text: str, now: int) -> int:
    """Return the time that a duration such as 30d, or a local date such as 2027-01-31, stands for."""
    advice = "Write it like 12h, 30d or 2027-01-31."
    try:
        if re.match(r"\s*\d{4}-\d\d-", text):
            moment = datetime.fromisoformat(text.strip())
        else:
            moment = datetime.fromtimestamp(now - parse_duration(text))
    except ValueError:
        raise InputError(f"--since {quoted(text)} is neither a duration nor a date. {advice}") from None
    if moment.year < _EARLIEST_YEAR or moment.timestamp() >= now:
        raise InputError(f"--since {quoted(text)} is not in the recent past. {advice}")
    return int(moment.timestamp())


def _own_name() -> str:
    """Return this user's name, or the number where there is none. $USER may be another's, as under sudo."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())
