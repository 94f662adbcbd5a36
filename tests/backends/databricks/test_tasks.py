"""What a job can run there, and what reaches it."""

import zipfile
from pathlib import Path

import pytest
from backends.databricks.conftest import MOUNT

from mulligan.backends.base import PortablePaths
from mulligan.diagnosis.lines import clean

ODD = "it's $(a) `b` \\ {{job.run_id}} é"


def output_of(bench, command, **fields):
    handle = bench.submit(command, **fields)
    assert bench.last(handle).evidence.succeeded
    return Path(handle.log).read_text()


def test_a_python_task_gets_its_row_and_its_attempt(mulligan, service):
    service.put("/Workspace/etl.py", "import os, sys; print(sys.argv[1:], os.environ['day'], 'note' in os.environ)")
    mulligan.project.write("days.csv", "day,note\n007,it's $(odd)\n")
    parameters = ["{day}", "{note}", "{mulligan.attempt}", "1.10", "true", "{{job.run_id}}"]
    task = {"spark_python_task": {"python_file": "/Workspace/etl.py", "parameters": parameters}}
    assert "note is not set" in mulligan.run(databricks=task, each="days.csv").stderr
    expected = ["007", "it's $(odd)", "1", "1.10", "true", str(service.runs[0].id)]
    assert f"{expected} 007 False" in mulligan.log("job/007")


def test_a_wheel_task(mulligan, service):
    with zipfile.ZipFile(service.put("/Volumes/etl-1-py3-none-any.whl", ""), "w") as wheel:
        wheel.writestr("etl.py", "import sys\ndef main(): print('wheel', *sys.argv[1:])")
        wheel.writestr("etl-1.dist-info/METADATA", "Name: etl\nVersion: 1\n")
        wheel.writestr("etl-1.dist-info/entry_points.txt", "[console_scripts]\nload = etl:main\n")
    task = {"package_name": "etl", "entry_point": "load", "named_parameters": {"pool": "{mulligan.pool}"}}
    mulligan.run(databricks={"python_wheel_task": task, "libraries": [{"whl": "/Volumes/etl-1-py3-none-any.whl"}]})
    assert "wheel --pool=main" in mulligan.log()


def test_a_jar_task(mulligan):
    task = {"main_class_name": "com.example.Load", "parameters": ["010"]}
    mulligan.run(databricks={"spark_jar_task": task, "libraries": [{"jar": "/Volumes/load.jar"}]})
    assert "com.example.Load 010" in mulligan.log()


def test_a_notebook_task_wins_over_a_command_and_says_so(mulligan, service):
    service.put("/Workspace/report", "dbutils.notebook.exit('wrote ' + dbutils.widgets.get('to'))")
    task = {"notebook_path": "/Workspace/report", "base_parameters": {"to": "{mulligan.job}"}}
    assert "not its command" in mulligan.run(databricks={"notebook_task": task}, run="false").stderr
    assert "wrote job" in mulligan.log()


