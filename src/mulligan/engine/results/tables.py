"""Which rows a run's tables have, where that is not simply what their files say now.

A run saves the rows of each table that comes from a file or a glob. That lets rows keep their names and dsub tasks
their numbers, intermediate files be deleted without their rows going too, and a run finish its own rows after a later
run's have replaced them. A table's parents are the jobs after which it is read again, since they may write it. A match
is the path that a glob found, which is the first value of its row.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from mulligan.engine.digests import digest
from mulligan.engine.results.files import changed_at
from mulligan.engine.results.paths import JobPaths
from mulligan.ledger.run_store import RunStore
from mulligan.model.errors import InputError
from mulligan.model.jobs import Plan, Rows, TableSource, row_key
from mulligan.model.paths import is_within, path_and_parents
from mulligan.model.states import JobState
from mulligan.model.text import printable
from mulligan.private_files import replace_file

_Row = tuple[str, ...]

_LEFTOVERS_ERROR = (
    '"{parent}" has run again, and has left {count:,} of its old files among the rows of "{table}", such as "{file}". '
    "Delete those to go on. To have them cleared in future, delete their directory and declare it under `outputs`. "
    "If the job only updates some of its files, add `keep_outputs: true`."
)


class _SavedTable(Struct, frozen=True):
    """A _SavedTable is a table as the run last read it. It is stored as MessagePack, under these fields' names."""

    rows: Rows
    made_by: int | None = None  # If its parents wrote it, their `_progress_digest` at the time.
    numbers: Mapping[int, int] = {}  # The number of every dsub task that it has had, by `_task_digests`.
    is_pending: bool = False  # Its parents had yet to end.
    earlier: frozenset[str] = frozenset()  # While it is pending, what its glob matched before the parents started.
    revision: int | None = None  # Of its parents, when they were last known to have written it.

    @property
    def settled_matches(self) -> frozenset[str]:
        """What its glob matched when the parents were last at rest."""
        return self.earlier if self.is_pending else frozenset(row[0] for row in self.rows.values)


def resolve(store: RunStore, plan: Plan, pinned: Mapping[str, Rows] = {}) -> Plan:
    """Return the plan with the rows that this run has. Those that are `pinned` are taken as they are.

    It raises InputError for a table that cannot be read, unless the table's parents may yet write it.
    """
    if not plan.expand:
        return plan
    is_superseded = store.run().superseded
    paths = JobPaths(plan, store.name)
    chosen = dict(pinned)
    for name, source in plan.table_sources.items():
        rows = None if name in pinned else _choose_rows(store, paths, name, source, is_superseded)
        if rows:
            chosen[name] = rows
            if source.is_glob and source.parents and not is_superseded:
                _refuse_leftovers(store, plan, paths, name)
    if any(name in plan.table_sources and rows != plan.table_sources[name].rows for name, rows in chosen.items()):
        plan = plan.expand(chosen)
    plan = _without_matches_of_removed_rows(store, paths, plan)
    for absence in (job.absence for job in plan.jobs if job.absence and job.absence.is_error):
        table = plan.table_sources.get(absence.table)
        if not (table and table.parents and _may_yet_be_written(store, paths, absence.table, table)):
            raise InputError(absence.reason)
    return _without_new_jobs(store, plan) if is_superseded else plan


def save_rows(store: RunStore, plan: Plan) -> None:
    """Save the rows of each table of a resolved plan. Call it before the plan's jobs are put in the ledger."""
    paths = JobPaths(plan, store.name)
    for name, source in plan.table_sources.items():
        if source.rows is None:
            continue
        old = _load_table(store, name) if source.parents or source.is_numbered else None
        numbers = dict(old.numbers) if old else {}
        if source.is_numbered:
            tasks = zip(_task_digests(source.rows), source.rows.values, strict=True)
            numbers |= {task: int(row[0]) for task, row in tasks}
        table = _with_parents_progress(store, paths, name, source, old) if source.parents else _SavedTable(source.rows)
        _write_table(store.layout.table(name), replace(table, numbers=numbers))


def current_rows(plan: Plan, names: Collection[str]) -> dict[str, Rows]:
    """Return the rows that these tables have in a plan, leaving out any that could not be read."""
    return {name: source.rows for name, source in plan.table_sources.items() if name in names and source.rows}


