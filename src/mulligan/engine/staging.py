"""A launch with `inputs` or published `outputs`, for a backend that does not stage files by itself."""

from msgspec.structs import replace

from mulligan.backends.protocol import Handle, Launch
from mulligan.backends.registry import backend_class
from mulligan.model.transfers import NO_STAGING
from mulligan.staging.kept import note_of, read_note


def staging_root(checkpoint: str, handle: Handle) -> str:
    return f"{checkpoint}.staged/{handle.key}"


def staged(launch: Launch) -> Launch:
    """A backend that shares the disk sees only another command."""
    if not launch.staging or backend_class(launch.handle.pool.backend).schema.own_staging:
        return launch
    from mulligan.staging.orders import Order

    order = Order(launch.staging, staging_root(launch.checkpoint or "", launch.handle), launch.outputs, launch.command)
    return replace(launch, command=order.argv(), staging=NO_STAGING)


def kept_files(log: str) -> list[tuple[str, str]]:
    """List what an ended attempt's wrapper kept instead of delivering: each absolute path, and what it is."""
    return read_note(note_of(log))
