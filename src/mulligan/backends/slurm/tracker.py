"""Following attempts through Slurm's queue, and deciding what became of those that have left it.

A poll is one squeue, and at most one each of sacct and scancel, however many jobs there are.
"""

import os
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from mulligan.backends.base import Notice, Queued, Started
from mulligan.backends.files import read_logs
from mulligan.backends.slurm import classify, wrapper
from mulligan.backends.slurm.batches import Batch, LiveAttempts, SlurmAttempt, match_reports
from mulligan.backends.slurm.commands import SlurmCommandError, run_command
from mulligan.backends.slurm.parsing import (
    SlurmReport,
    ask_sacct,
    ask_squeue,
    combine_reports,
    format_tasks,
)
from mulligan.backends.slurm.schedule import MAX_LAG, USUAL_LAG
from mulligan.model.evidence import Cause, Verdict

_Reports = Mapping[tuple[str, int], SlurmReport]  # By the name of a batch, and an index in it.

_NO_NODE_LEFT_REASONS = ("ReqNodeNotAvail", "Nodes required", "BadConstraints")


class _Accounting(Struct, frozen=True):
    """What sacct said in one poll, or why it said nothing."""

    reports: _Reports
    is_enabled: bool = True  # The site keeps accounts.
    is_down: bool = False

    def finished_batches(self) -> set[str]:
        """Return the names of the batches that have wholly ended. One that slurmctld lost in a crash never does."""
        unfinished = {name for (name, _), report in self.reports.items() if not report.is_final}
        return {name for name, _ in self.reports} - unfinished


