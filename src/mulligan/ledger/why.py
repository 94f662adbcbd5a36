"""One job, as `why` shows it: where each attempt ran, what ended it, what was decided, and what was set aside."""

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from mulligan.ledger.records import AttemptRecord, JobRecord, KeptKind, KeptRecord
from mulligan.ledger.run_store import RunStore
from mulligan.ledger.size_advice import Advice, SizeAdviser, without_missed_peaks
from mulligan.model.backend_ids import short_id
from mulligan.model.evidence import Cause
from mulligan.model.growth import describe_growth
from mulligan.model.resources import format_duration, format_size
from mulligan.model.states import GAVE_UP, LIVE, JobState
from mulligan.model.text import align_columns, format_money, plural, printable
from mulligan.policy.growth import DIMENSION

UNRECORDED_END = "ended"  # It is shown for a live job whose attempt was seen to end while there was no controller.

_COLUMNS = ("number", "pool", "backend_id", "node", "memory", "duration", "outcome", "detail")
_RIGHT_ALIGNED = [_COLUMNS.index(name) for name in ("number", "memory", "duration")]
_MAX_KEPT_FILES_LISTED = 10
_MAX_GROWTHS_LISTED = 5
_MAX_ATTEMPTS_IN_BRIEF = 3
_RAISE_THE_REQUEST = r"^Raise `(?:\w+` under `resources:|--\w+)`(?:\. |(?P<alternative>, or ))"
_KEPT_DESCRIPTIONS = {
    KeptKind.OWN: "its earlier result",
    KeptKind.PARTIAL: "partial, from attempt {attempt}",
    KeptKind.EARLIER: "an earlier result",
    KeptKind.OTHER: "not known to be as a job made it",
    KeptKind.REMOVED: "its row has left the table",
}


class Explanation(NamedTuple):
    """What `why` says of one job. The headline is in three parts, so that a terminal can colour them."""

    subject: str
    state: str
    detail: str
    lines: list[str]

    def __str__(self) -> str:
        lines = [f"{self.subject} {self.state}{self.detail}", *self.lines]
        return "\n".join(printable(line).rstrip() for line in lines)


def explain_job(
    store: RunStore,
    job: JobRecord,
    adviser: SizeAdviser | None = None,
    seen: Callable[[AttemptRecord], AttemptRecord] = lambda attempt: attempt,
    is_brief: bool = False,
) -> Explanation:
    """Return a job's headline, a table of its attempts, and any advice. That on sizes takes an `adviser`.

    `seen` adds what a backend has said of an attempt. Of many attempts, a brief table has only the first and the last.
    """
    attempts = store.attempts(job)
    size_advice = adviser.advice_for(job, attempts) if adviser else []
    attempts = list(map(seen, without_missed_peaks(job, attempts)))
    lines = []
    if attempts:
        shows_limits = len({size.time for each in attempts for size in (each.launched_with, each.resources)}) > 1
        is_abridged = is_brief and len(attempts) > _MAX_ATTEMPTS_IN_BRIEF
        rows = list(_attempt_rows(job, attempts[0], shows_limits))
        if is_abridged:
            rows.append(_remark_row(_describe_omitted(attempts[1:-1])))
        for attempt in attempts[-1:] if is_abridged else attempts[1:]:
            rows += _attempt_rows(job, attempt, shows_limits)
        lines += ["", *align_columns(rows, right=_RIGHT_ALIGNED)]
    if job.state is JobState.WAITING and (notice := store.run().notice):
        lines += ["", notice]
    remarks = [line for advice in size_advice for line in (str(advice), f"  {advice.reason}")]
    if remarks := [*remarks, *_closing_remarks(store, job, attempts, size_advice)]:
        lines += ["", *remarks]
    state = shown_state(job, attempts[-1] if attempts else None)
    subject = f"{job.name} has" if state == UNRECORDED_END else _headline_subject(job)
    return Explanation(subject, state, _headline_detail(job, attempts), lines)


def shown_state(job: JobRecord, last_attempt: AttemptRecord | None) -> str:
    """Return a job's state. Its live attempt may be ahead of the ledger, if a backend has just been asked about it."""
    if last_attempt is None or job.state not in LIVE:
        return job.state
    if last_attempt.ended:
        return UNRECORDED_END
    return JobState.RUNNING if last_attempt.started else job.state


