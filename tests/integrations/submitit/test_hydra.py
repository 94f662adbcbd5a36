"""Programs that use the real Hydra, with `hydra/launcher=mulligan`."""

import pytest

from support.programs import run_program

pytestmark = pytest.mark.slow

APP = """
    import os, sys, hydra

    @hydra.main(version_base=None)
    def main(config):
        if config.x == "flaky" and os.environ["MULLIGAN_ATTEMPT"] == "1":
            raise ConnectionResetError
        if config.x == "bug":
            raise KeyError("no such layer")
        print(sorted(name for name in sys.modules if name.startswith(("mulligan", "submitit"))))

    main()
"""
# As if hydra-submitit-launcher were not installed.
WITHOUT_THE_EXTRA = """
    import importlib.util, os, shutil, hydra_plugins
    os.mkdir("plugins")
    shutil.copy(importlib.util.find_spec("hydra_plugins.mulligan_launcher").origin, "plugins")
    hydra_plugins.__path__ = [os.path.abspath("plugins")]
"""


def test_a_sweeps_jobs_are_retried_by_their_exceptions_and_a_bug_fails_the_program(project):
    project.write("settings.yaml", "{pools: {here: {}}, defaults: {retry: {backoff: 0s}}}")
    launcher = ["hydra/launcher=mulligan", "hydra.launcher.settings=settings.yaml"]
    err = run_program(project, project.write("app.py", APP), "--multirun", *launcher, "+x=good,bug,flaky", expect=1)
    assert "KeyError: 'no such layer'" in err
    causes = [[attempt["cause"] for attempt in job["attempts"]] for job in project.status()["jobs"]]
    assert causes == [[None], ["error", "error"], ["transient", None]]


@pytest.mark.parametrize("start", ["", WITHOUT_THE_EXTRA], ids=["with the extra", "without it"])
def test_a_program_that_does_not_choose_it_imports_neither_mulligan_nor_submitit(project, start):
    assert run_program(project, "-W", "error", project.write("app.py", start + APP), "+x=good") == "[]"


def test_without_the_extra_it_says_what_to_install(project):
    app = project.write("app.py", WITHOUT_THE_EXTRA + APP)
    err = run_program(project, app, "--multirun", "hydra/launcher=mulligan", "+x=good", expect=1)
    assert "pip install hydra-submitit-launcher" in err
