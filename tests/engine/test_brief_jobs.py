"""While local jobs are brief, their dependants are sent to the supervisor before they end."""

import signal

import pytest

from support import until, wait_until

LINKS, SLOW = 40, 20
BRIEF = "from mulligan.backends.local import lookahead; lookahead._BRIEF = 1e9"  # Even on a busy machine.
ALL_ARE_BRIEF = f"{BRIEF}; lookahead._LONGEST_HOLD = 1e9"


def write_chain(project, then="true", **keys):
    project.write("chain.csv", "n,before\n0,\n" + "".join(f"{n},{n - 1}\n" for n in range(1, LINKS)))
    run = f'echo $n >> ran; touch "made.$n"; if [ $n = {SLOW} ]; then {until("go")}; {then}; fi'
    link = {"each": "chain.csv", "needs": ["link/{before}"], "run": run, "outputs": ["made.{n}"], **keys}
    project.jobs({"link": link}, defaults={"retry": {"backoff": "0s"}})


def start_until_held(project):
    controller = project.start("run", "jobs.yaml", "-j", "2", patch=ALL_ARE_BRIEF)
    wait_until(lambda: project.has(f"made.{SLOW}") and project.states()[f"link/{SLOW + 3}"] == "queued")
    return controller


def ran(project):
    return list(map(int, project.lines("ran")))


@pytest.mark.parametrize("failure", ["exit 1", f"rm made.{SLOW}"])
def test_dependants_wait_for_the_retry_and_spend_nothing(project, failure):
    write_chain(project, f"[ $MULLIGAN_ATTEMPT = 2 ] || {failure}")
    controller = start_until_held(project)
    project.write("go")
    assert controller.wait() == 0
    assert ran(project) == sorted([*range(LINKS), SLOW])
    assert [len(job["attempts"]) for job in project.status()["jobs"]] == [1 + (n == SLOW) for n in range(LINKS)]


def test_a_parent_that_exits_0_at_its_time_limit_frees_nothing(project):
    write_chain(project, "trap 'exit 0' TERM; sleep 60 & wait", resources={"time": "2s"}, retry=0)
    project.write("go")
    assert project.start("run", "jobs.yaml", patch=ALL_ARE_BRIEF).wait() == 1
    assert ran(project) == list(range(SLOW + 1))
    assert project.status()["counts"] == {"succeeded": SLOW, "failed": 1, "blocked": LINKS - SLOW - 1}


def test_behind_a_slow_parent_they_go_back_to_waiting(project):
    write_chain(project)
    controller = project.start("run", "jobs.yaml", patch=BRIEF)
    wait_until(lambda: project.has(f"made.{SLOW}") and "queued" not in project.status()["counts"])
    project.write("go")
    assert controller.wait() == 0
    assert ran(project) == list(range(LINKS))


def test_cancelling_one_that_is_held_blocks_those_behind_it_at_once(project):
    write_chain(project)
    controller = start_until_held(project)
    project("cancel", f"link/{SLOW + 2}")
    wait_until(lambda: project.states()[f"link/{SLOW + 3}"] == "blocked")
    project.write("go")
    assert controller.wait() == 1
    assert ran(project) == list(range(SLOW + 2))


@pytest.mark.parametrize("victim", ["controller", "supervisor", "interrupt"])
def test_none_is_lost_or_doubled(project, victim):
    write_chain(project)
    controller = start_until_held(project)
    if victim == "supervisor":
        project.supervisor().kill()
        wait_until(lambda: ran(project).count(SLOW) == 2)
    controller.send_signal(signal.SIGINT if victim == "interrupt" else signal.SIGKILL)
    controller.wait()
    project.write("go")
    project("run", "jobs.yaml")
    assert ran(project) == sorted([*range(LINKS), *[SLOW] * (victim != "controller")])
