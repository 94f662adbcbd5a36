"""The jobs that Snakemake has asked for, and whose results it has not yet recorded.

Each is a file under the workflow's directory. An attempt reads its arguments from there, and so cannot start once
Snakemake has stopped waiting for it. A file that outlives its Snakemake tells the next one what to pick up.
"""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

DIRECTORY = Path(".snakemake/mulligan")
CLOSED = "Snakemake is no longer waiting for this job"  # What an attempt says if its request is gone.


class Request(Struct, frozen=True, kw_only=True):
    """A Request is one job or group of Snakemake's. Queued attempts read these, so the fields are permanent."""

    id: str
    name: str  # These three are what the run was given.
    group: str | None
    keys: dict[str, Any]
    version: int  # A digest of all that would make Snakemake run the job again if it changed.
    is_forced: bool
    outputs: list[str]
    logs: list[str]
    targets: list[tuple[str, dict[str, str]]]  # Each rule with its wildcards.
    arguments: list[str]  # For the Snakemake that runs inside an attempt.
    directory: str  # Where that starts, before any `workdir:`.
    memory_mb: int | None  # What the job asked for, against which an attempt's growth is measured.
    time_s: int | None
    amounts: dict[str, dict[str, int]]  # By rule, the resources that follow that growth.
    updates: dict[str, str]  # Each `update()` output, with where Snakemake backs it up.

    @property
    def path(self) -> Path:
        return path_of(self.id)

    @property
    def originals(self) -> Path:
        return self.path.with_suffix(".originals")

    def save(self) -> None:
        DIRECTORY.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(".partial")
        partial.write_bytes(msgspec.json.encode(self))
        partial.replace(self.path)

    def close(self) -> None:
        self.path.unlink(missing_ok=True)
        shutil.rmtree(self.originals, ignore_errors=True)


def path_of(request_id: str) -> Path:
    return DIRECTORY / f"{request_id}.json"


def read(path: Path) -> Request:
    return msgspec.json.decode(path.read_bytes(), type=Request)


def pending() -> Iterator[tuple[Request, float]]:
    """Yield each request whose result Snakemake has not recorded, with when it was made, by the disk's own clock."""
    for path in DIRECTORY.glob("*.json"):
        with suppress(FileNotFoundError, msgspec.DecodeError):  # A live Snakemake closed it, or a crash emptied it.
            yield read(path), path.stat().st_mtime
