"""A real run, caught halfway: one job has succeeded, one runs until it is told to end, and one waits for that."""

import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import psutil

from support import until, wait_until

JOBS = ["early", "middle", "late"]
_NOTE = 'echo "$MULLIGAN_JOB" >> starts; echo "output of $MULLIGAN_JOB"'


def start(project, **options):
    """Returns the controller, once it has recorded that `middle` is running."""
    middle = f"{_NOTE}; echo $$ >> pids; {until('go')}; touch ended"
    project.jobs(
        {
            "early": {"run": _NOTE},
            "middle": {"run": middle, "needs": ["early"]},
            "late": {"run": _NOTE, "needs": ["middle"]},
        }
    )
    controller = project.start("run", "jobs.yaml", **options)
    wait_until(lambda: project.has("pids"))
    wait_until(lambda: query(project, "SELECT state FROM jobs WHERE name = 'middle'") == [("running",)])
    return controller


def suspend(project, controller):
    """The lock is held meanwhile, so that the controller is not caught with it."""
    with closing(sqlite3.connect(ledger(project), timeout=30)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        controller.send_signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(controller.pid).status() == psutil.STATUS_STOPPED)


def ledger(project):
    return Path(project.env.get("MULLIGAN_STATE", project.path / ".mulligan"), "ledger.sqlite")


def query(project, sql):
    with closing(sqlite3.connect(ledger(project), timeout=30)) as connection:
        return connection.execute(sql).fetchall()


def finish(project):
    """Runs the same command again. Returns the jobs that have ever started, in order."""
    project.write("go")
    project("run", "jobs.yaml")
    return project.lines("starts")


def only_message(process):
    """What it said, apart from progress, as it stopped for want of a usable ledger."""
    _, errors = process.communicate()
    messages = [line for line in errors.splitlines() if " succeeded in " not in line]
    assert (process.returncode, len(messages)) == (2, 1), errors
    return messages[0]
