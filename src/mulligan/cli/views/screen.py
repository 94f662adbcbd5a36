"""Redrawing a whole terminal, as `status --watch` does, with no more than fits on it."""

import io
import sys
from collections.abc import Callable
from contextlib import redirect_stdout

from rich.console import Console
from rich.text import Text

from mulligan.cli import terminal
from mulligan.model.text import plural

_HOME = "\x1b[H"
_ERASE_LINE = "\x1b[2K"
_ERASE_BELOW = "\x1b[J"


class _Capture(io.StringIO):
    """A _Capture stands in for a terminal, so that what is printed on it is wrapped and coloured as usual."""

    def isatty(self) -> bool:
        return True


def capture(show: Callable[[], None]) -> list[str]:
    """Return the lines of the terminal that a function's output would fill, with their colours."""
    with redirect_stdout(_Capture()) as output:
        show()
    console = Console(file=io.StringIO(), force_terminal=True, width=terminal.size(terminal.STDOUT).columns)
    with console.capture() as folded:
        console.print(Text.from_ansi(output.getvalue().rstrip("\n")), overflow="fold")
    return folded.get().splitlines()


def draw(lines: list[str]) -> None:
    """Replace what the terminal shows with as many of the first lines as fit. The cursor stays below them."""
    room = max(1, terminal.size(terminal.STDOUT).lines - 1)
    if len(lines) > room > 1:
        note = f"({plural(len(lines) - room + 1, 'more line')})"
        lines = [*lines[: room - 1], note[: terminal.size(terminal.STDOUT).columns]]
    sys.stdout.write(_HOME + "".join(f"{_ERASE_LINE}{line}\n" for line in lines[:room]) + _ERASE_BELOW)
    sys.stdout.flush()
