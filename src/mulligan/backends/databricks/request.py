"""What is sent to Databricks for an attempt: the body of `jobs/runs/submit`, and the runner that it may need.

A job runs either one of Databricks' own tasks, or its `run` or `script` by way of runner.py.
"""

import json
import re
from base64 import b64encode
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache
from hashlib import sha256
from importlib.resources import files
from math import ceil
from posixpath import normpath
from typing import Any

import msgspec
from msgspec import Struct

from mulligan.backends import wrappers
from mulligan.backends.base import Launch, UnsupportedJobError
from mulligan.backends.databricks.machines import market_attributes
from mulligan.backends.databricks.schema import SECRET_REFERENCE, TASKS, DatabricksJobSettings, Json, pool_settings
from mulligan.backends.remote.portable import PortableLaunch, checkpoint_error, to_portable, without_none
from mulligan.model.commands import ATTEMPT_FIELDS, fill, placeholders
from mulligan.model.resources import MIB, format_size

PLACEHOLDER_TASK = "never-started"

_SPECIAL_TO_A_SHELL = re.compile(r"""[\x00-\x1f"'`$\\;&|<>()]""")
_TYPO_SIMILARITY = 0.75
_MAX_TITLE_LENGTH = 1000
_MAX_PARAMETER_BYTES = 9_900  # The API's limit is 10,000.
_MAX_RUNNER_BYTES = 7 * MIB  # An import takes 10 MB, after encoding.
_PADDING = "\npass" * 10  # A traceback quotes the statements around a call, and the one before `main` can be megabytes.
_LASTING_FOLDERS = ("/Volumes/", "/dbfs/", "/Workspace/")
_LASTING_PATH_ADVICE = "Write it to a volume, as in /Volumes/main/etl/results/out.csv."
_TOO_LARGE_ADVICE = "Put it on a volume, and run it from there."
_CHECKPOINT_ADVICE = "Use a path on a volume, such as /Volumes/main/etl/state/{mulligan.job}."


class Runner(Struct, frozen=True):
    """The Python file that runs a job's command, and the parameter to call it with."""

    source: bytes
    parameter: str

    @property
    def name(self) -> str:
        """The file's name, which comes from its contents, so that jobs share one upload."""
        return f"runner-{sha256(self.source).hexdigest()[:16]}.py"


class RunDraft(Struct, frozen=True):
    """A request that lacks only the folder of its runner, which depends on who is logged in."""

    launch: Launch
    task: Json
    runner: Runner | None = None
    warnings: tuple[str, ...] = ()  # About what the user wrote and this leaves out.

    def runner_folder(self, user: str) -> str:
        return pool_settings(self.launch.handle.pool).folder or f"/Workspace/Users/{user}/.mulligan"

    def to_request(self, runner_folder: str) -> Json:
        """Return the body of `jobs/runs/submit`."""
        launch = self.launch
        task = self.task
        if self.runner:
            call = {"python_file": f"{runner_folder}/{self.runner.name}", "parameters": [self.runner.parameter]}
            task = task | {"spark_python_task": call | {"source": "WORKSPACE"}}
        title = f"{launch.run} {launch.job} #{launch.attempt}".lstrip()
        pool = pool_settings(launch.handle.pool)
        optional = without_none(
            run_as=pool.run_as,
            access_control_list=pool.access_control_list,
            git_source=None if self.runner else _job_settings(launch).git_source,
        )
        return (
            _run_request(launch.handle.key, title[:_MAX_TITLE_LENGTH], task) | {"queue": {"enabled": True}} | optional
        )


def idempotency_token(key: str) -> str:
    """Return the token of all an attempt's submits. It ends the run's name too, as runs cannot be listed by token."""
    return f"mulligan-{key}"


def placeholder_request(key: str) -> Json:
    """Return a run that needs no cluster, and does nothing but use up the attempt's token if that is still unused."""
    task = {"task_key": PLACEHOLDER_TASK, "condition_task": {"op": "EQUAL_TO", "left": "0", "right": "0"}}
    return _run_request(key, "never started", task)


def draft_run(launch: Launch) -> RunDraft:
    """Return the run for a launch, or raise UnsupportedJobError. It needs no credentials and no SDK."""
    portable = to_portable(
        launch,
        max_script_bytes=_MAX_RUNNER_BYTES,
        script_advice=_TOO_LARGE_ADVICE,
        checkpoint_advice=_CHECKPOINT_ADVICE,
    )
    match list(_job_settings(launch).tasks):
        case []:
            return _draft_command(launch, portable)
        case [kind]:
            return _draft_own_task(launch, portable, kind)
        case kinds:
            raise UnsupportedJobError(f"it has both {kinds[0]} and {kinds[1]}", "Keep one, or make them two jobs.")


