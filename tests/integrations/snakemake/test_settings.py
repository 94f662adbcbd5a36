"""The resources of Snakemake's own Slurm plugin, as the options that sbatch is then given."""

import json

import pytest

from mulligan.backends.slurm.request import preview_request
from mulligan.engine.launch_builder import first_launch
from mulligan.engine.plans import plan_from
from mulligan.integrations.snakemake.settings import job_keys, read_settings
from mulligan.model.errors import InputError
from mulligan.model.jobs import PlanSource
from mulligan.spec.nodes import as_written

PLAIN = {"pools": {"slurm": {"backend": "slurm", "account": "site"}}}
LADDER = {
    "pools": {name: {"backend": "slurm", "partition": f"p-{name}"} for name in ("spot", "regular", "big")},
    "defaults": {"ladder": [{"pool": "spot", "tries": "2"}, "regular", "big"]},
}


def requests_for(resources, settings):
    """Return the options of a first attempt on each step of the job's ladder."""
    plan = plan_from(PlanSource("/", document=json.dumps(settings), accepts_jobs=True))
    job = plan.read_job("job", as_written({"run": "true"} | job_keys(resources, 2, settings), "job"), None)
    launches = [first_launch(plan, job, step.pool, job.resources) for step in job.spec.ladder]
    return [set(preview_request(launch)["sbatch"]) - {"--no-requeue"} for launch in launches]


@pytest.mark.parametrize(
    ("resources", "options"),
    [
        ({"mem_mb": 4000, "runtime": 90, "disk_mb": 1000}, "--cpus-per-task=2 --mem=4000 --time=90"),
        ({"mem_mb": 5}, "--cpus-per-task=2 --mem=256"),
        ({"mem_mb": "<TBD>", "cpus_per_task": -1}, ""),
        ({"mem_mb": 1000, "mem_mb_per_cpu": 500, "cpus_per_task": 4}, "--cpus-per-task=4 --mem-per-cpu=500"),
        ({"slurm_partition": "a,b", "qos": "long"}, "--cpus-per-task=2 --partition=a,b --qos=long"),
        ({"mpi": "srun", "tasks": 8, "nodes": 2}, "--cpus-per-task=2 --ntasks=8 --nodes=2"),
        ({"tasks_per_node": 4, "constraint": "x&y"}, "--cpus-per-task=2 --ntasks-per-node=4 --constraint=x&y"),
        ({"gpu": 2, "gpu_model": "a100", "cpus_per_gpu": 3}, "--cpus-per-task=6 --gres=gpu:a100:2"),
        ({"gpu": 8, "nodes": 2, "tasks": 1}, "--cpus-per-task=2 --gpus=8 --nodes=2 --ntasks-per-gpu=1"),
        ({"gres": "shard:1"}, "--cpus-per-task=2 --gres=shard:1"),
        ({"slurm_extra": "--exclusive -x n1 --time 5"}, "--cpus-per-task=2 --exclusive --exclude=n1 --time=5"),
    ],
)
def test_a_resource_becomes_its_sbatch_option(resources, options):
    assert requests_for(resources, PLAIN) == [{"--account=site", *options.split()}]


def test_the_account_of_a_rule_wins_over_that_of_its_pool():
    assert "--account=42" in requests_for({"slurm_account": 42}, PLAIN)[0]


@pytest.mark.parametrize(
    ("resources", "partitions"),
    [
        ({}, ["p-spot", "p-regular", "p-big"]),
        ({"slurm_partition": "p-regular"}, ["p-regular", "p-big"]),
        ({"slurm_partition": "gpu"}, ["gpu"]),
        ({"slurm_partition": "p-spot", "mulligan_pool": "big"}, ["p-big"]),
    ],
)
def test_the_partition_of_a_rule_says_where_on_the_ladder_it_starts(resources, partitions):
    assert requests_for(resources, LADDER) == [{"--cpus-per-task=2", f"--partition={name}"} for name in partitions]


@pytest.mark.parametrize(
    ("resources", "message"),
    [
        ({"slurm_cluster": "other"}, "set SLURM_CLUSTERS"),
        ({"gpu": "two"}, "gpu is .two.. Give a whole number"),
        ({"slurm_extra": "exclusive"}, "slurm_extra.* is not an option"),
        ({"mulligan_pool": "nowhere"}, "there is no pool"),
    ],
)
def test_a_resource_that_cannot_be_honoured_is_refused(resources, message):
    with pytest.raises(InputError, match=message):
        requests_for(resources, PLAIN)


@pytest.mark.parametrize("backend", ["slurm", "local"])
def test_without_settings_jobs_go_to_slurm_wherever_there_is_an_sbatch(project, monkeypatch, backend):
    project.write("bin/sbatch" if backend == "slurm" else "bin/other", "#!/bin/sh")
    monkeypatch.setenv("PATH", str(project.path / "bin"))
    monkeypatch.chdir(project.path)
    assert read_settings(None) == {"pools": {backend: {"backend": backend}}}


def test_a_pool_that_cannot_see_the_files_is_refused(project):
    with pytest.raises(InputError, match="cannot see the workflow's files"):
        read_settings(project.write("site.yaml", "pools: {pods: {backend: kubernetes}}"))
