"""The files that `wrapper.sh` reads, and those that it writes. All are in a batch's directory.

job.sh         the script that is submitted: the batch's settings, then leftovers.sh, then wrapper.sh
container.sh   for a job with an image, the script that pulls it and enters it
tasks.N        the command, paths and variables of each attempt
parents        the attempts that must have succeeded before any of these runs
INDEX.status   the wrapper's record of one attempt, with an event on each line
INDEX.out      Slurm's own messages about that attempt
INDEX.clean    the marker of a success, which dependants look for
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files
from shlex import join, quote

from msgspec import Struct

from mulligan import leftovers
from mulligan.backends import wrappers
from mulligan.backends.base import Launch
from mulligan.backends.files import make_directory, read_logs, stdout_path_for
from mulligan.backends.slurm.parsing import SlurmReport, is_oom_status, parse_number
from mulligan.backends.slurm.schema import SlurmSettings, parse_signal_option
from mulligan.containers import WARNING_SIGNAL
from mulligan.model.commands import strict_shell
from mulligan.model.resources import MIB

CONTAINER_SCRIPT = "container.sh"

_TASKS_PER_FILE = 25  # Each task has bash parse its whole file, so a large array's are split.
_STRICT_SHELL = (*strict_shell("/bin/bash"), "-c", "--")
_BASH_VARIABLES = ("UID", "EUID", "PPID", "GROUPS", "RANDOM", "SECONDS", "LINENO")  # `export` cannot set these.

# What each letter of sbatch's filename patterns stands for, as shell text.
_PATTERN_VALUES = {
    "j": "${SLURM_JOB_ID}",
    "J": "${SLURM_JOB_ID}",
    "A": "${m_array_job}",
    "a": "${m_array_task:-4294967294}",  # That is Slurm's own value for a job that is not an array.
    "N": "${SLURMD_NODENAME}",
    "u": "${SLURM_JOB_USER:-$USER}",
    "n": "0",
    "t": "0",
    "s": "batch",
}
_NUMERIC_PATTERN_LETTERS = "jJAant"
_MAX_PATTERN_WIDTH = 10


class WrapperRecord(Struct):
    """What one attempt left on the shared disk. It outlasts Slurm's memory of the job."""

    messages: str = ""  # Slurm's own, about this job.
    was_gated: bool = False  # It left without running, since a parent had not succeeded.
    job: str | None = None  # Slurm's id for the job, or for its whole array.
    started: float | None = None
    nodes: str | None = None
    memory: int | None = None  # What Slurm gave it.
    bad_workdir: str | None = None  # The working directory, if it could not be entered.
    container_stage: str | None = None  # With an image: no_engine, pulling, starting or entered.
    signal: str | None = None  # The name of a signal that the wrapper received.
    missing_outputs: list[str] = []
    reports: list[tuple[str, str]] = []  # Each is a kind and a text, as `wrappers.with_reports` takes them.
    was_preempted: bool = False
    had_oom_step: bool = False
    ended: float | None = None
    status: int | None = None  # The command's own exit status.
    restarts: int = 0  # Slurm's count when it started. A failed launch can come first.
    was_requeued: bool = False

    def shows_requeue(self, report: SlurmReport | None) -> bool:
        """Return whether Slurm has put the job back in its queue since the attempt started."""
        has_restarted = report is not None and report.restarts > self.restarts
        return bool(self.started) and (self.was_requeued or has_restarted)


def read_record(directory: str, index: int) -> WrapperRecord:
    """Read what the wrapper and Slurm have written so far about one member of a batch."""
    record = WrapperRecord(read_logs(f"{directory}/{index}.out"))
    with suppress(FileNotFoundError), open(f"{directory}/{index}.status", errors="replace") as lines:
        for line in lines:
            if line.endswith("\n"):  # Otherwise it is still being written.
                event, _, text = line.removesuffix("\n").partition(" ")
                with suppress(ValueError):
                    _apply_event(record, event, text)
    return record


def record_requeue(directory: str, index: int) -> None:
    """Add to an attempt's record that Slurm requeued it, for whichever controller sees its end."""
    with open(f"{directory}/{index}.status", "a") as file:
        file.write("requeued\n")


