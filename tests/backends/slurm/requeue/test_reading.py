"""Reading what Slurm says of a job, and what a submission's own files say, without a cluster."""

import pytest

from mulligan.backends.slurm.commands import SlurmCommandError
from mulligan.backends.slurm.requeue.edits import refusals_in
from mulligan.sbatch.arguments import asks_to_wait
from mulligan.sbatch.submissions import FIRST_CALL, Request, Submission
from mulligan.sbatch.wrapper import state_directory_in, wrapper_in, write_wrapper

TOKEN = "0123456789abcdef0123"
REQUEST = Request([], "job.sh", None, [], "/", 0o022, {}, {}, may_requeue=True, created=0)


@pytest.mark.parametrize("arguments", ["", " x", " data/x.fits /out/", f" /s/sbatch/{'f' * 20}/first/input"])
def test_a_wrapper_is_found_whatever_arguments_follow_it(arguments):
    command = f"/my night/.mulligan/sbatch/{TOKEN}/first/job.sh{arguments}"
    assert wrapper_in(f"/my night|{command}") == f"{TOKEN}/first"
    assert state_directory_in(command) == "/my night/.mulligan"


def test_one_tasks_refusal_is_not_taken_for_that_of_its_siblings():
    tasks = ["5_4", "5_5", "5_6", "5_11"]
    mixed = SlurmCommandError("5_4-5: Job has already finished\n5_6,11: No error")
    assert refusals_in(mixed, tasks) == dict.fromkeys(["5_4", "5_5"], "Job has already finished")
    alike = "Access/permission denied for job 5_4-6,11"
    assert refusals_in(SlurmCommandError(alike), tasks) == dict.fromkeys(tasks, alike)


@pytest.mark.parametrize(
    ("options", "header", "waits"),
    [
        (["--wait"], b"", True),
        (["-HW"], b"", True),
        ([], b"#SBATCH --mem=1G --wait\n", True),
        (["--wait-all-nodes=1", "-JWest"], b"#SBATCH -c2 # --wait\n", False),
    ],
)
def test_waiting_is_found_however_it_is_asked_for(options, header, waits):
    assert asks_to_wait(options, header) is waits


def test_only_the_first_submission_waits_for_its_job(tmp_path):
    script = b"#!/bin/sh\n#SBATCH -c2 --wait\n#SBATCH -W\n#SBATCH --wait-all-nodes=1\ntrue\n"
    submission = Submission.create(str(tmp_path), REQUEST, script)

    def options_in(call):
        with open(write_wrapper(submission, call, REQUEST, script, {})) as wrapper:
            return [word for line in wrapper if line.startswith("#SBATCH") for word in line.split()[1:]]

    assert options_in(FIRST_CALL) == ["-c2", "--wait", "-W", "--wait-all-nodes=1"]
    assert options_in("again-1") == ["-c2", "--wait-all-nodes=1"]


def test_a_closed_submission_keeps_only_the_status_of_a_failure_that_was_never_cured(tmp_path):
    submission = Submission.create(str(tmp_path), REQUEST, b"#!/bin/sh\n")
    write_wrapper(submission, FIRST_CALL, REQUEST, b"#!/bin/sh\n", {})
    submission.write("environment", b"TOKEN=secret")
    submission.write("7_0.0", b"started 1\nstatus 9\nfailed\n")
    submission.write("7_0.1", b"started 2\nstatus 0\n")
    assert submission.last_failure() is None
    submission.write("7_1.0", b"started 1\nstopped TIMEOUT\nstatus 143\n")
    submission.close()
    assert [(path.name, path.read_text()) for path in tmp_path.glob(f"sbatch/{submission.token}/*")] == [
        ("status", "143")
    ]
