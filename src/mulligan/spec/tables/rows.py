"""Checking the rows below a header, and leaving out those that are not data: comments, and the header again."""

import re
from collections.abc import Iterable, Iterator

from mulligan.model.errors import input_error, input_warning
from mulligan.model.text import plural, quoted
from mulligan.spec.tables.table import Row, variable_name

_TOTALS = ("total", "totals", "grand_total", "sum")


def checked_rows(header: Row, kept: list[int], rows: Iterable[Row], file: str, warnings: list[str]) -> Iterator[Row]:
    """Yield the kept columns of each row, but no comment or repeated header. Warn of a last row that holds totals."""
    has_unnamed_columns = kept[-1] + 1 != len(kept)
    spellings = _spellings(header)
    commented_out = []
    last = None
    for row in rows:
        if row.cells[0].strip().lower() in spellings and _repeats_header(row, header, file, warnings):
            continue
        if row.is_comment:
            if _may_be_data(row, len(kept)):
                commented_out.append(row.line)
            continue
        last = row
        if has_unnamed_columns or len(row.cells) != len(kept):
            _check_width(row, header, kept, file)
            last = Row(row.line, [row.cells[index] for index in kept])
        yield last
    if commented_out:
        message = f"{plural(len(commented_out), 'row starts', 'rows start')} with #, and will not run."
        advice = (
            "If the # is part of a value, put that in quotes, or in a workbook, type ' before it. "
            "If it is a comment, put a space after it."
        )
        warnings.append(input_warning(f"{message} {advice}", file, commented_out[0]))
    if last and variable_name(last.cells[0]) in _TOTALS:
        warnings.append(input_warning("this looks like a row of totals, but will run as a job.", file, last.line))


def _spellings(header: Row) -> set[str]:
    """Return the ways in which another file might write the header's names, in lower case."""
    written = {cell.strip().lower() for cell in header.cells}
    return written | {variable_name(name).replace("_", joiner) for name in written for joiner in ("_", " ", "-", "")}


def _names(row: Row) -> list[str]:
    """Return a row's filled cells, in a form that ignores how a column's name is spelled."""
    return [re.sub(r"^#\s*|(?<=\w)[ _-](?=\w)", "", cell.strip().lower()) for cell in row.cells if cell.strip()]


def _repeats_header(row: Row, header: Row, file: str, warnings: list[str]) -> bool:
    """Return True for a header that is repeated, as when files are joined. Refuse one that has other columns."""
    cells = _names(row)
    names = _names(header)
    if cells == names:
        if len(names) == 1:
            warnings.append(input_warning("this row repeats the header, so it is not a job.", file, row.line))
        return True
    if row.is_comment:
        return False
    if sorted(cells) == sorted(names):
        message = "this row repeats the header in another order, as when two files are joined. Reorder their columns."
        raise input_error(message, file, row.line)
    message = f"this row looks like the header of another file, with other columns than line {header.line} has."
    if 2 * len(set(cells).intersection(names)) > len(names):
        raise input_error(f"{message} Give the files the same columns.", file, row.line)
    if row.cells[0].strip() and cells[0] == names[0]:
        warnings.append(input_warning(f"{message} It will run as a job.", file, row.line))
    return False


def _may_be_data(comment: Row, width: int) -> bool:
    """Return True if a comment could as well be a row whose first value starts with `#`. QIIME's `#q2:` could not."""
    return len(comment.cells) >= width and not re.match(r" *#(?:[#\s]|q2:|$)", comment.cells[0])


def _check_width(row: Row, header: Row, kept: list[int], file: str) -> None:
    """Refuse a row that lacks a cell for a named column, or that has a value where no column is named."""
    width = kept[-1] + 1
    stray = min({index for index, cell in enumerate(row.cells) if cell.strip()}.difference(kept), default=None)
    if len(row.cells) < width:
        advice = "Give every column a cell, even if it is empty."
    elif stray is None:
        return
    elif len(row.cells) == len(header.cells) + 1:
        advice = (
            "Put quotes around a value that has the separator in it, "
            "or if the first cell is a row name from R, name that column."
        )
    elif len(row.cells) > len(header.cells):
        advice = "Put quotes around a value that has the separator in it."
    else:
        message = f"column {stray + 1} has the value {quoted(row.cells[stray])}, but no name on line {header.line}."
        raise input_error(f"{message} Name the column, or clear it.", file, row.line)
    message = f"this row has {plural(len(row.cells), 'cell')}, but the header on line {header.line} has {width}."
    raise input_error(f"{message} {advice}", file, row.line)
