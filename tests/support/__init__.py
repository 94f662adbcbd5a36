"""A directory in which to use the real `mulligan` command."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from textwrap import dedent

import psutil
import pytest

from mulligan.cli.lookup import view_run
from mulligan.ledger.documents import job_documents, run_document
from support.fork_server import Forked

MULLIGAN = [sys.executable, "-m", "mulligan"]
_MARK = "TEST_PROJECT"


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting at line {condition.__code__.co_firstlineno}"
        time.sleep(0.02)
    return result


def lab_is_unavailable(reason):
    (pytest.fail if os.environ.get("MULLIGAN_TESTS_REQUIRE_LABS") else pytest.skip)(reason)


def prepare_lab(name, *argv, **settings):
    done = subprocess.run(argv, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        lab_is_unavailable(f"the {name} lab cannot start here: {done.stderr.strip()[-2000:]}")
    return done.stdout


def exported(text):
    """Return the variables that a lab's `env` prints, as a mapping."""
    return dict(word.split("=", 1) for word in shlex.split(text) if word != "export")


@contextmanager
def lab_directory(script, prefix):
    """Yield a temporary directory for a lab, and afterwards take the lab down and remove the directory.

    Another process does that when its input closes, so it happens even if xdist kills this one after a Ctrl-C.
    """
    directory = tempfile.mkdtemp(prefix=prefix, dir="/tmp")
    teardown = ["sh", "-c", 'cat; "$0" down "$1" && rm -rf "$1"', script, directory]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(teardown, stdin=subprocess.PIPE, start_new_session=True, **quiet):
        yield directory
    assert not os.path.exists(directory), f"the lab in {directory} could not be taken down"


def allocate(megabytes):
    """Return a command that fills that much memory. Over its limit it waits, so that even a slow watchdog sees it.

    It reads its own size, so its memory never grows in place.
    """
    wait = f'time.sleep(30 * (int(os.environ["MULLIGAN_MEMORY_MB"]) < {megabytes}))'
    return f"""{sys.executable} -c 'import os, time; x = b"x" * ({megabytes} << 20); {wait}'"""


def until(flag):
    """Return a command that runs until the file exists."""
    return f"until [ -e {flag} ]; do sleep 0.02; done"


class Project:
    """A Project is a directory in which a test runs the real command. Calling it runs one, and checks its status."""

    def __init__(self, path):
        self.path = path
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("MULLIGAN")}
        self.env[_MARK] = str(path)
        self.env |= dict.fromkeys(["DOCKER_HOST", "CONTAINER_HOST"], "unix:///dev/null")  # Never the machine's own.
        # Without bytecode, compiling would double the cost of each call.
        for name in "PYTHONDONTWRITEBYTECODE", "NO_COLOR", "COLUMNS":
            self.env.pop(name, None)
        self._started = []

    def write(self, name, text=""):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text))
        if text.lstrip().startswith("#!"):
            path.write_text(dedent(text).lstrip())
            path.chmod(0o755)
        return path

    def jobs(self, jobs, **top):
        """Write `jobs.yaml`, with these jobs and top-level keys."""
        self.write("jobs.yaml", json.dumps({"jobs": jobs, **top}, indent=1))

    def lines(self, name):
        path = self.path / name
        return path.read_text().splitlines() if path.exists() else []

    def read(self, name):
        return (self.path / name).read_text()

    def kept(self):
        """Return the contents of every file that was set aside."""
        files = (path for folder in self.path.rglob(".mulligan-kept") for path in folder.rglob("*"))
        ours = ".gitignore", "published-"
        return sorted(path.read_text() for path in files if path.is_file() and not path.name.startswith(ours))

    def has(self, name):
        return (self.path / name).exists()

    def command(self, *argv):
        """Return the arguments with which to start a process for this project."""
        return argv

    def __call__(self, *args, expect=0, cwd=".", **options):
        if options or "PYTHONPATH" in self.env:
            options = {"text": True, **({} if "input" in options else {"stdin": subprocess.DEVNULL}), **options}
            command = self.command(*MULLIGAN, *args)
            done = subprocess.run(command, cwd=self.path / cwd, env=self.env, capture_output=True, **options)
        else:
            forked = Forked(args, self.path / cwd, self.env)
            out, err = forked.communicate()
            done = subprocess.CompletedProcess(args, forked.returncode, out, err)
        assert expect is None or done.returncode == expect, f"{done.returncode}\n{done.stdout}\n{done.stderr}"
        assert "mulligan/cli/" not in str(done.stderr), done.stderr  # A traceback of our own.
        return done

    def start(self, *args, patch=None, **options):
        """Start a `mulligan` command in the background, and return its process. `patch` is Python that runs first."""
        command = [sys.executable, "-c", f"{patch}; import mulligan.__main__"] if patch else MULLIGAN
        return self.start_program(*command, *args, **options)

    def start_program(self, *argv, **options):
        """Start any program in the background, and return its process."""
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = self.command(*argv)
        self._started.append(subprocess.Popen(command, cwd=self.path, env=self.env, **streams | options))
        return self._started[-1]

    def status(self, *args):
        """Return what `mulligan status --json` prints. Without arguments, that is only what the ledger has.

        Tests ask so often that the plain case is answered in this process, by the command's own code.
        """
        if args or "MULLIGAN_STATE" in self.env:
            return json.loads(self("status", "--json", *args).stdout)
        with view_run(str(self.path / ".mulligan"), None) as (_, store), store.transaction(writes=False):
            return json.loads(json.dumps({**run_document(store), "jobs": list(job_documents(store))}))

    def states(self):
        return {job["name"]: job["state"] for job in self.status()["jobs"]}

    def job(self, name):
        return next(job for job in self.status()["jobs"] if job["name"] == name)

    def history(self, name, field):
        """Return one field of each of a job's attempts, from the oldest."""
        return [attempt[field] for attempt in self.job(name)["attempts"]]

    def sizes(self, name, dimension):
        return [resources[dimension] for resources in self.history(name, "resources")]

    def processes(self):
        """Return the live processes that descend from this project's commands, whoever their parents are now."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARK) == str(self.path) and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def supervisor(self):
        """Return the process of the project's one local supervisor, which is known by the journal that it has open."""
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                if "supervisor.main" in " ".join(process.cmdline()):
                    found += [process for file in process.open_files() if file.path.endswith("/journal")]
        [supervisor] = found
        return supervisor

    def wait_for_rest(self):
        """Wait until every process that this project's commands started has ended."""
        wait_until(lambda: not self.processes())

    def close(self):
        while processes := self.processes():
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
        for started in self._started:
            with suppress(BrokenPipeError), started:
                pass


def logged(command="true", **keys):
    """Return the keys of a job that first writes its name to the file `ran`."""
    return {"run": f'echo "$MULLIGAN_JOB" >> ran; {command}', **keys}


def would_run(project):
    """Return the reason that `check` gives for each job that would run now."""
    jobs = json.loads(project("check", "jobs.yaml", "--json").stdout)["jobs"]
    return {job["name"]: job["reason"] for job in jobs if job["would_run"]}
