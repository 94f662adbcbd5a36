"""Running one pickled call, as an attempt's command.

This file's text is sent to the node, with a call of `answer_in_file` or `answer_in_log` after it. So it needs only the
standard library, it imports little, and an older Python can read enough of it to say that it is too old.

A request is a pickled mapping, then the call, then the list of the classes that were pickled by value. An answer is the
pickled text of a traceback, which is empty after a success, and then the value or the exception. A named Executor reads
answers that an earlier release wrote, so that form is permanent. In a log, a pickled list of `Import`s comes first.
"""

from __future__ import annotations

import copyreg
import io
import os
import pickle
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence
    from types import CodeType
    from typing import IO, Any

    # A module's file, its package's directories, its SHA-256, and its source unless that was too large to send.
    Source = tuple[str | None, list[str] | None, str, bytes | None]
    Import = tuple[str, str, str]  # The name, the path and the SHA-256 of a module that was not sent with the call.

PYTHON = f"{sys.implementation.name} {sys.version_info[0]}.{sys.version_info[1]}"
CAUSE_MARK = "[cause: {}]"  # It ends a line of the log, which one of the Executor's rules then matches.
ANSWER_MARK = "mulligan answer: "
MAX_ANSWER_IN_LOG = 4 << 20  # As text, this is well within what a kubelet keeps of a log.
NONCE_BYTES = 16
CLAIM = "claim"  # A worker makes a directory of this name, and a cancel makes a file. Whichever is first wins.

_LINE_LENGTH = 4000  # A runtime splits longer lines, and another process's output could come between the parts.
_EXCEPTION_FIELDS = ("args", "errno", "strerror", "filename", "filename2", "name", "path")  # `vars` lacks them.
_PICKLING_ERRORS = (pickle.PicklingError, AttributeError, TypeError)


class CallError(Exception):
    """The call cannot be made here, or its value cannot be sent back. No retry would help."""


def answer_in_file() -> None:
    """Run the call in the directory that the argument names, and write the answer there under the attempt's number."""
    directory = sys.argv.pop()
    answer_path = f"{directory}/answer.{os.environ['MULLIGAN_ATTEMPT']}"

    def send(write: Callable[[IO[bytes]], None]) -> None:
        with open(f"{answer_path}.new", "wb", opener=open_privately) as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, answer_path)

    def append(name: str, text: str) -> None:
        with open(f"{directory}/{name}", "ab", opener=open_privately) as file:
            file.write(os.fsencode(f"{text}\0"))

    def record(imported: Import) -> None:
        _, path, digest = imported
        append("imports", f"{digest} {path}")

    try:
        os.makedirs(f"{directory}/{CLAIM}", 0o700, exist_ok=True)
    except FileExistsError:
        raise SystemExit(f"The call was cancelled before it started. {CAUSE_MARK.format('cancelled')}") from None
    with open(f"{directory}/request", "rb") as stream:
        request = pickle.load(stream)
        if request["sources"]:
            with open(f"{directory}/../{request['sources']}", "rb") as sources:
                request["sources"] = pickle.load(sources)
        change_environment(request["variables"])
        if request["is_named"]:
            _record_imports(request, record)
            _record_lookups(lambda name: append("lookups", name))
        _answer(request, stream, send)


def answer_in_log(text: str) -> None:
    """Run the call that is encoded in the text, and print the answer, sealed with the request's key."""
    import base64
    import zlib

    stream = io.BytesIO(zlib.decompress(base64.b64decode(text)))
    request = pickle.load(stream)
    imports: list[Import] = []
    start_directory = os.getcwd()

    def send(write: Callable[[IO[bytes]], None]) -> None:
        buffer = io.BytesIO()
        pickle.dump([(name, os.path.relpath(path, start_directory), digest) for name, path, digest in imports], buffer)
        write(buffer)
        packed = zlib.compress(buffer.getvalue())
        if len(packed) > MAX_ANSWER_IN_LOG:
            raise ValueError(
                f"it packs to over {MAX_ANSWER_IN_LOG >> 20}M, which is all that can come back without a shared disk. "
                "Save it to a volume or a bucket, and return its path"
            )
        nonce = os.urandom(NONCE_BYTES)
        body = nonce + apply_keystream(request["key"], nonce, packed)
        sealed = base64.b64encode(signature(request["key"], body) + body).decode()
        sys.stdout.flush()
        os.write(2, b"\n")
        for start in range(0, len(sealed), _LINE_LENGTH):
            os.write(2, f"{ANSWER_MARK}{sealed[start : start + _LINE_LENGTH]}\n".encode())

    if request["is_named"]:
        _record_imports(request, imports.append)
    _answer(request, stream, send)


