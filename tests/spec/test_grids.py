"""Keys of several columns, grids, groups of rows, and the choice of jobs with `--only`."""

import pytest

LANES = "sample,lane,kind\nA,1,x\nA,2,x\nB,1,y\n"
PIPELINE = """
    jobs:
      index: {run: x}
      align: {run: x, each: t.csv, needs: index}
      merge: {run: x, each: t.csv, group_by: sample, needs: "align/{sample}"}
      report: {run: x, needs: merge}
"""


@pytest.fixture(autouse=True)
def _lanes(project):
    project.write("t.csv", LANES)


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ("each: t.csv", "A/1 A/2 B/1"),
        ("each: t.csv, key: [Lane, sample]", "1/A 2/A 1/B"),
        ("each: {lr: [0.10, 1e-3], seed: 1..2}", "0.10/1 0.10/2 1e-3/1 1e-3/2"),
        ("each: {k: [7], samples: t.csv}", "7/A/1 7/A/2 7/B/1"),
        ("each: {k: [7], samples: t.csv}, key: [sample, lane]", "A/1 A/2 B/1"),
        ("each: {k: [7, 8], file: '*.csv'}", "7/t.csv 8/t.csv"),
        ("each: {m: [{model: a, size: 1}], k: [7]}", "a/7"),
        ("each: {lr: [1, 2], seed: []}", ""),
        ("each: {lr: [1, 2], seed: [3, 4]}, group_by: seed", "3 4"),
    ],
)
def test_rows_are_named_by_their_keys(project, keys, names):
    plan = project.load(f"jobs: {{j: {{run: x, {keys}}}}}")
    assert " ".join(job.name.removeprefix("j/") for job in plan.jobs) == names


def test_an_inferred_key_is_mentioned_until_it_is_confirmed(project):
    assert "`key: [sample, lane]`" in project.table(LANES).warnings[0]
    assert project.table(LANES, key="sample,lane").warnings == ()


def test_a_grid_has_the_columns_of_its_parts_and_takes_params(project):
    text = "{params: {n: 5}, defaults: {each: {z: [0]}}, jobs: {j: {run: x, each: {k: '{n}..{n}', s: t.csv}}}}"
    assert project.load(text).jobs[1].row == {"sample": "A", "lane": "2", "kind": "x", "k": "5"}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("each: {a: t.csv, b: 0.1}", "only one part"),
        ("each: {a: t.csv, lane: [1]}", 'the column "lane"'),
        ("each: {a: 1..2000, b: 1..2000}", "passes the limit"),
        ("each: {night}", "put it in quotes"),
        ("each: t.csv, key: sample", "already on line 2"),
        ("each: t.csv, key: []", "one column or more"),
        ("each: t.csv, group_by: smaple", 'Did you mean "sample"'),
        ("each: t.csv, group_by: sample, key: lane", 'Remove "key"'),
        ("group_by: sample", "there is no table"),
    ],
)
def test_mistakes_are_refused(project, refusal, keys, words):
    assert words in refusal(project.load, f"jobs: {{j: {{run: x, {keys}}}}}")


def test_a_group_needs_only_its_own_rows(project):
    jobs = {job.name: job for job in project.load(PIPELINE).jobs}
    assert (jobs["merge/A"].needs, jobs["merge/B"].needs) == (("align/A/1", "align/A/2"), ("align/B/1",))
    assert jobs["merge/A"].row == {"sample": "A", "lane": "1\n2", "kind": "x"}


def test_rows_can_be_gathered_by_any_column(project, refusal):
    text = "jobs: {t: {run: x, each: {lr: [1, 2], seed: [1, 2]}}, m: {run: x, after_any: t/seed=%s}}"
    assert project.load(text % 2).jobs[-1].after_any == ("t/1/2", "t/2/2")
    assert "does not exist" in refusal(project.load, text % 3)


@pytest.mark.parametrize(
    ("only", "chosen"),
    [
        (["merge/B"], "index align/B/1 merge/B"),
        (["align/A"], "index align/A/1 align/A/2"),
        (["*/2", "index"], "index align/A/2"),
        (["al*n"], "index align/A/1 align/A/2 align/B/1"),
    ],
)
def test_only_chooses_jobs_and_what_they_need(project, only, chosen):
    plan = project.load(PIPELINE, only=tuple(only))
    assert [job.name for job in plan.jobs if job.name not in plan.left_out] == chosen.split()


def test_only_refuses_a_pattern_that_matches_nothing(project, refusal):
    assert 'Did you mean "merge"' in refusal(project.load, PIPELINE, only=("merg",))


def test_a_row_with_a_blank_in_its_key_is_still_waited_for(project):
    project.write("t.csv", "sample,lane\nA,\nA,2\n")
    jobs = "{a: {run: x, each: t.csv}, b: {run: x, each: t.csv, needs: 'a/{sample}/{lane}'}}"
    assert [job.needs for job in project.load(f"jobs: {jobs}").jobs[2:]] == [("a/A/",), ("a/A/2",)]


def test_a_stray_space_does_not_split_a_group(project, refusal):
    project.write("t.csv", "run,sample\n1,liver\n2,liver \n")
    message = refusal(project.load, "jobs: {a: {run: x, each: t.csv, group_by: sample}}")
    assert message.startswith('t.csv:3: "liver " differs only in spaces')


def test_one_value_in_a_grid_is_told_to_be_a_list(project, refusal):
    assert "write it as a list: [0.1]" in refusal(project.load, "jobs: {a: {run: x, each: {lr: 0.1, seed: [1]}}}")
