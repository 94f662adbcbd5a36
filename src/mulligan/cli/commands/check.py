"""`mulligan check`, which shows what a plan would do and the worst that it allows."""

import json
import shlex
import time
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from itertools import groupby
from math import inf
from typing import Any

import click
from msgspec.structs import asdict, replace

from mulligan import policy
from mulligan.cli import options, terminal
from mulligan.engine import bundle_snapshots
from mulligan.engine.dry_run import DryRun, dry_run, first_jobs, preflight, requests
from mulligan.engine.learning import deadline_time
from mulligan.engine.plans import plan_from
from mulligan.engine.secrets import masked_document
from mulligan.ledger.documents import describe_values, group_reasons
from mulligan.ledger.ledger import state_directory_for
from mulligan.model.commands import fill
from mulligan.model.evidence import Cause
from mulligan.model.jobs import Command, Job, JobSpec, Plan, Script
from mulligan.model.resources import DIMENSIONS, NO_RESOURCES, Resources, format_resources
from mulligan.model.text import mask_document, plural
from mulligan.policy.worst_case import WorstCase

_MAX_SPECS_SHOWN = 50
_MAX_DEPENDENCIES_NAMED = 6
_MAX_COMMAND_LENGTH = 100


@click.command(cls=options.PlanCommand)
@options.plan_source
@click.option("--show-requests", is_flag=True, help="Print what each backend would be sent. It needs no credentials.")
@options.as_json
@options.state
def check(show_requests: bool, as_json: bool, state: str | None, **source_flags: Any) -> None:
    """Validate, show the jobs and their worst case, and say what would run now and why.

    It takes what `run` takes, and launches and changes nothing.

    \b
    Examples:
      mulligan check jobs.yaml
      mulligan check --each samples.csv -- ./align.sh {sample}
    """
    source = options.source_from(**source_flags)
    forecast = dry_run(state_directory_for(source, state), source, plan_from(source))
    plan = replace(forecast.plan, jobs=[job for job in forecast.plan.jobs if not job.absence])
    bundle_lines = bundle_snapshots.describe(plan)
    warnings = [*plan.warnings, *forecast.warnings]
    if not show_requests:
        warnings += preflight(plan)
    elif bundle_lines:
        warnings.append("The lines that unpack a bundle are left out, since they depend on its snapshot.")
    for warning in warnings:
        terminal.say(warning)
    if as_json:
        _show_json(plan, forecast.reasons, show_requests)
    elif show_requests:
        _show_requests(plan)
    else:
        _show_jobs(plan)
        _show_totals(plan)
        terminal.show(*bundle_lines)
        terminal.show("", *_describe_dry_run(forecast))


class _PolicyCache:
    """A _PolicyCache gives each job's retry policy and worst case.

    It remembers only the last ladder and retry settings. Neighbouring jobs nearly always share those very objects, so
    a large table is worked out once.
    """

    def __init__(self) -> None:
        self._spec: JobSpec | None = None

    def retry_policy(self, job: Job) -> policy.RetryPolicy:
        self._switch_to(job.spec)
        return self._retry_policy

    def worst_case(self, job: Job) -> WorstCase:
        self._switch_to(job.spec)
        return self._worst_case_from(job.resources)

    def _switch_to(self, spec: JobSpec) -> None:
        if self._spec is None or spec.ladder is not self._spec.ladder or spec.retry is not self._spec.retry:
            self._spec = spec
            self._retry_policy = policy.RetryPolicy.of(spec.ladder, spec.retry)
            self._worst_case_from = lru_cache(partial(policy.worst_case, self._retry_policy))


