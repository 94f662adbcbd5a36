"""Reading `params:` and `--param`."""

import pytest

ECHO = "jobs: {a: {run: 'echo \"$night\"'}}"


def test_a_param_fills_the_name_the_sizes_and_the_dependencies_of_a_job_without_a_table(project):
    text = """
        params: {night: null, size: 4G, parent: first}
        name: "survey-{night}"
        jobs:
          first: {run: "true"}
          second: {run: "true", needs: "{parent}", resources: {memory: "{size}"}}
    """
    plan = project.load(text, params={"night": "7"})
    second = plan.jobs[1]
    assert (plan.name, second.needs, second.resources.memory) == ("survey-7", ("first",), 4 << 30)
    assert second.variables == {"night": "7", "size": "4G", "parent": "first"}
    assert project.load(text, params={"night": "7", "parent": ""}).jobs[1].needs == ()


@pytest.mark.parametrize(
    ("each", "value", "rows"),
    [
        ("'{p}.csv'", "seven", ["a/x"]),
        ("'1..{p}'", "2", ["a/1", "a/2"]),
        ("['{p}', '{other}']", "{p}", ["a/{p}", "a/{other}"]),
        ("[{id: '{p}'}]", "x", ["a/x"]),
        ("'{p}/*.fq'", "n[1]", ["a/n[1]/right.fq"]),
        ("'{p}'", "n1/*.fq", ["a/n1/wrong.fq"]),
    ],
)
def test_a_param_fills_each_kind_of_table(project, each, value, rows):
    project.write("seven.csv", "id\nx\n")
    project.write("n[1]/right.fq", "")
    project.write("n1/wrong.fq", "")
    plan = project.load(f"params: [p]\njobs: {{a: {{run: 'true', each: {each}}}}}", params={"p": value})
    assert [job.name for job in plan.jobs] == rows


def test_a_wildcard_in_a_param_does_not_turn_a_tables_file_into_a_glob(project, refusal):
    project.write("n1/t.csv", "id\nx\n")
    message = refusal(project.load, "params: [p]\njobs: {a: {run: x, each: '{p}/t.csv'}}", params={"p": "n*"})
    assert '"n*/t.csv" does not exist' in message


def test_a_commands_table_is_named_as_it_would_be_with_its_params_written_out(project):
    plan = project.plan(table="1..{n}", command=("echo", "{item}"), params={"n": "1"})
    assert [job.name for job in plan.jobs] == ["echo/1"]


def test_a_table_waits_for_the_job_that_a_param_names(project):
    text = "params: {p: split}\njobs: {split: {run: x}, a: {run: x, each: later.csv, needs: '{p}'}}"
    assert project.load(text).jobs[1].needs == ("split",)


@pytest.mark.parametrize(
    ("text", "given", "message"),
    [
        (f"params: [night]\n{ECHO}", {}, 'jobs.yaml:1: no value was given for "night". Add --param night=VALUE'),
        (f"params: [night]\n{ECHO}", {"nigth": "1"}, 'there is no param "nigth". Did you mean "night"?'),
        (ECHO, {"night": "1"}, "Declare it in the file: `params: [night]`."),
        (f"params: {{my-night: 1}}\n{ECHO}", {}, '"my-night" cannot name a param'),
        (f"params: {{PATH: 1}}\n{ECHO}", {}, "a variable that programs rely on"),
        (f"params: {{night: [1]}}\n{ECHO}", {}, '"night" must be text'),
        (f"params: [night]\n{ECHO}", {"night": "\udcff"}, "not valid Unicode"),
        ("params: {item: 1}\njobs: {a: {run: x, each: [1]}}", {}, '"item" is both a param and a column'),
        ("params: {night: 1}\njobs: {a: {run: 'echo {night}'}}", {}, 'Write "$night", with the quotes'),
        ("params: {night: 1}\njobs: {a: {run: 'echo $NIGHT'}}", {}, 'the param "night" is "$night"'),
        ("params: {night: 1}\njobs: {a: {run: [x, '{nigth}']}}", {}, '{nigth} is not a param. Did you mean "night"?'),
        ("params: {night: 1}\njobs: {a: {run: x, outputs: ['{day}']}}", {}, "The params are: night."),
        ("params: {night: 1}\njobs: {a: {run: x, each: '{day}.csv'}}", {}, "{day} is not a param"),
        (f"params: {{night: ''}}\nname: '{{night}}'\n{ECHO}", {}, '"name" is empty'),
    ],
)
def test_a_mistake_gets_one_message(project, refusal, text, given, message):
    assert message in refusal(project.load, text, params=given)
