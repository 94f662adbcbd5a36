"""Digests: numbers that change when a job is edited. Ledgers keep them, so how they are computed must never change."""

import json
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from hashlib import blake2b
from itertools import groupby

from mulligan.model.jobs import Job, JobSpec, Plan, Script

OUTDATED = -1  # It matches no job.
_DIGEST_BYTES = 8  # SQLite's integers have that many.


def digest(*parts: object) -> int:
    """Return a signed 64-bit hash of values that have a stable `repr`."""
    return int.from_bytes(blake2b(ascii(parts).encode(), digest_size=_DIGEST_BYTES).digest(), signed=True)


def command_digest(job: Job) -> int:
    """Digest what a job runs: its command, variables, directory, image, staged files, params and row."""
    return _row_digest(_spec_digest(job.spec), job)


def command_digests(plan: Plan) -> Iterator[int]:
    """Yield the `command_digest` of each job of a plan, digesting what a table's rows share only once."""
    for _, group in groupby(plan.jobs, key=lambda job: id(job.spec)):
        rows = list(group)
        shared = _spec_digest(rows[0].spec)
        yield from (_row_digest(shared, row) for row in rows)


class CommandDigests:
    """CommandDigests gives the `command_digest` of jobs in any order, digesting each spec only once."""

    def __init__(self) -> None:
        # By the spec's `id`, since a spec cannot be hashed. Holding the spec keeps that id from being used again.
        self._by_spec: dict[int, tuple[JobSpec, int]] = {}

    def of(self, job: Job) -> int:
        if id(job.spec) not in self._by_spec:
            self._by_spec[id(job.spec)] = job.spec, _spec_digest(job.spec)
        _, spec_digest = self._by_spec[id(job.spec)]
        return _row_digest(spec_digest, job)


def _spec_digest(spec: JobSpec) -> int:
    command = [spec.command.digest, *spec.command.arguments] if isinstance(spec.command, Script) else spec.command
    files = [(each.variable, each.url, each.is_recursive) for each in spec.staging.inputs + spec.staging.outputs]
    # Without a command, it is a backend's settings that say what runs.
    what_runs = command or json.dumps(spec.settings, sort_keys=True, default=repr)
    return digest(what_runs, sorted(spec.env.items()), spec.workdir, spec.image, files, *spec.params.items())


def _row_digest(spec_digest: int, job: Job) -> int:
    return digest(spec_digest, sorted(zip(job.spec.columns, job.values, strict=True)))


class NeedsDigests:
    """NeedsDigests digests what each job of a plan depends on.

    To depend on a table is to depend on which rows it has.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def of(self, job: Job) -> int:
        """Return the digest of a job's dependencies, which is 0 if it has none."""
        names = job.needs + job.after_any
        if not names:
            return 0
        return digest(*((name, self._rows[name] if name in self._plan.tables else None) for name in sorted(names)))

    @cached_property
    def _rows(self) -> defaultdict[str, int]:
        """A digest of the names of each table's rows, whatever their order."""
        rows: defaultdict[str, int] = defaultdict(int)
        for job in self._plan.jobs:
            if job.table:
                rows[job.table] ^= digest(job.name)
        return rows
