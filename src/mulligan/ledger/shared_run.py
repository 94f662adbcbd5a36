"""What a group may know of a run: its records, with only the fields that are listed here, and with secrets masked.

A field that is added to the ledger stays private until it is listed. Commands, `env` values, pools' settings and the
digests of all those are left out, since any of them may hold a secret that masking would not recognise.
"""

import json
import os
import time
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from mulligan.ledger.migrations import MIGRATIONS
from mulligan.ledger.records import AttemptRecord, HookRecord, JobRecord, RunRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.jobs import PlanSource
from mulligan.model.pools import Pool
from mulligan.model.text import mask, mask_document, public_name, secret_values

_Record = TypeVar("_Record", bound=Struct)

# For each kind of record, the fields that are copied as they are, and then the text that is masked once more.
_FIELDS: dict[type, tuple[str, str]] = {
    PlanSource: ("directory file table accepts_jobs", ""),
    Pool: ("name backend spot price max", ""),
    RunRecord: ("id name slots state created driven ended cancelled holder_host holder_pid renewed pause", "notice"),
    JobRecord: (
        "id run_id table_name requested grown state removed attempts granted_after due ended could_not_launch",
        "note stale advice",
    ),
    AttemptRecord: (
        "job_id number key step pool backend resources created stop backend_id node started ended exit_code "
        "peak_memory cost cause budget fingerprint refund is_sized_down grown",
        "evidence advice decision lesson remark reason",
    ),
    HookRecord: ("id run_id job_id attempt kind ended", "failure"),
}


class Header(Struct):
    """A Header is the first line of a run's file, which is all that a reader needs in order to choose a run."""

    format: int  # That of the ledger.
    written: float
    run: RunRecord


class Body(Struct):
    """A Body is the second line of a run's file."""

    jobs: list[JobRecord]
    attempts: list[AttemptRecord]
    failed_hooks: list[HookRecord]


def encode_run(store: RunStore) -> bytes:
    """Return what may be shared of a run, as two lines of JSON. Call it in a transaction."""
    run = store.run()
    secrets = {name: value for name, value in os.environ.items() if secret_values({name: value})}
    masked = cache(lambda text: text and mask(text, secrets, run.source.params))
    document = run.source.document and "{}"
    source = _copy(run.source, masked, document=document, params=mask_document(run.source.params, secrets))
    pools = {name: _copy(pool, masked) for name, pool in run.pools.items()}
    header = Header(len(MIGRATIONS), time.time(), _copy(run, masked, identity="", source=source, pools=pools))
    body = Body(jobs=[], attempts=[], failed_hooks=[_copy(hook, masked) for hook in store.failed_hooks()])
    secret_params = secret_values(run.source.params)
    for job, attempts in store.jobs_with_attempts():
        name = public_name(job.name)
        if any(secret in name for secret in secret_params):  # A param can be part of a row's key.
            name = f"{masked(name)}#{job.id}"
        body.jobs.append(_copy(job, masked, name=name, digest=0, needs_digest=0))
        body.attempts += (_copy(attempt, masked) for attempt in attempts)
    first_line = json.dumps(msgspec.to_builtins(header))  # The standard encoder takes paths that are not UTF-8.
    return b"\n".join([first_line.encode(), msgspec.json.encode(body)])


def _copy(record: _Record, masked: Callable[[str | None], str | None], **others: Any) -> _Record:
    """Return a record that has only its listed fields, and these others."""
    plain, texts = _field_names(type(record))
    return type(record)(
        **{name: getattr(record, name) for name in plain},
        **{name: masked(getattr(record, name)) for name in texts},
        **others,
    )


@cache
def _field_names(kind: type) -> list[list[str]]:
    return [names.split() for names in _FIELDS[kind]]
