"""Pickling a call, and finding the identity by which a later program knows it.

Equal calls need not have equal pickles: a set's order varies between processes, cloudpickle gives each class a random
id, and code holds its file and line. The identity is the digest of a pickle without those. Whatever else varies only
makes a call run again, whereas to leave out anything that matters would return a wrong value.
"""

import inspect
import io
import marshal
import operator
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from hashlib import sha256
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import cloudpickle
from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID
from msgspec import Struct

from mulligan.api.executor.sources import imports_in, project_sources, quoted_words
from mulligan.api.executor.worker import PYTHON
from mulligan.model.errors import MulliganError

if TYPE_CHECKING:
    from mulligan.api.executor.worker import Source

_CACHED_FUNCTION = type(lru_cache(len))
_INCIDENTAL_ATTRIBUTES = ("__slotnames__", "__firstlineno__", "_cloudpickle_submodules")
_CODE_FIELDS = operator.attrgetter(
    *("co_code", "co_consts", "co_exceptiontable", "co_flags", "co_name", "co_names", "co_varnames"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_freevars", "co_cellvars"),
)
_MAX_NAME_LENGTH = 48


class UnpicklableCallError(MulliganError, pickle.PicklingError):
    """A call holds something that cannot be sent to another process."""


class PickledCall(Struct, frozen=True):
    """A PickledCall is all that a worker needs to make a call."""

    content: bytes
    classes: list[type]  # Those that were pickled by value. An answer gives each by its position here.
    sources: Mapping[str, "Source"]
    identity: str  # It is empty unless it was asked for.
    variables: list[str]  # The variables that are set here, and whose names it holds. They are found with the identity.
    argv: list[str]  # The program's command line, if the call's code may read that.


def pickle_call(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], needs_identity: bool
) -> PickledCall:
    """Pickle a call as it is now, or raise an error that names the part which cannot be."""
    call = function, args, kwargs
    buffer = io.BytesIO()
    pickler = _CallPickler(buffer)
    try:
        pickler.dump(call)
        canonical = _CanonicalPickler(opens_sets=True)
        digest = canonical.digest_of(call) if needs_identity else ""
    except Exception as error:
        culprit = next((what for what, part in _parts(*call) if not _can_pickle(part)), "it")
        raise UnpicklableCallError(
            f"The call of {name_of(function)} cannot be sent, since {culprit} cannot be pickled: {error}. "
            "Make such an object inside the function, from plain arguments."
        ) from error
    classes = canonical.classes if needs_identity else pickler.classes  # Equal calls share the canonical order.
    pickler.dump(classes)
    sources = project_sources(pickler.modules)
    versions = [(name, source[2]) for name, source in sources.items()]
    code = [*pickler.compiled, *(source[3] for source in sources.values() if source[3])]
    argv = list(sys.argv) if any(map(_may_read_argv, code)) and "ipykernel" not in sys.modules else []
    identity = digest and sha256(repr((PYTHON, digest, versions, argv[1:])).encode()).hexdigest()
    words = [canonical.strings, *(quoted_words(source[3]) for source in sources.values() if source[3])]
    variables = [name for name in os.environ if any(name in each for each in words)] if needs_identity else []
    return PickledCall(buffer.getvalue(), classes, sources, identity, variables, argv)


@lru_cache(maxsize=4096)
def _may_read_argv(code: bytes) -> bool:
    """Return whether some source or compiled code has one of the names by which Python reads its command line."""
    return re.search(rb"argv|parse_(known_|intermixed_)?args|docopt|from_cli", code) is not None


def name_of(function: Callable[..., Any]) -> str:
    """Return what a function's jobs are called. Lambdas go by their code, so that only like ones are siblings."""
    while isinstance(function, partial):
        function = function.func
    name = str(getattr(function, "__qualname__", type(function).__name__)).rpartition("<locals>.")[2]
    if name == "<lambda>" and isinstance(function, FunctionType):
        name = f"lambda-{_CanonicalPickler(opens_sets=True).digest_of(function.__code__)[:4]}"
    return as_label(name)


def as_label(name: str) -> str:
    """Return a name in a form that can be part of both a job's name and a file's."""
    return re.sub(r"[^\w.-]+", "_", name)[:_MAX_NAME_LENGTH] or "call"


