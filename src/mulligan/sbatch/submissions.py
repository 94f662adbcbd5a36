"""The files of `mulligan sbatch`, through which a submission, its wrapper and the controller talk.

All are under `sbatch/` in the state directory, which only its owner can enter.

controller.lock    held for as long as a controller watches the inbox
news               a wrapper appends to it when a job has failed, so that the controller need not list directories
inbox/TOKEN        a submission whose jobs are in no run yet. It is empty until sbatch has returned
TOKEN/             one submission. All but `status` is deleted when its jobs have succeeded or been cancelled
  request.json     the command line, and the names of the variables
  script           the user's script
  first/NAME       the wrapper, as it was given to sbatch. Each later submission has a folder of its own
  ID.N             the wrapper's record of the job's run after N restarts, with a fact on each line
  ID.permit        the last restart that may start, for a job with a hard cap on its attempts
  environment      the variables of a job that has failed, in case it must be submitted again
  status           what `--wait` should exit with, once none of the jobs can move
"""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Self

from mulligan.private_files import open_privately
from mulligan.sbatch.arguments import header_of, last_value

FIRST_CALL = "first"
TOKEN = "[0-9a-f]{20}"
_PRIVATE = 0o700
_TOKEN_BYTES = 6


class Request(NamedTuple):
    """A Request is what `mulligan sbatch` was asked, which is enough to ask sbatch for the same again."""

    options: list[str]
    name: str  # The script's file name, which is the job's name by default.
    origin: str | None  # The directory of the script, if it was a file.
    arguments: list[str]
    directory: str
    umask: int
    variables: dict[str, str | None]  # A value is None unless Slurm would overwrite it in the job's own environment.
    own_options: dict[str, str]
    may_requeue: bool
    created: float