def describe_state(job: JobRecord, last_attempt: AttemptRecord | None, says_run_time: bool = True) -> str:
    """Return what there is to add to the name of a job's state, such as "attempt 2 is due in 30s". It may be empty."""
    if last_attempt and job.state in LIVE:
        return _describe_live_attempt(job, last_attempt, says_run_time)
    if job.note:
        return job.note
    if job.stale:
        return f"stale: {job.stale}"
    if last_attempt is None:
        return ""
    if job.state is JobState.WAITING:
        wait = (job.due or 0) - time.time()
        when = f"in {format_duration(wait)}" if wait > 0 else "now"
        return f"attempt {last_attempt.number + 1} is due {when}"
    if job.state is JobState.SUCCEEDED:
        return f"on attempt {last_attempt.number}" if last_attempt.number > 1 else ""
    return f"{last_attempt.cause} on attempt {last_attempt.number}"


def _describe_live_attempt(job: JobRecord, attempt: AttemptRecord, says_run_time: bool) -> str:
    if attempt.ended:
        ago = f", {format_duration(max(0, time.time() - attempt.ended))} ago" if attempt.started else ""
        return f"{attempt.evidence}{ago}"
    description = f"attempt {attempt.number} on {attempt.pool}"
    if says_run_time or not attempt.started:
        description += f", for {format_duration(max(0, time.time() - (attempt.started or attempt.created)))}"
    is_note_current = shown_state(job, attempt) == job.state
    remark = "being stopped" if attempt.stop else is_note_current and job.note
    return f"{description} ({remark})" if remark else description


def _describe_omitted(attempts: Sequence[AttemptRecord]) -> str:
    outcomes = Counter(attempt.cause or "succeeded" for attempt in attempts)
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common())
    return f"(attempts {attempts[0].number} to {attempts[-1].number}: {counts})"


def _is_ongoing(job: JobRecord) -> bool:
    return job.state not in GAVE_UP and job.state is not JobState.SUCCEEDED


def _headline_subject(job: JobRecord) -> str:
    """Return the job's name with the verb that its state needs: "x is running", "x was cancelled", "x failed"."""
    if _is_ongoing(job):
        return f"{job.name} is"
    return f"{job.name} was" if job.state is JobState.CANCELLED else job.name


def _headline_detail(job: JobRecord, attempts: list[AttemptRecord]) -> str:
    """Return what follows the state in the headline: why the job is in it, or else what the job spent."""
    if _is_ongoing(job) or job.note or not attempts:
        detail = describe_state(job, attempts[-1] if attempts else None)
        return f": {detail or 'it starts when its dependencies have ended and there is room'}"
    spent = format_duration(sum(map(seconds_so_far, attempts)))
    if cost := sum(attempt.cost or 0 for attempt in attempts):
        spent += f" and {format_money(cost)}"
    return f" on attempt {len(attempts)}, after {spent}"


def _attempt_rows(job: JobRecord, attempt: AttemptRecord, shows_limits: bool) -> Iterator[list[str]]:
    """Yield an attempt's row of the table, and then a row for each remark on it, in the last column."""
    resources = attempt.resources
    duration = format_duration(seconds_so_far(attempt)) if attempt.started else "-"
    if shows_limits and resources.time:
        duration += f" of {format_duration(resources.time)}"
    memory = format_size(resources.memory) if resources.memory else ""
    backend_id = "" if attempt.backend == "local" else short_id(attempt.backend_id)  # An old pid tells nothing.
    place = [attempt.pool, backend_id, attempt.node or ""]
    yield [str(attempt.number), *place, memory, duration, *_outcome_and_detail(job, attempt)]
    yield from map(_remark_row, _attempt_remarks(job, attempt))


def _remark_row(remark: str) -> list[str]:
    return [""] * (len(_COLUMNS) - 1) + [remark]


