import datetime
import io
import sys
import zipfile

from openpyxl import Workbook


def workbook(formats=None, **sheets):
    book = Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell, style in (formats or {}).items():
            sheet[cell].number_format = style
    saved = io.BytesIO()
    book.save(saved)
    return saved.getvalue()


def with_sheet_xml(data, old, new):
    saved = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(saved, "w") as target:
        assert old in source.read("xl/worksheets/sheet1.xml")
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old, new))
    return saved.getvalue()


def values(plan):
    return [job.values for job in plan.jobs]


def test_cells_become_the_text_that_was_typed(project):
    cells = [
        (7, "007"),
        (3.1, "3.10"),
        (3.14159, "3.14159"),
        (12.0, "12"),
        (0.1 + 0.2, "0.3"),
        (1e-7, "0.0000001"),
        ("1e5", "1e5"),
        (True, "TRUE"),
        (None, ""),
        (datetime.date(2027, 1, 2), "2027-01-02"),
        (datetime.datetime(2027, 1, 2, 3, 4), "2027-01-02T03:04:00"),
        (datetime.time(1, 30), "01:30:00"),
        (datetime.timedelta(hours=36), "36:00:00"),
    ]
    rows = [["id", "value"], *([index, value] for index, (value, _) in enumerate(cells))]
    plan = project.table(workbook({"B2": "000", "B3": "0.00", "B4": "0.00"}, data=rows), "t.xlsx")
    assert [job.row["value"] for job in plan.jobs] == [text for _, text in cells]


def test_the_sheet_with_the_jobs_columns_is_read(project):
    data = workbook(notes=[["who", "when"], ["Kim", "May"]], data=[["Plates"], [], [None, "id", "n"], [None, "a"]])
    plan = project.table(data, "t.xlsx", run="echo $id")
    assert (values(plan), plan.warnings) == ([("a", "")], ())


def test_a_choice_of_sheets_is_left_to_the_user(project, refusal):
    data = workbook(May=[["id"], ["a"]], June=[["id"], ["b"]])
    assert '"t.xlsx#May"' in refusal(project.table, data, "t.xlsx", run="echo $id")
    plan = project.plan(table="t.xlsx#June", command=("x",))
    assert (plan.name, values(plan)) == ("t", [("b",)])
    assert 'Did you mean "June"?' in refusal(project.plan, table="t.xlsx#Jun", command=("x",))


def test_a_formula_gives_its_saved_result_or_is_refused(project, refusal):
    data = workbook(data=[["id", "n"], ["a", "=1+1"]])
    assert refusal(project.table, data, "t.xlsx").startswith("t.xlsx:2: cell B2 has a formula with no saved result")
    data = with_sheet_xml(data, b"<f>1+1</f>", b"<f>1+1</f><v>2</v>")
    assert values(project.table(data, "t.xlsx")) == [("a", "2")]


def test_an_error_cell_is_refused(project, refusal):
    assert "B2 has the error #N/A" in refusal(project.table, workbook(data=[["id", "n"], ["a", "#N/A"]]), "t.xlsx")


def test_a_wrong_size_in_the_file_loses_no_rows(project):
    data = workbook(data=[["id", "n"], *([f"r{index}"] for index in range(60))])
    assert len(project.table(with_sheet_xml(data, b"A1:B61", b"A1:A1"), "t.xlsx").jobs) == 60


def test_a_damaged_workbook_is_refused(project, refusal):
    data = workbook(data=[["id"], ["a"]])
    for damaged in data[:-50], with_sheet_xml(data, b"</row>", b"</ro>"):
        assert "not a readable workbook" in refusal(project.table, damaged, "t.xlsx")


def test_the_missing_extra_is_named(project, refusal, monkeypatch):
    data = workbook(data=[["id"], ["a"]])
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    assert "pip install openpyxl" in refusal(project.table, data, "t.xlsx")


def test_comments_and_other_sections_are_not_rows(project):
    sheet = [["[Header]"], ["Date", 2027], ["[Data]"], ["id", "n"], ["#q2:types", "numeric"], ["a", 1], ["# A note"]]
    plan = project.table(workbook(Sheet=[*sheet, ["b", 2], ["[Cloud_Settings]"], ["k", "v"]]), "t.xlsx")
    assert (values(plan), plan.warnings) == ([("a", "1"), ("b", "2")], ())


def test_a_value_that_starts_like_a_comment_is_a_row_if_it_was_typed_with_an_apostrophe(project):
    book = Workbook()
    for row in ["id", "n"], ["#1", 1], ["#2", 2]:
        book.active.append(row)
    book.active["A2"].quotePrefix = True
    book.save(project.path / "t.xlsx")
    plan = project.plan(table="t.xlsx", command=("true",))
    assert values(plan) == [("#1", "1")]
    assert plan.warnings[0].startswith("t.xlsx:3: 1 row starts with #")
