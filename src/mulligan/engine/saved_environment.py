"""The part of its environment that a run keeps, so that `resume` finds the same software and cluster from cron.

People are told to pass secrets in the environment, and not every secret can be recognised. So a variable is kept only
if it is known to be harmless: its value is a list of paths, or it is one of a few well-known settings.
"""

import json
import os
import re

import msgspec
from msgspec import Struct

from mulligan.engine.variables import is_session_variable, work_variables
from mulligan.ledger.layout import replace_file
from mulligan.ledger.run_store import RunStore
from mulligan.model.errors import StateError
from mulligan.model.text import secret_values

_SETTINGS = (
    r"(LD_LIBRARY_|PYTHON)?PATH|LANG|LC_\w+|TZ|LOADEDMODULES|CONDA_DEFAULT_ENV|\w+_NUM_THREADS"
    r"|KUBECONFIG|SLURM_CLUSTERS|SLURM_CONF_SERVER|SBATCH_(ACCOUNT|PARTITION|QOS|RESERVATION|CONSTRAINT)"
    r"|AWS_PROFILE|AWS_(DEFAULT_)?REGION|DATABRICKS_CONFIG_PROFILE|GOOGLE_CLOUD_PROJECT"
)
_KEY_FILES = ("GOOGLE_APPLICATION_CREDENTIALS", "AWS_SHARED_CREDENTIALS_FILE")  # Only their names look secret.
_PATH_LIST = r":*(/[^:/\n]+)[^:\n]*(?::+/[^:\n]*)*:*"  # The group is the top directory of the first path.
_PRIVATE_UMASK = 0o077


class SavedEnvironment(Struct, frozen=True):
    """What a run keeps of the process that last ran or retried it."""

    variables: dict[str, str] = {}
    umask: int = -1  # As in `subprocess`, this leaves it unchanged.
    digests: dict[str, int] = {}  # Only for a single command, whose work any variable may decide.

    def restored(self) -> dict[str, str]:
        """Return this process's environment with the kept variables, and without any setting that the run lacked."""
        inherited = (name for name in os.environ if not (self.variables and re.fullmatch(_SETTINGS, name)))
        return {name: os.environ[name] for name in inherited} | self.variables

    def differing(self) -> list[str]:
        """Return the variables that a single command had, and that are now unset or have another value."""
        now = work_variables()
        return sorted(name for name, digest in self.digests.items() if now.get(name) != digest)


def save(store: RunStore) -> None:
    """Keep this process's harmless variables and its umask, in a file that only the run's owner can read."""
    umask = os.umask(_PRIVATE_UMASK)
    os.umask(umask)
    variables = {name: value for name, value in os.environ.items() if _is_kept(name, value)}
    digests = work_variables() if store.run().source.is_single_command else {}
    # The standard encoder takes paths that are not UTF-8.
    text = json.dumps(msgspec.to_builtins(SavedEnvironment(variables, umask, digests)))
    replace_file(store.layout.environment, text.encode())


def load(store: RunStore) -> SavedEnvironment:
    """Return what a run has kept, which is nothing if an earlier release began it."""
    try:
        with open(store.layout.environment, "rb") as file:
            return msgspec.convert(json.load(file), SavedEnvironment)
    except FileNotFoundError:
        return SavedEnvironment()
    except ValueError:
        advice = f"To save it again, use this in the run's usual shell: {store.command('retry')}"
        raise StateError(f"{store.layout.environment} is damaged. {advice}") from None


def _is_kept(name: str, value: str) -> bool:
    paths = re.fullmatch(_PATH_LIST, value)
    is_harmless = re.fullmatch(_SETTINGS, name) or (paths and os.path.lexists(paths[1]))
    is_secret = name not in _KEY_FILES and secret_values({name: value})
    return bool(is_harmless) and name != "PWD" and not is_session_variable(name) and not is_secret
