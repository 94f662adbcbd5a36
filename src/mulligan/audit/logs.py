"""Finding the log of a past attempt.

Before 24.05 accounting does not record where a log went, so that is worked out from the command line and the script.
A file may since have been written by another job or another attempt, and its text would then name the wrong cause.
So it counts only if the job's user owns it, it was last written while the job ran, and no other job could have written
to it meanwhile.
"""

import os
import re
import stat
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from glob import glob
from itertools import product
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from mulligan.audit.workloads import batch_of
from mulligan.backends.files import read_logs
from mulligan.backends.slurm.explain import fill_pattern, find_own_files
from mulligan.backends.slurm.history import PastAttempt
from mulligan.backends.slurm.requeue.logs import indexed_logs, read_saved_logs
from mulligan.backends.slurm.requeue.schema import BACKEND
from mulligan.backends.slurm.wrapper import WrapperRecord
from mulligan.ledger.directory import STATE_DIRECTORY
from mulligan.model.errors import InputError
from mulligan.sbatch.options import RUN_NAME
from mulligan.sbatch.wrapper import WRAPPER_DIRECTORY
from mulligan.spec.sbatch import options_in_script, read_if_script

_CLOCK_SKEW = 5
_LATE_WRITES = 120  # Slurm gives a job some time to die, and a file system some more to write.
_MAX_WORDS_IN_A_PATH = 3
_MAX_WORDS_BEFORE_THE_SCRIPT = 40
_NAMES_ONE_JOB = re.compile(r"%\d?[jJ]|%\d?A.*%\d?a|%\d?a.*%\d?A")
_OPTION = {"output": re.compile(r" (?:-o ?|--out(?:put)?[= ])(.+)"), "error": re.compile(r" (?:-e ?|--error[= ])(.+)")}
# What Slurm writes as it stops an attempt that may run again, with its other lines about that, which come just after.
_END_OF_AN_ATTEMPT = re.compile(
    r"(?m)^.*\*\*\* JOB \d+ ON \S+ CANCELLED AT (?P<time>\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)\S* DUE TO .*\n"
    r"(?:(?!.*\*\*\* JOB ).*(?:slurmstepd|StepId=|\*\*\* STEP |srun: (?:Job step|got SIG|forcing)).*\n)*"
)
# Diagnosis would take these for a preemption, and so miss why a job requeued itself.
_REQUEUE_MESSAGES = re.compile(r"(?m)^(?:.* DUE TO JOB REQUEUE|srun: (?:Job step aborted|got SIG|forcing)).*\n")


class Log(Struct, frozen=True):
    """The end of what one attempt wrote."""

    path: str
    text: str
    record: WrapperRecord  # Empty unless the job is mulligan's.


