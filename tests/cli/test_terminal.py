"""What a real terminal is sent."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from support import until


class Terminal:
    """A command that runs on a pseudo-terminal."""

    def __init__(self, project, *args, patch=None):
        self.fd, theirs = pty.openpty()
        project.env = {"COLUMNS": "120"} | project.env | {"TERM": "xterm"}
        self.process = project.start(*args, patch=patch, stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)
        self.seen = b""

    def read_until(self, text=None):
        with suppress(OSError):  # Linux's way to say that the other end has closed.
            while (text is None or text not in self.seen) and (chunk := os.read(self.fd, 4096)):
                self.seen += chunk
        return self.seen


@pytest.fixture
def terminal(project):
    opened = []

    def open_terminal(*args, **options):
        opened.append(Terminal(project, *args, **options))
        return opened[-1]

    yield open_terminal
    for screen in opened:
        os.close(screen.fd)


def test_progress_is_live_and_names_are_not_markup(project, terminal):
    project.jobs({"[red]job": {"run": until("go")}})
    screen = terminal("run", "jobs.yaml")
    screen.read_until(b"1 running")
    assert b"[red]job  local  attempt 1" in screen.read_until(b"attempt 1")
    project.write("go")
    assert b"1 succeeded" in screen.read_until()
    assert screen.process.wait() == 0


def test_a_threads_debug_lines_go_whole_above_the_live_view(project, terminal):
    project.jobs({"job": {"run": until("go")}})
    project.write(
        "backend_thread.py",
        """
        import os, threading, time
        from mulligan import debug

        def log():
            while not os.path.exists("log-now"):
                time.sleep(0.01)
            for number in range(20):
                debug.log("svc", f"[red]{'wide ' * 40}{number}")

        threading.Thread(target=log, daemon=True).start()
        """,
    )
    screen = terminal("run", "jobs.yaml", "-v", patch="import backend_thread")
    screen.read_until(b"1 running")
    project.write("log-now")
    screen.read_until(b"wide 19")
    project.write("go")
    # Each line first erases the view's last line, so that the view can be drawn again below it.
    numbers = re.findall(rb"\x1b\[2K\d\d:\d\d:\d\d svc: \[red\](?:wide ){40}(\d+)\r\n", screen.read_until())
    assert list(map(int, numbers)) == list(range(20))


def test_a_log_keeps_its_colours_and_loses_its_commands(project, terminal):
    project.jobs({"job": {"run": r"printf '\033[31mred\033[2J\033]0;title\007 \033c\n'"}})
    project("run", "jobs.yaml")
    assert b"\x1b[31mred \\x1bc\r\n" in terminal("logs", "job").read_until()


def test_a_single_command_can_prompt(terminal):
    screen = terminal("run", "--", "sh", "-c", 'printf "name? "; read name; echo "hello $name"')
    screen.read_until(b"name? ")
    os.write(screen.fd, b"you\n")
    assert b"hello you" in screen.read_until()


def test_no_color_and_a_narrow_terminal(project, terminal):
    project.jobs(
        {"a job with a rather long name": {"run": "echo 'ValueError: " + "wide " * 30 + "'; exit 1", "retry": 0}}
    )
    project("run", "jobs.yaml", expect=1)
    assert b"\x1b[" in terminal("why").read_until()
    project.env |= {"NO_COLOR": "1", "COLUMNS": "50"}
    for command in "why", "status":
        screen = terminal(command).read_until().decode()
        assert "\x1b" not in screen
        assert screen.count("wide") >= 20
        assert max(len(line) for line in screen.splitlines() if "mulligan " not in line) <= 50


def test_a_suggested_command_is_not_wrapped(project, terminal):
    name = "a-name-that-is-much-too-long-for-so-narrow-a-terminal"
    project.jobs({name: {"run": "false", "retry": 0}})
    project("run", "jobs.yaml", expect=1)
    project.env["COLUMNS"] = "40"
    assert f"  mulligan logs {name}\r\n".encode() in terminal("status").read_until()


@pytest.mark.slow
def test_bash_completes_commands_and_jobs(project):
    project.jobs({"align": {"each": ["a", "b"], "run": "true"}})
    project("run", "jobs.yaml")
    project.env["PATH"] = os.path.dirname(sys.executable) + os.pathsep + project.env["PATH"]
    script = """eval "$(mulligan completion bash)"
        COMP_WORDS=(mulligan "$@") COMP_CWORD=$#; _mulligan_completion mulligan; echo "${COMPREPLY[@]}" """

    def offers(*words):
        return subprocess.check_output(["bash", "-c", script, "-", *words], cwd=project.path, env=project.env).split()

    assert offers("ru") == [b"run", b"runs"]
    assert offers("why", "al") == [b"align"]
    assert offers("logs", "align/") == [b"align/a", b"align/b"]


def test_wide_characters_are_aligned_and_wrapped_by_their_width(project, terminal):
    project.jobs({"整列": {"run": f"echo 'KeyError: {'整列 ' * 20}'; exit 1", "retry": 0}, "abcd": {"run": "true"}})
    project("run", "jobs.yaml", expect=1)
    project.env |= {"NO_COLOR": "1", "COLUMNS": "60", "LANG": "C.UTF-8"}
    lines = terminal("status").read_until().decode().replace("整列", "WIDE").splitlines()
    assert max(map(len, lines)) <= 60
    assert [line[:12] for line in lines[2:4]] == ["  WIDE  fail", "  abcd  succ"]
