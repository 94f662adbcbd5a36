"""The loop.

Each step gathers what the backends report, makes one transaction of all that follows from it, and only then acts.
So a crash at any instant leaves either nothing, or an intent that the next controller asks the backend about.
Other commands change the ledger directly and raise the run's revision, which makes the controller read it all again.
"""

from collections import Counter
from collections.abc import Callable, Container, Sequence
from enum import Enum, auto
from math import inf

from mulligan.backends.protocol import Context, Notice, Stdin, Update
from mulligan.engine import notices, stalls
from mulligan.engine.board import Board
from mulligan.engine.brakes import Brakes
from mulligan.engine.dispatcher import Dispatcher
from mulligan.engine.fleet import Fleet
from mulligan.engine.hooks import Hooks
from mulligan.engine.lessons import Lessons
from mulligan.engine.observer import News, Observer
from mulligan.engine.orders import cancel_run
from mulligan.engine.outcomes import Outcomes
from mulligan.engine.runs import plan_of
from mulligan.engine.sync import mark_stale
from mulligan.engine.world import World
from mulligan.ledger.book import Book
from mulligan.ledger.lease import Lease
from mulligan.model.errors import InputError
from mulligan.model.jobs import Plan
from mulligan.model.states import JobState, RunState, Stop

_LINGER = 5.0  # For hooks and paced launches, when about to leave.
_ONCE_LAUNCHES_FOR = 5.0  # Brief jobs would otherwise keep making room for more, and keep it for ever.
_STOP_TIME, _CANCEL_TIME = 6.0, 40.0  # For remote attempts to stop.


class Mode(Enum):
    DRIVE = auto()  # To the end of the run.
    ONCE = auto()  # Launch what is due, and leave.
    SETTLE = auto()  # Launch no job. Record what has ended, see cancelled attempts to their end, and leave.
    WATCH = auto()  # Launch no job, and leave when none is live.


