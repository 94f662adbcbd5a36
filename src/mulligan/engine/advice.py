"""Rewording advice for a job that was submitted with sbatch, and so has no jobs file whose keys it could name."""

import re

from mulligan.backends.slurm.requeue.schema import BACKEND

_EQUIVALENTS = {
    "`memory` under `resources:`": "`--mem`",
    "`time` under `resources:`": "`--time`",
    "`disk` under `resources:`": "`--tmp`",
    "`gpus` under `resources:`": "`--gpus`",
    "the pool's settings, and `resources:`": "its `#SBATCH` lines",
    "more `disk`": "a larger `--tmp`",
    "a longer `time`": "a longer `--time`",
    " under `env:`": " in the script",
    "`image`": "image",
    "the pool's `max_running` or set `launch_interval`": "the array's `%` limit",
    "the pool's `max_running`": "the array's `%` limit",
    "add a step with more `gpu_memory` to the `ladder:`": "ask for a GPU with more memory",
    "Add another zone or machine type to the `ladder:`": "Name more partitions",
    "under $MULLIGAN_CHECKPOINT, and end the `ladder:` with a pool that is not spot": (
        "as it goes, and name a safer partition in `#MULLIGAN --fallback`"
    ),
    "under $MULLIGAN_CHECKPOINT": "as it goes,",
    "MULLIGAN_MEMORY_MB": "SLURM_MEM_PER_NODE",
    "MULLIGAN_CPUS": "SLURM_CPUS_ON_NODE",
    "add that job to `needs:`": "name that job in `--dependency`",
    "If machines in this pool can be taken back, mark it `spot: true`, so that this counts as a preemption.": (
        "Slurm's own log, which its administrator can read, may say."
    ),
    'write `timeout "$MULLIGAN_TIME_S"`, so that it grows with the job\'s': "raise that too",
    "$MULLIGAN_TIME_S": "the job's limit",
}
# What has no equivalent is left out: a clause that only adds to its sentence, or else the whole sentence.
_KEY = r"`rules:`"
_WITHOUT_EQUIVALENT = re.compile(rf"(?:, or|;) [^.,;]*{_KEY}[^.]*|(?<=\.) [^.]*{_KEY}[^.]*\.")


def advice_for(backend: str, advice: str) -> str:
    """Return advice as it is, or for a job from sbatch, with sbatch's options in place of the keys of a jobs file."""
    if backend != BACKEND:
        return advice
    for key, option in _EQUIVALENTS.items():
        advice = advice.replace(key, option)
    return _WITHOUT_EQUIVALENT.sub("", advice).strip()
