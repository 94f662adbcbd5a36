"""The budgets as docs/reference/retries.md states them, applied to what really ran.

Nothing here comes from the policy's code.

Only which attempts were refunded is taken from the ledger, and each refund must be borne out by the truth.
"""

from itertools import pairwise
from math import inf

from faults.model.cluster import Execution
from faults.model.project import MEMORY_MB, TIME_S
from faults.model.watch import Grant, require

from mulligan.model.evidence import Cause, Refund
from mulligan.model.resources import MIB

_RETRIES = {"preempted": inf, "node": 3, "memory": 3, "disk": 2, "timeout": 2, "transient": 8, "unknown": 2, "error": 2}
_MAX_ATTEMPTS = 20
_USE_A_TRY = (Cause.PREEMPTED, Cause.NODE, Cause.UNKNOWN)
_JOBS_IN_AN_OUTAGE, _JOBS_ON_A_BAD_NODE = 5, 3


class Budgets:
    """One job's. `attempts` are the ledger's, by key, and their causes have been checked."""

    def __init__(self, trial, job, attempts):
        self._trial, self._job, self._attempts = trial, job, attempts
        entry = trial.project.entry_of(job)
        self._retry, self._tries = entry["retry"], _tries(entry["ladder"], trial.project.learns)
        self._most = self._retry.get("max_attempts", self._retry.get("retries", _MAX_ATTEMPTS - 1) + 1)
        self._has_hard_cap = "max_attempts" in self._retry or "retries" in self._retry
        self._most_memory = int(self._retry.get("memory", {}).get("max", "0M")[:-1]) * MIB or inf

    def require_none_overspent(self):
        """A change to the job may or may not have brought fresh budgets, so here it is taken to."""
        executions = []
        for event in self._trial.watch.histories[self._job]:
            if isinstance(event, Grant):
                executions = []
            elif isinstance(event, Execution):
                if event.change or event.has_returned or self._was_revived_by_a_resize(event, executions):
                    executions = []
                self._require_allowed(event, executions)
                executions.append(event)

    def require_one_spent(self):
        """For a job that gave up. Here a change is taken not to have, unless it followed a success."""
        require(self._reason_to_stop(self._latest_series()), "no early end", f"{self._job} gave up with budget left")

    def was_interrupted_at_its_cap(self):
        executions = self._latest_series()
        return self._is_at_hard_cap(executions) and self._cause(executions[-1]) is Cause.CANCELLED

    def require_growth_kept(self):
        project, executions = self._trial.project, self._trial.watch.executions(self._job)
        if self._job.partition("/")[0] in project.resized:
            return
        is_sized_by_siblings = project.learns and "/" in self._job
        for cause, name, asked in (Cause.MEMORY, "memory", MEMORY_MB * MIB), (Cause.TIMEOUT, "time", TIME_S):
            least = asked
            for before, after in pairwise(executions):
                had, has = (getattr(it.launch.handle.resources, name) for it in (before, after))
                is_cure = before.fate.cause is cause
                if is_cure and self._attempts[before.key].decision.startswith("retry on"):
                    least = min(2 * had, self._most_memory)
                require(has >= least, "growth", f"{after} has too little {name}")
                require(is_cure or is_sized_by_siblings or has == had, "growth", f"{after} has other {name}")

    def require_refunds_deserved(self):
        executions = self._trial.watch.executions(self._job)
        for execution in executions:
            if refund := self._attempts[execution.key].refund:
                is_deserved = self._trial.project.learns and self._deserves(execution, refund)
                require(is_deserved, "refunds", f"{execution} was refunded as {refund}")

    def _deserves(self, execution, refund):
        if refund is Refund.PROGRESS:
            is_own_failure = execution.fate.cause in (Cause.ERROR, Cause.CONFIG, Cause.UNKNOWN)
            return execution.fate.makes_progress and not is_own_failure
        failed = [it for it in self._trial.cluster.executions.values() if it.node and not it.has_succeeded]
        if refund is Refund.OUTAGE:
            struck = {it.launch.job for it in failed if it.fate.cause is Cause.TRANSIENT}
            return len(struck) >= _JOBS_IN_AN_OUTAGE and self._cause(execution) in (Cause.TRANSIENT, Cause.UNKNOWN)
        return len({it.launch.job for it in failed if it.node == execution.node}) >= _JOBS_ON_A_BAD_NODE

    def _latest_series(self):
        def is_boundary(event):
            return isinstance(event, Grant) or (isinstance(event, Execution) and event.has_succeeded)

        return [event for event in self._trial.watch.since(self._job, is_boundary) if isinstance(event, Execution)]

    def _require_allowed(self, execution, earlier):
        failures = self._charged(earlier)
        reason = self._reason_to_stop(earlier)
        pool = execution.launch.handle.pool
        require(not reason, "budgets", f"{execution} started although {reason}")
        require(self._has_tries(pool.name, failures), "ladder", f"{execution} is beyond the tries of {pool.name}")
        if not failures or failures[-1] is not earlier[-1]:
            return
        last = failures[-1]
        if pool.spot and self._is_last_chance(earlier):
            others = [name for name in self._tries if name != pool.name and self._has_tries(name, failures)]
            require(not others, "ladder", f"{execution} is its last chance, and on spot")
        if "backoff" in self._retry and not self._trial.clock_has_jumped:
            waited = execution.sent - last.ended
            require(waited >= int(self._retry["backoff"][:-1]), "backoff", f"{execution} waited only {waited:.0f}s")

    def _was_revived_by_a_resize(self, execution, earlier):
        if not (earlier and self._job.partition("/")[0] in self._trial.project.resized):
            return False
        is_larger = execution.launch.handle.resources.memory > earlier[-1].launch.handle.resources.memory
        return is_larger and self._cause(earlier[-1]) is Cause.MEMORY and self._reason_to_stop(earlier)

    def _is_at_hard_cap(self, executions):
        """A count that the user wrote includes what was refunded or interrupted."""
        return self._has_hard_cap and len(executions) >= self._most

    def _reason_to_stop(self, executions):
        if self._is_at_hard_cap(executions):
            return "it had started as often as its jobs file allows"
        failures = self._charged(executions)
        if not failures:
            return None
        last, cause = failures[-1], self._cause(failures[-1])
        is_repeat = cause is Cause.ERROR and any(it.fate.log == last.fate.log for it in failures[:-1])
        is_at_most = cause is Cause.MEMORY and last.launch.handle.resources.memory >= self._most_memory
        is_written = "error" in self._retry or "retries" in self._retry
        reasons = {
            f"{cause} is not retried": cause not in self._retry.get("only", _RETRIES),
            f"its {cause} retries were spent": self._spent(failures, cause) > self._allowed(cause),
            "it had had all its attempts": len(failures) >= self._most,
            "its error had repeated": is_repeat and not is_written and not self._was_free(last),
            "its memory could not grow": is_at_most and not self._was_free(last),
            "no step had tries left": not any(self._has_tries(pool, failures) for pool in self._tries),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def _is_last_chance(self, executions):
        failures = self._charged(executions)
        cause = self._cause(failures[-1])
        used = len(executions if self._has_hard_cap else failures)
        is_last = used + 1 == self._most or self._spent(failures, cause) == self._allowed(cause)
        return is_last and cause in _USE_A_TRY

    def _allowed(self, cause):
        return self._retry.get(cause, self._retry).get("retries", _RETRIES[cause]) if cause in _RETRIES else 0

    def _spent(self, failures, cause):
        return sum(self._cause(it) is cause and not self._was_free(it) for it in failures)

    def _has_tries(self, pool, failures):
        there = [it for it in failures if it.launch.handle.pool.name == pool]
        return sum(self._spent(there, cause) for cause in _USE_A_TRY) < self._tries[pool]

    def _charged(self, executions):
        return [
            it
            for it in executions
            if self._cause(it) not in (None, Cause.CANCELLED)
            and self._attempts[it.key].refund in (None, Refund.PROGRESS)
        ]

    def _cause(self, execution):
        return self._attempts[execution.key].cause

    def _was_free(self, execution):
        return self._attempts[execution.key].refund is Refund.PROGRESS


def _tries(ladder, learns):
    """Unless its tries are written, spot that has proved clearly cheaper may get twice the default."""
    steps = [step if isinstance(step, dict) else {"pool": step} for step in ladder]
    return {step["pool"]: step.get("tries", (6 if learns else 3) if step["pool"] == "spot" else inf) for step in steps}
