"""Where files come from and go to. Names are always taken literally."""

import os
import shutil
from contextlib import suppress
from typing import Any, Protocol

from mulligan.model.transfers import is_url


class Store(Protocol):
    def files(self, folder: str, is_deep: bool) -> list[str]:
        """Relative to the folder."""

    def get(self, path: str, local: str) -> None: ...


class Disk:
    def files(self, folder: str, is_deep: bool) -> list[str]:
        found = []
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.is_dir():
                    found.append(entry.name)
                elif is_deep:
                    found += [f"{entry.name}/{name}" for name in self.files(entry.path, is_deep)]
        return found

    def get(self, path: str, local: str) -> None:
        shutil.copy(path, local)


class Draft:
    """A file's new contents, beside it under another name, so that nobody sees half a file.

    As with a write in place, a file that is there keeps its permissions and its group, and a link stays a link.
    """

    def __init__(self, path: str) -> None:
        self._path = os.path.realpath(path)
        self._draft = os.path.join(os.path.dirname(self._path), f".mulligan-{os.urandom(6).hex()}")

    def write(self, local: str) -> None:
        if os.path.exists(self._path) and not os.path.isfile(self._path):  # A device or a pipe cannot be replaced.
            with open(local, "rb") as source, open(self._path, "wb") as target:
                shutil.copyfileobj(source, target)
            return
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        os.close(os.open(self._draft, os.O_CREAT, 0o600))
        shutil.copyfile(local, self._draft)
        if os.path.exists(self._path):
            with suppress(OSError):
                os.chown(self._draft, -1, os.stat(self._path).st_gid)
        shutil.copymode(self._path if os.path.exists(self._path) else local, self._draft)

    def commit(self) -> None:
        if os.path.exists(self._draft):
            os.replace(self._draft, self._path)

    def discard(self) -> None:
        with suppress(OSError):
            os.unlink(self._draft)


class Remote:
    def __init__(self, filesystem: Any) -> None:
        self._fs = filesystem

    def files(self, folder: str, is_deep: bool) -> list[str]:
        prefix = folder.rstrip("/") + "/" if folder else ""
        paths = self._fs.find(folder, maxdepth=None if is_deep else 1)
        # A bucket can hold a placeholder for a directory, and a name that climbs out of one.
        names = [path.removeprefix(prefix) for path in paths if path.startswith(prefix) and not path.endswith("/")]
        if stray := next((name for name in names if name.startswith("/") or ".." in name.split("/")), None):
            raise ValueError(f'"{stray}" would land outside the directory')
        if not names and not self._fs.isdir(folder):
            raise FileNotFoundError(folder)
        return names

    def get(self, path: str, local: str) -> None:
        self._fs.get_file(path, local)
        if os.path.isdir(local):
            raise IsADirectoryError(path)

    def put(self, local: str, path: str) -> None:
        if path.startswith("/"):  # Others have no directories, and S3 would make a bucket of a mistyped name.
            self._fs.makedirs(os.path.dirname(path), exist_ok=True)
        self._fs.put_file(local, path)


def locate(url: str) -> tuple[Disk | Remote, str]:
    """Only a URL that is not a file's needs fsspec."""
    if not is_url(url) or url.startswith("file://"):
        return Disk(), url.removeprefix("file://")
    from fsspec.core import url_to_fs  # type: ignore[import-untyped]

    filesystem, path = url_to_fs(url)
    return Disk() if filesystem.protocol == ("file", "local") else Remote(filesystem), path
