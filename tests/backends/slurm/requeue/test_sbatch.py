"""What a job sees under `mulligan sbatch`, and what follows each way in which it can end."""

import sys

import pytest

from support import until, wait_until
from support.sbatch import causes, jobs_of, put_on_path, shell, states, submit, wait_for_states
from support.slurm_lab import pool

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(300)]

M = 1 << 20
HOG = f"""{sys.executable} -c 'x = b"x" * (70 << 20)'"""
FIRST = '[ "${SLURM_RESTART_COUNT:-0}" != 0 ] ||'
BROKEN = 'echo start >> starts; [ -e fixed ] || { echo "KeyError: $ARCHIVE_KEY_NAME" >&2; exit 3; }'


def state_in_slurm(slurm, job):
    return slurm("squeue", "-h", "-t", "all", "-j", job, "-o", "%T", check=False)


def kill_controller(project):
    for process in wait_until(lambda: [each for each in project.processes() if "adopt" in each.cmdline()]):
        process.kill()
        wait_until(lambda process=process: process not in project.processes())


def test_a_script_sees_what_it_would_under_sbatch(project, slurm):
    script = r"""
        #!/bin/bash
        {
        printf '<%s>' "$@"; echo
        cat; umask; pwd; basename "$0"; greet; echo "$-"
        grep -E 'Sig(Ign|Blk)' /proc/self/status
        ls "$(dirname "$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p')")"
        env | grep -vE '^(SLURM_(JOB_?ID|TASK_PID)|SHLVL|_)=' | sort
        } > "$OUT" 2>&1 <&0
        """
    project.write("scripts/show.sh", script)
    project.write("input", "standard input\n")
    project.write("startup.sh", "echo sourced >> $OUT.startup\n")
    driver = """
        greet() { echo hello; }
        export -f greet
        export SHELLOPTS BASH_ENV=$PWD/startup.sh LC_ALL= LANG=C ODD=$'two\\nlines \\xff'
        umask 027
        ask() { OUT=$PWD/out "$@" -p bigmem -i input "$PWD/scripts/show.sh" '' 'a b' '$HOME'; }
        for command in sbatch "$PYTHON -m mulligan sbatch"; do
            job=$(ask $command --parsable)
            while [ "$(squeue -h -j "$job")" ]; do sleep 0.2; done
            iconv -f latin1 out; cat out.startup; rm out out.startup; echo =====
        done
        """
    project.env["PYTHON"] = sys.executable
    real, ours, _ = shell(project, driver).split("=====")
    assert real.startswith("<><a b><$HOME>\nstandard input\n0027\n")
    assert ours.strip().splitlines() == real.strip().splitlines()


def test_every_attempt_has_the_script_and_the_environment_of_its_submission(project, slurm):
    project.write("job.sh", f'#!/bin/sh\necho "old $SAMPLE $1" >> seen\n{FIRST} {{ {until("edited")}; exit 1; }}\n')
    project.env["SAMPLE"] = "a"
    job = submit(project, "job.sh", "data/x")  # Slurm shows an argument as part of the script's path.
    project.write("job.sh", "#!/bin/sh\necho new >> seen\n")
    project.env["SAMPLE"] = "b"
    plain = slurm.as_user("sbatch", "-p", "bigmem", f"-dafterok:{job}", "--wrap=echo after >> seen", cwd=project.path)
    project.write("edited")
    wait_until(lambda: "after" in project.lines("seen"))
    assert project.lines("seen") == ["old a data/x", "old a data/x", "after"], plain
    wait_until(lambda: f"job.sh/{job} succeeded on attempt 2" in project("why", job).stdout)


def test_memory_grows_as_it_was_asked_for_even_if_the_script_hides_the_kill(project, slurm):
    submit(project, "-J", "hidden", "--mem=50", "--wrap", f"{HOG}; true")
    submit(
        project, "-J", "step", "--mem-per-cpu=25", "-c2", "--wrap", f"srun -c2 {HOG}; echo $SLURM_MEM_PER_CPU >> seen"
    )
    project.env["MULLIGAN_MAX_MEMORY"] = "60M"
    capped = submit(project, "-J", "capped", "--mem=30", "--wrap", HOG)
    wait_for_states(project, hidden="succeeded", step="succeeded", capped="failed")
    assert causes(project, "hidden") == causes(project, "step") == ["memory", None]
    assert project.lines("seen") == ["25", "50"]
    assert [attempt["resources"]["memory"] for attempt in jobs_of(project)["capped"][0]["attempts"]] == [30 * M, 60 * M]
    wait_until(lambda: state_in_slurm(slurm, capped) == "OUT_OF_MEMORY")


