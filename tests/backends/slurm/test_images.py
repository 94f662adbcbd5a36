"""Jobs with an `image`, through real Apptainer and a real registry."""

import socket
from pathlib import Path

import pytest

from support import until, wait_until
from support.apptainer import APPTAINER, install_tools, running_registry
from support.slurm_lab import pool

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(300)]

LOAD = f'export PATH="$PATH:{APPTAINER.parent}"'  # As `module load apptainer` would.
ON_FIRST = '[ "$MULLIGAN_ATTEMPT" != 1 ] ||'


@pytest.fixture(scope="session")
def registry(shared_slurm_lab, tmp_path_factory):
    install_tools()
    with running_registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


def write_jobs(project, image, jobs, partition="ondemand", **pool_keys):
    defaults = {"image": image, "resources": {"memory": "250M"}, "retry": {"backoff": "0s"}}
    project.jobs(jobs, pools={"p": pool(partition, **{"setup": LOAD, **pool_keys})}, defaults=defaults)


def stand_in_for_pull(project, body):
    """Have the first pull run this shell text, with its draft in $3, and not the real program."""
    first_pull = f'if [ "$1" = build ] && mkdir "{project.path}/pulling"; then\n{body}\nfi'
    project.write("bin/apptainer", f'#!/bin/sh\n{first_pull}\nexec {APPTAINER} "$@"')
    project.env["PATH"] = f"{project.path}/bin:{project.env['PATH']}"


def cached(project):
    return [path.name for path in project.path.glob(".mulligan/images/*")]


def test_the_images_software_runs_and_nothing_of_the_hosts(project, slurm, registry):
    project.write("bin/tool", "#!/bin/sh\necho host")
    project.env |= {"PATH": f"{project.path}/bin:{project.env['PATH']}", "PYTHONPATH": "/host", "FROM_IMAGE": "no"}
    slurm.as_user("sh", "-c", 'mkdir -p "$HOME/.local"')
    text = 'it\'s "$(echo run)" `echo run` \\n $HOME, a\nb'
    report = """
        tool > seen
        echo "$FROM_IMAGE $COLOUR ${PYTHONPATH-none} ${EMPTY-unset}. $UID $SLURM_CPUS_ON_NODE" >> seen
        printf %s "$TEXT" > text; pwd > directory; echo "$HOME" > home; touch "$HOME/x" "$TMPDIR/y"
        [ ! -e ~/.local ] && [ ! -e /usr/bin/sbatch ]
    """
    env = {"TEXT": text, "COLOUR": "blue", "EMPTY": "", "UID": "7"}
    jobs = {
        "job": {"run": report, "env": env, "workdir": "a,b:c", "retry": 0},
        "own path": {"run": ["/bin/sh", "-c", 'echo "$PATH $1" > path', "sh", text], "env": {"PATH": "/bin"}},
    }
    project.write("a,b:c/keep")
    write_jobs(project, registry.image, jobs)
    project("run", "jobs.yaml")
    assert project.lines("a,b:c/seen") == ["image", "yes blue none . 7 1"]
    assert (project.read("a,b:c/text"), project.read("path")) == (text, f"/bin {text}\n")
    assert project.lines("a,b:c/directory") == [f"{project.path}/a,b:c"]
    assert not Path(*project.lines("a,b:c/home")).exists()


def test_a_table_and_a_second_run_pull_once(project, slurm, registry):
    before = registry.downloads()
    stand_in_for_pull(project, until(project.path.parent / "go"))
    write_jobs(project, registry.image, {"t": {"each": "1..8", "run": "tool >> ran", "resources": {"cpus": 2}}})
    project.write("other.yaml", project.read("jobs.yaml").replace("1..8", "1..2").replace("127.0", "docker://127.0"))
    controllers = [project.start("run", name) for name in ("jobs.yaml", "other.yaml")]
    runs = project.path / ".mulligan/runs"
    wait_until(lambda: sum("pulling" in record.read_text() for record in runs.glob("*/slurm/*/*.status")) == 10)
    project.write("../go")
    assert [controller.wait() for controller in controllers] == [0, 0]
    assert project.lines("ran") == ["image"] * 10
    assert (registry.downloads() - before, len(cached(project))) == (1, 1)


