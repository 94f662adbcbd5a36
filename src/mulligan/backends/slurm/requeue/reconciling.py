"""Bringing Slurm's queue into line with what the ledger wants of each job.

| In the ledger        | In Slurm it should be                                                                  |
|----------------------|----------------------------------------------------------------------------------------|
| queued, running      | On its way to a run of the attempt's size, or in that run                              |
| waiting, held        | Held, so that it neither runs nor ends                                                 |
| blocked              | Left as it is                                                                          |
| failed               | Held if another job needs it, so that `mulligan retry` can finish both. Otherwise over |
| cancelled, succeeded | Over                                                                                   |
"""

import time
from collections import defaultdict

from mulligan.backends.base import Blocked, Notice, Queued
from mulligan.backends.slurm import classify
from mulligan.backends.slurm.commands import SlurmCommandError
from mulligan.backends.slurm.requeue.dependants import Dependants, DependencyMemory, Obstacle, Outlook
from mulligan.backends.slurm.requeue.edits import changes_for
from mulligan.backends.slurm.requeue.poll import Poll
from mulligan.backends.slurm.requeue.queue import QueuedJob
from mulligan.backends.slurm.requeue.resubmit import Resubmission, can_resubmit
from mulligan.backends.slurm.requeue.runs import CANCELLED
from mulligan.backends.slurm.requeue.tasks import FollowedTask, Journal, Task
from mulligan.model.evidence import Cause, Evidence, Verdict
from mulligan.model.states import FINAL, JobState


def stop_attempts(poll: Poll) -> None:
    """Withdraw or cancel the attempts that the engine has asked to stop. This needs nothing from the ledger."""
    for followed, job in poll.jobs.items():
        if not (followed.handle and (followed.is_cancelled or followed.is_withdrawn)):
            continue
        followed.is_withdrawn = False
        if followed.is_cancelled and job and not job.report.is_final:
            poll.expects_news = True
            if job.report.restarts > followed.task.run or not job.is_completing:
                poll.edits.cancel.append(followed.task.id)
        elif followed in poll.traceless or (job and _awaits_its_run(followed.task, job)):
            poll.withdraw(followed)


