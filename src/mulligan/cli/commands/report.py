"""`mulligan report`, which saves the HTML report."""

import os

import click

from mulligan.cli import options, terminal
from mulligan.cli.lookup import view_run
from mulligan.cli.report import page, saving
from mulligan.cli.report.snapshot import take_snapshot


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
    saving.refuse_another_file(output)
    with view_run(state, run_name) as (_, store):
        snapshot = take_snapshot(store)
    saving.save_page(output, page.render(snapshot))
    if output != saving.STANDARD_OUTPUT:
        terminal.show(f'Wrote the report of "{store.name}" to {os.path.abspath(output)}')
