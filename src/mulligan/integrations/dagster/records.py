"""What mulligan keeps in Dagster's event log, which is its only ledger here."""

import msgspec
from msgspec import Struct

from mulligan.model.decisions import History
from mulligan.model.evidence import Diagnosis
from mulligan.model.resources import Resources


class Launched(Struct, frozen=True, tag=True):
    attempt: int
    job: str
    namespace: str
    history: History
    first_rung: int  # A retry of the whole run starts further up the ladder.
    rung: str
    resources: Resources


class Raised(Struct, frozen=True, tag=True, omit_defaults=True):
    """What an exception says beyond its text."""

    is_interrupt: bool = False
    forbids_retries: bool = False  # `Failure(allow_retries=False)`, or a blocking asset check that failed.
    asks_for_retry: bool = False  # The op itself raised `RetryRequested`.
    retries: int | None = None  # From that, or from the op's `RetryPolicy`; and so is the wait.
    wait: float | None = None
    retry_after: float = 0  # What a server asked for.
    diagnosis: Diagnosis | None = None  # Made in the pod, since the event log has the exception only in masked form.


class Decided(Struct, frozen=True, tag=True):
    history: History


Record = Launched | Raised | Decided


class Entry(Struct, frozen=True):
    """One of a step's events, reduced to what matters here."""

    step: str
    record: Record | None = None
    error: object = None  # Dagster's own record of an exception.
    ends_attempt: bool = False


def decode(text: str) -> Record:
    record: Record = msgspec.json.decode(text, type=Record)
    return record
