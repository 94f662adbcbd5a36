"""Making directories in a run's state without ever making the run's own again."""

import errno
import os
from contextlib import suppress


def make_directory(path: str, backend_directory: str) -> None:
    """Make `path` and its parents, as far up as the run's directory, which holds the backend's.

    If that is gone, the project has been moved or deleted, and this raises FileNotFoundError.
    """
    if os.path.isdir(path):
        return
    if os.path.normpath(path) == os.path.dirname(os.path.normpath(backend_directory)):
        raise FileNotFoundError(errno.ENOENT, "the run's directory has been moved or deleted", path)
    make_directory(os.path.dirname(os.path.abspath(path)), backend_directory)
    with suppress(FileExistsError):
        os.mkdir(path)
