"""Inspect live processes: what each has open, and how much work it has done.

Linux shows all of this in /proc. Elsewhere psutil shows a part of it. psutil is imported only where it is needed,
because the local supervisor imports this module and must stay small.
"""

import fcntl
import os
import re
import stat
import sys
import termios
from collections.abc import Iterable
from contextlib import suppress

Pipe = tuple[int, int]  # A pipe's identity: its device and inode.

UNKILLABLE_AFTER = 10.0  # A process that outlasts a KILL by this long is stuck in the kernel, or runs as another user.
PORTABLE_VARIABLE = "_MULLIGAN_PORTABLE"  # Makes Linux use the fallbacks for macOS, to test them.

_PR_SET_CHILD_SUBREAPER = 36
_READ_SIZE = 16 * 1024
_PROGRAM_ON_STDIN = rb"([^\0]*/)?((ba|da|z)?sh|python[0-9.]*|perl|ruby|node)\0(-[eux]+\0)*(-s?\0.*)?"

# Positions among the fields of /proc/PID/stat that follow the process's name.
_STAT_STATE = 0
_STAT_PARENT = 1
_STAT_CPU_TICKS = slice(11, 15)
_STAT_THREADS = 17


class Process:
    """A Process describes one process as it was at one moment."""

    def __init__(self, pid: int, parent: int, name: str, cpu_seconds: float) -> None:
        self.pid = pid
        self.parent = parent
        self.name = name
        self.cpu_seconds = cpu_seconds  # Includes the time of the children that it has waited for.
        self.bytes_written = 0
        self.files: set[str] = set()  # The regular files that it has open for writing.
        self.shows_pipes = False  # Whether the attributes below are known, as they are only on Linux.
        self.reads: set[Pipe] = set()
        self.writes: set[Pipe] = set()
        self.inputs: dict[Pipe, int] = {}  # The unread bytes of its standard input and of the named pipes it reads.
        self.reads_its_program = False  # As in `python - <<EOF`, where the pipe carries code and no data.


def current_umask() -> int:
    """Return this process's umask. The only way to read it is to set it, so for that moment it is a strict one."""
    umask = os.umask(0o077)
    os.umask(umask)
    return umask


def describe(pids: Iterable[int]) -> list[Process]:
    """Describe those of these processes that are alive."""
    describe_one = _describe_from_proc if has_proc() else _describe_from_psutil
    return [process for process in map(describe_one, pids) if process]


def has_proc() -> bool:
    """Return whether /proc can be used, which needs a Linux that lists each process's children there."""
    return os.path.exists(f"/proc/self/task/{os.getpid()}/children") and not os.environ.get(PORTABLE_VARIABLE)


def become_subreaper() -> bool:
    """Make this process inherit the orphans among its descendants, and return whether that is possible."""
    if has_proc():
        with suppress(ImportError, OSError, AttributeError):
            import ctypes

            return bool(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)
    return False


def remaining_descendants() -> list[Process]:
    """Reap this process's ended children, and describe what remains of the commands that it ran."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    if not has_proc():
        return describe(_others_in_own_session())
    # A process whose parent ends during the first search is missed by that, and found by the second.
    return describe(with_descendants(children(os.getpid()))) or describe(with_descendants(children(os.getpid())))


def children(pid: int) -> list[int]:
    """Return the children of all of a process's threads. It needs /proc."""
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(child) for thread in threads for child in read_proc(f"/proc/{pid}/task/{thread}/children").split()]


def with_descendants(pids: list[int]) -> list[int]:
    """Return these processes and all that descend from them, parents first. It needs /proc."""
    found = list(pids)
    for pid in found:  # The list grows as it is walked.
        found.extend(children(pid))
    return found


def send(pid: int, signal_number: int) -> None:
    """Send a signal to a process, unless it has gone or belongs to another user."""
    with suppress(OSError):
        os.kill(pid, signal_number)


