"""Adding up what attempts reserved, what their failures lost, and what their successes left idle."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Self

from msgspec import Struct, field

from mulligan.audit.causes import CURED_BY_A_RETRY, Finding
from mulligan.audit.workloads import Series
from mulligan.backends.slurm.history import PastAttempt
from mulligan.backends.slurm.parsing import FINAL_STATES
from mulligan.model.evidence import Cause
from mulligan.model.resources import GIB, HOUR

OUTCOMES = ("succeeded", "failed", "cancelled", "never_started", "requeued", "running", "waiting")

_BUGS = (Cause.ERROR, Cause.CONFIG)
_UNEXPLAINED = (Cause.UNKNOWN, Cause.CANCELLED)
_GPU_HOUR_IN_CPU_HOURS = 16
_NUMBERS = re.compile(r"\S*\d\S*")

Findings = Mapping[PastAttempt, Finding]


class Hours(Struct, frozen=True):
    """Hours holds the resources that some attempts held, multiplied by the hours for which they held them."""

    attempts: int = 0
    cpu: float = 0
    gpu: float = 0
    memory: float = 0  # In GiB.

    @classmethod
    def of(cls, attempts: Sequence[PastAttempt]) -> Self:
        return cls(
            attempts=len(attempts),
            cpu=sum(attempt.seconds * attempt.allocation.cpus for attempt in attempts) / HOUR,
            gpu=sum(attempt.seconds * attempt.allocation.gpus for attempt in attempts) / HOUR,
            memory=sum(attempt.seconds * attempt.allocation.memory for attempt in attempts) / GIB / HOUR,
        )

    def __add__(self, other: Self) -> Self:
        attempts = self.attempts + other.attempts
        return type(self)(attempts, self.cpu + other.cpu, self.gpu + other.gpu, self.memory + other.memory)


class Efficiency(Struct, frozen=True):
    """An Efficiency says how many hours of one resource were used, of those that were reserved."""

    used: float = 0
    reserved: float = 0

    @property
    def share(self) -> float | None:
        return self.used / self.reserved if self.reserved else None

    @property
    def idle(self) -> float | None:
        return self.reserved - self.used if self.reserved else None

    def __add__(self, other: Self) -> Self:
        return type(self)(self.used + other.used, self.reserved + other.reserved)


class FailureKind(Struct):
    """A FailureKind holds the attempts of one workload that failed alike. The finding is that of the latest."""

    finding: Finding
    attempts: list[PastAttempt]
    lost: Hours
    repeats: int


class Totals(Struct):
    """Totals holds the sums for a workload, or for a whole history."""

    outcomes: Counter[str] = field(default_factory=Counter)  # Of jobs, by how their last attempt ended.
    states: Counter[str] = field(default_factory=Counter)  # Of attempts, as sacct has them.
    reserved: Hours = Hours()
    lost: dict[Cause, Hours] = {}
    curable: Hours = Hours()  # The failures of a kind that a retry cures...
    cured: int = 0  # ...and how many of those did succeed when they were run again.
    repeated: Hours = Hours()  # The attempts that met the same bug as the one before.
    cpu: Efficiency = Efficiency()  # These three are of the attempts that succeeded.
    memory: Efficiency = Efficiency()
    time: Efficiency = Efficiency()

    @property
    def all_lost(self) -> Hours:
        return sum(self.lost.values(), Hours())

    @property
    def lost_by_cost(self) -> list[tuple[Cause, Hours]]:
        """What each cause lost, starting with the costliest."""
        return sorted(self.lost.items(), key=lambda item: by_cost(item[1]))

    def add(self, other: Self) -> None:
        self.outcomes += other.outcomes
        self.states += other.states
        self.reserved += other.reserved
        for cause, hours in other.lost.items():
            self.lost[cause] = self.lost.get(cause, Hours()) + hours
        self.curable += other.curable
        self.cured += other.cured
        self.repeated += other.repeated
        self.cpu += other.cpu
        self.memory += other.memory
        self.time += other.time


def add_up(all_series: Sequence[Series], findings: Findings, min_sampled_seconds: float) -> Totals:
    """Return the sums for one workload. A shorter attempt than `min_sampled_seconds` has no reliable peak."""
    attempts = [attempt for series in all_series for attempt in series]
    totals = Totals(outcomes=_count_outcomes(attempts), reserved=Hours.of(attempts))
    totals.states.update(attempt.state for attempt in attempts)
    by_cause = defaultdict(list)
    curable = []
    for series in all_series:
        for attempt in series:
            if attempt in findings:
                by_cause[findings[attempt].cause].append(attempt)
                if _is_curable(attempt, findings[attempt], series):
                    curable.append(attempt)
                    if series[-1].succeeded:
                        totals.cured += 1
    totals.lost = {cause: Hours.of(failed) for cause, failed in by_cause.items()}
    totals.curable = Hours.of(curable)
    totals.repeated = Hours.of(_repeats(all_series, findings))

    successes = [attempt for attempt in attempts if attempt.succeeded and not attempt.is_heterogeneous]
    sampled = [attempt for attempt in successes if attempt.seconds >= min_sampled_seconds]
    totals.cpu = _estimate((cpu_share(each), each.seconds * each.allocation.cpus) for each in successes)
    totals.memory = _estimate((memory_share(each), each.seconds * each.allocation.memory / GIB) for each in sampled)
    totals.time = _estimate((time_share(each), each.time_limit or 0) for each in successes)
    return totals


def group_failures(all_series: Sequence[Series], findings: Findings) -> list[FailureKind]:
    """Return a workload's failures by cause and fingerprint, starting with the explained kind that lost most."""
    groups = defaultdict(list)
    for series in all_series:
        for attempt in series:
            if finding := findings.get(attempt):
                # Without a fingerprint, an exit status tells failures apart. A size or a time does not.
                text = finding.evidence if finding.cause is Cause.UNKNOWN else _NUMBERS.sub("", finding.evidence)
                groups[finding.cause, finding.fingerprint or text].append(attempt)
    repeats = set(_repeats(all_series, findings))
    kinds = []
    for attempts in groups.values():
        attempts.sort(key=lambda attempt: attempt.ended or 0)
        kinds.append(FailureKind(findings[attempts[-1]], attempts, Hours.of(attempts), len(repeats & set(attempts))))
    return sorted(kinds, key=lambda kind: (kind.finding.cause in _UNEXPLAINED, by_cost(kind.lost)))


