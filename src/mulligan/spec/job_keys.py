"""The keys of a job, in one table that the reader, the JSON Schema and the reference all use.

To add a key, give `JobSpec` a field and add a line to `JOB_KEYS`. A test then shows the row to add to the reference.
A key that backends act on also needs a field of `Launch`, which `engine/launch_builder.py` fills.
"""

import os
import re
from collections.abc import Callable, Hashable, Mapping
from enum import Enum, auto
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from mulligan.model.commands import placeholders
from mulligan.model.jobs import Hook, JobSpec, Script, TimeWarning
from mulligan.model.resources import DIMENSIONS, NO_RESOURCES, Resources
from mulligan.model.retry import ALL_FEATURES, LearningFeature
from mulligan.model.settings import (
    BOOLEAN,
    DURATION,
    TEXT,
    TEXT_OR_LIST,
    WHOLE_NUMBER,
    JsonSchema,
    Key,
    any_of,
    mapping_schema,
    named_values_schema,
    one_or_list,
)
from mulligan.model.text import quoted, suggestion
from mulligan.model.transfers import is_url
from mulligan.spec import limits
from mulligan.spec.files import Folder
from mulligan.spec.nodes import YamlNode, merged
from mulligan.spec.pools import LADDER_SCHEMA, RESOURCE_KEYS, Pools, resource_fields
from mulligan.spec.retries import RETRY_SCHEMA, RULES_SCHEMA, read_retry, read_rules
from mulligan.spec.transfers import BUNDLE_SCHEMA, FILES_SCHEMA, VARIABLE_NAME, read_bundle, read_outputs_in_place

_MAX_CACHED_VALUES = 1000
_CATCHABLE_SIGNALS = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "URG", "XCPU")
# For keys that other tools have, which are too unlike ours for a spelling suggestion.
_UNKNOWN_KEY_ADVICE = {
    **dict.fromkeys(["command", "cmd", "shell"], ' Did you mean "run"?'),
    **dict.fromkeys(["after", "depends", "depends_on", "dependencies", "deps", "requires"], ' Did you mean "needs"?'),
    **dict.fromkeys(["cwd", "dir", "directory"], ' Did you mean "workdir"?'),
    **dict.fromkeys(["foreach", "matrix", "table"], ' Did you mean "each"?'),
    **dict.fromkeys(DIMENSIONS, ' It goes under "resources".'),
    "timeout": " Write `resources: {time: 30m}`.",
    "source": ' Did you mean "sources"?',
    "environment": ' Did you mean "env"?',
    "retries": ' Did you mean "retry"?',
    "backend": ' It goes in a pool, under "pools".',
}


class Sizes(Struct, frozen=True):
    """A job's `resources:`, in which an amount may come from a column."""

    fixed: Resources = NO_RESOURCES
    by_row: Mapping[str, str] = {}  # Templates, by dimension. Where a row is blank, `fixed` holds.
    has_auto_memory: bool = False


class JobSettings(Struct, frozen=True):
    """What the keys of one job, or of `defaults:`, say, before flags are applied and tables are read."""

    written: Mapping[str, YamlNode] = {}  # By key, with what is inherited. Messages take their lines from here.
    spec: JobSpec = JobSpec(name="", command=(), ladder=())  # Holds each key that goes straight to a JobSpec's field.
    resources: Sizes = Sizes()
    each: YamlNode | None = None
    key: YamlNode | None = None
    group_by: YamlNode | None = None
    tasks: YamlNode | None = None
    inputs: YamlNode | None = None
    needs: tuple[str, ...] = ()
    after_any: tuple[str, ...] = ()
    rerun: bool | None = None
    allow_empty: bool = False


NO_SETTINGS = JobSettings()
_SPEC_FIELDS = frozenset(JobSpec.__struct_fields__)


class TextRole(Enum):
    """How the `{placeholders}` in a piece of text are treated, which decides what is a mistake there."""

    SHELL = auto()  # A shell parses it, so they are never filled.
    ARGUMENT = auto()  # They are filled, but other braces may be meant for the program.
    CODE = auto()  # The same, for a program that is known to have braces of its own, such as awk.
    PATH = auto()  # They are filled, and each must be known.
    ROW = auto()  # They are filled before there is an attempt, so only from columns.
    COMMAND = auto()  # For a key that holds a whole command, each part of which has one of the first three roles.


