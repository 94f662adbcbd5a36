import asyncio
import concurrent.futures
import dataclasses
import email.utils
import functools
import inspect
import logging
import random
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

import mulligan

pytestmark = pytest.mark.usefixtures("waits")


class Flaky:
    """A function that raises each of these errors in turn, and then returns how often it was called."""

    def __init__(self, *errors):
        self.errors = list(errors)
        self.calls = 0

    def __call__(self):
        self.calls += 1
        if self.errors:
            raise self.errors.pop(0)
        return self.calls


def calls_until_giving_up(error, /, *policy, **keywords):
    flaky = Flaky(*[error] * 100)
    with pytest.raises(type(error)) as raised:
        mulligan.retry(*policy, **keywords)(flaky)()
    assert raised.value is error
    return flaky.calls


def test_the_wrapper_keeps_the_functions_name_and_signature():
    @mulligan.retry
    def add(a: int, *, b: int = 2) -> int:
        """Adds."""
        return a + b

    assert (add(1, b=3), add.__name__, add.__doc__) == (4, "add", "Adds.")
    assert str(inspect.signature(add)) == "(a: int, *, b: int = 2) -> int"


@pytest.mark.parametrize(
    ("error", "policy", "calls"),
    [
        (ConnectionResetError("reset"), {}, 9),
        (KeyError("x"), {}, 2),
        (KeyError("x"), {"error": 3}, 4),
        (KeyError("x"), {"only": ["transient"]}, 1),
        (ConnectionResetError("reset"), {"retries": 0}, 1),
        (ConnectionResetError("reset"), {"max_attempts": 3}, 3),
        (subprocess.CalledProcessError(127, "nope"), {"retries": 5}, 1),
        (KeyError("x"), {"rules": [{"exception": LookupError, "cause": "config"}]}, 1),
        (KeyError("x"), {"rules": [{"when": lambda error: "x" in error.args, "cause": "transient"}]}, 9),
        (KeyError("x"), {"rules": [{"when": lambda error: error.absent, "cause": "transient"}]}, 2),
    ],
)
def test_the_cause_and_the_policy_decide(error, policy, calls):
    assert calls_until_giving_up(error, policy) == calls_until_giving_up(error, **policy) == calls


def test_a_count_is_a_policy():
    assert calls_until_giving_up(KeyError("x"), 4) == 5
    assert mulligan.retry("unlimited")(Flaky(*[KeyError("x")] * 40))() == 41


def test_giving_up_leaves_the_history_in_a_note_and_the_log(caplog):
    last = KeyError("x")
    with pytest.raises(KeyError), caplog.at_level(logging.INFO):
        mulligan.retry(Flaky(TimeoutError(), KeyError("x"), last))()
    [note] = last.__notes__
    assert note.startswith(
        "mulligan gave up on Flaky after 3 attempts:\n  attempt 1: transient: TimeoutError -> retry in"
    )
    assert note.endswith("attempt 3: error: KeyError: 'x' -> give up: it failed in the same way twice")
    assert last.__context__ is None
    logged = [(record.name, record.levelname, record.mulligan["cause"]) for record in caplog.records]
    assert logged == [
        ("mulligan", "WARNING", "transient"),
        ("mulligan", "WARNING", "error"),
        ("mulligan", "ERROR", "error"),
    ]


def test_awkward_exceptions_are_still_the_ones_raised():
    @dataclasses.dataclass(frozen=True)
    class FrozenError(Exception):
        def __str__(self):
            raise RuntimeError

    assert calls_until_giving_up(FrozenError()) == 2


def test_default_waits_total_under_a_minute_whatever_goes_wrong(waits, monkeypatch):
    monkeypatch.setattr(random.SystemRandom, "random", lambda _: 1.0)
    rules = [{"log": f"is {cause}$", "cause": cause} for cause in mulligan.Cause]
    slowest = ["transient"] * 8 + ["capacity"] * 4 + ["unknown"] * 2 + ["error"] * 2
    for causes in [slowest + slowest, slowest[::-1] * 2, *([cause] * 30 for cause in mulligan.Cause)]:
        waits.clear()
        with pytest.raises(RuntimeError):
            mulligan.retry(rules=rules, stop_on_repeat=False)(Flaky(*(RuntimeError(f"is {c}") for c in causes)))()
        assert sum(waits) < 60


