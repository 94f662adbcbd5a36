"""Wrapping a launch so that its command runs in a bundle, in a container, or with its files staged.

Each wrapper returns a launch with another command. A backend therefore needs to know nothing of these features, and
one that has its own way to run images or stage files gets the launch unchanged.
"""

import os
from shlex import join

from msgspec.structs import replace

from mulligan.backends.base import Handle, Launch, PortablePaths
from mulligan.backends.local.supervisor import REPORT_SUFFIX
from mulligan.backends.registry import backend_class, shares_a_disk
from mulligan.bundles.paths import bundle_root
from mulligan.bundles.store import rescue_old_results
from mulligan.containers import WARNING_SIGNAL, ContainerSpec, split_environment
from mulligan.engine.bundle_snapshots import bundle_store
from mulligan.engine.digests import digest
from mulligan.ledger.run_store import RunStore
from mulligan.model.jobs import JobSpec, Script
from mulligan.model.pools import ContainerEngine
from mulligan.model.transfers import KEPT_DIRECTORY, NO_STAGING
from mulligan.staging.protocol import StagingSpec, kept_folder_name, kept_list_path, read_kept_list

_FAIL_WITH_MESSAGE = ("/bin/sh", "-c", 'printf "mulligan: %s\\n" "$1" >&2; exit 127', "sh")
_CONTAINER_NAME_RANGE = 2**64  # Sixteen hexadecimal digits.
_TICKS_PER_SECOND = 10  # The container's wrapper counts its grace period in these.


def in_bundle(launch: Launch, store: RunStore, spec: JobSpec) -> Launch:
    """Return a launch that unpacks the pinned snapshot of a spec's bundle, and runs the command in that copy."""
    from mulligan.bundles.wrapper import AttemptOptions, wrap_command

    assert launch.directory
    assert launch.written
    assert spec.bundle
    snapshots = bundle_store(store)
    rescue_old_results(snapshots, spec.bundle, launch.directory)
    log = launch.handle.log
    attempt_paths = None
    if shares_a_disk(launch.handle.pool.backend):
        attempt_paths = snapshots.attempt_paths(spec.bundle, _bundle_work_directory(log), kept_list_path(log))

    # The command writes these outputs inside its copy. Any other is an absolute path elsewhere, and is written there.
    root = f"{bundle_root(spec.bundle, launch.directory)}/"
    outputs = tuple(
        path
        for path, as_written in zip(launch.outputs, launch.written.outputs, strict=True)
        if path.startswith(root) or not as_written.startswith(("/", "~"))
    )
    warning_signal = launch.warning[0] if launch.warning else ""
    options = AttemptOptions(outputs, launch.keeps_outputs, warning_signal, kept_folder_name(log))
    command = spec.command if isinstance(spec.command, Script) else launch.command
    archive = snapshots.archive(spec.bundle)
    text = wrap_command(command, launch.written.workdir, spec.bundle, launch.directory, archive, attempt_paths, options)
    return replace(launch, command=text, workdir=launch.directory, written=PortablePaths(".", launch.written.outputs))


def in_container(launch: Launch, state_directory: str, run_directory: str | None = None) -> Launch:
    """Return a launch that runs in its image or else fails, unless its pool says `containers: off`."""
    pool = launch.handle.pool
    if not launch.image or pool.ignores_images:
        return launch
    backend = backend_class(pool.backend)
    capabilities = backend.capabilities
    if capabilities.runs_images:
        folders = _container_folders(launch, state_directory)
        return backend.in_image(launch, state_directory, folders, _container_outputs(launch))
    if not capabilities.container_engine:  # `retry --pool` can send a job to a pool that is not in its ladder.
        message = f'the pool "{pool.name}" cannot run the image {launch.image}'
        return replace(launch, command=(*_FAIL_WITH_MESSAGE, message))
    return _with_container_engine(launch, capabilities.container_engine(pool), state_directory, run_directory)


