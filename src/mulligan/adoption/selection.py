"""Choosing the jobs that `mulligan adopt` takes, and saying why it leaves any other."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from math import inf

from msgspec.structs import replace

from mulligan.adoption.intake import Intake
from mulligan.adoption.jobs import FoundJob
from mulligan.backends.slurm.batches import find_batch
from mulligan.backends.slurm.cluster import ClusterCache
from mulligan.backends.slurm.commands import SlurmCommandError, run_command
from mulligan.backends.slurm.parsing import ask_sacct
from mulligan.backends.slurm.requeue.queue import QueuedJob, ask_queue, read_script
from mulligan.backends.slurm.schedule import PollSchedule
from mulligan.model.errors import InputError
from mulligan.model.paths import is_within
from mulligan.sbatch.arguments import forbids_requeue, header_of
from mulligan.sbatch.options import read_options

# What shows, in a job's name, paths or script, that a tool submitted it which follows and retries its own jobs.
_ENGINES = {
    "Nextflow": r"\.command\.run\b|^# NEXTFLOW TASK",
    "Snakemake": r"^snakejob\.|--target-jobs\b",
    "Cromwell": r"^cromwell_|/cromwell-executions/",
    "miniwdl": r"/_miniwdl_inputs\b",
    "submitit": r"\bsubmitit\.core\._submit\b",
    "Dask": r"\bdistributed\.cli\.dask_worker\b",
    "Parsl": r"^parsl\.|\bprocess_worker_pool\b",
    "Toil": r"^toil_job_|\b_toil_worker\b",
    "HyperQueue": r"\bhq\S* worker start\b",
    "Galaxy": r"\bGALAXY_SLOTS\b",
    "AiiDA": r"\b_aiidasubmit\.sh\b",
    "Open OnDemand": r"/sys/dashboard/batch_connect/",
    "scrontab": r"^#SCRON\b|^# This job was submitted through scrontab",
}


class Selection:
    """A Selection adopts whole jobs and arrays. `options` are the caller's, and win over a script's own."""

    def __init__(self, intake: Intake, options: Mapping[str, str], say: Callable[[str], None]) -> None:
        self._intake = intake
        self._options = options
        self._say = say
        self._cluster = ClusterCache()
        self._left: set[tuple[str, int]] = set()  # The jobs that have been passed over, with their paths' digests.
        self._schedule = PollSchedule(())
        self._schedule.poll_now()

    def adopt_ids(self, job_ids: Sequence[str]) -> None:
        """Adopt these jobs, or raise InputError and adopt none. A task stands for its whole array."""
        for job_id in job_ids:
            if not re.fullmatch(r"[0-9]+(_[0-9]+)?", job_id):
                raise InputError(f'"{job_id}" is not a Slurm job id, such as 4411. To match names, use --name.')
        queue = ask_queue()
        by_job = _by_job(queue.values())
        arrays = {queued.raw_id: queued.report.job for queued in queue.values()}
        found: list[FoundJob] = []
        for job in dict.fromkeys(arrays.get(job_id, job_id.partition("_")[0]) for job_id in job_ids):
            if job not in by_job:
                raise InputError(
                    f"You have no job {job} that Slurm still remembers, so it cannot be run again as it was. "
                    f"To see why it ended: mulligan diagnose --slurm {job}"
                )
            try:
                found += self._describe(by_job[job])
            except _NotAdoptableError as error:
                raise InputError(f"Job {job} cannot be adopted, since {error}.") from None
        self._intake.add(found)

    def adopt_mine_if_due(self, directory: str, pattern: str | None) -> None:
        """Adopt the user's new jobs from under a directory, or else those whose names match a glob."""
        if not self._schedule.is_poll_due():
            return
        self._schedule.keep_ahead_of(self._cluster.current().min_job_age)
        by_job = _by_job(ask_queue().values())
        self._intake.refresh()
        found: list[FoundJob] = []
        for job, tasks in by_job.items():
            first = tasks[0]
            is_new = (job, first.paths_digest) not in self._left
            if pattern:
                is_wanted = fnmatchcase(first.report.name, pattern)
            else:
                is_wanted = is_within(os.path.realpath(first.workdir), directory)
            is_over = all(task.was_cancelled_by_hand for task in tasks)
            if is_new and is_wanted and not (is_over or self._intake.is_known(FoundJob.in_queue(first, {}).job)):
                found += self._describe_or_leave(job, tasks)
        self._intake.add(found)
        self._schedule.on_poll(has_news=bool(found), expects_news=False, is_queue_empty=False)

    def _describe_or_leave(self, job: str, tasks: Sequence[QueuedJob]) -> list[FoundJob]:
        try:
            return self._describe(tasks)
        except (_NotAdoptableError, InputError) as error:
            self._left.add((job, tasks[0].paths_digest))
            if tasks[0].is_plain_batch_job and not _is_mulligans(tasks[0]):
                self._say(f"Job {job} is left alone, since {str(error).removesuffix('.')}.")
            return []

    def _describe(self, tasks: Sequence[QueuedJob]) -> list[FoundJob]:
        """Describe a job or all the tasks of an array, and see that Slurm will requeue them."""
        first = tasks[0]
        if not first.is_plain_batch_job:
            raise _NotAdoptableError("it is interactive or heterogeneous")
        if _is_mulligans(first):
            raise _NotAdoptableError("mulligan submitted it, and already looks after it")
        script = read_script(first.report.job)
        for engine, sign in _ENGINES.items():
            if re.search(sign, f"{first.report.name}\n{first.report.paths}\n{script}", re.MULTILINE):
                raise _NotAdoptableError(f"{engine} submitted it, and would not expect it to run again")
        header = header_of(os.fsencode(script))
        options = read_options({}, header, f"the script of job {first.report.job}") | dict(self._options)
        found = [FoundJob.in_queue(task, options) for task in tasks]
        if not first.may_requeue and self._allow_requeue(first, header):
            found = [replace(job, may_requeue=not task.report.is_final) for job, task in zip(found, tasks, strict=True)]
        return found if first.report.index is None else [*found, *self._forgotten_tasks(tasks, found[0])]

    def _allow_requeue(self, job: QueuedJob, header: bytes) -> bool:
        """Let a job be requeued if only the site's default forbids that, and return whether it now may be."""
        if self._cluster.current().requeues_by_default or forbids_requeue((), header):
            return False
        with suppress(SlurmCommandError):  # It also complains if some of an array's tasks have ended.
            run_command("scontrol", "update", f"JobId={job.report.job}", "Requeue=1")
        return True

    def _forgotten_tasks(self, tasks: Sequence[QueuedJob], sibling: FoundJob) -> Iterator[FoundJob]:
        """Yield the tasks of an array that only accounting remembers. A dependant must not start without them."""
        cluster = self._cluster.current()
        submitted = min(task.submitted for task in tasks)
        if time.time() - submitted < cluster.min_job_age and not any(task.report.restarts for task in tasks):
            return
        if not cluster.has_accounting:
            raise _NotAdoptableError("Slurm may have forgotten how some of its tasks ended, and keeps no accounts")
        in_queue = {task.report.id for task in tasks}
        rows = (row for row in ask_sacct([tasks[0].report.job]) if row.paths == tasks[0].workdir)
        for row in {row.id: row for row in rows if row.id not in in_queue and row.index is not None}.values():
            yield sibling.with_job(id=row.id, since=min(row.started or inf, int(time.time())), paths=0, restarts=0)


class _NotAdoptableError(Exception):
    """A job cannot be adopted. The message completes "since"."""


def _by_job(jobs: Iterable[QueuedJob]) -> dict[str, list[QueuedJob]]:
    """Group the tasks of each array, in the order of submission."""
    by_job = defaultdict(list)
    for job in sorted(jobs, key=lambda job: (int(job.report.job), job.report.index or 0)):
        by_job[job.report.job].append(job)
    return dict(by_job)


def _is_mulligans(job: QueuedJob) -> bool:
    return job.wrapper is not None or find_batch(job.workdir) is not None
