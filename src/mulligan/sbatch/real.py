"""Finding Slurm's own programs, even when mulligan is on the PATH under the name sbatch."""

import os
import re
from collections.abc import Iterator

_SHIM = re.compile(rb"""mulligan["']?\s+sbatch\b|\bmulligan\.cli\b""")
_SHIM_BYTES = 4096


def find_sbatch() -> str | None:
    """Return the path of the first sbatch on the PATH that is not mulligan, or None if there is none."""
    return next((path for path in _programs_named("sbatch") if not _is_mulligan(path)), None)


def find_scontrol() -> str:
    """Return the path of scontrol, since a job need not inherit the PATH."""
    return next(_programs_named("scontrol"), "/usr/bin/scontrol")


def _programs_named(name: str) -> Iterator[str]:
    candidates = (os.path.join(directory, name) for directory in os.get_exec_path())
    return (os.path.abspath(path) for path in candidates if os.path.isfile(path) and os.access(path, os.X_OK))


def _is_mulligan(path: str) -> bool:
    """Return whether a program is a link to the `mulligan` command, or a script that calls `mulligan sbatch`."""
    if not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as program:
        start = program.read(_SHIM_BYTES)
    return start.startswith(b"#!") and _SHIM.search(start) is not None
