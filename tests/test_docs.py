"""The manual's examples and links work, and the schema for editors agrees with the reader."""

import re

import click
import pytest
import yaml
from jsonschema import Draft7Validator

from mulligan.backends.registry import InstalledBackends
from mulligan.cli.commands import mulligan
from mulligan.model.errors import InputError
from mulligan.model.jobs import PlanSource
from mulligan.spec import job_keys
from mulligan.spec.jobs_file import json_schema
from mulligan.spec.plans import load_plan
from support.manual import PAGES, ROOT

INDEX = ROOT / "docs/README.md"
SCHEMA = json_schema(InstalledBackends())
JOB_KEYS = SCHEMA["definitions"]["job"]["properties"].keys()


def blocks(*languages):
    """Return the text of each fenced block in these languages, as a test's parameter."""
    pattern = rf"(?ms)^ *```(?:{'|'.join(languages)})\n(.*?)^ *```"
    found = ((page, text) for page in PAGES for text in re.findall(pattern, page.read_text()))
    return [pytest.param(text, id=page.stem) for page, text in found]


def as_jobs_file(text):
    """Complete an example that shows only some keys of a file or a job. Return None if it is another program's."""
    keys = next(yaml.load_all(text, yaml.BaseLoader))
    if not isinstance(keys, dict) or not keys.keys() <= SCHEMA["properties"].keys() | JOB_KEYS:
        return None
    top = {key: value for key, value in keys.items() if key in SCHEMA["properties"]}
    job = {"run": "true"} | {key: value for key, value in keys.items() if key not in top}
    if "max_cost" in top:
        top.setdefault("pools", {"priced": {"price": {"cpu": "1"}}})
    if len(top.get("pools", ())) > 1 and "defaults" not in top:
        job.setdefault("ladder", list(top["pools"]))
    return {"jobs": {"example": job}} | top


@pytest.mark.parametrize("text", [block for block in blocks("yaml") if as_jobs_file(*block.values)])
def test_a_jobs_file_in_the_manual_is_valid(tmp_path, text):
    document = as_jobs_file(text)
    Draft7Validator(SCHEMA).validate(document)
    (tmp_path / "jobs.yaml").write_text(yaml.dump(document, sort_keys=False))
    for _ in range(10):
        try:
            assert load_plan(PlanSource(str(tmp_path), "jobs.yaml"), InstalledBackends()).jobs
            return
        except InputError as error:  # The files that it mentions are the reader's own.
            missing = re.search(r'"([^"]+)" does not exist|no directory "([^"]+)"', str(error))
            if not missing:
                raise
            path = tmp_path / (missing[1] or f"{missing[2]}/file")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("sample,reads\na,a.fq\n")
    pytest.fail("its files could not be made")


@pytest.mark.parametrize("text", blocks("sh", "bash", "crontab"))
def test_a_command_in_the_manual_has_only_options_that_exist(text):
    for line in re.findall(r"(?m)^[^#\n]*?\bmulligan ([a-z].*)", text.replace("\\\n", " ")):
        name, *words = line.partition(" #")[0].strip().rstrip(")\"'").split()
        command = mulligan.get_command(click.Context(mulligan), name)
        known = {option for parameter in command.params for option in parameter.opts} | {"--help"}
        own = words[: min((words.index(end) for end in ("--", "|", "&&") if end in words), default=None)]
        assert {word.partition("=")[0] for word in own if re.match("--[a-z]", word)} <= known


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else ()
        assert not anchor or anchor in map(anchor_of, headings), anchor


@pytest.mark.parametrize("listing", [ROOT / "README.md", INDEX], ids=["readme", "index"])
def test_every_page_is_listed(listing):
    links = re.findall(r"\]\(([^)#]+)\)", listing.read_text())
    assert set(PAGES) - {(listing.parent / link).resolve() for link in links} <= {ROOT / "README.md", listing}


def test_ci_runs_the_test_command_of_the_readme():
    first_screen = "\n".join((ROOT / "README.md").read_text().splitlines()[:40])
    [command] = re.findall(r"(?m)^make test\S*", first_screen)
    assert command in (ROOT / ".ci/run").read_text().splitlines()
    workflow = yaml.safe_load((ROOT / ".github/workflows/ci.yml").read_text())
    assert {"run": ".ci/run"} in workflow["jobs"]["check"]["steps"]


def test_the_schema_has_the_readers_keys_and_refuses_others():
    assert {*job_keys.JOB_KEYS, *InstalledBackends()} == JOB_KEYS
    Draft7Validator.check_schema(SCHEMA)
    for example in ROOT.glob("examples/**/jobs.yaml"):
        Draft7Validator(SCHEMA).validate(yaml.safe_load(example.read_text()))
    assert not Draft7Validator(SCHEMA).is_valid({"jobs": {"a": {"run": "true", "retry": {"memroy": 2}}}})
