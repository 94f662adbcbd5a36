"""The controller's side of one supervisor: starting it, building and sending its messages, and reading its journal.

The `supervisor` package describes the messages and the journal.
"""

import errno
import fcntl
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any, BinaryIO, Self

from mulligan import debug, processes
from mulligan.backends.base import Handle, Launch, Stdin
from mulligan.backends.local.schema import settings_of
from mulligan.backends.local.supervisor import (
    CONNECTION_FD,
    DIRECTORY_FD,
    ERRORS_FILE,
    JOURNAL_FD,
    JOURNAL_FILE,
    PROTOCOL,
    SOCKET_FILE,
    STOP_FILE,
    LaunchRequest,
)
from mulligan.backends.local.supervisor.directories import make_directory_below
from mulligan.backends.local.supervisor.resources import Share
from mulligan.model.commands import strict_shell

_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; from mulligan.backends.local.supervisor.main import main; main()"
_MAX_SOCKET_PATH_LENGTH = 100
_SEND_TIMEOUT = 20.0  # A supervisor that takes no request for this long is given no more.
_EXIT_TIMEOUT = 2.0  # How long to wait for an idle supervisor to leave.
_REFRESH_INTERVAL = 0.5  # Between questions to the file server about another host's journal.
_RECEIVE_SIZE = 4096
_NAME_BYTES = 6
_CONTAINER_REMOVAL_TIME = 30.0

_UMASK = processes.current_umask()  # It is read at import, before other threads could create files.


