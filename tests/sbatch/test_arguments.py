"""Finding the script on sbatch's command line, and reading mulligan's own options."""

import shlex

import pytest

from mulligan.model.errors import InputError
from mulligan.sbatch.arguments import CommandLine, header_of, last_value
from mulligan.sbatch.options import job_keys, read_options

HELP = "  --wrap[=command string]\nOptions provided by plugins:\n  --beegfs   a flag\n  --container-image=IMAGE\n"


@pytest.fixture(autouse=True)
def scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "job.sh", "other.sh":
        (tmp_path / name).write_text("#!/bin/sh\n")


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ("", "-J x --wrap"),
        ("-J other.sh", ""),
        ("-HJ other.sh -Jname -k", "other.sh"),
        ("--comment -h --wait --wait-all-nodes 1", ""),
        ("--exclusive --exclude n1 --no-req --nice", "5"),
        ("--beegfs", "other.sh"),
        ("--beegfs --container-image other.sh", ""),
    ],
)
def test_the_script_is_the_first_word_that_no_option_takes(options, arguments):
    line = CommandLine(shlex.split(f"{options} job.sh {arguments}"), lambda: HELP)
    assert (line.options, line.script, line.arguments) == (options.split(), "job.sh", arguments.split())
    assert (line.wrap, line.submits_nothing) == (None, False)


@pytest.mark.parametrize("words", ["--wrap job.sh", "--wrap=job.sh", "--wr job.sh", "--wrap x --wrap job.sh"])
def test_wrap_takes_any_value(words):
    line = CommandLine(["-H", *words.split()], lambda: HELP)
    assert (line.options, line.wrap, line.script) == (["-H"], "job.sh", None)


@pytest.mark.parametrize("words", ["--help", "-Hh", "--vers", "--test-only job.sh", "--mem", "-p", "--wrap"])
def test_some_command_lines_submit_nothing(words):
    assert CommandLine(words.split(), lambda: HELP).submits_nothing


def test_an_option_on_the_command_line_wins_over_the_header():
    header = header_of(b"#!/bin/sh\n\n #SBATCH -a 7\n#SBATCH -a 1-9%2 # --array=3\ntrue\n#SBATCH -a 5\n")
    assert last_value("arr[a-z]*", "a", ["--mem=1"], header) == "1-9%2"
    assert last_value("arr[a-z]*", "a", ["--array", "4"], header) == "4"
    assert last_value("signal", "", [], header) is None


@pytest.mark.parametrize(
    "lines",
    [
        "#MULLIGAN --retries=2 --max-memory=8G",
        "#MULLIGAN --retries 2   # Twice.\n#MULLIGAN\t--max-memory '8G' ",
        "#MULLIGAN --retries 9\n##MULLIGAN --retries 5\n#MULLIGAN --retries = 2 --max-memory=8G\n#MULLIGAN",
    ],
)
def test_options_are_read_as_people_type_them(lines):
    options = read_options({}, f"#!/bin/sh\n{lines}\n".encode())
    assert job_keys(options)["retry"] == {"retries": "2", "memory": {"max": "8G"}}


def test_a_variable_wins_over_a_line():
    assert read_options({"MULLIGAN_RETRIES": "0"}, b"#MULLIGAN --retries=2") == {"retries": "0"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--retry 2", 'job.sh:2: "--retry" is not one of mulligan\'s options. Did you mean "--retries"'),
        ("--retries", "Write it like --retries=3"),
        ("--retries=-1", "Write it like 3"),
        ("--max-memory=64", "has no unit"),
        ("--max-time=0s", "Write it like 12h"),
    ],
)
def test_a_bad_option_names_its_line_and_the_fix(line, message):
    with pytest.raises(InputError, match=message):
        read_options({}, f"#!/bin/sh\n#MULLIGAN {line}\n".encode(), "job.sh")
