"""A pool of processes, so that several simulations run at once. None of them outlives the command."""

import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import active_children, parent_process

_MAX_WORKERS = 5  # One for each of mulligan's own policies. A login node has many cores, and many other users.


@contextmanager
def worker_pool() -> Iterator[Executor]:
    """Yield a pool whose work is abandoned, and whose temporary files are removed, if the block is interrupted."""
    workers = min(_MAX_WORKERS, os.cpu_count() or 1)
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(workers, initializer=_prepare_worker, initargs=(scratch,)) as pool,
    ):
        try:
            yield pool
        except BaseException:
            for worker in active_children():
                worker.kill()
            raise


def _prepare_worker(scratch: str) -> None:
    """Leave Ctrl-C and the temporary files to the parent, and exit if that is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tempfile.tempdir = scratch
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = parent_process()
    assert parent
    parent.join()
    os._exit(1)