class QueueTracker:
    """A QueueTracker polls Slurm, turns what has changed into updates, and cancels the jobs that are not wanted."""

    def __init__(self, attempts: LiveAttempts) -> None:
        self.active_batches: set[str] | None = None  # The names of those in the queue, or None before the first poll.
        self.expects_news = False  # A job has just ended or been cancelled, and another poll will soon settle it.
        self._attempts = attempts
        self._was_accounting_down = False
        self._unschedulable: set[Batch] = set()  # The nodes that these do not avoid cannot take them.

    def poll(self, has_accounting: bool) -> None:
        """Ask Slurm about every live attempt. If it does not answer, raise SlurmCommandError and change nothing."""
        self.expects_news = False
        # If Slurm has two jobs for one attempt, as after sbatch has repeated a request, the one that is live counts.
        reports = sorted(ask_squeue(f"--user={os.getuid()}"), key=lambda report: not report.is_final)
        queue = self._match_to_batches(reports)
        self.active_batches = {name for (name, _), report in queue.items() if not report.is_final}
        self._unschedulable.clear()
        if has_accounting:  # Without it there are no accounts to lose, although 23.11 calls sound ones invalid.
            self._time_doubts(queue)
        departed = []
        for attempt in list(self._attempts.by_key.values()):
            if attempt.batch:
                self._observe(attempt, attempt.batch, queue.get((attempt.batch.name, attempt.index)))
                if not attempt.is_in_queue:
                    departed.append(attempt)
        if departed:
            self._conclude(departed, queue, has_accounting)
        self._attempts.flush()
        if not self._attempts.is_read_only:
            self._cancel_unwanted(queue)
            for batch in self._unschedulable:
                _stop_avoiding_nodes(batch)

    def _match_to_batches(self, reports: Sequence[SlurmReport]) -> _Reports:
        """Return the reports that are about our batches, and note each batch's job id. A later report wins."""
        ours = {}
        for batch, report in match_reports(self._attempts.batches.values(), reports):
            batch.job = report.job
            ours[batch.name, report.index or 0] = report
        return ours

    def _time_doubts(self, queue: _Reports) -> None:
        """Note when accounting began to doubt each batch. That is saved, so that it counts across calls of `--once`."""
        doubted = {name for (name, _), report in queue.items() if classify.is_doubted_by_accounting(report)}
        for batch in self._attempts.batches.values():
            is_doubted = batch.name in doubted
            if is_doubted != (batch.doubted_since is not None):
                batch.doubted_since = time.time() if is_doubted else None
                if not self._attempts.is_read_only:
                    batch.save()

    def _observe(self, attempt: SlurmAttempt, batch: Batch, report: SlurmReport | None) -> None:
        """Update an attempt from squeue's report on it. An earlier report of its end is kept once squeue forgets."""
        attempt.is_in_queue = report is not None and not report.is_final
        if report or not (attempt.report and attempt.report.is_final):
            attempt.report = report
        if report and attempt.is_in_queue:
            if report.restarts or not (attempt.has_started or report.state == "PENDING"):
                self._check_for_start_or_requeue(attempt, batch, report)
            if not attempt.has_started:
                self._check_waiting(attempt, batch, report)

    def _check_for_start_or_requeue(self, attempt: SlurmAttempt, batch: Batch, report: SlurmReport) -> None:
        """Read the wrapper's record, to see whether the attempt has started, and whether Slurm has since requeued it.

        The record is newer than the report, so PENDING beside a start proves no requeue. Only the restart count does.
        """
        record = wrapper.read_record(batch.directory, attempt.index)
        if record.started and not attempt.has_started:
            attempt.has_started = True
            self._attempts.add_update(Started(attempt.handle.key, record.started, record.nodes, report.id))
        attempt.was_requeued = record.shows_requeue(report)
        if attempt.was_requeued and not (record.was_requeued or self._attempts.is_read_only):
            # It is about to be cancelled, and would then look as if its owner had done that.
            wrapper.record_requeue(batch.directory, attempt.index)

    def _check_waiting(self, attempt: SlurmAttempt, batch: Batch, report: SlurmReport) -> None:
        """Take back a waiting attempt that can never start, or else tell the engine of a new reason for its wait."""
        doubted_for = time.time() - batch.doubted_since if batch.doubted_since else 0
        verdict = classify.stuck_verdict(report, doubted_for)
        reason = report.reason or ""
        avoids_nodes = batch.own_exclusions is not None
        if batch.has_parents and reason == "DependencyNeverSatisfied":
            self._attempts.withdraw(attempt)
        elif avoids_nodes and (verdict or reason.startswith(_NO_NODE_LEFT_REASONS)):
            self._unschedulable.add(batch)
        elif verdict:
            self._attempts.withdraw(attempt, verdict)
        elif attempt.last_queued != (report.id, report.reason):
            attempt.last_queued = (report.id, report.reason)
            self._attempts.add_update(Queued(attempt.handle.key, report.id, report.reason))

    def _conclude(self, departed: Sequence[SlurmAttempt], queue: _Reports, has_accounting: bool) -> None:
        """Finish those of the attempts that have left the queue about which enough is known."""
        for attempt in departed:
            if attempt.batch and not attempt.batch.job:  # sbatch's answer was lost, and squeue has forgotten the job.
                attempt.batch.job = wrapper.read_record(attempt.batch.directory, attempt.index).job
        accounting = self._ask_accounting(departed) if has_accounting else _Accounting({}, is_enabled=False)
        self._was_accounting_down = accounting.is_down
        remembered_batches = {name for name, _ in queue} | accounting.finished_batches()
        for attempt in departed:
            assert attempt.batch
            waited = _DepartedJob(self._attempts, attempt, attempt.batch, accounting).conclude(remembered_batches)
            if waited is not None and waited < USUAL_LAG:
                self.expects_news = True

    def _ask_accounting(self, attempts: Sequence[SlurmAttempt]) -> _Accounting:
        """Ask sacct about these attempts. A task that never started may have no row of its own, only its array's."""
        job_ids = {
            attempt.batch.slurm_id(attempt.index) if attempt.report and attempt.report.nodes else attempt.batch.job
            for attempt in attempts
            if attempt.batch and attempt.batch.job
        }
        try:
            return _Accounting(self._match_to_batches(ask_sacct(sorted(job_ids))) if job_ids else {})
        except SlurmCommandError as error:
            if not self._was_accounting_down:
                self._attempts.add_update(Notice(f"Slurm's accounting does not answer: {error.last_line}"))
            return _Accounting({}, is_down=True)

    def _cancel_unwanted(self, queue: _Reports) -> None:
        """Cancel with one scancel every job of ours that should not be in the queue."""
        indices_by_job = defaultdict(list)
        for (name, index), report in queue.items():
            if not report.is_final and report.state != "COMPLETING" and self._is_unwanted(name, index):
                indices_by_job[report.job].append(report.index)
        if indices_by_job:
            run_command("scancel", *(format_tasks(job, indices) for job, indices in indices_by_job.items()))
            self.expects_news = True

    def _is_unwanted(self, batch_name: str, index: int) -> bool:
        """Return whether a queued job's attempt was cancelled, was requeued by Slurm, or has been withdrawn."""
        batch = self._attempts.batches[batch_name]
        member = batch.members.get(index)
        if not member:
            return False
        attempt = self._attempts.by_key.get(member.key)
        if attempt:
            return attempt.is_cancelled or attempt.was_requeued
        return _is_claimed_as_never_started(batch.resolve(member.log))