def with_staging(launch: Launch) -> Launch:
    """Return a launch that fetches its `inputs` first and publishes its outputs after, unless its backend does that."""
    if not launch.staging or backend_class(launch.handle.pool.backend).capabilities.own_staging:
        return launch
    log = launch.handle.log
    root = staging_root(launch.checkpoint or "", launch.handle)
    kept_directory = os.path.join(launch.directory or launch.workdir, KEPT_DIRECTORY, kept_folder_name(log))
    staging = StagingSpec(
        launch.staging, root, launch.outputs, launch.command, kept_directory, kept_list_path(log), launch.publisher
    )
    return replace(launch, command=staging.argv(), env={**launch.env, **staging.env()}, staging=NO_STAGING)


def staging_root(checkpoint: str, handle: Handle) -> str:
    """Return the directory that holds an attempt's staged files. It is beside the job's checkpoint."""
    return f"{checkpoint}.staged/{handle.key}"


def collect_kept_files(log: str) -> list[tuple[str, str]]:
    """Return what an ended attempt's wrappers kept instead of delivering: each absolute path, and what it is.

    If a bundled attempt was killed outright, this first does what its wrapper could not: it delivers the new files.
    """
    work_directory = _bundle_work_directory(log)
    if os.path.exists(f"{work_directory}/settings"):
        from mulligan.bundles.wrapper import salvage

        salvage(work_directory)
    return read_kept_list(kept_list_path(log))


def _bundle_work_directory(log: str) -> str:
    """Return the directory in which the attempt with this log has its copy of a bundle."""
    return f"{log.removesuffix('.log')}.bundle"


def _with_container_engine(
    launch: Launch, engine: ContainerEngine, state_directory: str, run_directory: str | None
) -> Launch:
    """Return a launch that runs its command through Docker or the like, with the job's directories mounted."""
    assert launch.image
    env, variables = split_environment(launch.env)
    job_id = digest(os.uname().nodename, launch.checkpoint) % _CONTAINER_NAME_RANGE
    container = ContainerSpec(
        engine.program or "",
        engine.options,
        name=f"mulligan-{job_id:016x}",
        image=launch.image,
        command=launch.command,
        variables=variables,
        folders=_container_folders(launch, state_directory),
        memory=launch.handle.resources.memory,
        grace=engine.grace,
        warning=_container_warning_signal(launch),
        used_mark=run_directory and os.path.join(run_directory, "containers"),
        wrapper=_container_wrapper(launch, engine),
        has_gpus=bool(launch.handle.resources.gpus),
    )
    # The backend always sends the same signal, and the container's client passes it on as the one that the job wants.
    warning = launch.warning and (WARNING_SIGNAL, launch.warning[1])
    return replace(launch, command=container.argv(), env=env, warning=warning, container_removal=container.removal())


def _container_folders(launch: Launch, state_directory: str) -> tuple[str, ...]:
    """Return the directories that a container must see, besides its working directory."""
    scripts = [launch.written.script] if launch.written and launch.written.script else []
    files = [*scripts, *map(os.path.realpath, scripts), *launch.outputs]
    return tuple(dict.fromkeys([launch.directory or ".", state_directory, *map(os.path.dirname, files)]))


def _container_outputs(launch: Launch) -> list[str]:
    """Return the paths whose writers a container must wait for."""
    staged = [staging_root(launch.checkpoint or "", launch.handle)] if launch.staging else []
    return [*launch.outputs, *staged]


def _container_wrapper(launch: Launch, engine: ContainerEngine) -> str:
    """Return the shell code that keeps the container alive until the command's writers have finished."""
    from mulligan.backends.wrappers import MARK, assignments, shell_source

    handle = launch.handle
    settings = {
        "mark": f"{MARK}={handle.key}",
        "report": handle.log + REPORT_SUFFIX,
        "warning": _container_warning_signal(launch),
        "grace": str(round(_TICKS_PER_SECOND * engine.grace)),
        "has_time_limit": "yes" if handle.resources.time else "",
    }
    return "\n".join(
        [
            shell_source("mulligan.backends", "leftovers.sh"),
            assignments(settings),
            f'mulligan_finish() {{ mulligan_finish_writers "$1" {join(_container_outputs(launch))}; }}',
            shell_source("mulligan.containers", "wrapper.sh"),
        ]
    )


def _container_warning_signal(launch: Launch) -> str:
    return launch.warning[0] if launch.warning else WARNING_SIGNAL
