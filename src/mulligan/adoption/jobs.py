"""Describing a Slurm job as a job of a run: its name, its siblings and its keys."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from mulligan.backends.slurm.requeue.queue import QueuedJob
from mulligan.backends.slurm.requeue.schema import BACKEND, SubmittedJob
from mulligan.model.resources import MIB
from mulligan.model.text import mask_name, printable
from mulligan.sbatch.options import job_keys

_DEFAULT_NAMES = ("wrap", "sbatch")  # They say nothing of what a job runs.
_MAX_NAME_LENGTH = 100


class FoundJob(Struct, frozen=True):
    """A FoundJob is a job, or a task of an array, that is to be added to a run."""

    job: SubmittedJob
    slurm_name: str
    script: str  # Its script's file name, or a blank if that was not a file.
    options: Mapping[str, str]  # mulligan's own.
    may_requeue: bool = True

    @classmethod
    def in_queue(cls, queued: QueuedJob, options: Mapping[str, str]) -> "FoundJob":
        """Describe a job from its present run on."""
        job = SubmittedJob(
            id=queued.report.id,
            since=queued.submitted,
            paths=queued.paths_digest,
            restarts=queued.report.restarts,
            partition=queued.partition,
            fallback=options.get("fallback"),
            memory=queued.memory,
            min_memory=queued.min_memory,
            time=queued.report.time_limit or 0,
        )
        return cls(job, queued.report.name, queued.script, options, queued.may_requeue)

    def with_job(self, **changes: Any) -> "FoundJob":
        return replace(self, job=replace(self.job, **changes))

    @property
    def name(self) -> str:
        """Its name in the run, such as `calibrate/4411`."""
        return f"{_safe(self.slurm_name)}/{self.job.id}"

    @property
    def group(self) -> str | None:
        """What it shares with its siblings: a script, and the first word of a name. One script may run many steps."""
        array, is_task, _ = self.job.id.partition("_")
        word = re.split(r"[\W\d_]", self.slurm_name)[0]
        if self.script:
            return _safe(self.script if self.slurm_name == self.script or not word else f"{self.script}:{word}")
        if word and self.slurm_name not in _DEFAULT_NAMES:
            return _safe(word)
        return f"array-{array}" if is_task else None

    @property
    def keys(self) -> dict[str, Any]:
        """The keys that a jobs file would give it."""
        sizes = {"memory": f"{self.job.memory // MIB}M", "time": f"{self.job.time}s"}
        resources = {name: size for name, size in sizes.items() if not size.startswith("0")}
        options = self.options if self.may_requeue else {"retries": "0"}
        return {**job_keys(options), "resources": resources, BACKEND: msgspec.to_builtins(self.job)}


def _safe(name: str) -> str:
    return mask_name(printable(name))[:_MAX_NAME_LENGTH].strip() or "job"
