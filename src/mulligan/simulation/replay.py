"""Turning real work into a workload: a past run of mulligan, or a Nextflow trace.

Each task needs the memory and time that it was seen to need, and is released when it really started.
"""

import csv
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import accumulate, chain
from math import ceil, inf
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from mulligan.ledger.records import AttemptRecord, JobRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.errors import InputError
from mulligan.model.evidence import Cause
from mulligan.model.pools import USUAL_PRICE
from mulligan.model.resources import MIB, Resources, parse_duration, parse_size
from mulligan.model.states import JobState
from mulligan.model.text import plural
from mulligan.simulation.workload import DEFAULT_SLOTS, Task, Workload, spot_price_of
from mulligan.spec.files import Folder, decode
from mulligan.spec.limits import TABLE_BYTES

_MIN_DURATION = 0.001
_BUG_CAUSES = (Cause.ERROR, Cause.CONFIG, Cause.UNKNOWN)

_RECOMMENDED_FIELDS = "trace.fields = 'name,status,cpus,memory,time,start,realtime,peak_rss'"
_REQUIRED_FIELDS = ({"peak_rss"}, {"name", "process"}, {"realtime", "duration"})  # One from each.
_SEPARATORS = "\t,;|"
_FINISHED_STATUSES = ("COMPLETED", "CACHED")
_UNFINISHED_STATUSES = ("FAILED", "ABORTED", "NEW", "SUBMITTED", "RUNNING")
_RAW_NUMBER = re.compile(r"[0-9]+(\.[0-9]*)?([eE]\+?[0-9]{1,2})?")  # Bytes or milliseconds, as `trace.raw` writes them.
_MILLISECONDS = 1000
_PERCENT = 100
_PRESUMED_REQUEST_OVER_PEAK = 2

_Row = Mapping[str, str]  # The cells of one line of a trace that are not empty, by field.


class _TracedTask(NamedTuple):
    """A _TracedTask joins the rows that a trace has for one task, which are one for each try."""

    line: int  # That of the last try.
    first_try: _Row
    last_try: _Row


def read_run(store: RunStore, warnings: list[str]) -> Workload:
    """Return a past run as a workload, at the prices of its pools. What is left out is appended to `warnings`."""
    run = store.run()
    jobs = list(store.jobs_with_attempts())
    tasks = [task for job, attempts in jobs if (task := _task_from_job(job, attempts))]
    if not tasks:
        raise InputError(f'No job of "{store.name}" has finished, so there is nothing to replay.')
    if len(tasks) < len(jobs):
        warnings.append(f"Left out: {plural(len(jobs) - len(tasks), 'job')} that did not run to the end.")

    regular_prices = [pool.price for pool in run.pools.values() if pool.price and not pool.spot]
    spot_prices = [pool.price for pool in run.pools.values() if pool.price and pool.spot]
    price = regular_prices[0] if regular_prices else USUAL_PRICE
    spot_price = spot_prices[0] if regular_prices and spot_prices else spot_price_of(price)
    return replace(_build_workload(tasks), price=price, spot_price=spot_price)


def read_trace(path: str, warnings: list[str]) -> Workload:
    """Return a Nextflow trace as a workload, with a table for each process. Doubts are appended to `warnings`."""
    try:
        text = decode(Folder(".").read(path, TABLE_BYTES), path)
    except ValueError as error:
        raise InputError(f"the trace {error}") from None

    tasks: list[Task] = []
    left_out = 0
    for traced in _group_tries(_read_rows(text, path)):
        try:
            if _has_finished(traced.last_try):
                tasks.append(_task_from_trace(traced, peak_at=Random(len(tasks)).random()))
            else:
                left_out += 1
        except (ValueError, OverflowError) as error:
            raise InputError(f"this task cannot be read: {error}", f"{path}:{traced.line}") from None

    if not tasks:
        raise InputError("no task in this trace completed with a peak_rss, so there is nothing to replay.", path)
    if left_out:
        warnings.append(f"Left out: {plural(left_out, 'task')} that did not complete, or had no peak_rss.")
    if not all(task.asked.memory for task in tasks):
        warnings.append(
            "A missing memory request is taken as twice its process's largest peak, so idle memory is only a guess. "
            f"Set {_RECOMMENDED_FIELDS}"
        )
    return _build_workload(sorted(_guess_missing_requests(tasks), key=lambda task: task.released))


