"""Running a user's Python program in a project."""

import subprocess
import sys


def start_program(project, *args, **options):
    """Start Python with these arguments, and return its process."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        project.command(sys.executable, *args), cwd=project.path, env=project.env, **streams | options
    )


def run_program(project, *args, expect=0):
    """Run Python to its end, and return what it printed on standard output, or on standard error if it is to fail."""
    with start_program(project, *args) as process:
        try:
            out, err = process.communicate()
        finally:
            process.kill()  # After a timeout, leaving the block would wait for it.
    assert process.returncode == expect, f"{process.returncode}\n{out}\n{err}"
    return err if expect else out.strip()
