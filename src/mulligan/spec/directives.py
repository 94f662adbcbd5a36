"""Applying the `#SBATCH` lines of the scripts that jobs run, by rewriting those jobs' keys.

A job's own keys and the flags win, then the Slurm settings of its pools, then the script, and then `defaults`.

This happens before the keys have been checked. So it passes over anything malformed, which is reported when the job is
read.
"""

import os
import re
import shlex
from contextlib import suppress

from msgspec import Struct

from mulligan.model.jobs import PlanSource
from mulligan.model.text import quoted
from mulligan.spec import sbatch
from mulligan.spec.files import Folder, expand_home
from mulligan.spec.nodes import YamlNode, merged

_SLURM = "slurm"
_TASK_ID = "SLURM_ARRAY_TASK_ID"
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
_SHELL_OPTION = r"-[eluvx]+|--login"
_COMPOUND_COMMAND = r"[;|\n]|(?<!>)&(?!>)"


class ScriptCall(Struct, frozen=True):
    """A command that runs a script with `#SBATCH` lines."""

    word: str  # The script, as the command names it.
    path: str
    text: str
    is_through_a_shell: bool = False  # As in `bash job.sbatch`.

    @property
    def is_located(self) -> bool:
        """True if the word leads to the script without a search of the PATH."""
        return self.is_through_a_shell or "/" in self.word


def find_script_call(words: list[str], directory: str) -> ScriptCall | None:
    """Recognise `job.sbatch ARG...` and `bash job.sbatch ARG...`, or return None for any other command."""
    is_through_a_shell = os.path.basename(words[0]) in _SHELLS
    word = words[0]
    if is_through_a_shell:
        word = next((word for word in words[1:] if not re.fullmatch(_SHELL_OPTION, word)), "")
    elif "/" not in word and not os.path.isfile(os.path.join(directory, word)):
        from shutil import which

        found = which(word)
        directory = os.path.dirname(found) if found else directory
    path = os.path.join(directory, expand_home(word))
    text = sbatch.read_if_script(path)
    return ScriptCall(word, path, text, is_through_a_shell) if text else None


