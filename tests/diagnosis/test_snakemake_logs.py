"""Failures inside Snakemake's reports. tests/integrations/snakemake runs the real Snakemake."""

import pytest

from mulligan.diagnosis import diagnose
from mulligan.model.evidence import Cause, Evidence
from mulligan.model.retry import Rule

MISLEADING = "# for a Connection reset by peer\nsort: No space left on device\ntool --on-error OutOfMemoryError"


def report(command=MISLEADING, printed="", logged="", ending="returned non-zero exit status 1"):
    files = "    output: out of memory/a.txt\n    log: a.log (check log file(s) for error details)"
    return f"""Building DAG of jobs...
Execute 1 jobs...

[Sat Jan  2 07:02:54 2027]
localrule timed_out:
{files}
    wildcards: case=CUDA out of memory
Shell command: {command}
{printed}
RuleException:
CalledProcessError in file "/w/Snakefile", line 9:
Command 'set -euo pipefail;  {command}' {ending}.
[Sat Jan  2 07:02:54 2027]
Error in rule timed_out:
    message: None
{files}
    shell:
        {command}
        (command exited with non-zero exit code)
Logfile a.log:
==============
{logged}
==============
Removing output files of failed job timed_out since they might be corrupted:
out of memory/a.txt
Exiting because a job execution failed. Look above for error messages
WorkflowError:
At least one job did not complete successfully.
"""


def diagnosis_of(log, exit_code=1, rules=()):
    return diagnose(Evidence(exit_code=exit_code, log=log), rules)


@pytest.mark.parametrize("where", ["printed", "logged"])
@pytest.mark.parametrize(
    "output", ["KeyError: 'depth'", "the header is askew", "error: bad flag", "std::bad_alloc", "HTTP Error 503"]
)
def test_a_rule_fails_as_its_command_would_alone(where, output):
    assert diagnosis_of(report(**{where: output})) == diagnosis_of(output)


def test_a_silent_rule_is_not_judged_by_its_command_or_its_files():
    diagnosis = diagnosis_of(report())
    assert (diagnosis.cause, diagnosis.evidence) == ("error", "the rule's command exited with a non-zero status")


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("returned non-zero exit status 137", "memory"),
        ("died with <Signals.SIGKILL: 9>", "memory"),
        ("returned non-zero exit status 127", "config"),
        ("returned non-zero exit status 124", "timeout"),
    ],
)
def test_the_status_of_a_rule_replaces_that_of_snakemake(ending, cause):
    assert diagnosis_of(report(ending=ending)).cause == cause


def test_a_snakemake_that_was_itself_stopped_keeps_its_own_status():
    assert diagnosis_of(report(ending="returned non-zero exit status 137"), exit_code=130).cause == "cancelled"


def test_a_users_rule_still_sees_the_status_of_the_job_itself():
    rule = Rule(cause=Cause.TRANSIENT, exit_codes=frozenset({1}))
    assert diagnosis_of(report(ending="returned non-zero exit status 3"), rules=[rule]).cause == "transient"


def test_an_exception_in_a_run_block_is_known_by_its_type_message_and_line():
    def failure(line):
        return diagnosis_of(f"RuleException:\nKeyError in file \"/w/Snakefile\", line {line}:\n'MemoryError'\n")

    assert (failure(24).cause, failure(24).evidence) == ("error", "KeyError: 'MemoryError'")
    assert failure(24).fingerprint != failure(25).fingerprint
    assert diagnosis_of('RuleException:\nMemoryError in file "/w/Snakefile", line 3.\n').cause == "memory"


def test_a_rule_that_failed_on_a_cluster_is_named():
    log = (
        "Building DAG of jobs...\nJob stats:\njob  count\n---  ---\nalign  1\ntotal  1\n"
        "Reason: Missing output files: a.bam\nSubmitted job 3 with external jobid '77'.\n"
        "Error in rule align:\n    jobid: 3\n    cluster_jobid: 77\nremoved all locks\n"
    )
    assert (diagnosis_of(log).cause, diagnosis_of(log).evidence) == ("error", "Error in rule align")
