"""The command line. `commands` parses and acts, `views` words the results, and `single` wraps one command."""

import atexit
import gc
import io
import os
import sys
from contextlib import suppress

_STDERR = 2
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # Most are modules and jobs, which live to the end.


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    status: list[object] = []
    atexit.register(_leave_threads_behind, status)  # First, so that it runs after the SDKs have tidied up.
    _open_closed_streams()
    if sys.argv[1:2] == ["run"]:
        from mulligan.backends.local.starting import start_a_spare

        start_a_spare()
    from mulligan.cli.commands import mulligan

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Cron's locale may be ASCII.
    try:
        mulligan.main(prog_name="mulligan")
    except SystemExit as ending:
        status.append(ending.code)
        gc.freeze()  # Or Python would search them all for cycles on its way out.
        raise


def _leave_threads_behind(status: list[object]) -> None:
    """A request that is still under way can crash the process, if OpenSSL is torn down beneath it."""
    from threading import active_count

    if active_count() > 1 and status and isinstance(status[0], int):
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(status[0])


def _open_closed_streams() -> None:
    """Otherwise the next file opened would take their place."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        os.set_inheritable(fd, True)
    os.close(fd)
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
