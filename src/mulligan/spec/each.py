"""Reading a job's `each`, `key` and `group_by` together, as the table that its jobs are made from."""

from collections.abc import Mapping

from msgspec.structs import replace

from mulligan.model.errors import input_warning
from mulligan.model.jobs import Rows, TableSource
from mulligan.spec import params
from mulligan.spec.files import Folder
from mulligan.spec.job_keys import JobSettings
from mulligan.spec.nodes import YamlNode
from mulligan.spec.tables import has_own_columns, read_table, table_source
from mulligan.spec.tables.grids import combined, grouped
from mulligan.spec.tables.table import Table, column_positions, variable_name, with_checked_keys


class EachReader:
    """Reads one job's table. A grid has several axes, and any other table has one.

    At most one axis is a file or a glob. That is the table's source, whose rows a run saves and may give back.
    """

    def __init__(self, each: YamlNode, settings: JobSettings, values: Mapping[str, str], folder: Folder) -> None:
        """`values` are the run's params."""
        self._each = each
        self._key = settings.key
        self._group_by = settings.group_by
        self._folder = folder
        self._is_grid = isinstance(each.value, dict)
        axes = list(each.mapping().values()) if self._is_grid else [each]
        if not axes or any(axis.value is None for axis in axes):
            raise each.must_be("a table, or a grid with values for each name")
        if self._key and self._group_by:
            raise self._key.error('"group_by" names the jobs by its columns. Remove "key".')
        self._axes = [params.filled_table(axis, values) or axis for axis in axes]
        sources = {index: found for index, axis in enumerate(self._axes) if (found := table_source(axis, folder))}
        if len(sources) > 1:
            advice = "Write the others as lists, even of one value, or as ranges."
            raise self._axes[max(sources)].error(f"only one part of a grid can be a file or a glob. {advice}")
        self._main = next(iter(sources), 0)
        self.source: TableSource | None = sources.get(self._main)
        self.main_axis = self._axes[self._main]

    def read_main_axis(self, expected: frozenset[str], warnings: list[str]) -> Table:
        """Read the source, or else the first axis. `expected` has the columns that the job uses."""
        named = (item for node in (self._key, self._group_by) if node for item in node.items())
        expected |= {variable_name(item.nonblank_text()) for item in named} - {""}
        if self._is_grid:
            expected -= {variable_name(axis.key) for axis in self._axes if axis is not self.main_axis}
        table = self._read_axis(self.main_axis, expected, warnings)
        if table.is_key_inferred and len(table.keys) > 1 and not (self._is_grid or self._group_by):
            key = ", ".join(list(table.columns)[: len(table.keys)])
            message = (
                f"the first column repeats, so the jobs are named by {key}. To confirm that, write `key: [{key}]`."
            )
            warnings.append(input_warning(message, table.file))
        return table

    def complete(self, main: Table, warnings: list[str]) -> Table:
        """Return the job's table, given the rows of its main axis."""
        table = main
        if self._is_grid:
            axes = [
                main if axis is self.main_axis else self._read_axis(axis, frozenset(), warnings) for axis in self._axes
            ]
            table = combined(axes, self._main, self._each)
            if self._key:
                table = replace(table, keys=column_positions(self._key, table.columns), kept_names={})
            table = with_checked_keys(table)
        return grouped(table, self._group_by) if self._group_by else table

    def _read_axis(self, axis: YamlNode, expected: frozenset[str], warnings: list[str]) -> Table:
        key = self._key
        if self._is_grid:  # An axis's name is that of its column, unless it has columns of its own.
            key = None if has_own_columns(axis, self._folder) else axis.with_value(axis.key)
        return read_table(axis, key, expected, self._folder, warnings, is_grouped=self._group_by is not None)


def rows_of(table: Table) -> Rows:
    """Return a table's contents, for a run to save."""
    return Rows(table.columns, table.keys[0], table.rows, table.keys[1:], table.is_key_inferred, table.kept_names)


def table_of(rows: Rows, node: YamlNode) -> Table:
    """Return a table of the rows that a run has given. Messages about them point to the node."""
    lines = [node.line] * len(rows.values)
    return Table(node.file, rows.columns, rows.keys, rows.values, lines, rows.is_key_inferred, rows.kept_names)