def pipe_of(fd: int) -> Pipe | None:
    """Return the identity of the pipe behind a descriptor, or None if it is closed or is no pipe."""
    try:
        status = os.fstat(fd)
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISFIFO(status.st_mode) else None


def unread_bytes(fd: int) -> int:
    """Return how many bytes are waiting in the pipe behind a descriptor."""
    return int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder)


def read_proc(path: str) -> bytes:
    """Read a file of /proc, or return nothing if its process has gone.

    The supervisor does this for every attempt, and `open` would double the number of system calls.
    """
    try:
        fd = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    chunks = []
    try:
        while chunk := os.read(fd, _READ_SIZE):
            chunks.append(chunk)
    except OSError:
        return b""
    finally:
        os.close(fd)
    return b"".join(chunks)


def _describe_from_proc(pid: int) -> Process | None:
    """Describe a process from /proc, or return None if it has ended."""
    after_pid = read_proc(f"/proc/{pid}/stat").partition(b"(")[2]
    name, _, after_name = after_pid.rpartition(b")")
    fields = after_name.split()
    # A process also shows as a zombie when its first thread has ended and others still run.
    if not fields or (fields[_STAT_STATE] == b"Z" and fields[_STAT_THREADS] == b"1"):
        return None
    cpu_seconds = sum(map(int, fields[_STAT_CPU_TICKS])) / os.sysconf("SC_CLK_TCK")
    process = Process(pid, int(fields[_STAT_PARENT]), name.decode(errors="replace"), cpu_seconds)
    process.shows_pipes = True
    process.reads_its_program = bool(re.fullmatch(_PROGRAM_ON_STDIN, read_proc(f"/proc/{pid}/cmdline"), re.DOTALL))
    written = re.search(rb"wchar: (\d+)", read_proc(f"/proc/{pid}/io"))
    if written:
        process.bytes_written = int(written[1])
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                _add_descriptor(process, fd)
    return process


def _add_descriptor(process: Process, fd: str) -> None:
    """Add one of a process's open descriptors to its files or its pipes."""
    link = f"/proc/{process.pid}/fd/{fd}"
    is_for_writing = os.lstat(link).st_mode & stat.S_IWUSR  # The link's permissions say how the file was opened.
    status = os.stat(link)
    pipe = (status.st_dev, status.st_ino)
    if stat.S_ISREG(status.st_mode) and is_for_writing:
        process.files.add(os.readlink(link))
    elif stat.S_ISFIFO(status.st_mode) and is_for_writing:
        process.writes.add(pipe)
    elif stat.S_ISFIFO(status.st_mode):
        process.reads.add(pipe)
        is_named = os.readlink(link).startswith("/")
        if fd == "0" or is_named:
            process.inputs[pipe] = 0  # In case it cannot be opened.
            with open(os.open(link, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as copy:
                process.inputs[pipe] = unread_bytes(copy.fileno())


def _describe_from_psutil(pid: int) -> Process | None:
    """Describe a process without /proc, or return None if it has ended.

    macOS shows no pipes, nor whether a file is open for writing, so every open file counts there.
    """
    import psutil

    with suppress(psutil.Error):
        found = psutil.Process(pid)
        if found.status() != psutil.STATUS_ZOMBIE:
            process = Process(pid, found.ppid(), found.name(), 0)
            with suppress(psutil.AccessDenied):
                times = found.cpu_times()
                process.cpu_seconds = times.user + times.system + times.children_user + times.children_system
                process.files = {file.path for file in found.open_files() if getattr(file, "mode", "w") != "r"}
            return process
    return None


def _others_in_own_session() -> list[int]:
    """Return the other processes of the session that this process leads, if it leads one.

    Each attempt leads a session of its own. In any other session, the other processes are not the command's.
    """
    import psutil

    found = []
    for pid in psutil.pids():
        with suppress(OSError):
            if pid != os.getpid() and os.getsid(pid) == os.getpid():
                found.append(pid)
    return found
