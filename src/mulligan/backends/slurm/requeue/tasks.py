"""What the backend remembers of each job, and the journal that keeps it across a crash.

A change is in the journal before Slurm is asked for it, and before the engine hears of it.
"""

import os
from collections.abc import Iterable
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from mulligan.backends.base import Handle
from mulligan.backends.files import make_directory
from mulligan.backends.slurm.requeue.schema import SubmittedJob
from mulligan.model.evidence import Evidence
from mulligan.model.resources import Resources
from mulligan.model.states import GAVE_UP, JobState
from mulligan.private_files import replace_file
from mulligan.sbatch.submissions import Submission

_LINES_PER_TASK_BEFORE_COMPACTING = 8


class Request(Struct, frozen=True):
    """A Request says how an attempt should differ from the job as Slurm has it."""

    size: Resources
    avoid: tuple[str, ...]
    partition: str | None


class Ending(Struct, frozen=True):
    """An Ending says how an attempt ended. Its log is in the attempt's own file."""

    key: str
    evidence: Evidence


class Task(Struct, omit_defaults=True):
    """A Task is one job of the run, which is a plain job or a task of an array in Slurm."""

    name: str
    first: SubmittedJob
    current: SubmittedJob  # It differs from `first` once the job has been submitted again.
    run: int  # Slurm's count of restarts in the first run that no ended attempt stands for.
    key: str | None = None  # That of its live attempt.
    request: Request | None = None  # Until Slurm has been given it.
    ending: Ending | None = None  # The latest.
    missing_since: float | None = None  # When its run was first found to be over, with no word on why.
    resubmission: str | None = None  # A wrapper, as TOKEN/CALL, that sbatch may have been given. It has no job yet.
    own_exclusions: str | None = None  # The nodes that its owner excluded, once mulligan has added others.
    log_ends: dict[str, tuple[int, int]] = {}  # Each output file's size and a digest of its end, when last saved.
    was_launched: bool = False
    has_started: bool = False  # In any attempt.
    is_held: bool = False  # By mulligan or its wrapper. A hold of the owner's is never released.
    was_changed: bool = False  # mulligan has changed its size or its place.
    is_over: bool = False  # It had ended in the ledger, so any further attempt is one that somebody asked for.
    is_exposed: bool = False  # Slurm saw its last run end, so dependants may act on that until it is repaired.
    has_failed_in_array: bool = False  # Slurm saw some run of it fail, and never forgets that for an array.
    cannot_requeue: bool = False
    is_needless: bool = False  # It was to follow a failure, and there was none.

    @property
    def id(self) -> str:
        return self.current.id

    @property
    def index(self) -> int | None:
        _, _, index = self.first.id.partition("_")
        return int(index) if index else None

    def submission_in(self, state_directory: str) -> Submission | None:
        return Submission(state_directory, self.first.submission) if self.first.submission else None

    def let_go(self) -> None:
        """Note that Slurm has the job as its attempt should be, and that nothing of mulligan's keeps it back."""
        self.request = None
        self.is_held = False
        self.is_over = False
        self.is_exposed = False

    def move_to(self, job: SubmittedJob) -> None:
        """Follow the job that has been submitted in place of the last. It starts held."""
        self.current = replace(job, restarts=0)
        self.run = 0
        self.resubmission = None
        self.own_exclusions = None
        self.is_held = True
        self.cannot_requeue = False


class FollowedTask:
    """A FollowedTask is a task with what only this controller knows of it."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.state: JobState | None = None  # The ledger's, once the engine has said it.
        self.note: str | None = None
        self.handle: Handle | None = None  # That of its live attempt.
        self.is_cancelled = False  # The engine has asked for its live attempt to be stopped.
        self.is_withdrawn = False
        self.last_report: object = None  # What the engine was last told of the live attempt.

    @property
    def has_succeeded(self) -> bool:
        """Whether its work is done. The engine may not have heard yet, or may have been told so by `accept`."""
        task = self.task
        has_just_succeeded = task.key is None and task.ending is not None and task.ending.evidence.succeeded
        return not task.is_needless and (self.state is JobState.SUCCEEDED or has_just_succeeded)

    @property
    def has_given_up(self) -> bool:
        return self.state in GAVE_UP and self.task.key is None

    def drop_attempt(self) -> None:
        """Forget the live attempt, which has had its last update."""
        self.task.key = None
        self.task.request = None
        self.task.missing_since = None
        self.handle = None
        self.last_report = None
        self.is_cancelled = False
        self.is_withdrawn = False


class Journal:
    """A Journal is a file with a line for each change to a task. The last whole line of a task counts."""

    def __init__(self, directory: str, is_read_only: bool) -> None:
        self._directory = directory
        self._path = os.path.join(directory, "tasks.jsonl")
        self._is_read_only = is_read_only
        self._lines: dict[str, bytes] = {}  # By the task's name.
        self._line_count = 0

    def load(self) -> list[Task]:
        tasks = {}
        with suppress(FileNotFoundError), open(self._path, "rb") as lines:
            for line in lines:
                self._line_count += 1
                with suppress(msgspec.DecodeError):  # A crash cut it short.
                    task = msgspec.json.decode(line, type=Task)
                    tasks[task.name] = task
                    self._lines[task.name] = line.strip()
        return list(tasks.values())

    def save(self, tasks: Iterable[Task]) -> None:
        """Write those of these tasks that have changed, and wait for the disk."""
        encoded = ((task.name, msgspec.json.encode(task)) for task in tasks)
        changed = {name: line for name, line in encoded if line != self._lines.get(name)}
        if not changed or self._is_read_only:
            return
        self._lines |= changed
        self._line_count += len(changed)
        make_directory(self._directory, self._directory)
        if self._line_count > _LINES_PER_TASK_BEFORE_COMPACTING * len(self._lines):
            self._line_count = len(self._lines)
            replace_file(self._path, _joined(self._lines.values()))
        else:
            with open(self._path, "ab") as file:
                file.write(_joined(changed.values()))
                file.flush()
                os.fsync(file.fileno())


def _joined(lines: Iterable[bytes]) -> bytes:
    """Put a line break before each line, so that none is joined to one that a crash cut short."""
    return b"".join(b"\n" + line for line in lines)
