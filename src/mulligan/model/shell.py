"""Reading a shell command closely enough to tell which files it runs and which it appends to."""

import re
import shlex
from collections.abc import Iterator, Mapping

_SEPARATORS = "();|&\n"
_OPERATORS = f"{_SEPARATORS}<>"
_OPERATOR = re.compile(r"&>>?|>>|>[|&]?|<+&?|&&|\|\||.", re.DOTALL)
_COMMENT = re.compile(r"""\\.|"(?:\\.|[^"\\])*+"|'[^']*+'|(?P<comment>(?<!\S)#[^\n]*+)""", re.DOTALL)
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
_CONDITIONS = frozenset({"if", "case", "||", "&&"})


def tokens(text: str) -> Iterator[str]:
    """Yield a command's words, without their quotes, and its operators, as far as it can be read."""
    plain = _COMMENT.sub(lambda match: "" if match["comment"] or match[0] == "\\\n" else match[0], text)
    lexer = shlex.shlex(plain, posix=True, punctuation_chars=_OPERATORS)
    lexer.whitespace = " \t\r"
    lexer.whitespace_split = True
    lexer.commenters = ""
    try:
        for token in lexer:
            yield from [token] if token.strip(_OPERATORS) or not token else _OPERATOR.findall(token)
    except ValueError:  # A quote is not closed, as happens in a here-document.
        return


def simple_commands(text: str) -> Iterator[list[str]]:
    """Yield the words of each program that a command starts, without their redirections."""
    words: list[str] = []
    is_target = False
    for token in tokens(text):
        if token and not token.strip(_SEPARATORS):
            yield words
            words = []
        elif not (is_target or _is_redirection(token)):
            words.append(token)
        is_target = _is_redirection(token)
    yield words


def appended_files(text: str, variables: Mapping[str, str]) -> set[str]:
    """Return the files that a command appends to, other than those that it is sure to have emptied first."""
    known = dict(variables)
    appended: set[str] = set()
    emptied: set[str] = set()
    is_conditional = False
    is_tee = False
    previous = ""
    for token in tokens(text):
        word = _VARIABLE.sub(lambda match: known.get(match[1] or match[2], match[0]), token)
        if previous in (">>", "&>>") or (is_tee and previous in ("-a", "--append")):
            appended |= {word} - emptied
        elif previous in (">", "&>", ">|") and not is_conditional:
            emptied.add(word)
        elif assignment := _ASSIGNMENT.fullmatch(word):
            known[assignment[1]] = assignment[2]
        is_conditional |= token in _CONDITIONS
        is_tee = token == "tee" or (is_tee and token.startswith("-"))
        previous = token
    return appended


def _is_redirection(token: str) -> bool:
    return bool(token) and not token.strip("<>&|") and ("<" in token or ">" in token)
