"""Turning the outcome of a job into what its future gives: a value, or an exception with the job's history."""

import os
import pickle
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from subprocess import CalledProcessError
from typing import IO, Any

from mulligan.api.exceptions import GAVE_UP_NOTE, set_note, summarize
from mulligan.api.job_futures import JobOutcome
from mulligan.api.types import JobResult
from mulligan.model.errors import MulliganError
from mulligan.model.states import JobState
from mulligan.model.text import mask


class LostAnswerError(MulliganError):
    """A call has succeeded, but its value cannot be had."""


class RemoteTraceback(Exception):  # noqa: N818
    """A RemoteTraceback is the text of an exception's traceback on the node. It is shown as that exception's cause."""


class _AnswerUnpickler(pickle.Unpickler):
    """An _AnswerUnpickler reads an answer in which the caller's own classes are given by position."""

    def __init__(self, file: IO[bytes], classes: Sequence[type]) -> None:
        super().__init__(file)
        self._classes = classes

    def persistent_load(self, position: int) -> type:
        return self._classes[position]


def value_of(outcome: JobOutcome, answer: IO[bytes] | None, classes: Sequence[type]) -> Any:
    """Return a call's value, or raise its own exception. For a call that left none, raise a MulliganError."""
    if not outcome.succeeded:
        raise _exception_of(outcome, answer, classes)
    if answer is None:
        raise LostAnswerError(f"{outcome.name} exited 0, but no value came back. Its log is {outcome.log}")
    try:
        pickle.load(answer)
        return _AnswerUnpickler(answer, classes).load()
    except Exception as error:
        raise LostAnswerError(f"The value of {outcome.name} cannot be loaded here: {summarize(error)}") from error


def result_of_command(outcome: JobOutcome, command: str | Sequence[str]) -> JobResult:
    """Return the result of a command that has succeeded, or raise CalledProcessError with its last exit status."""
    if outcome.succeeded:
        return outcome.result
    status = outcome.last_attempt and outcome.last_attempt.exit_code
    if outcome.state is not JobState.FAILED or not status:
        raise _error_without_answer(outcome)
    shown = mask(command, os.environ) if isinstance(command, str) else [mask(word, os.environ) for word in command]
    raise _with_history(CalledProcessError(status, shown), outcome)


def _exception_of(outcome: JobOutcome, answer: IO[bytes] | None, classes: Sequence[type]) -> BaseException:
    if answer is None or outcome.state is not JobState.FAILED:
        return _error_without_answer(outcome)
    trace = pickle.load(answer)
    raised = None
    if trace:  # Otherwise it returned a value, and its attempt failed after that.
        with suppress(Exception):
            raised = _AnswerUnpickler(answer, classes).load()
    error = _with_history(raised, outcome) if raised is not None else _error_without_answer(outcome)
    if trace:
        object.__setattr__(error, "__cause__", RemoteTraceback(f"\n{mask(trace, os.environ).rstrip()}"))
    return error


def _error_without_answer(outcome: JobOutcome) -> Exception:
    return CancelledError(outcome.why) if outcome.state is JobState.CANCELLED else MulliganError(outcome.why)


def _with_history(error: BaseException, outcome: JobOutcome) -> BaseException:
    set_note(error, f"{GAVE_UP_NOTE}: {outcome.why}")
    return error
