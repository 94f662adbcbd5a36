"""Finding the jobs that `mulligan sbatch` has submitted. It leaves only a token, which their scripts' paths contain."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from math import inf

from msgspec.structs import replace

from mulligan.adoption.intake import Intake
from mulligan.adoption.jobs import FoundJob
from mulligan.backends.slurm.commands import SlurmCommandError
from mulligan.backends.slurm.requeue.queue import QueuedJob, ask_queue
from mulligan.backends.slurm.requeue.schema import SubmittedJob
from mulligan.model.resources import DAY, MINUTE
from mulligan.sbatch.submissions import FIRST_CALL, Request, Submission, all_submissions, new_submissions

_MAX_SUBMIT_TIME = 10 * MINUTE  # sbatch gives up on a full queue after two.
_MAX_ENVIRONMENT_AGE = 7 * DAY
_CLOCK_SKEW = 60
_MIN_INTERVAL = 0.5
_AGE_PER_SECOND_OF_INTERVAL = 10


class Inbox:
    """An Inbox moves new submissions into a run. Any number of processes may do so at once."""

    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self._last_look = -inf

    @property
    def is_empty(self) -> bool:
        return not new_submissions(self._intake.state_directory)

    def take_in_if_due(self) -> None:
        """Take in what is there, but ask ever less often about a submission whose sbatch has yet to answer."""
        since_last_look = time.monotonic() - self._last_look
        if since_last_look > _MIN_INTERVAL:
            waiting = new_submissions(self._intake.state_directory)
            ages = (0 if _has_returned(submission) else _age(submission.inbox_entry) for submission in waiting)
            if since_last_look > min(ages, default=inf) / _AGE_PER_SECOND_OF_INTERVAL:
                self.take_in()

    def take_in(self) -> None:
        """Add the jobs of every new submission to the run, with one squeue. Raise SlurmCommandError if that fails."""
        self._last_look = time.monotonic()
        submissions = new_submissions(self._intake.state_directory)
        # This is read before the queue is, so that a job cannot arrive between the two.
        is_settled = {each: _has_returned(each) or _age(each.inbox_entry) > _MAX_SUBMIT_TIME for each in submissions}
        by_wrapper = defaultdict(list)
        for queued in ask_queue().values():
            by_wrapper[queued.wrapper].append(queued)
        found = {each: list(_jobs_of(each, by_wrapper[f"{each.token}/{FIRST_CALL}"])) for each in submissions}
        self._intake.add([job for jobs in found.values() for job in jobs])
        for submission, jobs in found.items():
            if jobs:
                with suppress(FileNotFoundError):
                    os.unlink(submission.inbox_entry)
            elif is_settled[submission] and os.path.exists(submission.inbox_entry):
                submission.delete()


def take_in_submissions(state_directory: str, say: Callable[[str], None]) -> None:
    """Add the new submissions to their run now, for a command that cannot wait for the controller to do so."""
    try:
        with Intake(state_directory) as intake:
            Inbox(intake).take_in()
    except SlurmCommandError as error:
        say(f"The latest submissions are left out, since Slurm does not answer: {error.last_line}")


def expire_submissions(state_directory: str) -> None:
    """Delete the submissions whose jobs gave up over a week ago, so that their environments are not kept for ever."""
    for submission in all_submissions(state_directory):
        if _age(submission.path("status")) > _MAX_ENVIRONMENT_AGE:
            submission.delete()


def _jobs_of(submission: Submission, queued: Sequence[QueuedJob]) -> Iterator[FoundJob]:
    """Yield a submission's jobs: those in the queue, and those that have run and that Slurm has already forgotten."""
    request = submission.request()
    if request is None:
        return
    from_the_start = {"restarts": 0, "since": int(request.created) - _CLOCK_SKEW, "submission": submission.token}
    for job in queued:
        found = FoundJob.in_queue(job, request.own_options).with_job(**from_the_start)
        yield replace(found, script=request.name if request.origin else "")
    for job_id in sorted({job_id for job_id, _ in submission.recorded_runs()} - {job.report.id for job in queued}):
        yield _forgotten_job(submission, request, job_id).with_job(**from_the_start)


def _forgotten_job(submission: Submission, request: Request, job_id: str) -> FoundJob:
    name = submission.record(job_id, 0).get("name", request.name)
    job = SubmittedJob(job_id, since=0, fallback=request.own_options.get("fallback"))
    return FoundJob(job, name, request.name if request.origin else "", request.own_options, request.may_requeue)


def _has_returned(submission: Submission) -> bool:
    with suppress(FileNotFoundError):
        return os.path.getsize(submission.inbox_entry) > 0
    return False


def _age(path: str) -> float:
    """Return the seconds since a file was written, or 0 if it is not there."""
    with suppress(FileNotFoundError):
        return time.time() - os.path.getmtime(path)
    return 0
