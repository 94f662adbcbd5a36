"""Making jobs from one item under `jobs:`: a single job, or one for each row of a table.

`JobBuilder` does this both for the planner and for `JobReader`, which reads the jobs that are added to a live run.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from mulligan.model.commands import fill, is_shell_script, placeholders, programs_in
from mulligan.model.errors import input_error
from mulligan.model.jobs import Bundle, Command, Job, JobSpec, PlanSource, Script
from mulligan.model.pools import Ladder
from mulligan.model.resources import Resources
from mulligan.model.text import listed, public_name, quoted
from mulligan.spec import dsub, limits
from mulligan.spec.directives import DirectiveRewriter
from mulligan.spec.job_keys import NO_SETTINGS, JobSettings, JobSettingsReader, TextRole, read_learn
from mulligan.spec.jobs_file import JobsFile
from mulligan.spec.lint import JobText, ReferenceChecker, job_texts, likely_mistakes
from mulligan.spec.nodes import YamlNode, node_of
from mulligan.spec.pools import RESOURCE_KEYS, Pools, find_excess
from mulligan.spec.retries import apply_retry_flags
from mulligan.spec.tables.table import Table, column_spellings
from mulligan.spec.transfers import StagingCheck, Writers, check_checkpoints, read_staging, with_bundle

_TABLE_KEYS = ("each", "tasks", "key", "group_by")
_NOT_IN_A_NAME = re.compile("[\0\ud800-\udfff]")  # The ledger and the environment cannot hold these.
# The keys that work only where something watches the attempt, each with what the backend would have to do.
_WATCHED_KEYS = {"stall": "see a live log", "warning": "send a warning"}


class JobReader:
    """Reads the jobs that are added to a live run, with the pools, defaults and flags of the run's source."""

    def __init__(self, source: PlanSource, jobs_file: JobsFile, pools: Pools) -> None:
        self._jobs_file = jobs_file
        # What is special about dsub's flags applies only to the source's own job.
        self._source = replace(source, dsub=(), arguments=(), accepts_jobs=True)
        self._builder = JobBuilder(self._source, jobs_file, pools)

    def read(
        self, name: str, keys: Mapping[str, Any], group: str | None = None, warnings: list[str] | None = None
    ) -> Job:
        """Return the one job that these job keys describe. This is `Plan.read_job`, and `ReadJob` has the contract."""
        warnings = [] if warnings is None else warnings
        node = node_of(keys, name)
        if group is not None:
            _check_name(group, "group", node)
        node = self._with_directives(node)
        self._builder.settings_reader.forget_scripts()
        settings = self._builder.settings_reader.read(node)
        spec = self._builder.build_spec(node, settings, warnings)
        [job] = self._builder.build_jobs(node, spec, settings, None, warnings, writers={})
        return replace(job, group=group)

    def _with_directives(self, node: YamlNode) -> YamlNode:
        """Apply the `#SBATCH` lines of the job's script, and refuse anything that would make it several jobs."""
        own = node.mapping("{run: echo hello}")
        for key in _TABLE_KEYS:
            if key in own and own[key].value is not None:
                raise node.error(f'"{key}" is for a table, and this is one job. Add a job for each row.')
        rewritten = DirectiveRewriter(self._jobs_file.keys, self._source, self._jobs_file.folder).rewrite_job(node)
        if rewritten is not node and "each" in rewritten.mapping().keys() - own.keys():
            advice = "Add a job for each task, with SLURM_ARRAY_TASK_ID in its `env`."
            raise node.error(f"the script of {quoted(node.key)} has an --array, and this is one job. {advice}")
        return rewritten


