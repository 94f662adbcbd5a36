import os
import sys

import click

from mulligan.cli import options, terminal
from mulligan.cli.finding import open_run
from mulligan.cli.report import files, page, snapshots

_STANDARD_OUTPUT = "-"


@click.command()
@click.option(
    "-o",
    "--output",
    default="mulligan-report.html",
    show_default=True,
    type=click.Path(dir_okay=False, readable=False, allow_dash=True),
    help="Where to write it. - is standard output.",
)
@options.which_run
def report(output: str, run_name: str | None, state: str | None) -> None:
    """Write a run's report, as one HTML page.

    It shows what finished, what gave up and why, what it cost and what to change, and it needs no network.

    \b
    Examples:
      mulligan report
      mulligan report --run nightly -o nightly.html
    """
    with open_run(state, run_name) as (_, book):
        snapshot = snapshots.take(book)
    html = page.render(snapshot)
    if output == _STANDARD_OUTPUT:
        sys.stdout.buffer.write(html)
        sys.stdout.flush()
    else:
        files.write_privately(output, html)
        terminal.show(f'Wrote the report of "{book.name}" to {os.path.abspath(output)}')
