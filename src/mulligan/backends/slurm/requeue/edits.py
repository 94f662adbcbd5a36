"""Changing jobs in Slurm's queue. The changes of one poll are gathered, so that an array's tasks share one command."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from math import ceil

from mulligan.backends.slurm import classify
from mulligan.backends.slurm.cluster import ClusterInfo
from mulligan.backends.slurm.commands import SlurmCommandError, run_command
from mulligan.backends.slurm.parsing import format_tasks, parse_indices, parse_number
from mulligan.backends.slurm.requeue.queue import JobDetails, QueuedJob
from mulligan.backends.slurm.requeue.tasks import Request, Task
from mulligan.backends.slurm.schema import SlurmSettings
from mulligan.model.resources import MIB, MINUTE, Resources

# Slurm makes a requeued job wait two minutes by default. Its credential need only be newer than the last run's end.
_SOON = "StartTime=now+2"


class Edits:
    """Edits gathers changes to jobs, and then makes them in an order that never lets a job start too early."""

    def __init__(self) -> None:
        self.requeue: list[str] = []  # Each is held too.
        self.hold: list[str] = []
        self.cancel: list[str] = []
        self.release: list[QueuedJob] = []  # Unless its update is refused.
        self._updates: defaultdict[tuple[str, tuple[str, ...]], list[str]] = defaultdict(list)

    def __bool__(self) -> bool:
        return bool(self.requeue or self.hold or self.cancel or self.release or self._updates)

    def update(self, job_id: str, assignments: Iterable[str]) -> None:
        self._updates[job_id.partition("_")[0], tuple(assignments)].append(job_id)

    def apply(self) -> dict[str, str]:
        """Make the changes, and return Slurm's reason for each job that it would not requeue or update.

        Any other refusal means that the job has moved on since the poll, which the next poll will show.
        """
        refusals = {}
        for job_id in self.requeue:
            if refusal := _try("scontrol", "requeuehold", job_id):
                refusals[job_id] = refusal.last_line
        if self.hold:
            _try("scontrol", "uhold", ",".join(self.hold))
        for (job, assignments), job_ids in self._updates.items():
            indices = [parse_number(job_id.partition("_")[2]) for job_id in job_ids]
            if refusal := _try("scontrol", "update", f"JobId={format_tasks(job, indices)}", *assignments):
                refusals |= refusals_in(refusal, job_ids)
        if self.cancel:
            _try("scancel", *self.cancel)
        releases = [job.report for job in self.release if job.report.id not in refusals]
        if requeued := [report.id for report in releases if report.restarts]:
            _try("scontrol", "update", f"JobId={','.join(requeued)}", _SOON)
        if releases:
            _try("scontrol", "release", ",".join(report.id for report in releases))
        return refusals


def refusals_in(error: SlurmCommandError, job_ids: Iterable[str]) -> dict[str, str]:
    """Return the reason for each job that an update failed for. If an array's tasks differ, Slurm lists them all."""
    lines = re.findall(r"(?m)^(\d+)_(\S+): (.*)$", str(error))
    reasons = {f"{job}_{index}": reason for job, indices, reason in lines for index in parse_indices(indices)}
    if not reasons:
        return dict.fromkeys(job_ids, error.last_line)
    return {job_id: reason for job_id, reason in reasons.items() if reason != "No error"}


def size_of(task: Task, job: QueuedJob) -> Resources:
    """Return the size that a job has in Slurm, with its memory counted for each node as the ledger counts it."""
    first = task.first
    memory = first.min_memory and first.memory * job.min_memory // first.min_memory
    return Resources(memory=memory or None, time=job.report.time_limit)


def changes_for(request: Request, task: Task, job: QueuedJob, details: JobDetails, cluster: ClusterInfo) -> list[str]:
    """Return the assignments that make a waiting job what an attempt should be. A limit is raised and never lowered."""
    size = size_of(task, job)
    wanted = request.size
    changes = []
    if request.partition and request.partition != job.partition:
        changes.append(f"Partition={request.partition}")
    if wanted.memory and size.memory and wanted.memory > size.memory:
        field = "MinMemoryCPU" if "MinMemoryCPU" in details.of(job.report) else "MinMemoryNode"
        changes.append(f"{field}={ceil(job.min_memory * wanted.memory / size.memory / MIB)}")
    if wanted.time and size.time and wanted.time > size.time:
        changes.append(f"TimeLimit={ceil(wanted.time / MINUTE)}")
    if request.avoid or task.own_exclusions is not None:
        changes += _exclusions(request, task, job, details.of(job.report), cluster)
    return changes


def _exclusions(
    request: Request, task: Task, job: QueuedJob, fields: Mapping[str, str], cluster: ClusterInfo
) -> list[str]:
    """Return the assignment that keeps a job off the nodes to avoid, as well as those that its owner excluded."""
    excluded_now, required = (fields.get(name, "").replace("(null)", "") for name in ("ExcNodeList", "ReqNodeList"))
    own = excluded_now if task.own_exclusions is None else task.own_exclusions
    settings = SlurmSettings(
        partition=request.partition or job.partition,
        nodes=fields.get("NumNodes"),
        options={"exclude": own, "nodelist": required},
    )
    # Nothing here knows which nodes have a feature or a licence, so the job might be left with none.
    avoid = request.avoid if fields.get("Features", "(null)") == "(null)" else ()
    nodes = cluster.nodes_to_exclude(avoid, request.size, settings)
    if not nodes and excluded_now == own:
        return []
    task.own_exclusions = own
    return [f"ExcNodeList={','.join(filter(None, [own, *nodes]))}"]


def _try(*argv: str) -> SlurmCommandError | None:
    """Run a command, and return the error if Slurm refuses. An outage raises it instead."""
    try:
        run_command(*argv)
    except SlurmCommandError as error:
        if classify.is_submit_in_doubt(str(error)) or classify.is_not_set_up(str(error)):
            raise
        return error
    return None
