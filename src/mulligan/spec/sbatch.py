"""Reading the `#SBATCH` lines of a script as sbatch reads them, and turning them into the keys of a job."""

import os
import re
import shlex
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from msgspec import Struct

from mulligan.model.errors import input_error
from mulligan.model.resources import DAY, HOUR, MINUTE
from mulligan.model.text import printable
from mulligan.spec import limits
from mulligan.spec.nodes import YamlNode, merged

# fmt: off
_LONG_NAMES = {
    "a": "array", "A": "account", "b": "begin", "B": "extra-node-info", "c": "cpus-per-task", "C": "constraint",
    "d": "dependency", "D": "chdir", "e": "error", "F": "nodefile", "G": "gpus", "H": "hold", "i": "input",
    "J": "job-name", "k": "no-kill", "L": "licenses", "m": "distribution", "M": "clusters", "n": "ntasks",
    "N": "nodes", "o": "output", "O": "overcommit", "p": "partition", "q": "qos", "Q": "quiet",
    "s": "oversubscribe", "S": "core-spec", "t": "time", "v": "verbose", "w": "nodelist", "W": "wait", "x": "exclude",
}
# fmt: on
_SYNONYMS = {"workdir": "chdir", "tasks-per-node": "ntasks-per-node", "mem-per-node": "mem", "cluster": "clusters"}
# The options that have a key of their own in the Slurm backend's settings. The rest go under its `options`.
_SLURM_KEYS = {"partition": "partition", "nodes": "nodes", "ntasks": "tasks", "ntasks-per-node": "tasks_per_node"}
# The options that mulligan acts on, and so must recognise when they are abbreviated.
_INTERPRETED = (
    *("time", "mem", "mem-per-cpu", "cpus-per-task", "output", "error", "input", "open-mode", "job-name", "array"),
    *("chdir", "dependency", "signal", "mail-type", "requeue", "no-requeue", *_SLURM_KEYS),
)
_SHORT_FLAGS = "HOQsvW"  # They take no value, so another short option may follow in the same word.
_MIN_ABBREVIATION_LENGTH = 3
_IGNORED = ("requeue", "no-requeue", "wait", "parsable", "quiet", "verbose")  # mulligan decides these itself.
# Blank lines and comments, and then an `#SBATCH` line. sbatch stops looking at the first command.
_HEADER = r"(?:[ \t\r]*+(?:#(?!SBATCH\b).*+)?\n|[ \t]++#.*+\n)*+#SBATCH\b"
_HEADER_LENGTH = 64 * 1024
_INDEX_RANGE = r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?"


class _Array(Struct, frozen=True):
    """An `--array`. Each of its tasks becomes a job of its own, which sees the variables that it would have seen."""

    indices: list[str]
    env: dict[str, str]
    max_running: str


def is_script(file: str, text: str) -> bool:
    """Return True if a file that was given as the jobs file is really an sbatch script."""
    if file.endswith((".sbatch", ".slurm")):
        return True
    is_yaml = file.endswith((".yaml", ".yml")) or re.search(r"(?m)^jobs:", text)
    return re.search(r"(?m)^#SBATCH\b", text) is not None and (text.startswith("#!") or not is_yaml)


def read_if_script(path: str) -> str | None:
    """Return a file's text if it has `#SBATCH` lines that sbatch would read.

    The file may be any program, even a binary one, so only its start is read until such a line is found. Bytes that
    are not UTF-8 are replaced, since they matter only in an option, where `read_directives` refuses them.
    """
    with suppress(OSError, ValueError):
        if stat.S_ISREG(os.stat(path).st_mode):
            with open(path, encoding="utf-8", errors="replace") as file:
                start = file.read(_HEADER_LENGTH)
                return start + file.read(limits.JOBS_FILE_BYTES) if re.match(_HEADER, start) else None
    return None


def has_array(text: str) -> bool:
    return re.search(r"(?m)^#SBATCH\b[^#\n]*\s(?:-a|--arr)", text) is not None


