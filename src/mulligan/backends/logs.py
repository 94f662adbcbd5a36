"""Reading logs, in constant memory."""

import os
import re
from typing import BinaryIO

from mulligan.backends.local.supervisor import GAP_MARK, LOG_START_BYTES
from mulligan.model.evidence import LOG_END_BYTES

_STDOUT_END_BYTES = 8 * 1024
_GAP = re.compile(re.escape(GAP_MARK).replace(b"%d", rb"(\d+)"))
_LONGEST_MARK = 100


def read_end(stream: BinaryIO, most: int = LOG_END_BYTES) -> str:
    if stream.seekable():
        stream.seek(max(stream.tell(), stream.seek(0, os.SEEK_END) - most - 1))
    end = b""
    while chunk := stream.read(1 << 20):
        end = (end + chunk)[-most - 1 :]
    if len(end) > most:
        # Half a line can read as something that the whole does not say.
        end = end.partition(b"\n")[2].lstrip(b"\n") or end[1:]
    return end.decode(errors="replace")


def read_on(fd: int, position: int, most: int) -> tuple[bytes, int]:
    """Return a log's next bytes and the position after them, for a reader that follows it as it grows.

    A position counts all that the attempt printed, so it stays true when the middle of the log is cut out.
    """
    if position < LOG_START_BYTES:
        chunk = os.pread(fd, min(most, LOG_START_BYTES - position), position)
    elif not (gap := _GAP.match(os.pread(fd, _LONGEST_MARK, LOG_START_BYTES))):
        chunk = os.pread(fd, most, position)
    elif position < (resumes := LOG_START_BYTES + int(gap[1])):
        return GAP_MARK % (resumes - position), resumes
    else:
        chunk = os.pread(fd, most, position - int(gap[1]) + gap.end())
    return chunk, position + len(chunk)


def stdout_beside(log: str) -> str:
    """Where standard output is, if it is kept apart."""
    return log.removesuffix(".log") + ".out"


def read_logs(log: str, stdout: str | None = None) -> str:
    """Where the streams were kept apart, standard error has the last word."""
    output = _read_file(stdout, _STDOUT_END_BYTES) if stdout else ""
    if output and not output.endswith("\n"):
        output += "\n"
    return output + _read_file(log, LOG_END_BYTES - len(output))


def _read_file(path: str, most: int) -> str:
    try:
        with open(path, "rb") as stream:
            return read_end(stream, most)
    except OSError:
        return ""
