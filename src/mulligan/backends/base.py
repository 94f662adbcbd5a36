"""What the engine asks of a backend, and the values that pass between them.

A backend starts attempts and reports facts about them. It keeps three promises:

1. It never retries. What a failure means is decided by the engine, and a failed poll is no news at all.
2. It never blocks on a remote service. Requests are taken in batches, and answers arrive through `updates`.
3. Every attempt that is submitted or adopted starts at most once, and gets exactly one last update: `Ended`, once
   nothing of it can still be running, or `Withdrawn`, once it is certain never to start.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from msgspec import Struct

from mulligan.model.errors import InputError
from mulligan.model.evidence import Cause, Evidence, Verdict
from mulligan.model.growth import NO_GROWTH, GrowthSteps
from mulligan.model.pools import BackendCapabilities, Pool
from mulligan.model.resources import NO_RESOURCES, Resources
from mulligan.model.states import JobState
from mulligan.model.transfers import NO_STAGING, Staging

_DEFAULT_POLL_INTERVAL = 1.0


class UnsupportedJobError(InputError):
    """A job asks for something that the backend cannot give, so sending it would be pointless."""

    def __init__(self, text: str, advice: str) -> None:
        super().__init__(f"{text}. {advice}")
        self.verdict = Verdict(Cause.CONFIG, text, advice)


class Stdin(Struct, frozen=True):
    """The controller's own standard input, for a single command. Without `spool` or `offset` it is passed as it is."""

    fd: int
    spool: int | None = None  # A file in which to keep what is read from a pipe, to replay it.
    offset: int | None = None  # Where to rewind a regular file to.


class BackendContext(Struct, frozen=True):
    """What a backend is told about the controller that opens it."""

    directory: str  # The backend's own, within the run's. It outlasts the controller, and may not exist yet.
    slots: int | None = None  # How many attempts may run at once on this machine, if the user said.
    unattended: bool = False  # The controller is about to leave, so take all the work that can be queued.
    stdin: Stdin | None = None  # Set only for a single command.
    is_read_only: bool = False  # Someone is only looking: nothing will be recorded, so change and remove nothing.


class Handle(Struct, frozen=True):
    """What the ledger knows of an attempt, which is enough to find it again after a crash."""

    key: str  # The attempt's id: random letters and digits, unique across runs.
    pool: Pool
    resources: Resources
    log: str  # The path of its log on the controller's disk. The directory may not exist yet.
    stdout: str | None = None  # Where standard output goes, if not to the log.
    backend_id: str | None = None  # The platform's own id, once an update has reported it.
    is_hook: bool = False  # A hook takes no room.


class PortablePaths(Struct, frozen=True):
    """A job's paths as the user gave them, for a backend that does not share the controller's disk."""

    workdir: str
    outputs: tuple[str, ...] = ()
    script: str | None = None  # Where the controller can read it. The command is its interpreter, then this path.


class Launch(Struct, frozen=True):
    """Everything that is needed to start one attempt. A simple backend reads only the first five and `outputs`."""

    handle: Handle
    job: str  # The job's name.
    command: str | tuple[str, ...]  # Text is for `bash -e -o pipefail`, and a tuple is a program and its arguments.
    workdir: str  # An absolute path on the controller's disk.
    env: Mapping[str, str]  # The variables to add to those of the machine.
    run: str = ""  # The run's name.
    attempt: int = 1  # Its number among the job's attempts.
    outputs: tuple[str, ...] = ()  # Absolute paths that must exist after exit 0.
    keeps_outputs: bool = False  # If not, an attempt must start without them. On a shared disk the engine sees to that.
    checkpoint: str | None = None  # A directory on the controller's disk that the job's attempts share.
    image: str | None = None  # The container image to run in.
    settings: Mapping[str, Any] = {}  # What the job says under the backend's name. The pool's are in the handle.
    avoid: tuple[str, ...] = ()  # Nodes on which it had better not run.
    has_run_before: bool = False  # An earlier attempt started.
    stdin_file: str | None = None  # A file to give it as standard input.
    table: str | None = None  # The name of the table of which the job is a row.
    directory: str | None = None  # The directory of the jobs file.
    written: PortablePaths | None = None  # `workdir`, `outputs` and the script as the user wrote them.
    # The keys of live attempts. It may start only once all have succeeded, and is withdrawn if one does not.
    after: tuple[str, ...] = ()
    is_awaited: bool = False  # With `submit_ahead`, a later launch may name this attempt in its `after`.
    warning: tuple[str, float] | None = None  # A signal's name, and how long before the time limit to send it.
    staging: Staging = NO_STAGING  # Files to copy, only for a backend that stages by itself. `env` has the paths.
    container_removal: tuple[str, ...] = ()  # If the command runs a container, a command that ends it from outside.
    stall: float | None = None  # Only a backend that `watches_attempts` need act on it.
    own_checkpoint: str | None = None  # The checkpoint directory on the backend's `own_disk`, if that has room for one.
    growth: GrowthSteps = NO_GROWTH  # The larger limits that it may be given while it runs, if the backend can do that.
    # What the job is known by in any run, so that staging can set aside what it published before. Blank if it need not.
    publisher: str = ""
    max_running: int | None = None  # For a backend that `throttles_tables`, the most rows of its table to run at once.


class Queued(Struct, frozen=True):
    """The platform has accepted the attempt, and has not started it yet."""

    key: str
    backend_id: str | None = None
    reason: str | None = None  # Why it has not started, in the platform's words.


class Started(Struct, frozen=True):
    """The attempt's command is running."""

    key: str
    at: float  # Seconds since the epoch.
    node: str | None = None
    backend_id: str | None = None