def by_cost(hours: Hours) -> tuple[float, float, int]:
    """Return a key that sorts the costliest first. An hour of a GPU counts as many of a CPU."""
    return -(hours.cpu + _GPU_HOUR_IN_CPU_HOURS * hours.gpu), -hours.memory, -hours.attempts


def cpu_share(attempt: PastAttempt) -> float | None:
    """Return the share of its CPUs that an attempt kept at work, if that is known."""
    reserved = attempt.seconds * attempt.allocation.cpus
    used = attempt.usage and attempt.usage.cpu_seconds
    return min(used / reserved, 1) if used and reserved else None


def memory_share(attempt: PastAttempt) -> float | None:
    """Return an attempt's sampled peak as a share of its memory, if that is known."""
    peak = attempt.usage and attempt.usage.peak_memory
    allocation = attempt.allocation
    return min(peak * allocation.nodes / allocation.memory, 1) if peak and allocation.memory else None


def time_share(attempt: PastAttempt) -> float | None:
    """Return the share of its time limit that an attempt took, if it had one."""
    return min(attempt.seconds / attempt.time_limit, 1) if attempt.time_limit and attempt.started else None


def _estimate(shares_and_seconds: Iterable[tuple[float | None, float]]) -> Efficiency:
    """Add up the shares that were used of some reservations. The unknown ones are taken to be like the rest."""
    pairs = list(shares_and_seconds)
    known = sum(seconds for share, seconds in pairs if share is not None)
    if not known:
        return Efficiency()
    used = sum(share * seconds for share, seconds in pairs if share is not None)
    hours = sum(seconds for _, seconds in pairs) / HOUR
    return Efficiency(hours * used / known, hours)


def _count_outcomes(attempts: Sequence[PastAttempt]) -> Counter[str]:
    """Count jobs by how their last attempt ended. Each task of an array is a job."""
    started_ids = {attempt.raw_id for attempt in attempts if attempt.started}
    outcomes = Counter[str]()
    for raw_id, last in {attempt.raw_id: attempt for attempt in attempts}.items():
        outcomes[_outcome(last, raw_id in started_ids)] += last.job_count
    return outcomes


def _outcome(last: PastAttempt, has_ever_started: bool) -> str:
    if last.state == "REQUEUED":  # sacct does not list the next record while that is held.
        return "requeued"
    if last.state not in FINAL_STATES:
        return "running" if last.started else "waiting"
    if not has_ever_started:
        return "never_started"
    if last.state == "CANCELLED":
        return "cancelled"
    return "succeeded" if last.succeeded else "failed"


def _is_curable(attempt: PastAttempt, finding: Finding, series: Series) -> bool:
    """Return whether a retry cures such a failure. One of no known cause counts if a requeue did cure it."""
    if attempt.is_interactive:
        return False
    if finding.cause is Cause.UNKNOWN:
        return series[-1].succeeded and series[-1].raw_id == attempt.raw_id
    return finding.cause in CURED_BY_A_RETRY or finding.is_at_limit


def _repeats(all_series: Sequence[Series], findings: Findings) -> list[PastAttempt]:
    """Return the attempts that ran the same work again, only to meet the same bug."""
    repeats = []
    for series in all_series:
        diagnosed = [attempt for attempt in series if attempt in findings and findings[attempt].fingerprint]
        for before, attempt in pairwise(diagnosed):
            if findings[attempt].cause in _BUGS and findings[attempt].fingerprint == findings[before].fingerprint:
                repeats.append(attempt)
    return repeats
