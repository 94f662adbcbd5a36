"""The `mulligan` command and the table of its subcommands.

A subcommand's module is imported only when that subcommand is asked for, which keeps start-up and `--help` fast.
"""

import errno
import os
import signal
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from mulligan import __version__
from mulligan.cli.terminal import say
from mulligan.model.errors import BusyError, MulliganError
from mulligan.model.exit_statuses import BAD_INPUT_STATUS, BUSY_STATUS
from mulligan.model.text import did_you_mean, mask

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


class _Subcommand(NamedTuple):
    """What is known of a subcommand without importing it. Its function has its name."""

    module: str
    summary: str
    uses_backends: bool = False  # Such a subcommand is given `-v`.


_SUBCOMMANDS = {
    "run": _Subcommand("run", "Run a jobs file, a table or one command.", uses_backends=True),
    "check": _Subcommand("check", "Validate, and show what would run now and why.", uses_backends=True),
    "status": _Subcommand("status", "Show how a run stands.", uses_backends=True),
    "runs": _Subcommand("status", "List the runs."),
    "why": _Subcommand("status", "Explain each attempt: its evidence, cause and decision.", uses_backends=True),
    "logs": _Subcommand("logs", "Print an attempt's output.", uses_backends=True),
    "retry": _Subcommand("retry", "Give jobs that gave up fresh budgets, and go on.", uses_backends=True),
    "resume": _Subcommand("resume", "Drive every unfinished run of this state directory.", uses_backends=True),
    "accept": _Subcommand("accept", "Take the present results as good, stale or made by hand.", uses_backends=True),
    "cancel": _Subcommand("cancel", "Stop jobs, or the whole run.", uses_backends=True),
    "diagnose": _Subcommand("diagnose", "Say why a log, or any cluster's job, shows a failure.", uses_backends=True),
    "sbatch": _Subcommand("adopt", "Submit a Slurm job as sbatch does, and retry it if it fails."),
    "adopt": _Subcommand("adopt", "Look after Slurm jobs that other code submitted.", uses_backends=True),
    "audit": _Subcommand("audit", "Say why past Slurm jobs failed, and what that cost.", uses_backends=True),
    "report": _Subcommand("report", "Write a run's story as one HTML page."),
    "share": _Subcommand("share", "Let a Unix group read the runs' status and masked evidence."),
    "simulate": _Subcommand("simulate", "Compare retry policies on a virtual clock."),
    "clean": _Subcommand("clean", "Delete a run's history, logs and checkpoints.", uses_backends=True),
    "completion": _Subcommand("tooling", "Print the script that lets a shell complete these commands."),
    "schema": _Subcommand("tooling", "Print a JSON Schema of the jobs file, for editors."),
}


def _turn_on_debug_log(ctx: click.Context, _: click.Parameter, is_given: bool) -> None:
    if is_given and not ctx.resilient_parsing:  # Parsing is resilient while a shell completes a word.
        from mulligan import debug

        debug.turn_on()


_VERBOSE = click.Option(
    ["-v", "--verbose"],
    is_flag=True,
    expose_value=False,
    callback=_turn_on_debug_log,
    help="Log what is sent to backends, and their answers. Also MULLIGAN_DEBUG=1.",
)


class _LazyGroup(click.Group):
    """A group that imports each subcommand on demand, and turns its errors into a message and an exit status."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_SUBCOMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, subcommand.summary) for name, subcommand in _SUBCOMMANDS.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        """Offer the subcommands and options that start with `incomplete`. click's own method would import them all."""
        from click.shell_completion import CompletionItem

        names = [name for name in _SUBCOMMANDS if name.startswith(incomplete)]
        subcommands = [CompletionItem(name, help=_SUBCOMMANDS[name].summary) for name in names]
        return subcommands + click.Command.shell_complete(self, ctx, incomplete)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Import a subcommand and return it, or fail with the closest name."""
        subcommand = _SUBCOMMANDS.get(cmd_name)
        if subcommand is None:
            if ctx.resilient_parsing:
                return None
            ctx.fail(f'There is no command "{cmd_name}".{did_you_mean(cmd_name, _SUBCOMMANDS)}')
        command: click.Command = getattr(import_module(f"{__name__}.{subcommand.module}"), cmd_name)
        if subcommand.uses_backends and _VERBOSE not in command.params:
            command.params.append(_VERBOSE)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        """Run the subcommand. An error that the user can mend is reported without a traceback."""
        try:
            return super().invoke(ctx)
        except MulliganError as error:
            say(*mask(str(error), os.environ).split("\n"))
            ctx.exit(BUSY_STATUS if isinstance(error, BusyError) else BAD_INPUT_STATUS)
        except KeyboardInterrupt as interruption:
            ctx.exit(-getattr(interruption, "signal_number", signal.SIGINT))  # A RunInterrupted has one.
        except OSError as error:
            if error.errno == errno.EPIPE:  # click ends quietly when the reader has left.
                raise
            say(f"Cannot use {error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}.")
            ctx.exit(BAD_INPUT_STATUS)


@click.group(
    cls=_LazyGroup,
    params=[_VERBOSE],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, message="%(prog)s %(version)s")
def mulligan() -> None:
    """Run batch jobs, and retry each failure in the way that cures its cause.

    \b
    Examples:
      mulligan run jobs.yaml
      mulligan run --memory 4G -- ./analyse.py
      mulligan why
    """
