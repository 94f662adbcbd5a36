"""Passing on a file as it grows, in constant memory."""

import os
import re
import select
from codecs import getincrementaldecoder
from collections.abc import Callable
from contextlib import suppress

from mulligan.backends.logs import read_on
from mulligan.model.text import printable

Sink = Callable[[bytes], None]

_CHUNK = 256 * 1024
_CONTROL = re.compile(
    r"(?P<harmless>\x1b\[[0-9;]*m|[\n\r\t])"
    r"|(?P<command>\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\))"
    r"|[\x00-\x1f\x7f-\x9f]"
)


class Tail:
    def __init__(self, path: str, sink: Sink) -> None:
        self._path, self._sink, self._position = path, sink, 0

    def drain(self) -> None:
        """No more than its length now, so that a fast writer cannot keep the caller here."""
        with suppress(FileNotFoundError), open(self._path, "rb", buffering=0) as stream:
            end = self._position + os.fstat(stream.fileno()).st_size
            while self._position < end:
                chunk, position = read_on(stream.fileno(), self._position, _CHUNK)
                if not chunk:
                    break
                end += position - self._position - len(chunk)  # A gap in a log takes no time to pass on.
                self._position = position
                self._sink(chunk)


def raw(fd: int) -> Sink:
    def write(data: bytes) -> None:
        while data:
            try:
                data = data[os.write(fd, data) :]
            except BlockingIOError:  # Another process has made the pipe non-blocking.
                select.select([], [fd], [])

    return write


def tamed(fd: int) -> Sink:
    """For a terminal: colours are kept, and nothing else can move, retitle or query it."""
    decoder, write = getincrementaldecoder("utf-8")("replace"), raw(fd)
    return lambda data: write(_CONTROL.sub(_tame, decoder.decode(data)).encode())


def _tame(match: re.Match[str]) -> str:
    return match["harmless"] or ("" if match["command"] else printable(match[0]))