@pytest.mark.parametrize("signal", ["TERM", "KILL"])
def test_half_a_pull_is_never_used_and_another_attempt_takes_its_turn(project, slurm, registry, signal):
    stand_in_for_pull(project, f'echo half > "$3"; echo $SLURM_JOB_ID > "{project.path}/puller"; /bin/sleep 600')
    if signal == "KILL":
        project.write("bin/sleep", "#!/bin/sh\nexec /bin/sleep 0.1")  # A minute's silence is soon over.
    write_jobs(project, registry.image, {name: {"run": "tool >> ran", "retry": 0} for name in "ab"})
    controller = project.start("run", "jobs.yaml")
    [puller] = wait_until(lambda: project.lines("puller"))
    wait_until(lambda: slurm.queue("%T") == ["RUNNING"] * 2)
    slurm.as_user("scancel", "--full", f"--signal={signal}", puller)
    assert controller.wait() == 1
    assert project.lines("ran") == ["image"]
    assert [Path(name).suffix for name in cached(project)] == [".sif"]


def test_a_job_has_its_files_as_it_would_outside_an_image(project, slurm, registry):
    outside = project.write("../outside/reference", "data\n").parent
    project.write("../results/keep")
    (project.path / "results").symlink_to("../results")
    project.write("input", "staged\n")
    project.write("code.sh", "#!/bin/sh\necho $(tool) $(cat installed) > delivered")
    slow_copy = "{ exec 3<&0; { sleep 2; /bin/cat > results/whole; } <&3 & }"
    jobs = {
        "writer": {"run": f"tool | {slow_copy}; sleep 600 &", "outputs": ["results/whole"]},
        "resumes": {"run": 'cd "$MULLIGAN_CHECKPOINT"; [ -e half ] || { touch half; exit 255; }'},
        "staged": {"run": '{ tool; cat "$IN"; } > "$OUT"', "inputs": {"IN": "input"}, "outputs": {"OUT": "published"}},
        "bundled": {"script": "code.sh", "bundle": {"install": "tool > installed"}},
        "bound": {"run": "cp /ref/reference copy"},
    }
    write_jobs(project, registry.image, jobs, container_options=["--bind", f"{outside}:/ref"])
    project("run", "jobs.yaml")
    assert [project.lines(name) for name in ("results/whole", "published")] == [["image"], ["image", "staged"]]
    assert [project.lines(name) for name in ("delivered", "copy")] == [["image image"], ["data"]]
    assert (project.history("resumes", "exit_code"), project.history("resumes", "cause")[0]) == ([255, 0], "unknown")
    assert [len(job["attempts"]) for job in project.status()["jobs"]] == [1, 2, 1, 1, 1]


def test_a_sif_file_runs_under_singularity_with_its_input_its_gpus_and_its_status(project, slurm, registry):
    project.write("bin/nvidia-smi", "#!/bin/sh\necho driver")
    project.write("bin/singularity", f'#!/bin/sh\n{LOAD}\nexec apptainer "$@"')
    project.env["PATH"] = f"{project.path}/bin:{project.env['PATH']}"
    slurm.as_user("sh", "-c", f"{LOAD}; apptainer build tool.sif docker://{registry.image}", cwd=project.path)
    flags = ["--backend", "slurm", "--set", "partition=bigmem", "--image", "tool.sif", "--gpus", "2", "--retries", "0"]
    command = "echo $(cat) $(tool) $(/usr/bin/nvidia-smi) $CUDA_VISIBLE_DEVICES; exit 3"
    assert (
        project("run", *flags, "--", "sh", "-c", command, input="piped", expect=3).stdout == "piped image driver 0,1\n"
    )


