"""`mulligan sbatch`, which has the real sbatch submit a script inside mulligan's wrapper.

It does not go through click or open the ledger, since it must return about as soon as sbatch does. It leaves the
submission in an inbox, and sees that a detached controller is there to take it in.
"""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from threading import Thread
from typing import NoReturn

from mulligan.ledger.directory import choose_state_directory, make_state_directory
from mulligan.model.errors import InputError
from mulligan.model.exit_statuses import BAD_INPUT_STATUS, NOT_FOUND_STATUS
from mulligan.private_files import open_privately
from mulligan.processes import current_umask
from mulligan.sbatch.arguments import CommandLine, asks_to_wait, find_script, forbids_requeue, header_of, last_value
from mulligan.sbatch.controller_lock import ensure_controller
from mulligan.sbatch.options import read_options
from mulligan.sbatch.real import find_sbatch
from mulligan.sbatch.submissions import FIRST_CALL, Request, Submission, parse_environment
from mulligan.sbatch.wrapper import MARKER, state_directory_in, write_wrapper

_HETEROGENEOUS = "it is heterogeneous"
_USUAL_DURATION = 1.0  # An sbatch that returns sooner has refused the job.
_WAIT_INTERVAL = 0.5
# Slurm overwrites these in a job's own environment, so they cannot be recovered from that. A token is not saved.
_SET_BY_SLURM = r"(SLURM|SLURMD|SRUN|SBATCH)_(?!JWT$).*|TMPDIR|HOSTNAME|ENVIRONMENT|\w+_VISIBLE_DEVICES"


def main(words: Sequence[str]) -> int:
    """Do what `sbatch WORDS` does, and return its exit status. That is -N for signal N."""
    sbatch = find_sbatch()
    if sbatch is None:
        _say("Slurm's own sbatch is not on the PATH. Run this where `sinfo` works.")
        return NOT_FOUND_STATUS
    signal.signal(signal.SIGTERM, _exit_on_signal)
    try:
        return _Call(sbatch, words).run()
    except InputError as error:
        _say(str(error))
        return BAD_INPUT_STATUS
    except KeyboardInterrupt:
        return -signal.SIGINT


