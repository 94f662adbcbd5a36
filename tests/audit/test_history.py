"""The audit counts each record once, whatever its form, and asks accounting for little at a time."""

import random
from itertools import pairwise

import pytest

from mulligan.audit import auditor
from mulligan.model.resources import DAY, HOUR

BUG = "KeyError: 'depth'\n"


@pytest.mark.parametrize("max_range", [None, 10 * HOUR])
def test_a_job_that_spans_windows_is_counted_once(slurm_history, max_range):
    slurm_history.max_range = max_range
    chance = random.Random(1)
    durations = [chance.choice([0, 60, DAY, 9 * DAY]) for _ in range(60)]
    for took in durations:
        slurm_history.add(at=slurm_history.now - chance.randrange(10, 30) * DAY, took=took)
    totals = slurm_history.audit()["totals"]
    assert totals["jobs"] == 60
    assert totals["reserved"]["cpu_hours"] == pytest.approx(sum(durations) / HOUR)
    windows = [query for query in slurm_history.queries if "starttime" in query]
    assert len(windows) > 3
    assert all("allocations" in query for query in windows)
    assert max_range or all(first["endtime"] == second["starttime"] for first, second in pairwise(windows))


def test_since_takes_a_duration_or_a_date(slurm_history):
    slurm_history.add(at=slurm_history.now - 40 * DAY)
    slurm_history.add(at=slurm_history.now - 3 * DAY)
    assert [slurm_history.audit(f"--since={since}")["totals"]["jobs"] for since in ("1d", "30d", "45d")] == [0, 1, 2]
    date = slurm_history.audit("--since=10d")["since"]
    assert slurm_history.audit(f"--since={date}")["since"] == date


def test_hours_are_lost_to_each_cause(slurm_history):
    gpus = "cpu=8,gres/gpu:a100=2,gres/gpu=2,gres/gpumem=80G,mem=64G,node=1"
    slurm_history.add(state="PREEMPTED", took=2 * HOUR, AllocTRES=gpus)
    slurm_history.add(state="NODE_FAIL", AllocTRES="cpu=4,gres/gpu:a100=1,mem=1024M,node=1")
    slurm_history.add()
    assert slurm_history.audit()["totals"]["causes"] == [
        {"cause": "preempted", "attempts": 1, "cpu_hours": 16, "gpu_hours": 4, "memory_gib_hours": 128},
        {"cause": "node", "attempts": 1, "cpu_hours": 4, "gpu_hours": 1, "memory_gib_hours": 1},
    ]
    assert "GPU hours" in slurm_history.run()


def test_jobs_are_counted_by_how_their_last_attempt_ended(slurm_history):
    unstarted = {"took": 0, "NodeList": "None assigned", "AllocTRES": ""}
    slurm_history.add(state="PREEMPTED", JobIDRaw="1")
    slurm_history.add(JobIDRaw="1")
    slurm_history.add(state="REQUEUED", JobIDRaw="2")
    slurm_history.add(state="NODE_FAIL", JobIDRaw="3")
    slurm_history.add(state="CANCELLED by 0", JobIDRaw="3", **unstarted)
    slurm_history.add(state="RESIZING", JobIDRaw="4")
    slurm_history.add(state="RUNNING", JobIDRaw="4")
    slurm_history.add(state="PENDING", JobID="5_[1-9:2%2]", **unstarted)
    slurm_history.add(state="CANCELLED", JobID="6_[0-1,7]", **unstarted)
    slurm_history.add(DerivedExitCode="0:125")
    totals = slurm_history.audit()["totals"]
    expected = {"succeeded": 1, "requeued": 1, "cancelled": 1, "running": 1, "waiting": 5, "never_started": 3}
    assert totals["outcomes"] == {**expected, "failed": 1}
    assert totals["lost"]["attempts"] == 4


def test_a_heterogeneous_job_is_one_job_with_all_of_its_hours(slurm_history):
    for start in slurm_history.clock, slurm_history.clock + DAY:
        slurm_history.add(state="NODE_FAIL", at=start, JobID="7+1", JobIDRaw="8", AllocTRES="cpu=3,node=1")
        slurm_history.add(state="NODE_FAIL", at=start, JobID="7+0", JobIDRaw="7")
    totals = slurm_history.audit()["totals"]
    assert (totals["jobs"], totals["attempts"], totals["lost"]["cpu_hours"]) == (1, 2, 8)


def test_names_that_differ_in_their_numbers_are_one_workload(slurm_history):
    for name in "tile-1", "tile-2", "tile-30", "pass1", "pass2", "nf-QC_(liver)", "nf-QC_(lung)", "nf-QC_(skin)":
        slurm_history.add(name)
    slurm_history.add("tile-4", User="other")
    slurm_history.add("wrap", SubmitLine="sbatch --wrap KEY=hunter2 python3 -u bin/fit.py 7")
    jobs = {workload["name"]: workload["jobs"] for workload in slurm_history.audit("--all")["workloads"]}
    assert jobs == {"tile-*": 3, "pass1": 1, "pass2": 1, "nf-QC_*": 3, "tile-4": 1, "wrap fit.py": 1}


@pytest.mark.parametrize("name", ["a|b", "\n5|x|\n", "\x1b]0;title\x07", "<script>alert(1)</script>", "caf\udce9"])
def test_an_odd_name_stays_text(slurm_history, name):
    slurm_history.add(name, "FAILED", log=BUG, SubmitLine=f"sbatch -J {name} fit.sh\n")
    slurm_history.add("other")
    assert [workload["name"] for workload in slurm_history.audit()["workloads"]] == [name, "other"]
    for options in [], ["--attempts"], ["-o", "-"]:
        assert "\x1b" not in slurm_history.run(*options)
    assert "<script" not in slurm_history.run("-o", "-")


