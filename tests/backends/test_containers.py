"""`image` on the local backend, with a real Docker engine."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from support import exported, lab_directory, lab_is_unavailable, prepare_lab, until, wait_until

SCRIPT = Path(__file__).parent.parent / "labs/docker-lab"
IMAGE = "lab/busybox"
with_docker = pytest.mark.docker


@pytest.fixture(scope="module")
def docker_lab():
    if os.geteuid() or not shutil.which("apt-get"):
        lab_is_unavailable("the Docker lab needs root on Debian")
    prepare_lab("Docker", SCRIPT, "install")
    with lab_directory(SCRIPT, "docker-") as directory:
        prepare_lab("Docker", SCRIPT, "up", directory)
        yield exported(prepare_lab("Docker", SCRIPT, "env", directory))


@pytest.fixture
def containers(docker_lab, project):
    """Lists them. None may be left."""
    project.env |= docker_lab

    def containers():
        return subprocess.check_output(["docker", "ps", "--all", "--quiet"], env=project.env, text=True).split()

    yield containers
    assert not containers()


@with_docker
def test_dsub_tasks_run_in_their_image(project, containers):
    project.write("in.txt", "input\n")
    project.write("tasks.tsv", '--env WORD\t--input IN\t--output OUT\n$(a) "b",c\tin.txt\tout/1.txt\n')
    project.env["SECRET"] = "of the host"
    command = 'cat /etc/motd "$IN" > "$OUT"; echo "$WORD" "${SECRET:-unset}" $(ls) >> "$OUT"'
    done = project("run", "--image", IMAGE, "--tasks", "tasks.tsv", "--command", command)
    assert project.lines("out/1.txt") == ["in the image", "input", '$(a) "b",c unset']
    assert '"image"' not in done.stderr


@with_docker
def test_every_kind_of_command_sees_the_project_and_its_checkpoint(project, containers):
    project.write('a,"b"/script.sh', "#!/bin/sh\ncat /etc/motd > script\n")
    again = 'test -e "$MULLIGAN_CHECKPOINT/x" || { touch "$MULLIGAN_CHECKPOINT/x"; exit 1; }; cat /etc/motd > again'
    jobs = {
        "list": {"run": ["cp", "/etc/motd", "list"], "workdir": 'a,"b"'},
        "script": {"script": 'a,"b"/script.sh'},
        "again": {"run": again, "retry": {"backoff": "0s"}},
        "bundled": {"run": f'test -e jobs.yaml; cp /etc/motd "{project.path}/bundled"', "bundle": True},
    }
    project.jobs(jobs, defaults={"image": IMAGE})
    project("run", "jobs.yaml")
    assert {project.lines(name)[0] for name in ('a,"b"/list', "script", "again", "bundled")} == {"in the image"}
    assert project.history("again", "exit_code") == [1, 0]


@with_docker
def test_a_single_command_keeps_its_streams_status_and_options(project, containers):
    options = "container_options=--user 7 --env 'MORE=a b'"
    command = 'cat; id -u; echo "$MORE" >&2; exit 9'
    flags = ["--image", IMAGE, "--set", options, "--retries", "0"]
    done = project("run", *flags, "--", "sh", "-c", command, input="piped\n", expect=9)
    assert done.stdout == "piped\n7\n"
    assert "a b\n" in done.stderr


@with_docker
def test_variables_reach_the_container_and_leave_its_engine_alone(project, containers):
    env = {"DOCKER_HOST": "nonsense", "PYTHONHOME": "/absent", "TOKEN": "two\nlines"}
    run = f'echo "$DOCKER_HOST $PYTHONHOME $TOKEN" > seen; {until("go")}'
    project.jobs({"job": {"run": run, "image": IMAGE, "env": env}})
    running = project.start("run", "jobs.yaml")
    wait_until(lambda: project.lines("seen") == ["nonsense /absent two", "lines"])
    lookers = [" ".join(it.cmdline()) for it in project.processes() if IMAGE in " ".join(it.cmdline())]
    assert [("TOKEN" in line, "lines" in line) for line in lookers] == [(True, False)] * 2
    project.write("go")
    running.communicate()


@with_docker
def test_memory_is_the_containers_and_grows_even_if_the_kill_is_hidden(project, containers):
    job = {"run": "dd if=/dev/zero of=/dev/null bs=24M count=1 || true; sleep 0.3", "resources": {"memory": "16M"}}
    project.jobs({"job": job}, defaults={"image": IMAGE})
    project("run", "jobs.yaml")
    assert project.history("job", "cause") == ["memory", None]
    assert project.sizes("job", "memory") == [16 << 20, 32 << 20]
    assert project.history("job", "peak_memory") == [None, None]


@with_docker
def test_a_container_is_gone_once_it_is_cancelled_or_out_of_time(project, containers):
    jobs = {
        "polite": {"run": f"trap 'echo told >> told' TERM; touch polite; {until('told')}; sleep 0.3"},
        "deaf": {"run": f"trap '' TERM; touch deaf; {until('never')}"},
        "slow": {"run": until("never"), "resources": {"time": "2s"}, "retry": 0},
    }
    project.jobs(jobs, defaults={"image": IMAGE}, pools={"here": {"grace": "1s"}})
    running = project.start("run", "jobs.yaml", "-j", "3")
    wait_until(lambda: project.has("polite") and project.has("deaf"))
    project("cancel", "polite", "deaf")
    running.communicate()
    assert project.lines("told") == ["told"]
    assert [project.history(name, "cause") for name in jobs] == [["cancelled"], ["cancelled"], ["timeout"]]


@with_docker
@pytest.mark.parametrize("victims", ["mulligan.containers", ""], ids=["its keeper", "everything"])
def test_a_container_that_outlives_its_attempt_is_gone_before_anything_follows(project, containers, victims):
    job = {"run": f"trap '' TERM; touch started; {until('never')}", "cleanup": "docker ps --all --quiet > seen"}
    project.jobs({"job": job | {"image": IMAGE, "retry": 0}})
    project("run", "jobs.yaml", "--once")
    wait_until(lambda: project.has("started"))
    for process in project.processes():
        if victims in " ".join(process.cmdline()) or "--init" in process.cmdline():
            process.kill()
    project.wait_for_rest()
    assert len(containers()) == 1
    project("run", "jobs.yaml", expect=1)
    assert (project.has("seen"), project.lines("seen")) == (True, [])


@with_docker
def test_every_warning_reaches_the_command_and_ends_nothing(project, containers):
    def job(name):
        run = f"trap 'touch {name}' {name}; {until(name)}; sleep 0.5; echo {name} >> saved"
        return {"run": run, "warning": {"signal": name, "before": "55s"}, "resources": {"time": "1m"}, "retry": 0}

    jobs = {name: job(name) for name in ("TERM", "ALRM", "URG", "USR1")}
    jobs["URG"]["inputs"] = ["jobs.yaml"]
    project.jobs(jobs, defaults={"image": IMAGE}, pools={"here": {"grace": "0.1s"}})
    project("run", "jobs.yaml", "-j", "4", expect=None)
    assert sorted(project.lines("saved")) == sorted(jobs)


@with_docker
def test_a_run_that_has_used_an_engine_waits_for_it(project, containers):
    jobs = {"first": {"run": "true"}, "second": {"run": "cp /etc/motd .", "retry": {"backoff": "0s"}, "needs": "first"}}
    project.jobs({"first": jobs["first"]}, defaults={"image": IMAGE})
    project("run", "jobs.yaml")
    project.jobs(jobs, defaults={"image": IMAGE})
    with mock.patch.dict(project.env, DOCKER_HOST=f"unix://{project.path.parent}/absent"):
        project("run", "jobs.yaml", expect=1)
    assert set(project.history("second", "cause")) == {"transient"}
    project("retry")
    assert project.lines("motd") == ["in the image"]


@with_docker
def test_scripts_and_outputs_may_lie_elsewhere(project, containers):
    elsewhere = project.path.parent
    for name in "code", "results":
        (elsewhere / name).mkdir()
    (elsewhere / "code/real.sh").write_text('cp /etc/motd "$TMPDIR/copy"; cp "$TMPDIR/copy" results/motd\n')
    (project.path / "linked.sh").symlink_to(elsewhere / "code/real.sh")
    (project.path / "results").symlink_to(elsewhere / "results")
    job = {"script": "linked.sh", "outputs": ["results/motd"], "image": IMAGE, "resources": {"memory": "5M"}}
    project.jobs({"job": job}, pools={"here": {"container_options": ["-v", f"{project.path}:{project.path}"]}})
    project("run", "jobs.yaml")
    assert project.lines("results/motd") == ["in the image"]


@with_docker
def test_a_mistake_is_config(project, containers):
    jobs = {"image": {"run": "true", "image": "Not An Image"}, "program": {"run": ["absent"], "image": IMAGE}}
    project.jobs(jobs, defaults={"retry": 0})
    project("run", "jobs.yaml", expect=1)
    assert [project.history(name, "cause") for name in jobs] == [["config"], ["config"]]


def test_without_an_engine_it_warns_and_runs_on_the_host(project):
    pools = {"first": {}, "second": {"containers": "docker"}}
    project.jobs({"job": {"run": "touch ran", "image": IMAGE, "ladder": list(pools)}}, pools=pools)
    assert 'the pool "first" runs the command on the host' in project("run", "jobs.yaml").stderr
    assert project.has("ran")


def test_an_engine_that_is_named_is_never_done_without(project):
    flags = ["--image", IMAGE, "--set", "containers=docker", "--retries", "0"]
    assert project("run", *flags, "--", "touch", "ran", expect=None).returncode
    assert not project.has("ran")
    [request] = json.loads(project("check", *flags, "--show-requests", "--json", "--", "true").stdout)["requests"]
    assert IMAGE in str(request)


@pytest.mark.parametrize(
    ("setting", "advice"), [("containers=lxc", "one of auto, docker"), ("container_options=-e 'A", "Close it")]
)
def test_a_bad_setting_says_what_to_write(project, setting, advice):
    assert advice in project("run", "--set", setting, "--", "true", expect=2).stderr
