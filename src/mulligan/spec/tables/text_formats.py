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
from mulligan.spec import limits
from mulligan.spec.files import line_at
from mulligan.spec.tables.headers import TOP_ROWS, HeaderChoice, find_header, grid_below, is_blank
from mulligan.spec.tables.json_rows import json_records
from mulligan.spec.tables.table import Grid, Row, grid_of_records

_SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_SEPARATOR_LINE = r'(?i)"?sep=([^"\r\n])"?[,;\t]*[\r\n]'  # Excel's own way to name the separator.
_JSON_START = r'[\s[]*+\{\s*+"'
_COMMENT_STARTS = ("#", '"# ')  # A spreadsheet puts quotes around a comment that has a comma in it.
_SECTION_LINE = r'(?<![^\r\n])"?\[([A-Za-z][\w .-]*+)\]"?[,;\t ]*+(?![^\r\n])'
_MAIN_SECTIONS = ("data", "bclconvert_data")  # Where the two versions of Illumina's sample sheet list their samples.
_FEW_COLUMNS = 2
_BYTE_ORDER_MARK = "\ufeff"


def read_text_table(text: str, file: str, expected: frozenset[str], warnings: list[str]) -> Grid:
    """Read text as JSON if its file's name or its start says so, and otherwise as CSV or TSV."""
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
    """Return the section that holds the table, if the file has `[sections]` as an Illumina sample sheet does.

    Blank lines stand for those above it, which keeps the line numbers right.
    """
    titles = list(islice(re.finditer(_SECTION_LINE, text), TOP_ROWS)) if "[" in text else []
    if not titles:
        return text
    is_first = is_blank(re.sub(r"#[^\r\n]*+|[,;]", "", text[: titles[0].start()]))
    if not (is_first or any(title[1].lower() in _MAIN_SECTIONS for title in titles)):
        return text
    scores: dict[str, tuple[int, bool, bool]] = {}
    for title, end in zip(titles, [*(title.start() for title in titles[1:]), len(text)], strict=True):
        section = "\n" * (line_at(text, title.start()) - 1) + text[title.end() : end]
        rows = _split_rows(section, file, _choose_separator(section, file, expected), is_strict=False)
        choice = _trial_header(rows, expected)
        name = title[1].lower()
        score = choice.matches if choice else 0, name in _MAIN_SECTIONS, name.endswith("data")
        scores[section] = max(score, scores.get(section, score))
    best = max(scores, key=scores.__getitem__)
    if any(scores[best]):
        return best
    if len(titles) > 1 and any(section.strip() for section in scores):
        message = 'this file has [sections], and none has a column that the job uses. Name one in "key".'
        raise input_error(message, file, line_at(text, titles[0].start()))
    return text


def _read_delimited(text: str, file: str, expected: frozenset[str], warnings: list[str]) -> Grid:
    """Work out the separator, the quoting and the padding from the first rows, and then read all the rows."""
    if declared := re.match(_SEPARATOR_LINE, text):
        separator = declared[1]
        text = "\n" + text[declared.end() :]  # The blank line keeps the line numbers right.
    else:
        separator = _choose_separator(text, file, expected)
    has_quoting = separator != "\t" or _is_quoted_tsv(text)
    trial = _trial_header(_split_rows(text, file, separator, has_quoting=has_quoting), expected)
    is_padded = trial is not None and any(cell.startswith(" ") for cell in trial.header.cells[1:])
    rows = _split_rows(text, file, separator, has_quoting=has_quoting, is_padded=is_padded)
    if '"' in text and not declared:
        rows = _checking_quotes(rows, separator, file, warnings)
    top = list(islice(rows, TOP_ROWS))
    if not top:
        raise input_error("the table is empty. It needs at least a row of column names.", file, 1)
    return grid_below(find_header(top, expected), rows, file, warnings)


def _choose_separator(text: str, file: str, expected: frozenset[str]) -> str:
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
    if len(best) == 1 or choice.width == 1:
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
    return len({line.count(separator) for line in lines if line}) == 1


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
                is_comment = content.startswith(_COMMENT_STARTS)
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
