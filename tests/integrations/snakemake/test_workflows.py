import shutil
import signal
from pathlib import Path

import pytest

from mulligan.cli.lookup import view_run
from support import until, wait_until

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[3] / "examples/snakemake"
ODD_VALUES = ["a b,c=d", "'$(touch ran)\"", "-é\\"]


def test_the_example_grows_one_rule_and_waits_out_another(project, snakemake):
    shutil.copytree(EXAMPLE, project.path, dirs_exist_ok=True)
    snakemake()
    assert project.lines("results/summary.txt") == ["large: sorted with 600 MB", "small: sorted with 300 MB"]
    assert project.history("sort/large", "cause") == ["memory", None]
    assert project.history("fetch", "cause") == ["transient", None]


def test_a_bug_is_read_from_its_log_and_stops_early_and_runs_again_once_fixed(project, snakemake):
    rules = """
        rule all:
            input: "good", "bad"
        rule good:
            output: "good"
            shell: "echo good >> ran; touch {output}"
        rule bad:
            output: "bad"
            log: "bad.log"
            resources: mem_mb=300
            shell: "echo bad >> ran; touch {output}; sh tool.sh --on-error OutOfMemoryError > {log}"
        """
    project.write("Snakefile", rules)
    project.write("tool.sh", r"""seq 200000; printf '\377\n'; echo "KeyError: 'depth'"; exit 3""")
    output = snakemake("--keep-going", "--printshellcmds", expect=1)
    assert project("why", "bad").stdout in output
    assert project.history("bad", "evidence") == ["KeyError: 'depth'"] * 2
    assert project.history("bad", "exit_code") == [3, 3]
    assert project.sizes("bad", "memory") == [300 << 20] * 2
    assert not project.has("bad")

    project("retry", expect=1)
    assert "run Snakemake" in project("why", "bad").stdout

    project.write("tool.sh")
    snakemake()
    assert sorted(project.lines("ran")) == ["bad", "bad", "bad", "good"]


def test_a_job_that_succeeded_runs_again_when_snakemake_asks_and_starts_at_the_size_that_it_needed(project, snakemake):
    rules = """
        rule a:
            output: "out"
            resources: mem="100MB", runtime=5
            shell: "echo {resources.mem_mb} {resources.runtime} >> ran; [ {resources.mem_mb} -ge 600 ] || kill -9 $$;"
                   "touch out"
        """
    project.write("Snakefile", rules)
    project.write("mulligan.yaml", "pools: {here: {}}\ndefaults: {rules: [{exit_code: 137, cause: memory}]}")
    flags = ["--set-resources", "a:mem=300MB", "a:runtime=7"]
    snakemake(*flags)
    snakemake("--forceall", *flags)
    assert project.lines("ran") == ["300 7", "600 7", "600 7"]


def test_each_attempt_updates_the_original_and_a_failure_leaves_that(project, snakemake):
    rules = """
        rule a:
            output: update("table"), update("new"), update(directory("folder"))
            shell: "echo row | tee -a table new folder/table; [ ! -e broken ] || no-such-tool;"
                   "[ -e ran ] || {{ touch ran; kill -9 $PPID; }}"
        """
    project.write("Snakefile", rules)
    project.write("table", "first\n")
    project.write("folder/table", "first\n")
    snakemake()
    assert len(project.history("a", "cause")) == 2
    expected = [["first", "row"], ["row"], ["first", "row"]]
    assert [project.lines(name) for name in ("table", "new", "folder/table")] == expected

    project.write("broken")
    snakemake("--forceall", expect=1)
    assert [project.lines(name) for name in ("table", "new", "folder/table")] == expected
    assert not list(project.path.glob(".snakemake/mulligan/*"))


def test_the_first_rule_can_have_a_temporary_output_that_nothing_reads(project, snakemake):
    project.write("Snakefile", 'rule a:\n    output: touch("out"), temp(touch("scratch"))')
    snakemake("out")
    assert project.has("out")
    assert not project.has("scratch")


def test_snakemakes_own_retries_follow_those_of_mulligan(project, snakemake):
    rules = """
        rule a:
            output: "out"
            retries: 1
            resources: round=lambda wildcards, attempt: attempt
            shell: "echo {resources.round} >> ran; [ {resources.round} = 2 ] || no-such-tool; touch out"
        """
    project.write("Snakefile", rules)
    snakemake()
    assert project.lines("ran") == ["1", "2"]


