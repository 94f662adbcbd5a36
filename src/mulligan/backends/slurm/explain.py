"""Finding out how any Slurm job ended, whoever submitted it, for `mulligan diagnose --slurm` and `mulligan audit`."""

import os
import re
from contextlib import suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from mulligan.backends.base import Explanation
from mulligan.backends.files import read_logs
from mulligan.backends.slurm import classify
from mulligan.backends.slurm.batches import Batch, find_batch
from mulligan.backends.slurm.commands import SlurmCommandError, run_command, sacct
from mulligan.backends.slurm.parsing import SlurmReport, ask_sacct, ask_squeue, combine_reports, expand_hosts
from mulligan.backends.slurm.wrapper import WrapperRecord, read_record
from mulligan.model.errors import InputError
from mulligan.model.evidence import Evidence
from mulligan.model.resources import NO_RESOURCES

_SLURM_MESSAGE = re.compile(r"(?m)^(?:.*slurmstepd|(?:.*\] )?error: ).*$")
_LOG_OPTIONS = {"StdOut": r" (?:-o ?|--output[= ])(\S+)", "StdErr": r" (?:-e ?|--error[= ])(\S+)"}
_NOT_AN_ARRAY = "4294967294"  # What Slurm writes for %a in a plain job.


class JobFiles(Struct, frozen=True):
    """What a job left on the disk."""

    record: WrapperRecord  # Empty unless the job is mulligan's.
    stderr: str | None = None  # None if its log was not found.
    stdout: str | None = None  # None unless it was kept apart.


def explain_job(job_id: str, log: str | None) -> Explanation:
    """Return the evidence of how a job ended. For an array, that is of its first failed task.

    `log` is the text of the job's log if the user has it. Otherwise the log is looked for where Slurm says it is.
    """
    if not re.fullmatch(r"[0-9]+(_[0-9]+)?", job_id):
        raise InputError(f'"{job_id}" is not a Slurm job id, such as 4411 or 4411_7.')
    reports = _find_reports(job_id)
    failed = [report for report in reports if report.is_final and (report.state != "COMPLETED" or report.out_of_memory)]
    unfinished = [report for report in reports if not report.is_final]
    report = (failed or unfinished or reports)[0]
    if not report.is_final:
        return _explain_unfinished(report)
    remark = None
    if failed and len(reports) > 1:
        remark = f"{len(failed)} of its {len(reports)} tasks failed. This is {report.id}."
    files = _find_files(report)
    if log is None and files.stderr:
        log = read_logs(files.stderr, files.stdout)
    if log is None:
        log = ""
        remark = remark or "Its log was not found. If you have it, give it too."
    return Explanation(gather_evidence(report, files.record, log), remark)


def gather_evidence(report: SlurmReport, record: WrapperRecord, log: str) -> Evidence:
    """Return the evidence of how a job ended. Unless it is mulligan's, Slurm's messages are mixed into its log."""
    messages = record.messages or "\n".join(_SLURM_MESSAGE.findall(log))
    evidence = classify.build_evidence(report, replace(record, messages=messages), NO_RESOURCES)
    return classify.with_log(evidence, record, log)


def _explain_unfinished(report: SlurmReport) -> Explanation:
    """Explain a job that Slurm will never start. Any other that has not ended is an InputError."""
    verdict = classify.stuck_verdict(report)
    if verdict:
        return Explanation(Evidence(verdict=verdict))
    reason = f" ({report.reason})" if report.reason else ""
    raise InputError(f"Slurm job {report.id} has not ended: it is {report.state}{reason}.")


def _find_reports(job_id: str) -> list[SlurmReport]:
    """Return what squeue and sacct know of a job, or of each of its tasks in order. One of the two is enough."""
    answers: list[dict[str, SlurmReport]] = []
    failures = []
    for ask in partial(ask_squeue, f"--jobs={job_id}"), partial(ask_sacct, [job_id]):
        try:
            answers.append({report.id: report for report in ask()})
        except SlurmCommandError as error:
            answers.append({})
            if "Invalid job id" not in str(error):
                failures.append(error.last_line)
    from_squeue, from_sacct = answers
    from_sacct = {  # Accounting lags, so while either says that a job is live, squeue alone is believed.
        task_id: report
        for task_id, report in from_sacct.items()
        if task_id not in from_squeue or (report.is_final and from_squeue[task_id].is_final)
    }
    reports = [
        combine_reports(from_squeue.get(task_id), from_sacct.get(task_id)) for task_id in from_sacct | from_squeue
    ]
    if not reports:
        advice = f"It said: {failures[0]}" if failures else "Check the id."
        raise InputError(f"Slurm knows no job {job_id}. {advice}")
    return sorted(filter(None, reports), key=lambda report: report.index or 0)