def test_a_warning_a_preemption_and_an_oom_kill_reach_the_command_and_keep_their_causes(project, slurm, registry):
    def saves_on(signal):
        handler = f"trap 'echo \"$MULLIGAN_JOB\" >> signals; sleep 1; /opt/tool/tool >> saved' {signal}"
        return f'{handler}; {ON_FIRST} {{ echo $SLURMD_NODENAME > "$MULLIGAN_JOB"; sleep 600 & wait || sleep 1; }}'

    jobs = {
        "warned": {
            "run": saves_on("USR2"),
            "resources": {"time": "1m"},
            # Slurm looks every 30 s, and warns that much early. Any more could come before the trap is set.
            "warning": {"signal": "USR2", "before": "10s"},
        },
        "preempted": {"run": saves_on("TERM"), "slurm": {"partition": "spot"}, "needs": "large"},
        "large": {"run": "dd if=/dev/zero of=/dev/null bs=300M count=1"},
    }
    write_jobs(project, registry.image, jobs)
    controller = project.start("run", "jobs.yaml")
    slurm.preempt(*wait_until(lambda: project.lines("preempted"), timeout=120))
    assert controller.wait() == 0
    assert [project.history(name, "cause") for name in jobs] == [
        ["timeout", None],
        ["preempted", None],
        ["memory", None],
    ]
    assert sorted(project.lines("signals")) == ["preempted", "warned"]
    assert project.lines("saved") == ["image", "image"]


def test_what_keeps_a_job_out_of_its_image_has_its_own_cause_and_nothing_runs_on_the_node(project, slurm, registry):
    project.write("text.sif", "This is not an image.")
    silent = socket.create_server(("127.0.0.1", 0))
    refusing = socket.socket()
    refusing.bind(("127.0.0.1", 0))
    failures = {
        "no tag": ({"image": f"{registry.image}0"}, "config", "Correct `image`"),
        "no name": ({"image": f"{registry.address}/Bad Name"}, "config", "Correct `image`"),
        "no file": ({"image": "missing.sif"}, "config", "Correct `image`"),
        "bad file": ({"image": "text.sif"}, "config", "Correct `image`"),
        "no program": ({"run": ["sbatch", "--version"]}, "config", ""),
        "no engine": ({"pool": "bare"}, "config", "module load apptainer"),
        "no mount": ({"pool": "unbound"}, "config", "container_options"),
        "bad option": ({"pool": "misspelt"}, "config", "container_options"),
        "only help": ({"pool": "helpful"}, "config", "container_options"),
        "silence": ({"image": f"127.0.0.1:{silent.getsockname()[1]}/tool", "pool": "hasty"}, "transient", "reach"),
        "no registry": ({"image": f"127.0.0.1:{refusing.getsockname()[1]}/tool"}, "transient", "cannot reach"),
    }
    options = {"p": [], "unbound": ["--bind", "/absent"], "misspelt": ["--bnid"], "helpful": ["--help"]}
    pools = {name: pool("ondemand", setup=LOAD, container_options=words) for name, words in options.items()}
    project.write("hasty/sleep", "#!/bin/sh\nexec /bin/sleep 0.02")  # Five minutes without progress are soon over.
    pools["hasty"] = pool("ondemand", setup=[LOAD, 'PATH="$PWD/hasty:$PATH"'])
    pools["bare"] = pool("ondemand", containers="singularity")
    jobs = {name: {"run": "touch ran", "pool": "p", **keys} for name, (keys, _, _) in failures.items()}
    project.jobs(jobs, pools=pools, defaults={"image": registry.image, "retry": 0, "resources": {"memory": "250M"}})
    with silent, refusing:
        project("run", "jobs.yaml", expect=1, timeout=100)
    for name, (_, cause, advice) in failures.items():
        [attempt] = project.job(name)["attempts"]
        assert (attempt["cause"], advice in attempt["advice"]) == (cause, True), attempt
    assert not project.has("ran")


def test_containers_off_runs_on_the_node(project, slurm):
    write_jobs(project, "absent:1", {"job": {"run": "sbatch --version"}}, containers="off")
    project("run", "jobs.yaml")
