"""Making the several Slurm jobs of one table behave as one array, with one throttle and one id.

A table's first attempts are usually one array. But its retries, and rows of another size, are in other jobs.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256

from mulligan.backends.base import Launch
from mulligan.backends.slurm.batches import SlurmAttempt


def task_id(launch: Launch) -> int | None:
    """Return a launch's index in the user's own --array, or None if it is not a task of one."""
    text = launch.env.get("SLURM_ARRAY_TASK_ID", "")
    return int(text) if launch.table and re.fullmatch("[0-9]{1,9}", text) else None


class Throttles:
    """Throttles shares out each table's `max_running` among its batches, since Slurm throttles each array alone."""

    def __init__(self, attempts: Iterable[SlurmAttempt]) -> None:
        live_counts = Counter(attempt.batch for attempt in attempts)
        self._taken = Counter[str | None]()  # How many rows Slurm may be running at once, by table.
        for batch, count in live_counts.items():
            if batch:
                self._taken[batch.table] += min(count, batch.max_running or count)

    def take(self, launch: Launch, count: int) -> int:
        """Return how many of `count` such launches can be one more batch, and count them as submitted.

        If none of the table is in Slurm's queue they all can, since the array's own throttle is then enough.
        """
        if launch.max_running is None:
            return count
        if taken := self._taken[launch.table]:
            count = min(count, max(0, launch.max_running - taken))
        self._taken[launch.table] += min(count, launch.max_running)
        return count


class ArrayIds:
    """ArrayIds keeps the id of the first job of each of the user's own arrays, which all its later attempts see too."""

    def __init__(self, backend_directory: str) -> None:
        self._directory = backend_directory

    def of(self, launch: Launch) -> str | None:
        """Return the id of the array that a launch is a task of, if it is one and that has an id yet."""
        if task_id(launch) is not None:
            with suppress(FileNotFoundError), open(self._path(launch)) as file:
                return file.read()
        return None

    def save(self, launch: Launch, job: str) -> None:
        """Make this the id of the launch's array, if it is a task of one."""
        if task_id(launch) is not None:
            with open(self._path(launch), "w") as file:
                file.write(job)

    def _path(self, launch: Launch) -> str:
        name = sha256(os.fsencode(launch.table or "")).hexdigest()
        return os.path.join(self._directory, f"array-{name}")
