"""A state directory on a real filesystem that is full or read-only."""

import subprocess

import pytest


@pytest.fixture
def small_disk(project):
    disk = project.path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    project.env["MULLIGAN_STATE"] = str(disk / "state")
    yield disk
    project.close()
    subprocess.run(["umount", disk], check=True)


def test_a_job_that_fills_the_disk_stops_the_run_and_can_be_cleaned(project, small_disk):
    project.jobs({"job": {"run": 'head -c 10M /dev/zero > "$MULLIGAN_CHECKPOINT/../big"'}})
    assert "Free some space" in project("run", "jobs.yaml", expect=2).stderr
    project("cancel")
    assert project.history("job", "cause") == ["disk"]
    project("clean")
    project("run", "--", "true")


def test_a_read_only_ledger_can_be_inspected_but_not_driven(project, small_disk):
    project.jobs({"job": {"run": "echo kept"}})
    project("run", "jobs.yaml")
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    assert project.states() == {"job": "succeeded"}
    assert project("logs").stdout == "kept\n"
    assert "writable" in project("run", "jobs.yaml", "--fresh", expect=2).stderr
