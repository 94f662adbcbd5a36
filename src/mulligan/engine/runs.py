"""Finding the run that a call continues, and taking control of it or starting a new one."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec.structs import replace

from mulligan.engine import bundle_snapshots, operations, saved_environment
from mulligan.engine.digests import OUTDATED, digest
from mulligan.engine.plans import plan_of, with_added_jobs
from mulligan.engine.variables import VariableDifference, Variables
from mulligan.ledger.documents import count_states
from mulligan.ledger.lease import Lease, is_driven
from mulligan.ledger.ledger import Ledger
from mulligan.ledger.records import RunRecord, path_of, source_of
from mulligan.ledger.run_store import RunStore
from mulligan.model.errors import InputError, StateError
from mulligan.model.jobs import Plan, PlanSource
from mulligan.model.states import JobState, RunState
from mulligan.spec.jobs_file import is_sbatch_source

Say = Callable[[str], None]

UNNAMED = " unnamed"  # It ends the identity of a run that is never continued.


# Finding a run.


def identity_of(source: PlanSource, state_directory: str) -> str:
    """Return a text that is equal for calls which continue one another. Ledgers keep it, so it must never change."""
    path = path_of(source)
    if source.document is not None:  # Under a name, it can be edited as a file can.
        return f"python {digest(os.path.relpath(source.directory, state_directory), source.name or source.document):x}"
    if path is None:
        return f"command {digest(os.path.relpath(source.directory, state_directory), source.work):x} "
    # Under a name of the user's choosing, a table's command can be edited as a file's can.
    command = () if source.file or source.name else source.work
    return f"{'file' if source.file else 'table'} {digest(os.path.relpath(path, state_directory), command):x}"


def find_run(ledger: Ledger, source: PlanSource, plan: Plan) -> RunRecord | None:
    """Return the latest run of this jobs file, or of this table and command, with these params."""
    return next(iter(_runs_of(ledger, source, plan)), None)


def run_to_continue(ledger: Ledger, source: PlanSource, plan: Plan, once: bool, fresh: bool) -> RunRecord | None:
    """Return the run that this call continues, or that it replaces if `fresh`.

    An sbatch script has a run for each directory and each set of arguments and variables that it is submitted with.
    Only `--once` or `--name` continues one that has finished.
    """
    if not is_sbatch_source(source):
        return find_run(ledger, source, plan)
    variables = Variables(plan)
    here = os.path.realpath(source.directory)
    with_forgotten_variable = None
    for run in _runs_of(ledger, source, plan):
        is_open = once or source.name or run.state is RunState.RUNNING
        if is_open and os.path.realpath(source_of(run, ledger.directory).directory) == here:
            difference = variables.compared_with(run.variables)
            if not difference:
                return run
            if not (difference.changed or difference.added):
                with_forgotten_variable = with_forgotten_variable or run
    # A variable that was forgotten must lead to a refusal, and not to a new run with a blank.
    return None if fresh else with_forgotten_variable


def orphans(ledger: Ledger, source: PlanSource, name: str) -> list[RunStore]:
    """Return the runs of a single command whose controller left before it had passed on the result."""
    unsettled = ledger.unsettled_runs(identity_of(source, ledger.directory))
    candidates = (run for run in unsettled if run.name == name and not run.cancelled)
    candidates = (run for run in candidates if run.source.params == source.params)
    return [ledger.store_of(run) for run in candidates if not is_driven(ledger.store_of(run), run)]


def unfinished_before(ledger: Ledger, latest: RunStore) -> Iterator[RunStore]:
    """Yield the earlier runs of the same source that are unfinished, and that nobody else looks after."""
    current = latest.run()
    for run in ledger.unsettled_runs(current.identity):
        if run.identity != current.identity or run.id >= current.id or run.state is not RunState.RUNNING:
            continue
        if run.source.accepts_jobs:  # It shares only its settings with this one, and its program will add more jobs.
            continue
        store = ledger.store_of(run)
        # One that still gets calls of its own may be waiting for rows, and must not be ended for having none.
        awaits_rows = run.driven > current.created and count_states(store)[JobState.HELD]
        if not (awaits_rows or is_driven(store, run)):
            yield store


def has_been_replaced(ledger: Ledger, store: RunStore) -> bool:
    """Return whether a run of the same file or table, with the same params, has begun since this was last run."""
    run = store.run()
    source = source_of(run, ledger.directory)
    if source.accepts_jobs or not path_of(source) or is_sbatch_source(source):
        return False
    later = (other for other in ledger.runs() if other.identity == run.identity and other.created > run.driven)
    return any(other.source.params == source.params and not other.source.accepts_jobs for other in later)


def is_another_submission(store: RunStore, plan: Plan) -> bool:
    """Return whether a run is of an sbatch script that was submitted with other variables than are set now."""
    run = store.run()
    return is_sbatch_source(source_of(run, store.state_directory)) and bool(
        Variables(plan).compared_with(run.variables)
    )


def _runs_of(ledger: Ledger, source: PlanSource, plan: Plan) -> list[RunRecord]:
    """Return the runs of a source with this plan's name and params, newest first.

    If it has none, those of a jobs file that was renamed to it count.
    """
    identity = identity_of(source, ledger.directory)
    wanted = replace(source, params=plan.params)
    named = [run for run in reversed(ledger.runs(plan.name)) if _has_the_same_values(run.source, wanted)]
    same = [run for run in named if run.identity == identity]
    return same or [run for run in named if source.file and _was_renamed(source_of(run, ledger.directory), source)]


def _has_the_same_values(old: PlanSource, new: PlanSource) -> bool:
    """Return whether two sources have the same arguments and params.

    To declare another param in a jobs file, or one fewer, is an edit of that file, and makes no other run.
    """
    is_declared = new.document is not None or (new.file is not None and not is_sbatch_source(new))
    names = old.params.keys() & new.params.keys() if is_declared else old.params.keys() | new.params.keys()
    return old.arguments == new.arguments and all(old.params.get(name) == new.params.get(name) for name in names)


def _was_renamed(old: PlanSource, new: PlanSource) -> bool:
    before = path_of(old) or ""
    after = path_of(new) or ""
    return old.file is not None and os.path.dirname(before) == os.path.dirname(after) and not os.path.exists(before)


# Taking control of a run.


def take_run(
    ledger: Ledger,
    source: PlanSource,
    plan: Plan,
    plan_versions: Mapping[int, int],
    say: Say,
    *,
    slots: int | None,
    once: bool,
    fresh: bool,
) -> tuple[RunStore, Lease]:
    """Take the lease of the run that this source belongs to, or start one. `plan_versions` are from before the plan."""
    with ledger.transaction():
        last = run_to_continue(ledger, source, plan, once, fresh)
        if last and fresh:
            operations.supersede(ledger.store_of(last))
        added = _add_run(ledger, source, plan, slots) if last is None or fresh else None
    if added:
        return _with_snapshots(ledger, *added, plan)
    assert last
    store = ledger.store_of(last)
    store.plan_version_seen = plan_versions.get(store.id, 0)
    # Under cron, two lines with different values would otherwise take turns to rerun each other's jobs.
    takes_new_values = not once and last.state is not RunState.RUNNING
    try:
        lease = continue_run(store, source, plan, slots, say, takes_new_values)
    except StateError:
        if store.counters() is not None:
            raise
        # While this waited for the lease, the run was refused by the command that began it, and so was removed.
        return take_run(ledger, source, plan, plan_versions, say, slots=slots, once=once, fresh=fresh)
    try:
        set_superseded(store, False)
        if not once:
            archives = bundle_snapshots.take_snapshots(store, with_added_jobs(store, plan))
            bundle_snapshots.bundle_store(store).pin(archives)
    except BaseException:
        lease.close()
        raise
    started_in = source_of(last, ledger.directory).directory
    if source.table and started_in != source.directory:
        say(f"This continues the run that was started in {started_in}. For one of its own, add --name.")
    elif is_sbatch_source(source) and not (once or source.name):
        say(f'This continues the unfinished run of "{store.name}". To submit it again too, give a new --name.')
    return store, lease


def rehearse_take_run(ledger: Ledger, source: PlanSource, plan: Plan) -> RunStore:
    """Do to a scratch copy of the ledger what `take_run` would do, without a lease or a snapshot."""
    last = None if source.is_single_command else run_to_continue(ledger, source, plan, once=False, fresh=False)
    if last is None:
        return ledger.add(_new_record(ledger, source, plan, slots=None))
    store = ledger.store_of(last)
    variables = Variables(with_added_jobs(store, plan))
    _mark_edited(store, variables, require_variables(store, variables, last.state is not RunState.RUNNING))
    last.source = _stored_form(source, plan, ledger.directory)
    last.superseded = False
    store.save_run(last)
    return store


def start_run(
    ledger: Ledger, source: PlanSource, plan: Plan, identity_suffix: str = "", slots: int | None = None
) -> tuple[RunStore, Lease]:
    """Start a new run, whatever others the source has had. The suffix tells runs of one command apart."""
    return _with_snapshots(ledger, *_add_run(ledger, source, plan, slots, identity_suffix), plan)


def continue_run(
    store: RunStore, source: PlanSource, plan: Plan, slots: int | None, say: Say, takes_new_values: bool = False
) -> Lease:
    """Take the lease of a run. With `takes_new_values`, a variable with another value is an edit and not an error."""
    plan = with_added_jobs(store, plan)
    variables = Variables(plan)
    lease = Lease(store, say)
    try:
        difference = require_variables(store, variables, takes_new_values)
        bundle_snapshots.ensure_snapshots(store, plan)
        saved_environment.save(store, plan)
    except BaseException:
        lease.close()
        raise
    with store.transaction():
        edited = _mark_edited(store, variables, difference)
        run = store.run()
        run.driven = time.time()
        run.slots = slots or run.slots
        run.source = _stored_form(source, plan, store.state_directory)
        run.variables = {**run.variables, **variables.digests}
        store.bump_plan_version(run)
        if not source.is_single_command:
            run.identity = identity_of(source, store.state_directory)
        store.save_run(run)
    if edited:
        say(f"The jobs that name {_listed(edited)} had another value before, so they count as edited.")
    return lease


def set_superseded(store: RunStore, is_superseded: bool) -> None:
    """Record whether a later run of the same source has begun, after which this one only finishes what it has."""
    if store.run().superseded != is_superseded:
        with store.transaction():
            store.save_run(replace(store.run(), superseded=is_superseded))


def _add_run(
    ledger: Ledger, source: PlanSource, plan: Plan, slots: int | None, identity_suffix: str = ""
) -> tuple[RunStore, Lease]:
    """Insert a run and take its lease in one transaction, so that nobody finds it without a controller."""
    record = _new_record(ledger, source, plan, slots)
    record.identity += identity_suffix
    with ledger.transaction():
        store = ledger.add(record)
        return store, Lease(store)


def _with_snapshots(ledger: Ledger, store: RunStore, lease: Lease, plan: Plan) -> tuple[RunStore, Lease]:
    """Take a new run's snapshots of its code, which is too slow for a transaction. If that fails, remove the run."""
    try:
        bundle_snapshots.bundle_store(store).pin(bundle_snapshots.take_snapshots(store, plan))
        saved_environment.save(store, plan)
    except BaseException:
        lease.close()
        ledger.remove(store)
        raise
    return store, lease


