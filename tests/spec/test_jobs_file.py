import json
import math
import subprocess
import sys

import pytest

from mulligan.model.evidence import Cause
from mulligan.model.jobs import Hook
from mulligan.model.pools import Pool, Price, Step
from mulligan.model.resources import GIB, Resources
from mulligan.model.retry import Backoff, Budget, Retry, Rule

FULL = """
    name: nightly
    notify: {run: [mail, me], time: 10s}
    pools:
      spot: {backend: cluster, partition: cheap, spot: yes, price: {cpu: 0.01}, max_wait: 20m}
      sure: {backend: cluster, max_running: 200, launch_interval: 2s, max: {memory: 1T}}
    defaults:
      resources: {cpus: 2, memory: 4G, time: 30m}
      ladder: [{pool: spot, tries: 3}, {pool: sure, tries: unlimited, resources: {cpus: 8}}]
      env: {A: a, B: b}
      cluster: {account: lab, labels: {team: x, tier: low}}
      cleanup: {run: ./tidy, time: 1m}
      retry:
        max_attempts: 12
        memory: {retries: 3, grow: 1.5, max: 256G}
        transient: {retries: 5, backoff: {initial: 2s, max: 5m}}
        error: 1
      rules: [{log: "licen[cs]e", cause: transient, advice: Wait.}]
    jobs:
      job:
        run: work
"""


def job_with(project, line, **flags):
    return project.load(f"{FULL}        {line}\n", **flags).jobs[0]


def test_the_smallest_file(project):
    plan = project.load("jobs: {hello: {run: echo hello}}")
    [job] = plan.jobs
    assert (plan.name, plan.directory, plan.warnings) == ("jobs", str(project.path), ())
    assert (job.name, job.spec.command, job.spec.ladder) == ("hello", "echo hello", (Step(Pool("local")),))


def test_a_full_file(project):
    plan = project.load(FULL)
    spot = Pool("spot", "cluster", True, Price(cpu=0.01), max_wait=1200, settings={"partition": "cheap"})
    sure = Pool("sure", "cluster", max=Resources(memory=1024 * GIB), max_running=200, launch_interval=2)
    spec = plan.jobs[0].spec
    assert (plan.name, plan.notify) == ("nightly", Hook(("mail", "me"), 10))
    assert plan.jobs[0].resources == Resources(cpus=2, memory=4 * GIB, time=1800)
    assert spec.ladder == (Step(spot, 3), Step(sure, math.inf, Resources(cpus=8)))
    assert spec.rules == (Rule(Cause.TRANSIENT, "licen[cs]e", advice="Wait."),)
    assert spec.retry == Retry(
        max_attempts=12,
        budgets={
            Cause.MEMORY: Budget(3, grow=1.5, max=256 * GIB),
            Cause.TRANSIENT: Budget(5, Backoff(initial=2, max=300)),
            Cause.ERROR: Budget(1),
        },
    )


def test_mappings_are_merged_over_the_defaults_and_null_unsets(project):
    assert job_with(project, "resources: {memory: 8G, time: null}").resources == Resources(cpus=2, memory=8 * GIB)
    assert job_with(project, "env: {B: ~, C: ''}").spec.env == {"A": "a", "C": ""}
    assert job_with(project, "cleanup: {time: 2m}").spec.cleanup == Hook("./tidy", 120)
    assert job_with(project, "cleanup: null").spec.cleanup is None
    assert job_with(project, "retry: null").spec.retry == Retry()
    settings = job_with(project, "cluster: {labels: {tier: high}}").spec.settings
    assert settings == {"cluster": {"account": "lab", "labels": {"team": "x", "tier": "high"}}}


def test_retry_keys_are_merged_at_every_depth(project):
    budgets = job_with(project, "retry: {memory: 1, transient: {backoff: {factor: 3}}}").spec.retry.budgets
    assert budgets[Cause.MEMORY] == Budget(1, grow=1.5, max=256 * GIB)
    assert budgets[Cause.TRANSIENT] == Budget(5, Backoff(initial=2, factor=3, max=300))


@pytest.mark.parametrize("line", ["retry: 0", "retry: {retries: 0}"])
def test_one_count_drops_the_inherited_counts_but_not_growth(project, line):
    retry = job_with(project, line).spec.retry
    assert (retry.retries, retry.max_attempts) == (0, None)
    assert {budget.retries for budget in retry.budgets.values()} == {None}
    assert retry.budgets[Cause.MEMORY].grow == 1.5


def test_the_other_retry_keys(project):
    line = "retry: {only: [node, preempted], climb_on: any, backoff: 5s, stop_on_repeat: true, max_attempts: unlimited}"
    retry = job_with(project, line).spec.retry
    assert (retry.only, retry.climb_on) == ({Cause.NODE, Cause.PREEMPTED}, set(Cause))
    assert (retry.backoff, retry.max_attempts) == (Backoff.fixed(5), math.inf)
    assert retry.budgets[Cause.ERROR] == Budget(1, stop_on_repeat=True)


