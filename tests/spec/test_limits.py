import os
import tracemalloc

import pytest

from mulligan.spec import limits

DOUBLING = "x-0: &a0 [x, x]\n" + "".join(f"x-{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
DEEPENING = "x-0: &a0 [x]\n" + "".join(f"x-{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 2000))
MANY_DEFAULTS = f"defaults: {{outputs: [{'x,' * 10_000}]}}\njobs:\n" + "".join(f" j{n}:\n" for n in range(10_000))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (DOUBLING, "10,000,000 values"),
        (f"x-a: &a {'x' * 1_000_000}\nx-b: [{'*a,' * 2000}]", "10,000,000 values"),
        (DEEPENING, "50 levels"),
        ("[" * 100_000, "50 levels"),
        (MANY_DEFAULTS, "50,000,000 values"),
        ("jobs: {a: {run: x, each: 1..999999999999}}", "1,000,000 jobs"),
    ],
    ids=["aliases", "long aliases", "nested aliases", "nesting", "defaults", "range"],
)
def test_a_runaway_jobs_file_is_refused(project, refusal, text, words):
    assert words in refusal(project.load, text)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("t.csv", "id,n\na," + "x" * 120_000, "100,000 bytes"),
        ("t.csv", 'id,n\na,"' + "x\n" * 200_000, "100,000 bytes"),
        ("t.csv", ",".join(f"c{n}" for n in range(2000)), "1,000 columns"),
        ("t.csv", "id\n" + "," * 2_000_000, "1,000,000 characters"),
        ("t.jsonl", '{"id":' + "[" * 100_000, "50 levels"),
    ],
    ids=["value", "open quote", "columns", "line", "nesting"],
)
def test_a_runaway_table_is_refused(project, refusal, name, text, words):
    assert words in refusal(project.table, text, name)


def test_a_huge_file_is_refused_unread(project, refusal):
    project.write("huge", "")
    os.truncate(project.path / "huge", 1 << 30)
    assert "limit of 64M" in refusal(project.plan, file="huge")
    assert "limit of 256M" in refusal(project.plan, table="huge", command=("x",))


def test_too_many_rows_are_refused(project, refusal, monkeypatch):
    monkeypatch.setattr(limits, "JOBS", 3)
    assert refusal(project.table, "id\na\nb\nc\nd\n").startswith("t.csv:5: the table passes the limit of 3 rows")


def test_too_many_jobs_are_refused(project, refusal, monkeypatch):
    monkeypatch.setattr(limits, "JOBS", 3)
    assert "3 jobs" in refusal(project.load, "jobs: {a: {run: x, each: 1..2}, b: {run: x, each: 1..2}}")


def test_too_many_dependencies_are_refused(project, refusal, monkeypatch):
    monkeypatch.setattr(limits, "DEPENDENCIES", 1)
    assert "1 dependencies" in refusal(project.load, "jobs: {a: {run: x}, b: {run: x, each: 1..2, needs: a}}")


def test_a_long_chain_is_checked_without_recursion(project, refusal):
    text = "jobs: {a: {each: t.csv, run: x, needs: ['a/{next}']}}"
    chain = "id,next\n" + "".join(f"{n},{n + 1}\n" for n in range(19_999))
    project.write("t.csv", chain + "19999,\n")
    assert len(project.load(text).jobs) == 20_000
    project.write("t.csv", chain + "19999,0\n")
    assert "(20,000 in all)" in refusal(project.load, text)


def test_a_table_that_needs_a_table_has_one_dependency_a_row(project):
    plan = project.load("jobs: {a: {each: 1..20000, run: x}, b: {each: 1..20000, run: x, needs: a}}")
    assert {job.needs for job in plan.jobs} == {(), ("a",)}


@pytest.mark.slow
def test_a_job_written_out_takes_little_memory(project):
    job = "  j{0}: {{run: ./work {0}, resources: {{cpus: 2, memory: 4G}}, outputs: [out/{0}], retry: 3}}\n"
    project.load("jobs: {imports: {run: x}}")
    tracemalloc.start()
    try:
        project.load("jobs:\n" + "".join(map(job.format, range(2000))))
        assert tracemalloc.get_traced_memory()[1] / 2000 < 2100
    finally:
        tracemalloc.stop()


def test_too_many_written_jobs_are_refused_before_any_is_read(project, refusal, monkeypatch):
    monkeypatch.setattr(limits, "JOBS", 2)
    message = refusal(project.load, "jobs:\n  a: {no_such_key: x}\n  b: {run: x}\n  c: {run: x}\n")
    assert message.endswith(":4: this passes the limit of 2 jobs. Split the run.")
