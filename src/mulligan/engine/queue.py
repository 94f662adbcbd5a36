"""Jobs that wait for room: the queue of each pool, and moving a job that has waited when that would help.

A queue is served in order, except that a smaller job may fill a gap, and that tables take turns. So each table shows
early what it needs and whether it works, while most of its rows can still profit. A job that has not started is placed
again if it waits past `max_wait`, or if more has been learned since it was placed.
"""

from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from heapq import heappop, heappush
from itertools import count
from math import inf

from msgspec import Struct

from mulligan import policy
from mulligan.engine.admission import AdmissionControl
from mulligan.engine.graph import JobNode
from mulligan.engine.learning import LearningTracker
from mulligan.engine.state import LiveRun
from mulligan.engine.updates import UpdateHandler
from mulligan.ledger.records import AttemptRecord
from mulligan.model.decisions import Decision, Placement
from mulligan.model.states import Stop

_MAX_REFUSALS = 32  # How many different sizes are tried on a pool that is full.


class LaunchResult(Enum):
    """What came of trying to launch the job at the head of a queue."""

    DEQUEUED = auto()  # It was launched, or it no longer belongs in this queue.
    NO_ROOM = auto()
    DELAYED = auto()  # Admission control keeps it back for now.


class QueueEntry(Struct, eq=False, gc=False):
    """A QueueEntry is a job's place in a queue. It is never removed, but becomes void when the job changes."""

    node: JobNode
    placement: Placement
    generation: int
    turn: int = 0  # Lower turns are served first.

    @property
    def is_void(self) -> bool:
        return self.generation != self.node.generation


class LaunchQueue:
    """A LaunchQueue orders the jobs that wait for one pool.

    Jobs of one kind and size would all get the same answer, so they share a lane, of which only the head is tried.
    """

    def __init__(self) -> None:
        self._lanes: dict[object, deque[QueueEntry]] = {}
        self._heads: list[tuple[int, int, object]] = []  # A heap of each lane's next turn, its age and its key.
        self._lane_numbers = count()
        self._current_turn = 0
        self._last_turns: dict[str | None, int] = {}

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def add(self, entry: QueueEntry, kind: str | None, takes_turns_as: str | None) -> None:
        """Queue a job behind the others that take turns under the same name, and in the lane of its kind and size."""
        entry.turn = max(self._current_turn, self._last_turns.get(takes_turns_as, 0)) + 1
        self._last_turns[takes_turns_as] = entry.turn
        key = kind, entry.placement.resources
        if key not in self._lanes:
            self._lanes[key] = deque()
            heappush(self._heads, (entry.turn, next(self._lane_numbers), key))
        self._lanes[key].append(entry)

    def serve(self, is_open: Callable[[], bool], launch: Callable[[QueueEntry], LaunchResult]) -> bool:
        """Launch jobs in turn for as long as the pool is open, and return whether any was refused for lack of room."""
        passed_over = []
        refusals = 0
        while self._heads and refusals < _MAX_REFUSALS and is_open():
            head = heappop(self._heads)
            _, lane_number, key = head
            lane = self._lanes[key]
            result = LaunchResult.DEQUEUED if lane[0].is_void else launch(lane[0])
            if result is LaunchResult.NO_ROOM:
                refusals += 1
            if result is not LaunchResult.DEQUEUED:
                passed_over.append(head)
                continue
            served = lane.popleft()
            self._current_turn = max(self._current_turn, served.turn - 1)
            if lane:
                heappush(self._heads, (lane[0].turn, lane_number, key))
            else:
                del self._lanes[key]
        for head in passed_over:
            heappush(self._heads, head)
        return refusals > 0


MIN_RECHECK_INTERVAL = 1.0
_MAX_DEADLINE_CHECK_INTERVAL = 60.0
_CHECKS_BEFORE_DEADLINE = 50  # Queued attempts are looked at again when this share of the time left has passed.
_SECONDS_PER_CHECK = 0.02  # A review may check one queued attempt for each such period that has passed...
_CHECKS_PER_LAUNCH = 16  # ...and this many for each launch.


