"""Driving a state directory's Slurm jobs while more of them arrive."""

import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from math import inf

from mulligan.adoption.inbox import Inbox
from mulligan.adoption.intake import Intake
from mulligan.backends.slurm.commands import SlurmCommandError
from mulligan.engine.controller import Mode
from mulligan.engine.graph import JobNode
from mulligan.engine.observer import Observer
from mulligan.engine.open_run import Caller, OpenRun
from mulligan.ledger.lease import is_driven
from mulligan.ledger.records import RunRecord
from mulligan.model.errors import BusyError
from mulligan.model.states import JobState, RunState

_IDLE_INTERVAL = 0.2
_OUTAGE_INTERVAL = 5.0
_HANDOVER_TIME = 2.0  # `mulligan retry` reopens a run a moment before it takes the lease.


class ServerObserver(Observer):
    """A ServerObserver takes new jobs in at each tick of a controller. Mix it into an observer that shows progress."""

    def __init__(self, take_in: Callable[[], None], **keywords: object) -> None:
        super().__init__(**keywords)
        self._take_in = take_in

    def on_tick(self, counts: Counter[JobState], live: Collection[JobNode]) -> None:
        super().on_tick(counts, live)
        self._take_in()


class Server:
    """A Server takes new jobs in, and is their run's controller whenever nobody else is.

    `look_for_jobs` adds any jobs other than those of the inbox. It is called several times a second.
    """

    def __init__(
        self,
        intake: Intake,
        caller: Caller,
        make_observer: Callable[[Callable[[], None]], ServerObserver],
        look_for_jobs: Callable[[], None] | None = None,
    ) -> None:
        self._intake = intake
        self._inbox = Inbox(intake)
        self._caller = caller
        self._make_observer = make_observer
        self._look_for_jobs = look_for_jobs
        self._quiet_until = -inf

    @property
    def is_idle(self) -> bool:
        """Whether there is no new submission, and no unfinished run."""
        return self._inbox.is_empty and not self._unfinished()

    def do_what_is_due(self) -> None:
        """Take in the jobs that there are now, act on those that have failed, and return."""
        self._take_in()
        for run in self._unfinished():
            self._drive(run, Mode.ONCE)

    def serve(self, linger: float) -> None:
        """Go on until there has been nothing to do for `linger` seconds."""
        busy_at = time.monotonic()
        driven_at = -inf
        while True:
            added = len(self._intake.added)
            self._take_in()
            for run in self._unfinished():
                if is_driven(self._intake.ledger.store_of(run), run):
                    driven_at = time.monotonic()
                elif len(self._intake.added) > added or time.monotonic() - driven_at > _HANDOVER_TIME:
                    self._drive(run, Mode.UNTIL_DONE)
                busy_at = time.monotonic()
            if not self._unfinished():
                driven_at = time.monotonic()
            if time.monotonic() - busy_at >= linger and self.is_idle:
                return
            time.sleep(_IDLE_INTERVAL)

    def _unfinished(self) -> list[RunRecord]:
        return [run for run in self._intake.runs() if run.state is RunState.RUNNING]

    def _drive(self, record: RunRecord, mode: Mode) -> None:
        ledger = self._intake.ledger
        with suppress(BusyError), OpenRun.resume(ledger, ledger.store_of(record), self._caller) as run:
            run.drive(mode, self._make_observer(self._take_in if mode is Mode.UNTIL_DONE else lambda: None))

    def _take_in(self) -> None:
        if time.monotonic() < self._quiet_until:
            return
        try:
            self._inbox.take_in_if_due()
            if self._look_for_jobs:
                self._look_for_jobs()
        except SlurmCommandError:  # A controller says so when it meets the same outage.
            self._quiet_until = time.monotonic() + _OUTAGE_INTERVAL
