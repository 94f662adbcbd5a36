"""Tables that are saved as text: CSV and TSV, and telling those from JSON.

The separator of CSV or TSV is the one that gives the most convincing header. `csv.Sniffer` is not used, since it takes
`s` for the separator of a column of `sample`, `s1` and `s2`.
"""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from mulligan.model.errors import InputError, input_error, input_warning
from mulligan.model.text import quoted
from mulligan.spec import limits
from mulligan.spec.files import line_at
from mulligan.spec.tables.headers import LIST_COLUMN, TOP_ROWS, HeaderChoice, find_header, grid_below, is_blank
from mulligan.spec.tables.json_rows import json_records
from mulligan.spec.tables.sections import TITLE, Section, choose_section, section_name
from mulligan.spec.tables.table import Grid, Row, grid_of_records

_SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_SEPARATOR_LINE = r'(?i)"?sep=([^"\r\n])"?[,;\t]*[\r\n]'  # Excel's own way to name the separator.
_JSON_START = r'[\s[]*+\{\s*+"'
_NO_ITEMS = r"\s*+(\[\s*+\]\s*+)?"
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_COMMENT_START = re.compile(r'#|[ "]+#(?: |q2:)')  # A spreadsheet may have put quotes around it, or a person spaces.
_NO_SEPARATOR = "\0"  # No text has one.
_FEW_COLUMNS = 2
_BYTE_ORDER_MARK = "\ufeff"


def read_text_table(text: str, file: str, expected: frozenset[str], warnings: list[str]) -> Grid:
    """Read text as JSON if its file's name or its start says so, and otherwise as CSV or TSV.

    A list or JSON with nothing in it has no header to lack, so it is taken to have the columns that the job uses.
    """
    if re.fullmatch(_NO_ITEMS, text) and not file.lower().endswith(_TABLE_SUFFIXES):
        return Grid(file, Row(1, sorted(expected - {""}) or [LIST_COLUMN]), [])
    if file.lower().endswith((".jsonl", ".ndjson", ".json")) or re.match(_JSON_START, text):
        return grid_of_records(json_records(text, file), file)
    return _read_delimited(_table_section(_without_inner_marks(text, file), file, expected), file, expected, warnings)


def _without_inner_marks(text: str, file: str) -> str:
    """Remove the byte-order marks that `cat` leaves where it joins files. Refuse files that start differently."""
    if _BYTE_ORDER_MARK not in text:
        return text
    first_line = re.split(r"[\r\n]", text, maxsplit=1)[0]
    repeat = rf"[\r\n]?{_BYTE_ORDER_MARK}(?={re.escape(first_line)}(?![^\r\n]))"
    text = re.sub(repeat, "\n", text)
    if other := re.search(rf"(?<=[\r\n]){_BYTE_ORDER_MARK}", text):
        message = "another file was joined on here, and it starts with another line. Give them the same header."
        raise input_error(message, file, line_at(text, other.start()))
    return text


def _table_section(text: str, file: str, expected: frozenset[str]) -> str:
    """Return only the sections that hold the table, if the file has `[sections]` as an Illumina sample sheet does.

    Blank lines stand for the others, which keeps the line numbers right.
    """
    titles = list(islice(re.finditer(rf"(?<![^\r\n]){TITLE}", text), limits.SECTIONS + 1)) if "[" in text else []
    if not titles:
        return text
    starts = [0, *(title.end() for title in titles)]
    ends = [*(title.start() for title in titles), len(text)]
    bodies = [text[start:end] for start, end in zip(starts, ends, strict=True)]
    sections = []
    line = 1
    for name, body in zip(["", *map(section_name, titles)], bodies, strict=True):
        separator = _choose_separator(body, file, expected, may_refuse=False)
        sections.append(
            Section(name, line, _trial_header(_split_rows(body, file, separator, is_strict=False), expected))
        )
        line += line_at(body, len(body)) - 1
    chosen = choose_section(sections, file)
    if chosen is None:
        return text
    parts = zip(sections, bodies, strict=True)
    return "".join(body if section.name == chosen else re.sub(r"[^\r\n]+", "", body) for section, body in parts)


