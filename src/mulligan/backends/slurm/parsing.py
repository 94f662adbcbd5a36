"""Reading what squeue and sacct say of jobs, and Slurm's notation for lists and amounts.

Their plain text is used, since it is the one format that every release has. An amount that cannot be read, such as
`N/A` or `Partition_Limit`, is None.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby, product

from msgspec import Struct
from msgspec.structs import replace

from mulligan.backends.slurm.commands import run_command, sacct
from mulligan.model.exit_statuses import SIGNAL_EXIT_BASE
from mulligan.model.resources import DAY, HOUR, KIB, MINUTE

# A job in any other state, even one that is not yet invented, may still run.
FINAL_STATES = frozenset(
    {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL", "DEADLINE"}
)
# Both end with the name and the job's paths, since nothing escapes a separator or a line break in those.
_SQUEUE_FIELDS = (
    *("ArrayJobID", "ArrayTaskID", "State", "NodeList", "StartTime", "EndTime", "TimeLimit", "PreemptTime"),
    *("DerivedEC", "exit_code", "RestartCnt", "Partition", "QOS", "Reason", "Name"),
)
_SQUEUE_PATHS = ("WorkDir", "Command")
_SACCT_FIELDS = ("JobID", "State", "ExitCode", "MaxRSS", "NodeList", "Start", "End", "Timelimit", "UID", "JobName")
_SACCT_PATHS = ("WorkDir",)
_SACCT_JOB_ID = re.compile(r"(?P<job>\d+(?:\+\d+)?)(?:_(?P<tasks>\d+|\[.*\]))?(?:\.(?P<step>.+))?")
_SACCT_TIMEOUT = 20.0
_CLUSTER_HEADING = re.compile(r"(?m)^CLUSTER: \S+\n")

_OOM_STATUSES = ("253", "0:125")  # One status, as a raw number and as CODE:SIGNAL.
_MAX_SIGNAL = 31


class SlurmReport(Struct, gc=False):
    """What Slurm says about one job, or about one task of an array."""

    job: str  # For a task, the id of the whole array.
    index: int | None
    name: str
    state: str
    nodes: str | None = None
    started: int | None = None
    ended: int | None = None
    time_limit: int | None = None
    exit_code: int | None = None
    signal: int | None = None
    out_of_memory: str | None = None  # Which step or job ran out, in words for a message.
    paths: str = ""  # Its working directory and, from squeue, a "|" and the path of its script.
    # Only squeue knows these.
    reason: str | None = None
    was_preempted: bool = False
    restarts: int = 0
    has_alternatives: bool = False  # It may use any of several partitions, or of several QOS.
    # Only sacct knows these.
    is_from_sacct: bool = False
    owner: int | None = None
    cancelled_by: int | None = None
    peak_memory: int | None = None
    has_signalled_step: bool = False

    @property
    def id(self) -> str:
        """The id that Slurm's commands take, such as 4411 or 4411_7."""
        return self.job if self.index is None else f"{self.job}_{self.index}"

    @property
    def is_final(self) -> bool:
        return self.state in FINAL_STATES


def ask_squeue(*filters: str) -> list[SlurmReport]:
    """Return squeue's reports, with one for each task of an array. They include jobs that have recently ended."""
    return list(parse_squeue(_run_squeue(_SQUEUE_FIELDS, filters)))


def ask_squeue_for_more(fields: tuple[str, ...], *filters: str) -> Iterator[tuple[SlurmReport, dict[str, str]]]:
    """Yield squeue's reports, each with its cells by field. The first of the further `fields` must be a number."""
    all_fields = fields + _SQUEUE_FIELDS
    return ((_report_from_squeue_row(row), row) for row in _split_rows(_run_squeue(all_fields, filters), all_fields))


def _run_squeue(fields: tuple[str, ...], filters: Iterable[str]) -> str:
    columns = ":|,".join(fields + _SQUEUE_PATHS) + ":"
    return run_command("squeue", "--noheader", "--all", "--array", "--states=all", *filters, "-O", columns)


def ask_sacct(job_ids: Iterable[str]) -> list[SlurmReport]:
    """Return accounting's reports on these jobs."""
    selection = [f"--format={','.join(_SACCT_FIELDS + _SACCT_PATHS)}", f"--jobs={','.join(job_ids)}"]
    output = sacct("--duplicates", "--noheader", "--parsable2", *selection, timeout=_SACCT_TIMEOUT)
    return parse_sacct(output)