def test_a_long_first_wait_is_not_cut_by_the_default_maximum(project):
    assert job_with(project, "retry: {backoff: {initial: 1h}}").spec.retry.backoff.max == 3600


def test_a_jobs_rules_come_first(project):
    rules = job_with(project, "rules: [{exit_code: [75, 76], cause: preempted}]").spec.rules
    assert [(rule.cause, rule.exit_codes) for rule in rules] == [(Cause.PREEMPTED, {75, 76}), (Cause.TRANSIENT, None)]


def test_a_single_rule_does_not_take_conditions_from_a_single_inherited_one(project):
    plan = project.load("""
        defaults: {rules: {log: busy, cause: transient}}
        jobs: {a: {run: x, rules: {exit_code: 75, cause: node}}}
    """)
    assert plan.jobs[0].spec.rules == (Rule(Cause.NODE, exit_codes=frozenset({75})), Rule(Cause.TRANSIENT, "busy"))


@pytest.mark.parametrize("line", ["pool: sure", "pool: sure\n        ladder: null"])
def test_pool_replaces_an_inherited_ladder(project, line):
    assert [step.pool.name for step in job_with(project, line).spec.ladder] == ["sure"]


def test_a_script_replaces_an_inherited_command_and_editing_it_is_an_edit(project):
    def command(contents):
        project.write("work.sh", contents)
        return project.load("{defaults: {run: x}, jobs: {a: {script: work.sh}}}").jobs[0].spec.command

    assert command("one").path == "work.sh"
    assert command("one") == command("one") != command("two")


@pytest.mark.parametrize(
    ("newline", "encoding", "problem"),
    [
        ("\r\n", "utf-8", "line endings"),
        ("\r", "utf-8", "line endings"),
        ("\n", "utf-8-sig", "byte-order mark"),
        ("\n", "utf-16-le", "UTF-16"),
    ],
)
def test_a_script_that_no_shell_could_read_is_refused(project, refusal, newline, encoding, problem):
    project.write("work.sh", newline.join(["#!/usr/bin/env bash", "true", ""]).encode(encoding))
    assert problem in refusal(project.load, "jobs: {a: {script: work.sh}}")


def test_python_reads_windows_line_endings_so_they_are_allowed(project):
    project.write("work.py", "#!/usr/share/bin/python3\r\npass\r\n")
    assert project.load("jobs: {a: {script: work.py}}").jobs[0].spec.command.path == "work.py"


def test_flags_override_every_job(project):
    flags = {"resources": Resources(memory=GIB), "retries": 7, "delay": 3, "notify": "ping", "name": "today"}
    plan = project.load(FULL, **flags)
    retry = plan.jobs[0].spec.retry
    assert (plan.name, plan.notify, plan.jobs[0].resources.memory) == ("today", Hook("ping"), GIB)
    assert (retry.retries, retry.max_attempts, retry.backoff) == (7, None, Backoff.fixed(3))
    assert retry.budgets[Cause.TRANSIENT] == Budget()


def test_the_backend_flag_takes_over_pools_whose_backend_is_not_installed(project):
    text = "{pools: {p: {backend: other, queue: q, max_running: 2}}, jobs: {a: {run: x, other: {k: v}}}}"
    assert project.load(text, backend="local").pools == {"p": Pool("p", max_running=2)}


def test_a_single_command_is_taken_as_it_is(project):
    command = ("/bin/bash", "-c", "echo {mulligan.nothing} {x}", "")
    plan = project.plan(command=command, backend="cluster")
    [job] = plan.jobs
    assert (plan.name, job.name, job.spec.command, list(plan.pools)) == ("bash", "bash", command, ["cluster"])
    assert job.spec.retry.budgets == {Cause.ERROR: Budget(stop_on_repeat=False)}


def test_a_command_with_a_table_is_named_after_the_table(project):
    plan = project.table("n,id\n1,a\n", "in/samples.csv", key="ID")
    assert (plan.name, plan.directory, plan.tables) == ("samples", str(project.path), {"samples"})
    assert [job.name for job in plan.jobs] == ["samples/a"]
    assert project.plan(table="1..2", command=("./sim", "{item}")).name == "sim"


def test_paths_are_relative_to_the_jobs_file_and_shown_as_typed(project, refusal):
    project.write("sub/jobs.yaml", "jobs: {a: {each: t.csv, run: x}}")
    project.write("sub/t.csv", "id\nx\n")
    assert project.plan(file="sub/jobs.yaml").directory == str(project.path / "sub")
    project.write("sub/t.csv", "id\nx\nx\n")
    assert refusal(project.plan, file="sub/jobs.yaml").startswith("sub/t.csv:3: ")


