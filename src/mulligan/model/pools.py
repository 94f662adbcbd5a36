"""Where attempts run: pools, the ladders that list them, and what each pool's backend can do."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from mulligan.model.disks import OwnDisk
from mulligan.model.resources import GIB, HOUR, NO_RESOURCES, Resources
from mulligan.model.settings import Key
from mulligan.model.transfers import Transfer


class Price(Struct, frozen=True):
    """A pool's hourly rates. `memory` is the rate for each GiB."""

    cpu: float = 0
    memory: float = 0
    gpu: float = 0
    machine: float = 0

    def of(self, resources: Resources, seconds: float) -> float:
        """Return the cost of holding these resources for that long. A request without `cpus` pays for one."""
        cpus = resources.cpus or 1
        gib = (resources.memory or 0) / GIB
        gpus = resources.gpus or 0
        hourly = self.machine + self.cpu * cpus + self.memory * gib + self.gpu * gpus
        return hourly * seconds / HOUR


USUAL_PRICE = Price(cpu=0.033, memory=0.0045)  # A typical cloud's rates in dollars, used where a pool has no price.


class Pool(Struct, frozen=True):
    """A named place to run attempts: a backend with its settings, limits and price. The ledger stores it as JSON."""

    name: str
    backend: str = "local"
    spot: bool = False
    price: Price | None = None
    max: Resources = NO_RESOURCES
    max_wait: float | None = None
    max_running: int | None = None
    launch_interval: float | None = None
    settings: Mapping[str, Any] = {}  # The backend's own keys.
    submit_ahead: bool = False

    @property
    def ignores_images(self) -> bool:
        """True if the pool says `containers: off`. Nothing else lets a job with an image run on the host."""
        return self.settings.get("containers") == "off"


class Step(Struct, frozen=True):
    """One step of a ladder: a pool, the tries that a job has there, and the least that it is given there."""

    pool: Pool
    tries: int | float | None = None  # As written: None leaves it to the policy, and `math.inf` is `unlimited`.
    floor: Resources = NO_RESOURCES
    is_optional: bool = False  # Its pool may not exist, so a job that cannot start there goes back to the other steps.


# The steps that a job may use, cheapest first.
Ladder = tuple[Step, ...]


class OwnStaging(Struct, frozen=True):
    """How a backend stages files by itself. A backend that shares a disk runs `mulligan.staging` instead."""

    scheme: str  # The only kind of URL that it takes, such as gs://. If it is empty, `objection` alone decides.
    root: Callable[[str | None], str]  # Given a job's image, returns the directory where the command finds the files.
    # Given a transfer and whether it is an output, returns why it cannot be copied, or None if it can.
    objection: Callable[[Transfer, bool], str | None] = lambda transfer, is_output: None


class ContainerEngine(Struct, frozen=True):
    """A program with Docker's command line, through which `mulligan.containers` runs images."""

    program: str | None  # None if no such program is installed.
    options: tuple[str, ...]
    grace: float


class BackendCapabilities(Struct, frozen=True):
    """What one backend can do, and the keys that a jobs file may give it."""

    pool_keys: Mapping[str, Key] = {}
    job_keys: Mapping[str, Key] = {}
    runs_images: bool = False  # The platform itself runs container images.
    container_engine: Callable[[Pool], ContainerEngine] | None = None  # Or else this finds a program that does.
    software_keys: tuple[str, ...] = ()  # The settings that choose a job's software. Editing one makes the job stale.
    submits_ahead: bool = False  # It can queue a job before that job's dependencies have ended.
    shares_a_disk: bool = False  # Then the controller can watch a log and a checkpoint, and can send a warning.
    own_staging: OwnStaging | None = None
    needs_command: bool = True  # If false, the backend's own settings can say what to run.
    has_fixed_machines: bool = False  # An attempt gets all of its pool's `max`, so it can grow only by moving on.
    pool_size: Callable[[Mapping[str, Any]], Resources] | None = None  # Works out that `max` from a pool's settings.
    # Without a shared disk, this describes the disk of a job in a pool, given the job's settings for the backend.
    own_disk: Callable[[Pool, Mapping[str, Any]], OwnDisk] | None = None
    watches_attempts: bool = False  # Without a shared disk, it sees to a launch's `warning` and `stall` by itself.
    throttles_tables: bool = False  # It can queue all of a table's rows, and run only `Launch.max_running` at once.
