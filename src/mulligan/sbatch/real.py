"""Finding the real sbatch, when mulligan is on the PATH under that name."""

import os
import re

_SHIM = re.compile(rb"""mulligan["']?\s+sbatch\b|\bmulligan\.cli\b""")
_SHIM_BYTES = 4096


def find_sbatch() -> str | None:
    """Return the path of the first sbatch on the PATH that is not mulligan, or None if there is none."""
    candidates = (os.path.join(directory, "sbatch") for directory in os.get_exec_path())
    programs = (path for path in candidates if os.path.isfile(path) and os.access(path, os.X_OK))
    return next((os.path.abspath(path) for path in programs if not _is_mulligan(path)), None)


def _is_mulligan(path: str) -> bool:
    """Return whether a program is a link to the `mulligan` command, or a script that calls `mulligan sbatch`."""
    if not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as program:
        start = program.read(_SHIM_BYTES)
    return start.startswith(b"#!") and _SHIM.search(start) is not None
