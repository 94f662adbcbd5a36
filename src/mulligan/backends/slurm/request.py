"""What sbatch is asked for: which attempts share an array, what they wait for, and the options that say so."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from math import ceil
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from mulligan.backends.base import Launch
from mulligan.backends.slurm.batches import Batch, SlurmAttempt
from mulligan.backends.slurm.parsing import format_indices
from mulligan.backends.slurm.schema import SlurmSettings, merge_settings
from mulligan.model.resources import MIB, MINUTE, Resources

# The user's values for these are not passed on as they are. The wrapper or `batch_options` honours them.
_EMULATED_OPTIONS = ("job-name", "output", "error", "input", "open-mode", "dependency")
_MAX_SIGNAL_LEAD = 65535  # The most seconds that --signal takes.
_MAX_TASKS_IN_A_DEPENDENCY = 100


class SubmitGroup(Struct, frozen=True):
    """Attempts that one sbatch can submit, and what they wait for."""

    attempts: dict[int, SlurmAttempt]  # By the index that each will have in the array.
    parents: Sequence[SlurmAttempt] = ()  # Those that all of them wait for.
    corresponding_array: Batch | None = None  # Each also waits for the task of this array that has its own index.

    def limited_to(self, count: int) -> "SubmitGroup":
        """Return a group of no more than the first `count` attempts."""
        return replace(self, attempts=dict(islice(self.attempts.items(), count)))


def group_by_parents(
    parents_of: Mapping[SlurmAttempt, frozenset[SlurmAttempt]], max_array_size: int
) -> Iterator[SubmitGroup]:
    """Divide attempts that are alike in all but their parents into groups that can each be one array.

    The tasks of an array share one dependency. But an attempt can have one parent of its own, if that is a task of
    another array: it takes that task's index, and `aftercorr` pairs the two.
    """
    common_parents = frozenset.intersection(*set(parents_of.values()))
    by_parents: defaultdict[frozenset[SlurmAttempt], list[SlurmAttempt]] = defaultdict(list)
    by_array: defaultdict[Batch, dict[int, SlurmAttempt]] = defaultdict(dict)
    for attempt, parents in parents_of.items():
        own_parent = next(iter(parents - common_parents)) if len(parents) == len(common_parents) + 1 else None
        array = own_parent.batch if own_parent else None
        if own_parent and array and array.is_array and own_parent.index not in by_array[array]:
            by_array[array][own_parent.index] = attempt
        else:
            by_parents[parents].append(attempt)
    for array, attempts in by_array.items():
        yield SubmitGroup(attempts, list(common_parents), array)
    for parents, siblings in by_parents.items():
        for start in range(0, len(siblings), max_array_size):
            yield SubmitGroup(_numbered(siblings[start : start + max_array_size], max_array_size), list(parents))


def _numbered(attempts: Sequence[SlurmAttempt], max_array_size: int) -> dict[int, SlurmAttempt]:
    """Give attempts their indices. The tasks of a script's own array keep theirs, so that squeue shows the same."""
    own = {each.task_id: each for each in attempts if each.task_id is not None and each.task_id < max_array_size}
    return own if len(own) == len(attempts) else dict(enumerate(attempts))


def format_dependency(group: SubmitGroup) -> str:
    """Return the value of --dependency that makes a group wait for its parents, or "" if it has none."""
    indices_by_batch = defaultdict(list)
    for parent in group.parents:
        if parent.batch:
            indices_by_batch[parent.batch].append(parent.index)
    ids_by_kind: defaultdict[str, list[str]] = defaultdict(list)
    for batch, indices in indices_by_batch.items():
        if len(indices) == len(batch.members):
            ids_by_kind["afterok"].append(str(batch.job))
        elif len(indices) <= _MAX_TASKS_IN_A_DEPENDENCY:
            ids_by_kind["afterok"] += map(batch.slurm_id, indices)
        else:  # slurmctld tests every id on every pass. The wrapper still checks that the right tasks succeeded.
            ids_by_kind["afterany"].append(str(batch.job))
    if group.corresponding_array:
        ids_by_kind["aftercorr"].append(str(group.corresponding_array.job))
    return ",".join(":".join([kind, *ids]) for kind, ids in ids_by_kind.items())


