"""Stands in for a container among an attempt's processes: it passes signals on, and leaves nothing running."""

import csv
import io
import json
import os
import re
import signal
import subprocess
import sys

import msgspec

from mulligan.containers.orders import Order
from mulligan.model.units import format_size

_PASSED_ON = ("INT", "HUP", "QUIT", "USR1", "USR2", "XCPU")
_SHELL = 'command -v bash >/dev/null && exec bash -e -o pipefail -c -- "$1"; exec sh -e -c -- "$1"'
_ROOTLESS = re.compile(r'name=rootless|"rootless": ?true')
_KILLED = 128 + signal.SIGKILL


class Container:
    def __init__(self, order: Order) -> None:
        self._order = order

    def run(self) -> int:
        try:
            self._remove()  # An attempt that was killed outright could not.
        except OSError as error:
            print(f"mulligan: cannot run {self._order.engine.program}: {error.strerror}", file=sys.stderr)
            return 127
        try:
            status = self._wait(subprocess.Popen(self._argv()))
            if not self._ran_out_of_memory():
                return status
            limit = f" under a limit of {format_size(self._order.memory)}" if self._order.memory else ""
            print(f"mulligan: the container was OOMKilled{limit}", file=sys.stderr)
            return _KILLED
        finally:
            self._remove()

    def _wait(self, client: "subprocess.Popen[bytes]") -> int:
        def start_the_grace(*_: object) -> None:
            """The client has had this TERM too, and passes it on. To some programs a second one means "at once"."""
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            signal.setitimer(signal.ITIMER_REAL, max(self._order.engine.grace, 0.001))

        signal.signal(signal.SIGALRM, lambda *_: client.kill())  # Removing the container then kills it.
        signal.signal(signal.SIGTERM, start_the_grace)
        for name in _PASSED_ON:
            signal.signal(signal.Signals[f"SIG{name}"], lambda number, _: client.send_signal(number))
        status = client.wait()
        signal.setitimer(signal.ITIMER_REAL, 0)
        if status == -signal.SIGKILL and signal.getsignal(signal.SIGTERM) is signal.SIG_IGN:
            return 128 + signal.SIGTERM
        return 128 - status if status < 0 else status

    def _argv(self) -> list[str]:
        order, here = self._order, os.getcwd()
        first, *rest = (
            ["/bin/sh", "-c", _SHELL, "sh", order.command] if isinstance(order.command, str) else order.command
        )
        folders = (
            folder for folder in dict.fromkeys([*order.folders, here]) if folder != "/" and os.path.isdir(folder)
        )
        return [
            *(order.engine.program, "run", "--name", order.name, "--init", "--interactive", "--user", self._user()),
            *(f"--mount={_same_place(folder)}" for folder in folders),
            *(f"--env={variable}" for variable in order.variables),
            *(f"--{limit}={order.memory}" for limit in ("memory", "memory-swap") if order.memory),
            *(f"--workdir={here}", f"--entrypoint={first}", *order.engine.options, "--", order.image, *rest),
        ]

    def _user(self) -> str:
        """So that what it writes is ours. Where the engine has no root, that is what root in a container means."""
        is_rootless = os.getuid() and _ROOTLESS.search(self._ask("info", "--format", "{{json .}}"))
        return "0:0" if is_rootless else f"{os.getuid()}:{os.getgid()}"

    def _ran_out_of_memory(self) -> bool:
        return self._ask("container", "inspect", "--format", "{{.State.OOMKilled}}", self._order.name) == "true"

    def _remove(self) -> None:
        self._ask("rm", "--force", "--volumes", self._order.name)

    def _ask(self, *arguments: str) -> str:
        argv = [self._order.engine.program, *arguments]
        return (
            subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True).stdout.decode(errors="replace").strip()
        )


def _same_place(folder: str) -> str:
    """The option is a line of CSV, so a path with a comma or a quote must be quoted."""
    line = io.StringIO()
    csv.writer(line).writerow(["type=bind", f"source={folder}", f"target={folder}"])
    return line.getvalue().removesuffix("\r\n")


if __name__ == "__main__":
    sys.exit(Container(msgspec.convert(json.loads(sys.argv[1]), Order)).run())
