"""The local backend: it sends attempts to a supervisor, and turns what the supervisors record into updates.

A run can have several supervisors: the one that this controller is connected to, and those that earlier controllers
left, which may be dead, on another host, or of another release. All of their journals are read.
"""

import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import replace

from mulligan.backends.base import (
    Backend,
    BackendContext,
    Ended,
    Grown,
    Handle,
    Launch,
    Queued,
    Started,
    Update,
    Withdrawn,
)
from mulligan.backends.files import claim_never_started
from mulligan.backends.local import machine
from mulligan.backends.local.classify import evidence_of, evidence_without_record
from mulligan.backends.local.client import SupervisorClient, build_request, grace_period, preview_request
from mulligan.backends.local.schema import CAPABILITIES
from mulligan.backends.local.supervisor import GPU_VARIABLE
from mulligan.backends.local.supervisor.resources import Share
from mulligan.backends.local.supervisor.trees import ProcessSnapshot
from mulligan.containers import remove_container
from mulligan.model.errors import StateError
from mulligan.model.evidence import Cause, Evidence, Verdict
from mulligan.model.pools import BackendCapabilities, Pool
from mulligan.model.resources import Resources

_ANSWER_TIMEOUT = 5.0  # How long a supervisor may take to act on a cancel, or a killed process to go.
_REMOTE_JOURNAL_LAG = 120.0  # NFS may show another host's claim long before its journal.
_POLL_INTERVAL_WITHOUT_SOCKET = 0.05
_POLL_INTERVAL_WHILE_CANCELLING = 0.5

# While the supervisor works through a queue of brief jobs, its news is collected in batches. See `wakeup`.
_MIN_QUEUED_TO_BATCH = 8
_BATCH_DELAY_PER_QUEUED = 0.0003
_MAX_QUIET_TO_BATCH = 0.1


class _TrackedAttempt(Struct):
    """A _TrackedAttempt is what the backend knows of an attempt that has not had its last update."""

    handle: Handle
    supervisor: SupervisorClient | None = None  # The one that has it or was sent it, if that is known.
    last_event: str | None = None  # In that supervisor's journal.
    started: float | None = None
    pid: int | None = None
    cgroup: str | None = None
    container_removal: Sequence[str] = ()
    cancelled_at: float | None = None  # On the monotonic clock, as is the next.
    suspected_lost_at: float | None = None

    def awaits_answer(self) -> bool:
        """Return whether news of the attempt is expected in a moment, such as that it has started."""
        if self.suspected_lost_at:
            return time.monotonic() - self.suspected_lost_at < _ANSWER_TIMEOUT
        is_reachable = self.supervisor is None or self.supervisor.is_on_this_host
        return self.last_event in (None, "accepted") and is_reachable

    def has_outlasted_cancel(self, now: float) -> bool:
        """Return whether its supervisor on this host should have ended it by now, and so must be stuck."""
        if not (self.cancelled_at and self.supervisor and self.supervisor.is_on_this_host):
            return False
        return now - self.cancelled_at > grace_period(self.handle, self.container_removal) + _ANSWER_TIMEOUT


