"""An Executor's calls as jobs: what each is called, when an earlier one is reused, and what is left when they end."""

import json
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from hashlib import sha256
from itertools import count
from typing import Any

from mulligan.api.background_run import BackgroundRun
from mulligan.api.executor import answers
from mulligan.api.executor.pickling import as_label, name_of, pickle_call
from mulligan.api.executor.stores import CallStore, FileStore, ScriptStore, VariableStore, remove_abandoned_calls
from mulligan.api.job_futures import JobOutcome
from mulligan.api.types import JobResult
from mulligan.backends.registry import shares_a_disk
from mulligan.engine.variables import InheritedVariables
from mulligan.model.states import JobState
from mulligan.spec.nodes import as_written

_ID_LENGTH = 16
_PATIENCE = 3.0  # The same program asks for all its live calls before any new one, so this need not be long.


class Calls:
    """Calls holds the run and the files of one Executor. It outlives an Executor that is dropped with calls to make."""

    def __init__(
        self,
        settings: Mapping[str, Any],
        name: str | None,
        max_workers: int | None,
        python: str,
        state: str | os.PathLike[str] | None,
    ) -> None:
        self._is_named = name is not None
        self._has_own_workdir = "workdir" in settings["defaults"]
        self._opened_at = time.time()
        self._newest_result = 0.0  # When the latest attempt was launched whose files a later command may read.
        self._lock = threading.Lock()
        self._counts = Counter[str]()  # The calls so far: of each identity, or without a name, of each function.
        self.is_finishing = False

        self.run = BackgroundRun(
            settings,
            name=name,
            label="executor",
            state=state,
            slots=max_workers,
            max_running=max_workers,
            patience=_PATIENCE,
        )
        try:
            self._store = self._open_store(python)
            self._variables = InheritedVariables(self.run.usual_spec())
        except BaseException:
            self.run.detach()
            raise
        self.run.ended.add_done_callback(self._clean_up)

    def submit(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Future[Any]:
        """Save a call and ask for its job. One that has succeeded before runs again only if its value is gone."""
        if not callable(function):
            raise TypeError(f"{type(function).__name__!r} object is not callable. For a command, use submit_command.")
        call = pickle_call(function, args, kwargs, needs_identity=self._is_named)
        label = name_of(function)
        keys = self._workdir_keys()
        if not self._is_named:
            keys["sources"] = None  # Its pickle is deleted when it ends, so it must never be found stale.
        number = self._number(label, call.identity, keys | self._variables.digests(call.variables))
        if self._is_named:
            number = self._current_version(label, number)
        call_id = f"{label}.{number}"
        return self.run.submit(
            f"{label}/{number}",
            keys | self._store.save(call_id, call, self._variables.changes()),
            self.run.open_group(label),
            again=lambda outcome: not self._store.has_answer(call_id, outcome),
            conclude=partial(self._conclude_call, call_id, call.classes),
            prevent_start=self._store.start_preventer(call_id),
        )

    def submit_command(
        self, program: str, command: str | Sequence[str], own_keys: Mapping[str, Any]
    ) -> Future[JobResult]:
        """Ask for a command's job. As in make, it runs again if a result that came before it is newer than it."""
        label = as_label(program)
        keys = as_written({**self._workdir_keys(), **own_keys, "run": command}, label)
        what_runs = {name: keys.get(name) for name in ("run", "env", "workdir", "inputs", "outputs", "image")}
        newest_result = self._newest_result
        return self.run.submit(
            f"{label}/{self._number(label, os.path.expandvars(json.dumps(command)), what_runs)}",
            keys,
            self.run.open_group(label),
            again=lambda outcome: bool(outcome.last_attempt and outcome.last_attempt.created < newest_result),
            conclude=partial(self._conclude_command, command),
        )

    def finish(self, error_type: type[BaseException] | None = None, wait: bool = True) -> None:
        """Take no more calls, and wait for the others. `error_type` is that of an exception on its way up.

        After Ctrl-C, a named run's attempts on a cluster run on for the next program. An unnamed one's are cancelled.
        """
        self.is_finishing = True
        stop = self.run.detach if self._is_named else partial(self.run.close, cancel=True)
        if error_type and issubclass(error_type, KeyboardInterrupt):
            stop()
            return
        try:
            self.run.close(wait=wait, is_complete=error_type is None)
        except KeyboardInterrupt:
            stop()
            raise

    def _open_store(self, python: str) -> CallStore:
        spec = self.run.usual_spec()
        has_disk = all(shares_a_disk(step.pool.backend) for step in spec.ladder)
        usual_python = sys.executable if has_disk and not spec.image else "python3"
        remove_abandoned_calls(self.run.state_directory)
        travelling_store = VariableStore if spec.bundle else ScriptStore
        return (FileStore if has_disk else travelling_store)(self.run.directory, python or usual_python, self._is_named)

    def _workdir_keys(self) -> dict[str, Any]:
        """Return the keys that start a job in the current directory, if the program has changed that."""
        here = os.getcwd()
        is_usual = self._has_own_workdir or here == self.run.plan.directory or isinstance(self._store, ScriptStore)
        return {} if is_usual else {"workdir": here}

    def _number(self, label: str, identity: str, keys: Mapping[str, Any]) -> str:
        """Return what tells a call from its siblings. In a named run, its identity and place among equals do."""
        digest = sha256(json.dumps([identity, keys], sort_keys=True).encode()).hexdigest()[:_ID_LENGTH]
        counted = digest if self._is_named else label
        with self._lock:
            self._counts[counted] += 1
            place = self._counts[counted]
        if not self._is_named:
            return str(place)
        return digest if place == 1 else f"{digest}-{place}"

    def _current_version(self, label: str, number: str) -> str:
        """Return a call's number, passing over each outdated version, so that not even its attempt is adopted."""
        digests = self._variables.digests([name for name, value in os.environ.copy().items() if value])
        versions = (f"{number}.{version}" if version else number for version in count())
        current = next(each for each in versions if not self._store.is_outdated(f"{label}.{each}", digests))
        self._store.record_environment(f"{label}.{current}", digests)
        return current

    def _record_result_time(self, outcome: JobOutcome, is_call: bool) -> None:
        """Remember when the newest result was made, since a command that is older than it must run again."""
        attempt = outcome.last_attempt
        # Commands that an earlier program ran side by side must not outdate one another as they are found.
        if attempt and outcome.succeeded and (is_call or attempt.created >= self._opened_at):
            self._newest_result = max(self._newest_result, attempt.created)

    def _conclude_call(self, call_id: str, classes: Sequence[type], outcome: JobOutcome) -> Any:
        self._record_result_time(outcome, is_call=True)
        self._store.forget_start(call_id)
        is_inherited = outcome.last_attempt and outcome.last_attempt.created < self._opened_at
        try:
            if is_inherited and outcome.succeeded and self._store.ran_other_code(call_id, outcome):
                raise answers.LostAnswerError(
                    f"{outcome.name} was started before an edit to a module that it imports. Run the program again."
                )
            with self._store.open_answer(call_id, outcome) or nullcontext() as answer:
                return answers.value_of(outcome, answer, classes)
        except answers.LostAnswerError:
            self._store.discard_answer(call_id, outcome)  # So that the next program makes the call again.
            raise
        finally:
            if not self._is_named and outcome.state is not JobState.HELD:
                self._store.discard(call_id)

    def _conclude_command(self, command: str | Sequence[str], outcome: JobOutcome) -> JobResult:
        self._record_result_time(outcome, is_call=False)
        return answers.result_of_command(outcome, command)

    def _clean_up(self, _: object) -> None:
        if not self._is_named:
            self._store.remove_all()
