"""Hydra's launcher "mulligan", which `hydra/launcher=mulligan` chooses. It is submitit's, with mulligan's executor.

Hydra imports this module in every program, so it imports nothing of mulligan or of submitit until it is chosen.
"""

from dataclasses import dataclass, fields
from importlib.util import find_spec
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher

_TARGET = f"{__name__}.MulliganLauncher"

if find_spec("hydra_plugins.hydra_submitit_launcher"):
    from hydra_plugins.hydra_submitit_launcher import config, submitit_launcher

    @dataclass
    class MulliganConf(config.SlurmQueueConf):  # type: ignore[misc]
        """A MulliganConf has the keys of `submitit_slurm`, and `settings`: a jobs file without jobs, or its path."""

        _target_: str = _TARGET
        array_parallelism: int | None = None
        settings: Any = None

    class MulliganLauncher(submitit_launcher.BaseSubmititLauncher):  # type: ignore[misc]
        """A MulliganLauncher runs each job of a sweep through mulligan."""

        _EXECUTOR = "mulligan"
        checkpoint = None  # The inherited one saves nothing, and would keep a job's time from growing.

        def __init__(self, **params: Any) -> None:
            super().__init__(**params)
            own = {"settings", "max_num_timeout", *(field.name for field in fields(config.BaseQueueConf))}
            slurm = {name: self.params.pop(name) for name in self.params.keys() - own}
            self.params["slurm"] = {name: value for name, value in slurm.items() if value is not None}

        def __call__(self, *args: Any, **kwargs: Any) -> JobReturn:
            """Run a job. Hydra returns its exception as a value, so say that the attempt has failed all the same."""
            from mulligan.integrations.submitit.worker import MulliganJobEnvironment

            result: JobReturn = super().__call__(*args, **kwargs)
            if result.status is JobStatus.FAILED:
                MulliganJobEnvironment.failure = result._return_value
            return result

    ConfigStore.instance().store("mulligan", MulliganConf(), group="hydra/launcher", provider="mulligan")
else:

    class MissingLauncher(Launcher):
        """A MissingLauncher says what to install."""

        def setup(self, **_: Any) -> None:
            raise SystemExit("hydra/launcher=mulligan needs another package: pip install hydra-submitit-launcher")

        def launch(self, *_: Any, **__: Any) -> list[JobReturn]:
            raise NotImplementedError

    _node = {"_target_": f"{__name__}.MissingLauncher"}
    ConfigStore.instance().store("mulligan", _node, group="hydra/launcher", provider="mulligan")
