"""Working out which state directory, run and jobs a command means.

`state` is always the value of `--state`, and `run_name` the value of `--run`. Either is None if it was not given.
"""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase

from mulligan.cli.terminal import format_time, join_names, say
from mulligan.ledger.directory import STATE_DIRECTORY
from mulligan.ledger.documents import describe_values
from mulligan.ledger.ledger import Ledger, PrivateStateError
from mulligan.ledger.records import JobRecord, RunRecord, path_of, source_of
from mulligan.ledger.run_store import RunStore
from mulligan.ledger.shared_ledger import SharedLedger
from mulligan.model.errors import InputError
from mulligan.model.states import RETRIABLE, RunState
from mulligan.model.text import did_you_mean
from mulligan.sbatch.options import RUN_NAME
from mulligan.sbatch.submissions import new_submissions

_MAX_RUNS_NAMED = 8


def open_ledger(
    state: str | None, run_name: str | None = None, make_room: bool = False, read_only: bool = False
) -> Ledger:
    """Open the existing ledger that a command means. `make_room` is for commands that must work on a full disk."""
    directory = _find_state_directory(state, run_name)
    if make_room:
        Ledger.make_room_in(directory)
    return Ledger(directory, read_only=read_only)


def view_ledger(state: str | None, run_name: str | None = None) -> Ledger:
    """Open a ledger for a command that shows only how runs stand, which may be runs that another user shares."""
    try:
        return open_ledger(state, run_name, read_only=True)
    except PrivateStateError as error:
        if not SharedLedger.is_offered(error.directory):
            raise
        return SharedLedger(error.directory)


def _find_state_directory(state: str | None, run_name: str | None) -> str:
    """Return `--state`, or the directory beside the jobs file that `--run` names, or the nearest one."""
    if state:
        if _has_ledger(state):
            return state
        inside = os.path.join(state, STATE_DIRECTORY)
        hint = f" Did you mean {inside}?" if Ledger.exists_in(inside) else " Check --state and MULLIGAN_STATE."
        raise InputError(f"There is no ledger in {state}.{hint}")
    if run_name and os.path.isfile(run_name):
        beside = os.path.join(os.path.dirname(run_name), STATE_DIRECTORY)
        if Ledger.exists_in(beside):
            return beside
    return _nearest_state_directory()


def _has_ledger(directory: str) -> bool:
    """Return whether a directory has a ledger, once that has the jobs that `mulligan sbatch` has just submitted."""
    if new_submissions(directory):
        from mulligan.adoption.inbox import take_in_submissions

        take_in_submissions(directory, say)
    return Ledger.exists_in(directory)


def _nearest_state_directory() -> str:
    """Return the state directory of the current directory, or of the closest parent that has one."""
    directory = os.getcwd()
    while not _has_ledger(os.path.join(directory, STATE_DIRECTORY)):
        parent = os.path.dirname(directory)
        if parent == directory:
            raise InputError(
                f"There are no runs here: neither this directory nor its parents has a {STATE_DIRECTORY}. "
                "Start one with `mulligan run`, or give --run JOBS.yaml or --state DIR."
            )
        directory = parent
    return os.path.join(directory, STATE_DIRECTORY)


@contextmanager
def view_run(state: str | None, run_name: str | None, reads_logs: bool = False) -> Iterator[tuple[Ledger, RunStore]]:
    """Open a run for a command that changes nothing. One that `reads_logs` cannot use a run that is only shared."""
    with open_ledger(state, run_name, read_only=True) if reads_logs else view_ledger(state, run_name) as ledger:
        store = ledger.store_of(choose_run(ledger, run_name))
        if isinstance(ledger, SharedLedger):
            written = format_time(ledger.written(store))
            say(f"This is what the run's owner shares, as of {written}. Only they can read its logs, or change it.")
        if ledger.original and store.live_attempts():
            say(f"This is a copy of {ledger.original}. Attempts shown as live belong there, and would run again here.")
        yield ledger, store


def choose_run(ledger: Ledger, run_name: str | None) -> RunRecord:
    """Return the run that had a controller last, of those that `--run` could mean."""
    return _latest(_matching_runs(ledger, run_name))