def _attempt_remarks(job: JobRecord, attempt: AttemptRecord) -> Iterator[str]:
    if attempt.reason:
        yield f"(run again, since {attempt.reason})"
    if attempt.lesson:
        yield f"(launched {attempt.lesson})"
    yield from _growth_remarks(attempt)
    if attempt.remark:
        yield f"({attempt.remark})"
    if attempt.decision:
        yield f"-> {attempt.decision}"
    if attempt.number == job.granted_after:
        yield "-> granted fresh budgets"


def _growth_remarks(attempt: AttemptRecord) -> Iterator[str]:
    """Yield a remark for each growth of an attempt, or one for them all if there were many."""
    growths = attempt.grown or ()
    if len(growths) > _MAX_GROWTHS_LISTED:
        yield f"(grew in place {len(growths)} times: {describe_growth(attempt.launched_with, attempt.resources)})"
        return
    for growth in growths:
        elapsed = format_duration(max(0, growth.at - (attempt.started or growth.at)))
        yield f"(grew in place after {elapsed}: {describe_growth(growth.before, growth.after)})"


def _outcome_and_detail(job: JobRecord, attempt: AttemptRecord) -> tuple[str, str]:
    if attempt.ended is None:
        return "running" if attempt.started else "queued", ""
    if job.state in LIVE and attempt.number == job.attempts:
        return UNRECORDED_END, f"{attempt.evidence} (no controller has recorded this yet)"
    if attempt.cause:
        return attempt.cause, attempt.evidence or ""
    return "succeeded", f"peak {format_size(attempt.peak_memory)}" if attempt.peak_memory else ""


def seconds_so_far(attempt: AttemptRecord) -> float:
    """Return how long an attempt ran, or has run until now."""
    return max(0, (attempt.ended or time.time()) - attempt.started) if attempt.started else 0


def _closing_remarks(
    store: RunStore, job: JobRecord, attempts: list[AttemptRecord], size_advice: Sequence[Advice]
) -> Iterator[str]:
    """Yield the lines below the table: advice, staleness, files that were set aside, and hooks that failed."""
    if job.state is JobState.FAILED and attempts and attempts[-1].advice and not job.could_not_launch:
        lacked = DIMENSION.get(attempts[-1].cause or Cause.UNKNOWN)
        is_said = any(each.size.dimension == lacked for each in size_advice)
        yield _without_raising(attempts[-1].advice) if is_said else attempts[-1].advice
    if job.stale:
        yield f"It is stale: {job.stale}."
    if files := kept_files(store, job):
        yield "Set aside:"
        yield from describe_kept_files(files)
    if job.removed:
        yield "It is no longer in the jobs file."
    if hooks := store.failed_hooks(job):
        last = hooks[-1]
        times = f" {plural(len(hooks), 'time')}" if len(hooks) > 1 else ""
        yield f"Its {last.kind} failed{times} ({last.failure}): {store.layout.hook_log(last)}"


def _without_raising(advice: str) -> str:
    """Leave out an opening "Raise `memory`", since the advice on sizes has said how far, or that it cannot be done."""
    return re.sub(_RAISE_THE_REQUEST, lambda found: "Or " if found["alternative"] else "", advice)


def kept_files(store: RunStore, job: JobRecord | None = None) -> list[KeptRecord]:
    """Return the files that were set aside for a job, or for the whole run, and that nobody has deleted since."""
    return [kept for kept in store.files.kept(job.id if job else None) if os.path.lexists(kept.place)]


def describe_kept_files(files: Sequence[KeptRecord]) -> Iterator[str]:
    """Yield an indented line for each of the latest files: where it was, where it is, and what it is."""
    for kept in files[-_MAX_KEPT_FILES_LISTED:]:
        description = kept.note or _KEPT_DESCRIPTIONS[kept.kind].format(attempt=kept.attempt)
        origin = "" if kept.path == kept.place else f"{_without_cwd(kept.path)} -> "
        yield f"  {origin}{_without_cwd(kept.place)} ({description})"
    if len(files) > _MAX_KEPT_FILES_LISTED:
        yield f"  and {len(files) - _MAX_KEPT_FILES_LISTED:,} more, such as {_without_cwd(files[0].place)}"


def _without_cwd(path: str) -> str:
    return path.removeprefix(os.path.join(os.getcwd(), ""))
