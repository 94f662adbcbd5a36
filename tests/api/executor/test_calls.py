"""What a call's future gives, on this machine."""

import asyncio
import functools
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import Path
from traceback import format_exception

import pytest

import mulligan
from mulligan.api.job_futures import JobFuture
from mulligan.api.run_server import RunServer
from support import until, wait_until
from support.programs import run_program, start_program

pytestmark = pytest.mark.slow

NO_WAITS = {"backoff": "0s"}


@pytest.fixture
def pool(here):
    with mulligan.Executor(2, retry=NO_WAITS) as executor:
        yield executor


def pickles(project):
    return list(project.path.glob(".mulligan/runs/*/calls/*"))


def test_lambdas_closures_and_local_classes_go_there_and_back(pool):
    @dataclass
    class Point:
        x: int

    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    step = 3
    assert list(pool.map(lambda point: Point(point.x + step), [Point(1), Point(2)])) == [Point(4), Point(5)]
    assert pool.submit(lambda: lambda: step).result()() == 3
    assert pool.submit(fibonacci, 80).result() == 23416728348467685


def test_chunks_and_a_map_over_a_map_keep_their_order(pool, here):
    assert list(pool.map(abs, pool.map(pow, range(-5, 0), [3] * 9, chunksize=3))) == [125, 64, 27, 8, 1]
    assert sorted(here.states()) == [*(f"abs/{number}" for number in range(1, 6)), "pow-chunk/1", "pow-chunk/2"]
    assert list(pool.map(abs, [])) == []


def test_asyncio_can_await_a_call(pool):
    async def main():
        return await asyncio.get_running_loop().run_in_executor(pool, pow, 2, 5)

    assert asyncio.run(main()) == 32


def test_a_bug_raises_its_own_exception_with_its_traceback_and_history(pool):
    class OwnError(Exception):
        def __init__(self, row, column):
            super().__init__(f"no cell at {row}, {column}")
            self.row = row

    def look_up():
        raise OwnError(3, 4)

    with pytest.raises(OwnError) as raised:
        pool.submit(look_up).result()
    assert (str(raised.value), raised.value.row) == ("no cell at 3, 4", 3)
    assert "look_up/1 failed on attempt 2" in raised.value.__notes__[0]
    assert "raise OwnError(3, 4)" in "".join(format_exception(raised.value))


def test_an_os_error_with_its_own_arguments_comes_back_as_itself(here):
    class NoShardError(FileNotFoundError):
        def __init__(self, number):
            super().__init__(2, "No shard", f"shard.{number}")

    def read():
        raise NoShardError(7)

    error = mulligan.Executor(retry=0).submit(read).exception()
    assert (type(error), str(error), error.errno) == (NoShardError, "[Errno 2] No shard: 'shard.7'", 2)


def test_a_call_has_the_variables_that_it_was_submitted_with(pool, monkeypatch):
    futures = []
    for seed in "12":
        monkeypatch.setenv("SEED", seed)
        futures.append(pool.submit(os.getenv, "SEED"))
    monkeypatch.delenv("SEED")
    futures.append(pool.submit(os.getenv, "SEED"))
    assert [future.result() for future in futures] == ["1", "2", None]


def test_a_call_in_a_queue_is_cancelled_only_if_it_has_not_started(here, monkeypatch):
    """The controller sees no start and stops nothing, as when a cluster is slow to answer."""
    admit = JobFuture.admit_launch
    monkeypatch.setattr(JobFuture, "admit_launch", lambda self, reserve, **_: admit(self, reserve, False))
    monkeypatch.setattr(RunServer, "_mark_running", lambda *_: None)
    monkeypatch.setattr(RunServer, "_cancel", lambda *_: [])
    python = here.write("python", f'#!/bin/sh\ntouch queued\n{until("go")}\nexec {sys.executable} "$@"')
    python.chmod(0o755)
    with mulligan.Executor(python=python) as pool:
        queued = pool.submit(Path("ran").touch)
        wait_until(lambda: here.has("queued"))
        assert queued.cancel()
        here.write("go")
        started = pool.submit(os.system, f"touch started; {until('end')}")
        wait_until(lambda: here.has("started"))
        was_cancelled = started.cancel()
        here.write("end")
    assert (was_cancelled, started.result(), here.has("ran")) == (False, 0, False)


def test_a_call_is_diagnosed_by_its_exceptions_class_or_by_its_kill(here):
    class UpstreamError(ConnectionError):
        pass

    def flaky():
        if os.environ["MULLIGAN_ATTEMPT"] == "1":
            raise UpstreamError("no luck")
        if os.environ["MULLIGAN_ATTEMPT"] == "2":
            raise MemoryError
        return os.environ["MULLIGAN_MEMORY_MB"]

    with mulligan.Executor(resources={"memory": "200M"}, retry=NO_WAITS) as pool:
        assert pool.submit(flaky).result() == "400"
        with pytest.raises(mulligan.MulliganError, match="SIGSEGV"):
            pool.submit(signal.raise_signal, signal.SIGSEGV).result()
    assert here.history("flaky/1", "cause") == ["transient", "memory", None]


def test_what_cannot_be_pickled_is_named(pool, here):
    lock = threading.Lock()
    with pytest.raises(pickle.PicklingError, match="argument 2 cannot be pickled"):
        pool.submit(print, 1, lock)
    with pytest.raises(mulligan.MulliganError, match='the variable "lock", which it uses'):
        pool.submit(lambda: not lock.locked())
    with pytest.raises(mulligan.MulliganError, match=r"value cannot be sent back: cannot pickle '_thread\.lock'"):
        pool.submit(eval, "__import__('threading').Lock()").result()
    assert here.history("eval/1", "cause") == ["config"]


