"""Getting a call to its worker and the answer back: as files on a shared disk, or else in a script and in the log.

To load a pickle is to run code. So the files are private, and one that another user could have written is refused.
"""

import base64
import hmac
import io
import json
import os
import pickle
import pkgutil
import stat
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from hashlib import sha256
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import cloudpickle

from mulligan.api.executor import worker
from mulligan.api.executor.pickling import PickledCall
from mulligan.api.executor.sources import installed_project_packages, is_current, project_directories, source_of
from mulligan.api.job_futures import JobOutcome
from mulligan.engine.open_run import Caller, reconcile
from mulligan.engine.operations import supersede
from mulligan.engine.runs import UNNAMED
from mulligan.ledger.layout import remove_tree
from mulligan.ledger.lease import is_driven
from mulligan.ledger.ledger import Ledger
from mulligan.model.errors import InputError, MulliganError, StateError
from mulligan.model.resources import KIB, format_size
from mulligan.private_files import replacing

if TYPE_CHECKING:
    from mulligan.api.executor.worker import Source

_CALLS = "calls"
_VARIABLE = "_MULLIGAN_CALL"
_RUN_VARIABLE = f"import base64, os, zlib; exec(zlib.decompress(base64.b64decode(os.environ.pop('{_VARIABLE}'))))"
_KEY_BYTES = 32
_SIGNATURE_BYTES = 32


class CallStore(ABC):
    """A CallStore keeps each call of one run in a directory of its own."""

    def __init__(self, run_directory: str, python: str, is_named: bool) -> None:
        self._directory = os.path.join(run_directory, _CALLS)
        self._python = python
        self._is_named = is_named
        self._packages = installed_project_packages()
        os.makedirs(self._directory, 0o700, exist_ok=True)
        _require_own(self._directory, os.lstat(self._directory))

    @abstractmethod
    def save(self, call_id: str, call: PickledCall, variables: Mapping[str, str | None]) -> dict[str, Any]:
        """Save a call with the changes to the environment that it inherits, and return the keys of its job."""

    @abstractmethod
    def open_answer(self, call_id: str, outcome: JobOutcome) -> IO[bytes] | None:
        """Open the answer of a job's last attempt, if that left a whole one."""

    def has_answer(self, call_id: str, outcome: JobOutcome) -> bool:
        if os.path.exists(self._answer_path(call_id, outcome) + ".unusable"):
            return False
        with suppress(MulliganError, OSError):
            if answer := self.open_answer(call_id, outcome):
                answer.close()
                return not self.ran_other_code(call_id, outcome)
        return False

    def ran_other_code(self, call_id: str, outcome: JobOutcome) -> bool:
        """Return whether an answer shows that its machine had another version of a module than this one has."""
        return False

    def start_preventer(self, call_id: str) -> Callable[[], bool] | None:
        """Return a function that keeps a call from starting, or returns False if it has, where that can be done."""
        return None

    def forget_start(self, call_id: str) -> None:  # noqa: B027
        """Note that a call has ended, so that it can be cancelled if it is made again."""

    def is_outdated(self, call_id: str, digests: Mapping[str, int]) -> bool:
        """Return whether a call has imported a module, or looked up a variable, that has changed since.

        These are the ones that its code does not spell out. `digests` are those of the variables that are set now.
        """
        imports = (record.split(" ", 1) for record in self._records(call_id, "imports"))
        for digest, path in imports:
            if not os.path.isfile(path) or worker.source_digest(Path(path).read_bytes()) != digest:
                return True
        names = self._records(call_id, "lookups")
        earlier = map(json.loads, self._records(call_id, "environments")) if names else ()
        return any(each.get(name) != digests.get(name) for each in earlier for name in names)

    def record_environment(self, call_id: str, digests: Mapping[str, int]) -> None:
        """Add to the environments that a call has been asked for in. Its answer may come from any of them."""
        records = self._records(call_id, "environments")
        if (record := json.dumps(digests)) not in records:
            self._write(self._path(call_id, "environments"), *(f"{each}\0".encode() for each in [*records, record]))

    def discard_answer(self, call_id: str, outcome: JobOutcome) -> None:
        """Mark the answer of a job's last attempt as of no use."""
        self._write(self._answer_path(call_id, outcome) + ".unusable")

    def discard(self, call_id: str) -> None:  # noqa: B027
        """Delete a call that has ended, if that can be done while the run is driven."""

    def remove_all(self) -> None:
        remove_tree(self._directory)

    def _path(self, *parts: str) -> str:
        return os.path.join(self._directory, *parts)

    def _records(self, call_id: str, name: str) -> set[str]:
        """Return the whole records in one of a call's files, each of which ends with a null."""
        try:
            return set(os.fsdecode(Path(self._path(call_id, name)).read_bytes()).split("\0")[:-1])
        except FileNotFoundError:
            return set()

    def _answer_path(self, call_id: str, outcome: JobOutcome) -> str:
        """Return where an answer is. Each attempt has its own, so that an earlier one's is never taken for it."""
        return self._path(call_id, f"answer.{outcome.last_attempt.number if outcome.last_attempt else 0}")

    def _write(self, path: str, *contents: bytes) -> None:
        """Write a private file in one step, since an attempt that is being adopted may be about to read it."""
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        with replacing(path) as file:
            file.writelines(contents)

    def _request(self, call: PickledCall, **own: object) -> bytes:
        common = {"python": worker.PYTHON, "is_named": self._is_named, "packages": self._packages}
        return pickle.dumps(common | {"argv": call.argv} | own)

    def _sources_for(self, call: PickledCall) -> dict[str, "Source"]:
        """Return the modules to send. Compiled ones cannot be, and another Python may lack cloudpickle."""
        sources = {name: each for name, each in call.sources.items() if each[0] is None or each[3] is not None}
        return sources if self._python == sys.executable else sources | _cloudpickle_sources()


