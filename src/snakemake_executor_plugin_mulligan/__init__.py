"""`snakemake --executor mulligan`. Snakemake finds this package by its name.

Every start of Snakemake imports it, so mulligan itself is imported only once this executor has been chosen.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Optional

from snakemake_interface_executor_plugins.executors.base import AbstractExecutor
from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    auto_deploy_default_storage_provider=False,
)


@dataclass
class ExecutorSettings(ExecutorSettingsBase):  # type: ignore[misc]
    """The executor's flags. Snakemake makes these before it plans a workflow, and the executor only afterwards."""

    # Snakemake cannot make a flag of `Path | None`.
    settings: Optional[Path] = field(  # noqa: UP045
        default=None,
        metadata={
            "help": "A jobs file without jobs, for pools and retries. The default is mulligan.yaml, if it exists."
        },
    )

    def __post_init__(self) -> None:
        from mulligan.integrations.snakemake import resuming

        self.settings = self.settings and Path(self.settings).absolute()  # Snakemake may change directory.
        resuming.install()


class Executor(AbstractExecutor):  # type: ignore[misc]
    """This gives Snakemake the real executor, which is too slow to import at every start."""

    def __new__(cls, *arguments: Any) -> Any:
        from mulligan.integrations.snakemake.executor import MulliganExecutor

        return MulliganExecutor(*arguments)
