"""From cron, with and without `submit_ahead`."""

import json

import pytest

from support import allocate, until, wait_until
from support.slurm_lab import pool

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(300)]

AHEAD = {"pools": {"p": pool("ondemand", submit_ahead=True)}, "defaults": {"retry": {"backoff": "0s"}}}
NAMED = 'echo "$MULLIGAN_JOB" >> ran'


def once(project):
    return json.loads(project("run", "jobs.yaml", "--once", "--json", expect=None).stdout)


@pytest.mark.parametrize("submit_ahead", [False, True])
def test_the_night(project, slurm, submit_ahead):
    jobs = {
        "calibrate": {"run": "test -e fixed || { echo 'ValueError: no arc lines' >&2; exit 1; }"},
        "science": {"each": "1..20", "needs": ["calibrate"], "run": NAMED},
        "mpi": {
            "run": "test $MULLIGAN_ATTEMPT = 2 || { echo 'Fatal error in PMPI_Init_thread: Other MPI error'; exit 1; }"
        },
    }
    pools = {"p": pool("ondemand", submit_ahead=submit_ahead)}
    project.jobs(jobs, pools=pools, defaults={"retry": {"error": 2, "backoff": "0s"}})
    wait_until(lambda: not slurm.queue() and once(project)["state"] != "running", timeout=200)
    project("run", "jobs.yaml", "--once", expect=1)

    assert project.status()["counts"] == {"failed": 1, "blocked": 20, "succeeded": 1}
    wait_until(lambda: slurm.started(project) == ["calibrate"] * 3 + ["mpi"] * 2)  # Accounting lags.
    assert project.history("mpi", "cause") == ["node", None]
    assert slurm.queue() == []

    project.write("fixed")
    project("retry")
    assert sorted(project.lines("ran")) == sorted(f"science/{row}" for row in range(1, 21))
    assert {len(job["attempts"]) for job in project.status()["jobs"][1:21]} == {1}


def test_a_chain_advances_with_no_controller_in_as_few_submits_as_it_has_tables(project, slurm):
    jobs = {
        "index": {"run": f"{until('go')}; {NAMED}"},
        "align": {"each": "1..15", "needs": ["index"], "run": NAMED},
        "call": {"each": "1..15", "needs": ["index", "align/{item}"], "run": f'grep -qx "align/$item" ran; {NAMED}'},
        "merge": {"needs": ["call"], "run": f'[ "$(wc -l < ran)" = 31 ]; {NAMED}'},
        "report": {"after_any": ["merge"], "run": NAMED},
    }
    project.jobs(jobs, **AHEAD)
    once(project)
    assert (len(slurm.queue()), len(set(slurm.queue("%F")))) == (32, 4)
    project.write("go")
    wait_until(lambda: not slurm.queue(), timeout=200)
    assert project.lines("ran")[31:] == ["merge"]
    project("run", "jobs.yaml")
    assert {len(job["attempts"]) for job in project.status()["jobs"]} == {1}


def test_dependants_follow_a_retried_parent_and_spend_nothing(project, slurm):
    jobs = {
        "a": {"each": "1..3", "run": f'[ "$item$MULLIGAN_ATTEMPT" != 21 ]; [ $item != 2 ] || {until("go")}'},
        "b": {"each": "1..3", "needs": ["a/{item}"], "run": NAMED, "retry": 0},
        "c": {"needs": ["b"], "run": NAMED, "retry": 0},
    }
    project.jobs(jobs, **AHEAD)
    once(project)
    wait_until(lambda: len(project.lines("ran")) == 2)
    wait_until(lambda: len(once(project)["jobs"][1]["attempts"]) == 2)
    once(project)
    project.write("go")
    wait_until(lambda: project.lines("ran")[2:] == ["b/2", "c"])
    project("run", "jobs.yaml")
    assert project.history("c", "number") == project.history("b/2", "number") == [1]


def test_rows_whose_parents_failed_hold_up_no_other_row(project, slurm):
    """Slurm looks at only the first ten waiting tasks of an array that follows another row by row."""
    jobs = {
        "a": {"each": "1..20", "run": f"{until('go')}; [ $item -gt 14 ]"},
        "b": {"each": "1..20", "needs": ["a/{item}"], "run": NAMED},
    }
    project.jobs(jobs, pools=AHEAD["pools"], defaults={"retry": 0})
    once(project)
    project.write("go")
    wait_until(lambda: not slurm.queue(), timeout=200)
    assert sorted(project.lines("ran")) == [f"b/{row}" for row in range(15, 21)]
    project("run", "jobs.yaml", expect=1)
    assert project.status()["counts"] == {"failed": 14, "blocked": 14, "succeeded": 12}


def test_a_dependant_never_runs_on_a_parent_that_only_slurm_calls_a_success(project, slurm):
    parents = {
        "step": {"run": f"srun {allocate(150)} 2>/dev/null || true", "resources": {"memory": "100M"}},
        "child": {"run": f"{allocate(150)} || true", "resources": {"memory": "100M"}},
        "output": {"run": "true", "outputs": ["never"]},
    }
    children = {f"after {name}": {"run": NAMED, "needs": [name]} for name in parents}
    project.jobs(parents | children, pools=AHEAD["pools"], defaults={"retry": 0})
    assert once(project)["counts"].keys() <= {"queued", "running"}
    wait_until(lambda: not slurm.queue())
    project("run", "jobs.yaml", expect=1)
    assert project.status()["counts"] == {"failed": 3, "blocked": 3}
    assert project.lines("ran") == []


def test_a_new_row_takes_back_the_summary_that_was_queued_without_it(project, slurm):
    def write(rows):
        project.jobs(
            {"t": {"each": rows, "run": f"{until('go-$item')}; {NAMED}"}, "all": {"needs": "t", "run": NAMED}}, **AHEAD
        )
        once(project)

    write(["a"])
    write(["a", "b"])
    project.write("go-a")
    wait_until(lambda: project.lines("ran") and not any(name.startswith("t_a") for name in slurm.queue()))
    project.write("go-b")
    wait_until(lambda: not slurm.queue())
    assert project.lines("ran") == ["t/a", "t/b", "all"]


def test_a_dependency_across_backends_stays_with_the_controller(project, slurm):
    jobs = {"here": {"run": until("go"), "pool": "here"}, "there": {"run": "true", "needs": "here", "pool": "p"}}
    project.jobs(jobs, pools={**AHEAD["pools"], "here": {}})
    once(project)
    assert slurm.queue() == []
    project.write("go")
    project("run", "jobs.yaml")
