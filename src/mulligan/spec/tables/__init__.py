"""Reading whatever `each:` names (a file, a list, a range or a glob) as a table.

Each form gives a `Grid` of text, which `build_table` checks. docs/reference/tables.md states the rules.
"""

import os
import re
from collections.abc import Iterable
from itertools import islice

from mulligan.model.jobs import TableSource
from mulligan.model.text import quoted
from mulligan.spec import limits
from mulligan.spec.files import ZIP_SIGNATURE, Folder, PlainPath, decode, expand_home
from mulligan.spec.nodes import YamlNode
from mulligan.spec.tables.table import Grid, Row, Table, build_table, grid_of_records, variable_name

_RANGE = r"\{?(-?[0-9]{1,18}) ?\.\. ?(-?[0-9]{1,18})(?: ?\.\. ?([0-9]{1,18}))?\}?"
_FORMS = 'a table\'s file, a list, a range such as 1..10, or a glob such as "data/*.fq"'


def read_table(
    each: YamlNode,
    key: YamlNode | None,
    expected: frozenset[str],
    folder: Folder,
    warnings: list[str],
    is_grouped: bool,
) -> Table:
    """Read `each:` and `key:`. `expected` has the columns that the job uses, which help to find a file's header.

    A key of several columns is inferred only for a file, whose rows' names a run keeps, or if the rows name no jobs.
    """
    if isinstance(each.value, list):
        grid = _read_list(each, key)
    elif not isinstance(each.value, str):
        raise each.must_be(_FORMS)
    elif bounds := re.fullmatch(_RANGE, each.nonblank_text()):
        grid = _one_column(each, key, (Row(each.line, [number]) for number in _read_range(each, *bounds.groups())))
    elif _is_glob(each.value, folder):
        grid = _read_glob(each, key, folder)
    else:
        return build_table(_read_file(each, expected, folder, warnings), key, may_infer_key=True)
    return build_table(grid, key, may_infer_key=is_grouped)


def has_own_columns(each: YamlNode, folder: Folder) -> bool:
    """Return True for a file or a list of mappings, and False for what gives one value a row."""
    if isinstance(each.value, list):
        return any(isinstance(item.value, dict) for item in each.value)
    source = table_source(each, folder)
    return source is not None and not source.is_glob


def table_source(each: YamlNode, folder: Folder) -> TableSource | None:
    """Return the file or glob that a table's rows come from, or None if the jobs file itself has them."""
    if not isinstance(each.value, str) or re.fullmatch(_RANGE, each.nonblank_text()):
        return None
    if _is_glob(each.value, folder):
        return TableSource(expand_home(each.value), None, is_glob=True)
    path, _ = _split_sheet(each.value)
    return TableSource(folder.locate(path), None)


def table_stem(each: str, folder: Folder) -> str | None:
    """Return the name of a table's file without its directory and extension, or None for a range or a glob."""
    if re.fullmatch(_RANGE, each) or _is_glob(each, folder):
        return None
    path, _ = _split_sheet(each)
    return os.path.splitext(os.path.basename(path))[0].strip()


def _one_column(each: YamlNode, key: YamlNode | None, rows: Iterable[Row]) -> Grid:
    """Return a grid of one column, which is called `item` unless `key:` renames it."""
    header = Row(key.line, [key.nonblank_text()]) if key else Row(each.line, ["item"])
    return Grid(each.file, header, rows)


def _read_list(each: YamlNode, key: YamlNode | None) -> Grid:
    items = each.items()
    if items and isinstance(items[0].value, dict):
        return grid_of_records(((item.line, _read_record(item)) for item in items), each.file)
    return _one_column(each, key, (Row(item.line, [item.text()]) for item in items))


def _read_record(item: YamlNode) -> dict[str, str]:
    return {name: "" if node.value is None else node.text() for name, node in item.mapping().items()}


def _read_range(each: YamlNode, first: str, last: str, step: str | None) -> Iterable[str]:
    """Return the numbers from first to last inclusive. If the first has leading zeros, all are padded to its width."""
    start = int(first)
    stop = int(last)
    stride = int(step or 1)
    if start > stop or not stride:
        raise each.error(f"the range {quoted(each.text())} does not count upwards. Write FIRST..LAST or 0..100..10.")
    if (stop - start) // stride >= limits.JOBS:
        raise each.error(f"the range {quoted(each.text())} passes the limit of {limits.JOBS:,} jobs. Split the run.")
    width = len(first) if re.match(r"-?0[0-9]", first) else 0
    return (str(number).zfill(width) for number in range(start, stop + 1, stride))


def _is_glob(each: str, folder: Folder) -> bool:
    """Return True if the text has a wildcard, and is not itself the name of a file."""
    path, _ = _split_sheet(each)
    has_wildcard = re.search(r"[*?[]", each) is not None and not isinstance(each, PlainPath)
    return has_wildcard and not os.path.exists(folder.locate(path))


def _read_glob(each: YamlNode, key: YamlNode | None, folder: Folder) -> Grid:
    """Return a row for each path that matches, in order, with the path and its stem."""
    from glob import iglob

    try:
        matches = iglob(expand_home(each.text()), root_dir=folder.path, recursive=True)
        paths = sorted(set(islice(matches, limits.JOBS + 1)))
    except (ValueError, RecursionError, re.error) as error:
        raise each.error(f"the glob {quoted(each.text())} cannot be searched for ({error}). Simplify it.") from None
    path_column = key.text() if key and variable_name(key.nonblank_text()) != "stem" else "item"
    rows = (Row(each.line, [path, _stem(path)]) for path in paths)
    return Grid(each.file, Row(each.line, [path_column, "stem"]), rows)


def _stem(path: str) -> str:
    """Return a file's name without its extension, and without a compression suffix after that: `x` for `x.fq.gz`."""
    name = os.path.basename(path.rstrip("/"))
    return os.path.splitext(re.sub(r"(?<=.)\.(?:gz|bz2|xz|zst)$", "", name))[0]


def _split_sheet(each: str) -> tuple[str, str | None]:
    """Split `plates.xlsx#June` into the path and the sheet. Any other text is a path with no sheet."""
    named = re.fullmatch(r"(?is)(.*?\.xls[xm])#([^/]+)", each)
    return (named[1], named[2]) if named else (each, None)


def _read_file(each: YamlNode, expected: frozenset[str], folder: Folder, warnings: list[str]) -> Grid:
    """Read a workbook or a text file. Their readers are imported here, since most runs need neither."""
    path, sheet = _split_sheet(each.text())
    file = folder.show(path)
    try:
        data = folder.read(path, limits.TABLE_BYTES)
    except ValueError as error:
        advice = "" if "." in path else f' "each" takes {_FORMS}.'
        if each.key not in ("each", "--each") and "/" not in path:  # It is a part of a grid.
            advice = f" If that is one value, write it as a list: [{path}]."
        if isinstance(each.value, PlainPath) and "*" in path:
            advice = ' A * in a param matches only itself. Write it in "each", as in "{folder}/*.fq".'
        raise each.error(f"the table {error}{advice}") from None
    if data.startswith(ZIP_SIGNATURE):
        from mulligan.spec.tables.workbook import read_workbook

        return read_workbook(data, file, sheet, expected, warnings)
    from mulligan.spec.tables.text_formats import read_text_table

    return read_text_table(decode(data, file), file, expected, warnings)
