"""What a terminal of a given size shows of the live views, as an emulator draws them."""

import os
import pty
import select
import termios
from contextlib import suppress

import pyte
import pytest

from support import until, wait_until

pytestmark = pytest.mark.slow

WIDE = "整列" * 12
SIZES = [(24, 80), (8, 40), (4, 30), (24, 80)]


class Screen:
    """A command that runs on a pseudo-terminal, and what that terminal shows."""

    def __init__(self, project, *args):
        self.fd, theirs = pty.openpty()
        self._screen = pyte.HistoryScreen(80, 24)
        self._stream = pyte.ByteStream(self._screen)
        termios.tcsetwinsize(self.fd, (24, 80))
        project.env |= {"TERM": "xterm", "LANG": "C.UTF-8", "COLUMNS": "200", "LINES": "60"}  # Those are out of date.
        self.process = project.start(*args, stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)

    def resize(self, lines, columns):
        termios.tcsetwinsize(self.fd, (lines, columns))
        self._screen.resize(lines, columns)
        self._screen.erase_in_display(2)

    def lines(self):
        """Return the lines that are not blank."""
        with suppress(OSError):  # Linux's way to say that the other end has closed.
            while select.select([self.fd], [], [], 0.03)[0]:
                self._stream.feed(os.read(self.fd, 65536))
        rows = (self._screen.buffer[y] for y in range(self._screen.lines))
        lines = ("".join(row[x].data for x in range(self._screen.columns)).rstrip() for row in rows)
        return [line for line in lines if line] or [""]

    @property
    def scrolled(self):
        return len(self._screen.history.top)


@pytest.fixture
def screen(project):
    opened = []

    def open_screen(*args):
        opened.append(Screen(project, *args))
        return opened[-1]

    yield open_screen
    for each in opened:
        os.close(each.fd)


def test_watch_keeps_its_headline_on_any_screen_and_at_the_end(project, screen):
    bugs = {f"{WIDE}{kind}": {"run": f"echo '{kind}Error: {WIDE * 2}'; exit 1", "retry": 0} for kind in "ABCDEFG"}
    project.jobs({**bugs, "last": {"run": until("go")}})
    project.start("run", "jobs.yaml")
    wait_until(lambda: project.has(".mulligan/runs/1-jobs/logs") and project.status()["counts"].get("failed") == 7)
    watch = screen("status", "--watch")
    for size in SIZES[:3]:
        watch.resize(*size)
        wait_until(
            lambda: (lines := watch.lines())[0].startswith('Run "jobs" is running') and "more lines" in lines[-1]
        )
    watch.resize(24, 80)
    project.write("go")
    wait_until(lambda: watch.lines()[-1].startswith('Run "jobs" failed'))
    assert watch.process.wait() == 0
    assert any(line.startswith("Once fixed:") for line in watch.lines())


def test_the_live_view_of_a_run_fits_any_screen(project, screen):
    project.jobs({WIDE: {"each": [f"{WIDE}{n}" for n in range(9)], "run": until("go")}}, name=WIDE * 2)
    run = screen("run", "jobs.yaml", "-j", "9")
    for height, width in SIZES:
        run.resize(height, width)
        wait_until(lambda: "9 running" in run.lines()[0] and len(run.lines()) == min(9, height - 1))  # noqa: B023
    scrolled = run.scrolled
    heading = run.lines()[0]
    wait_until(lambda: run.lines()[0] != heading)
    assert run.scrolled == scrolled