def _apply_event(record: WrapperRecord, event: str, text: str) -> None:
    """Add one line of a status file to the record."""
    match event, text.split():
        case "started", [at, mebibytes, restarts, *nodes]:
            record.restarts = int(restarts)
            record.memory = int(mebibytes) * MIB or None
            record.started = float(at)
            record.nodes = "".join(nodes) or None
        case "ended", [at, status]:
            record.status = int(status)
            record.ended = float(at)
        case "requeued", _:
            record.was_requeued = True
        case "gated", _:
            record.was_gated = True
        case "workdir", _:
            record.bad_workdir = text
        case "signal", _:
            record.signal = text
        case "missing", _:
            record.missing_outputs.append(text)
        case "report", [kind, *_]:
            record.reports.append((kind, text.removeprefix(f"{kind} ")))
        case "note" | "waiting" | "unfinished" | "cut_short", _:  # From the wrappers within this one.
            record.reports.append((event, text))
        case _:
            _apply_platform_event(record, event, text)


def _apply_platform_event(record: WrapperRecord, event: str, text: str) -> None:
    """Add what the wrapper found out of Slurm or Apptainer. "said" is what the log says of the job's steps."""
    match event, text.split():
        case "job", [job]:
            record.job = job
        case "container", [stage]:
            record.container_stage = stage
        case "said", _:
            record.had_oom_step |= bool(re.search("oom.kill|exceeded memory limit", text))
        case "slurm", [*_, answer]:
            derived_status, _, preempted_at = answer.partition("|")
            record.had_oom_step |= is_oom_status(derived_status)
            record.was_preempted = bool(parse_number(preempted_at))


def write_script(
    directory: str,
    launches: Mapping[int, Launch],
    settings: SlurmSettings,
    parents: Sequence[str],
    corresponding_batch: str | None,
    array_id: str | None = None,
) -> str:
    """Write all that the wrapper reads for a batch, and return the path of the script to submit.

    `launches` are by index. Each of `parents` is `BATCH/INDEX`. If there is a `corresponding_batch`, each launch also
    waits for the member of that batch which has its own index. `array_id` is the id to show as that of their array, if
    not the batch's own.
    """
    _write_task_files(directory, launches, settings)
    for log_folder in {os.path.dirname(launch.handle.log) for launch in launches.values()}:
        make_directory(log_folder, os.path.dirname(directory))
    _write_lines(f"{directory}/parents", parents)
    first = next(iter(launches.values()))  # They all come from one job spec, and have the same resources.
    if any(map(_runs_in_image, launches.values())):
        _write_lines(f"{directory}/{CONTAINER_SCRIPT}", [_container_source()])
    header = assignments(
        batch=directory,
        project=first.directory or first.workdir,
        has_time_limit=bool(first.handle.resources.time),
        report_variable=leftovers.REPORT_VARIABLE,
        ends_at_once=ends_as_under_sbatch(first),
        tasks_per_file=str(_TASKS_PER_FILE),
        has_parents=bool(parents or corresponding_batch),
        corresponding_batch=corresponding_batch or "",
        array_job=array_id or "",
        is_awaited=any(launch.is_awaited for launch in launches.values()),
        name=settings.options.get("job-name") or "",
        warning=parse_signal_option(settings.options.get("signal")).for_script or "",
        container_warning=WARNING_SIGNAL,
        appends=settings.options.get("open-mode") == "append",
    )
    setup = ["m_define_module", *settings.setup] if settings.setup else []
    functions = [_shell_function("m_setup", [f"eval {quote(line)}" for line in setup]), _mirror_function(settings)]
    script = f"{directory}/job.sh"
    _write_lines(script, ["#!/bin/bash", header, *functions, wrappers.library("leftovers.sh"), _wrapper_source()])
    return script


def separate_stdout_path(launch: Launch, settings: SlurmSettings) -> str | None:
    """Return where standard output goes if not to the log, as when --error and --output name different files."""
    error_file = settings.options.get("error")
    if launch.handle.stdout or not error_file or error_file == settings.options.get("output"):
        return launch.handle.stdout
    return stdout_path_for(launch.handle.log)


def ends_as_under_sbatch(launch: Launch) -> bool:
    """Return whether an attempt ends with its command, without waiting for what that leaves running.

    Slurm kills what an sbatch script leaves, so its author expects that. But declared outputs must be whole.
    """
    script = launch.written and launch.written.script
    if not script or launch.outputs:
        return False
    with suppress(OSError), open(script, "rb") as lines:
        return script.endswith((".sbatch", ".slurm")) or any(line.startswith(b"#SBATCH") for line in lines)
    return False


def is_exportable(name: str) -> bool:
    """Return whether a shell's `export` can set a variable of this name."""
    return name.isascii() and name.isidentifier() and name not in _BASH_VARIABLES


def with_unexportable_variables(command: tuple[str, ...], env: Mapping[str, str]) -> tuple[str, ...]:
    """Return a command that first sets those of the variables that bash keeps for itself."""
    unexportable = [f"{name}={env[name]}" for name in _BASH_VARIABLES if name in env]
    return ("env", *unexportable, *command) if unexportable else command


