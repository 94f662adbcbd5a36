"""A log names a cause only if it is that job's and that attempt's."""

import os
import time

import pytest

from mulligan.model.resources import HOUR

BUG = "KeyError: 'depth'\n"
OUTAGE = "curl: (7) Failed to connect to x port 80: Connection refused\n"
DISK = "cp: error writing 'x': No space left on device\n"


def stop_line(record):
    at = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(record["End"]))
    return f"slurmstepd: error: *** JOB {record['JobIDRaw']} ON n1 CANCELLED AT {at} DUE TO JOB REQUEUE ***\n"


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"SubmitLine": "sbatch -o my logs/%x-%5j.txt other.sh"}, "my logs/fit-00100.txt"),
        ({"SubmitLine": "sbatch --output=o --error=%u.err --wrap gcc -o x"}, "me.err"),
        ({"SubmitLine": "sbatch --wrap gcc -o x"}, "slurm-100.out"),
        ({"SubmitLine": "sbatch -p cpu with.sh -o result", "JobID": "90_7"}, "logs/90-7.log"),
        ({"SubmitLine": "sbatch with.sh"}, "slurm-100.out"),
        ({"StdOut": "new/%j.out"}, "new/100.out"),
    ],
)
def test_a_log_is_found_by_the_command_line_the_script_or_accounting(slurm_history, fields, path):
    slurm_history.fields += ["StdOut", "StdErr"]
    slurm_history.write("with.sh", "#!/bin/sh\n#SBATCH -J fit -o logs/%A-%a.log\n", 0)
    job = slurm_history.add(state="FAILED", **fields)
    for decoy in "x", "result":
        slurm_history.write(decoy, DISK, job["End"])
    log = slurm_history.write(path, BUG, job["End"])
    [attempt] = slurm_history.audit()["attempts"]
    assert (attempt["cause"], attempt["evidence"], attempt["log"]) == ("error", BUG.strip(), str(log))


def test_jobs_from_mulligan_sbatch_go_by_their_script_once_the_wrappers_are_gone(slurm_history):
    slurm_history.write("fit.sh", "#!/bin/sh\n#SBATCH -o %j.log\n", 0)
    for token in "a" * 20, "b" * 20:
        job = slurm_history.add(state="FAILED", SubmitLine=f"sbatch /my work/.mulligan/sbatch/{token}/first/fit.sh 7")
        slurm_history.write(f"{job['JobID']}.log", BUG, job["End"])
    assert slurm_history.audit()["totals"]["repeated"]["attempts"] == 1


def test_a_release_without_submit_lines_is_not_asked_for_them(slurm_history):
    slurm_history.fields = []
    slurm_history.add(state="FAILED", log=BUG)
    assert slurm_history.causes() == ["error"]
    assert "SubmitLine" not in slurm_history.queries[0]["format"]


@pytest.mark.parametrize("offset", [-2 * HOUR, HOUR])
def test_a_file_from_before_or_after_the_job_is_not_its_log(slurm_history, offset):
    job = slurm_history.add(state="FAILED")
    slurm_history.write("slurm-100.out", BUG, job["End"] + offset)
    [attempt] = slurm_history.audit()["attempts"]
    assert (attempt["cause"], attempt["evidence"]) == ("unknown", "exit 1, and no log of its own was found")


def test_another_users_file_and_a_pipe_are_not_read(slurm_history):
    slurm_history.add(state="FAILED", log=BUG, UID=os.getuid() + 1)
    job = slurm_history.add(state="FAILED")
    os.mkfifo(slurm_history.directory / "slurm-101.out")
    os.utime(slurm_history.directory / "slurm-101.out", (job["End"], job["End"]))
    assert slurm_history.causes() == ["unknown", "unknown"]


@pytest.mark.parametrize(
    ("gap", "mode", "causes"),
    [(10, "", ["unknown", "error"]), (-20, "", ["unknown"] * 2), (10, "--open-mode=append ", ["unknown"] * 2)],
)
def test_a_log_with_a_fixed_name_is_only_its_last_and_sole_writers(slurm_history, gap, mode, causes):
    line = f"sbatch {mode}-o fit.log fit.sh"
    first = slurm_history.add(state="FAILED", SubmitLine=line)
    second = slurm_history.add("renamed", "FAILED", at=first["End"] + gap, took=30, SubmitLine=line)
    slurm_history.write("fit.log", BUG, second["End"])
    assert slurm_history.causes() == causes


def test_each_attempt_of_a_requeued_job_has_its_own_part_of_the_log(slurm_history):
    first, second, third = (
        slurm_history.add(state=state, JobIDRaw="7") for state in ("REQUEUED", "REQUEUED", "FAILED")
    )
    slurm_history.write("slurm-7.out", OUTAGE + stop_line(first) + DISK + stop_line(second), third["End"])
    assert slurm_history.causes() == ["transient", "disk", "unknown"]
    slurm_history.write("slurm-7.out", BUG, third["End"])  # As when each requeue empties it.
    assert slurm_history.causes() == ["unknown", "unknown", "error"]


def test_a_job_that_holds_itself_has_its_cause_in_its_log_or_its_steps(slurm_history):
    held = slurm_history.add(state="REQUEUED", took=0, Start="None")
    slurm_history.write("slurm-100.out", BUG + stop_line(held), held["End"])
    slurm_history.add(state="REQUEUED", steps=[{"State": "OUT_OF_MEMORY"}])
    slurm_history.add(state="REQUEUED", took=2 * HOUR - 90)
    assert slurm_history.causes() == ["error", "memory", "timeout"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"ExitCode": "127:0", "log": "fit.sh: line 2: pyhton: command not found\n"}, "config"),
        ({"ExitCode": "127:0", "log": "ssh: connect to host x port 22: Connection timed out\n"}, "transient"),
        ({"ExitCode": "127:0"}, "unknown"),  # sacct shows 255 in the same way.
        ({"ExitCode": "0:11"}, "error"),
        ({"ExitCode": "0:9", "peak": "2040M"}, "memory"),
        ({"ExitCode": "0:9", "peak": "100M"}, "unknown"),
        ({"ExitCode": "0:15", "took": 2 * HOUR - 100}, "timeout"),
        ({"ExitCode": "0:15"}, "unknown"),
    ],
)
def test_an_exit_status_says_no_more_than_it_can(slurm_history, fields, cause):
    slurm_history.add(state="FAILED", **fields)
    assert slurm_history.causes() == [cause]
