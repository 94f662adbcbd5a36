"""Which version of a job an attempt ran, and what has changed since.

A version has three parts, all kept in the job's record: a digest of its command, its dependencies with the number of
attempts that they have had, and a manifest of its files and software. Nearly always the files' sizes and times (the
record's `stamps`) show that nothing has changed. Only when they differ is a manifest loaded.
"""

import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from mulligan.backends.registry import shares_a_disk
from mulligan.engine.digests import OUTDATED, CommandDigests, NeedsDigests, command_digest, digest
from mulligan.engine.results.files import Fingerprint, changed_at, is_unchanged
from mulligan.engine.results.listings import INSTALL_KEY, Listing, Listings, software_key
from mulligan.engine.results.paths import JobPaths
from mulligan.ledger.records import AttemptRecord, JobRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.jobs import Job, Plan, Script

_CLOCK_SKEW = 2.0  # Between a node and a file server.
_EMPTY_MANIFEST_ID = 0
_LABEL_RANGE = 2**48  # Twelve hexadecimal digits.

# These two stand in for a file's fingerprint in a manifest.
_UNKNOWN = Fingerprint(-1, -1)  # It was written while the attempt ran. This matches no file, so the job is stale.
_GONE = Fingerprint(-2, -1)  # The job used the file up, or its loss has been accepted.


class Manifest(Struct, frozen=True):
    """A Manifest lists the files and software that a job ran with. The ledger stores it as JSON, under its digest."""

    files: Mapping[str, Fingerprint] = {}  # By `JobPaths.relative`.
    software: Mapping[str, int] = {}  # A digest of a bundle's `install`, and of the settings for each pool.
    sources: tuple[str, ...] = ()  # As they were declared.


class Change(Struct, frozen=True):
    """A Change says why a job's result is not what running it now would give."""

    reason: str
    paths: tuple[str, ...] = ()  # The files that differ.
    is_code: bool = False  # It is of a kind that people edit, unlike data.
    is_output_gone: bool = False
    is_gone_unread: bool = False  # That output has been made again once, and has gone before any job could read it.


