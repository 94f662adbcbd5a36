"""Find the processes that belong to an attempt, and measure the memory that they hold.

An attempt's leader is the process that the supervisor started for it. The leader has a session of its own, and the
attempt's key in its environment. psutil is imported only where /proc will not do, to keep the supervisor small.
"""

import os
import signal
from abc import ABC, abstractmethod
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from mulligan.backends.local.supervisor import KEY_VARIABLE
from mulligan.backends.local.supervisor.cgroups import Cgroup
from mulligan.processes import become_subreaper, read_proc, with_descendants

_START_TIME_TOLERANCE = 3.0  # A process's start time is only as exact as the boot time.
_KIB = 1024


class MemoryUse(NamedTuple):
    """A MemoryUse is one measurement of an attempt's processes, in bytes."""

    held: int  # What they cannot do without, whether it is in memory or in swap.
    mapped: int = 0  # The most that any one of them has in mapped files, which are page cache.


class ProcessTrees(ABC):
    """ProcessTrees tells which processes belong to each of the running attempts."""

    def __init__(self) -> None:
        self.leaders: dict[str, int] = {}  # The pid of each running attempt's leader, by key.

    @abstractmethod
    def members(self, key: str, leader_is_alive: bool) -> list[int]:
        """Return an attempt's processes, parents before their children. An empty list is proof that none is left."""

    @abstractmethod
    def memory(self, pids: list[int], exact_above: float) -> MemoryUse:
        """Measure the memory of these processes.

        A quick sum may count shared pages many times. If it passes `exact_above`, a slow one counts them fairly.
        """

    def owner_of(self, orphan: int) -> str | None:
        """Return the key of the attempt to which an orphan belonged that has just been reaped, if that is known."""
        return None


def process_trees() -> ProcessTrees:
    """Return the best kind of ProcessTrees that this system allows."""
    return LinuxTrees() if become_subreaper() else PortableTrees()


class LinuxTrees(ProcessTrees):
    """LinuxTrees walks /proc. The supervisor is a subreaper and inherits every orphan, so no process can escape it."""

    def __init__(self) -> None:
        super().__init__()
        self._children_file = f"/proc/self/task/{os.getpid()}/children"
        self._owners: dict[int, set[str]] = {}  # For each orphan, the keys of the attempts to which it may belong.

    def members(self, key: str, leader_is_alive: bool) -> list[int]:
        if leader_is_alive:
            return with_descendants([self.leaders[key], *self._orphans_of(key)])
        orphans = self._orphans_of(key)
        if not orphans and self._owners:
            # An orphan of unknown origin may have ended during the search, and left a child that is this attempt's.
            orphans = self._orphans_of(key)
        return with_descendants(orphans)

    def memory(self, pids: list[int], exact_above: float) -> MemoryUse:
        # Mapped files are not held: the kernel can drop them, as it does under a cgroup's limit.
        statuses = [read_proc(f"/proc/{pid}/status") for pid in pids]
        held = sum(sum_fields(status, b"RssAnon:", b"RssShmem:", b"VmSwap:") for status in statuses)
        if len(pids) > 1 and held > exact_above:
            held = sum(map(_proportional_memory, pids))
        return MemoryUse(held, max((sum_fields(status, b"RssFile:") for status in statuses), default=0))

    def owner_of(self, orphan: int) -> str | None:
        candidates = self._owners.get(orphan, self.leaders.keys()) & self.leaders.keys()
        return candidates.pop() if len(candidates) == 1 else None

    def _orphans_of(self, key: str) -> list[int]:
        """Return the orphans that the supervisor has inherited, and that can belong to no attempt but this one."""
        children = map(int, read_proc(self._children_file).split())
        leaders = set(self.leaders.values())
        self._owners = {pid: self._possible_owners(pid) for pid in children if pid not in leaders}
        return [pid for pid, owners in self._owners.items() if owners <= {key}]

    def _possible_owners(self, orphan: int) -> set[str]:
        """Return the keys of the running attempts to which an orphan may belong.

        An orphan that has shed both its session and its key may belong to any attempt that ran when it was first
        seen. So it falls to whichever of those ends last.
        """
        candidates = self._owners.get(orphan, self.leaders.keys()) & self.leaders.keys()
        if len(candidates) > 1:
            with suppress(OSError):
                session = os.getsid(orphan)
                environment = read_proc(f"/proc/{orphan}/environ")
                for key in candidates:
                    if self.leaders[key] == session or f"{KEY_VARIABLE}={key}\0".encode() in environment:
                        return {key}
        return set(candidates)


