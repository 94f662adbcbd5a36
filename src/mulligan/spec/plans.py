"""Putting all the jobs of a source together, as a plan."""

from collections.abc import Mapping
from itertools import islice

from msgspec.structs import replace

from mulligan.model.commands import placeholders
from mulligan.model.errors import InputError
from mulligan.model.jobs import Absence, Hook, JobSpec, Plan, PlanSource, Rows, Script, TableSource
from mulligan.model.pools import BackendCapabilities
from mulligan.model.text import mask, printable, quoted
from mulligan.spec import dsub, limits, params
from mulligan.spec.dependencies import DependencyGraph, placeholder_for_table, table_parents
from mulligan.spec.each import EachReader, rows_of, table_of
from mulligan.spec.job_keys import JobSettings, TextRole, read_hook
from mulligan.spec.job_reader import JobBuilder, JobReader
from mulligan.spec.jobs_file import JobsFile, read_source
from mulligan.spec.lint import JobText, ReferenceChecker, command_texts, expected_columns
from mulligan.spec.nodes import YamlNode
from mulligan.spec.pools import Pools
from mulligan.spec.selection import left_out
from mulligan.spec.tables.table import Table, variable_name
from mulligan.spec.transfers import Writers

_MAX_WARNINGS = 20


def load_plan(source: PlanSource, backends: Mapping[str, BackendCapabilities]) -> Plan:
    """Read a source as a plan. Anything that is wrong raises InputError, with the file and line.

    The exception is a table that other jobs may yet write. If that cannot be read, a placeholder job says why.
    """
    warnings: list[str] = []
    jobs_file = read_source(source, warnings)
    pools = Pools(jobs_file.keys.get("pools"), backends, source.backend)
    _check_size_of_defaults(jobs_file)

    def expand(given_rows: Mapping[str, Rows]) -> Plan:
        plan = _Planner(source, jobs_file, pools, given_rows, list(warnings)).plan()
        read_job = None if source.is_single_command else JobReader(source, jobs_file, pools).read
        return replace(plan, expand=expand, read_job=read_job)

    return expand({})


