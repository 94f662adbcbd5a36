"""`mulligan resume`, which drives every unfinished run of a state directory."""

import json
import os
import signal

import pytest

from mulligan.engine.open_run import OpenRun
from mulligan.model.jobs import PlanSource
from support import logged, until, wait_until

pytestmark = pytest.mark.slow


def leave_unfinished(project, name, second, *flags):
    """Start a run whose first job has ended unseen, so that its second waits for a controller."""
    jobs = {"first": {"run": until(f"{name}.go")}, "second": {"run": second, "needs": "first", "retry": 0}}
    project.write(f"{name}.yaml", json.dumps({"jobs": jobs}))
    project("run", f"{name}.yaml", "--once", *flags)
    project.write(f"{name}.go")
    project.wait_for_rest()


def states(project):
    return [run["state"] for run in json.loads(project("runs", "--json").stdout)["runs"]]


def use_crons_environment(project):
    project.env = {"PATH": "/usr/bin:/bin", "HOME": project.env["HOME"], "TEST_PROJECT": project.env["TEST_PROJECT"]}


def test_runs_go_on_together_and_a_broken_one_stops_no_other(project):
    leave_unfinished(project, "broken", "true")
    leave_unfinished(project, "ping", f"touch ping; {until('pong')}")
    leave_unfinished(project, "pong", f"touch pong; {until('ping')}")
    project.write("broken.yaml", "jobs: [")
    done = project("resume", expect=2)
    assert states(project) == ["running", "succeeded", "succeeded"]
    assert "broken.yaml:" in done.stderr
    assert '"broken" is left unfinished. To give it up: mulligan cancel --run broken' in done.stderr
    assert 'Run "ping" succeeded' in done.stdout
    project("cancel", "--run", "broken")
    done = project("resume")
    assert done.stdout + done.stderr == ""


def test_a_run_that_fails_is_reported_even_when_quiet(project):
    leave_unfinished(project, "good", "true")
    leave_unfinished(project, "bad", "exit 7")
    done = project("resume", "--quiet", expect=1)
    assert 'Run "bad" failed' in done.stdout
    assert "good" not in done.stdout + done.stderr


def test_a_run_with_a_controller_is_left_alone_and_once_is_silent_when_nothing_is_due(project):
    project.jobs({"a": logged(until("go"))})
    controller = project.start("run", "jobs.yaml")
    wait_until(lambda: project.has("ran"))
    assert "Another controller is driving" in project("resume", expect=3).stderr
    beside_a_controller = project("resume", "--once")
    controller.kill()
    controller.wait()
    alone = project("resume", "--once")
    assert [done.stdout + done.stderr for done in (beside_a_controller, alone)] == ["", ""]
    assert project.lines("ran") == ["a"]


def state_files_with(project, text):
    return [path for path in (project.path / ".mulligan").rglob("*") if path.is_file() and text in path.read_bytes()]


def test_a_run_gets_its_environment_and_umask_back_under_cron(project):
    project.write("bin/tool", "#!/bin/sh\numask > seen; env >> seen")
    project.env |= {"PATH": f"{project.path}/bin:{project.env['PATH']}", "GENOME": "hg19", "ENVIRONMENT": "prod"}
    project.env |= {"BASH_FUNC_module%%": "() { echo loaded >> seen; }", "SLURM_JOB_ID": "7"}
    project.jobs({"a": {"run": until("go")}, "b": {"run": "tool; bash -c module", "needs": "a"}})
    project("run", "jobs.yaml", "--once", umask=0o027)
    project.write("go")
    use_crons_environment(project)
    project.env["DRY_RUN"] = "1"
    project("resume")
    seen = set(project.lines("seen"))
    assert {"0027", "GENOME=hg19", "ENVIRONMENT=prod", "loaded"} <= seen
    assert seen.isdisjoint({"SLURM_JOB_ID=7", "DRY_RUN=1"})


def test_a_parameter_is_kept_even_if_its_name_is_like_one_of_a_login(project):
    kept = {"SESSION_ID": "ses-01", "WINDOW_SIZE": "500", "HISTONE": "H3K27ac", "XDG_CACHE_HOME": "/tmp/cache"}
    project.env |= kept | {"SSH_AUTH_SOCK": "/tmp/agent"}
    leave_unfinished(project, "jobs", "env > seen")
    use_crons_environment(project)
    project("resume")
    seen = dict(line.partition("=")[::2] for line in project.lines("seen"))
    assert kept.items() <= seen.items()
    assert "SSH_AUTH_SOCK" not in seen


@pytest.mark.parametrize("ending", [["resume"], ["cancel"], ["run", "jobs.yaml", "--fresh"]])
def test_a_secret_is_never_kept_and_any_other_value_only_privately_until_the_run_ends(project, ending):
    project.env |= {"PLAIN_NAME": "plain-value", "API_TOKEN": "/tmp/hunter2"}
    leave_unfinished(project, "jobs", "true")
    assert state_files_with(project, b"hunter2") == []
    assert [path.stat().st_mode & 0o777 for path in state_files_with(project, b"plain-value")] == [0o600]
    use_crons_environment(project)
    project(*ending)
    assert state_files_with(project, b"plain-value") == []