def _proportional_memory(pid: int) -> int:
    """Return a process's memory, with each shared page divided among its users. Older kernels have only `smaps`."""
    rollup = read_proc(f"/proc/{pid}/smaps_rollup")
    if b"Pss_Anon:" in rollup:
        return sum_fields(rollup, b"Pss_Anon:", b"Pss_Shmem:", b"SwapPss:")
    return sum_fields(read_proc(f"/proc/{pid}/smaps"), b"Pss:", b"SwapPss:")


def sum_fields(text: bytes, *fields: bytes) -> int:
    """Add up these fields of a file in /proc, which are in KiB, and return bytes."""
    return _KIB * sum(int(line.split()[1]) for line in text.splitlines() if line.startswith(fields))


class PortableTrees(ProcessTrees):
    """PortableTrees looks through all of the machine's processes each time, as it must on macOS."""

    def members(self, key: str, leader_is_alive: bool) -> list[int]:
        found = ProcessSnapshot().members(key, self.leaders[key])
        if not found and not leader_is_alive:
            # A process whose parent ended during the first search is found by the second.
            found = ProcessSnapshot().members(key, self.leaders[key])
        return found

    def memory(self, pids: list[int], exact_above: float) -> MemoryUse:
        held = sum(_portable_memory(pid, with_shared=True) for pid in pids)
        if held > exact_above:
            held = sum(_portable_memory(pid, with_shared=False) for pid in pids)
        return MemoryUse(held)


def _portable_memory(pid: int, with_shared: bool) -> int:
    """Return a process's resident memory. Shared pages can be left out only where the system lets us see them."""
    import psutil

    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if not with_shared:
            with suppress(psutil.AccessDenied):
                return process.memory_full_info().uss
        return process.memory_info().rss
    return 0


class ProcessSnapshot:
    """A ProcessSnapshot lists every live process on the machine, by key, session and parent.

    It finds an attempt's processes without being their ancestor: on macOS, and anywhere after a supervisor has died.
    """

    def __init__(self) -> None:
        import psutil

        self._by_key: defaultdict[str | None, list[int]] = defaultdict(list)
        self._by_session: defaultdict[int, list[int]] = defaultdict(list)
        self._by_parent: defaultdict[int, list[int]] = defaultdict(list)
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.status() != psutil.STATUS_ZOMBIE:
                    self._by_parent[process.ppid()].append(process.pid)
                    self._by_session[os.getsid(process.pid)].append(process.pid)
                    self._by_key[process.environ().get(KEY_VARIABLE)].append(process.pid)

    def members(self, key: str, session: int | None) -> list[int]:
        """Return the processes that have an attempt's key or are in its session, and all of their descendants."""
        in_session = self._by_session[session] if session else []
        found = list(dict.fromkeys([*in_session, *self._by_key[key]]))
        for pid in found:  # The list grows as it is walked.
            found.extend(child for child in self._by_parent[pid] if child not in found)
        return found

    def left_of(self, key: str, leader: int | None, started: float | None, cgroup_path: str | None) -> set[int]:
        """Return the processes that are left of an attempt whose supervisor has gone."""
        session = leader if leader and self._is_attempts_session(key, leader, started or 0) else None
        left = set(self.members(key, session))
        if cgroup_path:
            left.update(Cgroup(cgroup_path).pids())
        return left - {os.getpid()}

    def kill_attempt(self, key: str, leader: int | None, started: float | None, cgroup_path: str | None) -> bool:
        """Kill what is left of an attempt whose supervisor cannot, and return whether there was anything.

        The controller does this so that a retry never runs beside the attempt before it.
        """
        has_killed = False
        for victim in self.left_of(key, leader, started, cgroup_path):
            with suppress(OSError):
                os.kill(victim, signal.SIGKILL)
                has_killed = True
        if cgroup_path and not has_killed:
            Cgroup(cgroup_path).remove()
        return has_killed

    def _is_attempts_session(self, key: str, leader: int, started: float) -> bool:
        """Return whether the session `leader` is still the attempt's. Its number may since have gone to a stranger."""
        import psutil

        with suppress(psutil.Error):
            if abs(psutil.Process(leader).create_time() - started) < _START_TIME_TOLERANCE:
                return True
        return not set(self._by_session[leader]).isdisjoint(self._by_key[key])
