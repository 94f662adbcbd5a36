"""The public names are frozen. A line may be added to surface.txt, or gain an optional keyword, but none may go."""

import dataclasses
import enum
import inspect
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import mulligan
from mulligan.integrations import flyte

HERE = Path(__file__).parent


def signature(function):
    whole = inspect.signature(function)
    bare = [one.replace(annotation=one.empty) for one in whole.parameters.values()]
    return str(inspect.Signature(bare))


def members(kind):
    if issubclass(kind, enum.Enum):
        return [f"{one.name} = {one.value}" for one in kind]
    if Exception not in kind.__mro__:
        names = {*typing.get_type_hints(kind), *dir(kind)} - {*dir(dict) * typing.is_typeddict(kind)}
        found = {name: getattr(kind, name, None) for name in sorted(names) if not name.startswith("_")}
        return [name + (signature(one) if inspect.isroutine(one) else "") for name, one in found.items()]
    return []


def surface():
    for module in (mulligan, flyte):
        for name in module.__all__:
            one = getattr(module, name)
            yield f"{module.__name__}.{name}{'' if isinstance(one, type) else signature(one)}"
            yield from (f"    {member}" for member in (members(one) if isinstance(one, type) else ()))


def test_the_surface_is_the_recorded_one():
    assert list(surface()) == (HERE / "surface.txt").read_text().splitlines()


@pytest.mark.parametrize("name", ["Resources", "Diagnosis", "RunResult", "JobResult", "AttemptResult"])
def test_values_can_gain_fields(name):
    assert all(field.kw_only for field in dataclasses.fields(getattr(mulligan, name)))


@pytest.mark.slow
def test_a_users_program_is_checked_strictly(tmp_path):
    """Each `type: ignore` in it marks a mistake that must be caught."""
    argv = [sys.executable, "-m", "mypy", "--strict", "--config-file=", f"--cache-dir={tmp_path}", "typed_program.py"]
    done = subprocess.run(argv, cwd=HERE, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
