"""The live view of a run on a terminal: a bar, the counts, and the attempts that have run longest."""

import time
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from itertools import islice
from threading import RLock
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from mulligan import debug
from mulligan.cli.terminal import STDERR, align_columns, size
from mulligan.ledger.documents import describe_counts
from mulligan.ledger.records import AttemptRecord, JobRecord
from mulligan.model.resources import format_duration
from mulligan.model.states import ENDED, JobState
from mulligan.model.text import printable

_REDRAW_INTERVAL = 0.2
_MAX_ATTEMPTS_SHOWN = 8
_BAR_WIDTH = 24
_MIN_BAR_WIDTH = 8


class LiveView:
    """A LiveView keeps a run's progress at the foot of standard error, and prints lines above it.

    It ignores errors in writing, so that the run goes on once the terminal has gone, as it does under `disown`.
    """

    def __init__(self, run_name: str) -> None:
        self._run_name = run_name
        self._live = Live(
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            vertical_overflow="crop",
        )
        self._lock = RLock()  # The backends' threads print the debug log while the controller's thread redraws.
        self._exit_stack = ExitStack()
        self._started_at = time.monotonic()
        self._drawn_at = self._started_at

    def __enter__(self) -> Self:
        self._exit_stack.enter_context(debug.redirected_to(self.print_line))
        with self._lock:
            self._live.start()
            self._live.console.show_cursor()  # A kill would otherwise leave it hidden.
        return self

    def __exit__(self, *_: object) -> None:
        with self._exit_stack, self._lock, suppress(OSError):
            self._live.stop()

    def print_line(self, line: str) -> None:
        """Print a line above the view. Any thread may call this."""
        with self._lock, suppress(OSError):
            self._live.console.print(Text(printable(line)), soft_wrap=True)

    def redraw(self, counts: Counter[JobState], live: Iterable[tuple[JobRecord, AttemptRecord]]) -> None:
        """Draw the counts and the first of the live attempts, unless the view was drawn a moment ago."""
        now = time.monotonic()
        if now - self._drawn_at < _REDRAW_INTERVAL:
            return
        self._drawn_at = now
        width, height = size(STDERR)
        heading = self._heading(counts, now - self._started_at, width)
        with self._lock, suppress(OSError):
            console = self._live.console
            console.size = width, height
            room = height - 1 - len(console.render_lines(heading))
            rows = [_attempt_row(*pair) for pair in islice(live, max(0, min(room, _MAX_ATTEMPTS_SHOWN)))]
            lines = [Text(line, "dim", no_wrap=True, overflow="ellipsis") for line in align_columns(rows)]
            self._live.update(Group(heading, *lines), refresh=True)

    def _heading(self, counts: Counter[JobState], seconds: float, width: int) -> Table | Text:
        """Return the run's name, a bar and the counts. In a narrow terminal the bar shrinks, and then goes."""
        name = Text(printable(self._run_name), "bold")
        name.truncate(max(1, width // 3), overflow="ellipsis")
        words = Text(f"{describe_counts(counts)} ({format_duration(int(seconds))})")
        bar_width = min(_BAR_WIDTH, width - name.cell_len - words.cell_len - 2)
        if bar_width < _MIN_BAR_WIDTH:
            return Text.assemble(name, " ", words)
        heading = Table.grid(padding=(0, 1))
        heading.add_row(name, ProgressBar(counts.total() or 1, sum(counts[state] for state in ENDED), bar_width), words)
        return heading


def _attempt_row(job: JobRecord, attempt: AttemptRecord) -> list[str]:
    elapsed = format_duration(max(0, int(time.time() - attempt.started))) if attempt.started else "queued"
    return [job.name, attempt.pool, f"attempt {attempt.number}", elapsed]
