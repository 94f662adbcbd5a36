"""Supplying the logs of a failed job's successful siblings, by which the diagnosis tells noise from a cause."""

from collections import defaultdict

from mulligan.backends.files import read_logs, stdout_path_for
from mulligan.engine.graph import JobNode
from mulligan.engine.state import LiveRun
from mulligan.model.states import JobState

_LOGS_PER_TABLE = 2


class SiblingLogs:
    """SiblingLogs knows the first few rows of each table that succeeded. It reads nothing until a row fails."""

    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self._successes: defaultdict[str, list[JobNode]] = defaultdict(list)
        for node in run.graph.nodes:
            if node.record.state is JobState.SUCCEEDED:
                self.add(node)

    def add(self, node: JobNode) -> None:
        """Take note of a job that has succeeded."""
        table = node.record.table_name
        if table and len(self._successes[table]) < _LOGS_PER_TABLE:
            self._successes[table].append(node)

    def read(self, failed: JobNode) -> list[str]:
        """Return the end of each noted sibling's last log."""
        store = self._run.store
        paths = [
            store.layout.log(node.record, attempt)
            for node in self._successes.get(failed.record.table_name or "", ())
            if node.record.state is JobState.SUCCEEDED
            for attempt in store.attempts(node.record)[-1:]
        ]
        return [read_logs(path, stdout_path_for(path)) for path in paths]
