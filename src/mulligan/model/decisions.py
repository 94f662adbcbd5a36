"""What the policy is told about a job, and what it answers."""

from enum import Enum, auto

from msgspec import Struct

from mulligan.model.evidence import Cause, Refund
from mulligan.model.pools import Pool
from mulligan.model.resources import NO_RESOURCES, Resources


class Failure(Struct, frozen=True):
    """A failed attempt, as later decisions remember it. Dagster's event log stores these fields by name."""

    cause: Cause
    budget: Cause  # The cause that it was charged to.
    step: str
    ended: float
    started: bool = True
    node: str | None = None
    fingerprint: str | None = None
    made_progress: bool = False  # It advanced its checkpoint.
    count: int = 1  # How many attempts failed alike. `ended` and `node` are the latest's.


class History(Struct, frozen=True):
    """One job's own past, since it was last given fresh budgets. Dagster's event log stores these fields by name."""

    size: Resources = NO_RESOURCES  # The request, with all growth so far.
    failures: tuple[Failure, ...] = ()  # In order. Add one with `with_failure`.
    longest_run: float = 0  # Of the attempts that were cut short, which is a lower bound on the job's run time.
    cuts_too_far: tuple[int, ...] = ()  # Each memory that was less than it asked for, and that it ran out of.
    uncharged: int = 0  # Attempts that started but spent no budget, since they were refunded or interrupted.
    grew_from: Resources = NO_RESOURCES  # The first attempt's amount of each resource that has since grown in place.


class PastSuccess(Struct, frozen=True):
    """How a job came to succeed in an earlier run."""

    requested: Resources
    given: Resources  # What its last attempt ended with.
    used: Resources  # That attempt's peak memory and run time, as far as they were measured.
    too_little: Resources = NO_RESOURCES  # The most of each resource that an attempt before it ran out of.
    was_sized_down: bool = False  # `memory: auto` gave an attempt less than the job asked for.


class Placement(Struct, frozen=True):
    """Where an attempt runs, and with what resources."""

    step: str
    pool: Pool
    resources: Resources
    avoid: tuple[str, ...] = ()  # Nodes, worst first. A backend drops as many as it must to leave one.
    lesson: str | None = None  # A sentence on how what was learned from other jobs changed it.
    is_sized_down: bool = False  # `memory: auto` gave it less memory than its job asks for.
    is_from_earlier_runs: bool = False  # They made it larger than its job asks for.
    launched_with: Resources | None = None  # What it had at first, if it has grown in place.


class Action(Enum):
    """What becomes of a job after an attempt that did not succeed."""

    RETRY = auto()
    RETRY_AFRESH = auto()  # With fresh budgets.
    POSTPONE = (
        auto()
    )  # It waits, but this controller will not launch it: that is exiting, or the job has left the plan.
    GIVE_UP = auto()
    CANCEL = auto()  # Its owner stopped it, so nobody needs to be told.


class Decision(Struct, frozen=True):
    """The policy's answer to a failure."""

    reason: str  # The sentence that `why` shows.
    history: History  # With the failure added and the size grown.
    placement: Placement | None = None  # Where the retry would go now. `decide` leaves it out only to give up.
    wait: float = 0  # The seconds before the retry.
    action: Action = Action.RETRY
    budget: Cause | None = None  # What the failure was charged to, if anything.
    refund: Refund | None = None  # Why it spends no budget.
