"""The kinds of argument that a call can use up, and how each is put back for a retry."""

import io
import os
import sys
from _thread import RLock, get_ident
from contextlib import suppress
from operator import length_hint
from types import CoroutineType, GeneratorType
from typing import Any

_in_use: dict[int, list["Stream"]] = {}  # By the id of the stream itself.
_lock = RLock()


class Consumable:
    """An argument as it was before a call. This base class is for sockets and the like, which cannot be put back."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def restore(self) -> bool:
        """Put the argument back as it was, and return whether that was possible."""
        return False

    def acquire(self) -> None:
        """Note that the running thread or task uses the argument."""

    def release(self) -> None:
        """Note that it no longer does."""


class OneShot(Consumable):
    """An iterator cannot be rewound, but generators and the built-in ones show whether they were advanced at all."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._remaining = length_hint(value, -1) if type(value).__module__ == "builtins" else -1

    def restore(self) -> bool:
        if isinstance(self.value, GeneratorType):
            return self.value.gi_frame is not None and not self.value.gi_suspended
        return self._remaining >= 0 and length_hint(self.value) == self._remaining


class Cursor(Consumable):
    """A database cursor is used up only if it came with rows, and the call ran no query of its own on it."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._columns = self._describe()

    def restore(self) -> bool:
        return not self._columns or self._describe() != self._columns

    def _describe(self) -> object:
        with suppress(Exception):
            return self.value.description
        return None


class Stream(Consumable):
    """A file or the like is rewound, and cut back to its old end if the call added to it.

    Neither is done while calls in other threads or tasks have the same stream, since that would undo their work.
    """

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._owner: object = None
        self._is_shared = False
        self._position: int | None = None
        self._size: int | None = None  # Known only if it may be cut back.
        with _lock:
            self.acquire()
            with suppress(Exception):  # It is a pipe, say.
                self._position = self._tell()
                if self._is_writable() and not (self._is_shared or self._has_other_writers()):
                    self._size = self._measure()

    def restore(self) -> bool:
        if self._position is None:
            return False
        with _lock:
            with suppress(Exception):  # A text file cannot tell its position in the middle of a loop over it.
                if self._tell() == self._position and (self._size is None or self._measure() == self._size):
                    return True
            with suppress(Exception):  # It was closed, or cannot seek.
                return not self._is_shared and self._rewind(self._position)
        return False

    def acquire(self) -> None:
        self._owner = _current_owner()
        with _lock:
            users = _in_use.setdefault(id(self.value), [])
            users.append(self)
            self._is_shared |= users[0]._is_shared
            if not users[0]._is_shared and users[0]._owner != self._owner:
                for user in users:
                    user._is_shared = True

    def release(self) -> None:
        with _lock:
            users = _in_use[id(self.value)]
            users.remove(self)
            if not users:
                del _in_use[id(self.value)]

    def _rewind(self, position: int) -> bool:
        if self._is_writable():
            if self._size is None:
                return False
            self.value.seek(0, io.SEEK_END)
            if self._tell() > self._size:
                if position != self._size:  # The call has overwritten what was there.
                    return False
                self.value.truncate(position)
        self.value.seek(position)
        return self._tell() == position

    def _tell(self) -> int:
        position = self.value.tell()
        if isinstance(position, CoroutineType):  # An async file. Its position stays unknown.
            position.close()
        return int(position)

    def _measure(self) -> int:
        """Find the size. A real file is not moved for that, since another thread may be writing to it."""
        buffer = getattr(self.value, "buffer", self.value)
        if isinstance(getattr(buffer, "raw", buffer), io.FileIO):
            self.value.flush()
            return os.fstat(self.value.fileno()).st_size
        position = self._tell()
        self.value.seek(0, io.SEEK_END)
        size = self._tell()
        self.value.seek(position)
        return size

    def _is_writable(self) -> bool:
        return bool(self.value.writable() if hasattr(self.value, "writable") else hasattr(self.value, "write"))

    def _has_other_writers(self) -> bool:
        """Tell whether other processes may add to it, as they do to logs. To cut it back could delete their lines."""
        is_stdout = self.value is sys.stdout or getattr(self.value, "name", None) == "<stdout>"
        return is_stdout or "a" in str(getattr(self.value, "mode", ""))


def _current_owner() -> tuple[int, object]:
    """Identify the running thread and task."""
    with suppress(KeyError, RuntimeError, AttributeError):  # There is no event loop.
        return get_ident(), sys.modules["asyncio"].current_task()
    return get_ident(), None
