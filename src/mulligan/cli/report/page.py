"""Putting the report's markup, styles, scripts and data into one file.

The data is private to the page's scripts, and may change with them, unlike the JSON of `status`.
"""

import gzip
import os
from base64 import b64encode
from collections.abc import Iterable
from functools import lru_cache
from hashlib import sha256
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from mulligan import __version__
from mulligan.cli.report.changes import suggest_changes
from mulligan.cli.report.snapshot import RunSnapshot, is_wasted
from mulligan.ledger.documents import FailureGroup
from mulligan.ledger.records import AttemptRecord, JobRecord
from mulligan.ledger.size_advice import without_missed_peaks
from mulligan.model.growth import describe_growth
from mulligan.model.states import LIVE, RunState
from mulligan.model.text import mask, mask_name, printable

_STYLES = ("theme", "page", "charts")
# The scripts are joined into one module, so each can use the names of those before it.
_SCRIPTS = (
    *("format", "data", "elements", "job_dialog", "navigation", "filters", "summary"),
    *("timeline_layout", "timeline_paint", "timeline", "failures", "spending", "memory", "jobs", "main"),
)
_COMPRESSION_LEVEL = 4
_COST_DIGITS = 9
_TIME_DIGITS = 3

# The fields of an AttemptRecord that the page gets under the same name.
_PLAIN_FIELDS = ("pool", "node", "fingerprint", "decision", "refund", "lesson")
_FIELDS_THAT_QUOTE_LOGS = ("evidence", "advice")
_TIME_FIELDS = ("created", "started", "ended")


class _JobData(Struct, omit_defaults=True, rename="camel", gc=False):
    """What the page is told of one job."""

    name: str
    state: str  # A JobState, or "removed".
    attempts: list[dict[str, object]]
    table: str | None = None
    requested_memory: int | None = None
    note: str | None = None
    could_not_launch: bool = False
    stale: str | None = None
    budgets_reset_after: int = 0  # The number of an attempt.
    last_failed_hook: str | None = None


def render(snapshot: RunSnapshot) -> bytes:
    """Return the whole page. Its content security policy allows only this style and this script, by their hashes."""
    style = join_assets(_STYLES, "css")
    script = join_assets(_SCRIPTS, "js")
    # As base64, nothing that a user wrote can be taken for markup.
    data = b64encode(gzip.compress(msgspec.json.encode(_run_data(snapshot)), compresslevel=_COMPRESSION_LEVEL))
    page = Template(read_asset("page.html")).substitute(
        title=escape(f"{printable(snapshot.run.name)}: {_run_state(snapshot)}"),
        version=__version__,
        style=style,
        style_hash=content_hash(style),
        script=script,
        script_hash=content_hash(script),
        data=data.decode(),
    )
    return page.encode()


def read_asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def join_assets(names: Iterable[str], extension: str) -> str:
    return "\n".join(read_asset(f"{name}.{extension}") for name in names)


def content_hash(text: str) -> str:
    return f"sha256-{b64encode(sha256(text.encode()).digest()).decode()}"


def _run_data(snapshot: RunSnapshot) -> dict[str, Any]:
    """Return the document that the page's scripts know as `run`."""
    run = snapshot.run
    hooks = {hook.job_id: f"{hook.kind} failed ({hook.failure})" for hook in snapshot.failed_hooks}
    return {
        "name": run.name,
        "state": _run_state(snapshot),
        "startedAt": run.created,
        "elapsed": max(0, (run.ended or snapshot.taken_at) - run.created),
        "takenAt": snapshot.taken_at,
        "notice": _mask_again(run.notice),
        "failedHooks": len(snapshot.failed_hooks),
        "commands": snapshot.commands,
        "gaveUp": [_mask_failure_group(group) for group in snapshot.failure_groups],
        "hasPrices": any(pool.price for pool in run.pools.values()),
        "changes": suggest_changes(snapshot),
        "jobs": [_job_data(job, attempts, snapshot, hooks.get(job.id)) for job, attempts in snapshot.histories],
    }


def _run_state(snapshot: RunSnapshot) -> str:
    """Return the run's state, or "unfinished" if it has neither ended nor a controller."""
    state = snapshot.run.state
    return "unfinished" if state is RunState.RUNNING and not snapshot.has_controller else state


def _job_data(
    job: JobRecord, attempts: list[AttemptRecord], snapshot: RunSnapshot, failed_hook: str | None
) -> _JobData:
    """Return what the page is told of a job and its attempts, with secrets masked."""
    return _JobData(
        name=mask_name(job.name),
        state="removed" if job.removed and job.state not in LIVE else job.state,
        attempts=[_attempt_data(attempt, snapshot) for attempt in without_missed_peaks(job, attempts)],
        table=job.table_name,
        requested_memory=job.requested.memory,
        note=_mask_again(job.note),
        could_not_launch=job.could_not_launch,
        stale=_mask_again(job.stale),
        budgets_reset_after=job.granted_after,
        last_failed_hook=_mask_again(failed_hook),
    )


def _attempt_data(attempt: AttemptRecord, snapshot: RunSnapshot) -> dict[str, object]:
    """Return what the page is told of an attempt. Its times are seconds since the run started.

    Nulls and further digits are left out, to keep the page small.
    """
    run_start = snapshot.run.created
    cost = snapshot.cost_so_far(attempt)
    fields: dict[str, object] = {
        "outcome": _outcome(attempt),
        "resources": attempt.resources,
        "exit": attempt.exit_code,
        "peak": attempt.peak_memory,
        "cost": cost and round(cost, _COST_DIGITS),
        "logEnd": _mask_again(snapshot.log_ends.get((attempt.job_id, attempt.number))),
        "wasted": is_wasted(attempt) or None,
    }
    if attempt.grown:
        fields["grown"] = [
            {"at": round(growth.at - run_start, _TIME_DIGITS), "change": describe_growth(growth.before, growth.after)}
            for growth in attempt.grown
        ]
    for name in _PLAIN_FIELDS:
        fields[name] = getattr(attempt, name)
    for name in _FIELDS_THAT_QUOTE_LOGS:
        fields[name] = _mask_again(getattr(attempt, name))
    for name in _TIME_FIELDS:
        if timestamp := getattr(attempt, name):
            fields[name] = round(timestamp - run_start, _TIME_DIGITS)
    return {name: value for name, value in fields.items() if value is not None}


def _outcome(attempt: AttemptRecord) -> str:
    """Return the cause of an attempt's failure, or else "succeeded", "running" or "queued"."""
    if attempt.cause:
        return attempt.cause
    if attempt.ended:
        return "succeeded"
    return "running" if attempt.started else "queued"


def _mask_failure_group(group: FailureGroup) -> FailureGroup:
    jobs = list(map(mask_name, group.jobs))
    return replace(group, evidence=_mask_again(group.evidence), advice=_mask_again(group.advice), jobs=jobs)


@lru_cache(maxsize=4096)
def _mask_again(text: str | None) -> str | None:
    """Mask recorded text once more. The page is passed around, and whoever recorded it may have known fewer secrets."""
    return text and mask(text, os.environ)