def _new_record(ledger: Ledger, source: PlanSource, plan: Plan, slots: int | None) -> RunRecord:
    """Return the record of a run that starts now. It gets its id when it is inserted."""
    now = time.time()
    return RunRecord(
        id=0,
        name=plan.name,
        identity=identity_of(source, ledger.directory),
        source=_stored_form(source, plan, ledger.directory),
        slots=slots,
        state=RunState.RUNNING,
        created=now,
        driven=now,
        variables=Variables(plan).digests,
    )


def _stored_form(source: PlanSource, plan: Plan, state_directory: str) -> PlanSource:
    """Return a source with its directory relative to the state directory, so that the two can be moved together.

    It has the values of all its params, so that the run keeps them if their defaults are edited.
    """
    source = replace(source, params=plan.params)
    if source.file:  # Only the plan's own directory matters, not where mulligan was started.
        folder, name = os.path.split(os.path.join(source.directory, source.file))
        directory = os.path.realpath(plan.directory)
        file = os.path.relpath(os.path.join(os.path.realpath(folder), name), directory)
        source = replace(source, directory=directory, file=file)
    return replace(source, directory=os.path.relpath(source.directory, state_directory))


# The variables that a run's commands name.


def require_variables(store: RunStore, variables: Variables, takes_new_values: bool = False) -> VariableDifference:
    """Refuse to go on with a run if a variable that its commands name has been unset, or given another value."""
    difference = variables.compared_with(store.run().variables)
    if difference.missing:
        raise InputError(
            f'Nothing was launched: "{store.name}" was run with {_listed(difference.missing)} set, and its commands '
            "would now get a blank. Set the same again, or start a new run with `mulligan run --fresh`."
        )
    if difference.changed and not takes_new_values:
        raise InputError(
            f'Nothing was launched: "{store.name}" was run with another value of {_listed(difference.changed)}. '
            "Set the same again. For the new value, use `mulligan run`: without --once when this run has ended, "
            "with --fresh in its place, or with another --name beside it."
        )
    return difference


