"""Slurm's dependencies, and what they should be once a job can run more than once. Nothing here does any I/O.

Slurm judges each term once, when the job that it names ends, and never takes that back. So after a job has been
requeued from outside, its dependants' terms must be set again. And a job that has given up may be kept in the queue for
`mulligan retry`, where Slurm would never see it end. So the terms that only wait for its end must be removed.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import Self

from msgspec import Struct

_NEEDS_SUCCESS = ("afterok", "aftercorr")
_NEEDS_AN_END = ("afterany", "afternotok")
_MAX_TASKS_IN_A_DEPENDENCY = 100  # slurmctld tests every id on every pass.


class Term(Struct, frozen=True):
    """A Term is one condition of a dependency."""

    kind: str
    target: str = ""  # A job, a whole array or one task, as in 12 or 12_3. For `after`, a delay may follow.

    @property
    def needs_success(self) -> bool:
        return self.kind in _NEEDS_SUCCESS

    @property
    def needs_an_end(self) -> bool:
        return self.kind in _NEEDS_AN_END

    def __str__(self) -> str:
        return f"{self.kind}:{self.target}" if self.target else self.kind


class Dependency(Struct, frozen=True):
    """A Dependency is what one job waits for."""

    terms: tuple[Term, ...] = ()
    failed: frozenset[Term] = frozenset()  # Those that Slurm has found can never be met.
    needs_only_one: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a dependency as squeue prints it, or as it is given to sbatch."""
        terms = []
        failed = set()
        for kind, targets, state in re.findall(r"([a-z]+)((?::[\d_*+]+)*)(?:\((\w+)\))?", text):
            for target in targets.replace("_*", "").split(":")[1:] or [""]:
                terms.append(Term(kind, target))
                if state == "failed":
                    failed.add(terms[-1])
        return cls(tuple(terms), frozenset(failed), needs_only_one="?" in text)

    def __str__(self) -> str:
        return ("?" if self.needs_only_one else ",").join(map(str, self.terms))


class Standing(Enum):
    """A Standing is the state of a job that others wait for, in Slurm and in the ledger together."""

    SUCCEEDED = auto()
    QUEUED = auto()  # It is in the queue, and Slurm will see it end.
    UNDECIDED = auto()  # Slurm has seen it fail, and it may yet be requeued.
    PARKED = auto()  # It has given up, and is kept in the queue so that it can be retried.
    OVER = auto()  # It has given up or been cancelled, and has ended in Slurm too.


class Parent(Struct, frozen=True):
    """A Parent is one of our jobs, as its dependants need to see it."""

    id: str  # Slurm's, as it is now.
    standing: Standing
    is_misjudged: bool = False  # Slurm would judge a term on its first id, or on its whole array, wrongly.
    is_exposed: bool = False  # Slurm has seen it end, and a retry may follow.


# Given a term, this returns those of our jobs that it names.
FindParents = Callable[[Term], Sequence[Parent]]


def with_lost_terms(current: Dependency, earlier: Dependency, find_parents: FindParents) -> Dependency:
    """Return a dependency with the terms put back that Slurm has taken as met by an end which may not be the last."""
    lost = [
        term
        for term in earlier.terms
        if term not in current.terms
        and (term.needs_an_end or (term.needs_success and not earlier.needs_only_one))
        and any(parent.is_exposed for parent in find_parents(term))
    ]
    if not lost:
        return current
    return Dependency((*current.terms, *lost), current.failed, current.needs_only_one or earlier.needs_only_one)


def repaired(current: Dependency, whole: Dependency, find_parents: FindParents) -> Dependency | None:
    """Return what a waiting job's dependency should be set to, or None to leave it. `whole` has its lost terms too.

    To set a dependency makes Slurm judge all of it afresh, and a job that it has forgotten then counts as a success. So
    one that has really failed is left alone.
    """
    terms: list[Term] = []
    for term in whole.terms:
        is_in_force = term in current.terms and term not in current.failed
        replacement = _replacement(term, find_parents(term), is_in_force)
        if replacement is None and not is_in_force:
            if whole.needs_only_one:
                continue
            return None
        if whole.needs_only_one and replacement == []:
            return Dependency()
        if replacement is None or (whole.needs_only_one and len(replacement) > 1):
            replacement = [term]
        terms += replacement
    in_force = set(current.terms) - current.failed
    is_unchanged = set(terms) == in_force and (whole.needs_only_one or not current.failed)
    if is_unchanged:
        return None
    return Dependency(tuple(dict.fromkeys(terms)), needs_only_one=whole.needs_only_one)


def _replacement(term: Term, parents: Sequence[Parent], is_in_force: bool) -> list[Term] | None:
    """Return the terms that say what this one means now. There are none if it is met. None means to leave it."""
    standings = {parent.standing for parent in parents}
    is_sound = is_in_force and not any(parent.is_misjudged for parent in parents)
    if not parents or Standing.UNDECIDED in standings:
        return None
    if term.needs_success:
        unfinished = [parent for parent in parents if parent.standing is not Standing.SUCCEEDED]
        can_wait = is_in_force and len(unfinished) > _MAX_TASKS_IN_A_DEPENDENCY  # Slurm judges it only at the end.
        return None if is_sound or can_wait or Standing.OVER in standings else _terms("afterok", unfinished)
    if not term.needs_an_end or (is_sound and Standing.PARKED not in standings):
        return None
    queued = [parent for parent in parents if parent.standing is Standing.QUEUED]
    if is_in_force and len(queued) > _MAX_TASKS_IN_A_DEPENDENCY:
        return None
    if term.kind == "afterany" or not standings.isdisjoint({Standing.PARKED, Standing.OVER}):
        return _terms("afterany", queued)
    # Slurm cannot say "when all have ended, if any has failed" of single tasks. This is set again as they end.
    return _terms("afternotok", queued[:1]) + _terms("afterany", queued[1:]) if queued else None


def _terms(kind: str, parents: Iterable[Parent]) -> list[Term]:
    return [Term(kind, parent.id) for parent in parents]
