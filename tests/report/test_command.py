import os
import stat

import pytest

from support import until, wait_until


@pytest.fixture
def finished(project):
    project("run", "--name", "once", "--", "true")
    return project


def test_it_writes_one_private_file_and_says_where(finished):
    page = finished.write("mulligan-report.html")
    finished("report")
    page.chmod(0o644)
    assert finished("report").stdout == f'Wrote the report of "once" to {page}\n'
    assert stat.S_IMODE(page.stat().st_mode) == 0o600
    assert "<title>once: succeeded" in page.read_text()
    assert sorted(os.listdir(finished.path)) == [".mulligan", page.name]


@pytest.mark.parametrize("output", ["-", "/dev/stdout"])
def test_it_writes_to_a_pipe(finished, output):
    assert finished("report", "-o", output).stdout.startswith("<!doctype html>")
    assert os.listdir(finished.path) == [".mulligan"]


def test_a_file_that_cannot_be_written_is_named(finished):
    assert "Cannot write missing/a.html: No such file" in finished("report", "-o", "missing/a.html", expect=2).stderr
    assert "is a directory" in finished("report", "-o", ".", expect=2).stderr


@pytest.mark.parametrize("text", ["jobs: {}", "<!doctype html>\n<title>My own page</title>"])
def test_it_overwrites_no_file_but_a_report(finished, text):
    file = finished.write("mine", text)
    (finished.path / "link").symlink_to(file)
    for output in "mine", "link":
        assert "is not an earlier report" in finished("report", "-o", output, expect=2).stderr
    assert file.read_text() == text


def test_without_a_run_it_writes_nothing(project):
    assert "There are no runs here" in project("report", expect=2).stderr
    assert not os.listdir(project.path)


def test_it_works_beside_a_controller_and_after_one_dies(project):
    project.jobs({"slow": {"run": f"touch began; {until('go')}"}})
    controller = project.start("run", "jobs.yaml")
    wait_until(lambda: project.has("began"))
    assert "<title>jobs: running" in project("report", "-o", "-").stdout
    controller.kill()
    controller.wait()
    assert "<title>jobs: unfinished" in project("report", "-o", "-").stdout
