"""Reading all that the report needs from the ledger."""

import time
from collections.abc import Iterator

from msgspec import Struct

from mulligan.ledger.documents import FailureGroup, failure_groups
from mulligan.ledger.lease import is_driven
from mulligan.ledger.records import AttemptRecord, HookRecord, JobRecord, RunRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.evidence import Refund
from mulligan.model.text import printable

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

    def attempts(self) -> Iterator[AttemptRecord]:
        return (attempt for _, attempts in self.histories for attempt in attempts)


def take_snapshot(store: RunStore) -> RunSnapshot:
    """Read a run in one short transaction, so that a live controller neither waits long nor changes it halfway."""
    with store.transaction(writes=False):
        run = store.run()
        verbs = ["logs", "status"] if run.source.is_from_program else ["logs", "retry", "status"]
        return RunSnapshot(
            run=run,
            # A job that was removed from the file still cost what it cost.
            histories=[(job, attempts) for job, attempts in store.jobs_with_attempts() if attempts or not job.removed],
            taken_at=time.time(),
            has_controller=is_driven(store, run),
            failure_groups=failure_groups(store),
            failed_hooks=store.failed_hooks(),
            commands={verb: printable(store.command(verb)) for verb in verbs},
        )


def seconds_run(attempt: AttemptRecord) -> float:
    """Return how long an attempt ran, or 0 if it never started or has not ended."""
    return max(0, attempt.ended - attempt.started) if attempt.started and attempt.ended else 0


def is_wasted(attempt: AttemptRecord) -> bool:
    """Return whether an attempt's work was lost, which it was if it failed without advancing its checkpoint."""
    return attempt.cause is not None and attempt.refund is not Refund.PROGRESS
