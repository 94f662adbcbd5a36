"""What a workload should ask for next time, going by how its jobs ran.

A measured peak is only a lower bound: memory is sampled, and a job that was killed never reached its peak. So a limit
is raised to what is known to have been enough, or else doubled, and it is lowered only on several long runs.
"""

from collections import defaultdict
from collections.abc import Sequence
from math import ceil, floor, log2

from msgspec import Struct

from mulligan.model.evidence import Cause
from mulligan.model.resources import GIB, HOUR, MIB, MINUTE, NO_RESOURCES, Resources, format_amount
from mulligan.model.text import plural
from mulligan.policy.growth import DIMENSION

_MEMORY_HEADROOM = 1.2
_HEADROOM = 1.5  # For advice to those who have no retry to fall back on.
_CPU_HEADROOM = 1.25
_MIN_MEMORY = 64 * MIB
_SIZES_PER_DOUBLING = 4
_ROUND_TIMES = ((2 * HOUR, HOUR), (HOUR, 30 * MINUTE), (0, 5 * MINUTE))  # Above each time, the unit to round up to.
_GROWTH = 2
_OUTLIER_SHARE = 0.02  # So few jobs are cheaper to run again than to provide for.
_MIN_RUNS_TO_LOWER = 3
_MIN_SHARE_MEASURED = 0.5
_MIN_OVERSIZE_FACTOR = 2
_MIN_SAVED = {"memory": 256 * MIB, "time": 30 * MINUTE}
_IDLE_CPU_SHARE = 0.01


class Run(Struct, frozen=True, gc=False):
    """What one attempt was given, and what it used."""

    given: Resources
    seconds: float
    succeeded: bool = False
    shortage: Cause | None = None  # MEMORY or TIMEOUT, if it was killed at that limit.
    peak_memory: int = 0
    cpu_seconds: float | None = None
    is_well_sampled: bool = False  # Its memory was sampled often enough for the peak to be believed.

    def used(self, dimension: str) -> float:
        """Return the least that it is known to have used."""
        return self.seconds if dimension == "time" else self.peak_memory

    def is_measured(self, dimension: str) -> bool:
        return dimension == "time" or self.is_well_sampled


# The attempts at one piece of work, in order. Only the last can have succeeded.
Runs = Sequence[Run]


class SizeAdvice(Struct, frozen=True):
    """How much of one resource to ask for, and why."""

    dimension: str
    amount: int | None  # None if it needs more than it can be given.
    reason: str
    is_for_outliers: bool = False  # Only the few jobs that ran short should ask for it.


def advise_size(jobs: Sequence[Runs], limits: Resources = NO_RESOURCES) -> list[SizeAdvice]:
    """Return the changes to make to a workload's request. `jobs` has the latest last, and `limits` is the most allowed.

    CPUs are lowered only if the runs say how many they were given, so leave that out where it cannot be changed.
    """
    request = jobs[-1][0].given
    cpus = _fewer_cpus([run for job in jobs for run in job], request)
    memory = _resize(jobs, Cause.MEMORY, limits)
    if cpus and request.memory and (memory is None or memory.is_for_outliers or memory.amount is None):
        reason = "The memory stays as it is. It is written out, since its default may depend on the CPUs."
        return [cpus, SizeAdvice("memory", request.memory, reason), *filter(None, [memory])]
    # Fewer CPUs make the runs longer, so the time is lowered only once they have been tried.
    time = None if cpus else _resize(jobs, Cause.TIMEOUT, limits)
    return list(filter(None, [cpus, memory, time]))


