"""Finding the project's modules that a call may import, and reading their source.

A pickle only names the modules' functions and classes. So their source goes with the call, which makes every attempt
run the code that was submitted, also on a machine without the project. It is part of the call's identity too.

The project is all that is not installed, and the packages that were installed from a directory or a repository.
"""

import dis
import json
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from importlib.machinery import SOURCE_SUFFIXES, ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING

from mulligan.api.executor.worker import is_installed, source_digest

if TYPE_CHECKING:
    from mulligan.api.executor.worker import Source

_NOT_THE_PROJECT = ("__main__", "mulligan", "cloudpickle")
_RECENT_NANOSECONDS = 2 * 10**9  # A file that is newer than this could be edited again without a change in its times.


def project_sources(modules: Iterable[str]) -> dict[str, "Source"]:
    """Return those of these modules that are the project's, with all of the project that they import, by name."""
    sources: dict[str, Source] = {}
    specs: dict[str, ModuleSpec | None] = {}
    pending = list(modules)
    while pending:
        name = pending.pop()
        spec = None if name in sources else _project_spec(name, specs)
        if spec is None:
            continue
        pending.append(name.rpartition(".")[0])
        sources[name] = source_of(spec)
        if source := sources[name][3]:
            pending += _imports_in_source(source, name if spec.submodule_search_locations else name.rpartition(".")[0])
    return dict(sorted(sources.items()))


def source_of(spec: ModuleSpec) -> "Source":
    """Read a module. One that is compiled has only a digest, and a namespace package has nothing."""
    if not (spec.has_location and spec.origin):
        return None, None, "", None
    status = os.stat(spec.origin)
    is_recent = time.time_ns() - status.st_ctime_ns < _RECENT_NANOSECONDS
    read = _read.__wrapped__ if is_recent else _read
    digest, source = read(spec.origin, status.st_ino, status.st_size, status.st_ctime_ns)
    directories = spec.submodule_search_locations
    return spec.origin, directories and list(directories), digest, source


def imports_in(code: CodeType, package: str | None) -> Iterator[str]:
    """Yield each name that an import statement anywhere in the code could load as a module."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for position, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            level, members = (each.argval for each in instructions[position - 2 : position])
            with suppress(ImportError):
                name = resolve_name("." * level + instruction.argval, package)
                yield name
                yield from (f"{name}.{member}" for member in members or ())
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from imports_in(constant, package)


def project_directories() -> tuple[str, ...]:
    """Return the directories from which the project's modules are imported."""
    directories = (os.path.abspath(entry) for entry in ("", *sys.path))
    return tuple(os.path.join(directory, "") for directory in directories if not is_installed(directory))


def installed_project_packages() -> list[str]:
    """Return the top-level names of the project's packages that are installed."""
    return sorted({Path(path).stem for path in _installed_from_source()} - set(_NOT_THE_PROJECT))


def is_current(name: str, path: str, digest: str) -> bool:
    """Return whether a module that another machine has loaded is the same here, or is not the project's at all."""
    if spec := _project_spec(name, {}):
        return source_of(spec)[2] == digest
    return is_installed(path) or not os.path.isfile(path) or source_digest(Path(path).read_bytes()) == digest


@lru_cache(maxsize=4096)
def quoted_words(source: bytes) -> frozenset[str]:
    """Return the words that a module has in quotes, among which are the names of the variables that it reads."""
    return frozenset(word.decode() for word in re.findall(rb"[\"'](\w+)(?=[\"'])", source))


@lru_cache(maxsize=4096)
def _read(path: str, *_version: int) -> tuple[str, bytes | None]:
    content = Path(path).read_bytes()
    return source_digest(content), content if path.endswith(tuple(SOURCE_SUFFIXES)) else None


@lru_cache(maxsize=4096)
def _imports_in_source(source: bytes, package: str) -> tuple[str, ...]:
    try:
        return tuple(imports_in(compile(source, "", "exec", dont_inherit=True), package))
    except (SyntaxError, ValueError):  # The call fails with that, if it really imports the module.
        return ()


def _project_spec(name: str, known: dict[str, ModuleSpec | None]) -> ModuleSpec | None:
    """Find a module of the project without importing it or its package. `known` holds the answers so far."""
    if name not in known:
        spec = _find(name, known) if name and name not in _NOT_THE_PROJECT else None
        known[name] = spec if spec and _is_in_project(spec) else None
    return known[name]


def _find(name: str, known: dict[str, ModuleSpec | None]) -> ModuleSpec | None:
    package_name = name.rpartition(".")[0]
    package = _project_spec(package_name, known)
    if package_name and package is None:
        return None
    if name in sys.modules:
        spec: ModuleSpec | None = getattr(sys.modules[name], "__spec__", None)
        return spec
    if package is None:
        return find_spec(name)
    # Under its full name, a namespace package could not be described until its parent had been imported.
    return PathFinder.find_spec(name.rpartition(".")[2], list(package.submodule_search_locations or ()))


def _is_in_project(spec: ModuleSpec) -> bool:
    if spec.has_location and spec.origin:
        return os.path.isfile(spec.origin) and _is_project_path(spec.origin)
    directories = spec.submodule_search_locations
    return spec.origin is None and directories is not None and all(map(_is_project_path, directories))


def _is_project_path(path: str) -> bool:
    return not is_installed(path) or f"{path}/".startswith(_installed_from_source())


@cache
def _installed_from_source() -> tuple[str, ...]:
    """Return the top files and directories of the packages that pip installed from a directory or a repository."""
    found = set()
    for site in map(Path, filter(is_installed, sys.path)):
        for origin in site.glob("*.dist-info/direct_url.json"):
            with suppress(OSError, ValueError):
                is_from_conda = origin.with_name("INSTALLER").read_text().strip() == "conda"
                if not is_from_conda and {"dir_info", "vcs_info"} & json.loads(origin.read_text()).keys():
                    files = (line.partition(",")[0] for line in origin.with_name("RECORD").read_text().splitlines())
                    found |= {f"{site}/{file.partition('/')[0]}/" for file in files}
    return tuple(found)
