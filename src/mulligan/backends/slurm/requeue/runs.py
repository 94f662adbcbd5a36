"""Finding out whether a job's run has started or ended, and how.

There are three sources, and any may be missing. squeue knows only the latest run, and soon forgets the job. Accounting
has a row for each run, but lags. Only a job from `mulligan sbatch` has the wrapper's record.
"""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import inf

from msgspec.structs import replace

from mulligan.backends.slurm import classify
from mulligan.backends.slurm.commands import SlurmCommandError
from mulligan.backends.slurm.parsing import SlurmReport, ask_sacct, combine_reports, parse_number
from mulligan.backends.slurm.requeue.queue import QueuedJob
from mulligan.backends.slurm.requeue.tasks import Task
from mulligan.backends.slurm.schedule import MAX_LAG, USUAL_LAG
from mulligan.backends.slurm.schema import parse_signal_option
from mulligan.backends.slurm.wrapper import WrapperRecord
from mulligan.model.evidence import Cause, Evidence, Verdict
from mulligan.model.resources import Resources
from mulligan.sbatch.submissions import Submission

_ASKED_FOR = "DUE TO JOB REQUEUE"
CANCELLED = Verdict(Cause.CANCELLED, "it was cancelled in Slurm")
_REQUEUED = Verdict(Cause.PREEMPTED, "it was requeued, by its own script or by hand")


