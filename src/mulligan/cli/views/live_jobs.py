"""What is known of a run's live jobs at this moment: what the backends say of them, and which are stragglers."""

import time
from collections import Counter, defaultdict
from functools import cached_property

from mulligan.engine.probing import Probe
from mulligan.ledger.documents import count_states
from mulligan.ledger.records import AttemptRecord, JobRecord
from mulligan.ledger.run_store import RunStore
from mulligan.ledger.why import UNRECORDED_END, seconds_so_far, shown_state
from mulligan.model.states import JobState
from mulligan.policy.stragglers import MIN_STRAGGLER_TIME, find_stragglers


class LiveJobs:
    """LiveJobs holds the jobs that the ledger has as queued or running, each with its attempt as a probe saw it.

    Make it, and use it, in one transaction.
    """

    def __init__(self, store: RunStore, probe: Probe) -> None:
        self.probe = probe
        self._store = store
        jobs = store.jobs_with_attempts([attempt.job_id for attempt in store.live_attempts()])
        now = time.time()
        self._jobs = [(job, probe.updated(attempts[-1])) for job, attempts in jobs]
        self._jobs.sort(key=lambda pair: pair[1].started or now)

    def running(self) -> list[tuple[JobRecord, AttemptRecord]]:
        """Return the jobs that are running, the one that has run longest first."""
        return self._shown_as(JobState.RUNNING)

    def ended(self) -> list[tuple[JobRecord, AttemptRecord]]:
        """Return the jobs whose attempt has ended, although no controller has recorded that."""
        return self._shown_as(UNRECORDED_END)

    def counts(self) -> dict[str, Counter[str]]:
        """Count all of the run's jobs as `RunStore.counts` does, but by the state in which they were seen."""
        counts = {name: Counter[str](by_state) for name, by_state in self._store.counts().items()}
        for job, attempt in self._jobs:
            by_state = counts[job.table_name or job.name]
            by_state[job.state] -= 1
            by_state[shown_state(job, attempt)] += 1
        return {name: +by_state for name, by_state in counts.items()}

    def total_counts(self) -> Counter[str]:
        """Count all of the run's jobs by the state in which they were seen."""
        total = Counter[str](count_states(self._store))
        total.subtract(job.state for job, _ in self._jobs)
        total.update(shown_state(job, attempt) for job, attempt in self._jobs)
        return +total

    @cached_property
    def stragglers(self) -> dict[int, float]:
        """The time that its siblings usually take, by the id of each row that has run far longer."""
        running: defaultdict[str, dict[int, float]] = defaultdict(dict)
        for job, attempt in self.running():
            if job.table_name:
                running[job.table_name][job.id] = seconds_so_far(attempt)
        tables = [table for table, rows in running.items() if max(rows.values()) >= MIN_STRAGGLER_TIME]
        finished = self._store.run_times(tables) if tables else {}
        for job, attempt in self.ended():
            if job.table_name in tables and attempt.started and not attempt.cause:
                finished.setdefault(job.table_name, []).append(seconds_so_far(attempt))
        found: dict[int, float] = {}
        for table, run_times in finished.items():
            found |= find_stragglers(run_times, running[table])
        return found

    def _shown_as(self, state: str) -> list[tuple[JobRecord, AttemptRecord]]:
        return [(job, attempt) for job, attempt in self._jobs if shown_state(job, attempt) == state]
