"""Wrapping a command in shell text that unpacks its bundle, runs it in the copy, and delivers the files that it wrote.

The machine needs no Python. unpack.sh, overlay.sh and deliver.sh hold the logic. This module gives them their
settings, as variables and functions whose names start with `mulligan_`.
"""

import os
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from importlib.resources import files
from shlex import join, quote

from msgspec import Struct

from mulligan.bundles.paths import (
    ARCHIVE_SUFFIX,
    MAX_INLINE_SIZE,
    AttemptPaths,
    bundle_root,
    format_list,
    made_list_path,
    path_in_bundle,
    short_hash,
    upload_location,
    write_atomically,
)
from mulligan.model.jobs import Bundle, Command, Script
from mulligan.model.resources import KIB
from mulligan.model.transfers import KEPT_DIRECTORY

_LIBRARY_SCRIPTS = ("unpack.sh", "overlay.sh", "deliver.sh")

# How a command's text names the files that it writes: by `>`, `>>`, `tee`, or Python's `open`.
_WORD = r"[\w./+@%,-]+"
_REDIRECT_TARGET = rf"""\s*(?:"([^"$`\n]+)"|'([^'\n]+)'|({_WORD}))(?![^\s;&|)'"])"""
_PYTHON_OPEN = r"""open\(\s*["']([^"'\n]+)["']\s*,\s*(?:mode=)?["']"""
_APPENDS = re.compile(rf"(?:>>|\btee\s+(?:-a|--append)\s){_REDIRECT_TARGET}|{_PYTHON_OPEN}a")
_OVERWRITES = re.compile(rf"(?:(?<!>)>\|?|\btee\s(?!\s*-)){_REDIRECT_TARGET}|{_PYTHON_OPEN}w")
_MAX_SCRIPT_SIZE = 64 * KIB
_MAX_WORDS_TRIED_AS_SCRIPTS = 100


class AttemptOptions(Struct, frozen=True):
    """What a run says about a bundled attempt, beyond its command."""

    outputs: tuple[str, ...] = ()  # Absolute paths.
    keeps_outputs: bool = False
    warning: str = ""  # The name of the signal that warns of the time limit.
    name: str = ""  # The name of its folder of kept files.


_NO_OPTIONS = AttemptOptions()


class _FileUse(Struct, frozen=True):
    """What a command's text says about the files that it uses. The paths are relative to the top of the copy.

    Two attempts may each write the same file in their own copy, and only the text tells whether they meant to append
    to it or to overwrite it. Where it does not tell, the later attempt is retried, and then sees the live file.
    """

    appended: list[str]
    overwritten: list[str]
    levels_up: int  # How far above the top it reaches by "..".


def wrap_command(
    command: Command,
    workdir: str,
    bundle: Bundle,
    directory: str,
    archive: str,
    paths: AttemptPaths | None,
    options: AttemptOptions = _NO_OPTIONS,
) -> str:
    """Return shell text that runs the command in a copy of the archive.

    The text must be started in `directory`, or in what stands for it on another machine. With `paths` it uses the
    controller's disk. Without them it carries or fetches all that it needs.
    """
    root = bundle_root(bundle, directory)
    workdir_in_bundle = path_in_bundle(workdir, bundle, directory)
    # `home` is the live directory that the top of the copy stands for. It is the root, except that a command which
    # would start outside the root starts at the top of the copy, which then stands for the place where it would start.
    home = os.path.normpath(directory) if workdir_in_bundle is None and workdir == "." else root
    outputs = [os.path.relpath(output, home) for output in options.outputs]
    text = _command_text(command, directory)
    file_use = _read_file_use(text, workdir_in_bundle or ".", root, outputs)
    # The copy is nested in directories that are named like the live ones, so that "../name" means the same in both.
    nesting = os.path.realpath(home).strip("/").split("/")[-max(file_use.levels_up, 1) :] if paths else []
    levels_up = min(file_use.levels_up, len(nesting))
    reachable_outputs = [output for output in outputs if output != "." and (paths or not output.startswith("../"))]
    settings = {
        "nest": "/".join(nesting) or "bundle",
        "parents": format_list("/".join([".."] * level) for level in range(1, levels_up + 1)),
        "outputs": format_list(reachable_outputs),
        "output_words": join(outputs),
        "keeps_outputs": "yes" if options.keeps_outputs else "",
        "appended": format_list(file_use.appended),
        "overwritten": format_list(file_use.overwritten),
        "text": text,
        "warning": options.warning,
    }
    steps = _step_functions(command, workdir, bundle, directory)
    if paths:
        settings |= {
            "archive": archive,
            "root": root,
            "home": home,
            "work": paths.work,
            "records": paths.records,
            "made": made_list_path(paths.state, home),
            "kept": os.path.join(directory, KEPT_DIRECTORY, options.name or os.path.basename(paths.work)),
            "kept_list": paths.kept_list,
            "leaves_link": "yes" if options.name else "",
        }
        return _text_for_shared_disk(archive, settings, steps)
    digest = os.path.basename(archive).removesuffix(ARCHIVE_SUFFIX)
    arguments = [digest, os.path.relpath(root, directory), os.path.relpath(home, directory), KEPT_DIRECTORY]
    fetch = _fetch_function(bundle, directory, archive)
    run = f"mulligan_run_elsewhere {join(arguments)}"
    return "\n".join([_compressed_library(), _assignments(settings), fetch, *steps, run])


