"""Programs that use the real submitit, with `cluster="mulligan"`."""

import json
from pathlib import Path
from textwrap import dedent

import pytest

from support import wait_until
from support.programs import run_program, start_program

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[3] / "examples"
START = """
import os, pickle, signal, sys, time, submitit
executor = submitit.AutoExecutor("logs/%j", cluster="mulligan", slurm_max_num_timeout=5)
"""
ON_THIS_MACHINE = """
executor.update_parameters(mulligan_settings={"pools": {"here": {}}, "defaults": {"retry": {"backoff": "0s"}}})
"""
COUNTER = """
class Counter(submitit.helpers.Checkpointable):
    def __init__(self):
        self.starts = 0

    def __call__(self, starts):
        self.starts += 1
        if 1 < self.starts < starts:
            signal.raise_signal(signal.SIGUSR2)  # This is sooner than waiting for the warning again.
        if self.starts < starts:
            open("started", "w").close()
            time.sleep(600)
        return self.starts
"""


def program(project, *parts):
    return project.write("main.py", START + "".join(map(dedent, parts)))


def causes(project):
    return [[attempt["cause"] for attempt in job["attempts"]] for job in project.status()["jobs"]]


def test_a_job_is_done_only_when_its_retries_are_and_keeps_its_id_and_its_logs(project):
    code = """
        def flaky():
            print("attempt", os.environ["MULLIGAN_ATTEMPT"])
            if os.environ["MULLIGAN_ATTEMPT"] == "1":
                raise MemoryError
            environment = submitit.JobEnvironment()
            return environment.job_id, environment.num_tasks, os.environ["MULLIGAN_MEMORY_MB"]

        os.environ["SLURM_NTASKS"] = "8"  # As if this program were itself in a Slurm job.
        executor.update_parameters(mem_gb=0.5, slurm_mem="200M", slurm_teardown=["echo torn down"])
        with executor.batch():
            job, bug = executor.submit(flaky), executor.submit(divmod, 1, 0)
        assert {each.job_id for each in submitit.helpers.as_completed([job, bug], poll_frequency=0.01)}
        assert job.result() == (job.job_id, 1, "400")
        assert job.stdout().count("attempt") == job.stdout().count("torn down") == 2 and "MemoryError" in job.stderr()
        assert (job.state, bug.state) == ("COMPLETED", "FAILED")
        print(bug.exception())
    """
    out = run_program(project, program(project, ON_THIS_MACHINE, code))
    assert "ZeroDivisionError" in out
    assert "it failed in the same way twice" in out
    assert causes(project) == [["memory", None], ["error", "error"]]


def test_a_killed_attempt_does_not_show_an_earlier_ones_error_and_a_cancelled_job_ends(project):
    code = """
        def crash():
            if os.environ["MULLIGAN_ATTEMPT"] == "1":
                raise ConnectionResetError
            signal.raise_signal(signal.SIGSEGV)

        crashed, cancelled = executor.submit(crash), executor.submit(time.sleep, 600)
        cancelled.cancel()
        assert "was cancelled" in str(cancelled.exception()) and cancelled.state == "CANCELLED"
        print(type(crashed.exception()).__name__)
    """
    assert run_program(project, program(project, ON_THIS_MACHINE, code)) == "UncompletedJobError"


def test_a_checkpointable_resumes_after_each_timeout(project):
    code = """
        executor.update_parameters(slurm_time="0:08", mulligan_settings={
            "pools": {"here": {"max": {"time": "8s"}}}, "defaults": {"retry": {"timeout": 1}}
        })
        print(executor.submit(Counter(), 4).result())
    """
    assert run_program(project, program(project, COUNTER, code)) == "4"
    assert causes(project) == [["timeout", "timeout", "timeout", None]]