def test_a_job_that_outgrows_its_partition_moves_to_the_fallback(project, slurm):
    slurm.add_partition("small", "Nodes=n4", "MaxMemPerNode=60", "MaxTime=60", "PriorityTier=10")
    project.write("job.sh", f"#!/bin/sh\n#MULLIGAN --fallback=bigmem\necho $SLURM_JOB_PARTITION >> seen\n{HOG}\n")
    submit(project, "-p", "small", "--mem=60", "-J", "job", "job.sh")
    wait_for_states(project, job="succeeded")
    assert project.lines("seen") == ["small", "bigmem"]


def test_a_timeout_is_held_before_any_dependant_hears_of_it(project, new_slurm_lab):
    lab = new_slurm_lab("MinJobAge=5", "DependencyParameters=kill_invalid_depend")
    array = submit(
        project, "-J", "slow", "-t1", "-a0-1", "--wrap", f"{FIRST} sleep ${{SLURM_ARRAY_TASK_ID}}00; echo slow >> done"
    )
    warned = submit(
        project, "-J", "warned", "-t1", "--signal=B:USR1@50", "--wrap", f"{FIRST} sleep 600; echo warned >> done"
    )
    for kind in "afterok", "afterany":
        dependency = f"--dependency={kind}:{array}:{warned}"
        lab.as_user("sbatch", "-p", "bigmem", dependency, f"--wrap=echo {kind} >> done", cwd=project.path)
    wait_until(lambda: len(project.lines("done")) == 5, timeout=200)
    assert sorted(project.lines("done")[3:]) == ["afterany", "afterok"]
    wait_for_states(project, warned="succeeded", **{"slow.1": "succeeded"})
    for name in "slow.1", "warned":
        assert causes(project, name) == ["timeout", None]
        assert [attempt["resources"]["time"] for attempt in jobs_of(project)[name][0]["attempts"]] == [60, 120]


def test_signals_reach_the_script_once_and_a_cancel_holds(project, slurm):
    script = "#!/bin/bash\ntrap 'echo USR1 >> seen' USR1\ntrap 'echo TERM >> seen; exit 1' TERM\necho start >> seen\n"
    project.write("job.sh", script + "while :; do sleep 600 & wait; done\n")
    job = submit(project, "-J", "job", "job.sh")
    wait_until(lambda: project.lines("seen"))
    for count, scope in enumerate(["--batch", "--full"], 2):
        slurm.as_user("scancel", "--signal=USR1", scope, job)
        wait_until(lambda count=count: len(project.lines("seen")) >= count)
    slurm.as_user("scancel", job)
    wait_for_states(project, job="cancelled")
    assert project.lines("seen") == ["start", "USR1", "USR1", "TERM"]
    assert state_in_slurm(slurm, job) == "CANCELLED"


def test_wait_returns_the_status_of_the_last_attempt(project, slurm):
    cured = project.start("sbatch", "-p", "bigmem", "--wait", "--wrap", f"{FIRST} exit 9")
    needed = project.start("sbatch", "-p", "bigmem", "-W", "--hold", "--parsable", "--wrap", BROKEN)
    job = needed.stdout.readline().strip()
    submit(project, "-J", "child", f"--dependency=afterok:{job}", "--wrap", "true")
    slurm.as_user("scontrol", "release", job)
    assert (cured.wait(), needed.wait()) == (0, 3)

    wait_for_states(project, child="blocked")
    assert "wait in Slurm" in project("clean", "--run", "sbatch", expect=2).stderr
    project("cancel")
    wait_until(lambda: not slurm.queue())
    project.wait_for_rest()
    project("clean")
    assert not list(project.path.glob(".mulligan/sbatch/*/*"))