def _read_delimited(text: str, file: str, expected: frozenset[str], warnings: list[str]) -> Grid:
    """Work out the separator, the quoting and the padding from the first rows, and then read all the rows."""
    if declared := re.match(_SEPARATOR_LINE, text):
        separator = declared[1]
        text = "\n" + text[declared.end() :]  # The blank line keeps the line numbers right.
    else:
        separator = _choose_separator(text, file, expected)
    has_quoting = separator != "\t" or _is_quoted_tsv(text)
    trial = _trial_header(_split_rows(text, file, separator, has_quoting=has_quoting), expected)
    if trial and not declared and _is_list_of_whole_lines(trial, file):
        lines = _split_rows(text, file, _NO_SEPARATOR, has_quoting=False)
        return grid_below(find_header(list(islice(lines, TOP_ROWS)), expected), lines, file, warnings)
    is_padded = trial is not None and any(cell.startswith(" ") for cell in trial.header.cells[1:])
    rows = _split_rows(text, file, separator, has_quoting=has_quoting, is_padded=is_padded)
    if '"' in text and not declared:
        rows = _checking_quotes(rows, separator, file, warnings)
    if separator == "\t" and trial and text.endswith("\n") and "\t\n" not in text:
        rows = _with_last_tabs_restored(rows, trial.header, file, warnings)
    top = list(islice(rows, TOP_ROWS))
    if not top:
        raise input_error("the table is empty. It needs at least a row of column names.", file, 1)
    return grid_below(find_header(top, expected), rows, file, warnings)


def _is_list_of_whole_lines(trial: HeaderChoice, file: str) -> bool:
    """Return True if what seem to be separators are parts of the values of a plain list, as the commas of a URL are."""
    is_split = any(not is_blank(row.cells[1:]) for row in trial.top if not row.is_comment)
    is_named_as_table = file.lower().endswith(_TABLE_SUFFIXES)
    return trial.expected == {LIST_COLUMN} and is_split and trial.lacks_header and not is_named_as_table


def _with_last_tabs_restored(rows: Iterator[Row], header: Row, file: str, warnings: list[str]) -> Iterator[Row]:
    """Give short rows their empty last cells again, in a file from whose lines an editor has trimmed the last tabs.

    A row with a space in it stays short, and so is refused, since that may have been typed in place of a tab.
    """
    has_warned = False
    for row in rows:
        missing = len(header.cells) - len(row.cells)
        is_trimmed = missing > 0 and row.line > header.line and len(row.cells) > 1 and " " not in "".join(row.cells)
        if not is_trimmed or row.is_comment:
            yield row
            continue
        if not has_warned:
            message = f"this row ends early, so {quoted(', '.join(header.cells[-missing:]))} is taken to be blank."
            warnings.append(input_warning(f"{message} To confirm that, end it with the missing tabs.", file, row.line))
            has_warned = True
        yield Row(row.line, [*row.cells, *[""] * missing])


def _choose_separator(text: str, file: str, expected: frozenset[str], may_refuse: bool = True) -> str:
    """Return the separator that gives the best header. Refuse a table that two of them split equally well."""
    usual = "\t" if file.lower().endswith((".tsv", ".tab")) else ","
    candidates = [usual, *(separator for separator in _SEPARATORS if separator != usual and separator in text)]
    choices: dict[str, HeaderChoice] = {}
    for separator in candidates:
        if choice := _trial_header(_split_rows(text, file, separator, is_strict=False), expected):
            choices[separator] = choice
    if not choices:
        return usual
    best_score = max(map(_score, choices.values()))
    best = [separator for separator, choice in choices.items() if _score(choice) == best_score]
    choice = choices[best[0]]
    if len(best) == 1 or choice.width == 1 or not may_refuse:
        return best[0]
    if "\t" in best:  # Commas are common inside values, and tabs are not.
        return "\t"
    message = f"the columns could be separated by {_SEPARATORS[best[0]]} or by {_SEPARATORS[best[1]]}."
    raise input_error(f"{message} Say which in a first line, such as sep={best[1]}", file, choice.header.line)


def _score(choice: HeaderChoice) -> tuple[int, ...]:
    """Return a key that is larger for a more convincing header. Its earlier parts matter most."""
    has_columns = choice.width > 1
    return choice.matches, has_columns and choice.is_even, has_columns, -choice.skipped, choice.is_even


