"""`mulligan.Job`: a base class for a launcher's jobs, with retries, hooks and a snapshot of the code."""

import inspect
import logging
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from math import inf
from typing import Any, ClassVar, Literal, Self, cast

from mulligan.api.attempts import Attempt, AttemptLoop, Retrier
from mulligan.api.exceptions import is_interruption, masked_traceback
from mulligan.api.job_flags import Configurable
from mulligan.api.local_command import SavedStdin, run_command
from mulligan.api.settings import merge_policy, read_settings
from mulligan.api.types import Policy
from mulligan.bundles.paths import MAX_INLINE_SIZE
from mulligan.bundles.store import BundleStore
from mulligan.bundles.wrapper import salvage, wrap_command
from mulligan.ledger.directory import choose_state_directory, make_state_directory
from mulligan.model.commands import strict_shell
from mulligan.model.errors import InputError
from mulligan.model.evidence import LOG_END_BYTES
from mulligan.model.exit_statuses import SIGNAL_EXIT_BASE
from mulligan.model.jobs import Bundle
from mulligan.model.resources import format_size
from mulligan.model.text import mask
from mulligan.spec.files import Folder
from mulligan.spec.job_keys import read_command
from mulligan.spec.nodes import node_of
from mulligan.spec.transfers import read_bundle

_TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGHUP)

_log = logging.getLogger("mulligan")


