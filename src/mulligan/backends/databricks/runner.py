"""Runs one job's command or script on a Databricks driver. mulligan uploads this file with a call of `main` added.

It needs only the standard library of any supported runtime's Python.
"""

from __future__ import annotations

import base64
import codecs
import gc
import json
import os
import runpy
import select
import shutil
import subprocess
import sys
import tempfile
from typing import Any

_LONGEST_ARGUMENT = 100_000  # Linux takes 128K.
_MOST_MISSING = 20
_POLL_INTERVAL = 0.05


class MulliganResultError(Exception):
    """Databricks keeps no exit status, only the message of the exception that ended the task."""

    def __init__(self, status: int, missing: list[str]) -> None:
        super().__init__("mulligan-result " + json.dumps({"status": status, "missing": missing}))


class _Processes:
    """Runs processes with one pipe for their output, which goes on to `sys.stdout`, since Databricks records that.

    The pipe stays open from one process to the next, because what a command leaves running may still write to it.
    """

    def __init__(self) -> None:
        self._pipe, self._inlet = os.pipe()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def run(self, words: list[str], **options: Any) -> int:
        try:
            process = subprocess.Popen(
                words, stdin=subprocess.DEVNULL, stdout=self._inlet, stderr=self._inlet, **options
            )
        except OSError as error:
            return _cannot(f"run {words[0]}", error, 127 if isinstance(error, FileNotFoundError) else 126)
        has_ended = False
        while not has_ended:
            has_ended = process.poll() is not None
            if select.select([self._pipe], [], [], 0 if has_ended else _POLL_INTERVAL)[0]:
                chunk = os.read(self._pipe, 1 << 20)  # More than a pipe holds.
                print(self._decoder.decode(chunk), end="", flush=True)
        return process.returncode


def main(shipped: dict[str, Any]) -> None:
    """The order is the task's one parameter, and whatever was too large for that."""
    order = {**shipped, **json.loads(sys.argv[1])}
    processes = _Processes()
    home = os.getcwd()
    own_env = dict(os.environ)  # The job's may have a PATH without the usual tools.

    def call(function: str, *arguments: str) -> bool:
        script = f'{order["library"]}\n{order["settings"]}\nmulligan_owner=$PPID\n{function} "$@"'
        return processes.run(["sh", "-c", script, "sh", *arguments, *order["outputs"]], cwd=home, env=own_env) == 0

    if order["outputs"] and not call("mulligan_prepare_outputs"):
        raise MulliganResultError(1, [])
    os.environ.update(order["env"])
    status = 1  # Should a Python script raise.
    try:
        status = _run(order, processes)
    finally:
        status = status if call("mulligan_finish_writers", str(status)) else status or 1
        missing = [name for name in order["outputs"] if not (status or os.path.exists(os.path.join(home, name)))]
        if order["outputs"]:
            call("mulligan_settle_outputs", str(status or len(missing)))
    if status or missing:
        raise MulliganResultError(status, missing[:_MOST_MISSING])


def _run(order: dict[str, Any], processes: _Processes) -> int:
    scratch = tempfile.mkdtemp()  # It goes with the cluster. Until then, a traceback can quote a script.
    try:
        os.chdir(order["workdir"])
    except OSError as error:
        return _cannot(f"work in {order['workdir']}", error, 1)
    command = order["command"]
    if "script" in order:
        path = _write(scratch, order["script_name"], base64.b64decode(order["script"]))
        return _in_this_python(path) if path.endswith(".py") else processes.run([*command, path])
    if isinstance(command, list):
        return processes.run(command)
    text = os.fsencode(command)
    words = ["-c", "--", command] if len(text) < _LONGEST_ARGUMENT else [_write(scratch, "run", text)]
    return processes.run([*(["bash", "-e", "-o", "pipefail"] if shutil.which("bash") else ["sh", "-e"]), *words])


def _write(directory: str, name: str, content: bytes) -> str:
    path = os.path.join(directory, name)
    with open(path, "wb") as file:
        file.write(content)
    os.chmod(path, 0o700)
    return path


def _in_this_python(path: str) -> int:
    """Only this process has the Spark session."""
    sys.argv = [path]
    given = {name: value for name, value in globals().items() if name in ("spark", "sc", "dbutils")}
    try:
        runpy.run_path(path, given, "__main__")
    except SystemExit as stop:  # Databricks takes even `exit(0)` for a failure.
        if stop.code is None or isinstance(stop.code, int):
            return (stop.code or 0) % 256
        print(stop.code, flush=True)
        return 1
    finally:
        gc.collect()  # Closes the files that it left open, as its exit would.
    return 0


def _cannot(what: str, error: OSError, status: int) -> int:
    print(f"mulligan: cannot {what}: {error.strerror}", flush=True)
    return status
