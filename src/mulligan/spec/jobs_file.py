"""The top level of a jobs file: its keys, its JSON Schema, and reading every kind of source as one.

A command with its flags, an sbatch script and a mapping from Python are each turned into the jobs file that would say
the same, so the rest of `spec` has only one form to read.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from mulligan.model.commands import fill
from mulligan.model.errors import InputError, input_error
from mulligan.model.jobs import Deadline, PlanSource
from mulligan.model.pools import BackendCapabilities
from mulligan.model.settings import (
    ANYTHING,
    Described,
    JsonSchema,
    Key,
    allowing_nulls,
    any_of,
    mapping_schema,
    named_values_schema,
)
from mulligan.model.text import printable, quoted
from mulligan.spec import dsub, limits, params, sbatch
from mulligan.spec.directives import DirectiveRewriter, find_script_call
from mulligan.spec.files import Folder, decode
from mulligan.spec.job_keys import HOOK_SCHEMA, JOB_KEYS, read_hook, read_learn
from mulligan.spec.nodes import YamlNode, merged, node_of
from mulligan.spec.pools import POOL_KEYS
from mulligan.spec.tables import table_stem

_SMALLEST_FILE = "jobs: {hello: {run: echo hello}}"
_IGNORED_PREFIXES = ("x-", ".")  # Top-level keys that start so are for holding anchors.
_DEFAULT_NAME = "jobs"  # For a source that has neither a file nor a job to be named after.
_JOB_REFERENCE = {"$ref": "#/definitions/job"}
_EMPTY_VALUE = {"type": ["string", "array", "object"], "maxLength": 0, "maxItems": 0, "maxProperties": 0}


def _read_deadline(node: YamlNode) -> Deadline:
    """Read a duration, a time of day, or a date and time."""
    text = node.nonblank_text().strip()
    if clock := re.fullmatch(r"([01]?[0-9]|2[0-3]):([0-5][0-9])", text):
        return Deadline(clock=(int(clock[1]), int(clock[2])))
    if not re.match(r"[0-9]{4}-[0-9]{2}-", text):
        return Deadline(after=node.positive_duration())
    try:
        return Deadline(at=datetime.fromisoformat(text).timestamp())
    except (ValueError, OverflowError):
        raise node.error(f"{quoted(text)} is not a time. Write it like 8h, 06:00 or 2027-01-05T06:00Z.") from None


def _read_cost(node: YamlNode) -> float:
    return node.with_value(node.text().removeprefix("$")).number(expected="an amount of money")


# `Pools` and `JobSettingsReader` read what is inside `jobs`, `defaults`, `pools` and `bundle`.
TOP_KEYS = {
    "jobs": Key("The jobs, by name. A name can be any text.", YamlNode.mapping, named_values_schema(_JOB_REFERENCE)),
    "defaults": Key("[Job keys](#job-keys) that every job inherits.", YamlNode.mapping, _JOB_REFERENCE),
    "pools": Key(
        "[Places to run](#pools-and-ladders), by name. Without this key there is one pool, `local`.", YamlNode.mapping
    ),
    "params": Key(
        "[Values for the whole run](#params), by name, each with its default if it has one.",
        params.read_declared,
        params.PARAMS_SCHEMA,
    ),
    "name": Key("The run's name. The default is the file's name without its extension.", YamlNode.nonblank_text),
    "notify": Key(
        "A [hook](#hooks) that gets JSON on its standard input when a job gives up, and when the run ends.",
        read_hook,
        HOOK_SCHEMA,
    ),
    "deadline": Key(
        "[When the run should have ended](learning.md): a duration, a time of day, or a date and time.",
        _read_deadline,
        {"type": ["string", "number"], "examples": ["8h", "06:00", "2027-01-05T06:00Z"]},
    ),
    "max_cost": Key(
        "Stops launching attempts once the run [has spent this much](learning.md).",
        _read_cost,
        {"type": ["number", "string"], "minimum": 0},
    ),
    "learn": Key("Short for `learn` under `defaults`.", read_learn, JOB_KEYS["learn"].schema),
    "bundle": Key("Short for `bundle` under `defaults`.", YamlNode.plain, JOB_KEYS["bundle"].schema),
}


class JobsFile(Struct, frozen=True):
    """A source in the form of a jobs file."""

    folder: Folder  # Where its relative paths start.
    keys: dict[str, YamlNode]  # Its top-level keys that are not null. It always has `name`.
    params: Mapping[str, str] = {}

    @property
    def jobs(self) -> dict[str, YamlNode]:
        return self.keys["jobs"].mapping() if "jobs" in self.keys else {}

    def read(self, key: str) -> Any:
        """Return the value of a top-level key, or None if it is not given."""
        return TOP_KEYS[key].read(self.keys[key]) if key in self.keys else None


def read_source(source: PlanSource, warnings: list[str]) -> JobsFile:
    """Return a source as a jobs file, with the `#SBATCH` lines of its scripts written out as their jobs' keys."""
    folder = Folder(source.directory)
    if source.document is not None:
        keys = _keys_of_document(source.document, source.accepts_jobs)
    elif source.file is None:
        keys = _keys_of_command(source, folder, warnings)
    else:
        text = _read_text(source.file, folder)
        if sbatch.is_script(source.file, text):
            return JobsFile(folder, sbatch.as_jobs_file(source.file, text), params.resolve(None, source.params))
        path = os.path.abspath(os.path.join(source.directory, source.file))
        folder = Folder(os.path.dirname(path), os.path.dirname(source.file))
        keys = _keys_of_file(source.file, text, source.accepts_jobs, warnings)
    declared = None
    if source.file is not None or source.document is not None:
        declared = params.read_declared(keys["params"]) if "params" in keys else {}
    values = params.resolve(declared, source.params)
    return JobsFile(folder, DirectiveRewriter(keys, source, folder).rewrite_file(), values)


