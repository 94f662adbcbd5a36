"""What is known about an attempt that has ended, and what is concluded from it.

A backend reports `Evidence`. From that, `diagnosis` names a `Cause` in a `Diagnosis`, and the policy acts on the cause.
"""

from enum import StrEnum

from msgspec import Struct

from mulligan.model.resources import Resources

LOG_END_BYTES = 256 * 1024  # How much of the end of a log is diagnosed.


class Cause(StrEnum):
    """Why an attempt failed. Each cause has its own budget of retries, and its own remedy."""

    PREEMPTED = "preempted"
    NODE = "node"
    CAPACITY = "capacity"
    MEMORY = "memory"
    GPU_MEMORY = "gpu_memory"
    DISK = "disk"
    TIMEOUT = "timeout"
    TRANSIENT = "transient"
    UNKNOWN = "unknown"
    ERROR = "error"
    CONFIG = "config"
    CANCELLED = "cancelled"


class Verdict(Struct, frozen=True):
    """The platform's own explanation of a failure, such as Slurm's OUT_OF_MEMORY."""

    cause: Cause
    text: str
    advice: str | None = None


class Evidence(Struct, frozen=True):
    """The facts that a backend reports about an attempt that has ended."""

    exit_code: int | None = None  # As a shell reports it: 128 + N for signal N.
    signal: int | None = None  # Set only where the command itself is known to have died of the signal.
    verdict: Verdict | None = None
    log: str = ""  # At most the last LOG_END_BYTES, with its escape codes still in it.
    missing_outputs: tuple[str, ...] = ()  # Outputs are looked for only after exit 0.
    limits: Resources = Resources()
    peak_memory: int | None = None
    node: str | None = None
    started: float | None = None  # None if the command never started.
    ended: float | None = None
    remark: str | None = None  # What `why` should add even to a success, such as that leftover processes were stopped.
    # The last three come from an attempt that watches itself, since the controller cannot see its disk.
    made_progress: bool = False  # It advanced its checkpoint.
    has_stalled: bool = False  # It was stopped for its job's `stall`.
    kept_checkpoint: str | None = None  # The directory on its own disk in which it left its job's checkpoints.

    @property
    def succeeded(self) -> bool:
        return self.exit_code == 0 and self.verdict is None and not self.missing_outputs


class Basis(StrEnum):
    """The kind of evidence that decided a diagnosis, strongest first."""

    RULE = "rule"
    PLATFORM = "platform"
    MEASUREMENT = "measurement"
    EXIT_STATUS = "exit_status"
    LOG = "log"
    NOTHING = "nothing"


class Diagnosis(Struct, frozen=True):
    """The cause of one failure, with the evidence for it."""

    cause: Cause
    evidence: str  # One short line, safe to print.
    basis: Basis
    fingerprint: str | None = None  # Equal for failures that are the same error.
    advice: str | None = None
    lasts: bool = False  # The remedy of its cause cannot cure it, as with a disk quota.


class Refund(StrEnum):
    """The reason why a failure spends none of its job's budget."""

    OUTAGE = "outage"
    NODE = "node"
    SIZING = "sizing"  # The attempt was given less than its job asked for.
    PROGRESS = "progress"  # The attempt advanced its checkpoint. It still counts towards `max_attempts`.


class AttemptObservation(Struct, frozen=True, gc=False):
    """The facts about one attempt that other jobs can learn from."""

    job: int
    spec_name: str  # The name of the job's table, or else of the job. Siblings share it.
    number: int
    pool: str
    backend: str
    size: Resources
    created: float
    started: float | None
    node: str | None
    ended: float = 0  # This field and the next five are not known while the attempt runs.
    peak: int | None = None
    cause: Cause | None = None
    evidence: str | None = None
    signature: str | None = None  # Equal for failures that are alike, even those with no text.
    refund: Refund | None = None
    is_outdated: bool = False  # The attempt is from before an edit or a `retry`.
    asked: Resources = Resources()  # What its job asks for, as written.
    first_memory: int | None = None  # What it was launched with, if its memory has grown in place.

    @property
    def ran(self) -> float:
        """The seconds for which the command ran, or 0 if it never started."""
        return max(0, self.ended - self.started) if self.started else 0
