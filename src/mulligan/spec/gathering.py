"""Finding the rows of a table that one name stands for, such as `align/liver` for all of that sample's lanes."""

from collections import defaultdict
from collections.abc import Sequence

from mulligan.model.jobs import Job, row_key
from mulligan.model.text import public_name
from mulligan.spec.tables.table import Table, variable_name


class RowGroups:
    """RowGroups looks up a table's rows by the first columns of their key, or by `COLUMN=VALUE`."""

    def __init__(self, name: str, table: Table, jobs: Sequence[Job]) -> None:
        self.has_compound_key = len(table.keys) > 1
        self._name = name
        self._jobs = jobs
        self._columns = list(table.columns)
        # An inferred key may gain columns, so a row can already be named by those that would come next.
        self._keys = tuple(range(len(table.columns))) if table.is_key_inferred else table.keys
        self._indexes: dict[tuple[str, tuple[int, ...]], dict[str, list[str]]] = {}

    def find(self, name: str) -> list[str]:
        """Return the names of the jobs that a name stands for. It starts with the table's name and a slash."""
        rest = name.removeprefix(f"{self._name}/")
        for depth in range(1, min(rest.count("/") + 1, len(self._keys)) + 1):
            if found := self._index("", self._keys[:depth]).get(name):
                return found
        column, equals, _ = rest.partition("=")
        if equals and variable_name(column) in self._columns:
            return self._index(f"{column}=", (self._columns.index(variable_name(column)),)).get(name, [])
        return []

    def _index(self, prefix: str, positions: tuple[int, ...]) -> dict[str, list[str]]:
        if (prefix, positions) not in self._indexes:
            index = self._indexes[prefix, positions] = defaultdict(list)
            for job in self._jobs:
                index[public_name(f"{self._name}/{prefix}{row_key(job.values, positions)}")].append(job.name)
        return self._indexes[prefix, positions]
