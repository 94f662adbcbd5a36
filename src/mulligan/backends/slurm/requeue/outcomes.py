"""Deleting the submissions that are over, and leaving `sbatch --wait` the status of those that cannot move."""

from collections import defaultdict

from mulligan.backends.slurm.requeue.poll import Poll
from mulligan.backends.slurm.requeue.tasks import FollowedTask
from mulligan.model.states import LIVE, JobState

_DELETED = -1


class Outcomes:
    """Outcomes keeps each submission's files true to its jobs, and touches them only when that has changed."""

    def __init__(self) -> None:
        self._recorded: dict[str, int | None] = {}  # By the submission's token.

    def record(self, poll: Poll) -> None:
        groups = defaultdict(list)
        for followed in poll.jobs:
            groups[followed.task.first.submission].append(followed)
        for group in groups.values():
            submission = poll.submission_of(group[0].task)
            outcome = _outcome_of(group, poll)
            if submission is None or (submission.token, outcome) in self._recorded.items():
                continue
            self._recorded[submission.token] = outcome
            if outcome == _DELETED:
                submission.close()
            else:
                submission.set_status(outcome)


def _outcome_of(group: list[FollowedTask], poll: Poll) -> int | None:
    """Return the status of a submission's jobs, or _DELETED if none will be retried, or None while any can move."""
    jobs = [job for job in map(poll.jobs.get, group) if job and not job.report.is_final]
    states = {followed.state for followed in group}
    if not (all(job.is_pending for job in jobs) and states.isdisjoint({None, JobState.WAITING, *LIVE})):
        return None
    if states <= {JobState.SUCCEEDED, JobState.CANCELLED}:
        return _DELETED
    endings = (followed.task.ending for followed in group if followed.state is JobState.FAILED)
    return max([1, *(ending.evidence.exit_code or 1 for ending in endings if ending)])
