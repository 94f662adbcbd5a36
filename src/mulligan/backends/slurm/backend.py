"""The engine's side of the Slurm backend, and the schedule on which its thread talks to Slurm."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import inf
from typing import Any, ClassVar

from msgspec.structs import replace

from mulligan import debug
from mulligan.backends.base import (
    Backend,
    BackendContext,
    Ended,
    Explanation,
    Handle,
    Launch,
    Notice,
    Update,
    Withdrawn,
)
from mulligan.backends.files import make_directory
from mulligan.backends.slurm import classify, images
from mulligan.backends.slurm.arrays import task_id
from mulligan.backends.slurm.batches import LiveAttempts, SlurmAttempt, load_unsent_keys, save_unsent_keys
from mulligan.backends.slurm.cluster import ClusterCache, ClusterInfo
from mulligan.backends.slurm.commands import SlurmCommandError
from mulligan.backends.slurm.request import preview_request
from mulligan.backends.slurm.schedule import RECOVERY_NOTICE, PollSchedule, outage_notice
from mulligan.backends.slurm.schema import CAPABILITIES, merge_settings, pool_settings
from mulligan.backends.slurm.submitter import Submitter
from mulligan.backends.slurm.tracker import QueueTracker
from mulligan.backends.worker import PollResult, Worker
from mulligan.model.errors import StateError
from mulligan.model.evidence import Cause, Evidence, Verdict
from mulligan.model.pools import BackendCapabilities, Pool
from mulligan.model.resources import MIB, NO_RESOURCES, Resources
from mulligan.private_files import replacing

_MAX_LIVE_ATTEMPTS = 5000  # Half of what a cluster takes by default, from all its users.
_MAX_NODE_STATES_AGE = 5.0


class SlurmBackend(Backend):
    """Runs attempts as Slurm jobs. Every Slurm command runs on a worker thread, so none can stall the engine."""

    capabilities: ClassVar[BackendCapabilities] = CAPABILITIES

    def __init__(self, context: BackendContext) -> None:
        if "\\" in context.directory:
            raise StateError("Slurm cannot write to a path with a backslash in it. Choose another with --state.")
        super().__init__(context)
        self._live_count = 0  # Only the engine's thread uses it.
        self._cluster = ClusterCache()
        self._cached_cluster: ClusterInfo | None = None  # The reading that the limits below are from.
        self._limits_cache: dict[object, tuple[Resources, object]] = {}
        self._unreported_outage: Notice | None = None
        self._worker = Worker(self._poll)
        self._attempts = LiveAttempts(context, self._worker.report)
        self._submitter = Submitter(self._attempts, context.directory)
        self._tracker = QueueTracker(self._attempts)
        self._schedule = PollSchedule(self._attempts.by_key)
        self._worker.call_soon(lambda: None)  # Wake the thread, so that it reads the cluster's limits at once.

    def limits(self, pool: Pool, settings: Mapping[str, Any]) -> Resources:
        cluster = self._cluster.wait_for_first()
        if cluster is not self._cached_cluster:
            self._cached_cluster = cluster
            self._limits_cache = {}
        cache = self._limits_cache
        key = (id(pool), id(settings) if settings else 0)
        if key not in cache:
            limits = cluster.limits(merge_settings(pool, settings)) if cluster else NO_RESOURCES
            cache[key] = (limits, (pool, settings))  # They are kept, so that no other object gets their ids.
        return cache[key][0]

    def reserve(self, key: str, resources: Resources) -> bool:
        if self._live_count >= _MAX_LIVE_ATTEMPTS:
            return False
        self._live_count += 1
        return True

    def submit(self, launches: Sequence[Launch]) -> None:
        self._worker.call_soon(lambda: self._add_launches(launches))

    def adopt(self, handles: Sequence[Handle]) -> None:
        self._live_count += len(handles)
        self._worker.call_soon(lambda: self._add_adopted(handles))

    def withdraw(self, keys: Sequence[str]) -> None:
        self._worker.call_soon(lambda: self._stop(keys, even_if_started=False))

    def cancel(self, keys: Sequence[str]) -> None:
        self._worker.call_soon(lambda: self._stop(keys, even_if_started=True))

    def updates(self) -> list[Update]:
        try:
            updates = self._worker.take_updates()
        except OSError as error:
            raise StateError(f"Cannot use {error.filename or self.context.directory}: {error.strerror}.") from None
        self._live_count -= len([update for update in updates if isinstance(update, Ended | Withdrawn)])
        return updates

    def wakeup(self) -> tuple[int | None, float | None]:
        return self._worker.wakeup_fd, None

    def is_busy(self) -> bool:
        return self._worker.is_busy()

    def close(self) -> None:
        """Stop the worker, and tidy the backend's directory if the worker left nothing half done or unreported."""
        if not self._worker.stop():
            return
        unsent_keys = [key for key, attempt in self._attempts.by_key.items() if attempt.is_unsent]
        save_unsent_keys(self.context.directory, unsent_keys)
        if self._tracker.active_batches is not None:
            self._retire_batches(self._tracker.active_batches)

    def abandon(self) -> None:
        self._worker.stop()

    @classmethod
    def in_image(cls, launch: Launch, state_directory: str, folders: Sequence[str], outputs: Sequence[str]) -> Launch:
        return images.in_image(launch, state_directory, folders, outputs)

    @classmethod
    def preview(cls, launch: Launch) -> Mapping[str, Any]:
        return preview_request(launch)

    @classmethod
    def explain(cls, backend_id: str, log: str | None = None) -> Explanation:
        from mulligan.backends.slurm.explain import explain_job  # A run never needs it.

        return explain_job(backend_id, log)

    def _retire_batches(self, active_names: set[str]) -> None:
        """Retire each batch that has no live attempt, is not in Slurm's queue, and is no live attempt's parent."""
        live_batches = {attempt.batch for attempt in self._attempts.by_key.values() if attempt.batch}
        parent_ids = {batch_id for batch in live_batches for batch_id in batch.reads}
        for batch in self._attempts.batches.values():
            if batch not in live_batches and batch.name not in active_names and batch.id not in parent_ids:
                with suppress(OSError):
                    batch.retire()

    # The rest of this class runs on the worker's thread.

    def _add_launches(self, launches: Sequence[Launch]) -> None:
        """Hand new attempts to the submitter."""
        for launch in launches:
            debug.hide(launch.env)
            attempt = SlurmAttempt(launch.handle, task_id=task_id(launch), is_unsent=True)
            self._track(attempt)
            has_stdin = self.context.stdin is not None
            self._submitter.add(attempt, replace(launch, stdin_file=self._share_stdin()) if has_stdin else launch)

    def _add_adopted(self, handles: Sequence[Handle]) -> None:
        """Find an earlier controller's attempts in the saved batches. One that is in none was never submitted."""
        batches = self._attempts.batches.values()
        positions = {member.key: (batch, index) for batch in batches for index, member in batch.members.items()}
        unsent_keys = load_unsent_keys(self.context.directory)
        for handle in handles:
            batch, index = positions.get(handle.key, (None, 0))
            attempt = SlurmAttempt(handle, batch, index, is_unsent=handle.key in unsent_keys)
            self._track(attempt)
            if batch is None and not self._attempts.withdraw(attempt):  # It has started all the same.
                lost = Verdict(Cause.NODE, "the record of its submission was deleted")
                self._attempts.end(attempt, Evidence(verdict=lost, started=time.time()))
        self._schedule.poll_now()

    def _track(self, attempt: SlurmAttempt) -> None:
        """Add an attempt to the live ones, and respect its pool's `poll_interval` from now on."""
        self._attempts.by_key[attempt.handle.key] = attempt
        self._schedule.raise_min_interval(pool_settings(attempt.handle.pool).poll_interval)

    def _stop(self, keys: Sequence[str], even_if_started: bool) -> None:
        """Withdraw these attempts, or mark as cancelled those that have started. The next poll runs scancel."""
        for key in keys:
            attempt = self._attempts.by_key.get(key)
            if attempt and not self._attempts.withdraw(attempt) and even_if_started:
                attempt.is_cancelled = True
        self._schedule.poll_now()

    def _share_stdin(self) -> str | None:
        """Return the path of a copy of standard input that the nodes can read, or None if it is a terminal."""
        stdin = self.context.stdin
        if stdin is None or stdin.offset is None:
            return None
        path = os.path.join(self.context.directory, "stdin")
        if not os.path.exists(path):
            make_directory(self.context.directory, self.context.directory)
            with replacing(path) as copy:
                while chunk := os.pread(stdin.fd, MIB, stdin.offset + copy.tell()):
                    copy.write(chunk)
        return path

    def _poll(self) -> PollResult:
        """Poll Slurm and submit what is waiting, unless a command has just failed, and return when to do so next."""
        if not self._schedule.is_backing_off():
            try:
                self._poll_and_submit()
            except SlurmCommandError as error:
                self._on_command_error(error)
            self._cluster.stop_waiting()
        if self._unreported_outage and self._attempts.by_key:  # It can be met before there is any attempt.
            self._attempts.add_update(self._unreported_outage)
            self._unreported_outage = None
        self._attempts.flush()
        has_work = self._attempts.by_key or self._tracker.expects_news or self._schedule.is_backing_off()
        next_poll_in = self._schedule.seconds_until_due() if has_work else inf
        return PollResult(next_poll_in, has_pending_work=self._schedule.has_urgent_poll())

    def _poll_and_submit(self) -> None:
        """Poll the queue if that is due, and submit what is waiting. Raise SlurmCommandError if Slurm is down."""
        needs_node_states = self._submitter.needs_node_states()
        cluster = self._cluster.current(_MAX_NODE_STATES_AGE) if needs_node_states else self._cluster.current()
        if self._schedule.is_poll_due():
            finished_before = self._attempts.finished_count
            self._tracker.poll(cluster.has_accounting)
            self._schedule.on_poll(
                has_news=self._attempts.finished_count > finished_before,
                expects_news=self._tracker.expects_news,
                is_queue_empty=not self._tracker.active_batches,
            )
        if self._submitter.submit_waiting(cluster):
            self._schedule.on_submit()
        has_recovered = self._schedule.on_success()
        if has_recovered and not self._unreported_outage:
            self._attempts.add_update(Notice(RECOVERY_NOTICE))
        self._unreported_outage = None

    def _on_command_error(self, error: SlurmCommandError) -> None:
        """Treat a failed command as an outage. But if this host has no Slurm, fail what has not been submitted."""
        self._tracker.expects_news = False
        if classify.is_not_set_up(str(error)):
            unsubmitted = [attempt for attempt in self._attempts.by_key.values() if attempt.batch is None]
            for attempt in unsubmitted:
                self._attempts.withdraw(attempt, classify.not_set_up_verdict(error.last_line))
            if not self._attempts.by_key:
                return
        is_new_outage = self._schedule.on_failure()
        if is_new_outage:
            self._unreported_outage = Notice(outage_notice(error))
