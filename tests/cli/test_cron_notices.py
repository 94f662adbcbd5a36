"""What a run that nobody attends says, and leaves unsaid, when it cannot go on."""

import json

import pytest

from support import until


def refusals(project):
    return [notice for notice in map(json.loads, project.lines("notices")) if notice["event"] == "refused"]


@pytest.mark.slow
def test_a_broken_jobs_file_calls_the_last_notify_once_until_it_is_mended(project):
    def tick(night, expect):
        return project("run", "../jobs.yaml", "--once", "--quiet", "--name", night, expect=expect, cwd="home")

    def write_good_file():
        project.jobs({"job": {"run": until("go")}}, notify='cat >> notices; echo "$MULLIGAN_RUN" > whose')

    project.write("home/.profile")
    write_good_file()
    tick("monday", 0)
    project.write("jobs.yaml", "jobs: [")
    error = tick("monday", 2).stderr.strip()
    tick("monday", 2)
    tick("tuesday", 2)
    [notice] = refusals(project)
    assert (notice["run"], notice["error"], project.lines("whose")) == ("monday", error, ["monday"])
    assert error in notice["text"]

    write_good_file()
    tick("monday", 0)
    project.write("jobs.yaml", "jobs: [")
    for _ in range(2):
        project("resume", "--once", "--quiet", expect=2)
        tick("monday", 2)
    assert len(refusals(project)) == 3  # Each of the two commands has said so once.

    (project.path / "jobs.yaml").unlink()
    tick("monday", 2)
    assert len(refusals(project)) == 4


@pytest.mark.slow
def test_a_notify_that_was_taken_out_of_the_file_is_not_called(project):
    for keys in {"notify": "cat >> notices"}, {}:
        project.jobs({"job": {"run": until("go")}}, **keys)
        project("run", "jobs.yaml", "--once")
    project.write("jobs.yaml", "jobs: [")
    project("run", "jobs.yaml", "--once", expect=2)
    assert not project.has("notices")


@pytest.mark.parametrize(("name", "text"), [("t.csv", "sample\n"), ("in/*", None), ("t.txt", ""), ("t.json", "[]\n")])
def test_an_empty_table_is_no_news_under_cron(project, name, text):
    if text is not None:
        project.write(name, text)
    project.jobs({"t": {"each": name, "run": "true"}})
    assert [project("run", "jobs.yaml", "--once", "--quiet").stderr for _ in range(2)] == ["", ""]


@pytest.mark.parametrize(("name", "rows"), [("t.txt", "id\na\n"), ("t.jsonl", '{"id": "a"}\n')])
def test_a_list_that_a_job_leaves_blank_has_no_rows_until_it_gets_some(project, name, rows):
    find = {"run": f"cp inbox {name}", "sources": "inbox", "outputs": name}
    work = {"each": name, "needs": "find", "run": ["touch", "{id}"], "allow_empty": True}
    project.jobs({"find": find, "work": work})
    for contents in "", rows:
        project.write("inbox", contents)
        project("run", "jobs.yaml")
        assert project.has("a") == bool(contents)


@pytest.mark.parametrize(("retry", "attempts"), [({}, 1), ({"disk": {"retries": 1, "backoff": "0s"}}, 2)])
def test_a_disk_quota_is_retried_only_on_request(project, retry, attempts):
    run = "echo 'cp: error writing x: Disk quota exceeded'; exit 1"
    project.jobs({"job": {"run": run, "resources": {"disk": "1M"}, "retry": retry}})
    assert "follows you to every node" in project("run", "jobs.yaml", expect=1).stdout
    assert project.history("job", "cause") == ["disk"] * attempts
