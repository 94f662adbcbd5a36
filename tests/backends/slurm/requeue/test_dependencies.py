"""What a dependant's dependency is set to, by where the jobs that it names stand."""

import pytest

from mulligan.backends.slurm.requeue.dependencies import Dependency, Parent, Standing, repaired, with_lost_terms

PARENTS = {
    "1": [Parent("1", Standing.QUEUED, is_exposed=True)],
    "2": [Parent("2", Standing.PARKED)],
    "3": [Parent("3", Standing.OVER)],
    "4": [Parent("4", Standing.UNDECIDED, is_exposed=True)],
    "5": [Parent("5_0", Standing.SUCCEEDED), Parent("5_1", Standing.QUEUED, is_misjudged=True)],
    "6": [Parent("6_0", Standing.PARKED), Parent("6_1", Standing.QUEUED)],
    "7": [Parent("70", Standing.QUEUED, is_misjudged=True)],
    "8": [Parent("8_0", Standing.SUCCEEDED, is_misjudged=True)],
    "9": [Parent("9", Standing.QUEUED)],
}


def repair(now, before=""):
    def find_parents(term):
        return PARENTS.get(term.target, [])

    current = Dependency.parse(now)
    dependency = repaired(current, with_lost_terms(current, Dependency.parse(before), find_parents), find_parents)
    return None if dependency is None else str(dependency)


@pytest.mark.parametrize(
    ("now", "wanted"),
    [
        ("afterok:1(failed),after:99+5(unfulfilled),singleton(unfulfilled)", "afterok:1,after:99+5,singleton"),
        ("afterok:5_*(unfulfilled)", "afterok:5_1"),
        ("afterok:7(failed)", "afterok:70"),
        ("afterok:8_*(failed)", ""),
        ("afterany:2(unfulfilled),afterok:9(unfulfilled)", "afterok:9"),
        ("afternotok:2(unfulfilled)", ""),
        ("afternotok:6_*(unfulfilled)", "afterany:6_1"),
        ("afternotok:5_*(unfulfilled)", "afternotok:5_1"),
        ("afterok:2(unfulfilled)?afternotok:2(unfulfilled)", ""),
        ("afterok:1(failed)?afterok:99(failed)", "afterok:1"),
    ],
)
def test_a_dependency_is_set_again(now, wanted):
    assert repair(now) == wanted


@pytest.mark.parametrize(
    "now",
    [
        "afterok:9(unfulfilled),afterany:1(unfulfilled)",
        "afterok:2(unfulfilled)",
        "afterok:3(failed)",
        "afterok:4(failed)",
        "afterok:1(failed),afterok:99(failed)",  # Slurm may have forgotten 99, which would then count as a success.
        "afterok:3(failed)?afterok:99(failed)",
        "afterok:3(failed)?afterok:9(unfulfilled)",
        "afternotok:8_*(failed)",
    ],
)
def test_a_dependency_that_is_sound_or_has_really_failed_is_left(now):
    assert repair(now) is None


def test_only_a_term_that_a_failure_met_too_early_comes_back():
    assert repair("", before="afterany:1:9") == "afterany:1"
    assert repair("", before="afterok:1?afterok:99") is None
