import json
from collections.abc import Iterator
from typing import Any

import click
from msgspec.structs import replace

from mulligan.cli import options, terminal
from mulligan.cli.finding import state_for
from mulligan.cli.views.outlook import Outlook
from mulligan.engine.dry_run import DryRun, dry_run
from mulligan.engine.requests import first_jobs, obstacles, requests
from mulligan.engine.runs import plan_from
from mulligan.engine.snapshots import describe
from mulligan.ledger.reports import group_reasons
from mulligan.model.jobs import Plan
from mulligan.model.text import plural


@click.command(cls=options.TakesCommand)
@options.work
@click.option("--show-requests", is_flag=True, help="Print what each backend would be sent. It needs no credentials.")
@options.as_json
@options.state
def check(show_requests: bool, as_json: bool, state: str | None, **work: Any) -> None:
    """Validate, show the jobs and their worst case, and say what would run now and why.

    It takes what `run` takes, and launches and changes nothing.

    \b
    Examples:
      mulligan check jobs.yaml
      mulligan check --each samples.csv -- ./align.sh {sample}
    """
    source = options.source_from(**work)
    rehearsal = dry_run(state_for(source, state), source, plan_from(source))
    plan = replace(rehearsal.plan, jobs=[job for job in rehearsal.plan.jobs if not job.absence])
    bundles = describe(plan)
    for warning in [*plan.warnings, *rehearsal.warnings, *(() if show_requests else dict.fromkeys(obstacles(plan)))]:
        terminal.say(warning)
    if show_requests and bundles:
        terminal.say("The lines that unpack a bundle are left out, since they depend on its snapshot.")
    if as_json:
        sent = {"requests": [each for job in plan.jobs for each in requests(plan, job)]} if show_requests else {}
        jobs = (
            job | {"would_run": job["name"] in rehearsal.reasons, "reason": rehearsal.reasons.get(job["name"])}
            for job in Outlook(plan).documents()
        )
        terminal.show_json({"run": plan.name}, jobs=jobs, **sent)
    elif show_requests:
        _show_requests(plan)
    else:
        Outlook(plan).show()
        for line in bundles:
            terminal.show(line)
        terminal.show("", *_describe_what_would_run(rehearsal))


def _describe_what_would_run(rehearsal: DryRun) -> Iterator[str]:
    """Yield a line for each job or table that would run, and then for each that would keep the run from succeeding."""
    jobs = rehearsal.plan.jobs
    reasons = rehearsal.reasons
    yield f"Would run now: {plural(len(reasons), 'job')}" if reasons else "Nothing would run now."
    yield from (
        f"  {line}"
        for line in group_reasons((it.table, it.name, reasons[it.name]) for it in jobs if it.name in reasons)
    )
    for job in jobs:
        if job.absence and not job.absence.is_allowed and job.name not in rehearsal.obstacles:
            yield f"  {job.absence.table}: it is read after its dependencies have run. So far: {job.absence.reason}"
    if stuck := [
        (job.table, job.name, rehearsal.obstacles[job.name]) for job in jobs if job.name in rehearsal.obstacles
    ]:
        yield "The run would not succeed:"
        yield from (f"  {line}" for line in group_reasons(stuck))


def _show_requests(plan: Plan) -> None:
    firsts = first_jobs(plan)
    for each in [each for job in firsts for each in requests(plan, job)]:
        text = json.dumps(each["request"], indent=2) if each["request"] else "This backend cannot show its requests."
        terminal.show(f"# {each['job']} on {each['pool']} ({each['backend']})", *text.splitlines())
    if len(firsts) < len(plan.jobs):
        terminal.say("Only the first row of a table is shown. --json has them all.")
