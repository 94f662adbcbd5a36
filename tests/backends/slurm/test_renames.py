"""A job is followed whatever its name in Slurm becomes."""

import json

import pytest

from support import until, wait_until
from support.slurm_lab import pool, stand_in

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(300)]

POOLS = {"p": pool("ondemand")}
OWN_ID = "${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_}${SLURM_ARRAY_TASK_ID:-$SLURM_JOB_ID}"
RENAME = f'scontrol update "JobId={OWN_ID}" "JobName=sample|$MULLIGAN_JOB"'
START = 'echo "$MULLIGAN_JOB" >> starts'
# A controller that takes a job for lost after 2 s, and not 60.
IMPATIENT = "import mulligan.backends.slurm.tracker as tracker; tracker.MAX_LAG = 2"
LOST_ANSWER = 'real "$@" >> submitted; echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1'


def test_jobs_that_rename_themselves_run_once_and_are_accounted_for(project, slurm):
    run = f"{RENAME}; {START}; {until('go')}"
    project.jobs({"plain": {"run": run}, "rows": {"each": "1..2", "run": run}}, pools=POOLS)
    stand_in(project, "squeue", 'echo >> polls; real "$@"')
    controller = project.start("run", "jobs.yaml", patch=IMPATIENT)
    wait_until(lambda: len(project.lines("starts")) == 3)
    polls = len(project.lines("polls"))
    wait_until(lambda: len(project.lines("polls")) > polls + 6)
    project.write("go")
    assert controller.wait() == 0
    assert sorted(project.lines("starts")) == ["plain", "rows/1", "rows/2"]
    assert all(project.history(name, "peak_memory")[0] for name in project.states())


def test_a_renamed_job_is_adopted_cancelled_and_explained(project, slurm):
    fails = f"{RENAME}; echo 'Connection refused' >&2; exit 1"
    jobs = {"waits": {"run": f"{RENAME}; {START}; sleep 600"}, "fails": {"run": fails, "retry": 0}}
    project.jobs(jobs, pools=POOLS)
    controller = project.start("run", "jobs.yaml")
    wait_until(lambda: project.has("starts") and project.states()["fails"] == "failed")
    controller.kill()
    controller.wait()
    project("cancel")
    assert (project.history("waits", "cause"), slurm.queue()) == (["cancelled"], [])
    explained = project("diagnose", "--slurm", *project.history("fails", "backend_id"), "--json")
    assert json.loads(explained.stdout)["cause"] == "transient"


def test_a_job_that_an_attempt_submits_under_its_own_name_is_not_taken_for_it(project, slurm):
    project.jobs({"job": {"run": 'sbatch --parsable --hold -J "$SLURM_JOB_NAME" --wrap true > child'}}, pools=POOLS)
    project("run", "jobs.yaml", timeout=60)
    assert slurm.queue("%i") == project.lines("child") != project.history("job", "backend_id")


def test_a_job_that_a_filter_renames_and_moves_is_found_although_sbatchs_answer_is_lost(project, new_slurm_lab):
    slurm = new_slurm_lab(SLURM_LAB_FILTER="job.name = 'site'; job.work_dir = '/tmp'", SLURM_LAB_NO_ACCOUNTING="1")
    project.jobs({"rows": {"each": "1..2", "run": f"{START}; sleep 600", "retry": 0}}, pools=POOLS)
    stand_in(project, "sbatch", LOST_ANSWER)
    project.start("run", "jobs.yaml")
    wait_until(lambda: project.has("submitted") and set(project.states().values()) == {"running"})
    [array] = project.lines("submitted")
    assert sorted(slurm.queue("%j %i")) == [f"site {array}_0", f"site {array}_1"]
    assert project.history("rows/2", "backend_id") == [f"{array}_1"]
    project("cancel")
    assert slurm.queue() == []
    assert sorted(project.lines("starts")) == ["rows/1", "rows/2"]


def test_an_owners_cancel_stands_although_only_accounting_ever_knew_the_jobs_id(project, slurm):
    project.jobs({"job": {"run": f"{RENAME}; {START}; sleep 600"}}, pools=POOLS)
    stand_in(project, "sbatch", f'real "$@" >> submitted; {until("never")}')
    controller = project.start("run", "jobs.yaml")
    wait_until(lambda: project.has("starts") and project.lines("submitted"))
    controller.kill()
    controller.wait()
    slurm.as_user("scancel", *project.lines("submitted"))
    wait_until(lambda: not slurm.queue())
    stand_in(project, "squeue", "true")  # MinJobAge has passed.
    project("run", "jobs.yaml", expect=1, timeout=60)
    assert project.history("job", "cause") == ["cancelled"]
    assert project.history("job", "backend_id") == project.lines("submitted")