def is_sbatch_source(source: PlanSource) -> bool:
    """Return True if the work is an sbatch script. As under sbatch, to run one again is to submit it again."""
    if source.file is None:
        return _is_array(source)
    if source.file.endswith((".yaml", ".yml", ".json")):
        return False
    try:
        return sbatch.is_script(source.file, _read_text(source.file, Folder(source.directory)))
    except InputError:
        return False


def with_array(source: PlanSource) -> PlanSource:
    """Make a single command's script its table, if that script has an `--array` and runs on Slurm.

    Such a command is many jobs, so it must not be treated as a single command.
    """
    words = _command_words(source)
    if not (words and source.is_single_command and source.backend == "slurm"):
        return source
    call = find_script_call(words, source.directory)
    return replace(source, table=call.word) if call and sbatch.has_array(call.text) else source


def _command_words(source: PlanSource) -> list[str]:
    return [*source.command, *dsub.command_words(source)]


def _is_array(source: PlanSource) -> bool:
    """Return True if the table is the command's own sbatch script, as `with_array` makes it."""
    if source.table is None or source.table not in _command_words(source):
        return False
    return bool(sbatch.read_if_script(os.path.join(source.directory, source.table)))


def _read_text(file: str, folder: Folder) -> str:
    """Return the text of what was given as the jobs file. An sbatch script is run as it is, so it is not decoded."""
    script = sbatch.read_if_script(folder.locate(file))
    if script and sbatch.is_script(file, script):
        return script
    try:
        return decode(folder.read(file, limits.JOBS_FILE_BYTES), file)
    except ValueError as error:
        from shutil import which

        hint = f" To run the command, write `-- {file}`." if which(file) else ""
        raise input_error(f"the jobs file {error}{hint}") from None


def _keys_of_file(file: str, text: str, may_be_empty: bool, warnings: list[str]) -> dict[str, YamlNode]:
    """Parse a jobs file, and return its top-level keys. The run is named after the file, unless it has a `name`."""
    from mulligan.spec.yaml_parser import parse_document  # A single command starts faster without PyYAML.

    root = parse_document(text, file, warnings)
    if isinstance(root.value, str):
        problem = f"this is not a jobs file, which looks like `{_SMALLEST_FILE}`."
        raise root.error(f"{problem} To run a command, put -- first.")
    stem = os.path.splitext(os.path.basename(file))[0]
    return {"name": root.with_value(printable(stem)), **_checked_keys(root, may_be_empty)}


def _keys_of_document(document: str, may_be_empty: bool) -> dict[str, YamlNode]:
    """Read a jobs file's contents from JSON. The run is named after its first job, unless it has a `name`."""
    keys = _checked_keys(node_of(json.loads(document), "the jobs"), may_be_empty)
    job_names = keys["jobs"].mapping() if "jobs" in keys else {}
    return {"name": YamlNode(printable(next(iter(job_names), _DEFAULT_NAME)), "name"), **keys}


