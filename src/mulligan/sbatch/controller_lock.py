"""Keeping to one detached controller for a state directory's submissions, without ever leaving one unseen.

A submitter first fills the inbox, and then looks at the lock. A controller that is leaving first gives the lock up, and
then looks at the inbox. So one of the two always sees the other.
"""

import fcntl
import os

from mulligan import detached
from mulligan.private_files import open_privately
from mulligan.sbatch.submissions import home_of, make_home


def try_lock(state_directory: str) -> int | None:
    """Take the lock and return its descriptor, or return None if a controller has it."""
    fd = open_privately(os.path.join(home_of(state_directory), "controller.lock"), os.O_RDWR | os.O_CREAT)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    return fd


def log_of(state_directory: str) -> str:
    return os.path.join(home_of(state_directory), "controller.log")


def ensure_controller(state_directory: str) -> None:
    """Start a controller unless there is one. It inherits the lock, so no second one starts while it loads."""
    make_home(state_directory)
    fd = try_lock(state_directory)
    if fd is not None:
        arguments = ["adopt", f"--state={state_directory}", f"--lock-fd={fd}"]
        detached.start(arguments, log_of(state_directory), os.sep, pass_fds=[fd])
        os.close(fd)
