"""The files that a job published on a disk before, so that a rerun leaves none of them among its new results."""

import json
import os
from collections.abc import Collection
from contextlib import suppress


def outdated(record: str, published: Collection[str]) -> list[str]:
    """List the files in the record that are not published now, and that nobody has changed since."""
    with suppress(OSError, ValueError), open(record) as file:
        return [path for path, stamp in json.load(file).items() if path not in published and _stamp(path) == stamp]
    return []


def remember(record: str, published: Collection[str]) -> None:
    with open(record, "w") as file:
        json.dump({path: stamp for path in published if (stamp := _stamp(path))}, file)


def _stamp(path: str) -> list[int] | None:
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    return [status.st_ino, status.st_size, status.st_mtime_ns]
