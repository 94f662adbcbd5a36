"""The keyword rules, and the guards that keep a guess from growing a job for nothing."""

import pytest

from mulligan.diagnosis import diagnose
from mulligan.diagnosis.classify import GUESS_ADVICE
from mulligan.diagnosis.keyword_fallback import load_keyword_rules, match_keywords
from mulligan.model.evidence import Evidence

BUG = 'Traceback (most recent call last):\n  File "a.py", line 3, in f\nRuntimeError: the mesh is inverted\n'
SHORTAGE = "the solver's heap is depleted"


def cause_of(log, exit_code=1):
    return diagnose(Evidence(exit_code=exit_code, log=log)).cause


@pytest.mark.parametrize("rule", load_keyword_rules(), ids=lambda rule: rule.cause.value)
def test_an_example_shows_its_rule(rule):
    assert match_keywords(rule.examples).rule is rule
    assert cause_of(rule.examples) is rule.cause


def test_a_guess_says_that_it_is_one():
    found = diagnose(Evidence(exit_code=1, log=f"error: {SHORTAGE}\nmake: *** [all] Error 2"))
    assert (found.cause, found.evidence) == ("memory", f"error: {SHORTAGE}")
    assert found.advice.startswith(GUESS_ADVICE)


@pytest.mark.parametrize(
    "log",
    [
        f"{SHORTAGE}\n{BUG}",
        f"{SHORTAGE}\nERROR: row 3 has no id",
        f"{SHORTAGE}\nprocessed 4 of 9\nmake: *** [all] Error 2",
        f"ValueError: {SHORTAGE}",
        f"WARNING: {SHORTAGE}",
        f"error: perhaps {SHORTAGE}",
        f"+ echo {SHORTAGE}",
        "error: the heap is not depleted",
        "error: bad header in /data/heap/depleted/a",
        "error: the heap is fine, but the list of samples for this plate is depleted",
    ],
)
def test_a_shortage_is_guessed_only_from_the_failures_own_plain_words(log):
    assert cause_of(log) == ("unknown" if log.startswith("WARNING") else "error")


def test_a_negation_ends_with_its_clause():
    assert cause_of("error: the hypervisor is not yet functional") == "node"
    assert cause_of("error: no rows, though the hypervisor is functional") == "error"


def test_a_hint_explains_an_abort_but_not_a_segmentation_fault():
    assert cause_of(SHORTAGE, 134) == "memory"
    assert cause_of(SHORTAGE, 139) == "error"


def test_a_command_that_could_not_be_read_is_the_fault_of_its_node():
    assert cause_of("run.sh: line 2: /usr/bin/sort: Input/output error", 126) == "node"
    assert cause_of("Out of memory\nrun.sh: line 2: sotr: command not found", 127) == "config"


@pytest.mark.parametrize(
    "message",
    ["swap acceptance is too low", "not enough volume left in well B3", "particle lifetime exceeded the table"],
)
def test_the_words_of_a_science_are_not_a_shortage(message):
    assert cause_of(f"Error: {message}") == "error"
