"""An attempt's standard streams: replaying piped input to it, and copying its output to files."""

import errno
import fcntl
import os
import re
import select
from contextlib import suppress

from mulligan.backends.local.supervisor import GAP_MARK, LOG_START_BYTES
from mulligan.processes import unread_bytes

# The spool is the file in which piped input is kept. Its mode tells a later controller what it holds.
SPOOL_BEGUN = 0o700  # Some input has come.
SPOOL_COMPLETE = 0o400  # All of the input is there.

MAX_LOG_SIZE = 128 << 20

_PIPE_SIZE = 64 << 10
_PAGE_SIZE = os.sysconf("SC_PAGE_SIZE")  # A pipe of this size is writable only when it is empty.
_SPLICE_F_NONBLOCK = 2

_KEPT_END = 32 << 20
_KEPT_END_ON_A_FULL_DISK = 320 << 10  # More than a diagnosis reads.
# This much of the disk is left free for the ledger and the other jobs, or this fraction of a smaller disk.
_DISK_RESERVE = 256 << 20
_DISK_RESERVE_FRACTION = 0.1
_GAP_PATTERN = re.escape(GAP_MARK).replace(b"%d", rb"(\d+)")
_MAX_GAP_MARK_BYTES = 100
_BYTES_BETWEEN_CHECKS = 128 << 10
_MAX_FINAL_READS = 1024  # In case something that cannot be killed writes on.


class InputFeed:
    """An InputFeed replays piped input to an attempt: what earlier attempts were given, then the rest as it arrives.

    A command that reads none of its input must leave it for the next reader, as in a `while read` loop. So on Linux
    the first bytes are only peeked at: they are copied without being consumed, a page at a time, and are taken from
    the source once the attempt has read them.
    """

    def __init__(self, source: int, spool: int) -> None:
        self._source = source
        self._spool = spool
        self.read_end, self._write_end = os.pipe()  # The attempt gets `read_end`, which the caller closes.
        os.set_blocking(self._write_end, False)
        self.is_open = True
        self._bytes_sent = 0  # How far into the spool the attempt has been fed.
        self._bytes_peeked = 0  # These are in the attempt's pipe, and still in the source too.
        self._is_pipe_empty = True
        self._is_peeking = _can_peek() and self._resize_pipe(_PAGE_SIZE)

    def waits_for(self) -> tuple[int, int]:
        """Return the descriptor and the poll event upon which `pump` should next be called.

        The source is read only as fast as the attempt reads, so an endless one cannot fill the disk unasked.
        """
        if self._has_backlog() or (self._is_peeking and not self._is_pipe_empty):
            return self._write_end, select.POLLOUT
        return self._source, select.POLLIN

    def pump(self) -> None:
        """Move the input one step on, without blocking. Raise OSError if any of it was lost."""
        try:
            if self._is_peeking and not self._is_pipe_empty:
                self._on_pipe_emptied()
            elif self._has_backlog():
                chunk = os.pread(self._spool, _PIPE_SIZE, self._bytes_sent)
                self._bytes_sent += os.write(self._write_end, chunk)
                self._is_pipe_empty = False
            elif not (self._peek() or self._spool_from_source(_PIPE_SIZE)):
                os.fchmod(self._spool, SPOOL_COMPLETE)
                self.close()
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self.close()

    def close(self) -> None:
        """End the attempt's input, and take from the source as much as the attempt has read."""
        if self.is_open:
            self.is_open = False
            try:
                self._consume_what_was_read()
            finally:
                os.close(self._write_end)

    def _has_backlog(self) -> bool:
        """Return whether the spool holds input that the attempt has not been sent."""
        return self._bytes_sent < os.fstat(self._spool).st_size

    def _on_pipe_emptied(self) -> None:
        """Note that the attempt has read its page. Once it has read a good amount, stop peeking, which is slow."""
        if unread_bytes(self._write_end):  # Then the pipe polled as ready because the attempt closed its end.
            raise BrokenPipeError
        self._consume_what_was_read()
        self._is_pipe_empty = True
        if self._bytes_sent >= _PIPE_SIZE:
            self._is_peeking = False
            self._resize_pipe(_PIPE_SIZE)

    def _peek(self) -> bool:
        """Copy a page from the source to the attempt without consuming it, and return whether there was any.

        There is none at the end of the input, nor where the source is not a pipe.
        """
        if not self._is_peeking:
            return False
        import ctypes

        count = ctypes.CDLL(None, use_errno=True).tee(self._source, self._write_end, _PAGE_SIZE, _SPLICE_F_NONBLOCK)
        error_number = ctypes.get_errno() if count < 0 else 0
        if error_number == errno.EPIPE and unread_bytes(self._source):
            os.fchmod(self._spool, SPOOL_BEGUN)
        if error_number in (errno.EPIPE, errno.EAGAIN):
            raise OSError(error_number, os.strerror(error_number))
        self._bytes_peeked = max(0, count)
        self._is_pipe_empty = not self._bytes_peeked
        if self._bytes_peeked:
            os.fchmod(self._spool, SPOOL_BEGUN)
        return bool(self._bytes_peeked)

    def _consume_what_was_read(self) -> None:
        """Move from the source to the spool those of the peeked bytes that the attempt has read."""
        peeked = self._bytes_peeked
        self._bytes_peeked = 0
        bytes_read = peeked - unread_bytes(self._write_end) if peeked else 0
        if bytes_read:
            self._bytes_sent += self._spool_from_source(bytes_read)

    def _spool_from_source(self, limit: int) -> int:
        """Move up to `limit` bytes from the source to the spool, and return how many. At the end, that is 0."""
        chunk = os.read(self._source, limit)
        unwritten = chunk
        while unwritten:
            unwritten = unwritten[os.write(self._spool, unwritten) :]
        return len(chunk)

    def _resize_pipe(self, size: int) -> bool:
        """Set how much the attempt's pipe holds, and return whether that is possible, as it is only on Linux."""
        with suppress(OSError, AttributeError):
            return bool(fcntl.fcntl(self._write_end, fcntl.F_SETPIPE_SZ, size))
        return False


