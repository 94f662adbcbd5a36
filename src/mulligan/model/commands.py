"""Reading a job's command: its placeholders, its shell words, and the files that it runs or appends to.

A placeholder is `{column}` or `{mulligan.memory_mb}`. Any other braces are the user's own (awk, JSON, `${variable}`),
and stay as they are. `{{column}}` gives a literal `{column}`.

Shell text is read only closely enough to guess at files. Editing a file that a job runs makes the job stale, and a
guess that names no real file is ignored, so guessing too much is harmless.
"""

import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from mulligan.model.jobs import Command, Script

# The facts that `{mulligan.NAME}` gives. Each is also the environment variable MULLIGAN_<NAME>.
ATTEMPT_FIELDS = ("run", "job", "attempt", "pool", "cpus", "memory_mb", "time_s", "last_cause", "checkpoint")

_NAME = r"[^\W\d][\w.]*"
_PLACEHOLDER = re.compile(rf"\{{\{{(?P<escaped>{_NAME})\}}\}}|(?<!\$)\{{(?P<name>{_NAME})\}}")

# The shell's syntax.
_SEPARATORS = "();|&\n"
_OPERATOR_CHARACTERS = f"{_SEPARATORS}<>"
_OPERATOR = r"(?s)&>>?|>>|>[|&]?|<+&?|&&|\|\||."
_HERE_DOCUMENT = r"""(?s)(?<!<)<<-? *['"\\]?(\w+)['"]?([^\n]*\n)(?:.*?\n)??\t*\1(?=\n|\Z)"""
_COMMENT = r"""(?s)\\.|"(?:\\.|[^"\\])*+"|'[^']*+'|(?P<comment>(?<!\S)#[^\n]*+)"""
_VARIABLE = r"\$(\w+)|\$\{(\w+)\}"
_ASSIGNMENT = r"(?s)(\w+)=(.*)"
_SUBSTITUTION = r"`([^`]*)`|\$\(([^()]*)\)"
_CONDITIONS = frozenset({"if", "case", "||", "&&"})
_KEYWORDS = frozenset({"!", "{", "if", "then", "elif", "else", "while", "until", "do"})

# These programs run the program that follows their own options.
_WRAPPERS = (
    r"exec|command|env|time|nice|ionice|nohup|timeout|stdbuf|xargs|parallel|flock|taskset|srun|mpirun|mpiexec"
    r"|uv|poetry|pixi|conda|mamba|micromamba|accelerate|apptainer|singularity"
)
_SHELLS = r"(ba|da|k|z)?sh"
_INTERPRETERS = rf"{_SHELLS}|source|\.|(python|pypy)[\d.]*|torchrun|Rscript|R|perl|ruby|node|julia|php|lua|java|g?awk"
_SCRIPT = r".*\.(sh|bash|py|[Rr]|pl|rb|m?js|jl|php|lua|jar|awk)"
_NOT_A_PROGRAM = r"(?s)\w+=.*|-.*|\d[\d.]*[smhd]?|run|launch"

# How scripts in other languages name their helpers.
_PYTHON_IMPORT = r"(?m)^[ \t]*(?:from +(\.*)([\w.]*) +import +(\([^)]*\)|.*)|import +(.*))"
_PYTHON_SEARCH_PATH = r"""sys\.path\.(?:insert|append)\(.*["']([\w./-]+)["']"""
_PYTHON_SUBPROCESS = r"\b(?:subprocess\.\w+|os\.system)\([^)]*"
_QUOTED_SCRIPT = r"""[\s"']([\w./-]+\.(?:sh|bash|py|[Rr]|pl))[\s"']"""
_R_OR_JULIA_INCLUSION = r"""\b(?:source|include)\( *["']([^"']+)["']"""


def placeholders(text: str) -> list[str]:
    """Return the name in each `{name}` of a template."""
    return [match["name"] for match in _PLACEHOLDER.finditer(text) if match["name"]]


def fill(text: str, values: Mapping[str, str]) -> str:
    """Replace each `{name}` that has a value. It takes one pass, so braces inside a value are never expanded."""

    def replacement(match: re.Match[str]) -> str:
        if match["escaped"] in values:
            return match[0][1:-1]
        return values.get(match["name"], match[0])

    return _PLACEHOLDER.sub(replacement, text) if "{" in text else text


def strict_shell(bash: str | None) -> tuple[str, ...]:
    """Return the shell that runs a text command and stops at its first failure. `bash` is None if there is no bash."""
    return (bash, "-e", "-o", "pipefail") if bash else ("/bin/sh", "-e")


def expand_variables(word: str, variables: Mapping[str, str]) -> str:
    """Replace each `$name` and `${name}` whose value is known."""
    if "$" not in word:
        return word
    return re.sub(_VARIABLE, lambda match: variables.get(match[1] or match[2], match[0]), word)