class DirectiveRewriter:
    """Writes the `#SBATCH` lines of each job's script out as keys of that job. `top` has a jobs file's top level."""

    def __init__(self, top: dict[str, YamlNode], source: PlanSource, folder: Folder) -> None:
        self._top = top
        self._source = source
        self._folder = folder
        self._defaults = _keys(top.get("defaults"))
        self._pools = _keys(top.get("pools")) or {source.backend or "local": YamlNode(None, "pools")}
        self._calls: dict[tuple[str, ...], ScriptCall | None] = {}

    def rewrite_file(self) -> dict[str, YamlNode]:
        """Rewrite every job in place, and return the top level."""
        jobs = _keys(self._top.get("jobs"))
        for name, job in jobs.items():
            jobs[name] = self.rewrite_job(job)
        return self._top

    def rewrite_job(self, job: YamlNode) -> YamlNode:
        """Return the job with its script's lines as keys, or the same node if no such lines apply to it."""
        command = self._own_or_default(job, "script", "run")
        call = self._find_call(command, job) if command else None
        if command is None or call is None:
            return job
        pools = self._pool_names(job)
        if not pools:
            return job
        if other_pool := next((name for name in pools if not self._is_slurm(name)), None):
            # To name the shell is the usual way to run a script without its lines, but an array cannot do without them.
            if call.is_through_a_shell and not self._lacks_task_id(job, call):
                return job
            raise command.error(self._not_slurm_message(call, other_pool))
        return self._apply(job, command, call, pools)

    def _own_or_default(self, job: YamlNode, *names: str) -> YamlNode | None:
        """Return whichever of these keys the job has, or else inherits."""
        for keys in _keys(job), self._defaults:
            for name in names:
                if name in keys and keys[name].value is not None:
                    return keys[name]
        return None

    def _find_call(self, command: YamlNode, job: YamlNode) -> ScriptCall | None:
        """Return the script with `#SBATCH` lines that `script:` or `run:` starts. Each program is looked at once."""
        if command.key == "script":
            path = self._folder.locate(_text(command))
            text = sbatch.read_if_script(path)
            return ScriptCall(_text(command), path, text) if text else None
        words = _simple_command_words(command)
        if not words:
            return None
        workdir = _text(self._own_or_default(job, "workdir"))
        program = words if os.path.basename(words[0]) in _SHELLS else words[:1]
        cache_key = (workdir, *program)
        if cache_key not in self._calls:
            self._calls[cache_key] = find_script_call(words, self._folder.locate(workdir))
        return self._calls[cache_key]

    def _apply(self, job: YamlNode, command: YamlNode, call: ScriptCall, pools: list[str]) -> YamlNode:
        """Combine the job's own keys with those that its script's lines give. The job's own take precedence."""
        script = sbatch.read_directives(self._folder.show(call.word), call.text)
        own = dict(job.mapping())
        from_script = {name: node for name, node in script.items() if name != "workdir"}
        from_script[_SLURM] = self._slurm_settings(from_script[_SLURM], job, pools)
        if _SLURM in own and isinstance(own[_SLURM].value, dict):
            own[_SLURM] = _with_options_by_name(own[_SLURM])
        if "each" in from_script and not self._takes_array(job, command, call):
            del from_script["each"]
            del from_script["env"]
        changes_directory = "workdir" in script and not self._own_or_default(job, "workdir")
        if changes_directory:
            from_script["workdir"] = script["workdir"]
        if command.key == "run":
            path = call.word if call.is_located and not changes_directory else call.path
            own["run"] = _runnable_command(command, call, path)
        return merged(job.with_value(from_script), job.with_value(own))

    def _pool_names(self, job: YamlNode) -> list[str]:
        """Return the pools of the job's ladder, or none if the job does not name valid ones."""
        ladder = self._own_or_default(job, "pool", "ladder")
        if ladder is None:
            return list(self._pools) if len(self._pools) == 1 else []
        names = [_text(_keys(step).get("pool", step)) for step in ladder.items()]
        return names if all(name in self._pools for name in names) else []

    def _is_slurm(self, pool: str) -> bool:
        """Return True for a Slurm pool, even if `--backend` takes it over to try a pipeline on a laptop."""
        return _SLURM in (self._source.backend, _text(_keys(self._pools[pool]).get("backend")))

    def _not_slurm_message(self, call: ScriptCall, pool: str) -> str:
        problem = f"{quoted(self._folder.show(call.word))} has #SBATCH lines, which only Slurm reads."
        if self._source.file or self._source.document or self._source.accepts_jobs:
            fix = f"The pool {quoted(pool)} is not Slurm's: give the job one with `backend: slurm`."
            by_hand = f"write `run: bash {shlex.quote(call.word)}`"
        else:
            fix = "Add `--backend slurm`."
            by_hand = f"write `-- bash {shlex.quote(call.word)}`"
        task_id = f", and give it {_TASK_ID}" if sbatch.has_array(call.text) else ""
        return f"{problem} {fix} To run it without them, {by_hand}{task_id}."

    def _sets_task_id(self, job: YamlNode) -> bool:
        return any(_TASK_ID in _keys(keys.get("env")) for keys in (_keys(job), self._defaults))

    def _lacks_task_id(self, job: YamlNode, call: ScriptCall) -> bool:
        """Return True if the script is an array that reads its task id, and nothing else would set that."""
        is_given = self._sets_task_id(job) or _TASK_ID in os.environ
        return sbatch.has_array(call.text) and _TASK_ID in call.text and not is_given

    def _takes_array(self, job: YamlNode, command: YamlNode, call: ScriptCall) -> bool:
        """Return True if the script's array becomes the job's table. A job's own table or task id replaces it."""
        if self._sets_task_id(job):
            return False
        if not self._own_or_default(job, "each", "tasks"):
            return True
        if _TASK_ID in call.text:
            raise command.error(
                f"{quoted(call.word)} has an --array of its own, and reads {_TASK_ID}. Remove the job's table, "
                f'or set that variable from a column, as in `env: {{{_TASK_ID}: "{{item}}"}}`.'
            )
        return False

    def _slurm_settings(self, from_script: YamlNode, job: YamlNode, pools: list[str]) -> YamlNode:
        """Return the script's Slurm settings, without those that the pools or the job's sizes decide.

        If the script's partition won, for example, a ladder could never move the job to another.
        """
        decided: set[str] = set()
        for name in pools:
            pool = _keys(_with_options_by_name(self._pools[name]))
            decided.update(pool, _keys(pool.get("options")))
        options_node = from_script.mapping()["options"]
        options = {name: node for name, node in options_node.mapping().items() if name not in decided}
        sizes = _keys(_keys(job).get("resources"))
        if "memory" in sizes or self._source.resources.memory:
            decided.add("memory_per")
        if "gpus" in sizes or self._source.resources.gpus:
            options = _without_gpus(options)
        inherited = _keys(_with_options_by_name(self._defaults.get(_SLURM, from_script.with_value(None))))
        settings = {name: node for name, node in from_script.mapping().items() if name not in decided}
        settings["options"] = options_node.with_value(_keys(inherited.get("options")) | options)
        return from_script.with_value(settings)