class Inheritance(Enum):
    """How a job's value for a key meets the value in `defaults:`."""

    MERGED = auto()  # Mappings are merged at every depth, and anything else replaces the default.
    COMBINED = auto()  # The key's reader combines the job's value with the default.


class JobKey(Struct, frozen=True):
    """One key of a job: what it is for, how it is read and inherited, and what an editor should accept."""

    description: str  # In Markdown, with links relative to the reference.
    read: "Callable[[YamlNode, JobSettingsReader], Any]"
    schema: JsonSchema
    field: str | None = None  # The field of JobSpec or JobSettings that it sets, if that is not its own name.
    inheritance: Inheritance = Inheritance.MERGED
    replaces: str | None = None  # A key that sets the same field, so that a job cannot have both.
    role: TextRole | None = None  # None if it has no placeholders.
    is_cached: bool = False  # A generated file repeats it for every job, so equal values are read once and shared.


class JobSettingsReader:
    """Reads jobs' keys over the settings that they inherit.

    Only a job's own keys are read, so what it inherits is shared and costs nothing.
    """

    def __init__(self, pools: Pools, folder: Folder, inherited: JobSettings = NO_SETTINGS) -> None:
        self.pools = pools
        self.folder = folder
        self.inherited = inherited
        self._scripts: dict[str, Script] = {}
        self._cache: dict[Hashable, Any] = {}

    def read(self, job_node: YamlNode) -> JobSettings:
        """Return the settings of one item under `jobs:`, or of `defaults:`."""
        own = job_node.mapping("{run: echo hello}")
        written = dict(self.inherited.written)
        spec_changes: dict[str, Any] = {}
        changes: dict[str, Any] = {}
        for name, node in own.items():
            written[name] = node if name == "each" else merged(written.get(name), node)  # Grids are not merged.
            key = JOB_KEYS.get(name)
            if key is None:
                others = spec_changes.get("settings", self.inherited.spec.settings)
                spec_changes["settings"] = self._with_backend_settings(others, written[name], job_node)
                continue
            if key.replaces in written and written[key.replaces].value is not None:
                if node.value is None:
                    continue  # To unset `run` leaves `script` alone.
                _refuse_both(node, own.get(key.replaces))
                del written[key.replaces]
            field = key.field or name
            target = spec_changes if field in _SPEC_FIELDS else changes
            to_read = written[name] if key.inheritance is Inheritance.MERGED else node
            target[field] = _unset_value(field) if node.value is None else self._read_key(key, to_read)
        return replace(self.inherited, written=written, spec=replace(self.inherited.spec, **spec_changes), **changes)

    def read_script(self, node: YamlNode) -> Script:
        """Read `script:`, and take a digest of the file. Each file is read only once."""
        from hashlib import sha256

        path = node.nonblank_text()
        if "\n" in path or (" " in path and not os.path.exists(self.folder.locate(path))):
            raise node.error(f'"script" names one file, and there is no file {quoted(path)}. For a command, use "run".')
        if path not in self._scripts:
            contents = node.parsed(lambda path: self.folder.read_script(path, limits.JOBS_FILE_BYTES))
            self._scripts[path] = Script(path, sha256(contents).hexdigest())
        return self._scripts[path]

    def forget_scripts(self) -> None:
        """Make `read_script` read each file again, since it may have been edited."""
        self._scripts.clear()

    def _read_key(self, key: JobKey, node: YamlNode) -> Any:
        if not key.is_cached:
            return key.read(node, self)
        cache_key = (node.key, node.cache_key())
        if cache_key not in self._cache:
            if len(self._cache) == _MAX_CACHED_VALUES:
                self._cache.clear()
            self._cache[cache_key] = key.read(node, self)
        return self._cache[cache_key]

    def _with_backend_settings(self, others: Mapping[str, Any], node: YamlNode, job_node: YamlNode) -> dict[str, Any]:
        """Read a key that is not in JOB_KEYS, which must name a backend, and add it to the other backends' settings."""
        if not self.pools.is_backend(node.key):
            known = [*JOB_KEYS, *self.pools.backends]
            raise node.unknown_key_error(f"under {quoted(job_node.key)}", known, _UNKNOWN_KEY_ADVICE.get(node.key, ""))
        settings = {**others, node.key: self.pools.read_job_settings(node)}
        return {backend: keys for backend, keys in settings.items() if keys}