def _build_workload(tasks: Sequence[Task]) -> Workload:
    """Put tasks on as many slots as were ever busy at once, with their release times counted from the first.

    The times when nothing ran are closed up, since a run may have been resumed days later.
    """
    timed = sorted((task for task in tasks if task.released), key=lambda task: task.released)
    released: dict[Task, float] = {}
    idle = 0.0
    busy_until = 0.0
    changes = []  # Each is a time, and the change in the number of busy slots.
    for task in timed:
        end = task.released + task.duration
        idle += max(0, task.released - busy_until)
        released[task] = max(0, task.released - idle)
        busy_until = max(busy_until, end)
        changes += [(task.released, 1), (end, -1)]
    slots = max(accumulate(change for _, change in sorted(changes)), default=DEFAULT_SLOTS)
    return Workload([replace(task, released=released.get(task, 0)) for task in tasks], slots=slots, start_up=0)


def _task_from_job(job: JobRecord, attempts: list[AttemptRecord]) -> Task | None:
    """Return the task for a job that succeeded or that failed by its own fault, and None for any other job."""
    ran = [(attempt, attempt.started, attempt.ended) for attempt in attempts if attempt.started and attempt.ended]
    if not ran:
        return None
    _, first_start, _ = ran[0]
    last, last_start, last_end = ran[-1]
    has_bug = job.state is JobState.FAILED and last.cause in _BUG_CAUSES
    if job.state is not JobState.SUCCEEDED and not has_bug:
        return None
    # Whatever peak was measured, it needed more than any size that it was killed at, and no more than it last had.
    killed_at = [attempt.resources.memory for attempt in attempts if attempt.cause is Cause.MEMORY]
    peak = max([last.peak_memory or 0, *(size + 1 for size in killed_at if size)])
    return Task(
        job.table_name or job.name,
        job.requested,
        duration=max(last_end - last_start, _MIN_DURATION),
        peak=min(peak, last.resources.memory or inf),
        has_bug=has_bug,
        is_silent=last.cause is Cause.UNKNOWN,
        bug_at=1,
        released=first_start,
    )


def _read_rows(text: str, path: str) -> Iterator[tuple[int, _Row]]:
    """Yield each row of a trace with its line number. The separator is the one that the header has most of."""
    header = text.lstrip().partition("\n")[0]
    reader = csv.reader(text.splitlines(), delimiter=max(_SEPARATORS, key=header.count))
    try:
        fields = [field.strip().lower() for field in next(filter(None, reader), [])]
        if any(choices.isdisjoint(fields) for choices in _REQUIRED_FIELDS):
            message = f"this is not a Nextflow trace with a name, realtime and peak_rss. Set {_RECOMMENDED_FIELDS}"
            raise InputError(message, f"{path}:1")
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if any(cells[len(fields) :]):  # Nextflow quotes nothing, so every later cell has moved.
                raise csv.Error("it has more cells than the header. If a tag holds the separator, change trace.sep")
            if any(cells):
                row = {field: cell for field, cell in zip(fields, cells, strict=False) if cell not in ("", "-")}
                yield reader.line_num, row
    except csv.Error as error:
        raise InputError(f"this line cannot be read: {error}.", f"{path}:{reader.line_num}") from None


def _group_tries(rows: Iterable[tuple[int, _Row]]) -> Iterator[_TracedTask]:
    """Join each retry to the failed try before it, which has a row of its own under the same name."""
    failed_by_name: defaultdict[object, list[_TracedTask]] = defaultdict(list)
    for line, row in rows:
        failed = failed_by_name[row.get("name") or (row.get("process"), row.get("tag"))]
        is_retry = bool(failed) and row.get("attempt") != "1"
        first_try = failed.pop(0).first_try if is_retry else row
        task = _TracedTask(line, first_try, row)
        if row.get("status", "").upper() == "FAILED":
            failed.append(task)
        else:
            yield task
    yield from chain.from_iterable(failed_by_name.values())


