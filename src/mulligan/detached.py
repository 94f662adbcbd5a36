"""Starting a mulligan command that goes on after its caller has logged out.

This uses only the standard library, so that a command which must return at once can afford to import it.
"""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence

_PRIVATE = 0o600


def command_line(arguments: Sequence[str]) -> list[str]:
    """Return the words that run this very mulligan. With -P, no file in the working directory can shadow a module."""
    return [sys.executable, "-P", "-m", "mulligan", *arguments]


def open_privately(path: str, flags: int) -> int:
    """Open a file that, if it is new, only its owner can read. This is an `opener` for `open`."""
    return os.open(path, flags, _PRIVATE)


def start(
    arguments: Sequence[str],
    log: str,
    cwd: str,
    env: Mapping[str, str] | None = None,
    pass_fds: Sequence[int] = (),
) -> "subprocess.Popen[bytes]":
    """Start `python -m mulligan ARGUMENTS` in `cwd`, appending its output to `log`, and return without waiting.

    It has a session of its own, so no hangup or Ctrl-C reaches it. Of the caller's descriptors it gets only `pass_fds`,
    since `$(...)` and ssh would wait for any that it held. Its environment is the caller's, unless `env` is given.
    """
    with open(log, "ab", opener=open_privately) as output:
        return subprocess.Popen(
            command_line(arguments),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=cwd,
            env=env,
            pass_fds=pass_fds,
            start_new_session=True,
        )