class LocalBackend(Backend):
    """The LocalBackend runs attempts on the controller's own machine."""

    capabilities: ClassVar[BackendCapabilities] = CAPABILITIES

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        self._run_directory = os.path.dirname(context.directory)
        self._root = _project_root(self._run_directory)
        self._reservations = machine.Reservations(context.slots, context.unattended)
        self._supervisors = SupervisorClient.find_all(context.directory)
        self._connected: SupervisorClient | None = None  # The one that gets this controller's launches.
        self._attempts: dict[str, _TrackedAttempt] = {}  # By key.
        self._unreported: list[Update] = []  # For the next call of `updates`.
        self._last_end_at = 0.0

    def limits(self, pool: Pool, settings: Mapping[str, Any]) -> Resources:
        return self._reservations.limits

    def will_grow_memory(self, pool: Pool, settings: Mapping[str, Any]) -> bool:
        """Return True, unless a second supervisor is at work. Neither knows what the other has promised."""
        return not self._has_other_supervisor_here()

    def reserve(self, key: str, resources: Resources) -> bool:
        share = self._reservations.share_for(resources)
        if not self._reservations.fits(share):
            if not self._reservations.may_queue_another() or self._has_other_supervisor_here():
                return False
            self._reservations.queued.add(key)
        self._reservations.take(key, share)
        return True

    def submit(self, launches: Sequence[Launch]) -> None:
        """Send the attempts to the supervisor, starting one if need be. One that asks for too many GPUs fails here."""
        self._require_root()
        supervisor = self._reconnect() or self._start_supervisor()
        requests = []
        for launch in launches:
            key = launch.handle.key
            self._attempts[key] = _TrackedAttempt(launch.handle, supervisor)
            need = self._share_of(launch.handle)
            devices = self._gpus_allowed_for(launch) if need.gpus else []
            if need.gpus <= len(devices):
                requests.append(build_request(launch, need, devices, self._run_directory, self._root))
            else:
                text = f"it asks for gpus: {need.gpus}, and can use only {len(devices)} here"
                verdict = Verdict(Cause.CONFIG, text, f"Ask for fewer, or correct {GPU_VARIABLE}.")
                self._finish(Ended(key, Evidence(verdict=verdict)))
        supervisor.launch(requests)

    def adopt(self, handles: Sequence[Handle]) -> None:
        for handle in handles:
            self._attempts[handle.key] = _TrackedAttempt(handle)
            self._reservations.take(handle.key, self._share_of(handle))
        if self.context.is_read_only:  # The journals say all, and a greeting would change the supervisor's capacity.
            return
        self._reconnect()
        if not self.context.unattended:
            # This controller will stay to choose what runs next, so it takes back the supervisor's queue.
            self.withdraw([handle.key for handle in handles])

    def withdraw(self, keys: Sequence[str]) -> None:
        self._read_journals()  # First, since a started attempt's claim may have been deleted along with the logs.
        withdrawn = [key for key in keys if key in self._attempts and self._try_to_withdraw(self._attempts[key])]
        if withdrawn and self._connected:
            self._connected.cancel(withdrawn)  # Otherwise it would stay for those that are queued for a GPU.

    def cancel(self, keys: Sequence[str]) -> None:
        self.withdraw(keys)
        keys_by_supervisor: defaultdict[SupervisorClient, list[str]] = defaultdict(list)
        for key in self._attempts.keys() & keys:
            attempt = self._attempts[key]
            attempt.cancelled_at = attempt.cancelled_at or time.monotonic()
            if attempt.supervisor:  # If not, it is told when its start is read.
                keys_by_supervisor[attempt.supervisor].append(key)
        for supervisor, its_keys in keys_by_supervisor.items():
            supervisor.cancel(its_keys)

    def stops_on_interrupt(self, key: str) -> bool:
        attempt = self._attempts.get(key)
        return not (attempt and attempt.supervisor) or attempt.supervisor.is_on_this_host

    def updates(self) -> list[Update]:
        """Read the journals, and settle the attempts of which no supervisor will ever report."""
        # Liveness comes first, so that whatever a supervisor wrote before it died is sure to be read.
        dead = [supervisor for supervisor in self._supervisors if not supervisor.is_alive()]
        self._forget_lost_connection()
        self._read_journals()
        if not self._are_all_with_connected():
            self._reconcile_orphans(dead)
        now = time.monotonic()
        stuck = [attempt for attempt in self._attempts.values() if attempt.has_outlasted_cancel(now)]
        if stuck:
            self._fail_lost(stuck, Verdict(Cause.CANCELLED, "killed, since its supervisor did not answer"))
        updates = self._unreported
        self._unreported = []
        return updates

    def wakeup(self) -> tuple[int | None, float | None]:
        """Return the supervisor's socket, and a timeout if any news could come by another way.

        While brief jobs are ending and many more are queued, the socket is left out and a short timer is used. Many
        ends then share one transaction of the ledger.
        """
        connection = self._connected.connection if self._connected else None
        fd = connection.fileno() if connection else None
        if self._unreported:
            return fd, 0
        queued = len(self._reservations.queued)
        if queued >= _MIN_QUEUED_TO_BATCH and time.monotonic() - self._last_end_at < _MAX_QUIET_TO_BATCH:
            return None, queued * _BATCH_DELAY_PER_QUEUED
        if not self._are_all_with_connected():
            return fd, _POLL_INTERVAL_WITHOUT_SOCKET
        if any(attempt.cancelled_at for attempt in self._attempts.values()):
            return fd, _POLL_INTERVAL_WHILE_CANCELLING
        return fd, None

    def is_busy(self) -> bool:
        return bool(self._unreported) or any(attempt.awaits_answer() for attempt in self._attempts.values())

    def close(self) -> None:
        """Let idle supervisors exit, and remove the directories of dead ones whose journals are no longer needed."""
        in_use = {attempt.supervisor for attempt in self._attempts.values()}
        # An attempt whose supervisor is unknown may yet turn up in any journal.
        may_remove = not self._unreported and None not in in_use
        for supervisor in self._supervisors:
            if supervisor not in in_use:
                supervisor.dismiss()
                if may_remove and not supervisor.is_alive():
                    supervisor.remove_directory()
        self.abandon()

    def abandon(self) -> None:
        for supervisor in self._supervisors:
            supervisor.close()

    @classmethod
    def preview(cls, launch: Launch) -> Mapping[str, Any]:
        return preview_request(launch)

    # The machine.

    def _share_of(self, handle: Handle) -> Share:
        return Share() if handle.is_hook else self._reservations.share_for(handle.resources)

    def _gpus_allowed_for(self, launch: Launch) -> list[str]:
        """List the GPUs from which the attempt's are chosen. A job that names its own keeps to those."""
        if GPU_VARIABLE in launch.env:
            return machine.parse_gpu_list(launch.env[GPU_VARIABLE])
        return self._usable_gpus

    @cached_property
    def _usable_gpus(self) -> list[str]:
        return machine.usable_gpus()

    # The connection.

    def _reconnect(self) -> SupervisorClient | None:
        """Return the connected supervisor. If there is none, first try those that earlier controllers left."""
        for supervisor in self._supervisors:
            if self._connected is None and supervisor.connect():
                self._greet(supervisor)
        return self._connected

    def _start_supervisor(self) -> SupervisorClient:
        supervisor = SupervisorClient.start(self.context.directory, self._root)
        self._supervisors.append(supervisor)
        self._greet(supervisor)
        return supervisor

    def _greet(self, supervisor: SupervisorClient) -> None:
        self._connected = supervisor
        supervisor.greet(self._reservations.total, self.context.stdin)

    def _forget_lost_connection(self) -> None:
        """Note that the connected supervisor has gone, if it has. Raise StateError if it never got going."""
        supervisor = self._connected
        if supervisor and not supervisor.connection:
            self._connected = None
            error = "" if supervisor.has_reported else supervisor.startup_error()
            if error:
                raise StateError(f"The supervisor of local jobs could not start: {error}")

    def _are_all_with_connected(self) -> bool:
        """Return whether the connected supervisor has every attempt, so that all news is announced on its socket."""
        return all(attempt.supervisor and attempt.supervisor is self._connected for attempt in self._attempts.values())

    def _has_other_supervisor_here(self) -> bool:
        """Return whether another supervisor of the run is at work on this machine.

        A queue in the connected one would then be started with no regard for the other's attempts.
        """
        others = (supervisor for supervisor in self._supervisors if supervisor is not self._connected)
        return any(supervisor.is_on_this_host and supervisor.is_alive() for supervisor in others)

    def _require_root(self) -> None:
        """Raise StateError if the project has gone, since a claim or a new supervisor would make its old path again."""
        if not os.path.isdir(self._root):
            raise StateError(
                f"{self._root} was moved or deleted. If it was moved, run the same command in the new place."
            )

    # The journals.

    def _read_journals(self) -> None:
        for supervisor in self._supervisors:
            for record in supervisor.read_records():
                attempt = self._attempts.get(record["key"])
                if attempt:
                    self._apply_record(attempt, supervisor, record)

    def _apply_record(self, attempt: _TrackedAttempt, supervisor: SupervisorClient, record: dict[str, Any]) -> None:
        """Take in one record of a journal, and add the update that it calls for, if any.

        `accepted` calls for none. Nor does `held`, by which a supervisor of an older protocol says that an attempt
        waits for its parents. That supervisor later starts it or refuses it, like any other.
        """
        key = attempt.handle.key
        attempt.supervisor = supervisor
        attempt.last_event = record["event"]
        match record["event"]:
            case "queued":
                self._reservations.queued.add(key)
                if attempt.handle.resources.gpus:
                    self._unreported.append(Queued(key, reason="waiting for its turn on a GPU"))
            case "started":
                attempt.started = record["at"]
                attempt.pid = record["pid"]
                attempt.cgroup = record["cgroup"]
                attempt.container_removal = record.get("container_removal", ())
                self._reservations.queued.discard(key)
                if attempt.cancelled_at:
                    supervisor.cancel([key])
                self._unreported.append(Started(key, record["at"], supervisor.host, str(attempt.pid)))
            case "grown":
                self._apply_growth(attempt, Grown(key, record["at"], record.get("memory"), record.get("time")))
            case "ended":
                evidence = evidence_of(record, attempt.handle, supervisor.host, attempt.started)
                self._last_end_at = time.monotonic()
                if evidence.succeeded:
                    self._reservations.record_success(record["at"] - (attempt.started or 0))
                else:
                    self._reservations.end_lookahead()
                    self._remove_container(attempt)
                self._finish(Ended(key, evidence))
            case "refused":
                self._reservations.end_lookahead()
                self._finish(Withdrawn(key))

    def _apply_growth(self, attempt: _TrackedAttempt, grown: Grown) -> None:
        """Count an attempt at its new size, which its evidence will also give as its limits."""
        size = attempt.handle.resources.at_least(Resources(memory=grown.memory, time=grown.time))
        attempt.handle = replace(attempt.handle, resources=size)
        self._reservations.resize(grown.key, size.memory or 0)
        self._unreported.append(grown)

    def _finish(self, update: Ended | Withdrawn) -> None:
        """Add an attempt's last update, and forget the attempt."""
        del self._attempts[update.key]
        self._reservations.release(update.key)
        self._unreported.append(update)

    # Attempts that no supervisor will report.

    def _try_to_withdraw(self, attempt: _TrackedAttempt) -> bool:
        """Claim an attempt so that it never starts, and finish it as withdrawn. Return False if it is too late.

        A claim proves nothing about an attempt that was seen to start, since its log may have been deleted since.
        """
        if attempt.started is not None or attempt.handle.backend_id is not None:
            return False
        if not self._claim(attempt.handle.log):
            return False
        self._finish(Withdrawn(attempt.handle.key))
        return True

    def _claim(self, log: str) -> bool:
        """Claim an attempt's log before a supervisor can, or if read-only, only see whether that would work."""
        if self.context.is_read_only:
            return not os.path.isfile(log)
        self._require_root()
        return claim_never_started(log)

    def _reconcile_orphans(self, dead: list[SupervisorClient]) -> None:
        """Settle the attempts whose supervisor is dead, on another host or unknown, as far as their fate is certain."""
        now = time.monotonic()
        lost = []
        for attempt in list(self._attempts.values()):
            supervisor = attempt.supervisor
            if supervisor and attempt.last_event and supervisor not in dead:
                is_overdue = attempt.cancelled_at and now - attempt.cancelled_at > _ANSWER_TIMEOUT
                if is_overdue and not supervisor.is_on_this_host:
                    self._end_with(attempt, Verdict(Cause.CANCELLED, f"{supervisor.host} did not answer the cancel"))
                continue
            is_just_sent = supervisor is not None and supervisor is self._connected
            if is_just_sent or self._try_to_withdraw(attempt):
                continue
            if attempt.last_event or self._is_in_no_journal(attempt, now):
                lost.append(attempt)
        if lost:
            self._fail_lost(lost, Verdict(Cause.NODE, "its supervisor or machine died before it ended"))

    def _is_in_no_journal(self, attempt: _TrackedAttempt, now: float) -> bool:
        """Return whether it is certain that an attempt which a supervisor has claimed is in none of the journals.

        A supervisor writes its record before its claim. So that is certain only once every journal has been read after
        the claim was seen. The first call looks for new journals, and a later one answers.
        """
        if attempt.suspected_lost_at is None:
            attempt.suspected_lost_at = now
            self._supervisors = SupervisorClient.find_all(self.context.directory, self._supervisors)
            return False
        are_all_here = all(supervisor.is_on_this_host for supervisor in self._supervisors)
        return are_all_here or now - attempt.suspected_lost_at > _REMOTE_JOURNAL_LAG

    def _fail_lost(self, attempts: list[_TrackedAttempt], verdict: Verdict) -> None:
        """Kill what is left of these attempts, and end each with this verdict once a call finds nothing of it."""
        snapshot = ProcessSnapshot()
        for attempt in attempts:
            traces = attempt.handle.key, attempt.pid, attempt.started, attempt.cgroup
            if self.context.is_read_only:
                if not snapshot.left_of(*traces):
                    self._end_with(attempt, verdict)
            elif snapshot.kill_attempt(*traces):
                attempt.suspected_lost_at = attempt.suspected_lost_at or time.monotonic()
            else:
                self._remove_container(attempt)
                self._end_with(attempt, verdict)

    def _remove_container(self, attempt: _TrackedAttempt) -> None:
        """Remove a failed attempt's container, since the process that should have may have been killed outright."""
        is_on_this_host = attempt.supervisor and attempt.supervisor.is_on_this_host
        if attempt.container_removal and is_on_this_host and not self.context.is_read_only:
            remove_container(attempt.container_removal)

    def _end_with(self, attempt: _TrackedAttempt, verdict: Verdict) -> None:
        """End an attempt that has no `ended` record, with this verdict."""
        host = attempt.supervisor.host if attempt.supervisor else None
        self._finish(Ended(attempt.handle.key, evidence_without_record(verdict, attempt.handle, host, attempt.started)))


def _project_root(run_directory: str) -> str:
    """Return the directory that holds the state directory. What is deleted below it is made again, but it never is."""
    runs_directory = os.path.dirname(run_directory)
    if os.path.basename(runs_directory) != "runs":  # The backend is being used without a ledger.
        return run_directory
    return os.path.dirname(os.path.dirname(runs_directory))
