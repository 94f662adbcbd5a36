"""Running a file again continues its run."""

import json

import pytest

from support import allocate, until, wait_until

M = 1 << 20
NO_RETRIES = {"retry": 0}


def logs_itself(**keys):
    return {"run": 'echo "$MULLIGAN_JOB" >> ran', **keys}


def test_a_finished_run_says_so_and_fresh_starts_another(project):
    project.jobs({"a": logs_itself()})
    assert "--fresh" not in project("run", "jobs.yaml").stderr
    assert "--fresh" in project("run", "jobs.yaml").stderr
    assert project.lines("ran") == ["a"]
    project("run", "jobs.yaml", "--fresh")
    project("run", "jobs.yaml", "--name", "tomorrow")
    assert project.lines("ran") == ["a"] * 3
    assert [run["run"] for run in json.loads(project("runs", "--json").stdout)["runs"]] == ["jobs", "jobs", "tomorrow"]


def test_fresh_is_refused_only_while_attempts_are_live(project):
    project.jobs({"a": {"run": until("go")}, "b": logs_itself(needs=["a"])})
    project("run", "jobs.yaml", "--once")
    assert "1 live attempt" in project("run", "jobs.yaml", "--fresh", expect=2).stderr
    project.write("go")
    project.wait_for_rest()
    project("run", "jobs.yaml", "--fresh")
    assert project.lines("ran") == ["b"]
    assert project.status("--run", "1")["state"] == "cancelled"


def test_a_job_that_gave_up_stays_so_until_its_command_is_edited(project):
    project.jobs({"a": {"run": "exit 1"}, "b": logs_itself(needs=["a"])}, defaults=NO_RETRIES)
    project("run", "jobs.yaml", expect=1)
    project("run", "jobs.yaml", expect=1)
    assert len(project.job("a")["attempts"]) == 1
    project.jobs({"a": logs_itself(), "b": logs_itself(needs=["a"])}, defaults=NO_RETRIES)
    project("run", "jobs.yaml")
    assert project.lines("ran") == ["a", "b"]


def test_editing_a_script_edits_its_job(project):
    project.jobs({"a": {"script": "a.sh"}}, defaults=NO_RETRIES)
    project.write("a.sh", "false | true\necho unreachable >> ran")
    project("run", "jobs.yaml", expect=1)
    project.write("a.sh", "#!/usr/bin/env python3\nopen('ran', 'a').write('python')").chmod(0o644)
    project("run", "jobs.yaml")
    assert project.lines("ran") == ["python"]


@pytest.mark.parametrize(("retry", "statuses"), [({}, [127, 0]), (0, [127])])
def test_an_edit_made_while_the_old_command_ran_is_tried_unless_retry_is_0(project, retry, statuses):
    project.jobs({"a": {"run": f"{until('go')}; typo", "retry": retry}})
    project("run", "jobs.yaml", "--once")
    project.jobs({"a": logs_itself(retry=retry)})
    project.write("go")
    for _ in range(2):
        project("run", "jobs.yaml", expect=None)
    assert project.history("a", "exit_code") == statuses


@pytest.mark.parametrize("way", ["edit", "retry"])
def test_an_edit_or_a_retry_ends_a_backoff(project, way):
    project.jobs({"a": {"run": "test -e fixed", "retry": {"backoff": "1h"}}})
    project("run", "jobs.yaml", "--once")
    project.wait_for_rest()
    project("run", "jobs.yaml", "--once")
    project.write("fixed")
    if way == "edit":
        project.jobs({"a": {"run": "true", "retry": {"backoff": "1h"}}})
    project(*(["run", "jobs.yaml"] if way == "edit" else ["retry", "a"]))