class Requeuer:
    """A Requeuer watches the jobs that wait, in mulligan's queue or in a backend's, and moves them when that helps.

    A backend may hold thousands of attempts, and each that ends may teach something. To review them all every time
    would take quadratic time, so reviews are rationed. That delays none if the queue is short, nor the first few.
    """

    def __init__(
        self, run: LiveRun, updates: UpdateHandler, learning: LearningTracker, admission: AdmissionControl
    ) -> None:
        self._run = run
        self._updates = updates
        self._learning = learning
        self._admission = admission
        self._review_wanted_at = inf
        self._review_allowed_at = run.environment.now()
        for node, attempt in run.live_attempts():
            self.watch_attempt(node, attempt)

    def watch_entry(self, entry: QueueEntry, now: float) -> None:
        """Set the timer for the `max_wait` of a job that has joined one of mulligan's own queues."""
        max_wait = entry.placement.pool.max_wait
        if max_wait is not None:
            self._run.note_wait(entry.node, since=now)
            waiting_since = entry.node.record.due or now
            self._run.timers.call_at(waiting_since + max_wait, partial(self._move_entry_on, entry))

    def watch_attempt(self, node: JobNode, attempt: AttemptRecord) -> None:
        """Set the timers for an attempt that may have to wait in a backend's queue."""
        max_wait = self._run.pools[attempt.pool].max_wait
        # It has at least a moment to start, however long it waited to be launched.
        earliest = attempt.created + MIN_RECHECK_INTERVAL
        if max_wait is not None and attempt.started is None and not node.is_removed:
            waiting_since = node.record.due or attempt.created
            due = max(waiting_since + max_wait, earliest)
            self._run.timers.call_at(due, partial(self._move_attempt_on, node, attempt))
        if self._learning.deadline < inf:  # A deadline that draws near moves it off spot.
            self._request_review(earliest)
        self._review_allowed_at -= _CHECKS_PER_LAUNCH * _SECONDS_PER_CHECK

    @property
    def next_review(self) -> float:
        """When `review` should be called, even if nothing happens."""
        return max(self._review_wanted_at, self._review_allowed_at)

    def review(self, now: float) -> None:
        """Withdraw the queued attempts that would now be placed differently, or not at all, if a review is due."""
        if self._learning.take_news():
            self._request_review(now)
        if now < self.next_review:
            return
        self._review_wanted_at = inf
        run = self._run
        for node, attempt in run.withdrawable_attempts():
            self._review_allowed_at += _SECONDS_PER_CHECK
            if self._admission.should_withdraw(node) or self._is_better_placed_now(node, attempt, now):
                run.stop_attempt(attempt, Stop.REVISE)
            elif self._learning.deadline < inf:
                interval = max(MIN_RECHECK_INTERVAL, (self._learning.deadline - now) / _CHECKS_BEFORE_DEADLINE)
                self._request_review(now + min(interval, _MAX_DEADLINE_CHECK_INTERVAL))

    def _is_better_placed_now(self, node: JobNode, attempt: AttemptRecord, now: float) -> bool:
        better = self._learning.place_next(node, now)
        queued = self._run.placement_of(attempt)
        return better is not None and self._learning.learner.is_worth_moving(queued, attempt.created, better)

    def _request_review(self, time: float) -> None:
        self._review_wanted_at = min(self._review_wanted_at, time)

    def _move_entry_on(self, entry: QueueEntry, now: float) -> None:
        """Send a job that has waited past `max_wait` in mulligan's own queue to its next step, if it has one."""
        if entry.is_void:
            return
        run = self._run
        node = entry.node
        look_again = partial(self._move_entry_on, entry)
        if self._admission.must_delay(node, now):  # Then it is not the pool that it waits for.
            self._look_again_after_max_wait(entry.placement, look_again, now)
        elif decision := self._decide_to_move_on(node, entry.placement, look_again, now):
            attempt = run.new_attempt(node, entry.placement, run.environment.new_key(), now)
            run.record_abandoned_wait(node, attempt)
            self._updates.move_on(node, attempt, decision, now)
            run.graph.propagate(node)

    def _move_attempt_on(self, node: JobNode, attempt: AttemptRecord, now: float) -> None:
        """Withdraw an attempt that has waited past `max_wait` in a backend's queue, if its job has a next step."""
        if node.attempt is not attempt or attempt.started or attempt.stop:
            return
        run = self._run
        look_again = partial(self._move_attempt_on, node, attempt)
        waiting = run.placement_of(attempt)
        # The time that an attempt spends queued behind its parents does not count.
        free_since = now if node.unmet else run.graph.needs_ended_at(node.job)
        due = free_since + (waiting.pool.max_wait or 0)
        if node.unmet or due > now:
            run.timers.call_at(max(due, now + MIN_RECHECK_INTERVAL), look_again)
        elif self._decide_to_move_on(node, waiting, look_again, now):
            run.stop_attempt(attempt, Stop.MAX_WAIT)

    def _decide_to_move_on(
        self, node: JobNode, waiting: Placement, look_again: Callable[[float], None], now: float
    ) -> Decision | None:
        """Ask the policy whether a job can move on. If its other steps are out of capacity for now, ask again later."""
        retry_policy = self._run.retry_policy(node)
        decision = policy.move_on(retry_policy, self._run.history(node), waiting, now)
        if decision is None and len(retry_policy.steps) > 1:
            self._look_again_after_max_wait(waiting, look_again, now)
        return decision

    def _look_again_after_max_wait(self, waiting: Placement, look_again: Callable[[float], None], now: float) -> None:
        self._run.timers.call_at(now + max(waiting.pool.max_wait or 0, MIN_RECHECK_INTERVAL), look_again)
