"""A claim of a shortage grows a job, which costs money, so it must survive the rest of the evidence."""

import pytest

from mulligan.diagnosis import diagnose
from mulligan.diagnosis.classify import GUESS_ADVICE
from mulligan.model.evidence import Evidence

BUG = 'Traceback (most recent call last):\n  File "a.py", line 3, in f\nRuntimeError: the mesh is inverted\n'
RANK_KILLED = "mpirun noticed that process rank 1 with PID 0 on node n1 exited on signal 9 (Killed).\n"
GPU_REQUEST = "CUDA out of memory. Tried to allocate {} GiB."

# The cause of the first log, and of the second, which differs only in what should decide.
PAIRS = {
    "the reason comes last": (
        ("config", "failed to allocate memory for the ring: Permission denied"),
        ("disk", "java.io.FileNotFoundException: /tmp/a (No space left on device)"),
    ),
    "a limit that is built in": (
        ("error", "Memory allocation failure: integer overflow"),
        ("memory", "Memory allocation failure"),
    ),
    "a request that is refused": (
        ("config", "time limit 4320 exceeds the limit of partition short"),
        ("timeout", "Job 4 has exceeded its time limit"),
    ),
    "a guess": (
        ("error", BUG + "This is probably because it ran out of memory"),
        ("memory", "The solver failed\nThis is probably because it ran out of memory"),
    ),
    "one suspect of many": (
        ("error", "ERROR: bad allele\nThe file is damaged, or out of memory"),
        ("disk", "sqlite3.OperationalError: database or disk is full\n" + BUG),
    ),
    "a warning": (
        ("error", "WARNING: not enough memory for the fast path\n" + BUG),
        ("memory", "WARNING: not enough memory, retrying\n" + BUG),
    ),
    "a launcher's kill": (("error", BUG + RANK_KILLED), ("memory", RANK_KILLED)),
    "a size that no GPU has": (("error", GPU_REQUEST.format(3725)), ("gpu_memory", GPU_REQUEST.format(37))),
    "a month is no hedge": (
        ("error", "12:00:00 there may be no space left on device\n" + BUG),
        ("disk", "May 12 12:00:00 n1 sort: No space left on device\n" + BUG),
    ),
}


@pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)
def test_only_a_real_shortage_is_taken_for_one(pair):
    for expected, log in pair:
        assert diagnose(Evidence(exit_code=1, log=log)).cause == expected, log


def test_an_exception_explains_the_status_of_a_launcher_that_killed_the_other_ranks():
    assert diagnose(Evidence(exit_code=137, log=BUG + RANK_KILLED)).cause == "error"


def test_a_cause_that_is_only_hinted_at_says_so():
    hinted = diagnose(Evidence(exit_code=1, log="error: this mesh needs more ram"))
    stated = diagnose(Evidence(exit_code=1, log="MemoryError"))
    assert (hinted.cause, stated.cause) == ("memory", "memory")
    assert hinted.advice.startswith(GUESS_ADVICE)
    assert GUESS_ADVICE not in stated.advice


@pytest.mark.parametrize(
    "message",
    ["swap acceptance is too low", "not enough volume left in well B3", "particle lifetime exceeded the table"],
)
def test_the_words_of_a_science_are_not_a_shortage(message):
    assert diagnose(Evidence(exit_code=1, log=f"Error: {message}")).cause == "error"
