"""When a run's code is snapshotted: as it starts, when a bundle is new to it, and on `retry`."""

import os
from collections.abc import Mapping

from msgspec.structs import replace

from mulligan.backends.protocol import Launch, Written
from mulligan.backends.registry import backend_class
from mulligan.bundles.shelf import Shelf, distinct
from mulligan.ledger.book import Book
from mulligan.model.jobs import Bundle, Entry, Plan, Script
from mulligan.model.text import plural
from mulligan.model.units import format_size


def shelf_of(book: Book) -> Shelf:
    return Shelf(book.layout.directory, book.state_directory)


def take(book: Book, plan: Plan) -> dict[Bundle, str]:
    """Of the code as it is now. Attempts get them once they are pinned."""
    return shelf_of(book).pack(_bundles(plan), plan.directory)


def complete(book: Book, plan: Plan) -> None:
    """Those that the run already has stay as they are."""
    shelf = shelf_of(book)
    shelf.pin(shelf.pack(shelf.missing(_bundles(plan)), plan.directory))


def fingerprints(book: Book, plan: Plan, bundle: Bundle) -> Mapping[str, str]:
    """Map the live path of each code file in the pinned snapshot to the SHA-256 of its contents there."""
    from mulligan.bundles.fingerprints import by_live_path

    archive = shelf_of(book).archive(bundle)
    return by_live_path(archive, bundle, plan.directory) if os.path.exists(archive) else {}


def in_bundle(launch: Launch, book: Book, entry: Entry, job_id: int) -> Launch:
    """A backend sees only another shell command, so every backend can run one."""
    from mulligan.bundles.unpacking import bundled

    assert launch.directory
    assert launch.written
    shelf = shelf_of(book)
    assert entry.bundle
    archive, shares_a_disk = shelf.archive(entry.bundle), backend_class(launch.handle.pool.backend).schema.shares_a_disk
    copy = shelf.copy(entry.bundle, archive, job_id) if shares_a_disk else None
    command = entry.command if isinstance(entry.command, Script) else launch.command
    text = bundled(command, launch.written.workdir, entry.bundle, launch.directory, archive, copy)
    return replace(launch, command=text, workdir=launch.directory, written=Written(".", launch.written.outputs))


def describe(plan: Plan) -> list[str]:
    return list(dict.fromkeys(_described(bundle, plan.directory) for bundle in distinct(_bundles(plan))))


def _described(bundle: Bundle, directory: str) -> str:
    from mulligan.bundles.archives import rehearse
    from mulligan.bundles.contents import largest

    files = [member for member in rehearse(bundle, directory) if not member.is_directory]
    size = format_size(sum(file.size for file in files))
    return f"Bundle of {bundle.root}: {plural(len(files), 'file')}, {size}. The largest are {largest(files)}"


def _bundles(plan: Plan) -> list[Bundle]:
    return list(dict.fromkeys(job.entry.bundle for job in plan.jobs if job.entry.bundle))
