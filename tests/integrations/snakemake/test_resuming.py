"""Snakemake is killed outright, and then run again with no flag that speaks of locks or incomplete files."""

from contextlib import suppress
from textwrap import dedent

import psutil
import pytest

from support import until, wait_until

pytestmark = pytest.mark.slow


def rule(name, text="whole", extra=""):
    """Return a rule that writes part of its output, and the rest once the file `go.NAME` exists."""
    command = f"echo part > {name}; echo {name} >> ran; {until(f'go.{name}')}; echo {text} >> {name}"
    return f'rule {name}:\n    output: "{name}"\n    {extra}\n    shell: "{command}"\n'


def write_rules(project, **rules):
    project.write("Snakefile", f"rule all:\n    input: {list(rules)}\n" + "".join(rules.values()))


def kill_once_begun(project, process, count):
    wait_until(lambda: len(project.lines("ran")) == count)
    process.kill()
    process.wait()


def finish_unwatched(project, *names):
    """Let these jobs end, and wait until their attempts have left."""
    for name in names:
        project.write(f"go.{name}")
    wait_until(lambda: not jobs_with_processes(project).intersection(names))


def jobs_with_processes(project):
    jobs = set()
    for process in project.processes():
        with suppress(psutil.Error):
            jobs.add(process.environ().get("MULLIGAN_JOB"))
    return jobs


def test_a_live_job_is_picked_up_and_one_that_finished_meanwhile_does_not_run_twice(project, snakemake):
    write_rules(project, live=rule("live"), ended=rule("ended").replace('"ended"', 'protected("ended")'))
    snakemake.heed_permissions()
    first = snakemake.start()
    wait_until(lambda: len(project.lines("ran")) == 2)
    assert "cannot be locked" in snakemake(expect=1)
    first.kill()
    finish_unwatched(project, "ended")

    second = snakemake.start()
    wait_until(lambda: "Picking up live" in second.output() or second.poll() is not None)
    project.write("go.live")
    snakemake.finish(second)
    assert sorted(project.lines("ran")) == ["ended", "live"]
    assert project.lines("live") == project.lines("ended") == ["part", "whole"]
    assert not (project.path / "ended").stat().st_mode & 0o222
    assert "Nothing to be done" in snakemake()


@pytest.mark.parametrize("has_finished", [False, True])
def test_a_job_of_an_older_rule_or_input_does_not_pass_for_the_new_one(project, snakemake, has_finished):
    def write(version):
        project.write("source", version)
        write_rules(project, code=rule("code", version), data=rule("data", "$text", 'input: "source"'))
        project.write("Snakefile", project.read("Snakefile").replace("echo part > data", "text=$(cat source); > data"))

    write("old")
    kill_once_begun(project, snakemake.start(), 2)
    if has_finished:
        finish_unwatched(project, "code", "data")
    write("new")
    second = snakemake.start()
    wait_until(lambda: len(project.lines("ran")) == 4 or second.poll() is not None)
    project.write("go.code")
    project.write("go.data")
    snakemake.finish(second)
    assert (project.lines("code"), project.lines("data")) == (["part", "new"], ["new"])


def test_a_job_runs_again_if_a_value_that_it_reads_has_changed_and_not_otherwise(project, snakemake):
    rules = """
        SIZE = config["size"]
        LETTERS = set("abcdefgh")
        rule all:
            input: "script", "variable", "swapped", "same"
        rule script:
            output: "script"
            threads: 0
            script: "script.py"
        rule variable:
            output: "variable"
            threads: 0
            shell: "echo {SIZE} > {output}; echo {rule} >> ran"
        rule swapped:
            output: "swapped"
            threads: 0
            params: first=SIZE, second=3 - SIZE
            shell: "echo {params.first} > {output}; echo {rule} >> ran"
        rule same:
            output: "same"
            threads: 0
            params: object()
            shell: "echo {LETTERS} {workflow.basedir:q} > {output}; echo {rule} >> ran"
        """
    project.write("Snakefile", rules)
    project.write("script.py", "print(snakemake.config['size'], file=open('script', 'w'))")
    project.write("mulligan.yaml", "pools: {here: {}}\ndefaults: {resources: {cpus: 0.25}}")  # All four start.
    flags = ["--precommand", f"echo begun >> ran; {until('go')}"]
    first = snakemake.start(*flags, "--config", "size=1")
    kill_once_begun(project, first, 4)
    project.write("go")
    finish_unwatched(project, "script", "variable", "swapped", "same")
    snakemake(*flags, "--config", "size=2")
    assert [project.lines(name) for name in ("script", "variable", "swapped")] == [["2"]] * 3
    assert project.lines("ran").count("same") == 1


def test_an_outdated_job_does_not_leave_half_an_update(project, snakemake):
    def write(row):
        command = f"echo {row} >> table; echo $PPID >> ran; {until(f'go.{row}')}"
        project.write("Snakefile", f'rule a:\n    output: update("table")\n    shell: "{command}"')

    project.write("table", "first\n")
    write("old")
    kill_once_begun(project, snakemake.start("--forceall"), 1)
    psutil.Process(int(project.lines("ran")[0])).kill()
    write("new")
    project.write("go.old")
    project.write("go.new")
    snakemake()
    assert project.lines("table") == ["first", "new"]


def test_a_job_that_finished_unwatched_runs_again_if_it_is_forced_or_its_output_is_gone(project, snakemake):
    write_rules(project, forced=rule("forced"), deleted=rule("deleted"))
    kill_once_begun(project, snakemake.start(), 2)
    finish_unwatched(project, "forced", "deleted")
    (project.path / "deleted").unlink()
    snakemake("--forcerun", "forced")
    assert sorted(project.lines("ran")) == ["deleted", "deleted", "forced", "forced"]


def test_a_live_job_is_stopped_before_a_local_rule_takes_its_place(project, snakemake):
    write_rules(project, moved=rule("moved"))
    kill_once_begun(project, snakemake.start(), 1)
    write_rules(project, moved=rule("moved", "local", "localrule: True"))
    second = snakemake.start()
    wait_until(lambda: len(project.lines("ran")) == 2 or second.poll() is not None)
    assert "moved" not in jobs_with_processes(project)
    project.write("go.moved")
    snakemake.finish(second)
    assert project.lines("moved") == ["part", "local"]


def test_a_live_group_that_follows_a_checkpoint_is_picked_up(project, snakemake):
    rules = """
        rule all:
            input: lambda wildcards: Path(checkpoints.choose.get().output[0]).read_text().strip()
        checkpoint choose:
            output: "choice"
            localrule: True
            shell: "echo second > choice"
        """
    members = rule("first", extra='group: "pair"') + rule("second", extra='input: "first"\n    group: "pair"')
    project.write("Snakefile", dedent(rules) + members)
    project.write("go.first")
    kill_once_begun(project, snakemake.start(), 2)
    second = snakemake.start()
    wait_until(lambda: "Picking up" in second.output() or second.poll() is not None)
    project.write("go.second")
    snakemake.finish(second)
    assert project.lines("ran") == ["first", "second"]
    assert project.lines("second") == ["part", "whole"]


def test_a_rule_can_gain_a_wildcard_while_its_job_is_live(project, snakemake):
    write_rules(project, wild=rule("wild"))
    kill_once_begun(project, snakemake.start(), 1)
    project.write("Snakefile", 'rule wild:\n    output: "wi{rest}"\n    shell: "echo new > {output}"')
    snakemake("wind", "./wild")
    assert project.lines("wild") == ["new"]
    assert project.states() == {"wild": "cancelled", "wild/ld/": "succeeded", "wild/nd/": "succeeded"}