def test_a_row_that_leaves_its_table_holds_the_dependants_while_it_runs(project):
    def write(rows):
        run = f'[ "$item" = a ] || {{ {until("go")}; echo b >> ran; exit 1; }}'
        project.jobs({"t": {"each": rows, "run": run}, "all": logs_itself(needs=["t"])})

    write(["a", "b"])
    project("run", "jobs.yaml", "--once", "-j", "3")
    write(["a"])
    wait_until(lambda: project("run", "jobs.yaml", "--once") and project.states()["t/a"] == "succeeded")
    project.write("go")
    assert "no longer in the file or table: t/b" in project("run", "jobs.yaml").stdout
    assert project.lines("ran") == ["b", "all"]


def test_a_summary_that_was_running_during_a_retry_runs_again(project):
    summary = {"after_any": ["a"], "run": f"echo >> started; {until('go')}"}
    project.jobs({"a": {"run": "test -e started", **NO_RETRIES}, "sum": summary})
    controller = project.start("run", "jobs.yaml", "-j", "2")
    wait_until(lambda: project.has("started"))
    project("retry")
    wait_until(lambda: project.states()["a"] == "succeeded")
    project.write("go")
    assert controller.wait() == 0
    assert len(project.lines("started")) == 2


def test_a_renamed_file_continues_its_run_but_another_directorys_does_not(project):
    project.env["MULLIGAN_STATE"] = "state"
    for name in "a/old.yaml", "a/new.yaml", "b/new.yaml":
        file = project.write(name, "name: night\njobs: {x: {run: echo ran >> ../ran}}")
        project("run", name)
        file.unlink()
    assert project.lines("ran") == ["ran"] * 2


def test_force_runs_a_job_and_its_dependants_again(project):
    jobs = {"a": logs_itself(), "b": logs_itself(needs=["a"]), "c": logs_itself(after_any=["b"]), "d": logs_itself()}
    project.jobs(jobs)
    project("run", "jobs.yaml")
    assert "--force" in project("retry", "a", expect=2).stderr
    project("retry", "--force", "a")
    assert project.lines("ran")[4:] == ["a", "b", "c"]


def test_a_removed_job_is_not_launched_again(project):
    project.jobs({"gone": {"run": f"{until('go')}; exit 1"}, "a": logs_itself(after_any=["gone"])})
    project("run", "jobs.yaml", "--once")
    project.jobs({"a": logs_itself()})
    project.write("go")
    project("run", "jobs.yaml")
    assert project.states() == {"a": "succeeded"}
    assert "no longer in the jobs file" in project("why", "gone").stdout


@pytest.mark.slow
@pytest.mark.parametrize(("reruns", "sizes"), [(True, ["100", "200", "300"]), (False, ["100", "200"])])
def test_a_job_that_ran_out_runs_again_once_it_asks_for_more_than_it_last_had(project, reruns, sizes):
    command = "echo $MULLIGAN_MEMORY_MB >> sizes; [ $MULLIGAN_MEMORY_MB = 300 ] || { echo MemoryError; exit 1; }"
    job = {"run": command, "retry": {"memory": 1, "backoff": "0s"}, "rerun": reruns}
    for resources in {"memory": "100M"}, {"memory": "200M"}, {"memory": "200M", "time": "1h"}:
        project.jobs({"a": job | {"resources": resources}})
        project("run", "jobs.yaml", expect=1)
    project.jobs({"a": job | {"resources": {"memory": "300M"}}})
    project("run", "jobs.yaml", expect=0 if reruns else 1)
    assert project.lines("sizes") == sizes


