"""Running a workload under several policies, and working out what each comes to.

mulligan's own policies run on its real engine. The baselines are models of other tools' policies, not those tools.
Every policy's bill is compared with that of an oracle, which knows what each task needs.
"""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from heapq import heappop, heappush
from math import ceil
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import NamedTuple

from msgspec import Struct, convert

from mulligan.engine.controller import Mode
from mulligan.engine.observer import Observer
from mulligan.engine.open_run import Caller, OpenRun
from mulligan.engine.sync import sync_jobs
from mulligan.ledger.lease import Lease
from mulligan.ledger.ledger import Ledger
from mulligan.ledger.records import RunRecord
from mulligan.model.growth import sizes_over_time
from mulligan.model.jobs import Job, JobSpec, Plan, PlanSource
from mulligan.model.pools import Pool, Step
from mulligan.model.resources import HOUR, Resources
from mulligan.model.retry import ALL_FEATURES, LearningFeature, Retry
from mulligan.model.states import RunState
from mulligan.simulation.cluster import EPOCH, VirtualEnvironment
from mulligan.simulation.workload import Outcome, SimulatedAttempt, Simulator, Workload


class Settings(Struct, frozen=True):
    """The features of mulligan that one simulated policy has switched on."""

    learn: frozenset[LearningFeature] = ALL_FEATURES
    has_auto_memory: bool = False
    can_grow: bool = False  # Its pools can raise a running attempt's limits.


SETTINGS: Mapping[str, Settings] = {
    "per-job": Settings(learn=frozenset()),
    "mulligan": Settings(),
    "memory-auto": Settings(has_auto_memory=True),
    "mulligan-growing": Settings(can_grow=True),
    "memory-auto-growing": Settings(has_auto_memory=True, can_grow=True),
}


def play(workload: Workload, settings: Settings) -> Simulator:
    """Run a workload to its end, and return the simulator, which holds what it cost."""
    simulator = Simulator(workload)
    with TemporaryDirectory() as directory, Ledger(directory, in_memory=True) as ledger:
        plan = _plan(workload, settings, directory)
        # Any task fits any free slot. Told of the limit, the engine does not try other sizes on a full cluster.
        source = PlanSource(".", "simulation", max_running=workload.slots)
        store = ledger.add(RunRecord(0, plan.name, "", source, None, RunState.RUNNING, EPOCH, EPOCH))
        with store.transaction():
            records = sync_jobs(store, plan).records
            for record, task in zip(records, workload.tasks, strict=True):
                record.due = EPOCH + task.released
            store.save_jobs(records)
        task_indexes = {job.name: number for number, job in enumerate(plan.jobs)}
        environment = VirtualEnvironment(simulator, task_indexes, settings.can_grow)
        with Lease(store) as lease:
            OpenRun(ledger, store, lease, plan, Caller(environment=environment)).drive(Mode.UNTIL_DONE, Observer())
    return simulator


def _plan(workload: Workload, settings: Settings, directory: str) -> Plan:
    """Make a plan with a job for each task, on a ladder from spot to on-demand.

    The pools pass for local ones, and the VirtualEnvironment puts its own backend behind them.
    """
    spot = Pool("spot", spot=True, price=workload.spot_price)
    regular = Pool("on-demand", price=workload.price)
    ladder = (Step(spot), Step(regular))
    retry = Retry()
    specs = {
        table: JobSpec(
            table,
            "true",
            ladder,
            retry,
            columns=("row",),
            learn=settings.learn,
            has_auto_memory=settings.has_auto_memory,
        )
        for table in dict.fromkeys(task.table for task in workload.tasks)
    }
    jobs = [
        Job(f"{task.table}/{row}", specs[task.table], task.asked, (str(row),))
        for row, task in enumerate(workload.tasks)
    ]
    return Plan("simulation", directory, {pool.name: pool for pool in (spot, regular)}, jobs, frozenset(specs))


_MANY_RETRIES = 5
_FEW_RETRIES = 2
_SPOT_TRIES = 3
_CROMWELL_MEMORY_GROWTH = 2
_OVERSIZE_FACTOR = 4
_RETRIED_BY_NF_CORE = {Outcome.PREEMPTED, Outcome.OUT_OF_MEMORY, Outcome.TIMED_OUT}


class _NextAttempt(NamedTuple):
    """A _NextAttempt is what a baseline chooses for a task."""

    size: Resources
    is_spot: bool


