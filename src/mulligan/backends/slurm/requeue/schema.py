"""What a run knows of a job that was already in Slurm's queue. `adoption` writes it, and no jobs file does."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from mulligan.model.pools import BackendCapabilities
from mulligan.model.settings import Key, keys_of, read_text

BACKEND = "sbatch"


def _read_number(value: Any) -> int:
    return int(read_text(value))


class SubmittedJob(Struct, frozen=True, omit_defaults=True):
    """A SubmittedJob is a job, or a task of an array, as it was when mulligan took it in."""

    id: Annotated[str, Key("Slurm's id, such as 4411 or 4411_7.", read_text)]
    since: Annotated[int, Key("When its first run that counts was queued.", _read_number)]
    paths: Annotated[int, Key("A digest of its directory and script. Slurm can reuse an id.", _read_number)] = 0
    restarts: Annotated[int, Key("How often it had been requeued before that run.", _read_number)] = 0
    submission: Annotated[str | None, Key("Its token, if `mulligan sbatch` submitted it.", read_text)] = None
    partition: Annotated[str | None, Key("The partitions that it was submitted to.", read_text)] = None
    fallback: Annotated[str | None, Key("The partition that it may move on to.", read_text)] = None
    memory: Annotated[int, Key("Its memory on each node, in bytes.", _read_number)] = 0
    min_memory: Annotated[int, Key("The same as it was asked for, which may be for each CPU.", _read_number)] = 0
    time: Annotated[int, Key("Its time limit, in seconds.", _read_number)] = 0

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "SubmittedJob":
        return msgspec.convert(settings, cls)


CAPABILITIES = BackendCapabilities(job_keys=keys_of(SubmittedJob), shares_a_disk=True, needs_command=False)
