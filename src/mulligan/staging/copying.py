"""One transfer, in either direction."""

import os
import re
from posixpath import dirname, join

from mulligan.model.transfers import Transfer
from mulligan.staging.stores import Disk, Draft, Remote, Store, locate


def fetch(transfer: Transfer, local: str) -> None:
    store, path = locate(transfer.url)
    pairs = _pairs(transfer, store, path, local)
    if transfer.is_pattern and not pairs:
        raise FileNotFoundError(path)
    for source, target in pairs:
        os.makedirs(dirname(target), exist_ok=True)
        store.get(source, target)


def publish(transfer: Transfer, local: str, drafts: dict[str, Draft]) -> None:
    """Upload the files, or write drafts of those that go to a disk, and add them to `drafts` by their paths."""
    store, path = locate(transfer.url)
    for source, target in _pairs(transfer, Disk(), local, path):
        if isinstance(store, Remote):
            store.put(source, target)
        else:
            drafts.setdefault(target, Draft(target)).write(source)


def written_files(transfer: Transfer, local: str) -> list[str]:
    """List the files that `publish` takes."""
    return [source for source, _ in _pairs(transfer, Disk(), local, local)]


def was_written(transfer: Transfer, local: str) -> bool:
    if transfer.is_pattern:
        return os.path.isdir(dirname(local)) and bool(_pairs(transfer, Disk(), local, local))
    return os.path.isdir(local) if transfer.is_directory else os.path.isfile(local)


def _pairs(transfer: Transfer, store: Store, source: str, target: str) -> list[tuple[str, str]]:
    """Each file at the source, which is in `store`, with where it goes."""
    if transfer.is_directory:
        names = store.files(source, is_deep=True)
    elif transfer.is_pattern:
        source, target = dirname(source), dirname(target)
        pattern = ".*".join(map(re.escape, transfer.name.split("*")))
        names = [name for name in store.files(source, is_deep=False) if re.fullmatch(pattern, name)]
    else:
        return [(source, target)]
    return [(join(source, name), join(target, name)) for name in sorted(names)]
