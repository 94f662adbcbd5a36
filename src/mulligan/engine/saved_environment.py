"""The environment that a run keeps, so that `resume` gives its jobs the same one from cron.

Any variable may decide a program's result, so a run keeps all that it can. But people pass secrets in the environment.
So a value that looks like a secret is never kept, and one that is not plainly harmless is kept only until the run ends.
"""

import json
import os
import re
from typing import TypeVar

import msgspec
from msgspec import Struct

from mulligan.backends.registry import keeps_jobs
from mulligan.engine.variables import holds_a_secret, is_session_variable, is_supplied_variable, work_variables
from mulligan.ledger.run_store import RunStore
from mulligan.model.errors import StateError
from mulligan.model.jobs import Plan
from mulligan.private_files import replace_file
from mulligan.processes import current_umask

_T = TypeVar("_T")

_SETTINGS = (
    r"(LD_LIBRARY_|PYTHON)?PATH|LANG|LC_\w+|TZ|LOADEDMODULES|CONDA_DEFAULT_ENV|\w+_NUM_THREADS|CUDA_VISIBLE_DEVICES"
    r"|KUBECONFIG|SLURM_CLUSTERS|SLURM_CONF_SERVER|SBATCH_(ACCOUNT|PARTITION|QOS|RESERVATION|CONSTRAINT)"
    r"|AWS_PROFILE|AWS_(DEFAULT_)?REGION|DATABRICKS_CONFIG_PROFILE|GOOGLE_CLOUD_PROJECT"
)
_KEY_FILES = ("GOOGLE_APPLICATION_CREDENTIALS", "AWS_SHARED_CREDENTIALS_FILE")  # Only their names look secret.
_PATH_LIST = r":*(/[^:/\n]+)[^:\n]*(?::+/[^:\n]*)*:*"  # The group is the top directory of the first path.
_SHELL_FUNCTION_PREFIX = "BASH_FUNC_"  # `module` is one.


class SavedEnvironment(Struct, frozen=True):
    """What a run keeps of the process that last ran or retried it."""

    variables: dict[str, str] = {}
    umask: int = -1  # As in `subprocess`, this leaves it unchanged.
    digests: dict[str, int] = {}  # Of the variables without which no job may be launched, whether kept or not.

    def restored(self) -> dict[str, str]:
        """Return the kept variables, with those of this process that a run would not have kept."""
        if not self.variables:
            return dict(os.environ)
        return {name: value for name, value in os.environ.items() if not _is_kept(name, value)} | self.variables

    def differing(self) -> list[str]:
        """Return the variables that the run had, and that are now unset or have another value."""
        now = work_variables()
        return sorted(name for name, digest in self.digests.items() if now.get(name) != digest)


def save(store: RunStore, plan: Plan) -> None:
    """Keep this process's variables and its umask, in files that only the run's owner can read."""
    kept = {name: value for name, value in os.environ.items() if _is_kept(name, value)}
    harmless = {name: value for name, value in kept.items() if _is_harmless(name, value)}
    digests = {}
    if not any(keeps_jobs(pool.backend) for pool in plan.pools.values()):  # Otherwise each job has its own environment.
        _write(store.layout.private_environment, kept)
        # A person's shell often has tokens that no job needs, and one that does need a token fails without it.
        digests = work_variables(includes_tokens=store.run().source.is_single_command)
    _write(store.layout.environment, SavedEnvironment(harmless, current_umask(), digests))


def load(store: RunStore) -> SavedEnvironment:
    """Return what a run has kept, which is nothing if an earlier release began it."""
    saved = _read(store, store.layout.environment, SavedEnvironment)
    private = _read(store, store.layout.private_environment, dict[str, str])
    return msgspec.structs.replace(saved, variables=saved.variables | private)


def _write(path: str, value: object) -> None:
    """Write a value as JSON, with the standard encoder, since that takes text which is not UTF-8."""
    replace_file(path, json.dumps(msgspec.to_builtins(value)).encode())


def _read(store: RunStore, path: str, kind: type[_T]) -> _T:
    try:
        with open(path, "rb") as file:
            return msgspec.convert(json.load(file), kind)
    except FileNotFoundError:
        return kind()
    except ValueError:
        advice = f"To save it again, use this in the run's usual shell: {store.command('retry')}"
        raise StateError(f"{path} is damaged. {advice}") from None


def _is_kept(name: str, value: str) -> bool:
    """Return whether a variable is kept. Those of the login or of a surrounding batch job would be out of date."""
    if name == "PWD" or is_session_variable(name) or (name not in _KEY_FILES and holds_a_secret(name, value)):
        return False
    return not is_supplied_variable(name) or name.startswith(_SHELL_FUNCTION_PREFIX) or _is_harmless(name, value)


def _is_harmless(name: str, value: str) -> bool:
    """Return whether a variable is a well-known setting or a list of paths, and so cannot be a secret."""
    paths = re.fullmatch(_PATH_LIST, value)
    return bool(re.fullmatch(_SETTINGS, name) or (paths and os.path.lexists(paths[1])))
