"""Making an audit: reading the history, as many steps and logs as the bounds allow, and summing up each workload."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from zlib import crc32

from msgspec import Struct

from mulligan.audit.causes import Finding, find_cause, needs_log
from mulligan.audit.logs import LogFinder
from mulligan.audit.sizes import Suggestion, suggest_options
from mulligan.audit.totals import FailureKind, Findings, Totals, add_up, by_cost, group_failures
from mulligan.audit.workloads import group_workloads, link_attempts
from mulligan.backends.slurm.classify import is_not_set_up
from mulligan.backends.slurm.cluster import DEFAULT_SAMPLING_INTERVAL, ClusterInfo
from mulligan.backends.slurm.commands import SlurmCommandError
from mulligan.backends.slurm.history import PastAttempt, read_attempts, read_usage
from mulligan.model.errors import InputError
from mulligan.model.evidence import LOG_END_BYTES, Cause

MAX_MEASURED = 5000  # The attempts whose steps are read.
MAX_LOGS = 1000
_MAX_LOG_CHARACTERS = 5_000_000  # Of all logs together. Diagnosing so many takes about a second.

_MIN_SAMPLES = 3  # With fewer, the peak of a job's memory is not believed.
_MIN_NODE_FAILURES = 3


class Workload(Struct):
    """A Workload is one user's jobs of one kind, with what the audit says of them."""

    name: str
    user: str
    attempts: list[PastAttempt]
    totals: Totals
    failures: list[FailureKind]
    suggestions: list[Suggestion]


class Coverage(Struct):
    """A Coverage says how many of the steps and logs the audit has read."""

    ended: int  # The attempts that ran and have ended...
    measured: int  # ...and those of them whose steps were read.
    logs_wanted: int  # The failures that their state does not explain...
    logs_sought: int
    logs_found: int
    knows_limits: bool  # slurmctld said what the partitions allow.


class Audit(Struct):
    """An Audit holds what a period of Slurm's history shows."""

    since: int
    until: int
    user: str | None  # None for all users.
    totals: Totals
    workloads: list[Workload]  # The one that lost most comes first.
    findings: Findings
    bad_nodes: dict[str, int]  # Those that were to blame for several failures, with how many.
    coverage: Coverage


def make_audit(since: int, until: int, user: str | None, is_full: bool = False) -> Audit:
    """Audit the jobs of one user, or of all. `is_full` lifts the bounds on how many steps and logs are read."""
    try:
        attempts = read_attempts(since, until, user)
        named_groups = group_workloads(attempts)
        groups = [group for _, group in named_groups]
        measured = _choose_to_measure(groups, None if is_full else MAX_MEASURED)
        read_usage(measured)
    except SlurmCommandError as error:
        raise InputError(_explain_failure(error)) from None
    wanted = [[attempt for attempt in group if attempt.failed and needs_log(attempt)] for group in groups]
    sought = _spread(map(reversed, wanted), lambda each: (each.state, each.exit_code), None if is_full else MAX_LOGS)
    log_length = LOG_END_BYTES if is_full else _MAX_LOG_CHARACTERS // max(len(sought), 1)
    findings = _find_causes(attempts, sought, log_length)

    cluster = _read_cluster()
    min_sampled_seconds = _MIN_SAMPLES * (cluster.sampling_interval if cluster else DEFAULT_SAMPLING_INTERVAL)
    totals = Totals()
    workloads = []
    for name, group in named_groups:
        series = link_attempts(group)
        sums = add_up(series, findings, min_sampled_seconds)
        suggestions = suggest_options(series, findings, min_sampled_seconds, cluster)
        failures = group_failures(series, findings)
        workloads.append(Workload(name, group[0].user, group, sums, failures, suggestions))
        totals.add(sums)
    workloads.sort(key=lambda each: (by_cost(each.totals.all_lost), by_cost(each.totals.reserved), each.name))
    coverage = Coverage(
        ended=sum(map(_can_be_measured, attempts)),
        measured=len(measured),
        logs_wanted=sum(map(len, wanted)),
        logs_sought=len(sought),
        logs_found=sum(1 for finding in findings.values() if finding.log),
        knows_limits=cluster is not None,
    )
    return Audit(since, until, user, totals, workloads, findings, _bad_nodes(findings), coverage)


def _explain_failure(error: SlurmCommandError) -> str:
    """Say why the history cannot be read, and what to do."""
    said = error.last_line.removeprefix("sacct: ").removeprefix("error: ")
    if is_not_set_up(str(error)):
        return f"Slurm is not set up here: {said}. Run this on a host where `sacct` works, such as a login node."
    if "storage is disabled" in said:
        return "This cluster keeps no accounting, so it has no history. `mulligan diagnose LOG` explains any one log."
    if "Invalid user" in said:
        return f"Slurm does not know that user ({said}). Check --user."
    return f"Cannot read Slurm's history. sacct said: {said}"


def _can_be_measured(attempt: PastAttempt) -> bool:
    return (attempt.succeeded or attempt.failed) and not attempt.is_heterogeneous


def _choose_to_measure(groups: Iterable[list[PastAttempt]], limit: int | None) -> list[PastAttempt]:
    """Choose the attempts whose steps to read. A workload's are shuffled, in a way that is the same each time."""
    candidates = (filter(_can_be_measured, group) for group in groups)
    shuffled = (sorted(group, key=lambda attempt: crc32(attempt.raw_id.encode())) for group in candidates)
    return _spread(shuffled, lambda attempt: attempt.succeeded, limit)


def _spread(
    groups: Iterable[Iterable[PastAttempt]], kind_of: Callable[[PastAttempt], Hashable], limit: int | None
) -> list[PastAttempt]:
    """Choose up to `limit` attempts by taking one of each kind of each group in turn, so that no rare one is missed."""
    queues = defaultdict(list)
    for number, group in enumerate(groups):
        for attempt in group:
            queues[number, kind_of(attempt)].append(attempt)
    ranked = ((rank, attempt) for queue in queues.values() for rank, attempt in enumerate(queue))
    return [attempt for _, attempt in sorted(ranked, key=lambda pair: pair[0])[:limit]]


def _find_causes(
    attempts: Sequence[PastAttempt], with_logs: Sequence[PastAttempt], log_length: int
) -> dict[PastAttempt, Finding]:
    """Diagnose each failed attempt. Logs are looked for only for some, and none is kept in memory."""
    finder = LogFinder(attempts)
    environment = dict(os.environ)  # Masking reads it all for each line, and os.environ is slow to read.
    findings = {}
    for attempt in with_logs:
        log = finder.find(attempt, log_length)
        findings[attempt] = find_cause(attempt, log, environment, was_log_sought=True)
    for attempt in attempts:
        if attempt.failed and attempt not in findings:
            findings[attempt] = find_cause(attempt, None, environment, was_log_sought=False)
    return findings


def _read_cluster() -> ClusterInfo | None:
    """Return the cluster's limits and settings, or None if slurmctld does not answer. The history stands without."""
    with suppress(SlurmCommandError):
        return ClusterInfo.read()
    return None


def _bad_nodes(findings: Findings) -> dict[str, int]:
    """Count the failures that were a node's fault, on nodes that had several. A job on many nodes blames none."""
    counts = Counter(
        attempt.nodes
        for attempt, finding in findings.items()
        if finding.cause is Cause.NODE and attempt.state != "CANCELLED"
        if attempt.nodes and attempt.allocation.nodes == 1
    )
    return {node: count for node, count in counts.most_common() if count >= _MIN_NODE_FAILURES}