def _show_json(plan: Plan, reasons: Mapping[str, str], show_requests: bool) -> None:
    """Print the plan as JSON. `reasons` has the jobs that would run now, and why."""
    cache = _PolicyCache()
    jobs = (_job_document(job, reasons.get(job.name), cache) for job in plan.jobs)
    run = {"run": plan.name, "params": mask_document(plan.params)}
    if show_requests:
        # All are built before anything is printed, since building one can fail.
        all_requests = [request for job in plan.jobs for request in requests(plan, job)]
        terminal.show_json(run, jobs=jobs, requests=all_requests)
    else:
        terminal.show_json(run, jobs=jobs)


def _job_document(job: Job, reason: str | None, cache: _PolicyCache) -> dict[str, Any]:
    """Return one job of `check --json`. `reason` is why it would run now, or None if it would not."""
    command = _command_for_row(job)
    steps = cache.retry_policy(job).steps
    worst_case = cache.worst_case(job)
    return {
        "name": job.name,
        "would_run": reason is not None,
        "reason": reason,
        "command": None if isinstance(command, Script) else masked_document(command, job),
        "script": command.path if isinstance(command, Script) else None,
        "row": masked_document(job.row, job),
        "needs": job.needs,
        "after_any": job.after_any,
        "resources": asdict(job.resources),
        "ladder": [{"pool": step.pool.name, "tries": _none_if_unlimited(step.tries)} for step in steps],
        "worst_case": {
            "attempts": _none_if_unlimited(worst_case.attempts),
            "resources": asdict(worst_case.resources),
            "cost": worst_case.cost,
        },
    }


def _show_requests(plan: Plan) -> None:
    """Print what each pool's backend would be sent for each job, or for the first row of each table."""
    jobs = first_jobs(plan)
    previews = [preview for job in jobs for preview in requests(plan, job)]
    for preview in previews:
        request = preview["request"]
        text = json.dumps(request, indent=2) if request else "This backend cannot show its requests."
        terminal.show(f"# {preview['job']} on {preview['pool']} ({preview['backend']})", *text.splitlines())
    if len(jobs) < len(plan.jobs):
        terminal.say("Only the first row of a table is shown. --json has them all.")


def _show_jobs(plan: Plan) -> None:
    """Print a paragraph for each job of the file. A table is described by its first row."""
    terminal.show_headline(
        f'Run "{plan.name}"{describe_values(plan.params)}', "is valid", f": {plural(len(plan.jobs), 'job')}"
    )
    cache = _PolicyCache()
    jobs_by_spec = [list(jobs) for _, jobs in groupby(plan.jobs, key=lambda job: job.spec.name)]
    previous_retries = None
    for jobs in jobs_by_spec[:_MAX_SPECS_SHOWN]:
        first = jobs[0]
        rows = f" ({plural(len(jobs), 'row')}, starting with {first.name})" if first.table else ""
        retry_policy = cache.retry_policy(first)
        retries = _describe_retries(retry_policy)
        facts = [
            *_describe_job(first),
            ("ladder", _describe_ladder(retry_policy)),
            ("retries", "as above" if retries == previous_retries else retries),
            ("at worst", _describe_worst_case(cache.worst_case(first), first.resources)),
        ]
        terminal.show("", first.spec.name + rows, *terminal.align_columns(facts))
        previous_retries = retries
    if len(jobs_by_spec) > _MAX_SPECS_SHOWN:
        terminal.show("", f"and {len(jobs_by_spec) - _MAX_SPECS_SHOWN:,} more; --json lists them all")


def _show_totals(plan: Plan) -> None:
    """Print the worst case of the whole run, and its limits on cost and time."""
    worst_cases = list(map(_PolicyCache().worst_case, plan.jobs))
    attempts = sum(worst_case.attempts for worst_case in worst_cases)
    costs = [worst_case.cost for worst_case in worst_cases]
    cost = None if None in costs else sum(filter(None, costs))
    terminal.show("", f"At worst, in all: {_describe_attempts(attempts, cost)}")
    if plan.max_cost is not None:
        terminal.show(f"Launches stop at a cost of {terminal.format_money(plan.max_cost)}.")
    if plan.deadline:
        deadline = deadline_time(plan.deadline, time.time())
        terminal.show(f"Started now, its deadline is {terminal.format_time(deadline)}.")


