"""As a stranger would install it: outside the checkout, with no extras."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_copy_installed_from_a_wheel_or_a_git_url_runs_its_main_job(project):
    def run(*argv, expect=0):
        done = subprocess.run(argv, cwd=project.path, env=project.env, capture_output=True, text=True)
        assert done.returncode == expect, done.stderr
        return done.stdout + done.stderr

    environment, pip = project.path.parent / "env", [sys.executable, "-m", "pip", "--quiet"]
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    run(*pip, "wheel", "--no-deps", ROOT)
    [wheel] = project.path.glob("*.whl")
    install = [*pip, "--python", environment / "bin/python", "install", "--no-compile"]

    mulligan = environment / "bin/mulligan"
    flaky = "[ $MULLIGAN_ATTEMPT = 2 ] || { echo 'Connection reset by peer'; exit 1; }"
    project.jobs({"job": {"run": flaky, "retry": {"backoff": "0s"}}})
    from_git = ["--force-reinstall", "--no-deps", f"git+{ROOT.as_uri()}"]
    for name, requirement in ("wheel", [wheel]), ("git", from_git):
        run(*install, *requirement)
        run(mulligan, "run", "jobs.yaml", "--name", name)
        assert "transient" in run(mulligan, "why")
        run(mulligan, "report", "-o", f"{name}.html")
        assert "</script>" in (project.path / f"{name}.html").read_text()

    project.jobs({"job": {"run": "true", "image": "debian"}}, pools={"p": {"backend": "kubernetes"}})
    assert "pip install kubernetes" in run(mulligan, "run", "jobs.yaml", "--fresh", expect=2)
