"""The files that each job declares, as real paths on the controller's disk."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property

from msgspec import Struct

from mulligan.backends.registry import backend_class
from mulligan.bundles.places import place_of, root_of
from mulligan.model.jobs import Entry, Job, Plan, Script
from mulligan.model.template import fill, placeholders
from mulligan.model.transfers import Transfer, is_url

_OF_AN_ATTEMPT = "{mulligan."
_WILDCARDS = "*?["


class Output(Struct, frozen=True, gc=False):
    path: str
    is_published: bool = False  # It is replaced in one step after a success, so it need not be cleared before.
    is_merged: bool = False  # A published directory, which others may publish into as well.


class Input(Struct, frozen=True, gc=False):
    """A file or directory that a job reads."""

    path: str
    pattern: str | None = None  # The same as a glob, for when no file has that very name.
    is_program: bool = False


class JobPaths:
    """Fills in the paths of one plan. Links are resolved once, so that two names for one file compare equal."""

    def __init__(self, plan: Plan, run_name: str) -> None:
        self._plan = plan
        self._run_name = run_name
        self._real_directories = {"/": "/"}
        self._followers: dict[str, set[str]] = {}
        self.directory = self._real_directory(plan.directory)

    def outputs(self, job: Job, facts: Mapping[str, str] | None = None) -> list[Output]:
        """Return a job's declared outputs. Those named after an attempt are left out, unless its `facts` are given."""
        entry = job.entry
        if not (entry.outputs or entry.staging.outputs):
            return []
        values = facts or self.values(job)
        found = [Output(self.real(path)) for path in self._filled(entry.outputs, values)]
        for transfer in _on_disk(entry.staging.outputs, values):
            if not transfer.is_pattern:
                found.append(Output(self.real(transfer.url), True, transfer.is_directory))
        return found

    def inputs(self, job: Job) -> tuple[Input, ...]:
        """Return the files that decide whether a job is stale: its sources, its inputs, and the programs it runs."""
        entry = job.entry
        found = []
        if isinstance(entry.command, Script):
            found.append(Input(self.real(entry.command.path), is_program=True))
        if not (entry.sources or entry.programs or entry.staging.inputs):
            return tuple(found)
        values = self.values(job)
        found += (self._source(template, values) for template in entry.sources)
        found += (self._source(transfer.url, {}) for transfer in _on_disk(entry.staging.inputs, values))
        for program in self._filled(entry.programs, values):
            path = self.real(os.path.join(self._code_directory(job), os.path.expanduser(program)))
            if is_within(path, self.directory) or not os.path.isabs(program):
                found.append(Input(path, is_program=True))
        return tuple(found)

    def workdir(self, job: Job) -> str:
        if job.entry.workdir == ".":
            return self.directory
        return self._real_directory(self._joined(fill(job.entry.workdir, self.values(job))))

    def values(self, job: Job) -> dict[str, str]:
        """Return what can be filled into a job's templates before it has an attempt."""
        return job.variables | {"mulligan.run": self._run_name, "mulligan.job": job.name}

    def real(self, path: str) -> str:
        """Make a path absolute and resolve its directories. Its last part stays, since a link can be an output."""
        whole = self._joined(path).rstrip("/")
        directory, _, name = whole.rpartition("/")
        if name in ("", ".", ".."):
            return os.path.realpath(whole or "/")
        return f"{self._real_directory(directory or '/').rstrip('/')}/{name}"

    def shown(self, path: str) -> str:
        return path.removeprefix(os.path.join(self.directory, ""))

    @cached_property
    def producers(self) -> Mapping[str, list[Job]]:
        """The jobs that declare each output, among those that run on this disk."""
        found = defaultdict(list)
        for job in self._plan.jobs:
            outputs = self.outputs(job)
            for output in outputs if outputs and shares_a_disk(job.entry) else ():
                found[output.path].append(job)
        return dict(found)

    def producers_of(self, path: str) -> Iterator[Job]:
        """Yield the jobs that declare this path, or a directory that it is in."""
        for part in lineage(path) if self.producers else ():
            yield from self.producers.get(part, ())

    def is_made_downstream(self, path: str, entry: str) -> bool:
        """Say whether a path is an output of this entry of the jobs file, or of one that follows it."""
        return any(job.entry.name in self.followers(entry) for job in self.producers_of(path))

    def followers(self, entry: str) -> set[str]:
        """Return an entry, and all those with a job that depends on one of its jobs, directly or not."""
        if entry not in self._followers:
            reached = [entry]
            seen = self._followers[entry] = {entry}
            for name in reached:  # Grows as it is walked.
                reached += self._children[name] - seen
                seen |= self._children[name]
        return self._followers[entry]

    @cached_property
    def _children(self) -> defaultdict[str, set[str]]:
        entry_of = {job.name: job.entry.name for job in self._plan.jobs if job.table}
        children = defaultdict[str, set[str]](set)
        for job in self._plan.jobs:
            for name in job.needs + job.after_any:
                children[entry_of.get(name, name)].add(job.entry.name)
        return children

    def _code_directory(self, job: Job) -> str:
        """A bundled job starts at the top of its bundle, unless its `workdir` says otherwise."""
        bundle = job.entry.bundle
        if bundle and job.entry.workdir == "." and place_of(".", bundle, self._plan.directory) is None:
            return root_of(bundle, self._plan.directory)
        return self.workdir(job)

    def _source(self, template: str, values: Mapping[str, str]) -> Input:
        written = fill(template, values)
        if not any(mark in written for mark in _WILDCARDS):
            return Input(self.real(written) if written else "")
        from glob import escape

        if any(mark in template for mark in _WILDCARDS):  # Then those in a row's values are not meant as wildcards.
            template = fill(template, {name: escape(value) for name, value in values.items()})
        else:
            template = written
        return Input(self.real(written), os.path.join(escape(self.directory), os.path.expanduser(template)))

    def _filled(self, templates: tuple[str, ...], values: Mapping[str, str]) -> Iterator[str]:
        for template in templates:
            path = fill(template, values)
            if path and not ("{" in path and set(placeholders(template)) - values.keys()):
                yield path

    def _joined(self, path: str) -> str:
        return os.path.join(self._plan.directory, os.path.expanduser(path))

    def _real_directory(self, directory: str) -> str:
        if directory not in self._real_directories:
            path = self.real(directory)
            self._real_directories[directory] = os.path.realpath(path) if os.path.islink(path) else path
        return self._real_directories[directory]


def shares_a_disk(entry: Entry) -> bool:
    """Say whether any step of an entry's ladder runs on the controller's disk."""
    return any(backend_class(step.pool.backend).schema.shares_a_disk for step in entry.ladder)


def is_within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(os.path.join(directory, ""))


def lineage(path: str) -> Iterator[str]:
    """Yield an absolute path, and then each directory above it but the root."""
    while path:
        yield path
        path = path.rpartition("/")[0]


def _on_disk(transfers: tuple[Transfer, ...], values: Mapping[str, str]) -> Iterator[Transfer]:
    for transfer in transfers:
        path = fill(transfer.url, values).removeprefix("file://")
        if path and not is_url(path) and _OF_AN_ATTEMPT not in path:
            yield transfer.at(path)
