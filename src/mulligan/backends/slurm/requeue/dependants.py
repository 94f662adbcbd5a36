"""Watching the jobs that wait for ours, whoever submitted them: what they need, and what stands in their way."""

import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum, auto
from functools import cache, cached_property, partial
from math import inf

import msgspec
from msgspec import Struct

from mulligan.backends.slurm.commands import SlurmCommandError, sacct
from mulligan.backends.slurm.parsing import parse_indices
from mulligan.backends.slurm.requeue.dependencies import (
    Dependency,
    Parent,
    Standing,
    Term,
    repaired,
    with_lost_terms,
)
from mulligan.backends.slurm.requeue.queue import QueuedJob
from mulligan.backends.slurm.requeue.tasks import FollowedTask, Task
from mulligan.model.states import JobState
from mulligan.private_files import replacing

_DEPENDENCY_OPTION = re.compile(r" (?:-d ?|--dep[a-z]*[= ])(\S+)")
_ACCOUNTING_LAG = 8.0  # From a job's end until accounting has the dependants that it let go.
_CLOCK_SKEW = 5
_MAX_REFUSALS = 3  # One may only mean that the job had just started.
_SINGLETON = Term("singleton")
_HOW_IT_STOPPED = {JobState.FAILED: "failed", JobState.CANCELLED: "was cancelled", JobState.HELD: "is held"}

_parse = cache(Dependency.parse)


class Outlook(Enum):
    """An Outlook is what it means for a job that its dependency cannot be met."""

    BLOCKED = auto()  # It could be, after `mulligan retry`.
    NEEDLESS = auto()  # It was to follow a failure, and there was none.
    IMPOSSIBLE = auto()  # It waits for a job that is not ours, and that has failed.


class Obstacle(Struct, frozen=True):
    """An Obstacle says why a job cannot start."""

    outlook: Outlook
    reason: str


class DependencyMemory:
    """A DependencyMemory keeps what each dependant waited for, since Slurm forgets a term as soon as it is met."""

    def __init__(self, directory: str) -> None:
        self._path = os.path.join(directory, "dependencies.json")
        self.by_id: dict[str, str] = {}
        self._refusals = Counter[str]()
        self._recalled_at = -inf
        self._recalled: set[tuple[str, int]] = set()  # Each is a task's name and its next run.
        with suppress(FileNotFoundError, msgspec.DecodeError), open(self._path, "rb") as file:
            self.by_id = msgspec.json.decode(file.read())

    def replace(self, by_id: dict[str, str]) -> None:
        if by_id != self.by_id:
            self.by_id = by_id
            with replacing(self._path) as file:
                file.write(msgspec.json.encode(by_id))

    def note_refusal(self, job_id: str) -> bool:
        """Count a refusal to set a job's dependency, and return whether that is now given up."""
        self._refusals[job_id] += 1
        return not self.may_repair(job_id)

    def may_repair(self, job_id: str) -> bool:
        return self._refusals[job_id] < _MAX_REFUSALS

    def recall_dependants_of(self, tasks: Iterable[Task], queue: Collection[str]) -> None:
        """Ask accounting about each run that Slurm has seen fail, since a dependant may have come and gone unseen.

        Accounting lags, so a run that has only just ended is asked about again a little later.
        """
        now = time.time()
        exposed = [task for task in tasks if task.is_exposed and task.has_started]
        new = [task for task in exposed if (task.name, task.run) not in self._recalled]
        due = new + [task for task in exposed if self._recalled_at < _accounted_for_at(task) <= now]
        if due:
            self._recall(int(now) - min(task.first.since for task in due) + _CLOCK_SKEW, queue)
            self._recalled |= {(task.name, task.run) for task in new}
            self._recalled_at = now

    def may_lack_dependants_of(self, task: Task) -> bool:
        """Return whether accounting has been asked about a failure, but too soon to have had all that followed it."""
        return (
            task.is_exposed and (task.name, task.run) in self._recalled and self._recalled_at < _accounted_for_at(task)
        )

    def _recall(self, seconds: int, queue: Collection[str]) -> None:
        """Add the dependencies on the command lines of the recent jobs that have started, or are in the queue."""
        output = ""
        with suppress(SlurmCommandError):
            start = f"--starttime=now-{seconds}seconds"
            output = sacct(
                "-nXP", f"--user={os.getuid()}", start, "--endtime=now+60", "--format=JobID,Start,SubmitLine"
            )
        recalled: dict[str, str] = {}
        for job, tasks, started, submit_line in re.findall(r"(?m)^(\d+)(_\S+?)?\|(\w+)\|(.*)$", output):
            if option := _DEPENDENCY_OPTION.search(submit_line):
                job_ids = [f"{job}_{index}" for index in parse_indices(tasks)] or [job]
                recalled |= {job_id: option[1] for job_id in job_ids if started.isdigit() or job_id in queue}
        self.replace(recalled | self.by_id)


