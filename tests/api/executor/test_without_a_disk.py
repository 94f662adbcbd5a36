"""Calls that travel in their scripts, with answers in their logs. A pool on this machine stands in for a pod."""

import base64
import os
import pickle
import sys
import zlib
from importlib import import_module
from pathlib import Path

import pytest

import mulligan
from mulligan.api.executor.worker import ANSWER_MARK

pytestmark = pytest.mark.slow


@pytest.fixture
def pool(here, monkeypatch):
    monkeypatch.setattr("mulligan.api.executor.calls.shares_a_disk", lambda _: False)
    monkeypatch.syspath_prepend(here.path)
    with mulligan.Executor(retry=0, python=sys.executable) as executor:
        yield executor


def test_the_log_does_not_show_the_value(pool, here):
    assert pool.submit(lambda: "a secret").result() == "a secret"
    [log] = here.history(next(iter(here.states())), "log")
    sealed = base64.b64decode(here.read(log).partition(ANSWER_MARK)[2])
    for start in range(len(sealed)):
        with pytest.raises(zlib.error):
            zlib.decompress(sealed[start:])


def test_text_that_a_function_prints_is_never_loaded(pool):
    forged = base64.b64encode(bytes(48) + zlib.compress(pickle.dumps("") + pickle.dumps("forged"))).decode()
    with pytest.raises(mulligan.MulliganError, match="no value came back"):
        pool.submit(lambda: (print(ANSWER_MARK + forged, flush=True), os._exit(0))).result()


def test_a_call_or_a_value_that_is_too_large_says_what_to_do(pool):
    with pytest.raises(mulligan.MulliganError, match="pass the path"):
        pool.submit(len, os.urandom(200_000))
    with pytest.raises(mulligan.MulliganError, match="return its path"):
        pool.submit(os.urandom, 5 << 20).result()
    assert len(pool.submit(os.urandom, 3 << 20).result()) == 3 << 20


def test_a_project_that_is_too_large_to_send_must_be_the_same_on_the_node(pool, here):
    here.write("large.py", f"NOISE = '{os.urandom(200_000).hex()}'")

    def measure(edit):
        if edit:
            with open("large.py", "a") as module:
                module.write("\nNOISE = ''")
        import large

        return len(large.NOISE)

    assert pool.submit(measure, edit=False).result() == 400_000
    with pytest.raises(mulligan.MulliganError, match='lacks its present "large"'):
        pool.submit(measure, edit=True).result()


def test_a_bundled_call_runs_in_its_bundle(pool, here):
    here.write("data", "packed")
    with mulligan.Executor(bundle=True, python=sys.executable) as bundled:
        future = bundled.submit(lambda: Path(os.environ["MULLIGAN_BUNDLE"], "data").read_text())
    assert future.result() == "packed"


def test_an_edit_to_a_module_that_is_imported_by_a_computed_name_makes_a_call_again(pool, here):
    def call():
        with mulligan.Executor(name="kept", bundle=True, python=sys.executable) as named:
            return named.submit(lambda: (import_module("plugin").RATE, os.getpid())).result()

    here.write("plugin.py", "RATE = 1")
    first = call()
    assert call() == first
    here.write("plugin.py", "RATE = 2")
    assert (first[0], call()[0]) == (1, 2)
