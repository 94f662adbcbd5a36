"""What a jobs file may say to Slurm, in a pool or under a job's `slurm:`."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from mulligan.model.pools import BackendCapabilities, Pool
from mulligan.model.settings import (
    DURATION,
    MAPPING,
    TEXT_OR_LIST,
    WHOLE_NUMBER,
    Key,
    any_of,
    keys_of,
    matching,
    read_duration,
    read_text,
    read_words,
)

# The options that cannot be given under `options`, each with what to do instead.
_RESERVED_OPTIONS = {
    **dict.fromkeys(["mem", "mem-per-cpu"], "write `resources: {memory: ...}`, so that it can grow"),
    "time": "write `resources: {time: ...}`, so that it can grow",
    "cpus-per-task": "write `resources: {cpus: ...}`",
    "tmp": "write `resources: {disk: ...}`",
    "partition": "write `partition:` beside `options`",
    "nodes": "write `nodes:` beside `options`",
    "ntasks": "write `tasks:` beside `options`",
    "ntasks-per-node": "write `tasks_per_node:` beside `options`",
    "array": "write `each:`",
    "chdir": "write `workdir:`",
    "clusters": "set SLURM_CLUSTERS in the environment, so that the job is also looked for there",
    "requeue": "mulligan does the retrying",
    **dict.fromkeys(["wrap", "wait", "parsable", "quiet", "test-only", "help", "usage", "version"], "mulligan sets it"),
}
# Values of reserved options that are allowed, since they could not grow: all of a node's memory, and no time limit.
_UNLIMITED_VALUES = {"mem": "0+[a-z]*", "time": "[0:-]+|-1|unlimited|infinite"}
_REFUSED_DEPENDENCIES = {
    "singleton": "would hold nothing back, since each attempt has a name of its own in Slurm."
    " Remove it, and order the jobs with `needs`.",
    "aftercorr": "may pair the wrong tasks, since mulligan makes its own arrays. Write afterok, or use `needs`.",
}
_SIGNAL = re.compile(r"(?:(?P<flags>[RB]{1,2}):)?(?:SIG)?(?P<name>[A-Z][A-Z0-9]*|[0-9]+)(?:@(?P<lead>[0-9]+))?", re.I)
_DEFAULT_SIGNAL_LEAD = 60


class SignalOption(Struct, frozen=True):
    """The meaning of sbatch's `--signal`, which warns a job that its time is running out."""

    for_script: str | None = None  # The signal's name, if the batch script is to get it. Otherwise only its steps do.
    lead: int | None = None  # How many seconds before the time limit it is due.


def parse_signal_option(value: str | None) -> SignalOption:
    """Parse a value such as `B:USR1@120`. Both fields of the result are None if it is absent or malformed."""
    match = _SIGNAL.fullmatch(value or "")
    if not match:
        return SignalOption()
    is_for_script = "B" in (match["flags"] or "").upper()
    return SignalOption(match["name"].upper() if is_for_script else None, int(match["lead"] or _DEFAULT_SIGNAL_LEAD))


def _read_partitions(value: Any) -> str:
    """Read one name or a list of names, as the comma-separated text that sbatch takes."""
    return ",".join(_read_lines(value))


def _read_lines(value: Any) -> list[str]:
    """Read one piece of text or a list of them, as a list."""
    return [read_text(line) for line in (value if isinstance(value, list) else [value])]


def _read_options(value: Any) -> dict[str, str | None]:
    """Read sbatch options, written as a list or as a mapping, into a mapping by long name."""
    written = value if isinstance(value, dict) else dict(map(_split_option, _read_lines(value)))
    options = {}
    for key, option_value in written.items():
        name = key.removeprefix("--")
        options[name] = _read_option_value(name, option_value)
    if options.get("signal") and parse_signal_option(options["signal"]).lead is None:
        raise ValueError(f"--signal={options['signal']} is not like B:USR1@120.")
    for kind, problem in _REFUSED_DEPENDENCIES.items():
        if kind in (options.get("dependency") or ""):
            raise ValueError(f"--dependency={kind} {problem}")
    return options


def _read_option_value(name: str, value: Any) -> str | None:
    """Check that an option may be given, and return its value: "" for a flag, or None to leave the option out."""
    if not re.fullmatch(r"[a-z][a-z0-9_-]+", name):
        raise ValueError(f'"{name}" is not the long name of an sbatch option. Write it like --mail-type=FAIL.')
    is_unlimited = name in _UNLIMITED_VALUES and re.fullmatch(_UNLIMITED_VALUES[name], str(value), re.I)
    if name in _RESERVED_OPTIONS and not is_unlimited:
        raise ValueError(f"--{name} cannot be given here: {_RESERVED_OPTIONS[name]}.")
    if value in (None, "false"):
        return None
    return "" if value in ("", "true") else read_text(value)