def test_written_waits_are_honoured_and_test_mode_removes_them(waits):
    policy = {"retries": 3, "backoff": {"initial": "1m", "factor": 3, "jitter": 0}}
    with mulligan.no_waits():
        assert calls_until_giving_up(TimeoutError(), policy) == 4
    assert waits == []
    calls_until_giving_up(TimeoutError(), policy)
    assert waits == [60, 180, 540]


@pytest.mark.parametrize(
    "kind", [KeyboardInterrupt, SystemExit, asyncio.CancelledError, concurrent.futures.CancelledError]
)
def test_interruptions_pass_straight_through(kind):
    error = kind()
    assert calls_until_giving_up(error, 5, rules=[{"exception": BaseException, "cause": "transient"}]) == 1
    assert not hasattr(error, "__notes__")


def test_an_interruption_passes_through_even_if_its_cleaning_up_fails():
    calls = []

    async def work(interruption):
        calls.append(interruption)
        try:
            await interruption()
        finally:
            raise ConnectionResetError("while closing")

    async def press_ctrl_c():
        raise KeyboardInterrupt

    async def be_cancelled():
        asyncio.current_task().cancel()
        await asyncio.Future()

    async def time_out():
        async with asyncio.timeout(0):
            await asyncio.Future()

    for interruption in (press_ctrl_c, be_cancelled, time_out):
        with pytest.raises(ConnectionResetError):
            asyncio.run(mulligan.retry(1, backoff="0s")(work)(interruption))
    assert calls == [press_ctrl_c, be_cancelled, time_out, time_out]


def test_async_work_behind_a_plain_function_is_retried():
    async def work(flaky):
        return flaky()

    flaky = Flaky(TimeoutError())
    assert asyncio.run(mulligan.retry(backoff="0s")(lambda: work(flaky))()) == 2


def test_an_exception_that_is_raised_again_keeps_one_history():
    error = KeyError("x")
    calls_until_giving_up(error)
    calls_until_giving_up(error, 0)
    assert [note.splitlines()[0] for note in error.__notes__] == ["mulligan gave up on Flaky after 1 attempt:"]


def test_what_the_caller_is_handling_is_not_blamed():
    try:
        raise OSError(28, "No space left on device")
    except OSError:
        assert calls_until_giving_up(KeyError("x"), disk=5) == 2


def test_jitter_leaves_a_seeded_generator_alone():
    state = random.getstate()
    calls_until_giving_up(TimeoutError())
    assert random.getstate() == state


def test_async_functions_wait_without_blocking_and_can_be_cancelled():
    async def call(flaky):
        return flaky()

    async def main():
        assert await mulligan.retry(backoff="0s")(functools.partial(call, Flaky(TimeoutError())))() == 2
        flaky = Flaky(TimeoutError())
        task = asyncio.create_task(mulligan.retry(backoff="1h")(call)(flaky))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        assert flaky.calls == 1

    asyncio.run(main())
    assert inspect.iscoroutinefunction(mulligan.retry(call))


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"transeint": 3}, 'Did you mean "transient"'),
        ({"retries": -1}, "0 or more"),
        ({"backoff": 5}, "has no unit. Write 5s"),
        ({"only": ["oom"]}, 'Did you mean "memory"'),
        ({"on": KeyError}, "Write a rule"),
        ({"policy": {}}, "first argument"),
        ({"ladder": ["spot"]}, "mulligan.attempts"),
        ({"rules": [KeyError]}, "a list of mappings"),
        ({"rules": [{"exception": "KeyError", "cause": "config"}]}, "an exception class"),
        ({"rules": [{"exceptoin": KeyError, "cause": "config"}]}, 'Did you mean "exception"'),
        ({"rules": [{"when": KeyError, "cause": "config"}]}, 'use "exception"'),
        ({"rules": [{"exception": KeyError}]}, 'no "cause"'),
    ],
)
def test_a_bad_policy_is_refused_at_decoration(policy, message):
    with pytest.raises(mulligan.MulliganError, match=message):
        mulligan.retry(policy)
    with pytest.raises(mulligan.MulliganError, match=message):
        mulligan.retry(Flaky(), **policy)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [(lambda: (yield), "generator"), (KeyError, "write a rule"), ((KeyError, OSError), "write a rule")],
)
def test_what_cannot_be_retried_is_refused(wrong, message):
    with pytest.raises(TypeError, match=message):
        mulligan.retry(wrong)


