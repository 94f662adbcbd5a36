"""Finding the mistakes that people make with `{column}` and `$column`, and settings that can hardly be meant.

What is sure to go wrong is an error. What only might is a warning.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct

from mulligan.model.commands import ATTEMPT_FIELDS, placeholders
from mulligan.model.resources import Resources
from mulligan.model.text import did_you_mean, listed, quoted, suggestion
from mulligan.spec.job_keys import JOB_KEYS, JobSettings, TextRole
from mulligan.spec.nodes import YamlNode
from mulligan.spec.tables.table import column_spellings, is_reserved, variable_name

_SHELLS = frozenset({"sh", "bash", "dash", "ash", "ksh", "zsh"})
_PROGRAMS_WITH_BRACES = frozenset({"awk", "gawk", "mawk", "jq", "yq", "perl", "sed"})
_HEADER_ADVICE = " A table's first row must name its columns."
_TYPO_SIMILARITY = 0.75  # A name that is this like a column, by difflib's ratio, is taken for a misspelling of it.
_REQUEST_PLACEHOLDERS = {"{mulligan.memory_mb}": "memory", "{mulligan.time_s}": "time"}

# Text in single quotes belongs to another program, unless the quote is itself inside double quotes.
_QUOTING = r"""(?s)\\.|("(?:\\.|[^"\\])*+")|'[^']*+'"""
# `name=$name` does not count as setting it.
_ASSIGNED_VARIABLE = r'(?<![\w$-])(\w++)\+?=(?!"?\$\{?\1\b)'
_DECLARED_VARIABLES = r"\b(?:for|select|read|local|declare|mapfile|getopts|printf -v) ([^;|&<\n]*+)"
# `${name:-default}` does not count as reading it.
_READ_VARIABLE = r"\$\{?([A-Za-z_][A-Za-z0-9_]*+)(?!:?[-+=])|\$([A-Za-z_][A-Za-z0-9_]*)"


class JobText(Struct, frozen=True):
    """A piece of a job's text that may refer to a column, and how its placeholders are treated."""

    node: YamlNode
    role: TextRole


def job_texts(written: Mapping[str, YamlNode]) -> Iterator[JobText]:
    """Yield each piece of a job's keys that may refer to a column."""
    for name, node in written.items():
        role = JOB_KEYS[name].role if name in JOB_KEYS else None
        if role is None or node.value is None:
            continue
        if role is TextRole.COMMAND:
            yield from command_texts(node)
            continue
        leaves = node.value.values() if isinstance(node.value, dict) else node.items()
        yield from (JobText(leaf, role) for leaf in leaves if isinstance(leaf.value, str) and "{" in leaf.value)


def command_texts(node: YamlNode) -> list[JobText]:
    """Return the pieces of a command or a hook. The script in a list such as `[bash, -c, SCRIPT]` is shell text."""
    command = node.value["run"] if isinstance(node.value, dict) else node
    if isinstance(command.value, str):
        return [JobText(command, TextRole.SHELL)]
    arguments = [item.text() for item in command.items()]
    programs = [argument.rpartition("/")[2] for argument in arguments]
    shell = next((index for index, program in enumerate(programs) if program in _SHELLS), None)
    script = None if shell is None else _script_position(arguments, shell + 1)
    role = TextRole.ARGUMENT if _PROGRAMS_WITH_BRACES.isdisjoint(programs) else TextRole.CODE
    return [JobText(item, TextRole.SHELL if index == script else role) for index, item in enumerate(command.items())]


def _script_position(arguments: Sequence[str], start: int) -> int | None:
    """Return the index of SCRIPT in `bash -eo pipefail -c SCRIPT`, or None if the shell has no `-c`.

    It is the first argument from `start` that is neither an option nor an option's value.
    """
    has_script = False
    for index in range(start, len(arguments)):
        argument = arguments[index]
        if argument.startswith(("-", "+")):
            has_script = has_script or ("c" in argument and not argument.startswith("--"))
        elif not re.fullmatch(r"[-+][a-zA-Z]*[oO]", arguments[index - 1]):
            return index if has_script else None
    return None