def _can_peek() -> bool:
    """Return whether this Python has ctypes, through which the system call `tee` is made."""
    try:
        import ctypes  # noqa: F401
    except ImportError:
        return False
    return True


class OutputDrain:
    """An OutputDrain copies an attempt's output from a pipe to its file, without letting it fill the disk.

    If the attempt were given the file itself, `> /dev/stderr` would truncate it. A log that grows too large loses its
    middle. A single command's standard output is data and must stay whole, so that attempt fails instead.
    """

    def __init__(self, file: int, is_log: bool) -> None:
        """Take over `file`, which is new and open for reading and writing."""
        self.read_end, self.write_end = os.pipe()  # The attempt gets `write_end`, which the caller closes.
        os.set_blocking(self.read_end, False)
        self.is_open = True
        self.failure: str | None = None  # Why output was lost, if it was.
        self._file = file
        self._is_log = is_log
        self._file_size = 0
        self._bytes_received = 0  # This includes what has since been cut out.
        self._bytes_published = 0
        self._bytes_since_check = 0

    def pump(self) -> bool:
        """Copy one chunk without blocking, and return whether there was any."""
        try:
            chunk = os.read(self.read_end, _PIPE_SIZE)
        except BlockingIOError:
            return False
        self.is_open = bool(chunk)
        if chunk:
            self.append(chunk)
        return self.is_open

    def append(self, chunk: bytes) -> None:
        """Add a chunk to the file. If that fails, `failure` says why, and all later output is discarded."""
        if not self.failure:
            try:
                self._write(chunk)
            except OSError as error:
                self.failure = error.strerror

    def close(self) -> None:
        """Copy what is still in the pipe, and close the pipe and the file."""
        for _ in range(_MAX_FINAL_READS):
            if not (self.is_open and self.pump()):
                break
        os.close(self.read_end)
        self.publish()
        with suppress(OSError):
            os.close(self._file)

    def publish(self) -> None:
        """Let other hosts see what has been written. On NFS, a full disk or quota comes to light only now."""
        if self._bytes_published < self._bytes_received:
            self._bytes_published = self._bytes_received
            try:
                send_to_server(self._file)
            except OSError as error:
                self.failure = self.failure or error.strerror

    def _write(self, chunk: bytes) -> None:
        """Write a chunk at the end of the file, and make room for it if the file is a log."""
        self._bytes_since_check += len(chunk)
        if self._bytes_since_check >= _BYTES_BETWEEN_CHECKS:
            self._bytes_since_check = 0
            self._check_size()
        while chunk:
            try:
                written = os.pwrite(self._file, chunk, self._file_size)
            except OSError:  # A quota or a `ulimit` gives no warning.
                if self._is_log and self._cut_middle(_KEPT_END_ON_A_FULL_DISK):
                    continue
                raise
            self._file_size += written
            self._bytes_received += written
            chunk = chunk[written:]

    def _check_size(self) -> None:
        """Cut a log that is too large or that fills the disk. Raise OSError if output that must stay whole fills it."""
        disk = os.fstatvfs(self._file)
        free = disk.f_bavail * disk.f_frsize
        is_nearly_full = free < min(_DISK_RESERVE, _DISK_RESERVE_FRACTION * disk.f_blocks * disk.f_frsize)
        if not self._is_log:
            if is_nearly_full and self._file_size > free:  # Small output is not to blame.
                raise OSError(errno.ENOSPC, "it would fill the disk")
        elif is_nearly_full:
            self._cut_middle(_KEPT_END_ON_A_FULL_DISK)
        elif self._file_size > MAX_LOG_SIZE:
            self._cut_middle(_KEPT_END)

    def _cut_middle(self, kept_end: int) -> bool:
        """Move the log's last `kept_end` bytes up to its start, in place. Return False if it is too short to gain."""
        if self._file_size < LOG_START_BYTES + kept_end + _BYTES_BETWEEN_CHECKS:
            return False
        mark = GAP_MARK % (self._bytes_received - LOG_START_BYTES - kept_end)
        target = LOG_START_BYTES + len(mark)
        for source in range(self._file_size - kept_end, self._file_size, _PIPE_SIZE):
            target += os.pwrite(self._file, os.pread(self._file, _PIPE_SIZE, source), target)
        os.ftruncate(self._file, target)
        os.pwrite(self._file, mark, LOG_START_BYTES)  # Last, since `logs --follow` finds its place by the mark.
        self._file_size = target
        return True


