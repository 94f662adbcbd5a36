"""The fields of Kubernetes' objects that mulligan reads. The rest is dropped as it is decoded."""

import re
from datetime import datetime

from msgspec import Struct

MAIN_LABEL = "mulligan/container"

_QUANTITY = re.compile(r"([-+]?[0-9.]+(?:[eE][-+]?[0-9]+)?)([A-Za-z]*)")
_SCALES = {"": 1, "m": 1e-3, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15} | {
    f"{letter}i": 1024**power for power, letter in enumerate("KMGTP", 1)
}


def quantity(text: str | None) -> float | None:
    match = _QUANTITY.fullmatch(text or "")
    return float(match[1]) * _SCALES[match[2]] if match and match[2] in _SCALES else None


def seconds(moment: datetime | None) -> float | None:
    """A container that could not start is dated 1970."""
    return moment.timestamp() if moment and moment.year > 1970 else None


class _Object(Struct, frozen=True, rename="camel"):
    pass


class Metadata(_Object, frozen=True):
    name: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None  # When its grace ends, not when it was deleted.
    deletion_grace_period_seconds: int = 0


class Condition(_Object, frozen=True):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class Stage(_Object, frozen=True):
    """Any one of a container's three states."""

    reason: str = ""
    message: str = ""
    exit_code: int | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None


class State(_Object, frozen=True):
    waiting: Stage | None = None
    running: Stage | None = None
    terminated: Stage | None = None


class ContainerStatus(_Object, frozen=True):
    name: str
    state: State = State()


class Status(_Object, frozen=True):
    phase: str = ""
    reason: str = ""
    message: str = ""
    start_time: datetime | None = None
    completion_time: datetime | None = None
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    allocatable: dict[str, str] = {}

    def condition(self, kind: str, status: str = "True") -> Condition | None:
        return next((found for found in self.conditions if (found.type, found.status) == (kind, status)), None)


class Amounts(_Object, frozen=True):
    requests: dict[str, str] = {}
    limits: dict[str, str] = {}


class Container(_Object, frozen=True):
    name: str = ""
    resources: Amounts = Amounts()


class PodSpec(_Object, frozen=True):
    node_name: str | None = None
    node_selector: dict[str, str] = {}
    active_deadline_seconds: int | None = None
    containers: tuple[Container, ...] = (Container(),)
    init_containers: tuple[Container, ...] = ()
    readiness_gates: tuple[object, ...] = ()


class Resource(_Object, frozen=True):
    """A Job or a Node."""

    metadata: Metadata = Metadata()
    status: Status = Status()


class Pod(Resource, frozen=True):
    spec: PodSpec = PodSpec()
    is_gone: bool = False

    @property
    def job(self) -> str:
        return self.metadata.labels.get("job-name", "")

    @property
    def main(self) -> Container:
        """Named by a label, since a mesh may put its own container first."""
        name = self.metadata.labels.get(MAIN_LABEL)
        return next((found for found in self.spec.containers if found.name == name), self.spec.containers[0])

    @property
    def state(self) -> State:
        return next((found.state for found in self.status.container_statuses if found.name == self.main.name), State())

    @property
    def all_states(self) -> list[State]:
        return [found.state for found in (*self.status.init_container_statuses, *self.status.container_statuses)]

    @property
    def started(self) -> float | None:
        stage = self.state.terminated or self.state.running
        return seconds(stage.started_at) if stage else None

    @property
    def is_finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def deleted(self) -> float | None:
        due = seconds(self.metadata.deletion_timestamp)
        return due and due - self.metadata.deletion_grace_period_seconds


class Subject(_Object, frozen=True):
    kind: str = ""
    name: str = ""


class Event(_Object, frozen=True):
    involved_object: Subject = Subject()
    reason: str = ""
    message: str = ""

    @property
    def job(self) -> str:
        """A Job's pods are named after it, with a random ending."""
        subject = self.involved_object
        return subject.name.rpartition("-")[0] if subject.kind == "Pod" else subject.name
