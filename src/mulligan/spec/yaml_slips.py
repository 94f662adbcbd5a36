"""Finding commands that are valid YAML, but that YAML reads otherwise than they were plainly meant."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from mulligan.model.text import quoted

COMMAND_KEYS = frozenset({"run", "cleanup", "on_give_up", "notify"})

_QUOTED = r"""(?s)\\.|"(?:\\.|[^"\\])*+"|'[^']*+'"""
_COMMENT_THAT_IS_CODE = r"""\s+#(?:[0-9]|\s+[>|]\s|[^\s#].*(?:\s[>|]|&&|\$))"""
_CONTINUED_LINE = r".*(?:[|&;({,]|\b(?:do|then|else)|\s--?[\w-]+)"
_COMMAND_WORD = r"(?:\.{0,2}/\S+|[A-Za-z][\w-]*(?:\.sh)?)(?!\S)"
_BUILT_INS = ("cd", "export", "source", "module", "set", "conda")


def cut_command(command: str, rest_of_line: str) -> Iterator[str]:
    """Yield a message if the comment after an unquoted command looks like a part of it."""
    if not rest_of_line.lstrip().startswith("#"):
        return
    has_open_quote = re.search("[\"']", re.sub(_QUOTED, "", command))
    if has_open_quote or re.match(_COMMENT_THAT_IS_CODE, rest_of_line):
        problem = f"{quoted(rest_of_line.strip())} is a comment, so the command is only {quoted(command)}."
        yield f"{problem} To keep it, write the command under `|`, with the # inside the shell's quotes."


def joined_commands(lines: Sequence[str], is_aligned: bool) -> Iterator[str]:
    """Yield a message if lines that YAML joins look like several commands. `is_aligned` ones start in one column."""
    from shutil import which

    for above, line in pairwise(line.strip() for line in lines):
        word = re.match(_COMMAND_WORD, line)
        first_above = above.partition(" ")[0]
        follows_whole_command = first_above in _BUILT_INS and not re.search("[;&|]", above)
        is_known = word and (word[0] in (*_BUILT_INS, first_above) or which(word[0]))
        is_command = word and (is_aligned or follows_whole_command or is_known)
        if above.endswith("\\") or (above and is_command and not re.fullmatch(_CONTINUED_LINE, above)):
            yield f"YAML joins {quoted(line)} to the line above it. To keep the lines apart, write them under `|`."
            return