class Submission:
    """A Submission is the directory of one call of `mulligan sbatch`."""

    def __init__(self, state_directory: str, token: str) -> None:
        self.token = token
        self.directory = os.path.join(home_of(state_directory), token)
        self.inbox_entry = os.path.join(inbox_of(state_directory), token)

    @classmethod
    def create(cls, state_directory: str, request: Request, script: bytes) -> Self:
        """Save a request under a new token. It is not yet in the inbox."""
        submission = cls(state_directory, f"{int(time.time()):x}{os.urandom(_TOKEN_BYTES).hex()}")
        make_home(state_directory)
        os.mkdir(submission.directory, _PRIVATE)
        submission.write("request.json", json.dumps(request._asdict()).encode())
        submission.write("script", script)
        return submission

    def path(self, name: str) -> str:
        return os.path.join(self.directory, name)

    def read(self, name: str) -> bytes | None:
        """Return the contents of one of the submission's files, or None if it is not there."""
        with suppress(FileNotFoundError, NotADirectoryError), open(self.path(name), "rb") as file:
            return file.read()
        return None

    def write(self, name: str, contents: bytes, mode: str = "wb") -> None:
        with open(self.path(name), mode, opener=open_privately) as file:
            file.write(contents)

    def request(self) -> Request | None:
        """Return what was asked, or None if the submission has been deleted."""
        text = self.read("request.json")
        fields: dict[str, Any] = json.loads(text) if text else {}
        return Request(**fields) if fields else None

    def option(self, name: str, letter: str = "") -> str | None:
        """Return the value that one of sbatch's options was given, if any. `name` is a regular expression."""
        request = self.request()
        if request is None:
            return None
        return last_value(name, letter, request.options, header_of(self.read("script") or b""))

    def edited_script(self) -> str | None:
        """Return the path of the user's script, if that is no longer what was submitted."""
        request = self.request()
        if request is None or request.origin is None:
            return None
        with suppress(OSError), open(os.path.join(request.origin, request.name), "rb") as script:
            return script.name if script.read() != self.read("script") else None
        return None

    def environment(self) -> dict[str, str]:
        """Return the variables that a job of this submission had. There are none until one has failed."""
        return parse_environment(self.read("environment") or b"")

    def record(self, job_id: str, restarts: int) -> dict[str, str]:
        """Return the facts that the wrapper has recorded so far about one run of a job."""
        whole_lines = os.fsdecode(self.read(f"{job_id}.{restarts}") or b"").split("\n")[:-1]
        return {fact: value for fact, _, value in (line.partition(" ") for line in whole_lines)}

    def recorded_runs(self) -> Iterator[tuple[str, int]]:
        """Yield the job's id and the count of restarts of each run that has a record."""
        with suppress(FileNotFoundError):
            for job_id, _, restarts in (name.partition(".") for name in os.listdir(self.directory)):
                if restarts.isdigit():
                    yield job_id, int(restarts)

    def answer(self, job_id: str, restarts: int, decision: str) -> bool:
        """Tell a wrapper whose script has failed to `hold` or to `end`. Return False if there is no such wrapper."""
        record = self.record(job_id, restarts)
        if "failed" in record and "decision" not in record:
            self.write(f"{job_id}.{restarts}", f"decision {decision}\n".encode(), "ab")
        return "failed" in record

    def permit(self, job_id: str, restarts: int) -> None:
        """Allow a job to start after this many restarts, in case its attempts have a hard cap."""
        count = str(restarts).encode()
        if restarts and self.read(f"{job_id}.permit") != count and os.path.isdir(self.directory):
            self.write(f"{job_id}.permit", count)

    def set_status(self, status: int | None) -> None:
        """Leave the status that `--wait` should exit with, or take it away."""
        with suppress(FileNotFoundError):
            if status is None:
                os.unlink(self.path("status"))
            else:
                self.write("status", str(status).encode())

    def last_failure(self) -> int | None:
        """Return the highest status of the jobs whose last run failed, or None if there are none.

        sbatch takes a job that was cancelled between two attempts for a success, and misses a task that was forgotten.
        """
        last_runs = (run for run in self.recorded_runs() if "started" not in self.record(run[0], run[1] + 1))
        records = (self.record(*run) for run in last_runs)
        failures = (record for record in records if not record.keys().isdisjoint({"failed", "stopped", "gated"}))
        return max((int(record.get("status", 0)) or 1 for record in failures), default=None)

    def close(self) -> None:
        """Delete the submission of jobs that are over. If one's last run failed, leave a status for `--wait`."""
        from shutil import rmtree

        status = self.last_failure()
        if status is None:
            self.delete()
            return
        self.set_status(status)
        for entry in list(os.scandir(self.directory)):
            if entry.is_dir(follow_symlinks=False):
                rmtree(entry.path, ignore_errors=True)
            elif entry.name != "status":
                os.unlink(entry.path)

    def delete(self) -> None:
        """Delete the submission, and its entry in the inbox. A job of it that starts later runs as under sbatch."""
        from shutil import rmtree

        rmtree(self.directory, ignore_errors=True)
        with suppress(FileNotFoundError):
            os.unlink(self.inbox_entry)


def home_of(state_directory: str) -> str:
    return os.path.join(state_directory, "sbatch")


def make_home(state_directory: str) -> None:
    for directory in home_of(state_directory), inbox_of(state_directory):
        os.makedirs(directory, _PRIVATE, exist_ok=True)


def inbox_of(state_directory: str) -> str:
    return os.path.join(home_of(state_directory), "inbox")


def news_file_of(state_directory: str) -> str:
    return os.path.join(home_of(state_directory), "news")


def new_submissions(state_directory: str) -> list[Submission]:
    """Return the submissions that are in the inbox, oldest first. Nobody but their owner sees any."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return [Submission(state_directory, token) for token in sorted(os.listdir(inbox_of(state_directory)))]
    return []


def all_submissions(state_directory: str) -> list[Submission]:
    names = os.listdir(home_of(state_directory))
    return [Submission(state_directory, name) for name in names if re.fullmatch(TOKEN, name)]


def parse_environment(block: bytes) -> dict[str, str]:
    """Return the variables in the contents of /proc/PID/environ."""
    entries = (os.fsdecode(entry).partition("=") for entry in block.split(b"\0"))
    return {name: value for name, _, value in entries if name}
