"""Running hooks: a job's `cleanup` and `on_give_up`, and the run's `notify`.

Each call of a hook is written to the ledger with the event that calls for it, and runs on the local backend until one
launch of it has been seen to end. So it runs at least once, whatever crashes. A job's own hooks run in order, and so do
the notifications. The messages that `notify` is given are public, so fields may be added to them, but never changed.
"""

import json
import os
from collections import deque
from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from mulligan.backends.base import AttemptUpdate, Ended, Handle, Launch, Withdrawn
from mulligan.engine import launch_builder
from mulligan.engine.graph import JobNode
from mulligan.engine.refusals import SavedNotify, save_notify
from mulligan.engine.secrets import safe_text
from mulligan.engine.state import LiveRun
from mulligan.ledger import documents
from mulligan.ledger.records import HookKind, HookRecord, JobRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.evidence import Evidence
from mulligan.model.jobs import Hook
from mulligan.model.pools import Pool
from mulligan.model.resources import Resources
from mulligan.model.states import JobState
from mulligan.model.text import mask_name, plural, printable
from mulligan.policy import outcomes

_LOCAL_POOL = Pool("local")
_MAX_RUNNING = 4
_OVERDUE_TIMEOUT = 30.0  # A hook that is not heard of this long after its time limit was on a host that is gone.


class _HookCall(Struct):
    """A _HookCall is one pending call of a hook."""

    record: HookRecord
    node: JobNode | None  # The job that waits for it.
    hook: Hook | None  # None if the plan no longer has it.
    overdue_at: float | None = None
    relaunches: int = 0


class Hooks:
    """Hooks queues the calls of a run's hooks, launches a few at a time, and holds each job until its own end."""

    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self._store = run.store
        self._queues: dict[int | None, deque[_HookCall]] = {}  # By job. The notifications are under None.
        self._idle_queues: deque[deque[_HookCall]] = deque()  # Those whose first call has yet to be launched.
        self._running: dict[str, _HookCall] = {}  # By key.
        if run.has_plan:
            save_notify(self._store, self._notify_to_save())
        pending = self._store.pending_hooks() if run.has_plan else []
        nodes = {node.record.id: node for node in run.graph.nodes} if pending else {}
        for record in pending:
            self._enqueue(record, nodes.get(record.job_id or 0))

    def __contains__(self, key: str) -> bool:
        """Return whether this is the key of a running hook, and so not of an attempt."""
        return key in self._running

    @property
    def is_idle(self) -> bool:
        return not self._queues

    def handles(self) -> Iterator[Handle]:
        """Return the handles of the hooks that have been launched, for a backend to adopt."""
        return map(self._handle_of, self._running.values())

    def add(self, kind: HookKind, node: JobNode, attempt_number: int | None) -> None:
        """Call a job's hook, if it has one.

        Without a plan that cannot be known, so it is left for a later controller.
        """
        if self._definition(kind, node) or not self._run.has_plan or _awaits_its_job(kind, node):
            self._add(HookRecord(0, self._store.id, node.record.id, attempt_number, kind), node)

    def notify(self, message: dict[str, Any]) -> None:
        """Call the run's `notify` hook, with this message as its input."""
        self._add(HookRecord(0, self._store.id, None, None, HookKind.NOTIFY, json.dumps(message)), None)

    def launch_due(self, now: float) -> None:
        """Launch the calls whose turn has come, and cancel those that are long overdue."""
        while self._idle_queues and len(self._running) < _MAX_RUNNING:
            call = self._idle_queues.popleft()[0]
            if _awaits_its_job(call.record.kind, call.node):
                self._dequeue(call)
                continue
            if call.hook is None:
                self._finish(call, now, failure=None)
                continue
            call.record.key = self._run.environment.new_key()
            call.overdue_at = None
            self._store.save_hook(call.record)
            self._running[call.record.key] = call
            self._run.backends.submit(self._launch_of(call, call.hook))
        for call in self._running.values():
            if call.overdue_at is None:
                call.overdue_at = now + (call.hook.time if call.hook else 0) + _OVERDUE_TIMEOUT
            if now > call.overdue_at:
                self._run.backends.cancel(self._handle_of(call))

    def handle(self, update: AttemptUpdate, now: float) -> None:
        """Apply a backend's update about a running hook. One that never started, or was lost, is launched again."""
        if not isinstance(update, Ended | Withdrawn):
            return
        call = self._running.pop(update.key)
        if isinstance(update, Ended):
            verdict = update.evidence.verdict
            if not outcomes.should_relaunch_hook(verdict.cause if verdict else None, call.relaunches):
                self._finish(call, now, _describe_failure(update.evidence))
                return
            call.relaunches += 1
        call.record.key = None
        self._store.save_hook(call.record)
        self._idle_queues.appendleft(self._queues[call.record.job_id])

    def _notify_to_save(self) -> SavedNotify | None:
        hook = self._run.plan.notify
        if hook is None:
            return None
        launch = launch_builder.notify_launch(self._run, hook, Handle("", _LOCAL_POOL, Resources(), ""), os.devnull)
        return SavedNotify(launch.command, dict(launch.env), hook.time)

    def _add(self, record: HookRecord, node: JobNode | None) -> None:
        self._store.add_hook(record)
        if self._run.has_plan:
            self._enqueue(record, node)

    def _enqueue(self, record: HookRecord, node: JobNode | None) -> None:
        """Put a call in its job's queue. One that an earlier controller launched goes first, and counts as running."""
        call = _HookCall(record, node, self._definition(record.kind, node))
        queue = self._queues.setdefault(record.job_id, deque())
        if record.key:
            queue.appendleft(call)
            self._running[record.key] = call
        else:
            queue.append(call)
            if len(queue) == 1:
                self._idle_queues.append(queue)
        if node:
            node.pending_hooks += 1

    def _finish(self, call: _HookCall, now: float, failure: str | None) -> None:
        """Record the end of a call, and report a failure."""
        record = call.record
        record.ended = now
        record.failure = failure
        self._store.save_hook(record)
        if failure:
            whose = f"{call.node.record.name}: its " if call.node else ""
            log = self._store.layout.hook_log(record)
            self._run.events.message(f"{whose}{record.kind} command failed ({failure}). See {log}")
        self._dequeue(call)

    def _dequeue(self, call: _HookCall) -> None:
        """Take a call out of its queue, and go on to its job's next hook, or to what follows from the job's state."""
        record = call.record
        if record.kind is HookKind.CLEANUP:
            self._release_outputs(call)
        queue = self._queues[record.job_id]
        queue.remove(call)
        if not queue:
            del self._queues[record.job_id]
        elif not queue[0].record.key:
            self._idle_queues.append(queue)
        if call.node:
            call.node.pending_hooks -= 1
            self._run.graph.propagate(call.node)

    def _release_outputs(self, cleanup: _HookCall) -> None:
        """Set aside what a failed attempt left, now that its cleanup has seen it, unless a later attempt has begun."""
        job = cleanup.node.record if cleanup.node else self._store.job_by_id(cleanup.record.job_id or 0)
        if job.attempts == cleanup.record.attempt:
            self._run.outputs.release(job, self._store.attempts(job, after=job.attempts - 1)[0])

    def _definition(self, kind: HookKind, node: JobNode | None) -> Hook | None:
        """Return the hook of this kind that the plan has now, for this job or for the run."""
        if kind is HookKind.NOTIFY:
            return self._run.plan.notify
        if node is None or node.is_removed:
            return None
        return node.job.spec.cleanup if kind is HookKind.CLEANUP else node.job.spec.on_give_up

    def _handle_of(self, call: _HookCall) -> Handle:
        limits = Resources(time=call.hook.time if call.hook else None)
        log = self._store.layout.hook_log(call.record)
        return Handle(call.record.key or "", _LOCAL_POOL, limits, log, is_hook=True)

    def _launch_of(self, call: _HookCall, hook: Hook) -> Launch:
        """Build a call's launch. For a notification, this writes the file that becomes its standard input."""
        record = call.record
        handle = self._handle_of(call)
        if call.node:
            attempt = self._store.attempts(call.node.record, after=record.attempt - 1)[0] if record.attempt else None
            return launch_builder.job_hook_launch(self._run, call.node, attempt, hook, handle)
        path = self._store.layout.hook_input(record)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "w") as message:
            message.write(f"{record.input}\n")
        return launch_builder.notify_launch(self._run, hook, handle, path)


