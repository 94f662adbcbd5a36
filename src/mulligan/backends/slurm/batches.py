"""The backend's state: the batches that it has submitted, and the live attempts in them.

A batch is what one sbatch submits, a job or an array. It has a directory on the shared disk, and its manifest is saved
there before the sbatch, so that a later controller can find the job whenever this one crashes.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from shutil import rmtree

import msgspec
from msgspec import Struct

from mulligan.backends.base import BackendContext, Ended, Handle, Update, Withdrawn
from mulligan.backends.files import claim_never_started, make_directory
from mulligan.backends.slurm.parsing import SlurmReport
from mulligan.model.evidence import Evidence, Verdict
from mulligan.private_files import replace_file

_MANIFEST_FILE = "manifest.json"
_RETIRED_FOLDER = "retired"
_UNSENT_FILE = "unsent"
_MAX_NAME_LENGTH = 48
_ID_BYTES = 6
# A batch's id at the end of its job's working directory, or in the path of its script.
_ID_IN_PATHS = re.compile(rf"/([0-9a-f]{{{2 * _ID_BYTES}}})(?:/job\.sh)?(?:\||$)")


class BatchMember(Struct, frozen=True, array_like=True, gc=False):
    """One attempt in a manifest, which stores the fields by position. Paths are relative to the batch's directory."""

    key: str
    log: str
    stdout: str | None
    corresponding_parent: str | None  # The key of the parent that has the same index in another array.
    checkpoint: str | None = None


class Batch(Struct, eq=False):
    """A Batch is one Slurm job or array of ours. Its fields are the manifest, so they keep their names."""

    directory: str
    name: str  # The name that its job is submitted with. Unlike the job's id, it is never reused.
    is_array: bool
    members: dict[int, BatchMember]  # By index in the array. A plain job has index 0.
    after: list[str] = []  # The keys of the parents that all its members have.
    reads: list[str] = []  # The ids of its parents' batches, in which its wrapper looks for the markers of success.
    warning_lead: int | None = None  # How many seconds before the time limit Slurm is to send a warning.
    own_exclusions: str | None = None  # The user's --exclude, while mulligan excludes other nodes as well.
    job: str | None = None  # Slurm's id for it, once Slurm is known to have taken it.
    doubted_since: float | None = None  # Since when every poll has found it waiting with an invalid account or QOS.
    table: str | None = None  # The table that its members are rows of.
    max_running: int | None = None  # The most members that Slurm runs at once.

    @classmethod
    def create(cls, backend_directory: str, readable_name: str, is_array: bool) -> "Batch":
        """Make the directory of a new, empty batch, and give it a unique name that starts with `readable_name`."""
        batch_id = os.urandom(_ID_BYTES).hex()
        directory = os.path.join(backend_directory, batch_id)
        make_directory(directory, backend_directory)
        prefix = re.sub(r"[^A-Za-z0-9_.-]+", "_", readable_name)[:_MAX_NAME_LENGTH]
        return cls(directory, f"{prefix}.{batch_id}", is_array, {})

    @property
    def id(self) -> str:
        """The name of the batch's directory."""
        return os.path.basename(self.directory)

    @property
    def has_parents(self) -> bool:
        """Whether it was submitted ahead of attempts that it waits for."""
        return bool(self.reads)

    def is_subject_of(self, report: SlurmReport) -> bool:
        """Return whether a report is about this batch's job.

        Slurm's id alone proves nothing, since it can go to another job after a crash of slurmctld. Nor does the name:
        a job or a site's filter can change it, and a job can give it to one that it submits. So the proof is the
        batch's directory, which is the job's working directory and holds its script. The name counts only where a
        site has replaced both of those.
        """
        has_same_name = report.name == self.name and self.job in (None, report.job)
        return has_same_name or self.id in _ID_IN_PATHS.findall(report.paths)

    def slurm_id(self, index: int) -> str:
        """Return Slurm's id for one member."""
        return f"{self.job}_{index}" if self.is_array else str(self.job)

    def resolve(self, relative: str) -> str:
        """Return the absolute form of one of a member's paths."""
        return os.path.normpath(os.path.join(self.directory, relative))

    def make_checkpoint_directories(self) -> None:
        """Make each member's checkpoint directory.

        The wrapper would, but a mkdir and a rmdir process double what an attempt costs its node.
        """
        for member in self.members.values():
            if member.checkpoint:
                with suppress(OSError):
                    make_directory(self.resolve(member.checkpoint), os.path.dirname(self.directory))

    def remove_checkpoint_if_empty(self, index: int) -> None:
        checkpoint = self.members[index].checkpoint
        if checkpoint:
            with suppress(OSError):
                os.rmdir(self.resolve(checkpoint))

    def save(self) -> None:
        """Write the manifest, durably and in one step."""
        replace_file(f"{self.directory}/{_MANIFEST_FILE}", json.dumps(msgspec.to_builtins(self)).encode())

    def discard(self) -> None:
        """Remove the batch's directory."""
        rmtree(self.directory, ignore_errors=True)

    def retire(self) -> None:
        """Remove the batch's directory, but keep its manifest for `diagnose`, out of the way of later controllers."""
        retired = _retired_manifest_path(self.directory)
        make_directory(os.path.dirname(retired), os.path.dirname(self.directory))
        os.replace(f"{self.directory}/{_MANIFEST_FILE}", retired)
        self.discard()


