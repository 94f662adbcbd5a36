"""The commands that act on a run, or explain it."""

import json
import shlex

import pytest

from mulligan.cli.commands import mulligan
from support import until, wait_until

ROWS = {"each": ["a", "b", "c"], "retry": 0}
TWO_BUGS = (
    'if [ "$item" = c ]; then echo "KeyError: gene"; else echo "ValueError: bad row $item at $(date)"; fi; exit 1'
)


@pytest.mark.parametrize("name", sorted(set(mulligan.list_commands(None)) - {"sbatch"}))  # Its help is Slurm's.
def test_each_help_has_an_example(project, name):
    assert f"    mulligan {name}" in project(name, "--help").stdout.partition("Example")[2]


def test_the_summary_groups_failures_and_its_commands_work_as_printed(project):
    project.write("sub dir/jobs.yaml", json.dumps({"jobs": {"-t x": {**ROWS, "run": TWO_BUGS}}}))
    summary = project("run", "sub dir/jobs.yaml", expect=1).stdout
    assert "2 jobs gave up: -t x/a, -t x/b" in summary
    assert "1 job gave up: -t x/c" in summary
    why, logs, retry = (shlex.split(line.partition("  mulligan ")[2]) for line in summary.splitlines()[-3:])
    assert "Failed in the same way: -t x/b" in project(*why).stdout
    assert project(*logs).stdout.startswith("ValueError: bad row a")
    assert "Retrying 3 jobs" in project(*retry, expect=1).stderr


def test_verdicts_that_differ_only_in_their_numbers_are_one_group(project):
    project.jobs({"t": {**ROWS, "each": ["0.1s", "0.2s"], "run": "sleep 60", "resources": {"time": "{item}"}}})
    assert "2 jobs gave up" in project("run", "jobs.yaml", expect=1).stdout


def test_state_is_found_from_below_by_file_and_by_override(project):
    project.write("a/jobs.yaml", "jobs: {x: {run: pwd}}")
    (project.path / "a/below").mkdir()
    project("run", "a/jobs.yaml")
    assert project("logs", "x", cwd="a/below").stdout == f"{project.path}/a\n"
    assert "no runs here" in project("status", expect=2).stderr
    assert project.status("--run", "a/jobs.yaml")["state"] == "succeeded"
    project.env["MULLIGAN_STATE"] = "elsewhere"
    project("run", "a/jobs.yaml", "--name", "moved")
    assert project.status()["run"] == "moved"
    assert project.status("--state", "a/.mulligan")["run"] == "jobs"


def test_unknown_names_get_a_suggestion(project):
    project.jobs({"align": {**ROWS, "run": "true"}})
    project("run", "jobs.yaml")
    assert 'Did you mean "align/b"' in project("why", "b", expect=2).stderr
    assert 'Did you mean "jobs"' in project("status", "--run", "job", expect=2).stderr
    assert 'Did you mean "status"' in project("stats", expect=2).stderr
    assert "only 1 attempt" in project("logs", "align/a", "--attempt", "2", expect=2).stderr


@pytest.mark.parametrize("has_controller", [True, False])
def test_cancel_stops_one_job_or_all_and_retry_brings_them_back(project, has_controller):
    run = f'touch "$item"; {until("go")}'
    project.jobs({"t": {**ROWS, "run": run}, "next": {"run": "true", "needs": ["t/a"]}})
    controller = project.start("run", "jobs.yaml", "-j", "2", *[] if has_controller else ["--once"])
    wait_until(lambda: project.has("a") and project.has("b") and (has_controller or controller.poll() == 0))
    assert 'Cancelled 2 jobs of "jobs"' in project("cancel", "t/[ac]").stdout
    assert project.states() == {"t/a": "cancelled", "t/b": "running", "t/c": "cancelled", "next": "blocked"}
    project("cancel")
    assert controller.wait() == (1 if has_controller else 0)
    assert project.status()["state"] == "cancelled"
    assert not project.has("c")
    project.wait_for_rest()
    project.write("go")
    project("retry")


@pytest.mark.parametrize("has_controller", [True, False])
def test_a_cancel_holds_against_earlier_edits_but_not_later_ones(project, has_controller):
    def write(word, rows):
        waits = {"run": f"touch started; {until('go')}; echo {word} >> ran"}
        project.jobs({"a": waits, "b": {"needs": ["a"], "each": rows, "run": f"echo {word} >> ran"}})

    write("first", ["x"])
    controller = project.start("run", "jobs.yaml", *[] if has_controller else ["--once"])
    wait_until(lambda: project.has("started") and (has_controller or controller.poll() == 0))
    write("second", ["x", "y"])
    project("cancel")
    controller.wait()
    project.write("go")
    project("run", "jobs.yaml", expect=1)
    assert project.status()["counts"] == {"cancelled": 3}
    write("third", ["x", "y"])
    project("run", "jobs.yaml")
    assert project.lines("ran") == ["third"] * 3


def test_cancel_works_after_the_file_has_gone(project):
    project.jobs({"job": {"run": "sleep 60"}})
    project("run", "jobs.yaml", "--once")
    (project.path / "jobs.yaml").unlink()
    project("cancel")
    assert project.status()["state"] == "cancelled"
    project.wait_for_rest()


