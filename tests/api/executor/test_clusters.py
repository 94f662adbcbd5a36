"""A sweep of functions on the real Slurm and the real Kubernetes."""

import json
import os
import sys

import pytest

from support import wait_until
from support.kubernetes_lab import IMAGE
from support.programs import run_program, start_program
from support.slurm_lab import pool

MODEL = """
    import os, time

    def fit(rate):
        is_first = os.environ["MULLIGAN_ATTEMPT"] == "1"
        if rate == 1:
            ballast = b"x" * (130 << 20)
            time.sleep(60 * is_first)
        if rate == 2 and is_first:
            print("ready to be evicted", flush=True)
            time.sleep(600)
        if rate == 3:
            raise KeyError("no such rate")
        return {"score": rate * 10, "weights": os.urandom(100_000)}
"""
SWEEP = """
    import hashlib, json, mulligan, model

    with mulligan.Executor(name="sweep", resources={"memory": "100M"}, **json.load(open("keys.json"))) as pool:
        failing = pool.submit(model.fit, 3)
        results = list(pool.map(lambda rate: model.fit(rate), [0, 1, 2]))
    assert [result["score"] for result in results] == [0, 10, 20]
    assert type(failing.exception()) is KeyError
    print(hashlib.sha256(repr(results).encode()).hexdigest())
"""


def write_sweep(project, **keys):
    project.write("keys.json", json.dumps({"retry": {"in_place": False, "error": 0}, **keys}))
    project.write("model.py", MODEL)
    return project.write("sweep.py", SWEEP)


def is_ready(project):
    return any("ready to be evicted" in log.read_text() for log in project.path.glob(".mulligan/runs/*/logs/*/*.log"))


def mapped_jobs(project):
    return [job for job in project.status()["jobs"] if job["name"].startswith("lambda")]


def causes(project):
    return [[attempt["cause"] for attempt in job["attempts"]] for job in mapped_jobs(project)]


@pytest.mark.slurm
def test_a_sweep_on_slurm_is_an_array_and_outlives_a_kill_9_an_oom_kill_and_a_preemption(project, slurm):
    program = write_sweep(project, pools={"spot": pool("spot", spot=True)})
    with start_program(project, program) as first:
        wait_until(lambda: is_ready(project) and mapped_jobs(project)[2]["attempts"][0]["node"])
        first.kill()
    slurm.preempt(mapped_jobs(project)[2]["attempts"][0]["node"])
    run_program(project, program)
    plain, large, evicted = causes(project)
    # The preemption takes a whole node, so it may strike the others too.
    assert (plain.count(None), large[-1], evicted) == (1, None, ["preempted", None])
    assert "memory" in large
    first_ids = [job["attempts"][0]["backend_id"] for job in mapped_jobs(project)]
    assert len({each.partition("_")[0] for each in first_ids}) == 1


@pytest.mark.kubernetes
def test_a_sweep_on_kubernetes_needs_only_python_in_its_pods_and_outlives_an_oom_kill_and_an_eviction(project, cluster):
    volumes, mounts = (each[1:] for each in cluster.host_paths("/usr", sys.base_prefix))  # Not the project.
    main = {"name": "main", "imagePullPolicy": "Never", "volumeMounts": mounts}
    patch = {"spec": {"dnsPolicy": "Default", "volumes": volumes, "containers": [main]}}
    pools = {"cluster": {"backend": "kubernetes", "patch": patch}}
    python = os.path.realpath(sys.executable)
    program = write_sweep(
        project, pools=pools, image=IMAGE, python=python, env={"LD_LIBRARY_PATH": f"{sys.base_prefix}/lib"}
    )
    with start_program(project, program) as process:
        cluster.wait(lambda: is_ready(project) or process.poll() is not None)
        job_name = mapped_jobs(project)[2]["attempts"][0]["backend_id"].rpartition("/")[2]
        cluster.evict(cluster.running_pod(f"job-name={job_name}"))
        out, err = process.communicate()
    assert process.returncode == 0, err
    assert causes(project) == [[None], ["memory", None], ["preempted", None]]
    assert run_program(project, program) == out.strip()