class JobBuilder:
    """Turns a job's settings into a JobSpec and its Jobs, with the source's defaults and flags applied."""

    def __init__(self, source: PlanSource, jobs_file: JobsFile, pools: Pools) -> None:
        self._source = source
        self._folder = jobs_file.folder
        self._params = jobs_file.params
        self._pools = pools
        self._is_dsub_command = dsub.has_own_command(source)
        defaults = _read_defaults(jobs_file, pools)
        self.settings_reader = JobSettingsReader(pools, jobs_file.folder, defaults)
        # Jobs that inherit `retry` share one object, so that the engine works out their policy once.
        self._default_retry = apply_retry_flags(defaults.spec.retry, source)

    def build_spec(self, node: YamlNode, settings: JobSettings, warnings: list[str]) -> JobSpec:
        """Return the spec of one item under `jobs:`, and refuse settings that its pools cannot honour."""
        source = self._source
        written = settings.spec
        _check_name(node.key, "job", node)
        ladder = self._choose_ladder(node, written)
        image = source.image or written.image
        if image:
            image_node = YamlNode(image, "--image") if source.image else settings.written["image"]
            self._pools.check_image(image_node, ladder, warnings)
        if written.stall or written.warning:
            self._require_watched_attempts(settings, ladder)
        is_inherited = written.retry is self.settings_reader.inherited.spec.retry
        retry = self._default_retry if is_inherited else apply_retry_flags(written.retry, source)
        runs_once = retry.retries == 0 or retry.max_attempts == 1 or source.is_single_command
        staging = read_staging(settings.inputs, settings.written.get("outputs"), written.env)
        spec = replace(
            written,
            name=node.key,
            command=self._with_arguments(written.command, ladder),
            params=self._params,
            ladder=ladder,
            retry=retry,
            image=image,
            learn=written.learn if source.learn else frozenset(),
            has_auto_memory=source.has_auto_memory
            or (settings.resources.has_auto_memory and not source.resources.memory),
            staging=replace(staging, has_own_workdir=True) if self._is_dsub_command else staging,
            programs=self._programs(written),
            reruns=not runs_once if settings.rerun is None else settings.rerun,
            is_throttled_by_backend=bool(written.max_running) and self._can_backend_throttle(ladder),
        )
        check_checkpoints(spec, self._pools.backends, node)
        return self._with_bundle(spec, node) if spec.bundle or source.bundle else spec

    def texts_to_check(self, settings: JobSettings) -> list[JobText]:
        """Return the text in which to look for mistakes. What would run as it stands elsewhere is never refused."""
        if self._source.is_single_command and not self._params:
            return []
        texts = job_texts(settings.written)
        return [text for text in texts if not (self._is_dsub_command and text.role is TextRole.SHELL)]

    def build_jobs(
        self,
        node: YamlNode,
        spec: JobSpec,
        settings: JobSettings,
        table: Table | None,
        warnings: list[str],
        writers: Writers,
    ) -> Iterator[Job]:
        """Check a job's text, and return its jobs: one for each row of the table, or one if there is no table."""
        texts = self.texts_to_check(settings)
        flags = self._source.resources
        file_variables = spec.staging.variables("") if spec.staging else ()
        ReferenceChecker(texts, table.columns if table else {}, spec.params, spec.env, warnings, file_variables).check()
        warnings += likely_mistakes(settings, texts, flags)
        jobs = _row_jobs(node, spec, settings, flags, table) if table else _single_job(node, spec, settings, flags)
        if spec.staging or spec.outputs:
            return StagingCheck(spec, self._pools.backends, node, writers).checked(jobs, table)
        return jobs

    def _choose_ladder(self, node: YamlNode, written: JobSpec) -> Ladder:
        """Return the job's ladder, or else the only pool. Refuse a job with nothing to run, or nowhere to run."""
        ladder = written.ladder or self._pools.only_ladder()
        if not written.command and (ladder is None or self._pools.needs_command(ladder)):
            raise node.error(f'job {quoted(node.key)} has nothing to run. Give it "run" or "script".')
        if ladder is None:
            advice = f'Give it a "pool" or a "ladder" of: {listed(self._pools.by_name)}.'
            raise node.error(f"job {quoted(node.key)} must say where it runs. {advice}")
        return ladder

    def _can_backend_throttle(self, ladder: Ladder) -> bool:
        """Return True if one backend sees every row, and `max_wait` would not count the time that it keeps one back."""
        backend = ladder[0].pool.backend
        is_alike = all(step.pool.backend == backend and step.pool.max_wait is None for step in ladder)
        return is_alike and self._pools.backends[backend].throttles_tables

    def _with_arguments(self, command: Command, ladder: Ladder) -> Command:
        """Give an sbatch script the arguments that followed it on the command line."""
        if not (self._source.arguments and isinstance(command, Script)):
            return command
        for backend in (step.pool.backend for step in ladder):
            if not self._pools.backends[backend].shares_a_disk:
                raise input_error(f"the {backend} backend cannot give a script arguments. Use --param NAME=VALUE.")
        return replace(command, arguments=self._source.arguments)

    def _require_watched_attempts(self, settings: JobSettings, ladder: Ladder) -> None:
        for key, ability in _WATCHED_KEYS.items():
            for step in ladder:
                capabilities = self._pools.backends[step.pool.backend]
                if getattr(settings.spec, key) and not (capabilities.shares_a_disk or capabilities.watches_attempts):
                    message = f"the {step.pool.backend} backend cannot {ability}. Remove {quoted(key)}, or that pool."
                    raise settings.written[key].error(message)

    def _programs(self, spec: JobSpec) -> tuple[str, ...]:
        """Return the files that the command may run, which are watched for edits.

        A single command is never stale. But a shell reads its script as it goes, so an edit can still spoil that.
        """
        programs = programs_in(spec.command)
        return tuple(filter(is_shell_script, programs)) if self._source.is_single_command else programs

    def _with_bundle(self, spec: JobSpec, node: YamlNode) -> JobSpec:
        """Apply `bundle:` or `--bundle`. A job without a command runs none of the user's files, so it gets none."""
        if not spec.command:
            return replace(spec, bundle=None)
        travels = not all(self._pools.backends[step.pool.backend].shares_a_disk for step in spec.ladder)
        return with_bundle(spec, replace(spec.bundle or Bundle(), travels=travels), node, self._folder)


