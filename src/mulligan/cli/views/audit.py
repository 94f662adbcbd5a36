"""Putting an audit into words, for the terminal. The HTML page uses the same sentences."""

from collections.abc import Iterator

from mulligan.audit.auditor import Audit, Workload
from mulligan.audit.sizes import Suggestion
from mulligan.audit.totals import OUTCOMES, FailureKind, Hours, Totals, cpu_share, memory_share, time_share
from mulligan.cli import terminal
from mulligan.model.resources import format_duration
from mulligan.model.text import clipped, plural, printable

HOURS_HEADINGS = ("Attempts", "CPU hours", "GPU hours", "GiB hours")
HOW_TO_APPLY = (
    "Put each #SBATCH line in place of the script's own, and of any such option on the command line."
    " --mem and --mem-per-cpu replace each other."
)

_LISTED_WORKLOADS = 10
_DESCRIBED_WORKLOADS = 5
_DESCRIBED_FOR_ADVICE = 2  # More than those, since a workload that never fails can still waste most.
_KINDS_PER_WORKLOAD = 4
_MAX_NAME_WIDTH = 26
_SMALLEST_HOURS = 0.005
_WHOLE_HOURS_FROM = 100


def show_audit(audit: Audit) -> None:
    """Print the sums, the workloads that lost most, and what to do about the first few."""
    terminal.show(describe_period(audit))
    if not audit.workloads:
        return
    terminal.show(describe_outcomes(audit.totals), "", *_hours_table(audit.totals), "", *conclusions(audit), "")
    terminal.show(*_workload_table(audit))
    notable = [workload for workload in audit.workloads if workload.failures or workload.suggestions]
    oversized = [workload for workload in notable[_DESCRIBED_WORKLOADS:] if workload.suggestions]
    oversized.sort(key=lambda workload: workload.totals.cpu.idle or 0, reverse=True)
    described = notable[:_DESCRIBED_WORKLOADS] + oversized[:_DESCRIBED_FOR_ADVICE]
    for workload in described:
        terminal.show("", workload_title(workload, audit), *_describe_workload(workload))
    notes = coverage_notes(audit)
    if any(suggestion.lines for workload in described for suggestion in workload.suggestions):
        notes.insert(0, HOW_TO_APPLY)
    is_cut = len(notable) > len(described) or len(audit.workloads) > _LISTED_WORKLOADS
    if is_cut or any(len(workload.failures) > _KINDS_PER_WORKLOAD for workload in notable):
        notes.append("There is more: add -o audit.html for a page that has it, or --json.")
    if notes:
        terminal.show("", *notes)


def show_attempts(audit: Audit) -> None:
    """Print a line for each attempt, with the shares of its CPUs, memory and time that it used."""
    rows = [["Job", "Workload", "State", "Took", "CPU", "Memory", "Time", "Cause"]]
    for workload in audit.workloads:
        name = _short_title(workload, audit)
        for attempt in workload.attempts:
            shares = (format_share(share(attempt)) for share in (cpu_share, memory_share, time_share))
            cause = audit.findings[attempt].cause if attempt in audit.findings else ""
            rows.append([attempt.id, name, attempt.state, format_duration(attempt.seconds), *shares, cause])
    terminal.show(*terminal.align_columns(rows, right=range(3, 7), indent=""), wrap=False)


def describe_period(audit: Audit) -> str:
    whose = "all users" if audit.user is None else audit.user
    since = terminal.format_time(audit.since)
    if not audit.workloads:
        return f"Slurm has no jobs of {whose} since {since}. --since goes further back."
    jobs = plural(audit.totals.outcomes.total(), "job")
    return f"{jobs} of {whose} since {since}, in {plural(len(audit.workloads), 'workload')}"


def describe_outcomes(totals: Totals) -> str:
    counts = ((totals.outcomes[outcome], outcome.replace("_", " ")) for outcome in OUTCOMES)
    return ", ".join(f"{count:,} {outcome}" for count, outcome in counts if count)


def conclusions(audit: Audit) -> Iterator[str]:
    """Yield a sentence for each thing that the sums show."""
    totals = audit.totals
    yield from describe_retries(totals)
    if used := describe_efficiency(totals):
        yield used
    if audit.bad_nodes:
        nodes = terminal.join_names([f"{node} ({count:,})" for node, count in audit.bad_nodes.items()])
        yield f"These nodes were to blame for several failures: {nodes}. Tell an administrator, or use --exclude."


def describe_retries(totals: Totals) -> Iterator[str]:
    """Yield what retrying would have cured, and what it could not."""
    if totals.curable.attempts:
        failures = f"{totals.curable.attempts:,} of {plural(totals.all_lost.attempts, 'failure')}"
        proof = f" For {totals.cured:,} of them, a later run did succeed." if totals.cured else ""
        yield f"A retry, with a larger request where needed, cures the cause of {failures}.{proof}"
    if totals.repeated.attempts:
        reruns = plural(totals.repeated.attempts, "rerun")
        yield f"{reruns} only met the same bug again, which lost {describe_hours(totals.repeated)}."


def describe_efficiency(totals: Totals) -> str:
    shares = {"CPUs": totals.cpu.share, "memory": totals.memory.share, "time limits": totals.time.share}
    parts = [f"{format_share(share)} of their {name}" for name, share in shares.items() if share is not None]
    if not parts:
        return ""
    *others, last = parts
    used = f"{', '.join(others)} and {last}" if others else last
    return f"The jobs that succeeded used {used}."