def change_environment(variables: dict[str, str | None]) -> None:
    """Set these variables, and unset those that are None."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def open_privately(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def apply_keystream(key: bytes, nonce: bytes, data: bytes) -> bytes:
    """Encrypt or decrypt with SHAKE-256, since a cluster's logs are often collected where many can read them."""
    from hashlib import shake_256

    stream = shake_256(key + nonce).digest(len(data))
    return (int.from_bytes(data, "big") ^ int.from_bytes(stream, "big")).to_bytes(len(data), "big")


def signature(key: bytes, data: bytes) -> bytes:
    """Return the HMAC that shows an answer to be whole, and not just some text that the function printed."""
    import hmac

    return hmac.digest(key, data, "sha256")


def source_digest(source: bytes) -> str:
    from hashlib import sha256

    return sha256(source).hexdigest()


def _answer(request: dict[str, Any], stream: IO[bytes], send: Callable[[Callable[[IO[bytes]], None]], None]) -> None:
    """Make the call and send its answer. After a failure, print the traceback for the diagnosis, and exit 1."""
    classes: list[type] = []
    try:
        function, args, kwargs = _load_call(request, stream, classes)
        value = function(*args, **kwargs)
        del function, args, kwargs
        try:
            send(lambda file: _write_answer(file, "", value, classes))
        except (*_PICKLING_ERRORS, ValueError, RuntimeError) as error:
            raise CallError(f"The call's value cannot be sent back: {error}.") from error
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        from contextlib import suppress
        from traceback import format_exception

        trace = "".join(format_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next))
        for raised in None if isinstance(error, CallError) else error, None:
            with suppress(Exception):
                send(lambda file: _write_answer(file, trace, raised, classes))  # noqa: B023
                break
        sys.stdout.flush()
        print(trace + cause_line(error, trace), end="", file=sys.__stderr__, flush=True)
        raise SystemExit(1) from None


def _load_call(request: dict[str, Any], stream: IO[bytes], classes: list[type]) -> Any:
    """Make the caller's modules importable, and return the function with its arguments. Fill in `classes`."""
    if request["python"] != PYTHON:
        raise CallError(
            f"The call was pickled by {request['python']}, but {sys.executable} on this node is {PYTHON}. "
            "Choose an `image` or a `python` of the same version."
        )
    sys.argv = request["argv"] or sys.argv
    sys.path[:] = dict.fromkeys([*map(os.path.abspath, request["path"]), *sys.path[1:]])
    sys.meta_path.insert(0, _SourceFinder(request["sources"] or {}))
    unpickler = pickle.Unpickler(stream)
    try:
        call = unpickler.load()
    except (ModuleNotFoundError, AttributeError) as error:
        raise CallError(
            f"The call cannot be loaded by {sys.executable} on this node: {error}. Install what it needs there."
        ) from error
    classes += unpickler.load()
    return call


def cause_line(error: BaseException, trace: str) -> str:
    """Return a line that gives the cause, if the exception shows more than its traceback does, as by its class."""
    if isinstance(error, CallError):
        return f"{error} {CAUSE_MARK.format('config')}\n"
    try:
        from mulligan import diagnose
    except Exception:  # The node need not have it. The traceback is diagnosed in any case.
        return ""
    diagnosis = diagnose(error)
    if diagnosis.cause in (diagnose(trace).cause, "unknown"):
        return ""
    return f"{diagnosis.evidence} {CAUSE_MARK.format(diagnosis.cause)}\n"


def _write_answer(file: IO[bytes], trace: str, value: object, classes: list[type]) -> None:
    """Pickle an answer. cloudpickle is slow to import, so it is used only for what needs it."""
    pickle.dump(trace, file)
    start = file.tell()
    try:
        _pickler(pickle.Pickler, file, classes).dump(value)
    except _PICKLING_ERRORS:
        import cloudpickle

        file.seek(start)
        file.truncate()
        _pickler(cloudpickle.Pickler, file, classes).dump(value)


