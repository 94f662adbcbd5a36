"""Finding backends by name. Each is imported only when it is used."""

from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module

from mulligan.backends.base import Backend, JobKeeper
from mulligan.model.pools import BackendCapabilities

# Named here because reading the entry points would slow every start.
_BUILT_IN = {
    "local": "mulligan.backends.local.backend:LocalBackend",
    "kubernetes": "mulligan.backends.kubernetes.backend:KubernetesBackend",
    "slurm": "mulligan.backends.slurm.backend:SlurmBackend",
    "databricks": "mulligan.backends.databricks.backend:DatabricksBackend",
    "google-batch": "mulligan.backends.google_batch.backend:GoogleBatchBackend",
}
# mulligan itself writes the jobs of these, so they are not offered to a jobs file.
_UNLISTED = {"sbatch": "mulligan.backends.slurm.requeue.backend:RequeueBackend"}


@cache
def _installed() -> dict[str, str]:
    """Return `module:Class` for every backend, including those that other packages provide."""
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group="mulligan.backends")} | _BUILT_IN


def backend_class(name: str) -> type[Backend]:
    """Import and return the backend of this name. Raises KeyError if there is none."""
    module, _, attribute = (_BUILT_IN.get(name) or _UNLISTED.get(name) or _installed()[name]).partition(":")
    found: type[Backend] = getattr(import_module(module), attribute)
    return found


def shares_a_disk(name: str) -> bool:
    """Return whether the attempts of this backend see the same files as the controller."""
    return backend_class(name).capabilities.shares_a_disk


@cache
def keeps_jobs(name: str) -> bool:
    """Return whether this backend's platform holds the jobs themselves, and their dependencies."""
    return name in _UNLISTED and issubclass(backend_class(name), JobKeeper)


class InstalledBackends(Mapping[str, BackendCapabilities]):
    """The capabilities of every installed backend, by name, for the reader of jobs files."""

    def __getitem__(self, name: str) -> BackendCapabilities:
        return backend_class(name).capabilities

    def __iter__(self) -> Iterator[str]:
        return iter(_installed())

    def __len__(self) -> int:
        return len(_installed())
