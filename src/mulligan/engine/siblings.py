"""Supplying the logs of a failed job's successful siblings, by which the diagnosis tells noise from a cause."""

import re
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
        """Return the end of each noted sibling's last log, and its lines about its row as `failed` would word them."""
        store = self._run.store
        logs = []
        for node in self._successes.get(failed.record.table_name or "", ()):
            if node.record.state is not JobState.SUCCEEDED:
                continue
            for attempt in store.attempts(node.record)[-1:]:
                path = store.layout.log(node.record, attempt)
                log = read_logs(path, stdout_path_for(path))
                logs += [log, _lines_for_another_row(log, _values_of(node), _values_of(failed))]
        return logs


def _values_of(node: JobNode) -> tuple[str, ...]:
    return node.planned.values if node.planned else ()


def _lines_for_another_row(log: str, values: tuple[str, ...], other_values: tuple[str, ...]) -> str:
    """Return the lines that hold one of a row's values, with another row's in its place.

    A bare number is left alone, since it may be a status.
    """
    pairs = zip(values, other_values, strict=False)
    replacements = {value: other for value, other in pairs if value != other and any(map(str.isalpha, value))}
    if not replacements:
        return ""
    choices = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    value = re.compile(rf"(?<![^\W_])(?:{choices})(?![^\W_])")
    lines = (line for line in log.splitlines() if any(map(line.__contains__, replacements)))
    return value.sub(lambda match: replacements[match[0]], "\n".join(lines))
