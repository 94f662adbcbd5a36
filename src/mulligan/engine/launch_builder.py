"""Building launches: turning a job as it was written into what a backend starts."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from math import ceil

from msgspec import Struct
from msgspec.structs import replace

from mulligan.backends.base import Handle, Launch, PortablePaths
from mulligan.backends.registry import backend_class
from mulligan.engine.checkpoints import own_checkpoint_name
from mulligan.engine.digests import digest
from mulligan.engine.graph import JobNode
from mulligan.engine.launch_wrappers import in_bundle, in_container, staging_root, with_staging
from mulligan.engine.state import LiveRun
from mulligan.ledger.records import AttemptRecord
from mulligan.model.commands import fill, strict_shell
from mulligan.model.decisions import Placement
from mulligan.model.evidence import Cause
from mulligan.model.growth import NO_GROWTH, GrowthSteps
from mulligan.model.jobs import Command, Hook, Job, JobSpec, Plan, Script
from mulligan.model.pools import Pool
from mulligan.model.resources import MIB, Resources
from mulligan.model.transfers import NO_STAGING, Staging, is_url
from mulligan.policy import in_place

_MAX_FIRST_LINE_BYTES = 4096
_PUBLISHER_RANGE = 2**64  # Sixteen hexadecimal digits.
_TASK_NUMBER = "DSUB_TASK"


class _AttemptFacts(Struct, frozen=True):
    """What an attempt is told about itself, as `{mulligan.NAME}` in templates and as MULLIGAN_NAME variables."""

    run: str
    job: Job
    size: Resources
    checkpoint: str
    attempt: int = 0
    pool: str = ""
    last_cause: Cause | None = None
    own_checkpoint: str | None = None  # What it is told in place of `checkpoint`, if it cannot see that disk.

    def fields(self) -> dict[str, str]:
        """Return each fact as text, by its name."""
        size = self.size
        return {
            "run": self.run,
            "job": self.job.name,
            "attempt": str(self.attempt),
            "pool": self.pool,
            "cpus": str(ceil(size.cpus or 1)),
            "memory_mb": str(ceil(size.memory / MIB)) if size.memory else "",
            "time_s": str(ceil(size.time)) if size.time else "",
            "last_cause": self.last_cause or "",
            "checkpoint": self.own_checkpoint or self.checkpoint,
        }

    def values(self) -> dict[str, str]:
        """Return all that a template can name: the job's row, and the facts."""
        return self.job.variables | {f"mulligan.{name}": value for name, value in self.fields().items()}

    def env(self, values: Mapping[str, str], files: Mapping[str, str]) -> dict[str, str]:
        """Return the attempt's variables: its row, its `env`, the paths of its staged `files`, and the facts."""
        own = {name: fill(value, values) for name, value in self.job.spec.env.items()}
        ours = {f"MULLIGAN_{name.upper()}": value for name, value in self.fields().items()}
        return {**self.job.variables, **own, **files, **ours}


def attempt_launch(
    run: LiveRun, node: JobNode, attempt: AttemptRecord, placement: Placement, after: tuple[str, ...]
) -> Launch:
    """Build the launch of an attempt. It may be queued behind the attempts in `after`.

    The command is wrapped from the inside out: in its bundle, then in its container, then in the staging of its files.
    """
    facts = _facts(run, node, attempt, _cause_before(run, node, attempt))
    handle = run.handle_of(node, attempt)
    facts = _with_own_checkpoint(facts, handle.pool, partial(own_checkpoint_name, run.store, node.record, attempt))
    launch = replace(
        _plain_launch(facts, handle, run.plan.directory),
        avoid=placement.avoid,
        growth=_growth_steps(run, node, placement),
        after=after,
        is_awaited=run.pools[attempt.pool].submit_ahead and run.graph.is_needed(node),
        has_run_before=attempt.number > 1 and run.store.has_started(node.record),
    )
    if _records_what_it_publishes(launch):
        launch = replace(launch, publisher=_publisher(run, node.job))
    if node.job.spec.bundle:
        launch = in_bundle(launch, run.store, node.job.spec)
    return with_staging(in_container(launch, run.store.state_directory, run.store.layout.directory))


def _records_what_it_publishes(launch: Launch) -> bool:
    return not launch.keeps_outputs and any(output.url and output.is_many for output in launch.staging.outputs)


