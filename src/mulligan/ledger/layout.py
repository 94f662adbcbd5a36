"""Where a run's files are. A name that the user chose is never a path: it only adds a harmless hint to one."""

import os
import re
from contextlib import suppress
from zlib import crc32

from mulligan.ledger.records import AttemptRecord, HookRecord, JobRecord, RunRecord

_UNSAFE = re.compile(r"[^A-Za-z0-9_-]+")
_JOBS_PER_DIRECTORY = 1000
_MAX_HINT_LENGTH = 64
_DELETED_ON_NFS = re.compile(r"\.nfs[0-9a-f]{24}")


class Layout:
    """A Layout gives the paths of one run's logs, checkpoints and other files within the state directory."""

    def __init__(self, state: str, run: RunRecord) -> None:
        self.directory = os.path.join(state, "runs", f"{run.id}-{_hint(run.name)}")
        self.keeps_stdout_apart = run.source.is_single_command

    def log(self, job: JobRecord, attempt: AttemptRecord) -> str:
        name = f"{_hint(job.first_name or job.name)}.{attempt.number}.{attempt.key}.log"
        return f"{self.directory}/logs/{job.id // _JOBS_PER_DIRECTORY}/{name}"

    def log_end(self, job: JobRecord, attempt: AttemptRecord) -> str:
        """Return the file with the last lines of a failed attempt's log, in which secrets are masked."""
        return self.log(job, attempt).removesuffix(".log") + ".end"

    def checkpoint(self, job: JobRecord) -> str:
        return f"{self.checkpoints}/{job.id}-{_hint(job.first_name or job.name)}"

    def table(self, name: str) -> str:
        """Return the file in which a table's rows are remembered."""
        return f"{self.directory}/tables/{_hint(name)}.{crc32(name.encode()):08x}"

    def hook_log(self, hook: HookRecord) -> str:
        return f"{self.directory}/hooks/{hook.kind}.{hook.key}.log"

    def hook_input(self, hook: HookRecord) -> str:
        return f"{self.directory}/hooks/{hook.kind}.{hook.key}.json"

    def backend(self, name: str) -> str:
        """Return the directory in which a backend keeps its own files for this run."""
        return f"{self.directory}/{_hint(name)}"

    def lock(self, host: str) -> str:
        """Return the file that the run's controller on this host locks."""
        return f"{self.directory}/controller.{_hint(host)}.lock"

    @property
    def controller_log(self) -> str:
        """The file that gets the output of the run's detached controllers."""
        return f"{self.directory}/controller.log"

    @property
    def environment(self) -> str:
        """The file with the paths and settings that `resume` gives back to the run."""
        return f"{self.directory}/environment.json"

    @property
    def private_environment(self) -> str:
        """The file with the run's other variables, which is deleted when the run ends."""
        return f"{self.directory}/private-environment.json"

    def remove_private_environment(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(self.private_environment)

    @property
    def checkpoints(self) -> str:
        return f"{self.directory}/checkpoints"

    @property
    def unpacked_bundles(self) -> str:
        """Where bundles are unpacked. They hold absolute paths of the project."""
        return f"{self.directory}/bundles/copies"

    @property
    def from_original(self) -> str:
        """Where a copied run keeps the files that describe its original's attempts."""
        return f"{self.directory}/from-original"

    @property
    def spool(self) -> str:
        """The file that keeps a single command's piped input, so that a retry can read it again."""
        return f"{self.directory}/stdin"


def remove_tree(path: str) -> None:
    """Delete a directory, even if a job has made parts of it read-only. A link is removed and never followed.

    NFS keeps a deleted file for as long as it is open, and so its empty directories may be left.
    """
    from shutil import rmtree

    if os.path.islink(path) or os.path.isfile(path):
        os.unlink(path)
        return
    rmtree(path, ignore_errors=True)
    if os.path.lexists(path):
        os.chmod(path, 0o700)
        for parent, directories, _ in os.walk(path):
            for directory in (os.path.join(parent, name) for name in directories):
                if not os.path.islink(directory):
                    os.chmod(directory, 0o700)
        rmtree(path, ignore_errors=True)
        names = [name for _, _, files in os.walk(path) for name in files]
        if os.path.lexists(path) and not (names and all(map(is_deleted_on_nfs, names))):
            rmtree(path)  # This raises the reason.


def is_deleted_on_nfs(name: str) -> bool:
    """Return whether a name is one that NFS gives to a deleted file, until the last process has closed it."""
    return _DELETED_ON_NFS.fullmatch(name) is not None


def _hint(name: str) -> str:
    """Turn a name into a short, safe part of a file's name, which helps a person to recognise the file."""
    return _UNSAFE.sub("_", name)[:_MAX_HINT_LENGTH]