def is_generated(store: RunStore, paths: JobPaths, name: str, source: TableSource) -> bool:
    """Return whether a table seems to be the work of jobs: it is a declared output, or was written while they ran."""
    if _is_declared_output(paths, name, source):
        return True
    if not _exists(source):
        saved = _load_table(store, name)
        return saved is not None and saved.made_by is not None
    activity = store.activity()
    if not activity:
        return False
    files = [paths.real(row[0]) for row in source.rows.values] if source.is_glob and source.rows else [source.path]
    first_launch, _ = activity[0]
    last_end = max(ended for _, ended in activity)
    return all(first_launch <= changed_at(file) <= last_end for file in files)


# Choosing one table's rows.


def _choose_rows(store: RunStore, paths: JobPaths, name: str, source: TableSource, is_superseded: bool) -> Rows | None:
    """Return a table's rows, from what its source has now and what was saved, or None if it cannot be read."""
    rows = source.rows
    if source.is_glob and rows:  # A job's outputs are not new work for it.
        values = [row for row in rows.values if not (paths.producers and _is_made_downstream(paths, name, row[0]))]
        rows = replace(rows, values=values)
    saved = _load_table(store, name) if is_superseded or source.parents or not source.is_glob else None
    if saved is None:
        return rows
    if is_superseded and not (saved.is_pending and is_generated(store, paths, name, source)):
        return saved.rows
    # If so, the saved rows are the parents' latest result, and whatever is missing from the disk was deleted later.
    is_saved_current = saved.made_by is not None and saved.made_by == _progress_digest(store, source)
    if is_saved_current and not _exists(source):
        return saved.rows
    if source.is_glob and rows and rows.columns == saved.rows.columns:
        unmatched = set(saved.rows.values) - set(rows.values)
        if unmatched and not is_saved_current:
            unmatched = _rows_still_produced(store, paths, source, saved, unmatched)
        return replace(rows, values=sorted({*rows.values, *unmatched}))
    if rows is None:
        return None
    return _renumbered(rows, saved.numbers) if source.is_numbered else _with_names_kept(rows, saved.rows)


def _with_names_kept(rows: Rows, saved: Rows) -> Rows:
    """Keep each row's name, although it now takes more of the leading columns, or fewer, to tell the rows apart."""
    keys = max(rows.keys, saved.keys, key=len) if rows.is_key_inferred else rows.keys
    if len(keys) == 1 or (keys != saved.keys and not rows.is_key_inferred):
        return rows
    width = max(keys) + 1
    has_same_columns = len(rows.columns) >= width and list(rows.columns)[:width] == list(saved.columns)[:width]
    if not has_same_columns or keys[: len(saved.keys)] != saved.keys or keys[: len(rows.keys)] != rows.keys:
        return rows
    present = {row_key(row, keys) for row in rows.values}
    kept_names = {}
    for row in saved.values:
        key = row_key(row, keys)
        old_key = row_key(row, saved.keys)
        name = saved.kept_names.get(old_key, old_key)
        if name != key and key in present:
            kept_names[key] = name
    return replace(rows, more_keys=keys[1:], kept_names=kept_names)


def _is_made_downstream(paths: JobPaths, table: str, match: str) -> bool:
    """Return whether a glob's match is made by the table's other rows or by later jobs, and not updated in place."""
    producers = (job for _, job in paths.producers_of(paths.real(match)))
    others = (job for job in producers if not (job.spec.name == table and job.values[0] == match))
    return any(job.spec.name in paths.downstream(table) and not job.spec.keeps_outputs for job in others)


def _rows_still_produced(
    store: RunStore, paths: JobPaths, source: TableSource, saved: _SavedTable, unmatched: set[_Row]
) -> set[_Row]:
    """Return which of a glob's rows stay although their files are gone, when its parents have run since it was saved.

    There is one rule: a row stays if its file is still part of the parents' latest result, and so was merely deleted.
    The evidence for that is of two kinds. Where the ledger lists the files in a parent's output, the list decides.
    Where it has no list, the file is still part of the result if no parent has started over or been removed, since
    the parents have then only gained rows.
    """
    has_only_gained_rows = saved.revision == store.revision_of(source.parents)
    settled = saved.settled_matches if has_only_gained_rows else ()
    unlisted = {row for row in unmatched if row[0] in settled and _has_no_file_list(store, paths, row[0])}
    return unlisted | _rows_in_parents_file_lists(store, paths, source, unmatched)