def coverage_notes(audit: Audit) -> list[str]:
    """Say what was not read, so that nobody takes a sample for the whole."""
    coverage = audit.coverage
    notes = []
    if coverage.logs_found < coverage.logs_sought:
        missing = f"{coverage.logs_sought - coverage.logs_found:,} of {plural(coverage.logs_sought, 'failure')}"
        notes.append(f"For {missing} that needed a log, it was not found, or another run had written to it.")
    if coverage.logs_sought < coverage.logs_wanted:
        sought = f"{coverage.logs_sought:,} of the {coverage.logs_wanted:,} failures"
        notes.append(f"Logs were sought for {sought} that need one. The rest count as unknown. --full reads all.")
    if coverage.measured < coverage.ended:
        sample = f"{coverage.measured:,} of {coverage.ended:,} attempts"
        notes.append(
            f"The use of CPUs and memory is estimated from {sample}, so the largest workloads are not told to ask"
            " for less of them. --full reads all."
        )
    if not coverage.knows_limits and any(workload.suggestions for workload in audit.workloads):
        notes.append("slurmctld did not answer, so the advice may be more than a partition allows.")
    return notes


def workload_title(workload: Workload, audit: Audit) -> str:
    is_one_users = audit.user is not None and "," not in audit.user
    return workload.name if is_one_users else f"{workload.user}: {workload.name}"


def describe_kind(kind: FailureKind) -> str:
    """Say what one kind of failure lost, and where to look."""
    facts = [f"lost {describe_hours(kind.lost)}"]
    if kind.repeats:
        facts.append(f"{plural(kind.repeats, 'rerun')} of the same bug")
    if kind.finding.is_guess:
        facts.append("the cause is a guess")
    return "; ".join([*facts, f"latest job {kind.attempts[-1].id}"])


def describe_suggestion(suggestion: Suggestion) -> str:
    """Give the reason for a suggestion, and its options too unless they are lines for the script."""
    if not suggestion.options:
        return f"{suggestion.reason} Use another partition, or divide the work."
    if suggestion.is_for_outliers:
        return f"Give only the jobs that ran short {' '.join(suggestion.options)}. {suggestion.reason}"
    return suggestion.reason


def describe_hours(hours: Hours) -> str:
    gpus = f" and {format_hours(hours.gpu)} GPU" if hours.gpu else ""
    return f"{format_hours(hours.cpu)} CPU{gpus} hours"


def hours_cells(hours: Hours) -> list[str]:
    """Return the cells that go under HOURS_HEADINGS."""
    return [f"{hours.attempts:,}", *map(format_hours, (hours.cpu, hours.gpu, hours.memory))]


def format_hours(hours: float | None) -> str:
    """Write hours to about three digits, without rounding a few seconds to nothing."""
    if hours is None:
        return "-"
    if 0 < hours < _SMALLEST_HOURS:
        return "<0.01"
    if hours >= _WHOLE_HOURS_FROM or not hours:
        return f"{hours:,.0f}"
    return f"{hours:.2f}" if hours < 1 else f"{hours:.1f}"


def format_share(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def workload_cells(workload: Workload) -> list[str]:
    """Return a workload's jobs, failed attempts, CPU hours lost, and the shares of CPUs, memory and time used."""
    totals = workload.totals
    lost = totals.all_lost
    shares = map(format_share, (totals.cpu.share, totals.memory.share, totals.time.share))
    return [f"{totals.outcomes.total():,}", f"{lost.attempts:,}", format_hours(lost.cpu), *shares]


def _hours_table(totals: Totals) -> Iterator[str]:
    rows = [["", *HOURS_HEADINGS], ["Reserved", *hours_cells(totals.reserved)], ["Lost", *hours_cells(totals.all_lost)]]
    for cause, hours in totals.lost_by_cost:
        rows.append([f"  {cause}", *hours_cells(hours)])
    rows.append(["Idle in successes", "", format_hours(totals.cpu.idle), "-", format_hours(totals.memory.idle)])
    if not totals.reserved.gpu:
        gpu_column = 1 + HOURS_HEADINGS.index("GPU hours")
        rows = [row[:gpu_column] + row[gpu_column + 1 :] for row in rows]
    return terminal.align_columns(rows, right=range(1, 5), indent="")


def _workload_table(audit: Audit) -> Iterator[str]:
    rows = [
        ["", "", "Failed", "CPU hours", "CPU", "Memory", "Time"],
        ["Workload", "Jobs", "attempts", "lost", *["used"] * 3],
    ]
    rows += ([_short_title(each, audit), *workload_cells(each)] for each in audit.workloads[:_LISTED_WORKLOADS])
    yield from terminal.align_columns(rows, right=range(1, 7), indent="")
    if len(audit.workloads) > _LISTED_WORKLOADS:
        yield f"and {len(audit.workloads) - _LISTED_WORKLOADS:,} more"


def _short_title(workload: Workload, audit: Audit) -> str:
    return clipped(printable(workload_title(workload, audit)), _MAX_NAME_WIDTH)


def _describe_workload(workload: Workload) -> Iterator[str]:
    rows = []
    for kind in workload.failures[:_KINDS_PER_WORKLOAD]:
        rows += [(f"{kind.lost.attempts:,} {kind.finding.cause}", kind.finding.evidence), ("", describe_kind(kind))]
    yield from terminal.align_columns(rows)
    for suggestion in workload.suggestions:
        yield from (f"  {line}" for line in suggestion.lines)
        indent = "    " if suggestion.lines else "  "
        yield f"{indent}{describe_suggestion(suggestion)}"
