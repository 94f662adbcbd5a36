"""What a job is given: sbatch scripts, several nodes, setup lines and input."""

import sys
from itertools import accumulate

import pytest

from support import wait_until
from support.slurm_lab import pool

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(300)]

M = 1 << 20


def test_an_sbatch_script_runs_unchanged_and_its_lines_are_the_first_attempts(project, slurm):
    script = f"""
        #!/bin/bash
        #SBATCH -J assemble -p ondemand
        #SBATCH --cpus-per-task 2 --mem-per-cpu=50M  # Too little.
        #SBATCH --time=1-0:0 --requeue
        #SBATCH -t 5
        #SBATCH --output=out/%x-%j.txt --error=out/errors.txt
        false
        #SBATCH --partition=ignored
        echo "$SLURM_JOB_PARTITION $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_CPU $SLURM_SUBMIT_DIR $PWD"
        echo warning >&2
        {sys.executable} -c 'x = b"x" * (150 << 20)'
    """
    project.write("scripts/job.sbatch", script).chmod(0o644)
    (project.path / "out").mkdir()
    project("run", "scripts/job.sbatch")
    attempts = project.status("--run", "scripts/job.sbatch")["jobs"][0]["attempts"]
    sizes = [attempt["resources"] for attempt in attempts]
    assert [(size["memory"], size["time"]) for size in sizes] == [(100 * M, 300), (200 * M, 300)]
    expected = f"ondemand 2 100 {project.path} {project.path}"
    assert project.lines(f"out/assemble-{attempts[1]['backend_id']}.txt") == [expected]
    assert project.lines("out/errors.txt") == ["warning"]
    assert project("logs", cwd="scripts").stdout.splitlines() == [expected, "warning"]


def test_each_task_of_a_scripts_array_is_retried_alone(project, slurm):
    script = """
        #!/bin/sh
        #SBATCH --array=2-6:2
        [ "$SLURM_ARRAY_TASK_ID$MULLIGAN_ATTEMPT" != 41 ] || exit 1
        echo "$SLURM_ARRAY_TASK_ID of $SLURM_ARRAY_TASK_COUNT" | tee -a ran
    """
    project.write("job.sh", script)
    project("run", "job.sh")
    assert sorted(project.lines("ran")) == ["2 of 3", "4 of 3", "6 of 3"]
    assert [path.read_text() for path in project.path.glob("slurm-*_6.out")] == ["6 of 3\n"]


def test_a_throttled_array_is_one_array_whose_retries_keep_its_id_and_its_throttle(project, slurm):
    script = """
        #!/bin/sh
        #SBATCH --array=1-4%2
        echo "+ $SLURM_ARRAY_JOB_ID" >> events
        [ "$SLURM_ARRAY_TASK_ID$MULLIGAN_ATTEMPT" != 11 ] || { echo - >> events; exit 75; }
        until [ -e go ]; do sleep 0.1; done
        echo - >> events
    """
    project.write("job.sh", script)
    project("run", "job.sh", "--once", "--delay", "0s")
    [array] = set(slurm.queue("%F"))
    assert f"{array}_4" in slurm.queue("%i")
    wait_until(lambda: project.has("events") and project.lines("events").count(f"+ {array}") == 3)
    wait_until(
        lambda: project("run", "job.sh", "--once", "--delay", "0s") and len(project.history("job/1", "cause")) == 2
    )
    assert sorted(slurm.queue("%i")) == [f"{array}_{task}" for task in (2, 3, 4)]
    project.write("go", "")
    project("run", "job.sh")
    events = project.lines("events")
    assert set(events) == {f"+ {array}", "-"}
    assert max(accumulate(-1 if event == "-" else 1 for event in events)) == 2
    assert {path.name for path in project.path.glob("slurm-*")} == {f"slurm-{array}_{task}.out" for task in range(1, 5)}


def test_a_script_made_from_a_sites_template(project, slurm):
    script = """
        #!/bin/bash -l
        #SBATCH --job-name="my job"
        #SBATCH --mail-user=
        #SBATCH --comment=kept --account ""
        #SBATCH --export=ALL,COLOUR=blue
        #SBATCH --partition=endless --time=0
        #SBATCH -o logs/new/%x.out
        ##SBATCH --gres=gpu:1
        echo "$SLURM_JOB_NAME $COLOUR $(squeue -h -j "$SLURM_JOB_ID" -o '%k %l')"
    """
    project.write("job.sbatch", script)
    slurm.add_partition("endless", "Nodes=n3", "DefaultTime=5", "MaxTime=UNLIMITED")
    project("run", "job.sbatch")
    assert project.lines("logs/new/my job.out") == ["my job blue kept UNLIMITED"]