class Accounting:
    """Accounting holds what sacct says of some jobs' runs, from one call."""

    def __init__(self, job_ids: Iterable[str], is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self.is_down = False
        self._rows: defaultdict[str, list[SlurmReport]] = defaultdict(list)
        wanted = sorted(job_ids)
        try:
            for report in ask_sacct(wanted) if wanted and is_enabled else ():
                self._rows[report.id].append(report)
        except SlurmCommandError:
            self.is_down = True

    def runs_of(self, task: Task) -> Sequence[SlurmReport]:
        """Return the rows of a task's present run and of any later ones. Earlier jobs may have had the same id."""
        rows = [row for row in self._rows[task.id] if (row.started or inf) >= task.current.since]
        return rows[task.run - task.current.restarts :]

    def end_of(self, task: Task) -> SlurmReport | None:
        """Return the row of a task's present run, if that shows the run to be over."""
        row = next(iter(self.runs_of(task)), None)
        return row if row and (row.is_final or row.state == "REQUEUED") else None


class Run:
    """A Run is the run of a job that its live attempt stands for, as one poll finds it."""

    def __init__(self, task: Task, job: QueuedJob | None, submission: Submission | None) -> None:
        self.task = task
        self.job = job
        self._submission = submission
        self.record = self._read_record()
        while self._was_no_attempt():
            task.run += 1
            task.is_held |= "holding" in self.record
            self.record = self._read_record()

    @property
    def is_latest(self) -> bool:
        """Whether what squeue says is about this run."""
        return self.job is not None and self.job.report.restarts == self.task.run

    @property
    def was_requeued(self) -> bool:
        return self.job is not None and self.job.report.restarts > self.task.run

    @property
    def is_running(self) -> bool:
        return self.is_latest and self.job is not None and self.job.is_running

    @property
    def may_be_over(self) -> bool:
        """Whether nothing of the script can still be running. A job that Slurm has forgotten may have no such run."""
        if self.job is None:
            return self.task.resubmission is None
        if self.is_running:
            return "failed" in self.record
        is_final = self.is_latest and self.job.report.is_final and not self.job.was_killed
        return is_final or (self.was_requeued and not self.job.is_completing)

    @property
    def is_seen_to_end(self) -> bool:
        """Whether Slurm has told the job's dependants of this run's end."""
        return self.job is None or (self.is_latest and self.job.report.is_final)

    def has_left_a_trace(self, accounting: Accounting) -> bool:
        """Return whether a job that Slurm has forgotten is known to have had this run."""
        return "started" in self.record or any(row.nodes for row in accounting.runs_of(self.task))

    def has_been_followed(self, accounting: Accounting) -> bool:
        """Return whether a later run has started, and so has had the job's output files."""
        if self.job:
            return self.was_requeued and not (self.job.is_pending and self.job.report.restarts == self.task.run + 1)
        return any(row.nodes for row in accounting.runs_of(self.task)[1:])

    def must_wait(self, accounting: Accounting) -> bool:
        """Return whether to wait for word on why the run ended, since the sources that would know have not spoken."""
        row = next(iter(accounting.runs_of(self.task)), None)
        has_row = accounting.end_of(self.task) is not None
        is_known = self.is_latest or has_row or "failed" in self.record or "stopped" in self.record
        if is_known or (self.job is None and "status" in self.record and "signal" not in self.record):
            return False
        if self.job is None and (self.task.is_over or self.task.is_exposed) and not (row and row.nodes):
            return False  # Its last run has been seen to end, and there is no sign of another.
        self.task.missing_since = self.task.missing_since or time.time()
        waited = time.time() - self.task.missing_since
        if self.job is None:
            return accounting.is_down or waited < (MAX_LAG if row and row.nodes else USUAL_LAG)
        return accounting.is_enabled and waited < USUAL_LAG

    def report(self, accounting: Accounting) -> SlurmReport | None:
        """Return what Slurm says of this run, if anything."""
        row = accounting.end_of(self.task)
        if self.job is None or not self.is_latest:
            return row
        latest = self.job.report
        return combine_reports(latest, row if row and row.started == latest.started and latest.is_final else None)

    def has_succeeded(self, report: SlurmReport | None) -> bool:
        """Return whether Slurm calls the run a success, and no step of it was killed for its memory."""
        if report is None:
            return self.job is None and self.record.get("status") == "0" and "stopped" not in self.record
        return report.state == "COMPLETED" and not report.out_of_memory

    def evidence(self, report: SlurmReport | None, size: Resources, log: str) -> Evidence:
        """Return the evidence of how the run ended. `size` is what it had."""
        record = _wrapper_record(self.record, self._messages_in(log))
        if self.has_succeeded(report):
            evidence = classify.build_evidence(report, record, size)
            return replace(evidence, exit_code=0, verdict=None)
        state = self._state(report, record)
        report = replace(report or SlurmReport("", None, "", state), state=state)
        evidence = classify.build_evidence(report, record, size, self._warning_lead())
        if self.job and not self.job.may_requeue:
            evidence = replace(evidence, remark="It is not retried unasked, since it was submitted with --no-requeue.")
        if state == "CANCELLED":
            return replace(evidence, verdict=CANCELLED, started=evidence.started if evidence.node else None)
        if state == "REQUEUED" and not (evidence.verdict and evidence.verdict.cause is Cause.MEMORY):
            is_asked_for = report.is_from_sacct or _ASKED_FOR in record.messages
            return replace(evidence, verdict=_REQUEUED if is_asked_for else Verdict(Cause.NODE, "Slurm requeued it"))
        if evidence.succeeded and self.was_requeued:  # It will run again all the same.
            return replace(evidence, verdict=Verdict(Cause.NODE, f"Slurm reported {state}"))
        return evidence

    def _state(self, report: SlurmReport | None, record: WrapperRecord) -> str:
        """Return the state in which the run would have ended, had nothing requeued the job."""
        if "stopped" in self.record:
            return self.record["stopped"]
        if report and report.is_final:
            return report.state
        has_failed_by_itself = "failed" in self.record and ("holding" in self.record or not self.was_requeued)
        if has_failed_by_itself:
            return "FAILED"
        if self.job is None and report is None:
            return classify.state_from_record(record)
        return classify.report_before_requeue(report, record).state

    def _messages_in(self, log: str) -> str:
        """Return Slurm's own lines about this job. Other jobs may write to the same file."""
        raw_id = self.job.raw_id if self.job else r"\d+"
        return "\n".join(re.findall(rf"(?m)^.*\berror: .*(?:JOB |StepId=){raw_id}\b.*$", log))

    def _warning_lead(self) -> int | None:
        if not (self._submission and "signal" in self.record):
            return None
        return parse_signal_option(self._submission.option("signal")).lead

    def _read_record(self) -> dict[str, str]:
        is_waiting = self.job is not None and self.job.report.restarts <= self.task.run and self.job.is_pending
        return self._submission.record(self.task.id, self.task.run) if self._submission and not is_waiting else {}

    def _was_no_attempt(self) -> bool:
        """Return whether the wrapper turned this run back, since the controller had not allowed it."""
        return "gated" in self.record and (self.was_requeued or self.job is None)


def _wrapper_record(facts: Mapping[str, str], messages: str) -> WrapperRecord:
    """Return the facts from the wrapper in the form that `classify` takes."""
    status = parse_number(facts.get("status", ""))
    return WrapperRecord(
        messages=messages,
        started=float(facts["started"]) if "started" in facts else None,
        ended=float(facts["ended"]) if "ended" in facts else None,
        nodes=facts.get("nodes"),
        status=status,
        signal=facts.get("signal") if status != 0 else None,
        had_oom_step="out_of_memory" in facts,
    )