def _keys(node: YamlNode | None) -> dict[str, YamlNode]:
    """Return a mapping's nodes by key, or none for any other value."""
    return node.value if node and isinstance(node.value, dict) else {}


def _text(node: YamlNode | None) -> str:
    """Return a node's text, or "" for any other value."""
    return node.value if node and isinstance(node.value, str) else ""


def _simple_command_words(command: YamlNode) -> list[str]:
    """Return the words of a simple command, or none if it is a pipeline or a list of commands."""
    if not isinstance(command.value, str):
        return [_text(item) for item in command.items()]
    text = command.value.strip()
    if not re.search(_COMPOUND_COMMAND, text):
        with suppress(ValueError):
            return shlex.split(text) if re.search(r"""["'\\]""", text) else text.split()
    return []


def _runnable_command(command: YamlNode, call: ScriptCall, path: str) -> YamlNode:
    """Return the command with the script at that path. As for sbatch, the script need not be executable."""
    start = [path]
    if not (call.is_through_a_shell or ("/" in path and os.access(call.path, os.X_OK))):
        first_line = call.text.partition("\n")[0]
        interpreter = first_line[2:].strip().split(None, 1) if first_line.startswith("#!") else []
        start = [*(interpreter or ["bash"]), path]
    if start == [call.word]:
        return command
    if isinstance(command.value, str):
        word = rf"""(?<!\S)(["']?){re.escape(call.word)}\1(?!\S)"""
        return command.with_value(re.sub(word, lambda _: shlex.join(start), command.value, count=1))
    words = _simple_command_words(command)
    position = words.index(call.word)
    words[position : position + 1] = start
    return command.with_value([command.with_value(word) for word in words])


def _with_options_by_name(settings: YamlNode) -> YamlNode:
    """Return Slurm settings whose `options` are a mapping, since a list would replace the script's and not merge."""
    options = _keys(settings).get("options")
    if options is None or not isinstance(options.value, str | list):
        return settings
    by_name = {}
    for item in options.items():
        name, *values = re.split("[= ]", item.nonblank_text().strip().removeprefix("--"), maxsplit=1)
        # In a mapping, "" is a flag, and "false" leaves out an option whose value is blank.
        by_name[name] = item.with_value((values[0] or "false") if values else "")
    return settings.with_value(_keys(settings) | {"options": options.with_value(by_name)})


def _without_gpus(options: dict[str, YamlNode]) -> dict[str, YamlNode]:
    """Return the options without those that ask for GPUs. Anything else in `--gres` stays."""
    kept = {name: node for name, node in options.items() if not name.startswith("gpus") and name != "gres"}
    other_resources = [part for part in _text(options.get("gres")).split(",") if part and not part.startswith("gpu")]
    if other_resources:
        kept["gres"] = options["gres"].with_value(",".join(other_resources))
    return kept