def _has_no_file_list(store: RunStore, paths: JobPaths, match: str) -> bool:
    """Return whether a file is in no declared output, or in one that a success left without a list of its contents."""
    for path, job in paths.producers_of(paths.real(match)):
        record = store.job(job.name)
        output = store.files.last_writer(path)
        if not (record and record.state is JobState.SUCCEEDED and output and output.contents is None):
            return False
    return True


def _rows_in_parents_file_lists(store: RunStore, paths: JobPaths, source: TableSource, rows: set[_Row]) -> set[_Row]:
    """Return the rows of a glob whose files are gone, but are listed in the latest result of one of its parents."""

    @cache
    def listed_in(output_path: str) -> set[str]:
        output = store.files.last_writer(output_path)
        if not (output and output.contents and output.run_id == store.id):
            return set()
        job = store.job_by_id(output.job_id)
        if job.removed or {job.name, job.table_name}.isdisjoint(source.parents):
            return set()
        files = (os.path.join(output_path, name).rstrip("/") for name in output.contents)
        return {part for file in files for part in path_and_parents(file)}

    def is_listed_but_gone(path: str) -> bool:
        return not os.path.lexists(path) and any(path in listed_in(part) for part in path_and_parents(path))

    return {row for row in rows if is_listed_but_gone(paths.real(row[0]))}


def _renumbered(rows: Rows, numbers: Mapping[int, int]) -> Rows:
    """Give each dsub task the number that it has had, and a new task one that no task has had."""
    highest = max(numbers.values(), default=0)
    values = []
    for task, row in zip(_task_digests(rows), rows.values, strict=True):
        if task not in numbers:
            highest += 1
        values.append((str(numbers.get(task, highest)), *row[1:]))
    return replace(rows, values=values)


def _task_digests(rows: Rows) -> Iterator[int]:
    """Identify each dsub task by its contents, and by its place among those with equal contents."""
    seen = Counter[int]()
    for row in rows.values:
        contents = digest(sorted(zip(list(rows.columns)[1:], row[1:], strict=True)))
        seen[contents] += 1
        yield digest(contents, seen[contents])


# Checking and trimming the plan.


def _refuse_leftovers(store: RunStore, plan: Plan, paths: JobPaths, name: str) -> None:
    """Raise InputError if a glob's parent has run again, and has rewritten only some of the files that it had made.

    The others would be taken for rows of its new result.
    """
    source = plan.table_sources[name]
    saved = _load_table(store, name)
    if saved is None or not (saved.is_pending or saved.made_by not in (None, _progress_digest(store, source))):
        return
    stores = list(filter(None, (store.predecessor(), store)))
    for parent in (job for job in plan.jobs if job.name in source.parents and not job.spec.keeps_outputs):
        record = store.job(parent.name)
        if not (record and record.attempts and record.state is JobState.SUCCEEDED):
            continue
        spans = [span for each in stores for span in _success_spans(each, parent.name)]
        earlier_spans = spans[:-1]
        if not earlier_spans:
            continue
        last_launch, _ = spans[-1]
        times = {path: changed_at(path) for path in map(paths.real, saved.settled_matches) if os.path.lexists(path)}
        left = [path for path, time in times.items() if any(start <= time <= end for start, end in earlier_spans)]
        if left and max(times.values()) >= last_launch:
            example = paths.relative(min(left))
            message = _LEFTOVERS_ERROR.format(parent=parent.name, count=len(left), table=name, file=example)
            raise InputError(printable(message))


def _success_spans(store: RunStore, job_name: str) -> list[tuple[float, float]]:
    """Return when each of a job's successful attempts was launched, and when it ended."""
    record = store.job(job_name)
    attempts = store.attempts(record) if record else []
    return [(attempt.created, attempt.ended) for attempt in attempts if attempt.ended and attempt.cause is None]