class Dependants:
    """Dependants is one poll's view of who waits for whom."""

    def __init__(
        self,
        queue: Mapping[str, QueuedJob],
        jobs: Mapping[FollowedTask, QueuedJob | None],
        memory: DependencyMemory,
    ) -> None:
        """Look at the queue. `jobs` has every one of our tasks, with its job if Slurm still knows that."""
        self._queue = queue
        self._jobs = jobs
        self._memory = memory
        self._ours = {job.report.id: followed for followed, job in jobs.items() if job}
        self._named = _tasks_by_target(jobs)
        self._parents = cache(self._find_parents)
        self._wholes: dict[str, Dependency] = {}  # By the dependant's id, with the terms that it has lost.
        for job_id in memory.by_id.keys() | {job_id for job_id, job in queue.items() if job.dependency}:
            earlier = _parse(memory.by_id.get(job_id, ""))
            whole = with_lost_terms(self._current(job_id), earlier, self._parents_for(job_id))
            if whole.terms:
                self._wholes[job_id] = whole
        on_ours = ((job_id, whole) for job_id, whole in self._wholes.items() if self._names_ours(whole))
        memory.replace({job_id: str(whole) for job_id, whole in on_ours})

    @cached_property
    def repairs(self) -> dict[str, Dependency]:
        """The dependency that each waiting job should be given, by its id, if that is not the one that it has."""
        found = {}
        for job_id, whole in self._wholes.items():
            if job_id in self._queue and self._queue[job_id].is_pending and self._memory.may_repair(job_id):
                current = self._current(job_id)
                dependency = repaired(current, whole, self._parents_for(job_id))
                if dependency is None and not current.failed and self._is_only_behind_parked(job_id):
                    others = tuple(term for term in current.terms if term != _SINGLETON)
                    dependency = Dependency(() if current.needs_only_one else others)
                if dependency is not None:
                    found[job_id] = dependency
        return found

    def is_needed(self, followed: FollowedTask) -> bool:
        """Return whether a job is waiting for this one to succeed."""
        return followed in self._needed

    def who_has_acted(self, followed: FollowedTask) -> str | None:
        """Return the id of a job that has started, or been cancelled for good, because this one's run has ended."""
        return next((job_id for job_id in self._exposed_to[followed] if self._has_acted(job_id)), None)

    def is_repairing_for(self, followed: FollowedTask) -> bool:
        """Return whether a dependency must be set again before this job may be released."""
        return followed.task.id in self.repairs or not self.repairs.keys().isdisjoint(self._exposed_to[followed])

    def obstacle_of(self, job: QueuedJob | None) -> Obstacle | None:
        """Return why a job can never start as things stand, or None if it may."""
        return self._obstacles.get(job.report.id) if job else None

    def _current(self, job_id: str) -> Dependency:
        job = self._queue.get(job_id)
        return _parse(job.dependency if job and (job.is_pending or job.was_killed) else "")

    def _names_ours(self, dependency: Dependency) -> bool:
        return any(term.target in self._named for term in dependency.terms)

    def _members(self, target: str) -> list[FollowedTask]:
        return self._named.get(target, [])

    def _parents_for(self, job_id: str) -> "partial[list[Parent]]":
        return partial(self._parents_in_term, job_id)

    def _parents_in_term(self, job_id: str, term: Term) -> list[Parent]:
        return self._parents(_target_for(job_id, term, self._named))

    def _find_parents(self, target: str) -> list[Parent]:
        parents = []
        for followed in self._members(target):
            task = followed.task
            job = self._jobs[followed]
            is_accepted = followed.has_succeeded and job is not None and job.report.state != "COMPLETED"
            has_moved = task.id != task.first.id and target not in (task.id, task.id.partition("_")[0])
            is_in_failed_array = task.has_failed_in_array and task.index is not None and "_" not in target
            is_misjudged = is_accepted or has_moved or is_in_failed_array
            parents.append(Parent(task.id, _standing(followed, job), is_misjudged, task.is_exposed))
        return parents

    def _edges(self, job_ids: Iterable[str]) -> Iterator[tuple[str, Term, str]]:
        """Yield each of these dependants with each of its terms and what that names."""
        for job_id in job_ids:
            for term in self._wholes[job_id].terms:
                yield job_id, term, _target_for(job_id, term, self._named)

    @cached_property
    def _needed(self) -> set[FollowedTask]:
        waiting = (job_id for job_id in self._wholes if self._is_waiting(job_id))
        targets = {target for _, term, target in self._edges(waiting) if term.needs_success}
        return {followed for target in targets for followed in self._members(target)}

    @cached_property
    def _exposed_to(self) -> defaultdict[FollowedTask, list[str]]:
        """The dependants of each job whose end Slurm has seen."""
        exposed = cache(lambda target: [followed for followed in self._members(target) if followed.task.is_exposed])
        found = defaultdict(list)
        for job_id, _, target in self._edges(sorted(self._wholes)):
            for followed in exposed(target):
                found[followed].append(job_id)
        return found

    def _is_waiting(self, job_id: str) -> bool:
        """Return whether a job is in the queue and has not started, or is one of ours that can be put back there."""
        job = self._queue.get(job_id)
        followed = self._ours.get(job_id)
        if job is None or (followed and followed.state is JobState.CANCELLED):
            return False
        return job.is_pending or bool(job.was_killed and job.may_requeue and followed)

    def _has_acted(self, job_id: str) -> bool:
        job = self._queue.get(job_id)
        was_cancelled_unstarted = job and job.was_cancelled_by_hand and not job.report.nodes
        return not (self._is_waiting(job_id) or was_cancelled_unstarted)

    def _is_only_behind_parked(self, job_id: str) -> bool:
        """Return whether a `singleton` waits only for jobs of its name that have given up."""
        if _SINGLETON not in self._current(job_id).terms:
            return False
        job = self._queue[job_id]
        namesakes = (other for other in self._queue.values() if other.report.name == job.report.name)
        ahead = [
            other
            for other in namesakes
            if other.is_running or (not other.report.is_final and int(other.report.job) < int(job.report.job))
        ]
        followed = [self._ours.get(other.report.id) for other in ahead]
        return bool(ahead) and all(each and _standing(each, self._jobs[each]) is Standing.PARKED for each in followed)

    @cached_property
    def _obstacles(self) -> dict[str, Obstacle]:
        """The obstacle of each job that has one, by its id. A job can depend only on those submitted before it."""
        obstacles: dict[str, Obstacle] = {}
        inherited: dict[str, Obstacle] = {}  # By each target that names a job with an obstacle.
        stopped = cache(self._find_stopped_member)
        for job_id in sorted(self._wholes.keys() - self.repairs.keys(), key=lambda each: int(each.partition("_")[0])):
            current = self._current(job_id)
            found = []
            for term in current.terms:
                target = _target_for(job_id, term, self._named)
                obstacle = stopped(target, term.needs_success) or self._passed_on(inherited.get(target), term, target)
                found.append(obstacle or (self._explain_failure(term, target) if term in current.failed else None))
            first = next(filter(None, found), None)
            if first and (all(found) or not current.needs_only_one):
                obstacles[job_id] = first
                inherited |= dict.fromkeys([job_id, job_id.partition("_")[0]], first)
        return obstacles

    def _passed_on(self, obstacle: Obstacle | None, term: Term, target: str) -> Obstacle | None:
        """Return what a job's obstacle means for a term on that job. One that waits for any end is still needed."""
        if obstacle is None or obstacle.outlook is Outlook.BLOCKED or term.needs_success:
            return obstacle
        if target in self._killed:
            return None
        return Obstacle(Outlook.BLOCKED, f"it waits for job {target}, which Slurm will never start")

    @cached_property
    def _killed(self) -> set[str]:
        """The ids of the jobs, tasks and arrays that Slurm has cancelled for their dependencies."""
        return {name for job in self._queue.values() if job.was_killed for name in (job.report.id, job.report.job)}

    def _find_stopped_member(self, target: str, is_for_success: bool) -> Obstacle | None:
        """Return the obstacle that one of our jobs is to a term, by having given up or being held."""
        for followed in self._members(target):
            job = self._jobs[followed]
            standing = _standing(followed, job)
            will_never_end = standing is Standing.QUEUED and job is not None and job.is_pending
            has_failed = is_for_success and standing in (Standing.PARKED, Standing.OVER)
            if followed.state in _HOW_IT_STOPPED and followed.task.key is None and (has_failed or will_never_end):
                how = _HOW_IT_STOPPED[followed.state]
                return Obstacle(Outlook.BLOCKED, f'it depends on "{followed.task.name}", which {how}')
        return None

    def _explain_failure(self, term: Term, target: str) -> Obstacle | None:
        """Return what it means that Slurm has failed a term, or None if that may yet be repaired."""
        members = self._members(target)
        if term.kind == "afternotok" and all(followed.has_succeeded for followed in members):
            return Obstacle(Outlook.NEEDLESS, f"it was not needed, since job {target} did not fail")
        if any(followed.task.is_needless for followed in members):
            return Obstacle(Outlook.NEEDLESS, f"it was not needed, since job {target} was not")
        if members:
            return None
        return Obstacle(Outlook.IMPOSSIBLE, f"Slurm would never start it, since job {target} did not succeed")