def _read_defaults(jobs_file: JobsFile, pools: Pools) -> JobSettings:
    """Read `defaults:`. A top-level `learn:` applies unless they have their own."""
    keys = jobs_file.keys
    defaults = JobSettingsReader(pools, jobs_file.folder).read(keys["defaults"]) if "defaults" in keys else NO_SETTINGS
    if "learn" in keys and "learn" not in defaults.written:
        return replace(defaults, spec=replace(defaults.spec, learn=read_learn(keys["learn"])))
    return defaults


def _check_name(name: str, noun: str, node: YamlNode) -> None:
    if not name.strip() or len(name) > limits.NAME_LENGTH:
        raise node.error(f"a {noun}'s name must have from 1 to {limits.NAME_LENGTH:,} characters. Rename this one.")
    if _NOT_IN_A_NAME.search(name):
        raise node.error(f"the name {quoted(name)} has a NUL character, or is not valid Unicode. Rename this {noun}.")


def _single_job(node: YamlNode, spec: JobSpec, settings: JobSettings, flags: Resources) -> Iterator[Job]:
    """Yield a job that has no table, with any params filled in its sizes and dependencies."""
    if not spec.params:
        yield Job(spec.name, spec, _fixed_size(node, spec, settings, flags), (), settings.needs, settings.after_any)
        return
    size = _RowSizes(spec, settings, flags, node.file).for_row(spec.name, spec.params, node.line)
    needs = _RowDependencies(settings.needs).for_row(spec.params)
    yield Job(spec.name, spec, size, (), needs, _RowDependencies(settings.after_any).for_row(spec.params))


