"""Replaying piped input to an attempt: first what earlier attempts were given, then the rest as it arrives.

A command that reads none of its input must leave it for the next reader, as in a `while read` loop. So on Linux the
first bytes are only lent: copied without being consumed, and taken from the source once the attempt has read them.
"""

import errno
import fcntl
import os
import select
from contextlib import suppress

from mulligan.processes import unread_bytes

_CHUNK = 64 * 1024
_PAGE = os.sysconf("SC_PAGE_SIZE")  # A pipe of this size is writable only when it is empty.
_SPLICE_F_NONBLOCK = 2
# The spool's modes: once any input has come, and once all of it is there.
BEGUN, COMPLETE = 0o700, 0o400


class Feed:
    def __init__(self, source: int, spool: int) -> None:
        self._source, self._spool, self._sent = source, spool, 0
        self.outlet, self._pipe = os.pipe()
        os.set_blocking(self._pipe, False)
        self.is_open, self._is_empty, self._lent = True, True, 0
        self._lends = self._resize(_PAGE)

    def waits_for(self) -> tuple[int, int]:
        """The source is read only as fast as the attempt reads, so an endless one cannot fill the disk unasked."""
        needs_room = self._is_behind() or (self._lends and not self._is_empty)
        return (self._pipe, select.POLLOUT) if needs_room else (self._source, select.POLLIN)

    def pump(self) -> None:
        """Raises OSError if input was lost."""
        try:
            if self._lends and not self._is_empty:
                self._on_room()
            elif self._is_behind():
                self._sent += os.write(self._pipe, os.pread(self._spool, _CHUNK, self._sent))
                self._is_empty = False
            elif not (self._lend() or self._take(_CHUNK)):
                os.fchmod(self._spool, COMPLETE)
                self.close()
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self.close()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            try:
                self._take_what_was_read()
            finally:
                os.close(self._pipe)

    def _on_room(self) -> None:
        if unread_bytes(self._pipe):  # Then it is not room, but the attempt closing its end.
            raise BrokenPipeError
        self._take_what_was_read()
        self._is_empty = True
        if self._sent >= _CHUNK:
            self._lends = False
            self._resize(_CHUNK)

    def _lend(self) -> bool:
        """False at the end of the input, and where it is no pipe."""
        if not self._lends:
            return False
        import ctypes

        lent = ctypes.CDLL(None, use_errno=True).tee(self._source, self._pipe, _PAGE, _SPLICE_F_NONBLOCK)
        if lent < 0 and (number := ctypes.get_errno()) in (errno.EPIPE, errno.EAGAIN):
            if number == errno.EPIPE and unread_bytes(self._source):
                os.fchmod(self._spool, BEGUN)
            raise OSError(number, os.strerror(number))
        self._lent, self._is_empty = max(0, lent), lent <= 0
        if self._lent:
            os.fchmod(self._spool, BEGUN)
        return bool(self._lent)

    def _take_what_was_read(self) -> None:
        lent, self._lent = self._lent, 0
        if lent and (read := lent - unread_bytes(self._pipe)):
            self._sent += self._take(read)

    def _take(self, most: int) -> int:
        chunk = rest = os.read(self._source, most)
        while rest:
            rest = rest[os.write(self._spool, rest) :]
        return len(chunk)

    def _resize(self, size: int) -> bool:
        with suppress(OSError, AttributeError, ImportError):
            import ctypes  # noqa: F401  # Lending needs it.

            return bool(fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, size))
        return False

    def _is_behind(self) -> bool:
        return self._sent < os.fstat(self._spool).st_size
