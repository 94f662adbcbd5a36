"""Snakemake's own conformance tests for executors, and what the plugin costs each start of Snakemake."""

import subprocess
import sys

import pytest
import snakemake.common.tests

from snakemake_executor_plugin_mulligan import ExecutorSettings


class TestConformance(snakemake.common.tests.TestWorkflowsLocalStorageBase):
    __test__ = True

    @pytest.fixture(autouse=True)
    def _local_pool(self, tmp_path):
        self.settings = tmp_path / "settings.yaml"
        self.settings.write_text("pools: {here: {backend: local}}")

    def get_executor(self):
        return "mulligan"

    def get_executor_settings(self):
        return ExecutorSettings(settings=self.settings)


def test_finding_the_plugin_does_not_import_mulligan():
    code = "import sys, snakemake_executor_plugin_mulligan; sys.exit('mulligan' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