class _Planner:
    """Makes one plan. `given_rows` has, by table, rows to use in place of what the table's file or glob now gives."""

    def __init__(
        self, source: PlanSource, jobs_file: JobsFile, pools: Pools, given_rows: Mapping[str, Rows], warnings: list[str]
    ) -> None:
        self._source = source
        self._jobs_file = jobs_file
        self._folder = jobs_file.folder
        self._params = jobs_file.params
        self._pools = pools
        self._given_rows = given_rows
        self._warnings = warnings
        self._builder = JobBuilder(source, jobs_file, pools)
        self._graph = DependencyGraph(source.file)
        self._table_sources: dict[str, TableSource] = {}
        self._writers: Writers = {}

    def plan(self) -> Plan:
        """Read the top-level keys and every job, and check the dependencies between the jobs."""
        name = self._read_name()
        notify = self._read_notify()
        deadline = self._jobs_file.read("deadline")
        max_cost = self._read_max_cost()
        for node in self._jobs_file.jobs.values():
            self._add(node)
        self._graph.check(self._table_sources)
        return Plan(
            name=name,
            directory=self._folder.path,
            pools=self._pools.by_name,
            jobs=list(self._graph.jobs.values()),
            tables=frozenset(self._graph.tables),
            gathered=frozenset(self._graph.gathered),
            left_out=left_out(self._source.only, self._graph, self._table_sources),
            params=self._params,
            notify=notify,
            warnings=_first_distinct(self._warnings),
            deadline=deadline,
            max_cost=max_cost,
            table_sources=self._table_sources,
        )

    def _read_name(self) -> str:
        """Return the run's name, with its params filled in. It is shown everywhere, so any secret in one is masked."""
        node = YamlNode(self._source.name, "--name") if self._source.name else self._jobs_file.keys["name"]
        if not (self._params and placeholders(node.nonblank_text())):
            return node.nonblank_text()
        name = printable(mask(params.filled_text(node, self._params), self._params))
        return node.with_value(name).nonblank_text()

    def _read_notify(self) -> Hook | None:
        if self._source.notify is not None:
            return read_hook(YamlNode(self._source.notify, "--notify"))
        hook: Hook | None = self._jobs_file.read("notify")
        if hook:
            ReferenceChecker(
                command_texts(self._jobs_file.keys["notify"]), {}, self._params, {}, self._warnings
            ).check()
        return hook

    def _read_max_cost(self) -> float | None:
        node = self._jobs_file.keys.get("max_cost")
        if node and not any(pool.price for pool in self._pools.by_name.values()):
            raise node.error('no pool has a "price", so nothing would count towards this. Give them one.')
        max_cost: float | None = self._jobs_file.read("max_cost")
        return max_cost

    def _add(self, node: YamlNode) -> None:
        """Add the jobs of one item under `jobs:`."""
        settings = self._builder.settings_reader.read(node)
        spec = self._builder.build_spec(node, settings, self._warnings)
        if table_node := settings.tasks or settings.each:
            self._add_table(node, spec, settings, table_node)
            return
        for name, column in ("key", settings.key), ("group_by", settings.group_by):
            if column and name in node.mapping():
                raise column.error(f'"{name}" names a column, but there is no table. Add "each", or remove "{name}".')
        [job] = self._builder.build_jobs(node, spec, settings, None, self._warnings, self._writers)
        self._graph.add_job(node, settings, job)

    def _add_table(self, node: YamlNode, spec: JobSpec, settings: JobSettings, table_node: YamlNode) -> None:
        """Add a table's jobs, or a placeholder if it is empty, or is unreadable but may yet be written."""
        name = node.key
        for_all_rows = replace(
            settings,
            needs=params.with_fixed_names_filled(settings.needs, self._params),
            after_any=params.with_fixed_names_filled(settings.after_any, self._params),
        )
        parents = table_parents(name, for_all_rows, self._jobs_file.jobs)
        if settings.group_by:
            self._graph.gathered.update(parents)
        each = None if settings.tasks else EachReader(table_node, settings, self._params, self._folder)
        table_node = each.main_axis if each else params.filled_table(table_node, self._params) or table_node
        source = each.source if each else dsub.tasks_source(table_node, self._folder)
        if source:
            self._table_sources[name] = replace(source, parents=parents)
        may_be_empty = settings.allow_empty or self._source.allow_empty
        absence = Absence(name, mask(_describe_empty_table(table_node), self._params), is_allowed=may_be_empty)
        try:
            row_spec, table = self._read_table(spec, settings, table_node, each)
            rows = self._builder.build_jobs(node, row_spec, settings, table, self._warnings, self._writers)
            jobs = list(islice(rows, limits.JOBS + 1))  # One more than the limit is enough for the graph to refuse.
        except InputError as error:
            if not (source and parents):
                raise
            jobs = []
            absence = Absence(name, mask(str(error), self._params), is_error=True)
        if jobs:
            self._graph.add_table(node, settings, jobs, table)
        else:
            self._graph.add_table(node, settings, [placeholder_for_table(spec, for_all_rows, parents, absence)], None)

    def _read_table(
        self, spec: JobSpec, settings: JobSettings, table_node: YamlNode, each: EachReader | None
    ) -> tuple[JobSpec, Table]:
        """Read a table, and record its source's rows if it has one. Without `each`, it is a tasks file."""
        name = spec.name
        given = self._given_rows.get(name) if name in self._table_sources else None
        main = table_of(given, table_node) if given else None
        if each:
            main = main or each.read_main_axis(self._expected_columns(settings), self._warnings)
        elif settings.each or settings.key or settings.group_by:
            raise table_node.error('"tasks" has its own rows, which are numbered. Remove "each", "key" and "group_by".')
        else:
            # Even if the rows are given, the file's header says which columns are inputs and outputs.
            spec, tasks = dsub.read_tasks(table_node, spec, self._pools, self._folder)
            main = main or tasks
        table = each.complete(main, self._warnings) if each else main
        params.refuse_clashes(table, table_node, self._params)
        if name in self._table_sources:
            self._table_sources[name] = replace(self._table_sources[name], rows=rows_of(main))
        return spec, table

    def _expected_columns(self, settings: JobSettings) -> frozenset[str]:
        """Return the columns that the job's keys and its script seem to use, which help to find the table's header."""
        texts = self._builder.texts_to_check(settings)
        command = settings.spec.command
        if isinstance(command, Script):
            # Only the names of variables matter here, and those are ASCII.
            script = self._folder.read(command.path, limits.JOBS_FILE_BYTES).decode(errors="replace")
            texts.append(JobText(YamlNode(script, "script"), TextRole.SHELL))
        return expected_columns(texts).difference(map(variable_name, self._params))


def _describe_empty_table(table_node: YamlNode) -> str:
    shown = quoted(table_node.value) if isinstance(table_node.value, str) else "its list"
    return f"{shown} gives no rows. If that is as it should be, add `allow_empty: true` (or --allow-empty)."


def _check_size_of_defaults(jobs_file: JobsFile) -> None:
    """Refuse defaults so large that checking them for every job would take too long."""
    defaults = jobs_file.keys.get("defaults")
    if defaults and _count_values(defaults) * len(jobs_file.jobs) > limits.INHERITED_VALUES:
        message = f"given to every job, these defaults pass the limit of {limits.INHERITED_VALUES:,} values."
        raise defaults.error(f"{message} Put the jobs in a table.")


def _count_values(node: YamlNode) -> int:
    if node.value is None or isinstance(node.value, str):
        return 1 + len(node.value or "") // limits.CHARACTERS_PER_VALUE
    children = node.value.values() if isinstance(node.value, dict) else node.value
    return 1 + sum(map(_count_values, children))


def _first_distinct(warnings: list[str]) -> tuple[str, ...]:
    """Return the first few different warnings, and a count of the rest."""
    distinct = list(dict.fromkeys(warnings))
    if len(distinct) > _MAX_WARNINGS:
        distinct[_MAX_WARNINGS:] = [f"and {len(distinct) - _MAX_WARNINGS:,} more warnings."]
    return tuple(distinct)
