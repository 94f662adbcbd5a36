"""From a controller's request to a running attempt."""

import os
from contextlib import ExitStack, suppress
from typing import Any

from mulligan.backends.local.supervisor import KEY_VARIABLE, cgroups
from mulligan.backends.local.supervisor.attempt import Attempt
from mulligan.backends.local.supervisor.checkpoints import Checkpoints
from mulligan.backends.local.supervisor.client import Client
from mulligan.backends.local.supervisor.drain import Drain
from mulligan.backends.local.supervisor.feed import Feed
from mulligan.backends.local.supervisor.spawn import exit_status_for, spawn
from mulligan.backends.local.supervisor.trees import best_available

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND


class AlreadyClaimedError(Exception):
    """A controller has declared that this attempt never starts."""


class LaunchError(Exception):
    def __init__(self, stage: str, error: OSError) -> None:
        self.record = {
            "failed": stage,
            "errno": error.errno,
            "path": error.filename,
            "error": error.strerror,
            "status": exit_status_for(error) if stage == "command" else None,
        }


class Launcher:
    def __init__(self) -> None:
        self._trees = best_available()
        self._cgroup_parents: dict[str | None, cgroups.Cgroup | None] = {}

    def start(
        self, launch: dict[str, Any], client: Client, checkpoints: Checkpoints
    ) -> tuple[Attempt, cgroups.Cgroup | None]:
        stage, cgroup, feed = "log", None, None
        drains: list[Drain] = []
        with ExitStack() as opened:
            try:
                log = _closing(opened, _claim(launch["log"]))
                stdout = _closing(opened, os.open(launch["stdout"], _NEW_FILE, 0o600)) if launch["stdout"] else log
                if launch["checkpoint"]:
                    checkpoints.provide(launch["checkpoint"])
                stdin, feed = _open_stdin(launch, client)
                _closing(opened, stdin)
                stage = "workdir"
                os.chdir(launch["workdir"])
                stage = "command"
                cgroup = self._cgroup_for(launch, client)
                env = {**client.env, "PWD": launch["workdir"], **launch["env"], KEY_VARIABLE: launch["key"]}
                for file in dict.fromkeys([stdout, log]):
                    drains.append(Drain(file))
                    _closing(opened, drains[-1].inlet)
                opened.callback(os.umask, os.umask(client.umask))
                pid = spawn(launch["argv"], env, (stdin, drains[0].inlet, drains[-1].inlet), cgroup)
            except OSError as error:
                if stage != "log":
                    with suppress(OSError):
                        os.write(log, os.fsencode(f"mulligan: {error.filename or stage}: {error.strerror}\n"))
                _undo(cgroup, feed, drains)
                raise LaunchError(stage, error) from error
        return Attempt(launch, pid, self._trees, cgroup, feed, drains), cgroup

    def _cgroup_for(self, launch: dict[str, Any], client: Client) -> cgroups.Cgroup | None:
        if not launch["memory"]:
            return None
        setting = client.env.get("MULLIGAN_CGROUP")
        if setting not in self._cgroup_parents:
            self._cgroup_parents[setting] = cgroups.delegated(setting)
        parent = self._cgroup_parents[setting]
        return parent.limited_child(f"mulligan-{launch['key']}", launch["memory"]) if parent else None


def _claim(log: str) -> int:
    """Whoever creates the log owns the attempt."""
    try:
        try:
            return os.open(log, _NEW_FILE, 0o600)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(log), exist_ok=True)
            return os.open(log, _NEW_FILE, 0o600)
    except FileExistsError:
        raise AlreadyClaimedError from None


def _open_stdin(launch: dict[str, Any], client: Client) -> tuple[int, Feed | None]:
    return (os.open(launch["stdin"], os.O_RDONLY), None) if launch["stdin"] else client.open_stdin()


def _closing(stack: ExitStack, fd: int) -> int:
    stack.callback(os.close, fd)
    return fd


def _undo(cgroup: cgroups.Cgroup | None, feed: Feed | None, drains: list[Drain]) -> None:
    for drain in drains:
        drain.close()
    if cgroup:
        cgroup.remove()
    if feed:
        feed.close()