def simple_commands(text: str, variables: Mapping[str, str] = {}) -> Iterator[list[str]]:
    """Yield the words of each program that shell text starts. A file on its standard input counts as one of them."""
    words: list[str] = []
    previous = ""
    for token in _tokens(text, variables):
        is_output_file = _is_redirection(previous) and previous != "<"
        if token and not token.strip(_SEPARATORS):
            yield words
            words = []
        elif not (_is_redirection(token) or is_output_file):
            words.append(token)
        previous = token
    yield words


def appended_files(text: str, variables: Mapping[str, str]) -> set[str]:
    """Return the files that shell text appends to, other than those that it is sure to have emptied first."""
    if ">>" not in text and "tee" not in text:
        return set()
    appended: set[str] = set()
    emptied: set[str] = set()
    is_conditional = False
    is_tee = False
    previous = ""
    for token in _tokens(text, variables):
        if previous in (">>", "&>>") or (is_tee and previous in ("-a", "--append")):
            appended |= {token} - emptied
        elif previous in (">", "&>", ">|") and not is_conditional:
            emptied.add(token)
        is_conditional = is_conditional or token in _CONDITIONS
        is_tee = token == "tee" or (is_tee and token.startswith("-"))
        previous = token
    return appended


def error_files(text: str, variables: Mapping[str, str]) -> list[str]:
    """Return the files that shell text sends standard error to, as with `2> log` or `>> log 2>&1`.

    After a `cd`, each is given both from there and from where the text started, since that may have been in a subshell.
    """
    tokens = ["", "", *_tokens(text, variables)] if ">" in text else []
    files: list[str] = []
    directory = ""
    output = lasting_output = None  # Where standard output goes: the present command's, and the shell's own.
    for before, operator, target in zip(tokens, tokens[1:], tokens[2:], strict=False):
        file = None
        if (before, operator, target) == ("2", ">&", "1"):
            file = output
        elif operator in ("&>", "&>>") or (operator == ">&" and not target.isdigit()):
            file = target
        elif operator in (">", ">|", ">>"):
            file, output = (target, output) if before == "2" else (None, target)
            lasting_output = target if before == "exec" else lasting_output
        elif operator == "cd":
            directory = posixpath.join(directory, target)
        elif operator and not operator.strip(_SEPARATORS):
            output = lasting_output
        elif inner := shell_text_in((before, operator, target)):
            files += error_files(inner, variables)
        if file:
            files += [file, posixpath.join(directory, file)]
    return files


def shell_text_in(words: Sequence[str]) -> str:
    """Return the text of a command such as `sh -c TEXT`, or "" for any other."""
    match words:
        case [shell, option, text, *_] if re.fullmatch(r"-[a-z]*c", option) and re.fullmatch(
            rf"(.*/)?{_SHELLS}", shell
        ):
            return text
    return ""


def _tokens(text: str, variables: Mapping[str, str]) -> Iterator[str]:
    """Yield the operators of shell text, and its words without their quotes, as far as it can be read.

    The variables that are given, and those that the text sets itself, are filled in.
    """
    known = dict(variables)
    code = re.sub(_HERE_DOCUMENT, r"\2", text) if "<<" in text else text
    code = re.sub(_COMMENT, lambda match: "" if match["comment"] or match[0] == "\\\n" else match[0], code)
    lexer = shlex.shlex(code, posix=True, punctuation_chars=_OPERATOR_CHARACTERS)
    lexer.whitespace = " \t\r"
    lexer.whitespace_split = True
    lexer.commenters = ""
    try:
        for token in lexer:
            if token and not token.strip(_OPERATOR_CHARACTERS):
                yield from re.findall(_OPERATOR, token)
                continue
            word = expand_variables(token, known)
            yield word
            assignment = re.fullmatch(_ASSIGNMENT, word)
            if assignment and not word.endswith("$"):  # After `name=$`, a command's output is assigned.
                known[assignment[1]] = assignment[2]
    except ValueError:  # A quote is not closed.
        return


def _is_redirection(token: str) -> bool:
    return not token.strip("<>&|") and ("<" in token or ">" in token)


@lru_cache(maxsize=256)
def programs_in(command: Command | None) -> tuple[str, ...]:
    """Return the paths of the files that a command may run, as written, and relative to where it starts."""
    if command is None or isinstance(command, Script):
        return ()
    found = _programs_in_text(command) if isinstance(command, str) else _programs_in_words(command)
    return tuple(dict.fromkeys(found))