def _parts(function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    """Yield each part of a call, with the words for it."""
    yield from ((f"argument {position}", value) for position, value in enumerate(args, 1))
    yield from ((f'the argument "{name}"', value) for name, value in kwargs.items())
    with suppress(TypeError, ValueError):
        variables = inspect.getclosurevars(function)
        for name, value in {**variables.globals, **variables.nonlocals}.items():
            yield f'the variable "{name}", which it uses,', value
    yield "the function", function


def _can_pickle(value: object) -> bool:
    try:
        _CallPickler(io.BytesIO()).dump(value)
    except Exception:
        return False
    return True


class _CacheDecorator:
    """A _CacheDecorator is unpickled as the decorator that gives a function its cache."""

    def __init__(self, function: Any) -> None:
        self._parameters = function.cache_parameters()

    def __reduce__(self) -> Any:
        return lru_cache, (self._parameters["maxsize"], self._parameters["typed"])


class _CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A _CallPickler notes the modules that a pickle needs, and the classes that it holds by value."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.modules: set[str] = set()
        self.classes: list[type] = []
        self.compiled: list[bytes] = []  # The code that it holds by value.

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is _CACHED_FUNCTION and (obj.__module__ == "__main__" or "<locals>" in obj.__qualname__):
            return operator.call, (_CacheDecorator(obj), obj.__wrapped__)  # pickle would only give its name.
        if type(obj) is CodeType:  # cloudpickle would drop its file's name, which tracebacks need.
            self.compiled.append(marshal.dumps(obj))
            return marshal.loads, (self.compiled[-1],)
        reduced = super().reducer_override(obj)
        if isinstance(obj, ModuleType):
            self.modules.add(obj.__name__)
        elif reduced is NotImplemented:
            module = getattr(obj if callable(obj) else type(obj), "__module__", None)
            if isinstance(module, str):
                self.modules.add(module)
        elif isinstance(obj, FunctionType):
            self.modules.update(_imports_of(obj.__code__, obj.__globals__.get("__package__")))
        elif _has_state(reduced):
            self.classes.append(obj)
        return reduced


@lru_cache(maxsize=1024)
def _imports_of(code: CodeType, package: str | None) -> tuple[str, ...]:
    return tuple(imports_in(code, package))


def _has_state(reduced: Any) -> bool:
    """Return whether cloudpickle has reduced a function or a class to its contents, and not to a name."""
    return reduced is not NotImplemented and bool(reduced[2:])


class _CanonicalPickler(_CallPickler):
    """A _CanonicalPickler leaves out what differs between processes and cannot matter. Its pickle is never loaded."""

    def __init__(self, opens_sets: bool) -> None:
        """Without `opens_sets`, a set of objects counts only by its size, so that sorting a set cannot loop."""
        self._digest = sha256()
        super().__init__(SimpleNamespace(write=self._digest.update))
        self._opens_sets = opens_sets
        self.strings: dict[str, str] = {}
        self._sorted_sets: dict[int, tuple[object, list[object]]] = {}  # By id. Holding the set keeps that its own.

    def digest_of(self, value: object) -> str:
        """Return a digest that equal values share. Call it once."""
        self.dump(value)
        return self._digest.hexdigest()

    def persistent_id(self, obj: Any) -> object:
        """Return what stands for an object, or None. Only this hook sees the built-in types."""
        kind = type(obj)
        if kind is str:  # A pickle shows whether equal strings are one object.
            return "" if obj in _DYNAMIC_CLASS_TRACKER_BY_ID else self.strings.setdefault(obj, obj)
        if kind is CodeType:
            return "code", _CODE_FIELDS(obj)
        if kind is set or kind is frozenset:
            return kind.__name__, self._sorted(obj)
        return None

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if not (isinstance(obj, type | FunctionType) and _has_state(reduced)):
            return reduced
        make, arguments, states = reduced[:3]
        if isinstance(obj, FunctionType):  # The rest are its module's file and package, and empty cells.
            arguments = (obj.__code__,)
        kept = [
            {name: value for name, value in state.items() if name not in _INCIDENTAL_ATTRIBUTES} for state in states
        ]
        return make, arguments, kept

    def _sorted(self, members: Any) -> object:
        """Return a set's members in order. It is the same list each time, so that a cycle through the set ends."""
        if id(members) not in self._sorted_sets:
            if all(type(member) in (str, bytes, int, float) for member in members):
                self._sorted_sets[id(members)] = members, sorted(members, key=repr)
            elif self._opens_sets:
                in_order = sorted(members, key=lambda member: _CanonicalPickler(opens_sets=False).digest_of(member))
                self._sorted_sets[id(members)] = members, in_order
            else:
                return len(members)
        return self._sorted_sets[id(members)][1]
