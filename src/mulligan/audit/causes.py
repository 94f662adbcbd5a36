"""Diagnosing a failed attempt from what accounting says of it, and from its log if there is one."""

import re
from collections.abc import Mapping
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from mulligan.audit.logs import Log
from mulligan.audit.workloads import command_of
from mulligan.backends.slurm.explain import gather_evidence
from mulligan.backends.slurm.history import PastAttempt
from mulligan.backends.slurm.wrapper import WrapperRecord
from mulligan.diagnosis import diagnose
from mulligan.diagnosis.classify import GUESS_ADVICE
from mulligan.diagnosis.lines import Environments
from mulligan.model.evidence import Basis, Cause, Evidence, Verdict
from mulligan.model.resources import MINUTE, Resources, format_duration
from mulligan.model.text import mask

# The causes that pass by themselves, or with a larger request.
CURED_BY_A_RETRY = frozenset({Cause.PREEMPTED, Cause.NODE, Cause.CAPACITY, Cause.TRANSIENT})
_SHORTAGES = (Cause.MEMORY, Cause.TIMEOUT)

_COMMAND_NOT_FOUND = 127  # sacct drops the top bit of an exit status, so it also shows 255 as this.
_SAYS_NOT_FOUND = re.compile("not found|No such file|error while loading shared|symbol lookup error")
_LAUNCH_FAILURE = Verdict(
    Cause.CONFIG, "Slurm could not start it, which usually means that it could not create its log"
)
_SIGKILL = 9
_WARNING_SIGNALS = (10, 12, 15)  # SIGUSR1, SIGUSR2 and SIGTERM, on Linux.
_MAY_HIDE_A_WARNING = (Cause.UNKNOWN, Cause.CANCELLED, Cause.TIMEOUT)
_NEAR_THE_TIME_LIMIT = 0.9
_MAX_OWN_VALUES = 8


class Finding(Struct, frozen=True, gc=False):
    """A Finding says why one attempt failed. Its text has its secrets masked."""

    cause: Cause
    evidence: str
    fingerprint: str | None = None
    is_at_limit: bool = False  # It was killed at Slurm's limit of memory or time, and not at one of the program's own.
    is_guess: bool = False
    log: str | None = None


def needs_log(attempt: PastAttempt) -> bool:
    """Return whether a failed attempt may have a log that says more than its state does."""
    is_explained = attempt.state not in ("FAILED", "REQUEUED") or attempt.out_of_memory or attempt.failed_to_launch
    return not (is_explained or attempt.is_interactive)


def find_cause(attempt: PastAttempt, log: Log | None, environment: Mapping[str, str], was_log_sought: bool) -> Finding:
    """Diagnose a failed attempt. With no log and no telling state, it is `unknown`, and the evidence says why.

    The secrets in `environment` are masked.
    """
    evidence = _gather(attempt, log)
    if log:
        arguments = command_of(attempt.submit_line).split()[1:][-_MAX_OWN_VALUES:]
        finding = _diagnose(evidence, (attempt.name, *arguments), (environment,))
        finding = replace(finding, log=mask(log.path, environment))
    else:
        finding = _diagnose_without_log(evidence)
    if finding.cause in _MAY_HIDE_A_WARNING and _was_stopped_near_its_limit(attempt):
        text = f"it was stopped at the end of its time limit of {format_duration(attempt.time_limit or 0)}"
        return Finding(Cause.TIMEOUT, text, is_at_limit=True, log=finding.log)
    if finding.evidence:
        return finding
    return replace(finding, evidence=f"{_describe_end(attempt)}, and {_describe_log(attempt, log, was_log_sought)}")


def _was_stopped_near_its_limit(attempt: PastAttempt) -> bool:
    """Return whether a job died of the warning that --signal gives, or requeued itself on it.

    Slurm may send that up to a minute early.
    """
    was_stopped = attempt.state == "REQUEUED" or (attempt.state == "FAILED" and attempt.signal in _WARNING_SIGNALS)
    limit = attempt.time_limit
    return bool(was_stopped and limit and attempt.seconds >= max(_NEAR_THE_TIME_LIMIT * limit - MINUTE, limit / 2))


def _gather(attempt: PastAttempt, log: Log | None) -> Evidence:
    """Return the evidence about an attempt, without whatever differs between attempts that failed alike."""
    report = replace(attempt.as_report(), job="0", index=None, nodes=None)
    if attempt.state == "REQUEUED":
        # A job that requeues itself hides how it would have ended, so only its time and its log can tell.
        report = replace(report, state="FAILED", exit_code=None, signal=None)
    if report.exit_code == _COMMAND_NOT_FOUND and not (log and _SAYS_NOT_FOUND.search(log.text)):
        report.exit_code = None
    evidence = gather_evidence(report, log.record if log else WrapperRecord(), log.text if log else "")
    if attempt.failed_to_launch:
        return replace(evidence, verdict=_LAUNCH_FAILURE)
    if attempt.signal == _SIGKILL and attempt.usage and not evidence.verdict:
        limit = attempt.allocation.memory // max(attempt.allocation.nodes, 1)
        return replace(evidence, peak_memory=attempt.usage.peak_memory, limits=Resources(memory=limit))
    return evidence


def _diagnose(evidence: Evidence, own_values: tuple[str, ...] = (), environments: Environments = ()) -> Finding:
    """Return the diagnosis as a finding, whose evidence is empty if there is none."""
    diagnosis = diagnose(evidence, own_values=own_values, environments=environments, is_one_run=True)
    return Finding(
        cause=diagnosis.cause,
        evidence="" if diagnosis.basis is Basis.NOTHING else diagnosis.evidence,
        fingerprint=diagnosis.fingerprint,
        is_at_limit=diagnosis.cause in _SHORTAGES and diagnosis.basis in (Basis.PLATFORM, Basis.MEASUREMENT),
        is_guess=(diagnosis.advice or "").startswith(GUESS_ADVICE),
    )


_diagnose_without_log = lru_cache(maxsize=1024)(_diagnose)


def _describe_end(attempt: PastAttempt) -> str:
    if attempt.state == "REQUEUED":
        return "it was requeued"
    if attempt.exit_code == _COMMAND_NOT_FOUND:
        return "exit 127 or 255"
    return f"exit {attempt.exit_code}" if attempt.exit_code else f"Slurm reported {attempt.state}"


def _describe_log(attempt: PastAttempt, log: Log | None, was_sought: bool) -> str:
    if log:
        return "its log is empty"
    if attempt.is_interactive:
        return "its output went to a terminal"
    return "no log of its own was found" if was_sought else "its log was not read"
