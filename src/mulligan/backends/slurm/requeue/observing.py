"""Reporting the start and the end of each live attempt. Nothing here changes a job."""

import time

from msgspec.structs import replace

from mulligan.backends.base import StartedWithSize
from mulligan.backends.slurm import classify
from mulligan.backends.slurm.requeue import logs
from mulligan.backends.slurm.requeue.edits import size_of
from mulligan.backends.slurm.requeue.poll import Poll
from mulligan.backends.slurm.requeue.runs import Accounting, Run
from mulligan.backends.slurm.requeue.tasks import FollowedTask


def observe(poll: Poll) -> None:
    """Find out what has become of the live attempts, with at most one call of sacct."""
    live = (followed for followed in poll.jobs if followed.handle)
    runs = {each: Run(each.task, poll.jobs[each], poll.submission_of(each.task)) for each in live}
    ended_ids = (run.task.id for run in runs.values() if run.may_be_over and not run.is_running)
    accounting = Accounting(ended_ids, poll.cluster.has_accounting)
    for followed, run in runs.items():
        if not run.may_be_over:
            poll.expects_news |= bool(run.job and run.job.is_completing)
            if run.is_running and "gated" not in run.record:
                _report_start(poll, followed, run)
        elif run.must_wait(accounting):
            poll.expects_news |= not accounting.is_down
        elif run.job or run.has_left_a_trace(accounting):
            _report_end(poll, followed, run, accounting)
        else:
            poll.traceless.add(followed)


def _report_start(poll: Poll, followed: FollowedTask, run: Run) -> None:
    task = followed.task
    assert followed.handle
    assert run.job
    if isinstance(followed.last_report, StartedWithSize):
        return
    if outputs := _find_outputs(poll, followed, run):
        logs.link_logs(outputs, followed.handle.log, poll.context.directory)
    task.let_go()
    task.has_started = True
    report = run.job.report
    at = report.started or time.time()
    followed.last_report = StartedWithSize(followed.handle.key, at, report.nodes, task.id, size_of(task, run.job))
    poll.updates.append(followed.last_report)


def _report_end(poll: Poll, followed: FollowedTask, run: Run, accounting: Accounting) -> None:
    """End an attempt whose run is over, and keep its log from the next run."""
    task = followed.task
    handle = followed.handle
    assert handle
    job = run.job
    report = run.report(accounting)
    has_succeeded = run.has_succeeded(report)
    failed_launch = classify.failed_launch_verdict(job.report) if job and run.was_requeued else None
    has_run = "started" in run.record or bool(report and report.nodes) or run.was_requeued
    outputs = _find_outputs(poll, followed, run) if has_run else None
    if outputs and has_succeeded:
        logs.link_logs(outputs, handle.log, poll.context.directory)
    elif outputs:
        logs.save_logs(outputs, task, handle.log, poll.context.directory, run.has_been_followed(accounting))
    size = size_of(task, job) if job else None
    evidence = run.evidence(report, size or handle.resources, "" if has_succeeded else logs.read_saved_logs(handle.log))
    evidence = replace(evidence, verdict=failed_launch or evidence.verdict)
    if has_run:
        started = evidence.started or time.time()
        evidence = replace(evidence, started=started)
        poll.updates.append(StartedWithSize(handle.key, started, evidence.node, task.id, size))
        if outputs and not has_succeeded:
            logs.index_log(handle.log, task.id, started, poll.context.directory)

    task.let_go()
    task.has_started |= has_run
    task.is_held = bool(failed_launch) or "holding" in run.record or "failed" in run.record
    task.is_exposed = run.is_seen_to_end and not evidence.succeeded
    task.has_failed_in_array |= task.is_exposed or "stopped" in run.record
    task.run += 1
    poll.end(followed, evidence)


def _find_outputs(poll: Poll, followed: FollowedTask, run: Run) -> logs.Outputs | None:
    """Return where a run's output went, or None if that is unknown or nothing may be written."""
    if poll.context.is_read_only:
        return None
    if "stderr" in run.record:
        return logs.outputs_in_record(run.record)
    if run.job and (fields := poll.details.of(run.job.report)):
        return logs.outputs_in_details(run.job.report, fields)
    return logs.linked_outputs(followed.handle.log) if followed.handle else None
