"""Writing to the terminal.

Results go to standard output and messages to standard error. Every line for people passes through this module, which
spells out control characters, so that no job's name or log can send the terminal a command.
"""

import errno
import json
import os
import re
import select
import sys
import time
from codecs import getincrementaldecoder
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import click

from mulligan.model.text import COLUMN_GAP, printable, screen_width
from mulligan.model.text import align_columns as align_columns
from mulligan.model.text import format_money as format_money

STDOUT = 1
STDERR = 2

Writer = Callable[[bytes], None]

_MIN_COLUMN_WIDTH = 30
_MAX_INDENT = 6
_CHUNK_BYTES = 256 * 1024
_STATE_COLOURS = {
    "succeeded": "green",
    "failed": "red",
    "blocked": "yellow",
    "cancelled": "yellow",
    "running": "cyan",
}
_CONTROL_SEQUENCE = re.compile(
    r"(?P<harmless>\x1b\[[0-9;]*m|[\n\r\t])"
    r"|(?P<command>\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\))"
    r"|[\x00-\x1f\x7f-\x9f]"
)


def show(*lines: str, wrap: bool = True) -> None:
    """Print results on standard output. Give `wrap=False` for commands, which must stay whole to be pasted."""
    width = _terminal_width() if wrap else sys.maxsize
    wrapped = [part for line in lines for part in _wrap(printable(line).rstrip(), width)]
    if wrapped:
        click.echo("\n".join(wrapped))


def show_headline(subject: str, state: str, rest: str) -> None:
    """Print `subject state rest` as a result, with the subject in bold and the state in its colour.

    The line is plain if NO_COLOR is set, or if it has to be wrapped.
    """
    subject = printable(subject)
    rest = printable(rest)
    plain = f"{subject} {state}{rest}"
    if os.environ.get("NO_COLOR") or screen_width(plain) > _terminal_width():
        show(plain)
    else:
        click.echo(f"{click.style(subject, bold=True)} {click.style(state, fg=_STATE_COLOURS.get(state))}{rest}")


def show_json(document: dict[str, Any], **lists: Iterable[Any]) -> None:
    """Print a JSON object that has the fields of `document`, and a field for each of `lists`.

    Those are written an item a line, as they are produced, so that a long list is never held in memory.
    """
    sys.stdout.write(json.dumps(document).removesuffix("}"))
    field_separator = ", " if document else ""
    for name, items in lists.items():
        sys.stdout.write(f'{field_separator}"{name}": [')
        item_separator = ""
        for item in items:
            sys.stdout.write(f"{item_separator}\n{json.dumps(item)}")
            item_separator = ","
        sys.stdout.write("]")
        field_separator = ", "
    sys.stdout.write("}\n")
    sys.stdout.flush()


def say(*lines: str) -> None:
    """Print a message on standard error. A failure is ignored, since having no reader is no reason to stop a run."""
    with suppress(OSError):
        click.echo("\n".join(map(printable, lines)), err=True)