def find_unfinished_run(ledger: Ledger, run_name: str | None) -> RunRecord | None:
    """Return the one unfinished run that `--run` could mean, or None if all have finished.

    Several are an error, since this is for commands that must not act on the wrong run.
    """
    unfinished = [run for run in _matching_runs(ledger, run_name) if run.state is RunState.RUNNING]
    if len(unfinished) > 1:
        raise InputError(f"Several runs are unfinished: {_list_runs(unfinished)}. Say which with --run.")
    return unfinished[0] if unfinished else None


def unfinished_runs(ledger: Ledger, run_name: str | None) -> list[RunRecord]:
    """Return the runs that have not ended: all of them, or those that `--run` could mean."""
    runs = _matching_runs(ledger, run_name) if run_name else ledger.runs()
    return [run for run in runs if run.state is RunState.RUNNING]


def choose_run_to_retry(ledger: Ledger, run_name: str | None, patterns: Sequence[str], force: bool) -> RunRecord:
    """Return the run that `retry` means.

    That is usually the latest. But a single command that was run in passing does not hide a pipeline, which is the
    run of a jobs file or a table. `patterns` are the JOB arguments.
    """
    runs = _matching_runs(ledger, run_name)
    latest = _latest(runs)
    # Of the runs that have one name and the same params, the last has replaced the others.
    current = {_title(run): run for run in sorted(runs, key=_recency)}.values()
    pipelines = [run for run in current if not run.source.is_single_command]
    if not pipelines:
        return latest
    if not latest.source.is_single_command:
        if latest.state is RunState.SUCCEEDED and not (patterns or force):
            _refuse_if_others_gave_up(ledger, latest, pipelines)
        return latest
    if patterns:
        return latest if _job_named(ledger.store_of(latest), patterns[0]) else _latest(pipelines)
    if force:
        return _latest(pipelines)
    choices = _with_jobs_to_retry(ledger, [*pipelines, latest])
    if len(choices) > 1:
        raise InputError(f"Several runs have jobs that gave up: {_list_runs(choices)}. Say which with --run.")
    return choices[0] if choices else _latest(pipelines)


def _refuse_if_others_gave_up(ledger: Ledger, latest: RunRecord, pipelines: Sequence[RunRecord]) -> None:
    """Ask for `--run` if another pipeline has jobs to retry. Earlier runs of the same file and params do not count."""
    others = _with_jobs_to_retry(ledger, [run for run in pipelines if _work(run) != _work(latest)])
    if others:
        raise InputError(
            f'The latest run, "{latest.name}", succeeded. To retry {_list_runs(others)}, say so with --run.'
        )


def _work(run: RunRecord) -> tuple[object, ...]:
    """Return what is equal for runs that replace each other, whatever their names."""
    return run.identity, run.source.params, run.source.arguments


def _with_jobs_to_retry(ledger: Ledger, runs: Sequence[RunRecord]) -> list[RunRecord]:
    return [run for run in runs if any(ledger.store_of(run).jobs_in(RETRIABLE))]


def require_nearby(ledger: Ledger, runs: Sequence[RunRecord], verb: str, state: str | None) -> None:
    """Refuse a bare command that would change runs of another directory, such as a parent.

    The user may be unaware of those, or may believe that this directory has runs of its own.
    """
    if state:
        return
    here = os.getcwd()
    has_own_state = ledger.directory == os.path.join(here, STATE_DIRECTORY)
    is_linked_from_here = os.path.realpath(STATE_DIRECTORY) == ledger.directory
    for run in runs:
        directory = source_of(run, ledger.directory).directory
        # A state directory that is a link may be shared, above all with a copy of the project.
        is_linked_from_there = os.path.realpath(os.path.join(directory, STATE_DIRECTORY)) == ledger.directory
        if not (has_own_state or directory == here or (is_linked_from_here and not is_linked_from_there)):
            raise InputError(
                f'"{run.name}" is a run of {directory}, not of this directory. '
                f"If you mean it, {verb} it from there, or add --state {shlex.quote(ledger.directory)}"
            )


