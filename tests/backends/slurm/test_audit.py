"""`mulligan audit` on a real cluster's history."""

import json
import re
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from support import wait_until
from support.slurm_lab import pool, stand_in

pytestmark = pytest.mark.slurm

OUTAGE = "echo 'curl: (7) Failed to connect to x port 80: Connection refused' >&2"
BUG = f"""{sys.executable} -c '{{}}["depth"]'"""
ODD_NAME = "a|b\n7|<b>\x1b[2J"


def fill(megabytes, seconds=0):
    return f"""{sys.executable} -c 'import time; x = b"x" * ({megabytes} << 20); time.sleep({seconds})'"""


@pytest.fixture
def submit(project, slurm):
    return lambda *options: slurm.as_user("sbatch", "--parsable", *options, cwd=project.path)


@pytest.fixture
def since(slurm):
    """Give the start of a period in which no other test's job ran."""
    start = int(time.time()) + 1
    wait_until(lambda: time.time() > start)
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(start))


def wait_for_accounting(slurm, since, live=()):
    """Wait until only the jobs with these names are in the queue, and accounting has caught up with slurmctld."""
    wait_until(lambda: sorted(slurm.queue()) == sorted(live))
    remembered = slurm("squeue", "-h", "--states=all", "-o", "%A %V").splitlines()
    ours = {job for job, submitted in map(str.split, remembered) if submitted >= since}
    running = set(slurm("squeue", "-h", "--states=running", "-o", "%A").split())

    def has_caught_up():
        rows = slurm("sacct", "-aDnP", f"--starttime={since}", "-o", "JobIDRaw,State").splitlines()
        states = [(re.split("[.|]", row)[0], row.partition("|")[2]) for row in rows]
        started = {job for job, state in states if state != "PENDING"}
        return started >= ours and {job for job, state in states if state == "RUNNING"} == running

    wait_until(has_caught_up)


def audit(project, since):
    return json.loads(project("audit", f"--since={since}", "--json").stdout)


def test_the_audit_agrees_with_sacct_and_names_the_true_causes(project, slurm, submit, since):
    project.write("bug.sh", f"#!/bin/sh\n#SBATCH -J bug -p ondemand -o %x-%j.log\n{BUG}\n")
    first_bug = submit("bug.sh")
    submit("-J", "preempted", "-p", "spot-cancel", "-w", "n1", "--wrap", "touch preemptible; sleep 300")
    cancelled = submit("-J", "cancelled", "-p", "bigmem", "--mem=8000", "-a", "0-4", "--wrap", "touch up; sleep 300")
    wait_until(lambda: project.has("preemptible") and project.has("up") and first_bug not in slurm.queue("%i"))
    slurm.preempt("n1")
    for name, *options, command in [
        ("memory", "--mem=50", fill(300)),
        ("step", "--mem=50", f"srun {fill(300)}; true"),
        ("array", "--array=0-2", "-e", "my %A-%a.err", "[ $SLURM_ARRAY_TASK_ID != 1 ] || /bin/echo x > /dev/full"),
        ("held", f"{OUTAGE}; scontrol requeuehold $SLURM_JOB_ID; sleep 300"),
        ("unlogged", "-o", "/nonexistent/log", "true"),
        ("het", "-n1", ":", "-n2", "-p", "ondemand", "nonesuch"),
        (ODD_NAME, BUG),
        ("running", "sleep 300"),
    ]:
        submit("-J", name, "-p", "ondemand", *options, "--wrap", command)
    submit("--mem=200", "bug.sh")
    rows = {"each": ["a", "b"], "run": f'[ "$MULLIGAN_JOB" = ours/a ] || {BUG}'}
    project.jobs({"ours": rows}, pools={"p": pool("ondemand")})
    project("run", "jobs.yaml", expect=1)
    slurm.as_user("scancel", cancelled)
    wait_for_accounting(slurm, since, live=["held", "running"])
    files = sorted(project.path.rglob("*"))

    result = audit(project, since)
    workloads = {workload["name"]: workload for workload in result["workloads"]}
    causes = {name: {each["cause"]: each["attempts"] for each in it["causes"]} for name, it in workloads.items()}
    assert causes == {
        "memory": {"memory": 1},
        "step": {"memory": 1},
        "array": {"disk": 1},
        "held": {"transient": 1},
        "unlogged": {"config": 1},
        "het": {"config": 1},
        ODD_NAME: {"error": 1},
        "running": {},
        "bug": {"error": 2},
        "ours": {"error": 2},
        "preempted": {"preempted": 1},
        "cancelled": {"cancelled": 1},
    }
    assert [name for name in sorted(workloads) if workloads[name]["repeated"]["attempts"]] == ["bug", "ours"]
    assert workloads["bug"]["failures"][0]["evidence"] == "KeyError: 'depth'"
    assert workloads["cancelled"]["outcomes"]["never_started"] == 4

    table = slurm.as_user("sacct", "-DXnP", f"--starttime={since}", "-o", "JobID,State,CPUTimeRAW")
    records = [(job, state.split()[0], int(cpu)) for job, state, cpu in (row.split("|") for row in table.splitlines())]
    held = {"PENDING": 0}  # sacct lists the held job's next record only after a while.
    states = Counter(state for job, state, _ in records if not job.endswith("+1"))
    assert result["totals"]["states"] | held == dict(states) | held
    ended_hours = result["totals"]["reserved"]["cpu_hours"] - workloads["running"]["reserved"]["cpu_hours"]
    assert round(ended_hours * 3600) == sum(cpu for _, state, cpu in records if state != "RUNNING") > 0
    assert sorted(project.path.rglob("*")) == files
    assert "\x1b" not in project("audit", f"--since={since}").stdout