def _has_finished(row: _Row) -> bool:
    """Tell whether a try completed and has a peak. In a trace without statuses, every try completed."""
    if "peak_rss" not in row:
        return False
    status = row.get("status", "COMPLETED").upper()
    if status not in _FINISHED_STATUSES + _UNFINISHED_STATUSES:
        raise ValueError(f'"{row["status"]}" is not a status, such as COMPLETED or FAILED.')
    return status in _FINISHED_STATUSES


def _task_from_trace(traced: _TracedTask, peak_at: float) -> Task:
    """Return a task that asks for what its first try did, since to grow the request is the policy's job.

    A peak of 0 means that the task was too brief to measure.
    """
    row = traced.last_try
    duration = _parse_seconds(row.get("realtime") or row.get("duration") or "0")
    given = _parse_request(row)
    request = _parse_request(traced.first_try)
    if given.time and duration > given.time:  # Its executor did not enforce the limit.
        request = request.with_amount("time", duration)
    # Shared pages are counted once for each process, so a task that completed can seem to have gone over.
    peak = min(_parse_bytes(row["peak_rss"]), given.memory or inf)
    if not request.cpus:
        cpu_percent = _parse_number(row.get("%cpu", "0").rstrip("% "))
        request = request.with_amount("cpus", max(1, round(cpu_percent / _PERCENT)))
    process = row.get("process") or row.get("name", "").partition(" (")[0]
    released = _start_time(row, duration)
    return Task(process, request, max(duration, _MIN_DURATION), peak, peak_at=peak_at, released=released)


def _guess_missing_requests(tasks: list[Task]) -> list[Task]:
    """Give each task that has no memory request a multiple of the largest peak of its table."""
    largest_peak = defaultdict[str, float](float)
    for task in tasks:
        largest_peak[task.table] = max(largest_peak[task.table], task.peak)
    guesses = {
        table: Resources(memory=max(1, ceil(_PRESUMED_REQUEST_OVER_PEAK * peak / MIB)) * MIB)
        for table, peak in largest_peak.items()
    }
    return [replace(task, asked=guesses[task.table].overlaid(task.asked)) for task in tasks]


def _start_time(row: _Row, duration: float) -> float:
    """Return when a try started to run, from whichever times the trace has, or 0 if it has none."""
    if "start" in row:
        return _parse_time(row["start"])
    if "complete" in row:
        return _parse_time(row["complete"]) - duration
    if "submit" in row:
        submitted = _parse_time(row["submit"])
        queued_for = _parse_seconds(row.get("duration", "0")) - duration  # Nextflow's `duration` includes the wait.
        return submitted + max(0, queued_for)
    return 0


def _parse_request(row: _Row) -> Resources:
    memory = ceil(_parse_bytes(row.get("memory", "0")) / MIB) * MIB
    cpus = ceil(_parse_number(row.get("cpus", "0")))
    time = _parse_seconds(row.get("time", "0"))
    return Resources(cpus or None, memory or None, time or None)


def _parse_number(text: str) -> float:
    """Read a number, which a spreadsheet or pandas may have saved as `2.0` or `2,0`."""
    if not re.fullmatch(r"[0-9]{1,15}(?:[.,][0-9]*)?", text):
        raise ValueError(f'"{text}" is not a number, such as 2 or 97.5.')
    return float(text.replace(",", "."))


def _parse_bytes(text: str) -> int:
    if _RAW_NUMBER.fullmatch(text):
        return int(float(text))
    return parse_size(text.replace(",", "."))


def _parse_seconds(text: str) -> float:
    if _RAW_NUMBER.fullmatch(text):
        return float(text) / _MILLISECONDS
    return parse_duration(text.replace(",", "."))


def _parse_time(text: str) -> float:
    if _RAW_NUMBER.fullmatch(text):
        return float(text) / _MILLISECONDS
    try:
        return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()
    except ValueError:
        raise ValueError(f'"{text}" is not a time as Nextflow writes it, such as 2025-01-31 14:00:00.000.') from None
