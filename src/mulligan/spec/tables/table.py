"""What every kind of table must satisfy: named columns, unique keys, and values that a command can be given."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, pairwise

from msgspec import Struct

from mulligan.model.errors import input_error
from mulligan.model.jobs import row_key
from mulligan.model.text import quoted, suggestion
from mulligan.spec import limits
from mulligan.spec.nodes import YamlNode

# The variables that shells and programs rely on, which a column must not replace.
_RESERVED_NAMES = frozenset(
    """
    PATH HOME USER LOGNAME SHELL PWD OLDPWD TMPDIR IFS ENV CDPATH PS4 SHELLOPTS UID EUID PPID RANDOM SECONDS LINENO
    OPTIND OPTARG HISTCMD GROUPS FUNCNAME PIPESTATUS BASH BASHOPTS BASHPID SHLVL SRANDOM EPOCHSECONDS OSTYPE HOSTTYPE
    LANG LC_ALL TZ TERM HOSTNAME PYTHONPATH PYTHONHOME PERL5LIB CLASSPATH JAVA_HOME R_LIBS NODE_OPTIONS
    CUDA_VISIBLE_DEVICES HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy ftp_proxy all_proxy no_proxy
    """.split()  # noqa: SIM905
)
_RESERVED_PREFIXES = ("MULLIGAN_", "BASH_", "LD_PRELOAD", "LD_LIBRARY_", "DYLD_", "SLURM_")
_COMBINING_ACCENTS = "[\u0300-\u036f]"
_PADDING = " \t\xa0"

# A row that names its own columns, with its line.
Record = tuple[int, Mapping[str, str]]


class Row(Struct, frozen=True, gc=False):
    """The cells of one row, and the line on which it starts."""

    line: int
    cells: Sequence[str]
    is_comment: bool = False  # Its line starts with `#`, as a header may too.


class Grid(Struct, frozen=True):
    """A header, and rows that are as wide as it is. Nothing else about them has been checked yet."""

    file: str | None
    header: Row
    rows: Iterable[Row]
    strips_keys: bool = False  # In a spreadsheet's cell, a space around a key is a slip that nobody can see.


class Table(Struct, frozen=True):
    """A table that has been checked, so that each of its rows can be a job."""

    file: str | None
    columns: Mapping[str, str]  # Each variable, with its header as written.
    keys: tuple[int, ...]  # The positions of the columns that name the rows.
    rows: Sequence[tuple[str, ...]]
    lines: Sequence[int]  # One for each row.
    is_key_inferred: bool = False  # This field and the next are those of `Rows`.
    kept_names: Mapping[str, str] = {}

    def name_of(self, row: Sequence[str]) -> str:
        """Return what follows the table's name in the name of a row's job."""
        key = row_key(row, self.keys)
        return self.kept_names.get(key, key)


def build_table(grid: Grid, key: YamlNode | None, may_infer_key: bool = False) -> Table:
    """Name a grid's columns and check its rows.

    Without `key`, the first column names the rows, or with `may_infer_key`, as many as it takes to tell them apart.
    """
    columns = _name_columns(grid.header, grid.file)
    keys = column_positions(key, columns) if key else (0,)
    max_rows = min(limits.JOBS, limits.CELLS // len(columns))
    rows: list[tuple[str, ...]] = []
    lines: list[int] = []
    for row in grid.rows:
        if len(rows) == max_rows:
            message = f"the table passes the limit of {limits.JOBS:,} rows or {limits.CELLS:,} cells here. Split it."
            raise input_error(message, grid.file, row.line)
        cells = list(row.cells)
        for position in keys if grid.strips_keys else ():
            cells[position] = cells[position].strip(_PADDING)
        if problem := value_problem(cells, "this row"):
            raise input_error(problem, grid.file, row.line)
        rows.append(tuple(cells))
        lines.append(row.line)
    is_key_inferred = may_infer_key and not key
    if is_key_inferred:
        keys = tuple(range(_leading_key_width(rows)))
    return with_checked_keys(Table(grid.file, columns, keys, rows, lines, is_key_inferred))


def with_checked_keys(table: Table, chosen_with: str = "key") -> Table:
    """Return a table, or refuse it at the first row whose key cannot name a job. `chosen_with` is for the advice."""
    names = list(table.columns)
    columns = "/".join(names[position] for position in table.keys)
    lines_by_key: dict[str, int] = {}
    for line, row in zip(table.lines, table.rows, strict=True):
        key = row_key(row, table.keys)
        if problem := _key_problem(key, row[table.keys[0]], columns, lines_by_key):
            if key in lines_by_key and len(row) > 1 and table.rows.count(row) > 1:
                problem = f"this row is already on line {lines_by_key[key]}, so no key can tell them apart. Remove one."
            else:
                problem += f', or choose another column, or a list of them, with "{chosen_with}".'
            raise input_error(problem, table.file, line)
        lines_by_key[key] = line
    return table


def _leading_key_width(rows: Sequence[tuple[str, ...]]) -> int:
    """Return how many leading columns it takes to tell the rows apart. If not even all of them do, return that many."""
    if len({row[0] for row in rows}) == len(rows):
        return 1
    width = 1
    for above, row in pairwise(sorted(rows)):
        while width < len(row) and above[:width] == row[:width]:
            width += 1
    return width


def grid_of_records(records: Iterator[Record], file: str | None) -> Grid:
    """Make a grid of rows that each name their own columns, as JSON objects do. All must name the same ones."""
    line, first = next(records, (1, {}))
    if not first:
        raise input_error("the table has no columns. Its first row must name them.", file, line)
    header = Row(line, list(first))
    return Grid(file, header, _rows_of_records(header, chain([(line, first)], records), file))


def variable_name(header: str) -> str:
    """Return the shell variable for a header, such as `sample_id`, or "" if it has no Latin letter and no digit."""
    letters = unicodedata.normalize("NFKD", header[: limits.NAME_LENGTH]).casefold()
    name = "_".join(re.findall(r"[a-z0-9]+", re.sub(_COMBINING_ACCENTS, "", letters)))
    return f"_{name}" if name[:1].isdigit() else name


def column_spellings(columns: Mapping[str, str]) -> dict[str, str]:
    """Return the headers that also work as written because a shell accepts them, such as `EXPID`, with their column."""
    usable = {header: name for name, header in columns.items() if header.isascii() and header.isidentifier()}
    return {header: name for header, name in usable.items() if header not in columns}


def is_reserved(name: str) -> bool:
    """Return True for a variable that programs rely on, such as PATH."""
    return name in _RESERVED_NAMES or name.startswith(_RESERVED_PREFIXES)


def _name_columns(header_row: Row, file: str | None) -> dict[str, str]:
    """Return each column's variable, with its header as written. Refuse a name that is reserved or repeated."""
    line = header_row.line
    if len(header_row.cells) > limits.COLUMNS:
        raise input_error(f"this has more than the limit of {limits.COLUMNS:,} columns. Remove some.", file, line)
    columns: dict[str, str] = {}
    for position, header in enumerate(map(str.strip, header_row.cells), 1):
        name = variable_name(header) or f"column_{position}"
        if is_reserved(header) or is_reserved(name):
            message = f"the column {quoted(header)} has the name of a variable that programs rely on."
            raise input_error(f'{message} Rename it, say to "job_{name}".', file, line)
        if name in columns:
            message = f"the columns {quoted(columns[name])} and {quoted(header)} would both be ${name}."
            raise input_error(f"{message} Rename one of them.", file, line)
        columns[name] = header
    return columns