def match_reports(batches: Iterable[Batch], reports: Iterable[SlurmReport]) -> Iterator[tuple[Batch, SlurmReport]]:
    """Yield each report that is about one of these batches, with that batch."""
    by_mark = {mark: batch for batch in batches for mark in (batch.id, batch.name)}
    for report in reports:
        candidates = (by_mark[mark] for mark in (*_ID_IN_PATHS.findall(report.paths), report.name) if mark in by_mark)
        batch = next((batch for batch in candidates if batch.is_subject_of(report)), None)
        if batch:
            yield batch, report


def load_batches(backend_directory: str) -> Iterator[Batch]:
    """Yield the batches that earlier controllers saved and have not retired."""
    names = os.listdir(backend_directory) if os.path.isdir(backend_directory) else []
    for name in names:
        directory = os.path.join(backend_directory, name)
        batch = _load_manifest(f"{directory}/{_MANIFEST_FILE}", directory)
        if batch:
            yield batch


def find_batch(directory: str) -> Batch | None:
    """Return the batch that has this directory, or that had it until it was retired."""
    current = _load_manifest(f"{directory}/{_MANIFEST_FILE}", directory)
    return current or _load_manifest(_retired_manifest_path(directory), directory)


def _retired_manifest_path(directory: str) -> str:
    return os.path.join(os.path.dirname(directory), _RETIRED_FOLDER, f"{os.path.basename(directory)}.json")


def _load_manifest(path: str, directory: str) -> Batch | None:
    """Read a manifest, if there is a sound one. Its saved directory is replaced, since the project may have moved."""
    with suppress(OSError, ValueError, TypeError), open(path) as file:
        return msgspec.convert({**json.load(file), "directory": directory}, Batch, str_keys=True)
    return None


def save_unsent_keys(backend_directory: str, keys: Iterable[str]) -> None:
    """Save the keys of the attempts that were never submitted, so that the next controller need not claim them.

    Otherwise each `--once` at a submit limit, or in an outage, would leave a claim behind for each waiting job.
    """
    with suppress(OSError):
        make_directory(backend_directory, backend_directory)
        with open(os.path.join(backend_directory, _UNSENT_FILE), "w") as file:
            file.writelines(f"{key}\n" for key in keys)


def load_unsent_keys(backend_directory: str) -> set[str]:
    """Return the keys that an earlier controller saved as never submitted."""
    with suppress(OSError), open(os.path.join(backend_directory, _UNSENT_FILE)) as file:
        return set(file.read().split())
    return set()


