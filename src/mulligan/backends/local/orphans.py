"""Ending what a dead supervisor left running, so that its retry does not run beside it."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress

import psutil

from mulligan.backends.local.supervisor.cgroups import Cgroup
from mulligan.backends.local.supervisor.portable import Census

_SAME_START = 3.0  # A process's start time is only as exact as the boot time.
_PATIENCE = 20.0


def kill(census: Census, key: str, pid: int | None, started: float | None, cgroup: str | None) -> bool:
    """Returns whether there was anything to kill."""
    is_ours = pid is not None and (
        _began_at(pid, started or 0) or not set(census.by_session[pid]).isdisjoint(census.by_key[key])
    )
    victims = census.members(key, pid if is_ours else None) + (Cgroup(cgroup).pids() if cgroup else [])
    found = False
    for victim in set(victims) - {os.getpid()}:
        with suppress(OSError):
            os.kill(victim, signal.SIGKILL)
            found = True
    if cgroup and not found:
        Cgroup(cgroup).remove()
    return found


def remove_container(removal: Sequence[str]) -> None:
    with suppress(OSError, subprocess.TimeoutExpired):
        subprocess.run(removal, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE)


def _began_at(pid: int, started: float) -> bool:
    """The number alone may since have been given to a stranger."""
    try:
        return abs(psutil.Process(pid).create_time() - started) < _SAME_START
    except psutil.Error:
        return False
