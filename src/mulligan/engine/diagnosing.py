"""Diagnosing a job's failed attempt."""

from mulligan.model.evidence import Diagnosis, Evidence
from mulligan.model.jobs import Job


def diagnose_attempt(job: Job | None, evidence: Evidence) -> Diagnosis:
    """Find the cause of a failure, by the job's own rules too, unless the jobs file no longer has the job."""
    from mulligan.diagnosis import diagnose  # A run without failures never pays for loading it.

    return diagnose(evidence, job.entry.rules, job.values) if job else diagnose(evidence)
