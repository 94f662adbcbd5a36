"""What squeue and sacct say of jobs. Their plain text is the one format that every release has."""

import re
from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from mulligan.backends.slurm import notation
from mulligan.backends.slurm.commands import query

# Any other state, even one not yet invented, may still run.
_FINAL = frozenset(
    {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL", "DEADLINE"}
)
_OOM_STATUSES = ("253", "0:125")
# The name is last, since nothing escapes the separator in it.
_QUEUE = (
    "ArrayJobID ArrayTaskID State NodeList StartTime EndTime TimeLimit PreemptTime DerivedEC exit_code RestartCnt"
    " Partition QOS Reason Name"
)
_ACCOUNTS = "JobID,State,ExitCode,MaxRSS,NodeList,Start,End,Timelimit,UID,JobName"
_JOB_ID = re.compile(r"(?P<job>\d+(?:\+\d+)?)(?:_(?P<tasks>\d+|\[.*\]))?(?:\.(?P<step>.+))?")
_ACCOUNTING_PATIENCE = 20.0


class Report(Struct, gc=False):
    job: str  # The whole array's id, for a task.
    index: int | None
    name: str
    state: str
    nodes: str | None = None
    started: int | None = None
    ended: int | None = None
    time_limit: int | None = None
    exit_code: int | None = None
    signal: int | None = None
    out_of_memory: str | None = None  # The step, or the job.
    # Only squeue knows these.
    reason: str | None = None
    was_preempted: bool = False
    restarts: int = 0
    has_choice: bool = False  # Of partitions, or of QOS.
    # Only sacct knows these.
    is_from_accounts: bool = False
    owner: int | None = None
    cancelled_by: int | None = None
    peak_memory: int | None = None
    has_signalled_step: bool = False

    @property
    def id(self) -> str:
        return self.job if self.index is None else f"{self.job}_{self.index}"

    @property
    def is_final(self) -> bool:
        return self.state in _FINAL


def from_queue(*filters: str) -> list[Report]:
    fields = ":|,".join(_QUEUE.split()) + ":"
    return list(parse_queue(query("squeue", "--noheader", "--all", "--array", "--states=all", *filters, "-O", fields)))


def from_accounts(jobs: Iterable[str]) -> list[Report]:
    arguments = ["--duplicates", "--noheader", "--parsable2", f"--format={_ACCOUNTS}", f"--jobs={','.join(jobs)}"]
    return parse_accounts(query("sacct", *arguments, patience=_ACCOUNTING_PATIENCE))


def combined(queue: Report | None, accounts: Report | None) -> Report | None:
    """sacct drops the top bit of an exit status, and knows nothing of a grace time."""
    if not (queue and accounts):
        return queue or accounts
    kept = {name: getattr(queue, name) for name in ("exit_code", "signal", "reason", "was_preempted", "restarts")}
    return replace(accounts, **kept, out_of_memory=accounts.out_of_memory or queue.out_of_memory)


def is_out_of_memory(status: str) -> bool:
    return status in _OOM_STATUSES


def parse_queue(text: str) -> Iterator[Report]:
    for row in _rows(text, 15):
        job, task, state, nodes, start, end, limit, preempted, derived, status, restarts, *choices, reason, name = row
        report = Report(job, notation.number(task), name, state, _nodes(nodes), *_times(start, end, limit))
        report.exit_code, report.signal = _exit(status)
        report.reason = None if reason == "None" else reason
        report.was_preempted = bool(notation.number(preempted))
        report.restarts, report.has_choice = notation.number(restarts) or 0, "," in "".join(choices)
        if state == "OUT_OF_MEMORY" or is_out_of_memory(derived):
            report.out_of_memory = f"job {report.id}" if state == "OUT_OF_MEMORY" else f"a step of job {report.id}"
        yield report


def parse_accounts(text: str) -> list[Report]:
    """A job's steps follow it. One that was requeued, or whose id was reused, appears again, later."""
    reports: list[Report] = []
    for identifier, long_state, status, peak, nodes, start, end, limit, owner, name in _rows(text, 10):
        if not (match := _JOB_ID.fullmatch(identifier)):
            continue
        state, _, by = long_state.partition(" by ")
        if not match["step"]:
            report = Report(match["job"], None, name, state, _nodes(nodes), *_times(start, end, limit))
            report.exit_code, report.signal = _exit(status)
            report.is_from_accounts, report.owner = True, notation.number(owner)
            report.cancelled_by = notation.number(by)
            report.out_of_memory = f"job {identifier}" if state == "OUT_OF_MEMORY" else None
            reports += [replace(report, index=i) for i in notation.indices(match["tasks"] or "")] or [report]
        elif reports and reports[-1].job == match["job"]:
            _add_step(reports[-1], identifier, state, notation.size(peak))
    return reports


def _add_step(report: Report, identifier: str, state: str, peak: int | None) -> None:
    report.peak_memory = max(report.peak_memory or 0, peak or 0) or None
    if state == "OUT_OF_MEMORY" and not (identifier.endswith(".extern") and report.out_of_memory):
        report.out_of_memory = f"step {identifier}"
    # For a step, CANCELLED means that a signal ended it.
    report.has_signalled_step |= state == "CANCELLED" and not identifier.endswith((".batch", ".extern"))


def _rows(text: str, width: int) -> Iterator[list[str]]:
    rows = (line.split("|", width - 1) for line in text.split("\n"))
    return ([cell.strip() for cell in row] for row in rows if len(row) == width)


def _nodes(text: str) -> str | None:
    return None if text in ("", "None assigned", "(null)") else text


def _times(start: str, end: str, limit: str) -> tuple[int | None, int | None, int | None]:
    return notation.number(start), notation.number(end), notation.seconds(limit)


def _exit(status: str) -> tuple[int | None, int | None]:
    """From CODE:SIGNAL, or a raw wait status. Slurm's own error numbers also appear where a signal would."""
    code, *signals = (notation.number(part) or 0 for part in status.split(":"))
    code, signal = (code, signals[0]) if signals else (code >> 8 & 0xFF, code & 0x7F)
    if signal > 31:
        return None, None
    return (128 + signal, signal) if signal else (code, None)
