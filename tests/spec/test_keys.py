"""The tables of keys, the reference and the JSON Schema say the same."""

import re
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from mulligan.backends.registry import InstalledBackends
from mulligan.model.errors import InputError
from mulligan.model.jobs import PlanSource
from mulligan.spec.job_keys import JOB_KEYS
from mulligan.spec.jobs_file import TOP_KEYS, json_schema
from mulligan.spec.plans import load_plan
from mulligan.spec.pools import POOL_KEYS
from mulligan.spec.retries import RETRY_KEYS

REFERENCE = Path(__file__).parents[2] / "docs/reference/jobs-file.md"
SCHEMA = json_schema(InstalledBackends())
# YAML tools take many of these for numbers, booleans or null, where mulligan sees text.
SCALARS = [
    *["~", "''", "0", "3", "'3'", "1.5", "1e2", "010", "true", "Off", "'yes'", "unlimited", "any", "node", "local"],
    *["4G", "30m", "1:30:00", "auto", "'{item}'", "$5", "sigint", "us-east1", "off", "x", "/x", ".", "1..2"],
]
VALUES = [*SCALARS, "[]", "{}", "[1]", "[x, ~]", "[node, memory]", "[local]", "{a: 1}", "{a: ~}", "[{a: no}]"]
# Each is a file in which KEY can be any key of the schema at that path. What a key needs beside it comes from `<<`.
JOB = "jobs: {a: {<<: {run: x, each: [1]}, %s}}"
PLACES = {
    "top": ([], "{<<: {jobs: {a: {run: x}}, pools: {p: {price: {cpu: 1}}}}, KEY: VALUE}"),
    "job": (["job"], JOB % "KEY: VALUE"),
    "resources": (["job", "resources"], JOB % "resources: {KEY: VALUE}"),
    "step": (["job", "ladder"], JOB % "ladder: [{<<: {pool: local}, KEY: VALUE}]"),
    "retry": (["job", "retry"], JOB % "retry: {KEY: VALUE}"),
    "backoff": (["job", "retry", "backoff"], JOB % "retry: {backoff: {KEY: VALUE}}"),
    "budget": (["job", "retry", "timeout"], JOB % "retry: {timeout: {KEY: VALUE}}"),
    "rule": (["job", "rules"], JOB % "rules: {<<: {log: x, cause: node}, KEY: VALUE}"),
    "hook": (["job", "cleanup"], JOB % "cleanup: {<<: {run: x}, KEY: VALUE}"),
    "warning": (["job", "warning"], JOB % "warning: {<<: {before: 1m}, KEY: VALUE}"),
    "bundle": (["job", "bundle"], JOB % "bundle: {<<: {store: x}, KEY: VALUE}"),
    "price": (["pools", "price"], "{jobs: {a: {run: x}}, pools: {p: {price: {KEY: VALUE}}}}"),
}
for name in InstalledBackends():
    PLACES[f"{name} pool"] = (
        ["pools"],
        f"{{jobs: {{a: {{run: x}}}}, pools: {{p: {{<<: {{backend: {name}}}, KEY: VALUE}}}}}}",
    )
    if InstalledBackends()[name].job_keys:
        PLACES[f"{name} job"] = (["job", name], JOB % f"{name}: {{KEY: VALUE}}")


@pytest.mark.parametrize(
    ("heading", "keys"),
    [("Top-level keys", TOP_KEYS), ("Job keys", JOB_KEYS), ("Pools and ladders", POOL_KEYS), ("Retry", RETRY_KEYS)],
)
def test_the_reference_has_each_table_of_keys(heading, keys):
    rows = "".join(f"| `{name}` | {key.description} |\n" for name, key in keys.items())
    expected = f"| Key | Meaning |\n|---|---|\n{rows}"
    section = REFERENCE.read_text("utf-8").partition(f"\n## {heading}\n")[2]
    assert re.search(r"(?m)(^\|.*\n)+", section)[0] == expected, f"Put this under {heading}:\n\n{expected}"


def properties(schema):
    """Return the keys of the mapping that a schema allows, looking inside its alternatives, lists and named values."""
    if not isinstance(schema, dict):
        return {}
    inner = [*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")]
    return schema.get("properties") or next(filter(None, map(properties, inner)), {})


def keys_at(path):
    keys = properties(SCHEMA)
    for name in path:
        keys = properties(SCHEMA["definitions"]["job"] if name == "job" else keys[name])
    return keys


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES)
def test_the_schema_never_refuses_what_the_reader_takes(project, place):
    path, template = PLACES[place]
    validator = Draft7Validator(SCHEMA)
    backends = InstalledBackends()
    taken = []
    for key in keys_at(path):
        if place.endswith(" pool") and key not in {*POOL_KEYS, *backends[place.split()[0]].pool_keys}:
            continue
        for value in VALUES:
            text = template.replace("KEY", key).replace("VALUE", value)
            project.write("jobs.yaml", text)
            try:
                load_plan(PlanSource(str(project.path), "jobs.yaml"), backends)
            except InputError:
                continue
            taken.append(text)
    assert taken
    assert [text for text in taken if not validator.is_valid(yaml.safe_load(text))] == []


@pytest.mark.parametrize(
    "text",
    [
        JOB % "resources: {memory: 4}",
        JOB % "resources: {gpus: 1.5}",
        JOB % "retry: often",
        JOB % "retry: {only: [premted]}",
        JOB % "keep_outputs: maybe",
        JOB % "env: [A]",
        "{jobs: {a: {run: x}}, pools: {p: {spot: 1}}}",
        "{jobs: {a: {run: x}}, pools: {p: {backend: slrum}}}",
    ],
)
def test_the_schema_refuses_a_value_of_the_wrong_type(text):
    assert not Draft7Validator(SCHEMA).is_valid(yaml.safe_load(text))


def test_a_description_in_the_schema_has_no_link_into_the_manual():
    assert "](" in JOB_KEYS["each"].description
    assert keys_at(["job"])["each"]["description"].startswith("Makes one job for each row of a table: ")