def combine_reports(from_squeue: SlurmReport | None, from_sacct: SlurmReport | None) -> SlurmReport | None:
    """Return one report with the best of both.

    sacct's is the base, but it drops the top bit of an exit status, and knows nothing of a grace time.
    """
    if not (from_squeue and from_sacct):
        return from_squeue or from_sacct
    return replace(
        from_sacct,
        exit_code=from_squeue.exit_code,
        signal=from_squeue.signal,
        reason=from_squeue.reason,
        was_preempted=from_squeue.was_preempted,
        restarts=from_squeue.restarts,
        out_of_memory=from_sacct.out_of_memory or from_squeue.out_of_memory,
    )


def is_oom_status(derived_status: str) -> bool:
    """Return whether squeue's DerivedEC says that one of a job's steps ran out of memory."""
    return derived_status in _OOM_STATUSES


def parse_squeue(text: str) -> Iterator[SlurmReport]:
    """Yield a report for each line that `ask_squeue` has squeue print."""
    return map(_report_from_squeue_row, _split_rows(text, _SQUEUE_FIELDS))


def _report_from_squeue_row(row: dict[str, str]) -> SlurmReport:
    exit_code, signal = parse_exit_status(row["exit_code"])
    report = SlurmReport(
        job=row["ArrayJobID"],
        index=parse_number(row["ArrayTaskID"]),
        name=row["Name"],
        paths=row["paths"],
        state=row["State"],
        nodes=parse_node_list(row["NodeList"]),
        started=parse_number(row["StartTime"]),
        ended=parse_number(row["EndTime"]),
        time_limit=parse_seconds(row["TimeLimit"]),
        exit_code=exit_code,
        signal=signal,
        reason=None if row["Reason"] == "None" else row["Reason"],
        was_preempted=bool(parse_number(row["PreemptTime"])),
        restarts=parse_number(row["RestartCnt"]) or 0,
        has_alternatives="," in row["Partition"] or "," in row["QOS"],
    )
    if report.state == "OUT_OF_MEMORY":
        report.out_of_memory = f"job {report.id}"
    elif is_oom_status(row["DerivedEC"]):
        report.out_of_memory = f"a step of job {report.id}"
    return report


def parse_sacct(text: str) -> list[SlurmReport]:
    """Return a report for each job or task in what `ask_sacct` has sacct print.

    A job's steps follow it, and are folded into its report. A job that was requeued, or whose id was reused, appears
    again further down. The waiting tasks of an array share one line.
    """
    reports: list[SlurmReport] = []
    for row in _split_rows(text, _SACCT_FIELDS):
        job_id = _SACCT_JOB_ID.fullmatch(row["JobID"])
        if not job_id:
            continue
        if not job_id["step"]:
            report = _report_from_sacct_row(job_id["job"], row)
            tasks = [replace(report, index=index) for index in parse_indices(job_id["tasks"] or "")]
            reports += tasks or [report]
        elif reports and reports[-1].job == job_id["job"]:
            _add_step(reports[-1], row)
    return reports


def _report_from_sacct_row(job: str, row: dict[str, str]) -> SlurmReport:
    """Return the report for sacct's line about a job, without its index or its steps."""
    state, _, cancelled_by = row["State"].partition(" by ")
    exit_code, signal = parse_exit_status(row["ExitCode"])
    return SlurmReport(
        job=job,
        index=None,
        name=row["JobName"],
        paths=row["paths"],
        state=state,
        nodes=parse_node_list(row["NodeList"]),
        started=parse_number(row["Start"]),
        ended=parse_number(row["End"]),
        time_limit=parse_seconds(row["Timelimit"]),
        exit_code=exit_code,
        signal=signal,
        out_of_memory=f"job {row['JobID']}" if state == "OUT_OF_MEMORY" else None,
        is_from_sacct=True,
        owner=parse_number(row["UID"]),
        cancelled_by=parse_number(cancelled_by),
    )


