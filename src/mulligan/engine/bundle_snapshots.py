"""The snapshots of a run's code: taking them, asking what they hold, and describing them for `mulligan check`.

`mulligan.bundles` packs one bundle. This module knows which bundles a plan has, and which files are its jobs' outputs,
since those are not code.
"""

import os
from collections.abc import Iterator, Mapping

from mulligan.bundles.paths import bundle_root, read_changed_files, read_made_files
from mulligan.bundles.store import BundleStore, one_per_archive, rescue_old_results
from mulligan.ledger.directory import STATE_DIRECTORY, choose_state_directory
from mulligan.ledger.run_store import RunStore
from mulligan.model.commands import fill
from mulligan.model.jobs import Bundle, Plan
from mulligan.model.paths import path_and_parents
from mulligan.model.resources import format_size
from mulligan.model.text import plural, printable
from mulligan.model.transfers import is_url

_MAX_NAMES_SHOWN = 8


def bundle_store(store: RunStore) -> BundleStore:
    """Return the place where a run keeps its snapshots."""
    return BundleStore(store.layout.directory, store.state_directory)


def take_snapshots(store: RunStore, plan: Plan) -> dict[Bundle, str]:
    """Pack each of a plan's bundles as it is now, and return the archives. Attempts get them once they are pinned."""
    bundles = _bundles_of(plan)
    return bundle_store(store).pack(bundles, plan.directory, _declared_outputs(plan)) if bundles else {}


def ensure_snapshots(store: RunStore, plan: Plan) -> None:
    """Take and pin the snapshots that a run lacks.

    One that it has may hold files which have since been declared as outputs. Attempts are made to use the live ones.
    """
    bundles = _bundles_of(plan)
    if not bundles:
        return
    snapshots = bundle_store(store)
    outputs = _declared_outputs(plan)
    snapshots.pin(snapshots.pack(snapshots.missing(bundles), plan.directory, outputs))
    for bundle in one_per_archive(bundles):
        rescue_old_results(snapshots, bundle, plan.directory)
        root = bundle_root(bundle, plan.directory)
        packed = _packed_digests(snapshots, plan, bundle) if outputs else {}
        packed_outputs = {part for path in packed for part in path_and_parents(path)} & outputs
        inside = {os.path.relpath(path, root) for path in packed_outputs if path.startswith(f"{root}/")}
        snapshots.declare(bundle, inside)


def snapshot_digests(store: RunStore, plan: Plan, bundle: Bundle) -> Mapping[str, str]:
    """Map the live path of each code file in the pinned snapshot to the SHA-256 of its contents there.

    Files that jobs change are left out, since attempts use the live ones.
    """
    snapshots = bundle_store(store)
    digests = _packed_digests(snapshots, plan, bundle)
    root = bundle_root(bundle, plan.directory)
    changed = {os.path.join(root, name) for name in read_changed_files(snapshots.records(bundle))}
    if not changed:
        return digests
    return {path: sha256 for path, sha256 in digests.items() if changed.isdisjoint(path_and_parents(path))}


def describe(plan: Plan) -> list[str]:
    """Return lines that say what each of a plan's bundles would hold and leave out."""
    lines = (line for bundle in one_per_archive(_bundles_of(plan)) for line in _describe_bundle(bundle, plan))
    return list(dict.fromkeys(lines))


def _describe_bundle(bundle: Bundle, plan: Plan) -> Iterator[str]:
    """Yield a line on what a bundle would hold, and one for each reason for which files would be left out."""
    from mulligan.bundles.archives import list_contents
    from mulligan.bundles.contents import OmissionReason, describe_largest

    root = bundle_root(bundle, plan.directory)
    state = choose_state_directory(default=os.path.join(plan.directory, STATE_DIRECTORY))
    made_by_jobs = {os.path.join(root, name) for name in read_made_files(state, root)}
    contents = list_contents(bundle, plan.directory, _declared_outputs(plan) | made_by_jobs)
    files = [entry for entry in contents.entries if not entry.is_directory]
    size = format_size(sum(file.size for file in files))
    yield f"Bundle of {bundle.root}: {plural(len(files), 'file')}, {size}. The largest are {describe_largest(files)}"
    for reason in filter(None, OmissionReason):
        names = [name for name, why in contents.left_out.items() if why is reason]
        if not names:
            continue
        if reason is OmissionReason.CREDENTIAL:  # All are named, since the job may need any of them.
            yield f'Left out {reason}: {printable(", ".join(names))}. To pack one, name it under "extra"'
        else:
            rest = f" and {len(names) - _MAX_NAMES_SHOWN} more" if len(names) > _MAX_NAMES_SHOWN else ""
            yield f"Left out {reason}: {printable(', '.join(names[:_MAX_NAMES_SHOWN]))}{rest}"


def _packed_digests(snapshots: BundleStore, plan: Plan, bundle: Bundle) -> Mapping[str, str]:
    """Return the SHA-256 of every file in a bundle's pinned snapshot, by its live path."""
    from mulligan.bundles.archives import digests_by_live_path

    archive = snapshots.archive(bundle)
    return digests_by_live_path(archive, bundle, plan.directory) if os.path.exists(archive) else {}


def _bundles_of(plan: Plan) -> list[Bundle]:
    return list(dict.fromkeys(job.spec.bundle for job in plan.jobs if job.spec.bundle))


def _declared_outputs(plan: Plan) -> set[str]:
    """Return the absolute path of every file that a job declares or publishes, with a bundle or without."""
    found = set()
    for job in plan.jobs:
        for template in (*job.spec.outputs, *(transfer.url for transfer in job.spec.staging.outputs)):
            path = fill(template, job.variables)
            if path and not is_url(path):
                found.add(os.path.normpath(os.path.join(plan.directory, os.path.expanduser(path))))
    return found