def _draft_command(launch: Launch, portable: PortableLaunch) -> RunDraft:
    """Return a run of the job's `run` or `script`. Its variables travel with the runner, except for secrets."""
    if not launch.command:
        advice = f"Give it `run` or `script`, or under `databricks:` one of {', '.join(TASKS)}."
        raise UnsupportedJobError("it has nothing to run", advice)
    _refuse_relative_paths(portable)
    _refuse_outputs_on_cluster_disk(launch, portable)
    # Only the cluster can look a secret up.
    secrets = {name: value for name, value in portable.env.items() if SECRET_REFERENCE.fullmatch(value)}
    plain_env = {name: value for name, value in portable.env.items() if name not in secrets}
    return RunDraft(
        launch, _task(launch, secrets), _runner(launch, portable, plain_env), _command_warnings(launch, portable)
    )


def _refuse_relative_paths(portable: PortableLaunch) -> None:
    """Raise UnsupportedJobError for a path within the new directory in which a command starts."""
    for output in portable.outputs:
        if not output.startswith("/"):
            text = f"its output {output} is not an absolute path, so it would be deleted with its cluster"
            raise UnsupportedJobError(text, _LASTING_PATH_ADVICE)
    if not portable.workdir.startswith("/") and normpath(portable.workdir) != ".":
        text = f"its workdir {portable.workdir} is not an absolute path, and a job starts in an empty directory"
        raise UnsupportedJobError(text, "Use a path on a volume, or give the job a `bundle`.")


def _refuse_outputs_on_cluster_disk(launch: Launch, portable: PortableLaunch) -> None:
    """Raise UnsupportedJobError for an output outside the lasting folders, unless the cluster may mount others."""
    cluster = pool_settings(launch.handle.pool).cluster or {}
    if cluster.get("init_scripts") or cluster.get("policy_id"):  # A policy can supply init scripts.
        return
    for output in portable.outputs:
        if not _is_lasting(output):
            folders = ", ".join(_LASTING_FOLDERS)
            text = f"its output {output} is in none of {folders}, so it would be deleted with its cluster"
            raise UnsupportedJobError(text, _LASTING_PATH_ADVICE)


def _is_lasting(path: str) -> bool:
    """Say whether a path is on storage that every cluster has, and that outlasts it."""
    return normpath(path).startswith(_LASTING_FOLDERS)


def _command_warnings(launch: Launch, portable: PortableLaunch) -> tuple[str, ...]:
    job = launch.table or launch.job
    warnings = []
    if _job_settings(launch).git_source:
        warnings.append(f'On Databricks, the command of "{job}" does not get its git_source. Give it a `bundle`.')
    if not all(map(_is_lasting, portable.outputs)):  # An init script may have mounted something else that lasts.
        folders = ", ".join(_LASTING_FOLDERS)
        warnings.append(f'An output of "{job}" is in none of {folders}, so it may be deleted with its cluster.')
    return tuple(warnings)


def _draft_own_task(launch: Launch, portable: PortableLaunch, kind: str) -> RunDraft:
    """Return a run of one of Databricks' own tasks. Its variables are the cluster's, which pass through a shell."""
    if portable.outputs or portable.workdir != ".":
        key = "outputs" if portable.outputs else "workdir"
        raise UnsupportedJobError(f"a {kind} cannot have `{key}`", "Remove it, or run the work with `run` or `script`.")
    job = launch.table or launch.job
    reason = "a shell would read its quotes, $ or the like"
    advice = "Pass it as a parameter of the task."
    cluster_env = {}
    warnings = []
    for name, value in portable.env.items():
        if not _SPECIAL_TO_A_SHELL.search(value):
            cluster_env[name] = value
        elif launch.table or name.startswith("MULLIGAN_"):  # A table may have columns that this job never uses.
            warnings.append(f'{name} is not set for "{job}" on Databricks where {reason}. {advice}')
        else:
            raise UnsupportedJobError(f"{name} cannot be set for a {kind}: {reason}", advice)
    if launch.command:
        warnings.append(f'On Databricks, "{job}" runs its {kind}, and not its command.')
    own_task = _filled(_job_settings(launch).tasks[kind], _placeholder_values(launch))
    return RunDraft(launch, _task(launch, cluster_env) | {kind: own_task}, warnings=tuple(warnings))


def _run_request(key: str, title: str, task: Json) -> Json:
    token = idempotency_token(key)
    return {"run_name": f"{title} {token}", "idempotency_token": token, "tasks": [task]}


