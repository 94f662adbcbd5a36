"""Adding the files that a job logs to, which its backend never sees, to the evidence about a failure.

Only what the attempt itself wrote may count, or an earlier error would be diagnosed again. So where a file may be
appended to, its end is noted when the attempt is launched.
"""

import glob
import json
import os
import re
from collections import Counter
from contextlib import suppress
from functools import cached_property
from zlib import crc32

from msgspec.structs import replace

from mulligan.backends.files import make_directory, read_tail
from mulligan.backends.registry import shares_a_disk
from mulligan.engine.graph import JobNode
from mulligan.engine.launch_builder import attempt_values
from mulligan.engine.results.files import changed_at
from mulligan.engine.state import LiveRun
from mulligan.ledger.records import AttemptRecord
from mulligan.model.commands import error_files, fill, is_shell_script, shell_text_in
from mulligan.model.evidence import LOG_END_BYTES, Evidence
from mulligan.model.jobs import Job, Script

_FILE_TIME_LAG = 0.01  # A file's time comes from a clock that is a few milliseconds behind.
_CHECKED_BYTES = 256  # So many of a file's last bytes show whether it has since been appended to, or written anew.
_MAX_FILES = 20
_APPENDED_FILE = r""">>\s*["']?([^\s"';&|)]+)"""

# A file's size, and a checksum of its last bytes.
_End = tuple[int, int]


class LogFiles:
    """LogFiles finds a job's `logs`, and the files to which its command redirects standard error, and reads them."""

    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self._scripts: dict[Script, str] = {}

    def on_launch(self, node: JobNode, attempt: AttemptRecord) -> None:
        """Note where the files that an attempt may append to now end. That is saved, for any later controller."""
        job = node.job
        if not (job.spec.logs or ">>" in self._shell_text(job)):
            return
        with suppress(OSError):
            if ends := {path: _end_at(path, os.path.getsize(path)) for path in self._existing_files(node, attempt)}:
                path = self._ends_path(node, attempt)
                folder = os.path.dirname(path)
                make_directory(folder, os.path.dirname(folder))
                with open(path, "w") as file:
                    json.dump(ends, file)

    def added_to(self, evidence: Evidence, node: JobNode, attempt: AttemptRecord) -> Evidence:
        """Return the evidence with the ends of what the attempt wrote to its files, oldest first, before its log."""
        job = node.planned
        if not (job and attempt.started and (job.spec.logs or ">" in self._shell_text(job))):
            return evidence
        ends = {}
        with suppress(OSError, ValueError), open(self._ends_path(node, attempt)) as file:
            ends = json.load(file)
        written = sorted((changed_at(path), path) for path in self._existing_files(node, attempt))
        recent = [path for time, path in written if time >= attempt.created - _FILE_TIME_LAG]
        texts = [_read_since(path, ends.get(path)) for path in recent[-_MAX_FILES:]]
        if not any(texts):
            return evidence
        log = "".join(f"{text.rstrip()}\n" for text in texts if text) + evidence.log
        return replace(evidence, log=log if len(log) <= LOG_END_BYTES else log[-LOG_END_BYTES:].partition("\n")[2])

    def _ends_path(self, node: JobNode, attempt: AttemptRecord) -> str:
        return f"{self._run.store.layout.log(node.record, attempt)}.ends"

    def _existing_files(self, node: JobNode, attempt: AttemptRecord) -> set[str]:
        if not shares_a_disk(attempt.backend):
            return set()
        values = attempt_values(self._run, node, attempt)
        paths = [*self._declared_files(node.job, values), *self._redirected_files(node.job, values)]
        return {os.path.normpath(path) for path in paths if os.path.isfile(path)}

    def _declared_files(self, job: Job, values: dict[str, str]) -> list[str]:
        """Return the paths that `logs` gives. Each of those is a file, a directory or a glob."""
        directory = self._run.plan.directory
        paths = []
        for written in job.spec.logs:
            path = os.path.join(directory, os.path.expanduser(fill(written, values)))
            pattern = os.path.expanduser(fill(written, {name: glob.escape(value) for name, value in values.items()}))
            if os.path.isdir(path):
                pattern = f"{glob.escape(path)}/**"
            matches = glob.iglob(pattern, root_dir=directory, recursive=True)
            paths += [path, *(os.path.join(directory, match) for match in matches)]
        return paths

    def _redirected_files(self, job: Job, values: dict[str, str]) -> list[str]:
        """Return where the command sends standard error, but no file that may hold another job's error too."""
        spec = job.spec
        text = self._shell_text(job)
        workdir = fill(spec.workdir, values)
        start = os.path.join(self._run.plan.directory, os.path.expanduser(workdir))
        common = {**os.environ, **spec.params, "PWD": start, "SLURM_SUBMIT_DIR": self._run.plan.directory}
        common |= {name: fill(value, spec.params) for name, value in spec.env.items()}
        own = {name.replace(".", "_").upper() if "." in name else name: value for name, value in values.items()}
        own |= {name: fill(value, values) for name, value in spec.env.items()}
        is_template = isinstance(spec.command, tuple)
        files = set(error_files(fill(text, values) if is_template else text, common | own))
        if job.table and workdir == fill(spec.workdir, spec.params):
            files -= set(error_files(fill(text, spec.params) if is_template else text, common))
        if ">>" in text:
            files -= self._files_that_jobs_share
        return [os.path.join(start, os.path.expanduser(file)) for file in files]

    @cached_property
    def _files_that_jobs_share(self) -> set[str]:
        """The files that the commands of several jobs append to, as they are written there."""
        one_of_each = {job.spec.name: job for job in self._run.plan.jobs}.values()
        counts = Counter(file for job in one_of_each for file in set(re.findall(_APPENDED_FILE, self._shell_text(job))))
        return {file for file, count in counts.items() if count > 1}

    def _shell_text(self, job: Job) -> str:
        """Return the text that a shell runs for a job, or "" if there is none."""
        command = job.spec.command
        if not isinstance(command, Script):
            return command if isinstance(command, str) else shell_text_in(command)
        if command not in self._scripts:
            text = ""
            path = os.path.join(self._run.plan.directory, os.path.expanduser(command.path))
            with suppress(OSError), open(path, errors="replace") as file:
                text = file.read()
            is_shell = is_shell_script(command.path) or re.match(r"#!.*sh\b", text)
            self._scripts[command] = text if is_shell else ""
        return self._scripts[command]


def _end_at(path: str, size: int) -> _End:
    with open(path, "rb") as file:
        start = file.seek(max(0, size - _CHECKED_BYTES))
        return size, crc32(file.read(size - start))


def _read_since(path: str, earlier: _End | None) -> str:
    """Return the end of a file, without what it had at the launch if that is still there with more after it."""
    with suppress(OSError), open(path, "rb") as file:
        if earlier and os.path.getsize(path) > earlier[0] and _end_at(path, earlier[0]) == tuple(earlier):
            file.seek(earlier[0])
        return read_tail(file)
    return ""
