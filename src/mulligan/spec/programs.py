"""Which words of a command may name a file that it runs, so that editing that file makes the job stale."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from mulligan.model.jobs import Command, Script
from mulligan.model.shell import simple_commands

_KEYWORDS = frozenset({"!", "{", "if", "then", "elif", "else", "while", "until", "do"})
# These run the program that follows their own options.
_WRAPPERS = re.compile(
    r"exec|command|env|time|nice|ionice|nohup|timeout|stdbuf|xargs|parallel|flock|taskset|srun|mpirun|mpiexec"
    r"|uv|poetry|pixi|conda|mamba|micromamba|accelerate|apptainer|singularity"
)
_SHELLS = re.compile(r"(ba|da|k|z)?sh")
_INTERPRETERS = re.compile(r"source|\.|(python|pypy)[\d.]*|torchrun|Rscript|R|perl|ruby|node|julia|php|lua|java|g?awk")
_SCRIPT = re.compile(r".*\.(sh|bash|py|[Rr]|pl|rb|m?js|jl|php|lua|jar|awk)")
_NOT_A_PROGRAM = re.compile(r"\w+=.*|-.*|[\d.]+[smhd]?|run|launch", re.DOTALL)


@lru_cache(maxsize=256)
def programs_in(command: Command | None) -> tuple[str, ...]:
    """Return paths as written, relative to where the command starts. Those that prove not to exist are ignored."""
    if command is None or isinstance(command, Script):
        return ()
    found = _in_text(command) if isinstance(command, str) else _in_words(command)
    return tuple(dict.fromkeys(found))


def _in_text(text: str) -> Iterator[str]:
    if "/" not in text and "." not in text:
        return
    directory = ""
    for words in simple_commands(text):
        if words[:1] == ["cd"]:
            directory = os.path.join(directory, words[-1])
        for program in _in_words(words):
            yield program
            yield os.path.join(directory, program)


def _in_words(words: Sequence[str]) -> Iterator[str]:
    is_wrapped = False
    for position, word in enumerate(words):
        name = os.path.basename(word)
        if word in _KEYWORDS or (_NOT_A_PROGRAM.fullmatch(word) and word != "."):
            continue
        if _WRAPPERS.fullmatch(name):
            is_wrapped = True
        elif _SHELLS.fullmatch(name) or _INTERPRETERS.fullmatch(name):
            yield from _in_arguments(name, words[position + 1 :])
            return
        elif "/" in word or (is_wrapped and _SCRIPT.fullmatch(word)):
            yield word
            return
        elif not (is_wrapped and words[position - 1].startswith("-")):  # If it is, this may be an option's value.
            return


def _in_arguments(interpreter: str, arguments: Sequence[str]) -> Iterator[str]:
    """Yield the script among an interpreter's arguments."""
    for previous, word in zip(["", *arguments], arguments, strict=False):
        if _SHELLS.fullmatch(interpreter) and re.fullmatch(r"-[a-z]*c", previous):
            yield from _in_text(word)
        elif previous == "-m" and interpreter.startswith("py"):
            yield word.replace(".", "/") + ".py"
        elif _SCRIPT.fullmatch(word) or (not previous and not word.startswith("-") and "awk" not in interpreter):
            yield word
        else:
            continue
        return
