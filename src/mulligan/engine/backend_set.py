"""The backends that a run uses, and the requests that wait to be sent to them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import cast

from msgspec.structs import replace

from mulligan.backends.base import (
    Backend,
    BackendContext,
    Ended,
    Handle,
    JobKeeper,
    JobStatus,
    Launch,
    Update,
    Withdrawn,
)
from mulligan.backends.files import stdout_path_for
from mulligan.engine.environment import Environment, EventSource
from mulligan.engine.plans import hide_secrets_of
from mulligan.ledger.layout import Layout
from mulligan.ledger.records import AttemptRecord, JobRecord
from mulligan.ledger.run_store import RunStore
from mulligan.model.pools import Pool


class BackendSet:
    """A BackendSet opens each backend when it is first needed, and queues the requests to it.

    Nothing is sent until `flush`. The controller calls that once the intent behind the requests is committed, so a
    backend never has an attempt that the ledger lacks.
    """

    def __init__(self, environment: Environment, context_for: Callable[[str], BackendContext]) -> None:
        self._environment = environment
        self._context_for = context_for
        self._backends: dict[str, Backend] = {}
        self._launches: defaultdict[str, list[Launch]] = defaultdict(list)
        self._withdrawals: defaultdict[str, list[str]] = defaultdict(list)
        self._cancels: defaultdict[str, list[str]] = defaultdict(list)
        self._statuses: defaultdict[str, dict[str, JobStatus]] = defaultdict(dict)  # By backend, and then by job.

    def __getitem__(self, name: str) -> Backend:
        if name not in self._backends:
            self._backends[name] = self._environment.backend(name, self._context_for(name))
        return self._backends[name]

    def adopt(self, handles: Iterable[Handle]) -> None:
        """Have the backends follow attempts that an earlier controller launched."""
        by_backend = defaultdict(list)
        for handle in handles:
            by_backend[handle.pool.backend].append(handle)
        for name, batch in by_backend.items():
            self[name].adopt(batch)

    def submit(self, launch: Launch) -> None:
        self._launches[launch.handle.pool.backend].append(launch)

    def stop(self, attempt: AttemptRecord) -> None:
        """Queue a request to withdraw or to cancel an attempt, as its `stop` calls for."""
        requests = self._withdrawals if attempt.stop and attempt.stop.is_withdrawal else self._cancels
        requests[attempt.backend].append(attempt.key)

    def cancel(self, handle: Handle) -> None:
        self._cancels[handle.pool.backend].append(handle.key)

    def tell(self, keeper: str, status: JobStatus) -> None:
        """Queue a job's state for the backend that keeps it."""
        self._statuses[keeper][status.name] = status

    def flush(self) -> None:
        """Send the queued requests. Withdrawals go first, since they make room for the launches."""
        for name, keys in self._withdrawals.items():
            self[name].withdraw(keys)
        for name, launches in self._launches.items():
            self[name].submit(launches)
        for name, keys in self._cancels.items():
            self[name].cancel(keys)
        for name, statuses in self._statuses.items():
            cast(JobKeeper, self[name]).keep(list(statuses.values()))
        for requests in self._withdrawals, self._launches, self._cancels, self._statuses:
            requests.clear()

    def updates(self) -> list[Update]:
        return [update for backend in self._backends.values() for update in backend.updates()]

    def wait(self, until: float, others: Sequence[EventSource] = ()) -> None:
        """Sleep until the given time, or until a backend or one of the others may have news."""
        self._environment.wait([*self._backends.values(), *others], until)

    def is_busy(self) -> bool:
        return any(backend.is_busy() for backend in self._backends.values())

    def close(self, is_all_recorded: bool) -> None:
        """Close the backends. Unless all of their updates are in the ledger, they must keep their own records."""
        for backend in self._backends.values():
            if is_all_recorded:
                backend.close()
            else:
                backend.abandon()


def pool_of(attempt: AttemptRecord, pools: Mapping[str, Pool]) -> Pool:
    """Return the pool in which an attempt was launched.

    If an edit has changed its backend, it gets the old one back.
    """
    pool = pools[attempt.pool]
    return pool if pool.backend == attempt.backend else replace(pool, backend=attempt.backend, settings={})


def handle_of(job: JobRecord, attempt: AttemptRecord, pools: Mapping[str, Pool], layout: Layout) -> Handle:
    """Return what a backend needs to find an attempt."""
    log = layout.log(job, attempt)
    stdout = stdout_path_for(log) if layout.keeps_stdout_apart else None
    return Handle(attempt.key, pool_of(attempt, pools), attempt.resources, log, stdout, attempt.backend_id)


def stop_attempts(store: RunStore, attempts: Sequence[AttemptRecord], timeout: float) -> list[AttemptRecord]:
    """Stop cancelled attempts for a controller that cannot, as it is suspended. Return those that were seen to end.

    This needs no lease, since it launches nothing and records nothing. The controller records their ends when it
    resumes, and gives up on their jobs whatever it then finds.
    """
    run = store.run()
    hide_secrets_of(store)
    environment = Environment()
    deadline = environment.now() + timeout
    backends = BackendSet(
        environment, lambda name: BackendContext(store.layout.backend(name), run.slots, unattended=True)
    )
    live = {attempt.key for attempt in attempts}
    try:
        backends.adopt(
            handle_of(store.job_by_id(attempt.job_id), attempt, run.pools, store.layout) for attempt in attempts
        )
        for attempt in attempts:
            backends.stop(attempt)
        backends.flush()
        while live and environment.now() < deadline:
            backends.wait(deadline)
            live -= _keys_of_last_updates(backends)
    finally:
        backends.close(is_all_recorded=False)
    return [attempt for attempt in attempts if attempt.key not in live]


def _keys_of_last_updates(backends: BackendSet) -> set[str]:
    """Collect the backends' updates, and return the keys of the attempts that they show to be over."""
    return {update.key for update in backends.updates() if isinstance(update, Ended | Withdrawn)}
