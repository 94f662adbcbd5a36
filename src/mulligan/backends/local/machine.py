"""How much of this machine may be used."""

import os
import re
from contextlib import suppress
from itertools import takewhile

from mulligan.backends.local.supervisor import GPU_VARIABLE, cgroups

_NVIDIA_SMI_PATIENCE = 30.0


def cpus() -> float:
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([visible, *filter(None, map(_cpu_quota, cgroups.lineage(cgroups.own("cpu"))))])


def memory() -> int:
    limits = (
        word
        for cgroup in cgroups.lineage(cgroups.own("memory"))
        for word in cgroup.words("memory.max") or cgroup.words("memory.limit_in_bytes")
    )
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *map(int, filter(str.isdigit, limits))])


def gpus() -> list[str]:
    """List the GPUs that may be used, as CUDA_VISIBLE_DEVICES names them."""
    if GPU_VARIABLE in os.environ:
        return named_gpus(os.environ[GPU_VARIABLE])
    if not any(os.path.exists(os.path.join(folder, "nvidia-smi")) for folder in os.get_exec_path()):
        return []
    import subprocess

    with suppress(OSError, subprocess.TimeoutExpired):
        listing = subprocess.run(
            ["nvidia-smi", "-L"], stdin=subprocess.DEVNULL, capture_output=True, timeout=_NVIDIA_SMI_PATIENCE
        )
        return re.findall(r"^GPU (\d+):", listing.stdout.decode(errors="replace"), re.MULTILINE)
    return []


def most_gpus() -> int:
    """Return a bound on their number. Every run needs one, and nvidia-smi can take seconds."""
    device_files = () if GPU_VARIABLE in os.environ else os.listdir("/dev")
    return sum(bool(re.fullmatch(r"nvidia\d+", name)) for name in device_files) or len(gpus())


def named_gpus(value: str) -> list[str]:
    """Read a list of numbers or UUIDs as CUDA does: it ends at the first entry that is neither, such as -1."""
    names = (name.strip() for name in value.split(","))
    return list(dict.fromkeys(takewhile(re.compile(r"\d+|(GPU|MIG)-.+").fullmatch, names)))


def _cpu_quota(cgroup: cgroups.Cgroup) -> float | None:
    words = cgroup.words("cpu.max") or cgroup.words("cpu.cfs_quota_us") + cgroup.words("cpu.cfs_period_us")
    return int(words[0]) / int(words[1]) if len(words) == 2 and words[0].isdigit() else None