SCRIPTS = {
    "etl.py": ("import sys; print(spark, __name__); sys.exit(0)", 0, "a session __main__\n"),
    "fails.py": ("import sys; sys.exit(3)", 3, ""),
    "strict.sh": ("echo one; false; echo two", 1, "one\n"),
    "own-shell": ("#!/bin/sh\nfalse; echo two", 0, "two\n"),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_is_uploaded(mulligan, name):
    text, status, log = SCRIPTS[name]
    mulligan.project.write(name, text)
    mulligan.run(script=name, retry=0, expect=bool(status))
    assert mulligan.history("exit_code") == [status]
    assert mulligan.log() == log


def test_a_scripts_traceback_quotes_its_line_and_not_its_upload(mulligan):
    mulligan.project.write("etl.py", f"# {'x' * 50_000}\n" + "pass\n" * 9 + "int('seven')")
    mulligan.run(script="etl.py", retry=0, expect=1)
    log = mulligan.log()
    assert "int('seven')" in clean(log)
    assert clean(log).count("invalid literal") == 1
    assert len(clean(log)) < 5000


def test_a_commands_text_is_left_alone_and_secrets_are_looked_up(bench, service):
    env = {"ODD": ODD, "PASSWORD": "{{secrets/etl/password}}", "MULLIGAN_CHECKPOINT": "/here"}
    log = output_of(bench, 'printf "%s|%s|%s|{{{job.run_id}}" "$ODD" "$PASSWORD" "$MULLIGAN_CHECKPOINT"', env=env)
    assert log == ODD + "|looked-up||{{{job.run_id}}"


def test_a_command_too_long_for_a_parameter_travels_in_the_file(bench):
    assert output_of(bench, f"# {'x' * 200_000}\necho ${{#WIDE}}", env={"WIDE": "y" * 20_000}) == "20000\n"


@pytest.mark.parametrize(
    ("command", "workdir", "status", "signal"),
    [(("no-such-program",), ".", 127, None), ("kill -9 $$", ".", 137, 9), ("true", "/no/such/place", 1, None)],
)
def test_exit_statuses_are_a_shells(bench, command, workdir, status, signal):
    evidence = bench.run(command, written=PortablePaths(workdir))
    assert (evidence.exit_code, evidence.signal, evidence.verdict) == (status, signal, None)


def test_each_job_starts_in_an_empty_directory_of_its_own(bench, service):
    assert [output_of(bench, "ls -A; touch scratch", written=PortablePaths(".")) for _ in range(2)] == ["", ""]
    assert not list(service.root.glob("Workspace/**/scratch"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"outputs": ["out.csv"]}, "its output out.csv is not an absolute path"),
        ({"outputs": ["out.csv"], "bundle": True}, "its output out.csv is not an absolute path"),
        ({"outputs": ["/Volumes/a/b/c/out.csv", "/tmp/out.csv"]}, "its output /tmp/out.csv is in none of /Volumes/"),
        ({"outputs": ["/Volumes/../out.csv"]}, "is in none of /Volumes/"),
        ({"workdir": "sub"}, "its workdir sub is not an absolute path"),
    ],
)
def test_a_path_that_would_go_with_the_driver_is_refused(mulligan, service, keys, message):
    mulligan.project.write("sub/file")
    mulligan.write(run="touch out.csv", **keys)
    assert message in mulligan("check", "jobs.yaml", expect=2).output
    assert message in mulligan("run", "jobs.yaml", expect=1).output
    assert not service.runs


@pytest.mark.parametrize("cluster", [MOUNT, {"policy_id": "ABC123"}])
def test_an_output_that_may_be_on_a_mount_is_warned_of(mulligan, project, cluster):
    output = str(project.path / "o")
    pools = {"main": mulligan.pool(cluster)}
    assert "may be deleted with its cluster" in mulligan.run(pools, run=["touch", output], outputs=[output]).stderr


def test_a_workdir_in_a_bundle_is_not_refused(mulligan):
    mulligan.project.write("sub/file")
    mulligan.write(run="test -e file", workdir="sub", bundle=True)
    assert "cannot run" not in mulligan("check", "jobs.yaml").output


def test_an_output_on_a_volume_is_accepted(mulligan):
    mulligan.write(run="true", outputs=["/Volumes/main/etl/results/out.csv"])
    assert "with its cluster" not in mulligan("check", "jobs.yaml").output


def test_a_command_runs_in_spite_of_a_repository_and_says_that_it_lacks_it(mulligan):
    repository = {"git_url": "https://example.invalid/etl", "git_provider": "gitHub", "git_branch": "main"}
    assert "does not get its git_source" in mulligan.run(run="true", databricks={"git_source": repository}).stderr


@pytest.mark.slow
def test_a_process_left_running_does_not_hold_the_task(bench):
    assert output_of(bench, "sleep 600 & echo done").partition("mulligan[")[0] == "done\n"


def test_a_bundle_travels_with_the_command(mulligan):
    mulligan.project.write("data.txt", "from the bundle\n")
    mulligan.run(run="cat data.txt", bundle=True)
    assert mulligan.log() == "from the bundle\n"


@pytest.mark.slow
def test_a_python_scripts_writers_finish_and_its_partial_output_is_moved(mulligan, project):
    script = """
        import os, subprocess
        writer = subprocess.Popen("sleep 1.5; cat", shell=True, stdin=subprocess.PIPE, stdout=open("o", "x"))
        writer.stdin.write(b"whole")
        writer.stdin.close()
        if os.environ["MULLIGAN_ATTEMPT"] == "1":
            raise ConnectionResetError
    """
    project.write("job.py", script)
    pools = {"main": mulligan.pool(MOUNT)}
    mulligan.run(pools, script="job.py", workdir=str(project.path), outputs=[str(project.path / "o")])
    assert mulligan.history("exit_code") == [1, 0]
    assert project.lines("o") == ["whole"]
