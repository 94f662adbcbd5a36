"""Passing a single command's output on.

A pipe or a file gets only the last attempt's standard output, so that is held back until the job ends. But a command
such as `yes` never ends, and its reader leaves only when it has been given something. So a pipe is given output that
has grown very large at once. A retry must then begin with the same bytes, which are not sent again.
"""

import os
import select
import signal
import stat
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from mulligan.backends.files import stdout_path_for
from mulligan.cli import terminal
from mulligan.cli.foreground import RunOptions
from mulligan.cli.terminal import STDERR, STDOUT, Tail, raw_writer
from mulligan.engine.controller import Mode
from mulligan.engine.graph import JobNode
from mulligan.engine.observer import Observer
from mulligan.ledger.documents import describe_last_growth
from mulligan.ledger.records import AttemptRecord, JobRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.exit_statuses import SIGNAL_EXIT_BASE
from mulligan.model.states import ENDED, JobState

_MAX_HELD_BACK_BYTES = 128 * 1024 * 1024
_LOST_OUTPUT_STATUS = 1
_CLOSED_PIPE_STATUS = SIGNAL_EXIT_BASE + signal.SIGPIPE
_NOT_KEPT_NOTE = "mulligan: this command's output was passed on, and is not kept.\n"


class _Checksum:
    """The length and checksum of the bytes seen so far."""

    def __init__(self) -> None:
        self.length = 0
        self.value = 0

    def add(self, data: bytes) -> None:
        self.length += len(data)
        self.value = zlib.crc32(data, self.value)


class OutputRelay(Observer):
    """An OutputRelay copies a single command's output from its attempts' logs to mulligan's own streams."""

    def __init__(self, store: RunStore, options: RunOptions) -> None:
        self._layout = store.layout
        self._is_quiet = options.quiet
        self._output_fd = STDERR if options.as_json else STDOUT
        self._is_streaming = options.stream or os.isatty(self._output_fd)
        self._may_send_early = options.mode is Mode.UNTIL_DONE and _is_pipe(self._output_fd)
        self._sent = _Checksum()  # Of what the reader has been given, by any attempt.
        self._has_lost_errors = False

        # These describe the present attempt.
        self._attempt_key: str | None = None
        self._output_path = ""
        self._output: Tail | None = None
        self._errors: Tail | None = None
        self._read = _Checksum()

        self.on_closed_pipe: Callable[[], object] = lambda: None
        self.failure_status: int | None = None  # The status to exit with, if output was lost.

    def on_attempt_started(self, job: JobRecord, attempt: AttemptRecord) -> None:
        if attempt.key == self._attempt_key:
            return
        log = self._layout.log(job, attempt)
        self._attempt_key = attempt.key
        self._output_path = stdout_path_for(log)
        self._output = Tail(self._output_path, self._write_output if self._is_streaming else self._write_unsent_output)
        self._errors = Tail(log, self._write_errors)
        self._read = _Checksum()

    def on_attempt_grown(self, job: JobRecord, attempt: AttemptRecord) -> None:
        self.say_unless_quiet(f"attempt {attempt.number} {describe_last_growth(attempt)}")

    def on_attempt_ended(self, job: JobRecord, attempt: AttemptRecord) -> None:
        self.finish(job, attempt)
        if attempt.cause and not attempt.stop:
            self.say_unless_quiet(f"attempt {attempt.number} failed ({attempt.cause}): {attempt.evidence}")
            self.say_unless_quiet(f"-> {attempt.decision}")

    def on_tick(self, counts: Counter[JobState], live: Collection[JobNode]) -> None:
        self._drain_live_streams()
        if self._output and live and self._may_send_early and self._must_send_early():
            self._output.drain()

    def on_message(self, message: str) -> None:
        self.say(message)

    def on_information(self, message: str) -> None:
        self.say_unless_quiet(message)

    def say(self, message: str) -> None:
        terminal.say(f"mulligan: {message}")

    def say_unless_quiet(self, message: str) -> None:
        if not self._is_quiet:
            self.say(message)

    def finish(self, job: JobRecord, attempt: AttemptRecord) -> None:
        """Pass on the rest of an attempt's output. Nothing is passed on twice, however often this is called."""
        self.on_attempt_started(job, attempt)
        self._drain_live_streams()
        if job.state in ENDED and self._output:
            self._output.drain()
            if self._read.length < self._sent.length:
                self._report_mismatch()

    def discard_output(self, job: JobRecord, attempts: Sequence[AttemptRecord]) -> None:
        """Delete the copies of output that has been delivered, or that its reader did not want."""
        is_delivered = job.state is JobState.SUCCEEDED and not self.failure_status
        is_unwanted = job.state in ENDED and self.failure_status == _CLOSED_PIPE_STATUS
        if not (is_delivered or is_unwanted):
            return
        for attempt in attempts:
            for copy in stdout_path_for(self._layout.log(job, attempt)), self._layout.log_end(job, attempt):
                with suppress(OSError):
                    os.unlink(copy)
        if is_delivered and attempts and not self._has_lost_errors:
            # The log is emptied and not deleted, since it is also the claim that stops the attempt starting twice.
            with suppress(OSError), open(self._layout.log(job, attempts[-1]), "r+") as log:
                log.truncate()
                log.write(_NOT_KEPT_NOTE)

    def _drain_live_streams(self) -> None:
        """Pass on what is new in standard error, and in standard output unless that is held back."""
        if self._output and self._is_streaming:
            self._output.drain()
        if self._errors:
            self._errors.drain()

    def _must_send_early(self) -> bool:
        """Return whether the output is too large to hold back, or nobody is left to read it."""
        try:
            size = os.path.getsize(self._output_path)
            disk = os.statvfs(self._output_path)
        except OSError:
            return False
        free_bytes = disk.f_bavail * disk.f_frsize
        return size > min(_MAX_HELD_BACK_BYTES, free_bytes) or _has_no_reader(self._output_fd)

    def _write_unsent_output(self, data: bytes) -> None:
        """Write output, but skip the part that an earlier attempt has sent, and check that it is the same."""
        repeated = data[: self._sent.length - self._read.length]
        self._read.add(repeated)
        if self._read.length < self._sent.length:
            return
        if self._read.value != self._sent.value:
            self._report_mismatch()
        unsent = data[len(repeated) :]
        self._read.add(unsent)
        self._sent.length = self._read.length
        self._sent.value = self._read.value
        self._write_output(unsent)

    def _report_mismatch(self) -> None:
        """Fail, since the retry's output does not begin with what the pipe has already been given."""
        if not self.failure_status:
            self.failure_status = _LOST_OUTPUT_STATUS
            self.say(
                "the pipe was given part of a failed attempt's output, which was too large to hold back, and the "
                "retry's output differs. Discard what the pipe got. `mulligan logs` has the retry's."
            )

    def _write_output(self, data: bytes) -> None:
        """Write to the reader. After a failure, set `failure_status` and write no more."""
        if self.failure_status:
            return
        try:
            raw_writer(self._output_fd)(data)
        except BrokenPipeError:
            self.failure_status = _CLOSED_PIPE_STATUS
            self.on_closed_pipe()
        except OSError as error:
            self.failure_status = _LOST_OUTPUT_STATUS
            self.say(f"cannot write the output: {error.strerror}. `mulligan logs` has all of it.")

    def _write_errors(self, data: bytes) -> None:
        try:
            raw_writer(STDERR)(data)
        except OSError:
            self._has_lost_errors = True


def _is_pipe(fd: int) -> bool:
    mode = os.fstat(fd).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def _has_no_reader(fd: int) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLERR | select.POLLHUP)
    return bool(poll.poll(0))
