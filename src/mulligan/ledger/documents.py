"""Turning a run's records into the public JSON documents and short summaries.

Fields may be added, but never changed.
"""

import re
import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from mulligan.ledger.records import AttemptRecord, JobRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.evidence import Cause
from mulligan.model.growth import describe_growth
from mulligan.model.states import LIVE, JobState
from mulligan.model.text import clipped, mask, mask_document

_MAX_REASONS = 20
_MAX_ROWS_NAMED = 3
_MAX_VALUES_LENGTH = 80
_TOO_LARGE = "Ask for less, or add a step that has more."
_NUMBERS = re.compile(r"(?:[0-9][0-9_.]*[KMGTsmhd]?)+")  # With their units, since 980M and 1.1G are alike.


class FailureGroup(Struct):
    """Jobs that gave up in the same way. The text is that of the first."""

    cause: Cause
    fingerprint: str | None
    evidence: str | None
    decision: str | None
    advice: str | None
    jobs: list[str]


def failure_groups(store: RunStore) -> list[FailureGroup]:
    """Group the jobs that failed by how they did, the largest group first."""
    alike: defaultdict[object, list[str]] = defaultdict(list)
    for name, note, cause, fingerprint, evidence in store.last_failures():
        # A platform's verdict has no fingerprint, and names its own job or step.
        kind = _NUMBERS.sub("", note) if note else (cause, fingerprint or _NUMBERS.sub("", evidence or ""))
        alike[kind].append(name)
    return [
        replace(failure_of(first, store.attempts(first)), jobs=names)
        for names in sorted(alike.values(), key=len, reverse=True)
        if (first := store.job(names[0]))
    ]


def failure_of(job: JobRecord, attempts: list[AttemptRecord]) -> FailureGroup:
    """Describe how one job gave up, as a group without members."""
    if job.could_not_launch or not attempts:
        return FailureGroup(Cause.CONFIG, None, job.note, None, job.advice or _TOO_LARGE, [])
    last = attempts[-1]
    return FailureGroup(last.cause or Cause.UNKNOWN, last.fingerprint, last.evidence, last.decision, last.advice, [])


def count_states(store: RunStore) -> Counter[JobState]:
    """Count the run's jobs in each state."""
    total = Counter[JobState]()
    for counts in store.counts().values():
        total.update(counts)
    return total


def describe_counts(counts: Mapping[Any, int]) -> str:
    """Return a phrase such as "98 succeeded, 2 failed". States that the ledger does not have come last."""
    order = dict.fromkeys([JobState.SUCCEEDED, *JobState, *counts])
    return ", ".join(f"{counts[state]:,} {state}" for state in order if counts.get(state)) or "no jobs"


def describe_values(params: Mapping[str, str], arguments: Sequence[str] = ()) -> str:
    """Return what tells a run from others of its name, such as " (night=7)", with secrets masked. It may be empty."""
    words = [f"{name}={shlex.quote(value)}" for name, value in mask_document(params).items()]
    words += [mask(shlex.join(arguments), params)] if arguments else []
    return f" ({clipped(', '.join(words), _MAX_VALUES_LENGTH)})" if words else ""


def describe_last_growth(attempt: AttemptRecord) -> str:
    """Return a phrase such as "grew in place: memory from 4G to 8G", for an attempt that has just grown."""
    assert attempt.grown
    return f"grew in place: {describe_growth(attempt.grown[-1].before, attempt.grown[-1].after)}"


def describe_reasons(jobs: Iterable[JobRecord]) -> list[str]:
    """Say why jobs are stale."""
    return group_reasons((job.table_name, job.name, job.stale or "") for job in jobs)


def group_reasons(jobs: Iterable[tuple[str | None, str, str]]) -> list[str]:
    """Turn each job's table, name and reason into a line for each job or table."""
    by_table: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
    for table, name, reason in jobs:
        by_table[table or name].append((name, reason))
    lines: list[str] = []
    for table, rows in islice(by_table.items(), _MAX_REASONS):
        if len(rows) <= _MAX_ROWS_NAMED:
            lines += (f"{name.removesuffix('/')}: {reason}" for name, reason in rows)
        else:
            lines.append(f"{len(rows):,} rows of {table}, such as {rows[0][0]}: {rows[0][1]}")
    if len(by_table) > _MAX_REASONS:
        lines.append(f"{len(by_table) - _MAX_REASONS:,} more jobs and tables")
    return lines


def run_document(store: RunStore) -> dict[str, Any]:
    """Return the run as `--json` shows it, but without its jobs, which may be too many to hold at once."""
    run = store.run()
    return {
        "run": run.name,
        "state": run.state,
        "id": run.id,
        "params": mask_document(run.source.params),
        "started": timestamp(run.created),
        "ended": timestamp(run.ended),
        "counts": {state.value: count for state, count in count_states(store).items()},
        "cost": store.cost(),
        "notice": run.notice,
    }


def job_documents(store: RunStore) -> Iterator[dict[str, Any]]:
    """Return each job as the ledger has it, in the form of `--json`."""
    return (job_document(store, job, attempts) for job, attempts in listed_jobs(store))


def listed_jobs(store: RunStore, ids: Sequence[int] | None = None) -> Iterator[tuple[JobRecord, list[AttemptRecord]]]:
    """Yield all jobs or these, with their attempts. Removed jobs and the placeholders of empty tables are left out."""
    for job, attempts in store.jobs_with_attempts(ids):
        is_empty_table = job.state is JobState.SUCCEEDED and job.name == f"{job.table_name}/"
        if (not job.removed or job.state in LIVE) and not is_empty_table:
            yield job, attempts


def job_document(store: RunStore, job: JobRecord, attempts: list[AttemptRecord]) -> dict[str, Any]:
    return {
        "name": job.name,
        "state": job.state,
        "stale": job.stale is not None and job.state is JobState.SUCCEEDED,
        "note": job.note or job.stale,
        "attempts": [_attempt_document(attempt, store.layout.log(job, attempt)) for attempt in attempts],
    }


def _attempt_document(attempt: AttemptRecord, log: str) -> dict[str, Any]:
    """Return an attempt as `--json` shows it."""
    return {
        "number": attempt.number,
        "pool": attempt.pool,
        "node": attempt.node,
        "backend_id": attempt.backend_id,
        "resources": asdict(attempt.resources),
        "grown": [{"at": timestamp(growth.at), "resources": asdict(growth.after)} for growth in attempt.grown or ()],
        "started": timestamp(attempt.started),
        "ended": timestamp(attempt.ended),
        "exit_code": attempt.exit_code,
        "peak_memory": attempt.peak_memory,
        "cause": attempt.cause,
        "evidence": attempt.evidence,
        "decision": attempt.decision,
        "fingerprint": attempt.fingerprint,
        "advice": attempt.advice,
        "cost": attempt.cost,
        "refund": attempt.refund,
        "lesson": attempt.lesson,
        "remark": attempt.remark,
        "reason": attempt.reason,
        "version": attempt.version,
        "log": log,
    }


def timestamp(seconds: float | None) -> str | None:
    """Format a time as ISO 8601, in UTC."""
    return None if seconds is None else time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