def helpers_in(name: str, text: str) -> Iterator[str]:
    """Yield the paths of what a script may run or import, each relative to its directory or to where it starts."""
    first_line = text.partition("\n")[0]
    if name.endswith(".py") or (first_line.startswith("#!") and "python" in first_line):
        code = re.sub(r"(?m)(^|\s)#.*", "", text)
        directories = ["", *re.findall(_PYTHON_SEARCH_PATH, code)]
        for module in _imported_files(code):
            yield from (posixpath.join(directory, module) for directory in directories)
        for call in re.findall(_PYTHON_SUBPROCESS, code):
            yield from re.findall(_QUOTED_SCRIPT, call)
    elif is_shell_script(name) or re.match(rf"#!.*\b{_SHELLS}\b", first_line):
        # A variable before a slash, as in "$here/helper.sh", most often holds the script's own directory.
        yield from (re.sub(r"^\$.*[)}]/|^\$\w+/", "", program) for program in _programs_in_text(text))
    else:
        yield from re.findall(_R_OR_JULIA_INCLUSION, text)


def is_shell_script(name: str) -> bool:
    return name.endswith((".sh", ".bash", ".sbatch", ".slurm"))


def _imported_files(code: str) -> Iterator[str]:
    """Yield each file that the imports of Python code could load, for a module and for each package above it."""
    for dots, package, members, modules in re.findall(_PYTHON_IMPORT, code):
        above = "../" * (len(dots) - 1)
        for name in re.findall(r"(?:^|[,(])\s*([\w.]+)", members or modules) or [""]:
            parts = [part for part in f"{package}.{name}".split(".") if part]
            for depth in range(1, len(parts) + 1):
                path = above + "/".join(parts[:depth])
                yield from (f"{path}.py", f"{path}/__init__.py")


def _programs_in_text(text: str) -> Iterator[str]:
    """Yield the files that shell text may run, allowing for its `cd`, its PATH and its command substitutions."""
    if "python" in text:  # Python's program may be written right here, after -c or in a here-document.
        yield from _imported_files(re.sub(r"""[;"']""", "\n", text))
    if "/" not in text and "." not in text and " -m " not in text:
        return
    directory = ""
    path_values = re.findall(r"""\bPATH=["']?([^\s;"']+)""", text)
    search_path = [part for value in path_values for part in value.split(":") if part != "$PATH"]
    commands = list(simple_commands(text))
    for words in commands:
        if words[:1] == ["cd"]:
            directory = posixpath.join(directory, words[-1])
        first = next((word for word in words if not re.fullmatch(_NOT_A_PROGRAM, word)), None)
        if first:
            yield from (posixpath.join(part, first) for part in search_path)
        for program in _programs_in_words(words):
            yield program
            yield posixpath.join(directory, program)
    words_with_variables_filled = (word for words in commands for word in words)
    for part in text, *words_with_variables_filled:
        for in_backticks, in_brackets in re.findall(_SUBSTITUTION, part):
            yield from _programs_in_text(in_backticks or in_brackets)


def _programs_in_words(words: Sequence[str]) -> Iterator[str]:
    """Yield the files that one simple command may run, looking past wrappers such as `srun` and `env`."""
    if "-exec" in words:
        words = words[words.index("-exec") + 1 :]
    is_wrapped = False
    for position, word in enumerate(words):
        name = posixpath.basename(word)
        if word in _KEYWORDS or re.fullmatch(_NOT_A_PROGRAM, word):
            continue
        may_be_an_options_value = is_wrapped and words[position - 1].startswith("-")
        if re.fullmatch(_WRAPPERS, name):
            is_wrapped = True
        elif re.fullmatch(_INTERPRETERS, name):
            yield from _programs_in_arguments(name, words[position + 1 :])
            return
        elif "/" in word or (is_wrapped and re.fullmatch(_SCRIPT, word)):
            yield word
            return
        elif word.startswith("$"):  # The variable may hold a program, or an interpreter whose script comes next.
            yield word
            yield from (script for script in words[position + 1 : position + 2] if re.fullmatch(_SCRIPT, script))
            return
        elif not may_be_an_options_value:
            return


def _programs_in_arguments(interpreter: str, arguments: Sequence[str]) -> Iterator[str]:
    """Yield the files that an interpreter's arguments may make it run: its script, its `-m` module or its `-c` text."""
    for previous, word in zip(["", *arguments], arguments, strict=False):
        is_first = not previous and not word.startswith("-") and "awk" not in interpreter
        if re.fullmatch(_SHELLS, interpreter) and re.fullmatch(r"-[a-z]*c", previous):
            yield from _programs_in_text(word)
            return
        if previous == "-m" and interpreter.startswith("py"):
            yield from _imported_files(f"import {word}")
            yield f"{word.replace('.', '/')}/__main__.py"
            return
        if is_first or re.fullmatch(_SCRIPT, word):
            yield word
            return
