"""The Executor's keywords, which are keys of the jobs file."""

import os
import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeAlias, TypedDict

from mulligan.api.executor.worker import CAUSE_MARK
from mulligan.api.types import CountOrBudget, PoolsByName, Steps
from mulligan.model.evidence import Cause
from mulligan.model.text import did_you_mean

_Path: TypeAlias = str | os.PathLike[str]
_Paths: TypeAlias = _Path | Sequence[_Path]
_Hook: TypeAlias = str | Sequence[str] | Mapping[str, Any]


class _JobKeys(TypedDict, total=False):
    """These are the keys that a function and a command can both have."""

    resources: Mapping[str, Any]
    pool: str
    ladder: Steps
    retry: CountOrBudget
    rules: Sequence[Mapping[str, Any]]
    env: Mapping[str, str]
    workdir: _Path
    image: str
    bundle: bool | _Path | Mapping[str, Any]
    inputs: _Paths | Mapping[str, _Path]
    sources: _Paths
    rerun: bool
    cleanup: _Hook
    on_give_up: _Hook
    learn: bool | Sequence[str] | Mapping[str, bool]
    stall: str | timedelta
    warning: str | timedelta | Mapping[str, Any]
    slurm: Mapping[str, Any]
    kubernetes: Mapping[str, Any]


class CommandKeys(_JobKeys, total=False):
    """These are the keywords of `submit_command`."""

    outputs: _Paths | Mapping[str, _Path]
    keep_outputs: bool


class ExecutorKeys(_JobKeys, total=False):
    """These are the keywords of an Executor. Those that are a job's keys apply to every call."""

    pools: PoolsByName
    notify: _Hook
    deadline: str | timedelta
    max_cost: float


def check_keys(keys: Mapping[str, Any], known: type, owner: str) -> None:
    """Refuse a keyword that is not among those of a TypedDict, as Python would for a parameter."""
    for name in keys:
        if name not in known.__annotations__:
            raise TypeError(f'{owner} has no keyword "{name}".{did_you_mean(name, known.__annotations__)}')


def settings_of(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return the jobs file that an Executor's keywords stand for."""
    check_keys(keys, ExecutorKeys, "Executor")
    defaults = {name: value for name, value in keys.items() if name in _JobKeys.__annotations__}
    top_keys = {name: value for name, value in keys.items() if name not in defaults}
    return {**top_keys, "defaults": with_worker_rules(defaults)}


def with_worker_rules(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Add a rule for each cause that a worker can name, after the user's own."""
    own = defaults.get("rules") or []
    rules = list(own) if isinstance(own, list | tuple) else [own]
    for cause in Cause:
        rules.append({"log": f"(?m)^.*{re.escape(CAUSE_MARK.format(cause))}$", "exit_code": 1, "cause": cause})
    return {**defaults, "rules": rules}