def _pickler(base: Any, file: IO[bytes], classes: list[type]) -> Any:
    """Return a pickler that gives the caller its own classes back by their positions, and not copies of them."""
    positions = {id(cls): position for position, cls in enumerate(classes)}

    class AnswerPickler(base):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            # An exception's own `__init__` seldom takes its `args`, though pickle would call it with those.
            has_own_init = isinstance(obj, BaseException) and hasattr(type(obj).__init__, "__code__")
            if has_own_init and not hasattr(type(obj).__reduce__, "__code__"):
                built_in = next(cls for cls in type(obj).__mro__ if cls.__module__ == "builtins")
                fields = {name: getattr(obj, name) for name in _EXCEPTION_FIELDS if hasattr(built_in, name)}
                state = {name: value for name, value in fields.items() if value is not None}
                return vars(copyreg)["__newobj__"], (type(obj), *obj.args), {**state, **vars(obj)}
            return super().reducer_override(obj) if hasattr(base, "reducer_override") else NotImplemented

        if classes:

            def persistent_id(self, obj: object) -> int | None:
                return positions.get(id(obj))

    return AnswerPickler(file, pickle.HIGHEST_PROTOCOL)


class _SourceFinder:
    """A _SourceFinder imports the project's modules as they were when the call was submitted."""

    def __init__(self, sources: dict[str, Source]) -> None:
        self._sources = sources

    def find_spec(self, name: str, path: Sequence[str] | None, _target: object = None) -> ModuleSpec | None:
        if name not in self._sources:
            return None
        file, directories, digest, source = self._sources[name]
        found = None if file and os.path.exists(file) else PathFinder.find_spec(name, path)
        if file is None:
            return found or ModuleSpec(name, None, is_package=True)
        if found and found.origin:  # An image has its own copy, and the module's data files are beside that.
            file, directories = found.origin, found.submodule_search_locations
        if source is None:
            source = SourceFileLoader(name, file).get_data(file) if os.path.exists(file) else b""
            if source_digest(source) != digest:
                raise CallError(
                    f'The project is too large to be sent with the call, and this node lacks its present "{name}". '
                    "Build the image again, or give the Executor a `bundle`."
                )
        loader = _SourceLoader(name, file, source)
        return spec_from_file_location(name, file, loader=loader, submodule_search_locations=directories)


class _SourceLoader(SourceFileLoader):
    """A _SourceLoader runs a given source under the name of a file, whatever that file or its bytecode holds now."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_data(self, path: str) -> bytes:
        return self._source if path == self.path else super().get_data(path)

    def get_code(self, fullname: str | None = None) -> CodeType:
        return self.source_to_code(self._source, self.path)


def _record_imports(request: dict[str, Any], record: Callable[[Import], None]) -> None:
    """Record each module of the project that is loaded and was not sent, as by `importlib.import_module`.

    Reading the code could not foresee those, and the answer is reused only while they stay as they are.
    """
    get_usual_code = SourceFileLoader.get_code
    own_directories = tuple(os.path.join(os.path.abspath(entry), "") for entry in ("", *request["path"]))
    temporary = os.path.join(os.environ.get("TMPDIR") or "/tmp", "")

    def is_in_project(package: str, path: str) -> bool:
        if is_installed(path):
            return package in request["packages"]
        is_generated = path.startswith(temporary) and not path.startswith(own_directories)  # As torch's are.
        return not is_generated and package not in ("mulligan", "cloudpickle")

    def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        path = os.path.abspath(loader.path)
        if not is_in_project(fullname.partition(".")[0], path):
            return get_usual_code(loader, fullname)
        source = loader.get_data(path)
        record((fullname, path, source_digest(source)))
        return loader.source_to_code(source, loader.path)

    SourceFileLoader.get_code = get_code  # type: ignore[assignment, method-assign]


def _record_lookups(record: Callable[[str], None]) -> None:
    """Record each variable that any Python code looks up, whether or not it is set.

    To copy the environment is to look up every variable in order, and that says nothing of which are used.
    """
    recorded: set[str] = set()
    being_copied: list[str] = []  # In reverse.

    class Environment(type(os.environ)):  # type: ignore[misc]
        def __iter__(self) -> Iterator[str]:
            names = list(super().__iter__())
            being_copied[:] = reversed(names)
            return iter(names)

        def __getitem__(self, name: str) -> Any:
            if being_copied[-1:] == [name]:
                del being_copied[-1:]
            elif name not in recorded:
                recorded.add(name)
                record(name)
            return super().__getitem__(name)

    os.environ.__class__ = Environment


def is_installed(path: str) -> bool:
    """Return whether a file or a directory is part of Python, or of where packages are installed."""
    library = os.path.dirname(os.__file__)
    return f"{path}/".startswith(f"{library}/") or not {"site-packages", "dist-packages"}.isdisjoint(path.split("/"))
