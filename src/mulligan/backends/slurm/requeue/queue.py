"""Reading the user's jobs in Slurm's queue, with what is needed to requeue them."""

import os
import re
from contextlib import suppress
from functools import cache
from zlib import crc32

from msgspec import Struct

from mulligan.backends.slurm.commands import SlurmCommandError, run_command
from mulligan.backends.slurm.parsing import SlurmReport, ask_squeue_for_more, parse_bytes, parse_number
from mulligan.sbatch.wrapper import wrapper_in

_FIELDS = (
    *("JobID", "PriorityLong", "Requeue", "BatchFlag", "HetJobID"),
    *("SubmitTime", "MinMemory", "NumNodes", "tres-alloc", "Dependency"),
)
_WHOLE_LINE_FIELDS = r"(?m)^ *(Comment|Command|WorkDir|StdOut|StdErr)=(.*)$"
NEVER_SATISFIED = "DependencyNeverSatisfied"


class QueuedJob(Struct, gc=False):
    """A QueuedJob is a job, or a task of an array, that slurmctld still remembers."""

    report: SlurmReport
    raw_id: str  # Each task that has left its array's common record has a plain id too.
    partition: str
    dependency: str  # Only what is not yet met, as in `afterok:12(unfulfilled)`.
    submitted: int  # Or last requeued.
    min_memory: int  # As it was asked for, which may be for each CPU. It is 0 for all of a node's.
    memory: int  # On each node.
    is_held: bool
    may_requeue: bool
    is_plain_batch_job: bool
    was_killed: bool  # Slurm cancelled it for a dependency that failed, as it does under `kill_invalid_depend`.

    @property
    def is_pending(self) -> bool:
        return self.report.state in ("PENDING", "REQUEUE_HOLD", "SPECIAL_EXIT")

    @property
    def is_completing(self) -> bool:
        """Whether a run has been ended or requeued, and its processes may not all have gone."""
        return self.report.state in ("COMPLETING", "REQUEUED")

    @property
    def is_running(self) -> bool:
        return not (self.is_pending or self.is_completing or self.report.is_final)

    @property
    def was_cancelled_by_hand(self) -> bool:
        return self.report.state == "CANCELLED" and not self.was_killed

    @property
    def workdir(self) -> str:
        return self.report.paths.partition("|")[0]

    @property
    def script(self) -> str:
        """Its script's file name, or a blank if that came through --wrap or standard input.

        Slurm joins the script's path and its arguments with spaces, so a name with a space in it is cut short.
        """
        command = self.report.paths.partition("|")[2].replace("(null)", "")
        return os.path.basename(command.removeprefix(self.workdir).partition(" ")[0])

    @property
    def wrapper(self) -> str | None:
        """Which call of `mulligan sbatch` submitted it, as TOKEN/CALL, if one did."""
        return wrapper_in(self.report.paths)

    @property
    def paths_digest(self) -> int:
        return crc32(os.fsencode(self.report.paths))


def ask_queue() -> dict[str, QueuedJob]:
    """Return the user's jobs by their ids, such as 4411 or 4411_7. They include those that have recently ended."""
    rows = ask_squeue_for_more(_FIELDS, f"--user={os.getuid()}")
    return {report.id: _queued_job(report, row) for report, row in rows}


def _queued_job(report: SlurmReport, row: dict[str, str]) -> QueuedJob:
    if report.restarts and report.state != "OUT_OF_MEMORY":
        report.out_of_memory = None  # What squeue says of its steps outlasts a requeue.
    resources = dict(re.findall(r"(\w+)=([^,]*)", row["tres-alloc"]))
    min_memory = parse_bytes(row["MinMemory"]) or 0
    total_memory = parse_bytes(resources.get("mem", "")) or 0
    nodes = parse_number(resources.get("node", "")) or 1
    was_stuck = report.state == "CANCELLED" and report.reason == NEVER_SATISFIED
    return QueuedJob(
        report=report,
        raw_id=row["JobID"],
        partition=row["Partition"],
        dependency=row["Dependency"].replace("(null)", ""),
        submitted=parse_number(row["SubmitTime"]) or 0,
        min_memory=min_memory,
        memory=min_memory and max(min_memory, total_memory // nodes),
        is_held=row["PriorityLong"] == "0",
        may_requeue=row["Requeue"] == "1",
        is_plain_batch_job=row["BatchFlag"] != "0" and not parse_number(row["HetJobID"]),
        was_killed=was_stuck and _is_killed_when_stuck(report.job, report.paths),
    )


@cache
def _is_killed_when_stuck(job: str, _paths: str) -> bool:
    """Return whether Slurm cancels a job whose dependency fails. If it does not, then a person did, for good.

    The paths tell the job from a later one with the same id.
    """
    fields = next(iter(_ask_for_details(job).values()), {})
    own_choice = fields.get("KillOInInvalidDependent")  # That is how scontrol spells it.
    return own_choice.startswith("Yes") if own_choice else _site_kills_stuck_jobs()


@cache
def _site_kills_stuck_jobs() -> bool:
    return "kill_invalid_depend" in run_command("scontrol", "show", "config")


class JobDetails:
    """JobDetails holds what `scontrol show job` says. It asks once for a whole array, so use a new one in each poll."""

    def __init__(self) -> None:
        self._by_job: dict[str, dict[int | None, dict[str, str]]] = {}

    def of(self, report: SlurmReport) -> dict[str, str]:
        """Return a job's fields by name. There are none if slurmctld has forgotten it."""
        if report.job not in self._by_job:
            self._by_job[report.job] = _ask_for_details(report.job)
        by_index = self._by_job[report.job]
        return by_index.get(report.index) or by_index.get(None, {})


def _ask_for_details(job: str) -> dict[int | None, dict[str, str]]:
    """Return the fields of each task by its index. Those of a plain job, or of an array's waiting tasks, have None."""
    try:
        shown = run_command("scontrol", "show", "job", job)
    except SlurmCommandError as error:
        if "Invalid job id" in str(error):
            return {}
        raise
    by_index = {}
    for record in re.split(r"(?m)^(?=JobId=)", shown)[1:]:
        # The name ends the first line, and could imitate any field.
        first_line, _, rest = record.partition("\n")
        words = reversed(re.findall(r"(\w+)=(\S*)", f"{first_line.partition('JobName=')[0]} {rest}"))
        fields = dict(words) | dict(re.findall(_WHOLE_LINE_FIELDS, rest))
        by_index[parse_number(fields.get("ArrayTaskId", ""))] = fields
    return by_index


def read_script(job: str) -> str:
    """Return the script that a job was submitted with, or a blank if slurmctld has forgotten it."""
    with suppress(SlurmCommandError):
        return run_command("scontrol", "write", "batch_script", job, "-")
    return ""