class Job(Configurable):
    """A Job is a command that a launcher retries. Override `execute`, `cleanup` or `on_give_up`, and then call `run`.

    Each annotated attribute, a subclass's too, is a keyword and a flag. One without a value is required.
    """

    # Users subclass this, so its private names start with two underscores or `_mulligan`, and cannot clash with theirs.

    name: str
    command: str | Sequence[str]
    tries: int | Literal["unlimited"] | None = None
    interval: str | timedelta | None = None
    factor: float = 1
    max_interval: str | timedelta | None = None
    bundle: bool | str | os.PathLike[str] | Mapping[str, Any] | None = None
    policy: Policy | None = None

    __attempt = cast("Attempt | None", None)  # An annotation would make it a keyword.

    _mulligan_help: ClassVar[Mapping[str, str]] = {
        "name": "What to call it in messages",
        "command": "The shell command to run",
        "tries": 'The most attempts, or "unlimited", in place of each cause\'s own budget',
        "interval": "The wait before a retry, like 30s, in place of each cause's own",
        "factor": "Each wait is this many times the last",
        "max_interval": "The longest wait, like 10m",
        "bundle": 'The directory to snapshot and run in, or "false"',
    }

    def execute(self) -> Any:
        """Make one attempt. Unless overridden, this runs the command on this machine, in the bundle if there is one."""
        script = self.__shell_script(is_local=True)
        env = os.environ | {
            "MULLIGAN_JOB": str(self.name),
            "MULLIGAN_ATTEMPT": str(self.attempt.number),
            "MULLIGAN_LAST_CAUSE": str(self.attempt.last_cause or ""),
        }
        shell = strict_shell(shutil.which("bash"))
        self.__retrier.restore_inputs = SavedStdin().restore
        try:
            status, output = run_command([*shell, "-c", "--", script], env, LOG_END_BYTES)
        finally:
            if self.__snapshot:
                self.__snapshot.deliver_stranded_files()
        if status != 0:
            raise subprocess.CalledProcessError(status, _mask_command(self.__command, env), output)

    def cleanup(self) -> None:
        """Clean up after each attempt that failed or was interrupted. A failure of this hook is only logged."""

    def on_give_up(self, error: Exception, /) -> None:
        """Act once, after the last `cleanup` and before `error` is raised. A failure of this hook is only logged."""

    def run(self) -> Any:
        """Snapshot the bundle, then call `execute` until it succeeds or the policy gives up. Return its result."""
        self._mulligan_validate()  # The fields may have been changed since the job was made.
        self.__snapshot = _JobSnapshot(self.__bundle) if self.__bundle else None
        self.__retrier = Retrier(self.name, self.__settings)
        with _TerminationGuard() as guard, closing(AttemptLoop(self.__retrier)) as attempts:
            return self.__execute_with_retries(attempts, guard)

    @property
    def attempt(self) -> Attempt:
        """The current attempt, for use in `execute` and the hooks."""
        self.__require_started()
        return cast("Attempt", self.__attempt)

    @property
    def script(self) -> str:
        """Shell text for another machine, which unpacks the bundle, if there is one, and runs the command."""
        return self.__shell_script(is_local=False)

    def _mulligan_validate(self) -> None:
        """Check every field, and keep the command, the retry settings and the bundle in their parsed forms."""
        super()._mulligan_validate()
        if any(map(inspect.iscoroutinefunction, (self.execute, self.cleanup, self.on_give_up))):
            raise InputError("A Job's methods cannot be async. Call asyncio.run() in them, or use @mulligan.retry.")
        if not isinstance(self.policy, Mapping | None):
            raise InputError('"policy" must be a mapping, such as {"transient": 3}. For a count, give "tries".')
        self.__command = read_command(node_of(self.command, "command"))
        self.__settings = read_settings(merge_policy(self.policy, _tries_as_policy(self) | _intervals_as_policy(self)))
        has_bundle = self.bundle not in (None, "")
        self.__bundle = read_bundle(node_of(self.bundle, "bundle"), Folder(os.getcwd())) if has_bundle else None

    def __execute_with_retries(self, attempts: AttemptLoop, guard: "_TerminationGuard") -> Any:
        """Call `execute` for each attempt, and the hooks after each failure. No signal cuts a hook short."""
        already_handling = sys.exception()
        for attempt in attempts:
            self.__attempt = attempt
            try:
                with attempt:
                    return self.execute()
            except BaseException as error:  # There will be no retry.
                with guard.deferring_signals():
                    self.__call_hook("cleanup")
                    if not is_interruption(error, already_handling):
                        self.__call_hook("on_give_up", error)
                raise
            with guard.deferring_signals():
                self.__call_hook("cleanup")
            if guard.has_received_signal:
                raise _Terminated
        raise AssertionError("the last attempt returns or raises")

    def __call_hook(self, name: str, *arguments: object) -> None:
        try:
            getattr(self, name)(*arguments)
        except Exception as error:
            _log.error("%s: its %s failed\n%s", self.name, name, masked_traceback(error))

    def __require_started(self) -> None:
        if self.__attempt is None:
            raise InputError('"attempt" and "script" exist only once the job has started. Call run(), not execute().')

    def __shell_script(self, is_local: bool) -> str:
        """Return the shell text that runs the command, on this machine or on another."""
        self.__require_started()
        command = self.__command
        if self.__snapshot:
            return self.__snapshot.local_script(command) if is_local else self.__snapshot.remote_script(command)
        return command if isinstance(command, str) else f"exec {shlex.join(command)}"


def _tries_as_policy(job: Job) -> dict[str, object]:
    """Translate `tries` into a policy's keys. Without `max_attempts`, a policy's budgets could add up to more."""
    if job.tries is None:
        return {}
    tries = node_of(job.tries, "tries").count(1)
    return {"retries": tries - 1, "max_attempts": tries}


def _intervals_as_policy(job: Job) -> dict[str, object]:
    """Translate `interval`, `factor` and `max_interval` into a policy's `backoff`."""
    factor = node_of(job.factor, "factor").number(1)
    interval = 0 if job.interval is None else node_of(job.interval, "interval").duration()
    max_interval = inf if job.max_interval is None else node_of(job.max_interval, "max_interval").duration()
    if interval > max_interval:
        raise InputError('"interval" is longer than "max_interval". Swap them, or raise "max_interval".')
    if factor > 1:
        return {"backoff": {"initial": job.interval, "factor": factor, "max": job.max_interval}}
    return {} if job.interval is None else {"backoff": job.interval}