def _unset_value(field: str) -> Any:
    return getattr(NO_SETTINGS.spec if field in _SPEC_FIELDS else NO_SETTINGS, field)


def _refuse_both(node: YamlNode, rival: YamlNode | None) -> None:
    if rival is not None and rival.value is not None:
        raise node.error(f'"{node.key}" and "{rival.key}" cannot both be given. Remove one of them.')


def read_command(node: YamlNode) -> str | tuple[str, ...]:
    """Read a command: text for a shell, or a list of arguments."""
    if isinstance(node.value, str):
        return node.nonblank_text()
    if not isinstance(node.value, list):
        raise node.must_be("a shell command or a list of arguments")
    if not node.value or not node.value[0].text():
        raise node.error(f"{quoted(node.key)} names no program. Put one first in the list.")
    return tuple(item.text() for item in node.value)


_HOOK_KEYS = {
    "run": Key("The hook's command.", read_command, TEXT_OR_LIST),
    "time": Key("The hook's time limit. The default is 5m.", YamlNode.positive_duration, DURATION),
}
HOOK_SCHEMA = any_of(TEXT_OR_LIST, mapping_schema(_HOOK_KEYS))


def read_hook(node: YamlNode) -> Hook:
    """Read a hook: a command, or a mapping of `run` and `time`."""
    if not isinstance(node.value, dict):
        return Hook(read_command(node))
    written = node.read(_HOOK_KEYS, "")
    if "run" not in written:
        raise node.error(f'{quoted(node.key)} has no "run". Write it like {{run: ./tidy.sh, time: 10m}}.')
    return Hook(written.pop("run"), **written)


_LEARN_KEYS = {
    feature.value: Key(f"`false` switches off `{feature}`.", YamlNode.boolean, BOOLEAN) for feature in LearningFeature
}


def read_learn(node: YamlNode) -> frozenset[LearningFeature]:
    """Return the features that `learn:` leaves on."""
    if not isinstance(node.value, dict):
        return ALL_FEATURES if node.boolean() else frozenset()
    written = node.read(_LEARN_KEYS, "{breaker: false}")
    return frozenset(feature for feature in LearningFeature if written.get(feature, True))


def _read_signal(node: YamlNode) -> str:
    name = node.text().upper().removeprefix("SIG")
    if name not in _CATCHABLE_SIGNALS:
        raise node.error(f"{quoted(node.text())} cannot be a warning.{suggestion(name, _CATCHABLE_SIGNALS, 'signals')}")
    return name


_WARNING_KEYS = {
    "before": Key("How long before the time limit to send the signal.", YamlNode.positive_duration, DURATION),
    "signal": Key("The default is USR1.", _read_signal, {"type": "string", "examples": list(_CATCHABLE_SIGNALS)}),
}


def _read_warning(node: YamlNode) -> TimeWarning:
    if not isinstance(node.value, dict):
        return TimeWarning(node.positive_duration())
    written = node.read(_WARNING_KEYS, "{before: 2m, signal: USR1}")
    if "before" not in written:
        raise node.error('this warning has no "before". Write it like {before: 2m, signal: USR1}.')
    return TimeWarning(**written)


def _read_distinct_texts(node: YamlNode) -> tuple[str, ...]:
    return tuple(dict.fromkeys(item.nonblank_text() for item in node.items()))


def _read_sources(node: YamlNode) -> tuple[str, ...]:
    for item in node.items():
        if is_url(item.nonblank_text()):
            raise item.error('"sources" are files that are read in place. A URL goes under "inputs".')
    return _read_distinct_texts(node)


def _read_env(node: YamlNode) -> dict[str, str]:
    for name, field in node.mapping("{NAME: value}").items():
        if not re.fullmatch(VARIABLE_NAME, name):
            raise field.error(f"{quoted(name)} cannot name a variable. Use letters, digits and _, as in `NAME: value`.")
    return {name: field.text() for name, field in node.mapping().items() if field.value is not None}


