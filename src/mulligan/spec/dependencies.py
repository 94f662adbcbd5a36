"""Checking that names are unique, that every dependency exists, and that there is no cycle.

A placeholder is a job that never runs, and only keeps the place of rows that are not there. Without one, whatever needs
a table that is empty, or that a parent has yet to write, would start at once.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from mulligan.model.commands import fill, placeholders
from mulligan.model.errors import InputError, input_error
from mulligan.model.jobs import Absence, Job, JobSpec, TableSource
from mulligan.model.text import did_you_mean, quoted
from mulligan.spec import limits
from mulligan.spec.gathering import RowGroups
from mulligan.spec.job_keys import JobSettings
from mulligan.spec.nodes import YamlNode
from mulligan.spec.tables.table import Table

_MAX_SHOWN_IN_A_CYCLE = 8


class _Lines(Struct, frozen=True, gc=False):
    """The lines on which an item under `jobs:` and its dependencies were written, for messages."""

    item: int
    dependencies: tuple[tuple[str, int], ...]  # Each as written, with its line.


class DependencyGraph:
    """The jobs of a plan, and what each waits for.

    A table is one more vertex, which waits for its rows. So to need a table is one edge, whatever the table's size.
    """

    def __init__(self, file: str | None) -> None:
        self.jobs: dict[str, Job] = {}
        self.tables: dict[str, list[str]] = {}  # The names of each table's jobs.
        self.gathered: set[str] = set()  # The tables whose rows are depended on in groups.
        self._groups: dict[str, RowGroups] = {}
        self._file = file
        self._lines: dict[str, _Lines] = {}  # By the name of the item under `jobs:`.
        self._edges = 0

    def add_job(self, node: YamlNode, settings: JobSettings, job: Job) -> None:
        self._record_lines(node, settings)
        self._add(job, node)

    def add_table(self, node: YamlNode, settings: JobSettings, jobs: Sequence[Job], table: Table | None) -> None:
        """Add a table's jobs, or its placeholder if `table` is None."""
        self._record_lines(node, settings)
        self._check_room_for(node.key, node)
        names = self.tables[node.key] = []
        for job in jobs:
            self._add(job, node)
            names.append(job.name)
        if table:
            self._groups[node.key] = RowGroups(node.key, table, jobs)

    def rows_named(self, name: str) -> list[str]:
        """Return the rows that a name such as `align/liver` stands for, unless it is plainly one job's or table's."""
        job = self.jobs.get(name)
        if job:  # It may have kept this name from before others with the same first column were added.
            groups = self._groups.get(job.spec.name)
            return groups.find(name) if groups and groups.has_compound_key else []
        tables = (name[:end] for end, character in enumerate(name) if character == "/" and name not in self.tables)
        return next((self._groups[table].find(name) for table in tables if table in self._groups), [])

    def check(self, table_sources: Mapping[str, TableSource]) -> None:
        """Refuse a cycle or an unknown dependency. A row that its table may yet get is given a placeholder."""
        waiting = [self._with_groups_written_out(job) for job in self.jobs.values() if job.needs or job.after_any]
        for job in waiting:
            for name in chain(job.needs, job.after_any):
                if name not in self.jobs and name not in self.tables:
                    self.jobs[name] = self._placeholder_for_row(job, name, table_sources)
        checked: set[str] = set()
        for job in waiting:
            if job.name not in checked:
                self._refuse_cycles_from(job.name, checked)

    def _with_groups_written_out(self, job: Job) -> Job:
        """Replace each of a job's dependencies that stands for a group of rows with those rows, and return the job."""
        groups = {name: rows for name in job.needs + job.after_any if (rows := self.rows_named(name))}
        if not groups:
            return job
        for name, rows in groups.items():
            self._edges += len(rows) - 1
            if self._edges > limits.DEPENDENCIES:
                raise self._error_at(job, name, _too_many_dependencies())
            if rows != [name]:
                self.gathered.add(self.jobs[rows[0]].spec.name)

        def written_out(names: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(dict.fromkeys(row for name in names for row in groups.get(name, [name])))

        self.jobs[job.name] = replace(job, needs=written_out(job.needs), after_any=written_out(job.after_any))
        return self.jobs[job.name]

    def _record_lines(self, node: YamlNode, settings: JobSettings) -> None:
        written = settings.written
        lists = [written[key] for key in ("needs", "after_any") if key in written and written[key].value]
        dependencies = tuple((item.text(), item.line) for names in lists for item in names.items())
        self._lines[node.key] = _Lines(node.line, dependencies)

    def _add(self, job: Job, node: YamlNode) -> None:
        self._edges += len(job.needs) + len(job.after_any)
        self._check_room_for(job.name, node)
        self.jobs[job.name] = job

    def _check_room_for(self, name: str, node: YamlNode) -> None:
        """Refuse a new job or table if its name is taken, or if the plan has reached a limit."""
        if name in self.jobs or name in self.tables:
            owner = self.jobs[name].spec.name if name in self.jobs else name
            line = self._lines[owner].item
            problem = f"the name {quoted(name)} is already taken by {quoted(owner)}, on line {line}. Rename one."
        elif len(self.jobs) >= limits.JOBS:
            problem = limits.TOO_MANY_JOBS.format(limits.JOBS)
        elif self._edges > limits.DEPENDENCIES:
            problem = _too_many_dependencies()
        else:
            return
        raise input_error(problem, self._file, node.line)

    def _placeholder_for_row(self, job: Job, name: str, table_sources: Mapping[str, TableSource]) -> Job:
        """Make what stands for a missing row that the job waits for, or raise if no table could ever have that row."""
        error = self._missing_error(job, name)
        table = next((table for table in table_sources if _is_row_of(name, table)), None)
        parents = table_sources[table].parents if table else ()
        if not parents:
            # A glob may have matched what a withdrawn row made, which only the run's ledger can tell.
            own_source = table_sources.get(job.spec.name)
            candidates = own_source.parents if own_source and own_source.is_glob else ()
            table = next((table for table in candidates if table in self.tables and _is_row_of(name, table)), None)
        if table is None:
            raise error
        sibling = self.jobs[self.tables[table][0]]
        spec = JobSpec(name, (), sibling.spec.ladder, learn=frozenset())
        return Job(name, spec, needs=parents, absence=Absence(sibling.spec.name, str(error), is_error=True))

    def _refuse_cycles_from(self, start: str, checked: set[str]) -> None:
        """Search depth first for a cycle, adding each vertex that leads to none to `checked`.

        It keeps its own stack, since a chain of jobs can be far longer than Python's limit on recursion.
        """
        path = [start]
        unvisited = {start: self._awaited_by(start)}  # For each vertex on the path, the edges still to follow.
        while path:
            name = next(unvisited[path[-1]], None)
            if name is None:
                del unvisited[path[-1]]
                checked.add(path.pop())
            elif name in unvisited:
                raise self._cycle_error(path[path.index(name) :])
            elif name not in checked:
                unvisited[name] = self._awaited_by(name)
                path.append(name)

    def _awaited_by(self, name: str) -> Iterator[str]:
        job = self.jobs.get(name)
        return iter(job.needs + job.after_any if job else self.tables[name])

    def _error_at(self, job: Job, dependency: str, message: str) -> InputError:
        """Return an error at the line on which the job names that dependency."""
        lines = self._lines[job.absence.table if job.absence else job.spec.name]
        matching = (
            line for written, line in lines.dependencies if dependency in (written, fill(written, job.variables))
        )
        return input_error(message, self._file, next(matching, lines.item))

    def _missing_error(self, job: Job, name: str) -> InputError:
        verb = "needs" if name in job.needs else "runs after"
        message = f"job {quoted(job.name)} {verb} {quoted(name)}, which does not exist."
        return self._error_at(job, name, message + self._missing_advice(job, name))

    def _missing_advice(self, job: Job, name: str) -> str:
        table, _, key = name.partition("/")
        if table in self.tables:
            return f" The table of {quoted(table)} has no row with the key {quoted(key)}."
        if all(part in self._lines for part in name.replace(",", " ").split()):
            return " Write several names as a list, in [brackets] with commas."
        others = (other for other in chain(self._lines, self.jobs) if other != job.name)
        return did_you_mean(name, others) or " Add that job, or remove it here."

    def _cycle_error(self, names: Sequence[str]) -> InputError:
        """Describe a cycle, starting from a job and not a table, since only a job has a line for the dependency."""
        first = next(index for index, name in enumerate(names) if name in self.jobs)
        loop = [*names[first:], *names[: first + 1]]
        shown = [quoted(name) for name in loop[:_MAX_SHOWN_IN_A_CYCLE]]
        if len(loop) > _MAX_SHOWN_IN_A_CYCLE:
            shown[-1] = f"... ({len(names):,} in all)"
        message = f"these jobs wait for each other in a cycle: {' -> '.join(shown)}. Remove one of the dependencies."
        return self._error_at(self.jobs[loop[0]], loop[1], message)


def table_parents(table: str, settings: JobSettings, item_names: Collection[str]) -> tuple[str, ...]:
    """Return what a table as a whole waits for. To need `parent/{column}` is to wait for the table `parent`."""
    parents = []
    for name in settings.needs + settings.after_any:
        if not placeholders(name):
            parents.append(name)
            continue
        candidates = (name.partition("/{")[0], name.partition("/")[0])
        parents += [candidate for candidate in candidates if candidate in item_names][:1]
    return tuple(dict.fromkeys(name for name in parents if name != table and not _is_row_of(name, table)))


def placeholder_for_table(spec: JobSpec, settings: JobSettings, parents: tuple[str, ...], absence: Absence) -> Job:
    """Make the only member of a table without rows. It is called `TABLE/`, as no row can be, since no key is blank."""
    after_any = tuple(
        parent for parent in parents if any(name == parent or _is_row_of(name, parent) for name in settings.after_any)
    )
    needs = tuple(parent for parent in parents if parent not in after_any)
    blank = JobSpec(spec.name, (), spec.ladder, columns=("item",), learn=frozenset())
    return Job(f"{spec.name}/", blank, values=("",), needs=needs, after_any=after_any, absence=absence)


def _too_many_dependencies() -> str:
    return f"this passes the limit of {limits.DEPENDENCIES:,} dependencies. Name whole tables, not rows."


def _is_row_of(name: str, table: str) -> bool:
    return name.startswith(f"{table}/")
