"""The work that the user asked for.

A `PlanSource` says where the work is written down. `spec` reads it into a `Plan`, which is a list of `Job`s. Each job
has a `JobSpec`, which the rows of a table share.
"""

from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import Any, Protocol

from msgspec import Struct

from mulligan.model.decisions import PastSuccess
from mulligan.model.pools import Ladder, Pool
from mulligan.model.resources import MINUTE, NO_RESOURCES, Resources
from mulligan.model.retry import ALL_FEATURES, LearningFeature, Retry, Rule
from mulligan.model.transfers import NO_STAGING, Staging

# The flags in `PlanSource.dsub` that say where the work runs, and not what it does.
_PLACEMENT_FLAGS = ("preemptible", "project", "regions", "set", "label")


class Script(Struct, frozen=True):
    """A file that a job runs as its command."""

    path: str  # As written, relative to the plan's directory.
    digest: str  # Of its contents, so that editing the file counts as editing the command.
    arguments: tuple[str, ...] = ()  # They are not templates.


# Text runs under a shell, exactly as written. A tuple runs without one, and its items are templates.
Command = str | tuple[str, ...] | Script


class Hook(Struct, frozen=True):
    """A command that the controller runs when something happens, for at most `time` seconds."""

    command: Command
    time: float = 5 * MINUTE


class TimeWarning(Struct, frozen=True):
    """A signal that an attempt gets before its time limit, so that it can save its work."""

    before: float
    signal: str = "USR1"

    def lead(self, limit: float) -> float:
        """Return the seconds before the limit at which to send the signal.

        That is at most half of the limit, so that a short attempt has time to work first.
        """
        return min(self.before, limit / 2)


class Deadline(Struct, frozen=True):
    """When a run should have ended. Exactly one field is set."""

    after: float | None = None  # Seconds from the run's start.
    clock: tuple[int, int] | None = None  # The first such local hour and minute after the run's start.
    at: float | None = None  # A Unix time.


class Bundle(Struct, frozen=True):
    """Which code to snapshot. `root` and `extra` are relative to the plan's directory, and other paths to `root`."""

    root: str = "."
    exclude: tuple[str, ...] = ()
    extra: tuple[str, ...] = ()
    link: tuple[str, ...] = ()  # These are left out of the snapshot, which links to the originals.
    install: str | None = None
    store: str | None = None
    fetch: str | None = None
    travels: bool = False  # It must be sent to machines that do not share the controller's disk.


class JobSpec(Struct, frozen=True):
    """One item under `jobs:`, with the defaults applied. The rows of a table share it."""

    name: str
    command: Command
    ladder: Ladder
    retry: Retry = Retry()
    rules: tuple[Rule, ...] = ()
    columns: tuple[str, ...] = ()  # The variable names of a table's columns. Empty unless this is a table.
    spellings: Mapping[str, str] = {}  # Each other name for a column, with that column.
    params: Mapping[str, str] = {}  # The run's. Each works as a column does.
    env: Mapping[str, str] = {}  # The values are templates, as are the next three fields.
    workdir: str = "."  # Relative to the plan's directory.
    outputs: tuple[str, ...] = ()  # Relative to the plan's directory.
    image: str | None = None
    cleanup: Hook | None = None
    on_give_up: Hook | None = None
    settings: Mapping[str, Mapping[str, Any]] = {}  # Each backend's own keys, by the backend's name.
    learn: frozenset[LearningFeature] = ALL_FEATURES
    has_auto_memory: bool = False  # The memory that the job asks for is only a starting point.
    stall: float | None = None
    warning: TimeWarning | None = None
    bundle: Bundle | None = None
    staging: Staging = NO_STAGING
    keeps_outputs: bool = False  # The outputs are not set aside, since the job resumes them or updates them in place.
    sources: tuple[str, ...] = ()  # Files, directories and globs that it reads in place, written like `outputs`.
    logs: tuple[str, ...] = ()  # Files that it logs to, which are diagnosed too. They are written like `outputs`.
    programs: tuple[str, ...] = ()  # The words of its command that may name a file that it runs, relative to `workdir`.
    reruns: bool = True  # The job runs again when it is stale.
    max_running: int | None = None  # The most rows of its table that may run at once.
    is_throttled_by_backend: bool = False  # The backend takes all the rows at once, and keeps to `max_running` itself.

    def variables(self, values: tuple[str, ...]) -> dict[str, str]:
        """Return a row's values by variable name, under every spelling of each column, and the run's params."""
        row = dict(zip(self.columns, values, strict=True), **self.params)
        return row | {spelling: row[column] for spelling, column in self.spellings.items()}