def test_jobs_are_retried_after_the_program_has_exited_and_another_program_gets_their_results(project):
    code = """
        def flaky():
            while not os.path.exists("go"):
                time.sleep(0.02)
            if os.environ["MULLIGAN_ATTEMPT"] == "1":
                raise ConnectionResetError
            return 42

        first = executor.submit(flaky)
        executor.update_parameters(slurm_dependency=f"afterok:{first.job_id}")
        second = executor.submit(os.path.exists, first.paths.result_pickle)
        pickle.dump([first, second], open("jobs.pickle", "wb"))
    """
    run_program(project, program(project, ON_THIS_MACHINE, code))
    project.write("go")
    wait_until(lambda: project.status()["state"] == "succeeded")
    load = "import pickle; print([job.result() for job in pickle.load(open('jobs.pickle', 'rb'))])"
    assert run_program(project, "-c", load) == "[42, True]"
    assert causes(project) == [["transient", None], [None]]


def test_waiting_for_the_job_of_a_program_that_was_killed_starts_a_controller(project):
    code = """
        executor.update_parameters(slurm_array_parallelism=1)
        pickle.dump(executor.map_array(abs, [-1, -2]), file := open("jobs.pickle", "wb"))
        file.close()
        os.kill(os.getpid(), 9)
    """
    run_program(project, program(project, ON_THIS_MACHINE, code), expect=-9)
    load = "import pickle; print([job.result() for job in pickle.load(open('jobs.pickle', 'rb'))])"
    assert run_program(project, "-c", load) == "[1, 2]"


@pytest.mark.parametrize("has_slurm", [False, True])
def test_submitit_picks_and_configures_its_own_executors_as_before_and_loads_no_engine(project, has_slurm):
    project.env["PATH"] = str(project.write("bin/srun" if has_slurm else "bin/other", "#!/bin/sh").parent)
    code = """
        import json, sys, submitit
        executor = submitit.AutoExecutor("logs")
        executor.update_parameters(partition="cpu", slurm_qos="low")
        print(json.dumps([executor.cluster, executor.parameters, [name for name in sys.modules if "engine" in name]]))
    """
    cluster, parameters, engine = json.loads(run_program(project, "-c", dedent(code)))
    assert (cluster, engine) == ("slurm" if has_slurm else "local", [])
    assert (parameters.get("partition"), parameters.get("qos")) == (("cpu", "low") if has_slurm else (None, None))


@pytest.mark.slurm
def test_on_slurm_the_parameters_apply_tasks_get_ranks_and_a_preempted_job_resumes(project, slurm):
    code = """
        def where():
            environment = submitit.JobEnvironment()
            return environment.global_rank, environment.num_tasks, os.environ["SLURM_JOB_PARTITION"], os.environ["SET"]

        executor.update_parameters(
            timeout_min=30, mem_gb=0.25, tasks_per_node=2, slurm_partition="ondemand", slurm_setup=["export SET=up"]
        )
        ranked = executor.submit(where)
        assert ranked.results() == [(0, 2, "ondemand", "up"), (1, 2, "ondemand", "up")], ranked.results()
        executor.update_parameters(tasks_per_node=1, slurm_partition="spot", slurm_nodelist="n1")
        print(executor.submit(Counter(), 2).result())
    """
    with start_program(project, program(project, COUNTER, code)) as process:
        wait_until(lambda: project.has("started") or process.poll() is not None)
        slurm.preempt("n1")
        out, err = process.communicate()
    assert out.strip() == "2", err
    assert causes(project) == [[None], ["preempted", None]]


@pytest.mark.slurm
def test_the_examples_run_on_slurm_with_no_settings(project, slurm):
    assert run_program(project, EXAMPLES / "submitit/train.py") == "[0.99, 0.9]"
    assert causes(project) == [[None], ["transient", None]]
    overrides = ["hydra/launcher=mulligan", "hydra.launcher.mem_gb=1", "hydra.launcher.partition=ondemand"]
    run_program(project, EXAMPLES / "hydra/train.py", "--multirun", *overrides, "+width=64,1024")
    assert causes(project) == [[None], ["memory", None]]
    logs = "".join(log.read_text() for log in project.path.glob("multirun/*/*/.submitit/*/*.out"))
    assert "width 1024 fits in 2048M" in logs


def test_a_job_has_the_variables_that_it_was_submitted_with(project):
    code = """
        jobs = []
        for seed in "12":
            os.environ["SEED"] = seed
            jobs.append(executor.submit(os.getenv, "SEED"))
        print(*(job.result() for job in jobs))
    """
    assert run_program(project, program(project, ON_THIS_MACHINE, code)) == "1 2"
