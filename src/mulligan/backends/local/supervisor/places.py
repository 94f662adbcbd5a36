"""Follow the directories of a run, which someone may move while it goes on."""

import os
from contextlib import suppress


class Place:
    """A directory that is held open, and so can be found again under another name."""

    def __init__(self, path: str) -> None:
        self.path = path.rstrip("/")
        self._fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)

    def has_moved(self) -> bool:
        try:
            return not os.path.samestat(os.stat(f"{self.path}/"), os.fstat(self._fd))
        except OSError:
            return True

    def current_path(self) -> str:
        """Return its old path if it was deleted. This changes the working directory."""
        if self.has_moved():
            with suppress(OSError):
                os.chdir(self._fd)
                return os.getcwd()
        return self.path


class Places:
    """Keeps one `Place` for each directory, however many launches name it."""

    def __init__(self) -> None:
        self._by_path: dict[str, Place] = {}

    def hold(self, paths: list[str]) -> list[Place]:
        """Return the directories that have these paths now."""
        found = []
        for path in paths:
            with suppress(OSError):
                if path not in self._by_path or self._by_path[path].has_moved():
                    self._by_path[path] = Place(path)
                found.append(self._by_path[path])
        return found


def follow(path: str, places: list[Place]) -> str:
    """Return where a file is now, if it lies in one of the places."""
    for place in places:
        if path.startswith(f"{place.path}/"):
            return place.current_path() + path.removeprefix(place.path)
    return path


def make_directory(path: str, root: str) -> None:
    """Make a directory and its parents, but never `root`, whose absence means that the project has moved."""
    if path != root and not os.path.isdir(path):
        make_directory(os.path.dirname(path), root)
        with suppress(FileExistsError):
            os.mkdir(path)
