"""The promises that can be broken at an instant, checked at that instant. It also keeps each job's true history."""

import os
import sqlite3
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass

from faults.model.cluster import Execution
from faults.model.project import version_of
from faults.model.staleness import Change, Staleness

from mulligan.model.errors import BusyError
from mulligan.model.evidence import Cause

_LEASE = 60.0
_OVERSLEPT = 6.0
_LIVE = "SELECT name, key FROM attempts JOIN jobs ON jobs.id = job_id WHERE attempts.ended IS NULL"
_UNFINISHED = "SELECT key FROM attempts WHERE ended IS NULL UNION SELECT key FROM hooks WHERE ended IS NULL"


class BrokenPromiseError(AssertionError):
    def __init__(self, promise, detail):
        super().__init__(f"{promise}: {detail}")
        self.promise = promise


def require(condition, promise, detail):
    if not condition:
        raise BrokenPromiseError(promise, detail)


@dataclass
class Grant:
    """A committed `retry`."""

    is_forced: bool


@dataclass
class Cancel:
    version: int  # Of its command. A later edit revives the job.
    live: set  # The keys that had been committed, and so may yet start.


class Watch:
    def __init__(self, trial):
        self._trial, self._project, self._cluster = trial, trial.project, trial.cluster
        self.histories = defaultdict(list)  # By job: its executions that started, grants and cancels, in order.
        self.staleness = Staleness(trial.project, self.executions)
        self.hooks = []
        self.was_interrupted = False
        self.was_run_cancelled = False
        self.changed_at = -1  # The moment at which a person last changed a file.
        self._holder, self._generation, self._contenders = None, [], []
        self._connect, self._ledger = sqlite3.connect, None

    def close(self):
        if self._ledger:
            self._ledger.close()

    def is_unfinished(self):
        return not self._holder or bool(self._committed("SELECT 1 FROM runs WHERE state = 'running'"))

    def since(self, job, is_boundary):
        history = self.histories[job]
        return history[max((n + 1 for n, event in enumerate(history) if is_boundary(event)), default=0) :]

    def executions(self, job):
        return [event for event in self.histories[job] if isinstance(event, Execution)]

    def has_succeeded(self, job):
        events = self.since(job, lambda event: isinstance(event, Grant) and event.is_forced)
        executions = [event for event in events if isinstance(event, Execution)]
        return bool(executions) and executions[-1].has_succeeded

    def why_stale(self, job):
        """Say why a job's last execution is not what running it now would give, or return None."""
        return self.staleness.reason(self.executions(job)[-1], self._project.entry_of(job)["run"])

    def has_run_hook(self, kind, job, attempt=None):
        return any(
            (hook.launch.command, hook.launch.job) == (kind, job)
            and attempt in (None, hook.launch.env.get("MULLIGAN_ATTEMPT"))
            and hook.ended
            and hook.fate.cause not in (Cause.NODE, Cause.CANCELLED)
            for hook in self.hooks
        )

    def require_cleanup(self, execution):
        job, number = execution.launch.job, execution.launch.env["MULLIGAN_ATTEMPT"]
        if "cleanup" in self._project.entry_of(job) and not execution.has_succeeded:
            require(self.has_run_hook("cleanup", job, number), "hooks", f"no cleanup followed {execution}")

    def live_executions(self):
        """Return those that the ledger has as unfinished, by job. They may not have been submitted yet."""
        return {job: self._cluster[key] for job, key in self._committed(_LIVE)} if self._holder else {}

    def is_holder(self, process):
        return process is self._holder

    def note(self, change, jobs):
        moment = self._trial.moment()
        self.staleness.note(change, jobs, moment)
        if change is not Change.GRANT:
            self.changed_at = moment

    def granted(self, jobs, is_forced):
        self._trial.note("granted", jobs)
        self.note(Change.GRANT, jobs)
        for job in jobs:
            self.histories[job].append(Grant(is_forced))

    def cancelled(self, jobs, live, has_read_the_file, is_whole_run):
        self._trial.note("cancelled", jobs)
        self.was_run_cancelled |= is_whole_run
        for job in jobs:
            version = version_of(self._project.entry_of(job)["run"]) if has_read_the_file else 0
            self.histories[job].append(Cancel(version, live))

    @contextmanager
    def editing(self):
        """Note what an edit of the jobs file changes for each job."""
        project = self._project
        before = {job: (entry["run"], project.all_parents(job)) for job, entry in project.jobs.items()}
        yield
        self.changed_at = self._trial.moment()
        for job, entry in project.jobs.items():
            if job not in before:
                self.note(Change.NEW, [job])
            elif entry["run"] != before[job][0]:
                self.note(Change.COMMAND, [job])
            elif project.all_parents(job) != before[job][1]:
                self.note(Change.ROWS, [job])

    def interrupted(self):
        self.was_interrupted = True

    def submitting(self, execution, launch):
        require(execution.launch is None, "one submit", f"{launch.job} was submitted twice under one key")
        # A frozen controller's intent may have been withdrawn by its successor.
        is_known = execution.ended or execution.key in self._unfinished_keys()
        require(is_known, "intent first", f"{launch.job} was submitted before its intent was committed")

    def forgetting(self, keys):
        require(self._unfinished_keys().isdisjoint(keys), "recorded", "an end was acknowledged but not committed")

    def starting(self, execution):
        launch = execution.launch
        if launch.handle.is_hook:
            self.hooks.append(execution)
            return
        job, earlier = launch.job, self.executions(launch.job)
        require(all(it.ended for it in earlier), "once at a time", f"{execution} started beside an earlier attempt")
        self._require_order(execution)
        if earlier:
            execution.change = self.staleness.reason(earlier[-1], launch.command)
            execution.has_returned = self.staleness.has_returned(earlier[-1])
            self._require_no_needless_rerun(execution)
            self.require_cleanup(earlier[-1])
            is_reverted = version_of(launch.command) < version_of(earlier[-1].launch.command)
            require(not is_reverted, "edits", f"{execution} ran an older command than the attempt before it")
        self._require_no_cancel(execution)
        self._require_room(execution)
        self.histories[job].append(execution)

    def committing(self, process):
        if process.controller:
            require(process is self._holder, "one controller", f"{process} committed after {self._holder} took over")
        elif (generation := self._committed("SELECT created, generation FROM runs")) != self._generation:
            self._generation = generation
            self._took_the_lease(process)

    @contextmanager
    def taking_over(self):
        """Around a call that takes the lease, or is refused it."""
        scheduler, process = self._trial.scheduler, self._trial.process
        began, before = scheduler.now, self._holder
        arrivals, rivals = len(self._contenders), set(self._contenders) & set(scheduler.processes)
        self._contenders.append(process)
        try:
            yield
        except BusyError:
            require(rivals or len(self._contenders) > arrivals + 1, "takeover", f"{process} was refused by nobody")
            raise
        if not (rivals or process.was_stopped or len(self._contenders) > arrivals + 1):
            most = _LEASE + _OVERSLEPT if before and before.is_dead and before.host != process.host else 0.1
            require(scheduler.now - began <= most, "takeover", f"{process} waited {scheduler.now - began:.0f}s")

    def _took_the_lease(self, process):
        before, self._holder = self._holder, process
        self._trial.note(process, "holds the lease")
        if before and before.controller:
            self._trial.faults.struck["lease taken from the living"] += 1
            is_fair = before.host != process.host and (before.was_stopped or self._trial.clock_has_jumped)
            require(is_fair, "one controller", f"{process} took the lease from {before}, which was renewing it")

    def _require_no_needless_rerun(self, execution):
        job = execution.launch.job
        if self.has_succeeded(job):
            require(execution.change, "no rerun", f"{execution} started after its job had succeeded")
            require(self._project.reruns(job), "no rerun", f"{execution} started despite `retry: 0`")
            self._trial.faults.struck[f"rerun since {execution.change}"] += 1

    def _require_order(self, execution):
        """A parent that was made to run again after this was launched may already have started."""
        for parent in set(self._project.parents(execution.launch.job)) - self._project.added:
            earlier = [it for it in self.executions(parent) if it.decided_at <= execution.decided_at]
            is_overtaken = earlier != self.executions(parent)
            is_ready = (earlier and earlier[-1].has_succeeded) if is_overtaken else self.has_succeeded(parent)
            require(is_ready, "order", f"{execution} started before {parent} had succeeded")

    def _require_no_cancel(self, execution):
        version = version_of(execution.launch.command)
        for event in self.since(execution.launch.job, lambda event: isinstance(event, Grant)):
            if isinstance(event, Cancel) and not self._came_too_late(event, execution.launch.job):
                is_allowed = execution.key in event.live or version > event.version
                require(is_allowed, "cancel", f"{execution} was launched after its job was cancelled")

    def _came_too_late(self, cancel, job):
        """A job that succeeds in spite of a cancel is like any other success, and so can become stale."""
        return any(it.has_succeeded and it.key in cancel.live for it in self.executions(job))

    def _require_room(self, execution):
        pool = execution.launch.handle.pool
        others = sum(it.launch.handle.pool.name == pool.name for it in self._cluster.running)
        require(pool.max_running is None or others < pool.max_running, "max_running", f"{execution} is one too many")

    def _unfinished_keys(self):
        return {key for (key,) in self._committed(_UNFINISHED)}

    def _committed(self, sql):
        path = os.path.join(self._project.state, "ledger.sqlite")
        self._ledger = self._ledger or self._connect(path, check_same_thread=False)
        return self._ledger.execute(sql).fetchall()
