"""Working out which jobs `--only` leaves out: all but those that it names, and what they need."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from mulligan.model.errors import input_error
from mulligan.model.jobs import Job, TableSource
from mulligan.model.text import did_you_mean, quoted
from mulligan.spec.dependencies import DependencyGraph


def left_out(patterns: Sequence[str], graph: DependencyGraph, sources: Mapping[str, TableSource]) -> frozenset[str]:
    """Return the names of the jobs that must not run. Refuse a pattern that names no job."""
    if not patterns:
        return frozenset()
    pending = [name for pattern in patterns for name in _named_by(pattern, graph)]
    chosen = set(pending)
    while pending:
        needed = set(_needed_by(pending.pop(), graph, sources)) - chosen
        chosen |= needed
        pending += needed
    return frozenset(graph.jobs.keys() - chosen)


def _named_by(pattern: str, graph: DependencyGraph) -> list[str]:
    """Return what a pattern names: a group of rows, or else a job or a table, or else whatever it matches as a glob."""
    if rows := graph.rows_named(pattern):
        return rows
    if pattern in graph.jobs or pattern in graph.tables:
        return [pattern]
    names = [job.name for job in graph.jobs.values() if _matches(job, pattern)]
    if not names:
        raise input_error(
            f"--only {quoted(pattern)} matches no job.{did_you_mean(pattern, [*graph.tables, *graph.jobs])}"
        )
    return names


def _matches(job: Job, pattern: str) -> bool:
    """Return True if a glob matches a job or its table, or could match one of the rows that a placeholder awaits."""
    table_pattern = pattern.partition("/")[0] if job.absence else pattern
    return fnmatchcase(job.name, pattern) or fnmatchcase(job.spec.name, table_pattern)


def _needed_by(name: str, graph: DependencyGraph, sources: Mapping[str, TableSource]) -> Iterator[str]:
    """Yield what a job or a table waits for. A glob's rows are known only once all of its parents have ended."""
    job = graph.jobs.get(name)
    yield from job.needs + job.after_any if job else graph.tables.get(name, ())
    source = sources.get(job.spec.name if job else name)
    if source and source.is_glob:
        yield from source.parents