def salvage(work: str) -> None:
    """Deliver the files of an attempt that was killed before it could, and remove its copy."""
    import subprocess

    text = '. "$0/settings" && mulligan_salvage'
    subprocess.run(["sh", "-c", text, work], cwd="/", stdin=subprocess.DEVNULL, capture_output=True)


def _command_text(command: Command, directory: str) -> str:
    """Return a command as one piece of text, to be searched and not to be run."""
    if isinstance(command, Script):
        return os.path.join(directory, command.path)
    return command if isinstance(command, str) else " ".join(command)


def _text_for_shared_disk(archive: str, settings: Mapping[str, str], steps: Iterable[str]) -> str:
    """Return the whole wrapper for a shared disk. It has its settings as text too, and saves them for `salvage`."""
    library = _save_library(os.path.dirname(archive))
    setup = f". {quote(library)}\n{_assignments(settings)}"
    lines = [f"mulligan_settings={quote(setup)}", 'eval "$mulligan_settings"', *steps, "mulligan_run_on_shared_disk"]
    return "\n".join(lines)


def _assignments(settings: Mapping[str, str]) -> str:
    return "\n".join(f"mulligan_{name}={quote(value)}" for name, value in settings.items())


def _shell_function(name: str, lines: list[str]) -> str:
    return "\n".join([f"mulligan_{name}() {{", *(lines or [":"]), "}"])


def _step_functions(command: Command, workdir: str, bundle: Bundle, directory: str) -> list[str]:
    """Return the shell functions that make the bundle's links, run its `install`, and start the command."""
    links = [f"mulligan_link {quote('./' + link)}" for link in bundle.link]
    install = [f"eval {quote(bundle.install)} >&2 </dev/null"] if bundle.install else []
    start = [_enter_line(workdir, bundle, directory), _start_line(command, bundle, directory)]
    return [_shell_function("links", links), _shell_function("install", install), _shell_function("command", start)]


def _enter_line(workdir: str, bundle: Bundle, directory: str) -> str:
    """Return the line that enters the working directory, which is in the copy unless it is outside the root."""
    workdir_in_bundle = path_in_bundle(workdir, bundle, directory)
    if workdir_in_bundle is None and workdir != ".":
        return f'mulligan_enter "$mulligan_start" {quote(os.path.expanduser(workdir))}'
    return f'mulligan_enter "$MULLIGAN_BUNDLE" {quote(workdir_in_bundle or ".")}'


def _start_line(command: Command, bundle: Bundle, directory: str) -> str:
    """Return the line that replaces the shell with the command. A script is taken from the copy."""
    if isinstance(command, Script):
        script = path_in_bundle(command.path, bundle, directory) or ""
        return f'mulligan_exec_script "$MULLIGAN_BUNDLE"/{join([script, *command.arguments])}'
    if isinstance(command, str):
        return f"mulligan_exec_shell -c -- {quote(command)}"
    return f"exec {join(command)}"


