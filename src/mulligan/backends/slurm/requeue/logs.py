"""Keeping each attempt's output. The job writes to its own files, which its next run will usually truncate.

So an attempt's log is a link to the job's file, and is replaced by a copy if the attempt fails.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import BinaryIO
from zlib import crc32

from msgspec import Struct

from mulligan.backends.files import make_directory, read_logs, stdout_path_for
from mulligan.backends.slurm.explain import fill_pattern
from mulligan.backends.slurm.parsing import SlurmReport, parse_number
from mulligan.backends.slurm.requeue.tasks import Task
from mulligan.model.resources import KIB, MIB
from mulligan.private_files import replacing

_DIGESTED_BYTES = KIB
_INDEX = "failures"


class Output(Struct, frozen=True):
    """An Output is the part of a file that one run wrote."""

    path: str
    start: int | None = None  # None if nothing recorded it.
    end: int | None = None


class Outputs(Struct, frozen=True):
    """Outputs says where a run's standard error went, and its standard output if that is elsewhere."""

    stderr: Output
    stdout: Output | None

    @classmethod
    def of(cls, stderr: Output, stdout: Output) -> "Outputs":
        return cls(stderr, None if stdout.path == stderr.path else stdout)

    def paired_with(self, log: str) -> Iterator[tuple[Output, str]]:
        """Yield each output with the attempt's file for it."""
        yield self.stderr, log
        if self.stdout:
            yield self.stdout, stdout_path_for(log)


def outputs_in_record(record: Mapping[str, str]) -> Outputs:
    """Return the outputs that the wrapper recorded."""
    stderr, stdout = (
        Output(record.get(name, ""), *(parse_number(record.get(f"{name}_{end}", "")) for end in ("start", "end")))
        for name in ("stderr", "stdout")
    )
    return Outputs.of(stderr, stdout)


def outputs_in_details(report: SlurmReport, fields: Mapping[str, str]) -> Outputs:
    """Return the outputs that scontrol names. It leaves some of their patterns for the node to fill in."""
    user = fields.get("UserId", "").partition("(")[0]
    stderr, stdout = (
        Output(fill_pattern(fields.get(name, ""), report, fields.get("JobId", ""), user))
        for name in ("StdErr", "StdOut")
    )
    return Outputs.of(stderr, stdout)


def link_logs(outputs: Outputs, log: str, backend_directory: str) -> None:
    """Make an attempt's logs lead to the job's own files."""
    make_directory(os.path.dirname(log), backend_directory)
    for output, path in outputs.paired_with(log):
        if os.path.isabs(output.path) and not os.path.lexists(path):
            os.symlink(output.path, path)


def linked_outputs(log: str) -> Outputs | None:
    """Return the outputs that an attempt's logs lead to, for a job that Slurm has forgotten."""
    if not os.path.islink(log):
        return None
    stdout = stdout_path_for(log)
    return Outputs.of(Output(os.readlink(log)), Output(os.readlink(stdout if os.path.islink(stdout) else log)))


def save_logs(outputs: Outputs, task: Task, log: str, backend_directory: str, is_overwritten: bool) -> None:
    """Replace an attempt's logs by copies of what it wrote. They are empty if a later run has had the files since."""
    make_directory(os.path.dirname(log), backend_directory)
    for output, path in outputs.paired_with(log):
        with replacing(path) as copy:
            if os.path.isfile(output.path) and not is_overwritten:
                with suppress(FileNotFoundError, PermissionError), open(output.path, "rb") as source:
                    _copy(source, output, task, copy)


def index_log(log: str, job_id: str, started: float, backend_directory: str) -> None:
    """Let a saved log be found by its job's id and start, as `mulligan audit` must find it without the ledger."""
    folder = os.path.join(backend_directory, _INDEX, job_id)
    make_directory(folder, backend_directory)
    with suppress(FileExistsError):
        os.symlink(os.path.relpath(log, folder), os.path.join(folder, str(int(started))))


def indexed_logs(backend_directory: str, job_id: str) -> dict[int, str]:
    """Return the saved logs of a job's failed runs, by when each run started."""
    folder = os.path.join(backend_directory, _INDEX, job_id)
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return {int(name): os.path.realpath(os.path.join(folder, name)) for name in names}


def read_saved_logs(log: str) -> str:
    return read_logs(log, stdout_path_for(log))


def _copy(source: BinaryIO, output: Output, task: Task, copy: BinaryIO) -> None:
    """Copy one run's part of a file. A file that goes on from where it was last saved has been appended to."""
    size = os.fstat(source.fileno()).st_size
    start = output.start
    if start is None:
        saved_size, saved_digest = task.log_ends.get(output.path, (0, 0))
        start = saved_size if saved_size < size and _digest_before(source, saved_size) == saved_digest else 0
    task.log_ends[output.path] = size, _digest_before(source, size)
    source.seek(start)
    remaining = (size if output.end is None else output.end) - start
    while remaining > 0 and (chunk := source.read(min(remaining, MIB))):
        remaining -= copy.write(chunk)


def _digest_before(source: BinaryIO, position: int) -> int:
    count = min(position, _DIGESTED_BYTES)
    return crc32(os.pread(source.fileno(), count, position - count))