def _trial_header(rows: Iterator[Row], expected: frozenset[str]) -> HeaderChoice | None:
    """Find the header among the rows that come before any error, or return None if there are no such rows."""
    top: list[Row] = []
    with suppress(InputError):  # If this way of splitting is chosen, the full reading reports the error.
        top.extend(islice(rows, TOP_ROWS))
    return find_header(top, expected) if top else None


def _is_quoted_tsv(text: str) -> bool:
    """Return True if the quotes in a TSV follow the CSV convention.

    Spreadsheets quote their cells. Most programs do not, and then a quote is just a character.
    """
    if '"' not in text:
        return True
    try:
        return not any(_may_be_several_rows(row, "\t") for row in _split_rows(text, "", "\t"))
    except InputError:
        return False


def _may_be_several_rows(row: Row, separator: str) -> bool:
    """Return True if a row spans lines that would be rows of one width without its quotes, as two stray ones cause."""
    if "\n" not in "".join(row.cells) or not any("\n" in cell and separator in cell for cell in row.cells):
        return False
    lines = separator.join(row.cells).split("\n")
    return len({line.count(separator) for line in lines if line and not line.startswith("#")}) == 1


def _checking_quotes(rows: Iterator[Row], separator: str, file: str, warnings: list[str]) -> Iterator[Row]:
    """Pass the rows through, and refuse one in which stray quotes have swallowed other rows.

    With two columns, a real value of several lines can easily look the same, so that gets only a warning.
    """
    for row in rows:
        if _may_be_several_rows(row, separator):
            message = (
                "a quote opens here and closes on a later line, which makes one row of what look like several. "
                f'Write a lone quote as """". If it is one row, say so with a first line of sep={separator}'
            )
            if len(row.cells) > _FEW_COLUMNS or any(cell.startswith(("\n", separator)) for cell in row.cells):
                raise input_error(message, file, row.line)
            warnings.append(input_warning(message, file, row.line))
        yield row


def _split_rows(
    text: str, file: str, separator: str, *, has_quoting: bool = True, is_padded: bool = False, is_strict: bool = True
) -> Iterator[Row]:
    """Yield the rows that are not blank. `is_padded` drops spaces around values, and `is_strict` refuses bad quotes."""
    line = 1
    is_comment = False

    def lines() -> Iterator[str]:
        nonlocal is_comment
        for number, content in enumerate(_split_lines(text, file), 1):
            if number == line:  # Otherwise it is inside a quoted value.
                is_comment = "#" in content and _COMMENT_START.match(content) is not None
            has_stray_quote = is_comment and number == line and not _has_sound_quotes(content, separator)
            yield content.replace('"', "") if has_stray_quote else content

    reader = csv.reader(
        lines(),
        delimiter=separator,
        quotechar='"' if has_quoting else None,
        skipinitialspace=is_padded,
        strict=is_strict,
    )
    try:
        for cells in reader:
            if not is_blank(cells):
                yield Row(line, [cell.rstrip(" ") for cell in cells] if is_padded else cells, is_comment)
            line = reader.line_num + 1
    except csv.Error as error:
        raise input_error(_explain_csv_error(str(error)), file, line) from None


def _has_sound_quotes(line: str, separator: str) -> bool:
    try:
        list(csv.reader([line], delimiter=separator, strict=True))
    except csv.Error:
        return False
    return True


def _split_lines(text: str, file: str) -> Iterator[str]:
    """Yield lines that end in LF or CR. `str.splitlines` would also split at characters that a value may have."""
    for number, match in enumerate(re.finditer(r"[^\r\n]*+[\r\n]|[^\r\n]++", text), 1):
        if match.end() - match.start() > limits.LINE_LENGTH:
            message = f"this line is over the limit of {limits.LINE_LENGTH:,} characters. Split it."
            raise input_error(message, file, number)
        yield match[0]


def _explain_csv_error(problem: str) -> str:
    if "limit" in problem:
        return f"a value here is over the limit of {limits.CELL_BYTES:,} bytes. Check for a quote that is not closed."
    if "end of data" in problem:
        return "a quote opens in this row and is never closed. Close it."
    return 'a quoted value in this row goes on after its closing quote. Inside quotes, write a quote as "".'