def _fetch_function(bundle: Bundle, directory: str, archive: str) -> str:
    """Return a shell function that prints the archive, which it either holds or reads from the bundle's `store`."""
    location = upload_location(bundle, directory)
    if location is None:
        return f"mulligan_fetch() {{ printf %s '{_archive_as_base64(archive)}' | base64 -d; }}"
    url = f"{location.rstrip('/')}/{os.path.basename(archive)}"
    body = f"eval {quote(bundle.fetch)}" if bundle.fetch else 'mulligan_read_store "$MULLIGAN_BUNDLE_URL"'
    return f"export MULLIGAN_BUNDLE_URL={quote(url)}\nmulligan_fetch() {{ {body}; }}"


@lru_cache(maxsize=8)
def _archive_as_base64(archive: str) -> str:
    try:
        with open(archive, "rb") as file:
            return b64encode(file.read(MAX_INLINE_SIZE)).decode()
    except OSError:
        return ""  # The attempt fails, and says that its bundle is damaged.


def _save_library(folder: str) -> str:
    """Save the library in a folder and return its path. That keeps it out of every attempt's command line."""
    path = os.path.join(folder, _library_name())
    if not os.path.exists(path):
        write_atomically(path, _library() + "\n")
    return path


@cache
def _library_name() -> str:
    """Return a file name that changes with the library, so that an upgrade leaves a live attempt's file alone."""
    return f"wrapper-{short_hash(_library())}.sh"


@cache
def _compressed_library() -> str:
    """Return shell text that defines the library in a third of its size, since a command line is short of room."""
    import gzip

    encoded = b64encode(gzip.compress(_library().encode(), mtime=0)).decode()
    return f'mulligan_library=$(printf %s {encoded} | base64 -d | gzip -d) || exit\neval "$mulligan_library"'


@cache
def _library() -> str:
    """Return all the shell code that a wrapper needs, apart from its settings."""
    leftovers = _read_script("mulligan.backends", "leftovers.sh")  # It is read as data, so that layer is not used.
    scripts = [_read_script(__package__, name) for name in _LIBRARY_SCRIPTS]
    link_follower = quote(_read_script(__package__, "follow_links.sh"))
    return "\n".join([leftovers, *scripts, f"mulligan_link_follower={link_follower}"])


def _read_script(package: str, name: str) -> str:
    """Return a shell file without its indentation and its lines of comment."""
    lines = (line.strip() for line in files(package).joinpath(name).read_text().splitlines())
    return "\n".join(line for line in lines if line and not line.startswith("#"))


def _read_file_use(command: str, workdir: str, root: str, outputs: Iterable[str]) -> _FileUse:
    """Search a command, and the scripts that it names, for the files that it uses. `workdir` is relative to `root`."""
    text = "\n".join([command, *_named_scripts(command, os.path.join(root, workdir))])
    appended = _paths_from_top(("".join(groups) for groups in _APPENDS.findall(text)), workdir)
    overwritten = _paths_from_top(("".join(groups) for groups in _OVERWRITES.findall(text)), workdir)
    climbing = _paths_from_top((word for word in re.findall(_WORD, text) if word.startswith("../")), workdir)
    levels_up = max((path.split("/").count("..") for path in [*climbing, *outputs]), default=0)
    return _FileUse(sorted(appended - overwritten), sorted(overwritten - appended), levels_up)


def _paths_from_top(paths: Iterable[str], workdir: str) -> set[str]:
    """Return paths that are relative to `workdir` as paths from the top of the copy. Absolute ones are dropped."""
    return {os.path.normpath(os.path.join(workdir, path)) for path in paths if not os.path.isabs(path)}


def _named_scripts(command: str, workdir: str) -> Iterator[str]:
    """Yield the text of each small script that a word of the command names."""
    words = list(dict.fromkeys(re.findall(_WORD, command)))
    for word in words[:_MAX_WORDS_TRIED_AS_SCRIPTS]:
        path = os.path.join(workdir, word)
        with suppress(OSError):
            if os.path.isfile(path) and os.path.getsize(path) <= _MAX_SCRIPT_SIZE:
                with open(path, errors="replace") as file:
                    text = file.read()
                if text.startswith("#!") or word.endswith((".sh", ".bash", ".py", ".sbatch")):
                    yield text