def test_a_job_that_is_held_only_for_a_plain_dependant_is_cancelled_and_not_cleaned_away(project, slurm):
    project.env["MULLIGAN_RETRIES"] = "0"
    job = submit(project, "--hold", "--wrap", BROKEN)
    plain = slurm.as_user("sbatch", "--parsable", "-p", "bigmem", f"-dafterok:{job}", "--wrap=true", cwd=project.path)
    slurm.as_user("scontrol", "release", job)
    project.wait_for_rest()
    wait_until(lambda: state_in_slurm(slurm, job) == "PENDING")
    assert "wait in Slurm" in project("clean", "--run", "sbatch", expect=2).stderr
    assert "out of Slurm's queue" in project("cancel").stdout
    assert (state_in_slurm(slurm, job), state_in_slurm(slurm, plain)) == ("CANCELLED", "PENDING")


def test_wait_fails_for_a_job_that_is_cancelled_between_attempts(project, slurm):
    project.env["MULLIGAN_DELAY"] = "10m"
    waiter = project.start("sbatch", "-p", "bigmem", "-J", "job", "--wait", "--parsable", "--wrap", "exit 3")
    job = waiter.stdout.readline().strip()
    wait_until(lambda: "job requeued in held state" in slurm.queue("%r"))
    slurm.as_user("scancel", job)
    assert waiter.wait() == 3


def test_a_job_that_is_submitted_by_a_job_has_the_same_controller(project, slurm):
    project.write("elsewhere/child.sh", f"#!/bin/sh\n{FIRST} exit 1\n")
    child = f"cd elsewhere; {sys.executable} -m mulligan sbatch -p bigmem -J child child.sh"
    submit(project, "-J", "parent", "--wrap", child)
    wait_for_states(project, parent="succeeded", child="succeeded")
    assert not project.has("elsewhere/.mulligan")


def test_a_job_that_gives_up_ends_as_under_sbatch_and_is_submitted_again_for_a_retry(project, new_slurm_lab):
    lab = new_slurm_lab("MinJobAge=2", "JobRequeue=0")
    project.env |= {"ARCHIVE_TOKEN": "hunter2-hunter2", "ARCHIVE_KEY_NAME": "hunter2-hunter2"}
    facts = '"$SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID $SLURM_ARRAY_TASK_COUNT $ARCHIVE_TOKEN $EXTRA $1"'
    project.write("job.sh", f'#!/bin/bash\n[ "$SLURM_ARRAY_TASK_ID" = 0 ] && exit\n{BROKEN}\necho {facts} >> done\n')
    array = submit(project, "-J", "job", "--array=0-2%1", "--export=ALL,EXTRA=e", "job.sh", "x")
    submit(project, "-J", "handler", f"--dependency=afternotok:{array}", "--wrap", "wc -l < starts > handled")
    project.wait_for_rest()
    assert project.lines("handled") == ["4"]
    assert "FAILED|3:0" in lab("sacct", "-nXP", "-j", f"{array}_1", "-o", "State,ExitCode")
    assert "hunter2" not in project("why").stdout
    [saved] = project.path.glob(".mulligan/sbatch/*/environment")
    assert saved.stat().st_mode & 0o077 == 0

    wait_until(lambda: not lab("squeue", "-h", "-t", "all"))
    del project.env["ARCHIVE_TOKEN"]
    project.write("fixed")
    project.write("job.sh", "#!/bin/bash\necho edited >> done\n")
    assert "job.sh has been edited" in project("retry").stderr
    assert sorted(project.lines("done")) == [f"{array} {index} 3 hunter2-hunter2 e x" for index in (1, 2)]
    assert not saved.exists()


def test_a_job_holds_itself_while_there_is_no_controller_and_cron_goes_on(project, slurm):
    project.env["MULLIGAN_RETRIES"] = "1"
    job = submit(project, "-J", "job", "--hold", "--wrap", f"echo start >> starts; {FIRST} exit 1")
    capped = submit(project, "-J", "capped", "--hold", "--wrap", "echo start >> capped; sleep 600")
    submit(project, "-J", "after", f"--dependency=afterany:{job}", "--wrap", "echo after >> starts")
    kill_controller(project)
    slurm.as_user("scontrol", "release", f"{job},{capped}")
    wait_until(lambda: project.lines("capped"))
    slurm.as_user("scontrol", "requeue", capped)
    wait_until(lambda: state_in_slurm(slurm, capped) == "PENDING")
    slurm.as_user("scontrol", "update", f"JobId={capped}", "StartTime=now+2")
    wait_until(lambda: slurm.queue("%r").count("job requeued in held state") == 2)
    assert (project.lines("starts"), project.lines("capped")) == (["start"], ["start"])
    assert "mulligan resume" in project.read(f"slurm-{job}.out")

    def cron():
        project("resume", "--once")
        return states(project)["after"] == {"succeeded"} and len(project.lines("capped")) == 2

    wait_until(cron)
    assert project.lines("starts") == ["start", "start", "after"]
    assert causes(project, "capped") == ["preempted", None]


