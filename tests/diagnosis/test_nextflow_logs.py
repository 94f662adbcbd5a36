"""Of a Nextflow log, only the task that ended the run counts."""

import pytest

from mulligan.diagnosis import diagnose
from mulligan.model.evidence import Diagnosis, Evidence

BANNER = "N E X T F L O W  ~  version 24.04.2\n"
EXITED = "Process `FIT (a)` terminated with an error exit status ({})".format
OTHER_TASK = "Mar-01 06:00:09.000 [Task monitor] ERROR nextflow.Session - OSError: No space left on device\n"


def report(reason: str, error: str = "(empty)", output: str = "(empty)") -> str:
    return (
        f"ERROR ~ Error executing process > 'FIT (a)'\n\nCaused by:\n  {reason}\n\n"
        "Command executed:\n\n  fit || die 'out of memory'\n\nCommand exit status:\n  1\n\n"
        f"Command output:\n  {output}\n\nCommand error:\n  {error}\n\nWork dir:\n  /w/3f/a1\n"
    )


def read(log: str) -> Diagnosis:
    return diagnose(Evidence(exit_code=1, log=log))


@pytest.mark.parametrize("message", ["KeyError: 'depth'", "the header has too few fields"])
def test_the_failed_task_is_read_as_if_it_had_run_alone(message):
    found = read(BANNER + OTHER_TASK + report(EXITED(1), message) + OTHER_TASK)
    alone = read(message)
    assert (found.cause, found.evidence, found.fingerprint) == ("error", message, alone.fingerprint)


def test_a_task_s_standard_output_counts_too():
    assert read(report(EXITED(1), output="CUDA out of memory")).cause == "gpu_memory"


@pytest.mark.parametrize(
    ("reason", "cause"),
    [(EXITED(3), "error"), (EXITED(137), "memory"), ("Process exceeded running time limit (2h)", "timeout")],
)
def test_nextflow_s_reason_is_quoted_if_the_task_gives_none(reason, cause):
    found = read(report(reason, output="tool 1.2"))
    assert (found.cause, found.evidence) == (cause, reason)


def test_the_first_failure_of_the_last_run_counts():
    reports = [report(EXITED(1), f"KeyError: '{name}'") for name in "abc"]
    assert read(BANNER + reports[0] + BANNER + reports[1] + reports[2]).evidence == "KeyError: 'b'"