def _split_option(text: str) -> tuple[str, str | None]:
    """Split `--name=value` into its name and its value.

    An option with nothing after its `=` is left out. As a flag, `--mail-user=` would take the next option as its value.
    """
    name, *rest = re.split("[= ]", text.strip(), maxsplit=1)
    if not rest:
        return name, ""
    return name, rest[0] or None


_read_count = matching("[1-9][0-9]{0,8}", "a whole number above 0")
_read_node_count = matching("[1-9][0-9]{0,8}(-[1-9][0-9]{0,8})?", "a count such as 4, or a range such as 2-4")
_CONTAINER_CHOICES = ("auto", "apptainer", "singularity", "off")
_CONTAINERS = Key(
    "What runs a job's image: auto (Apptainer, or else Singularity), apptainer or singularity. "
    "With off, the job runs on the node itself.",
    matching("|".join(_CONTAINER_CHOICES), f"one of {', '.join(_CONTAINER_CHOICES)}"),
    {"enum": [*_CONTAINER_CHOICES, False]},  # Some YAML tools read `off` as false.
)
_CONTAINER_OPTIONS = Key(
    "More options for `apptainer exec`, such as [--bind, /ref].",
    partial(read_words, example="options of `apptainer exec`, like [--bind, /ref]"),
    TEXT_OR_LIST,
)
_NODE_COUNT = {"type": ["integer", "string"], "examples": [4, "2-4"]}


class SlurmSettings(Struct, frozen=True):
    """The settings that a pool or a job can give. Counts stay text, as the ledger stores them and sbatch takes them."""

    partition: Annotated[
        str | None,
        Key("The partition to submit to, or several for Slurm to choose from.", _read_partitions, TEXT_OR_LIST),
    ] = None
    account: Annotated[str | None, Key("The account to charge, as for sbatch --account.", read_text)] = None
    qos: Annotated[str | None, Key("The quality of service, as for sbatch --qos.", read_text)] = None
    constraint: Annotated[
        str | None, Key("The features that the nodes must have, as for sbatch --constraint.", read_text)
    ] = None
    nodes: Annotated[
        str | None,
        Key("How many nodes an attempt gets: a count, or a range such as 2-4.", _read_node_count, _NODE_COUNT),
    ] = None
    tasks: Annotated[
        str | None, Key("How many tasks an attempt has, as for sbatch --ntasks.", _read_count, WHOLE_NUMBER)
    ] = None
    tasks_per_node: Annotated[
        str | None, Key("How many tasks each node runs, as for sbatch --ntasks-per-node.", _read_count, WHOLE_NUMBER)
    ] = None
    gpu_type: Annotated[str | None, Key("The type of the job's GPUs, as in --gres=gpu:TYPE:2.", read_text)] = None
    memory_per: Annotated[
        str,
        Key(
            "Whether the job's memory is for each node (the default) or for each task.",
            matching("node|task", '"node" or "task"'),
            {"enum": ["node", "task"]},
        ),
    ] = "node"
    setup: Annotated[
        list[str], Key("Lines of bash that run before the command. A pool's come first.", _read_lines, TEXT_OR_LIST)
    ] = []
    # By long name. An empty value is a flag, and None leaves the option out.
    options: Annotated[
        dict[str, str | None],
        Key(
            "Any other sbatch options, by their long names: a list such as [--exclusive], or a mapping.",
            _read_options,
            any_of(TEXT_OR_LIST, MAPPING),
        ),
    ] = {}


class SlurmPoolSettings(SlurmSettings, frozen=True):
    """The settings that a pool can give."""

    poll_interval: Annotated[float, Key("The least time between two polls of Slurm.", read_duration, DURATION)] = 0.0
    containers: Annotated[str, _CONTAINERS] = "auto"
    container_options: Annotated[tuple[str, ...], _CONTAINER_OPTIONS] = ()


def pool_settings(pool: Pool) -> SlurmPoolSettings:
    """Return a pool's own settings."""
    return msgspec.convert(pool.settings, SlurmPoolSettings)


def merge_settings(pool: Pool, job_settings: Mapping[str, Any]) -> SlurmSettings:
    """Return a job's settings laid over its pool's. Its `setup` follows the pool's, and `options` merge by name."""
    merged = {
        **pool.settings,
        **job_settings,
        "setup": [*pool.settings.get("setup", ()), *job_settings.get("setup", ())],
        "options": {**pool.settings.get("options", {}), **job_settings.get("options", {})},
    }
    return msgspec.convert(merged, SlurmSettings)


CAPABILITIES = BackendCapabilities(
    pool_keys=keys_of(SlurmPoolSettings),
    job_keys=keys_of(SlurmSettings),
    runs_images=True,
    software_keys=("setup",),
    submits_ahead=True,
    throttles_tables=True,
    shares_a_disk=True,
)
