"""Finding the header among the titles and notes that people put above it, and taking the rows below it.

The surest sign of a header is that it names a column which the job uses. Without that, the shape of the rows decides,
and a warning says what was skipped.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise

from msgspec import Struct

from mulligan.model.errors import input_error, input_warning
from mulligan.model.text import plural, quoted
from mulligan.spec import limits
from mulligan.spec.tables.table import Grid, Row, variable_name

TOP_ROWS = 50  # The header must be among this many rows that are not blank.

_LIST_COLUMN = "item"
_TOTALS = ("total", "totals", "grand_total", "sum")
_USUAL_FIRST_COLUMN = r"(?:\w+_)?(?:id|name|key|sample|file|filename|path|url|item|run|job|task|index|seed|date|)"
_NUMBER_OR_PATH = (
    r"[-+]?[0-9][-0-9.,:/]*|(?:\w+:/|\.{0,2})/\S+|\S+\.(?:gz|bam|cram|vcf|fa|fq|fast[aq]|fits|txt|[ct]sv|json)"
)


class HeaderChoice(Struct, frozen=True):
    """One of a table's first rows, taken as its header."""

    top: Sequence[Row]  # The first rows that are not blank.
    skipped: int  # How many of them are above the header.
    matches: int  # How many of the columns that the job expects the header has.
    expected: frozenset[str]

    @property
    def header(self) -> Row:
        return self.top[self.skipped]

    @property
    def width(self) -> int:
        """The number of names in the header."""
        return _count_filled(self.header)

    @property
    def is_even(self) -> bool:
        """True if the header and the rows below it all have the same number of cells."""
        return _is_even(self.top[self.skipped :])

    @property
    def rows_below(self) -> list[Row]:
        """The first rows below the header, without the comments."""
        return [row for row in self.top[self.skipped + 1 :] if not row.is_comment]