class Absence(Struct, frozen=True):
    """Why rows that a table should have are not there. A placeholder job carries it, and keeps the rows' place."""

    table: str
    reason: str
    is_error: bool = False  # The table cannot be read, or lacks a row that a job needs. Otherwise it is only empty.
    is_allowed: bool = False  # `allow_empty` permits it.


class Job(Struct, frozen=True, gc=False):
    """One unit of work that is retried until it succeeds or gives up: a single job, or one row of a table."""

    name: str
    spec: JobSpec
    resources: Resources = NO_RESOURCES
    values: tuple[str, ...] = ()  # One for each of the spec's columns.
    needs: tuple[str, ...] = ()  # Each is the name of a job or of a whole table, which is never expanded into rows.
    after_any: tuple[str, ...] = ()
    absence: Absence | None = None  # Set only for a placeholder, which never runs.
    group: str | None = None  # Makes siblings of jobs that were added to a live run, as a table does of its rows.
    added_id: int = 0  # The job's id among those added to a live run, or 0 if it is the source's own.

    @property
    def row(self) -> dict[str, str]:
        """The job's values, by column."""
        return dict(zip(self.spec.columns, self.values, strict=True))

    @property
    def variables(self) -> dict[str, str]:
        """The job's values, under every spelling of each column, and the run's params."""
        return self.spec.variables(self.values)

    @property
    def table(self) -> str | None:
        """The name of the table or the group that the job belongs to, if any."""
        return self.spec.name if self.spec.columns else self.group


class PlacementRequest(Struct, frozen=True, gc=False):
    """A job for which a pool and a size are to be chosen."""

    id: int
    spec: JobSpec
    requested: Resources
    due: float = inf  # When the job must have ended for the run to meet its deadline.
    half_time: float = inf  # Halfway from the run's start to `due`.
    table: str | None = None  # The table or group that it is a row of. Without it, its spec's name is used.
    past: tuple[PastSuccess, ...] = ()  # Those of its earlier runs in which it ran short, newest first.


class Rows(Struct, frozen=True):
    """The contents of a table."""

    columns: Mapping[str, str]  # Each variable, with its header as written.
    key: int  # The position of the first column that names the rows.
    values: Sequence[tuple[str, ...]]
    more_keys: tuple[int, ...] = ()  # The positions of any others.
    is_key_inferred: bool = False  # No `key` was given, so the key is the leading columns that tell the rows apart.
    kept_names: Mapping[str, str] = {}  # By key, the shorter names that rows got before the key gained a column.

    @property
    def keys(self) -> tuple[int, ...]:
        """The positions of all the columns that name the rows."""
        return self.key, *self.more_keys


def row_key(values: Sequence[str], keys: Sequence[int]) -> str:
    """Return a row's key: its values at those positions, joined by slashes."""
    return values[keys[0]] if len(keys) == 1 else "/".join(values[position] for position in keys)


class TableSource(Struct, frozen=True):
    """A table that comes from a file or a glob, and so can change while the jobs file does not."""

    path: str  # A file's absolute path, or a glob as written.
    rows: Rows | None  # None if the table could not be read.
    parents: tuple[str, ...] = ()  # The jobs and tables after which it is read again.
    is_glob: bool = False
    is_numbered: bool = False  # It is a dsub tasks file, whose first column mulligan makes up.