def test_several_nodes_setup_and_a_clean_environment(project, slurm):
    project.env |= {"SLURM_JOB_ID": "1", "SLURM_MEM_PER_CPU": "1", "SQUEUE_STATES": "PD", "SACCT_FORMAT": "User"}
    project.env["BASH_FUNC_module%%"] = '() { export LOADED="$LOADED$2 "; }'
    job = {
        "run": "srun sh -c 'echo \"$SLURMD_NODENAME $LOADED\"' | sort > ran",
        "resources": {"memory": "100M"},
        "slurm": {"nodes": 2, "tasks_per_node": 2, "setup": "module load tool"},
    }
    project.jobs({"mpi": job}, pools={"p": pool("spot", account="root", qos="normal", setup=["module load gcc"])})
    project("run", "jobs.yaml", "--state", "100%j")
    assert project.lines("ran") == [f"{node} gcc tool " for node in ("n1", "n1", "n2", "n2")]


def test_a_checkpoint_outlasts_its_attempt_and_an_empty_one_is_removed(project, slurm):
    resumes = 'cd "$MULLIGAN_CHECKPOINT"; [ -e half ] || { touch half; exit 1; }'
    jobs = {"resumes": {"run": resumes}, "plain": {"run": 'cd "$MULLIGAN_CHECKPOINT"; pwd > "$OLDPWD/unused"'}}
    project.jobs(jobs, pools={"p": pool("spot")})
    project("run", "jobs.yaml")
    assert project.history("resumes", "exit_code") == [1, 0]
    assert not project.has(*project.lines("unused"))


def test_a_variable_that_bash_keeps_for_itself(project, slurm):
    project.jobs({"job": {"env": {"UID": "7001"}, "run": "printenv UID > ran"}}, pools={"p": pool("spot")})
    project("run", "jobs.yaml")
    assert project.lines("ran") == ["7001"]


def test_a_single_command_gets_its_input_and_returns_its_status(project, slurm):
    command = ("sh", "-c", "tr a-z A-Z; exit $((MULLIGAN_ATTEMPT + 135))")
    done = project("run", "--backend", "slurm", "--retries", "1", "--", *command, input="piped\n", expect=137)
    assert done.stdout == "PIPED\n"


ARRAY = """
    #!/bin/sh
    #SBATCH --array=1-2%1 -p ondemand -c 2
    #SBATCH --output={0}/out/%a.txt
    echo "$SLURM_ARRAY_TASK_ID $SLURM_JOB_PARTITION $SLURM_CPUS_PER_TASK" "$@" >&2
"""


@pytest.mark.parametrize(
    ("work", "rest"),
    [
        (["jobs.yaml"], "2"),
        (["--backend", "slurm", "--cpus", "3", "--", "job.sbatch", "x"], "3 x"),
        (["--backend", "slurm", "--script", "job.sbatch"], "2"),
    ],
)
def test_a_scripts_lines_are_honoured_however_it_is_given(project, slurm, work, rest):
    project.write("job.sbatch", ARRAY.format(f'"{project.path}"')).chmod(0o644)
    project.jobs({"job": {"script": "job.sbatch"}, "next": {"run": "true"}}, pools={"p": {"backend": "slurm"}})
    project("run", *work)
    assert [project.lines(f"out/{task}.txt") for task in (1, 2)] == [[f"{task} ondemand {rest}"] for task in (1, 2)]


def test_a_loop_of_submissions_and_a_script_as_a_single_command(project, slurm):
    project.write("job.sbatch", '#!/bin/sh\n#SBATCH -c 2\necho "$SAMPLE$SLURM_CPUS_PER_TASK" | tee -a ran')
    for flags in ["--once"], ["--name", "job"]:
        for sample in "AB":
            project.env["SAMPLE"] = sample
            project("run", "job.sbatch", *flags)
    assert sorted(project.lines("ran")) == ["A2", "B2"]
    assert project("run", "--backend", "slurm", "--", "./job.sbatch").stdout == "B2\n"