def _task(launch: Launch, cluster_env: Mapping[str, str]) -> Json:
    """Return a run's one task, without what it runs."""
    return without_none(
        task_key="main",
        new_cluster=_cluster(launch, cluster_env),
        timeout_seconds=ceil(launch.handle.resources.time or 0),
        max_retries=0,
        libraries=_job_settings(launch).libraries,
    )


def _cluster(launch: Launch, env: Mapping[str, str]) -> Json:
    """Return the pool's cluster, with the job's variables, Spark settings and image laid over it."""
    pool = launch.handle.pool
    written = pool_settings(pool).cluster
    if written is None:
        advice = "In a jobs file, give it one like `cluster: {spark_version: ..., node_type_id: ..., num_workers: 2}`."
        raise UnsupportedJobError(f'the pool "{pool.name}" has no cluster', advice)
    cluster: Json = {"enable_elastic_disk": True} if launch.handle.resources.disk else {}
    cluster |= written | market_attributes(written, pool.spot)
    additions = {
        "spark_env_vars": env,
        "spark_conf": _filled(_job_settings(launch).spark_conf, _placeholder_values(launch)),
        "docker_image": {"url": launch.image} if launch.image else {},
    }
    return cluster | {key: {**cluster.get(key, {}), **added} for key, added in additions.items() if added}


def _placeholder_values(launch: Launch) -> dict[str, str]:
    """Return what `{column}` and `{mulligan.FIELD}` stand for in a task."""
    values = {name: value for name, value in launch.env.items() if not name.startswith("MULLIGAN_")}
    for field in ATTEMPT_FIELDS:
        if field != "checkpoint":
            values[f"mulligan.{field}"] = launch.env.get(f"MULLIGAN_{field.upper()}", "")
    return values


def _filled(value: Any, values: Mapping[str, str]) -> Any:
    """Return a JSON value with the placeholders in all its text filled in."""
    if isinstance(value, dict):
        return {key: _filled(item, values) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, values) for item in value]
    for name in placeholders(value):
        if name not in values:
            _refuse_misspelt_placeholder(name, values)
    return fill(value, values)


def _refuse_misspelt_placeholder(name: str, values: Mapping[str, str]) -> None:
    """Refuse an unknown placeholder if it was clearly meant for mulligan. Any other is left as text."""
    if name == "mulligan.checkpoint":
        raise checkpoint_error(_CHECKPOINT_ADVICE)
    similar = get_close_matches(name, values, 1, _TYPO_SIMILARITY)
    if similar or name.startswith("mulligan."):
        advice = f"Did you mean {{{similar[0]}}}?" if similar else "Correct its spelling."
        raise UnsupportedJobError(f"{{{name}}} is not something that mulligan fills in", advice)


def _runner(launch: Launch, portable: PortableLaunch, env: Mapping[str, str]) -> Runner:
    """Return the runner for a command or a script.

    As much as fits goes in the parameter, so that the file is the same for all jobs. The rest is embedded in the file.
    """
    script = portable.script
    passed: Json = {
        "command": script.interpreter if script else portable.command,
        "workdir": portable.workdir,
        "outputs": portable.outputs,
        "env": {**env, wrappers.MARK: launch.handle.key},
        "settings": wrappers.settings(launch),
    }
    embedded: Json = {"library": wrappers.libraries()}
    if script:
        embedded |= {"script_name": script.name, "script": b64encode(script.content).decode()}
    for key in "command", "outputs", "env", "settings":
        if len(json.dumps([_to_parameter(passed)])) > _MAX_PARAMETER_BYTES:
            embedded[key] = passed.pop(key)
    source = f"{_runner_program()}\n\nEMBEDDED = {embedded!a}{_PADDING}\nmain(EMBEDDED)\n".encode()
    if len(source) > _MAX_RUNNER_BYTES:
        text = f"its command or script is more than the {format_size(_MAX_RUNNER_BYTES)} that can be uploaded"
        raise UnsupportedJobError(text, _TOO_LARGE_ADVICE)
    return Runner(source, _to_parameter(passed))


def _to_parameter(fields: Json) -> str:
    """Return JSON in which Databricks finds no `{{...}}` to replace.

    Two opening braces can meet only inside a string, where they can be escaped.
    """
    return json.dumps(fields).replace("{{", r"\u007b\u007b")


@cache
def _runner_program() -> str:
    return files(__package__).joinpath("runner.py").read_text()


def _job_settings(launch: Launch) -> DatabricksJobSettings:
    return msgspec.convert(launch.settings, DatabricksJobSettings)
