"""Reading weeks of history from Slurm's accounting, without burdening slurmdbd.

Allocations are cheap to list, so all of them are, a window of time after another. For a job's steps, which alone say
what it used, slurmdbd makes one more query of its database. So those are asked for apart, and only for chosen jobs.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from math import ceil

from msgspec import Struct

from mulligan.backends.slurm.commands import SlurmCommandError, sacct
from mulligan.backends.slurm.parsing import (
    FINAL_STATES,
    SlurmReport,
    is_oom_status,
    parse_bytes,
    parse_exit_status,
    parse_indices,
    parse_node_list,
    parse_number,
    parse_seconds,
)
from mulligan.model.resources import DAY, HOUR

_FIELDS = (
    *("JobID", "JobIDRaw", "State", "ExitCode", "DerivedExitCode", "Submit", "Start", "End", "ElapsedRaw"),
    *("Timelimit", "AllocTRES", "ReqCPUS", "NodeList", "UID", "User", "Partition", "JobName", "WorkDir"),
)
_NEWER_FIELDS = ("SubmitLine", "StdOut", "StdErr")  # A release that lacks one refuses the whole query.
_STEP_FIELDS = ("JobIDRaw", "Submit", "State", "Start", "End", "TotalCPU", "MaxRSS", "NTasks", "NNodes")
_QUERY_TIMEOUT = 300.0
_MAX_WINDOW = 8 * DAY
_MIN_WINDOW = HOUR
_ROWS_PER_WINDOW = 10_000  # What the length of a window aims for.
_JOBS_PER_STEP_QUERY = 1000
_TOO_MUCH_AT_ONCE = re.compile("Too wide of a date range|exceeds size limit|too large", re.I)
_LAUNCH_FAILURE = "0:53"
_DELIMITER_BYTES = 3

STEP_OUT_OF_MEMORY = "a step of job"


class Allocation(Struct, frozen=True, gc=False):
    """What Slurm gave a job, over all of its nodes. Whatever the site does not count is 0."""

    cpus: int = 0
    memory: int = 0
    gpus: int = 0
    nodes: int = 0


class Usage(Struct, frozen=True, gc=False):
    """What a job's steps used."""

    cpu_seconds: float
    peak_memory: int  # The most that one node may have held, going by Slurm's samples. It is 0 without any.
    has_many_tasks: bool


class PastAttempt(Struct, eq=False, gc=False):
    """One record of accounting. A job has another for each time that it was requeued."""

    id: str  # Such as 4411 or 4411_7. The tasks of an array that have not started share one, such as 4411_[8-99].
    raw_id: str  # The number that the job or the task has for itself.
    name: str
    state: str
    submitted: int  # For a later attempt, when it was requeued.
    started: int | None = None  # None unless it was given a node.
    ended: int | None = None
    seconds: int = 0
    time_limit: int | None = None
    allocation: Allocation = Allocation()
    requested_cpus: int = 0
    nodes: str | None = None
    exit_code: int | None = None  # Without its top bit, unless `signal` is set.
    signal: int | None = None
    failed_to_launch: bool = False
    out_of_memory: str | None = None  # "job", or STEP_OUT_OF_MEMORY.
    cancelled_by: int | None = None
    uid: int | None = None
    user: str = ""
    partition: str = ""
    workdir: str = ""
    submit_line: str = ""  # Its words are joined by spaces, without their quotes.
    stdout: str = ""  # This and the next are patterns, as sbatch takes them.
    stderr: str = ""
    is_heterogeneous: bool = False
    usage: Usage | None = None  # None until its steps have been read.

    @property
    def job_count(self) -> int:
        """How many jobs or tasks the record stands for."""
        _, bracket, indices = self.id.partition("[")
        return sum(1 for _ in parse_indices(indices)) if bracket else 1

    @property
    def index(self) -> int | None:
        """Its index, if it is one task of an array."""
        return parse_number(self.id.partition("_")[2])

    @property
    def succeeded(self) -> bool:
        return self.state == "COMPLETED" and not self.out_of_memory

    @property
    def failed(self) -> bool:
        """Whether it ran, and its work was lost. A cancel and a requeue count."""
        has_stopped = self.state in FINAL_STATES or self.state == "REQUEUED"
        return has_stopped and self.started is not None and not self.succeeded

    @property
    def is_interactive(self) -> bool:
        """Whether it came from srun or salloc, and so has neither a script nor a log."""
        return self.submit_line.partition(" ")[0].endswith(("srun", "salloc"))

    def as_report(self) -> SlurmReport:
        """Return it in the form that `classify` reads."""
        return SlurmReport(
            job=self.id.partition("_")[0],
            index=self.index,
            name=self.name,
            state=self.state,
            nodes=self.nodes,
            time_limit=self.time_limit,
            exit_code=self.exit_code,
            signal=self.signal,
            out_of_memory=self.out_of_memory,
            paths=self.workdir,
            is_from_sacct=True,
            owner=self.uid,
            cancelled_by=self.cancelled_by,
        )