def _awaits_its_job(kind: HookKind, node: JobNode | None) -> bool:
    """Return whether a call is a cleanup for a job that has left the plan, and so stays pending in case that returns.

    A glob's rows leave it for a while whenever their parent runs again.
    """
    return kind is HookKind.CLEANUP and (node is None or node.is_removed)


def _describe_failure(evidence: Evidence) -> str | None:
    if evidence.succeeded:
        return None
    return safe_text(evidence.verdict.text) if evidence.verdict else f"exit status {evidence.exit_code}"


_MAX_FAILURES_IN_TEXT = 5


def gave_up_message(store: RunStore, job: JobRecord) -> dict[str, Any]:
    """Return the message for a job that has given up."""
    attempts = store.attempts(job)
    failure = documents.failure_of(job, attempts)
    name = mask_name(job.name)
    text = f"{store.name}: {name} gave up after {plural(len(attempts), 'attempt')}. {_cause(failure)}"
    return {
        "event": "gave_up",
        "run": store.name,
        "job": name,
        "state": job.state,
        **{key: value for key, value in asdict(failure).items() if key != "jobs"},
        "attempts": documents.job_document(store, job, attempts)["attempts"],
        "text": printable(text),
    }


def held_message(store: RunStore, table: str, rows: int, reason: str | None) -> dict[str, Any]:
    """Return the message for a table whose rows are held, since it seems wholly broken."""
    text = printable(f"{store.name}: {plural(rows, 'row')} of {table} are held, since {reason}")
    return {"event": "held", "run": store.name, "state": JobState.HELD, "table": table, "rows": rows, "text": text}


def run_ended_message(store: RunStore) -> dict[str, Any]:
    """Return the message for a run that has ended, with its failures grouped."""
    run = documents.run_document(store)
    failures = documents.failure_groups(store)
    for failure in failures:
        failure.jobs = list(map(mask_name, failure.jobs))
    lines = [f"{store.name} {run['state']}: {documents.describe_counts(documents.count_states(store))}"]
    for failure in failures[:_MAX_FAILURES_IN_TEXT]:
        others = f" and {len(failure.jobs) - 1:,} more" if len(failure.jobs) > 1 else ""
        lines.append(f"{failure.jobs[0]}{others}. {_cause(failure)}")
    text = "\n".join(map(printable, lines))
    return {"event": "run_ended", **run, "failures": [asdict(failure) for failure in failures], "text": text}


def _cause(failure: documents.FailureGroup) -> str:
    return f"{failure.cause}: {failure.evidence}"
