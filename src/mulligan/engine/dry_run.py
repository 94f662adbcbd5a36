"""Dry runs: what `run` would do now, and what each backend would be sent, without launching or moving anything."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from mulligan.backends.base import Launch, UnsupportedJobError
from mulligan.backends.registry import backend_class, shares_a_disk
from mulligan.engine import runs
from mulligan.engine.graph import Graph, JobNode
from mulligan.engine.launch_builder import first_launch
from mulligan.engine.plans import full_plan
from mulligan.engine.results.outputs import Outputs
from mulligan.engine.results.staleness import CheckMode
from mulligan.engine.results.tracker import ResultTracker
from mulligan.engine.secrets import masked_document
from mulligan.ledger.documents import count_states
from mulligan.ledger.ledger import Ledger
from mulligan.ledger.records import JobRecord
from mulligan.model.errors import InputError, MulliganError
from mulligan.model.jobs import Job, Plan, PlanSource, Script
from mulligan.model.states import LIVE, JobState

_NOT_YET_RUN = "it has not run yet"
_SDKS = {"databricks": "databricks-sdk", "google-batch": "google-cloud-batch", "kubernetes": "kubernetes"}


class _RefusalError(InputError):
    """A pool's backend would refuse to send a job, whatever machine the controller is on."""


def requests(plan: Plan, job: Job) -> Iterator[dict[str, Any]]:
    """Yield the request for a job's first attempt in each pool of its ladder that it fits, with secrets masked."""
    for launch in _first_launches(plan, job):
        pool = launch.handle.pool
        request = masked_document(_preview(launch), job)
        yield {"job": job.name, "pool": pool.name, "backend": pool.backend, "request": request}


def _first_launches(plan: Plan, job: Job) -> Iterator[Launch]:
    seen = set()
    for step in job.spec.ladder:
        pool = step.pool
        size = job.resources.at_least(step.floor)
        if (pool.name, size) not in seen and not size.exceeding(pool.max):
            seen.add((pool.name, size))
            yield first_launch(plan, job, pool, size)


def first_jobs(plan: Plan) -> list[Job]:
    """Return the first row of each table, and each job that is in no table."""
    return [next(jobs) for _, jobs in groupby(plan.jobs, key=lambda job: job.spec.name)]


def preflight(plan: Plan) -> list[str]:
    """Return a warning for each web service that would refuse one of the plan's jobs, or that cannot be checked.

    Raise InputError if a job would be refused in all of its pools.
    """
    services = {pool.name for pool in plan.pools.values() if not shares_a_disk(pool.backend)}
    warnings: list[str] = []
    refusals: list[str] = []
    for job in first_jobs(plan) if services else ():
        if any(step.pool.name in services for step in job.spec.ladder):
            errors = list(map(_preview_error, _first_launches(plan, _as_sent(job))))
            can_run_nowhere = all(isinstance(error, _RefusalError) for error in errors)
            (refusals if can_run_nowhere else warnings).extend(str(error) for error in errors if error)
    if refusals:
        raise InputError("\n".join(dict.fromkeys(refusals)))
    return list(dict.fromkeys(warnings))


def _as_sent(job: Job) -> Job:
    """Return a job without the script and the workdir that its bundle takes care of, since no backend sees those."""
    if not job.spec.bundle:
        return job
    command = "true" if isinstance(job.spec.command, Script) else job.spec.command
    return replace(job, spec=replace(job.spec, command=command, workdir="."))


def _preview_error(launch: Launch) -> InputError | None:
    try:
        _preview(launch)
    except InputError as error:
        return error
    return None


def _preview(launch: Launch) -> dict[str, Any] | None:
    """Return the request that a launch's backend would send, or None if it has none to show."""
    pool = launch.handle.pool
    try:
        request = backend_class(pool.backend).preview(launch)
        return None if request is None else dict(request)
    except MulliganError as error:
        kind = _RefusalError if isinstance(error, UnsupportedJobError) else InputError
        raise kind(f'"{launch.job}" cannot run on {pool.name}: {error}') from None
    except ImportError as error:
        fix = f"pip install {_SDKS[pool.backend]}" if pool.backend in _SDKS else f"install what provides {error.name}"
        raise InputError(f"To check what is sent to {pool.name}: {fix}") from None


class DryRun(Struct, frozen=True):
    """What `run` would do now with each job."""

    plan: Plan  # With the rows that the run has.
    reasons: dict[str, str]  # By job, for those that would run.
    obstacles: dict[str, str] = {}  # By job, for those that would keep the run from succeeding.
    warnings: list[str] = []


def dry_run(state: str, source: PlanSource, plan: Plan) -> DryRun:
    """Work out what `run` would do now, on a copy of the ledger. Raise InputError for whatever it would refuse."""
    has_files = any(job.spec.outputs or job.spec.staging or job.spec.sources or job.absence for job in plan.jobs)
    if not (has_files or Ledger.exists_in(state)):
        return DryRun(plan, {job.name: _NOT_YET_RUN for job in plan.jobs if job.name not in plan.left_out})
    with Ledger.scratch_copy(state) as ledger, ledger.transaction():
        store = runs.rehearse_take_run(ledger, source, plan)
        plan = full_plan(store, plan)
        results = ResultTracker(store, plan, Outputs(store, plan.directory), CheckMode.ATTENDED, is_dry_run=True)
        results.refuse_conflicts(is_starting=True)
        warnings = list(results.warnings())
        reasons = _reasons_to_run(
            Graph(results.nodes, count_states(store), submits_ahead=False, tables=plan.table_sources)
        )
    reasons = {name: reason for name, reason in reasons.items() if name not in plan.left_out}
    obstacles = {node.record.name: reason for node in results.nodes if (reason := _obstacle(node.record))}
    return DryRun(plan, reasons, obstacles, warnings)


def _reasons_to_run(graph: Graph) -> dict[str, str]:
    """Let every job that can start succeed, and return why each would."""
    reasons = {}
    graph.propagate(*graph.nodes)
    _succeed(graph, [node for node in graph.nodes if node.record.state in LIVE])
    late = [node for node in graph.nodes if node.job.absence and node.unmet]
    while graph.ready or any(node.record.state is JobState.HELD for node in late):
        ready = list(graph.ready)
        graph.ready.clear()
        for node in ready:
            record = node.record
            reasons[record.name] = record.stale or ("it has attempts left" if record.attempts else _NOT_YET_RUN)
        # Their parents may write the rows that they stand for.
        _succeed(graph, ready + [node for node in late if node.record.state is JobState.HELD])
    return reasons


def _succeed(graph: Graph, nodes: list[JobNode]) -> None:
    """Pretend that these jobs have succeeded."""
    for node in nodes:
        node.record.stale = None
        if node.record.state is JobState.HELD:
            graph.set_state(node, JobState.WAITING)
        graph.set_state(node, JobState.SUCCEEDED)
    graph.propagate(*nodes)


def _obstacle(record: JobRecord) -> str | None:
    """Say why a job would keep the run from succeeding, if it would."""
    if record.state is JobState.SUCCEEDED:
        return record.stale and f"{record.stale}, but it has `rerun: false` or `retry: 0`"
    if record.state is JobState.HELD:
        return record.note
    return "it gave up" if record.state in (JobState.FAILED, JobState.CANCELLED) else None
