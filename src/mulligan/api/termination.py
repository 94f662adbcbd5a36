"""Letting a `Job` clean up before SIGTERM or SIGHUP ends the program."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


class Terminated(KeyboardInterrupt):
    """The program was told to end. Whatever makes way for Ctrl-C makes way for this too."""


class Termination:
    """Within it, these signals raise `Terminated`. On leaving it, the program dies of the signal after all.

    Only the main thread can handle signals, and a signal that the program handles or ignores is left to it.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._handled: list[int] = []
        self._received: int | None = None
        self._is_deferred = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handled = [number for number in _SIGNALS if signal.getsignal(number) is signal.SIG_DFL]
        for number in self._handled:
            signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_deferred = True
        for number in self._handled:
            if signal.getsignal(number) == self._receive:
                signal.signal(number, signal.SIG_DFL)
        if self._received:
            for stream in sys.stdout, sys.stderr:
                with suppress(Exception):
                    stream.flush()
            _die_of(self._received)
            raise SystemExit(128 + self._received)  # A container's first process cannot signal itself.

    @property
    def has_begun(self) -> bool:
        return self._received is not None

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Let the code within finish, whatever signal comes meanwhile."""
        self._is_deferred = True
        try:
            yield
        finally:
            self._is_deferred = False

    def _receive(self, number: int, _: object) -> None:
        if os.getpid() != self._pid:  # A forked worker has inherited the handler, but not the job.
            _die_of(number)
        elif self._received is None:  # A second one must not interrupt the cleaning up.
            self._received = number
            if not self._is_deferred:
                raise Terminated


def _die_of(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
