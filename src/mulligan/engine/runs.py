"""Which run an invocation belongs to, and how its plan is made again."""

import os
import time
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from mulligan.backends.registry import Schemas
from mulligan.engine import orders, snapshots
from mulligan.engine.digests import digest
from mulligan.ledger.book import Book
from mulligan.ledger.lease import Lease, is_driven
from mulligan.ledger.records import RunRecord
from mulligan.ledger.sources import path_of, source_of
from mulligan.ledger.store import Ledger
from mulligan.model.jobs import Plan, Source
from mulligan.model.states import RunState
from mulligan.spec import load_plan


def plan_from(source: Source) -> Plan:
    return load_plan(source, Schemas())


def plan_of(book: Book) -> Plan:
    plan = plan_from(source_of(book.run(), book.state_directory))
    snapshots.complete(book, plan)
    return plan


def identity_of(source: Source, state: str) -> str:
    path = path_of(source)
    if source.document is not None:  # Under a name, it can be edited as a file can.
        return f"python {digest(os.path.relpath(source.directory, state), source.name or source.document):x}"
    if path is None:
        return f"command {digest(os.path.relpath(source.directory, state), source.work):x} "
    # Under a name of the user's choosing, a table's command can be edited as a file's can.
    command = () if source.file or source.name else source.work
    return f"{'file' if source.file else 'table'} {digest(os.path.relpath(path, state), command):x}"


def find_run(ledger: Ledger, source: Source, name: str) -> RunRecord | None:
    """The latest that this jobs file, or this table and command, continues."""
    identity, runs = identity_of(source, ledger.directory), ledger.runs(name)[::-1]
    same = (run for run in runs if run.identity == identity)
    renamed = (run for run in runs if source.file and _was_renamed(source_of(run, ledger.directory), source))
    return next(same, None) or next(renamed, None)


def orphans(ledger: Ledger, source: Source, name: str) -> list[Book]:
    """The runs of a single command whose controller left before it had passed on the result."""
    runs = [
        run
        for run in ledger.unsettled_runs(identity_of(source, ledger.directory))
        if run.name == name and not run.cancelled
    ]
    return [book for run in runs if not is_driven(book := ledger.book(run), run)]


def take_run(
    ledger: Ledger,
    source: Source,
    plan: Plan,
    readings: Mapping[int, int],
    slots: int | None,
    fresh: bool,
    say: Callable[[str], None],
) -> tuple[Book, Lease]:
    """Continue the run that this source belongs to, or start one. `readings` are from before the plan was read."""
    with ledger.transaction():
        last = find_run(ledger, source, plan.name)
        if last and fresh:
            orders.supersede(ledger.book(last))
        started = _add_run(ledger, source, plan, slots, "") if last is None or fresh else None
    if started:
        return _with_snapshots(ledger, *started, plan)
    assert last
    book, earlier = ledger.book(last), source_of(last, ledger.directory).directory
    book.rereads_seen = readings.get(book.id, 0)
    if source.table and earlier != source.directory:
        say(f"This continues the run that was started in {earlier}. For one of its own, add --name.")
    return book, continue_run(book, source, plan, slots, say)


def start_run(
    ledger: Ledger, source: Source, plan: Plan, slots: int | None, circumstances: str = ""
) -> tuple[Book, Lease]:
    return _with_snapshots(ledger, *_add_run(ledger, source, plan, slots, circumstances), plan)


def _with_snapshots(ledger: Ledger, book: Book, lease: Lease, plan: Plan) -> tuple[Book, Lease]:
    """Packing is too slow to do in a transaction. If it fails, the run has not begun."""
    try:
        snapshots.shelf_of(book).pin(snapshots.take(book, plan))
    except BaseException:
        lease.close()
        ledger.remove(book, lambda: None)
        raise
    return book, lease


def _add_run(ledger: Ledger, source: Source, plan: Plan, slots: int | None, circumstances: str) -> tuple[Book, Lease]:
    """In one transaction, so that nobody finds it without a controller."""
    now, stored = time.time(), _to_store(source, plan, ledger.directory)
    identity = identity_of(source, ledger.directory) + circumstances
    with ledger.transaction():
        book = ledger.add(RunRecord(0, plan.name, identity, stored, slots, RunState.RUNNING, created=now, driven=now))
        return book, Lease(book)


def continue_run(book: Book, source: Source, plan: Plan, slots: int | None, on_wait: Callable[[str], None]) -> Lease:
    lease = Lease(book, on_wait)
    try:
        snapshots.complete(book, plan)
    except BaseException:
        lease.close()
        raise
    with book.transaction():
        run = book.run()
        run.driven, run.slots, run.source = (
            time.time(),
            slots or run.slots,
            _to_store(source, plan, book.state_directory),
        )
        book.note_reading(run)
        if not source.is_single_command:
            run.identity = identity_of(source, book.state_directory)
        book.save_run(run)
    return lease


def _to_store(source: Source, plan: Plan, state: str) -> Source:
    if source.file:  # Only the plan's own directory matters, not where mulligan was started.
        folder, file = os.path.split(os.path.join(source.directory, source.file))
        directory = os.path.realpath(plan.directory)
        source = replace(
            source, directory=directory, file=os.path.relpath(os.path.join(os.path.realpath(folder), file), directory)
        )
    return replace(source, directory=os.path.relpath(source.directory, state))


def _was_renamed(old: Source, new: Source) -> bool:
    before, after = path_of(old) or "", path_of(new) or ""
    return old.file is not None and os.path.dirname(before) == os.path.dirname(after) and not os.path.exists(before)
