"""Naming and making a state directory. This imports little, since `mulligan sbatch` needs it and has no ledger."""

import os
from contextlib import suppress

STATE_DIRECTORY = ".mulligan"


def choose_state_directory(given: str | os.PathLike[str] | None = None, default: str = STATE_DIRECTORY) -> str:
    """Return the absolute path of the state directory that was given, or else of MULLIGAN_STATE, or else `default`."""
    return os.path.abspath(given or os.environ.get("MULLIGAN_STATE") or default)


def make_state_directory(directory: str) -> None:
    """Make a state directory that is private and ignored by git. One with other things in it keeps its mode."""
    os.makedirs(directory, 0o700, exist_ok=True)
    if not os.listdir(directory):
        with suppress(PermissionError):
            os.chmod(directory, 0o700)
        with open(os.path.join(directory, ".gitignore"), "w") as ignore:
            ignore.write("*\n")
