"""The report's suggestions of what to change before the next run."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import ceil, floor

from msgspec import Struct

from mulligan.cli.report.snapshot import JobHistory, RunSnapshot, is_wasted, seconds_run
from mulligan.cli.terminal import format_money
from mulligan.ledger.records import AttemptRecord, RunRecord
from mulligan.model.evidence import Cause, Refund
from mulligan.model.growth import sizes_over_time
from mulligan.model.resources import GIB, HOUR, MIB, MINUTE, format_amount, format_duration, format_size
from mulligan.model.states import JobState
from mulligan.model.text import plural
from mulligan.policy.advice import memory_to_request
from mulligan.policy.growth import DIMENSION

_OUTLIER_SHARE = 0.05  # Of a table's rows. So few are cheaper to retry than to provide for.
_TIME_HEADROOM = 1.2
_MIN_MEMORY_SAVED = 256 * MIB
_MIN_OVERSIZE_FACTOR = 2
_MIN_SECONDS_TO_TRUST_A_PEAK = 10  # Sampling can miss the peak of a shorter attempt.
_MIN_PREEMPTED_SHARE = 0.1
_MIN_PREEMPTED_SECONDS = 10 * MINUTE
_MIN_NODE_FAILURES = 3
_ONE_CENT = 0.01


class Spending(Struct, frozen=True, order=True):
    """An amount of money and of run time. It sorts by money first."""

    cost: float
    seconds: float

    def __str__(self) -> str:
        return format_money(self.cost) if self.cost >= _ONE_CENT else format_duration(self.seconds)


class SuggestedChange(Struct, omit_defaults=True, rename="camel"):
    """One suggestion. The page words it as "ACTION SPEC_NAME to SETTING", such as "Raise align to memory: 8G"."""

    action: str
    reason: str
    waste: Spending  # What the change would have saved.
    setting: str | None = None  # As a jobs file would say it.
    spec_name: str | None = None  # The table or job.
    cause: Cause | None = None


def suggest_changes(snapshot: RunSnapshot) -> list[SuggestedChange]:
    """Return the changes that this run suggests, starting with the one that would have saved most."""
    rows_by_spec: defaultdict[str, list[JobHistory]] = defaultdict(list)
    for job, attempts in snapshot.histories:
        if attempts and not job.removed:
            rows_by_spec[job.table_name or job.name].append((job, attempts))
    changes = [*_suggest_checkpoints(snapshot), *_suggest_reporting_nodes(snapshot)]
    for spec_name, rows in rows_by_spec.items():
        changes += _suggest_sizes(spec_name, rows, snapshot.run)
    return sorted(changes, key=lambda change: change.waste, reverse=True)


def _suggest_sizes(spec_name: str, rows: list[JobHistory], run: RunRecord) -> Iterator[SuggestedChange]:
    """Yield the changes to the resources of one job or table, judged by the rows that succeeded."""
    succeeded = [(job, attempts) for job, attempts in rows if job.state is JobState.SUCCEEDED]
    if not succeeded:
        return
    causes = {attempt.cause for _, attempts in rows for attempt in attempts}
    for cause in DIMENSION:
        if cause in causes:
            yield from _suggest_raising(spec_name, succeeded, cause)
    if Cause.MEMORY not in causes:
        yield from _suggest_less_memory(spec_name, succeeded, run)


def _suggest_raising(spec_name: str, rows: list[JobHistory], cause: Cause) -> Iterator[SuggestedChange]:
    """Suggest more of the resource that ran out: enough for every row but the outliers."""
    dimension = DIMENSION[cause]
    requests = {job.requested.get(dimension) for job, _ in rows}
    failures = [attempt for _, attempts in rows for attempt in attempts if attempt.cause is cause]
    # Where each row has a request of its own, one figure would not suit them.
    if len(requests) > 1 or not failures:
        return
    needs = sorted(_amount_needed(attempts, cause, is_only_row=len(rows) == 1) for _, attempts in rows)
    outliers = floor(_OUTLIER_SHARE * len(needs))
    enough = needs[-1 - outliers]
    if enough <= (requests.pop() or 0):
        return
    waste = _total_spent(failures)
    failed_rows = len({attempt.job_id for attempt in failures})
    smallest = min(filter(None, (attempt.resources.get(dimension) for attempt in failures)), default=None)
    subject = f"{failed_rows:,} of {len(rows):,} rows" if len(rows) > 1 else "It"
    limit = f" at {format_amount(dimension, smallest)}" if smallest else ""
    reason = f"{subject} ran out of {dimension}{limit}, wasting {waste}."
    yield SuggestedChange("Raise", reason, waste, f"{dimension}: {format_amount(dimension, enough)}", spec_name, cause)


def _amount_needed(attempts: list[AttemptRecord], cause: Cause, is_only_row: bool) -> float:
    """Estimate how much of a resource a job needs: what it used, with headroom, but no more than it succeeded with."""
    dimension = DIMENSION[cause]
    success = attempts[-1]
    given = success.resources.get(dimension) or 0
    failed_amounts = [attempt.resources.get(dimension) or 0 for attempt in attempts if attempt.cause is cause]
    used = 0
    if cause is Cause.TIMEOUT:
        used = ceil(seconds_run(success) * _TIME_HEADROOM / MINUTE) * MINUTE
    elif cause is Cause.MEMORY and success.peak_memory:
        used = memory_to_request(success.peak_memory)
    # One measurement is little to go on, and one below a size that failed has missed the peak.
    if failed_amounts and (is_only_row or used <= max(failed_amounts)):
        return given
    return min(given, used)


def _suggest_less_memory(spec_name: str, rows: list[JobHistory], run: RunRecord) -> Iterator[SuggestedChange]:
    """Suggest less memory if even the largest peak was far below the request."""
    successes = [attempts[-1] for _, attempts in rows]
    peak = max(attempt.peak_memory or 0 for attempt in successes)
    if not peak or max(map(seconds_run, successes)) < _MIN_SECONDS_TO_TRUST_A_PEAK:
        return
    requested = min(min(job.requested.memory or 0, attempts[-1].resources.memory or 0) for job, attempts in rows)
    enough = memory_to_request(peak)
    if requested < max(_MIN_OVERSIZE_FACTOR * enough, enough + _MIN_MEMORY_SAVED):
        return
    saving = sum(_cost_of_memory_above(enough, attempt, run) for attempt in successes)
    reason = f"It used at most {format_size(peak)} of {format_size(requested)}."
    if saving >= _ONE_CENT:
        reason += f" The excess cost {format_money(saving)}."
    yield SuggestedChange("Lower", reason, Spending(saving, 0), f"memory: {format_size(enough)}", spec_name)


def _cost_of_memory_above(size: int, attempt: AttemptRecord, run: RunRecord) -> float:
    pool = run.pools.get(attempt.pool)
    price_per_gib_hour = pool.price.memory if pool and pool.price else 0
    periods = sizes_over_time(attempt.resources, attempt.grown or (), attempt.started or 0, attempt.ended or 0)
    excess_byte_seconds = sum(max(0, (held.memory or 0) - size) * seconds for held, seconds in periods)
    return price_per_gib_hour * excess_byte_seconds / GIB / HOUR


def _suggest_checkpoints(snapshot: RunSnapshot) -> Iterator[SuggestedChange]:
    """Suggest saving progress if preemptions wasted a notable part of the run time."""
    lost = [attempt for attempt in snapshot.attempts() if attempt.cause is Cause.PREEMPTED and is_wasted(attempt)]
    waste = _total_spent(lost)
    total_seconds = _total_spent(snapshot.attempts()).seconds
    if waste.seconds >= max(_MIN_PREEMPTED_SECONDS, _MIN_PREEMPTED_SHARE * total_seconds):
        reason = f"Starting again after {plural(len(lost), 'preemption')} wasted {waste}."
        yield SuggestedChange("Save progress under", reason, waste, "$MULLIGAN_CHECKPOINT", cause=Cause.PREEMPTED)


def _suggest_reporting_nodes(snapshot: RunSnapshot) -> Iterator[SuggestedChange]:
    """Name each node that was to blame for several failures."""
    failures_by_node: defaultdict[str, list[AttemptRecord]] = defaultdict(list)
    for attempt in snapshot.attempts():
        if attempt.node and (attempt.cause is Cause.NODE or attempt.refund is Refund.NODE):
            failures_by_node[attempt.node].append(attempt)
    for node, failures in failures_by_node.items():
        if len(failures) >= _MIN_NODE_FAILURES:
            waste = _total_spent(failures)
            reason = f"It was to blame for {len(failures):,} failures, wasting {waste}."
            yield SuggestedChange("Tell an administrator about the node", reason, waste, node)


def _total_spent(attempts: Iterable[AttemptRecord]) -> Spending:
    cost = 0.0
    seconds = 0.0
    for attempt in attempts:
        cost += attempt.cost or 0
        seconds += seconds_run(attempt)
    return Spending(cost, seconds)