def send_to_server(fd: int) -> None:
    """Have a network filesystem pass on what was written to a file, which it would keep back for half a minute.

    It does so whenever any descriptor of the file is closed. Unlike `fsync`, that costs nothing on a local disk.
    """
    os.close(os.dup(fd))


def position_at(fd: int, offset: int) -> int:
    """Return the position that `read_next_chunk` takes for an offset in a log's file."""
    gap = _find_gap(fd) if offset > LOG_START_BYTES else None
    if gap is None:
        return offset
    is_in_mark = offset < LOG_START_BYTES + gap.end()
    return LOG_START_BYTES if is_in_mark else offset + int(gap[1]) - gap.end()


def _find_gap(fd: int) -> re.Match[bytes] | None:
    """Find the mark that a log has in place of its middle, if that was cut out."""
    return re.match(_GAP_PATTERN, os.pread(fd, _MAX_GAP_MARK_BYTES, LOG_START_BYTES))


def read_next_chunk(fd: int, position: int, max_bytes: int) -> tuple[bytes, int]:
    """Return a log's next bytes and the position after them, for a reader that follows it as it grows.

    A position counts all that the attempt printed, so it stays true when the middle of the log is cut out.
    """
    if position < LOG_START_BYTES:
        chunk = os.pread(fd, min(max_bytes, LOG_START_BYTES - position), position)
        return chunk, position + len(chunk)
    offset = position
    gap = _find_gap(fd)
    if gap:
        cut_bytes = int(gap[1])
        end_of_gap = LOG_START_BYTES + cut_bytes
        if position < end_of_gap:
            return GAP_MARK % (end_of_gap - position), end_of_gap
        offset = position - cut_bytes + gap.end()
    chunk = os.pread(fd, max_bytes, offset)
    return chunk, position + len(chunk)