def _without_matches_of_removed_rows(store: RunStore, paths: JobPaths, plan: Plan) -> Plan:
    """Leave out each match of a glob that was made by the very row that it needs, if that row has left its table.

    That may remove a row which a later glob's match needs in turn, so it is repeated until nothing changes.
    """
    removed = (store.job(job.name) for job in plan.jobs if job.absence and not job.table)
    outputs_by_row = {record.name: store.files.outputs_of(record.id) for record in removed if record}
    if not outputs_by_row:
        return plan
    orphans = defaultdict[str, set[str]](set)  # The matches to leave out, by table.
    for job in plan.jobs:
        outputs = [output.path for name in job.needs + job.after_any for output in outputs_by_row.get(name, ())]
        source = plan.table_sources.get(job.spec.name)
        if source and source.is_glob and any(is_within(paths.real(job.values[0]), path) for path in outputs):
            orphans[job.spec.name].add(job.values[0])
    if not (orphans and plan.expand):
        return plan
    tables = current_rows(plan, plan.table_sources)
    for name, matches in orphans.items():
        tables[name] = replace(tables[name], values=[row for row in tables[name].values if row[0] not in matches])
    return _without_matches_of_removed_rows(store, paths, plan.expand(tables))


def _without_new_jobs(store: RunStore, plan: Plan) -> Plan:
    """Leave out the jobs that were added to the file, or to a list in it, after the run was superseded."""
    known = {name for pair in store.names() for name in pair}
    derived = {name for name, source in plan.table_sources.items() if source.parents and name in known}
    jobs = [job for job in plan.jobs if job.name in known or job.table in derived]
    return replace(plan, jobs=jobs)


def _may_yet_be_written(store: RunStore, paths: JobPaths, name: str, source: TableSource) -> bool:
    """Return whether a table that cannot be read may be one that its parents write, so that this is no error yet."""
    if source.is_glob or _is_declared_output(paths, name, source):
        return True
    if not _exists(source) and (_are_parents_pending(store, source) or _load_table(store, name) is None):
        return True
    return is_generated(store, paths, name, source)


# A table's source and its parents.


def _is_declared_output(paths: JobPaths, name: str, source: TableSource) -> bool:
    """Return whether another job declares a table's file as an output. A glob is judged by its first match too."""
    matches = [row[0] for row in source.rows.values[:1]] if source.is_glob and source.rows else []
    producers = (job for path in [source.path, *matches] for _, job in paths.producers_of(paths.real(path)))
    return any(job.spec.name != name for job in producers)


def _exists(source: TableSource) -> bool:
    """Return whether a table's file is there. A glob always is, even if it matches nothing."""
    return source.is_glob or os.path.exists(source.path)


def _are_parents_pending(store: RunStore, source: TableSource) -> bool:
    """Return whether a table's parents have yet to end, or are not in the ledger yet."""
    job_count, _, is_under_way = store.attempts_of(source.parents)
    return is_under_way or not job_count


def _progress_digest(store: RunStore, source: TableSource) -> int:
    """Return a number that changes when a table's parents gain jobs or attempts, or it is read from another file."""
    job_count, attempt_count, _ = store.attempts_of(source.parents)
    return digest(source.path if source.is_glob else os.path.basename(source.path), (job_count, attempt_count))


# Saved tables.


def _with_parents_progress(
    store: RunStore, paths: JobPaths, name: str, source: TableSource, old: _SavedTable | None
) -> _SavedTable:
    """Return what to save of a table with parents: its rows, whether they wrote those, and how far they had run."""
    assert source.rows
    progress = _progress_digest(store, source)
    is_pending = _are_parents_pending(store, source)
    earlier: frozenset[str] = frozenset()
    if is_pending and source.is_glob:
        before = old or _load_predecessors_table(store, name)
        if before:
            earlier = before.settled_matches
    table = _SavedTable(source.rows, is_pending=is_pending, earlier=earlier)
    was_made_by_parents = old and old.made_by == progress
    if was_made_by_parents or (not is_pending and is_generated(store, paths, name, source)):
        return replace(table, made_by=progress, revision=store.revision_of(source.parents))
    return replace(table, revision=old.revision) if old and is_pending else table


def _load_predecessors_table(store: RunStore, name: str) -> _SavedTable | None:
    predecessor = store.predecessor()
    return _load_table(predecessor, name) if predecessor else None


def _load_table(store: RunStore, name: str) -> _SavedTable | None:
    with suppress(FileNotFoundError, msgspec.DecodeError), open(store.layout.table(name), "rb") as file:
        return msgspec.msgpack.decode(file.read(), type=_SavedTable)
    return None


def _write_table(path: str, table: _SavedTable) -> None:
    """Write a table durably, unless it is unchanged. It goes beside the logs, since its rows may hold secrets."""
    data = msgspec.msgpack.encode(table)
    with suppress(FileNotFoundError), open(path, "rb") as file:
        if file.read() == data:
            return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    replace_file(path, data)
