"""What runs in an attempt: submitit's own code, with its signals and its files fitted to mulligan's retries."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from traceback import format_exception
from types import FrameType
from typing import Any, ClassVar

from submitit.core.job_environment import JobEnvironment
from submitit.core.utils import DelayedSubmission, JobPaths, UncompletedJobError, temporary_save_path
from submitit.slurm.slurm import SlurmJobEnvironment

from mulligan.model.exit_statuses import SIGNAL_EXIT_BASE

NOT_RESUMED = "Job not requeued because: checkpoint function returned None."

_RANKS = ("num_tasks", "num_nodes", "node", "global_rank", "local_rank")
_COPY_TIMEOUT = 2.0  # A process that the function left may hold its output open.


class MulliganJobEnvironment(SlurmJobEnvironment):
    """A MulliganJobEnvironment has an id that is the same in every attempt, since that names the job's files."""

    _env: ClassVar[dict[str, str]] = SlurmJobEnvironment._env | {
        "job_id": "SUBMITIT_JOB_ID",
        "array_job_id": "SUBMITIT_ARRAY_JOB_ID",
        "array_task_id": "SUBMITIT_ARRAY_TASK_ID",
        # Without srun, Slurm's ranks may be those of the submitting program. An unset variable gives the default.
        **({} if os.environ.get("SUBMITIT_SRUN") else dict.fromkeys(_RANKS, "SUBMITIT_UNSET")),
    }
    failure: BaseException | None = None  # A function that returns its exception, as Hydra's does, puts it here.

    def _handle_signals(self, paths: JobPaths, submission: DelayedSubmission) -> None:
        """Save a checkpoint and exit, when time is nearly up or the attempt is being stopped."""
        signals = self._usr_sig(), signal.SIGTERM
        pid = os.getpid()

        def save_and_exit(number: int, _frame: FrameType | None) -> None:
            if os.getpid() != pid:  # A forked worker has inherited the handler.
                os._exit(SIGNAL_EXIT_BASE + number)
            for each in signals:
                signal.signal(each, signal.SIG_IGN)
            if self.global_rank == 0:  # The others wait to be ended with it, since it may need them to save.
                _save_checkpoint(paths, submission, has_timed_out=number != signal.SIGTERM)
                raise SystemExit(SIGNAL_EXIT_BASE + number)

        if is_checkpointable(submission.function):
            for number in signals:
                signal.signal(number, save_and_exit)


def is_checkpointable(function: Any) -> bool:
    return any(callable(getattr(function, name, None)) for name in ("checkpoint", "__submitit_checkpoint__"))


def _save_checkpoint(paths: JobPaths, submission: DelayedSubmission, has_timed_out: bool) -> None:
    """Replace the call with the one that resumes it. That counts as progress for `max_num_timeout` timeouts."""
    resumed = submission._checkpoint_function()
    if resumed is None:
        raise UncompletedJobError(NOT_RESUMED)
    countdown = submission._timeout_countdown - (1 if has_timed_out else 0)
    resumed.set_timeout(submission._timeout_min, countdown)
    with temporary_save_path(paths.submitted_pickle) as path:
        resumed.dump(path)
    if countdown >= 0:
        Path(os.environ["MULLIGAN_CHECKPOINT"], "attempt").write_text(os.environ["MULLIGAN_ATTEMPT"])


@contextmanager
def _copying(descriptor: int, path: Path) -> Iterator[None]:
    """Append what is written to a descriptor to the file where submitit looks for it, as well as to mulligan's log."""
    original = os.dup(descriptor)
    command = ["sh", "-c", 'trap "" INT TERM USR1 USR2; exec tee -a -- "$0"', str(path)]
    tee = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=original)
    assert tee.stdin
    os.dup2(tee.stdin.fileno(), descriptor)
    tee.stdin.close()
    try:
        yield
    finally:
        os.dup2(original, descriptor)
        with suppress(subprocess.TimeoutExpired):
            tee.wait(_COPY_TIMEOUT)


def main() -> int:
    """Run the job whose folder, `stderr_to_stdout` and `teardown` are the arguments, and return the exit status."""
    from submitit.core.submission import process_job

    from mulligan.api.executor.worker import cause_line, change_environment

    folder, joins_streams, teardown = sys.argv[1:]
    if variables := os.environ.pop("SUBMITIT_VARIABLES", None):
        change_environment(json.loads(Path(variables).read_text()))
    os.environ["SUBMITIT_FOLDER"] = folder
    environment = JobEnvironment()
    paths = environment.paths
    paths.result_pickle.unlink(missing_ok=True)  # It is an earlier attempt's.
    with _copying(2, paths.stdout if joins_streams else paths.stderr), _copying(1, paths.stdout):
        try:
            process_job(folder)
            failure = MulliganJobEnvironment.failure
        except Exception as error:
            failure = error
        if teardown and environment.global_rank == 0:
            subprocess.run(["bash", "-c", teardown])
        if failure:
            trace = "".join(format_exception(failure))
            print(trace + cause_line(failure, trace), end="", file=sys.stderr)
    return 1 if failure else 0
