"""Jobs that are read one at a time, for a live run, are the jobs that the jobs file would have given."""

import json

import pytest
from msgspec.structs import replace

from mulligan.backends.registry import InstalledBackends
from mulligan.model.jobs import PlanSource
from mulligan.model.resources import GIB, Resources
from mulligan.spec.plans import load_plan

SHARED = {
    "name": "jobs",
    "pools": {"cheap": {"spot": True, "max": {"memory": "8G"}}, "sure": {"max": {"memory": "64G"}}},
    "defaults": {"ladder": ["cheap", "sure"], "env": {"A": "a"}, "retry": {"memory": 2}},
    "learn": {"breaker": False},
    "bundle": {"exclude": "docs"},
}
FLAGS = {"resources": Resources(cpus=3), "delay": 2}


def source_of(project, document=None, **fields):
    return PlanSource(str(project.path), document=None if document is None else json.dumps(document), **fields)


@pytest.fixture
def read_job(project):
    return load_plan(source_of(project, SHARED, accepts_jobs=True, **FLAGS), InstalledBackends()).read_job


def planned(project, name, keys):
    return load_plan(source_of(project, SHARED | {"jobs": {name: keys}}, **FLAGS), InstalledBackends()).jobs[0]


@pytest.mark.parametrize(
    "keys",
    [
        {"run": "./work.sh"},
        {"run": ["work", 1], "pool": "sure", "env": {"B": 2}, "resources": {"memory": "auto from 2G"}, "retry": 0},
        {"script": "work.sh", "inputs": {"IN": "in.txt"}, "outputs": ["out.txt"], "cleanup": "tidy", "bundle": False},
    ],
)
def test_a_job_is_the_same_as_in_the_file(project, read_job, keys):
    project.write("work.sh", "true\n")
    assert read_job("fit/3", keys) == planned(project, "fit/3", keys)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        (" ", {"run": "x"}),
        ("a\0", {"run": "x"}),
        ("a", {}),
        ("a", "echo"),
        ("a", {"run": "x", "memory": "4G"}),
        ("a", {"run": "x", "resources": {"memory": "1T"}}),
        ("a", {"run": "x", "needs": "{sample}"}),
    ],
)
def test_a_mistake_gets_the_files_message(project, read_job, refusal, name, keys):
    assert refusal(read_job, name, keys) == refusal(planned, project, name, keys)


@pytest.mark.parametrize("key", ["each", "tasks", "key"])
def test_a_table_is_refused(read_job, refusal, key):
    assert f'"{key}" is for a table' in refusal(read_job, "a", {"run": "x", key: "1..3"})


def test_dependencies_stay_as_names(read_job):
    job = read_job("a", {"run": "x", "needs": ["b", "c/1"], "after_any": "d"})
    assert (job.needs, job.after_any) == (("b", "c/1"), ("d",))


def test_a_group_is_the_jobs_table(read_job, refusal):
    job = read_job("fit/3", {"run": "x"}, group="fit")
    assert (job.name, job.spec.name, job.table) == ("fit/3", "fit/3", "fit")
    assert read_job("fit/4", {"run": "x"}).table is None
    assert "a group's name" in refusal(read_job, "a", {"run": "x"}, group="")


def test_jobs_share_what_they_inherit(read_job):
    first, second = (read_job(name, {"run": name}).spec for name in "ab")
    assert first.ladder is second.ladder
    assert first.retry is second.retry


def test_warnings_go_to_the_caller(read_job):
    warnings = []
    read_job("a", {"run": "x", "outputs": "*.txt"}, warnings=warnings)
    assert ["taken literally" in warning for warning in warnings] == [True]


def test_a_script_is_read_as_it_is_now(project, read_job):
    def command(contents):
        project.write("work.sh", contents)
        return read_job("a", {"script": "work.sh", "bundle": False}).spec.command

    assert command("one") != command("two")


def test_sbatch_lines_apply_but_an_array_is_refused(project, refusal):
    read_job = load_plan(source_of(project, accepts_jobs=True, backend="slurm"), InstalledBackends()).read_job
    project.write("job.sh", "#!/bin/bash\n#SBATCH --mem=2G\n")
    assert read_job("a", {"script": "job.sh"}).resources.memory == 2 * GIB
    project.write("job.sh", "#!/bin/bash\n#SBATCH --array=1-3%2\n")
    assert "has an --array" in refusal(read_job, "a", {"script": "job.sh"})


def test_what_is_special_about_the_sources_own_command_is_not_passed_on(project):
    source = source_of(project, table="1..2", dsub=(("command", "true"),))
    job = load_plan(source, InstalledBackends()).read_job("a", {"run": "x"})
    assert (bool(job.spec.staging), job.spec.reruns) == (False, True)


@pytest.mark.parametrize("fields", [{}, {"document": {}}, {"document": SHARED}, {"file": "jobs.yaml"}])
def test_a_source_may_have_no_jobs_only_if_it_accepts_them(project, refusal, fields):
    project.write("jobs.yaml", "defaults: {retry: 1}")
    source = source_of(project, accepts_jobs=True, **fields)
    plan = load_plan(source, InstalledBackends())
    assert (plan.name, plan.jobs, source.is_single_command) == ("jobs", [], False)
    assert plan.read_job("a", {"run": "x"}).spec.ladder[0].pool in plan.pools.values()
    message = refusal(load_plan, replace(source, accepts_jobs=False), InstalledBackends())
    assert "there are no jobs" in message or "nothing to run" in message


def test_jobs_are_read_against_the_file_as_it_was_planned(project):
    plan = project.load("{defaults: {retry: 7}, jobs: {a: {run: x}}}")
    project.write("jobs.yaml", "broken: [")
    assert plan.expand({}).read_job("b", {"run": "x"}).spec.retry.retries == 7
