"""The standard input that a `Job`'s command inherits, which a failed attempt may have read."""

import os
import select
from contextlib import suppress

from mulligan import processes

_BACKED_UP_BYTES = 32 * 1024  # With so much waiting in a pipe, its writer may replace what is read, unseen.


class StandardInput:
    """Standard input as it was before an attempt. It is only looked at, since the program may want it too."""

    def __init__(self) -> None:
        self._position: int | None = None
        with suppress(OSError):
            self._position = os.lseek(0, 0, os.SEEK_CUR)
        self._pipe = _pipe_state()

    def restore(self) -> str | None:
        """Rewind a file. For a pipe that may have been read, return what to call it in a message."""
        if self._position is not None:
            os.lseek(0, self._position, os.SEEK_SET)
        is_spent = self._pipe and (self._pipe != _pipe_state() or self._pipe[0] >= _BACKED_UP_BYTES)
        return "its standard input (a pipe)" if is_spent else None


def _pipe_state() -> tuple[int, bool] | None:
    """Count the bytes that wait in the pipe, and tell whether there is none to come. None if it is no pipe."""
    if not processes.pipe_of(0):
        return None
    poll = select.poll()
    poll.register(0, select.POLLIN)
    unread = processes.unread_bytes(0)
    return unread, not unread and any(events & select.POLLHUP for _, events in poll.poll(0))
