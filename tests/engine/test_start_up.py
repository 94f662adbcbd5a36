"""What a run loads. Imports are most of the time that a small run takes."""

SLOW_TO_IMPORT = {"mulligan.diagnosis", "asyncio", "logging", "psutil", "subprocess", "tempfile"}
PRINT_MODULES = "import os, sys; end = os._exit; os._exit = lambda code: (print(*sys.modules, flush=True), end(code))"


def test_a_run_without_failures_loads_nothing_that_only_a_failure_needs(project):
    project.jobs({"a": {"run": ["true"]}})
    command = project.start("run", "jobs.yaml", "--quiet", patch=PRINT_MODULES)
    modules = set(command.communicate()[0].split())
    assert command.returncode == 0
    assert "mulligan.engine.controller" in modules
    assert sorted(modules & SLOW_TO_IMPORT) == []