class FileStore(CallStore):
    """A FileStore is for pools that share the controller's disk. Each attempt's answer is a file beside the call."""

    def __init__(self, run_directory: str, python: str, is_named: bool) -> None:
        super().__init__(run_directory, python, is_named)
        self._saved_sources: set[str] = set()
        self._write(self._path("__main__.py"), _worker_source(), b"answer_in_file()\n")

    def save(self, call_id: str, call: PickledCall, variables: Mapping[str, str | None]) -> dict[str, Any]:
        is_own_python = self._python == sys.executable
        path = [os.path.abspath(entry) for entry in sys.path if is_own_python or not worker.is_installed(entry)]
        request = self._request(
            call, path=path, sources=self._save_sources(self._sources_for(call)), variables=variables
        )
        self._write(self._path(call_id, "request"), request, call.content)
        if os.path.isfile(claim := self._path(call_id, worker.CLAIM)):  # An earlier program cancelled it.
            os.unlink(claim)
        return {"run": [self._python, "-u", self._directory, self._path(call_id)]}

    def open_answer(self, call_id: str, outcome: JobOutcome) -> IO[bytes] | None:
        with suppress(FileNotFoundError):
            return _open_own(self._answer_path(call_id, outcome))
        return None

    def start_preventer(self, call_id: str) -> Callable[[], bool]:
        return partial(_create, self._path(call_id, worker.CLAIM))

    def forget_start(self, call_id: str) -> None:
        with suppress(OSError):
            os.rmdir(self._path(call_id, worker.CLAIM))

    def discard(self, call_id: str) -> None:
        remove_tree(self._path(call_id))

    def _save_sources(self, sources: Mapping[str, "Source"]) -> str | None:
        """Save modules once for all the calls that use them, and return the file's name."""
        if not sources:
            return None
        versions = [(name, source[:3]) for name, source in sources.items()]
        name = f"sources.{sha256(ascii(versions).encode()).hexdigest()}"
        if name not in self._saved_sources:
            self._write(self._path(name), pickle.dumps(sources))
            self._saved_sources.add(name)
        return name


