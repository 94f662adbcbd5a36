"""Calling a run's `notify` when an unattended command cannot drive it, above all because its jobs file is broken.

There is then no plan to name the hook, so each controller keeps a copy of it, and this runs that copy directly.
It does so once for each error, until a command gets through again.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import msgspec
from msgspec import Struct

from mulligan.engine.secrets import safe_text
from mulligan.ledger.records import source_of
from mulligan.ledger.run_store import RunStore
from mulligan.model.commands import strict_shell
from mulligan.model.errors import InputError, StateError
from mulligan.model.text import mask
from mulligan.private_files import replace_file

_HOOK_FILE = "notify.json"
_LOG_FILE = "refused.log"


class SavedNotify(Struct, frozen=True):
    """A run's `notify`, as its last controller would have launched it."""

    command: str | tuple[str, ...]
    env: dict[str, str]
    time: float


def save_notify(store: RunStore, notify: SavedNotify | None) -> None:
    """Keep a run's `notify` in a file that only its owner can read, or delete that if the run has none now."""
    path = _path(store, _HOOK_FILE)
    if notify is None:
        _remove(path)
        return
    contents = json.dumps(msgspec.to_builtins(notify)).encode()  # The standard encoder takes text that is not UTF-8.
    if _read(path) != contents:
        with suppress(OSError):  # A full disk is reported where it stops something that matters more.
            replace_file(path, contents)


@contextmanager
def notifying_of_refusal(
    command: str, open_run: Callable[[], AbstractContextManager[RunStore | None]], say: Callable[[str], None]
) -> Iterator[None]:
    """Tell a run's `notify` if the block raises InputError. If the block succeeds, the next error is news again.

    The run is opened only afterwards, since the block may begin it. Trouble in that hides neither outcome.
    Each `command` remembers its own error, since one line of a crontab may keep failing while another gets through.
    """
    sent_file = f"refused.{command}.json"
    try:
        yield
    except InputError as error:
        with suppress(StateError), open_run() as store:
            if store:
                _notify_once(store, error, _path(store, sent_file), say)
        raise
    with suppress(StateError), open_run() as store:
        if store:
            _remove(_path(store, sent_file))


def _notify_once(store: RunStore, error: InputError, sent_path: str, say: Callable[[str], None]) -> None:
    from subprocess import SubprocessError

    run = store.run()
    saved = _read(_path(store, _HOOK_FILE))
    reason = "\n".join(safe_text(mask(line, run.source.params)) for line in str(error).splitlines())
    text = f"{store.name} cannot be run. {reason}"
    event = {"event": "refused", "run": store.name, "state": run.state, "error": reason, "text": text}
    message = f"{json.dumps(event)}\n".encode()
    if saved is None or _read(sent_path) == message:
        return
    try:
        _call(store, msgspec.convert(json.loads(saved), SavedNotify), message)
    except (OSError, ValueError, SubprocessError):
        say(f"The notify command failed. See {_path(store, _LOG_FILE)}")
    with suppress(OSError):
        replace_file(sent_path, message)


def _call(store: RunStore, notify: SavedNotify, message: bytes) -> None:
    """Run the hook as the local backend would, and raise if it fails or runs out of time."""
    import shutil  # Every run loads this module, and few come here.
    import subprocess

    command = notify.command
    with open(_path(store, _LOG_FILE), "wb") as log:
        subprocess.run(
            [*strict_shell(shutil.which("bash")), "-c", "--", command] if isinstance(command, str) else command,
            input=message,
            stdout=log,
            stderr=log,
            cwd=source_of(store.run(), store.state_directory).directory,
            env=os.environ | notify.env,
            timeout=notify.time,
            check=True,
        )


def _path(store: RunStore, name: str) -> str:
    return os.path.join(store.layout.directory, name)


def _read(path: str) -> bytes | None:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        return file.read()
    return None


def _remove(path: str) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):
        os.unlink(path)
