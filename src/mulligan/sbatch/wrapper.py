"""Building the script that sbatch is given in place of the user's.

It starts with the user's own comments, on the same lines, so that sbatch reads the same options from it. It holds the
whole of the user's script, which it runs on the node through `wrapper.sh`.
"""

import os
import re
from collections.abc import Mapping
from shlex import join, quote

from mulligan.sbatch.arguments import header_of
from mulligan.sbatch.real import find_scontrol
from mulligan.sbatch.submissions import FIRST_CALL, TOKEN, Request, Submission

WRAPPER_DIRECTORY = re.compile(rf"/sbatch/(?P<call>{TOKEN}/[\w-]+)/")  # It is new for each call of sbatch.
MARKER = b"\n# Wrapped by `mulligan sbatch`.\n"
# With -p, bash neither reads BASH_ENV nor takes in exported functions, and leaves those to the user's script.
_INTERPRETER = b"#!/bin/bash -p\n"
_WAIT_OPTION = re.compile(rb"(?m)^(#SBATCH[^#\n]*?[ \t])(?:--wait|-W)(?=\s|$)")


def write_wrapper(
    submission: Submission, call: str, request: Request, script: bytes, exports: Mapping[str, str]
) -> str:
    """Write the wrapper for one call of sbatch, and return its path. `exports` are variables to set for the script.

    The path ends as the script's own does, and leads through a link. Once the job has started, the link leads to the
    script's own directory, since many scripts ask scontrol where they are.
    """
    os.makedirs(submission.path(f"{call}.wrapper"), exist_ok=True)
    if not os.path.islink(submission.path(call)):
        os.symlink(f"{call}.wrapper", submission.path(call))
    submission.write(f"{call}.wrapper/{request.name}", _build(submission, call, request, script, exports))
    return submission.path(f"{call}/{request.name}")


def wrapper_in(text: str) -> str | None:
    """Return TOKEN/CALL if this text has the path of a wrapper. Slurm shows the script's arguments after that."""
    found = WRAPPER_DIRECTORY.search(text)
    return found["call"] if found else None


def state_directory_in(command: str) -> str | None:
    """Return the state directory of a job that has this `Command` in Slurm, if the job has a wrapper."""
    found = WRAPPER_DIRECTORY.search(command)
    return command[: found.start()] if found else None


def _build(submission: Submission, call: str, request: Request, script: bytes, exports: Mapping[str, str]) -> bytes:
    header = header_of(script)
    first_line, _, comments = header.partition(b"\n")
    if call != FIRST_CALL:  # The controller must not wait for the job, and no option can undo this one.
        comments = _WAIT_OPTION.sub(rb"\1", comments)
    # The header is kept on one line, or sbatch would find its #PBS options twice.
    escaped_header = "".join(f"\\x{byte:02x}" for byte in header)
    values = {
        "directory": submission.directory,
        "call": call,
        "origin": request.origin or "",
        "outer_array": request.variables.get("SLURM_ARRAY_JOB_ID") or "",
        "is_capped": "1" if "retries" in request.own_options else "",
        "scontrol": find_scontrol(),
    }
    lines = [
        f"_mulligan_script=$'{escaped_header}'{quote(os.fsdecode(script.removeprefix(header)))}",
        f"_mulligan_interpreter=({join(map(os.fsdecode, first_line[2:].strip().split(None, 1)))})",
        f"_mulligan_exports=({join(f'{name}={value}' for name, value in exports.items())})",
        *(f"_mulligan_{name}={quote(value)}" for name, value in values.items()),
    ]
    with open(os.path.join(os.path.dirname(__file__), "wrapper.sh"), "rb") as source:
        return b"".join([_INTERPRETER, comments, MARKER, os.fsencode("\n".join([*lines, ""])), source.read()])
