"""Reconstructions of public failure reports. labelled/METHOD.md says how they were made.

The held-out set is left out on purpose: a set that every change must pass is being tuned on.
"""

import json
import re
from pathlib import Path

import pytest

from mulligan.diagnosis import diagnose
from mulligan.model.evidence import Evidence

LABELLED = Path(__file__).parent / "labelled"
KNOWN_MISSES = {
    "batch-pull-context-canceled",  # Nothing says why the pull was cancelled.
    "buildomat-agent-fatal",  # No signature knows this tool, and its words alone would only be a guess.
    "k8s-webhook-denied-no-limits",  # It is taken for an `error`, which is not retried either.
    "grpc-503-tuple-in-host-name",  # Only a reading of the host's name shows that it can never resolve.
    "ld-bare-exit-1",  # Labelled `unknown`, but a program that reports a failure in any words is an `error` here.
    "sge-qacct-37-vmem",  # The message names three limits, and only a comparison of figures tells which was reached.
}
CASES = [
    json.loads(line)
    for name in ("tuned_on_core.jsonl", "tuned_on.jsonl")
    for line in (LABELLED / name).read_bytes().splitlines()
]
PROGRESS = "".join(f"2026-03-01 06:00:00 INFO processed {number} of 900 records\n" for number in range(120))
DISGUISES = {
    "after much progress": lambda log: PROGRESS + log,
    "in colour, with CRLF": lambda log: "".join(f"\x1b[31m{line}\x1b[0m\r\n" for line in log.split("\n")),
    "with time stamps": lambda log: "".join(f"2026-03-01T06:00:00.123Z {line}\n" for line in log.split("\n")),
}


def is_right(case, cause):
    accepted = {case["cause"], *case["also"]}
    return cause in accepted or (cause == "unknown" and "error" in accepted)


def misses(cases, disguise=str):
    found = ((case, diagnose(Evidence(exit_code=case["exit_code"], log=disguise(case["log"])))) for case in cases)
    return {case["id"] for case, diagnosis in found if not is_right(case, diagnosis.cause)}


@pytest.mark.slow
def test_each_case_gets_its_cause():
    assert misses(CASES) == KNOWN_MISSES


@pytest.mark.parametrize(("turn", "disguise"), list(enumerate(DISGUISES.values())), ids=DISGUISES)
def test_a_disguise_changes_no_cause(turn, disguise):
    """Each case wears one, which keeps the tests quick."""
    assert misses(CASES[turn :: len(DISGUISES)], disguise) <= KNOWN_MISSES


def test_the_style_of_newer_slurm_releases_changes_no_cause():
    """They put the time where slurmstepd's name was, and name the signal that cancels a step."""

    def restyled(log):
        log = re.sub(r"slurmstepd\S*: error:", "[2026-03-01T06:00:00.123] error:", log)
        return re.sub(r"(STEP .* CANCELLED AT \S+) \*", r"\1 DUE to SIGNAL Killed *", log)

    cases = [case for case in CASES if "slurmstepd" in case["log"]]
    assert cases
    assert misses(cases, restyled) <= KNOWN_MISSES
