"""Which version of a job an attempt ran, and what has changed since.

A version is the job's command, its dependencies and how often they have run, and a manifest of its files and software.
Nearly always the files' sizes and times show that nothing has changed. Only when they differ is a manifest loaded.
"""

import json
import os
import stat
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from mulligan.backends.registry import backend_class
from mulligan.engine import snapshots
from mulligan.engine.digests import OUTDATED, NeedsDigests, command_digest, digest
from mulligan.engine.files import Fingerprint, cost_of_reading, files_in, fingerprint, is_same
from mulligan.engine.paths import Input, JobPaths
from mulligan.ledger.book import Book
from mulligan.ledger.records import AttemptRecord, JobRecord
from mulligan.model.jobs import Bundle, Entry, Job, Plan, Script
from mulligan.model.pools import Pool
from mulligan.model.units import MIB

_MOST_READ_IN_A_STEP = 1024 * MIB  # After that, files are known by their sizes and times alone.
_COARSEST_TIMESTAMP = 2.0  # A file that was written this recently could be written again without its time changing.
_CLOCK_SKEW = 2.0  # Between a node and a file server.
_INSTALL = "install"
_UNKNOWN = Fingerprint(-1, -1)


class Manifest(Struct, frozen=True):
    files: Mapping[str, Fingerprint] = {}
    software: Mapping[str, int] = {}  # A digest of a bundle's `install`, and of the settings for each pool.


class Change(Struct, frozen=True):
    """Why a job is not the version that it last ran."""

    reason: str
    paths: tuple[str, ...] = ()  # The files that differ.
    is_code: bool = False  # It is of a kind that people edit, unlike data.


class _Listing(Struct, eq=False):
    """A job's files and software as they are now."""

    files: dict[str, os.stat_result | Fingerprint]  # One that is in the job's bundle is as it is there.
    programs: frozenset[str]
    named: frozenset[str]  # Those that were named outright, and not found by a glob or in a directory.
    software: Mapping[str, int]
    stamps: int
    is_recent: bool  # So its stamps cannot be relied on.


