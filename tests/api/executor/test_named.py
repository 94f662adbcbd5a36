"""A named Executor never makes a finished call again, and never gives a value that is out of date."""

import os
import stat
import sys
from pathlib import Path

import pytest

import mulligan
from support import wait_until
from support.programs import run_program, start_program

pytestmark = pytest.mark.slow

SWEEP = """
    import dataclasses, os, sys, time
    import mulligan

    @dataclasses.dataclass
    class Score:
        value: int

    def fit(rate, tags):
        with open("ran", "a") as ran:
            print(rate, file=ran)
        while rate > 1 and not os.path.exists("go"):
            time.sleep(0.02)
        return Score(rate * 10)

    with mulligan.Executor(2, name="sweep") as pool:
        assert len(sys.argv) == 1, "it fails early"
        scores = list(pool.map(fit, [1, 1, 2, 3, 4], [{"a", "b", "c"}] * 5))
    assert scores == [Score(10), Score(10), Score(20), Score(30), Score(40)], scores
"""


def named(function, *args, **keywords):
    with mulligan.Executor(name="kept", **keywords) as pool:
        return pool.submit(function, *args).result()


def kill_midway(project, program):
    with start_program(project, program) as process:
        wait_until(lambda: len(project.lines("ran")) == 4)
        process.kill()


def test_after_kill_9_live_calls_are_picked_up_and_none_runs_twice(project):
    program = project.write("sweep.py", SWEEP)
    kill_midway(project, program)
    assert "it fails early" in run_program(project, program, "--wrong", expect=1)
    assert sorted(project.states().values()) == ["running", "running"]
    with start_program(project, program) as process:
        wait_until(lambda: len(project.states()) == 5)
        project.write("go")
        assert process.communicate() == ("", "")
    run_program(project, program)
    assert sorted(project.lines("ran")) == ["1", "1", "2", "3", "4"]
    assert project.status()["state"] == "succeeded"
    for command in ["why"], ["logs", next(iter(project.states()))], ["report", "-o", "page.html"]:
        project(*command)


def test_live_calls_of_an_edited_function_are_not_adopted_and_are_cancelled(project):
    kill_midway(project, project.write("sweep.py", SWEEP))
    run_program(project, project.write("sweep.py", SWEEP.replace("rate > 1", "rate > 9")))
    assert len(project.lines("ran")) == 9
    assert list(project.states().values()) == ["succeeded"] * 5
    project.wait_for_rest()


@pytest.fixture
def modules(here, monkeypatch):
    """Make the project's modules importable, and forget them afterwards."""
    monkeypatch.syspath_prepend(here.path)
    yield here
    for name in [name for name in sys.modules if name.startswith("lab")]:
        del sys.modules[name]


@pytest.mark.parametrize("how", ["from . import constants", "constants = __import__('lab.constants').constants"])
def test_an_edit_to_a_module_that_it_imports_makes_a_call_again_and_an_edit_to_another_does_not(modules, how):
    modules.write("lab/model.py", f"import os\ndef fit():\n    {how}\n    return constants.RATE, os.getpid()")
    modules.write("lab/constants.py", "RATE = 1")
    modules.write("lab/plots.py", "")
    from lab.model import fit

    first = named(fit)
    modules.write("lab/plots.py", "COLOUR = 1")
    assert named(fit) == first
    modules.write("lab/constants.py", "RATE = 2")  # With the same size, and most likely in the same second.
    second = named(fit)
    assert (first[0], second[0]) == (1, 2)
    assert named(fit) == second


def test_a_call_runs_the_source_that_it_was_submitted_with(modules):
    modules.write("lab.py", "RATE = 1")

    def rate():
        import lab

        return lab.RATE

    with mulligan.Executor(1, name="kept") as pool:
        pool.submit_command("until grep -q 2 lab.py; do sleep 0.02; done")
        before = pool.submit(rate)
        modules.write("lab.py", "RATE = 2")
        assert (before.result(), pool.submit(rate).result()) == (1, 2)


def test_a_package_that_was_installed_from_a_directory_is_part_of_the_project(project):
    site = "env/site-packages"
    project.write(f"{site}/lab-1.dist-info/direct_url.json", '{"url": "file:///src", "dir_info": {}}')
    project.write(f"{site}/lab-1.dist-info/INSTALLER", "pip")
    project.write(f"{site}/lab-1.dist-info/RECORD", "lab.py,,")
    project.env["PYTHONPATH"] = str(project.path / site)
    code = "import lab, mulligan; print(mulligan.Executor(name='kept').submit(lab.rate).result())"
    for rate in "1", "22":
        project.write(f"{site}/lab.py", f"def rate(): return {rate}")
        assert run_program(project, "-c", code) == rate


def test_a_failed_call_is_made_again_by_the_next_program(here):
    with pytest.raises(FileNotFoundError):
        named(Path("data").read_text)
    here.write("data", "found")
    assert named(Path("data").read_text) == "found"


def test_calls_that_were_held_are_made_by_the_next_program(here):
    with mulligan.Executor(name="kept") as pool:
        futures = [pool.submit(Path("data").read_text) for _ in range(20)]
    assert any("is held" in str(future.exception()) for future in futures)
    here.write("data", "found")
    with mulligan.Executor(name="kept") as pool:
        futures = [pool.submit(Path("data").read_text) for _ in range(20)]
    assert {future.result() for future in futures} == {"found"}