def _accounted_for_at(task: Task) -> float:
    """Return when accounting can be expected to show what followed a task's last end."""
    return ((task.ending and task.ending.evidence.ended) or 0) + _ACCOUNTING_LAG


def _tasks_by_target(jobs: Mapping[FollowedTask, QueuedJob | None]) -> dict[str, list[FollowedTask]]:
    """Return the tasks that each id stands for in a dependency. An array's stands for all of its tasks."""
    named = defaultdict(list)
    for followed, job in jobs.items():
        ids = {followed.task.first.id, followed.task.id, *([job.raw_id] if job else [])}
        for target in ids | {job_id.partition("_")[0] for job_id in ids}:
            named[target].append(followed)
    return dict(named)


def _target_for(job_id: str, term: Term, known: Collection[str]) -> str:
    """Return the id that a term names for this dependant. Under `aftercorr` that is the task with its own index."""
    corresponding = f"{term.target}_{job_id.partition('_')[2]}"
    return corresponding if term.kind == "aftercorr" and corresponding in known else term.target


def _standing(followed: FollowedTask, job: QueuedJob | None) -> Standing:
    if followed.has_succeeded:
        return Standing.SUCCEEDED
    is_in_queue = job is not None and not job.report.is_final
    if not is_in_queue:
        return Standing.OVER if followed.has_given_up or followed.task.is_needless else Standing.UNDECIDED
    is_parked = followed.has_given_up and followed.task.is_held and job is not None and not job.is_running
    return Standing.PARKED if is_parked else Standing.QUEUED