class Versions:
    def __init__(
        self, book: Book, plan: Plan, paths: JobPaths, records: Iterable[JobRecord], uses_snapshots: bool
    ) -> None:
        """Without `uses_snapshots`, a bundled job's files are taken as a new snapshot would have them."""
        self._uses_snapshots = uses_snapshots
        self._book = book
        self._plan = plan
        self._paths = paths
        self._records = records
        self.needs = NeedsDigests(plan)
        self._software: dict[str, Mapping[str, int]] = {}
        self._manifests = {0: Manifest()}
        self._fingerprints: dict[tuple[str, int, int], Fingerprint] = {}
        self.look_again()

    def look_again(self) -> None:
        """Forget what was seen on the disk. Within one step, the rows of a table share what is known of their files."""
        self._listings: dict[object, _Listing] = {}
        self._differences: dict[tuple[int, _Listing], list[str]] = {}
        self._saved: dict[tuple[int, _Listing], int] = {}
        self._recent_fingerprints: dict[tuple[str, int, int], Fingerprint] = {}
        self._snapshots: dict[Bundle, Mapping[str, str]] = {}
        self._bytes_read = 0

    def count_attempt(self, record: JobRecord, step: int) -> None:
        """Call it just before a job's count of attempts changes by `step`."""
        if not record.removed:
            self._attempts.update(dict.fromkeys(self._attempts.keys() & {record.name, record.table_name}, step))

    def parent_attempts(self, job: Job) -> int:
        """Count the attempts of all that a job depends on. It grows when any of them runs again, by whatever clock."""
        return sum(self._attempts[name] for name in job.needs + job.after_any)

    def command(self, job: Job) -> int:
        """Digest a job's command. Its script is taken as it is now, which may be newer than the plan."""
        script = job.entry.command
        if isinstance(script, Script) and not job.entry.bundle:
            path = self._paths.real(script.path)
            if (found := self._listing(job).files.get(path)) and (now := self._fingerprint(path, found)).is_whole:
                return _with_script(job, now.sha256)
        return command_digest(job)

    def is_as_launched(self, job: Job, record: JobRecord) -> bool:
        """Say whether a job is still the version that it was when it was last launched."""
        if (record.digest, record.needs_digest) != (self.command(job), self.needs.of(job)):
            return False
        return record.parent_attempts == self.parent_attempts(job) and not self.files_change(job, record)

    def record_launch(self, job: Job, record: JobRecord, attempt: AttemptRecord) -> None:
        self.record_version(job, record)
        attempt.version = self._label(record)

    def record_version(self, job: Job, record: JobRecord, earlier: int = 0) -> None:
        record.digest = self.command(job)
        record.needs_digest = self.needs.of(job)
        record.parent_attempts = self.parent_attempts(job)
        self.record_files(job, record, earlier)

    def record_files(self, job: Job, record: JobRecord, earlier: int = 0) -> None:
        """Take a job's files to be as they are now. Intermediate files that were deleted are as `earlier` has them."""
        listing = self._listing(job)
        record.stamps = OUTDATED if listing.is_recent else listing.stamps
        if (earlier, listing) not in self._saved:
            known = self._manifest(earlier).files
            files = {name: it for name, it in known.items() if self._is_intermediate(self._absolute(name))}
            for path, found in listing.files.items():
                files[self._paths.shown(path)] = self._fingerprint(path, found, may_skip=path not in listing.programs)
            self._saved[earlier, listing] = self._save(Manifest(files, listing.software))
        record.manifest = self._saved[earlier, listing]

    def unmatched(self, job: Job) -> list[str]:
        """Return those of a job's sources and inputs that stand for no file."""
        wanted = (it for it in self._paths.inputs(job) if it.path and not it.is_program)
        return [it.path for it in wanted if not (os.path.exists(it.path) or any(self._find(it, job.entry)))]

    def files_change(self, job: Job, record: JobRecord) -> Change | None:
        """Say how a job's files or software differ from those recorded. If only their times do, those are recorded."""
        listing = self._listing(job)
        if listing.stamps == record.stamps:
            return None
        if paths := self._different_files(record.manifest, listing):
            verb = "has changed" if paths[0] in listing.files else "is gone"
            others = f", with {len(paths) - 1:,} more" if paths[1:] else ""
            reason = f'"{self._paths.shown(paths[0])}" {verb}{others}'
            return Change(reason, tuple(paths), not listing.programs.isdisjoint(paths))
        if software := self._software_change(job, record, listing):
            return Change(software, is_code=True)
        self.record_files(job, record, record.manifest)
        return None

    def record_end(self, job: Job, record: JobRecord, attempt: AttemptRecord, parents_ended: float) -> None:
        """Correct the manifest for what happened between the launch and the end.

        A change that was made while the attempt was still queued is part of what it ran. So is a program that it built,
        and an input that it used up. A program that was written while it ran is of no known version.
        """
        listing = self._listing(job)
        if listing.stamps == record.stamps:
            return
        before_start = max(parents_ended, (attempt.started or 0) - _CLOCK_SKEW)
        recorded = self._manifest(record.manifest)
        files = dict(recorded.files)
        different = set(self._different_files(record.manifest, listing))
        for path in different | listing.programs:
            name = self._paths.shown(path)
            found = listing.files.get(path)
            if found is None and path in listing.named:
                files.pop(name, None)
            elif not isinstance(found, os.stat_result):
                continue
            elif found.st_ctime <= before_start or (path in listing.programs and name not in files):
                files[name] = self._fingerprint(path, found)
            elif (
                path in listing.programs and attempt.exit_code == 0 and _was_written_during(attempt, files[name], found)
            ):
                # A job that builds the same program again must not run for ever.
                files[name] = files[name] if record.loops and path not in different else _UNKNOWN
        if isinstance(script := job.entry.command, Script) and not job.entry.bundle:
            name = self._paths.shown(self._paths.real(script.path))
            was_launched_so = name in recorded.files and record.digest == _with_script(job, recorded.files[name].sha256)
            if was_launched_so and files.get(name, _UNKNOWN).is_whole:
                record.digest = _with_script(job, files[name].sha256)
        if files != recorded.files:
            record.manifest = self._save(replace(recorded, files=files))
            is_known = attempt.version is not None and _UNKNOWN not in files.values()
            attempt.version = self._label(record) if is_known else None

    def _different_files(self, manifest: int, listing: _Listing) -> list[str]:
        if (manifest, listing) not in self._differences:
            old = {self._absolute(name): known for name, known in self._manifest(manifest).files.items()}
            paths = [path for path in old if path not in listing.files and not self._is_intermediate(path)]
            for path, found in listing.files.items():
                if path not in old or not is_same(old[path], self._fingerprint(path, found, like=old[path])):
                    paths.append(path)
            self._differences[manifest, listing] = paths
        return self._differences[manifest, listing]

    def _software_change(self, job: Job, record: JobRecord, listing: _Listing) -> str | None:
        """Only the pool that it last ran in counts, and only while that is on its ladder."""
        old = self._manifest(record.manifest).software
        if old.get(_INSTALL) != listing.software.get(_INSTALL):
            return "its bundle's `install` has changed"
        attempts = self._book.attempts(record) if old != listing.software else []
        for step in job.entry.ladder if attempts else ():
            place = _place(step.pool)
            is_where_it_ran = (step.pool.name, step.pool.backend) == (attempts[-1].pool, attempts[-1].backend)
            if is_where_it_ran and old.get(place) != listing.software.get(place):
                return f'the software that it gets in the pool "{step.pool.name}" has changed'
        return None

    def _listing(self, job: Job) -> _Listing:
        inputs = self._paths.inputs(job)
        key = job.entry.name, inputs
        if key not in self._listings:
            self._listings[key] = self._list(job.entry, inputs)
        return self._listings[key]

    def _list(self, entry: Entry, inputs: tuple[Input, ...]) -> _Listing:
        bundled = self._snapshot(entry.bundle) if entry.bundle and inputs else {}
        files: dict[str, os.stat_result | Fingerprint] = {}
        for path, status in (found for wanted in inputs for found in self._find(wanted, entry)):
            in_bundle = bundled.get(os.path.join(self._plan.directory, self._paths.shown(path)))
            files[path] = Fingerprint(0, 0, in_bundle, is_whole=True) if in_bundle else status
        if entry.name not in self._software:
            self._software[entry.name] = _software_of(entry)
        software = self._software[entry.name]
        stamps = [(self._paths.shown(path), _stamp(found)) for path, found in files.items()]
        newest = max((found.st_ctime for found in files.values() if isinstance(found, os.stat_result)), default=0)
        return _Listing(
            files,
            programs=frozenset(wanted.path for wanted in inputs if wanted.is_program),
            named=frozenset(wanted.path for wanted in inputs),
            software=software,
            stamps=digest(stamps, software) if stamps or software else 0,
            is_recent=newest > time.time() - _COARSEST_TIMESTAMP,
        )

    def _snapshot(self, bundle: Bundle) -> Mapping[str, str]:
        if bundle not in self._snapshots and self._uses_snapshots:
            self._snapshots[bundle] = snapshots.fingerprints(self._book, self._plan, bundle)
        return self._snapshots.get(bundle, {})

    def _find(self, wanted: Input, entry: Entry) -> Iterator[tuple[str, os.stat_result]]:
        """Yield the files that an input stands for, less what the job itself and those after it write."""
        roots = [wanted.path]
        if wanted.pattern and not os.path.exists(wanted.path):
            from glob import iglob

            roots = sorted(map(self._paths.real, iglob(wanted.pattern, recursive=True)))
        elif wanted.is_program and not os.path.isfile(wanted.path):
            return
        for path, status in (found for root in roots for found in files_in(root, follows_links=True)):
            is_ours = path.startswith(f"{self._book.state_directory}/")
            if stat.S_ISREG(status.st_mode) and not (is_ours or self._paths.is_made_downstream(path, entry.name)):
                yield path, status

    def _fingerprint(
        self, path: str, found: os.stat_result | Fingerprint, may_skip: bool = False, like: Fingerprint | None = None
    ) -> Fingerprint:
        """A file is not read if reading could show nothing when it is compared with `like`."""
        if isinstance(found, Fingerprint):
            return found
        key = path, found.st_mtime_ns, found.st_ctime_ns
        is_recent = found.st_ctime > time.time() - _COARSEST_TIMESTAMP
        known = self._recent_fingerprints if is_recent else self._fingerprints
        if key not in known:
            is_pointless = like is not None and (like.sha256 is None or like.size not in (0, found.st_size))
            if is_pointless or (may_skip and self._bytes_read > _MOST_READ_IN_A_STEP):
                return Fingerprint(found.st_size, found.st_mtime_ns)
            self._bytes_read += cost_of_reading(found)
            known[key] = fingerprint(path, found)
        return known[key]

    def _is_intermediate(self, path: str) -> bool:
        return any(self._paths.producers_of(path))

    def _absolute(self, name: str) -> str:
        return os.path.join(self._paths.directory, name)

    def _manifest(self, number: int) -> Manifest:
        if number not in self._manifests:
            self._manifests[number] = msgspec.convert(json.loads(self._book.files.manifest(number) or "{}"), Manifest)
        return self._manifests[number]

    def _save(self, manifest: Manifest) -> int:
        if not (manifest.files or manifest.software):
            return 0
        contents = json.dumps(msgspec.to_builtins(manifest))
        number = digest(contents)
        if number not in self._manifests:
            self._book.files.add_manifest(number, contents)
            self._manifests[number] = manifest
        return number

    def _label(self, record: JobRecord) -> str:
        """Name a version so that equal commands and contents give equal names, whatever the files' times."""
        files = self._manifest(record.manifest).files
        contents = sorted((name, it.sha256 if it.is_whole else (it.size, it.modified)) for name, it in files.items())
        return f"{digest(record.digest, contents) % 2**48:012x}"

    @cached_property
    def _attempts(self) -> Counter[str | None]:
        """By each job or table that something depends on."""
        counts = Counter[str | None]({name: 0 for job in self._plan.jobs for name in job.needs + job.after_any})
        for record in self._records if counts else ():
            for name in counts.keys() & {record.name, record.table_name}:
                counts[name] += record.attempts
        return counts


