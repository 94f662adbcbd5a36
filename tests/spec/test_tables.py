import csv
import io
import json
import os

import pytest

AWKWARD = [
    "007",
    "1e5",
    "3.10",
    "$(rm x)",
    "two\nlines",
    'say "hi"',
    "a,b;c\td|e",
    " padded ",
    "{id}",
    "é 样",
    "",
    "\\",
]
USES_ID = 'echo "$id"'


def rows(plan):
    return [job.row for job in plan.jobs]


@pytest.mark.parametrize("run", [USES_ID, "true"])
@pytest.mark.parametrize("separator", ",;\t|")
def test_values_stay_text(project, separator, run):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("id", "value"), *enumerate(AWKWARD)])
    plan = project.table(text.getvalue(), run=run)
    assert ([row["value"] for row in rows(plan)], plan.warnings) == (AWKWARD, ())


def test_json_lines_keep_numbers_as_written(project):
    text = '{"id": 1e5, "a": 3.10, "b": null, "c": true, "d": [1.0, {"k": "é"}]}\n'
    expected = [{"id": "1e5", "a": "3.10", "b": "", "c": "true", "d": '[1.0,{"k":"é"}]'}]
    assert rows(project.table(text, "t.jsonl")) == rows(project.table(f"[\n{text}]", "t.json")) == expected


def test_json_lines_keep_text(project):
    lines = (json.dumps({"id": index, "value": value}) for index, value in enumerate(AWKWARD))
    assert [row["value"] for row in rows(project.table("\n".join(lines), "t.jsonl"))] == AWKWARD


def test_the_rule_for_headers(project):
    plan = project.table("Sample ID, Größe (µm) ,16S,样本,fastqR1,Path\na,b,c,d,e,f\n")
    assert plan.jobs[0].spec.columns == ("sample_id", "grosse_m", "_16s", "column_4", "fastqr1", "path")


@pytest.mark.parametrize(
    "text",
    [
        "Plates, March\nid,n\na,1\nb,2\n",
        "Exported by,Kim\nid,n\na,1\nb,2\n",
        "ID\n\nid,n\na,1\nb,2\n",
        "# made by a tool, v2, today\n#id,n\na,1\nb,2\n",
        "Plates, March\nid;n\na;1\nb;2\n",
        "sep=:\nid:n\na:1\nb:2\n",
        "id,n,,\na,1\nb,2,\n,,,\n",
        ",,\n,id,n\n,a,1\n,b,2\n",
        'id, n\n"a", "1"\nb  , 2  \n',
        "id,n\n a ,1\nb\xa0,2",
    ],
)
def test_a_column_that_the_job_uses_settles_the_layout(project, text):
    plan = project.table(text, run=USES_ID)
    assert (rows(plan), plan.warnings) == ([{"id": "a", "n": "1"}, {"id": "b", "n": "2"}], ())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("id\na;b\nc;d\n", [{"id": "a;b"}, {"id": "c;d"}]),
        ("My list\nid\na\n", [{"id": "a"}]),
        ("id;n\na;1,5\nb;2,5\n", [{"id": "a", "n": "1,5"}, {"id": "b", "n": "2,5"}]),
        ('id\tn\na\t"big" one\nb\t5"\n', [{"id": "a", "n": '"big" one'}, {"id": "b", "n": '5"'}]),
        (",id\n0,a\n", [{"column_1": "0", "id": "a"}]),
        ('id,n\r\na,"x\r\ny"\r\n', [{"id": "a", "n": "x\ny"}]),
    ],
)
def test_layouts_that_invite_a_misreading(project, text, expected):
    assert rows(project.table(text, run=USES_ID)) == expected


@pytest.mark.parametrize(
    ("data", "warning"),
    [
        (b"Plates\nid,n\na,1\n", "t.csv:2: this was taken as the header, and 1 row above it as a title"),
        (b"id,n\na,1\nTotal,1\n", "t.csv:3: this looks like a row of totals"),
    ],
)
def test_a_guess_is_never_silent(project, data, warning):
    [given] = project.table(data).warnings
    assert given.startswith(warning)