def as_jobs_file(file: str, text: str) -> dict[str, YamlNode]:
    """Return the top-level keys of a jobs file that runs this script on Slurm, with sbatch's defaults."""
    if not text.startswith("#!"):
        advice = " Move that line to the very top." if re.search(r"(?m)^[ \t]*#!", text) else ""
        raise input_error(f"an sbatch script must start with a first line such as #!/bin/bash.{advice}", file, 1)
    if re.search(r"(?m)^#PBS\b", text) and not re.match(_HEADER, text):
        raise input_error("mulligan cannot read #PBS lines. Write them as #SBATCH lines.", file, 1)
    keys = read_directives(file, text)
    name = printable(os.path.splitext(os.path.basename(file))[0])
    output = "slurm-%A_%a.out" if "each" in keys else "slurm-%j.out"
    defaults = {"script": file, "slurm": {"options": {"job-name": os.path.basename(file), "output": output}}}
    job = merged(_node_in(file, defaults, name), _node_in(file, keys, name))
    pools = {"slurm": {"backend": "slurm"}}
    return _node_in(file, {"name": name, "pools": pools, "jobs": {name: job}}, "").mapping()


def read_directives(file: str, text: str) -> dict[str, YamlNode]:
    """Turn a script's `#SBATCH` lines into job keys. Each node has the line of the option that it came from."""
    options = _final_options(options_in_script(file, text))
    job: dict[str, Any] = {"workdir": options.pop("chdir", None)}
    if array_node := options.pop("array", None):
        array = array_node.parsed(_parse_array)
        job |= {"each": array.indices, "env": array.env}
        if array.max_running.strip("0"):  # To sbatch, %0 means no limit.
            job["max_running"] = array_node.with_value(array.max_running)
    slurm: dict[str, Any] = {key: options.pop(option) for option, key in _SLURM_KEYS.items() if option in options}
    is_memory_per_cpu = "mem-per-cpu" in options and "mem" not in options
    if is_memory_per_cpu:
        slurm["memory_per"] = "task"
    job["resources"] = _pop_resources(options, is_memory_per_cpu)
    clusters = options.pop("clusters", None)
    if clusters and clusters.text() != os.environ.get("SLURM_CLUSTERS"):
        setting = shlex.quote(f"SLURM_CLUSTERS={clusters.text()}")
        raise clusters.error(
            f"to use this cluster, first `export {setting}`, so that the job is also looked for there."
        )
    job["slurm"] = {**slurm, "options": options}
    return _node_in(file, job, "").mapping()


def _final_options(written: Iterator[YamlNode]) -> dict[str, YamlNode]:
    """Return the options by name. As in sbatch, the last of a repeated option wins, but `--mail-type` adds up."""
    options: dict[str, YamlNode] = {}
    for node in written:
        if node.key == "mail-type" and node.key in options:
            kinds = dict.fromkeys(f"{options[node.key].text()},{node.text()}".upper().split(","))
            options[node.key] = node.with_value(",".join(kind for kind in kinds if kind != "NONE") or "NONE")
        elif node.key not in _IGNORED:
            options[node.key] = node
    return options


def options_in_script(file: str, text: str) -> Iterator[YamlNode]:
    """Yield each option above the script's first command, as a node whose key is the option's long name."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.startswith("#SBATCH"):
            try:
                for name, value in _options_in_line(line.removeprefix("#SBATCH")):
                    yield YamlNode(value, name, file, number)
            except ValueError as error:
                raise input_error(f"this #SBATCH line cannot be read: {error}.", file, number) from None
        elif line.strip() and not line.lstrip().startswith("#"):
            return


def _options_in_line(line: str) -> Iterator[tuple[str, str]]:
    """Yield the long name and the value of each option, or raise ValueError. A flag's value is ""."""
    words = shlex.split(line.rstrip().removesuffix(" \\"), comments=True)  # sbatch ignores a \ at the end.
    while words:
        word = words.pop(0)
        if word in ("hetjob", "packjob"):
            raise ValueError("mulligan cannot run heterogeneous jobs")
        if re.fullmatch(rf"-[{_SHORT_FLAGS}].+", word):
            words.insert(0, f"-{word[2:]}")
            word = word[:2]
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
        elif word[:1] == "-" and word[1:2] in _LONG_NAMES:
            name = _LONG_NAMES[word[1]]
            equals = ""
            value = word[2:]
        else:
            raise ValueError(f'"{word}" is not an option')
        has_value = bool(equals or value)
        if not has_value and words and not words[0].startswith("-"):
            has_value = True
            value = words.pop(0)
        if "\N{REPLACEMENT CHARACTER}" in value:
            raise ValueError("it is not UTF-8. Save the script as UTF-8")
        if value or not has_value:  # A blank left in a template, such as `--mail-user=`, says nothing.
            yield _full_name(name), value


