"""The controller's side of one supervisor: its journal, and its socket where that can be reached."""

import fcntl
import json
import os
import signal
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO, Self

from mulligan.backends.local.starting import new_supervisor
from mulligan.backends.local.supervisor import ERRORS, JOURNAL, PROTOCOL, SOCKET, STOP_REQUESTS, WAKE_UP
from mulligan.backends.local.supervisor.places import make_directory
from mulligan.processes import send

_LONGEST_SOCKET_PATH = 100
_LONGEST_SILENCE = 20.0  # A supervisor that takes no request for this long is given no more.


class Link:
    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.connection: socket.socket | None = None
        self.has_reported = False
        self._child: int | None = None
        self._journal: BinaryIO = open(os.path.join(directory, JOURNAL), "rb")  # noqa: SIM115
        try:
            header = json.loads(self._journal.readline())
        except ValueError:  # Its controller died before it could start it.
            header = {"host": socket.gethostname(), "protocol": None}
        self.host: str = header["host"]
        self.is_here = self.host == socket.gethostname()
        self._takes_requests = header["protocol"] == PROTOCOL
        self._pid: int | None = header.get("pid")

    @classmethod
    def find_all(cls, parent: str, known: Sequence[Self] = ()) -> list[Self]:
        links, names = list(known), set(os.listdir(parent) if os.path.isdir(parent) else ())
        for name in sorted(names - {os.path.basename(link.directory) for link in known}):
            with suppress(FileNotFoundError, NotADirectoryError):
                links.append(cls(os.path.join(parent, name)))
        return links

    @classmethod
    def start(cls, parent: str, root: str) -> Self:
        directory = os.path.join(parent, os.urandom(6).hex())
        make_directory(directory, root)
        with ExitStack() as opened:
            journal = opened.enter_context(open(os.path.join(directory, JOURNAL), "ab", buffering=0))
            opened.callback(os.close, home := os.open(directory, os.O_RDONLY))
            # The lock travels with the descriptor, so there is no instant at which the supervisor lives and looks dead.
            fcntl.flock(journal, fcntl.LOCK_EX)
            pid, connection = new_supervisor()
            header = {"host": socket.gethostname(), "protocol": PROTOCOL, "pid": pid}
            journal.write(json.dumps(header).encode() + b"\n")
            link = cls(directory)
            link._child = pid
            link.connection = connection
            with suppress(OSError):
                socket.send_fds(link.connection, [WAKE_UP], [home, journal.fileno()])
        return link

    def connect(self) -> bool:
        if not (self.is_here and self._takes_requests):
            return False
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(_LONGEST_SILENCE)
            _connect(connection, self.directory)
            connection.settimeout(None)
        except OSError:
            connection.close()
            return False
        self.connection = connection
        return True

    def send(self, messages: list[dict[str, Any]], descriptors: tuple[int, ...] = ()) -> None:
        """A loss shows as a lost connection, at the next `is_connected`."""
        data = "".join(json.dumps(message) + "\n" for message in messages).encode()
        if not (connection := self.connection):
            return
        self._wake()
        connection.settimeout(_LONGEST_SILENCE)
        try:
            rest = memoryview(data)[socket.send_fds(connection, [data[:1]], descriptors) if descriptors else 0 :]
            while rest:
                rest = rest[connection.send(rest) :]
        except TimeoutError:
            self._takes_requests = False
            self._disconnect()
            return
        except OSError:
            pass
        connection.settimeout(None)

    def cancel(self, keys: list[str]) -> None:
        if self.connection:
            self.send([{"do": "cancel", "keys": keys}])
        if not self.connection:
            with suppress(OSError), open(os.path.join(self.directory, STOP_REQUESTS), "a") as requests:
                requests.write("\n".join(keys) + "\n")
            if self.is_here and self.is_alive():
                self._wake()

    def is_connected(self) -> bool:
        """Also clears the wake-up calls."""
        try:
            while self.connection and (heard := self.connection.recv(4096, socket.MSG_DONTWAIT)):
                if heard.strip(WAKE_UP):  # Until it has a directory, it has nowhere else to complain.
                    with open(os.path.join(self.directory, ERRORS), "ab") as errors:
                        errors.write(heard)
        except BlockingIOError:
            return True
        except OSError:
            pass
        self._disconnect()
        return False

    def is_alive(self) -> bool:
        """Another host's locks prove nothing, so its supervisor is taken to live."""
        if not self.is_here or self.is_connected():
            return True
        try:
            fcntl.flock(self._journal, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self._journal, fcntl.LOCK_UN)
        return False

    def records(self) -> Iterator[dict[str, Any]]:
        for line in self._journal:
            if not line.endswith(b"\n"):
                self._journal.seek(-len(line), os.SEEK_CUR)
                return
            self.has_reported = True
            with suppress(ValueError):  # Torn by a loss of power.
                yield json.loads(line.decode())

    def last_words(self) -> str:
        with suppress(OSError, IndexError), open(os.path.join(self.directory, ERRORS), errors="replace") as errors:
            return errors.read().splitlines()[-1]
        return ""

    def let_go(self, patience: float) -> None:
        """Hang up, and give an idle supervisor time to leave."""
        if self.connection and patience:
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_WR)
                self.connection.settimeout(patience)
                while self.connection.recv(4096):
                    pass
                if self._child:
                    os.waitpid(self._child, 0)
        self._disconnect()

    def close(self) -> None:
        self._disconnect()
        self._journal.close()
        if self._child:
            with suppress(ChildProcessError):
                os.waitpid(self._child, os.WNOHANG)

    def remove(self) -> None:
        """Its directory holds only files and empty directories."""
        with suppress(OSError):
            for entry in list(os.scandir(self.directory)):
                (os.rmdir if entry.is_dir(follow_symlinks=False) else os.unlink)(entry)
            os.rmdir(self.directory)

    def _wake(self) -> None:
        """Continue a supervisor that was suspended, since it would never answer."""
        if self._pid:
            send(self._pid, signal.SIGCONT)

    def _disconnect(self) -> None:
        if self.connection:
            self.connection.close()
            self.connection = None


def _connect(connection: socket.socket, directory: str) -> None:
    path = os.path.join(directory, SOCKET)
    if len(os.fsencode(path)) <= _LONGEST_SOCKET_PATH:
        connection.connect(path)
        return
    from tempfile import TemporaryDirectory

    with TemporaryDirectory(dir="/tmp") as short:
        os.symlink(directory, os.path.join(short, "link"))
        connection.connect(os.path.join(short, "link", SOCKET))
