"""Turning submitit's parameters into the keys of a job. They are written as `#SBATCH` lines, and read as any others."""

import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from submitit.core.job_environment import JobEnvironment
from submitit.slurm.slurm import SlurmExecutor

from mulligan.api.background_run import Settings
from mulligan.api.executor.keywords import with_worker_rules
from mulligan.integrations.settings import read_shared_disk_settings
from mulligan.integrations.submitit.worker import NOT_RESUMED
from mulligan.model.errors import InputError
from mulligan.model.jobs import JobSpec
from mulligan.spec import sbatch

_SIGNAL_DELAY = 90
_NOT_OPTIONS = (
    *("additional_parameters", "array_parallelism", "gpus_per_node", "num_gpus", "setup", "signal_delay_s"),
    *("srun_args", "stderr_to_stdout", "teardown", "use_srun"),
)


def run_settings(settings: Settings | None) -> dict[str, Any]:
    """Return the settings of a run, with the rules by which its workers name causes."""
    keys = read_shared_disk_settings(settings or {}, "submitit's folder")
    return keys | {"defaults": with_worker_rules(keys.get("defaults") or {})}


def in_slurms_terms(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters by SlurmExecutor's names. As in AutoExecutor, a `slurm_` one wins over a shared one."""
    names: Mapping[str, Any] = SlurmExecutor._equivalence_dict()
    result = {}
    shared = {name: value for name, value in parameters.items() if name not in ("settings", "slurm")}
    for given in shared, parameters.get("slurm", {}):
        for name, value in sorted(given.items(), key=lambda item: item[0] not in names):
            result[names.get(name, name)] = f"{round(value * 1024)}M" if name == "mem_gb" else value
    return result


def count_tasks(slurm: Mapping[str, Any]) -> int:
    return int(slurm.get("nodes", 1)) * max(1, int(slurm.get("ntasks_per_node", 1)))


def job_keys(slurm: Mapping[str, Any], usual: JobSpec, folder: Path, python: str | None) -> dict[str, Any]:
    """Return the keys that the jobs of one submission share. `usual` is a job that has only the settings' defaults."""
    pools = [step.pool for step in usual.ladder]
    is_on_slurm = all(pool.backend == "slurm" for pool in pools)
    if count_tasks(slurm) > 1 and not is_on_slurm:
        raise InputError("A job with several tasks needs srun, so each of its pools must be on Slurm.")

    options = {name: value for name, value in slurm.items() if name not in _NOT_OPTIONS}
    options |= slurm.get("additional_parameters", {})
    if any(pool.settings.get("partition") for pool in pools):  # One for the job would replace that of every step.
        options.pop("partition", None)
    lines = (f"#SBATCH --{name.replace('_', '-')}{_as_value(value)}" for name, value in options.items())
    written = sbatch.read_directives("submitit's parameters", "\n".join(lines))
    resources = written["resources"].plain()
    if gpus := slurm.get("num_gpus", slurm.get("gpus_per_node")):
        resources["gpus"] = gpus

    uses_srun = is_on_slurm and (count_tasks(slurm) > 1 or bool(slurm.get("srun_args")))
    srun = ["srun", "--unbuffered", "--kill-on-bad-exit", *slurm.get("srun_args", ())] if uses_srun else []
    arguments = [str(folder), "yes" if slurm.get("stderr_to_stdout") else "", "\n".join(slurm.get("teardown", ()))]
    worker = shlex.join(["-u", "-m", __package__, *arguments])
    return {
        "run": f"exec {shlex.join(srun)} {python or shlex.quote(sys.executable)} {worker}",
        "env": {"SUBMITIT_EXECUTOR": "mulligan", "SUBMITIT_SRUN": "yes" if uses_srun else ""},
        "resources": resources,
        "slurm": written["slurm"].plain() | ({"setup": slurm["setup"]} if slurm.get("setup") else {}),
        "rules": [{"log": re.escape(NOT_RESUMED), "cause": "config"}],
    }


def warning_keys(slurm: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys that give a Checkpointable time to save. Other jobs have none, so that their time can grow."""
    return {"warning": {"before": f"{slurm.get('signal_delay_s', _SIGNAL_DELAY)}s", "signal": JobEnvironment.USR_SIG}}


def _as_value(value: object) -> str:
    if isinstance(value, bool):
        return "" if value else "="  # An option with nothing after its `=` is left out.
    return f"={shlex.quote(str(value))}"