def expected_columns(texts: Sequence[JobText]) -> frozenset[str]:
    """Return the names of the columns that a job seems to expect its table to have."""
    names: list[str] = []
    for text in texts:
        names += _unset_variables(text.node.text()) if text.role is TextRole.SHELL else placeholders(text.node.text())
    return frozenset(variable_name(name) for name in names if not is_reserved(name) and "." not in name)


def _unset_variables(script: str) -> list[str]:
    """Return the variables that shell text reads and does not appear to set."""
    assigned = set(re.findall(_ASSIGNED_VARIABLE, script))
    for names in re.findall(_DECLARED_VARIABLES, script):
        assigned.update(names.partition(" in ")[0].split())
    without_single_quotes = re.sub(_QUOTING, lambda match: match[1] or " ", script)
    read = dict.fromkeys(re.findall(_READ_VARIABLE, without_single_quotes))
    return [name for name in map("".join, read) if name not in assigned]


class ReferenceChecker:
    """Checks each `{name}` and `$name` in a job's text against what the job will really be given.

    `columns` maps each variable of its table to the header as written. `file_variables` are those of its inputs and
    outputs.
    """

    def __init__(
        self,
        texts: Sequence[JobText],
        columns: Mapping[str, str],
        params: Collection[str],
        env: Mapping[str, str],
        warnings: list[str],
        file_variables: Collection[str] = (),
    ) -> None:
        self._texts = texts
        self._uses_no_column = bool(columns) and expected_columns(texts).isdisjoint(map(variable_name, columns))
        self._columns = {**columns, **{name: name for name in params}}  # A param is checked as a column is.
        self._noun = " or ".join(noun for noun, names in (("column", columns), ("param", params)) if names)
        self._known = self._columns.keys() | column_spellings(columns) | set(file_variables)
        self._file_variables = set(file_variables) - self._columns.keys()
        self._env = env
        self._warnings = warnings

    def check(self) -> None:
        """Raise InputError at the first sure mistake, and add a warning for each likely one."""
        for text in self._texts:
            content = text.node.text()
            is_shell = text.role is TextRole.SHELL
            if "\xa0" in content and is_shell:
                self._warn(text, "this command has a no-break space, which a shell does not take for a space.")
            if "{" in content and is_shell:
                self._refuse_placeholders_in_shell(text.node)
            elif "{" in content:
                self._check_template(text)
            if "$" in content and (self._columns or (self._file_variables and not is_shell)):
                for name in _unset_variables(content):
                    self._check_variable(text, name)

    def _check_template(self, text: JobText) -> None:
        """Check text whose placeholders are filled."""
        content = text.node.text()
        if content == "{}" and text.role is TextRole.ARGUMENT and self._uses_no_column:
            first = next(iter(self._columns))
            raise text.node.error(f"{{}} is not filled. Name a column, as in {{{first}}}.{_HEADER_ADVICE}")
        # The paths of inputs and outputs are not known yet when these are filled.
        is_before_staging = text.role is TextRole.ROW or text.node.key in self._file_variables
        for name in placeholders(content):
            if name not in self._known or (name in self._file_variables and is_before_staging):
                self._check_other_placeholder(text, name)
        for name, header in self._columns.items():
            braced = f"{{{header}}}"
            may_use_header = header and header not in self._known and braced in content
            if may_use_header and re.search(rf"(?<![{{$]){re.escape(braced)}", content):
                raise text.node.error(f"the column {quoted(header)} is written {{{name}}}.")

    def _refuse_placeholders_in_shell(self, node: YamlNode) -> None:
        """Refuse `{column}` in shell text, where it is not filled, and name the variable to use instead."""
        for name in placeholders(node.text()):
            if name.startswith("mulligan."):
                _check_attempt_field(node, name)
                variable = name.replace(".", "_").upper()
            elif name in self._file_variables or name in self._columns:
                variable = name
            elif variable_name(name) in self._columns:
                variable = variable_name(name)
            else:
                continue
            raise node.error(f'{{{name}}} is not filled in a shell command. Write "${variable}", with the quotes.')

    def _check_other_placeholder(self, text: JobText, name: str) -> None:
        """Check a placeholder that names no column. It may be a fact of the attempt, or the program's own braces."""
        node = text.node
        must_be_known = text.role in (TextRole.PATH, TextRole.ROW)
        if name.startswith("mulligan."):
            if text.role is TextRole.ROW:
                raise node.error(f"{{{name}}} is not known until an attempt starts. Only columns can be used here.")
            _check_attempt_field(node, name)
        elif must_be_known and not self._columns:
            raise node.error(f'{{{name}}} would be a column, but this job has no table. Add "each", or remove it.')
        elif must_be_known or (text.role is TextRole.ARGUMENT and self._is_meant_as_column(name)):
            raise node.error(f"{{{name}}} is not a {self._noun}.{self._column_advice(name)}")
        elif text.role is TextRole.ARGUMENT and self._columns:
            self._warn(text, f"{{{name}}} is not a {self._noun}, so it stays as it is.{self._column_advice(name)}")

    def _check_variable(self, text: JobText, name: str) -> None:
        """Check a `$name` that the text does not set itself."""
        if text.role is not TextRole.SHELL:
            if name in self._known and text.role is not TextRole.CODE:
                self._warn(text, f"no shell reads this, so ${name} stays as it is. Write {{{name}}}.")
            return
        if name in self._known or name in self._env or is_reserved(name) or name in os.environ:
            return
        column = variable_name(name)
        if column in self._columns:
            header = quoted(self._columns[column])
            raise text.node.error(f'${name} is not set: the {self._noun} {header} is "${column}".')
        if not name.isupper() and name != "_":
            self._warn(text, f"${name} is not a {self._noun}, and may be empty.{self._column_advice(name)}")

    def _is_meant_as_column(self, name: str) -> bool:
        """Return True if the name is spelled nearly like a column, or if the job would otherwise ignore its table."""
        if not self._columns or self._uses_no_column:
            return self._uses_no_column
        from difflib import get_close_matches

        return bool(get_close_matches(variable_name(name), self._columns, 1, _TYPO_SIMILARITY))

    def _column_advice(self, name: str) -> str:
        hint = _HEADER_ADVICE if self._uses_no_column else ""
        nouns = f"{self._noun.replace(' or ', 's and ')}s"
        return did_you_mean(name, self._columns) or f" The {nouns} are: {listed(self._columns)}.{hint}"

    def _warn(self, text: JobText, message: str) -> None:
        self._warnings.append(text.node.warning(message))


