"""Finding the header among the titles and notes that people put above it, and taking the rows below it.

The surest sign of a header is that it names a column which the job uses. Without that, the shape of the rows decides,
and a warning says what was skipped.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise, zip_longest

from msgspec import Struct

from mulligan.model.errors import input_error, input_warning
from mulligan.model.text import plural, quoted
from mulligan.spec import limits
from mulligan.spec.tables.rows import checked_rows
from mulligan.spec.tables.table import Grid, Row, variable_name

TOP_ROWS = 50  # The header must be among this many rows that are not blank.

LIST_COLUMN = "item"

_USUAL_FIRST_COLUMN = (
    r"(?:\w+_)?(?:id|name|key|sample(?:_?id|_?name)?|file|filename"
    r"|path|url|item|run|acc|accession|job|task|index|seed|date)s?|"
)
_KEY_AND_VALUE = 2  # The cells of a title such as `Operator,Ann`.
_ACCESSION = r"[A-Z]{2,5}_?[0-9]{3,}(?:\.[0-9]+)?"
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
    def lacks_header(self) -> bool:
        """True if the row names no column that the job uses, and seems to be data or to have been split by mistake."""
        return not self.matches and (not self.is_even or _value_in_header(self) is not None)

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
        return _past_comment(by_shape)
    choices = (_choice_at(top, index, expected) for index in range(len(top)))
    best = max(choices, key=lambda choice: (choice.matches, choice.width))
    return _past_comment(best if best.matches else by_shape)


def _past_comment(choice: HeaderChoice) -> HeaderChoice:
    """Prefer the row below a header that is a comment, if that is as plainly a header. Someone kept an old one."""
    if not (choice.header.is_comment and choice.rows_below):
        return choice
    below = _choice_at(choice.top, choice.top.index(choice.rows_below[0]), choice.expected)
    starts_as_usual = _is_usual_name(below.header.cells[0]) and not _is_usual_name(choice.header.cells[0])
    has_same_start = variable_name(below.header.cells[0]) == variable_name(choice.header.cells[0])
    is_header = below.matches > 0 or starts_as_usual or has_same_start
    return below if is_header and below.matches >= choice.matches else choice


def grid_below(choice: HeaderChoice, rest: Iterable[Row], file: str, warnings: list[str]) -> Grid:
    """Return the named columns of the rows below the header. `rest` has the rows that follow the top ones."""
    if values := _bare_list(choice, file, warnings):
        header = Row(choice.header.line, [LIST_COLUMN])
        rows = checked_rows(header, [0], chain(values, rest), file, warnings)
        return Grid(file, header, rows, strips_keys=True)
    _check_rows_above(choice, file, warnings)
    _check_header(choice, file, warnings)
    header = choice.header
    first_rows = choice.rows_below
    kept = [index for index, cell in enumerate(header.cells) if cell.strip()]
    # R and pandas leave their column of row names without a header.
    if kept[0] == 1 and first_rows and first_rows[0].cells[0].strip():
        kept.insert(0, 0)
    rows = checked_rows(header, kept, chain(choice.top[choice.skipped + 1 :], rest), file, warnings)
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
    candidates = (index for index, row in enumerate(top) if not widths or _may_be_as_wide(row, widths))
    fullest = max(candidates, key=lambda index: _count_filled(top[index]))
    pairs = enumerate(pairwise(top[: fullest + 1]), 1)
    after_blank_lines = [index for index, (above, row) in pairs if row.line > _last_line(above) + 1]
    directly_above = top[max(after_blank_lines, default=0) : fullest]
    could_be_titles = all(_count_filled(row) == 1 or row.cells[0].startswith("#") for row in directly_above)
    has_rows_below = fullest < len(top) - 1
    return fullest if could_be_titles and has_rows_below and _is_even(top[fullest:]) else 0


def _may_be_as_wide(row: Row, widths: set[int]) -> bool:
    """Return True if a row has one of these widths, with or without any empty cells at its end."""
    last_filled = max(index for index, cell in enumerate(row.cells) if cell.strip())
    return any(last_filled < width <= len(row.cells) for width in widths)


def _count_filled(row: Row) -> int:
    return sum(1 for cell in row.cells if cell.strip())


def _last_line(row: Row) -> int:
    return row.line + "".join(row.cells).count("\n")


def _is_even(rows: Sequence[Row]) -> bool:
    return all(len(row.cells) == len(rows[0].cells) or row.is_comment for row in rows)


def _is_usual_name(cell: str) -> bool:
    return re.fullmatch(_USUAL_FIRST_COLUMN, variable_name(cell)) is not None


def _bare_list(choice: HeaderChoice, file: str, warnings: list[str]) -> Sequence[Row]:
    """Return the top rows that are values, if the file is one column that is to be called `item`, or else none.

    For a job that uses `item`, only a usual name is taken as a heading, since a wrong guess would lose a row unseen.
    """
    rows = [row for row in choice.top if not row.is_comment]
    if choice.matches or not rows or not all(is_blank(row.cells[1:]) for row in rows):
        return ()
    uses_item = LIST_COLUMN in choice.expected
    if _value_in_header(HeaderChoice(rows, 0, 0, choice.expected)):
        return choice.top if uses_item or not (choice.expected or choice.header.is_comment) else ()
    if not uses_item:
        return ()
    first, *others = (row.cells[0].strip() for row in rows)
    if others and _is_usual_name(first) and not any(map(_is_usual_name, others)):
        return [row for row in choice.top if row is not rows[0]]
    message = f"{quoted(first)} was taken as a job, and not as a header. To confirm that, put a line `item` above it."
    warnings.append(input_warning(message, file, rows[0].line))
    return choice.top


def _check_rows_above(choice: HeaderChoice, file: str, warnings: list[str]) -> None:
    """Refuse to skip rows that are data and not titles, as when a file has been sorted together with its header."""
    header = choice.header
    above = [row for row in choice.top[: choice.skipped] if not row.is_comment]
    for row in above:
        if len(row.cells) < choice.width and variable_name(" ".join(row.cells)) == variable_name(
            " ".join(header.cells)
        ):
            message = f"this repeats line {row.line} with another separator, as when two files are joined."
            raise input_error(f"{message} Give them the same one.", file, header.line)
    if not (above and choice.rows_below and _last_line(above[-1]) + 1 == header.line):
        return
    row = above[-1]
    below = choice.rows_below[0]
    if _count_filled(row) == _count_filled(below):
        alike = sum(_are_alike(*pair) or all(map(_is_code, pair)) for pair in zip(row.cells, below.cells, strict=False))
        message = f"this looks like a row of the table, but is above the header, which is on line {header.line}."
        advice = "Move the header to the top, or if this is a title, put a blank line below it."
        if 2 * alike > _count_filled(below):
            raise input_error(f"{message} {advice}", file, row.line)
        if alike or choice.width > _KEY_AND_VALUE:
            warnings.append(input_warning(f"{message} {advice}", file, row.line))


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
    elif not _is_usual_name(header.cells[0]):
        message = f"{quoted(', '.join(header.cells))} was taken as the header, so it is not a job."
        advice = 'To confirm that, name a column in "key" or --key.'
        warnings.append(input_warning(f"{message} {advice}", file, header.line))


def _value_in_header(choice: HeaderChoice) -> str | None:
    """Return a cell that shows the header to be a row of data, if there is one.

    Later columns may be named by a year or a file, so those count only if the first has no usual name.
    """
    below = choice.rows_below[0].cells if choice.rows_below else ()
    pairs = [(name.strip(), value) for name, value in zip_longest(choice.header.cells, below, fillvalue="")]
    (first, first_value), *others = (pair for pair in pairs if pair[0])
    if _is_number_or_path(first) or re.fullmatch(_ACCESSION, first) or _are_alike(first, first_value):
        return first
    if _is_usual_name(choice.header.cells[0]):
        return None
    return next((name for name, value in others if _is_number_or_path(name) and _are_alike(name, value)), None)


def _is_number_or_path(cell: str) -> bool:
    return re.fullmatch(_NUMBER_OR_PATH, cell.strip()[: limits.NAME_LENGTH]) is not None


def _is_code(cell: str) -> bool:
    """Return True for one word with a digit in it, as most ids are."""
    return " " not in cell.strip() and re.search("[0-9]", cell) is not None


def _are_alike(cell: str, other: str) -> bool:
    """Return True if two cells differ only in their digits, or are both numbers or both paths."""
    if _is_number_or_path(cell) and _is_number_or_path(other):
        return bool(re.search("[A-Za-z]", cell)) == bool(re.search("[A-Za-z]", other))
    return bool(cell.strip()) and re.sub("[0-9]+", "0", cell.strip()) == re.sub("[0-9]+", "0", other.strip())
