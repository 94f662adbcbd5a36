"""The executor that submitit finds through its entry point."""

import weakref
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from submitit.auto import auto
from submitit.core.core import Executor, Job
from submitit.core.utils import DelayedSubmission

_SLURM = "slurm_"


class MulliganExecutor(Executor):
    """A MulliganExecutor submits submitit's jobs to mulligan, with the parameters that it would have given to Slurm."""

    def __init__(
        self, folder: str | Path, max_num_timeout: int = 3, max_pickle_size_gb: float = 1, python: str | None = None
    ) -> None:
        from mulligan.integrations.submitit.submitter import Submitter

        super().__init__(folder)
        self._submitter = Submitter(self.folder, max_num_timeout, max_pickle_size_gb, python)
        weakref.finalize(self, self._submitter.close).atexit = False

    @classmethod
    def affinity(cls) -> int:
        """Return less than any other executor does, so that submitit never picks this one by itself."""
        return -2

    @classmethod
    def _valid_parameters(cls) -> set[str]:
        """Return names that no other executor has, since AutoExecutor would send their unprefixed forms here."""
        return {"settings", "slurm"}

    def _internal_update_parameters(self, **parameters: Any) -> None:
        """Take parameters in. Those under `slurm` have the names that they have after `slurm_`."""
        slurm = {**self.parameters.get("slurm", {}), **parameters.get("slurm", {})}
        self.parameters.update(parameters, slurm=slurm)

    def _internal_process_submissions(self, delayed_submissions: list[DelayedSubmission]) -> list[Job[Any]]:
        return self._submitter.submit(delayed_submissions, self.parameters)


def _slurm_parameters(parameters: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in parameters.items() if value is not None}
    return {name.removeprefix(_SLURM): value for name, value in given.items() if name.startswith(_SLURM)}


def _init_with_slurm(init: Callable[..., Executor]) -> Callable[..., Executor]:
    @wraps(init)
    def flexible_init(cls: type[Executor], folder: str | Path, **keywords: Any) -> Executor:
        if cls is MulliganExecutor:
            keywords = {f"mulligan_{name}": value for name, value in _slurm_parameters(keywords).items()} | keywords
        return init(cls, folder, **keywords)

    return flexible_init


def _update_with_slurm(update: Callable[..., None]) -> Callable[..., None]:
    @wraps(update)
    def _internal_update_parameters(self: auto.AutoExecutor, **parameters: Any) -> None:
        update(self, **parameters)
        if isinstance(self._executor, MulliganExecutor):
            prefixed = {self._deprecated_args.get(name, name): value for name, value in parameters.items()}
            self._executor.update_parameters(slurm=_slurm_parameters(prefixed))

    return _internal_update_parameters


# AutoExecutor drops the parameters of every cluster but the chosen one, and has no hook. For others, nothing changes.
auto.flexible_init = _init_with_slurm(auto.flexible_init)
auto.AutoExecutor._internal_update_parameters = _update_with_slurm(  # type: ignore[method-assign]
    auto.AutoExecutor._internal_update_parameters
)