def read_attempts(since: int, until: int, user: str | None) -> list[PastAttempt]:
    """Return the attempts of one user, or of all, that waited or ran between two times, in order of submission.

    sacct lists a job in every window that it lived through, so only the latest copy of each record is kept.
    """
    known_fields = sacct("--helpformat").split()
    fields = [*_FIELDS, *(field for field in _NEWER_FIELDS if field in known_fields)]
    whose = "--allusers" if user is None else f"--user={user}"
    attempts: dict[tuple[str, int], PastAttempt] = {}
    window = DAY
    max_window = _MAX_WINDOW
    while since < until:
        end = min(since + window, until)
        try:
            rows = _query(fields, "--allocations", whose, f"--starttime=uts{since}", f"--endtime=uts{end}")
        except SlurmCommandError as error:
            if window <= _MIN_WINDOW or not _TOO_MUCH_AT_ONCE.search(str(error)):
                raise
            window = max_window = window // 2
            continue
        count_before = len(attempts)
        for attempt in map(_parse_attempt, rows):
            attempts[attempt.raw_id, attempt.submitted] = attempt
        # Only new records count, since a shorter window would list a long queue just as often.
        ideal_window = window * _ROWS_PER_WINDOW // max(len(attempts) - count_before, 1)
        window = min(max(ideal_window, _MIN_WINDOW), 2 * window, max_window)
        since = end
    return sorted(_join_components(attempts.values()), key=lambda attempt: attempt.submitted)


def read_usage(attempts: Sequence[PastAttempt]) -> None:
    """Read the steps of these attempts, and set their `usage`. A step may also show that one ran out of memory."""
    for start in range(0, len(attempts), _JOBS_PER_STEP_QUERY):
        chosen = {(each.raw_id, str(each.submitted)): each for each in attempts[start : start + _JOBS_PER_STEP_QUERY]}
        # One task of an array has the array's own number, which would select them all.
        ids = {each.id if each.id.startswith(f"{each.raw_id}_") else each.raw_id for each in chosen.values()}
        steps_by_record: dict[tuple[str, str], list[dict[str, str]]] = {}
        steps: list[dict[str, str]] = []
        for row in _query(_STEP_FIELDS, f"--jobs={','.join(sorted(ids))}"):
            if "." in row["JobIDRaw"]:
                steps.append(row)
            else:
                steps = steps_by_record[row["JobIDRaw"], row["Submit"]] = []
        for key, attempt in chosen.items():
            _add_steps(attempt, steps_by_record.get(key, []))


def _query(fields: Sequence[str], *selection: str) -> Iterator[dict[str, str]]:
    """Run sacct now, and return its rows.

    Nothing escapes a delimiter or a line break in a name or a path, so the delimiter is one that nobody could foresee.
    """
    delimiter = f"|{os.urandom(_DELIMITER_BYTES).hex()}|"
    layout = ["--noheader", "--parsable", "--noconvert", f"--delimiter={delimiter}", f"--format={','.join(fields)}"]
    # Times are plain seconds either way, but without TZ sacct looks at /etc/localtime again for each one.
    text = sacct("--duplicates", *layout, *selection, timeout=_QUERY_TIMEOUT, TZ="UTC0")
    return _split_rows(text, fields, delimiter)


def _split_rows(text: str, fields: Sequence[str], delimiter: str) -> Iterator[dict[str, str]]:
    """Yield each row's cells by field. A row ends with a delimiter and a line break, once it has all of its cells."""
    cells: list[str] = []
    for part in text.split(f"{delimiter}\n")[:-1]:
        cells += (f"\n{part}" if cells else part).split(delimiter)
        if len(cells) >= len(fields):
            yield dict(zip(fields, cells, strict=True))
            cells = []