def test_a_job_succeeds_with_the_lines_that_the_audit_gives(project, slurm, submit, since):
    requests = {"short": "--mem=100", "roomy": "--mem=600 -c 4", "tasks": "--mem-per-cpu=600 -N 2 -n 4"}
    commands = {"short": fill(130), "roomy": fill(40, 4), "tasks": f"srun {fill(40, 4)}"}

    def write_script(name, *lines):
        project.write(name, "\n".join(["#!/bin/sh", *lines, commands[name]]))

    for name, request in requests.items():
        write_script(name, f"#SBATCH {request}")
    submit("-p", "ondemand", "short")
    submit("-p", "bigmem", "--array=1-3", "roomy")
    submit("-p", "ondemand", "--array=1-3", "--mem-per-cpu=400", "tasks")
    wait_for_accounting(slurm, since)
    advice = {workload["name"]: workload["sbatch"] for workload in audit(project, since)["workloads"]}
    options = {name: {line.split()[1].partition("=")[0] for line in lines} for name, lines in advice.items()}
    assert options == {
        "short": {"--mem"},
        "roomy": {"--mem", "--ntasks", "--cpus-per-task"},
        "tasks": {"--mem-per-cpu", "--time"},
    }

    write_script("short", *advice["short"])
    write_script("roomy", *advice["roomy"])
    write_script("tasks", "#SBATCH -N 2 -n 4", *advice["tasks"])
    jobs = [submit("-p", "ondemand", name) for name in advice]
    wait_for_accounting(slurm, since)
    assert set(slurm("sacct", "-nP", f"--jobs={','.join(jobs)}", "-o", "State").split()) == {"COMPLETED"}


def test_a_site_without_accounting_is_told_so(project, slurm):
    settings = Path(slurm.env["SLURM_CONF"]).read_text().splitlines()
    without = "\n".join(line for line in settings if not line.startswith("AccountingStorage"))
    project.write("slurm.conf", without)
    stand_in(project, "sacct", 'SLURM_CONF=$PWD/slurm.conf; real "$@"')
    assert "keeps no accounting" in project("audit", expect=2).stderr