def test_new_variables_or_sources_make_a_call_again_and_a_new_size_does_not(here):
    here.write("data", "1")
    keys = {"env": {"MODE": "a"}, "sources": "data"}
    first = named(os.getpid, **keys)
    assert named(os.getpid, **keys, resources={"memory": "100M"}) == first
    here.write("data", "22")
    second = named(os.getpid, **keys)
    assert len({first, second, named(os.getpid, **keys | {"env": {"MODE": "b"}})}) == 3


def test_an_attempt_that_is_killed_while_it_writes_its_value_leaves_none(here):
    class Fatal:
        def __reduce__(self):
            if os.environ["MULLIGAN_ATTEMPT"] == "1":
                os.kill(os.getpid(), 9)
            return str, ("whole",)

    assert named(lambda: [os.urandom(1 << 20), Fatal()], retry={"backoff": "0s"})[1] == "whole"


def test_a_value_that_is_gone_or_damaged_is_made_again(here):
    named(os.urandom, 100)
    next(here.path.rglob("answer.1")).unlink()
    named(os.urandom, 100)
    os.truncate(next(here.path.rglob("answer.2")), 60)
    with pytest.raises(mulligan.MulliganError, match="cannot be loaded"):
        named(os.urandom, 100)
    assert len(named(os.urandom, 100)) == 100


def test_a_command_runs_again_only_after_a_newer_result(here):
    for text in "a", "a", "b":
        with mulligan.Executor(name="kept") as pool:
            pool.submit(Path("scores").write_text, text).result()
            pool.submit_command("cat scores >> plots").result()
    assert here.read("plots") == "ab"


def test_pickles_are_private_and_one_that_others_could_have_written_is_not_loaded(here):
    usual_mask = os.umask(0)
    try:
        first = named(os.getpid)
    finally:
        os.umask(usual_mask)
    [calls] = here.path.glob(".mulligan/runs/*/calls")
    ours = [path for path in [calls, *calls.rglob("*")] if "__pycache__" not in path.parts]  # Python makes that.
    assert {stat.S_IMODE(path.stat().st_mode) for path in ours} == {0o600, 0o700}
    next(calls.rglob("answer.1")).chmod(0o666)
    assert named(os.getpid) != first
    calls.chmod(0o777)
    with pytest.raises(mulligan.MulliganError, match="others can write to it"):
        named(os.getpid)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_pickle_is_not_loaded(here):
    first = named(os.getpid)
    os.chown(next(here.path.rglob("answer.1")), 24680, 24680)
    assert named(os.getpid) != first


def test_the_example_cures_its_failure_and_is_not_run_twice(project):
    example = Path(__file__).parents[3] / "examples/executor/sweep.py"
    assert [run_program(project, example) for _ in range(2)] == ["[10, 20, 130]"] * 2
    causes = [[attempt["cause"] for attempt in job["attempts"]] for job in project.status()["jobs"]]
    assert causes == [[None], [None], ["memory", None]]


def test_a_variable_that_the_code_names_makes_a_call_again_and_no_other_does(modules, monkeypatch):
    modules.write("lab.py", "import os\ndef fit(): return os.getenv('MODE'), os.getenv('API_TOKEN') and os.getpid()")
    from lab import fit

    monkeypatch.setenv("API_TOKEN", "the-first-token")
    first = named(fit)
    monkeypatch.setenv("API_TOKEN", "the-second-token")
    monkeypatch.setenv("UNREAD", "new")
    assert named(fit) == first
    for mode in "ab":
        monkeypatch.setenv("MODE", mode)
        assert (named(fit)[0], named(lambda: os.environ["MODE"])) == (mode, mode)


def test_a_variable_whose_name_is_computed_makes_a_call_again_but_a_copy_of_them_all_does_not(here, monkeypatch):
    def fit(prefix):
        assert dict(os.environ) == os.environ.copy()
        return os.getenv(f"{prefix}_RATE"), os.getpid()

    monkeypatch.setenv("UNREAD", "old")
    unset = named(fit, "FIT")
    monkeypatch.setenv("FIT_RATE", "0.1")
    first = named(fit, "FIT")
    monkeypatch.setenv("UNREAD", "new")
    assert (unset[0], first[0], named(fit, "FIT")) == (None, "0.1", first)
    monkeypatch.setenv("FIT_RATE", "0.2")
    assert named(fit, "FIT")[0] == "0.2"


def test_a_pool_that_an_earlier_program_named_can_be_renamed(here):
    for name, command in ("old", "echo 1 >> ran"), ("new", "echo 2 >> ran"), ("old", "echo 3 >> ran"):
        with mulligan.Executor(name="kept", pools={name: {}}) as pool:
            pool.submit_command(command, pool=name)
        assert list(here.states().values()) == ["succeeded"]
    assert here.lines("ran") == ["1", "2", "3"]


def test_a_module_that_reads_the_command_line_sees_the_programs_own(modules, monkeypatch):
    parser = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--rate', default='default')"
    modules.write("options.py", f"{parser}\nRATE = parser.parse_args().rate\ndef fit(): return RATE")
    monkeypatch.setattr(sys, "argv", ["sweep.py"])
    from options import fit

    pids = set()
    for rate in "12":
        monkeypatch.setattr(sys, "argv", ["sweep.py", "--rate", rate])
        assert named(fit) == rate
        pids.add(named(os.getpid))
    assert len(pids) == 1