def _publisher(run: LiveRun, job: Job) -> str:
    """Return what a job is known by in the records of its published directories.

    Two jobs must never share this, or each would set the other's files aside. Records outlast an upgrade, so how it is
    computed must not change.
    """
    record = run.store.run()
    source = record.source
    origin: tuple[object, ...]
    if source.file:
        origin = (os.path.basename(source.file),)
    elif source.table:  # Another command over the same rows is other work. A range only chooses among the tasks.
        flags = [pair for pair in source.dsub if pair[0] != "tasks"]
        origin = (os.path.normpath(source.table), replace(source, dsub=tuple(flags)).work)
    else:  # Nothing ties a single command or a Python mapping to an earlier run's.
        origin = (record.created,)
    origin += (*source.params.items(), *source.arguments)  # Other values make other work.
    row = job.values if _TASK_NUMBER in job.spec.columns else ()  # A new run gives a task's number to other contents.
    return f"{digest(os.path.realpath(run.plan.directory), origin, job.name, row) % _PUBLISHER_RANGE:016x}"


def _growth_steps(run: LiveRun, node: JobNode, placement: Placement) -> GrowthSteps:
    if not (placement.resources.memory or placement.resources.time):  # This saves most jobs a query.
        return NO_GROWTH
    return in_place.steps_for(run.retry_policy(node), run.history(node), placement, node.job.spec.has_auto_memory)


def attempt_values(run: LiveRun, node: JobNode, attempt: AttemptRecord) -> dict[str, str]:
    """Return what is filled into the templates of an attempt that is about to be launched."""
    return _facts(run, node, attempt, _cause_before(run, node, attempt)).values()


def _cause_before(run: LiveRun, node: JobNode, attempt: AttemptRecord) -> Cause | None:
    """Return the cause of the attempt before this one, if there is one and it failed."""
    return run.store.attempts(node.record, after=attempt.number - 2)[0].cause if attempt.number > 1 else None


def first_launch(plan: Plan, job: Job, pool: Pool, size: Resources) -> Launch:
    """Build a job's first launch for a preview. It has capitals for what only a real run has, and no bundle."""
    facts = _AttemptFacts(plan.name, job, size, "/STATE/CHECKPOINT", 1, pool.name)
    facts = _with_own_checkpoint(facts, pool, lambda: "RUN.JOB/KEY")
    launch = _plain_launch(facts, Handle("KEY", pool, size, "/STATE/LOG"), plan.directory)
    if _records_what_it_publishes(launch):
        launch = replace(launch, publisher="PUBLISHER")
    return with_staging(in_container(launch, "/STATE"))


def _with_own_checkpoint(facts: _AttemptFacts, pool: Pool, name: Callable[[], str]) -> _AttemptFacts:
    """Add a checkpoint directory on the backend's own disk, if the pool has a place for those."""
    own_disk = backend_class(pool.backend).capabilities.own_disk
    root = own_disk and own_disk(pool, facts.job.spec.settings.get(pool.backend, {})).checkpoints
    return replace(facts, own_checkpoint=os.path.join(root, name())) if root else facts


def _plain_launch(facts: _AttemptFacts, handle: Handle, directory: str) -> Launch:
    """Build the launch of a job's own command, with its templates filled in and nothing wrapped around it."""
    spec = facts.job.spec
    limit = facts.size.time
    values = facts.values()
    image = spec.image and fill(spec.image, values)
    staging = NO_STAGING
    files = {}
    if spec.staging:
        staging = _located_staging(spec.staging, values, directory)
        own = backend_class(handle.pool.backend).capabilities.own_staging
        files = staging.variables(own.root(image) if own else staging_root(facts.checkpoint, handle))
    values |= files
    return Launch(
        handle,
        facts.job.name,
        _filled_command(spec.command, values, directory),
        _absolute(directory, spec.workdir, values),
        facts.env(values, files),
        run=facts.run,
        attempt=facts.attempt,
        outputs=tuple(_absolute(directory, output, values) for output in spec.outputs),
        keeps_outputs=spec.keeps_outputs,
        checkpoint=facts.checkpoint,
        image=image,
        settings=spec.settings.get(handle.pool.backend, {}),
        table=facts.job.table,
        max_running=spec.max_running if spec.is_throttled_by_backend and facts.job.table else None,
        directory=directory,
        written=_portable_paths(spec, values, directory),
        warning=(spec.warning.signal, spec.warning.lead(limit)) if spec.warning and limit else None,
        staging=staging,
        stall=spec.stall,
        own_checkpoint=facts.own_checkpoint,
    )