def _read_sizes(node: YamlNode, inherited: Sizes) -> Sizes:
    """Read `resources:` over the inherited sizes. An amount may be a template, and memory may be `auto`."""
    fields = resource_fields(node)
    by_row = {name: text for name, text in inherited.by_row.items() if name not in node.mapping()}
    fixed: dict[str, Any] = {name: None for name in node.mapping() if name not in fields}
    is_auto = inherited.has_auto_memory and "memory" not in node.mapping()
    if "memory" in fields and (auto := re.fullmatch(r"(?i)auto(?: +(?:from +)?(.+))?", fields["memory"].text())):
        is_auto = True
        memory = fields.pop("memory")
        if auto[1]:
            fields["memory"] = memory.with_value(auto[1])
    for name, field in fields.items():
        if "{" in field.text() and placeholders(field.text()):
            by_row[name] = field.text()
        else:
            fixed[name] = RESOURCE_KEYS[name].read(field)
    return Sizes(replace(inherited.fixed, **fixed), by_row, is_auto)


def _alone(read: Callable[[YamlNode], Any]) -> Callable[[YamlNode, JobSettingsReader], Any]:
    """Adapt a reader that needs nothing but the node."""
    return lambda node, _: read(node)


def _keep_node(node: YamlNode, _: JobSettingsReader) -> YamlNode:
    """Keep a value as written, for a key that is read together with others."""
    return node


# In a job, any amount can be text such as "{threads}".
_SIZES_SCHEMA = mapping_schema(
    {
        name: replace(key, schema=any_of(key.schema, {"type": "string", "pattern": r"\{"}))
        for name, key in RESOURCE_KEYS.items()
    }
)

_TABLE_SCHEMA = one_or_list(any_of(TEXT, named_values_schema(TEXT)))

