"""`@mulligan.retry`. What a retry needs is imported only once something has failed, or has to be validated."""

import sys
from collections.abc import Awaitable, Callable
from functools import cached_property, wraps
from types import CoroutineType, FunctionType
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, Unpack, overload

from mulligan.api.policies import Count, Policy, combined
from mulligan.api.soundness import is_plainly_sound

if TYPE_CHECKING:
    from mulligan.api.blocks import Attempts
    from mulligan.api.settings import Settings

P = ParamSpec("P")
R = TypeVar("R")

_COROUTINE, _GENERATOR = 0x80, 0x20 | 0x200  # Flags of a code object. Importing `inspect` would double our cost.


class Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> Callable[P, R]: ...


@overload
def retry(function: Callable[P, R], /, **keywords: Unpack[Policy]) -> Callable[P, R]: ...
@overload
def retry(policy: Count | Policy | None = None, /, **keywords: Unpack[Policy]) -> Decorator: ...
def retry(first: Any = None, /, **keywords: Unpack[Policy]) -> Any:
    """Retry a plain or async function in the way that suits the cause of each exception.

    The policy is a count of retries, a `Policy`, or its keys as keywords. On giving up, the last exception is raised
    as it is, with the history in a note.
    """
    if is_function(first):
        return _retrying(first, _Unread(combined(None, keywords)))
    policy = _Unread(combined(first, keywords))
    return lambda function: _retrying(function, policy)


def is_function(first: object) -> bool:
    """As against a policy."""
    kind = first[0] if isinstance(first, tuple | list) and first else first
    if isinstance(kind, type) and issubclass(kind, BaseException):
        rule = f'{{"exception": {kind.__name__}, "cause": "transient"}}'
        raise TypeError(f"To retry an exception by its type, write a rule: rules=[{rule}]")
    return callable(first) or hasattr(first, "__get__")


def is_async(function: Callable[..., object]) -> bool:
    """It refuses what cannot be decorated."""
    if isinstance(function, staticmethod) or (not callable(function) and hasattr(function, "__get__")):
        raise TypeError(f"Put @{type(function).__name__} above this decorator, not below it.")
    if not callable(function):
        raise TypeError(f"This decorator needs an uncalled function, but was given {type(function).__name__}.")
    if isinstance(function, FunctionType) and not vars(function):
        is_generator, is_coroutine = (bool(function.__code__.co_flags & flag) for flag in (_GENERATOR, _COROUTINE))
    else:
        import inspect

        is_generator = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        is_coroutine = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    if is_generator:
        raise TypeError(f"{name_of(function)} is a generator, which cannot start again. Retry the code that reads it.")
    return is_coroutine


def name_of(function: object) -> str:
    return getattr(getattr(function, "func", function), "__qualname__", type(function).__qualname__)


class _Unread:
    """A mistake in a key shows at once, and one in a value at the first call: neither waits for a failure."""

    def __init__(self, written: dict[str, Any]) -> None:
        self._written = written
        self._is_sound = is_plainly_sound(written)
        if written.keys() - Policy.__optional_keys__:
            self._is_sound = bool(self._settings)

    def begin(self) -> BaseException | None:
        """Returns what the caller is already handling, which is no part of this call's failures."""
        if not self._is_sound:
            self._is_sound = bool(self._settings)
        return sys.exception()

    def retries(self, function: object, error: Exception, handling: BaseException | None) -> "Attempts | None":
        """Those that follow a first failure."""
        from mulligan.api.blocks import Attempts
        from mulligan.api.tries import Tries

        tries = Tries(name_of(function), self._settings)
        return Attempts(lambda: tries) if tries.go_on_after(error, handling) else None

    @cached_property
    def _settings(self) -> "Settings":
        from mulligan.api.settings import read_settings

        return read_settings(self._written)


def _retrying(function: Callable[..., Any], policy: _Unread) -> Callable[..., Any]:
    return wraps(function)((_awaiting if is_async(function) else _calling)(function, policy))


def _calling(function: Callable[..., Any], policy: _Unread) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        handling = policy.begin()
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            if not (retries := policy.retries(function, error, handling)):
                raise
        else:
            # A lambda, or a plain decorator beneath this one, hides that the work is async and has yet to run.
            return _awaiting(function, policy, result)(*args, **kwargs) if type(result) is CoroutineType else result
        for attempt in retries:
            with attempt:
                return function(*args, **kwargs)
        raise AssertionError("the last attempt returns or raises")

    return call


def _awaiting(
    function: Callable[..., Awaitable[R]], policy: _Unread, first: Awaitable[R] | None = None
) -> Callable[..., Awaitable[R]]:
    async def call(*args: Any, **kwargs: Any) -> R:
        handling = policy.begin()
        try:
            return await (first or function(*args, **kwargs))
        except Exception as error:
            if not (retries := policy.retries(function, error, handling)):
                raise
        async for attempt in retries:
            with attempt:
                return await function(*args, **kwargs)
        raise AssertionError("the last attempt returns or raises")

    return call