@contextmanager
def ignoring_closed_output() -> Iterator[None]:
    """Leave the block quietly if its reader has gone, for output that matters less than the exit status after it."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            raise
        null_device = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null_device, sys.stdout.fileno())
        if error.errno == errno.EIO:  # The terminal itself has gone.
            os.dup2(null_device, sys.stderr.fileno())


def join_names(names: Sequence[str], limit: int = 4) -> str:
    """Join names with commas. If there are more than `limit`, the list ends as in "a, b, c and 97 more"."""
    if len(names) <= limit:
        return ", ".join(names)
    shown = names[: limit - 1]
    return f"{', '.join(shown)} and {len(names) - len(shown):,} more"


def format_time(timestamp: float) -> str:
    """Write a date and time to the minute, in the local time zone."""
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp))


def _wrap(line: str, width: int) -> list[str]:
    """Split a line that is too long for the terminal.

    A table's last column wraps under itself. Where that would be too narrow, the padding between the columns is
    dropped, and the text wraps near the start of the line.
    """
    if screen_width(line) <= width:
        return [line]
    from textwrap import wrap

    width = max(width - screen_width(line) + len(line), width // 2)  # It counts a wide character as one column.
    last_column = line.rfind(COLUMN_GAP) + len(COLUMN_GAP) if COLUMN_GAP in line else 0
    if width - last_column >= _MIN_COLUMN_WIDTH:
        return wrap(line, width, subsequent_indent=" " * last_column, break_on_hyphens=False)
    indent = min(len(line) - len(line.lstrip()), _MAX_INDENT)
    unpadded = " " * indent + re.sub("  +", COLUMN_GAP, line.lstrip())
    return wrap(unpadded, width, subsequent_indent=" " * _MAX_INDENT, break_on_hyphens=False)


def _terminal_width() -> int:
    """Return the width of standard output, which has no limit unless it is a terminal."""
    if not sys.stdout.isatty():
        return sys.maxsize
    return max(size(STDOUT).columns, _MIN_COLUMN_WIDTH)


def size(fd: int) -> os.terminal_size:
    """Return a terminal's present size. COLUMNS and LINES count only if it has none, since a resize outdates them."""
    with suppress(OSError):
        measured = os.get_terminal_size(fd)
        if all(measured):
            return measured
    from shutil import get_terminal_size

    return get_terminal_size()


class Tail:
    """A Tail passes a log on to a writer as the log grows, in constant memory."""

    def __init__(self, path: str, write: Writer) -> None:
        self._path = path
        self._write = write
        self._position = 0

    def skip_to_last(self, line_count: int) -> None:
        """Pass over all but the last lines that the log has now, without reading what comes before them."""
        from mulligan.backends.local.supervisor.streams import position_at

        with suppress(FileNotFoundError), open(self._path, "rb", buffering=0) as log:
            self._position = position_at(log.fileno(), _start_of_last_lines(log.fileno(), line_count))

    def drain(self) -> None:
        """Pass on what is new, but no more than the file's present size, so that a fast job cannot keep us here."""
        from mulligan.backends.local.supervisor.streams import (
            read_next_chunk,  # `--help` loads this module, and needs no backend.
        )

        with suppress(FileNotFoundError), open(self._path, "rb", buffering=0) as log:
            end = self._position + os.fstat(log.fileno()).st_size
            while self._position < end:
                chunk, position = read_next_chunk(log.fileno(), self._position, _CHUNK_BYTES)
                if not chunk:
                    break
                # Where the middle of a long log was cut out, the position jumps. That takes no time, so it is free.
                end += position - self._position - len(chunk)
                self._position = position
                self._write(chunk)


def _start_of_last_lines(fd: int, line_count: int) -> int:
    """Return the offset in a file at which its last lines start. The very last need not have its newline yet."""
    end = os.fstat(fd).st_size
    if not line_count:
        return end
    end -= 1
    while end > 0:
        start = max(0, end - _CHUNK_BYTES)
        before, *lines = os.pread(fd, end - start, start).rsplit(b"\n", line_count)
        line_count -= len(lines)
        if not line_count:
            return start + len(before) + 1
        end = start
    return 0


def raw_writer(fd: int) -> Writer:
    """Return a function that writes all of its bytes to a file descriptor, unchanged."""

    def write(data: bytes) -> None:
        while data:
            try:
                data = data[os.write(fd, data) :]
            except BlockingIOError:  # Another process has made the pipe non-blocking.
                select.select([], [fd], [])

    return write


def sanitized_writer(fd: int) -> Writer:
    """Return a writer for a terminal, which keeps colours but lets nothing move its cursor, retitle it or query it."""
    decoder = getincrementaldecoder("utf-8")("replace")
    write = raw_writer(fd)
    return lambda data: write(_CONTROL_SEQUENCE.sub(_sanitize, decoder.decode(data)).encode())


def _sanitize(sequence: re.Match[str]) -> str:
    """Keep a colour or white space, drop a terminal command, and spell out any other control character."""
    if sequence["command"]:
        return ""
    return sequence["harmless"] or printable(sequence[0])