def _add_step(report: SlurmReport, row: dict[str, str]) -> None:
    """Fold sacct's line about one step into its job's report."""
    step = row["JobID"]
    state = row["State"].partition(" by ")[0]
    report.peak_memory = max(report.peak_memory or 0, parse_bytes(row["MaxRSS"]) or 0) or None
    if state == "OUT_OF_MEMORY" and not (step.endswith(".extern") and report.out_of_memory):
        report.out_of_memory = f"step {step}"
    if state == "CANCELLED" and not step.endswith((".batch", ".extern")):  # For a step, that means a signal ended it.
        report.has_signalled_step = True


def _split_rows(text: str, fields: tuple[str, ...]) -> Iterator[dict[str, str]]:
    """Yield each row's cells by field. The last field is the name, and the absolute paths after it are under "paths".

    A row runs on until a line starts another, so a line break in a name or a path loses nothing.
    """
    row_start = rf"\n(?=\d(?:[^|\n]*\|){{{len(fields) - 1}}})"
    for row in re.split(row_start, "\n" + _CLUSTER_HEADING.sub("", text))[1:]:
        *cells, name_and_paths = row.split("|", len(fields) - 1)
        name, separator, paths = name_and_paths.rstrip("|\n ").partition("|/")
        cells_by_field = dict(zip(fields, map(str.strip, [*cells, name]), strict=True))
        yield cells_by_field | {"paths": f"/{paths}" if separator else ""}


def parse_node_list(text: str) -> str | None:
    return None if text in ("", "None assigned", "(null)") else text


def parse_exit_status(status: str) -> tuple[int | None, int | None]:
    """Return the exit code, as a shell would give it, and the signal, from CODE:SIGNAL or from a raw wait status.

    Slurm's own error numbers also appear where a signal would, and then neither is known.
    """
    code, *rest = (parse_number(part) or 0 for part in status.split(":"))
    if rest:
        signal = rest[0]
    else:
        signal = code & 0x7F
        code = code >> 8 & 0xFF
    if signal > _MAX_SIGNAL:
        return None, None
    return (SIGNAL_EXIT_BASE + signal, signal) if signal else (code, None)


def parse_number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() else None


def parse_seconds(text: str) -> int | None:
    """Parse a duration such as `1-02:00:00` or `5:00`."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)
    if not match:
        return None
    return sum(int(part or 0) * unit for part, unit in zip(match.groups(), (DAY, HOUR, MINUTE, 1), strict=True))


def parse_bytes(text: str) -> int | None:
    """Parse a size such as `1.50G`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([KMGTP]?)", text)
    if not match:
        return None
    power = ("", "K", "M", "G", "T", "P").index(match[2])
    return int(float(match[1]) * KIB**power)


def parse_indices(text: str) -> Iterator[int]:
    """Yield the array indices in a list such as `[3-4,6-12:2%5]`."""
    without_throttle = text.partition("%")[0]
    for first, last, step in re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", without_throttle):
        yield from range(int(first), int(last or first) + 1, int(step or 1))


def format_tasks(job: str, indices: Collection[int | None]) -> str:
    """Name a plain job, whose index is None, or some tasks of an array, for scancel or scontrol."""
    numbers = [index for index in indices if index is not None]
    if len(numbers) < len(indices):
        return job
    return f"{job}_{numbers[0]}" if len(numbers) == 1 else f"{job}_[{format_indices(numbers)}]"


def format_indices(indices: Iterable[int]) -> str:
    """Write array indices as a list such as `0-2,5,7-8`."""
    # Within a run of consecutive indices, each is the same distance from its position.
    groups = groupby(enumerate(sorted(indices)), lambda pair: pair[1] - pair[0])
    runs = ([index for _, index in group] for _, group in groups)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def expand_hosts(text: str) -> Iterator[str]:
    """Yield the names in a host list such as `n[01-03,7],r[1-2]x[1-4]`."""
    for pattern in re.findall(r"(?:[^,[]|\[[^]]*\])+", text):
        parts = re.split(r"\[([^]]*)\]", pattern)  # Every second part was in brackets.
        choices = [_expand_numbers(part) if position % 2 else [part] for position, part in enumerate(parts)]
        yield from map("".join, product(*choices))


def _expand_numbers(text: str) -> list[str]:
    """Return the numbers in ranges such as `01-03,7`, with their leading zeros."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return [
        str(number).zfill(len(first)) for first, last in ranges for number in range(int(first), int(last or first) + 1)
    ]
