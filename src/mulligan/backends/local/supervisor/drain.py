"""Carry an attempt's output to its file, without letting it fill the disk.

Given the file itself, `> /dev/stderr` would truncate it. A log that grows too large loses its middle. A single
command's standard output is data and must stay whole, so that attempt fails instead.
"""

import errno
import os
from contextlib import suppress

from mulligan.backends.local.supervisor import GAP_MARK, LOG_START_BYTES

LONGEST_LOG = 128 << 20
_KEPT_END = 32 << 20
_KEPT_END_ON_A_FULL_DISK = 320 << 10  # More than a diagnosis reads.
_RESERVE = 256 << 20  # Left free for the ledger and the other jobs, or a tenth of a smaller disk.
_CHECK_EVERY = 128 << 10
_CHUNK = 1 << 16  # What a pipe holds.
_MOST_CHUNKS_LEFT = 1024  # In case something that cannot be killed writes on.


class Drain:
    def __init__(self, file: int, is_log: bool) -> None:
        """`file` is new, and open for reading and writing."""
        self._file = os.dup(file)
        self._is_log = is_log
        self._size = 0
        self._received = 0
        self._unchecked = 0
        self.pipe, self.inlet = os.pipe()
        os.set_blocking(self.pipe, False)
        self.is_open = True
        self.failure: str | None = None

    def pump(self) -> bool:
        """Returns whether there was anything."""
        try:
            chunk = os.read(self.pipe, _CHUNK)
        except BlockingIOError:
            return False
        self.is_open = bool(chunk)
        try:
            if not self.failure:
                self._append(chunk)
        except OSError as error:
            self.failure = error.strerror
        return self.is_open

    def close(self) -> None:
        for _ in range(_MOST_CHUNKS_LEFT):
            if not (self.is_open and self.pump()):
                break
        os.close(self.pipe)
        with suppress(OSError):
            os.close(self._file)

    def _append(self, chunk: bytes) -> None:
        self._unchecked += len(chunk)
        if self._unchecked >= _CHECK_EVERY:
            self._unchecked = 0
            self._keep_within_bounds()
        while chunk:
            try:
                written = os.pwrite(self._file, chunk, self._size)
            except OSError:  # A quota or a `ulimit` gives no warning.
                if self._is_log and self._cut(_KEPT_END_ON_A_FULL_DISK):
                    continue
                raise
            self._size += written
            self._received += written
            chunk = chunk[written:]

    def _keep_within_bounds(self) -> None:
        disk = os.fstatvfs(self._file)
        free = disk.f_bavail * disk.f_frsize
        is_nearly_full = free < min(_RESERVE, disk.f_blocks * disk.f_frsize // 10)
        if not self._is_log:
            if is_nearly_full and self._size > free:  # Small output is not to blame.
                raise OSError(errno.ENOSPC, "it would fill the disk")
        elif is_nearly_full:
            self._cut(_KEPT_END_ON_A_FULL_DISK)
        elif self._size > LONGEST_LOG:
            self._cut(_KEPT_END)

    def _cut(self, kept_end: int) -> bool:
        """Move the log's end up to its start, in place. Return whether it was long enough for that to help."""
        if self._size < LOG_START_BYTES + kept_end + _CHECK_EVERY:
            return False
        mark = GAP_MARK % (self._received - LOG_START_BYTES - kept_end)
        target = LOG_START_BYTES + len(mark)
        for source in range(self._size - kept_end, self._size, _CHUNK):
            target += os.pwrite(self._file, os.pread(self._file, _CHUNK, source), target)
        os.ftruncate(self._file, target)
        os.pwrite(self._file, mark, LOG_START_BYTES)  # Last, since a follower finds its place by it.
        self._size = target
        return True
