"""A launch as a machine that cannot see the controller's disk needs it, and the checks that it can run there."""

import os
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from mulligan.backends.base import Launch, Stdin, UnsupportedJobError
from mulligan.backends.wrappers import written_paths


class ScriptFile(Struct, frozen=True):
    """A job's script, read from the controller's disk so that it can travel with the request."""

    name: str  # Without its directory.
    content: bytes
    interpreter: tuple[str, ...]  # The program and options that run it.


class PortableLaunch(Struct, frozen=True):
    """The parts of a launch that differ on another machine. Its paths are as the user wrote them."""

    command: str | tuple[str, ...]  # Of no use if there is a `script`.
    script: ScriptFile | None
    env: Mapping[str, str]
    workdir: str
    outputs: tuple[str, ...]  # A directory comes before its contents.


def to_portable(launch: Launch, *, max_script_bytes: int, script_advice: str, checkpoint_advice: str) -> PortableLaunch:
    """Return the portable form of a launch, or raise UnsupportedJobError, with the advice, if it has none."""
    paths = written_paths(launch)
    env = {name: value for name, value in launch.env.items() if name != "MULLIGAN_CHECKPOINT"}
    words = (launch.command,) if isinstance(launch.command, str) else launch.command
    texts = (*words, *env.values(), paths.workdir, *paths.outputs)
    if launch.checkpoint and any(launch.checkpoint in text for text in texts):
        raise checkpoint_error(checkpoint_advice)
    script = None
    if paths.script:
        content = _read_script(paths.script, max_script_bytes, script_advice)
        script = ScriptFile(os.path.basename(paths.script), content, interpreter=words[:-1])
    return PortableLaunch(launch.command, script, env, paths.workdir, paths.outputs)


def checkpoint_error(advice: str) -> UnsupportedJobError:
    """Return the error for a job that uses its checkpoint directory."""
    return UnsupportedJobError("{mulligan.checkpoint} is on the controller's disk, which the job cannot see", advice)


def require_no_stdin(stdin: Stdin | None, service: str, advice: str) -> None:
    """Raise UnsupportedJobError if a single command was given input: a pipe, or a file with something left in it."""
    if stdin is None:
        return
    has_unread_file = stdin.offset is not None and stdin.offset < os.fstat(stdin.fd).st_size
    if stdin.spool is not None or has_unread_file:
        raise UnsupportedJobError(f"a job on {service} cannot read standard input", advice)


def _read_script(path: str, max_bytes: int, advice: str) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise UnsupportedJobError(f"cannot read {path}: {error.strerror}", "Correct `script`.") from None
    if len(content) > max_bytes:
        raise UnsupportedJobError(f"{os.path.basename(path)} is too large", advice)
    return content


def without_none(**fields: object) -> dict[str, Any]:
    """Return the fields of a request that have a value."""
    return {name: value for name, value in fields.items() if value is not None}