class _Call:
    """A _Call is one use of the command."""

    def __init__(self, sbatch: str, words: Sequence[str]) -> None:
        self._sbatch = sbatch
        self._words = words
        self._environment = _original_environment()
        self._line = CommandLine(words, self._ask_for_help)
        self._path = self._line.script and find_script(self._line.script)
        chosen = self._environment.get("MULLIGAN_STATE") or self._ask_for_enclosing_state()
        self._state_directory = choose_state_directory(chosen)

    def run(self) -> int:
        """Submit the script inside the wrapper. Whatever cannot be wrapped is left to sbatch, which may refuse it."""
        line = self._line
        if line.is_heterogeneous:
            return self._run_unwrapped(None, _HETEROGENEOUS)
        script = None if line.submits_nothing or (line.wrap is not None and line.script) else self._read_script()
        if script is None or not _is_acceptable(script) or MARKER in script:
            return self._run_unwrapped(script)
        header = header_of(script)
        own_options = read_options(self._environment, header, line.script or "stdin")
        if obstacle := self._find_obstacle(header):
            return self._run_unwrapped(script, obstacle)
        request = self._request(own_options, header)
        try:
            make_state_directory(self._state_directory)
            submission = Submission.create(self._state_directory, request, script)
            wrapper = write_wrapper(submission, FIRST_CALL, request, script, exports={})
        except OSError as error:
            advice = "Set MULLIGAN_STATE to a directory that the nodes share"
            return self._run_unwrapped(script, f"{self._state_directory} cannot be used ({error.strerror}). {advice}")
        requeue = ["--requeue"] if request.may_requeue else []  # The site's default may be not to.
        waits = asks_to_wait(line.options, header) or "SBATCH_WAIT" in self._environment
        return self._submit(submission, [*requeue, *line.options, wrapper, *line.arguments], waits)

    def _read_script(self) -> bytes | None:
        """Return the script that sbatch would submit, or None if it cannot be read."""
        if self._line.wrap is not None:
            return b"#!/bin/sh\n\n" + os.fsencode(self._line.wrap) + b"\n"
        with suppress(OSError), open(sys.stdin.fileno() if self._path is None else self._path, "rb") as file:
            return file.read()
        return None

    def _find_obstacle(self, header: bytes) -> str | None:
        """Return why mulligan could not look after this job, if it could not."""
        if re.search(rb"(?mi)^#SBATCH\s+(hetjob|packjob)\b", header):
            return _HETEROGENEOUS
        if last_value("clu[a-z]*", "M", self._line.options, header) or self._environment.get("SBATCH_CLUSTERS"):
            return "it names its cluster. Set SLURM_CLUSTERS instead"
        return None

    def _request(self, own_options: dict[str, str], header: bytes) -> Request:
        is_file = self._path is not None and os.path.isfile(self._path)
        return Request(
            options=self._line.options,
            name=os.path.basename(self._path or ("sbatch" if self._line.wrap is None else "wrap")),
            origin=os.path.realpath(os.path.dirname(self._path or "")) if is_file else None,
            arguments=self._line.arguments,
            directory=os.getcwd(),
            umask=current_umask(),
            variables={
                name: value if re.fullmatch(_SET_BY_SLURM, name) else None for name, value in self._environment.items()
            },
            own_options=own_options,
            may_requeue=not (forbids_requeue(self._line.options, header) or "SBATCH_NO_REQUEUE" in self._environment),
            created=time.time(),
        )

    def _submit(self, submission: Submission, arguments: Sequence[str], waits: bool) -> int:
        """Run sbatch on the wrapper. The inbox has the submission first, so a crash cannot leave a job unknown."""
        # From an enclosing job, this would pass for the new job's own count.
        environment = {name: value for name, value in self._environment.items() if name != "SLURM_RESTART_COUNT"}
        status = None
        with open(submission.inbox_entry, "xb", opener=open_privately) as inbox_entry:
            process = self._start(arguments, environment)
            try:
                status = self._wait(process, submission) if waits else process.wait()
            finally:
                process.terminate()
                inbox_entry.write(b"returned\n")
                inbox_entry.flush()
                is_unknown = os.path.exists(submission.inbox_entry) and not any(submission.recorded_runs())
                if status and is_unknown:
                    submission.delete()
                else:
                    self._ensure_controller()
        return status

    def _wait(self, process: "subprocess.Popen[bytes]", submission: Submission) -> int:
        """Wait for `sbatch --wait`, and return the status of its jobs.

        A job that has given up may stay held, or be cancelled in the end. sbatch would then wait for
        ever, or exit 0. So the controller's status and the wrapper's records come first.
        """
        waiter = Thread(target=process.wait, daemon=True)  # With a timeout, `wait` would notice the exit late.
        waiter.start()
        waiter.join(_USUAL_DURATION)
        if not waiter.is_alive():
            return process.returncode
        self._ensure_controller()
        while True:
            has_exited = not waiter.is_alive()
            failure = submission.last_failure() if has_exited else None  # The controller may be about to delete this.
            if status := submission.read("status"):
                return int(status)
            if has_exited:
                return process.returncode or failure or 0
            waiter.join(_WAIT_INTERVAL)

    def _ensure_controller(self) -> None:
        try:
            ensure_controller(self._state_directory)
        except OSError as error:
            _say(f"No controller could be started ({error.strerror}). Retries wait for `mulligan resume`.")

    def _run_unwrapped(self, script: bytes | None, obstacle: str | None = None) -> int:
        """Run sbatch as it was asked for. A script that came through a pipe has been read, so it is fed in again."""
        line = self._line
        was_consumed = script is not None and line.wrap is None and not (self._path and os.path.isfile(self._path))
        words = ["/dev/stdin" if was_consumed and word == line.script else word for word in self._words]
        with self._start(words, self._environment, subprocess.PIPE if was_consumed else None) as process:
            process.communicate(script if was_consumed else None)
        if obstacle and not process.returncode:
            _say(f"This job will not be retried, since {obstacle}.")
        return process.returncode

    def _start(
        self, arguments: Sequence[str], environment: Mapping[str, str], stdin: int | None = None
    ) -> "subprocess.Popen[bytes]":
        """Start sbatch under the name that its messages should have, with every descriptor that this process got."""
        return subprocess.Popen(
            ["sbatch", *arguments], executable=self._sbatch, env=environment, stdin=stdin, close_fds=False
        )

    def _ask_for_enclosing_state(self) -> str | None:
        """Return the state directory of the job that this runs in, if any. A new controller would die with that job."""
        if job_id := self._environment.get("SLURM_JOB_ID"):
            from mulligan.backends.slurm.commands import SlurmCommandError, run_command

            with suppress(SlurmCommandError):
                return state_directory_in(run_command("squeue", "--noheader", f"--jobs={job_id}", "--Format=Command:"))
        return None

    def _ask_for_help(self) -> str:
        return subprocess.run([self._sbatch, "--help"], capture_output=True, text=True, errors="replace").stdout


def _is_acceptable(script: bytes) -> bool:
    """Return whether sbatch would take a script, and the kernel find an interpreter in it."""
    return re.match(rb"#![ \t]*\S", script) is not None and b"\0" not in script and b"\r\n" not in script


def _original_environment() -> dict[str, str]:
    """Return the variables that this process was started with. Python itself may have set LC_CTYPE since."""
    with open("/proc/self/environ", "rb") as file:
        return parse_environment(file.read())


def _exit_on_signal(number: int, _frame: object) -> NoReturn:
    raise SystemExit(-number)


def _say(message: str) -> None:
    print(f"mulligan: {message}", file=sys.stderr)