def _with_script(job: Job, sha256: str | None) -> int:
    assert isinstance(job.entry.command, Script)
    return command_digest(replace(job, entry=replace(job.entry, command=Script(job.entry.command.path, sha256 or ""))))


def _was_written_during(attempt: AttemptRecord, launched: Fingerprint, now: os.stat_result) -> bool:
    is_written = (now.st_size, now.st_mtime_ns) != (launched.size, launched.modified)
    return is_written and now.st_ctime <= (attempt.ended or 0) + _CLOCK_SKEW


def _stamp(found: os.stat_result | Fingerprint) -> object:
    return found.sha256 if isinstance(found, Fingerprint) else (found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def _place(pool: Pool) -> str:
    return f"{pool.backend} {pool.name}"


def _software_of(entry: Entry) -> dict[str, int]:
    software = {_INSTALL: digest(entry.bundle.install)} if entry.bundle and entry.bundle.install else {}
    for pool in (step.pool for step in entry.ladder):
        layers = pool.settings, entry.settings.get(pool.backend, {})
        keys = backend_class(pool.backend).schema.software_keys if any(layers) else ()
        chosen = [(key, settings[key]) for settings in layers for key in keys if settings.get(key)]
        if entry.image and pool.ignores_images:
            chosen.append(("containers", "off"))
        if chosen:
            software[_place(pool)] = digest(json.dumps(chosen, sort_keys=True, default=repr))
    return software
