"""Giving each attempt of a single command the same standard input.

A file is rewound for each attempt. What is read from a pipe is copied to a file in the run's directory, the spool,
from which later attempts get it again. The spool's permission bits say whether it has been begun, and whether it is
complete.

The same command with other input is other work. So before mulligan picks up a run that was left without a controller,
it compares that run's input with its own.
"""

import os
import select
import signal
import stat
from contextlib import suppress
from functools import cached_property
from typing import IO

from mulligan.backends.base import Stdin
from mulligan.backends.local.supervisor.streams import SPOOL_BEGUN, SPOOL_COMPLETE
from mulligan.cli.terminal import say
from mulligan.ledger.run_store import RunStore
from mulligan.model.errors import InputError

_STDIN = 0
_SILENT_PIPE_TIMEOUT = 3.0
_CHUNK_BYTES = 64 * 1024

# These are stored, as part of a run's identity.
_FILE_TAG = "<file"
_PIPE_TAG = "<pipe"


class CommandInput:
    """A CommandInput is a single command's standard input.

    This base class is a terminal, a device or nothing, which is passed on as it is. `identity` becomes part of the
    run's identity.
    """

    identity = ""

    def __init__(self, fd: int | None) -> None:
        self._fd = fd

    def matches_input_of(self, store: RunStore) -> bool:
        """Return whether this input is the same as that run's, as far as that run has read its own."""
        return True

    def is_fully_recorded_in(self, store: RunStore) -> bool:
        """Return whether all of that run's input is known, so that the answer of `matches_input_of` is final."""
        return True

    def for_run(self, store: RunStore) -> Stdin | None:
        """Return this input in the form that a backend gives to the run's attempts."""
        return None if self._fd is None else Stdin(self._fd)


class _FileInput(CommandInput):
    """A regular file, which each attempt reads from the position that it had when mulligan started."""

    def __init__(self, fd: int) -> None:
        self._file = fd
        self._offset = os.lseek(fd, 0, os.SEEK_CUR)
        status = os.fstat(fd)
        self.identity = f"{_FILE_TAG} {status.st_ino} {status.st_size} {status.st_mtime_ns} {self._offset}"

    def for_run(self, store: RunStore) -> Stdin:
        return Stdin(self._file, offset=self._offset)


class _PipeInput(CommandInput):
    """A pipe, which is read only as far as an attempt or a comparison needs."""

    identity = _PIPE_TAG

    def __init__(self, state_directory: str) -> None:
        self._state_directory = state_directory
        self._bytes_read = 0
        self._has_ended = False

    def matches_input_of(self, store: RunStore) -> bool:
        is_complete = self.is_fully_recorded_in(store)
        position = 0
        with suppress(FileNotFoundError), open(store.layout.spool, "rb") as spool:
            while recorded := spool.read(_CHUNK_BYTES):
                if self._read_at(position, len(recorded)) != recorded:
                    return False
                position += len(recorded)
        is_longer = is_complete and self._read_at(position, 1)
        return not is_longer

    def is_fully_recorded_in(self, store: RunStore) -> bool:
        return _is_complete(store.layout.spool)

    def for_run(self, store: RunStore) -> Stdin:
        """Give the run a new spool, which starts with whatever comparisons have taken from the pipe."""
        new_path = f"{store.layout.spool}.{os.getpid()}"
        fd = os.open(new_path, os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
        with open(fd, "ab", closefd=False) as spool:
            for position in range(0, self._bytes_read, _CHUNK_BYTES):
                spool.write(os.pread(self._buffer.fileno(), _CHUNK_BYTES, position))
        if self._has_ended:
            os.fchmod(fd, SPOOL_COMPLETE)
        os.replace(new_path, store.layout.spool)
        return Stdin(_STDIN, spool=fd)

    @cached_property
    def _buffer(self) -> IO[bytes]:
        """A temporary file that holds what has been read from the pipe so far."""
        from tempfile import TemporaryFile

        return TemporaryFile(dir=self._state_directory)

    def _read_at(self, position: int, length: int) -> bytes:
        """Return a part of the input, waiting for the pipe if need be. It is short only if the input has ended."""
        while self._bytes_read < position + length and not self._has_ended:
            chunk = os.read(_STDIN, _CHUNK_BYTES)
            self._bytes_read += self._buffer.write(chunk)
            self._has_ended = not chunk
        self._buffer.flush()
        return os.pread(self._buffer.fileno(), length, position)


class _WholePipeInput(_PipeInput):
    """A pipe that is read to its end first, since another machine or process must be given it as a file."""

    def for_run(self, store: RunStore) -> Stdin:
        while not self._has_ended:
            readable, _, _ = select.select([_STDIN], [], [], _SILENT_PIPE_TIMEOUT)
            if not readable and not self._bytes_read:
                say("mulligan: waiting for the end of standard input. If there is none, add < /dev/null.")
            self._read_at(self._bytes_read, 1)
        return Stdin(super().for_run(store).spool or _STDIN, offset=0)


def current_input(state_directory: str, is_local: bool) -> CommandInput:
    """Return this process's own standard input. `is_local` says whether the attempts run on this machine."""
    mode = os.fstat(_STDIN).st_mode
    if stat.S_ISREG(mode):
        return _FileInput(_STDIN)
    if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
        return _PipeInput(state_directory) if is_local else _WholePipeInput(state_directory)
    if is_local and os.isatty(_STDIN):
        # Ctrl-Z would stop only mulligan, and leave the attempt to take what is typed to the shell.
        signal.signal(signal.SIGTSTP, lambda *_: None)
    # An attempt is in a session of its own, so in the background nothing would stop it from taking that either.
    return CommandInput(None if _is_in_background() else _STDIN)


def whole_input(state_directory: str) -> CommandInput:
    """Return this process's standard input in a form that outlives it. A terminal gives none."""
    mode = os.fstat(_STDIN).st_mode
    has_contents = stat.S_ISREG(mode) or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
    return _WholePipeInput(state_directory) if has_contents else CommandInput(None)


def recorded_input(store: RunStore) -> CommandInput:
    """Return the input that a run was started with, for `retry`, or fail if it was not kept whole."""
    identity = store.run().identity
    spool = store.layout.spool
    if _is_complete(spool):
        return _FileInput(os.open(spool, os.O_RDONLY))
    if _FILE_TAG in identity or (_PIPE_TAG in identity and not _is_unread(spool)):
        raise InputError(f'"{store.name}" read standard input that was not kept whole. Run its command line again.')
    return CommandInput(None)


def discard_spool(store: RunStore) -> None:
    """Delete the copy of a run's input. An empty spool stays, since it tells `retry` that nothing was lost."""
    with suppress(FileNotFoundError):
        if os.path.getsize(store.layout.spool):
            os.unlink(store.layout.spool)


def _is_unread(spool: str) -> bool:
    """Return whether no attempt has read anything from the pipe."""
    if not os.path.exists(spool):
        return False
    status = os.stat(spool)
    return not status.st_size and stat.S_IMODE(status.st_mode) != SPOOL_BEGUN


def _is_complete(spool: str) -> bool:
    """Return whether the spool holds the whole input, up to the pipe's end."""
    return os.path.exists(spool) and stat.S_IMODE(os.stat(spool).st_mode) == SPOOL_COMPLETE


def _is_in_background() -> bool:
    """Return whether standard input is a terminal that another process group has in the foreground."""
    with suppress(OSError):
        return os.tcgetpgrp(_STDIN) != os.getpgrp()
    return False
