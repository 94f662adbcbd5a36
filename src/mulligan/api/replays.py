"""Answering a program that asks again for finished jobs one by one, without loading the whole run for each."""

import time
from contextlib import suppress
from math import inf

from mulligan.api.job_requests import Submission
from mulligan.engine.client import RunClient
from mulligan.engine.digests import command_digest
from mulligan.ledger.records import JobRecord
from mulligan.model.errors import InputError
from mulligan.model.states import JobState

_MAX_DELAY = 2.0


class Replays:
    """Replays recognises a success that is certainly current, and puts it back in the plan later, with many others.

    Only a load of the run can say whether a job is stale. But one that watches no file and has the same command can be
    stale only through its software, which its stamps stand for. So one load answers for all the jobs that are alike.
    """

    def __init__(self, client: RunClient) -> None:
        self._client = client
        self._checking: dict[str, tuple[object, int]] = {}  # By name: the kind of a job, and its count of attempts.
        self._current_kinds: set[object] = set()
        self._deferred: dict[str, Submission] = {}
        self._due = inf

    def is_current(self, submission: Submission, record: JobRecord) -> bool:
        """Return whether a job's success is known to stand. If so, `put_back` deals with it from here on."""
        job = submission.job
        spec = job.spec
        watches_others = job.needs or job.after_any or spec.programs or spec.sources or spec.outputs or spec.staging
        is_same = record.state is JobState.SUCCEEDED and not record.stale and record.digest == command_digest(job)
        if watches_others or not is_same:
            return False
        kind = record.stamps, repr([step.pool.name for step in spec.ladder]), repr(spec.settings)
        if kind not in self._current_kinds:
            self._checking[job.name] = kind, record.attempts
            return False
        self._deferred[job.name] = submission
        self._due = min(self._due, time.monotonic() + _MAX_DELAY)
        return True

    def on_job_finished(self, record: JobRecord) -> None:
        """Learn from a job that a load has checked."""
        kind, attempts = self._checking.pop(record.name, (None, None))
        if attempts == record.attempts and record.state is JobState.SUCCEEDED and not record.stale:
            self._current_kinds.add(kind)

    def put_back(self, only_if_due: bool = False) -> None:
        """Put the jobs that have been answered for back in the plan."""
        if not self._deferred or (only_if_due and time.monotonic() < self._due):
            return
        with self._client.store.transaction(), suppress(InputError):  # The run may just have been cancelled.
            for submission in self._deferred.values():
                self._client.put_job(submission.job, submission.keys)
        self._deferred.clear()
        self._due = inf
