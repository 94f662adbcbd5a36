"""An attempt's first process: it copies the inputs in, runs the command, and publishes the outputs if that succeeds."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

import msgspec

from mulligan.model.transfers import Transfer, censored
from mulligan.staging.copying import fetch, publish, was_written
from mulligan.staging.orders import Order

_PASSED_ON = ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "URG", "XCPU")


class StagingError(Exception):
    def __init__(self, text: str, status: int = 1) -> None:
        super().__init__(text)
        self.status = status


class Attempt:
    def __init__(self, order: Order) -> None:
        self._order = order
        self._inputs, self._outputs = order.staging.placed(order.root)
        self._child: subprocess.Popen[bytes] | None = None
        self._signal = 0

    def run(self) -> int:
        for name in _PASSED_ON:
            signal.signal(signal.Signals[f"SIG{name}"], self._on_signal)
        folder = os.path.dirname(self._order.root)
        shutil.rmtree(folder, ignore_errors=True)  # An attempt that was killed could not clear up.
        try:
            self._prepare()
            return self._work() or self._publish()
        except StagingError as error:
            print(f"mulligan: {censored(str(error))}", file=sys.stderr)
            return error.status
        finally:
            shutil.rmtree(self._order.root, ignore_errors=True)
            with suppress(OSError):
                os.rmdir(folder)

    def _prepare(self) -> None:
        try:
            for folder in self._order.staging.folders(self._order.root):
                os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise StagingError(f"error: cannot make room for its files: {_reason(error)}") from None
        for transfer, path in self._inputs:
            _copy(fetch, transfer, path, "read the input")

    def _work(self) -> int:
        order = self._order
        argv = [*_shell(), order.command] if isinstance(order.command, str) else order.command
        workdir = f"{order.root}/workingdir" if order.staging.has_own_workdir else None
        try:
            self._child = subprocess.Popen(argv, cwd=workdir)
        except OSError as error:
            raise StagingError(f"cannot run {argv[0]}: {error.strerror}", 126 + (error.errno == errno.ENOENT)) from None
        status, self._child = self._child.wait(), None
        # What was told to stop has not succeeded, however it exits.
        return 128 - status if status < 0 else status or (self._signal and 128 + self._signal)

    def _publish(self) -> int:
        missing = [f"${each.variable} ({each.url})" for each, path in self._outputs if not was_written(each, path)]
        if missing:
            raise StagingError(f"error: the command exited 0, but did not write {', '.join(missing)}")
        if all(map(os.path.exists, self._order.checked)):  # If not, the backend says which is missing.
            for transfer, path in self._outputs:
                _copy(publish, transfer, path, "publish the output")
        return 0

    def _on_signal(self, number: int, _: object) -> None:
        self._signal = number
        if self._child is None:
            raise SystemExit(128 + number)
        self._child.send_signal(number)


def _copy(copy: Callable[[Transfer, str], None], transfer: Transfer, path: str, purpose: str) -> None:
    try:
        copy(transfer, path)
    except Exception as error:  # Each of fsspec's filesystems has errors of its own.
        raise StagingError(f"error: cannot {purpose} '{transfer.url}': {_reason(error)}") from None


def _reason(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "No such file or directory"
    if isinstance(error, IsADirectoryError):
        return "Is a directory. For all that is in it, end the URL with /"
    return error.strerror if isinstance(error, OSError) and error.strerror else f"{type(error).__name__}: {error}"


def _shell() -> list[str]:
    return ["bash", "-e", "-o", "pipefail", "-c", "--"] if shutil.which("bash") else ["/bin/sh", "-e", "-c", "--"]


if __name__ == "__main__":
    sys.exit(Attempt(msgspec.convert(json.loads(sys.argv[1]), Order)).run())
