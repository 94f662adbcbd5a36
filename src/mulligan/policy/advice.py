"""What a workload should ask for next time, going by how all of its jobs ran.

`why`, the report and `audit` all take their advice on sizes from `advise_size`. A limit is raised to what is known to
have been enough, or else to a guess that is called one. It is lowered only where no job can have needed it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import ceil, inf

from msgspec import Struct

from mulligan.model.evidence import Cause
from mulligan.model.resources import MIB, MINUTE, NO_RESOURCES, Resources, format_amount
from mulligan.model.text import plural
from mulligan.policy.growth import DIMENSION
from mulligan.policy.needs import Need, Run, Runs, has_missed_peak, need_of, with_headroom

_CPU_HEADROOM = 1.25
_OUTLIER_SHARE = 0.02  # So few jobs are cheaper to run again than to provide for.
_MIN_RUNS_TO_LOWER = 3
_MIN_SHARE_MEASURED = 0.5
_MIN_OVERSIZE_FACTOR = 2
_MIN_SAVED = {"memory": 256 * MIB, "time": 30 * MINUTE}
_IDLE_CPU_SHARE = 0.01
_NO_MORE_ALLOWED = "That is the most that is allowed there."


class KnownWork(Struct, frozen=True):
    """Jobs that will run again as they are, such as a table's rows. A scheduler's history is only a sample of work."""

    dimension: str  # The one resource to advise on, since jobs that share a request for it may differ in others.
    requested: float  # How much of it they ask for now, or 0.
    unfinished: int = 0  # How many of them have not succeeded, including those that never started.


class SizeAdvice(Struct, frozen=True):
    """How much of one resource to ask for, and why."""

    dimension: str
    amount: int | None  # None if it needs more than it can be given.
    reason: str
    is_for_outliers: bool = False  # Only the few jobs that ran short should ask for it.
    more_than: float | None = None  # If the need is not known, this is too little and `amount` is a guess.
    is_less: bool = False


def advise_size(
    jobs: Sequence[Runs], limits: Resources = NO_RESOURCES, work: KnownWork | None = None
) -> list[SizeAdvice]:
    """Return the changes to make to a workload's request. `jobs` has the latest last, and `limits` is the most allowed.

    CPUs are lowered only if the runs say how many they were given, so leave that out where it cannot be changed.
    """
    if work:
        cause = next(cause for cause, dimension in DIMENSION.items() if dimension == work.dimension)
        return list(filter(None, [_resize(jobs, cause, limits, work)]))
    request = jobs[-1][0].given
    cpus = _fewer_cpus([run for job in jobs for run in job], request)
    memory = _resize(jobs, Cause.MEMORY, limits)
    if cpus and request.memory and (memory is None or memory.is_for_outliers or memory.amount is None):
        reason = "The memory stays as it is. It is written out, since its default may depend on the CPUs."
        return [cpus, SizeAdvice("memory", request.memory, reason), *filter(None, [memory])]
    # Fewer CPUs make the runs longer, so the time is lowered only once they have been tried.
    time = None if cpus else _resize(jobs, Cause.TIMEOUT, limits)
    return list(filter(None, [cpus, memory, time]))


def is_far_too_much(dimension: str, requested: float, enough: float) -> bool:
    """Return whether a request is worth lowering to an amount. Only one for memory or time can be."""
    return requested >= max(_MIN_OVERSIZE_FACTOR * enough, enough + _MIN_SAVED.get(dimension, inf))


def _resize(jobs: Sequence[Runs], cause: Cause, limits: Resources, work: KnownWork | None = None) -> SizeAdvice | None:
    """Advise more of a resource or less. Shortages that the request has since outgrown only set a floor."""
    dimension = DIMENSION[cause]
    requested = work.requested if work else jobs[-1][0].given.get(dimension) or 0
    more = _more(jobs, cause, limits.get(dimension), work)
    # A history does not show what the script now asks for, so only a few old shortages are taken to be mended.
    if more and not ((work or more.is_for_outliers) and more.amount and more.amount <= requested):
        return more
    if not _shows_the_most_needed(jobs, dimension, work):
        return None
    return _less(jobs, dimension, requested, minimum=(more.amount or 0) if more else 0)


def _more(jobs: Sequence[Runs], cause: Cause, limit: float | None, work: KnownWork | None) -> SizeAdvice | None:
    """Advise enough of a resource for every job, if any needed more than its request."""
    dimension = DIMENSION[cause]
    requested = work.requested if work else 0
    are_peaks_missed = cause is Cause.MEMORY and any(map(has_missed_peak, jobs))
    needs = [need for job in jobs if (need := need_of(job, cause, requested, are_peaks_missed))]
    if not needs:
        return None
    total = _count(job[-1] for job in jobs)
    amount = max(need.amount for need in needs)
    is_for_outliers = _count(needs) <= _OUTLIER_SHARE * total
    if not (is_for_outliers or work):  # Known work whose jobs have shown no need has fitted in its request.
        amount = max(amount, _need_of_successes([job[-1] for job in jobs if job[-1].succeeded], dimension))
    sentences = _describe_needs(needs, total, dimension, requested)
    too_little = max(need.more_than for need in needs)
    if limit and limit <= too_little:
        return SizeAdvice(dimension, None, " ".join([*sentences, _NO_MORE_ALLOWED]), is_for_outliers, too_little)
    is_guess = not all(need.is_proven for need in needs)
    if is_guess:
        sentences.append("The need is not known, so this is a guess.")
    elif any(need.ran_out_at for need in needs):
        sentences.append("The runs that then succeeded fit in this.")
    if work and not is_for_outliers:
        sentences += _describe_usual_need(needs, total, dimension, amount)
    if work and (others := work.unfinished - _count(need for need in needs if not need.is_proven)) > 0:
        sentences.append(f"{plural(others, 'other job has', 'other jobs have')} not succeeded, and may need more.")
    timeouts = [run for job in jobs for run in job if run.shortage is cause is Cause.TIMEOUT]
    if timeouts and all(map(_was_idle, timeouts)):
        sentences.append("They used almost no CPU, so check that they were not hung.")
    if limit and amount > limit:
        amount = limit
        sentences.append("It is the most that is allowed there.")
    return SizeAdvice(dimension, ceil(amount), " ".join(sentences), is_for_outliers, too_little if is_guess else None)


def _describe_needs(needs: Sequence[Need], total: int, dimension: str, requested: float) -> list[str]:
    """Say how many jobs ran out or outgrew their request, and how many were only expected to, if those decide it."""
    most = format_amount(dimension, max(need.ran_out_at for need in needs))
    request = format_amount(dimension, requested)
    counts = {
        f"ran out of {dimension}, with as much as {most}": _count(need for need in needs if need.ran_out_at),
        f"outgrew the request of {request}": _count(need for need in needs if need.more_than and not need.ran_out_at),
    }
    if not max(needs, key=lambda need: (need.amount, need.more_than)).more_than:
        expected = (need for need in needs if not need.more_than)
        counts[f"started with more than {request}, and may have needed it"] = _count(expected)
    if total == 1:
        return [f"It {what}." for what, count in counts.items() if count]
    return [f"{count:,} of {total:,} jobs {what}." for what, count in counts.items() if count]


def _describe_usual_need(needs: Sequence[Need], total: int, dimension: str, amount: float) -> list[str]:
    """Say what would do for all but a few jobs, if those need far more than the rest."""
    outliers = 0
    for need in sorted(needs, key=lambda need: need.amount, reverse=True):
        if outliers + need.count > max(1, _OUTLIER_SHARE * total):
            is_notable = need.is_proven and _MIN_OVERSIZE_FACTOR * need.amount < amount
            return [f"All but {outliers:,} fit in {format_amount(dimension, need.amount)}."] if is_notable else []
        outliers += need.count
    return []


def _count(items: Iterable[Run | Need]) -> int:
    return sum(item.count for item in items)


def _need_of_successes(successes: Runs, dimension: str) -> float:
    """Return enough for all these runs. Those that were not measured may need all that they were given."""
    by_request = defaultdict(list)
    for run in successes:
        by_request[run.given.get(dimension) or 0].append(run)
    needs = [
        min(given, with_headroom(dimension, _most_used(runs, dimension))) if _are_measured(runs, dimension) else given
        for given, runs in by_request.items()
    ]
    return max(needs, default=0)


def _most_used(runs: Runs, dimension: str) -> float:
    return max(run.used(dimension) for run in runs)


def _are_measured(runs: Runs, dimension: str, share: float = _MIN_SHARE_MEASURED) -> bool:
    """Return whether enough of these runs were measured to speak for the rest."""
    return _count(run for run in runs if run.is_measured(dimension)) >= share * _count(runs)


def _was_idle(run: Run) -> bool:
    return run.cpu_seconds is not None and run.cpu_seconds < _IDLE_CPU_SHARE * run.seconds


def _shows_the_most_needed(jobs: Sequence[Runs], dimension: str, work: KnownWork | None) -> bool:
    """Return whether the jobs' use is enough to lower a request on.

    A sample takes several runs, and so does time, which varies. Known work must have been measured to its end.
    """
    successes = [job[-1] for job in jobs if job[-1].succeeded]
    if (dimension == "time" or not work) and _count(successes) < _MIN_RUNS_TO_LOWER:
        return False
    if not work:
        return _are_measured(successes, dimension)
    if work.unfinished or (dimension == "memory" and any(map(has_missed_peak, jobs))):
        return False
    was_any_raised = any(run.was_raised and (run.given.get(dimension) or 0) > work.requested for run in successes)
    return not was_any_raised and _are_measured(successes, dimension, share=1)


def _less(jobs: Sequence[Runs], dimension: str, requested: float, minimum: int) -> SizeAdvice | None:
    """Advise less of a resource if no job came near the request. Runs that failed or have not ended count too.

    A job's runs may each have resumed the one before, so its time is that of them all.
    """
    combine = sum if dimension == "time" else max
    most = max(combine([run.used(dimension) for run in job]) for job in jobs)
    amount = max(with_headroom(dimension, most), minimum)
    if not is_far_too_much(dimension, requested, amount):
        return None
    total = _count(job[-1] for job in jobs)
    subject = "It" if total == 1 else plural(total, "job")
    used = f"{format_amount(dimension, most)} of {format_amount(dimension, requested)}"
    return SizeAdvice(dimension, amount, f"{subject} used at most {used}.", is_less=True)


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