class SupervisorClient:
    """A SupervisorClient stands for one supervisor of the run, which may be dead or on another host.

    Its journal can always be read. Messages can be sent only after `start` or a successful `connect`.
    """

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.connection: socket.socket | None = None
        self.has_reported = False  # Whether any record has been read from its journal.
        self._journal: BinaryIO = open(os.path.join(directory, JOURNAL_FILE), "rb")  # noqa: SIM115
        try:
            header = json.loads(self._journal.readline())
        except ValueError:  # Its controller died while starting it.
            header = {"host": socket.gethostname(), "protocol": None}
        self.host: str = header["host"]
        self.is_on_this_host = self.host == socket.gethostname()
        self._takes_messages = header["protocol"] == PROTOCOL
        self._pid: int | None = header.get("pid")
        self._is_own_child = False
        self._next_refresh = 0.0  # On the monotonic clock.
        self._log_source = f"local {os.path.basename(directory)}"

    @classmethod
    def find_all(cls, backend_directory: str, known: Sequence[Self] = ()) -> list[Self]:
        """Return the `known` clients, and a new one for each other supervisor that has a directory in the backend's."""
        clients = list(known)
        names = set(os.listdir(backend_directory) if os.path.isdir(backend_directory) else ())
        for name in sorted(names - {os.path.basename(client.directory) for client in known}):
            with suppress(FileNotFoundError, NotADirectoryError):
                clients.append(cls(os.path.join(backend_directory, name)))
        return clients

    @classmethod
    def start(cls, backend_directory: str, root: str) -> Self:
        """Start a new supervisor, and return a client that is connected to it. `root` itself is never created."""
        directory = os.path.join(backend_directory, os.urandom(_NAME_BYTES).hex())
        make_directory_below(root, directory)
        # NFS would remember for up to a minute that the file was missing, and hide another host's cancel.
        open(os.path.join(directory, STOP_FILE), "x").close()
        with open(os.path.join(directory, JOURNAL_FILE), "ab", buffering=0) as journal:
            # The lock travels with the descriptor, so there is no instant at which the supervisor lives and looks dead.
            fcntl.flock(journal, fcntl.LOCK_EX)
            pid, connection = _spawn_supervisor(directory, journal.fileno())
            header = {"host": socket.gethostname(), "protocol": PROTOCOL, "pid": pid}
            journal.write(json.dumps(header).encode() + b"\n")
        client = cls(directory)
        client.connection = connection
        client._is_own_child = True
        debug.log(client._log_source, f"started a supervisor with the pid {pid}")
        return client

    def connect(self) -> bool:
        """Try to connect to a supervisor that an earlier controller started, and return whether that worked."""
        if not (self.is_on_this_host and self._takes_messages):
            return False
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(_SEND_TIMEOUT)
            _connect(connection, self.directory)
            connection.settimeout(None)
        except OSError as error:
            debug.log(self._log_source, f"cannot connect: {error}")
            connection.close()
            return False
        self.connection = connection
        return True

    def greet(self, capacity: Share, stdin: Stdin | None) -> None:
        """Send the first message, with the machine's capacity and what attempts inherit from this process."""
        hello = {"do": "hello", "umask": _UMASK, "capacity": capacity, "stdin_offset": stdin and stdin.offset}
        debug.log(self._log_source, "> (with this process's environment)", hello)
        descriptors = [fd for fd in (stdin.fd, stdin.spool) if fd is not None] if stdin else []
        self._send([hello | {"env": dict(os.environ)}], descriptors)

    def launch(self, requests: Sequence[LaunchRequest]) -> None:
        """Ask the supervisor to run these attempts."""
        if debug.is_on():
            for request in requests:
                debug.hide(request["env"])
                debug.log(self._log_source, ">", request)
        self._send(requests)

    def cancel(self, keys: list[str]) -> None:
        """Ask the supervisor to stop these attempts, through its stop file if it cannot be reached otherwise."""
        if self.connection:
            message = {"do": "cancel", "keys": keys}
            debug.log(self._log_source, ">", message)
            self._send([message])
        if not self.connection:  # This may be because the send has just timed out.
            debug.log(self._log_source, "> (through the stop file)", keys)
            with suppress(OSError), open(os.path.join(self.directory, STOP_FILE), "a") as stop_file:
                stop_file.write("\n".join(keys) + "\n")
            if self.is_on_this_host and self.is_alive():
                self._resume()

    def is_alive(self) -> bool:
        """Return whether the supervisor may still be running. This also notices a lost connection.

        Another host's locks prove nothing, so a supervisor there is taken to live.
        """
        if not self.is_on_this_host or self._check_connection():
            return True
        try:
            fcntl.flock(self._journal, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self._journal, fcntl.LOCK_UN)
        return False

    def read_records(self) -> Iterator[dict[str, Any]]:
        """Yield the records that have been added to the journal since the last call."""
        for line in self._read_whole_lines():
            self.has_reported = True
            try:
                record = json.loads(line.decode())
            except ValueError:  # It was torn by a loss of power.
                continue
            debug.log(self._log_source, "<", record)
            yield record

    def _read_whole_lines(self) -> Iterator[bytes]:
        """Yield the journal's new lines. It has no more once another host has deleted it."""
        if not self.is_on_this_host and time.monotonic() >= self._next_refresh:
            self._next_refresh = time.monotonic() + _REFRESH_INTERVAL
            with suppress(OSError):  # NFS trusts the size that it has cached for up to a minute, unless it is opened.
                os.close(os.open(self._journal.name, os.O_RDONLY))
        try:
            for line in self._journal:
                if not line.endswith(b"\n"):  # It is still being written.
                    self._journal.seek(-len(line), os.SEEK_CUR)
                    return
                yield line
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise

    def startup_error(self) -> str:
        """Return the last line that the supervisor printed, which says why it died. It may be empty."""
        with suppress(OSError, IndexError), open(os.path.join(self.directory, ERRORS_FILE), errors="replace") as errors:
            return errors.read().splitlines()[-1]
        return ""

    def disconnect(self) -> None:
        if self.connection:
            self.connection.close()
            self.connection = None

    def dismiss(self) -> None:
        """Hang up on a supervisor that has no attempts left, and give it a moment to exit."""
        if self.connection:
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_WR)
                self.connection.settimeout(_EXIT_TIMEOUT)
                while self.connection.recv(_RECEIVE_SIZE):
                    pass
                if self._is_own_child and self._pid:
                    os.waitpid(self._pid, 0)
        self.disconnect()

    def close(self) -> None:
        """Release what this client holds. The supervisor runs on if it has work."""
        self.disconnect()
        self._journal.close()
        if self._is_own_child and self._pid:
            with suppress(ChildProcessError):
                os.waitpid(self._pid, os.WNOHANG)

    def remove_directory(self) -> None:
        """Remove a dead supervisor's directory, which holds only files and empty directories."""
        self._journal.close()  # NFS keeps an open file under another name, and so its directory too.
        with suppress(OSError):
            for entry in list(os.scandir(self.directory)):
                if entry.is_dir(follow_symlinks=False):
                    os.rmdir(entry)
                else:
                    os.unlink(entry)
            os.rmdir(self.directory)

    def _send(self, messages: Sequence[Mapping[str, Any]], descriptors: Sequence[int] = ()) -> None:
        """Send messages, if there is a connection. A failure shows as a lost connection at the next `is_alive`."""
        connection = self.connection
        if not connection:
            return
        unsent = memoryview("".join(json.dumps(message) + "\n" for message in messages).encode())
        self._resume()
        connection.settimeout(_SEND_TIMEOUT)
        try:
            if descriptors:
                unsent = unsent[socket.send_fds(connection, [unsent[:1]], descriptors) :]
            while unsent:
                unsent = unsent[connection.send(unsent) :]
        except TimeoutError:
            debug.log(self._log_source, f"< took no message for {_SEND_TIMEOUT:.0f}s")
            self._takes_messages = False
            self.disconnect()
            return
        except OSError:
            pass
        connection.settimeout(None)

    def _check_connection(self) -> bool:
        """Discard the wake-up bytes that have arrived, and return whether the connection is still open."""
        if not self.connection:
            return False
        try:
            while self.connection.recv(_RECEIVE_SIZE, socket.MSG_DONTWAIT):
                pass
        except BlockingIOError:
            return True
        except OSError:
            pass
        debug.log(self._log_source, "< closed the connection")
        self.disconnect()
        return False

    def _resume(self) -> None:
        """Continue the supervisor in case it was suspended, since it would then never answer."""
        if self._pid:
            processes.send(self._pid, signal.SIGCONT)


