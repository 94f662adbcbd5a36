"""History and diagnosis in, decision out. Time and randomness are arguments."""

from mulligan.policy.decide import (
    decide,
    is_excused_by_progress,
    may_restart,
    may_restart_for_free,
    move_on,
    would_go_on,
)
from mulligan.policy.ladder import misfit, place
from mulligan.policy.outlook import worst_case
from mulligan.policy.terms import Terms

__all__ = [
    "Terms",
    "decide",
    "is_excused_by_progress",
    "may_restart",
    "may_restart_for_free",
    "misfit",
    "move_on",
    "place",
    "worst_case",
    "would_go_on",
]
