"""Telling a Python program's log what happens in its run."""

import logging
from collections.abc import Sequence

from mulligan.engine.observer import Observer
from mulligan.ledger import documents
from mulligan.ledger.records import AttemptRecord, JobRecord

_log = logging.getLogger("mulligan")


class LoggingObserver(Observer):
    """An observer that sends a run's events to the `mulligan` logger."""

    def on_attempt_grown(self, job: JobRecord, attempt: AttemptRecord) -> None:
        _log.info("%s %s", job.name, documents.describe_last_growth(attempt))

    def on_attempt_ended(self, job: JobRecord, attempt: AttemptRecord) -> None:
        if attempt.cause:
            facts = job.name, attempt.number, attempt.cause, attempt.evidence, attempt.decision
            _log.warning("%s, attempt %d: %s: %s -> %s", *facts)
        else:
            _log.info("%s succeeded on attempt %d", job.name, attempt.number)

    def on_jobs_restarted(self, jobs: Sequence[JobRecord]) -> None:
        for line in documents.describe_reasons(jobs):
            _log.info("Running again %s", line)

    def on_information(self, message: str) -> None:
        _log.info(message)

    def on_message(self, message: str) -> None:
        _log.warning(message)