class SlurmAttempt(Struct, eq=False):
    """What this controller knows of one live attempt."""

    handle: Handle
    batch: Batch | None = None  # None until it is given to sbatch.
    index: int = 0  # In the batch.
    report: SlurmReport | None = None  # The latest from squeue.
    is_in_queue: bool = False  # Waiting or running in Slurm, when last heard of.
    has_started: bool = False
    is_cancelled: bool = False  # The engine has asked for that.
    was_requeued: bool = False  # A site can override --no-requeue.
    task_id: int | None = None  # Its index in the user's own --array, until it is given to sbatch.
    is_unsent: bool = False  # For certain, so that it needs no claim to keep it from starting.
    last_queued: tuple[str, str | None] | None = None  # The id and the reason in its latest `Queued` update.


class LiveAttempts:
    """LiveAttempts holds the attempts that the engine is waiting to hear of, and the updates on their way to it.

    An attempt leaves only through `end` or `withdraw`, so each gets exactly one last update.
    """

    def __init__(self, context: BackendContext, send_updates: Callable[..., None]) -> None:
        self.by_key: dict[str, SlurmAttempt] = {}
        self.batches = {batch.name: batch for batch in load_batches(context.directory)}
        self.succeeded_keys: set[str] = set()
        self.finished_count = 0  # How many attempts have had their last update.
        self.is_read_only = context.is_read_only
        self._directory = context.directory
        self._newly_failed_keys: set[str] = set()  # Their dependants have yet to be withdrawn.
        self._updates: list[Update] = []
        self._send_updates = send_updates

    def add_update(self, update: Update) -> None:
        """Keep an update for the next `flush`."""
        self._updates.append(update)

    def flush(self) -> None:
        """Withdraw the dependants of what has failed, and send all updates, so that the engine gets both together."""
        while self._newly_failed_keys:
            failed_keys = self._newly_failed_keys
            self._newly_failed_keys = set()
            for attempt in self._dependants_of(failed_keys):
                self.withdraw(attempt)
        updates = self._updates
        self._updates = []
        self._send_updates(*updates)

    def end(self, attempt: SlurmAttempt, evidence: Evidence) -> None:
        """Finish an attempt that started, with the evidence of how it ended."""
        self._finish(attempt, Ended(attempt.handle.key, evidence), evidence.succeeded)

    def withdraw(
        self, attempt: SlurmAttempt, verdict: Verdict | None = None, allocation: SlurmReport | None = None
    ) -> bool:
        """Make sure that an attempt never starts, and finish it. Return False, and do nothing, if it has started.

        Without a verdict it does not count as an attempt. With one it has failed to start, and with `allocation` too,
        it did so on the node that Slurm gave it.
        """
        if attempt.has_started or not (attempt.is_unsent or self._claim(attempt.handle.log)):
            return False
        evidence = Evidence(verdict=verdict)
        if allocation:
            evidence = Evidence(
                verdict=verdict, node=allocation.nodes, started=allocation.started, ended=allocation.ended
            )
        key = attempt.handle.key
        self._finish(attempt, Ended(key, evidence) if verdict else Withdrawn(key), succeeded=False)
        return True

    def _claim(self, log: str) -> bool:
        """Claim an attempt's log before its wrapper can, and return whether that worked.

        A read-only controller only looks, since its claim would hide from the next why the attempt never started.
        """
        if self.is_read_only:
            return not os.path.isfile(log)
        make_directory(os.path.dirname(log), self._directory)
        return claim_never_started(log)

    def _finish(self, attempt: SlurmAttempt, last_update: Ended | Withdrawn, succeeded: bool) -> None:
        del self.by_key[last_update.key]
        if attempt.batch and not self.is_read_only:
            attempt.batch.remove_checkpoint_if_empty(attempt.index)
        self.finished_count += 1
        if succeeded:
            self.succeeded_keys.add(last_update.key)
        else:
            self._newly_failed_keys.add(last_update.key)
        self.add_update(last_update)

    def _dependants_of(self, failed_keys: set[str]) -> list[SlurmAttempt]:
        """Return the live attempts that were submitted behind any of these."""
        dependants = []
        for batch in self.batches.values():
            if not batch.has_parents:
                continue
            has_lost_common_parent = not failed_keys.isdisjoint(batch.after)
            for member in batch.members.values():
                if (has_lost_common_parent or member.corresponding_parent in failed_keys) and member.key in self.by_key:
                    dependants.append(self.by_key[member.key])
        return dependants