class Grown(Struct, frozen=True):
    """One of the running attempt's limits has been raised to a step of its launch's `growth`, and is in force.

    It comes before the attempt's last update. It may be repeated, as after `adopt`.
    """

    key: str
    at: float  # Seconds since the epoch.
    memory: int | None = None
    time: float | None = None


class Ended(Struct, frozen=True):
    """Nothing of the attempt can still be running. This is a last update."""

    key: str
    evidence: Evidence  # Its verdict is `cancelled` if `cancel` stopped it. Its limits are those really imposed.


class Withdrawn(Struct, frozen=True):
    """The attempt never started and never will, so the job may safely have another. This is a last update."""

    key: str


class Notice(Struct, frozen=True):
    """A message for the person watching, such as that the service cannot be reached."""

    text: str


class StartedWithSize(Started, frozen=True):
    """From a JobKeeper: an attempt is running with this size. It may have started before its launch could resize it."""

    size: Resources | None = None


class Blocked(Struct, frozen=True):
    """From a JobKeeper: a job without a live attempt waits for one that has given up, or with no reason, no longer."""

    job: str
    reason: str | None


AttemptUpdate = Queued | Started | Grown | Ended | Withdrawn
Update = AttemptUpdate | Notice | Blocked


class Explanation(Struct, frozen=True):
    """What a platform says about one of its jobs, for `mulligan diagnose`."""

    evidence: Evidence
    remark: str | None = None  # For the person who asked, such as which of several tasks this is about.


class Backend(ABC):
    """The base class of every backend. Only the five abstract methods must be written."""

    capabilities: ClassVar[BackendCapabilities] = BackendCapabilities()

    def __init__(self, context: BackendContext) -> None:
        self.context = context

    @abstractmethod
    def submit(self, launches: Sequence[Launch]) -> None:
        """Start these attempts. The intent to do so is already in the ledger."""

    @abstractmethod
    def adopt(self, handles: Sequence[Handle]) -> None:
        """Take over attempts from an earlier controller, which may have died before or while it submitted them."""

    @abstractmethod
    def withdraw(self, keys: Sequence[str]) -> None:
        """Take back those of these attempts that have not started, and leave the others alone."""

    @abstractmethod
    def cancel(self, keys: Sequence[str]) -> None:
        """Stop these attempts, whether or not they have started."""

    @abstractmethod
    def updates(self) -> list[Update]:
        """Return what has happened since the last call, without blocking.

        What earlier calls returned is in the ledger by now, unless the context is read-only.
        """

    def limits(self, pool: Pool, settings: Mapping[str, Any]) -> Resources:
        """Return the most that a job with these settings can have in the pool, as far as is known.

        It is asked for each job. Only the first call may wait for the service, and only for a few seconds.
        """
        return NO_RESOURCES

    def will_grow_memory(self, pool: Pool, settings: Mapping[str, Any]) -> bool:
        """Return whether something will watch such a job's memory for as long as it runs, and can raise its limit.

        Only then does `memory: auto` start a row with less than it may well need. It is asked as `limits` is.
        """
        return False

    def reserve(self, key: str, resources: Resources) -> bool:
        """Set room aside for an attempt that is about to be submitted, or return False if it must wait."""
        return True

    def stops_on_interrupt(self, key: str) -> bool:
        """Return whether Ctrl-C should stop this attempt. Otherwise it runs on, for a later controller to adopt."""
        return False

    def wakeup(self) -> tuple[int | None, float | None]:
        """Return a descriptor that becomes readable on news, and the longest wait before `updates` is called anyway."""
        return None, _DEFAULT_POLL_INTERVAL

    def is_busy(self) -> bool:
        """Return whether a request is under way, so that a controller with nothing else to do should not leave yet."""
        return False

    def close(self) -> None:  # noqa: B027
        """Release what the backend holds. Live attempts run on, and every update returned so far is in the ledger."""

    def abandon(self) -> None:  # noqa: B027
        """Stop as a crash would, and remove nothing, since the latest updates may not be in the ledger."""

    @classmethod
    def in_image(cls, launch: Launch, state_directory: str, folders: Sequence[str], outputs: Sequence[str]) -> Launch:
        """Return a launch whose command enters its image, for a backend that runs images on a shared disk.

        The engine asks before it wraps the command in the staging of files, which must stay outside the image.
        The container must see `folders`, and must last until the writers of `outputs` have finished.
        """
        return launch

    @classmethod
    def preview(cls, launch: Launch) -> Mapping[str, Any] | None:
        """Return the request that `submit` would send, without sending it, or None if there is nothing to show.

        It needs no credentials. It raises UnsupportedJobError for a job that could never be sent.
        """
        return None

    @classmethod
    def explain(cls, backend_id: str, log: str | None = None) -> Explanation:
        """Ask the platform how one of its jobs ended, whoever submitted it.

        `log` is the end of the job's log, if the user has it. A job that is unknown or still live is an InputError.
        """
        raise InputError("This backend cannot look up a job by its id. Give the job's log instead.")


class JobStatus(Struct, frozen=True):
    """Where a job stands in the ledger."""

    name: str
    state: JobState
    note: str | None
    settings: Mapping[str, Any]  # What the job says under the backend's name.


class JobKeeper(Backend):
    """A backend whose platform holds each job, with its dependencies, before and between its attempts.

    It must keep such a job from running or ending while the engine decides, so it hears of every change of state. It is
    also the one to say which jobs are blocked. This is private: only mulligan's own front ends can add such jobs.
    """

    @abstractmethod
    def keep(self, jobs: Sequence[JobStatus]) -> None:
        """Take in the states that are now in the ledger: first those of all its jobs, and then each that is saved."""
