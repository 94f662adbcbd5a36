"""The files that backends keep in a run's directory: making their folders, claiming attempts, and reading logs."""

import errno
import os
from contextlib import suppress
from typing import BinaryIO

from mulligan.model.evidence import LOG_END_BYTES

NEVER_STARTED = "never-started"  # The target of the link that `claim_never_started` makes.

_STDOUT_END_BYTES = 8 * 1024
_READ_BYTES = 1024 * 1024


def make_directory(path: str, backend_directory: str) -> None:
    """Make `path` and its parents, but never the run's directory, which holds `backend_directory`.

    If the run's directory is gone, the project has been moved or deleted, and this raises FileNotFoundError.
    """
    if os.path.isdir(path):
        return
    if os.path.normpath(path) == os.path.dirname(os.path.normpath(backend_directory)):
        raise FileNotFoundError(errno.ENOENT, "the run's directory has been moved or deleted", path)
    make_directory(os.path.dirname(os.path.abspath(path)), backend_directory)
    with suppress(FileExistsError):
        os.mkdir(path)


def claim_never_started(path: str) -> bool:
    """Try to make sure that an attempt never starts. Return False if it is too late.

    Whatever starts an attempt first creates the claim file at `path`, and gives up if that exists. A controller that
    creates it instead has proof that the attempt never ran and never will, however late its submit arrives.
    The controller's claim is a dangling link, so that a later controller can tell who won.
    """
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.symlink(NEVER_STARTED, path)
    except FileExistsError:
        return is_never_started(path)
    return True


def is_never_started(path: str) -> bool:
    """Return whether the claim at this path is a controller's, so that its attempt can never start."""
    return os.path.islink(path) and os.readlink(path) == NEVER_STARTED


def stdout_path_for(log: str) -> str:
    """Return the path of an attempt's standard output, where that is kept apart from its log."""
    return log.removesuffix(".log") + ".out"


def read_logs(log: str, stdout: str | None = None) -> str:
    """Return the end of an attempt's output, for diagnosis. A file that cannot be read counts as empty.

    Where the two streams were kept apart, standard error comes last, since the last lines weigh most.
    """
    output = _read_file_tail(stdout, _STDOUT_END_BYTES) if stdout else ""
    if output and not output.endswith("\n"):
        output += "\n"
    return output + _read_file_tail(log, LOG_END_BYTES - len(output))


def read_tail(stream: BinaryIO, max_bytes: int = LOG_END_BYTES) -> str:
    """Return the last whole lines of a stream as text, in constant memory."""
    kept_bytes = max_bytes + 1  # One more shows whether anything was cut.
    if stream.seekable():
        start = stream.tell()
        size = stream.seek(0, os.SEEK_END)
        stream.seek(max(start, size - kept_bytes))
    tail = b""
    while chunk := stream.read(_READ_BYTES):
        tail = (tail + chunk)[-kept_bytes:]
    if len(tail) > max_bytes:
        # Half a line can read as something that the whole does not say.
        tail = tail.partition(b"\n")[2].lstrip(b"\n") or tail[1:]
    return tail.decode(errors="replace")


def _read_file_tail(path: str, max_bytes: int) -> str:
    try:
        with open(path, "rb") as stream:
            return read_tail(stream, max_bytes)
    except OSError:
        return ""
