"""Sample sheets, lists, scripts and jobs files as people really save or type them."""

import json

import pytest

from mulligan.engine.plans import plan_from
from mulligan.model.jobs import PlanSource
from mulligan.spec import limits, sbatch

USES_ID = 'echo "$id"'
TWO_ROWS = [{"id": "a", "n": "1"}, {"id": "b", "n": "2"}]


def rows(plan):
    return [job.row for job in plan.jobs]


@pytest.mark.parametrize("run", [USES_ID, "true"])
@pytest.mark.parametrize(
    "text",
    [
        "id\tn\n#q2:types\tnumeric\na\t1\nb\t2\n",
        '#id\tn\n# a 5" disc, "unclosed\na\t1\n#\nb\t2\n',
        'id,n\na,1\n# one,"two,three\n"# four, five",\nb,2\n',
        "[Header],\nName,x\n[Reads]\n151\n[Data],\nid,n\na,1\nb,2\n,\n",
        "[Header]\nid,x\n[BCLConvert_Data]\nid,n\na,1\nb,2\n\n[Cloud_Settings]\nk,v\n[Cloud_Data]\nid,n\nc,3\n",
        "[Header]\rk;v\r[Data]\rid;n\ra;1\rb;2\r[Settings]\rk;v\r",
        "\ufeffid,n\r\na,1\r\n\ufeffid,n\r\nb,2\r\n",
        "\ufeffid,n\r\na,1\ufeffid,n\r\nb,2",
        "id,n\na,1\nID, N\nb,2\n",
        "id,n\n #q2:types,numeric\na,1\nb,2\n",
        "id,n\na,1\nid,n,\n  # a note\nb,2\n",
        '"id","n"\n"#q2:types","numeric"\n"a","1"\n"b","2"\n',
        "#id\tn\t\n#q2:types\tnumeric\t\na\t1\nb\t2\n",
        "[Header]\nk,v\n[Data]\nid,n\na,1\n[Header]\nk,v\n[Data]\nid,n\nb,2\n",
        "[Data]\nid,n\na,1\nb,2\n [Cloud_Settings],optional\nk,v\n",
    ],
)
def test_comments_sections_and_joined_files_give_only_the_rows(project, text, run):
    plan = project.table(text, run=run)
    assert (rows(plan), plan.warnings) == (TWO_ROWS, ())


@pytest.mark.parametrize("text", ["# id,old\nid,n\na,1\nb,2\n", "id,n\na,1\nb,2\n[Settings],\nk,v\n"])
def test_a_commented_out_header_and_a_later_section_are_not_the_table(project, text):
    assert rows(project.table(text, run=USES_ID)) == TWO_ROWS


@pytest.mark.parametrize(
    ("text", "run", "words"),
    [
        ("a1,1\nid,n\nz1,2\n", USES_ID, "t.csv:1: this looks like a row of the table, but is above the header"),
        ("id,n\na,1\nid;n\nb;2\n", USES_ID, "t.csv:3: this repeats line 1 with another separator"),
        ("id,n,x\na,1,p\nid,n,y\nb,2,q\n", USES_ID, "t.csv:3: this row looks like the header of another file"),
        ("liver,liver.fq\nlung,lung.fq\n", "true", 't.csv:1: "liver.fq" looks like a value'),
        ('id,n,x\na,"p,1\n# note\nb,q",2\n', USES_ID, "t.csv:2: a quote opens here"),
        ("id\tn\tx\na\t1 p\nb\t2\tq\n", USES_ID, "t.csv:2: this row has 2 cells"),
        ("id\tn\tx\na\t1\tp\nb\t2", USES_ID, "t.csv:3: this row has 2 cells"),
    ],
)
def test_a_table_that_would_lose_or_gain_a_row_is_refused(project, refusal, text, run, words):
    assert refusal(project.table, text, run=run).startswith(words)


def test_a_tsv_that_has_lost_its_last_tabs_has_blanks_there(project):
    plan = project.table("id\tn\tcontrol\na\t1\tb\nb\t2\n", run=USES_ID)
    assert [job.values for job in plan.jobs] == [("a", "1", "b"), ("b", "2", "")]
    assert "ends early" in plan.warnings[0]


@pytest.mark.parametrize(
    "items", [["chrX", "chr1"], ["tumor_sample", "normal_sample"], ["https://x/?a=1,2", "https://x/?a=3,4"]]
)
def test_a_job_that_uses_item_gets_every_line_of_a_list(project, items):
    plan = project.table("\n".join(items), name="list.txt", run='echo "$item"')
    assert rows(plan) == [{"item": item} for item in items]


def test_the_job_chooses_among_sections(project):
    text = "[gene-expression]\nreference,/ref\n[libraries]\nid,n\na,1\nb,2\n[samples]\nname,tag\nx,1\n"
    assert rows(project.table(text, run=USES_ID)) == TWO_ROWS


def test_a_row_that_is_commented_out_is_mentioned_and_a_quoted_one_runs(project):
    plan = project.table('id,n\n#1,x\n"#2","y\n# z"\n', run=USES_ID)
    assert rows(plan) == [{"id": "#2", "n": "y\n# z"}]
    assert plan.warnings[0].startswith("t.csv:2: 1 row starts with #")


@pytest.mark.parametrize("cells", [['"', "x", '"'], ['"big', "x", '5"']])
def test_stray_quotes_in_a_tsv_swallow_no_row(project, cells):
    text = "id\tn\n" + "".join(f"s{index}\t{cell}\n" for index, cell in enumerate(cells))
    assert [row["n"] for row in rows(project.table(text, "t.tsv"))] == cells


