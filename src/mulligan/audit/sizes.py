"""Turning a workload's history into the #SBATCH lines to use next time. `policy/advice.py` chooses the amounts."""

from collections.abc import Sequence
from math import ceil, inf

from msgspec import Struct

from mulligan.audit.totals import Findings
from mulligan.audit.workloads import Series
from mulligan.backends.slurm.cluster import ClusterInfo
from mulligan.backends.slurm.history import PastAttempt
from mulligan.backends.slurm.schema import SlurmSettings
from mulligan.model.evidence import Cause
from mulligan.model.resources import MIB, MINUTE, NO_RESOURCES, Resources
from mulligan.policy.advice import SizeAdvice, advise_size
from mulligan.policy.needs import Run
from mulligan.sbatch.sizes import size_option


class Suggestion(Struct, frozen=True):
    """Options for sbatch, with the reason for them. There are none if no request would help."""

    options: list[str]
    reason: str
    is_for_outliers: bool = False  # Only the few jobs that ran short should be given them.

    @property
    def lines(self) -> list[str]:
        """The lines for the workload's script."""
        return [] if self.is_for_outliers else [f"#SBATCH {option}" for option in self.options]


def suggest_options(
    all_series: Sequence[Series], findings: Findings, min_sampled_seconds: float, cluster: ClusterInfo | None
) -> list[Suggestion]:
    """Return what a workload should ask for. Slurm can spread tasks over nodes as it likes, so theirs is per CPU."""
    jobs = [attempts for series in all_series if (attempts := list(filter(_can_be_sized, series)))]
    if not jobs:
        return []
    jobs.sort(key=lambda attempts: attempts[0].submitted)
    attempts = [attempt for job in jobs for attempt in job]
    has_many_tasks = any(map(_has_many_tasks, attempts))
    if not _peaks_tell_the_need(attempts, findings):
        min_sampled_seconds = inf
    runs = [[_as_run(attempt, findings, min_sampled_seconds, has_many_tasks) for attempt in job] for job in jobs]
    limits = {
        name: _limits(cluster, name, jobs[-1][0], has_many_tasks)
        for name in dict.fromkeys(attempt.partition for attempt in reversed(attempts))
    }
    # A job that was moved to larger nodes shows where the others could go.
    partition = jobs[-1][0].partition
    all_advice = advise_size(runs)
    best = next((name for name in (partition, *limits) if _fits(all_advice, limits[name])), partition)
    if not _fits(all_advice, limits[best]):
        all_advice = advise_size(runs, limits[best])
    suggestions = []
    for advice in all_advice:
        options = _options(advice, has_many_tasks)
        if not _fits([advice], limits[partition]):
            options.append(f"--partition={best}")
        suggestions.append(Suggestion(options, advice.reason, advice.is_for_outliers))
    return suggestions


def _peaks_tell_the_need(attempts: Sequence[PastAttempt], findings: Findings) -> bool:
    """Return False if the largest job may be among those not read, or if one lacked memory without Slurm seeing it."""
    is_any_unread = any(attempt.succeeded and not attempt.usage for attempt in attempts)
    found = (findings[attempt] for attempt in attempts if attempt in findings)
    return not (is_any_unread or any(each.cause is Cause.MEMORY and not each.is_at_limit for each in found))


def _fits(all_advice: Sequence[SizeAdvice], limits: Resources) -> bool:
    return not any(NO_RESOURCES.with_amount(each.dimension, each.amount).exceeding(limits) for each in all_advice)


def _can_be_sized(attempt: PastAttempt) -> bool:
    return bool(attempt.started) and not (attempt.is_interactive or attempt.is_heterogeneous)


def _has_many_tasks(attempt: PastAttempt) -> bool:
    return attempt.allocation.nodes > 1 or bool(attempt.usage and attempt.usage.has_many_tasks)


def _cpus_per_node(attempt: PastAttempt) -> float:
    return max(attempt.allocation.cpus, 1) / max(attempt.allocation.nodes, 1)


def _as_run(attempt: PastAttempt, findings: Findings, min_sampled_seconds: float, has_many_tasks: bool) -> Run:
    """Describe an attempt to the policy, with its memory for one node, or else for one CPU."""
    allocation = attempt.allocation
    shares = _cpus_per_node(attempt) if has_many_tasks else 1
    finding = findings.get(attempt)
    shortage = finding.cause if finding and finding.is_at_limit else None
    time_limit = attempt.time_limit
    if attempt.state == "TIMEOUT" and not time_limit:  # It had its partition's limit.
        time_limit = attempt.seconds // MINUTE * MINUTE
    given = Resources(
        cpus=None if has_many_tasks else attempt.requested_cpus,
        memory=ceil(allocation.memory / max(allocation.nodes, 1) / shares) or None,
        time=time_limit,
        gpus=allocation.gpus,
    )
    usage = attempt.usage
    if not (usage and usage.peak_memory):  # Then the site may measure nothing at all.
        return Run(given, attempt.seconds, attempt.succeeded, shortage)
    peak = ceil(usage.peak_memory / shares)
    is_well_sampled = attempt.seconds >= min_sampled_seconds
    return Run(given, attempt.seconds, attempt.succeeded, shortage, peak, usage.cpu_seconds, is_well_sampled)


def _limits(cluster: ClusterInfo | None, partition: str, latest: PastAttempt, has_many_tasks: bool) -> Resources:
    """Return the most that a partition allows, in the units of the workload's runs."""
    if cluster is None:
        return NO_RESOURCES
    limits = cluster.limits(SlurmSettings(partition=partition))
    if has_many_tasks and limits.memory:
        return limits.with_amount("memory", int(limits.memory / _cpus_per_node(latest)) // MIB * MIB)
    return limits


def _options(advice: SizeAdvice, has_many_tasks: bool) -> list[str]:
    """Return the options that ask for an amount. Accounting does not say whether idle CPUs were asked for as tasks."""
    if advice.amount is None:
        return []
    if advice.dimension == "cpus":
        return ["--ntasks=1", f"--cpus-per-task={advice.amount}"]
    return [size_option(advice.dimension, advice.amount, is_per_cpu=has_many_tasks)]