@pytest.mark.parametrize(
    ("name", "value", "command"),
    [
        ("API_TOKEN", "hunter2hunter2", 'echo "$API_TOKEN" > seen'),
        ("DATABASE_URL", "postgres://me:hunter2@db.example/prod", "env > seen"),
    ],
    ids=["a token that the command names", "a URL that any program may read"],
)
def test_a_secret_that_cron_lacks_is_named_and_nothing_runs_without_it(project, name, value, command):
    project.env[name] = value
    leave_unfinished(project, "jobs", command)
    use_crons_environment(project)
    assert name in project("resume", "--once", expect=2).stderr
    assert not project.has("seen")
    project.env[name] = value
    project("resume")
    assert value in project.read("seen")


def test_a_run_that_had_ended_keeps_its_environment_when_it_is_detached_again(project):
    project.env["GENOME"] = "hg19"
    project.jobs({"a": {"run": "true"}})
    project("run", "jobs.yaml")
    project.jobs({"a": {"run": until("go")}})
    project("run", "jobs.yaml", "--detach")
    assert state_files_with(project, b"hg19")
    project.write("go")
    wait_until(lambda: states(project) == ["succeeded"])


def test_a_setting_that_the_run_lacked_does_not_reach_it_and_the_path_of_a_key_does(project):
    project.env["GOOGLE_APPLICATION_CREDENTIALS"] = "/tmp/key.json"
    leave_unfinished(project, "jobs", "env > seen")
    use_crons_environment(project)
    project.env["SBATCH_ACCOUNT"] = "another"
    project("resume")
    assert "SBATCH_ACCOUNT=another" not in project.lines("seen")
    assert "GOOGLE_APPLICATION_CREDENTIALS=/tmp/key.json" in project.lines("seen")


def test_a_single_command_is_collected_but_not_retried_without_a_secret_that_it_had(project):
    project.env["API_TOKEN"] = "hunter2"
    for name, ending in ("good", "true"), ("bad", "test -e fixed"):
        command = f"env | grep API_TOKEN >> {name}; {until('go')}; {ending}"
        project("run", "--once", "--name", name, "--delay", "0s", "--", "sh", "-c", command, input="")
    del project.env["API_TOKEN"]
    project("resume", "--once")
    project.write("go")
    project.wait_for_rest()
    project.write("fixed")
    assert '"bad" was run with other values of API_TOKEN' in project("resume", expect=2).stderr
    assert states(project) == ["succeeded", "running"]
    project.env["API_TOKEN"] = "hunter2"
    project("resume")
    assert project.lines("bad") == ["API_TOKEN=hunter2"] * 2


def test_a_run_that_accepts_jobs_is_not_replaced_by_a_run_of_its_settings_file(project):
    project.jobs({"a": {"run": "true"}})
    source = PlanSource(str(project.path), file="jobs.yaml", name="open", accepts_jobs=True)
    with OpenRun.open(source, str(project.path / ".mulligan")) as run, run.client() as client:
        client.add_job("first", logged())
        run.close()
        project("run", "jobs.yaml", "--once")
        client.add_job("second", logged())
    project("resume")
    assert sorted(project.lines("ran")) == ["first", "second"]


def test_an_open_run_is_driven_from_its_added_jobs(project):
    for name in "one", "two":
        source = PlanSource(str(project.path), name=name, accepts_jobs=True)
        with OpenRun.open(source, str(project.path / ".mulligan")) as run, run.client() as client:
            client.add_job(name, logged())
    assert "mulligan resume --run two" in project("status").stdout
    project("resume")
    assert sorted(project.lines("ran")) == ["one", "two"]
    assert states(project) == ["succeeded", "succeeded"]


def test_a_run_that_a_later_one_has_replaced_takes_no_new_rows(project):
    project.write("rows.csv", "id\nold\n")
    project.jobs({"row": {"each": "rows.csv", "run": f'{until("go")}; echo "$MULLIGAN_RUN $id" >> ran'}})
    project("run", "jobs.yaml", "--once", "--name", "monday")
    project.write("go")
    project.write("rows.csv", "id\nold\nnew\n")
    project("run", "jobs.yaml", "--name", "tuesday")
    project("resume")
    assert sorted(project.lines("ran")) == ["monday old", "tuesday new", "tuesday old"]


def test_in_a_batch_job_once_stays_for_the_local_attempts_that_the_jobs_end_would_kill(project):
    leave_unfinished(project, "jobs", "sleep 0.5")
    project.env |= {"SLURM_JOB_ID": "7", "ENVIRONMENT": "BATCH"}
    project("resume", "--once")
    assert states(project) == ["succeeded"]


def test_term_stops_every_runs_local_attempts(project):
    leave_unfinished(project, "jobs", "touch started; sleep 600")
    resume = project.start("resume")
    wait_until(lambda: project.has("started"))
    os.kill(resume.pid, signal.SIGTERM)
    assert resume.wait() == -signal.SIGTERM
    project.wait_for_rest()
