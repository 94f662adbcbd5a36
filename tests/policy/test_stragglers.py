import pytest

from mulligan.policy.stragglers import find_stragglers


def test_a_row_that_has_run_far_longer_than_its_siblings_is_a_straggler():
    assert find_stragglers([55, 60, 70], {"hung": 3000, "slowish": 200, "new": 5}) == {"hung": 60}


def test_several_rows_can_hang_together():
    assert len(find_stragglers([60] * 10, dict.fromkeys(range(10), 3000))) == 10


@pytest.mark.parametrize(
    ("finished", "running"),
    [
        pytest.param([60, 60], [3000], id="too few have finished"),
        pytest.param([0.01] * 50, [5], id="it has run for only seconds"),
        pytest.param([1, 1, 2], [3600] * 400, id="only the empty inputs have finished"),
        pytest.param([60] * 70 + [3000] * 30, [3500], id="many rows were as slow"),
        pytest.param([3600] * 3, [1] * 100 + [3000], id="many rows have just started"),
    ],
)
def test_no_row_is_a_straggler_if(finished, running):
    assert find_stragglers(finished, dict(enumerate(running))) == {}
