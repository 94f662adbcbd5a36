"""The advice on sizes is applied to the jobs file as it is printed, and the next run of real processes succeeds.

Learning is off unless it is the subject, so that only the advice can have spared the next run its failures.
"""

import re
import sys

import pytest

from mulligan.cli.report.changes import suggest_changes
from mulligan.cli.report.snapshot import take_snapshot
from mulligan.ledger.ledger import Ledger
from support import allocate

pytestmark = pytest.mark.slow

# It fills $mb megabytes in a child process, so briefly that samples may miss it.
# Like `allocate`, it waits if it is over its limit, and never grows in place.
FILL = f"""{sys.executable} -S -c 'import os, time
if not os.fork():
    x = b"x" * (int(os.environ["mb"]) << 20)
    time.sleep(30 * (int(os.environ["MULLIGAN_MEMORY_MB"]) < int(os.environ["mb"])))
    os._exit(0)
os._exit(os.wait()[1] and 137)'"""


def table(project, needs, resources, learn=False, **keys):
    project.write("rows.csv", "".join(["row,mb\n", *(f"r{row},{mb}\n" for row, mb in enumerate(needs))]))
    project.jobs({"fit": {"each": "rows.csv", "run": FILL, "resources": resources, **keys}}, learn=learn)


def report_changes(project):
    with Ledger(str(project.path / ".mulligan")) as ledger:
        return suggest_changes(take_snapshot(ledger.store_of(ledger.runs()[0])))


def advice(project, job):
    """Return what `why` says, and its setting as the keys of `resources`. The report must give the same one."""
    story = project("why", job).stdout
    [(name, amount)] = re.findall(r"(?m)^Next time, ask for .*?(\w+): (.+)$", story)
    assert f"{name}: {amount}" in [change.setting for change in report_changes(project)]
    return story, {name: amount}


def failures_of_next_run(project):
    project("run", "jobs.yaml", "--fresh")
    return [attempt["cause"] for job in project.status()["jobs"] for attempt in job["attempts"] if attempt["cause"]]


@pytest.mark.parametrize("retry", [{"memory": 1}, {"memory": {"max": "80M"}}])
def test_rows_that_gave_up_get_a_guess_from_which_retries_find_the_rest(project, retry):
    needs = [5, 200, 5, 200]
    table(project, needs, {"memory": "40M"}, retry=retry)
    project("run", "jobs.yaml", expect=1)
    story, resources = advice(project, "fit/r1")
    assert "ask for more than 80M" in story
    assert "2 of 4 jobs ran out of memory" in story
    assert "Raise `memory`" not in story
    assert "\nIf the tool has a memory setting of its own" in story
    table(project, needs, resources)
    assert failures_of_next_run(project) == ["memory"] * 2


@pytest.mark.parametrize("learn", [False, True])
def test_a_proven_need_spares_every_row_a_failure(project, learn):
    needs = [60, 60, 5, 5, 5, 130, 5, 5]
    table(project, needs, {"memory": "40M"}, learn=learn)
    project("run", "jobs.yaml", "--jobs", "2")
    story, resources = advice(project, "fit/r0")
    assert "guess" not in story
    table(project, needs, resources)
    assert failures_of_next_run(project) == []


def test_a_peak_that_missed_the_need_is_not_shown_beside_the_advice(project):
    run = f'[ "$MULLIGAN_MEMORY_MB" -ge 80 ] || exec {allocate(60)}'
    project.jobs({"fit": {"run": run, "resources": {"memory": "40M"}}})
    project("run", "jobs.yaml")
    story, resources = advice(project, "fit")
    assert resources == {"memory": "80M"}
    assert not re.search(r"succeeded +peak", story)


def test_rows_with_requests_of_their_own_are_each_given_theirs(project):
    def write(requests):
        rows = "".join(f"r{row},{mb},{requests[row]}\n" for row, mb in enumerate([60, 5, 130]))
        project.write("rows.csv", f"row,mb,mem\n{rows}")
        project.jobs({"fit": {"each": "rows.csv", "run": FILL, "resources": {"memory": "{mem}"}}}, learn=False)

    write(["40M", "50M", "100M"])
    project("run", "jobs.yaml")
    assert "Next time" not in project("why", "fit/r1").stdout
    requests = [advice(project, "fit/r0")[1]["memory"], "50M", advice(project, "fit/r2")[1]["memory"]]
    assert requests == ["80M", "50M", "200M"]
    write(requests)
    assert failures_of_next_run(project) == []


def test_a_time_limit_is_raised_to_one_that_is_enough(project):
    job = {"run": "sleep 0.9", "resources": {"time": "0.5s"}}
    project.jobs({"fit": job}, learn=False)
    project("run", "jobs.yaml")
    project.jobs({"fit": {**job, "resources": advice(project, "fit")[1]}}, learn=False)
    assert failures_of_next_run(project) == []
