"""Which program runs containers here."""

import shutil
import subprocess
from functools import cache

_PATIENCE = 20.0


@cache
def chosen(setting: str) -> str | None:
    """Return the engine to use, or None if none is installed. It may be down for now."""
    names = ("docker", "podman") if setting == "auto" else (setting,)
    installed = list(filter(None, map(shutil.which, names)))
    if len(installed) > 1:
        return next(filter(_answers, installed), installed[0])
    return installed[0] if installed else None


def _answers(program: str) -> bool:
    try:
        return not subprocess.run([program, "version"], capture_output=True, timeout=_PATIENCE).returncode
    except subprocess.TimeoutExpired:
        return True  # It is there, but slow.
    except OSError:
        return False