@pytest.mark.parametrize(
    ("name", "data", "line", "words"),
    [
        ("t.csv", "", 1, "empty"),
        ("t.csv", "id,n\na,1\nb\n", 3, "1 cell, but the header on line 1 has 2"),
        ("t.csv", 'id,n\na,"1\n"\nb,2,3\n', 4, "3 cells"),
        ("t.csv", "id,n\na,1,x\nb,2,y\n", 2, "3 cells"),
        ("t.csv", "id;n\na;1\nb\n", 3, "1 cell"),
        ("t.csv", "id\na\nb,c\nd\n", 3, "2 cells"),
        ("t.csv", "id,,n\na,x,1\n", 2, "no name"),
        ("t.csv", "id,n\na,1\n\na,1\n", 4, "this row is already on line 2"),
        ("t.csv", "id,n\n,1\n", 2, 'no "id"'),
        ("t.csv", "id,n\na,1\n,2\n,3\n", 3, 'no "id"'),
        ("t.csv", "id,n\na,1\nn,id\n", 3, "repeats the header in another order"),
        ("t.csv", "id,PATH\na,1\n", 1, "programs rely on"),
        ("t.csv", "id,HTTP Proxy\na,1\n", 1, "programs rely on"),
        ("t.csv", "id,MULLIGAN_JOB\na,1\n", 1, "programs rely on"),
        ("t.csv", "Sample ID,sample-id\na,1\n", 1, "would both be $sample_id"),
        ("t.csv", 'id,n\na,"1\nb,2\n', 2, "never closed"),
        ("t.csv", 'id,n\na,"1"x\n', 2, "closing quote"),
        ("t.csv", "kg,net;id\n1,5;a\n", 1, "commas or by semicolons"),
        ("t.txt", "NA12878,1\nNA12891,2\n", 1, "Add a header"),
        ("t.txt", "data/left.fq,a\ndata/right.fq,b\n", 1, "Add a header"),
        ("t.csv", "id\na\0\n", 2, "NUL"),
        ("t.csv", "id\ncafé\n".encode("cp1252"), 2, "Save the file as UTF-8"),
        ("t.csv", "id\nЖизнь\n".encode("cp1251"), 2, "encoding"),
        ("t.csv", "id\n日本語\n".encode("shift_jis"), 2, "encoding"),
        ("t.csv", "id\ncafé\n".encode("mac_roman"), 2, "encoding"),
        ("t.csv", "id\ncafé\n".encode() + b"th\xe9\n", 3, "encoding"),
        ("t.csv", "id\na\n".encode("utf-16")[:-1], 2, "damaged"),
        ("t.csv", b"\x1f\x8b\x08", 1, "gunzip"),
        ("t.xls", b"\xd0\xcf\x11\xe0", 1, "Save it as plain .xlsx"),
        ("t.jsonl", '{"id": 1}\n\n{"id": 2, "n": 3}\n', 3, 'has "n", unlike line 1'),
        ("t.jsonl", '{"id": 1, "id": 2}\n', 1, "twice"),
        ("t.jsonl", '{"id": 1}\n{"id": \n', 2, "not valid JSON"),
        ("t.jsonl", '{"id": 1}\n[1]\n', 2, "JSON object"),
        ("t.jsonl", '{"id": "\\u0000"}\n', 1, "NUL"),
        ("t.jsonl", '{"id": "\\ud800"}\n', 1, "not valid Unicode"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(project, refusal, name, data, line, words):
    message = refusal(project.table, data, name)
    assert message.startswith(f"{name}:{line}: ")
    assert words in message


@pytest.mark.parametrize("text", ["sample\nSRR1\n", "Accession\nSRR1\n"])
def test_a_header_is_not_taken_for_an_item(project, text):
    project.write("t.txt", text)
    assert [job.row for job in project.plan(table="t.txt", command=("echo", "{item}")).jobs] == [{"item": "SRR1"}]


@pytest.mark.parametrize(
    ("each", "expected"),
    [
        ("[no, 010, null]", [{"item": "no"}, {"item": "010"}, {"item": "null"}]),
        ("[a], key: Seed", [{"seed": "a"}]),
        ("[{id: a, n: 1}, {n: ~, id: b}]", [{"id": "a", "n": "1"}, {"id": "b", "n": ""}]),
        ("-1..1", [{"item": "-1"}, {"item": "0"}, {"item": "1"}]),
        ("08..12..2", [{"item": "08"}, {"item": "10"}, {"item": "12"}]),
        ("'in/**/*.fq*'", [{"item": "in/a b.fq", "stem": "a b"}, {"item": "in/x/c.1.fq.gz", "stem": "c.1"}]),
        ("'in/*.fq', key: reads", [{"reads": "in/a b.fq", "stem": "a b"}]),
        ("'odd[1].csv'", [{"id": "a"}]),
    ],
)
def test_lists_ranges_and_globs(project, each, expected):
    for name in "in/x/c.1.fq.gz", "in/a b.fq", "in/.hidden.fq", "odd[1].csv":
        project.write(name, "id\na\n")
    assert rows(project.load(f"jobs: {{a: {{run: x, each: {each}}}}}")) == expected


def test_a_glob_can_name_its_jobs_by_stem(project):
    project.write("in/a.fq", "")
    assert project.load("jobs: {j: {run: x, each: in/*, key: stem}}").jobs[0].name == "j/a"


def test_a_file_name_that_is_not_unicode_is_refused(project, refusal):
    try:
        project.write(os.fsdecode(b"in/caf\xe9"), "")
    except OSError:
        pytest.skip("this filesystem allows only Unicode names")
    assert "not valid Unicode" in refusal(project.load, "jobs: {j: {run: x, each: in/*}}")


@pytest.mark.parametrize("each", ["~/t.csv", "~/*.csv"])
def test_a_path_can_start_at_home(project, monkeypatch, each):
    monkeypatch.setenv("HOME", str(project.path / "home"))
    project.write("home/t.csv", "id\na\n")
    assert len(project.load(f"jobs: {{j: {{run: x, each: {each}}}}}").jobs) == 1
