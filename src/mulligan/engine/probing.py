"""Asking the backends about a run's live attempts while it has no controller.

A probe takes no lease, launches nothing and records nothing. The next controller learns the same for itself.
"""

import time
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from mulligan.backends.base import BackendContext, Ended, Notice, Queued, Started, Update, Withdrawn
from mulligan.engine.backend_set import BackendSet, handle_of
from mulligan.engine.environment import Environment
from mulligan.engine.plans import hide_secrets_of
from mulligan.engine.secrets import safe_text
from mulligan.ledger.lease import is_driven
from mulligan.ledger.records import AttemptRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.errors import MulliganError
from mulligan.model.evidence import Cause, Evidence
from mulligan.model.resources import format_duration

_TIMEOUT = 5.0
_POLL_INTERVAL = 0.02


class Probe(Struct):
    """A Probe holds what the backends said of some attempts.

    An attempt that has ended has its `ended` and its `evidence`. If it failed it has a `cause`, which is only the
    platform's own, or else `unknown`, since the controller has yet to diagnose it.
    """

    attempts: dict[str, AttemptRecord] = {}  # By key. They are copies, and are never saved.
    trouble: str | None = None  # Why some of the others are not known.

    def updated(self, attempt: AttemptRecord) -> AttemptRecord:
        """Return an attempt as it was seen, unless the ledger has its end by now."""
        return attempt if attempt.ended else self.attempts.get(attempt.key, attempt)


def probe_attempts(store: RunStore, attempts: Sequence[AttemptRecord]) -> Probe:
    """Ask about live attempts, for a few seconds at most. With a controller the ledger is current, so ask nothing."""
    probe = Probe()
    if not attempts or is_driven(store, store.run()):
        return probe
    hide_secrets_of(store)
    by_key = {attempt.key: attempt for attempt in attempts}
    for update in _collect_updates(store, attempts):
        if isinstance(update, Notice):
            probe.trouble = probe.trouble or safe_text(update.text)
        elif isinstance(update, Queued | Started | Ended | Withdrawn) and update.key in by_key:
            probe.attempts[update.key] = _apply(probe.updated(by_key[update.key]), update)
    if len(probe.attempts) == len(attempts):
        probe.trouble = None
    return probe


def has_ended_unseen(store: RunStore, attempt: AttemptRecord) -> bool:
    """Ask a backend whether an attempt has ended while its run had no controller."""
    return probe_attempts(store, [attempt]).updated(attempt).ended is not None


def _collect_updates(store: RunStore, attempts: Sequence[AttemptRecord]) -> Iterator[Update]:
    """Yield what read-only backends report of these attempts, with a notice for a backend that fails or is slow."""
    pools = store.run().pools
    backends = BackendSet(
        Environment(), lambda name: BackendContext(store.layout.backend(name), unattended=True, is_read_only=True)
    )
    live = {attempt.key for attempt in attempts}
    try:
        backends.adopt(handle_of(store.job_by_id(each.job_id), each, pools, store.layout) for each in attempts)
        deadline = time.monotonic() + _TIMEOUT
        while live:
            for update in backends.updates():
                yield update
                if isinstance(update, Ended | Withdrawn):
                    live.discard(update.key)
            if not backends.is_busy():
                return
            if time.monotonic() > deadline:
                yield Notice(f"No answer came within {format_duration(_TIMEOUT)}.")
                return
            time.sleep(_POLL_INTERVAL)
    except (MulliganError, OSError) as error:
        yield Notice(str(error))
    finally:
        backends.close(is_all_recorded=False)


def _apply(attempt: AttemptRecord, update: Queued | Started | Ended | Withdrawn) -> AttemptRecord:
    """Return a copy of an attempt that has the facts of an update."""
    match update:
        case Queued():
            return replace(attempt, backend_id=update.backend_id or attempt.backend_id)
        case Started():
            backend_id = update.backend_id or attempt.backend_id
            return replace(attempt, started=update.at, node=update.node, backend_id=backend_id)
        case Withdrawn():
            return replace(attempt, ended=time.time(), evidence="it never started")
        case Ended(evidence=evidence):
            return replace(
                attempt,
                started=evidence.started or attempt.started,
                ended=evidence.ended or time.time(),
                node=evidence.node or attempt.node,
                exit_code=evidence.exit_code,
                cause=_undiagnosed_cause(evidence),
                evidence=_describe_end(evidence),
            )


def _undiagnosed_cause(evidence: Evidence) -> Cause | None:
    if evidence.succeeded:
        return None
    return evidence.verdict.cause if evidence.verdict else Cause.UNKNOWN


def _describe_end(evidence: Evidence) -> str:
    if evidence.verdict:
        return safe_text(evidence.verdict.text)
    if evidence.missing_outputs:
        return "exit 0, without all of its outputs"
    return "no exit status" if evidence.exit_code is None else f"exit {evidence.exit_code}"