def _parse_attempt(row: dict[str, str]) -> PastAttempt:
    """Return the attempt in one of sacct's rows. Text that many attempts have in common is stored once."""
    state, _, cancelled_by = row["State"].partition(" by ")
    exit_code, signal = _parse_exit_status(row["ExitCode"])
    nodes = parse_node_list(sys.intern(row["NodeList"]))
    ended = parse_number(row["End"])
    out_of_memory = STEP_OUT_OF_MEMORY if is_oom_status(row["DerivedExitCode"]) else None
    return PastAttempt(
        id=row["JobID"],
        raw_id=row["JobIDRaw"],
        name=sys.intern(row["JobName"]),
        state=sys.intern(state),
        submitted=parse_number(row["Submit"]) or 0,
        started=(parse_number(row["Start"]) or ended) if nodes else None,  # One that is requeued at once has no start.
        ended=ended,
        seconds=parse_number(row["ElapsedRaw"]) or 0,
        time_limit=_parse_time_limit(row["Timelimit"]),
        allocation=_parse_allocation(row["AllocTRES"]),
        requested_cpus=parse_number(row["ReqCPUS"]) or 0,
        nodes=nodes,
        exit_code=exit_code,
        signal=signal,
        failed_to_launch=row["ExitCode"] == _LAUNCH_FAILURE,
        out_of_memory="job" if state == "OUT_OF_MEMORY" else out_of_memory,
        cancelled_by=parse_number(cancelled_by),
        uid=parse_number(row["UID"]),
        user=sys.intern(row["User"]),
        partition=sys.intern(row["Partition"]),
        workdir=sys.intern(row["WorkDir"]),
        submit_line=sys.intern(row.get("SubmitLine", "")),
        stdout=sys.intern(row.get("StdOut", "")),
        stderr=sys.intern(row.get("StdErr", "")),
        is_heterogeneous="+" in row["JobID"],
    )


_parse_exit_status = lru_cache(parse_exit_status)
_parse_time_limit = lru_cache(parse_seconds)


@lru_cache(maxsize=4096)
def _parse_allocation(text: str) -> Allocation:
    """Parse a list such as `cpu=4,gres/gpu:a100=1,gres/gpu=1,mem=8G,node=1`. GPUs may be counted by type, or in all."""
    amounts = {name: parse_bytes(amount) or 0 for name, amount in re.findall(r"([^,=]+)=([^,]*)", text)}
    typed_gpus = sum(amount for name, amount in amounts.items() if name.startswith("gres/gpu:"))
    gpus = amounts.get("gres/gpu", typed_gpus)
    return Allocation(amounts.get("cpu", 0), amounts.get("mem", 0), gpus, amounts.get("node", 0))


def _join_components(attempts: Iterable[PastAttempt]) -> Iterator[PastAttempt]:
    """Yield the attempts, with the components of a heterogeneous job joined into the first, which runs its script."""
    leaders: dict[str, PastAttempt] = {}
    for attempt in sorted(attempts, key=lambda each: (each.started or each.submitted, int(each.raw_id))):
        job, _, offset = attempt.id.partition("+")
        leader = leaders.get(job)
        if offset == "0":
            leaders[job] = attempt
        elif offset and leader:
            own, other = leader.allocation, attempt.allocation
            leader.allocation = Allocation(
                own.cpus + other.cpus, own.memory + other.memory, own.gpus + other.gpus, own.nodes + other.nodes
            )
            leader.out_of_memory = leader.out_of_memory or attempt.out_of_memory
            continue
        yield attempt


def _add_steps(attempt: PastAttempt, steps: Sequence[dict[str, str]]) -> None:
    """Set an attempt's usage from sacct's rows about its steps."""
    if any(step["State"] == "OUT_OF_MEMORY" for step in steps):
        attempt.out_of_memory = attempt.out_of_memory or STEP_OUT_OF_MEMORY
    attempt.usage = Usage(
        cpu_seconds=sum(_parse_cpu_time(step["TotalCPU"]) for step in steps),
        peak_memory=_peak_on_one_node(steps),
        has_many_tasks=any(_task_count(step) > 1 for step in steps),
    )


def _peak_on_one_node(steps: Sequence[dict[str, str]]) -> int:
    """Return the most memory that these steps may have held together on one node.

    MaxRSS is of a step's largest task alone. A node holds its share of the tasks, of all steps that run at one time.
    """
    changes = []
    for step in steps:
        tasks_per_node = ceil(_task_count(step) / (parse_number(step["NNodes"]) or 1))
        peak = tasks_per_node * (parse_bytes(step["MaxRSS"]) or 0)
        start = parse_number(step["Start"]) or 0
        end = max(parse_number(step["End"]) or 0, start + 1)
        changes += [(start, peak), (end, -peak)]
    return max(accumulate(change for _, change in sorted(changes)), default=0)


def _task_count(step: dict[str, str]) -> int:
    return parse_number(step["NTasks"]) or 1


def _parse_cpu_time(text: str) -> float:
    """Parse a time such as `1-02:00:00` or `05:00.250`."""
    whole, _, milliseconds = text.partition(".")
    return (parse_seconds(whole) or 0) + float(f"0.{milliseconds}")
