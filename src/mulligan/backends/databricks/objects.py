"""The service's answers, as far as they are read. States and codes stay text, so a new one is no error."""

from msgspec import Struct

from mulligan.backends.databricks.machines import SPOT_AVAILABILITIES

_FINAL = frozenset({"TERMINATED", "SKIPPED", "INTERNAL_ERROR"})
_ACTIVE = frozenset({"QUEUED", "PENDING", "RUNNING", "TERMINATING", "BLOCKED", "WAITING", "WAITING_FOR_RETRY"})
_SUCCESSES = frozenset({"SUCCESS", "SUCCESS_WITH_FAILURES"})


class Details(Struct, frozen=True):
    code: str = ""
    type: str = ""
    message: str = ""
    parameters: dict[str, object] = {}


class State(Struct, frozen=True):
    """Deprecated for `Status`, but only this one tells a time-out from a cancel."""

    life_cycle_state: str = ""
    result_state: str = ""
    state_message: str = ""
    queue_reason: str = ""


class Status(Struct, frozen=True):
    state: str = ""
    termination_details: Details = Details()
    queue_details: Details = Details()


class ClusterInstance(Struct, frozen=True):
    cluster_id: str = ""


class Run(Struct, frozen=True):
    """A run, or one of its tasks. Times are milliseconds."""

    run_id: int
    run_name: str = ""
    task_key: str = ""
    attempt_number: int = 0
    state: State = State()
    status: Status = Status()
    tasks: tuple["Run", ...] = ()
    cluster_instance: ClusterInstance = ClusterInstance()
    existing_cluster_id: str = ""
    job_cluster_key: str = ""
    start_time: int = 0
    setup_duration: int = 0
    execution_duration: int = 0
    cleanup_duration: int = 0
    end_time: int = 0
    next_page_token: str = ""

    @property
    def phase(self) -> str:
        return self.state.life_cycle_state or self.status.state

    @property
    def is_final(self) -> bool:
        phases = {self.state.life_cycle_state, self.status.state}
        return bool(phases & _FINAL or (self.end_time and not phases & _ACTIVE))

    @property
    def result(self) -> str:
        return self.state.result_state or self.status.termination_details.code

    @property
    def has_succeeded(self) -> bool:
        return self.result in _SUCCESSES

    @property
    def message(self) -> str:
        status, state = self.status, self.state
        return (
            status.termination_details.message
            or status.queue_details.message
            or state.queue_reason
            or state.state_message
        )

    @property
    def cluster_id(self) -> str:
        return self.cluster_instance.cluster_id

    @property
    def last_tries(self) -> list["Run"]:
        """Each task's latest try. A run of the old form is its own task."""
        tries = sorted(self.tasks, key=lambda task: task.attempt_number)
        return list({task.task_key: task for task in tries}.values()) or [self]


class RunPage(Struct, frozen=True):
    runs: tuple[Run, ...] = ()
    next_page_token: str = ""


class NotebookOutput(Struct, frozen=True):
    result: str = ""


class Output(Struct, frozen=True):
    logs: str = ""
    error: str = ""
    error_trace: str = ""
    notebook_output: NotebookOutput = NotebookOutput()


class Market(Struct, frozen=True):
    availability: str = ""
    first_on_demand: int = 0


class Cluster(Struct, frozen=True):
    state: str = ""
    termination_reason: Details = Details()
    terminated_time: int = 0
    aws_attributes: Market | None = None
    azure_attributes: Market | None = None
    gcp_attributes: Market | None = None

    @property
    def is_up(self) -> bool:
        return self.state in ("PENDING", "RUNNING", "RESTARTING", "RESIZING")

    @property
    def has_spot_nodes(self) -> bool:
        return self._market.availability in SPOT_AVAILABILITIES

    @property
    def has_a_spot_driver(self) -> bool:
        return self.has_spot_nodes and not self._market.first_on_demand

    @property
    def _market(self) -> Market:
        return self.aws_attributes or self.azure_attributes or self.gcp_attributes or Market()


class Ending(Struct, frozen=True):
    """All that Databricks says about how one task ended."""

    run: Run
    task: Run
    output: Output = Output()
    cluster: Cluster = Cluster()
    has_lost_nodes: bool = False
    was_cluster_ready: bool = False  # Also if that could not be found out.

    @property
    def details(self) -> Details:
        own = self.task.status.termination_details
        return own if own.code else self.run.status.termination_details

    @property
    def message(self) -> str:
        return self.task.message or self.run.message