def _check_attempt_field(node: YamlNode, placeholder: str) -> None:
    field = placeholder.removeprefix("mulligan.")
    if field not in ATTEMPT_FIELDS:
        advice = suggestion(field, ATTEMPT_FIELDS, "fields")
        raise node.error(f"{{{placeholder}}} is not something that mulligan fills in.{advice}")


def likely_mistakes(settings: JobSettings, texts: Sequence[JobText], flags: Resources) -> Iterator[str]:
    """Yield a warning for each setting that is valid but can hardly be meant. `flags` are the sizes given as flags."""
    for text in texts:
        for placeholder, dimension in _REQUEST_PLACEHOLDERS.items():
            is_filled = text.role is not TextRole.SHELL and placeholder in text.node.text()
            if is_filled and not _asks_for(dimension, settings, flags):
                yield text.node.warning(f"{placeholder} will be empty, since the job asks for no {dimension}.")
    for output in settings.spec.outputs:
        if re.search(r"[*?$]", output):
            problem = f"{quoted(output)} is taken literally: no shell reads it."
            yield settings.written["outputs"].warning(f"{problem} Name each file, with {{column}} if needed.")
    command = settings.spec.command
    if isinstance(command, tuple) and command and re.match(r"[\w.-]+ ", command[0]):
        message = f"a list is one command's arguments, so {quoted(command[0])} is taken as the name of a program."
        if "run" in settings.written and settings.written["run"].file:
            yield settings.written["run"].warning(f"{message} To run several commands, write them under `|`.")
    for name, value in settings.spec.env.items():
        if re.search(rf"\$\{{?{name}\b", value):
            message = f'${name} in "env" is not expanded. To extend it, write `export {name}=...` in the command.'
            yield settings.written["env"].warning(message)


def _asks_for(dimension: str, settings: JobSettings, flags: Resources) -> bool:
    sizes = [flags, settings.resources.fixed, *(step.floor for step in settings.spec.ladder)]
    return dimension in settings.resources.by_row or any(size.get(dimension) for size in sizes)