def launch_settings(launch: Launch) -> SlurmSettings:
    """Return the settings to submit a launch with. The job's `warning` becomes the option --signal."""
    settings = merge_settings(launch.handle.pool, launch.settings)
    if not launch.warning:
        return settings
    signal, lead = launch.warning
    return replace(settings, options={**settings.options, "signal": f"B:{signal}@{min(ceil(lead), _MAX_SIGNAL_LEAD)}"})


def job_options(
    resources: Resources, settings: SlurmSettings, excluded_nodes: Sequence[str], nodes_declare_disk: bool
) -> list[str]:
    """Return the sbatch options that come from a job's resources and settings."""
    options: dict[str, object] = {
        name: value for name, value in settings.options.items() if name not in _EMULATED_OPTIONS
    }
    from_settings = {
        "partition": settings.partition,
        "account": settings.account,
        "qos": settings.qos,
        "constraint": settings.constraint,
        "nodes": settings.nodes,
        "ntasks": settings.tasks,
        "ntasks-per-node": settings.tasks_per_node,
    }
    options |= {name: value for name, value in from_settings.items() if value is not None}
    cpus = ceil(resources.cpus or 1)
    if resources.cpus:
        options["cpus-per-task"] = cpus
    if resources.memory:
        options.pop("mem-per-gpu", None)
        mebibytes = ceil(resources.memory / MIB)
        if settings.memory_per == "task":
            options["mem-per-cpu"] = max(1, mebibytes // cpus)
        else:
            options["mem"] = mebibytes
    if resources.time:
        options["time"] = ceil(resources.time / MINUTE)
    if resources.disk and nodes_declare_disk:
        options["tmp"] = ceil(resources.disk / MIB)
    if resources.gpus:
        gpus = ":".join(filter(None, ["gpu", settings.gpu_type, str(resources.gpus)]))
        options["gres"] = _join_with_commas(options.get("gres"), gpus)
    if excluded_nodes:
        options["exclude"] = _join_with_commas(options.get("exclude"), *excluded_nodes)
    return [f"--{name}" if value == "" else f"--{name}={value}" for name, value in options.items() if value is not None]


def batch_options(batch: Batch, group: SubmitGroup, settings: SlurmSettings) -> list[str]:
    """Return the sbatch options by which mulligan finds a batch again, and makes it wait for its parents."""
    messages_file = "%a.out" if batch.is_array else "0.out"  # It gets Slurm's own messages, and not the job's output.
    messages_path = f"{batch.directory.replace('%', '%%')}/{messages_file}"
    options = [
        "--parsable",
        "--no-requeue",
        "--open-mode=append",
        f"--job-name={batch.name}",
        f"--chdir={batch.directory}",
        f"--output={messages_path}",
        f"--error={messages_path}",
    ]
    if batch.is_array:
        throttle = f"%{batch.max_running}" if batch.max_running else ""
        options.append(f"--array={format_indices(batch.members)}{throttle}")
    on_parents = format_dependency(group)
    dependency = _join_with_commas(on_parents, settings.options.get("dependency"))
    if dependency:
        options.append(f"--dependency={dependency}")
    if on_parents:
        options.append("--kill-on-invalid-dep=yes")
    return options


def preview_request(launch: Launch) -> dict[str, Any]:
    """Return what sbatch would be given, without the options that depend on the cluster or on the rest of an array."""
    settings = launch_settings(launch)
    options = ["--no-requeue", *job_options(launch.handle.resources, settings, (), nodes_declare_disk=True)]
    return {
        "sbatch": options,
        "setup": settings.setup,
        "command": launch.command if isinstance(launch.command, str) else list(launch.command),
        "workdir": launch.workdir,
        "env": dict(launch.env),
    }


def _join_with_commas(*parts: object) -> str:
    return ",".join(str(part) for part in parts if part)
