"""A launch with an `image`, for a backend that has a container engine. That backend sees only another command."""

import os
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from mulligan.backends.protocol import Launch
from mulligan.backends.registry import backend_class
from mulligan.containers.orders import WARNING, Order, divided
from mulligan.engine.digests import digest
from mulligan.model.pools import ContainerEngine


def contained(launch: Launch, state_directory: str, run_directory: str | None = None) -> Launch:
    pool = launch.handle.pool
    engine_of = backend_class(pool.backend).schema.container_engine if launch.image else None
    if not (engine := engine_of and engine_of(pool)):
        return launch
    return _through(launch, engine, state_directory, run_directory)


def _through(launch: Launch, engine: ContainerEngine, state_directory: str, run_directory: str | None) -> Launch:
    assert launch.image
    program = _remembered(engine.program, Path(run_directory, "containers")) if run_directory else engine.program
    if not program:
        return launch
    env, variables = divided(launch.env)
    script = [launch.written.script] if launch.written and launch.written.script else []
    files = [*script, *map(os.path.realpath, script), *launch.outputs]
    order = Order(
        program,
        engine.options,
        name=f"mulligan-{digest(os.uname().nodename, launch.checkpoint) % 2**64:016x}",
        image=launch.image,
        command=launch.command,
        variables=variables,
        folders=tuple(dict.fromkeys([launch.directory or ".", state_directory, *map(os.path.dirname, files)])),
        memory=launch.handle.resources.memory,
        grace=engine.grace,
        warning=launch.warning[0] if launch.warning else WARNING,
    )
    warning = launch.warning and (WARNING, launch.warning[1])
    return replace(launch, command=order.argv(), env=env, warning=warning, container_removal=order.removal())


def _remembered(program: str | None, note: Path) -> str | None:
    """A run that has used an engine waits for it when it is down, so that its results all come from their images."""
    with suppress(OSError):
        if not program:
            return note.read_text()
        if not note.exists():
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(program)
    return program