class ReadJob(Protocol):
    """Reads one more job as if it were in the plan's jobs file, at a cost that does not grow with the plan.

    It raises InputError with the jobs file's own messages, and appends any warnings to `warnings`. The job's `needs`
    and `after_any` are plain names, which the caller must check. Jobs of one group are siblings, as a table's rows are.
    """

    def __call__(
        self, name: str, keys: Mapping[str, Any], group: str | None = None, warnings: list[str] | None = None
    ) -> Job: ...


class Plan(Struct, frozen=True):
    """All the jobs of a run. Their names are unique, every dependency exists, and there is no cycle."""

    name: str
    directory: str  # The absolute path at which relative paths start.
    pools: Mapping[str, Pool]
    jobs: Sequence[Job]  # In the order written.
    tables: frozenset[str] = frozenset()  # The names of the tables, including those without rows.
    gathered: frozenset[str] = frozenset()  # The tables whose rows other jobs depend on in groups.
    left_out: frozenset[str] = frozenset()  # The jobs that `--only` keeps from running.
    params: Mapping[str, str] = {}  # In the order of their names, with the defaults applied.
    notify: Hook | None = None
    warnings: tuple[str, ...] = ()
    deadline: Deadline | None = None
    max_cost: float | None = None
    table_sources: Mapping[str, TableSource] = {}  # By the table's name.
    # Makes the plan again from the same jobs file, with its scripts and tables as they are now, or with the rows given.
    expand: "Callable[[Mapping[str, Rows]], Plan] | None" = None
    read_job: ReadJob | None = None  # None for a single command, to which no job can be added.
    last_added_id: int = 0  # The id of the last job added to the live run that this plan includes.


class PlanSource(Struct, frozen=True, omit_defaults=True):
    """How to make a plan: a jobs file, its contents, or a command with or without a table.

    The ledger stores it as JSON, so that commands such as `retry` can make the plan again.
    """

    directory: str  # Where mulligan was started. The paths below are as typed, so they are relative to it.
    file: str | None = None
    table: str | None = None
    key: str | None = None
    command: tuple[str, ...] = ()
    name: str | None = None
    document: str | None = None  # What a jobs file would hold, as JSON.
    params: Mapping[str, str] = {}  # Those that were given. A run stores all of its own, so no new default changes it.
    arguments: tuple[str, ...] = ()  # For a `file` that is an sbatch script.
    # Flags, which apply to every job and win over the file.
    resources: Resources = NO_RESOURCES
    has_auto_memory: bool = False  # `--memory auto`: what each job asks for is only a starting point.
    retries: int | None = None
    delay: float | None = None
    backend: str | None = None
    image: str | None = None
    notify: str | None = None
    learn: bool = True
    bundle: bool = False
    allow_empty: bool = False
    only: tuple[str, ...] = ()  # Jobs, tables or globs. If there are any, only those and what they need may run.
    # Each of dsub's flags with one value, as typed, for `spec.dsub` to read. The value of `tasks` is its range.
    dsub: tuple[tuple[str, str], ...] = ()
    accepts_jobs: bool = False  # Jobs will be added to the live run, so the source need have none of its own.
    max_running: int | None = None  # The most attempts at once, in all pools together.
    is_from_program: bool = False  # A program adds the jobs, and asks for them again each time that it runs.

    def dsub_values(self, *flags: str) -> list[str]:
        """Return the values that were given to any of these dsub flags, in the order typed."""
        return [value for flag, value in self.dsub if flag in flags]

    @property
    def work(self) -> tuple[object, ...]:
        """The command, and the flags that change what it does rather than where it runs."""
        return *self.command, *((flag, value) for flag, value in self.dsub if flag not in _PLACEMENT_FLAGS)

    @property
    def is_single_command(self) -> bool:
        """True if the work is one command, as in `mulligan run -- make`."""
        return self.file is None and self.table is None and self.document is None and not self.accepts_jobs
