"""Finding the streams and iterators among a call's arguments, so that a retry does not send nothing or write twice.

This runs before each call, so each type is examined once, and only the start of a large collection is searched.
"""

import io
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import islice
from types import BuiltinMethodType, MethodType
from typing import Any, Self

from mulligan.api.replays import Consumable, Cursor, OneShot, Stream

# Before a call, the search covers this many items of each collection, and this many collections.
_MOST_ITEMS = 500
_MOST_COLLECTIONS = 50
_MOST_TYPES = 2000  # Some programs make classes without end.
_SIZE_NAMES = ("size", "n", "amt", "length", "nbytes", "num_bytes")
_BODY_NAMES = ("_data", "data", "body", "files")  # As urllib, requests and botocore call an HTTP request's body.

# It takes a value, and gives the class that puts it back, or the values within it, or nothing.
_Inspector = Callable[[Any], type[Consumable] | Iterable[object] | None]

plain_types: set[type] = set()  # Those known to be neither consumable nor collections.
_inspectors: dict[type, _Inspector] = {}


class Arguments:
    """The consumable arguments of one call, with their state before it."""

    def __init__(self, values: Collection[object]) -> None:
        self._values = values
        found, self._is_complete = _search(values, is_brief=True)
        if found and not self._is_complete:
            found, self._is_complete = _search(values, is_brief=False)
        self._consumables = [kind(value) for value, kind in found]

    def restore(self) -> str | None:
        """Put each back as it was. If one cannot be, return what to call it in a message."""
        unseen = [] if self._is_complete else [value for value, _ in _search(self._values, is_brief=False)[0]]
        spent = unseen or (one.value for one in self._consumables if not one.restore())
        return next((f"an argument ({type(value).__name__})" for value in spent), None)

    def resume(self) -> Self:
        """Take them up again after `release`, for a call that goes on as a coroutine."""
        for one in self._consumables:
            one.acquire()
        return self

    def release(self) -> None:
        for one in self._consumables:
            one.release()


def _search(values: Iterable[object], is_brief: bool) -> tuple[list[tuple[object, type[Consumable]]], bool]:
    """Find each consumable value once, at any depth, and say whether the search reached every value."""
    found: list[tuple[object, type[Consumable]]] = []
    seen: set[int] = set()
    is_complete = True
    collections = [values]
    for collection in collections:  # Grows as it is walked.
        items = list(islice(collection, _MOST_ITEMS if is_brief else None))
        is_complete &= not is_brief or len(items) < _MOST_ITEMS
        for value in () if plain_types.issuperset(map(type, items)) else items:
            if type(value) in plain_types or id(value) in seen:
                continue
            seen.add(id(value))
            answer = (_inspectors.get(type(value)) or _learn(type(value)))(value)
            if isinstance(answer, type):
                found.append((value, answer))
            elif answer is not None and is_brief and len(collections) > _MOST_COLLECTIONS:
                is_complete = False
                break
            elif answer is not None:
                collections.append(answer)
    return found, is_complete


def _learn(kind: type) -> _Inspector:
    if len(_inspectors) > _MOST_TYPES:
        _inspectors.clear()
        plain_types.clear()
    inspector = _inspectors[kind] = _inspector_of(kind)
    if inspector is _nothing:
        plain_types.add(kind)
    return inspector


def _inspector_of(kind: type) -> _Inspector:
    def has(*names: str) -> bool:
        return all(any(name in vars(base) for base in kind.__mro__) for name in names)

    if any(base.__module__ == "unittest.mock" for base in kind.__mro__):  # A mock has every method.
        return _nothing
    if issubclass(kind, dict):
        return dict.values
    if collection := next((base for base in (list, tuple, set, frozenset, deque) if issubclass(kind, base)), None):
        return collection.__iter__
    if issubclass(kind, io.IOBase) or has("read", "seek") or has("write", "flush") or _reads_like_a_file(kind):
        return _open_stream
    if has("execute", "fetchone"):
        return lambda _: Cursor
    if has("__next__") or has("__anext__"):
        return lambda _: OneShot
    if has("recv") or has("write", "drain") or has("writerow") or has("update", "hexdigest"):
        return lambda _: Consumable
    if has("__dataclass_fields__"):
        return _fields
    return _wrapped_stream if has("__getattr__", "__iter__") else _inspector_of_holder(kind)


def _inspector_of_holder(kind: type) -> _Inspector:
    """Look inside only what is known to carry a caller's data. A client's own sockets and logs are its business."""
    if kind in (BuiltinMethodType, MethodType):
        return _owning_stream
    if kind.__name__.endswith("Namespace"):
        return lambda value: getattr(value, "__dict__", {}).values()
    if kind.__name__.endswith("Request"):
        return lambda value: [getattr(value, "__dict__", {}).get(name) for name in _BODY_NAMES]
    return _nothing


def _reads_like_a_file(kind: type) -> bool:
    """Tell `read(size)` from a client's `read(path)`."""
    read = getattr(kind, "read", None)
    code = getattr(read, "__code__", None)
    if code is None:
        return False
    required = code.co_varnames[1 : code.co_argcount - len(getattr(read, "__defaults__", None) or ())]
    return all(name in _SIZE_NAMES for name in required)


def _open_stream(value: Any) -> type[Consumable] | None:
    """Leave out a stream that only carries messages to a person, and one that is already closed."""
    with suppress(Exception):
        is_stderr = value is sys.stderr or getattr(value, "name", None) == "<stderr>"
        if is_stderr or getattr(value, "closed", None) is True or (isinstance(value, io.IOBase) and value.isatty()):
            return None
    return Stream


def _wrapped_stream(value: Any) -> type[Consumable] | None:
    """Recognise what passes its attributes on to a file, as a NamedTemporaryFile does."""
    with suppress(Exception):
        return Stream if value.closed is False and hasattr(value, "tell") else None
    return None


def _owning_stream(method: Any) -> Iterable[object] | None:
    """Find the stream behind a method such as `stream.read`."""
    return [method.__self__] if isinstance(method.__self__, io.IOBase) else None


def _fields(value: Any) -> Iterable[object]:
    return [getattr(value, name, None) for name in value.__dataclass_fields__]


def _nothing(value: object) -> None:
    return None
