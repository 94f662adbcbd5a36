"""Running Slurm's commands: with a time limit, unaffected by the user's display settings, and shown under `-v`."""

import os
import shlex
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from mulligan import debug
from mulligan.sbatch.real import find_sbatch

_COMMAND_TIMEOUT = 60.0
_STDERR_CHECK_INTERVAL = 0.25

# Variables with these prefixes change what a command lists, or how.
_DISPLAY_PREFIXES = ("SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_", "SCONTROL_")
_PLAIN_OUTPUT = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0", "LC_ALL": "C"}
_BREAKS_A_SUBMIT = ("SBATCH_ARRAY_INX", "SBATCH_WAIT", "SBATCH_REQUEUE", "SBATCH_CLUSTERS", "MULLIGAN_KEY")
_DESCRIBES_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_MPI_TYPE")


class SlurmCommandError(Exception):
    """One of Slurm's commands failed. The message is what it printed on standard error, and is never empty."""

    @property
    def last_line(self) -> str:
        """Slurm's own conclusion. The lines before it can be a site's words."""
        return str(self).splitlines()[-1]


def run_command(*argv: str, timeout: float = _COMMAND_TIMEOUT, **variables: str) -> str:
    """Run a Slurm command other than sbatch, and return its output in the plain form that `parsing` reads."""
    env = {name: value for name, value in _environment().items() if not name.startswith(_DISPLAY_PREFIXES)}
    return _run_and_check(argv, env | _PLAIN_OUTPUT | variables, timeout)


def sacct(*arguments: str, timeout: float = _COMMAND_TIMEOUT, **variables: str) -> str:
    """Run sacct on the cluster that the other commands use. It is the only one that ignores SLURM_CLUSTERS."""
    clusters = os.environ.get("SLURM_CLUSTERS")
    options = [f"--clusters={clusters}"] if clusters else []
    return run_command("sacct", *options, *arguments, timeout=timeout, **variables)


def sbatch(*arguments: str) -> str:
    """Run sbatch and return its output. The job inherits sbatch's environment, so display settings are left alone."""
    return _run_and_check(("sbatch", *arguments), _environment(), _COMMAND_TIMEOUT)


def sbatch_as_before(arguments: Sequence[str], env: Mapping[str, str], directory: str, umask: int) -> None:
    """Run sbatch with the surroundings of an earlier call. Its arguments may hold secrets, so they are not logged."""
    program = find_sbatch() or "sbatch"
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(
            ["sbatch", *arguments],  # As the first call was, so that accounting shows the same command.
            executable=program,
            stdout=pipe,
            stderr=pipe,
            env=env,
            cwd=directory,
            umask=umask,
            start_new_session=True,
        )
    except OSError as error:
        raise SlurmCommandError(f"{error.filename}: {error.strerror}") from None
    with process:
        _, stderr = _wait(process, "sbatch", _COMMAND_TIMEOUT)
    _check_status("sbatch", process.returncode, stderr.decode(errors="replace").strip())


def _environment() -> dict[str, str]:
    """Return this process's variables, without those that would break a submit or leak from an enclosing Slurm job."""
    outer_job_prefixes = ("SLURM_", "SLURMD_", "SRUN_") if "SLURM_JOB_ID" in os.environ else ("SLURM_ARRAY_",)
    return {
        name: value
        for name, value in os.environ.items()
        if name in _DESCRIBES_THE_CLUSTER or not (name.startswith(outer_job_prefixes) or name in _BREAKS_A_SUBMIT)
    }


def _run_and_check(argv: tuple[str, ...], env: dict[str, str], timeout: float) -> str:
    """Run a command, log it and its answer, and return its output. Any failure is a SlurmCommandError."""
    program = argv[0]
    debug.log("slurm", shlex.join(argv))
    try:
        with _start(argv, env) as process:
            stdout, stderr = _wait(process, program, timeout)
    except SlurmCommandError as error:
        debug.log("slurm", f"{program} did not finish:", str(error))
        raise
    output = os.fsdecode(stdout)
    message = stderr.decode(errors="replace").strip()
    debug.log("slurm", f"{program} ended with status {process.returncode}", {"stderr": message, "stdout": output})
    _check_status(program, process.returncode, message)
    return output


def _check_status(program: str, status: int, message: str) -> None:
    if status < 0 or (status and not message):
        raise SlurmCommandError(f"{program} ended with status {status}")
    if status:
        raise SlurmCommandError(message)


def _start(argv: tuple[str, ...], env: dict[str, str]) -> subprocess.Popen[bytes]:
    """Start a command in a session of its own, so that Ctrl-C cannot cut a submit short."""
    pipe = subprocess.PIPE
    program = find_sbatch() if argv[0] == "sbatch" else argv[0]  # mulligan may be on the PATH under that name.
    try:
        if program is None:
            raise FileNotFoundError
        return subprocess.Popen(
            argv,
            executable=program,
            stdin=subprocess.DEVNULL,
            stdout=pipe,
            stderr=pipe,
            env=env,
            start_new_session=True,
        )
    except FileNotFoundError:
        raise SlurmCommandError(f"{argv[0]} is not on PATH") from None
    except OSError as error:
        raise SlurmCommandError(f"{argv[0]}: {error.strerror}") from None


def _wait(process: subprocess.Popen[bytes], program: str, timeout: float) -> tuple[bytes, bytes]:
    """Return a command's standard output and error, or kill it if it times out or starts to retry by itself.

    When the cluster's queue is full, sbatch would sleep and retry for two minutes, and hold up every poll.
    """
    deadline = time.monotonic() + timeout
    problem = None
    while not problem:
        try:
            return process.communicate(timeout=_STDERR_CHECK_INTERVAL)
        except subprocess.TimeoutExpired as unfinished:
            stderr_so_far = unfinished.stderr or b""
            if b"sleeping and retrying" in stderr_so_far:
                problem = stderr_so_far.decode(errors="replace").strip()
            elif time.monotonic() > deadline:
                problem = f"{program} timed out after {timeout:g}s"
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    raise SlurmCommandError(problem)