class Controller:
    def __init__(
        self,
        book: Book,
        lease: Lease,
        plan: Plan | None,
        mode: Mode,
        observer: Observer,
        stdin: Stdin | None = None,
        world: World | None = None,
    ) -> None:
        self._book, self._lease, self._plan, self._mode, self._observer = book, lease, plan, mode, observer
        run, unattended = book.run(), mode in (Mode.ONCE, Mode.SETTLE)
        self._world = world or World()
        self._fleet = Fleet(self._world, lambda name: Context(book.layout.backend(name), run.slots, unattended, stdin))
        self._is_single_command, self._rereads = run.source.is_single_command, book.rereads_seen
        self._news: News = []
        self._interrupts = self._interrupts_seen = 0
        self._linger_until = self._leaving_since = self._launches_until = inf
        self._has_had_last_round = False

    def interrupt(self) -> None:
        """Safe in a signal handler. The first stops local attempts; the second leaves without waiting for them."""
        self._interrupts += 1

    def drive(self) -> None:
        is_all_recorded = False
        try:
            self._commit(self._take_over)
            self._step(self._fleet.updates())
            if self._mode is Mode.ONCE:
                self._launches_until = self._world.now() + _ONCE_LAUNCHES_FOR
            while not self._leave():
                self._fleet.wait(self._next_due())
                if (updates := self._fleet.updates()) or self._has_business():
                    self._step(updates)
                self._observer.tick(self._board.graph.counts, self._board.live.values())
            is_all_recorded = self._plan is not None
        finally:
            self._fleet.close(is_all_recorded)

    def _step(self, updates: Sequence[Update]) -> None:
        self._commit(lambda: self._advance(updates, self._world.now()))

    def _last_round(self) -> None:
        """For what fell due while `--once` was no longer launching."""
        self._has_had_last_round, self._launches_until = True, inf
        self._step(())
        self._launches_until = -inf

    def _commit(self, work: Callable[[], None]) -> None:
        with self._book.transaction():
            work()
            self._save_jobs()
            if self._lease.needs_renewing:
                self._lease.renew()
        self._fleet.act()
        for tell in self._news:
            tell(self._observer)
        self._news.clear()

    def _take_over(self) -> None:
        self._load(known=None)
        if self._mode is Mode.SETTLE:
            self._lease.release()
        handles = [self._board.handle(node, attempt) for node, attempt in self._board.live_attempts()]
        self._fleet.adopt([*handles, *self._hooks.handles()])

    def _load(self, known: Container[str] | None) -> None:
        self._revision = self._lease.check()
        run = self._book.run()
        if run.rereads != self._rereads and self._plan:
            self._rereads = run.rereads
            self._reread()
        self._state = run.state
        self._board = board = Board(self._book, self._plan, self._fleet, self._world, known)
        self._hooks = Hooks(board, self._fleet, self._news)
        lessons = Lessons(board)
        self._brakes = Brakes(board, lessons, self._hooks, self._news)
        self._outcomes = Outcomes(board, self._hooks, lessons, self._brakes, self._news)
        self._dispatcher = Dispatcher(board, self._outcomes, lessons, self._brakes)
        board.review_all()
        self._brakes.take_stock()
        for node, attempt in board.live_attempts():
            stalls.watch(board, node, attempt)
            if attempt.stop:
                self._fleet.stop(attempt)

    def _reread(self) -> None:
        """The ledger may now follow a newer file, and to apply the older plan to it would undo that."""
        try:
            self._plan = plan_of(self._book)
        except InputError as error:
            raise InputError(f"{error}\nLive attempts run on. Fix that, and run the same command again.") from None

    def _advance(self, updates: Sequence[Update], now: float) -> None:
        if self._interrupts and not self._interrupts_seen and self._is_single_command and self._is_all_local():
            cancel_run(self._book)
        if self._lease.check() != self._revision:
            self._load(self._board.live)
        for update in updates:
            if isinstance(update, Notice):
                self._say(update.text)
            else:
                (self._hooks if update.key in self._hooks else self._outcomes).observe(update, now)
        if self._board.is_outdated:
            self._save_jobs()
            self._load(self._board.live)
        self._brakes.review(now)
        if self._interrupts and not self._interrupts_seen:
            self._stop_local_attempts()
        self._interrupts_seen = self._interrupts
        self._hooks.launch(now)
        if self._is_launching:
            self._dispatcher.dispatch(now)
        self._update_run(now)
        self._hooks.launch(now)

    def _is_all_local(self) -> bool:
        return all(self._fleet[a.backend].stops_on_interrupt(a.key) for _, a in self._board.live_attempts())

    def _stop_local_attempts(self) -> None:
        for _, attempt in self._board.live_attempts():
            if attempt.stop is not Stop.CANCEL and self._fleet[attempt.backend].stops_on_interrupt(attempt.key):
                self._board.stop(attempt, Stop.INTERRUPT)
        if not self._is_single_command:
            self._lease.release()
            if self._is_stopping_attempts():
                self._say("Stopping local attempts. A second interrupt leaves without waiting for them.")

    def _update_run(self, now: float) -> None:
        graph = self._board.graph
        if self._state is RunState.RUNNING and not (graph.is_finished and self._hooks.is_idle):
            return
        run = self._book.run()
        self._state = _final_state(graph.counts, run.cancelled) if graph.is_finished else RunState.RUNNING
        if self._state is run.state:
            return
        run.state, run.ended = self._state, now if graph.is_finished else None
        run.cancelled, run.notice = run.cancelled and graph.is_finished, None if graph.is_finished else run.notice
        self._book.save_run(run)
        if graph.is_finished and self._plan:
            self._save_jobs()
            mark_stale(self._book, self._plan, [node.record for node in graph.nodes if node.job])
        if graph.is_finished and (self._plan is None or self._plan.notify):  # Without a plan, it is kept for later.
            self._hooks.notify(notices.run_ended(self._book))

    def _save_jobs(self) -> None:
        self._book.save_jobs(self._board.graph.take_changed())

    @property
    def _is_launching(self) -> bool:
        return self._mode in (Mode.DRIVE, Mode.ONCE) and not self._interrupts and not self._is_out_of_time

    @property
    def _is_out_of_time(self) -> bool:
        return self._world.now() > self._launches_until

    def _next_due(self) -> float:
        if self._is_launching:
            return -inf if self._board.graph.ready else self._dispatcher.next_due()
        return inf

    def _has_business(self) -> bool:
        return (
            self._interrupts != self._interrupts_seen
            or self._next_due() <= self._world.now()
            or self._lease.needs_renewing
            or self._lease.check() != self._revision
        )

    def _leave(self) -> bool:
        """The check and the release are one transaction, so no order is handed to a controller that is leaving."""
        if not self._is_done():
            return False
        if self._is_out_of_time and not (self._has_had_last_round or self._interrupts):
            self._last_round()
            return False
        with self._book.transaction():
            if self._lease.check() != self._revision:
                return False
            if self._mode is not Mode.WATCH:
                self._lease.release()
        return True

    def _is_done(self) -> bool:
        if self._interrupts_seen > 1:
            return True
        if self._interrupts != self._interrupts_seen or self._fleet.is_busy():
            return False
        if not self._interrupts and self._mode is Mode.DRIVE:
            return self._state is not RunState.RUNNING and self._hooks.is_idle
        if not self._interrupts and self._mode is Mode.WATCH:
            return not self._board.live
        self._leaving_since = min(self._leaving_since, self._world.now())
        if self._is_stopping_attempts():
            return False
        self._linger_until = min(self._linger_until, self._world.now() + _LINGER)
        if self._is_launching and self._dispatcher.next_paced_launch() < self._linger_until:
            return False
        return self._hooks.is_idle or self._world.now() > self._linger_until

    def _is_stopping_attempts(self) -> bool:
        """A service that is down never confirms a stop. The next controller asks for it again."""
        is_patient = self._world.now() - self._leaving_since < (
            _CANCEL_TIME if self._mode is Mode.SETTLE else _STOP_TIME
        )
        stopping = (attempt for _, attempt in self._board.live_attempts() if attempt.stop)
        return any(is_patient or self._fleet[a.backend].stops_on_interrupt(a.key) for a in stopping)

    def _say(self, message: str) -> None:
        self._news.append(lambda observer: observer.say(message))


def _final_state(counts: Counter[JobState], was_cancelled: bool) -> RunState:
    if counts[JobState.CANCELLED] and (was_cancelled or not counts[JobState.FAILED]):
        return RunState.CANCELLED
    return RunState.SUCCEEDED if counts.total() == counts[JobState.SUCCEEDED] else RunState.FAILED