class LogFinder:
    """A LogFinder finds the logs of the attempts in one history. It reads each script only once."""

    def __init__(self, attempts: Sequence[PastAttempt]) -> None:
        self._attempts = [attempt for attempt in attempts if attempt.started and not attempt.is_interactive]
        self._directives = cache(_log_directives)
        self._savers = cache(_backend_directories)
        self._writers_by_path = cache(self._index_writers)

    def find(self, attempt: PastAttempt, length: int) -> Log | None:
        """Return about `length` characters of an attempt's log, or None unless one is found that is surely its own."""
        with suppress(OSError, ValueError):  # A path may be unreadable, or not a path at all.
            log = _read_own_log(attempt) or self._read_saved_log(attempt) or self._read_sbatch_log(attempt)
            return log and replace(log, text=_end_of(log.text, length))
        return None

    def _read_saved_log(self, attempt: PastAttempt) -> Log | None:
        """Return the copy that `mulligan sbatch` or `adopt` made of an attempt's log before the job was requeued."""
        started = attempt.started or 0
        saved = {
            at: path for each in self._savers(attempt.workdir) for at, path in indexed_logs(each, attempt.id).items()
        }
        during = (at for at in saved if started - _CLOCK_SKEW <= at <= (attempt.ended or 0) + _CLOCK_SKEW)
        nearest = min(during, key=lambda at: abs(at - started), default=None)
        if nearest is None or not _time_written(saved[nearest], attempt):
            return None
        return Log(saved[nearest], read_saved_logs(saved[nearest]), WrapperRecord())

    def _read_sbatch_log(self, attempt: PastAttempt) -> Log | None:
        """Return the log at the first of the places where it may be."""
        of_its_job = self._attempts_by_job[attempt.raw_id, attempt.uid]
        for stdout_pattern, stderr_pattern in self._patterns(attempt):
            stderr = _path(stderr_pattern, attempt)
            if not self._is_of_job(stderr_pattern, attempt, of_its_job[-1]):
                continue
            if len(of_its_job) > 1 or attempt.state == "REQUEUED":
                text = _part_of_attempt(stderr, attempt, of_its_job[-1])
            elif stdout_pattern != stderr_pattern and self._is_of_job(stdout_pattern, attempt, attempt):
                text = read_logs(stderr, _path(stdout_pattern, attempt))
            else:
                text = read_logs(stderr)
            return None if text is None else Log(stderr, text, WrapperRecord())
        return None

    def _patterns(self, attempt: PastAttempt) -> Iterator[tuple[str, str]]:
        """Yield the patterns that a job may have had for its standard output and error, likeliest first."""
        default = "slurm-%j.out" if attempt.index is None else "slurm-%A_%a.out"
        if attempt.stdout:
            yield attempt.stdout, attempt.stderr or attempt.stdout
            return
        options, directives = self._split_submit_line(attempt)
        outputs = _option_values("output", options) or [directives.get("output", default)]
        errors = _option_values("error", options) or [directives.get("error", "")]
        for output, error in product(outputs, errors):
            yield output, error or output
        yield default, default  # The script may have been edited since.

    def _split_submit_line(self, attempt: PastAttempt) -> tuple[str, dict[str, str]]:
        """Return sbatch's own part of a command line, and the #SBATCH lines of its script as that is now."""
        line = re.split(" --wrap[= ]", attempt.submit_line)[0]
        words = line.split(" ")[:_MAX_WORDS_BEFORE_THE_SCRIPT]
        for position in range(1, len(words)):
            for script in _possible_scripts(words[position:]):
                directives = self._directives(os.path.join(attempt.workdir, script))
                if directives is not None:
                    return " ".join(words[:position]), directives
        return line, {}

    def _is_of_job(self, pattern: str, attempt: PastAttempt, last: PastAttempt) -> bool:
        """Return whether a file holds only what this job wrote, up to and with its last attempt."""
        path = _path(pattern, attempt)
        written = _time_written(path, attempt)
        if written is None or not _could_have_written(attempt, last, written):
            return False
        if _NAMES_ONE_JOB.search(pattern):
            return True
        writers = self._writers_by_path(attempt.uid, None if os.path.isabs(pattern) else attempt.workdir)
        options, directives = self._split_submit_line(attempt)
        appends = directives.get("open-mode") == "append" or re.search("--open-mode[= ]append", options)
        return not any(
            other.raw_id != attempt.raw_id
            and (other.started or 0) <= written + _CLOCK_SKEW
            and (appends or _ran_since(other, attempt))
            for other in writers.get(path, ())
        )

    def _index_writers(self, uid: int | None, workdir: str | None) -> dict[str, list[PastAttempt]]:
        """Return by path a user's attempts that may have written there, from one directory or from any."""
        writers = defaultdict(list)
        for attempt in self._attempts if workdir is None else self._attempts_by_workdir[workdir]:
            if attempt.uid == uid:
                patterns = {pattern for pair in self._patterns(attempt) for pattern in pair}
                for pattern in patterns:
                    if not _NAMES_ONE_JOB.search(pattern):
                        writers[_path(pattern, attempt)].append(attempt)
        return writers

    @cached_property
    def _attempts_by_workdir(self) -> dict[str, list[PastAttempt]]:
        by_workdir = defaultdict(list)
        for attempt in self._attempts:
            by_workdir[attempt.workdir].append(attempt)
        return by_workdir

    @cached_property
    def _attempts_by_job(self) -> dict[tuple[str, int | None], list[PastAttempt]]:
        """The attempts of each job of which one failed."""
        failed_ids = {attempt.raw_id for attempt in self._attempts if attempt.failed}
        by_job = defaultdict(list)
        for attempt in self._attempts:
            if attempt.raw_id in failed_ids:
                by_job[attempt.raw_id, attempt.uid].append(attempt)
        return by_job


def _read_own_log(attempt: PastAttempt) -> Log | None:
    """Return the log of a job that mulligan's Slurm backend submitted. Each of its attempts has its own."""
    files = find_own_files(attempt.as_report(), batch_of(attempt))
    if not (files and files.stderr and _time_written(files.stderr, attempt)):
        return None
    stdout = files.stdout if files.stdout and _time_written(files.stdout, attempt) else None
    return Log(files.stderr, read_logs(files.stderr, stdout), files.record)


