"""Using `mulligan sbatch` and `mulligan adopt` as a pipeline's own scripts would."""

import os
import sys
import time
from textwrap import dedent

import pytest

from mulligan.ledger.documents import job_documents
from mulligan.ledger.ledger import Ledger
from support import wait_until

# A job of the night writes its name to `starts`, and to `overlaps` if another attempt of it is still running.
STEP = f"""\
    #!/bin/bash
    name=$1${{SLURM_ARRAY_TASK_ID:+.$SLURM_ARRAY_TASK_ID}}
    exec 9>>"locks/$name"
    flock -n 9 || echo "$name" >> overlaps
    echo "$name" >> starts
    echo "$name ${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}} $NIGHT $2" >> seen
    is_first() {{ [ "$(grep -cx "$name" starts)" = 1 ]; }}
    case $name in
    big | tile.3) {sys.executable} -c 'x = b"x" * (70 << 20)' || exit ;;
    spot*) is_first && {{ echo "$SLURMD_NODENAME" > "$name.node"; sleep 600; }} ;;
    mpi) is_first && {{ echo "ORTE was unable to reliably start one or more daemons." >&2; exit 1; }} ;;
    calibrate) [ -e fixed ] || {{ echo "ValueError: the flat field has no pixels" >&2; exit 3; }} ;;
    esac
    echo "$name" >> done
    """

NIGHT = """\
    set -e
    mkdir -p locks
    export NIGHT=20270102
    submit() { sbatch --parsable -p bigmem "$@"; }
    big=$(submit --mem=50 -J big step.sh big "two words")
    spot=$(submit -p spot -w n1 -J spot step.sh spot)
    spot_cancel=$(submit -p spot-cancel -w n1 -J spot-cancel step.sh spot-cancel)
    mpi=$(submit --export=ALL,NIGHT=other -J mpi step.sh mpi)
    tiles=$(submit --array=0-5%2 --mem=50 -J tile step.sh tile)
    submit -J merge --dependency=afterok:$big:$spot:$spot_cancel:$mpi:$tiles --wrap 'sh -c "./step.sh merge"'
    calibrate=$(submit --hold -J calibrate step.sh calibrate)
    for n in $(seq 20); do submit -J science -d afterok:$calibrate step.sh science$n; done
    [ -z "$WITH_REPORT" ] || submit -J report -d afterany:$calibrate step.sh report
    scontrol release $calibrate
    """


def put_on_path(project):
    """Put mulligan first on the project's PATH, under the name sbatch."""
    (project.path / "bin").mkdir(exist_ok=True)
    (project.path / "bin/sbatch").symlink_to(os.path.join(os.path.dirname(sys.executable), "mulligan"))
    project.env["PATH"] = f"{project.path}/bin:{project.env['PATH']}"


def shell(project, script, expect=0):
    """Run a bash script as the project's user, and return what it printed."""
    process = project.start_program("bash", "-c", dedent(script))
    stdout, stderr = process.communicate()
    assert process.returncode == expect, stderr
    return stdout.strip()


def submit(project, *arguments, **options):
    """Submit a job through mulligan to a partition where nothing preempts it, and return its id."""
    return project("sbatch", "--parsable", "-p", "bigmem", *arguments, **options).stdout.strip()


def jobs_of(project):
    """Return the run's jobs by their names in Slurm, with a task's index after a dot. There are none before a run."""
    if not any(project.path.glob(".mulligan/runs/*/sbatch")):
        return {}
    time.sleep(0.2)  # It is asked in loops, which would starve the daemons.
    # The command would also take in new submissions, and the test's own user must leave that to their owner.
    with Ledger(str(project.path / ".mulligan"), read_only=True) as ledger, ledger.transaction(writes=False):
        documents = list(job_documents(ledger.store_of(ledger.runs()[-1])))
    jobs = {}
    for job in documents:
        name, _, slurm_id = job["name"].rpartition("/")
        index = slurm_id.partition("_")[2]
        jobs.setdefault(f"{name}.{index}" if index else name, []).append(job)
    return jobs


def causes(project, name):
    [job] = jobs_of(project)[name]
    return [attempt["cause"] for attempt in job["attempts"]]


def states(project):
    """Return the set of states of the jobs of each name."""
    return {name: {job["state"] for job in jobs} for name, jobs in jobs_of(project).items()}


def wait_for_states(project, **wanted):
    """Wait until the jobs of each name are all in its state. If they never are, show what became of them."""
    try:
        wait_until(lambda: states(project).items() >= {name: {state} for name, state in wanted.items()}.items())
    except AssertionError:
        pytest.fail(f"{project('why', '*').stdout}\n{project.lines('.mulligan/sbatch/controller.log')}")
