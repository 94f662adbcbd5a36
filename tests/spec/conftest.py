from collections.abc import Callable
from pathlib import Path
from textwrap import dedent
from typing import Any

import pytest

from mulligan.model.errors import InputError
from mulligan.model.jobs import Plan, PlanSource
from mulligan.model.pools import BackendCapabilities
from mulligan.model.resources import parse_duration
from mulligan.model.settings import Key
from mulligan.spec.plans import load_plan

BACKENDS = {
    "local": BackendCapabilities(pool_keys={"grace": Key("", parse_duration)}),
    "cluster": BackendCapabilities(
        pool_keys={"partition": Key("", str.strip)},
        job_keys={"account": Key("", str.strip), "labels": Key("", dict)},
        runs_images=True,
    ),
}


class Project:
    """A directory of real files."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, name: str, contents: str | bytes) -> None:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)

    def plan(self, **source: Any) -> Plan:
        return load_plan(PlanSource(str(self.path), **source), BACKENDS)

    def load(self, text: str | bytes, **flags: Any) -> Plan:
        self.write("jobs.yaml", dedent(text).lstrip("\n") if isinstance(text, str) else text)
        return self.plan(file="jobs.yaml", **flags)

    def table(self, contents: str | bytes, name: str = "t.csv", run: str = "true", **flags: Any) -> Plan:
        self.write(name, contents)
        return self.plan(table=name, command=("sh", "-c", run), **flags)


@pytest.fixture
def project(tmp_path: Path) -> Project:
    return Project(tmp_path)


@pytest.fixture
def refusal() -> Callable[..., str]:
    """Return a function that makes a call which must raise InputError, and returns the message."""

    def message(load: Callable[..., Plan], *arguments: Any, **keywords: Any) -> str:
        with pytest.raises(InputError) as caught:
            load(*arguments, **keywords)
        assert str(caught.value).isprintable()
        return str(caught.value)

    return message
