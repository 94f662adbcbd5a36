"""The real Snakemake, from an environment of its own, since its pins conflict with Dagster's."""

import fcntl
import os
import subprocess
from pathlib import Path

import pytest

SDKS = Path(__file__).parents[2] / "sdks"


class Snakemake:
    """Calling a Snakemake runs it with mulligan's executor, checks its status, and returns its output."""

    def __init__(self, project, program):
        self._project = project
        self._command = [program, "--executor", "mulligan", "--jobs", "20", "--scheduler", "greedy"]
        self._count = 0

    def heed_permissions(self):
        """Take away root's right to write to any file, which hides `protected()` from Snakemake."""
        if os.geteuid() == 0:
            self._command[:0] = ["setpriv", "--bounding-set=-dac_override"]

    def start(self, *args):
        self._count += 1
        with open(self._project.path / f"snakemake.{self._count}.out", "w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = self._project.start_program(*self._command, *args, start_new_session=True, **streams)
        process.output = Path(output.name).read_text
        return process

    def finish(self, process, expect=0):
        assert process.wait() == expect, process.output()
        return process.output()

    def __call__(self, *args, expect=0):
        return self.finish(self.start(*args), expect)


@pytest.fixture(scope="session")
def snakemake_program():
    with open(SDKS / "Makefile") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Just one installs.
        subprocess.run(["make", "--silent", "-C", SDKS, ".venv/snakemake/installed"], check=True)
    return SDKS / ".venv/snakemake/bin/snakemake"


@pytest.fixture
def snakemake(project, snakemake_program):
    project.env["XDG_CACHE_HOME"] = str(project.path.parent / "cache")
    project.write("mulligan.yaml", "pools: {here: {}}\ndefaults: {retry: {backoff: 0s}}")
    return Snakemake(project, snakemake_program)