@pytest.mark.slow
def test_cancel_and_clean_do_not_guess_and_clean_spares_what_is_live(project):
    project.jobs({"job": {"run": "sleep 60"}})
    for name in "one", "two":
        project("run", "jobs.yaml", "--once", "--name", name)
    for verb in "cancel", "clean":
        assert "one (id:1), two (id:2)" in project(verb, expect=2).stderr
        project(verb, "--run", "jobs.yaml", expect=2)
    assert "live attempt" in project("clean", "--run", "one", expect=2).stderr
    project("cancel", "--run", "two")
    assert not project("clean", "--older-than", "1d").stdout
    assert '"two"' in project("clean", "--all").stdout
    assert [path.name for path in (project.path / ".mulligan/runs").iterdir()] == ["1-one"]
    assert '"one"' in project("cancel").stdout
    project("clean")
    assert json.loads(project("runs", "--json").stdout) == {"runs": []}


@pytest.mark.slow
def test_follow_goes_through_retries_and_watch_ends_with_the_run(project):
    run = f"echo try $MULLIGAN_ATTEMPT; touch started; {until('go')}; [ $MULLIGAN_ATTEMPT = 2 ]"
    project.jobs({"job": {"run": run}})
    project.start("run", "jobs.yaml")
    wait_until(lambda: project.has("started"))
    follower, watcher = project.start("logs", "job", "--follow"), project.start("status", "--watch")
    assert follower.stdout.readline() == "try 1\n"
    assert "running" in watcher.stdout.readline()
    project.write("go")
    assert follower.stdout.read() == "try 2\n"
    assert 'Run "jobs" succeeded' in watcher.stdout.read()
    assert project("logs", "job", "--attempt", "1").stdout == "try 1\n"


def test_follow_ends_with_an_attempt_that_no_controller_watches(project):
    project.jobs({"job": {"run": f"echo one; {until('go')}; echo two"}})
    project("run", "jobs.yaml", "--once")
    follower = project.start("logs", "--follow")
    assert follower.stdout.readline() == "one\n"
    project.write("go")
    assert follower.stdout.read() == "two\n"
    project("run", "jobs.yaml")
    assert project.history("job", "exit_code") == [0]


def test_check_shows_the_worst_case_and_launches_nothing(project):
    job = {"run": "touch ran", "resources": {"memory": "1G", "time": "1h"}, "retry": {"only": ["memory"], "unknown": 0}}
    project.jobs({"job": job}, pools={"p": {"price": {"memory": 0.5}}})
    assert "4 attempts and $16.00, growing to memory: 8G" in project("check", "jobs.yaml").stdout
    assert json.loads(project("check", "jobs.yaml", "--json").stdout)["jobs"][0]["worst_case"]["attempts"] == 4
    assert [path.name for path in project.path.iterdir()] == ["jobs.yaml"]


def test_diagnose_reads_a_file_or_a_pipe(project):
    log = "starting\nOSError: [Errno 28] No space left on device\n"
    project.write("job.log", log)
    document = json.loads(project("diagnose", "job.log", "--exit-code", "1", "--json").stdout)
    assert list(document) == ["cause", "evidence", "fingerprint", "advice"]
    assert document["cause"] == "disk"
    assert project("diagnose", "-", input=log).stdout.split()[:2] == ["cause:", "disk"]
    assert "memory" in project("diagnose", "--exit-code", "137").stdout
    assert "No such file" in project("diagnose", "missing.log", expect=2).stderr


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_check_refuses_a_job_that_can_run_on_none_of_its_pools(project, flags):
    pools = {"near": {"backend": "kubernetes"}, "far": {"backend": "kubernetes"}}
    project.jobs({"job": {"run": "true", "ladder": ["near", "far"]}}, pools=pools)
    done = project("check", "jobs.yaml", *flags, expect=2)
    assert [line.partition(":")[0] for line in done.stderr.splitlines()] == [f'"job" cannot run on {x}' for x in pools]
    assert done.stdout == ""


def test_check_shows_the_runs_goals_and_what_could_not_be_sent(project):
    pools = {"here": {}, "cloud": {"backend": "kubernetes", "price": {"cpu": 1}}}
    job = {"run": "true", "resources": {"memory": "auto"}, "ladder": ["here", "cloud"]}
    project.jobs({"job": job}, pools=pools, max_cost=20, deadline="2099-01-02 06:00")
    done = project("check", "jobs.yaml")
    assert '"job" cannot run on cloud' in done.stderr
    for fact in "auto: learned", "stop at a cost of $20.00", "deadline is 2099-01-02 06:00":
        assert fact in done.stdout


def test_leaving_a_thread_behind_keeps_the_status_the_output_and_the_tidying_up(project):
    project.jobs({"job": {"run": "false", "retry": 0}})
    as_an_sdk = (
        "import atexit, threading, time, mulligan.engine.plans as plans; load = plans.plan_from; "
        "plans.plan_from = lambda source: atexit.register(print, 'tidied') and load(source); "
        "threading.Thread(target=time.sleep, args=[60], daemon=True).start()"
    )
    project.env.pop("PYTHONUNBUFFERED", None)
    controller = project.start("run", "jobs.yaml", patch=as_an_sdk)
    assert controller.communicate()[0].endswith("tidied\n")
    assert controller.returncode == 1
