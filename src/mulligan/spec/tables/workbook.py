"""Tables in Excel workbooks. A cell gives its value as text, and nothing is rounded to what its format shows."""

import datetime
import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from decimal import Decimal
from itertools import islice
from typing import Any
from warnings import catch_warnings, simplefilter

from mulligan.model.errors import InputError, input_error, input_warning
from mulligan.model.resources import HOUR, MINUTE, format_size
from mulligan.model.text import listed, quoted, suggestion
from mulligan.spec import limits
from mulligan.spec.tables.headers import TOP_ROWS, HeaderChoice, find_header, grid_below, is_blank
from mulligan.spec.tables.sections import TITLE, Section, choose_section, section_name
from mulligan.spec.tables.table import Grid, Row

_MAX_ROWS = 1 << 20  # Excel's own limit.
_SIGNIFICANT_DIGITS = 15  # Excel keeps this many. The rest are binary noise.


def read_workbook(data: bytes, file: str, sheet: str | None, expected: frozenset[str], warnings: list[str]) -> Grid:
    """Read the named sheet, or else the one that is most likely to be the table."""
    with _open_workbook(data, file) as workbook:
        if sheet:
            _require_sheet(workbook, sheet, file)
        else:
            sheet = _choose_sheet(workbook, file, expected, warnings)
        rows = _table_section(list(_read_rows(workbook, sheet, file)), file, expected)
    if not rows:
        raise input_error(f"the sheet {quoted(sheet)} is empty. It needs at least a row of column names.", file, 1)
    top = _padded_evenly(rows[:TOP_ROWS])
    rest = (_padded(row, len(top[0].cells)) for row in islice(rows, TOP_ROWS, None))
    return grid_below(find_header(top, expected), rest, file, warnings)


def _table_section(rows: list[Row], file: str, expected: frozenset[str]) -> list[Row]:
    """Return the rows of the sections that hold the table, or all of them if the sheet has no `[sections]`."""
    parts: list[tuple[str, int, list[Row]]] = [("", 1, [])]
    for row in rows:
        title = re.match(TITLE, "\t".join(row.cells)) if "[" in row.cells[0] else None
        if title and len(parts) <= limits.SECTIONS + 1:
            parts.append((section_name(title), row.line, []))
        else:
            parts[-1][2].append(row)
    if len(parts) == 1:
        return rows
    sections = [Section(name, line, _trial_header(body, expected)) for name, line, body in parts]
    chosen = choose_section(sections, file)
    return rows if chosen is None else [row for name, _, body in parts if name == chosen for row in body]


def _trial_header(rows: Iterable[Row], expected: frozenset[str]) -> HeaderChoice | None:
    """Find the header among the first rows, or return None if there are none."""
    top = list(islice(rows, TOP_ROWS))
    return find_header(_padded_evenly(top), expected) if top else None


class _Workbook:
    """A workbook's saved values, and where its formulas are.

    openpyxl gives formulas or their saved results, never both. Only the two together show that a result is missing.
    """

    def __init__(self, data: bytes) -> None:
        from openpyxl import load_workbook

        self.values = load_workbook(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)
        self._data = data
        self._formulas: dict[str, set[tuple[int, int]]] = {}

    def close(self) -> None:
        self.values.close()

    def has_formula(self, sheet: str, row: int, column: int) -> bool:
        """Return True if the cell holds a formula. The first call for a sheet reads that sheet a second time."""
        from openpyxl import load_workbook

        if sheet not in self._formulas:
            with closing(load_workbook(io.BytesIO(self._data), read_only=True, keep_links=False)) as formulas:
                cells = (cell for _, cells in _cells_by_line(formulas[sheet]) for cell in cells)
                self._formulas[sheet] = {(cell.row, cell.column) for cell in cells if cell.data_type == "f"}
        return (row, column) in self._formulas[sheet]


@contextmanager
def _open_workbook(data: bytes, file: str) -> Iterator[_Workbook]:
    """Open a workbook, and turn whatever goes wrong while it is being read into an InputError."""
    try:
        _check_unzipped_size(data, file)
        with catch_warnings():
            simplefilter("ignore")  # openpyxl's warnings are about styles and extensions, which are not read.
            with closing(_Workbook(data)) as workbook:
                yield workbook
    except InputError:
        raise
    except ImportError:
        raise input_error("reading .xlsx needs openpyxl: pip install openpyxl. Or save it as CSV.", file) from None
    except Exception as error:  # openpyxl lets through whatever a damaged file provokes.
        raise input_error(f"this is not a readable workbook ({error}). Save it again as .xlsx or CSV.", file) from None


def _check_unzipped_size(data: bytes, file: str) -> None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > limits.TABLE_BYTES:
            raise input_error(f"unzipped, this is over the limit of {format_size(limits.TABLE_BYTES)}. Split it.", file)


def _require_sheet(workbook: _Workbook, name: str, file: str) -> None:
    names = [sheet.title for sheet in workbook.values.worksheets]
    if name not in names:
        raise input_error(f"there is no sheet {quoted(name)}.{suggestion(name, names, 'sheets')}", file)