def _find_files(report: SlurmReport) -> JobFiles:
    """Find a job's logs, and the wrapper's record if the job is mulligan's."""
    details = _job_details(report)
    workdir = details.get("WorkDir", ".")
    own_files = find_own_files(report, find_batch(workdir))
    if own_files:
        return own_files
    raw_id = details.get("JobId", report.job).partition(" ")[0]
    user = details.get("UserId", "").partition("(")[0]
    stdout_pattern = details.get("StdOut") or f"slurm-{report.id}.out"
    stdout = os.path.join(workdir, fill_pattern(stdout_pattern, report, raw_id, user))
    stderr = os.path.join(workdir, fill_pattern(details.get("StdErr") or stdout_pattern, report, raw_id, user))
    if not os.path.isfile(stderr):
        return JobFiles(WrapperRecord())
    return JobFiles(WrapperRecord(), stderr, stdout if stdout != stderr else None)


def find_own_files(report: SlurmReport, batch: Batch | None) -> JobFiles | None:
    """Return the files of a job if it belongs to this batch of mulligan's Slurm backend."""
    index = report.index or 0
    if not (batch and batch.is_subject_of(report) and index in batch.members):
        return None
    member = batch.members[index]
    stdout = member.stdout and batch.resolve(member.stdout)
    return JobFiles(read_record(batch.directory, index), batch.resolve(member.log), stdout)


def _job_details(report: SlurmReport) -> dict[str, str]:
    """Return those of a job's JobId, UserId, WorkDir, StdOut and StdErr that scontrol, or else accounting, knows."""
    with suppress(SlurmCommandError):
        shown = run_command("scontrol", "show", "job", report.id)
        return dict(re.findall(r"(?m)^ *(JobId|UserId|WorkDir|StdOut|StdErr)=(.*)$", shown))
    details = _accounting_fields(report, JobId="JobIDRaw", UserId="User", WorkDir="WorkDir", SubmitLine="SubmitLine")
    for name, pattern in _LOG_OPTIONS.items():
        option = re.search(pattern, details.get("SubmitLine", ""))
        if option:
            details[name] = option[1]
    return details | _accounting_fields(report, StdOut="StdOut", StdErr="StdErr")  # Older releases refuse these two.


def _accounting_fields(report: SlurmReport, **fields: str) -> dict[str, str]:
    """Ask sacct for fields of a job, and return each that has a value under its keyword's name."""
    with suppress(SlurmCommandError):
        columns = ",".join(fields.values())
        answer = sacct("-nXP", "--delimiter=\x1f", "-o", columns, f"--jobs={report.id}")
        last_row = answer.rstrip("\n").rpartition("\n")[2]
        return {name: value for name, value in zip(fields, last_row.split("\x1f"), strict=False) if value}
    return {}


def fill_pattern(pattern: str, report: SlurmReport, raw_id: str, user: str) -> str:
    """Return the path that one of sbatch's filename patterns, such as `out-%j.txt`, stood for in this job."""
    values = {
        "j": raw_id,
        "J": raw_id,
        "A": report.job.partition("+")[0],
        "a": _NOT_AN_ARRAY if report.index is None else str(report.index),
        "n": "0",
        "t": "0",
    }
    words = {"x": report.name, "u": user, "N": next(expand_hosts(report.nodes or ""), ""), "s": "batch", "%": "%"}

    def fill(match: re.Match[str]) -> str:
        width, letter = match.groups()
        return values[letter].zfill(int(width or 0)) if letter in values else words[letter]

    return re.sub(r"%(\d?)([jJAantxuNs%])", fill, pattern)
