"""The engine's side of the backend that requeues jobs, and the thread on which it talks to Slurm."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import inf
from typing import Any, ClassVar

from mulligan.backends.base import (
    BackendContext,
    Handle,
    JobKeeper,
    JobStatus,
    Launch,
    Notice,
    Update,
    Withdrawn,
)
from mulligan.backends.files import make_directory
from mulligan.backends.slurm.cluster import ClusterCache
from mulligan.backends.slurm.commands import SlurmCommandError
from mulligan.backends.slurm.requeue.dependants import DependencyMemory
from mulligan.backends.slurm.requeue.observing import observe
from mulligan.backends.slurm.requeue.outcomes import Outcomes
from mulligan.backends.slurm.requeue.poll import Poll, last_update
from mulligan.backends.slurm.requeue.reconciling import Reconciler, stop_attempts
from mulligan.backends.slurm.requeue.schema import CAPABILITIES, SubmittedJob
from mulligan.backends.slurm.requeue.tasks import FollowedTask, Journal, Request, Task
from mulligan.backends.slurm.schedule import RECOVERY_NOTICE, PollSchedule, outage_notice
from mulligan.backends.slurm.schema import SlurmSettings
from mulligan.backends.worker import PollResult, Worker
from mulligan.model.pools import BackendCapabilities, Pool
from mulligan.model.resources import NO_RESOURCES, Resources
from mulligan.model.states import LIVE, JobState
from mulligan.sbatch.options import FALLBACK_POOL
from mulligan.sbatch.submissions import news_file_of

_NEWS_INTERVAL = 0.25
_MIN_POLL_GAP = 0.25
_MAX_FOLLOW_UP_TIME = 15.0  # A job can be completing for hours.


class RequeueBackend(JobKeeper):
    """A RequeueBackend follows jobs that are already in Slurm's queue, and requeues them, on a worker thread."""

    capabilities: ClassVar[BackendCapabilities] = CAPABILITIES

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        # A backend's directory is STATE/runs/RUN/BACKEND.
        self._state_directory = os.path.normpath(os.path.join(context.directory, *[os.pardir] * 3))
        self._journal = Journal(context.directory, context.is_read_only)
        self._tasks = {task.name: FollowedTask(task) for task in self._journal.load()}
        self._memory: DependencyMemory | None = None  # Once the engine has given the jobs' states.
        self._outcomes = Outcomes()
        self._cluster = ClusterCache()
        self._limits_cache: dict[tuple[int, str | None], Resources] = {}
        self._schedule = PollSchedule(self._tasks)
        self._unsent: list[Update] = []  # They wait for the journal.
        self._news_size = 0
        self._last_poll_at = -inf
        self._last_news_at = time.monotonic()
        self._worker = Worker(self._poll)
        self._worker.call_soon(lambda: None)  # Wake the thread, so that it reads the cluster's limits at once.

    def limits(self, pool: Pool, settings: Mapping[str, Any]) -> Resources:
        """Return what the job's partition allows, but never less than it has, since Slurm has accepted that."""
        cluster = self._cluster.wait_for_first()
        partition = _partition_in(pool, SubmittedJob.of(settings))
        if cluster is None or partition is None:
            return NO_RESOURCES
        key = id(cluster), partition
        if key not in self._limits_cache:
            self._limits_cache[key] = cluster.limits(SlurmSettings(partition=partition))
        allowed = self._limits_cache[key]
        if pool.name == FALLBACK_POOL:
            return Resources(memory=allowed.memory, time=allowed.time)
        return Resources(
            memory=allowed.memory and max(allowed.memory, settings.get("memory", 0)),
            time=allowed.time and max(allowed.time, settings.get("time", 0)),
        )

    def submit(self, launches: Sequence[Launch]) -> None:
        self._worker.call_soon(lambda: self._add_launches(launches))

    def adopt(self, handles: Sequence[Handle]) -> None:
        self._worker.call_soon(lambda: self._add_adopted(handles))

    def withdraw(self, keys: Sequence[str]) -> None:
        self._worker.call_soon(lambda: self._stop(keys, even_if_started=False))

    def cancel(self, keys: Sequence[str]) -> None:
        self._worker.call_soon(lambda: self._stop(keys, even_if_started=True))

    def keep(self, jobs: Sequence[JobStatus]) -> None:
        self._worker.call_soon(lambda: self._take_states(jobs))

    def updates(self) -> list[Update]:
        return self._worker.take_updates()

    def wakeup(self) -> tuple[int | None, float | None]:
        return self._worker.wakeup_fd, None

    def is_busy(self) -> bool:
        return self._worker.is_busy()

    def close(self) -> None:
        self._worker.stop()

    def abandon(self) -> None:
        self._worker.stop()

    # The rest of this class runs on the worker's thread.

    def _followed(self, name: str, settings: Mapping[str, Any]) -> FollowedTask:
        if name not in self._tasks:
            job = SubmittedJob.of(settings)
            self._tasks[name] = FollowedTask(Task(name, job, job, job.restarts))
        return self._tasks[name]

    def _add_launches(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            followed = self._followed(launch.job, launch.settings)
            task = followed.task
            partition = _partition_in(launch.handle.pool, task.first) if task.first.fallback else None
            followed.handle = launch.handle
            task.key = launch.handle.key
            task.request = Request(launch.handle.resources, launch.avoid, partition)
            task.was_launched = True
            task.is_needless = False
        self._poll_soon()

    def _add_adopted(self, handles: Sequence[Handle]) -> None:
        """Find an earlier controller's attempts in the journal. For one that is not there, nothing was done."""
        live = {followed.task.key: followed for followed in self._tasks.values()}
        ended = {each.task.ending.key: each.task for each in self._tasks.values() if each.task.ending}
        for handle in handles:
            if handle.key in live:
                live[handle.key].handle = handle
            elif task := ended.get(handle.key):
                self._unsent.append(last_update(task, handle.log, task.submission_in(self._state_directory)))
            else:
                self._unsent.append(Withdrawn(handle.key))
        self._poll_soon()

    def _stop(self, keys: Sequence[str], even_if_started: bool) -> None:
        wanted = set(keys)
        for followed in self._tasks.values():
            if followed.task.key in wanted:
                followed.is_withdrawn = True
                followed.is_cancelled |= even_if_started
        self._poll_soon()

    def _take_states(self, jobs: Sequence[JobStatus]) -> None:
        if self._memory is None:
            make_directory(self.context.directory, self.context.directory)
            self._memory = DependencyMemory(self.context.directory)
        for job in jobs:
            followed = self._followed(job.name, job.settings)
            if followed.handle is None and job.state not in LIVE:
                followed.drop_attempt()  # The ledger has ended it alone, as in a copy of the state directory.
            if job.state is JobState.SUCCEEDED and followed.state in LIVE:
                self._schedule.follow_up()  # Only its submission is left to delete.
            elif followed.state is None or job.state not in LIVE:
                self._poll_soon()
            followed.state = job.state
            followed.note = job.note

    def _poll_soon(self) -> None:
        self._last_news_at = time.monotonic()
        self._schedule.poll_now()

    def _poll(self) -> PollResult:
        """Poll Slurm if that is due, and return when to look again."""
        self._listen_for_wrappers()
        is_too_soon = time.monotonic() - self._last_poll_at < _MIN_POLL_GAP
        previous_poll_at = self._last_poll_at
        if not (self._schedule.is_backing_off() or is_too_soon):
            try:
                self._poll_if_due()
            except SlurmCommandError as error:
                if self._schedule.on_failure():
                    self._unsent.append(Notice(outage_notice(error)))
            self._cluster.stop_waiting()
        if self._unsent or self._last_poll_at != previous_poll_at:
            self._save_and_report()
        next_poll_in = min(_NEWS_INTERVAL, self._schedule.seconds_until_due())
        return PollResult(_MIN_POLL_GAP / 2 if is_too_soon else next_poll_in, self._schedule.has_urgent_poll())

    def _listen_for_wrappers(self) -> None:
        """Poll soon if a wrapper has news. The file is opened, since NFS would answer `stat` from its cache."""
        with suppress(FileNotFoundError), open(news_file_of(self._state_directory), "rb") as news:
            size = os.fstat(news.fileno()).st_size
            if size != self._news_size:
                self._news_size = size
                self._poll_soon()

    def _poll_if_due(self) -> None:
        cluster = self._cluster.current()
        self._schedule.keep_ahead_of(cluster.min_job_age)
        if not self._schedule.is_poll_due():
            return
        poll = Poll(self._tasks.values(), self.context, self._state_directory, cluster)
        try:
            observe(poll)
            if not self.context.is_read_only:
                self._reconcile(poll)
        finally:
            self._unsent += poll.updates
        now = self._last_poll_at = time.monotonic()
        if poll.updates:
            self._last_news_at = now
        may_follow_up = now - self._last_news_at < _MAX_FOLLOW_UP_TIME
        self._schedule.on_poll(bool(poll.updates), poll.expects_news and may_follow_up, is_queue_empty=True)
        if self._schedule.on_success():
            self._unsent.append(Notice(RECOVERY_NOTICE))

    def _reconcile(self, poll: Poll) -> None:
        stop_attempts(poll)
        reconciler = self._memory and Reconciler(poll, self._memory)
        if reconciler:
            reconciler.plan()
            self._outcomes.record(poll)
        if poll.edits:
            self._save()
            poll.expects_news = True
        refusals = poll.edits.apply()
        if reconciler:
            reconciler.take_in(refusals, self._journal)

    def _save_and_report(self) -> None:
        """Give the engine the updates that there are, once the journal has what lies behind them."""
        self._save()
        if self._unsent:
            self._worker.report(*self._unsent)
            self._unsent = []

    def _save(self) -> None:
        self._journal.save(followed.task for followed in self._tasks.values())


def _partition_in(pool: Pool, job: SubmittedJob) -> str | None:
    return job.fallback if pool.name == FALLBACK_POOL else job.partition