def column_positions(node: YamlNode, columns: Mapping[str, str]) -> tuple[int, ...]:
    """Return the positions of the columns that `key` or `group_by` names. Refuse a name that is not a column's."""
    names = list(columns)
    positions = []
    for item in node.items():
        name = variable_name(item.nonblank_text())
        if name not in names:
            raise item.error(
                f"the {node.key} {quoted(item.text())} is not a column.{suggestion(name, names, 'columns')}"
            )
        positions.append(names.index(name))
    if not positions:
        raise node.must_be("one column or more")
    return tuple(dict.fromkeys(positions))


def _key_problem(key: str, first_value: str, column: str, lines_by_key: Mapping[str, int]) -> str | None:
    """Return why a row's key cannot name its job, or None if it can."""
    if not first_value.strip():
        return f"this row has no {quoted(column.partition('/')[0])}, which names its job. Fill it in"
    if key in lines_by_key:
        return (
            f"the {column} {quoted(key)} is already on line {lines_by_key[key]}, and it names the job. Make it unique"
        )
    if len(key) > limits.NAME_LENGTH:
        return f"this {quoted(column)} names the job, and is over {limits.NAME_LENGTH:,} characters. Shorten it"
    return None


def value_problem(cells: Sequence[str], subject: str) -> str | None:
    """Return why the values of `subject`, such as "this row", cannot be given to a command, or None if they can."""
    try:
        whole_row = "".join(cells).encode()
    except UnicodeEncodeError:
        return f"{quoted(' '.join(cells))} is not valid Unicode. Correct it, and check that the locale is UTF-8."
    if b"\0" in whole_row:
        return f"{subject} has a NUL character, which no command can be given. Remove it."
    if len(whole_row) > limits.CELL_BYTES and any(len(cell.encode()) > limits.CELL_BYTES for cell in cells):
        return f"{subject} has a value over the limit of {limits.CELL_BYTES:,} bytes. Put it in a file, and name that."
    return None


def _rows_of_records(header: Row, records: Iterable[Record], file: str | None) -> Iterator[Row]:
    """Yield each record as a row, in the header's order. Refuse one whose keys differ from the header's."""
    names = set(header.cells)
    for line, record in records:
        if differences := names.symmetric_difference(record):
            name = min(differences)
            verb = "lacks" if name in names else "has"
            message = f"this row {verb} {quoted(name)}, unlike line {header.line}."
            raise input_error(f"{message} Give every row the same keys, with null for a blank.", file, line)
        yield Row(line, [record[name] for name in header.cells])