def _matching_runs(ledger: Ledger, run_name: str | None) -> list[RunRecord]:
    """Return the runs that have this name, or else this id, jobs file or `PARAM=VALUE`. Finding none is an error."""
    runs = ledger.runs()
    if not runs:
        raise InputError(f"There are no runs in {ledger.directory}. Start one with `mulligan run`.")
    if run_name is None:
        return runs
    path = os.path.realpath(run_name)
    matching = (
        [run for run in runs if run.name == run_name]
        or [run for run in runs if str(run.id) == run_name.removeprefix("id:")]
        or [run for run in runs if path_of(source_of(run, ledger.directory)) == path]
        or [run for run in runs if run_name in map("=".join, run.source.params.items())]
    )
    if not matching:
        hint = did_you_mean(run_name, (run.name for run in runs)) or " `mulligan runs` lists them."
        raise InputError(f'There is no run "{run_name}" in {ledger.directory}.{hint}')
    return matching


def _latest(runs: Sequence[RunRecord]) -> RunRecord:
    return max(runs, key=_recency)


def _recency(run: RunRecord) -> tuple[float, int]:
    """Return a key that sorts runs by when they last had a controller."""
    return run.driven, run.id


def _list_runs(runs: Sequence[RunRecord]) -> str:
    return join_names([f"{_title(run)} (id:{run.id})" for run in runs], _MAX_RUNS_NAMED)


def _title(run: RunRecord) -> str:
    return run.name + describe_values(run.source.params, run.source.arguments)


def select_jobs(store: RunStore, patterns: Sequence[str]) -> list[JobRecord]:
    """Return the jobs that the patterns name, once each."""
    return list(map(store.job_by_id, select_job_ids(store, patterns)))


def select_job_ids(store: RunStore, patterns: Sequence[str]) -> list[int]:
    """Return the ids of the jobs that the patterns name, once each.

    A pattern is a job, or else a table, or else a glob, or else the id that a backend gave to any attempt.
    """
    return list(dict.fromkeys(job_id for pattern in patterns for job_id in select_attempts(store, pattern)))


def select_attempts(store: RunStore, pattern: str) -> dict[int, int | None]:
    """Return the ids of the jobs that a pattern names, each with an attempt's number if that is what it named."""
    if ids := _ids_by_name(store, pattern):
        return dict.fromkeys(ids)
    # A row's key may well be a number, and must never be taken for another job's process or Slurm id.
    row = next((name for name, table in store.names() if name == f"{table}/{pattern}"), None)
    attempts = store.attempts_known_as(pattern) if _is_utf8(pattern) and not row else []
    if attempts:
        return {attempt.job_id: attempt.number for attempt in attempts}
    hint = f' Did you mean "{row}"?' if row else _suggest_for(store, pattern)
    raise InputError(f'"{store.name}" has no job "{pattern}".{hint}')


def _suggest_for(store: RunStore, pattern: str) -> str:
    """Return a sentence on where to find a job that the run does not have."""
    elsewhere = store.attempts_known_as(pattern, in_any_run=True) if _is_utf8(pattern) else []
    if elsewhere:
        return f" An attempt of another run had that id. For that, use --run id:{elsewhere[-1].run_id}."
    return did_you_mean(pattern, (name for name, _ in store.names())) or " `mulligan status '*'` lists them."


def _is_utf8(argument: str) -> bool:
    """Return whether SQLite would take an argument as text."""
    return argument.encode(errors="replace").decode() == argument


def _job_named(store: RunStore, name: str) -> JobRecord | None:
    return store.job(name) if _is_utf8(name) else None


def _ids_by_name(store: RunStore, pattern: str) -> list[int]:
    """Return the job or the rows of the table that has this name, or else the jobs that match it as a glob."""
    if job := _job_named(store, pattern):
        return [job.id]
    ids = [number for number, _, table in store.ids_and_names() if table == pattern]
    ids = ids or [number for number, name, _ in store.ids_and_names() if fnmatchcase(name, pattern)]
    # This is how `status` shows a group.
    ids = ids or [number for number, _, table in store.ids_and_names() if f"{table}/*" == pattern]
    if not ids and store.name == RUN_NAME:  # These jobs have their Slurm ids in their names, even before an attempt.
        id_or_name = re.compile(rf".*/{re.escape(pattern)}(_[0-9]+)?|{re.escape(pattern)}/.*")
        ids = [number for number, name, _ in store.ids_and_names() if id_or_name.fullmatch(name)]
    return ids
