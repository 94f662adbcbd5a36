"""Keeping what a job's `update()` outputs held before it began, so that no attempt updates them a second time.

Snakemake's own backup lasts for one attempt. The next would replace it with whatever a killed attempt had left.
"""

import shutil
from pathlib import Path

from mulligan.integrations.snakemake.requests import Request


def keep_or_restore(request: Request) -> None:
    """Copy the outputs if this is the first attempt, and otherwise put the copies back."""
    if request.originals.exists():
        restore(request)
    elif request.updates:
        partial = request.originals.with_suffix(".copying")
        _remove(partial)
        partial.mkdir()
        for number, output in enumerate(request.updates):
            _copy(Path(output), partial / str(number))
        partial.rename(request.originals)
    for backup in request.updates.values():
        _remove(Path(backup))  # Snakemake cannot back a directory up twice.


def restore(request: Request) -> None:
    """Undo the work of any attempts. An output that did not exist before them is removed."""
    if request.originals.exists():
        for number, output in enumerate(request.updates):
            _copy(request.originals / str(number), Path(output).resolve())


def _copy(source: Path, target: Path) -> None:
    _remove(target)
    if source.is_dir():
        shutil.copytree(source, target, symlinks=True)
    elif source.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source, target)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