def _full_name(name: str) -> str:
    """Expand an abbreviated option. sbatch takes any beginning of a name that is the beginning of no other."""
    if name in _SYNONYMS:
        return _SYNONYMS[name]
    candidates = [known for known in _INTERPRETED if known.startswith(name)]
    return candidates[0] if len(candidates) == 1 and len(name) >= _MIN_ABBREVIATION_LENGTH else name


def _pop_resources(options: dict[str, YamlNode], is_memory_per_cpu: bool) -> dict[str, YamlNode | None]:
    """Move the options that are sizes out of `options`, and return them as `resources`, so that they can grow."""

    def pop(option: str, parse: Callable[[str], str | None]) -> YamlNode | None:
        if option not in options:
            return None
        amount = options[option].parsed(parse)
        if amount is None and option in ("time", "mem"):
            return None  # This means no limit, or all of each node's memory. It cannot grow, so it stays an option.
        return options.pop(option).with_value(amount)

    cpus = options.pop("cpus-per-task", None)
    sizes = {"cpus": cpus, "time": pop("time", _parse_time), "disk": pop("tmp", _parse_size)}
    if not is_memory_per_cpu:
        return sizes | {"memory": pop("mem", _parse_size)}
    cpu_count = cpus.whole_number(1) if cpus else 1
    return sizes | {"memory": pop("mem-per-cpu", lambda text: _parse_size(text, cpu_count))}


def _parse_size(text: str, multiplier: int = 1) -> str | None:
    """Return one of sbatch's sizes as a jobs file would write it, or None for zero. The default unit is M."""
    match = re.fullmatch(r"(\d{1,15})(?:([KMGT])B?)?", text.upper())
    if not match:
        raise ValueError(f'"{text}" is not a size that sbatch takes. Write a whole number, like 1500M or 4G.')
    amount = int(match[1]) * multiplier
    return f"{amount}{match[2] or 'M'}" if amount else None


def _parse_time(text: str) -> str | None:
    """Return one of sbatch's times as a jobs file would write it, or None if it means no limit."""
    if text.lower() in ("unlimited", "infinite", "-1"):
        return None
    match = re.fullmatch(r"(?:(\d{1,6})-)?(\d{1,9}(?::\d{1,9}){0,2})", text)
    if not match:
        raise ValueError(f'"{text}" is not a time that sbatch takes. Write it like 90, 1:30:00 or 2-12.')
    days, clock = match.groups()
    parts = [int(part) for part in clock.split(":")]
    units = [HOUR, MINUTE, 1]
    if not days and len(parts) < len(units):  # Then it starts with minutes.
        units.remove(HOUR)
    seconds = int(days or 0) * DAY + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return f"{seconds}s" if seconds else None


def _parse_array(text: str) -> _Array:
    """Read the value of `--array`, such as `1,5-9:2%4`, or raise ValueError."""
    spans, _, max_running = text.strip("[]").partition("%")
    ranges = [_parse_index_range(span) for span in spans.split(",")]
    if not all(ranges) or sum(map(len, ranges)) > limits.JOBS:
        raise ValueError(f'"{text}" is not a list of up to {limits.JOBS:,} indices. Write it like 1-100 or 1,5-9:2%4.')
    indices = sorted({index for span in ranges for index in span})
    facts = {"ID": "{item}", "COUNT": len(indices), "MIN": indices[0], "MAX": indices[-1], "STEP": ranges[0].step}
    env = {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in facts.items()}
    return _Array(list(map(str, indices)), env, max_running)


def _parse_index_range(span: str) -> range:
    """Return the indices in `FIRST[-LAST[:STEP]]`, or none if the text is not of that form."""
    match = re.fullmatch(_INDEX_RANGE, span)
    if not match:
        return range(0)
    first, last, step = match.groups()
    return range(int(first), int(last or first) + 1, int(step or 1))


def _node_in(file: str, value: Any, key: str) -> YamlNode:
    """Make a node of the script from plain values and other nodes. Those keep their lines, and None is left out."""
    if isinstance(value, YamlNode):
        return YamlNode(value.value, key, file, value.line)
    if isinstance(value, dict):
        value = {name: _node_in(file, item, name) for name, item in value.items() if item is not None}
    elif isinstance(value, list):
        value = [_node_in(file, item, key) for item in value]
    return YamlNode(value, key, file, 1)