def _is_claimed_as_never_started(log: str) -> bool:
    """Return whether this controller or another has withdrawn an attempt, which leaves a link in place of its log."""
    return os.path.islink(log)


def _stop_avoiding_nodes(batch: Batch) -> None:
    """Let a waiting batch use the nodes that mulligan had excluded. The user's own exclusions stay."""
    with suppress(SlurmCommandError):  # It also complains if some of an array's tasks have started.
        run_command("scontrol", "update", f"JobId={batch.job}", f"ExcNodeList={batch.own_exclusions}")
    batch.own_exclusions = None
    batch.save()


class _DepartedJob:
    """A _DepartedJob weighs what is known, in one poll, of an attempt whose job has left Slurm's queue.

    Accounting lags and can be down, squeue forgets within minutes, and a shared disk can show a file late. So each gets
    some time to agree with the others. That time runs from the job's end, so it passes between calls of `--once` too.
    """

    def __init__(self, attempts: LiveAttempts, attempt: SlurmAttempt, batch: Batch, accounting: _Accounting) -> None:
        self._attempts = attempts
        self._attempt = attempt
        self._batch = batch
        self._accounting = accounting
        from_sacct = accounting.reports.get((batch.name, attempt.index))
        self._report = combine_reports(attempt.report, from_sacct if from_sacct and from_sacct.is_final else None)
        self._record = wrapper.read_record(batch.directory, attempt.index)
        self._was_requeued = self._record.shows_requeue(self._report)

    def conclude(self, remembered_batches: Collection[str]) -> float | None:
        """Finish the attempt and return None, or, if more must be waited for, return how long ago the job ended.

        `remembered_batches` are the names of those that Slurm has certainly not lost.
        """
        wrapper_has_started = self._record.started is not None
        if not wrapper_has_started and self._is_no_attempt() and self._attempts.withdraw(self._attempt):
            return None
        now = time.time()
        ended = (self._report and self._report.ended) or self._record.ended
        if not ended or ended > now:
            ended = self._first_seen_gone(now)
        if now - ended < self._time_to_wait():
            return now - ended
        if wrapper_has_started or not self._finish_unstarted(self._batch.name in remembered_batches):
            self._finish_started(ended)
        return None

    def _is_no_attempt(self) -> bool:
        """Return whether the job was never taken, was withdrawn, or was dropped because a parent failed."""
        report = self._report
        has_failed_parent = self._record.was_gated or (report and report.reason == "DependencyNeverSatisfied")
        was_cancelled_by_someone = report and report.cancelled_by is not None
        if self._batch.has_parents and has_failed_parent and not was_cancelled_by_someone:
            return True
        return self._batch.job is None or _is_claimed_as_never_started(self._attempt.handle.log)

    def _time_to_wait(self) -> float:
        """Return how long after the job's end to wait for the sources that have not yet spoken."""
        report = self._report
        record = self._record
        accounting = self._accounting
        if (self._attempt.is_cancelled and report) or self._was_requeued:
            return 0
        has_vanished_while_running = report is None and record.started and not record.ended
        if self._is_record_late() or (has_vanished_while_running and not accounting.is_down):
            return MAX_LAG
        if not accounting.is_enabled or (report and report.is_from_sacct):
            return 0
        needs_canceller = report is not None and report.state == "CANCELLED"  # Only accounting says who it was.
        if accounting.is_down:
            only_accounting_knows = needs_canceller or (report is None and (record.signal or not record.ended))
            return inf if only_accounting_knows and not self._attempt.is_cancelled else 0
        return MAX_LAG if needs_canceller else USUAL_LAG

    def _is_record_late(self) -> bool:
        """Return whether the shared disk has yet to show the end of the wrapper's record.

        A wrapper that claimed its attempt, and then exited by itself, wrote its last line first.
        """
        report = self._report
        if not report or report.state not in ("COMPLETED", "FAILED") or report.exit_code is None or report.signal:
            return False
        return self._record.ended is None and os.path.isfile(self._attempt.handle.log)

    def _finish_unstarted(self, is_batch_remembered: bool) -> bool:
        """Finish an attempt whose wrapper recorded no start. Return False if it turns out to have claimed its log."""
        report = self._report
        was_dropped = not report or (report.is_from_sacct and report.cancelled_by is None and not report.nodes)
        if self._batch.has_parents and was_dropped:
            return self._attempts.withdraw(self._attempt)  # A parent failed, although squeue no longer says so.
        if report is None:
            # scancel of one waiting task leaves no trace but its absence from the array.
            cancelled = Verdict(Cause.CANCELLED, "it was cancelled in Slurm before it started")
            lost = Verdict(Cause.NODE, "Slurm forgot it before it started")
            return self._attempts.withdraw(self._attempt, cancelled if is_batch_remembered else lost)
        verdict = classify.unstarted_verdict(report)
        # Having had a node, it spends a budget, so that a disk that no node can see is not tried for a day.
        had_a_node = report.nodes and verdict.cause is not Cause.CANCELLED
        return self._attempts.withdraw(self._attempt, verdict, report if had_a_node else None)

    def _finish_started(self, ended: float) -> None:
        """Finish an attempt that ran, after telling the engine of its start if no poll saw that."""
        attempt = self._attempt
        batch = self._batch
        report = classify.report_before_requeue(self._report, self._record) if self._was_requeued else self._report
        evidence = classify.build_evidence(report, self._record, attempt.handle.resources, batch.warning_lead)
        if evidence.verdict and evidence.verdict.cause is Cause.CANCELLED and self._was_lost_by_slurmctld():
            evidence = replace(evidence, verdict=Verdict(Cause.NODE, "Slurm lost track of it, and stopped it"))
        started = evidence.started or ended
        if not attempt.has_started:
            slurm_id = batch.job and batch.slurm_id(attempt.index)
            self._attempts.add_update(Started(attempt.handle.key, started, evidence.node, slurm_id))
        if not self._attempts.is_read_only:
            self._append_messages_to_log()
        if not evidence.succeeded or self._record.container_stage not in (None, "entered"):
            stdout = batch.members[attempt.index].stdout
            log = read_logs(attempt.handle.log, stdout and batch.resolve(stdout))
            evidence = classify.with_log(evidence, self._record, log)
        self._attempts.end(attempt, replace(evidence, started=started))

    def _was_lost_by_slurmctld(self) -> bool:
        """Return whether what reads as a cancel was really slurmctld losing the job in a crash.

        A node stops such a job in the words of a cancel, but then accounting has no record of that.
        """
        return self._report is None and self._accounting.is_enabled and not self._attempt.is_cancelled

    def _append_messages_to_log(self) -> None:
        """Add Slurm's own messages to the attempt's log, unless an earlier controller has done so."""
        log = self._attempt.handle.log
        messages = self._record.messages
        if messages and not read_logs(log).endswith(messages):
            with suppress(OSError), open(log, "a", encoding="utf-8") as file:
                file.write(messages)

    def _first_seen_gone(self, now: float) -> float:
        """Return when a controller first found the job gone, and save `now` as that time if this one is the first.

        The time is in the file, and is not the file's own, since the disk may not share this host's clock.
        """
        path = f"{self._batch.directory}/{self._attempt.index}.missed"
        with suppress(OSError, ValueError), open(path) as file:
            return float(file.read())
        with suppress(OSError), open(path, "w") as file:
            file.write(str(now))
        return now
