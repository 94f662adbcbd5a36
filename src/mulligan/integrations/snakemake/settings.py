"""Reading the settings file, and turning the resources of Snakemake's own Slurm plugin into the keys of a job."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mulligan.integrations.settings import read_shared_disk_settings
from mulligan.model.errors import InputError
from mulligan.model.resources import MINUTE
from mulligan.model.text import quoted
from mulligan.spec import sbatch

_DEFAULT_FILE = "mulligan.yaml"
_MIN_MEMORY_MB = 256  # Snakemake itself runs in each attempt, beside the rule.
_SLURM_KEYS = {
    "slurm_partition": "partition",
    "slurm_account": "account",
    "qos": "qos",
    "constraint": "constraint",
    "nodes": "nodes",
    "tasks": "tasks",
    "tasks_per_node": "tasks_per_node",
    "gpu_model": "gpu_type",
}


def read_settings(path: Path | None) -> dict[str, Any]:
    """Return the top-level keys of the settings file, or the defaults if there is none.

    The run gets these and not the file, so that it is the same run after the file was moved, added or removed.
    """
    file = str(path or _DEFAULT_FILE)
    return read_shared_disk_settings(file if path or os.path.exists(file) else {}, "the workflow's files")


def size_of(resources: Mapping[str, Any], threads: int) -> tuple[int | None, int | None]:
    """Return the megabytes and the seconds that a job asks for. As for sbatch, a megabyte is a binary one."""
    memory = _count(resources, "mem_mb_per_cpu") * (_cpus(resources, threads) or 1) or _count(resources, "mem_mb")
    return max(memory, _MIN_MEMORY_MB) if memory else None, int(_count(resources, "runtime") * MINUTE) or None


def job_keys(resources: Mapping[str, Any], threads: int, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys that say how large a job is, and where it runs."""
    memory, time = size_of(resources, threads)
    sizes = {"cpus": _cpus(resources, threads), "memory": memory and f"{memory}M", "time": time and f"{time}s"}
    slurm = {key: str(resources[name]) for name, key in _SLURM_KEYS.items() if resources.get(name)}
    options = {"gres": resources.get("gres")}
    if gpus := _gpus(resources):
        options["ntasks-per-gpu"] = _count(resources, "tasks_per_gpu") or slurm.pop("tasks", None)
        if _count(resources, "nodes") > 1:  # Snakemake counts a job's GPUs, and mulligan each node's.
            options["gpus"] = ":".join(filter(None, [slurm.pop("gpu_type", None), str(gpus)]))
        else:
            sizes["gpus"] = gpus
    if _count(resources, "mem_mb_per_cpu"):
        slurm["memory_per"] = "task"
    cluster = resources.get("slurm_cluster") or resources.get("cluster") or resources.get("clusters")
    if cluster != os.environ.get("SLURM_CLUSTERS"):
        options["clusters"] = cluster  # It is refused, with what to do instead.

    directives = sbatch.read_directives("slurm_extra", f"#SBATCH {resources.get('slurm_extra', '')}")
    extra = directives["slurm"].plain()
    slurm_keys = slurm | extra | {"options": _given(options) | extra["options"]}
    keys = {"resources": _given(sizes) | directives["resources"].plain(), "slurm": slurm_keys}
    return keys | _placement(resources, slurm_keys, settings)


def _placement(resources: Mapping[str, Any], slurm: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the job's pool or ladder, if it is not the default one.

    A job's own partition would replace that of every step. So one that names a step's partition starts on that step,
    and loses the key. Any other partition is used with the last step's settings.
    """
    if pool := resources.get("mulligan_pool"):
        if "partition" in settings["pools"].get(pool, {}):
            slurm.pop("partition", None)
        return {"pool": pool}
    ladder = settings.get("defaults", {}).get("ladder")
    if not (isinstance(ladder, list) and "partition" in slurm):
        return {}
    for position, step in enumerate(ladder):
        pool = step if isinstance(step, str) else step["pool"]
        if settings["pools"].get(pool, {}).get("partition") == slurm["partition"]:
            del slurm["partition"]
            return {"ladder": ladder[position:]}
    return {"ladder": ladder[-1:]}


def _cpus(resources: Mapping[str, Any], threads: int) -> int | None:
    """Return the CPUs of each task. A negative count means that the site allows no such request."""
    cpus = _count(resources, "cpus_per_task") or _count(resources, "cpus_per_gpu") * _gpus(resources) or threads
    return cpus if cpus > 0 else None


def _gpus(resources: Mapping[str, Any]) -> int:
    return _count(resources, "gpu") or (1 if resources.get("gpu_model") else 0)


def _count(resources: Mapping[str, Any], name: str) -> int:
    """Return a resource that must be a whole number, or 0 if it is not given or cannot be known yet."""
    value = str(resources.get(name) or 0)
    try:
        return 0 if value == "<TBD>" else int(value)
    except ValueError:
        raise InputError(f"The resource {name} is {quoted(value)}. Give a whole number.") from None


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}
