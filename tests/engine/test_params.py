"""Runs with params, and sbatch scripts with arguments."""

import json

import pytest

import mulligan
from support import until, wait_until

pytestmark = pytest.mark.slow

RECORD = 'echo "$night" >> ran'


def test_a_value_reaches_commands_and_hooks_as_text(project):
    value = "a b'; touch hacked; $(touch hacked) {night} *"
    jobs = {
        "shell": {"run": 'printf "%s\\n" "$night" > shell'},
        "list": {"run": ["touch", "{night}"], "outputs": ["{night}"]},
    }
    project.jobs(jobs, params=["night"], notify='printf "%s\\n" "$night" > notified')
    project("run", "jobs.yaml", "--param", f"night={value}")
    assert project.lines("shell") == project.lines("notified") == [value]
    assert project.has(value)
    assert not project.has("hacked")


def test_other_values_make_another_run_that_leaves_the_firsts_outputs_alone(project):
    row = {"each": ["x"], "run": f'{RECORD}; touch "$night.$item"', "outputs": ["{night}.{item}"]}
    jobs = {"row": row, "merge": {"run": "true", "needs": "row"}}
    project.jobs(jobs, params={"night": "1"})
    for flags in [], ["--param", "night=2"], ["--param", "night=1"], ["--param=night=2"]:
        project("run", "jobs.yaml", *flags)
    project.jobs({**jobs, "row": row | {"each": ["y"]}}, params={"night": "3"})
    assert "Nothing would run" not in project("check", "jobs.yaml").stdout
    project("run", "jobs.yaml")
    assert project.lines("ran") == ["1", "2", "3"]
    assert all(map(project.has, ["1.x", "2.x", "3.y"]))
    assert "jobs (night=2)" in project("runs").stdout
    assert project.status("--run", "night=2")["params"] == {"night": "2"}


def test_retry_keeps_the_runs_values_when_the_default_has_changed(project):
    jobs = {"a": {"run": f"{RECORD}; test -e fixed", "retry": 0}}
    project.jobs(jobs, params={"night": "1"})
    assert "mulligan retry --run id:1" in project("run", "jobs.yaml", expect=1).stdout
    project.write("fixed")
    project.jobs(jobs, params={"night": "2"})
    project("run", "jobs.yaml")
    assert "jobs (night=1) (id:1)" in project("retry", expect=2).stderr
    project("retry", "--run", "night=1")
    assert project.lines("ran") == ["1", "2", "1"]


@pytest.mark.parametrize("finish", [["run", "jobs.yaml", "--once", "--param", "night=2"], ["resume"]])
def test_an_earlier_night_is_finished_with_its_own_values(project, finish):
    jobs = {"wait": {"run": until("go")}, "record": {"run": RECORD, "needs": "wait"}}
    project.jobs(jobs, params=["night"], name="night-{night}")
    for night in "12":
        project("run", "jobs.yaml", "--once", "--param", f"night={night}")
    project.write("go")
    project.wait_for_rest()
    project(*finish)
    project.wait_for_rest()
    assert sorted(project.lines("ran")) == ["1", "2"]


def test_declaring_another_param_is_an_edit_of_the_same_run(project):
    project.jobs({"a": {"run": RECORD}}, params={"night": "1"})
    project("run", "jobs.yaml")
    project.jobs({"a": {"run": RECORD}}, params={"night": "1", "depth": "2"})
    project("run", "jobs.yaml")
    assert (project.status()["id"], project.lines("ran")) == (1, ["1", "1"])


def test_a_secret_param_is_never_shown(project):
    jobs = {"a": {"run": 'echo "error: $token"; exit 1'}, "none": {"run": "true", "each": "{token}/*.fq"}}
    project.jobs(jobs, params=["token"], name="with-{token}")
    given = ["--param", "token=hunter2hunter2"]
    calls = [["run", "jobs.yaml", "--once", *given], ["resume"], ["check", "jobs.yaml", "--json", *given], ["runs"]]
    for call in [*calls, ["status", "--json"], ["why"]]:
        done = project(*call, expect=None)
        assert "with-***" in done.stdout
        assert "hunter2" not in done.stdout + done.stderr


def test_a_command_takes_any_param_and_python_gives_them_too(project, monkeypatch):
    project("run", "--param", "night=1", "--", "touch", "{night}")
    assert project.has("1")
    in_a_shell = project("run", "--param", "night=1", "--", "sh", "-c", "echo {night}", expect=2)
    assert 'Write "$night"' in in_a_shell.stderr
    assert "NAME=VALUE" in project("run", "--param", "night", "--", "true", expect=2).stderr
    monkeypatch.chdir(project.path)
    for night in 2, 3, 2:
        mulligan.run({"params": ["night"], "jobs": {"a": {"run": RECORD}}}, params={"night": night})
    assert project.lines("ran") == ["2", "3"]


@pytest.mark.parametrize("flags", [[], ["--bundle"]])
def test_an_sbatch_script_gets_its_arguments_and_others_are_another_submission(project, flags):
    project.write("job.sbatch", f'#!/bin/sh\n#SBATCH --time=5\nprintf "[%s]" "$@" >> "{project.path}/ran"')
    for first in "a b", "{mulligan.job}", "a b":
        project("run", "--backend", "local", "--name", "n", *flags, "job.sbatch", first, "--", "--once", "")
    assert project.read("ran") == "[a b][--once][][{mulligan.job}][--once][]"
    assert len(json.loads(project("runs", "--json").stdout)["runs"]) == 2


def share_an_intermediate(project):
    """Write a file whose nights share `part`. Each job waits for a file of its own, once it has said that it began."""
    make = f'echo "$night" > part; touch "made-$night"; {until("make-$night")}'
    use = f'touch "using-$night"; {until("use-$night")}; cp part "result-$night"'
    jobs = {"make": {"run": make, "outputs": ["part"], "rerun": False}, "use": {"run": use, "needs": "make"}}
    project.jobs(jobs, params=["night"])
    project.write("make-1")
    first = project.start("run", "jobs.yaml", "--param", "night=1")
    wait_until(lambda: project.has("using-1"))
    return first


def test_a_night_does_not_succeed_with_a_file_that_another_is_still_writing(project):
    first = share_an_intermediate(project)
    first.kill()
    first.wait()
    project("run", "jobs.yaml", "--once", "--param", "night=2")
    wait_until(lambda: project.has("made-2"))
    project.write("use-1")
    project("run", "jobs.yaml", "--param", "night=1", expect=1)
    assert "another run has written" in project("status", "--run", "night=1").stdout


def test_an_earlier_night_does_not_succeed_if_its_input_was_replaced_under_a_live_job(project):
    first = share_an_intermediate(project)
    first.kill()
    first.wait()
    for name in "make-2", "use-2":
        project.write(name)
    project("run", "jobs.yaml", "--param", "night=2")
    project.write("use-1")
    project.wait_for_rest()
    project("run", "jobs.yaml", "--once", "--param", "night=2")
    assert project.status("--run", "night=1")["state"] == "failed"
