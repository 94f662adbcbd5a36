"""The report's suggestions of what to change before the next run."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct

from mulligan.cli.report.snapshot import RunSnapshot, is_wasted, seconds_run
from mulligan.cli.terminal import format_money
from mulligan.ledger.records import AttemptRecord, RunRecord
from mulligan.ledger.size_advice import GroupKey, advise_run, keys_that_concern
from mulligan.model.evidence import Cause, Refund
from mulligan.model.growth import sizes_over_time
from mulligan.model.resources import GIB, HOUR, MINUTE, format_duration
from mulligan.model.text import plural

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
    setting: str | None = None  # As a jobs file, a flag or sbatch would say it.
    spec_name: str | None = None  # The table or job.
    more_than: str | None = None  # If the need is not known, what was too little. The setting is then a guess.
    jobs: list[int] = []  # The positions, among the run's, of the jobs that gave cause for it.
    is_for_some_rows: bool = False


def suggest_changes(snapshot: RunSnapshot) -> list[SuggestedChange]:
    """Return the changes that this run suggests, starting with the one that would have saved most."""
    changes = [*_suggest_sizes(snapshot), *_suggest_checkpoints(snapshot), *_suggest_reporting_nodes(snapshot)]
    return sorted(changes, key=lambda change: change.waste, reverse=True)


def _suggest_sizes(snapshot: RunSnapshot) -> Iterator[SuggestedChange]:
    """Yield the advice on sizes, each with the jobs that it concerns and what it would have saved."""
    all_advice = advise_run(snapshot.run, snapshot.histories)
    concerned: dict[GroupKey, list[int]] = {key: [] for key in all_advice}
    for position, (job, attempts) in enumerate(snapshot.histories):
        for key in keys_that_concern(job, attempts, all_advice):
            concerned[key].append(position)
    for key, positions in concerned.items():
        spec_name, cause, _ = key
        advice = all_advice[key]
        size = advice.size
        attempts = [attempt for position in positions for attempt in snapshot.histories[position][1]]
        if size.is_less:
            excess = attempts if cause is Cause.MEMORY else ()
            waste = Spending(sum(_cost_of_memory_above(size.amount or 0, each, snapshot.run) for each in excess), 0)
            saving = f" The excess cost {waste}." if waste.cost >= _ONE_CENT else ""
        else:
            waste = _total_spent(attempt for attempt in attempts if attempt.cause is cause and is_wasted(attempt))
            saving = f" Running out wasted {waste}." if waste.seconds else ""
        yield SuggestedChange(
            action="Lower" if size.is_less else "Raise",
            reason=advice.reason + saving,
            waste=waste,
            setting=advice.setting,
            spec_name=spec_name,
            more_than=advice.too_little,
            jobs=positions,
            is_for_some_rows=not advice.is_for_whole_table,
        )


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
        yield SuggestedChange("Save progress under", reason, waste, "$MULLIGAN_CHECKPOINT")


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
