from concurrent.futures import wait

import pytest

from mulligan import MulliganError
from mulligan.api.background_run import BackgroundRun, RunClosedError
from mulligan.engine.controller import Controller
from mulligan.engine.loader import RunLoader
from support import logged, until, wait_until

pytestmark = pytest.mark.slow


def test_each_job_gets_its_outcome_and_one_that_gave_up_says_why(here):
    with BackgroundRun({"defaults": {"retry": 0}}) as run, run.batch():
        good = run.submit("good", {"run": "true"})
        bad = run.submit("bad", {"run": "echo 'KeyError: 3' >&2; exit 1"})
    assert good.result().succeeded
    assert not bad.result().succeeded
    assert bad.result().why == here("why", "bad").stdout.rstrip()
    assert "KeyError: 3" in bad.result().why
    assert "run its program again" in here("status").stdout


def test_a_named_run_reuses_a_success_and_tries_a_failure_again(here):
    for _ in range(2):
        with BackgroundRun({"defaults": {"retry": 0}}, name="kept", slots=1) as run:
            assert run.submit("good", logged()).result().succeeded
            assert not run.submit("bad", logged("false")).result().succeeded
    assert here.lines("ran") == ["good", "bad", "bad"]


def test_a_known_job_runs_again_if_it_is_edited_or_asked_to_but_not_if_it_is_resized(here):
    with BackgroundRun(name="kept") as run:
        run.submit("job", logged()).result()
        assert run.submit("job", logged(resources={"memory": "100M"})).result().succeeded
        assert len(here.lines("ran")) == 1
        assert run.submit("job", logged(), again=True).result().succeeded
        assert run.submit("job", logged("echo edited")).result().succeeded
    assert len(here.lines("ran")) == 3


def test_what_an_earlier_program_left_waiting_starts_only_if_it_is_asked_for(here):
    run = BackgroundRun(name="kept", slots=1)
    first = run.submit("first", logged(until("go")))
    run.submit("second", logged())
    wait_until(lambda: here.lines("ran"))
    run.detach()
    assert isinstance(first.exception(), RunClosedError)
    here.write("go")
    with BackgroundRun(name="kept", slots=1) as run:
        run.submit("third", logged())
    assert here.lines("ran") == ["first", "third"]
    assert here.status()["state"] == "succeeded"


def test_an_earlier_programs_job_does_not_run_if_it_is_cancelled_as_it_is_asked_for(here):
    with BackgroundRun({"defaults": {"retry": 0}}, name="kept") as run:
        run.submit("job", logged("false"))
    with BackgroundRun({"defaults": {"retry": 0}}, name="kept") as run, run.batch():
        future = run.submit("job", logged("false"))
        run.cancel("job")
    assert future.result().state == "cancelled"
    assert here.lines("ran") == ["job"]


def test_a_fresh_run_reuses_nothing_of_the_last_of_its_name(here):
    for _ in range(2):
        with BackgroundRun(name="nightly", fresh=True) as run:
            assert run.submit("a", logged()).result().last_attempt.number == 1
    assert here.lines("ran") == ["a", "a"]


def test_unnamed_runs_share_nothing(here):
    with BackgroundRun() as one, BackgroundRun() as other:
        wait([run.submit("job", logged()) for run in (one, other)])
    assert here.lines("ran") == ["job", "job"]


def test_a_job_is_cancelled_by_its_future_until_it_starts_and_by_the_run_after_that(here):
    with BackgroundRun(slots=1) as run:
        running = run.submit("running", logged(until("never")))
        waiting = run.submit("waiting", logged())
        wait_until(running.running)
        assert not running.cancel()
        assert waiting.cancel()
        assert wait([waiting], timeout=0).done
        run.cancel("running")
        assert running.result().state == "cancelled"
    assert here.states() == {"running": "cancelled", "waiting": "cancelled"}


def test_a_cancelled_job_is_not_launched_before_the_controller_has_taken_the_request(here):
    with BackgroundRun(slots=1) as run:
        first = run.submit("first", logged(until("go")))
        second = run.submit("second", logged())
        run.flush()
        with run.batch():  # No request is taken until it ends.
            assert second.cancel()
            here.write("go")
            first.result()
    assert here.history("second", "cause") == []


def test_a_controller_that_dies_fails_every_waiter(here, monkeypatch):
    run = BackgroundRun()
    future = run.submit("job", {"run": until("never")})
    monkeypatch.setattr(Controller, "_wait", lambda _: 1 / 0)
    assert "division by zero" in str(future.exception(timeout=30))
    with pytest.raises(RunClosedError, match="division by zero"):
        run.submit("another", {"run": "true"})
    run.close()


def test_settings_come_from_a_jobs_file_without_jobs(here):
    here.write("settings.yaml", "defaults: {env: {COLOUR: teal}}")
    with BackgroundRun("settings.yaml") as run:
        run.submit("job", {"run": 'echo "$COLOUR" > colour'})
        with pytest.raises(MulliganError, match="resorces"):
            run.submit("typo", {"run": "true", "resorces": {}})
    assert here.lines("colour") == ["teal"]
    here.write("settings.yaml", "jobs: {own: {run: 'true'}}")
    with pytest.raises(MulliganError, match="cannot have jobs"):
        BackgroundRun("settings.yaml")


def test_finished_jobs_that_are_asked_for_one_by_one_do_not_each_load_the_run(here, monkeypatch):
    def ask(**defaults):
        with BackgroundRun({"defaults": defaults}, name="kept") as run:
            assert all(run.submit(str(number), logged()).result().succeeded for number in range(20))

    ask()
    loads = []
    build = RunLoader._build
    monkeypatch.setattr(RunLoader, "_build", lambda *args: loads.append(1) or build(*args))
    ask()
    assert len(loads) < 10
    assert (len(here.lines("ran")), len(here.states())) == (20, 20)
    ask(env={"MODE": "new"})
    assert len(here.lines("ran")) == 40