def test_values_mean_what_was_typed(project):
    typed = ["no", "010", "3.10", "1:30:00", "2027-01-02", "1e5", "0x1F", "null", "~"]
    plan = project.load(f"jobs: {{010: {{run: [{', '.join(typed)}], env: {{A: no, B: 'null'}}}}, no: {{run: true}}}}")
    assert [job.name for job in plan.jobs] == ["010", "no"]
    assert (plan.jobs[0].spec.command, plan.jobs[1].spec.command) == (tuple(typed), "true")
    assert plan.jobs[0].spec.env == {"A": "no", "B": "null"}


def test_anchors_and_merge_keys(project):
    plan = project.load("""
        x-small: &small {resources: {cpus: 1}, run: small}
        .large: &large {resources: {cpus: 8}, workdir: big}
        jobs:
          a: &a
            run: own
            <<: [*small, *large]
          b: *a
    """)
    for job in plan.jobs:
        assert (job.spec.command, job.resources.cpus, job.spec.workdir) == ("own", 1, "big")


@pytest.mark.parametrize("indent", [None, 2, "\t"])
@pytest.mark.parametrize("escaped", [True, False])
def test_plain_json(project, indent, escaped):
    command = 'echo "é 🎲" \\ud83c\\udfb2 \x7f \u2028 \x85 / \t'
    document = {"jobs": {"a": {"run": command, "retry": 3, "resources": {"cpus": 0.5}, "image": None}}}
    [job] = project.load(json.dumps(document, indent=indent, ensure_ascii=escaped).encode()).jobs
    assert (job.spec.command, job.spec.retry.retries, job.resources.cpus) == (command, 3, 0.5)


def test_any_text_can_name_a_job(project):
    names = ["a b", "it's", '"', "a/b", "..", "../../x", "$(rm x)", "x-y", "<<", "é\n"]
    jobs = {name: {"run": "x", "needs": names[:index]} for index, name in enumerate(names)}
    assert [job.name for job in project.load(json.dumps({"jobs": jobs})).jobs] == names


def test_rows_fill_dependencies_and_sizes_and_a_blank_means_none(project):
    project.write("t.csv", "id,after,gb\na,,2\nb,a,\n")
    plan = project.load("""
        defaults: {resources: {memory: 1G}}
        jobs:
          step: {each: t.csv, run: x, needs: ["step/{after}"], resources: {memory: "{gb}G"}}
          last: {run: x, after_any: step}
    """)
    assert [(job.needs, job.after_any, job.resources.memory) for job in plan.jobs] == [
        ((), (), 2 * GIB),
        (("step/a",), (), GIB),
        ((), ("step",), GIB),
    ]


def test_a_table_without_rows_can_still_be_needed(project):
    project.write("t.csv", "id\n")
    plan = project.load("jobs: {rows: {each: t.csv, run: x}, last: {run: x, needs: rows}}")
    assert (plan.tables, [job.name for job in plan.jobs]) == ({"rows"}, ["rows/", "last"])
    assert plan.jobs[0].absence.reason.startswith('"t.csv" gives no rows.')


@pytest.mark.parametrize(
    "run",
    [
        """awk '{print}' "${sample}" | awk '{print $i}'""",
        'for f in a b; do echo "$f $sample ${other:-x} $HOME"; done',
        'SAMPLE=$sample; echo "$SAMPLE"',
        ["awk", "{print}", "{sample}"],
        ["bash", "-c", 'echo "$1"', "_", "{sample}"],
        ["bash", "script.sh", "-c", "{sample}"],
        ["java", "-Xmx{mulligan.memory_mb}m", "{sample}", '{"json": 1}', "{}"],
    ],
)
def test_braces_and_dollars_that_are_right_pass_in_silence(project, run):
    job = {"each": ["x"], "key": "sample", "run": run, "resources": {"memory": "1G"}}
    assert project.load(json.dumps({"jobs": {"a": job}})).warnings == ()


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ('run: cat "$sample_sorted"', '$sample_sorted is not a column, and may be empty. Did you mean "sample"?'),
        ("run: [cat, $sample]", "no shell reads this, so $sample stays as it is. Write {sample}."),
        ("run: [get, '{sample}', '{title}']", "{title} is not a column, so it stays as it is"),
        ("run: echo\xa0hello", "no-break space"),
    ],
)
def test_likely_slips_get_a_warning(project, line, warning):
    [given] = project.load(f"jobs: {{a: {{each: [x], key: sample, {line}}}}}").warnings
    assert warning in given


def test_a_single_command_imports_no_parser():
    program = """
import sys
from mulligan.backends.registry import InstalledBackends
from mulligan.model.jobs import PlanSource
from mulligan.spec.plans import load_plan
load_plan(PlanSource("/", command=("true",)), InstalledBackends())
print(*sorted({"yaml", "openpyxl", "csv", "regex", "difflib", "importlib.metadata"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []
