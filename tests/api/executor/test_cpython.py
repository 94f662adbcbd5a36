"""CPython's own tests of executors, from Debian's package. cpython_suite.py lists the two that cannot apply."""

import shutil
import sys
from pathlib import Path

import pytest

from support import lab_is_unavailable, prepare_lab
from support.programs import start_program

TESTS_BY_CLASS = {"ExecutorTest": 9, "ExecutorShutdownTest": 4, "WaitTests": 8, "AsCompletedTests": 5}


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="they need the test.support of Python 3.11")
def test_cpythons_tests_pass(project, tmp_path, monkeypatch):
    if not shutil.which("apt-get"):
        lab_is_unavailable("CPython's tests are fetched from Debian")
    monkeypatch.chdir(tmp_path)
    fetch = (
        "apt-get download libpython3.11-testsuite || { apt-get update && apt-get download libpython3.11-testsuite; }"
    )
    unpack = "dpkg-deb --fsys-tarfile *.deb | tar -x --strip-components=5 --wildcards '*/test_concurrent_futures.py'"
    prepare_lab("CPython", "sh", "-ec", f"{fetch}; {unpack}")
    suite = Path(__file__).with_name("cpython_suite.py")
    processes = {name: start_program(project, suite, tmp_path, name) for name in TESTS_BY_CLASS}  # They mostly sleep.
    outputs = {name: process.communicate() for name, process in processes.items()}
    assert not any(process.returncode for process in processes.values()), "".join(err for _, err in outputs.values())
    assert {name: int(out.split()[-1]) for name, (out, _) in outputs.items()} == TESTS_BY_CLASS
