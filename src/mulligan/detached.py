"""Starting a mulligan command that goes on after its caller has logged out.

This imports nothing heavy, so that a command which must return at once can afford to import it.
"""

import subprocess
import sys
from collections.abc import Mapping, Sequence

from mulligan.private_files import open_privately


def command_line(arguments: Sequence[str]) -> list[str]:
    """Return the words that run this very mulligan. With -P, no file in the working directory can shadow a module."""
    return [sys.executable, "-P", "-m", "mulligan", *arguments]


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
