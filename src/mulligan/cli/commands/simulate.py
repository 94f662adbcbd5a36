"""`mulligan simulate`, which compares retry policies on a scenario, a trace or a past run."""

import os
from collections.abc import Sequence

import click
from msgspec.structs import asdict, replace

from mulligan.cli import options, terminal
from mulligan.cli.lookup import view_run
from mulligan.model.errors import InputError
from mulligan.model.resources import format_duration
from mulligan.model.text import did_you_mean, plural
from mulligan.simulation import scenarios
from mulligan.simulation.comparison import BASELINES, POLICIES, PolicyResult, compare
from mulligan.simulation.replay import read_run, read_trace
from mulligan.simulation.workers import worker_pool
from mulligan.simulation.workload import DEFAULT_JUMP_SHARE, DEFAULT_REFUSAL_SHARE, Lifetimes, Workload

_HEADER = ("POLICY", "FINISHED", "COST", "VS ORACLE", "TIME", "ATTEMPTS", "IDLE MEMORY", "OOM-KILLED")
_SHARE = click.FloatRange(0, 1)
_JOBS_FILE_SUFFIXES = (".yaml", ".yml", ".json", ".sbatch")


@click.command()
@click.argument("workload_name", required=False, metavar="[SCENARIO | TRACE]")
@click.option("--policy", "policies", multiple=True, type=click.Choice(POLICIES), help="Only these. May be repeated.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="The first seed. Default: 0.")
@click.option("--seeds", type=click.IntRange(1, 1000), default=1, metavar="N", help="Average over this many.")
@click.option("--slots", type=click.IntRange(1, 100_000), metavar="N", help="How many attempts can run at once.")
@click.option("--lifetimes", metavar="CSV", help="Spot machines' lifetimes: the columns lifetime_s and preempted.")
@click.option(
    "--jumps", type=_SHARE, default=DEFAULT_JUMP_SHARE, help="The share of jobs whose memory jumps. Default: 0.25."
)
@click.option(
    "--refusals", type=_SHARE, default=DEFAULT_REFUSAL_SHARE, help="The share of resizes refused. Default: 0.1."
)
@options.as_json
@options.which_run
def simulate(
    workload_name: str | None,
    policies: tuple[str, ...],
    seed: int,
    seeds: int,
    slots: int | None,
    lifetimes: str | None,
    jumps: float,
    refusals: float,
    as_json: bool,
    run_name: str | None,
    state: str | None,
) -> None:
    """Compare retry policies on a virtual clock.

    The work is a scenario (calm, spot-storm, undersized, bad-day), a Nextflow trace, or by default a past run.
    mulligan's policies are played by its real engine. The others are models of other tools' policies.

    \b
    Examples:
      mulligan simulate bad-day
      mulligan simulate pipeline_info/trace.txt
      mulligan simulate --run nightly --policy mulligan --policy memory-auto
    """
    if workload_name and run_name:
        raise InputError(f'Simulate either "{workload_name}" or the run "{run_name}", not both.')
    spot_lifetimes = Lifetimes.read(lifetimes) if lifetimes else Lifetimes()
    all_seeds = range(seed, seed + seeds)
    if name := _scenario_name(workload_name):
        workloads = [scenarios.scenario(name, each_seed, spot_lifetimes) for each_seed in all_seeds]
    else:
        name, recorded = _read_workload(workload_name, run_name, state)
        workloads = [replace(recorded, seed=each_seed, lifetimes=spot_lifetimes) for each_seed in all_seeds]
    workloads = [
        replace(workload, slots=slots or workload.slots, jump_share=jumps, refusal_share=refusals)
        for workload in workloads
    ]
    with worker_pool() as pool:
        results = compare(workloads, policies or POLICIES, pool)
    jobs = len(workloads[0].tasks)
    if as_json:
        terminal.show_json({"workload": name, "jobs": jobs, "seeds": list(all_seeds)}, policies=map(asdict, results))
    else:
        terminal.show(f"{name}: {plural(jobs, 'job')} on {plural(workloads[0].slots, 'slot')}, {plural(seeds, 'seed')}")
        _show_results(results)


def _scenario_name(argument: str | None) -> str | None:
    """Return the scenario that the argument names, however it is spelt, unless a file has that name."""
    if not argument or os.path.isfile(argument):
        return None
    name = argument.lower().replace(" ", "-").replace("_", "-")
    return name if name in scenarios.NAMES else None


def _read_workload(path: str | None, run_name: str | None, state: str | None) -> tuple[str, Workload]:
    """Read a Nextflow trace or a past run, and return its name too. The path of a jobs file means its latest run."""
    if path and not os.path.exists(path):
        hint = did_you_mean(path, scenarios.NAMES) or " For a past run, use --run."
        raise InputError(f'"{path}" is neither a file nor one of the scenarios: {", ".join(scenarios.NAMES)}.{hint}')
    warnings: list[str] = []
    if path and not path.endswith(_JOBS_FILE_SUFFIXES):
        name = path
        workload = read_trace(path, warnings)
    else:
        with view_run(state, run_name or path) as (_, store):
            name = store.name
            workload = read_run(store, warnings)
    for warning in warnings:
        terminal.say(warning)
    return name, workload


def _show_results(results: Sequence[PolicyResult]) -> None:
    rows = [_HEADER, *map(_result_row, results)]
    terminal.show("", *terminal.align_columns(rows, right=range(1, len(_HEADER)), indent=""))
    terminal.show("", "Idle memory is relative to what the jobs' own requests leave unused.")
    terminal.show("Those that end in -growing are on pools that can raise a running job's limits, as Kubernetes can.")
    if models := [result.policy for result in results if result.policy in BASELINES]:
        terminal.show(f"Models of other tools' policies, not those tools: {', '.join(models)}.")


def _result_row(result: PolicyResult) -> list[str]:
    return [
        result.policy,
        _format_or_dash(result.finished, ".2%"),
        terminal.format_money(result.cost),
        _format_or_dash(result.matched_cost, ".2f"),
        format_duration(result.time),
        f"{result.attempts:,.0f}",
        _format_or_dash(result.wasted_memory, ".0%"),
        _format_or_dash(result.killed, ".1%"),
    ]


def _format_or_dash(value: float | None, format_spec: str) -> str:
    return "-" if value is None else format(value, format_spec)
