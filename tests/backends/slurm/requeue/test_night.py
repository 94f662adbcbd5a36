"""A survey's night, which a bash driver builds with sbatch, goes unchanged through `mulligan sbatch` and `adopt`."""

import json
import random
import time
from collections import Counter

import pytest

from support import wait_until
from support.sbatch import NIGHT, STEP, causes, jobs_of, put_on_path, shell, states, wait_for_states

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(300)]

M = 1 << 20
TILES = [f"tile.{index}" for index in range(6)]
SCIENCE = [f"science{number}" for number in range(1, 21)]
FAIL_ONCE = {"big": "memory", "tile.3": "memory", "spot": "preempted", "spot-cancel": "preempted", "mpi": "node"}
STRICT_SITE = ("MinJobAge=5", "DependencyParameters=kill_invalid_depend")


def preempt_when_started(project, lab):
    wait_until(lambda: project.lines("spot.node") and project.lines("spot-cancel.node"))
    lab.preempt("n1")


def check_all_but_the_science_is_done(project):
    assert not project.has("overlaps")
    starts = Counter(project.lines("starts"))
    starts.pop("report", None)
    assert starts == Counter([*TILES, *FAIL_ONCE, "big", "spot", "spot-cancel", "mpi", "merge", *["calibrate"] * 2])
    done = project.lines("done")
    assert {*TILES, *FAIL_ONCE} <= set(done[: done.index("merge")])
    for name, cause in FAIL_ONCE.items():
        assert causes(project, name) == [cause, None], name
    assert causes(project, "calibrate") == ["error", "error"]
    assert [attempt["resources"]["memory"] for attempt in jobs_of(project)["big"][0]["attempts"]] == [50 * M, 100 * M]
    seen = [line.split(" ", 2) for line in project.lines("seen")]
    assert [rest for name, _, rest in seen if name == "big"] == ["20270102 two words"] * 2
    assert [rest for name, _, rest in seen if name == "mpi"] == ["other "] * 2
    assert len({job for name, job, _ in seen if name in TILES}) == 1
    assert len({job for name, job, _ in seen if name == "big"}) == 1
    assert "the flat field has no pixels" in project("why", "calibrate/*").stdout
    assert "ORTE was unable" in project("logs", "mpi/*", "--attempt", "1").stdout


def fix_and_retry(project, lab):
    project.write("fixed")
    project("retry")
    wait_for_states(project, science="succeeded")
    assert Counter(project.lines("done")) >= Counter([*SCIENCE, "calibrate"])
    assert max(Counter(project.lines("done")).values()) == 1
    assert set().union(*states(project).values()) == {"succeeded"}
    assert not lab.queue()


@pytest.mark.parametrize("site", [(), STRICT_SITE], ids=["default", "strict"])
def test_a_night_runs_unchanged_under_the_alias(project, new_slurm_lab, site):
    lab = new_slurm_lab(*site)
    project.write("step.sh", STEP)
    put_on_path(project)
    project.env |= {"WITH_REPORT": "1", "ARCHIVE_TOKEN": "hunter2-hunter2"}
    shell(project, NIGHT)
    preempt_when_started(project, lab)
    project.wait_for_rest()  # The controller leaves when it is idle.

    check_all_but_the_science_is_done(project)
    assert (states(project)["science"], states(project)["report"]) == ({"blocked"}, {"succeeded"})
    starts = project.lines("starts")
    assert starts.count("report") == 1
    assert "calibrate" not in starts[starts.index("report") :]
    if site:
        wait_until(lambda: set(lab("squeue", "-h", "-t", "all", "-o", "%j").split()) == {"calibrate", "science"})
    else:
        check_audit(project, lab)

    fix_and_retry(project, lab)
    project.wait_for_rest()
    state_files = (path for path in (project.path / ".mulligan").rglob("*") if path.is_file())
    assert not [path for path in state_files if b"hunter2" in path.read_bytes()]


def check_audit(project, lab):
    """The audit has sacct's counts and hours, and the true cause of each failure."""

    def accounted():
        table = lab.as_user("sacct", "-DnXP", "-o", "State,CPUTimeRAW", "--endtime=now+60")
        return [row.split("|") for row in table.splitlines()]

    wait_until(lambda: [state for state, _ in accounted()].count("COMPLETED") == len(project.lines("done")))
    audit = json.loads(project("audit", "--json").stdout)
    ran = [(state, int(seconds)) for state, seconds in accounted() if state != "PENDING"]
    audited = Counter(audit["totals"]["states"])
    del audited["PENDING"]
    assert audited == Counter(state.partition(" ")[0] for state, _ in ran)
    assert audit["totals"]["reserved"]["cpu_hours"] * 3600 == pytest.approx(sum(seconds for _, seconds in ran), abs=0.1)
    found = Counter((attempt["workload"], attempt["cause"]) for attempt in audit["attempts"] if attempt["cause"])
    once = [(name.partition(".")[0], cause) for name, cause in FAIL_ONCE.items()]
    assert found == Counter([*once, *[("calibrate", "error")] * 2])


@pytest.mark.parametrize("site", [(), STRICT_SITE[1:]], ids=["default", "kill_invalid_depend"])
def test_a_night_is_adopted_whenever_its_controller_is_killed(project, new_slurm_lab, site):
    lab = new_slurm_lab(*site)
    project.write("step.sh", STEP)
    shell(project, NIGHT)
    project("adopt", "--me", "--once", expect=None)
    preempt_when_started(project, lab)
    moments = random.Random(17)
    deadline = time.monotonic() + 200
    while (states(project).get("merge"), states(project).get("science")) != ({"succeeded"}, {"blocked"}):
        assert time.monotonic() < deadline, states(project)
        controller = project.start("adopt", "--me")
        time.sleep(moments.uniform(0.3, 3))  # The moment of the kill is what varies.
        assert controller.poll() is None, controller.communicate()
        controller.kill()
        controller.communicate()

    check_all_but_the_science_is_done(project)
    if not site:
        check_audit(project, lab)
    fix_and_retry(project, lab)
