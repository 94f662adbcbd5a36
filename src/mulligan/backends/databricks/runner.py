"""Runs one job's command or script on a Databricks driver. mulligan uploads this file with a call of `main` added.

It needs only the standard library of any supported runtime's Python.
"""

from __future__ import annotations

import base64
import codecs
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


class MulliganResultError(Exception):
    """Databricks keeps no exit status, only the message of the exception that ended the task."""

    def __init__(self, status: int, missing: list[str]) -> None:
        super().__init__("mulligan-result " + json.dumps({"status": status, "missing": missing}))


def main(shipped: dict[str, Any]) -> None:
    """The order is the task's one parameter, and whatever was too large for that."""
    order = {**shipped, **json.loads(sys.argv[1])}
    outputs = [os.path.abspath(path) for path in order["outputs"]]
    os.environ.update(order["env"])
    status = _run(order, tempfile.mkdtemp())  # It goes with the cluster. Until then, a traceback can quote a script.
    missing = [name for name, path in zip(order["outputs"], outputs) if not os.path.exists(path)]  # noqa: B905
    if status or missing:
        raise MulliganResultError(status, [] if status else missing[:_MOST_MISSING])


def _run(order: dict[str, Any], scratch: str) -> int:
    try:
        os.chdir(order["workdir"])
    except OSError as error:
        return _cannot(f"work in {order['workdir']}", error, 1)
    command = order["command"]
    if "script" in order:
        path = _write(scratch, order["script_name"], base64.b64decode(order["script"]))
        return _in_this_python(path) if path.endswith(".py") else _in_a_process([*command, path])
    if isinstance(command, list):
        return _in_a_process(command)
    text = os.fsencode(command)
    words = ["-c", "--", command] if len(text) < _LONGEST_ARGUMENT else [_write(scratch, "run", text)]
    return _in_a_process([*(["bash", "-e", "-o", "pipefail"] if shutil.which("bash") else ["sh", "-e"]), *words])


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
    return 0


def _in_a_process(words: list[str]) -> int:
    """Its output goes through `sys.stdout`, since that is what Databricks records."""
    try:
        process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    except OSError as error:
        return _cannot(f"run {words[0]}", error, 127 if isinstance(error, FileNotFoundError) else 126)
    with process:
        _relay(process)
    return process.returncode


def _relay(process: subprocess.Popen[bytes]) -> None:
    """Until the command ends, even if something that it left running holds the pipe open."""
    assert process.stdout
    decoder, fd = codecs.getincrementaldecoder("utf-8")("replace"), process.stdout.fileno()
    has_ended = False
    while not has_ended:
        has_ended = process.poll() is not None
        if select.select([fd], [], [], 0 if has_ended else 1)[0]:
            chunk = os.read(fd, 1 << 20)  # More than a pipe holds.
            has_ended = has_ended or not chunk
            print(decoder.decode(chunk, has_ended), end="", flush=True)


def _cannot(what: str, error: OSError, status: int) -> int:
    print(f"mulligan: cannot {what}: {error.strerror}", flush=True)
    return status