def _mask_command(command: str | tuple[str, ...], env: Mapping[str, str]) -> str | tuple[str, ...]:
    return mask(command, env) if isinstance(command, str) else tuple(mask(word, env) for word in command)


class _JobSnapshot:
    """A _JobSnapshot is a Job's bundle, packed once. Each attempt runs in a copy, whose files are then delivered."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._directory = os.getcwd()
        state_directory = choose_state_directory()
        make_state_directory(state_directory)
        bundle_store = BundleStore(state_directory, state_directory)
        [self._archive] = bundle_store.pack([bundle], self._directory).values()
        job_id = int.from_bytes(os.urandom(4))  # There is no ledger to number the job.
        self._local_copy = bundle_store.standalone_paths(bundle, self._archive, job_id)

    def local_script(self, command: str | tuple[str, ...]) -> str:
        """Return shell text that runs the command in a copy of the bundle on this machine."""
        script = wrap_command(command, ".", self._bundle, self._directory, self._archive, self._local_copy)
        return f"cd {shlex.quote(self._directory)}\n{script}"

    def remote_script(self, command: str | tuple[str, ...]) -> str:
        """Return shell text for another machine. It holds the archive itself, or fetches it from the bundle's store."""
        if not self._bundle.store:
            size = os.path.getsize(self._archive)
            if size > MAX_INLINE_SIZE:
                limit = format_size(MAX_INLINE_SIZE)
                raise InputError(
                    f'The bundle packs to {format_size(size)}, and a script holds {limit}. Give it a "store".'
                )
        return wrap_command(command, ".", self._bundle, self._directory, self._archive, None)

    def deliver_stranded_files(self) -> None:
        """Deliver the files of a local attempt that was killed before it could do so itself."""
        if os.path.exists(f"{self._local_copy.work}/settings"):
            salvage(self._local_copy.work)


class _Terminated(KeyboardInterrupt):
    """The program was told to end. This is a KeyboardInterrupt, so that what makes way for Ctrl-C does so for it."""


class _TerminationGuard:
    """A _TerminationGuard lets a Job clean up before SIGTERM or SIGHUP ends the program.

    Within its block, these signals raise `_Terminated`. On leaving the block, the program dies of the signal after all.
    Only the main thread can handle signals, and a signal that the program handles or ignores is left to the program.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._guarded_signals: list[int] = []
        self._received_signal: int | None = None
        self._is_deferring = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for signal_number in _TERMINATION_SIGNALS:
                if signal.getsignal(signal_number) is signal.SIG_DFL:
                    self._guarded_signals.append(signal_number)
                    signal.signal(signal_number, self._handle_signal)
        return self

    def __exit__(self, *_: object) -> None:
        """Put the default handlers back, and die of any signal that was received."""
        self._is_deferring = True
        for signal_number in self._guarded_signals:
            if signal.getsignal(signal_number) == self._handle_signal:
                signal.signal(signal_number, signal.SIG_DFL)
        if self._received_signal:
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            _die_of_signal(self._received_signal)
            # A container's first process cannot signal itself, and so gets here.
            raise SystemExit(SIGNAL_EXIT_BASE + self._received_signal)

    @property
    def has_received_signal(self) -> bool:
        return self._received_signal is not None

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Let the block finish: a signal that arrives meanwhile is recorded, and raises nothing."""
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False

    def _handle_signal(self, signal_number: int, _frame: object) -> None:
        if os.getpid() != self._pid:  # A forked worker has inherited the handler, but not the job.
            _die_of_signal(signal_number)
        elif self._received_signal is None:  # A second signal must not interrupt the cleaning up.
            self._received_signal = signal_number
            if not self._is_deferring:
                raise _Terminated


def _die_of_signal(signal_number: int) -> None:
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