def is_blank(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip()


def find_header(top: Sequence[Row], expected: frozenset[str]) -> HeaderChoice:
    """Choose the header by the shape of the rows, unless only another row names columns that the job expects."""
    by_shape = _choice_at(top, _header_by_shape(top), expected)
    if by_shape.matches or not expected:
        return by_shape
    choices = (_choice_at(top, index, expected) for index in range(len(top)))
    best = max(choices, key=lambda choice: (choice.matches, choice.width))
    return best if best.matches else by_shape


def grid_below(choice: HeaderChoice, rest: Iterable[Row], file: str, warnings: list[str]) -> Grid:
    """Return the named columns of the rows below the header. `rest` has the rows that follow the top ones."""
    if _is_bare_list(choice, file, warnings):
        header = Row(choice.header.line, [_LIST_COLUMN])
        rows = _checked_rows(header, [0], chain(choice.top, rest), file, warnings)
        return Grid(file, header, rows, strips_keys=True)
    _check_header(choice, file, warnings)
    header = choice.header
    first_rows = choice.rows_below
    kept = [index for index, cell in enumerate(header.cells) if cell.strip()]
    # R and pandas leave their column of row names without a header.
    if kept[0] == 1 and first_rows and first_rows[0].cells[0].strip():
        kept.insert(0, 0)
    rows = _checked_rows(header, kept, chain(choice.top[choice.skipped + 1 :], rest), file, warnings)
    return Grid(file, Row(header.line, [header.cells[index] for index in kept]), rows, strips_keys=True)


def _choice_at(top: Sequence[Row], index: int, expected: frozenset[str]) -> HeaderChoice:
    names = map(variable_name, top[index].cells[: limits.COLUMNS])
    return HeaderChoice(top, index, len(expected.intersection(names)), expected)


def _header_by_shape(top: Sequence[Row]) -> int:
    """Return the index of the first of the fullest rows if it looks like a header, and otherwise 0.

    It does if the rows below it are all as wide, and those directly above it could be titles or comments. Anything at
    all may come above a blank line.
    """
    widths = {len(row.cells) for row in top if not row.is_comment}
    candidates = (index for index, row in enumerate(top) if len(row.cells) in widths or not widths)
    fullest = max(candidates, key=lambda index: _count_filled(top[index]))
    pairs = enumerate(pairwise(top[: fullest + 1]), 1)
    after_blank_lines = [index for index, (above, row) in pairs if row.line > _last_line(above) + 1]
    directly_above = top[max(after_blank_lines, default=0) : fullest]
    could_be_titles = all(_count_filled(row) == 1 or row.cells[0].startswith("#") for row in directly_above)
    has_rows_below = fullest < len(top) - 1
    return fullest if could_be_titles and has_rows_below and _is_even(top[fullest:]) else 0


def _count_filled(row: Row) -> int:
    return sum(1 for cell in row.cells if cell.strip())


def _last_line(row: Row) -> int:
    return row.line + "".join(row.cells).count("\n")


def _is_even(rows: Sequence[Row]) -> bool:
    return all(len(row.cells) == len(rows[0].cells) or row.is_comment for row in rows)


def _is_bare_list(choice: HeaderChoice, file: str, warnings: list[str]) -> bool:
    """Return True if the file is one column of values with no header, and warn if that is only a guess."""
    rows = [row for row in choice.top if not row.is_comment]
    if choice.matches or not rows or any(len(row.cells) > 1 for row in rows):
        return False
    uses_item = _LIST_COLUMN in choice.expected
    if _value_in_header(HeaderChoice(rows, 0, 0, choice.expected)):
        return uses_item or not (choice.expected or choice.header.is_comment)
    first, *others = (row.cells[0].strip() for row in rows)
    is_unlike_others = (
        others and all(re.search(r"[0-9/.]", other) for other in others) and not re.search("[0-9/.]", first)
    )
    if not uses_item or is_unlike_others or re.fullmatch(_USUAL_FIRST_COLUMN, variable_name(first)):
        return False
    message = f"{quoted(first)} was taken as a job, and not as a header. To confirm that, put a line `item` above it."
    warnings.append(input_warning(message, file, rows[0].line))
    return True


def _check_header(choice: HeaderChoice, file: str, warnings: list[str]) -> None:
    """Check a header that names no column that the job uses: refuse it if it looks like data, or warn of the guess."""
    if choice.matches:
        return
    header = choice.header
    if value := _value_in_header(choice):
        message = f"{quoted(value)} looks like a value, but this row should name the columns."
        advice = "Add a header above it" + (', or call the value "item"' if len(header.cells) == 1 else "")
        raise input_error(f'{message} {advice}. If it is a header, name a column in "key".', file, header.line)
    if choice.skipped:
        message = f"this was taken as the header, and {plural(choice.skipped, 'row')} above it as a title."
        warnings.append(input_warning(f'{message} To confirm that, name a column in "key".', file, header.line))
    elif not re.fullmatch(_USUAL_FIRST_COLUMN, variable_name(header.cells[0])):
        message = f"{quoted(', '.join(header.cells))} was taken as the header, so it is not a job."
        advice = 'To confirm that, name a column in "key" or --key.'
        warnings.append(input_warning(f"{message} {advice}", file, header.line))


def _value_in_header(choice: HeaderChoice) -> str | None:
    """Return the header's first name if it is a number or a path, or differs from the cell below only in its digits."""
    position = next(index for index, cell in enumerate(choice.header.cells) if cell.strip())
    name = choice.header.cells[position].strip()
    if re.fullmatch(_NUMBER_OR_PATH, name[: limits.NAME_LENGTH]):
        return name
    rows_below = choice.rows_below
    if not rows_below or position >= len(rows_below[0].cells):
        return None
    below = rows_below[0].cells[position].strip()
    return name if re.sub("[0-9]+", "0", name) == re.sub("[0-9]+", "0", below) else None


def _checked_rows(header: Row, kept: list[int], rows: Iterable[Row], file: str, warnings: list[str]) -> Iterator[Row]:
    """Yield the kept columns of each row, but no comment or repeated header. Warn of a last row that holds totals."""
    has_unnamed_columns = kept[-1] + 1 != len(kept)
    names = _folded(header)
    commented_out = []
    last = None
    for row in rows:
        if row.cells[0].strip().lower() in names and _repeats_header(row, names, file):
            if len(names) == 1:
                warnings.append(input_warning("this row repeats the header, so it is not a job.", file, row.line))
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
        advice = "If the # is part of a value, put that in quotes. If it is a comment, put a space after it."
        warnings.append(input_warning(f"{message} {advice}", file, commented_out[0]))
    if last and variable_name(last.cells[0]) in _TOTALS:
        warnings.append(input_warning("this looks like a row of totals, but will run as a job.", file, last.line))


def _folded(row: Row) -> list[str]:
    return [cell.strip().lower() for cell in row.cells]


def _repeats_header(row: Row, names: list[str], file: str) -> bool:
    """Return True for a header that is repeated, as when files are joined. Refuse one that is in another order."""
    cells = _folded(row)
    if cells != names and sorted(cells) == sorted(names):
        message = "this row repeats the header in another order, as when two files are joined. Reorder their columns."
        raise input_error(message, file, row.line)
    return cells == names


def _may_be_data(comment: Row, width: int) -> bool:
    """Return True if a comment could as well be a row whose first value starts with `#`. QIIME's `#q2:` could not."""
    return len(comment.cells) >= width and not re.match(r"#(?:[#\s]|q2:|$)", comment.cells[0])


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