def _choose_sheet(workbook: _Workbook, file: str, expected: frozenset[str], warnings: list[str]) -> str:
    """Return the visible sheet with the job's columns, or else the only one with several columns. Refuse a tie."""
    names: list[str] = [sheet.title for sheet in workbook.values.worksheets if sheet.sheet_state == "visible"]
    if len(names) == 1:
        return names[0]
    choices: dict[str, HeaderChoice] = {}
    for name in names:
        if choice := _trial_header(_read_rows(workbook, name, file, checks_cells=False), expected):
            choices[name] = choice
    scores = {name: (choice.matches, choice.width > 1) for name, choice in choices.items()}
    best = [name for name, score in scores.items() if score == max(scores.values())] or names[:1]
    if len(best) > 1:
        message = f"any of these sheets could be the table: {listed(best)}."
        raise input_error(f"{message} Name one after the file, as in {quoted(f'{file}#{best[0]}')}.", file)
    if len(choices) > 1 and not choices[best[0]].matches:
        message = f"the sheet {quoted(best[0])} was read. To name one, add #SHEET to the path."
        warnings.append(input_warning(message, file))
    return best[0]


def _cells_by_line(sheet: Any) -> Iterator[tuple[int, Any]]:
    """Yield each row's number and its openpyxl cells, or raise ValueError if the sheet passes a limit."""
    sheet.reset_dimensions()  # Some programs write a size that would cut the table short.
    total = 0
    for line, cells in enumerate(sheet.iter_rows(), 1):
        total += len(cells)
        if total > limits.CELLS or line > _MAX_ROWS:
            raise ValueError(f"it passes the limit of {_MAX_ROWS:,} rows or {limits.CELLS:,} cells")
        yield line, cells


def _read_rows(workbook: _Workbook, sheet: str, file: str, checks_cells: bool = True) -> Iterator[Row]:
    """Yield a sheet's rows that are not blank. With `checks_cells`, refuse a cell that has no usable value."""
    for line, cells in _cells_by_line(workbook.values[sheet]):
        for cell in cells:
            if checks_cells and (problem := _cell_problem(cell, workbook, sheet)):
                raise input_error(f"cell {cell.coordinate} {problem}", file, line)
        texts = [_cell_text(cell) for cell in cells]
        if not is_blank(texts):
            yield Row(line, texts, is_comment=texts[0].startswith("#") and not _is_marked_as_text(cells[0]))


def _is_marked_as_text(cell: Any) -> bool:
    """Return True if a cell was typed with an apostrophe in front, which is what quotes are to CSV."""
    return bool(cell.has_style and cell.style_array.quotePrefix)


def _cell_problem(cell: Any, workbook: _Workbook, sheet: str) -> str | None:
    if cell.data_type == "e":
        return f"has the error {cell.value}. Correct it or clear it."
    may_lack_result = cell.value is None and cell.data_type == "n" and hasattr(cell, "row")
    if may_lack_result and workbook.has_formula(sheet, cell.row, cell.column):
        return "has a formula with no saved result. Open the file in a spreadsheet program and save it."
    return None


def _padded_evenly(rows: list[Row]) -> list[Row]:
    """Make all the rows as wide as the widest, since a workbook leaves out the empty cells at the end of a row."""
    width = max(len(row.cells) for row in rows)
    return [_padded(row, width) for row in rows]


def _padded(row: Row, width: int) -> Row:
    return Row(row.line, [*row.cells, *[""] * (width - len(row.cells))], row.is_comment)


def _cell_text(cell: Any) -> str:
    """Write a cell's value as the text that a job gets."""
    match cell.value:
        case None:
            return ""
        case bool(flag):
            return "TRUE" if flag else "FALSE"
        case int(number) | float(number):
            return _number_text(number, cell.number_format or "")
        case datetime.datetime() as moment:
            return moment.isoformat().removesuffix("T00:00:00")
        case datetime.timedelta() as span:
            hours, seconds = divmod(round(span.total_seconds()), HOUR)
            return f"{hours}:{seconds // MINUTE:02}:{seconds % MINUTE:02}"
        case other:
            return str(other).replace("_x000D_\n", "\n").replace("\r\n", "\n")


def _number_text(number: float, number_format: str) -> str:
    """Write a number without an exponent. A format such as `000` or `0.00` adds its zeros, but never rounds."""
    digits = str(number) if isinstance(number, int) else format(Decimal(f"{number:.{_SIGNIFICANT_DIGITS}g}"), "f")
    zeros = re.fullmatch(r"(0+)(?:\.(0+))?", number_format)
    if not zeros:
        return digits
    sign = "-" if digits.startswith("-") else ""
    whole, _, fraction = digits.removeprefix("-").partition(".")
    return f"{sign}{whole.zfill(len(zeros[1]))}.{fraction.ljust(len(zeros[2] or ''), '0')}".rstrip(".")
