"""Turning an audit into its public JSON document. Fields may be added, but never changed."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import asdict

from mulligan.audit.auditor import Audit, Workload
from mulligan.audit.totals import OUTCOMES, FailureKind, Hours, Totals, cpu_share, memory_share, time_share
from mulligan.ledger.documents import timestamp

_DIGITS = 6


def audit_document(audit: Audit) -> dict[str, Any]:
    """Return the document, without its two long lists."""
    return {
        "since": timestamp(audit.since),
        "until": timestamp(audit.until),
        "user": audit.user,
        "totals": _totals(audit.totals),
        "bad_nodes": [{"node": node, "failures": count} for node, count in audit.bad_nodes.items()],
        "coverage": asdict(audit.coverage),
    }


def workload_document(workload: Workload) -> dict[str, Any]:
    return {
        "name": workload.name,
        "user": workload.user,
        **_totals(workload.totals),
        "failures": list(map(_failure_kind, workload.failures)),
        "advice": list(map(asdict, workload.suggestions)),
        "sbatch": [line for suggestion in workload.suggestions for line in suggestion.lines],
    }


def attempt_documents(audit: Audit) -> Iterator[dict[str, Any]]:
    """Yield each of accounting's records, by workload and then in order of submission."""
    for workload in audit.workloads:
        for attempt in workload.attempts:
            finding = audit.findings.get(attempt)
            yield {
                "id": attempt.id,
                "workload": workload.name,
                "user": attempt.user,
                "state": attempt.state,
                "started": timestamp(attempt.started),
                "seconds": attempt.seconds,
                "nodes": attempt.nodes,
                "cpu_efficiency": _rounded(cpu_share(attempt)),
                "memory_efficiency": _rounded(memory_share(attempt)),
                "time_efficiency": _rounded(time_share(attempt)),
                "cause": finding and finding.cause,
                "fingerprint": finding and finding.fingerprint,
                "evidence": finding and finding.evidence,
                "log": finding and finding.log,
            }


def _totals(totals: Totals) -> dict[str, Any]:
    return {
        "jobs": totals.outcomes.total(),
        "attempts": totals.reserved.attempts,
        "outcomes": {outcome: totals.outcomes[outcome] for outcome in OUTCOMES},
        "states": dict(totals.states),
        "reserved": _hours(totals.reserved),
        "lost": _hours(totals.all_lost),
        "causes": [{"cause": cause, **_hours(hours)} for cause, hours in totals.lost_by_cost],
        "curable": {**_hours(totals.curable), "cured": totals.cured},
        "repeated": _hours(totals.repeated),
        "idle": {"cpu_hours": _rounded(totals.cpu.idle), "memory_gib_hours": _rounded(totals.memory.idle)},
        "cpu_efficiency": _rounded(totals.cpu.share),
        "memory_efficiency": _rounded(totals.memory.share),
        "time_efficiency": _rounded(totals.time.share),
    }


def _failure_kind(kind: FailureKind) -> dict[str, Any]:
    return {
        "cause": kind.finding.cause,
        "fingerprint": kind.finding.fingerprint,
        "evidence": kind.finding.evidence,
        "is_guess": kind.finding.is_guess,
        "latest": kind.attempts[-1].id,
        "log": kind.finding.log,
        "repeats": kind.repeats,
        **_hours(kind.lost),
    }


def _hours(hours: Hours) -> dict[str, float | None]:
    return {
        "attempts": hours.attempts,
        "cpu_hours": _rounded(hours.cpu),
        "gpu_hours": _rounded(hours.gpu),
        "memory_gib_hours": _rounded(hours.memory),
    }


def _rounded(amount: float | None) -> float | None:
    return None if amount is None else round(amount, _DIGITS)
