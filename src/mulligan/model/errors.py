"""Failures that a person can fix. Each is shown as one message, without a traceback."""


class MulliganError(Exception):
    """The message names the cause and the fix."""


class InputError(MulliganError):
    """Something is wrong in a file or on the command line."""

    def __init__(self, message: str, where: str | None = None) -> None:
        super().__init__(f"{where}: {message}" if where else message)
        self.where = where


class StateError(MulliganError):
    """The state directory or its ledger cannot be used."""


class BusyError(MulliganError):
    """Another controller holds the run."""
