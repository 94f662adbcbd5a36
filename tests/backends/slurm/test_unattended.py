"""Runs that nobody attends: a detached controller, and `resume` from inside a Slurm job, as under scrontab."""

import shlex

import pytest

from support import MULLIGAN, until, wait_until
from support.slurm_lab import pool, stand_in

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(300)]


def test_a_detached_script_runs_with_its_arguments(project, slurm):
    project.write("job.sbatch", '#!/bin/sh\n#SBATCH -p ondemand\necho "$1,$2" >> ran')
    project("run", "--detach", "job.sbatch", "a b", "--", "-x")
    wait_until(lambda: project.status()["state"] == "succeeded")
    assert project.lines("ran") == ["a b,-x"]


def test_resume_in_a_slurm_job_with_a_bare_environment_submits_jobs_of_their_own_size(project, slurm):
    project.write("bin/tool", '#!/bin/sh\necho "$SLURM_MEM_PER_NODE ${SLURM_MEM_PER_CPU:-none}" > seen')
    project.env["PATH"] = f"{project.path}/bin:{project.env['PATH']}"
    jobs = {
        "first": {"run": until("go"), "pool": "here"},
        "second": {"run": "tool", "needs": "first", "pool": "cluster", "resources": {"memory": "100M"}},
    }
    project.jobs(jobs, pools={"here": {}, "cluster": pool("ondemand")})
    project("run", "jobs.yaml", "--once")
    project.write("go")
    project.wait_for_rest()
    # Only the run knows where the cluster's configuration is.
    resume = shlex.join(["env", "-u", "SLURM_CONF", "PATH=/nowhere", *MULLIGAN, "resume", "--once"])
    options = ["--wait", "-p", "ondemand", "--mem-per-cpu=300M", "--export=NIL", f"--chdir={project.path}"]
    slurm.as_user("sbatch", *options, "--wrap", f'test "$ENVIRONMENT" = BATCH && /usr/bin/{resume}')
    project("resume")
    assert project.lines("seen") == ["100 none"]
    assert project.history("second", "cause") == [None]


def test_status_asks_slurm_what_has_ended_and_its_ids_name_the_rows(project, slurm):
    rows = {"each": ["quick", "slow"], "run": f"[ $item = quick ] || {until('go')}", "pool": "cluster"}
    project.jobs({"t": rows}, pools={"cluster": pool("ondemand")})
    project("run", "jobs.yaml", "--once")
    wait_until(lambda: "1 running, 1 ended" in project("status").stdout)
    [slurm_id] = slurm.queue("%i")
    assert f"t/slow  running  {slurm_id}  " in project("status", "--running").stdout

    path = project.env["PATH"]
    stand_in(project, "squeue", "echo 'squeue: error: Unable to contact slurm controller' >&2; exit 1")
    assert "The backend could not be asked" in project("status").stdout
    project.env["PATH"] = path
    assert "Cancelled 1 job" in project("cancel", slurm_id).stdout
    assert project.states()["t/slow"] == "cancelled"
