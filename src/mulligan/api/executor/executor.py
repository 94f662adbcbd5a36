"""The Executor itself: a `concurrent.futures.Executor` whose calls are the jobs of a background run."""

import os
import shlex
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from itertools import chain
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, Unpack

from mulligan.api.executor.keywords import CommandKeys, ExecutorKeys, check_keys, settings_of
from mulligan.api.types import JobResult
from mulligan.model.errors import InputError

if TYPE_CHECKING:
    from mulligan.api.executor.calls import Calls

P = ParamSpec("P")
T = TypeVar("T")


class Executor(futures.Executor):
    """An Executor runs each call in a process of its own, here or on a cluster, and retries it by why it failed.

    Its keywords are those of a jobs file. With a `name`, the same program run again adopts the calls that are live, and
    gets the values of those that have finished. `python` is the interpreter on the nodes.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        name: str | None = None,
        python: str | os.PathLike[str] | None = None,
        state: str | os.PathLike[str] | None = None,
        **keys: Unpack[ExecutorKeys],
    ) -> None:
        if max_workers is not None and (type(max_workers) is not int or max_workers < 1):
            raise ValueError(f"max_workers must be greater than 0, and a whole number, but is {max_workers!r}.")
        if not find_spec("cloudpickle"):
            raise InputError("mulligan.Executor needs the package cloudpickle: pip install cloudpickle")
        from mulligan.api.executor.calls import Calls

        self._calls: Calls = Calls(settings_of(keys), name, max_workers, os.fspath(python or ""), state)
        self._is_shut_down = False
        self._pid = os.getpid()
        # As in the standard executors, the calls of one that is dropped still finish, and an exit waits for them.
        weakref.finalize(self, partial(self._calls.run.close, wait=False)).atexit = False
        threading._register_atexit(_finish_at_exit, weakref.ref(self._calls), self._pid)  # type: ignore[attr-defined]

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Wait for the calls, unless Ctrl-C is why the block is left."""
        self._is_shut_down = True
        self._calls.finish(error_type)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> futures.Future[T]:
        """Run `fn(*args, **kwargs)`, with the function and its arguments as they are now."""
        self._require_open()
        return self._calls.submit(fn, args, kwargs)

    def map(
        self, fn: Callable[..., T], *iterables: Iterable[Any], timeout: float | None = None, chunksize: int = 1
    ) -> Iterator[T]:
        """Run the function on each item, and yield the values in order. On Slurm the calls are one job array.

        With a `chunksize`, each job makes that many calls, and a retry repeats them all.
        """
        if chunksize < 1:
            raise ValueError("chunksize must be 1 or more.")
        self._require_open()
        rows = list(zip(*iterables, strict=False))  # Before the batch, since an iterable may wait for other calls.
        with self._calls.run.batch():
            if chunksize == 1:
                return super().map(fn, *zip(*rows, strict=True), timeout=timeout)
            chunks = (rows[start : start + chunksize] for start in range(0, len(rows), chunksize))
            return chain.from_iterable(super().map(_for_chunks(fn), chunks, timeout=timeout))

    def submit_command(
        self, command: str | Sequence[str | os.PathLike[str]], /, **keys: Unpack[CommandKeys]
    ) -> futures.Future[JobResult]:
        """Run shell text, or a list of arguments. The keywords are this job's own, over those of the Executor."""
        self._require_open()
        check_keys(keys, CommandKeys, "submit_command")
        written = command if isinstance(command, str) else [os.fspath(word) for word in command]
        return self._calls.submit_command(_program_of(written), written, keys)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. With `cancel_futures`, cancel those that have not started."""
        self._is_shut_down = True
        if cancel_futures:
            self._calls.run.cancel_pending()
        self._calls.finish(wait=wait)

    def _require_open(self) -> None:
        if self._is_shut_down or self._calls.is_finishing:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if os.getpid() != self._pid:
            raise RuntimeError("An Executor cannot be used in a process that was forked from its own. Make another.")


def _finish_at_exit(reference: "weakref.ref[Calls]", pid: int) -> None:
    calls = reference()
    if calls and os.getpid() == pid:
        is_interactive = hasattr(sys, "ps1")  # Then the last exception is not why the program ends.
        calls.finish(None if is_interactive else getattr(sys, "last_type", None))


def _for_chunks(function: Callable[..., T]) -> Callable[[list[tuple[Any, ...]]], list[T]]:
    """Return a function that makes several calls. It is nested so that it is pickled by value, for any node."""
    from mulligan.api.executor.pickling import name_of

    def call_each(rows):  # type: ignore[no-untyped-def]
        return [function(*row) for row in rows]

    call_each.__qualname__ = f"<locals>.{name_of(function)}-chunk"
    return call_each


def _program_of(command: str | Sequence[str]) -> str:
    """Return the name of the program that a command starts with. Commands of one program are siblings."""
    with suppress(ValueError, StopIteration):
        words = shlex.split(command) if isinstance(command, str) else command
        return os.path.basename(next(word for word in words if "=" not in word))
    return "command"