def _row_jobs(node: YamlNode, spec: JobSpec, settings: JobSettings, flags: Resources, table: Table) -> Iterator[Job]:
    """Yield a job for each row, with `{column}` filled in its sizes and dependencies."""
    spec = replace(spec, columns=tuple(table.columns), spellings=column_spellings(table.columns))
    fixed_size = None if settings.resources.by_row else _fixed_size(node, spec, settings, flags)
    sizes = _RowSizes(spec, settings, flags, table.file)
    needs = _RowDependencies(settings.needs)
    after_any = _RowDependencies(settings.after_any)
    uses_row = fixed_size is None or needs.uses_row or after_any.uses_row
    for line, values in zip(table.lines, table.rows, strict=True):
        name = public_name(f"{spec.name}/{table.name_of(values)}")
        row = spec.variables(values) if uses_row else {}
        size = fixed_size or sizes.for_row(name, row, line)
        yield Job(name, spec, size, values, needs.for_row(row), after_any.for_row(row))


def _fixed_size(node: YamlNode, spec: JobSpec, settings: JobSettings, flags: Resources) -> Resources:
    """Return the size of a job whose amounts come from no column. Refuse it, at its line, if it fits no pool."""
    size = settings.resources.fixed.overlaid(flags)
    if excess := find_excess(size, spec.ladder):
        dimension, phrase = excess
        written = settings.written["resources"].mapping() if "resources" in settings.written else {}
        is_in_file = dimension in written and flags.get(dimension) is None
        raise (written[dimension] if is_in_file else node).error(_too_large(spec.name, phrase))
    return size


def _too_large(job_name: str, phrase: str) -> str:
    return f"job {quoted(job_name)} asks for {phrase}. Ask for less, or add a larger pool to its ladder."


class _RowTemplate:
    """Text that may have `{column}` in it."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.columns = placeholders(text)
        # In `align/{sample}/{lane}`, a blank lane is a part of a row's key, and not a way to ask for nothing.
        self._required = placeholders(re.sub(r"(?<=\})(?:/\{\w+\})+$", "", text))

    def fill(self, row: Mapping[str, str]) -> str | None:
        """Return the text for a row, or None if one of the cells that it uses is blank."""
        if not self.columns:
            return self.text
        return fill(self.text, row) if all(row[column].strip() for column in self._required) else None


class _RowDependencies:
    """The names under `needs` or `after_any`. A blank cell means no dependency."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._names = names
        self._templates = [_RowTemplate(name) for name in names]
        self.uses_row = any(template.columns for template in self._templates)

    def for_row(self, row: Mapping[str, str]) -> tuple[str, ...]:
        if not self.uses_row:
            return self._names
        names = (template.fill(row) for template in self._templates)
        return tuple(dict.fromkeys(public_name(name) for name in names if name))


class _RowSizes:
    """The sizes of a table's rows. Rows with the same cells share one, which is read and checked only once."""

    def __init__(self, spec: JobSpec, settings: JobSettings, flags: Resources, file: str | None) -> None:
        self._ladder = spec.ladder
        self._file = file
        self._fixed = settings.resources.fixed.overlaid(flags)
        by_row = settings.resources.by_row
        self._templates = {name: _RowTemplate(text) for name, text in by_row.items() if flags.get(name) is None}
        self._sizes: dict[tuple[str | None, ...], Resources] = {}

    def for_row(self, job_name: str, row: Mapping[str, str], line: int) -> Resources:
        texts = tuple(template.fill(row) for template in self._templates.values())
        if texts not in self._sizes:
            self._sizes[texts] = self._read(job_name, texts, line)
        return self._sizes[texts]

    def _read(self, job_name: str, texts: tuple[str | None, ...], line: int) -> Resources:
        size = self._fixed
        for dimension, text in zip(self._templates, texts, strict=True):
            if text is not None:
                amount = RESOURCE_KEYS[dimension].read(YamlNode(text, dimension, self._file, line))
                size = size.with_amount(dimension, amount)
        if excess := find_excess(size, self._ladder):
            raise input_error(_too_large(job_name, excess[1]), self._file, line)
        return size
