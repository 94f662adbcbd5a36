"""RetryState carries a history from one decision to the next, for callers that have no ledger."""

import pytest

from mulligan.model.decisions import Action
from mulligan.model.errors import InputError
from mulligan.model.evidence import Basis, Cause, Diagnosis
from mulligan.model.pools import Pool, Step
from mulligan.model.resources import GIB, Resources
from mulligan.model.retry import Retry
from mulligan.policy.retry_policy import RetryPolicy
from mulligan.policy.retry_state import RetryState, give_up_instead

OUT_OF_MEMORY = Diagnosis(Cause.MEMORY, "it was killed", Basis.RULE)


def start(memory):
    ladder = (Step(Pool("small", max=Resources(memory=4 * GIB))),)
    return RetryState.start(RetryPolicy.of(ladder, Retry()), Resources(memory=memory), now=0)


def test_each_state_remembers_the_failures_before_it():
    first = start(GIB)
    second = first.after(first.decide(OUT_OF_MEMORY, now=1, jitter=0))
    third = second.after(second.decide(OUT_OF_MEMORY, now=2, jitter=0))
    states = [first, second, third]
    assert [state.placement.resources.memory // GIB for state in states] == [1, 2, 4]
    assert [sum(each.count for each in state.history.failures) for state in states] == [0, 1, 2]
    assert third.decide(OUT_OF_MEMORY, now=3, jitter=0).action is Action.GIVE_UP


def test_a_size_that_fits_no_step_is_refused():
    with pytest.raises(InputError, match="No attempt can start"):
        start(8 * GIB)


def test_a_servers_wait_is_the_least_wait():
    assert start(GIB).decide(OUT_OF_MEMORY, now=1, jitter=0, retry_after=30).wait == 30


def test_an_overruled_retry_still_counts_its_failure():
    retry = start(GIB).decide(OUT_OF_MEMORY, now=1, jitter=0)
    overruled = give_up_instead(retry, "its input is used up")
    assert (overruled.action, overruled.placement) == (Action.GIVE_UP, None)
    assert overruled.reason == "give up: its input is used up"
    assert overruled.history == retry.history
