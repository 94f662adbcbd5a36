"""Opening a run and driving it. The command, the Python API and the fault tests all come in here.

    with OpenRun.open(source, state_directory) as run:
        run.drive(Mode.UNTIL_DONE, observer)

To add jobs while the run is live, give its source `accepts_jobs`, drive it in `Mode.SERVE`, and call `add_job` on a
`client()` from any other thread, or on a `RunClient` in any process. `stop_serving` then lets the run end.
"""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Self

from msgspec import Struct, field

from mulligan.backends.base import Stdin
from mulligan.engine import plans, runs
from mulligan.engine.client import RunClient
from mulligan.engine.controller import Controller, Mode
from mulligan.engine.environment import Environment, Waker
from mulligan.engine.observer import Observer
from mulligan.ledger.lease import Lease
from mulligan.ledger.ledger import Ledger
from mulligan.ledger.run_store import RunStore
from mulligan.model.errors import BusyError, InputError
from mulligan.model.jobs import Plan, PlanSource
from mulligan.model.states import RunState


class Caller(Struct, frozen=True, kw_only=True):
    """A Caller describes the program that opens a run. The default says nothing, and handles no signal."""

    observer: Observer = field(default_factory=Observer)  # It gets warnings, and the events of a `reconcile`.
    earlier_runs_observer: Observer | None = None  # For the earlier runs that `once` finishes, if not the same.
    signals: tuple[int, ...] = ()  # They interrupt a controller. Only the main thread can have any.
    environment: Environment = field(default_factory=Environment)