def _located_staging(templates: Staging, values: Mapping[str, str], directory: str) -> Staging:
    """Fill in the sources and destinations of a job's staged files, making those that are paths absolute."""

    def located(template: str) -> str:
        url = fill(template, values)
        if is_url(url) or not url:
            return url
        path = os.path.abspath(os.path.join(directory, os.path.expanduser(url)))
        return f"{path}/" if url.endswith("/") else path

    return templates.mapped(located)


def job_hook_launch(run: LiveRun, node: JobNode, attempt: AttemptRecord | None, hook: Hook, handle: Handle) -> Launch:
    """Build the launch of a job's `cleanup` or `on_give_up`.

    It sees what the attempt saw, except that the last cause is that attempt's own, and that staged files are URLs.
    """
    directory = run.plan.directory
    facts = _facts(run, node, attempt, attempt.cause if attempt else Cause.CONFIG)
    staging = _located_staging(node.job.spec.staging, facts.values(), directory)
    urls = {each.variable: each.url for each in staging.inputs + staging.outputs}
    values = facts.values() | urls
    workdir = _absolute(directory, node.job.spec.workdir, values)
    # A missing workdir may be the very reason for giving up.
    is_usable = os.path.isdir(workdir) or hook is node.job.spec.cleanup
    command = _filled_command(hook.command, values, directory)
    return Launch(handle, node.job.name, command, workdir if is_usable else directory, facts.env(values, urls))


def notify_launch(run: LiveRun, hook: Hook, handle: Handle, message_file: str) -> Launch:
    """Build the launch of the run's `notify`, which reads its message from a file on standard input."""
    name = run.store.name
    params = run.plan.params
    directory = run.plan.directory
    command = _filled_command(hook.command, {**params, "mulligan.run": name}, directory)
    return Launch(handle, "notify", command, directory, {**params, "MULLIGAN_RUN": name}, stdin_file=message_file)


def _facts(run: LiveRun, node: JobNode, attempt: AttemptRecord | None, last_cause: Cause | None) -> _AttemptFacts:
    facts = _AttemptFacts(run.store.name, node.job, node.record.size, run.store.layout.checkpoint(node.record))
    if attempt:
        facts = replace(facts, size=attempt.resources, attempt=attempt.number, pool=attempt.pool)
    return replace(facts, last_cause=last_cause)


def _absolute(directory: str, template: str, values: Mapping[str, str]) -> str:
    return directory if template == "." else os.path.join(directory, fill(os.path.expanduser(template), values))


def _portable_paths(spec: JobSpec, values: Mapping[str, str], directory: str) -> PortablePaths:
    """Return a job's paths as they were written, for a backend that does not share the controller's disk."""
    script = _absolute(directory, spec.command.path, {}) if isinstance(spec.command, Script) else None
    return PortablePaths(fill(spec.workdir, values), tuple(fill(output, values) for output in spec.outputs), script)


def _filled_command(command: Command, values: Mapping[str, str], directory: str) -> str | tuple[str, ...]:
    """Return what a backend is to run.

    Text is for a shell, and is never filled in, so that no value is read as code.
    """
    if isinstance(command, Script):
        return *_script_command(os.path.join(directory, os.path.expanduser(command.path))), *command.arguments
    return command if isinstance(command, str) else tuple(fill(argument, values) for argument in command)


def _script_command(path: str) -> tuple[str, ...]:
    """Return the arguments that run a script, which need not be executable.

    Without a `#!` line it runs as a `run` string does.
    """
    from shutil import which

    try:
        with open(path, "rb") as script:
            first_line = script.readline(_MAX_FIRST_LINE_BYTES)
    except OSError:
        return (path,)  # The attempt fails, and says why.
    if first_line.startswith(b"#!"):
        return (*map(os.fsdecode, first_line[2:].strip().split(None, 1)), path)
    if b"\0" in first_line:
        return (path,)
    return (*strict_shell("bash" if which("bash") else None), path)
