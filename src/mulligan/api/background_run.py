"""An open run that is driven on a thread. The Executor and the plugins for other tools are built on it.

    with BackgroundRun({"pools": {"cluster": {"backend": "slurm"}}}, name="nightly") as run:
        outcome = run.submit("align/1", {"run": "./align.sh 1"}, group="align").result()
        print(outcome.succeeded, outcome.why)

Callers only leave requests, which a `RunServer` in the controller's thread carries out together between two
steps. Futures are settled on a second thread, so that a slow callback never holds the run up.
"""

import json
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from itertools import count
from math import inf
from queue import SimpleQueue
from typing import Any, Self

from msgspec.structs import replace

from mulligan.api.job_futures import JobFuture, JobOutcome
from mulligan.api.job_requests import Again, Requests, Submission
from mulligan.api.job_requests import RunClosedError as RunClosedError
from mulligan.api.logging_observer import LoggingObserver
from mulligan.api.run_server import RunServer
from mulligan.api.runs import check_name
from mulligan.engine.client import read_job
from mulligan.engine.open_run import Caller, OpenRun
from mulligan.ledger.directory import choose_state_directory
from mulligan.model.errors import InputError
from mulligan.model.jobs import JobSpec, PlanSource
from mulligan.spec.nodes import as_written

Settings = Mapping[str, Any] | str | os.PathLike[str]

_log = logging.getLogger("mulligan")