def test_a_group_is_one_job_and_each_of_its_rules_follows_its_growth(project, snakemake):
    rules = """
        rule second:
            input: "first"
            output: "second"
            group: "pair"
            resources: mem_mb=400
            run:
                if resources.mem_mb < 800:
                    raise MemoryError
                shell("(cat {input}; echo {resources.mem_mb}) > {output}")
        rule first:
            output: temp("first"), protected(touch("kept"))
            group: "pair"
            resources: mem_mb=100
            shell: "echo {resources.mem_mb} > first"
        """
    project.write("Snakefile", rules)
    snakemake.heed_permissions()
    snakemake()
    assert project.lines("second") == ["200", "800"]
    assert project.states() == {"group:first+second/first": "succeeded"}


def test_a_checkpoint_can_make_siblings_with_odd_names_for_a_local_rule(project, snakemake):
    rules = f"""
        def copies(wildcards):
            return ["copies/" + name for name in os.listdir(checkpoints.split.get().output[0]) if name[0] != "."]
        rule gather:
            input: copies
            output: "all"
            localrule: True
            shell: "cat {{input:q}} > all"
        checkpoint split:
            output: directory("parts")
            run:
                os.mkdir("parts")
                for name in {ODD_VALUES}:
                    open("parts/" + name, "w").close()
        rule copy:
            input: "parts/{{name}}"
            output: "copies/{{name}}"
            run: Path(output[0]).write_text(wildcards.name + "\\n")
        """
    project.write("Snakefile", rules)
    snakemake()
    assert sorted(project.lines("all")) == sorted(ODD_VALUES)
    with view_run(str(project.path / ".mulligan"), None) as (_, store):
        assert dict(store.names()) == {"split": None} | {f"copy/{value}": "copy" for value in ODD_VALUES}
    assert not project.has("ran")


def test_ctrl_c_cancels_the_jobs_and_term_lets_them_finish(project, snakemake):
    rules = f"""
        rule second:
            input: "first"
            output: touch("second")
        rule first:
            output: "first"
            shell: "echo begun > first; echo first >> ran; {until("go")}; echo whole > first"
        """
    project.write("Snakefile", rules)
    interrupted = snakemake.start()
    wait_until(lambda: project.has("ran"))
    interrupted.send_signal(signal.SIGINT)
    snakemake.finish(interrupted, expect=1)
    assert project.states() == {"first": "cancelled"}

    project.write("Snakefile", rules.replace("echo first", "echo edited"))
    terminated = snakemake.start()
    wait_until(lambda: len(project.lines("ran")) == 2)
    terminated.terminate()
    wait_until(lambda: "Will exit after" in terminated.output())
    project.write("go")
    snakemake.finish(terminated, expect=1)
    assert project.lines("first") == ["whole"]
    assert project.history("first", "cause") == ["cancelled", None]
    assert project.states() == {"first": "succeeded"}


@pytest.mark.parametrize("flags", [[], ["--directory", "other"]])
def test_a_job_gets_the_directory_and_the_config_that_snakemake_has(project, snakemake, flags):
    rules = """
        workdir: "work"
        rule a:
            output: "out"
            run: Path("out").write_text(config["text"])
        """
    project.write("Snakefile", rules)
    text = "".join(ODD_VALUES)
    snakemake(*flags, "--mulligan-settings", "mulligan.yaml", "--config", f"text={text}")
    assert project.read("other/out" if flags else "work/out") == text


def test_the_jobs_that_the_breaker_holds_fail_and_are_not_started_later(project, snakemake):
    project.write("Snakefile", 'rule a:\n    output: "{n}.out"\n    shell: "touch {output}"')
    broken = "echo 'ValueError: no such module'; exit 1"
    output = snakemake("--keep-going", "--precommand", broken, "--", *(f"{n}.out" for n in range(40)), expect=1)
    assert "is held" in output
    assert set(project.states().values()) == {"failed", "cancelled"}


def test_a_mistake_in_the_settings_is_reported_with_its_line(project, snakemake):
    project.write("Snakefile", 'rule a:\n    output: touch("out")')
    project.write("site.yaml", "pools:\n  cluster: {backend: slurm, partiton: cpu}")
    output = snakemake("--mulligan-settings", "site.yaml", expect=1)
    assert "site.yaml:2: " in output
    assert "Traceback" not in output