@pytest.mark.parametrize("kind", [classmethod, staticmethod, property, functools.cached_property])
@pytest.mark.parametrize("decorator", [mulligan.retry, mulligan.retry(3)])
def test_the_decorator_must_go_below_a_descriptor(decorator, kind):
    with pytest.raises(TypeError, match=f"Put @{kind.__name__} above"):
        decorator(kind(len))


def test_importing_the_package_imports_nothing_else():
    program = "import sys; before = set(sys.modules); import mulligan; print(*set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["mulligan"]


def test_a_successful_call_imports_neither_the_engine_nor_asyncio():
    program = """
import sys, mulligan
mulligan.retry(lambda: 0)()
print(*{"mulligan.diagnosis"} & set(sys.modules))
rules = [{"exception": KeyError, "cause": "node"}, {"log": "busy", "cause": "node"}]
mulligan.retry(5, backoff={"initial": "1s", "max": "1m"}, only=["node"], rules=rules)(lambda: 0)()
print(*{"asyncio", "click", "sqlite3", "mulligan.engine", "mulligan.ledger"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []


async def later(error):
    return False


@pytest.mark.parametrize("when", [later, functools.partial(later), lambda error: (yield)])
def test_a_rule_that_cannot_answer_at_once_is_refused(when):
    with pytest.raises(mulligan.MulliganError, match="cannot be async"):
        mulligan.retry(rules=[{"when": when, "cause": "transient"}])


def test_a_rule_that_turns_out_to_be_async_does_not_match(caplog):
    assert (
        calls_until_giving_up(KeyError("x"), rules=[{"when": lambda error: later(error.args), "cause": "transient"}])
        == 2
    )
    assert "cannot be async" in caplog.text


def too_many_requests(wait, style="urllib"):
    error = RuntimeError("429 Too Many Requests")
    if style == "urllib":
        error.headers = email.message_from_string(f"Retry-After: {wait}")
    elif style == "requests":
        error.response = SimpleNamespace(status_code=429, headers={"Retry-After": wait})
    else:
        error.response = {"ResponseMetadata": {"HTTPStatusCode": 429, "HTTPHeaders": {"retry-after": wait}}}
    return error


@pytest.mark.parametrize("style", ["urllib", "requests", "boto"])
def test_retry_after_is_the_least_wait(waits, caplog, style):
    date = email.utils.formatdate(time.time() + 300, usegmt=True)
    errors = [too_many_requests(wait, style) for wait in ("30", date, "1", "soon", "-5", "nan")]
    assert mulligan.retry(backoff="2s")(Flaky(*errors))() == 7
    assert waits == [30, pytest.approx(300, abs=30), 2, 2, 2, 2]
    assert "retry in 30s" in caplog.text


def test_a_wait_beyond_the_longest_backoff_gives_up(waits):
    for wait in "3600", "9" * 400:
        with pytest.raises(RuntimeError, match=r"the server asks for a wait of .* the backoff allows 10m"):
            mulligan.retry(Flaky(too_many_requests(wait)))()
    mulligan.retry(backoff={"max": "2h"})(Flaky(too_many_requests("3600")))()
    assert waits == [3600]


def test_notes_and_log_lines_hold_no_secret(caplog, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "s3cr3t" * 300)
    error = ConnectionError(f"db://me:s3cr3t@host, {'s3cr3t' * 300}")
    rules = [{"when": lambda error: {}[str(error)], "cause": "config"}]
    calls_until_giving_up(error, 1, rules=rules)
    for text in error.__notes__[0], caplog.text, mulligan.diagnose(error).evidence:
        assert "db://me:***@host, ***" in text
        assert "s3cr3t" not in text