# Given a task's request and its failures so far, a baseline returns the next attempt, or None to give up.
Baseline = Callable[[Resources, Counter[Outcome]], _NextAttempt | None]


def _blind_spot(request: Resources, failures: Counter[Outcome]) -> _NextAttempt | None:
    """Retry anything, always on spot and at the same size."""
    if failures.total() > _MANY_RETRIES:
        return None
    return _NextAttempt(request, is_spot=True)


def _dsub(request: Resources, failures: Counter[Outcome]) -> _NextAttempt | None:
    """Retry anything at the same size, and leave spot after a few attempts."""
    if failures.total() > _MANY_RETRIES:
        return None
    return _NextAttempt(request, is_spot=failures.total() < _SPOT_TRIES)


def _nf_core(request: Resources, failures: Counter[Outcome]) -> _NextAttempt | None:
    """Retry only what looks like a kill, and multiply the memory and the time by the attempt's number."""
    if failures.total() > _MANY_RETRIES or not failures.keys() <= _RETRIED_BY_NF_CORE:
        return None
    number = failures.total() + 1
    return _NextAttempt(_multiply(request, memory=number, time=number), is_spot=number <= _SPOT_TRIES)


def _cromwell(request: Resources, failures: Counter[Outcome], has_time_limit: bool = True) -> _NextAttempt | None:
    """Count preemptions apart from other failures, and give more memory after each kill."""
    preemptions = failures[Outcome.PREEMPTED]
    if failures.total() - preemptions > _FEW_RETRIES:
        return None
    size = _multiply(request, memory=_CROMWELL_MEMORY_GROWTH ** failures[Outcome.OUT_OF_MEMORY], time=1)
    if not has_time_limit:
        size = size.with_amount("time", None)
    return _NextAttempt(size, is_spot=preemptions < _SPOT_TRIES)


def _oversized_on_demand(request: Resources, failures: Counter[Outcome]) -> _NextAttempt | None:
    """Model a user who avoids failures by never using spot, and by asking for far too much."""
    if failures.total() > _FEW_RETRIES:
        return None
    return _NextAttempt(_multiply(request, memory=_OVERSIZE_FACTOR, time=_OVERSIZE_FACTOR), is_spot=False)


def _multiply(request: Resources, memory: float, time: float) -> Resources:
    return Resources(
        cpus=request.cpus,
        memory=ceil(request.memory * memory) if request.memory else None,
        time=request.time * time if request.time else None,
    )


BASELINES: Mapping[str, Baseline] = {
    "blind-spot": _blind_spot,
    "dsub": _dsub,
    "nf-core": _nf_core,
    "cromwell": _cromwell,
    "cromwell-untimed": partial(_cromwell, has_time_limit=False),
    "on-demand-4x": _oversized_on_demand,
}
POLICIES = (*BASELINES, *SETTINGS)


class PolicyResult(Struct, frozen=True):
    """A PolicyResult holds one policy's figures. It is public as JSON. A ratio with nothing to divide by is None."""

    policy: str
    finished: float | None  # The share that finished, of the jobs that have no bug.
    cost: float
    matched_cost: float | None  # The cost, over the oracle's for the same finished jobs.
    time: float
    attempts: float
    wasted_memory: float | None  # Over what the requests would leave unused if every job ran once.
    killed: float  # The share of jobs that ever ran out of memory.


def compare(workloads: Sequence[Workload], policies: Sequence[str], pool: Executor | None = None) -> list[PolicyResult]:
    """Run every workload under each policy, and return each policy's figures as means over the workloads.

    Each run has its own seeded luck, so the figures are the same whether or not a pool runs them side by side.
    """
    oracle_bills = [_oracle_bills(workload) for workload in workloads]
    map_calls = pool.map if pool else map
    by_policy = [map_calls(partial(_figures_of, policy), workloads, oracle_bills) for policy in policies]
    results = []
    for policy, per_workload in zip(policies, map(list, by_policy), strict=True):
        means = {name: _mean([figures[name] for figures in per_workload]) for name in per_workload[0]}
        results.append(convert({"policy": policy, **means}, PolicyResult))
    return results


def _figures_of(policy: str, workload: Workload, oracle_bills: dict[int, float]) -> dict[str, float | None]:
    return _measure(_run_policy(workload, policy), oracle_bills)


