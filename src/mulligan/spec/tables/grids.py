"""Tables that are made from other tables: every combination of several, and one row for each group of rows."""

from collections.abc import Mapping, Sequence
from itertools import chain, product
from math import prod

from mulligan.model.errors import input_error
from mulligan.model.jobs import row_key
from mulligan.model.text import quoted
from mulligan.spec import limits
from mulligan.spec.nodes import YamlNode
from mulligan.spec.tables.table import Table, column_positions, value_problem, with_checked_keys


def combined(axes: Sequence[Table], first: int, each: YamlNode) -> Table:
    """Return a row for each combination of the axes' rows, named by their names in turn.

    The columns of the axis at `first` lead, since the engine takes a glob's path to be the first value of its row.
    """
    order = [first, *(index for index in range(len(axes)) if index != first)]
    columns: dict[str, str] = {}
    starts = {}
    for index in order:
        if shared := columns.keys() & axes[index].columns.keys():
            raise each.error(f"two parts of this grid have the column {quoted(min(shared))}. Rename one of them.")
        starts[index] = len(columns)
        columns |= axes[index].columns
    if prod(len(axis.rows) for axis in axes) > min(limits.JOBS, limits.CELLS // len(columns)):
        raise each.error(f"this grid passes the limit of {limits.JOBS:,} rows or {limits.CELLS:,} cells. Split it.")
    keys = tuple(starts[index] + position for index, axis in enumerate(axes) for position in axis.keys)
    has_kept_names = any(axis.kept_names for axis in axes)
    rows = []
    kept_names = {}
    for parts in product(*(axis.rows for axis in axes)):
        rows.append(tuple(chain.from_iterable(parts[index] for index in order)))
        if has_kept_names:
            kept_names[row_key(rows[-1], keys)] = "/".join(map(Table.name_of, axes, parts))
    return Table(each.file, columns, keys, rows, [each.line] * len(rows), kept_names=kept_names)


def grouped(table: Table, group_by: YamlNode) -> Table:
    """Return a row for each value of the `group_by` columns. Each other column has its different values, one a line."""
    keys = column_positions(group_by, table.columns)
    groups: dict[tuple[str, ...], list[int]] = {}
    for index, row in enumerate(table.rows):
        groups.setdefault(tuple(row[position] for position in keys), []).append(index)
    _refuse_stray_spaces(table, groups)
    rows = []
    for members in groups.values():
        by_column = zip(*(table.rows[index] for index in members), strict=True)
        rows.append(tuple("\n".join(dict.fromkeys(values)) for values in by_column))
        if problem := value_problem(rows[-1], f"the group {quoted(row_key(rows[-1], keys))}"):
            raise group_by.error(problem)
    lines = [table.lines[members[0]] for members in groups.values()]
    return with_checked_keys(Table(table.file, table.columns, keys, rows, lines), group_by.key)


def _refuse_stray_spaces(table: Table, groups: Mapping[tuple[str, ...], list[int]]) -> None:
    """Refuse two groups whose values differ only in the spaces around them, since each would get half of the rows."""
    lines: dict[tuple[str, ...], int] = {}
    for values, members in groups.items():
        trimmed = tuple(map(str.strip, values))
        line = table.lines[members[0]]
        if trimmed in lines:
            message = f"{quoted('/'.join(values))} differs only in spaces from the group on line {lines[trimmed]}."
            raise input_error(f"{message} Remove them.", table.file, line)
        lines[trimmed] = line