class Reconciler:
    """A Reconciler works out what one poll should ask of Slurm, and then asks it."""

    def __init__(self, poll: Poll, memory: DependencyMemory) -> None:
        if poll.cluster.has_accounting:
            memory.recall_dependants_of((followed.task for followed in poll.jobs), poll.queue)
        self._poll = poll
        self._edits = poll.edits
        self._memory = memory
        self._dependants = Dependants(poll.queue, poll.jobs, memory)
        self._releasing: list[FollowedTask] = []
        self._to_resubmit: defaultdict[str | None, list[FollowedTask]] = defaultdict(list)  # By their submission.

    def plan(self) -> None:
        """Gather the edits, and end the attempts that can never start."""
        for job_id, dependency in self._dependants.repairs.items():
            self._edits.update(job_id, [f"Dependency={dependency}"])
        for followed, job in self._poll.jobs.items():
            if followed.handle:
                self._advance(followed, job)
            elif followed.state in (JobState.WAITING, JobState.HELD, JobState.BLOCKED):
                self._keep_back(followed, job)
            elif followed.state in FINAL and job:
                self._finish(followed, job)

    def take_in(self, refusals: dict[str, str], journal: Journal) -> None:
        """Note which edits Slurm has made, and submit the jobs that could not be requeued."""
        for job_id in refusals.keys() & self._dependants.repairs.keys():
            if self._memory.note_refusal(job_id):
                text = f"Slurm would not let the dependency of job {job_id} be repaired: {refusals[job_id]}"
                self._poll.updates.append(Notice(text))
        for followed in self._releasing:
            refusal = refusals.get(followed.task.id)
            job = self._poll.jobs[followed]
            if refusal and followed.task.has_started and job and job.is_held:
                self._poll.refuse(followed, classify.refusal_verdict(refusal, self._poll.cluster.partitions))
            elif refusal:  # It has started meanwhile, or may not have what its siblings needed. It runs as it is.
                followed.task.request = None
            else:
                followed.task.let_go()
        not_requeued = refusals.keys() & self._edits.requeue
        for followed in self._poll.jobs:
            task = followed.task
            task.cannot_requeue |= task.id in not_requeued
            task.is_over |= followed.has_given_up or (followed.state is JobState.SUCCEEDED and task.key is None)
            task.is_exposed &= not (followed.has_given_up or followed.has_succeeded)
        for group in self._to_resubmit.values():
            self._resubmit(group, journal)

    # Jobs with a live attempt.

    def _advance(self, followed: FollowedTask, job: QueuedJob | None) -> None:
        """Take the next step towards an attempt's run."""
        task = followed.task
        is_unstarted = _awaits_its_run(task, job) if job else followed in self._poll.traceless or task.resubmission
        if followed.is_cancelled or not is_unstarted:
            return
        if obstacle := self._dependants.obstacle_of(job):
            self._give_way(followed, obstacle)
        elif verdict := self._reason_not_to_run(followed, job):
            self._poll.refuse(followed, verdict)
        elif job is None or (job.report.is_final and not _may_requeue(task, job)):
            self._replace(followed, job)
        elif job.is_pending:
            self._release(followed, job)
        else:
            self._take_back(task, job)

    def _give_way(self, followed: FollowedTask, obstacle: Obstacle) -> None:
        """End the attempt of a job whose dependency cannot be met. The job is left in Slurm as it is."""
        if obstacle.outlook is Outlook.BLOCKED:
            self._poll.withdraw(followed)
            self._poll.updates.append(Blocked(followed.task.name, obstacle.reason))
        elif obstacle.outlook is Outlook.NEEDLESS:
            followed.task.is_needless = True
            now = time.time()
            self._poll.end(followed, Evidence(exit_code=0, started=now, ended=now, remark=obstacle.reason))
        else:
            self._poll.refuse(followed, Verdict(Cause.CONFIG, obstacle.reason, "Correct or remove its --dependency."))

    def _reason_not_to_run(self, followed: FollowedTask, job: QueuedJob | None) -> Verdict | None:
        """Return why a job must not be run again unless somebody asks for that."""
        task = followed.task
        if task.is_over or task.resubmission:
            return None
        # Only a cancel takes a job out of the queue that has not ended there.
        was_cancelled = job.was_cancelled_by_hand if job else not task.is_exposed
        if was_cancelled:
            return CANCELLED
        if dependant := self._dependants.who_has_acted(followed):
            text = f"job {dependant} has already acted on its failure, so it is left as it is"
            return Verdict(Cause.CONFIG, text, "`mulligan retry` runs it all the same.")
        return None

    def _replace(self, followed: FollowedTask, job: QueuedJob | None) -> None:
        """Have a job submitted again that cannot be requeued, or else say why its attempt cannot start."""
        task = followed.task
        if can_resubmit(task, self._poll.submission_of(task)):
            self._to_resubmit[task.first.submission].append(followed)
        else:
            problem = "will not requeue" if job else "has forgotten"
            text = f"Slurm {problem} job {task.id}, and alone had its environment"
            self._poll.refuse(followed, Verdict(Cause.CONFIG, text, "Submit it again, with whatever depends on it."))

    def _release(self, followed: FollowedTask, job: QueuedJob) -> None:
        """Give a waiting job its attempt's size and let it go, once its dependants are safe. Then report its wait."""
        task = followed.task
        poll = self._poll
        assert followed.handle
        if self._dependants.is_repairing_for(followed) or self._memory.may_lack_dependants_of(task):
            poll.expects_news = True
            return
        if submission := poll.submission_of(task):
            submission.permit(task.id, task.run)
        changes = changes_for(task.request, task, job, poll.details, poll.cluster) if task.request else []
        if changes:
            task.was_changed = True
            self._edits.update(task.id, changes)
        if task.is_held and job.is_held and job.report.reason != "JobHeldAdmin":
            self._edits.release.append(job)
        elif not changes and task.was_changed and (verdict := classify.stuck_verdict(job.report)):
            poll.refuse(followed, verdict)
            return
        elif followed.last_report != (queued := Queued(followed.handle.key, task.id, job.report.reason)):
            followed.last_report = queued
            poll.updates.append(queued)
        self._releasing.append(followed)

    def _resubmit(self, group: list[FollowedTask], journal: Journal) -> None:
        tasks = [followed.task for followed in group]
        submission = self._poll.submission_of(tasks[0])
        assert submission
        resubmission = Resubmission(submission, tasks)
        for task in tasks:
            task.resubmission = resubmission.wrapper
        journal.save(tasks)
        self._poll.expects_news = True
        try:
            resubmission.submit()
        except SlurmCommandError as error:
            if classify.is_submit_in_doubt(str(error)) or classify.submit_limit_name(str(error)):
                raise
            for followed in group:
                followed.task.resubmission = None
                self._poll.refuse(followed, classify.refusal_verdict(str(error), self._poll.cluster.partitions))

    # Jobs without one.

    def _keep_back(self, followed: FollowedTask, job: QueuedJob | None) -> None:
        """See that a job which may run later neither runs nor ends now, and tell the engine whether it is blocked."""
        task = followed.task
        obstacle = self._dependants.obstacle_of(job)
        reason = obstacle.reason if obstacle and obstacle.outlook is Outlook.BLOCKED else None
        is_blocked = followed.state is JobState.BLOCKED
        if followed.state is not JobState.HELD and reason != (followed.note if is_blocked else None):
            self._poll.updates.append(Blocked(task.name, reason))
        if is_blocked or reason or not (job and task.was_launched and _awaits_its_run(task, job)):
            return
        if job.is_pending:
            self._hold(task, job)
        elif not job.report.is_final or (_may_requeue(task, job) and not self._reason_not_to_run(followed, job)):
            self._take_back(task, job)

    def _finish(self, followed: FollowedTask, job: QueuedJob) -> None:
        """Let a job end in Slurm that has ended in the ledger, unless it has failed and another job needs it."""
        task = followed.task
        is_needed = followed.state is JobState.FAILED and self._dependants.is_needed(followed)
        has_just_given_up = followed.state is JobState.FAILED and not task.is_over
        # A job that somebody has released by hand since it gave up is theirs.
        is_ours = (task.is_held and job.is_held) or (has_just_given_up and (task.has_started or task.was_changed))
        if job.is_completing:
            self._poll.expects_news = True
        elif job.report.is_final:
            if is_needed and _may_requeue(task, job) and job.report.state != "CANCELLED":
                self._take_back(task, job)
        elif followed.state is not JobState.FAILED:
            if not task.is_needless and (is_ours or not task.is_over):
                self._edits.cancel.append(task.id)
        elif job.is_running:
            self._tell_wrapper(task, job, "hold" if is_needed else "end")
        elif is_ours and is_needed:
            self._hold(task, job)
        elif is_ours:
            self._edits.cancel.append(task.id)

    # Keeping a job in the queue.

    def _hold(self, task: Task, job: QueuedJob) -> None:
        if not job.is_held:
            task.is_held = True
            self._edits.hold.append(task.id)

    def _take_back(self, task: Task, job: QueuedJob) -> None:
        """Have a job whose run is over put back in the queue, held."""
        self._poll.expects_news = True
        if job.report.is_final:
            task.is_held = True
            task.run = max(task.run, job.report.restarts + 1)
            self._edits.requeue.append(task.id)
        elif job.is_running:
            self._tell_wrapper(task, job, "hold")

    def _tell_wrapper(self, task: Task, job: QueuedJob, decision: str) -> None:
        if submission := self._poll.submission_of(task):
            self._poll.expects_news |= submission.answer(task.id, job.report.restarts, decision)


def _awaits_its_run(task: Task, job: QueuedJob) -> bool:
    """Return whether the run that comes next for a task has yet to start."""
    restarts = job.report.restarts
    return restarts < task.run or (restarts == task.run and (job.is_pending or job.was_killed))


def _may_requeue(task: Task, job: QueuedJob) -> bool:
    return job.may_requeue and not task.cannot_requeue