def _run_policy(workload: Workload, policy: str) -> Simulator:
    if policy in BASELINES:
        return _run_baseline(workload, BASELINES[policy])
    return play(workload, SETTINGS[policy])


class _Event(NamedTuple):
    """An _Event is the release of a task or, if it has a node and an outcome, the end of one of its attempts."""

    time: float
    task_index: int
    node: int | None = None
    outcome: Outcome | None = None


def _run_baseline(workload: Workload, baseline: Baseline) -> Simulator:
    """Launch the tasks in order as nodes come free, with each retry at the back of the queue."""
    simulator = Simulator(workload)
    failures = [Counter[Outcome]() for _ in workload.tasks]
    free_nodes = list(range(workload.slots))
    queue = deque[int]()
    events = sorted(_Event(task.released, index) for index, task in enumerate(workload.tasks))  # A heap.
    while events:
        event = heappop(events)
        if event.node is not None:
            free_nodes.append(event.node)
        if event.outcome is not Outcome.SUCCEEDED:
            queue.append(event.task_index)
            if event.outcome:
                failures[event.task_index][event.outcome] += 1
        while queue and free_nodes:
            index = queue.popleft()
            choice = baseline(workload.tasks[index].asked, failures[index])
            if choice:
                node = free_nodes.pop(simulator.random.randrange(len(free_nodes)))
                attempt = simulator.run_attempt(index, choice.size, choice.is_spot, event.time, node)
                heappush(events, _Event(attempt.ended, index, node, attempt.outcome))
    return simulator


def _oracle_bills(workload: Workload) -> dict[int, float]:
    """Return what the oracle pays for each task that has no bug, by the task's index.

    It knows each task's needs and the odds on spot, though not the draws, and it meets no fault but preemption.
    """
    simulator = Simulator(workload)
    _, outage_end = workload.outage
    bills: dict[int, float] = {}
    for index, task in enumerate(workload.tasks):
        if task.has_bug:
            continue
        size = Resources(task.asked.cpus, ceil(task.peak))
        seconds = task.duration + workload.start_up
        odds, mean_seconds = workload.lifetimes.odds_and_mean(seconds)
        cost_on_spot = workload.spot_price.of(size, HOUR) * mean_seconds
        expected_saving = workload.price.of(size, HOUR) * seconds * odds
        is_spot = cost_on_spot < expected_saving
        bills[index] = 0
        while True:
            attempt = simulator.run_attempt(index, size, is_spot, now=outage_end, node=None)
            bills[index] += attempt.cost
            if attempt.outcome is Outcome.SUCCEEDED:
                break
    return bills


def _measure(simulator: Simulator, oracle_bills: dict[int, float]) -> dict[str, float | None]:
    """Return the figures of a PolicyResult for one finished simulation."""
    workload = simulator.workload
    attempts = simulator.attempts
    finished = [attempt.task_index for attempt in attempts if attempt.outcome is Outcome.SUCCEEDED]
    killed = {attempt.task_index for attempt in attempts if attempt.outcome is Outcome.OUT_OF_MEMORY}
    cost = sum(attempt.cost for attempt in attempts)
    wasted = sum(_wasted_memory(workload, attempt) for attempt in attempts)
    wasted_by_requests = sum(
        max(0, (task.asked.memory or 0) - task.peak) * task.duration for task in workload.tasks if not task.has_bug
    )
    return {
        "finished": _ratio(len(finished), len(oracle_bills)),
        "cost": cost,
        "matched_cost": _ratio(cost, sum(oracle_bills[index] for index in finished)),
        "time": max(attempt.ended for attempt in attempts),
        "attempts": len(attempts),
        "wasted_memory": _ratio(wasted, wasted_by_requests),
        "killed": len(killed) / len(workload.tasks),
    }


def _wasted_memory(workload: Workload, attempt: SimulatedAttempt) -> float:
    """Return the byte-seconds that a success had above its peak, or all that a kill for memory threw away."""
    if attempt.outcome not in (Outcome.SUCCEEDED, Outcome.OUT_OF_MEMORY):
        return 0
    needed = workload.tasks[attempt.task_index].peak if attempt.outcome is Outcome.SUCCEEDED else 0
    periods = sizes_over_time(attempt.size, attempt.growths, attempt.started + workload.start_up, attempt.ended)
    return sum(max(0, (size.memory or 0) - needed) * seconds for size, seconds in periods)


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