def test_retry_keeps_the_size_reached_and_an_edit_or_flag_replaces_it(project):
    def write(memory):
        project.jobs({"a": {"run": allocate(200), "resources": {"memory": memory}, "retry": {"memory": 1}}})

    write("20M")
    project("run", "jobs.yaml", expect=1)
    project("retry", expect=1)
    write("30M")
    project("retry", expect=1)
    project("retry", "--memory", "300M")
    assert [size // M for size in project.sizes("a", "memory")] == [20, 40, 40, 80, 30, 60, 300]


def test_retry_chooses_by_cause_and_can_pin_a_pool(project):
    jobs = {"typo": {"run": "./tool"}, "bug": {"run": "echo 'TypeError: x'; exit 1"}}
    project.jobs(jobs, pools={"one": {}, "two": {"max": {"memory": "1G"}}}, defaults={"pool": "one", **NO_RETRIES})
    project("run", "jobs.yaml", expect=1)
    project.write("tool", "#!/bin/sh")
    assert "two has 1G" in project("retry", "--pool", "two", "--memory", "2G", expect=2).stderr
    assert 'Did you mean "two"' in project("retry", "--pool", "twoo", expect=2).stderr
    project("retry", "--cause", "config", "--pool", "two", expect=1)
    assert project.history("typo", "pool") == ["one", "two"]
    assert project.history("bug", "pool") == ["one"]


def test_retry_hands_over_to_a_live_controller_which_rereads_the_file(project):
    waits = {"run": until("ran")}
    project.jobs({"waits": waits, "a": {"run": "touch tried; exit 1"}}, defaults=NO_RETRIES)
    controller = project.start("run", "jobs.yaml", "-j", "2")
    wait_until(lambda: project.has("tried") and project.states()["a"] == "failed")
    project.jobs({"waits": waits, "a": logs_itself()}, defaults=NO_RETRIES)
    project("retry")
    assert controller.wait() == 0
    assert project.lines("ran") == ["a"]


@pytest.mark.parametrize(("file", "text"), [("jobs.yaml", "jobs: ["), ("rows.csv", "n,m\n1,a\n2,b,c\n")])
def test_a_run_does_not_succeed_while_an_edit_cannot_be_read(project, file, text):
    project.write("rows.csv", "n,m\n1,a\n")
    project.write("broken", text)
    project.jobs({"a": {"each": "rows.csv", "run": f"echo $n >> ran; cp {file} whole; cp broken {file}"}})
    assert "may have made results stale" in project("run", "jobs.yaml", expect=2).stderr
    assert (project.status()["state"], project.job("a/1")["state"]) == ("running", "succeeded")
    (project.path / "whole").replace(project.path / file)
    project("run", "jobs.yaml")
    assert project.lines("ran") == ["1"]


def test_a_table_that_is_gone_does_not_hide_an_edit_of_the_jobs_file(project):
    project.write("rows.csv", "n\n1\n")
    project.write("edited", "jobs: {a: {each: rows.csv, run: other}}")
    project.jobs({"a": {"each": "rows.csv", "run": "rm rows.csv; cp edited jobs.yaml"}})
    assert "may have made results stale" in project("run", "jobs.yaml", expect=2).stderr


@pytest.mark.parametrize(
    ("command", "status"), [("rm jobs.yaml", 0), ("rm rows.csv", 0), ("echo [ > jobs.yaml; false", 1)]
)
def test_a_run_ends_with_a_warning_if_a_file_is_only_gone_or_it_has_failed_anyway(project, command, status):
    project.write("rows.csv", "n\n1\n")
    project.jobs({"a": {"each": "rows.csv", "run": command, "retry": 0}})
    assert "cannot be read again" in project("run", "jobs.yaml", expect=status).stderr


def test_a_table_and_command_continue_from_any_directory(project):
    command = ["--", "sh", "-c", f'echo "$id" >> "{project.path}/ran"']
    project.write("data/t.csv", "id\n1\n")
    project("run", "--each", "data/t.csv", *command)
    project.write("data/t.csv", "id\n1\n2\n")
    project("run", "--each", "t.csv", *command, cwd="data")
    assert project.lines("ran") == ["1", "2"]
    project("run", "--each", "data/t.csv", *command, "another")
    assert len(project.lines("ran")) == 4


def test_a_project_can_be_moved(project):
    project.write("old/jobs.yaml", "jobs: {a: {run: test -e fixed, retry: 0}}")
    project("run", "old/jobs.yaml", expect=1)
    (project.path / "old").rename(project.path / "new")
    project.write("new/fixed")
    project("retry", cwd="new")
