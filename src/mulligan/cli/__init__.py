"""The command line.

`commands` parses the arguments and acts on them, `views` words the results for a terminal, `report` makes the HTML
report, and `single` wraps one command. This module is the entry point, and sets the process up and ends it.
"""

import atexit
import gc
import io
import os
import signal
import sys
from contextlib import suppress

from mulligan.model.exit_statuses import SIGNAL_EXIT_BASE

_STDERR = 2
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # Most objects are modules and jobs, which live until the process ends.


def main() -> None:
    """Run the `mulligan` command, and exit. A command that exits with -N makes the process die of signal N."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    exit_statuses: list[object] = []
    # Exit handlers run in reverse order, so this one runs after those of the SDKs.
    atexit.register(_exit_without_teardown, exit_statuses)
    _open_closed_streams()
    try:
        _run_command()
    except SystemExit as system_exit:
        exit_statuses.append(system_exit.code)
        raise


def _run_command() -> None:
    """Run what the command line asks for. This program is `mulligan sbatch` if it was called as `sbatch`."""
    program, *words = sys.argv
    if os.path.basename(program) == "sbatch":
        words.insert(0, "sbatch")
    if words[:1] == ["sbatch"]:
        from mulligan.cli import sbatch

        raise SystemExit(sbatch.main(words[1:]))
    _consume_debug_variable()
    from mulligan.cli.commands import mulligan

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Cron's locale may be ASCII.
    mulligan.main(prog_name="mulligan")


def _consume_debug_variable() -> None:
    """Obey MULLIGAN_DEBUG and remove it from the environment, so that it does exactly what `-v` does.

    Left there, it would be inherited by attempts, and would make a single command look unlike its earlier start.
    """
    if "MULLIGAN_DEBUG" in os.environ:
        from mulligan import debug

        debug.is_on()  # This reads the variable, and remembers the answer.
        del os.environ["MULLIGAN_DEBUG"]


def _exit_without_teardown(exit_statuses: list[object]) -> None:
    """Flush the output and end the process at once, if the command has given an exit status.

    The interpreter's own teardown is slow, and can crash a backend's thread that is still inside OpenSSL.
    """
    status = exit_statuses[0] if exit_statuses else None
    if not isinstance(status, int):
        return
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    if status < 0:
        _die_of_signal(-status)
    os._exit(status)


def _die_of_signal(number: int) -> None:
    """End the process by the signal itself. A shell stops its loop only then, and not for an exit status of 130."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(SIGNAL_EXIT_BASE + number)  # The first process of a container ignores the signal.


def _open_closed_streams() -> None:
    """Point each closed standard stream at the null device, or the next file opened would take its descriptor."""
    fd = os.open(os.devnull, os.O_RDWR)
    while fd <= _STDERR:
        os.set_inheritable(fd, True)
        fd = os.open(os.devnull, os.O_RDWR)
    os.close(fd)
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
