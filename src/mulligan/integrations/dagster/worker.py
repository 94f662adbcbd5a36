"""The part that runs in a step's pod.

Dagster records an exception as the step's failure at once, and that cannot be taken back. So the pod first asks the
policy. If this is the end, Dagster goes on as usual, failure hooks and all. If not, the pod logs the exception and
exits, and the supervisor decides once it has seen the pod's end too.
"""

import time
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from mulligan.integrations.dagster import internals
from mulligan.integrations.dagster.judging import judge
from mulligan.integrations.dagster.records import Launched, Raised
from mulligan.integrations.dagster.settings import TAG, read_settings
from mulligan.model.evidence import Evidence

BRIEF = "MULLIGAN_DAGSTER_STEP"


class Brief(Struct, frozen=True):
    run: str
    step: str
    config: dict[str, Any]
    launched: Launched


def attend(encoded: str) -> None:
    brief = msgspec.json.decode(encoded, type=Brief)
    internals.intercept(brief.run, brief.step, partial(_hand_over, brief))


def _hand_over(brief: Brief, step: internals.Step, raised: Raised, error: object) -> bool:
    if step.is_run_ending():
        return False
    raised = step.within_its_policy(raised)
    evidence = Evidence(exit_code=1, log=internals.traceback_of(error), started=time.time())
    judgement = judge(read_settings(brief.config, step.tags.get(TAG)), brief.launched, evidence, raised, step.may_retry)
    if raised.is_interrupt or judgement.decision.placement:
        what = "was interrupted" if raised.is_interrupt else "raised an exception"
        step.say(
            f"attempt {brief.launched.attempt} {what}",
            record=replace(raised, diagnosis=judgement.diagnosis),
            error=error,
        )
        return True
    step.say(f"attempt {brief.launched.attempt} failed, {judgement.message}", judgement.metadata)
    return False
