"""Starting a command in a session of its own."""

import errno
import os
import signal
from contextlib import suppress
from typing import NoReturn

from mulligan.backends.local.supervisor.cgroups import Cgroup

# Python ignores the first two, and `nohup` or `&` the next three. A child would inherit that.
_RESTORED = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


def spawn(argv: list[str], env: dict[str, str], streams: tuple[int, int, int], cgroup: Cgroup | None) -> int:
    """Run in the current directory, since `posix_spawn` cannot change it."""
    program = _find(argv[0], env.get("PATH", os.defpath))
    if not cgroup:
        with suppress(NotImplementedError):  # Conda's Python, built for old systems, cannot spawn a session.
            return _quickly(program, argv, env, streams)
    return os.fork() or _become(program, argv, env, streams, cgroup)


def _quickly(program: str, argv: list[str], env: dict[str, str], streams: tuple[int, ...]) -> int:
    actions = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(streams)]
    try:
        return os.posix_spawn(program, argv, env, file_actions=actions, setsid=True, setsigdef=_RESTORED)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    return os.posix_spawn("/bin/sh", _by_sh(program, argv), env, file_actions=actions, setsid=True, setsigdef=_RESTORED)


def _by_sh(program: str, argv: list[str]) -> list[str]:
    """What `execvp` does with a script that has no `#!` line."""
    return ["sh", program, *argv[1:]]


def _find(name: str, search_path: str) -> str:
    if "/" in name:
        os.stat(name)
        return name
    for directory in search_path.split(os.pathsep):
        candidate = os.path.join(directory or ".", name)
        if os.access(candidate, os.X_OK) and not os.path.isdir(candidate):
            return candidate
    raise FileNotFoundError(errno.ENOENT, "command not found", name)


def _become(
    program: str, argv: list[str], env: dict[str, str], streams: tuple[int, ...], cgroup: Cgroup | None
) -> NoReturn:
    """Join the cgroup before the command can allocate or fork."""
    status = 126
    try:
        for number in _RESTORED:
            signal.signal(number, signal.SIG_DFL)
        os.setsid()
        for target, fd in enumerate(streams):
            os.dup2(fd, target)
        if cgroup:
            with suppress(OSError):  # The watchdog notices, and keeps the limit itself.
                cgroup.write("cgroup.procs", 0)
        try:
            os.execve(program, argv, env)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
        os.execve("/bin/sh", _by_sh(program, argv), env)
    except OSError as error:
        status = exit_status_for(error)
        os.write(2, os.fsencode(f"{argv[0]}: {error.strerror}\n"))
    finally:
        os._exit(status)


def exit_status_for(error: OSError) -> int:
    return 127 if error.errno == errno.ENOENT else 126