def _runs_in_image(launch: Launch) -> bool:
    return bool(launch.image) and not launch.handle.pool.ignores_images


def _write_task_files(directory: str, launches: Mapping[int, Launch], settings: SlurmSettings) -> None:
    """Write the files from which each task of an array picks its own settings, with a `case` on its index."""
    branches_by_file = defaultdict(list)
    for index, launch in launches.items():
        branches_by_file[index // _TASKS_PER_FILE].append(f"{index})\n{_task_settings(launch, settings)}\n;;")
    for number, branches in branches_by_file.items():
        _write_lines(f"{directory}/tasks.{number}", ["case $m_index in", *branches, "esac"])


def _task_settings(launch: Launch, settings: SlurmSettings) -> str:
    """Return the shell text that sets one attempt's paths, variables and command."""
    command = (*_STRICT_SHELL, launch.command) if isinstance(launch.command, str) else launch.command
    variables = join(f"{name}={value}" for name, value in launch.env.items() if name not in _BASH_VARIABLES)
    command = with_unexportable_variables(command, launch.env)
    if "SLURM_ARRAY_TASK_ID" in launch.env:  # A task of the user's own array, whose retries are in other jobs.
        variables += ' "SLURM_ARRAY_JOB_ID=$m_array_job"'
    paths = assignments(
        log=launch.handle.log,
        stdout=separate_stdout_path(launch, settings) or launch.handle.log,
        stdin=launch.stdin_file or settings.options.get("input") or os.devnull,
        workdir=launch.workdir,
        directory=launch.directory or launch.workdir,
        checkpoint=launch.checkpoint or "",
        has_image=_runs_in_image(launch),
        array_task=launch.env.get("SLURM_ARRAY_TASK_ID", ""),
    )
    return f"{paths}\nm_outputs=({join(launch.outputs)})\nm_variables=({variables})\nm_command=({join(command)})"


def _mirror_function(settings: SlurmSettings) -> str:
    """Return the shell function that starts copying the attempt's logs to the files that --error and --output name."""
    options = settings.options
    sources = {options.get("error"): "$m_log", options.get("output"): "$m_stdout"}  # One file gets one copy.
    job_name = options.get("job-name") or ""
    lines = [
        f'm_mirror "{source}" {_expand_pattern(pattern, job_name)}' for pattern, source in sources.items() if pattern
    ]
    return _shell_function("m_start_mirrors", lines)


def _expand_pattern(pattern: str, job_name: str) -> str:
    """Return a shell word that expands as sbatch would expand a filename pattern, such as `out-%j.txt`."""
    if "\\" in pattern:  # To sbatch, a backslash turns off every replacement.
        return quote(pattern.replace("\\", ""))
    parts = []
    for width, letter, text in re.findall(r"%(\d{0,2})([%xjJAaNunts])|([^%]+|%)", pattern):
        if letter == "x":
            parts.append(quote(job_name))
        elif letter not in _PATTERN_VALUES:
            parts.append(quote(text or "%"))
        elif width and letter in _NUMERIC_PATTERN_LETTERS:
            parts.append(f'"$(printf %0{min(int(width), _MAX_PATTERN_WIDTH)}d "{_PATTERN_VALUES[letter]}")"')
        else:
            parts.append(f'"{_PATTERN_VALUES[letter]}"')
    return "".join(parts)


def assignments(**values: str | bool) -> str:
    """Return a line that sets the wrapper's `m_` variables."""
    return " ".join(f"m_{name}={quote(_shell_value(value))}" for name, value in values.items())


def _shell_value(value: str | bool) -> str:
    """Return a value as text. To the wrapper, empty text is false."""
    if isinstance(value, bool):
        return "1" if value else ""
    return value


def _shell_function(name: str, lines: Iterable[str]) -> str:
    return "\n".join([f"{name}() {{", *lines, ":", "}"])


def _write_lines(path: str, lines: Iterable[str]) -> None:
    with open(path, "wb") as file:
        file.writelines(os.fsencode(f"{line}\n") for line in lines)


@cache
def _wrapper_source() -> str:
    return files(__package__).joinpath("wrapper.sh").read_text()


@cache
def _container_source() -> str:
    """Return `container.sh`, after the shell code that it passes into the container."""
    inner_wrapper = wrappers.shell_source("mulligan.containers", "wrapper.sh")
    inner_code = assignments(library=wrappers.library("leftovers.sh"), wrapper=inner_wrapper)
    return f"{inner_code}\n{files(__package__).joinpath(CONTAINER_SCRIPT).read_text()}"
