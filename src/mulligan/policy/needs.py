"""What one job's attempts show about how much of a resource it needs. `advice` puts the jobs together.

A measured peak is only a lower bound: memory is sampled, and a job that was killed never reached its peak. So a need
is proven only by a success, and is otherwise a guess.
"""

from collections.abc import Sequence
from math import ceil, floor, inf, log2

from msgspec import Struct

from mulligan.model.evidence import Cause
from mulligan.model.resources import GIB, HOUR, MIB, MINUTE, Resources
from mulligan.policy.growth import DIMENSION

_HEADROOM = 1.5
_MIN_HEADROOM = 1.2
_MIN_MEMORY = 64 * MIB
_SIZES_PER_DOUBLING = 4
_ROUND_TIMES = ((2 * HOUR, HOUR), (HOUR, 30 * MINUTE), (0, 5 * MINUTE))  # Above each time, the unit to round up to.
_GROWTH = 2


class Run(Struct, frozen=True, gc=False):
    """What one attempt was given, and what it used."""

    given: Resources
    seconds: float
    succeeded: bool = False
    shortage: Cause | None = None  # What it ran out of, if it was stopped at that limit.
    peak_memory: int = 0
    cpu_seconds: float | None = None
    is_well_sampled: bool = False  # Its memory was sampled often enough for the peak to be believed.
    saved_progress: bool = False  # The next attempt went on from where it stopped.
    was_raised: bool = False  # If it had more than its request, that is since it was expected to need more.
    count: int = 1  # It stands for so many jobs of one attempt each, and has the largest use among them.

    def used(self, dimension: str) -> float:
        """Return the least that it is known to have used."""
        if dimension == "time":
            return self.seconds
        return self.peak_memory if dimension == "memory" else 0

    def is_measured(self, dimension: str) -> bool:
        return dimension == "time" or (dimension == "memory" and self.is_well_sampled)


# The attempts at one piece of work, in order. Only the last can have succeeded.
Runs = Sequence[Run]


class Need(Struct, frozen=True, gc=False):
    """The need of a job for which the request was too little, or may have been."""

    amount: float  # It is enough if it is proven, and is otherwise the next amount to try.
    is_proven: bool
    more_than: float  # This is 0 if the job was only expected to need more.
    ran_out_at: float  # The most that it ran out with, or 0 if it never did.
    count: int


def need_of(job: Runs, cause: Cause, requested: float = 0, are_peaks_missed: bool = False) -> Need | None:
    """Return how much a job needs of what `cause` is the lack of, or None if nothing speaks against its request.

    `requested` is 0 where that is not known. `are_peaks_missed` says that a sibling's peak has proved to be too low.
    """
    dimension = DIMENSION[cause]
    last = job[-1]
    given = last.given.get(dimension) or 0
    used = _use_of(job, dimension)
    ran_out_at = most_run_out_of(job, cause)
    is_measured = last.is_measured(dimension) and not are_peaks_missed
    had_more = 0 < requested < given
    has_outgrown = had_more and used >= requested
    may_have_outgrown = had_more and last.was_raised and last.succeeded and not is_measured
    if not (ran_out_at or has_outgrown or may_have_outgrown):
        return None
    more_than = max(ran_out_at, used) if has_outgrown and last.shortage is not cause else ran_out_at
    has_resumed = dimension == "time" and any(run.saved_progress for run in job)
    amount: float
    if last.succeeded and (has_resumed or not given):
        amount = with_headroom(dimension, max(used, ran_out_at))
    elif not last.succeeded or given <= ran_out_at:
        return Need(_guess(job, dimension, ran_out_at, requested), False, more_than, ran_out_at, last.count)
    elif not is_measured or last.used(dimension) < ran_out_at:  # The measurement has missed whatever stopped it.
        amount = given
    else:
        # The same work never takes quite the same time, so a limit that it only just met is not enough.
        amount = min(_with_room(given, used) if dimension == "time" else given, with_headroom(dimension, used))
    return Need(amount, True, more_than, ran_out_at, last.count)


def most_run_out_of(job: Runs, cause: Cause) -> float:
    """Return the most of a resource that a job ran out with, or 0 if it never did."""
    return max((run.given.get(DIMENSION[cause]) or 0 for run in job if run.shortage is cause), default=0)


def has_missed_peak(job: Runs) -> bool:
    """Return whether a job's success seems to have used less memory than it is known to need."""
    return len(job) > 1 and job[-1].succeeded and job[-1].peak_memory < most_run_out_of(job, Cause.MEMORY)


def with_headroom(dimension: str, used: float) -> int:
    """Return an amount for a job that used so much, rounded up as a person would write it: 4G, 5G, 6G, 7G, 8G, 10G."""
    if dimension == "time":
        amount = max(used * _HEADROOM, 1)
        unit = next(unit for start, unit in _ROUND_TIMES if amount > start)
    else:
        amount = max(used * _HEADROOM, _MIN_MEMORY)
        unit = 2 ** floor(log2(amount)) // _SIZES_PER_DOUBLING
        if amount > GIB:
            unit = max(unit, GIB // 2)
    return ceil(amount / unit) * unit


def _use_of(job: Runs, dimension: str) -> float:
    """Return the most that a job has used at once, or for time, how long it would have taken without a break."""
    if dimension != "time":
        return max(run.used(dimension) for run in job)
    return job[-1].seconds + sum(run.seconds for run in job[:-1] if run.saved_progress)


def _guess(job: Runs, dimension: str, ran_out_at: float, requested: float) -> float:
    """Return the next amount to try for a job whose need is not known. Its retries will then grow from that."""
    if 0 < ran_out_at < requested and all((run.given.get(dimension) or inf) <= requested for run in job):
        return requested  # It has yet to fail with that.
    given = job[-1].given.get(dimension) or 0
    peak = job[-1].peak_memory if dimension == "memory" else 0
    beyond_peak = with_headroom(dimension, peak) if peak > given else 0  # A watchdog may be late to stop a job.
    return max(_GROWTH * ran_out_at, _with_room(given, job[-1].used(dimension)), beyond_peak)


def _with_room(given: float, used: float) -> float:
    """Return what a job was given, or twice that if it used nearly all."""
    return given if used * _MIN_HEADROOM <= given else _GROWTH * given
