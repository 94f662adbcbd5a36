"""Which program runs containers here."""

import shutil
import subprocess
from functools import cache

_PATIENCE = 20.0


def chosen(setting: str) -> str | None:
    """One that is named is used even if it does not answer, so that the command never runs outside its image."""
    return _first_to_answer() if setting == "auto" else shutil.which(setting) or setting


@cache
def _first_to_answer() -> str | None:
    return next(filter(_answers, filter(None, map(shutil.which, ("docker", "podman")))), None)


def _answers(program: str) -> bool:
    try:
        return not subprocess.run([program, "version"], capture_output=True, timeout=_PATIENCE).returncode
    except subprocess.TimeoutExpired:
        return True  # It is there, but slow.
    except OSError:
        return False