def _backend_directories(workdir: str) -> list[str]:
    """Return where the runs of `mulligan sbatch` and `adopt` in this directory and its parents keep their files."""
    directories = [Path(workdir), *Path(workdir).parents]
    pattern = f"{STATE_DIRECTORY}/runs/*-{RUN_NAME}/{BACKEND}"
    return [os.path.join(directory, path) for directory in directories for path in glob(pattern, root_dir=directory)]


def _log_directives(script: str) -> dict[str, str] | None:
    """Return a script's options for its logs, or None if the file has no #SBATCH lines."""
    text = read_if_script(script)
    if text is None:
        return None
    directives = {}
    with suppress(InputError):  # The lines before one that cannot be read still count.
        for option in options_in_script(script, text):
            if option.key in (*_OPTION, "open-mode"):
                directives[option.key] = option.text()
    return directives


def _option_values(name: str, options: str) -> list[str]:
    """Return the values that an option may have had."""
    match = _OPTION[name].search(options)
    return _possible_paths(match[1].split(" ")) if match else []


def _possible_scripts(words: Sequence[str]) -> list[str]:
    """Return the scripts that these words may start with. A wrapper is deleted in the end, but its script stays."""
    if words[0].startswith("-"):
        return []
    paths = _possible_paths(words) if words[0].startswith("/") else [words[0]]
    return [*paths, os.path.basename(words[0])] if WRAPPER_DIRECTORY.search(words[0]) else paths


def _possible_paths(words: Sequence[str]) -> list[str]:
    """Return the paths that these words may start with. Accounting drops quotes, so a path may be several words."""
    return [" ".join(words[:count]) for count in range(1, min(len(words), _MAX_WORDS_IN_A_PATH) + 1)]


def _path(pattern: str, attempt: PastAttempt) -> str:
    filled = fill_pattern(pattern, attempt.as_report(), attempt.raw_id, attempt.user)
    return os.path.normpath(os.path.join(attempt.workdir, filled))


def _time_written(path: str, attempt: PastAttempt) -> float | None:
    """Return when a file was last written, or None unless it is a readable, regular file of the job's user."""
    with suppress(OSError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and status.st_uid == attempt.uid and os.access(path, os.R_OK):
            return status.st_mtime
    return None


def _could_have_written(first: PastAttempt, last: PastAttempt, written: float) -> bool:
    """Return whether a time is between the start of one attempt and the end of another."""
    is_too_late = last.ended is not None and written > last.ended + _LATE_WRITES
    return written >= (first.started or 0) - _CLOCK_SKEW and not is_too_late


def _ran_since(other: PastAttempt, attempt: PastAttempt) -> bool:
    """Return whether another job ran at any time since an attempt started. Within one second, the ids decide."""
    if other.ended is None:
        return True
    was_submitted_after = attempt.submitted >= other.ended and int(attempt.raw_id) > int(other.raw_id)
    is_sibling = other.id.partition("_")[0] == attempt.id.partition("_")[0]
    return other.ended >= (attempt.started or 0) and (is_sibling or not was_submitted_after)


def _part_of_attempt(path: str, attempt: PastAttempt, last: PastAttempt) -> str | None:
    """Return what one attempt of a requeued job wrote, or None if that is gone or cannot be told from the rest.

    A requeue empties the log, unless it was opened to append. Then Slurm's line about each stop divides the attempts.
    """
    text = read_logs(path)
    stops = list(_END_OF_AN_ATTEMPT.finditer(text))
    starts = [0, *(stop.end() for stop in stops)]
    if attempt is last and not (stops and attempt.state == "REQUEUED"):
        return text[starts[-1] :]
    for start, stop in reversed(list(zip(starts, stops, strict=False))):
        stopped = time.mktime(time.strptime(stop["time"], "%Y-%m-%dT%H:%M:%S"))
        if attempt is last or abs(stopped - (attempt.ended or 0)) <= _CLOCK_SKEW:
            return _REQUEUE_MESSAGES.sub("", text[start : stop.end()])
    return None


def _end_of(text: str, length: int) -> str:
    """Return the last whole lines of a log."""
    if len(text) <= length:
        return text
    # One long line is kept whole, since half of a secret could not be masked.
    return text[text.rfind("\n", 0, len(text) - length) + 1 :]