def require_no_new_variables(store: RunStore, plan: Plan) -> None:
    """Refuse to go on with a run unless every variable that its commands name is just as it was for that run."""
    if added := require_variables(store, Variables(with_added_jobs(store, plan))).added:
        raise InputError(f"Its commands name a variable that was not set for it, and is now. Unset {_listed(added)}.")


def record_variables(store: RunStore, plan: Plan) -> None:
    """Record the values of the variables that a plan's jobs name, where the run has none recorded yet."""
    digests = Variables(plan).digests
    if digests:
        run = store.run()
        store.save_run(replace(run, variables={**digests, **run.variables}))


def plan_for_hooks(store: RunStore, plan: Plan | None, say: Say) -> Plan | None:
    """Return the plan, reading it if none is given, or None if its hooks must not run with the present variables.

    A hook must see the values that its attempt saw, or `rm -r "$SCRATCH/$SAMPLE"` could delete the wrong directory.
    """
    plan = plan or plan_of(store)
    variables = Variables(with_added_jobs(store, plan))
    difference = variables.compared_with(store.run().variables)
    if names := [name for name in difference.missing + difference.changed if name in variables.of_hooks]:
        say(f"No hook can run now, since the attempts had another value of {_listed(names)}.")
        return None
    return plan


def _mark_edited(store: RunStore, variables: Variables, difference: VariableDifference) -> tuple[str, ...]:
    """Mark the jobs that name a variable with a new value as edited. Return those variables, if any job names them."""
    names = difference.changed + difference.added
    naming = variables.specs_naming(names) if names else set()
    jobs = [job for job in store.jobs() if job.name in naming or job.table_name in naming] if naming else []
    for job in jobs:
        job.digest = OUTDATED
    store.save_jobs(jobs)
    return names if jobs else ()


def _listed(names: Iterable[str]) -> str:
    return " and ".join(names)
