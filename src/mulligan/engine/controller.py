"""The controller: the loop that drives one run.

Each step gathers what the backends report, makes one transaction of all that follows from it, and only then acts.
So a crash at any instant leaves either nothing, or an intent that the next controller asks the backend about.
Other commands change the ledger directly and raise the run's revision, which makes the controller load it all again.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, auto
from math import inf

from mulligan.backends.base import BackendContext, Blocked, Ended, Notice, Stdin, Update
from mulligan.engine import runs
from mulligan.engine.backend_set import BackendSet
from mulligan.engine.environment import Environment, Waker
from mulligan.engine.hooks import run_ended_message
from mulligan.engine.loader import LoadedRun, RunLoader
from mulligan.engine.observer import Observer, PendingEvents
from mulligan.engine.operations import cancel_run
from mulligan.engine.plans import unreadable_warning
from mulligan.engine.results.staleness import CheckMode
from mulligan.engine.secrets import safe_text
from mulligan.engine.state import LiveRun
from mulligan.ledger.lease import Lease, is_driven
from mulligan.ledger.records import AttemptRecord, RunRecord
from mulligan.ledger.run_store import RunStore
from mulligan.ledger.sharing import Publisher
from mulligan.model.errors import BusyError, InputError
from mulligan.model.jobs import Plan
from mulligan.model.states import JobState, RunState, Stop

_ONCE_LAUNCH_PERIOD = 5.0  # Brief jobs would otherwise keep making room for more, and `--once` would never return.
_LINGER_TIMEOUT = 5.0  # How long a controller that is about to exit waits for hooks and paced launches.
_STOP_TIMEOUT = 6.0  # How long it waits for remote attempts to stop.
_CANCEL_TIMEOUT = 40.0  # The same, when to stop them is its whole purpose.
_OTHER_RUNS_INTERVAL = 3.0


class Mode(Enum):
    """What a controller does, and when it exits."""

    UNTIL_DONE = auto()  # Drive the run to its end.
    SERVE = auto()  # The same, but stay for jobs that may yet be added, until `stop_serving` is called.
    ONCE = auto()  # Launch what is due, and exit.
    RECONCILE = auto()  # Launch no job. Record what has ended, see cancelled attempts to their end, and exit.
    WATCH = auto()  # Launch no job, and exit when none is live, keeping the lease.


_ATTENDED_MODES = (Mode.UNTIL_DONE, Mode.SERVE)
_LAUNCHING_MODES = (*_ATTENDED_MODES, Mode.ONCE)


class Controller:
    """A Controller drives one run, for as long as its mode says. Its caller holds the run's lease."""

    def __init__(
        self,
        store: RunStore,
        lease: Lease,
        plan: Plan | None,
        mode: Mode,
        observer: Observer,
        environment: Environment,
        stdin: Stdin | None = None,
        waker: Waker | None = None,
    ) -> None:
        """Prepare to drive a run. Without a plan, the mode must be RECONCILE."""
        self._store = store
        self._lease = lease
        self._mode = mode
        self._observer = observer
        self._environment = environment
        self._waker = waker
        self._events = PendingEvents(observer)
        self._publisher = Publisher(store)

        record = store.run()
        unattended = mode in (Mode.ONCE, Mode.RECONCILE)
        self._backends = BackendSet(
            environment, lambda name: BackendContext(store.layout.backend(name), record.slots, unattended, stdin)
        )
        self._is_single_command = record.source.is_single_command
        self._loader = RunLoader(store, lease, plan, self._backends, environment, self._events)

        self._interrupts = 0
        self._interrupts_handled = 0
        self._must_stop_serving = False
        self._has_unchecked_ends = False  # An attempt has ended since the jobs file was last read.
        self._refusal_to_end: InputError | None = None  # It is raised once the step has been committed.
        self._launches_until = inf
        self._has_had_last_round = False
        self._exiting_since = inf
        self._lingers_until = inf
        self._next_look_at_other_runs = 0.0

    def interrupt(self) -> None:
        """Stop local attempts and exit.

        A second call exits without waiting for them. It is safe in a signal handler.
        """
        self._interrupts += 1

    def stop_serving(self) -> None:
        """Let a run in SERVE mode end once its jobs have. It is safe in any thread."""
        self._must_stop_serving = True

    def run(self) -> None:
        """Take the run over, and step it until it is time to exit."""
        is_all_recorded = False
        try:
            self._commit(self._take_over)
            self._step(self._backends.updates())
            if self._mode is Mode.ONCE:
                self._launches_until = self._environment.now() + _ONCE_LAUNCH_PERIOD
            self._reconcile_awaited_runs()
            while not self._try_exit():
                self._wait()
                updates = self._backends.updates()
                if updates or self._has_work():
                    self._step(updates)
                self._reconcile_awaited_runs()
                self._publisher.publish_if_due()
                self._observer.on_tick(self._run.graph.counts, self._run.live.values())
            is_all_recorded = self._run.has_plan
        finally:
            self._backends.close(is_all_recorded)

    @property
    def _loaded(self) -> LoadedRun:
        return self._loader.current

    @property
    def _run(self) -> LiveRun:
        return self._loader.current.run

    def _take_over(self) -> None:
        """Load the run, and have the backends adopt the attempts and hooks that are live."""
        if self._mode in _ATTENDED_MODES:
            self._loader.load_first(CheckMode.ATTENDED)
            for warning in self._run.results.warnings():
                self._events.message(warning)
        else:
            self._loader.load_first(CheckMode.UNATTENDED if self._mode is Mode.ONCE else CheckMode.MARK_ONLY)
        if self._mode is Mode.RECONCILE:
            self._lease.release()
        handles = [self._run.handle_of(node, attempt) for node, attempt in self._run.live_attempts()]
        self._backends.adopt([*handles, *self._loaded.hooks.handles()])

    # One step.

    def _step(self, updates: Sequence[Update]) -> None:
        self._commit(lambda: self._advance(updates, self._environment.now()))
        if self._refusal_to_end:
            raise self._refusal_to_end

    def _commit(self, work: Callable[[], None]) -> None:
        """Do some work in one transaction, and only then send its requests, delete its files and report its events."""
        with self._store.transaction():
            work()
            self._run.outputs.record_deletions()
            self._run.save_jobs()
            if self._lease.needs_renewing:
                self._lease.renew()
        self._publisher.has_news = True
        self._backends.flush()
        self._run.outputs.delete_obsolete()
        if self._run.has_plan:
            for remark in self._run.results.take_remarks():
                self._events.message(remark)
        self._events.deliver(self._loaded.finished_jobs())

    def _advance(self, updates: Sequence[Update], now: float) -> None:
        """Do all that follows from the backends' updates, from other commands' changes, and from the time."""
        is_first_interrupt = bool(self._interrupts) and not self._interrupts_handled
        self._interrupts_handled = self._interrupts
        if is_first_interrupt and self._is_single_command and self._is_all_local():
            cancel_run(self._store)
        # This is read before the added jobs are, so that the run cannot end without one that was added before it.
        if self._mode is Mode.SERVE and self._must_stop_serving:
            self._mode = Mode.UNTIL_DONE
        if self._loader.has_new_revision:
            self._loader.reload(CheckMode.UNATTENDED)
            self._must_stop_serving |= self._loader.was_cancelled
        if self._run.has_plan:
            self._run.results.versions.clear_caches()
        self._loaded.take_in_added_jobs()
        for update in updates:
            self._handle(update, now)
        if self._run.needs_reload or self._loaded.has_tables_to_read:
            self._loader.reload(CheckMode.MID_RUN)
        self._loaded.admission.review(now)
        if is_first_interrupt:
            self._stop_local_attempts()
        self._loaded.hooks.launch_due(now)
        self._dispatch(now)
        self._check_before_ending(now)
        self._update_run_state(now)
        self._loaded.hooks.launch_due(now)

    def _handle(self, update: Update, now: float) -> None:
        if isinstance(update, Notice):
            self._events.message(safe_text(update.text))
        elif isinstance(update, Blocked):
            self._run.set_blocked(update.job, update.reason)
        elif update.key in self._loaded.hooks:
            self._loaded.hooks.handle(update, now)
        else:
            self._has_unchecked_ends |= isinstance(update, Ended) and update.key in self._run.live
            self._loaded.updates.handle(update, now)

    def _dispatch(self, now: float) -> None:
        if self._is_launching:
            self._loaded.dispatcher.dispatch(now)
        self._loaded.admission.hold_ready_jobs()

    def _stop_local_attempts(self) -> None:
        """Act on Ctrl-C. Attempts on other machines run on, for a later controller to adopt."""
        for _, attempt in self._run.live_attempts():
            if attempt.stop is not Stop.CANCEL and self._stops_on_interrupt(attempt):
                self._run.stop_attempt(attempt, Stop.INTERRUPT)
        if not self._is_single_command:
            self._lease.release()
            if self._is_stopping_attempts():
                self._events.message("Stopping local attempts. A second interrupt leaves without waiting for them.")

    def _check_before_ending(self, now: float) -> None:
        """Read everything once more when the last job has ended, and launch whatever that shows to be stale."""
        if self._run.graph.is_finished and self._has_unchecked_ends and self._mode is not Mode.SERVE:
            self._has_unchecked_ends = False
            self._loader.reload_before_ending()
            self._dispatch(now)

    def _update_run_state(self, now: float) -> None:
        """End the run once nothing in it can move, or reopen one that had ended if something can."""
        can_end = self._run.graph.is_finished and self._mode is not Mode.SERVE
        if self._loaded.state is RunState.RUNNING and not (can_end and self._loaded.hooks.is_idle):
            return
        record = self._store.run()
        has_ended = can_end and not (self._awaits_rows(record) or self._awaits_left_out_jobs(record))
        self._loaded.state = self._final_state(record) if has_ended else RunState.RUNNING
        if self._loaded.state is record.state:
            return
        if has_ended and (error := self._loader.unreadable_edit):
            if self._loaded.state is RunState.SUCCEEDED:
                advice = "That edit may have made results stale. Fix it, and run the same command again."
                self._refusal_to_end = InputError(f"{error}\n{advice}")
                return
            self._events.message(unreadable_warning(error))
        record.state = self._loaded.state
        if has_ended:
            record.ended = now
            record.pause = None
            record.notice = None
        else:
            record.ended = None
            record.cancelled = False
        self._store.save_run(record)
        if has_ended and (not self._run.has_plan or self._run.plan.notify):  # Without a plan, it is kept for later.
            self._run.save_jobs()
            self._loaded.hooks.notify(run_ended_message(self._store))

    def _final_state(self, record: RunRecord) -> RunState:
        graph = self._run.graph
        if graph.counts[JobState.CANCELLED] and (record.cancelled or not graph.counts[JobState.FAILED]):
            return RunState.CANCELLED
        have_all_succeeded = graph.counts.total() == graph.counts[JobState.SUCCEEDED] and not graph.has_stale
        return RunState.SUCCEEDED if have_all_succeeded else RunState.FAILED

    def _awaits_rows(self, record: RunRecord) -> bool:
        """Return whether the run stays open since a table is empty. Between calls of `--once`, it may yet get rows."""
        may_wait = self._mode is Mode.ONCE or (self._mode is not Mode.UNTIL_DONE and not record.ended)
        if record.superseded or not may_wait or not self._run.graph.counts[JobState.HELD]:
            return False
        held = (node.planned for node in self._run.graph.nodes if node.record.state is JobState.HELD)
        return any(job and job.absence and not job.absence.is_error for job in held)

    def _awaits_left_out_jobs(self, record: RunRecord) -> bool:
        """Return whether the run stays open since `--only` has done its part, so that it neither succeeds nor fails."""
        may_wait = not (record.superseded or record.cancelled or self._loader.unreadable_edit)
        return may_wait and self._run.graph.has_finished_selection

    def _reconcile_awaited_runs(self) -> None:
        """Record the ends of other runs' attempts that hold outputs of this one, if nobody else is there to do so."""
        awaited = self._loaded.dispatcher.awaited_runs - {self._store.id}
        if not awaited or self._environment.now() < self._next_look_at_other_runs:
            return
        for store in filter(None, map(self._store.other, sorted(awaited))):
            if store.live_attempts() and not is_driven(store, store.run()):
                with suppress(BusyError, InputError), Lease(store) as lease:
                    plan = runs.plan_for_hooks(store, None, self._observer.on_message)
                    Controller(store, lease, plan, Mode.RECONCILE, Observer(), self._environment).run()
        self._next_look_at_other_runs = self._environment.now() + _OTHER_RUNS_INTERVAL

    # Waiting and exiting.

    @property
    def _is_launching(self) -> bool:
        return self._mode in _LAUNCHING_MODES and not self._interrupts and not self._is_out_of_time

    @property
    def _is_out_of_time(self) -> bool:
        return self._environment.now() > self._launches_until

    def _wait(self) -> None:
        self._backends.wait(self._next_due(), [self._waker] if self._waker else [])
        if self._waker:
            self._waker.clear()

    def _next_due(self) -> float:
        """Return when the next step is needed, even if no backend reports anything."""
        if not self._is_launching:
            return inf
        return -inf if self._run.graph.ready or self._run.needs_reload else self._loaded.dispatcher.next_due()

    def _has_work(self) -> bool:
        """Return whether a step is needed, although no backend has reported anything."""
        return (
            self._interrupts != self._interrupts_handled
            or (self._must_stop_serving and self._mode is Mode.SERVE)
            or self._next_due() <= self._environment.now()
            or self._lease.needs_renewing
            or self._loader.has_new_revision
            or self._loader.has_added_jobs
        )

    def _try_exit(self) -> bool:
        """Release the lease and return True, if it is time to exit.

        The last check and the release are one transaction, so no work is handed to a controller that is leaving.
        """
        if not self._is_done():
            return False
        if self._is_out_of_time and not (self._has_had_last_round or self._interrupts):
            self._launch_last_round()
            return False
        with self._store.transaction():
            takes_added_jobs = self._mode is Mode.UNTIL_DONE and not self._interrupts
            if self._loader.has_new_revision or (takes_added_jobs and self._loader.has_added_jobs):
                return False
            self._run.outputs.record_deletions()
            if self._mode is not Mode.WATCH:
                self._lease.release()
        return True

    def _launch_last_round(self) -> None:
        """Launch what fell due after `--once` had stopped launching, so that it need not wait for the next call."""
        self._has_had_last_round = True
        self._launches_until = inf
        self._step(())
        self._launches_until = -inf

    def _is_done(self) -> bool:
        """Return whether this controller has done all that its mode asks, or as much as an interrupt allows."""
        if self._interrupts_handled > 1:
            return True
        if self._interrupts != self._interrupts_handled or self._backends.is_busy():
            return False
        if not self._interrupts and self._mode in _ATTENDED_MODES:
            is_over = self._loaded.state is not RunState.RUNNING or self._run.graph.has_finished_selection
            return is_over and self._loaded.hooks.is_idle
        if not self._interrupts and self._mode is Mode.WATCH:
            return not self._run.live
        now = self._environment.now()
        self._exiting_since = min(self._exiting_since, now)
        if self._is_stopping_attempts():
            return False
        self._lingers_until = min(self._lingers_until, now + _LINGER_TIMEOUT)
        if self._is_launching and self._loaded.dispatcher.next_paced_launch() < self._lingers_until:
            return False
        return self._loaded.hooks.is_idle or now > self._lingers_until

    def _is_stopping_attempts(self) -> bool:
        """Return whether an attempt that was asked to stop is still worth waiting for.

        A remote one is waited for only briefly, since a service that is down never confirms a stop. The next controller
        asks for it again.
        """
        timeout = _CANCEL_TIMEOUT if self._mode is Mode.RECONCILE else _STOP_TIMEOUT
        is_within_timeout = self._environment.now() - self._exiting_since < timeout
        stopping = (attempt for _, attempt in self._run.live_attempts() if attempt.stop)
        return any(is_within_timeout or self._stops_on_interrupt(attempt) for attempt in stopping)

    def _is_all_local(self) -> bool:
        return all(self._stops_on_interrupt(attempt) for _, attempt in self._run.live_attempts())

    def _stops_on_interrupt(self, attempt: AttemptRecord) -> bool:
        return self._backends[attempt.backend].stops_on_interrupt(attempt.key)