class ScriptStore(CallStore):
    """A ScriptStore is for machines without the controller's disk, to which a job's script is sent.

    The answer comes back in the log, encrypted and signed with a key that only the script and this store have. A script
    stays until the run ends, since each load of the run reads it.
    """

    max_script_bytes = 200 * KIB  # The most that a pod takes.

    def save(self, call_id: str, call: PickledCall, variables: Mapping[str, str | None]) -> dict[str, Any]:
        path = self._path(call_id, "call.py")
        if not os.path.exists(path):  # A new key would be an edit, for which the job would run again.
            key = os.urandom(_KEY_BYTES)
            script = self._script(call, key)
            self._write(self._path(call_id, "key"), key)
            self._write(path, script)
        _open_own(path).close()
        return {"script": path}

    def open_answer(self, call_id: str, outcome: JobOutcome) -> IO[bytes] | None:
        if answer := self._unseal(call_id, outcome):
            pickle.load(answer)  # Its imports.
        return answer

    def ran_other_code(self, call_id: str, outcome: JobOutcome) -> bool:
        answer = self._unseal(call_id, outcome)
        return answer is not None and not all(is_current(*imported) for imported in pickle.load(answer))

    def _unseal(self, call_id: str, outcome: JobOutcome) -> IO[bytes] | None:
        mark = worker.ANSWER_MARK.encode()
        with suppress(FileNotFoundError, ValueError), _open_own(self._path(call_id, "key")) as key_file:
            key = key_file.read()
            with open(outcome.log or "", "rb") as log:
                sealed = base64.b64decode(b"".join(line.partition(mark)[2] for line in log))
            signature, body = sealed[:_SIGNATURE_BYTES], sealed[_SIGNATURE_BYTES:]
            if hmac.compare_digest(signature, worker.signature(key, body)):
                packed = worker.apply_keystream(key, body[: worker.NONCE_BYTES], body[worker.NONCE_BYTES :])
                return io.BytesIO(zlib.decompress(packed))
        return None

    def _script(self, call: PickledCall, key: bytes) -> bytes:
        """Return a script that makes the call. If the project does not fit in it, the machine must have the same."""
        sources = self._sources_for(call)
        only_digests = {name: (*each[:3], None) if name in call.sources else each for name, each in sources.items()}
        path = [os.path.relpath(directory) for directory in project_directories()]
        start = os.fsencode(f"#!/usr/bin/env {self._python}\n") + _worker_source()
        for sent in sources, only_digests:
            text = base64.b64encode(zlib.compress(self._request(call, path=path, sources=sent, key=key) + call.content))
            script = start + b"answer_in_log('%s')\n" % text
            if len(script) <= self.max_script_bytes:
                return script
        raise InputError(
            f"This call packs to {format_size(len(script))}, and only {format_size(self.max_script_bytes)} can be "
            "sent without a shared disk. Put its data on a volume or in a bucket, and pass the path."
        )


class VariableStore(ScriptStore):
    """A VariableStore sends the script in a variable, since a bundled job would look for its script in the bundle."""

    max_script_bytes = 120 * KIB  # A variable holds 128K.

    def save(self, call_id: str, call: PickledCall, variables: Mapping[str, str | None]) -> dict[str, Any]:
        script = Path(super().save(call_id, call, variables)["script"]).read_bytes()
        text = base64.b64encode(zlib.compress(script)).decode()
        return {"run": [self._python, "-c", _RUN_VARIABLE], "env": {_VARIABLE: text}}


def remove_abandoned_calls(state_directory: str) -> None:
    """End the runs of unnamed Executors whose programs were killed, and delete their pickles, once nothing is live."""
    with Ledger(state_directory) as ledger:
        for run in ledger.unsettled_runs("python "):
            store = ledger.store_of(run)
            directory = os.path.join(store.layout.directory, _CALLS)
            if run.identity.endswith(UNNAMED) and os.path.isdir(directory) and not is_driven(store, run):
                with suppress(MulliganError, OSError):
                    if store.live_attempts():
                        reconcile(store, Caller())
                    with store.transaction():
                        supersede(store)  # This raises if an attempt is still live.
                    remove_tree(directory)


def _create(path: str) -> bool:
    """Make an empty file, or return False if it cannot be made, as when its name is taken."""
    try:
        Path(path).touch(0o600, exist_ok=False)
    except OSError:
        return False
    return True


def _open_own(path: str) -> IO[bytes]:
    """Open a file that only this user can have written."""
    file = open(path, "rb", opener=worker.open_privately)  # noqa: SIM115
    try:
        _require_own(path, os.fstat(file.fileno()))
    except StateError:
        file.close()
        raise
    return file


def _require_own(path: str, status: os.stat_result) -> None:
    if status.st_uid not in (os.geteuid(), 0) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise StateError(
            f"{path} belongs to another user, or others can write to it, so no pickle is loaded from it. "
            "Give the Executor a `state` directory of your own."
        )


@cache
def _worker_source() -> bytes:
    return files(__package__).joinpath("worker.py").read_bytes()


@cache
def _cloudpickle_sources() -> dict[str, "Source"]:
    names = ["cloudpickle", *(each.name for each in pkgutil.iter_modules(cloudpickle.__path__, "cloudpickle."))]
    return {spec.name: source_of(spec) for spec in map(find_spec, names) if spec}
