"""Which processes belong to an attempt, and how much memory they hold."""

import os
from abc import ABC, abstractmethod
from contextlib import suppress

from mulligan.backends.local.supervisor import KEY_VARIABLE
from mulligan.processes import become_subreaper, children, read


class Trees(ABC):
    def __init__(self) -> None:
        self.leaders: dict[str, int] = {}  # By key. Each leads a session of its own.

    @abstractmethod
    def members(self, key: str, leader_is_alive: bool) -> list[int]:
        """Parents before their children."""

    @abstractmethod
    def memory(self, pids: list[int], suspicious: float) -> int:
        """A quick sum, which may count shared pages many times. Above `suspicious`, a slower and fair one."""


def best_available() -> Trees:
    if become_subreaper():
        return LinuxTrees()
    from mulligan.backends.local.supervisor.portable import PortableTrees

    return PortableTrees()


class LinuxTrees(Trees):
    """As a subreaper this process inherits every orphan, so nothing can leave its sight."""

    def __init__(self) -> None:
        super().__init__()
        self._own_children = f"/proc/self/task/{os.getpid()}/children"
        self._suspects: dict[int, set[str]] = {}

    def members(self, key: str, leader_is_alive: bool) -> list[int]:
        leaders = set(self.leaders.values())
        orphans = [pid for pid in map(int, read(self._own_children).split()) if pid not in leaders]
        self._suspects = {pid: self._owners(pid) for pid in orphans}
        found = [self.leaders[key]] if leader_is_alive else []
        found += [pid for pid, owners in self._suspects.items() if owners <= {key}]
        for pid in found:  # Grows as it is walked.
            found.extend(children(pid))
        return found

    def _owners(self, orphan: int) -> set[str]:
        """One that has shed both its session and its mark belongs to whichever suspect ends last."""
        suspects = self._suspects.get(orphan, self.leaders.keys()) & self.leaders.keys()
        if len(suspects) <= 1:
            return set(suspects)
        with suppress(OSError):
            session, environment = os.getsid(orphan), read(f"/proc/{orphan}/environ")
            for key in suspects:
                if self.leaders[key] == session or f"{KEY_VARIABLE}={key}\0".encode() in environment:
                    return {key}
        return set(suspects)

    def memory(self, pids: list[int], suspicious: float) -> int:
        # Mapped files are left out: the kernel can drop them, as it does under a cgroup's limit.
        quick = {pid: _kibibytes(f"/proc/{pid}/status", (b"RssAnon:", b"RssShmem:")) for pid in pids}
        if len(pids) == 1 or sum(quick.values()) <= suspicious:
            return sum(quick.values())
        return sum(_fair_share(pid) for pid in pids)


def _fair_share(pid: int) -> int:
    return _kibibytes(f"/proc/{pid}/smaps_rollup", (b"Pss_Anon:", b"Pss_Shmem:")) or _kibibytes(
        f"/proc/{pid}/smaps", (b"Pss:",)
    )


def _kibibytes(path: str, fields: tuple[bytes, ...]) -> int:
    return 1024 * sum(int(line.split()[1]) for line in read(path).splitlines() if line.startswith(fields))
