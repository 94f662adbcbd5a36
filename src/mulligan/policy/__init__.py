"""The retry policy: a job's history and a diagnosis go in, and a decision comes out.

It is pure, so the time and any randomness are arguments. Every decision to retry, refund or give up is made here.

- `retry_policy` fills in the defaults, and counts what a job has spent.
- `decide` is the one decision after a failure, which every front end calls.
- `ladder` chooses the pool, and `growth` the size. `in_place` says how far an attempt may grow while it runs.
- `outcomes` adds what only a run has: stopped attempts, refunds, and edits under a running attempt.
- `learning` adjusts placements and finds refunds from what other jobs have shown.
- `advice` tells a person what to ask for next time, from what `needs` finds each job to need.
"""

from mulligan.policy.decide import decide, may_restart, move_on
from mulligan.policy.ladder import explain_no_fit, place
from mulligan.policy.retry_policy import RetryPolicy
from mulligan.policy.worst_case import worst_case

__all__ = ["RetryPolicy", "decide", "explain_no_fit", "may_restart", "move_on", "place", "worst_case"]