@pytest.mark.parametrize(
    ("text", "start"),
    [
        ('id,n\na,"\nb,"\n', "t.csv:2: a quote opens here"),
        ('id,n,m\na,"big,1\nb,5",2\n', "t.csv:2: a quote opens here"),
        ("\ufeffid,n\na,1\n\ufeffname,m\nb,2\n", "t.csv:3: another file was joined"),
        ("[Header]\nk,v\n[Data]\nid,n\na\n", "t.csv:5: this row has 1 cell"),
        ("[one]\nk,v\n[two]\nl,w\n", "t.csv:1: this file has [sections]"),
        ("SRR1\nSRR2\n", 't.csv:1: "SRR1" looks like a value'),
    ],
)
def test_what_cannot_be_read_surely_is_refused_with_its_cause(project, refusal, text, start):
    assert refusal(project.table, text, run=USES_ID).startswith(start)


def test_a_separator_line_vouches_for_quotes(project):
    assert rows(project.table('sep=,\nid,n\na,"\nb,"\n')) == [{"id": "a", "n": "\nb,"}]


@pytest.mark.parametrize(
    ("text", "warnings"),
    [("SRR101\nSRR102\nSRR103", 0), ("# Runs\nin/a.fq\n\nin/b.fq\n", 0), ("SRR1\nERR2\n", 1), ("liver\nlung\n", 1)],
)
def test_a_list_needs_no_header(project, text, warnings):
    project.write("t.txt", text)
    plan = project.plan(table="t.txt", command=("echo", "{item}"))
    assert [row["item"] for row in rows(plan)] == text.removeprefix("# Runs").split()
    assert len(plan.warnings) == warnings


@pytest.mark.parametrize("value", ["x" * 500, "x" * 150, [1] * 500])
def test_a_huge_row_of_json_is_refused_unparsed(project, refusal, monkeypatch, value):
    monkeypatch.setattr(limits, "LINE_LENGTH", 100)
    records = [{"id": index, "v": "y" * 50} for index in range(20)]
    assert len(project.table(json.dumps(records), "t.json").jobs) == 20
    text = "\n".join(map(json.dumps, [*records, {"id": "z", "v": value}]))
    assert refusal(project.table, text, "t.jsonl").startswith("t.jsonl:21: this row is over the limit")


@pytest.mark.parametrize(
    ("run", "words"),
    [
        ("echo sample #5 > b.txt", "is a comment"),
        ('echo "step # one"', "is a comment"),
        ("grep -v #CHROM in.vcf | wc", "is a comment"),
        ("\n      bwa index ref.fa\n      bwa mem ref.fa", "YAML joins"),
        ("cd out\n      ls", "YAML joins"),
        ("tool \\\n      --flag", "YAML joins"),
        (">\n      mkdir out\n      cd out", "YAML joins"),
        ("make  # then > this", None),
        ("make #quick", None),
        ('echo "it\'s" # fine', None),
        ("\n      tool\n      --in a.txt\n      b.txt |\n      sort", None),
        (">\n      tool --mode\n      sort", None),
        ("|\n      echo a #5\n      echo b", None),
    ],
)
def test_a_command_that_yaml_cuts_or_joins_is_pointed_out(project, run, words):
    warnings = project.load(f"jobs:\n  a:\n    run: {run}\n    rerun: true\n").warnings
    assert [words in warning for warning in warnings] == ([True] if words else [])


def test_commands_that_are_written_as_a_list_are_pointed_out(project):
    [warning] = project.load("jobs:\n  a:\n    run:\n    - cd build\n    - make\n").warnings
    assert '"cd build" is taken as the name of a program' in warning


def test_short_flags_in_one_word_an_abbreviation_and_a_last_backslash_are_read_as_sbatch_does():
    job = sbatch.read_directives("s", "#SBATCH -OJ x \\\n#SBATCH --chd=/data\n")
    assert job["slurm"].plain() == {"options": {"overcommit": "", "job-name": "x"}}
    assert job["workdir"].text() == "/data"


def test_a_script_may_name_only_the_cluster_that_the_environment_does(refusal, monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTERS", "gpu")
    assert sbatch.read_directives("s", "#SBATCH -M gpu\n")["slurm"].plain() == {"options": {}}
    assert "export SLURM_CLUSTERS=cpu" in refusal(sbatch.read_directives, "s", "#SBATCH -M cpu\n")


def test_mail_types_add_up_and_other_options_replace():
    lines = ["--mail-type=begin", "--mail-type=NONE --qos=a", "--mail-type END,BEGIN", "--qos=b"]
    job = sbatch.read_directives("s", "".join(f"#SBATCH {line}\n" for line in lines))
    assert job["slurm"].plain() == {"options": {"mail-type": "BEGIN,END", "qos": "b"}}


@pytest.mark.parametrize("above", ["# Mine.\n", "\n", " "])
def test_a_script_whose_first_line_is_displaced_is_told_so(project, refusal, above):
    project.write("job.sh", f"{above}#!/bin/bash\n#SBATCH -t 5\necho a: b: c\n")
    assert refusal(project.plan, file="job.sh").startswith("job.sh:1: an sbatch script must start with a first line")


def test_a_path_in_a_dsub_flag_is_trimmed(project):
    flags = ("command", "true"), ("output-recursive", "OUT=results ")
    plan = plan_from(PlanSource(str(project.path), dsub=flags))
    assert [output.url for output in plan.jobs[0].spec.staging.outputs] == ["results/"]
