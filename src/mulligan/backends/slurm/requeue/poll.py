"""One look at Slurm's queue, and the updates that follow from it."""

from collections.abc import Collection

from msgspec.structs import replace

from mulligan.backends.base import BackendContext, Ended, Update, Withdrawn
from mulligan.backends.slurm.cluster import ClusterInfo
from mulligan.backends.slurm.requeue.edits import Edits
from mulligan.backends.slurm.requeue.logs import read_saved_logs
from mulligan.backends.slurm.requeue.queue import JobDetails, QueuedJob, ask_queue
from mulligan.backends.slurm.requeue.tasks import Ending, FollowedTask, Task
from mulligan.model.evidence import Evidence, Verdict
from mulligan.model.text import mask
from mulligan.sbatch.submissions import Submission


class Poll:
    """A Poll pairs each task with its job in the queue, and gathers the updates and the edits that follow."""

    def __init__(
        self, tasks: Collection[FollowedTask], context: BackendContext, state_directory: str, cluster: ClusterInfo
    ) -> None:
        """Ask Slurm about the user's jobs, or raise SlurmCommandError."""
        self.context = context
        self.cluster = cluster
        self.queue = ask_queue()
        self.details = JobDetails()
        self.edits = Edits()
        self.updates: list[Update] = []
        self.expects_news = False  # Something has been asked of Slurm or of a wrapper, and will soon show.
        self.traceless: set[FollowedTask] = set()  # Slurm has forgotten these, and their attempts never started.
        self._state_directory = state_directory
        self._find_resubmitted([followed.task for followed in tasks if followed.task.resubmission])
        self.jobs = {followed: self._job_of(followed.task) for followed in tasks}

    def submission_of(self, task: Task) -> Submission | None:
        return task.submission_in(self._state_directory)

    def end(self, followed: FollowedTask, evidence: Evidence) -> None:
        """End a task's live attempt."""
        assert followed.handle
        followed.task.ending = Ending(followed.handle.key, evidence)
        self.updates.append(last_update(followed.task, followed.handle.log, self.submission_of(followed.task)))
        followed.drop_attempt()

    def refuse(self, followed: FollowedTask, verdict: Verdict) -> None:
        """End a live attempt that will never start."""
        self.end(followed, Evidence(verdict=verdict))

    def withdraw(self, followed: FollowedTask) -> None:
        assert followed.handle
        self.updates.append(Withdrawn(followed.handle.key))
        followed.drop_attempt()

    def _job_of(self, task: Task) -> QueuedJob | None:
        """Return a task's job, unless Slurm has forgotten it, or has given its id to another."""
        job = self.queue.get(task.id)
        return job if job and job.paths_digest == task.current.paths else None

    def _find_resubmitted(self, tasks: Collection[Task]) -> None:
        """Give each task that was submitted again its new job, and cancel any second one."""
        waiting = {(task.resubmission, task.index): task for task in tasks}
        for job in self.queue.values() if waiting else ():
            task = waiting.get((job.wrapper, job.report.index))
            if task and task.resubmission and job.is_pending:
                task.move_to(replace(task.first, id=job.report.id, since=job.submitted, paths=job.paths_digest))
            elif task and job.is_pending:
                self.edits.cancel.append(job.report.id)


def last_update(task: Task, log: str, submission: Submission | None) -> Ended:
    """Return the update that tells the engine of a task's latest ending.

    The controller does not have the job's environment, and so could not mask its secrets.
    """
    assert task.ending
    evidence = task.ending.evidence
    if not evidence.succeeded:
        evidence = replace(evidence, log=mask(read_saved_logs(log), submission.environment() if submission else {}))
    return Ended(task.ending.key, evidence)
