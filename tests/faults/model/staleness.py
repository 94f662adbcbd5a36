"""When a job may run again, restated from what people did and what really ran. Nothing here comes from the engine.

Events are ordered by moments, which count up, since many happen at one virtual time and the hosts' clocks jump.
"""

from collections import defaultdict
from enum import Enum, auto


class Change(Enum):
    COMMAND = auto()
    ROWS = auto()  # Of a table that it depends on.
    SOURCE = auto()
    TOUCH = auto()  # Of a source, while an attempt was live. It allows a rerun, and does not call for one.
    GRANT = auto()  # By `retry`.
    NEW = auto()  # It was added to the jobs file.
    DELETION = auto()  # Of its output.
    INTRUSION = auto()  # A person's file was put at its output, which is no reason to run it again.


_DISTURBING = (Change.COMMAND, Change.ROWS, Change.SOURCE, Change.TOUCH, Change.GRANT, Change.NEW)


class Staleness:
    def __init__(self, project, executions):
        """`executions` gives those of a job that have started."""
        self._project = project
        self._executions = executions
        self._moments = defaultdict(list)

    def note(self, change, jobs, moment):
        for job in jobs:
            self._moments[job, change].append(moment)

    def count(self, change, job):
        return len(self._moments[job, change])

    def reason(self, last, command):
        """Say why a job that would now run `command` is not what it was at its `last` execution, or return None."""
        job = last.launch.job
        if reason := self._own_reason(last, command):
            return reason
        if any(self._has_started(parent, last.began_at) for parent in self._project.all_parents(job)):
            return "a parent ran again"
        followed = self._project.parents(job, "after_any")
        if followed and self._unsettled(last.read_at).intersection(followed):
            return "a job that it runs after was to run again"  # That one may then have been cancelled or blocked.
        if any(map(self._has_unsure_rows, followed)):
            return "a parent's rows changed"
        deleted_at = self._latest(Change.DELETION, job)
        if deleted_at > last.began_at and self._is_wanted(job, self._unsettled(deleted_at, ignoring=job)):
            return "its output is gone and wanted"
        return None

    def awaits_a_parent(self, last):
        """Say whether a parent has had a reason to run since a job's `last` execution, which outdates that too."""
        return not self._unsettled(last.read_at).isdisjoint(self._project.all_parents(last.launch.job))

    def has_returned(self, last):
        return self._latest(Change.NEW, last.launch.job) > last.read_at

    def _own_reason(self, last, command):
        job = last.launch.job
        if command != last.launch.command:
            return "it was edited"
        if self._latest(Change.ROWS, job) > last.read_at:
            return "a parent's rows changed"
        if self._latest(Change.SOURCE, job) > last.decided_at:
            return "a source changed"
        if self._latest(Change.TOUCH, job) > last.decided_at:
            return "a source was written under it"
        return None

    def _unsettled(self, since, ignoring=None):
        """Return the jobs that have had a reason to run since a moment."""
        project = self._project
        found = {job for job in project.known_jobs() if job != ignoring and self._was_disturbed(job, since)}
        while True:
            more = {
                job
                for job in project.known_jobs() - found - {ignoring}
                if found.intersection(project.all_parents(job))
                or (self._is_gone(job, since) and self._is_wanted(job, found))
            }
            if not more:
                return found
            found |= more

    def _was_disturbed(self, job, since):
        if any(self._latest(change, job) > since for change in _DISTURBING):
            return True
        executions = self._executions(job)
        if not executions:
            return False
        last = executions[-1]
        is_behind = any(self._has_started(parent, last.began_at) for parent in self._project.all_parents(job))
        return last.began_at > since or is_behind or self._own_reason(last, self._project.entry_of(job)["run"])

    def _is_wanted(self, job, unsettled):
        """An output is wanted if it is a final one, or if a job that reads it is to run."""
        readers = self._project.dependants(job)
        is_final = not readers & self._project.jobs.keys()
        return is_final or any(reader in unsettled or not self._has_succeeded(reader) for reader in readers)

    def _has_unsure_rows(self, job):
        """Say whether a job's table is a glob over files that are not the whole work of a success."""
        split = self._project.split_of(job)
        return split and (not self._has_succeeded(split) or self.count(Change.INTRUSION, split))

    def _is_gone(self, job, since):
        executions = self._executions(job)
        return bool(executions) and self._latest(Change.DELETION, job) > min(since, executions[-1].began_at)

    def _has_succeeded(self, job):
        executions = self._executions(job)
        is_granted = executions and self._latest(Change.GRANT, job) > executions[-1].began_at
        return bool(executions) and executions[-1].has_succeeded and not is_granted

    def _has_started(self, job, since):
        return any(execution.began_at > since for execution in self._executions(job))

    def _latest(self, change, job):
        return max(self._moments[job, change], default=-1)
