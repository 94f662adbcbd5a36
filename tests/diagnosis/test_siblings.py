"""A run knows more than one log can tell: what siblings printed, and that the log is one attempt's."""

import pytest

pytestmark = pytest.mark.slow


def test_noise_that_names_each_row_is_still_noise(project):
    run = 'echo "$id.cfg: Permission denied"; test $id = liver || (echo "RuntimeError: no samples"; exit 1)'
    project.jobs({"fit": {"run": run, "each": "rows.csv", "retry": 0}}, pools={"local": {"max_running": 1}})
    project.write("rows.csv", "id\nliver\nkidney\n")
    project("run", "jobs.yaml", expect=1)
    assert project.history("fit/kidney", "cause") == ["error"]


def test_steps_that_begin_alike_are_one_run(project):
    step = "echo 'Mesh tools version 4'; echo '{}'; ".format
    project.jobs({"fit": {"run": step("MemoryError") + step("ValueError: empty mesh") + "exit 1", "retry": 0}})
    project("run", "jobs.yaml", expect=1)
    assert project.history("fit", "cause")[0] == "memory"