class BackgroundRun:
    """A BackgroundRun takes jobs from any thread, and gives a future for each.

    A run with a `name` is continued by the next program that opens it. That run then holds only the jobs which the new
    program asks for: one that has succeeded is not run again, a live one is adopted, and any other gets fresh budgets.
    Live jobs that nobody has asked for by `close` are cancelled.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        name: str | None = None,
        label: str = "jobs",
        state: str | os.PathLike[str] | None = None,
        slots: int | None = None,
        fresh: bool = False,
        max_running: int | None = None,
        patience: float = inf,
    ) -> None:
        """Open the run, or raise why it cannot be opened. Its warnings go to the logger `mulligan`.

        `settings` has the top-level keys of a jobs file without `jobs`, or is the path of such a file. Without a `name`
        the run is a new one, which is listed under `label`. With `fresh`, a new run replaces the last of its name.
        `max_running` limits the attempts in all pools together. Once a job that is new to the run has waited for
        `patience` seconds, in which nothing else was asked for, the live jobs that nobody has asked for make way.
        """
        check_name(name)
        source = replace(source_of(settings or {}, name or label), max_running=max_running, is_from_program=True)
        self.state_directory = choose_state_directory(state)
        open_run = partial(OpenRun.open, fresh=fresh) if name else OpenRun.start
        self._open = partial(open_run, source, self.state_directory, Caller(observer=LoggingObserver()), slots=slots)
        self._requests = Requests()
        self._notices = SimpleQueue[Callable[[], None] | None]()
        self._notifier = threading.Thread(target=self._notify, name="mulligan-futures", daemon=True)
        opened = Future[OpenRun]()
        control = partial(self._control, opened, slots, patience)
        threading.Thread(target=control, name="mulligan-controller", daemon=True).start()
        self._run = opened.result()

        self.id = self._run.store.id
        self.plan = self._run.plan
        self.directory = self._run.store.layout.directory  # The run's own, which `mulligan clean` removes with it.
        self.command = self._run.store.command  # It gives the command line that applies a verb to this run.
        self.ended = Future[None]()  # It is done once the controller has left, and every job's future is settled.
        self._notifier.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            self.detach()
        else:
            self.close()

    def submit(
        self,
        name: str,
        keys: Mapping[str, Any],
        group: str | None = None,
        *,
        again: Again = False,
        conclude: Callable[[JobOutcome], Any] = lambda outcome: outcome,
        prevent_start: Callable[[], bool] | None = None,
    ) -> JobFuture[Any]:
        """Ask for a job with these keys of the jobs file. Keys that are wrong raise InputError at once.

        The future gives a JobOutcome, also if the job gives up, or else what `conclude` makes of that. It raises if the
        run refuses the job or loses its controller. New keys for a known name count as an edit. With `again`, a job
        that has already succeeded runs again, and a live one is still adopted. `again` may be a test of its outcome.
        """
        job, keys = read_job(self.plan, name, as_written(keys, name), group)
        future = JobFuture(name, conclude, self.cancel, prevent_start, is_launched=name in self._requests.inherited)
        with self._requesting() as requests:
            if requests.error or requests.is_closing:
                raise RunClosedError(str(requests.error or f'"{self.plan.name}" is closed, so it takes no more jobs.'))
            if name in requests.futures and not requests.futures[name].cancelled():
                raise InputError(f'"{name}" has already been asked for, and has not finished.')
            requests.futures[name] = future
            requests.cancellations.discard(name)
            requests.submissions.append(Submission(job, keys, again, future))
        return future

    def usual_spec(self) -> JobSpec:
        """Return the spec of a job that has only the defaults, or raise InputError if those leave it nowhere to run."""
        return read_job(self.plan, "a call", {"run": "true"}, None)[0].spec

    def open_group(self, name: str) -> str:
        """Return a group of this name, numbered if the last one was held. The program may have mended the cause."""
        groups = (f"{name} ({number})" if number > 1 else name for number in count(1))
        with self._requests.lock:
            return next(group for group in groups if group not in self._requests.held_groups)

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Add the jobs that are submitted within the block in one transaction, so that Slurm gets them as an array."""
        with self._requesting() as requests:
            requests.open_batches += 1
        try:
            yield
        finally:
            with self._requesting() as requests:
                requests.open_batches -= 1

    def flush(self) -> None:
        """Wait until the jobs that have been asked for are in the ledger, and those with room have been launched."""
        barrier = threading.Event()
        with self._requesting() as requests:
            if requests.error:
                return
            requests.barriers.append(barrier)
        barrier.wait()

    def cancel(self, name: str) -> None:
        """Stop a job, even if it is running. Its future is settled once it has stopped."""
        with self._requesting() as requests:
            requests.cancellations.add(name)

    def cancel_pending(self) -> None:
        """Cancel the future of each job that cannot start at once."""
        self.flush()
        with self._requesting() as requests:
            pending = list(requests.futures.values())
        with self.batch():
            for future in pending:
                future.cancel()

    def close(self, *, cancel: bool = False, wait: bool = True, is_complete: bool = True) -> None:
        """Take no more jobs, and end the run once they have all finished. With `cancel`, stop them all first.

        A program that failed before it had asked for all of its jobs is not `is_complete`. It waits for its own, and
        leaves an earlier program's live jobs running.
        """
        with self._requesting() as requests:
            if not requests.is_closing:
                requests.is_complete = is_complete
            requests.is_closing = True
            if cancel:
                requests.cancellations.update(requests.futures)
        if wait:
            self._join()

    def detach(self) -> None:
        """Leave as Ctrl-C would: local attempts are stopped, others run on, and unfinished futures raise."""
        with self._requesting() as requests:
            requests.is_closing = True
            requests.must_interrupt = True
        self._join()

    def leave(self) -> bool:
        """Give the run up with every attempt running on, and return whether it has jobs for another controller."""
        self.flush()
        with self._requesting() as requests:
            requests.must_leave = bool(requests.futures)
        self.close()
        return requests.must_leave

    @contextmanager
    def _requesting(self) -> Iterator[Requests]:
        """Hold the requests' lock for the block, and then wake the controller."""
        with self._requests.lock:
            yield self._requests
        if not self._requests.open_batches:
            self._run.wake()

    def _join(self) -> None:
        if threading.current_thread() is not self._notifier:
            self._notifier.join()

    def _notify(self) -> None:
        for notice in iter(self._notices.get, None):
            notice()
            del notice  # It would keep the last future and its result alive.
        self.ended.set_result(None)

    def _control(self, opened: Future[OpenRun], slots: int | None, patience: float) -> None:
        """Open the run and drive it. However that ends, no future is left waiting."""
        requests = self._requests
        try:
            with self._open() as run, run.client() as client:
                if run.plan.jobs:
                    raise InputError("These are settings, so they cannot have jobs of their own. Remove `jobs`.")
                server = RunServer(run, client, requests, self._notices.put, patience)
                server.take_over(slots)
                opened.set_result(run)
                error = server.serve()
        except BaseException as failure:
            if not opened.done():
                opened.set_exception(failure)
                return
            error = RunClosedError(f'The controller of "{opened.result().plan.name}" has stopped: {failure}')
            error.__cause__ = failure
            _log.error(error)
        with requests.lock:
            requests.error = error
            for future in requests.futures.values():
                self._notices.put(partial(future.settle, error))
            requests.futures.clear()
            for barrier in requests.barriers:
                barrier.set()
        self._notices.put(None)


def source_of(settings: Settings, name: str) -> PlanSource:
    """Return the source of a run that has these settings, and no jobs of its own."""
    if isinstance(settings, Mapping):
        document = json.dumps(as_written(settings, "the settings"))
        return PlanSource(os.getcwd(), document=document, name=name, accepts_jobs=True)
    return PlanSource(os.getcwd(), file=os.fspath(settings), name=name, accepts_jobs=True)