class Versions:
    """Versions writes the version of a job into its record, and compares a record with the job as it is now.

    Its callers save the records that it changes.
    """

    def __init__(
        self, store: RunStore, plan: Plan, paths: JobPaths, listings: Listings, records: Iterable[JobRecord]
    ) -> None:
        self._store = store
        self._plan = plan
        self._paths = paths
        self._listings = listings
        self._records = records
        self.needs_digests = NeedsDigests(plan)
        self._command_digests = CommandDigests()
        self._manifests = {_EMPTY_MANIFEST_ID: Manifest()}
        # The rows of a table often share both a manifest and a listing, so these are by the id of one and the other.
        self._differences: dict[tuple[int, Listing], list[str]] = {}
        self._updated_manifest_ids: dict[tuple[int, Listing], int] = {}

    def clear_caches(self) -> None:
        """Forget what has been seen on the disk. Call it at the start of each step."""
        self._listings.clear_caches()
        self._differences.clear()
        self._updated_manifest_ids.clear()

    # The attempts of dependencies.

    def parent_attempts(self, job: Job) -> int:
        """Count the attempts of all that a job depends on.

        The count grows whenever one of them runs again. Unlike a time, it does not depend on any machine's clock.
        """
        return sum(self._attempt_counts[name] for name in job.needs + job.after_any)

    def count_attempt(self, record: JobRecord, change: int) -> None:
        """Keep `parent_attempts` up to date. Call it just before a record's count of attempts changes by this much."""
        if record.removed:
            return
        for name in self._attempt_counts.keys() & {record.name, record.table_name}:
            self._attempt_counts[name] += change

    def count_attempts_of(self, parents: Iterable[JobRecord]) -> None:
        """Begin to count the attempts of jobs that a newly added job depends on."""
        for parent in parents:
            self._attempt_counts[parent.name] = parent.attempts

    @cached_property
    def _attempt_counts(self) -> Counter[str | None]:
        """The number of attempts of each job or table that something depends on."""
        counts = Counter[str | None]({name: 0 for job in self._plan.jobs for name in job.needs + job.after_any})
        if counts:
            for record in self._records:
                for name in counts.keys() & {record.name, record.table_name}:
                    counts[name] += record.attempts
        return counts

    # Recording a version.

    def command_digest(self, job: Job) -> int:
        """Digest a job's command. Its script is taken as it is now, which may be newer than the plan."""
        path = self._live_script(job)
        file = self._listings.of(job).files.get(path) if path else None
        if path and file:
            fingerprint = self._listings.fingerprint(path, file)
            if fingerprint.is_whole:
                return self._digest_with_script(job, fingerprint.sha256)
        return self._command_digests.of(job)

    def record_launch(self, job: Job, record: JobRecord, attempt: AttemptRecord) -> None:
        """Record the version that a new attempt is to run, and label the attempt with it."""
        self.record_version(job, record)
        attempt.version = self._label(record)

    def record_version(self, job: Job, record: JobRecord, earlier_manifest: int = _EMPTY_MANIFEST_ID) -> None:
        """Record a job's command, dependencies and files as they are now."""
        record.digest = self.command_digest(job)
        record.needs_digest = self.needs_digests.of(job)
        record.parent_attempts = self.parent_attempts(job)
        self.record_files(job, record, earlier_manifest)

    def record_files(self, job: Job, record: JobRecord, earlier_manifest: int = _EMPTY_MANIFEST_ID) -> None:
        """Record a job's files as they are now. Files that are missing are carried over from the earlier manifest."""
        listing = self._listings.of(job)
        record.stamps = OUTDATED if listing.is_recent else listing.stamps
        key = earlier_manifest, listing
        if key not in self._updated_manifest_ids:
            files = self._updated_files(self._load_manifest(earlier_manifest), listing)
            self._updated_manifest_ids[key] = self._save_manifest(Manifest(files, listing.software, job.spec.sources))
        record.manifest = self._updated_manifest_ids[key]

    def _updated_files(self, earlier: Manifest, listing: Listing) -> dict[str, Fingerprint]:
        """Fingerprint the files of a listing, and account for those that only the earlier manifest has.

        A missing intermediate file keeps its fingerprint, since it can be made again. Any other is marked as gone, and
        stays so until it has contents again.
        """
        absolute = self._paths.absolute
        files = {name: _GONE for name in earlier.files if not os.path.exists(absolute(name))}
        files |= {name: old for name, old in earlier.files.items() if self._is_intermediate(absolute(name))}
        programs = listing.programs
        for path, file in listing.files.items():
            files[self._paths.relative(path)] = self._listings.fingerprint(path, file, may_skip=path not in programs)
        files |= {name: old for name, old in earlier.files.items() if old == _GONE and not _has_data(absolute(name))}
        return files

    def record_end(self, job: Job, record: JobRecord, attempt: AttemptRecord, parents_ended: float) -> None:
        """Correct the version that was recorded at an attempt's launch, for what happened to its files since."""
        listing = self._listings.of(job)
        if listing.stamps == record.stamps:
            return
        launched = self._load_manifest(record.manifest)
        files = self._files_as_run(job, record, attempt, parents_ended)
        script = self._live_script(job)
        if script:  # It may have been edited while the attempt was queued.
            name = self._paths.relative(script)
            old = launched.files.get(name)
            was_launched_with_old = old and record.digest == self._digest_with_script(job, old.sha256)
            if was_launched_with_old and files.get(name, _UNKNOWN).is_whole:
                record.digest = self._digest_with_script(job, files[name].sha256)
        if files != launched.files:
            record.manifest = self._save_manifest(replace(launched, files=files))
            is_known = attempt.version is not None and _UNKNOWN not in files.values()
            attempt.version = self._label(record) if is_known else None

    def _files_as_run(
        self, job: Job, record: JobRecord, attempt: AttemptRecord, parents_ended: float
    ) -> dict[str, Fingerprint]:
        """Return the fingerprints of the files that an ended attempt really ran with.

        A change that was made while the attempt was still queued is part of what it ran. So is a program that it built,
        an input that it used up, and what it did to its row's file. Any other file that was written while it ran is of
        no known version. But a script that was sent with the attempt ran as it was then, whatever has happened since.
        """
        listing = self._listings.of(job)
        files = dict(self._load_manifest(record.manifest).files)
        different = set(self._different_files(record.manifest, listing))
        if attempt.exit_code == 0:
            used_up = set(_emptied_inputs(list(map(self._paths.absolute, files)), listing))
        else:
            used_up = different - listing.files.keys()
        files |= {self._paths.relative(path): _GONE for path in used_up}

        queued_until = max(parents_ended, (attempt.started or 0) - _CLOCK_SKEW)
        ran_until = (attempt.ended or 0) + _CLOCK_SKEW
        programs = listing.programs
        # A row that makes no other file is taken to be editing its own.
        edited_in_place = listing.row_files if job.spec.keeps_outputs or not self._paths.outputs(job) else ()
        sent_script = None if shares_a_disk(attempt.backend) else self._live_script(job)
        for path, file in listing.files.items():
            name = self._paths.relative(path)
            if isinstance(file, Fingerprint) or path == sent_script:
                continue
            if not (path in different or _is_rewritten(files[name], file)):
                continue
            is_before_end = file.st_ctime <= ran_until
            is_built_program = path in programs and name not in files
            replaces_used_up = os.path.splitext(path)[0] in used_up  # As when gzip turns `x` into `x.gz`.
            is_own_work = is_built_program or replaces_used_up or (is_before_end and path in edited_in_place)
            is_emptied = not file.st_size and files.get(name, _UNKNOWN).size > 0 and path not in programs
            if file.st_ctime <= queued_until or is_own_work:
                files[name] = self._listings.fingerprint(path, file)
            elif is_before_end and is_emptied:
                files[name] = _GONE
            elif is_before_end and name in files and attempt.exit_code == 0:
                # A job that has already run again for this, and wrote the same contents, must not run for ever.
                is_repeating_itself = record.loops and path not in different
                if not is_repeating_itself:
                    files[name] = _UNKNOWN
        return files

    # Comparing with a recorded version.

    def is_as_launched(self, job: Job, record: JobRecord) -> bool:
        """Return whether a job is still the version that it was when it was last launched."""
        if (record.digest, record.needs_digest) != (self.command_digest(job), self.needs_digests.of(job)):
            return False
        return record.parent_attempts == self.parent_attempts(job) and not self.files_change(job, record)

    def files_change(self, job: Job, record: JobRecord) -> Change | None:
        """Return how a job's files or software differ from those recorded.

        If only their times differ, the record takes the new times, so that the files need not be read again.
        """
        listing = self._listings.of(job)
        if listing.stamps == record.stamps:
            return None
        paths = self._different_files(record.manifest, listing)
        if paths and not self._is_only_redeclared(record, listing, paths):
            reason = self._describe_differences(record, listing, paths)
            return Change(reason, tuple(paths), is_code=not listing.programs.isdisjoint(paths))
        software_reason = self._software_change(job, record, listing)
        if software_reason:
            return Change(software_reason, is_code=True)
        self.record_files(job, record, record.manifest)
        return None

    def has_lost_sources(self, record: JobRecord) -> bool:
        """Return whether a file that the job last read is gone for good, so that what it made cannot be made again."""
        files = self._files_by_real_path(record.manifest)
        lost = (path for path, old in files.items() if old in (_GONE, _UNKNOWN) or not os.path.exists(path))
        return not all(map(self._is_intermediate, lost))

    def used_up_files(self, record: JobRecord) -> list[str]:
        """Return the files that went while a job's last attempt ran, and that no job can make again."""
        files = self._load_manifest(record.manifest, record.run_id).files
        gone = (self._paths.absolute(name) for name, old in files.items() if old == _GONE)
        return [path for path in gone if not (self._is_intermediate(path) or _has_data(path))]

    def _different_files(self, manifest_id: int, listing: Listing) -> list[str]:
        """Return the files that are gone, and then those that are new or changed, since a manifest was made."""
        key = manifest_id, listing
        if key not in self._differences:
            old_files = self._files_by_real_path(manifest_id)
            unlisted = (path for path in old_files if path not in listing.files)
            paths = [path for path in unlisted if not self._may_be_unlisted(path, old_files[path], listing)]
            for path, file in listing.files.items():
                old = old_files.get(path)
                if old == _GONE and not _has_data(path):
                    continue
                if old is None or not is_unchanged(old, self._listings.fingerprint(path, file, compared_with=old)):
                    paths.append(path)
            self._differences[key] = paths
        return self._differences[key]

    def _describe_differences(self, record: JobRecord, listing: Listing, paths: list[str]) -> str:
        """Say what happened to the first of these files, and how many others there are."""
        name = self._paths.relative(paths[0])
        if paths[0] not in listing.files:
            what = "is gone"
        elif self._load_manifest(record.manifest).files.get(name, _GONE) == _GONE:
            what = "is new"
        else:
            what = "has changed"
        others = f", with {len(paths) - 1:,} more" if len(paths) > 1 else ""
        return f'"{name}" {what}{others}'

    def _may_be_unlisted(self, path: str, old: Fingerprint, listing: Listing) -> bool:
        """Return whether a job is still the same although its listing lacks a file that its manifest has."""
        if old == _GONE or path in listing.row_files or self._is_intermediate(path):
            return True
        if old.is_whole and self._listings.hash_in_bundle(listing.spec, path) == old.sha256:
            return True
        return os.path.exists(path) and self._listings.is_own_log(os.stat(path))

    def _is_only_redeclared(self, record: JobRecord, listing: Listing, different: list[str]) -> bool:
        """Return whether files differ only because `sources` was edited, and not because any file was.

        Either it names fewer files and the others still exist, or it names more that the last attempt already had.
        """
        manifest = self._load_manifest(record.manifest)
        if manifest.sources == listing.spec.sources:
            return False
        if listing.files.keys().isdisjoint(different):
            return all(map(os.path.exists, different))
        launched = max((attempt.created for attempt in self._store.attempts(record)), default=0)
        are_all_new = all(self._paths.relative(path) not in manifest.files for path in different)
        return are_all_new and all(changed_at(path) < launched for path in different)

    def _software_change(self, job: Job, record: JobRecord, listing: Listing) -> str | None:
        """Say how a job's software has changed. Only the pool that it last ran in counts, while it is on its ladder."""
        old = self._load_manifest(record.manifest).software
        if old == listing.software:
            return None
        if old.get(INSTALL_KEY) != listing.software.get(INSTALL_KEY):
            return "its bundle's `install` has changed"
        attempts = self._store.attempts(record)
        if not attempts:
            return None
        for pool in (step.pool for step in job.spec.ladder):
            key = software_key(pool)
            is_where_it_ran = (pool.name, pool.backend) == (attempts[-1].pool, attempts[-1].backend)
            if is_where_it_ran and old.get(key) != listing.software.get(key):
                return f'the software that it gets in the pool "{pool.name}" has changed'
        return None

    def _is_intermediate(self, path: str) -> bool:
        """Return whether a file is, or is inside, some job's declared output."""
        return any(self._paths.producers_of(path))

    def _live_script(self, job: Job) -> str | None:
        """Return the path of a job's `script`, unless it has none or runs the copy in a bundle."""
        command = job.spec.command
        return self._paths.real(command.path) if isinstance(command, Script) and not job.spec.bundle else None

    def _digest_with_script(self, job: Job, sha256: str | None) -> int:
        """Return the digest that a job's command would have if its script had this hash."""
        script = job.spec.command
        assert isinstance(script, Script)
        if script.digest == sha256:
            return self._command_digests.of(job)
        spec = replace(job.spec, command=replace(script, digest=sha256 or ""))
        return command_digest(replace(job, spec=spec))

    # Manifests.

    def _files_by_real_path(self, manifest_id: int) -> dict[str, Fingerprint]:
        return {self._paths.absolute(name): old for name, old in self._load_manifest(manifest_id).files.items()}

    def _load_manifest(self, manifest_id: int, run_id: int | None = None) -> Manifest:
        if manifest_id not in self._manifests:
            text = self._store.files.manifest(run_id or self._store.id, manifest_id)
            self._manifests[manifest_id] = msgspec.convert(json.loads(text or "{}"), Manifest)
        return self._manifests[manifest_id]

    def _save_manifest(self, manifest: Manifest) -> int:
        """Store a manifest and return its id, which is its digest, so that equal manifests are stored once."""
        if manifest == Manifest():
            return _EMPTY_MANIFEST_ID
        text = json.dumps(msgspec.to_builtins(manifest))
        manifest_id = digest(text)
        self._store.files.add_manifest(manifest_id, text)
        self._manifests[manifest_id] = manifest
        return manifest_id

    def _label(self, record: JobRecord) -> str:
        """Name a version so that equal commands and contents give equal names, whatever the files' times."""
        files = self._load_manifest(record.manifest).files
        contents = [
            (name, file.sha256 if file.is_whole else (file.size, file.modified)) for name, file in files.items()
        ]
        return f"{digest(record.digest, sorted(contents)) % _LABEL_RANGE:012x}"


def _emptied_inputs(old_paths: Collection[str], listing: Listing) -> Iterator[str]:
    """Yield the old files of each input that has lost all its files of one type, as when a job empties an inbox."""
    if listing.files.keys() >= set(old_paths):
        return
    for source in listing.inputs:
        covered = list(filter(source.covers, old_paths))
        remaining_types = {_file_type(path) for path in covered if path in listing.files}
        yield from (path for path in covered if _file_type(path) not in remaining_types)


def _file_type(path: str) -> str:
    """Return a file's suffix. A hidden file, such as `.gitkeep`, is a type of its own."""
    name = os.path.basename(path)
    return name if name.startswith(".") else os.path.splitext(name)[1]


def _has_data(path: str) -> bool:
    return os.path.exists(path) and os.path.getsize(path) > 0


def _is_rewritten(launched: Fingerprint, now: os.stat_result) -> bool:
    """Return whether a file has been written since the launch, even if with the same contents."""
    return (now.st_size, now.st_mtime_ns) != (launched.size, launched.modified)
