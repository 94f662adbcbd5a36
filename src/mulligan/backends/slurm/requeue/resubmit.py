"""Submitting jobs again that Slurm has forgotten or will not requeue, as `mulligan sbatch` first submitted them."""

import os
from collections.abc import Mapping, Sequence

from mulligan.backends.slurm.commands import sbatch_as_before
from mulligan.backends.slurm.parsing import format_indices
from mulligan.backends.slurm.requeue.tasks import Task
from mulligan.sbatch.submissions import Request, Submission
from mulligan.sbatch.wrapper import wrapper_in, write_wrapper

_FACTS_OF_THE_ARRAY = tuple(
    f"SLURM_ARRAY_{name}" for name in ("JOB_ID", "TASK_COUNT", "TASK_MIN", "TASK_MAX", "TASK_STEP")
)
_WAITS = ("--wait", "-W")


def can_resubmit(task: Task, submission: Submission | None) -> bool:
    """Return whether a job's script and environment are both at hand. One that never started may lack its parents."""
    request = submission and submission.request()
    if not (submission and request and task.has_started and os.path.exists(submission.path("environment"))):
        return False
    return submission.option("export-file") is None


class Resubmission:
    """A Resubmission is one call of sbatch for some tasks of a submission.

    Its jobs start held. So if a crash leads to a second call, the first one's jobs never run.
    """

    def __init__(self, submission: Submission, tasks: Sequence[Task]) -> None:
        request = submission.request()
        assert request, "can_resubmit has been asked"
        script = submission.read("script") or b""
        in_job = submission.environment()
        indices = [task.index for task in tasks if task.index is not None]
        exports = {name: in_job[name] for name in _FACTS_OF_THE_ARRAY if name in in_job and indices}
        self._path = write_wrapper(submission, f"again-{tasks[0].key}", request, script, exports)
        self.wrapper = wrapper_in(self._path)
        self._request = request
        self._environment = _submitted_environment(request, in_job)
        self._overrides = _overrides(submission, request, indices)

    def submit(self) -> None:
        request = self._request
        options = [option for option in request.options if option not in _WAITS]
        requeue = ["--requeue"] if request.may_requeue else []
        arguments = [*requeue, *options, *self._overrides, self._path, *request.arguments]
        sbatch_as_before(arguments, self._environment, request.directory, request.umask)


def _submitted_environment(request: Request, in_job: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that sbatch was first run with, as far as they reached the job."""
    values = ((name, in_job.get(name) if value is None else value) for name, value in request.variables.items())
    ignored = ("SBATCH_WAIT", "SLURM_RESTART_COUNT")
    token = {name: value for name, value in os.environ.items() if name == "SLURM_JWT"}
    return {name: value for name, value in values if value is not None and name not in ignored} | token


def _overrides(submission: Submission, request: Request, indices: Sequence[int]) -> list[str]:
    """Return the options that differ from the first call's. What the jobs waited for has been met, as they have run."""
    is_singleton = "singleton" in (submission.option("dep[a-z]*", "d") or "")
    overrides = ["--hold", "--begin=now", f"--dependency={'singleton' if is_singleton else ''}"]
    if indices:
        array = submission.option("arr[a-z]*", "a") or request.variables.get("SBATCH_ARRAY_INX") or ""
        _, percent, throttle = array.partition("%")
        overrides.append(f"--array={format_indices(indices)}{percent}{throttle}")
    return overrides