def test_jobs_that_must_not_or_need_not_run_again(project, slurm):
    once = submit(project, "-J", "once", "--no-requeue", "--wrap", BROKEN)
    fine = submit(project, "-J", "fine", "--wrap", "true")
    handler = submit(project, "-J", "handler", f"--dependency=afternotok:{fine}", "--wrap", "touch handled")
    submit(project, "-J", "report", f"--dependency=afterany:{handler}", "--wrap", "touch handled")
    submit(project, "-J", "child", f"--dependency=afterok:{once}", "--wrap", "touch handled")
    project.wait_for_rest()
    assert states(project) == {
        "once": {"failed"},
        "fine": {"succeeded"},
        "handler": {"succeeded"},
        "report": {"blocked"},
        "child": {"blocked"},
    }
    assert (project.lines("starts"), project.has("handled")) == (["start"], False)
    assert "--no-requeue" in project("why", once).stdout
    assert "not needed" in project("why", "handler/*").stdout

    project.write("fixed")
    slurm.as_user("scancel", handler)
    project("retry")
    assert states(project)["child"] == states(project)["report"] == {"succeeded"}


def test_siblings_learn_and_a_broken_array_is_held(project, slurm):
    submit(project, "-J", "big", "--array=1-12%2", "--mem=50", "--wrap", f"echo start >> big; {HOG}")
    broken = submit(project, "-J", "broken", "--array=1-60%3", "--wrap", BROKEN)
    submit(project, "-J", "merge", f"--dependency=afterok:{broken}", "--wrap", "true")
    project.wait_for_rest()
    assert all(state == {"succeeded"} for name, state in states(project).items() if name.startswith("big"))
    assert len(project.lines("big")) < 24
    assert len(project.lines("starts")) < 60
    assert states(project)["merge"] == {"blocked"}
    project.write("fixed")

    held = {name for name, state in states(project).items() if state == {"held"}}
    submit(project, "-J", "broken", "--wrap", BROKEN)  # Its success must not start the work that it may have redone.
    project.wait_for_rest()
    assert states(project)["broken"] == {"succeeded"}
    assert held
    assert held == {name for name, state in states(project).items() if state == {"held"}}
    project("retry")
    assert states(project)["merge"] == {"succeeded"}


def test_mulligans_own_runs_skip_it_on_the_path(project, slurm):
    put_on_path(project)
    project.write("shims/sbatch", f'#!/bin/sh\nexec {sys.executable} -m mulligan sbatch "$@"\n')
    project.env["PATH"] = f"{project.path}/shims:{project.env['PATH']}"
    project.jobs({"job": {"run": "true"}}, pools={"slurm": pool("bigmem")})
    project("run", "jobs.yaml")
    assert not project.has(".mulligan/sbatch")
    assert shell(project, "sbatch --wait --parsable -p bigmem --wrap 'touch ran'").isdigit()
    assert project.has("ran")
    assert project.has(".mulligan/sbatch")


def test_what_cannot_be_looked_after_is_still_submitted(project, slurm):
    project.write("job.sh", "#!/bin/sh\necho ran >> ran\n")
    assert "heterogeneous" in project("sbatch", "-p", "ondemand", ":", "-p", "bigmem", "job.sh").stderr
    held = submit(project, "--hold", "job.sh")
    kill_controller(project)
    shell(project, f"rm -r .mulligan; scontrol release {held}")
    project.env["MULLIGAN_STATE"] = "/nowhere/state"
    assert "MULLIGAN_STATE" in project("sbatch", "-p", "bigmem", "job.sh").stderr
    wait_until(lambda: len(project.lines("ran")) == 3)
