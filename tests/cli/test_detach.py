"""`--detach`, which returns once a run is under way and leaves a controller that outlives the login."""

import json
import os
import signal
import subprocess

import pytest

from support import MULLIGAN, logged, until, wait_until

pytestmark = pytest.mark.slow


def test_it_returns_holding_no_descriptor_and_the_run_survives_a_hangup(project):
    project.jobs({"a": logged(until("go")), "b": logged(needs="a")})
    script = 'id=$("$@" run jobs.yaml --detach --json 2>said 7>&1); echo "$id"; kill -HUP 0'
    shell = ["bash", "-c", script, "bash", *MULLIGAN]
    done = subprocess.run(shell, cwd=project.path, env=project.env, capture_output=True, start_new_session=True)
    assert (done.returncode, json.loads(done.stdout)["state"]) == (-signal.SIGHUP, "running")
    assert "mulligan status --watch" in project.read("said")
    assert "mulligan cancel" in project.read("said")
    assert "Another controller" in project("run", "jobs.yaml", "--detach", expect=3).stderr
    project.write("go")
    project.wait_for_rest()
    assert project.lines("ran") == ["a", "b"]
    log = project.path / ".mulligan/runs/1-jobs/controller.log"
    assert 'Run "jobs" succeeded' in log.read_text()
    assert os.stat(log).st_mode & 0o077 == 0


def test_what_the_controller_refuses_is_said_in_the_foreground(project):
    project.jobs({"a": {"run": "true", "outputs": ["jobs.yaml"]}})
    refused = project("run", "jobs.yaml", "--detach", "--quiet", expect=2)
    assert refused.stderr == project("run", "jobs.yaml", "--quiet", expect=2).stderr
    assert json.loads(project("runs", "--json").stdout) == {"runs": []}
    assert "Give one of them" in project("run", "jobs.yaml", "--detach", "--once", expect=2).stderr


def test_a_run_that_had_failed_still_exits_1_and_retry_detaches_until_cancelled(project):
    project.jobs({"a": logged("test -e fixed; sleep 600", retry=0)})
    project("run", "jobs.yaml", expect=1)
    assert "mulligan retry" in project("run", "jobs.yaml", "--detach", expect=1).stdout
    project.write("fixed")
    project("retry", "--detach")
    wait_until(lambda: project.lines("ran") == ["a", "a"])
    project("cancel")
    project.wait_for_rest()
    assert project.status()["state"] == "cancelled"


def test_a_single_command_keeps_its_input_for_each_attempt_and_its_output_in_the_log(project):
    command = f'{until("go")}; tr a-z A-Z; test "$MULLIGAN_ATTEMPT" = 2'
    project("run", "--detach", "--delay", "0s", "--", "sh", "-c", command, input="hello\n")
    project.write("go")
    project.wait_for_rest()
    assert project.status()["state"] == "succeeded"
    assert project("logs").stdout == "HELLO\n"
