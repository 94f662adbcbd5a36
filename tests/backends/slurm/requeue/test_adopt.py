"""Which jobs `mulligan adopt` takes, and when it leaves one that has failed."""

import sys

import pytest

from support import until, wait_until
from support.sbatch import causes, jobs_of, states, submit, wait_for_states

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(300)]

FAILS_ONCE = '[ "${SLURM_RESTART_COUNT:-0}" != 0 ] || { echo "Connection reset by peer" >&2; exit 1; }'


def plain(project, lab, name, *arguments, cwd="."):
    """Submit a job with the real sbatch, and return its id."""
    project.give_to_user()
    return lab.as_user("sbatch", "--parsable", "-p", "bigmem", "-J", name, *arguments, cwd=project.path / cwd)


def wait_for_slurm(lab, job, state):
    wait_until(lambda: set(lab("squeue", "-h", "-t", "all", "-j", job, "-o", "%T", check=False).split()) == {state})


def test_a_job_that_has_just_failed_is_requeued_and_its_dependants_are_repaired(project, slurm):
    array = plain(project, slurm, "task", "-a0-1", "--wrap", f'[ "$SLURM_ARRAY_TASK_ID" = 0 ] || {FAILS_ONCE}')
    for kind, options in ("afterok", ()), ("aftercorr", ("-a0-1",)):
        plain(project, slurm, kind, f"-d{kind}:{array}", *options, "--wrap", f"echo {kind} >> done")
    wait_until(lambda: "DependencyNeverSatisfied" in slurm.queue("%r"))
    assert "Adopted 2 jobs" in project("adopt", f"{array}_1").stderr
    wait_until(lambda: len(project.lines("done")) == 3)
    assert (causes(project, "task.0"), causes(project, "task.1")) == ([None], ["transient", None])
    assert "Connection reset" in project("logs", f"{array}_1", "--attempt", "1").stdout
    assert project.read(f"slurm-{array}_1.out") == ""


def test_a_job_is_left_once_a_dependant_has_acted_on_its_failure(project, slurm):
    job = plain(project, slurm, "job", "--wrap", f"echo start >> starts; {FAILS_ONCE}")
    cleanup = plain(project, slurm, "cleanup", f"--dependency=afterany:{job}", "--wrap", "true")
    wait_for_slurm(slurm, cleanup, "COMPLETED")  # Accounting may not have it yet.
    assert f"job {cleanup} has already acted" in project("adopt", job, expect=1).stdout
    assert project.lines("starts") == ["start"]
    wait_until(lambda: not slurm.queue())
    project("retry")
    assert project.lines("starts") == ["start", "start"]


def test_a_dependant_is_put_back_if_slurm_cancelled_it_and_not_if_its_owner_did(project, slurm):
    job = plain(project, slurm, "job", "--wrap", FAILS_ONCE)
    killed, unwanted = (
        plain(project, slurm, name, f"-dafterok:{job}", *options, "--wrap", f"echo {name} >> done")
        for name, options in (("killed", ["--kill-on-invalid-dep=yes"]), ("unwanted", []))
    )
    wait_for_slurm(slurm, killed, "CANCELLED")
    wait_until(lambda: "DependencyNeverSatisfied" in slurm.queue("%r"))
    slurm.as_user("scancel", unwanted)
    project("adopt", job, killed, unwanted, expect=None)
    assert states(project) == {"job": {"succeeded"}, "killed": {"succeeded"}, "unwanted": {"cancelled"}}
    assert project.lines("done") == ["killed"]


def test_a_dependant_that_has_not_started_waits_again(project, slurm):
    job = plain(project, slurm, "job", "--wrap", f"{until('go')}; {FAILS_ONCE}; echo job >> done")
    after = plain(
        project, slurm, "after", f"--dependency=afterany:{job}", "-w", "n4", "-c8", "--wrap", "echo after >> done"
    )
    blocker = plain(project, slurm, "blocker", "--wrap", until("unblock"))
    project("adopt", job, "--once")
    project.write("go")
    wait_until(lambda: slurm("squeue", "-h", "-j", after, "-o", "%E") == "(null)")
    project("adopt", job)
    project.write("unblock")
    wait_until(lambda: len(project.lines("done")) == 2)
    assert project.lines("done") == ["job", "after"], blocker


def test_no_dependant_runs_without_a_task_that_slurm_has_forgotten(project, new_slurm_lab):
    lab = new_slurm_lab("MinJobAge=2", "JobRequeue=0")
    script = f'[ "$SLURM_ARRAY_TASK_ID" != 0 ] || exit 3; {until("go")}; {FAILS_ONCE}'
    array = plain(project, lab, "task", "-a0-1", "--wrap", script)
    merge = plain(project, lab, "merge", f"--dependency=afterok:{array}", "--wrap", "touch merged")
    wait_until(lambda: f"{array}_0" not in lab("squeue", "-hr", "-t", "all", "-o", "%i"), timeout=120)
    controller = project.start("adopt", array, merge)
    wait_for_states(project, **{"task.1": "running"})
    project.write("go")
    assert controller.wait() == 1
    assert states(project) == {"task.0": {"failed"}, "task.1": {"succeeded"}, "merge": {"blocked"}}
    assert f"has forgotten job {array}_0" in project("why").stdout
    assert not project.has("merged")


def test_me_takes_only_the_users_own_batch_jobs_from_here(project, slurm):
    project.write("sub/.command.run", "#!/bin/sh\n")
    plain(project, slurm, "before", "--hold", "--wrap", "true", cwd="sub")
    plain(project, slurm, "elsewhere", "--hold", "--chdir=/tmp", "--wrap", "true")
    plain(project, slurm, "nf-align", "--hold", ".command.run", cwd="sub")
    snakemake = plain(project, slurm, "5d0e", "--hold", "--wrap", f"{sys.executable} -m snakemake --target-jobs a:")
    slurm("sbatch", "--hold", "-J", "roots", "-o", "/dev/null", "--wrap", "true", cwd=project.path)
    project.env["MULLIGAN_STATE"] = "other-state"
    wrapped = submit(project, "-J", "wrapped", "--hold", "--wrap", "true")
    del project.env["MULLIGAN_STATE"]

    started = project("adopt", "--me", "--detach").stderr
    assert "since Nextflow submitted it" in started
    plain(project, slurm, "later", "--wrap", FAILS_ONCE)
    wait_for_states(project, later="succeeded")
    assert jobs_of(project).keys() == {"before", "later"}
    assert slurm.queue("%r").count("JobHeldUser") == 6  # A hold of the owner's is never released.

    assert "Snakemake submitted it" in project("adopt", snakemake, expect=2).stderr
    assert "already looks after it" in project("adopt", wrapped, expect=2).stderr
    assert "no job 987654" in project("adopt", "987654", expect=2).stderr
    assert "Adopted 1 job: elsewhere/" in project("adopt", "--me", "--name", "else*", "--once").stderr
