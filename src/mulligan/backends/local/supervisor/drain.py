"""Carrying an attempt's output to its file. Given the file itself, `> /dev/stderr` would truncate it."""

import os
from contextlib import suppress

_CHUNK = 1 << 16  # What a pipe holds.
_MOST_CHUNKS_LEFT = 1024  # In case something that cannot be killed writes on.


class Drain:
    def __init__(self, file: int) -> None:
        self._file = os.dup(file)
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
            while chunk and not self.failure:
                chunk = chunk[os.write(self._file, chunk) :]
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