JOB_KEYS = {
    "run": JobKey(
        "The command: a string, which `bash -e -o pipefail` runs, or a list of arguments, which runs without a shell.",
        _alone(read_command),
        TEXT_OR_LIST,
        field="command",
        replaces="script",
        role=TextRole.COMMAND,
    ),
    "script": JobKey(
        "A file to run in place of `run`. On Slurm, its [`#SBATCH` lines](../guide/slurm.md#existing-scripts) apply.",
        lambda node, reader: reader.read_script(node),
        TEXT,
        field="command",
        replaces="run",
    ),
    "each": JobKey(
        "Makes one job for each row of a [table](tables.md): a file, a list, a range, a glob or a grid.",
        _keep_node,
        any_of(_TABLE_SCHEMA, named_values_schema(_TABLE_SCHEMA)),
    ),
    "key": JobKey(
        "The column, or list of columns, that names the rows. Each job is called `NAME/KEY`.", _keep_node, TEXT_OR_LIST
    ),
    "group_by": JobKey(
        "Makes one job for each [group of rows](tables.md#gathering-by-a-column) that agree in these columns.",
        _keep_node,
        TEXT_OR_LIST,
    ),
    "tasks": JobKey(
        "A [dsub tasks file](../guide/dsub.md), or `[FILE, M-N]`, in place of `each`.", _keep_node, TEXT_OR_LIST
    ),
    "allow_empty": JobKey("`true` if the job's table may have no rows.", _alone(YamlNode.boolean), BOOLEAN),
    "max_running": JobKey(
        "The most rows of the job's table that run at once, in all pools together.",
        lambda node, _: node.whole_number(minimum=1),
        WHOLE_NUMBER,
    ),
    "needs": JobKey(
        "The jobs that must succeed first. A table's name stands for all of its rows.",
        _alone(_read_distinct_texts),
        TEXT_OR_LIST,
        role=TextRole.ROW,
    ),
    "after_any": JobKey(
        "The jobs that must end first, however they end.", _alone(_read_distinct_texts), TEXT_OR_LIST, role=TextRole.ROW
    ),
    "resources": JobKey(
        "What the first attempt asks for: `cpus`, `memory`, `time`, `disk`, `gpus` and `gpu_memory`.",
        lambda node, reader: _read_sizes(node, reader.inherited.resources),
        _SIZES_SCHEMA,
        inheritance=Inheritance.COMBINED,
        role=TextRole.ROW,
        is_cached=True,
    ),
    "pool": JobKey(
        "The one pool that the job runs in. Where there are several pools, a job needs this or `ladder`.",
        lambda node, reader: reader.pools.ladder_of_one(node),
        TEXT,
        field="ladder",
        replaces="ladder",
    ),
    "ladder": JobKey(
        "The [pools that the job may use](#pools-and-ladders), cheapest first.",
        lambda node, reader: reader.pools.ladder(node),
        LADDER_SCHEMA,
        replaces="pool",
        is_cached=True,
    ),
    "retry": JobKey(
        "How failures are [retried](#retry): one count, or a budget for each cause.",
        lambda node, reader: read_retry(node, reader.inherited.spec.retry),
        RETRY_SCHEMA,
        inheritance=Inheritance.COMBINED,
        is_cached=True,
    ),
    "rules": JobKey(
        "[Your own diagnoses](#rules). The first one that matches a failure wins.",
        lambda node, reader: read_rules(node) + reader.inherited.spec.rules,
        RULES_SCHEMA,
        inheritance=Inheritance.COMBINED,
        is_cached=True,
    ),
    "inputs": JobKey(
        "Files or URLs to [copy in](../guide/staging.md) before the command.",
        _keep_node,
        FILES_SCHEMA,
        role=TextRole.PATH,
    ),
    "outputs": JobKey(
        "Files or directories that [each attempt must write](results.md#outputs). "
        "URLs and named outputs are [published](../guide/staging.md).",
        _alone(read_outputs_in_place),
        FILES_SCHEMA,
        role=TextRole.PATH,
    ),
    "keep_outputs": JobKey(
        "`true` leaves the outputs in place before and after an attempt, so that the job can resume or update them.",
        _alone(YamlNode.boolean),
        BOOLEAN,
        field="keeps_outputs",
    ),
    "sources": JobKey(
        "Files, directories or globs that the job reads in place. "
        "A change to one makes the job [stale](results.md#stale-jobs).",
        _alone(_read_sources),
        TEXT_OR_LIST,
        role=TextRole.PATH,
    ),
    "logs": JobKey(
        "[Files that the job logs to](#log-files), which are diagnosed with its own output.",
        _alone(_read_distinct_texts),
        TEXT_OR_LIST,
        role=TextRole.PATH,
    ),
    "rerun": JobKey("`false` if the job must not run again when it is stale.", _alone(YamlNode.boolean), BOOLEAN),
    "env": JobKey(
        "Environment variables. No shell reads the values, so `$PATH` in one is not expanded.",
        _alone(_read_env),
        named_values_schema(TEXT),
        role=TextRole.ARGUMENT,
        is_cached=True,
    ),
    "workdir": JobKey(
        "Where the command starts. The default is the directory of the jobs file.",
        _alone(YamlNode.nonblank_text),
        TEXT,
        role=TextRole.PATH,
    ),
    "image": JobKey(
        "A [container image](../guide/local.md#containers), or [on Slurm](../guide/slurm.md#images) also a file. "
        "The job runs in it or not at all, unless its pool says `containers: off`.",
        _alone(YamlNode.nonblank_text),
        TEXT,
        role=TextRole.PATH,
    ),
    "cleanup": JobKey(
        "A [hook](#hooks) that runs after each attempt that started and did not succeed.",
        _alone(read_hook),
        HOOK_SCHEMA,
        role=TextRole.COMMAND,
        is_cached=True,
    ),
    "on_give_up": JobKey(
        "A [hook](#hooks) that runs when the job gives up.",
        _alone(read_hook),
        HOOK_SCHEMA,
        role=TextRole.COMMAND,
        is_cached=True,
    ),
    "learn": JobKey(
        "What the job may [learn from other jobs](learning.md). `false` switches all of it off.",
        _alone(read_learn),
        any_of(BOOLEAN, mapping_schema(_LEARN_KEYS)),
    ),
    "stall": JobKey(
        "Stops an attempt whose log and checkpoint have [not changed](learning.md) for this long.",
        _alone(YamlNode.positive_duration),
        DURATION,
    ),
    "warning": JobKey(
        "Sends the attempt [a signal](learning.md) this long before its time limit.",
        _alone(_read_warning),
        any_of(DURATION, mapping_schema(_WARNING_KEYS)),
    ),
    "bundle": JobKey(
        "Runs every attempt in a [snapshot of the code](../guide/bundles.md).",
        lambda node, reader: read_bundle(node, reader.folder),
        BUNDLE_SCHEMA,
        is_cached=True,
    ),
}
