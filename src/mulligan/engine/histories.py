"""Summing up a job's attempts for the policy, at a cost that does not grow with their number."""

from msgspec import Struct
from msgspec.structs import replace

from mulligan.engine.past_runs import size_needed
from mulligan.ledger.records import AttemptRecord, JobRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.decisions import Failure, History
from mulligan.model.evidence import Cause, Refund
from mulligan.model.resources import NO_RESOURCES, Resources
from mulligan.policy import in_place
from mulligan.policy.retry_policy import RetryPolicy, with_failure

_CAUSES_THAT_CUT_SHORT = (Cause.PREEMPTED, Cause.TIMEOUT)
_NO_HISTORY = History()


class _Summary(Struct, frozen=True):
    """A _Summary holds what matters of a job's attempts, from the one after `granted_after` to `last`."""

    granted_after: int
    last: AttemptRecord | None = None
    history: History = _NO_HISTORY
    first_size: Resources = NO_RESOURCES  # The size from which the ceiling of growth in place is reckoned.
    grown: tuple[AttemptRecord, ...] = ()  # Those that grew in place from at least what the job asks for.


class Histories:
    """Histories reads each job's History from the ledger.

    It keeps a summary of all but a job's latest attempt, since only a refund changes those.
    """

    def __init__(self, store: RunStore) -> None:
        self._store = store
        self._summaries: dict[int, _Summary] = {}  # By job.

    def of(self, record: JobRecord, retry_policy: RetryPolicy) -> History:
        """Return what the ledger has of a job's attempts since it was last given fresh budgets."""
        summary = self._summaries.get(record.id)
        if summary is None or summary.granted_after != record.granted_after:
            summary = _Summary(record.granted_after)
        for attempt in self._store.attempts(
            record, after=summary.last.number if summary.last else record.granted_after
        ):
            if summary.last:
                self._summaries[record.id] = summary
            summary = _summary_with(summary, attempt, record.requested, retry_policy)
        growth = _NO_HISTORY
        for attempt in summary.grown:
            growth = in_place.remember(growth, attempt.launched_with, attempt.resources, summary.first_size)
        return replace(summary.history, size=record.size, grew_from=growth.grew_from)

    def forget(self, job_id: int) -> None:
        """Have a job's attempts read again, since an earlier one has changed."""
        self._summaries.pop(job_id, None)


def _summary_with(
    summary: _Summary, attempt: AttemptRecord, requested: Resources, retry_policy: RetryPolicy
) -> _Summary:
    """Add a job's next attempt to its summary."""
    first_size = attempt.launched_with.at_least(requested)
    if previous := summary.last:
        is_free = previous.refund is Refund.PROGRESS  # Its retries would have spent no budget either.
        size = (previous.launched_with if is_free else size_needed(previous)).at_least(requested)
        charged = None if is_free else previous.budget
        first_size = in_place.first_size_after_jump(
            retry_policy, summary.first_size, size, charged, attempt.launched_with
        )
    grown = (*summary.grown, attempt) if attempt.grown and not attempt.is_sized_down else summary.grown
    return _Summary(summary.granted_after, attempt, _history_with(summary.history, attempt), first_size, grown)


def _history_with(history: History, attempt: AttemptRecord) -> History:
    """Add an attempt to a history. It counts as a failure only if it was charged to a budget."""
    if attempt.refund is Refund.SIZING:
        history = replace(history, cuts_too_far=(*history.cuts_too_far, attempt.resources.memory or 0))
    if not (attempt.cause and attempt.ended):
        return history
    if attempt.started and attempt.cause in _CAUSES_THAT_CUT_SHORT:
        history = replace(history, longest_run=max(history.longest_run, attempt.ended - attempt.started))
    if not attempt.budget:
        return replace(history, uncharged=history.uncharged + 1) if attempt.started else history
    failure = Failure(
        cause=attempt.cause,
        budget=attempt.budget,
        step=attempt.step,
        ended=attempt.ended,
        started=bool(attempt.started),
        node=attempt.node,
        fingerprint=attempt.fingerprint,
        made_progress=attempt.refund is Refund.PROGRESS,
    )
    return with_failure(history, failure)
