"""A script's `#SBATCH` lines are its job's settings on Slurm, and are refused elsewhere."""

import pytest

from mulligan.engine.plans import plan_from
from mulligan.model.errors import InputError
from mulligan.model.jobs import PlanSource

SLURM = {"p": {"backend": "slurm"}}
M = 1 << 20
CALLS = [{"script": "job.sh"}, {"run": "./job.sh a > log 2>&1"}, {"run": ["./job.sh", "a"]}, {"run": "bash -e job.sh"}]


def plan(project, lines, jobs, **top):
    project.write("job.sh", f"#!/bin/sh\n\n# A remark.\n#SBATCH {lines}\necho $SLURM_ARRAY_TASK_ID\n")
    project.jobs(jobs, **top)
    return plan_from(PlanSource(str(project.path), "jobs.yaml"))


@pytest.mark.parametrize("job", CALLS)
def test_they_are_honoured_on_slurm(project, job):
    jobs = plan(project, "--array=2-3 --mem=50M -p big", {"job": job}, pools=SLURM).jobs
    assert [(planned.name, planned.resources.memory) for planned in jobs] == [("job/2", 50 * M), ("job/3", 50 * M)]
    assert jobs[0].spec.settings["slurm"]["partition"] == "big"


@pytest.mark.parametrize("job", CALLS)
def test_they_are_refused_elsewhere(project, job):
    with pytest.raises(InputError, match=r"jobs.yaml.*#SBATCH.*backend: slurm"):
        plan(project, "--array=2-3", {"job": job})


@pytest.mark.parametrize("work", [["--", "./job.sh"], ["--script", "job.sh"], ["--each", "1..2", "--", "./job.sh"]])
def test_flags_are_refused_without_slurm(project, work):
    project.write("job.sh", "#!/bin/sh\n#SBATCH -t 5\ntouch ran")
    assert "--backend slurm" in project("run", *work, expect=2).stderr
    assert not project.has("ran")
    project("run", "--", "bash", "job.sh")


def test_lines_that_sbatch_would_not_read_do_not_count(project):
    project.write("driver.sh", "#!/bin/sh\n##SBATCH -t 5\ncat <<END\n#SBATCH -t 5\nEND\n")
    assert len(plan(project, "", {"job": {"script": "driver.sh"}}).jobs) == 1


def test_the_jobs_keys_win_then_the_pools_then_the_script(project):
    job = {"script": "job.sh", "resources": {"cpus": 3, "gpus": 2}, "slurm": {"options": ["--comment=job"]}}
    defaults = {"resources": {"time": "1h", "disk": "1M"}, "slurm": {"options": ["--nice=1", "--mail-type=END"]}}
    pools = {"p": {"backend": "slurm", "partition": "pool"}}
    lines = "-c 2 -t 5 -p script --comment=script --nice=2 --gres=gpu:1"
    [job] = plan(project, lines, {"job": job}, pools=pools, defaults=defaults).jobs
    assert (job.resources.cpus, job.resources.time, job.resources.disk) == (3, 300, M)
    assert job.spec.settings["slurm"] == {"options": {"comment": "job", "nice": "2", "mail-type": "END"}}


def test_an_arrays_limit_holds_back_no_other_job(project):
    jobs = plan(project, "--array=1-2%1", {"array": {"script": "job.sh"}, "other": {"run": "true"}}, pools=SLURM).jobs
    assert [planned.spec.max_running for planned in jobs] == [1, 1, None]


def test_a_table_replaces_the_array_only_if_it_gives_the_index(project):
    job = {"script": "job.sh", "each": [7]}
    with pytest.raises(InputError, match="SLURM_ARRAY_TASK_ID"):
        plan(project, "--array=1-2", {"job": job}, pools=SLURM)
    job["env"] = {"SLURM_ARRAY_TASK_ID": "{item}"}
    assert [planned.name for planned in plan(project, "--array=1-2", {"job": job}, pools=SLURM).jobs] == ["job/7"]


def test_a_script_with_only_pbs_lines_is_refused(project):
    project.write("job.slurm", "#!/bin/sh\n#PBS -t 1-5\ntrue")
    assert "#PBS" in project("check", "job.slurm", expect=2).stderr
