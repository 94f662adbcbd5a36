"""Adding the files that a job logs to, which its backend never sees, to the evidence about a failure."""

import os

from msgspec.structs import replace

from mulligan.backends.files import read_logs
from mulligan.backends.registry import shares_a_disk
from mulligan.engine.graph import JobNode
from mulligan.engine.launch_builder import attempt_values
from mulligan.engine.results.files import changed_at
from mulligan.engine.state import LiveRun
from mulligan.ledger.records import AttemptRecord
from mulligan.model.commands import error_files, fill
from mulligan.model.evidence import LOG_END_BYTES, Evidence
from mulligan.model.jobs import Job

_FILE_TIME_LAG = 0.01  # A file's time comes from a clock that is a few milliseconds behind.


def with_log_files(run: LiveRun, node: JobNode, attempt: AttemptRecord, evidence: Evidence) -> Evidence:
    """Return the evidence with the ends of the log files that this attempt wrote, oldest first, before its own log."""
    job = node.planned
    if job is None or not (job.spec.logs or ">" in _shell_text(job)):
        return evidence
    if not (attempt.started and shares_a_disk(attempt.backend)):
        return evidence
    paths = filter(os.path.isfile, _log_paths(job, attempt_values(run, node, attempt), run.plan.directory))
    written = sorted((changed_at(path), path) for path in paths)
    texts = [read_logs(path) for time, path in written if time >= attempt.created - _FILE_TIME_LAG]
    if not any(texts):
        return evidence
    log = "".join(f"{text.rstrip()}\n" for text in texts if text) + evidence.log
    return replace(evidence, log=log if len(log) <= LOG_END_BYTES else log[-LOG_END_BYTES:].partition("\n")[2])


def _log_paths(job: Job, values: dict[str, str], directory: str) -> set[str]:
    """Return the job's `logs`, and the files to which its command redirects standard error."""
    spec = job.spec
    text = _shell_text(job)
    variables = {name.replace(".", "_").upper() if "." in name else name: value for name, value in values.items()}
    variables |= {name: fill(value, values) for name, value in spec.env.items()}
    redirected = set(error_files(text, variables))
    workdir = fill(spec.workdir, values)
    if job.table and workdir == spec.workdir:  # A file that all rows write may hold another row's error.
        redirected -= set(error_files(text, {}))
    start = os.path.join(directory, os.path.expanduser(workdir))
    declared = {os.path.join(directory, os.path.expanduser(fill(path, values))) for path in spec.logs}
    return {os.path.normpath(path) for path in declared | {os.path.join(start, path) for path in redirected}}


def _shell_text(job: Job) -> str:
    return job.spec.command if isinstance(job.spec.command, str) else ""