def test_secrets_are_masked_in_names_and_evidence(slurm_history, monkeypatch):
    monkeypatch.setenv("ARCHIVE_TOKEN", "swordfish7tuna")
    for number in range(3):
        slurm_history.add(f"get swordfish7tuna {number}", "FAILED", log="OSError: bad https://me:hunter22@host/x\n")
    for options in [], ["--json"], ["--attempts"], ["-o", "-"]:
        output = slurm_history.run(*options)
        assert "get ***" in output
        assert "swordfish" not in output
        assert "hunter22" not in output


def test_resubmissions_of_one_bug_are_told_from_its_other_victims(slurm_history):
    start = slurm_history.clock
    for sample in "liver", "lung":  # Side by side, so neither is a resubmission.
        slurm_history.add(state="FAILED", at=start, log=f"KeyError: '{sample}'\n", SubmitLine=f"sbatch fit.sh {sample}")
    slurm_history.add(state="FAILED", log="KeyError: 'lung'\n", SubmitLine="sbatch --mem=8G -t 9 fit.sh lung")
    slurm_history.add(state="FAILED", log="ZeroDivisionError: division by zero\n", SubmitLine="sbatch fit.sh lung")
    slurm_history.add(state="FAILED", log="KeyError: 'skin'\n", SubmitLine="sbatch fit.sh skin")
    [workload] = slurm_history.audit()["workloads"]
    assert [(kind["attempts"], kind["repeats"]) for kind in workload["failures"]] == [(4, 1), (1, 0)]
    assert (workload["repeated"]["cpu_hours"], workload["curable"]["attempts"]) == (1, 0)


def test_a_job_that_mulligan_sbatch_submitted_again_is_the_same_work(slurm_history):
    submission = f"/work/.mulligan/sbatch/{'a' * 20}"
    first = f"sbatch --requeue {submission}/first/fit.sh 7"
    again = f"sbatch --requeue --hold --begin=now --dependency= {submission}/again-0123456789abcdef/fit.sh 7"
    slurm_history.add(state="FAILED", log="curl: (7) Failed to connect to x: Connection refused\n", SubmitLine=first)
    slurm_history.add(SubmitLine=again)
    curable = slurm_history.audit()["totals"]["curable"]
    assert (curable["attempts"], curable["cured"]) == (1, 1)


def test_a_failure_is_curable_by_its_cause_and_cured_by_a_later_success(slurm_history):
    slurm_history.add(state="FAILED", log="curl: (7) Failed to connect to x port 80: Connection refused\n")
    slurm_history.add(state="FAILED", log=BUG)
    slurm_history.add()
    slurm_history.add("other", "NODE_FAIL")
    slurm_history.add("shell", "TIMEOUT", SubmitLine="/usr/bin/srun --pty bash")
    slurm_history.add("heap", "FAILED", log="java.lang.OutOfMemoryError: Java heap space\n")
    curable = slurm_history.audit()["totals"]["curable"]
    assert (curable["attempts"], curable["cured"]) == (2, 1)


def test_a_node_with_several_failures_is_named(slurm_history):
    for node in "n1", "n2", "n2", "n2":
        slurm_history.add(state="NODE_FAIL", NodeList=node)
    assert slurm_history.audit()["bad_nodes"] == [{"node": "n2", "failures": 3}]


def test_what_is_read_is_bounded_and_spread_and_the_audit_says_so(slurm_history, monkeypatch):
    monkeypatch.setattr(auditor, "MAX_LOGS", 3)
    monkeypatch.setattr(auditor, "MAX_MEASURED", 7)
    slurm_history.add("rare", "FAILED", log=BUG)
    for _ in range(10):
        slurm_history.add(state="FAILED", log=BUG)
        slurm_history.add(AllocTRES="cpu=1,mem=8G,node=1")
    bounded = slurm_history.audit()
    common, rare = bounded["workloads"]
    assert bounded["coverage"].items() >= {"ended": 21, "measured": 7, "logs_wanted": 11, "logs_found": 3}.items()
    assert rare["failures"][0]["cause"] == "error"
    assert [(kind["cause"], kind["attempts"]) for kind in common["failures"]] == [("error", 2), ("unknown", 8)]
    assert common["idle"]["memory_gib_hours"] == 70
    assert common["sbatch"] == []  # The largest job may be one of those that were not read.
    assert "3 of the 11 failures" in slurm_history.run()
    assert "estimated from 7 of 21" in slurm_history.run()
    full = slurm_history.audit("--full")
    assert [cause["cause"] for cause in full["totals"]["causes"]] == ["error"]
    assert "--full" not in slurm_history.run("--full")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--since 30", "Write it like 12h, 30d"),
        ("--since 2027-13-01", "neither a duration nor a date"),
        ("--since 2999-01-01", "not in the recent past"),
        ("--all --user me", "either --user"),
        ("--json -o -", "Give -o a file"),
    ],
)
def test_bad_options_are_refused_before_slurm_is_asked(slurm_history, options, message):
    assert message in slurm_history.run(*options.split(), expect=2)
    assert not slurm_history.queries


def test_the_page_is_private_and_replaces_only_a_page(slurm_history):
    page = slurm_history.directory / "audit.html"
    for _ in range(2):
        assert "no jobs" in slurm_history.run("-o", str(page))
    assert page.stat().st_mode & 0o777 == 0o600
    script = slurm_history.write("fit.sh", "#!/bin/sh\n", 0)
    assert "is not an earlier report" in slurm_history.run("-o", str(script), expect=2)


def test_a_host_without_slurm_is_told_where_to_run_it(project):
    project.env["PATH"] = str(project.path)
    assert "such as a login node" in project("audit", expect=2).stderr
    assert not list(project.path.iterdir())
