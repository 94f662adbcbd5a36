"""The settings of a tool whose jobs read and write its files, and so need the controller's disk."""

import shutil
from typing import Any

from mulligan.api.background_run import Settings, source_of
from mulligan.backends.registry import shares_a_disk
from mulligan.engine.plans import plan_from
from mulligan.model.errors import InputError
from mulligan.model.text import quoted
from mulligan.spec.jobs_file import read_source


def read_shared_disk_settings(settings: Settings, files: str) -> dict[str, Any]:
    """Return the top-level keys of settings. Without pools, jobs go to Slurm wherever there is an sbatch.

    `files` says what the jobs must see, for the error about a pool that cannot.
    """
    source = source_of(settings, "settings")
    for pool in plan_from(source).pools.values():  # This reports any mistake with its line.
        if not shares_a_disk(pool.backend):
            problem = f"the pool {quoted(pool.name)} is on {pool.backend}, which cannot see {files}"
            raise InputError(f"{problem}. Use local or slurm.", source.file)
    backend = "slurm" if shutil.which("sbatch") else "local"
    # The tool names the run itself.
    keys = {key: node.plain() for key, node in read_source(source, []).keys.items() if key != "name"}
    return {"pools": {backend: {"backend": backend}}} | keys
