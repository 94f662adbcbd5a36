"""Reading all that the report needs from the ledger."""

import time
from collections.abc import Iterator
from contextlib import suppress
from heapq import nsmallest

from msgspec import Struct

from mulligan.ledger.documents import FailureGroup, failure_groups
from mulligan.ledger.layout import Layout
from mulligan.ledger.lease import is_driven
from mulligan.ledger.records import AttemptRecord, HookRecord, JobRecord, RunRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.evidence import Refund
from mulligan.model.states import JobState
from mulligan.model.text import printable

_MAX_LOG_ENDS = 500  # Each has at most 2,000 characters.

JobHistory = tuple[JobRecord, list[AttemptRecord]]


class RunSnapshot(Struct):
    """A run at one instant. `commands` has, for some subcommands, the command line that acts on this run."""

    run: RunRecord
    taken_at: float
    has_controller: bool
    histories: list[JobHistory]
    failure_groups: list[FailureGroup]
    failed_hooks: list[HookRecord]
    commands: dict[str, str]
    log_ends: dict[tuple[int, int], str] = {}  # By the job's id and the attempt's number.

    def attempts(self) -> Iterator[AttemptRecord]:
        return (attempt for _, attempts in self.histories for attempt in attempts)

    def cost_so_far(self, attempt: AttemptRecord) -> float | None:
        """Return what an attempt has cost. The ledger has that only once it has ended."""
        pool = self.run.pools.get(attempt.pool)
        if attempt.started and not attempt.ended and pool and pool.price:
            return attempt.cost_until(pool.price, self.taken_at)
        return attempt.cost


def take_snapshot(store: RunStore) -> RunSnapshot:
    """Read a run in one short transaction, so that a live controller neither waits long nor changes it halfway."""
    with store.transaction(writes=False):
        run = store.run()
        verbs = ["logs", "status"] if run.source.is_from_program else ["logs", "retry", "status"]
        snapshot = RunSnapshot(
            run=run,
            # A job that was removed from the file still cost what it cost.
            histories=[(job, attempts) for job, attempts in store.jobs_with_attempts() if attempts or not job.removed],
            taken_at=time.time(),
            has_controller=is_driven(store, run),
            failure_groups=failure_groups(store),
            failed_hooks=store.failed_hooks(),
            commands={verb: printable(store.command(verb)) for verb in verbs},
        )
    snapshot.log_ends = _read_log_ends(store.layout, snapshot)
    return snapshot


def _read_log_ends(layout: Layout, snapshot: RunSnapshot) -> dict[tuple[int, int], str]:
    """Read the ends of failed attempts' logs, as many as a page should hold.

    The first job of each kind that gave up comes first, then the others that did, and each job's last failure first.
    """
    examples = {group.jobs[0] for group in snapshot.failure_groups}
    failures = [(job, attempt) for job, attempts in snapshot.histories for attempt in attempts if attempt.cause]

    def rank(failure: tuple[JobRecord, AttemptRecord]) -> tuple[bool, bool, int]:
        job, attempt = failure
        later_attempts = job.attempts - attempt.number
        return job.name not in examples or later_attempts > 0, job.state is not JobState.FAILED, later_attempts

    ends = {}
    for job, attempt in nsmallest(_MAX_LOG_ENDS, failures, key=rank):
        with suppress(OSError), open(layout.log_end(job, attempt), encoding="utf-8", errors="replace") as file:
            ends[job.id, attempt.number] = file.read()
    return ends


def seconds_run(attempt: AttemptRecord) -> float:
    """Return how long an attempt ran, or 0 if it never started or has not ended."""
    return max(0, attempt.ended - attempt.started) if attempt.started and attempt.ended else 0


def is_wasted(attempt: AttemptRecord) -> bool:
    """Return whether an attempt's work was lost, which it was if it failed without advancing its checkpoint."""
    return attempt.cause is not None and attempt.refund is not Refund.PROGRESS
