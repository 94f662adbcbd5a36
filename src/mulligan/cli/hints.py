"""The commands that mulligan suggests, complete enough to be pasted where the user is."""

import os
import shlex

from mulligan.cli.lookup import choose_run
from mulligan.ledger.directory import STATE_DIRECTORY, choose_state_directory
from mulligan.ledger.ledger import Ledger, state_directory_for
from mulligan.ledger.records import source_of
from mulligan.ledger.run_store import RunStore
from mulligan.ledger.shared_ledger import SharedLedger
from mulligan.model.jobs import PlanSource
from mulligan.model.resources import DIMENSIONS, format_amount, format_duration
from mulligan.model.text import printable, secret_values


class Hints:
    """Hints writes command lines that act on one run, with `--state` and `--run` only where they are needed."""

    def __init__(self, ledger: Ledger, store: RunStore) -> None:
        self._ledger = ledger
        self._store = store

    def command(self, verb: str, *jobs: str) -> str:
        """Return the command line that applies a subcommand, such as `why`, to this run or to some of its jobs."""
        flags = [*self._state_flag(STATE_DIRECTORY), *self._run_flag()]
        looks_like_a_flag = any(job.startswith("-") for job in jobs)
        words = [*flags, "--", *jobs] if looks_like_a_flag else [*jobs, *flags]
        return " ".join(["mulligan", verb, *map(_shell_quote, words)])

    def run_again(self) -> str:
        """Return the command line that continues this run."""
        source = source_of(self._store.run(), self._ledger.directory)
        if source.accepts_jobs:  # Its jobs are in the ledger, and no `run` command line gives them.
            return self.command("resume")
        # Jobs from Python have no file to name, and the others would be run a second time once they had ended.
        if source.document is not None or _starts_a_new_run_each_time(source):
            return self.command("retry")
        if secret_values(source.params) or isinstance(self._ledger, SharedLedger):  # The line is not for showing.
            return self.command("retry")
        # A table's command depends on where it is run from, and a jobs file does not.
        needs_cd = source.file is None and source.directory != os.getcwd()
        words = ["mulligan", "run"]
        if source.file:
            words.append(_short_path(os.path.join(source.directory, source.file)))
        words += flags_of(source)
        words += self._state_flag(state_directory_for(source, None), is_absolute=needs_cd)
        if source.command:
            words += ["--", *source.command]
        line = shlex.join(words)
        return f"cd {shlex.quote(source.directory)} && {line}" if needs_cd else line

    def _state_flag(self, default: str, is_absolute: bool = False) -> list[str]:
        """Return `--state DIR`, or nothing if MULLIGAN_STATE, or else `default`, leads to this run's ledger."""
        directory = self._ledger.directory
        if os.path.realpath(choose_state_directory(default=default)) == directory:
            return []
        return ["--state", directory if is_absolute else _short_path(directory)]

    def _run_flag(self) -> list[str]:
        """Return `--run RUN` unless no other run could be meant. By morning another run may be the latest."""
        store = self._store
        source = source_of(store.run(), store.state_directory)
        if source.is_single_command and not self._ledger.runs(str(store.id)):
            return ["--run", str(store.id)]  # Given `id:N`, `retry` would accept any environment.
        if source.params or _starts_a_new_run_each_time(source) or choose_run(self._ledger, store.name).id != store.id:
            return ["--run", f"id:{store.id}"]
        has_other_names = any(run.name != store.name for run in self._ledger.runs())
        return ["--run", store.name] if has_other_names else []


def flags_of(source: PlanSource) -> list[str]:
    """Return the flags of `mulligan run` that made this source, without its jobs file or command."""
    values: dict[str, object] = {
        "each": None if source.dsub_values("tasks") else source.table,
        "key": source.key,
        "name": source.name,
        "retries": source.retries,
    }
    for dimension in DIMENSIONS:
        if amount := source.resources.get(dimension):
            values[dimension] = format_amount(dimension, amount)
    if source.has_auto_memory:
        values["memory"] = "auto"
    values |= {"backend": source.backend, "image": source.image, "notify": source.notify}
    if source.delay is not None:
        values["delay"] = format_duration(source.delay)

    words: list[str] = []
    for flag, value in values.items():
        if value is not None:
            words += [f"--{flag}", str(value)]
    for name, text in source.params.items():
        words += ["--param", f"{name}={text}"]
    for flag, dsub_value in source.dsub:
        tasks_file = source.table if flag == "tasks" else None
        words += filter(None, [f"--{flag}", tasks_file, dsub_value])
    switches = {"--bundle": source.bundle, "--allow-empty": source.allow_empty, "--no-learn": not source.learn}
    return words + [switch for switch, is_given in switches.items() if is_given]


def _starts_a_new_run_each_time(source: PlanSource) -> bool:
    """Return whether repeating the command line starts another run, as it does for a single command or sbatch script.

    Such runs have the same name, so only an id tells them apart.
    """
    from mulligan.spec.jobs_file import is_sbatch_source  # The readers are slow to import.

    return source.is_single_command or is_sbatch_source(source)


def _shell_quote(word: str) -> str:
    """Quote a word for a shell, as `$'...'` if it has characters that cannot be printed."""
    if printable(word) == word:
        return shlex.quote(word)
    escaped = word.replace("\\", "\\\\").replace("'", "\\'")
    return f"$'{printable(escaped)}'"


def _short_path(path: str) -> str:
    """Return the path relative to the current directory if it is inside that, and otherwise whole."""
    relative = os.path.relpath(path)
    return os.path.normpath(path) if relative.startswith("..") else relative
