"""Rules, then the platform's verdict, measurements, the exit status and the log."""

import pytest

from mulligan.diagnosis import diagnose
from mulligan.model.evidence import Basis, Cause, Evidence, Verdict
from mulligan.model.resources import GIB, Resources
from mulligan.model.retry import Rule

DISK_FULL = "write error: No space left on device\n"
LIMIT = Resources(memory=4 * GIB)


def diagnosis_of(rules=(), **facts):
    found = diagnose(Evidence(**facts), rules)
    return found.cause, found.basis


def test_each_kind_of_evidence_outranks_the_next():
    facts = {"exit_code": 137, "log": DISK_FULL, "limits": LIMIT, "peak_memory": 4 * GIB}
    preempted = Verdict(Cause.PREEMPTED, "Slurm reported PREEMPTED")
    assert diagnosis_of([Rule(Cause.NODE, "space")], verdict=preempted, **facts) == ("node", Basis.RULE)
    assert diagnosis_of(verdict=preempted, **facts) == ("preempted", Basis.PLATFORM)
    assert diagnosis_of(**facts) == ("memory", Basis.MEASUREMENT)
    assert diagnosis_of(exit_code=127, log=DISK_FULL) == ("config", Basis.EXIT_STATUS)
    assert diagnosis_of(exit_code=1, log=DISK_FULL) == ("disk", Basis.LOG)


@pytest.mark.parametrize(
    ("exit_code", "expected"),
    [
        (124, "timeout"),
        (126, "config"),
        (127, "config"),
        (130, "cancelled"),
        (132, "node"),
        (134, "error"),
        (137, "memory"),
        (-9, "memory"),
        (265, "memory"),
        (139, "error"),
        (143, "unknown"),
        (152, "timeout"),
        (153, "disk"),
        (50001, "preempted"),
    ],
)
def test_a_status_by_itself(exit_code, expected):
    assert diagnosis_of(exit_code=exit_code, log="step 4 of 9\n") == (expected, Basis.EXIT_STATUS)


@pytest.mark.parametrize("exit_code", [124, 134, 137, 139, 143])
def test_an_ambiguous_status_yields_to_a_clear_log(exit_code):
    assert diagnosis_of(exit_code=exit_code, log=DISK_FULL) == ("disk", Basis.LOG)


def test_a_status_does_not_yield_to_trouble_that_the_job_outlived():
    assert diagnosis_of(exit_code=137, log="Connection refused\nstep 4 of 9\n")[0] == "memory"


def test_a_kill_far_below_the_limit_is_not_memory():
    killed = {"exit_code": 137, "limits": LIMIT, "peak_memory": GIB // 10}
    assert diagnosis_of(**killed) == ("unknown", Basis.MEASUREMENT)
    assert diagnosis_of(log="Killed\n", **killed) == ("unknown", Basis.MEASUREMENT)
    assert diagnosis_of(log="Detected 1 oom_kill event in StepId=2.batch\n", **killed)[0] == "memory"


def test_a_high_peak_does_not_explain_an_ordinary_failure():
    assert diagnosis_of(exit_code=1, log="KeyError: 'a'", limits=LIMIT, peak_memory=4 * GIB) == ("error", Basis.LOG)


@pytest.mark.parametrize("log", ["", " \n\n", "\x1b[0m\n"])
@pytest.mark.parametrize("exit_code", [1, None])
def test_silence_is_unknown_and_has_no_fingerprint(log, exit_code):
    found = diagnose(Evidence(exit_code=exit_code, log=log))
    assert (found.cause, found.basis, found.fingerprint) == ("unknown", Basis.NOTHING, None)


def test_unmatched_text_is_an_error():
    found = diagnose(Evidence(exit_code=3, log="starting\nthe frobnicator is askew\n"))
    assert (found.cause, found.evidence) == ("error", "the frobnicator is askew")


def test_missing_outputs_are_an_error_unless_the_log_names_a_cause():
    found = diagnose(Evidence(exit_code=0, log="done\n", missing_outputs=("a.bam", "a.bai")))
    assert (found.cause, found.evidence) == ("error", "exit 0, but it did not write a.bam and 1 more")
    assert diagnosis_of(exit_code=0, log=DISK_FULL, missing_outputs=("a.bam",)) == ("disk", Basis.LOG)


def test_a_verdict_takes_its_advice_from_a_log_that_agrees():
    verdict = Verdict(Cause.MEMORY, "OOMKilled")
    assert "-Xmx" in diagnose(Evidence(exit_code=1, verdict=verdict, log="OutOfMemoryError: Java heap space")).advice


def test_a_command_that_could_not_be_read_is_the_fault_of_its_node():
    unreadable = Evidence(exit_code=126, log="run.sh: line 2: /usr/bin/sort: Input/output error")
    misspelt = Evidence(exit_code=127, log="Out of memory\nrun.sh: line 2: sotr: command not found")
    assert (diagnose(unreadable).cause, diagnose(misspelt).cause) == ("node", "config")
