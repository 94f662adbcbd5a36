"""`--detach`, `resume` and params on the real cluster."""

import pytest

from support import wait_until

pytestmark = pytest.mark.kubernetes


def test_a_night_is_detached_and_another_is_resumed_with_its_own_kubeconfig(cluster, project):
    record = {"run": 'echo "$night" >> ran'}
    cluster.jobs({"first": record, "second": record | {"needs": "first"}}, params=["night"])
    project("run", "jobs.yaml", "--once", "--param", "night=$(it's) 1", timeout=60)
    project("run", "jobs.yaml", "--detach", "--param", "night=2")
    project.env["KUBECONFIG"] = str(project.path / "absent")
    project("resume", "--run", "id:1", timeout=120)
    wait_until(lambda: project.status("--run", "night=2")["state"] == "succeeded", 120)
    assert sorted(project.lines("ran")) == ["$(it's) 1", "$(it's) 1", "2", "2"]