class RunInterrupted(KeyboardInterrupt):
    """One of the caller's signals interrupted a controller, which has stopped its local attempts and exited."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal_number = signal_number


class OpenRun:
    """An OpenRun is a run whose lease this process holds, with the plan that it is to follow.

    Use it in the thread that opened it. Others may call only `client`, `wake`, `stop_serving` and `interrupt`.
    """

    def __init__(self, ledger: Ledger, store: RunStore, lease: Lease, plan: Plan, caller: Caller) -> None:
        """Wrap a lease that is already held. Most callers want `open`."""
        self.ledger = ledger
        self.store = store
        self.plan = plan
        self.had_already_ended = False  # The last `drive` found the run over, and left it so.
        self._lease = lease
        self._caller = caller
        self._waker: Waker | None = None
        self._controller: Controller | None = None
        self._must_stop_serving = False

    @classmethod
    @contextmanager
    def open(
        cls,
        source: PlanSource,
        state_directory: str,
        caller: Caller | None = None,
        *,
        slots: int | None = None,
        once: bool = False,
        fresh: bool = False,
    ) -> Iterator[Self]:
        """Read a source, and take control of the run that it belongs to, or of a new one.

        With `fresh`, a new run replaces the last. `once` says that this is one of a series of unattended calls, so it
        keeps the run's snapshot of the code, and first does what is due in the source's earlier, unfinished runs.
        """
        caller = caller or Caller()
        versions = Ledger.plan_versions(state_directory)  # Before the file is read, so that the plan is no older.
        plan = read_plan(source, caller)
        with Ledger.create(state_directory) as ledger:
            replaced = runs.run_to_continue(ledger, source, plan, once, fresh) if fresh else None
            if replaced and replaced.state is RunState.RUNNING:
                # Attempts that ended while nobody watched must not stand in the way of a fresh run.
                reconcile(ledger.store_of(replaced), caller, plan)
            say = caller.observer.on_message
            store, lease = runs.take_run(ledger, source, plan, versions, say, slots=slots, once=once, fresh=fresh)
            with lease:
                if once:
                    _drive_earlier_runs(ledger, store, caller)
                yield cls(ledger, store, lease, plan, caller)

    @classmethod
    @contextmanager
    def start(
        cls, source: PlanSource, state_directory: str, caller: Caller, *, slots: int | None = None
    ) -> Iterator[Self]:
        """Start a run that `open` never continues, beside any others of the source. It still learns from those."""
        plan = read_plan(source, caller)
        with Ledger.create(state_directory) as ledger:
            store, lease = runs.start_run(ledger, source, plan, runs.UNNAMED, slots)
            with lease:
                yield cls(ledger, store, lease, plan, caller)

    @classmethod
    @contextmanager
    def resume(cls, ledger: Ledger, store: RunStore, caller: Caller) -> Iterator[Self]:
        """Take control of a run as it stands, with the source that it has stored and its snapshot of the code.

        Unlike `open`, this is no new request from the run's owner, so no variable may count as an edit.
        """
        with Lease(store, caller.observer.on_message) as lease:
            plan = plans.plan_of(store)
            runs.require_no_new_variables(store, plan)
            if runs.has_been_replaced(ledger, store):
                runs.set_superseded(store, True)
            yield cls(ledger, store, lease, plan, caller)

    def drive(self, mode: Mode, observer: Observer, stdin: Stdin | None = None) -> None:
        """Run a controller until it exits, and then give the lease up, unless the mode is WATCH.

        A new run whose jobs are refused is removed again, so that it is not left as unfinished.
        """
        ended_before = self.store.run().ended
        with ExitStack() as stack:
            stack.enter_context(self._removing_if_refused())
            if mode is not Mode.WATCH:
                stack.enter_context(self._lease)
            if mode is Mode.SERVE:
                self._waker = Waker()
                stack.callback(self._waker.close)
            environment = self._caller.environment
            self._controller = Controller(
                self.store, self._lease, self.plan, mode, observer, environment, stdin, self._waker
            )
            if self._must_stop_serving:
                self._controller.stop_serving()
            _run_controller(self._controller, self._caller)
        self.had_already_ended = ended_before is not None and ended_before == self.store.run().ended

    def close(self) -> None:
        """Give the lease up without driving the run."""
        self._lease.close()

    def client(self) -> RunClient:
        """Return a client for the calling thread, whose added jobs wake this run's controller at once."""
        return RunClient(self.ledger.directory, self.store.id, self.plan, self.wake)

    def stop_serving(self) -> None:
        """Say that no more jobs will be added, so that `drive` returns when those that there are have ended."""
        self._must_stop_serving = True
        if self._controller:
            self._controller.stop_serving()
        self.wake()

    def interrupt(self) -> None:
        """Interrupt the controller that is running, as Ctrl-C would."""
        if self._controller:
            self._controller.interrupt()
        self.wake()

    def wake(self) -> None:
        """End the controller's wait, so that its observer gets a tick at once."""
        if self._waker:
            self._waker.wake()

    @contextmanager
    def _removing_if_refused(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            if not any(self.store.names()):
                self.ledger.remove(self.store)
            raise


def read_plan(source: PlanSource, caller: Caller) -> Plan:
    """Read a source, and pass its warnings on."""
    plan = plans.plan_from(source)
    for warning in plan.warnings:
        caller.observer.on_message(warning)
    return plan


def reconcile(store: RunStore, caller: Caller, plan: Plan | None = None) -> None:
    """Record what has ended, and carry out cancellations, for a run that has no controller. No job is launched."""
    say = caller.observer.on_message
    with Lease(store, say) as lease:
        try:
            plan = runs.plan_for_hooks(store, plan, say)
        except InputError as error:
            say(f"The jobs cannot be read, so no hook can run now. {error}")
        _run_controller(Controller(store, lease, plan, Mode.RECONCILE, caller.observer, caller.environment), caller)


def _drive_earlier_runs(ledger: Ledger, latest: RunStore, caller: Caller) -> None:
    """Do what is due in each unfinished run that came before this one, so that a new night's run abandons nothing."""
    observer = caller.earlier_runs_observer or caller.observer
    for store in runs.unfinished_before(ledger, latest):
        try:
            plan = plans.plan_of(store)
            if runs.is_another_submission(store, plan):
                continue
            runs.require_no_new_variables(store, plan)
            with suppress(BusyError), Lease(store, observer.on_message) as lease:
                runs.set_superseded(store, True)
                _run_controller(Controller(store, lease, plan, Mode.ONCE, observer, caller.environment), caller)
        except InputError as error:
            run = f'The earlier run "{store.name}" (id:{store.id})'
            observer.on_message(f"{run} is unfinished, and cannot go on. {error}")


def _run_controller(controller: Controller, caller: Caller) -> None:
    """Run a controller, which the caller's signals interrupt. Raise RunInterrupted afterwards if one did."""
    received: list[int] = []

    def interrupt(number: int, _frame: object) -> None:
        received.append(number)
        controller.interrupt()

    previous_handlers = {number: signal.signal(number, interrupt) for number in caller.signals}
    try:
        controller.run()
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if received:
        raise RunInterrupted(received[0])