def _describe_dry_run(forecast: DryRun) -> Iterator[str]:
    """Yield a line for each job or table that would run, and then for each that would keep the run from succeeding."""

    def lines(reasons: Mapping[str, str]) -> Iterator[str]:
        jobs = ((job.table, job.name, reasons[job.name]) for job in forecast.plan.jobs if job.name in reasons)
        return (f"  {line}" for line in group_reasons(jobs))

    yield f"Would run now: {plural(len(forecast.reasons), 'job')}" if forecast.reasons else "Nothing would run now."
    yield from lines(forecast.reasons)
    for job in forecast.plan.jobs:
        if job.absence and not job.absence.is_allowed and job.name not in forecast.obstacles:
            yield f"  {job.absence.table}: its rows are read once its dependencies have run"
    if forecast.obstacles:
        yield "The run would not succeed:"
        yield from lines(forecast.obstacles)


def _describe_job(job: Job) -> Iterator[tuple[str, str]]:
    """Yield a label and a value for the job's command, dependencies and resources."""
    if job.spec.command:
        yield "run", _first_line(masked_document(_command_for_row(job), job))
    if job.needs:
        yield "needs", terminal.join_names(job.needs, _MAX_DEPENDENCIES_NAMED)
    if job.after_any:
        yield "after any", terminal.join_names(job.after_any, _MAX_DEPENDENCIES_NAMED)
    if job.resources != NO_RESOURCES:
        yield "asks for", format_resources(job.resources)
    if job.spec.has_auto_memory:
        yield "memory", "auto: learned from the peaks of its siblings and of earlier runs"


def _describe_ladder(retry_policy: policy.RetryPolicy) -> str:
    steps = (
        step.pool.name if step.tries == inf else f"{step.pool.name} x{step.tries:g}" for step in retry_policy.steps
    )
    return ", then ".join(steps)


def _describe_retries(retry_policy: policy.RetryPolicy) -> str:
    """List the causes that are retried, each with its budget."""
    budgets = ((cause, retry_policy.by_cause[cause].retries) for cause in Cause if cause in retry_policy.only)
    return ", ".join(f"{cause} {_none_if_unlimited(count) or 'any'}" for cause, count in budgets if count) or "none"


def _describe_worst_case(worst_case: WorstCase, requested: Resources) -> str:
    """Say how many attempts a job could take, what they could cost, and how large they could grow."""
    description = _describe_attempts(worst_case.attempts, worst_case.cost)
    largest = worst_case.resources
    for dimension in DIMENSIONS:  # An amount of zero is no request.
        largest = largest.with_amount(dimension, largest.get(dimension) or None)
    return (
        description
        if largest in (requested, NO_RESOURCES)
        else f"{description}, growing to {format_resources(largest)}"
    )


def _describe_attempts(count: float, cost: float | None) -> str:
    attempts = "unlimited attempts" if count == inf else plural(int(count), "attempt")
    return f"{attempts} and {terminal.format_money(cost)}" if cost else attempts


def _command_for_row(job: Job) -> Command:
    """Return the job's command, with the placeholders filled in if it is a list of arguments."""
    command = job.spec.command
    if not isinstance(command, tuple):
        return command
    variables = job.variables
    return tuple(fill(argument, variables) for argument in command)


def _first_line(command: Command) -> str:
    """Shorten a command to one line, which ends in "..." if anything was left out."""
    if isinstance(command, Script):
        return " ".join([command.path, *map(shlex.quote, mask_document(command.arguments))])
    text = command.strip() if isinstance(command, str) else shlex.join(command)
    start = text.partition("\n")[0][:_MAX_COMMAND_LENGTH]
    return start if start == text else f"{start} ..."


def _none_if_unlimited(count: float) -> int | None:
    return None if count == inf else int(count)
