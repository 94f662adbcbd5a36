"""Errors that a person can fix. Each is shown as one message, without a traceback."""

from mulligan.model.text import clipped, printable

_MAX_MESSAGE_LENGTH = 800


class MulliganError(Exception):
    """The base of mulligan's own errors. The message names the cause and the fix."""


class InputError(MulliganError):
    """Something is wrong in a file or on the command line. `where` is the place, such as `jobs.yaml:14`."""

    def __init__(self, message: str, where: str | None = None) -> None:
        super().__init__(f"{where}: {message}" if where else message)


class StateError(MulliganError):
    """The state directory or its ledger cannot be used."""


class BusyError(MulliganError):
    """Another controller holds the run."""


def input_error(message: str, file: str | None = None, line: int = 0) -> InputError:
    """Return an InputError for a place in a file. The message quotes the user's text, so it is made safe to print."""
    if not file:
        return InputError(_one_line(message))
    return InputError(_one_line(message), _one_line(f"{file}:{line}" if line else file))


def input_warning(message: str, file: str | None = None, line: int = 0) -> str:
    """Return the text of a warning about a place in a file, in the same form as an error."""
    return str(input_error(message, file, line))


def _one_line(text: str) -> str:
    return printable(clipped(text, _MAX_MESSAGE_LENGTH))
