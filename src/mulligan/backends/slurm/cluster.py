"""What the cluster has and allows, as scontrol shows it: its partitions, their nodes and their limits."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from math import ceil, inf
from threading import Event
from typing import Self

from msgspec import Struct

from mulligan.backends.slurm.commands import SlurmCommandError, run_command
from mulligan.backends.slurm.parsing import expand_hosts, parse_number, parse_seconds
from mulligan.backends.slurm.schema import SlurmSettings
from mulligan.model.resources import DIMENSIONS, MIB, NO_RESOURCES, Resources

_FIRST_READING_TIMEOUT = 3.0
_MAX_AGE = 600.0
_UNUSABLE_STATE = re.compile(r"\bDOWN|DRAIN|FAIL|FUTURE|INVAL|MAINT|RESERVED|UNKNOWN|NOT_RESPONDING|\*")
_MEMORY_LIMITS = ("MaxMemPerNode", "MaxMemPerCPU")

DEFAULT_SAMPLING_INTERVAL = 30


class ComputeNode(Struct, frozen=True):
    """A node, as a member of one partition."""

    name: str
    size: Resources  # The most that a job can have there, within the partition's limits.
    is_usable: bool


class ClusterInfo(Struct, frozen=True):
    """The cluster's configuration and the states of its nodes, at one moment."""

    partitions: Mapping[str, list[ComputeNode]]
    node_sizes: Mapping[str, set[Resources]]  # By partition. Its many nodes have few sizes.
    default_partition: str | None
    max_array_size: int
    has_accounting: bool
    knows_nodes: bool  # If not, the site hides its nodes or its partitions from users.
    requeues_by_default: bool
    min_job_age: float  # For how many seconds slurmctld remembers a job that has ended.
    sampling_interval: float = DEFAULT_SAMPLING_INTERVAL  # The seconds between samples of a job's memory.

    @classmethod
    def read(cls) -> Self:
        """Ask scontrol about the cluster."""
        return cls.parse(
            _show_unless_private("node"), _show_unless_private("partition"), run_command("scontrol", "show", "config")
        )

    @classmethod
    def parse(cls, nodes_text: str, partitions_text: str, config_text: str) -> Self:
        """Build a ClusterInfo from what scontrol shows for nodes, for partitions and for the configuration."""
        config = dict(re.findall(r"(?m)^(\w+) *= *(.*)$", config_text))
        partitions = {fields["PartitionName"]: fields for fields in _parse_records(partitions_text, "PartitionName")}
        nodes = defaultdict(list)
        for fields in _parse_records(nodes_text, "NodeName"):
            for name in partitions.keys() & fields.get("Partitions", "").split(","):
                nodes[name].append(_compute_node(fields, partitions[name], config))
        node_sizes = {name: {node.size for node in nodes[name]} for name in partitions}
        if not nodes_text:
            node_sizes = {name: {_allowed_size(fields, config, cpus=0)} for name, fields in partitions.items()}
        default = next((name for name, fields in partitions.items() if fields.get("Default") == "YES"), None)
        if config.get("JobSubmitPlugins", "(null)") != "(null)":  # A plugin may send a job anywhere.
            default = None
        array_limits = [config.get("MaxArraySize", "0"), *re.findall(r"max_array_tasks=(\d+)", config_text)]
        sampling = re.match(r"(?:.*task=)?(\d+)", config.get("JobAcctGatherFrequency", ""))
        return cls(
            partitions={name: nodes[name] for name in partitions},
            node_sizes=node_sizes,
            default_partition=os.environ.get("SBATCH_PARTITION") or default,
            max_array_size=min(parse_number(limit) or 1 for limit in array_limits),
            has_accounting="slurmdbd" in config.get("AccountingStorageType", ""),
            knows_nodes=bool(nodes_text and partitions_text),
            requeues_by_default=config.get("JobRequeue") not in ("0", "No"),
            min_job_age=parse_number(config.get("MinJobAge", "").removesuffix(" sec")) or inf,
            sampling_interval=(int(sampling[1]) or inf) if sampling else DEFAULT_SAMPLING_INTERVAL,
        )

    def limits(self, settings: SlurmSettings) -> Resources:
        """Return the most of each resource that a job with these settings can ask for, where that is known."""
        sizes = [size for name in self._partition_names(settings) for size in self.node_sizes.get(name, ())]
        limits = NO_RESOURCES
        for dimension in DIMENSIONS:
            amounts = [size.get(dimension) for size in sizes]
            if amounts and None not in amounts:
                limits = limits.with_amount(dimension, max(amount or 0 for amount in amounts))
        return _share_of_one_task(limits, settings)

    def nodes_to_exclude(self, avoid: Iterable[str], resources: Resources, settings: SlurmSettings) -> list[str]:
        """Return as many of the nodes to avoid as can be excluded while enough are left for the job."""
        if settings.options.get("nodelist"):
            return []
        if not self.knows_nodes:  # If Slurm then finds no node for the job, the exclusions are dropped.
            return list(dict.fromkeys(expand_hosts(",".join(avoid))))
        suitable = {
            node.name
            for partition in self._partition_names(settings)
            for node in self.partitions.get(partition, ())
            if node.is_usable and not resources.exceeding(_share_of_one_task(node.size, settings))
        }
        suitable -= set(expand_hosts(settings.options.get("exclude") or ""))
        avoidable = [name for name in dict.fromkeys(expand_hosts(",".join(avoid))) if name in suitable]
        min_nodes = int((settings.nodes or "1").partition("-")[0])
        spare_count = max(0, len(suitable) - min_nodes)
        return avoidable[:spare_count]

    def _partition_names(self, settings: SlurmSettings) -> list[str]:
        return (settings.partition or self.default_partition or "").split(",")