def _checked_keys(root: YamlNode, may_be_empty: bool) -> dict[str, YamlNode]:
    """Return the top-level keys that are not null. Refuse an unknown one, and a file that lacks jobs."""
    keys = {}
    for name, node in root.mapping(f"`{_SMALLEST_FILE}`").items():
        if name not in TOP_KEYS and not name.startswith(_IGNORED_PREFIXES):
            is_job = isinstance(node.value, dict) and "run" in node.value
            advice = ' Indent jobs under "jobs".' if is_job else ""
            raise node.unknown_key_error("at the top of the file", TOP_KEYS, advice)
        if node.value is not None:
            keys[name] = node
    jobs = keys["jobs"].mapping("{hello: {run: echo hello}}") if "jobs" in keys else {}
    if len(jobs) > limits.JOBS:  # The graph would refuse them too, but only after reading each.
        raise list(jobs.values())[limits.JOBS].error(limits.TOO_MANY_JOBS.format(limits.JOBS))
    if not (jobs or may_be_empty):
        raise keys.get("jobs", root).error(f"there are no jobs in this file. The smallest is `{_SMALLEST_FILE}`.")
    if "bundle" in keys:
        bundle_only = YamlNode({"bundle": keys["bundle"]}, "defaults", root.file, keys["bundle"].line)
        keys["defaults"] = merged(bundle_only, keys.get("defaults", bundle_only))
    return keys


def _keys_of_command(source: PlanSource, folder: Folder, warnings: list[str]) -> dict[str, YamlNode]:
    """Return the jobs file that says the same as a command and its flags. It is named after the table or program."""
    if source.accepts_jobs and not (source.command or source.table or source.dsub):
        return {"name": YamlNode(_DEFAULT_NAME, "name")}
    job = _command_keys(source) | _table_keys(source)
    program = os.path.basename(next(iter(source.command), "") or job.get("script", "")).strip()
    table = fill(source.table or "", source.params)
    name = printable(table_stem(table, folder) or program or "command")[: limits.NAME_LENGTH]
    job, pools = dsub.apply_flags(source, job, warnings)
    return node_of({"name": name, "pools": pools, "jobs": {name: job}}, "the flags").mapping()


def _command_keys(source: PlanSource) -> dict[str, Any]:
    """Return the job keys that say what a command line runs. Refuse one that has no command."""
    if dsub.has_own_command(source):
        return dsub.command_keys(source)
    if not source.command or not source.command[0]:
        raise input_error("there is nothing to run. Give a jobs file, or a command after --.")
    return {"run": list(source.command)}


def _table_keys(source: PlanSource) -> dict[str, Any]:
    """Return the job keys for `--each` or `--tasks`. A single command is retried even if its error repeats."""
    if source.table is None:
        return {"retry": {"stop_on_repeat": "false"}}
    if _is_array(source):
        return {}  # The script's own `--array` gives the rows.
    if tasks := dsub.tasks_keys(source):
        return tasks
    if source.key is None:
        return {"each": source.table}
    return {"each": source.table, "key": source.key.split(",") if "," in source.key else source.key}


def json_schema(backends: Mapping[str, BackendCapabilities]) -> dict[str, Any]:
    """Return the JSON Schema of a jobs file, for editors. It never refuses a file that `check` would take."""
    job_keys: dict[str, Described] = dict(JOB_KEYS)
    for name, capabilities in backends.items():
        schema = mapping_schema(_relaxed(capabilities.job_keys))
        job_keys[name] = Key(f"This job's settings for {name}.", YamlNode.plain, schema)
    top_keys = TOP_KEYS | {"pools": replace(TOP_KEYS["pools"], schema=named_values_schema(_pool_schema(backends)))}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A mulligan jobs file",
        **mapping_schema(top_keys),
        "patternProperties": {r"^(x-|\.|<<$)": ANYTHING},
        "required": ["jobs"],
        "definitions": {"job": mapping_schema(job_keys)},
    }


def _pool_schema(backends: Mapping[str, BackendCapabilities]) -> JsonSchema:
    """Return the schema of a pool of any backend. A key that several backends have may take the form of any."""
    owners: defaultdict[str, dict[str, Key]] = defaultdict(dict)
    for backend, capabilities in backends.items():
        for name, key in _relaxed(capabilities.pool_keys).items():
            owners[name][backend] = key
    keys = POOL_KEYS | {"backend": replace(POOL_KEYS["backend"], schema=any_of({"enum": list(backends)}, _EMPTY_VALUE))}
    for name, by_backend in owners.items():
        description = " ".join(f"On {backend}: {key.description}" for backend, key in by_backend.items())
        keys.setdefault(name, Key(description, YamlNode.plain, any_of(*(key.schema for key in by_backend.values()))))
    return mapping_schema(keys)


def _relaxed(backend_keys: Mapping[str, Key]) -> dict[str, Key]:
    return {name: replace(key, schema=allowing_nulls(key.schema)) for name, key in backend_keys.items()}