def test_an_exception_that_cannot_be_pickled_still_says_what_it_was(pool):
    def fail():
        raise ValueError("bad state", threading.Lock())

    with pytest.raises(mulligan.MulliganError, match=r"ValueError.*bad state"):
        pool.submit(fail).result()


def test_a_call_that_exits_0_without_a_value_is_no_success(pool):
    with pytest.raises(mulligan.MulliganError, match="no value came back"):
        pool.submit(os._exit, 0).result()


def test_another_python_on_the_node_is_named(pool, here, monkeypatch):
    monkeypatch.setattr("mulligan.api.executor.worker.PYTHON", "cpython 3.99")
    with pytest.raises(mulligan.MulliganError, match=r"pickled by cpython 3\.99, but .* is cpython 3\."):
        pool.submit(abs, 1).result()
    assert here.history("abs/1", "cause") == ["config"]


def test_a_python_without_any_package_can_make_a_call(here):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    with mulligan.Executor(python=here.path / "bare/bin/python") as pool:
        assert pool.submit(lambda: sys.prefix).result() == str(here.path / "bare")
        with pytest.raises(mulligan.MulliganError, match="No module named 'pytest'"):
            pool.submit(lambda: pytest.__version__).result()


def test_a_command_gives_its_result_or_its_exit_status(pool, here):
    result = pool.submit_command(["echo", "a b"], resources={"memory": "100M"}).result()
    assert result.attempts[-1].log.read_text() == "a b\n"
    with pytest.raises(subprocess.CalledProcessError) as raised:
        pool.submit_command("exit 3", retry=0).result()
    assert raised.value.returncode == 3


def test_max_workers_holds_across_pools(here):
    alone = "mkdir busy; sleep 0.1; rmdir busy"
    with mulligan.Executor(1, pools={"a": {}, "b": {}}, pool="a", retry=0) as pool:
        futures = [pool.submit_command(alone, pool=name) for name in "abab"]
    assert [future.result().state for future in futures] == ["succeeded"] * 4


def test_a_call_starts_in_the_directory_that_it_was_submitted_from(pool, here, monkeypatch):
    monkeypatch.chdir(here.write("sub $dir/file").parent)
    assert pool.submit(os.getcwd).result() == os.getcwd()


def test_cancelling_the_run_from_outside_ends_every_future(here):
    with mulligan.Executor(1) as pool:
        futures = [pool.submit_command(until("never")), pool.submit(abs, 1)]
        wait_until(futures[0].running)
        here("cancel")
        assert [type(future.exception()) for future in futures] == [CancelledError] * 2


def test_a_function_whose_calls_were_held_can_be_called_again(here):
    with mulligan.Executor(2) as pool:
        errors = [future.exception() for future in [pool.submit(Path("data").read_text) for _ in range(24)]]
        assert {type(error) for error in errors} == {FileNotFoundError, mulligan.MulliganError}
        assert "several failed alike" in str(errors[-2])
        here.write("data", "mended")
        assert pool.submit(Path("data").read_text).result() == "mended"


def test_wrong_keywords_are_refused_at_once(here):
    with pytest.raises(TypeError, match='Did you mean "resources"'):
        mulligan.Executor(resorces={})
    with pytest.raises(mulligan.MulliganError, match="memory"):
        mulligan.Executor(resources={"memory": 4})
    with pytest.raises(mulligan.MulliganError, match='"pool" or a "ladder"'):
        mulligan.Executor(pools={"a": {}, "b": {}})


def test_an_unnamed_executor_reuses_nothing_and_leaves_no_pickle(here):
    with mulligan.Executor() as one, mulligan.Executor() as other:
        assert one.submit(os.getpid).result() != other.submit(os.getpid).result()
    assert pickles(here) == []


WAITING = """
    import mulligan, os, pathlib, time
    def work():
        pathlib.Path("started").touch()
        while not os.path.exists("go"):
            time.sleep(0.02)
        pathlib.Path("ended").touch()
    mulligan.Executor().submit(work)
"""


def test_a_program_waits_for_its_calls_before_it_exits(project):
    project.write("go")
    run_program(project, project.write("main.py", WAITING))
    assert project.has("ended")
    assert project.status()["state"] == "succeeded"


def test_ctrl_c_cancels_an_unnamed_executors_calls(project):
    with start_program(project, project.write("main.py", WAITING + "    time.sleep(600)")) as program:
        wait_until(lambda: project.has("started"))
        program.send_signal(signal.SIGINT)
        program.communicate()
    assert project.states() == {"work/1": "cancelled"}
    assert pickles(project) == []


def test_the_pickles_of_a_killed_program_go_when_the_next_executor_starts(here):
    with start_program(here, here.write("main.py", WAITING)) as program:
        wait_until(lambda: here.has("started"))
        program.kill()
    mulligan.Executor().shutdown()
    assert pickles(here)  # Its call is still running.
    here.write("go")
    here.wait_for_rest()
    mulligan.Executor().shutdown()
    assert pickles(here) == []


def test_importing_mulligan_imports_nothing_of_the_executor(project):
    code = "import mulligan, sys; print([name for name in sys.modules if 'mulligan.' in name or 'pickle' in name])"
    assert run_program(project, "-c", code) == "[]"