class ClusterCache:
    """A ClusterCache holds the last reading of the cluster. A backend's thread makes it, and the engine's uses it."""

    def __init__(self) -> None:
        self._cluster: ClusterInfo | None = None
        self._read_at = -inf
        self._was_asked = Event()

    def current(self, max_age: float = _MAX_AGE) -> ClusterInfo:
        """Return what is known of the cluster, after asking again if that is too old."""
        if self._cluster is None or time.monotonic() - self._read_at > max_age:
            self._cluster = ClusterInfo.read()
            self._read_at = time.monotonic()
            self.stop_waiting()
        return self._cluster

    def wait_for_first(self) -> ClusterInfo | None:
        """Return the last reading, if there is one. Only the first call waits, and only for a few seconds."""
        self._was_asked.wait(_FIRST_READING_TIMEOUT)
        self.stop_waiting()
        return self._cluster

    def stop_waiting(self) -> None:
        self._was_asked.set()


def _show_unless_private(entity: str) -> str:
    """Return what scontrol shows of the nodes or the partitions, or "" if the site's PrivateData hides them."""
    try:
        return run_command("scontrol", "--all", "--oneliner", "show", entity)
    except SlurmCommandError as error:
        if "Access/permission denied" in str(error):
            return ""
        raise


def _parse_records(text: str, first_field: str) -> Iterator[dict[str, str]]:
    """Yield the fields of each line that starts with `first_field`.

    The first value of a field wins, since free text, such as a node's Reason, comes later and could imitate one.
    """
    lines = (line for line in text.splitlines() if line.startswith(f"{first_field}="))
    return (dict(reversed(re.findall(r"(\w+)=(\S*)", line))) for line in lines)


def _compute_node(node: Mapping[str, str], partition: Mapping[str, str], config: Mapping[str, str]) -> ComputeNode:
    """Return a node with what it has, cut down to what its partition and the cluster allow a job."""
    cpus = parse_number(node.get("CPUEfctv") or node.get("CPUTot", ""))
    memory = _bytes_in(node, "RealMemory")
    reserved_memory = _bytes_in(node, "MemSpecLimit") or 0
    size = Resources(
        cpus=cpus,
        memory=memory and memory - reserved_memory,
        disk=_bytes_in(node, "TmpDisk"),  # Most sites leave it at 0, which says nothing.
        gpus=sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)*(\d+)", node.get("Gres", "")))),
    )
    is_usable = not _UNUSABLE_STATE.search(node.get("State", ""))
    return ComputeNode(node["NodeName"], size.at_most(_allowed_size(partition, config, cpus or 0)), is_usable)


def _allowed_size(partition: Mapping[str, str], config: Mapping[str, str], cpus: int) -> Resources:
    """Return what a partition and the cluster allow a job on a node with so many CPUs. `cpus` is 0 if unknown."""
    memory_limits = (fields for fields in (partition, config) if any(_bytes_in(fields, key) for key in _MEMORY_LIMITS))
    return Resources(
        cpus=parse_number(partition.get("MaxCPUsPerNode", "")),
        memory=_max_memory(next(memory_limits, {}), cpus),
        time=parse_seconds(partition.get("MaxTime", "")),
    )


def _max_memory(fields: Mapping[str, str], cpus: int) -> int | None:
    """Return the most memory that a partition or a cluster allows a job on a node with so many CPUs.

    Under MaxMemPerCPU, Slurm gives a job as many CPUs as its memory needs.
    """
    per_cpu = _bytes_in(fields, "MaxMemPerCPU") or 0
    return _bytes_in(fields, "MaxMemPerNode") or per_cpu * cpus or None


def _bytes_in(fields: Mapping[str, str], name: str) -> int | None:
    """Return a field that is in mebibytes as bytes, or None if it is absent, zero or unlimited."""
    mebibytes = parse_number(fields.get(name, ""))
    return mebibytes * MIB if mebibytes else None


def _share_of_one_task(node_size: Resources, settings: SlurmSettings) -> Resources:
    """Return a node's size with its memory divided among the job's tasks there, if `memory` is for each task."""
    if not node_size.memory or settings.memory_per != "task":
        return node_size
    tasks_per_node = int(settings.tasks_per_node or 1)
    if settings.nodes and not settings.tasks_per_node:
        max_nodes = int(settings.nodes.rpartition("-")[2])
        tasks_per_node = ceil(int(settings.tasks or 1) / max_nodes)
    return node_size.with_amount("memory", node_size.memory // MIB // tasks_per_node * MIB)
