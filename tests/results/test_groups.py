"""Runs of tables with several rows for a sample, runs of some jobs only, and jobs that log to files."""

import json

import pytest

from support import logged

pytestmark = pytest.mark.slow


def align_and_merge(project):
    align = logged('echo "$lane" > "out/$sample/$lane"', each="t.csv", outputs=["out/{sample}/{lane}"])
    merge = logged('cat "out/$sample"/* > "$sample.all"', each="t.csv", group_by="sample", needs="align/{sample}")
    project.jobs({"align": align, "merge": merge})


def test_lanes_come_and_go_and_only_their_sample_runs_again(project, run):
    align_and_merge(project)
    project.write("t.csv", "sample,lane\nA,2\nB,1\n")
    assert run() == ["align/A", "align/B", "merge/A", "merge/B"]
    project.write("t.csv", "sample,lane\nA,1\nA,2\nB,1\n")
    assert run() == ["align/A/1", "merge/A"]
    assert project.lines("A.all") == ["1", "2"]
    project.write("t.csv", "sample,lane\nA,1\nB,1\n")
    assert run() == ["merge/A"]
    assert project.lines("A.all") == ["1"]


@pytest.mark.parametrize("flags", [(), ("--fresh",)])
def test_a_removed_lane_is_not_merged_when_samples_and_lanes_are_two_tables(project, run, flags):
    align = logged('echo "$lane" > "out/$sample/$lane"', each="t.csv", outputs=["out/{sample}/{lane}"])
    merge = logged('cat "out/$item"/* > all', each=["A"], needs="align/{item}")
    project.jobs({"align": align, "merge": merge})
    for lanes, given in ("A,1\n", ()), ("A,1\nA,2\n", ()), ("A,1\n", flags):
        project.write("t.csv", f"sample,lane\n{lanes}")
        run(*given)
    assert project.lines("all") == ["1"]


def test_a_grid_runs_only_its_new_combinations(project, run):
    project.write("t.csv", "sample,lane\nA,1\n")
    project.jobs({"j": logged(each={"samples": "t.csv", "k": [7]})})
    assert run() == ["j/A/7"]
    project.write("t.csv", "sample,lane\nA,1\nA,2\n")
    project.jobs({"j": logged(each={"samples": "t.csv", "k": [7, 8]})})
    assert run() == ["j/A/2/7", "j/A/2/8", "j/A/8"]


def test_only_leaves_the_run_unfinished_until_the_rest_has_run(project, run):
    align_and_merge(project)
    project.write("t.csv", "sample,lane\nA,1\nA,2\nB,1\n")
    assert "Would run now: 2 jobs" in project("check", "jobs.yaml", "--only", "merge/B").stdout
    assert run("--only", "merge/B") == ["align/B/1", "merge/B"]
    assert "is unfinished" in run.output.stdout
    assert "--only" in project("retry", "align/A/1", expect=2).stderr
    assert run() == ["align/A/1", "align/A/2", "merge/A"]
    assert '"jobs" succeeded' in run.output.stdout


def test_only_follows_a_table_that_is_yet_to_be_written_and_fails_with_its_jobs(project, run):
    work = logged('[ "$stem" = a ]', needs="split", each="parts/*", key="stem")
    project.jobs({"split": logged("mkdir parts; touch parts/{a,b,c}"), "work": work | {"retry": 0}})
    assert run("--only", "work/a") == ["split", "work/a"]
    assert run("--only", "work/b", expect=1) == ["work/b"]


def test_log_files_are_diagnosed_if_the_attempt_wrote_them(project, run):
    fail = "(echo MemoryError >&2; exit 1)"
    for name in "old.log", "e.log", "f.log", "g.log":
        project.write(name, "MemoryError\n")
    project.write("s.sh", f"#!/bin/sh\n{fail} > i.log 2>&1\n")
    jobs = {
        "redirected": {"run": f"sh -c '{fail}' > a.log 2>&1"},
        "row": {"run": f'{fail} 2> "$item.log"', "each": ["r"]},
        "declared": {"run": ["sh", "-c", f"{fail} 2> b.log"], "logs": ["b.log", "missing.log"]},
        "shared": {"run": f"{fail} 2> c.log", "each": ["r"]},
        "data": {"run": "echo MemoryError > d.txt; exit 1"},
        "old": {"run": "exit 1", "logs": "old.log"},
        "old_error": {"run": "echo started >> e.log; exit 1", "logs": "e.log"},
        "appended": {"run": f"{fail} >> f.log 2>&1"},
        "rewritten": {"run": f"{fail} 2> g.log", "logs": "g.log"},
        "elsewhere": {"run": f"mkdir sub; cd sub; {fail} 2> h.log"},
        "script": {"script": "s.sh"},
        "arguments": {"run": ["bash", "-c", f"{fail} 2> j.log"]},
        "glob": {"run": "echo MemoryError > k.$$.log; exit 1", "logs": "k.*.log"},
        "one": {"run": f"{fail} 2>> all.log"},
        "another": {"run": "sh -c 'exit 1' 2>> all.log", "after_any": "one"},
    }
    project.jobs(jobs, defaults={"retry": 0})
    run("--json", expect=1)
    causes = {job["name"]: job["attempts"][0]["cause"] for job in json.loads(run.output.stdout)["jobs"]}
    not_memory = {name for name, cause in causes.items() if cause != "memory"}
    assert not_memory == {"shared/r", "data", "old", "old_error", "one", "another"}
