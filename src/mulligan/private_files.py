"""Writing files that only their owner can read, and replacing them in one step.

This uses only the standard library, so that a command which must return at once can afford to import it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedWriter

_PRIVATE = 0o600
_READABLE_BY_GROUP = 0o640


def open_privately(path: str, flags: int, dir_fd: int | None = None) -> int:
    """Open a file that, if it is new, only its owner can read. This is an `opener` for `open`."""
    return os.open(path, flags, _PRIVATE, dir_fd=dir_fd)


@contextmanager
def replacing(path: str, dir_fd: int | None = None) -> Iterator[BufferedWriter]:
    """Yield a private draft that takes a file's place when the block ends, so that no reader sees half of it.

    It does not wait for the disk. `replace_file` does.
    """
    draft = f"{path}.{os.urandom(4).hex()}"
    descriptor = open_privately(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd)
    try:
        with open(descriptor, "wb") as file:
            yield file
        os.replace(draft, path, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
    except BaseException:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=dir_fd)
        raise


def replace_file(path: str, contents: bytes, dir_fd: int | None = None, group: int | None = None) -> None:
    """Write a file in one step, so that even a power cut leaves the old contents or the new.

    Only its owner can read it, and `group` if one is given.
    """
    with replacing(path, dir_fd) as file:
        if group is not None:
            os.fchown(file.fileno(), -1, group)
            os.fchmod(file.fileno(), _READABLE_BY_GROUP)
        file.write(contents)
        file.flush()
        os.fsync(file.fileno())