def build_request(launch: Launch, need: Share, devices: list[str], run_directory: str, root: str) -> LaunchRequest:
    """Return the message that asks a supervisor to run an attempt, with its GPUs chosen from `devices`."""
    handle = launch.handle
    return {
        "do": "launch",
        "key": handle.key,
        "argv": _argv(launch, _find_bash()) if isinstance(launch.command, str) else launch.command,
        "env": launch.env,
        "workdir": launch.workdir,
        "directory": launch.directory or run_directory,
        "run_directory": run_directory,
        "root": root,
        "log": handle.log,
        "stdout": handle.stdout,
        "stdin": launch.stdin_file or (os.devnull if handle.is_hook else None),
        "outputs": launch.outputs,
        "checkpoint": launch.checkpoint,
        "container_removal": launch.container_removal,
        "memory": handle.resources.memory,
        "time": handle.resources.time,
        "memory_steps": launch.growth.memory,
        "time_steps": launch.growth.time,
        "warning": launch.warning,
        "grace": grace_period(handle, launch.container_removal),
        "need": need,
        "devices": devices,
        "retry": launch.attempt > 1,
    }


def preview_request(launch: Launch) -> dict[str, Any]:
    """Return the part of an attempt's request that a dry run shows, which does not depend on this machine."""
    return {
        "argv": _argv(launch, "bash"),
        "workdir": launch.workdir,
        "env": dict(launch.env),
        "outputs": list(launch.outputs),
        "memory": launch.handle.resources.memory,
        "time": launch.handle.resources.time,
    }


def grace_period(handle: Handle, container_removal: Sequence[str]) -> float:
    """Return the time between an attempt's TERM and its KILL, which allows for removing its container if it has one."""
    grace = settings_of(handle.pool).grace
    return grace + _CONTAINER_REMOVAL_TIME if container_removal else grace


def _argv(launch: Launch, bash: str | None) -> list[str]:
    """Return an attempt's command as words. A text is run by this bash, or by sh if there is none."""
    if isinstance(launch.command, str):
        return [*strict_shell(bash), "-c", "--", launch.command]
    return list(launch.command)


@cache
def _find_bash() -> str | None:
    from shutil import which  # It is slow to import, and a command that is a list needs no shell.

    return which("bash") or which("bash", path=os.defpath)


def _spawn_supervisor(directory: str, journal: int) -> tuple[int, socket.socket]:
    """Start a supervisor's process, and return its pid and a socket that is connected to it.

    It starts with all signals blocked, and unblocks them once it has left this session. Some builds of Python cannot
    start a new session in the spawn itself.
    """
    package_parent = os.path.abspath(__file__).rpartition("/mulligan/backends/")[0]
    # An editable install may be found through a hook that `-S` does not load, so its directory is added.
    import_path = [*filter(os.path.isabs, sys.path), package_parent]
    argv = [sys.executable, "-I", "-S", "-c", _BOOTSTRAP, *import_path]
    actions: list[tuple[Any, ...]] = [
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
        (os.POSIX_SPAWN_OPEN, 1, os.path.join(directory, ERRORS_FILE), os.O_WRONLY | os.O_CREAT, 0o600),
        (os.POSIX_SPAWN_DUP2, 1, 2),
    ]
    our_end, its_end = socket.socketpair()
    with ExitStack() as opened:
        opened.enter_context(its_end)
        try:
            directory_fd = os.open(directory, os.O_RDONLY)
            opened.callback(os.close, directory_fd)
            for target, fd in {
                CONNECTION_FD: its_end.fileno(),
                DIRECTORY_FD: directory_fd,
                JOURNAL_FD: journal,
            }.items():
                # Each is first copied above all of the targets, so that placing one cannot overwrite another.
                copy = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, JOURNAL_FD + 1)
                opened.callback(os.close, copy)
                actions.append((os.POSIX_SPAWN_DUP2, copy, target))
            pid = os.posix_spawn(argv[0], argv, os.environ, file_actions=actions, setsigmask=signal.valid_signals())
        except OSError:
            our_end.close()
            raise
    return pid, our_end


def _connect(connection: socket.socket, directory: str) -> None:
    """Connect to the socket in a supervisor's directory, through a short link if its path is too long."""
    path = os.path.join(directory, SOCKET_FILE)
    if len(os.fsencode(path)) <= _MAX_SOCKET_PATH_LENGTH:
        connection.connect(path)
        return
    from tempfile import TemporaryDirectory  # It is slow to import.

    with TemporaryDirectory(dir="/tmp") as short:
        os.symlink(directory, os.path.join(short, "link"))
        connection.connect(os.path.join(short, "link", SOCKET_FILE))