def memory_to_request(peak: float, headroom: float = _MEMORY_HEADROOM) -> int:
    """Add headroom to a peak, and round it up to a size that a person would write: 4G, 5G, 6G, 7G, 8G, 10G."""
    size = max(peak * headroom, _MIN_MEMORY)
    unit: int = 2 ** floor(log2(size)) // _SIZES_PER_DOUBLING
    if size > GIB:
        unit = max(unit, GIB // 2)
    return ceil(size / unit) * unit


def _with_headroom(dimension: str, used: float) -> int:
    """Return a round amount to request for a job that used so much."""
    if dimension == "memory":
        return memory_to_request(used, _HEADROOM)
    seconds = max(used * _HEADROOM, 1)
    unit = next(unit for start, unit in _ROUND_TIMES if seconds > start)
    return ceil(seconds / unit) * unit


def _resize(jobs: Sequence[Runs], cause: Cause, limits: Resources) -> SizeAdvice | None:
    """Advise more of a resource or less. A few shortages that the request has since outgrown only set a floor."""
    dimension = DIMENSION[cause]
    requested = jobs[-1][0].given.get(dimension) or 0
    more = _more(jobs, cause, limits)
    if more and not (more.is_for_outliers and more.amount and more.amount <= requested):
        return more
    minimum = (more.amount or 0) if more else 0
    return _less(jobs, dimension, requested, minimum)


def _more(jobs: Sequence[Runs], cause: Cause, limits: Resources) -> SizeAdvice | None:
    """Advise enough of a resource for every job, if any was killed for the lack of it."""
    dimension = DIMENSION[cause]
    short_jobs = [job for job in jobs if _too_little(job, cause)]
    if not short_jobs:
        return None
    too_little = max(_too_little(job, cause) for job in short_jobs)
    proven = [_proven_need(job, cause) for job in short_jobs]
    needs = (need or _GROWTH * _too_little(job, cause) for job, need in zip(short_jobs, proven, strict=True))
    amount = max(needs)
    is_for_outliers = len(short_jobs) <= _OUTLIER_SHARE * len(jobs)
    if not is_for_outliers:
        amount = max(amount, _need_of_successes([job[-1] for job in jobs if job[-1].succeeded], dimension))
    killed = f"{len(short_jobs):,} of {plural(len(jobs), 'job')} ran out of {dimension}"
    reason = f"{killed}, with as much as {format_amount(dimension, too_little)}."
    if all(proven):
        reason += " The runs that then succeeded fit in this."
    else:
        reason += " It is a guess, since not all have then succeeded with more."
    if cause is Cause.TIMEOUT and all(_was_idle(run) for job in short_jobs for run in job if run.shortage is cause):
        reason += " They used almost no CPU, so check that they were not hung."
    limit = limits.get(dimension)
    if limit and amount > limit:
        if limit <= too_little:
            return SizeAdvice(dimension, None, f"{killed}, with the most that is allowed there.", is_for_outliers)
        amount = limit
        reason += " It is the most that is allowed there."
    return SizeAdvice(dimension, ceil(amount), reason, is_for_outliers)


def _too_little(job: Runs, cause: Cause) -> float:
    """Return the most of a resource that a job was killed with, or 0 if it never was."""
    return max((run.given.get(DIMENSION[cause]) or 0 for run in job if run.shortage is cause), default=0)


def _proven_need(job: Runs, cause: Cause) -> float | None:
    """Return what is known to be enough for a job that ran short, or None unless it then succeeded with more."""
    dimension = DIMENSION[cause]
    given = job[-1].given.get(dimension) or 0
    used = job[-1].used(dimension)
    too_little = _too_little(job, cause)
    if not job[-1].succeeded or given <= too_little:
        return None
    if used < too_little or not job[-1].is_measured(dimension):  # The measurement has missed whatever killed it.
        return given
    return min(given, _with_headroom(dimension, used))


def _need_of_successes(successes: Runs, dimension: str) -> float:
    """Return enough for all these runs. Those that were not measured may need all that they were given."""
    by_request = defaultdict(list)
    for run in successes:
        by_request[run.given.get(dimension) or 0].append(run)
    needs = [
        min(given, _with_headroom(dimension, _most_used(runs, dimension))) if _are_measured(runs, dimension) else given
        for given, runs in by_request.items()
    ]
    return max(needs, default=0)


def _most_used(runs: Runs, dimension: str) -> float:
    return max(run.used(dimension) for run in runs)


def _are_measured(runs: Runs, dimension: str) -> bool:
    """Return whether enough of these runs were measured to speak for the rest."""
    return sum(1 for run in runs if run.is_measured(dimension)) >= _MIN_SHARE_MEASURED * len(runs)


def _was_idle(run: Run) -> bool:
    return run.cpu_seconds is not None and run.cpu_seconds < _IDLE_CPU_SHARE * run.seconds


def _less(jobs: Sequence[Runs], dimension: str, requested: float, minimum: int) -> SizeAdvice | None:
    """Advise less of a resource if no job came near the request. Runs that failed or have not ended count too.

    A job's runs may each have resumed the one before, so its time is that of them all.
    """
    successes = [job[-1] for job in jobs if job[-1].succeeded]
    if len(successes) < _MIN_RUNS_TO_LOWER or not _are_measured(successes, dimension):
        return None
    combine = sum if dimension == "time" else max
    most = max(combine([run.used(dimension) for run in job]) for job in jobs)
    amount = max(_with_headroom(dimension, most), minimum)
    if requested < max(_MIN_OVERSIZE_FACTOR * amount, amount + _MIN_SAVED[dimension]):
        return None
    used = f"{format_amount(dimension, most)} of {format_amount(dimension, requested)}"
    return SizeAdvice(dimension, amount, f"{plural(len(jobs), 'job')} used at most {used}.")


def _fewer_cpus(runs: Runs, request: Resources) -> SizeAdvice | None:
    """Advise fewer CPUs if every run left most of them idle, and would still end in time.

    An average hides a burst on all CPUs. At worst, a run takes its old time and then all its work on the fewer CPUs.
    """
    successes = [run for run in runs if run.succeeded and run.seconds]
    measured = [(run.cpu_seconds, run.seconds) for run in successes if run.cpu_seconds and run.is_well_sampled]
    has_timed_out = any(run.shortage is Cause.TIMEOUT for run in runs)
    is_known = len(measured) >= max(_MIN_RUNS_TO_LOWER, _MIN_SHARE_MEASURED * len(successes))
    if not request.cpus or request.gpus or has_timed_out or not is_known:
        return None
    busiest = max(cpu_seconds / seconds for cpu_seconds, seconds in measured)
    cpus = max(ceil(busiest), round(busiest * _CPU_HEADROOM))
    worst_seconds = max(run.seconds for run in successes) * (1 + busiest / cpus)
    if request.cpus < _MIN_OVERSIZE_FACTOR * cpus or (request.time and worst_seconds > request.time):
        return None
    reason = f"The busiest of {plural(len(measured), 'run')} kept {busiest:.1f} of {request.cpus:g} CPUs at work."
    return SizeAdvice("cpus", cpus, reason)
