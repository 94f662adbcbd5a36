"""One call's attempts: each exception goes to the diagnosis and then to the policy, and the result is told."""

import logging
import random
import time
from collections.abc import Callable

from msgspec.structs import replace

from mulligan import policy
from mulligan.api.diagnosing import diagnose_exception
from mulligan.api.exceptions import NOTE, add_note, evidence_of, is_interruption, retry_after
from mulligan.api.settings import Settings
from mulligan.diagnosis.advice import BY_CAUSE
from mulligan.model.decisions import Decision, History
from mulligan.model.evidence import Diagnosis, Evidence
from mulligan.model.text import plural
from mulligan.policy.retry_after import not_before

Reader = Callable[[BaseException, BaseException | None], Evidence]

_FIRST_SHOWN, _LAST_SHOWN = 5, 20
_REPLAY_ADVICE = "Open or make that input inside the code that is retried, or read it into a file, a list or bytes."
_log = logging.getLogger("mulligan")


class Tries:
    def __init__(self, name: str, settings: Settings, read: Reader = evidence_of) -> None:
        # It puts the inputs back before each retry, and names any for which that is impossible.
        self.restore: Callable[[], str | None] = lambda: None
        self._name, self._settings, self._read = name, settings, read
        self._history = History(settings.size)
        self._lines: list[str] = []
        placement = policy.place(settings.terms, self._history, time.time())
        assert placement
        self.placement, self.number, self.wait = placement, 1, 0.0
        self.diagnosis: Diagnosis | None = None

    def go_on_after(self, error: BaseException, handling: BaseException | None) -> bool:
        """If not, the error has the history as a note, for the caller to raise."""
        if is_interruption(error, handling):
            return False
        diagnosis, decision = self.judge(error, handling)
        if decision.placement and (spent := self.restore()):
            decision = Decision(f"give up: {spent} cannot be replayed", decision.history)
            diagnosis = replace(diagnosis, advice=_REPLAY_ADVICE)
        self._tell(diagnosis, decision)
        if decision.placement is None:
            self._annotate(error, diagnosis)
            return False
        self.placement, self.number, self.wait = decision.placement, self.number + 1, decision.wait
        return True

    def judge(self, error: BaseException, handling: BaseException | None) -> tuple[Diagnosis, Decision]:
        self.diagnosis = diagnose_exception(error, self._read(error, handling), self._settings.rules)
        luck = random.SystemRandom().random()  # A seeded run stays so.
        facts = self._history, self.placement, self.diagnosis
        decision = not_before(
            retry_after(error),
            self._settings.terms,
            lambda terms: policy.decide(terms, *facts, now=time.time(), luck=luck),
        )
        self._history = decision.history
        return self.diagnosis, decision

    def succeeded(self) -> None:
        if self.number > 1:
            _log.info("%s succeeded on attempt %d", self._name, self.number)

    def abandoned(self) -> None:
        """Report a failure that was swallowed for the sake of a retry, when the loop ends without that retry."""
        assert self.diagnosis
        message = "%s left its loop after attempt %d failed, so this was neither retried nor raised: %s. %s"
        advice = "Put `break` or `return` inside `with attempt:`."
        _log.error(message, self._name, self.number - 1, self.diagnosis.evidence, advice)

    def _tell(self, diagnosis: Diagnosis, decision: Decision) -> None:
        reason = decision.reason.replace("retry on local", "retry", 1)
        self._lines.append(f"attempt {self.number}: {diagnosis.cause}: {diagnosis.evidence} -> {reason}")
        facts = {"name": self._name, "attempt": self.number, "pool": self.placement.pool.name}
        facts |= {"cause": diagnosis.cause, "wait": decision.wait if decision.placement else None}
        level = logging.WARNING if decision.placement else logging.ERROR
        _log.log(level, "%s, %s", self._name, self._lines[-1], extra={"mulligan": facts})

    def _annotate(self, error: BaseException, diagnosis: Diagnosis) -> None:
        lines = self._lines.copy()
        if len(lines) > _FIRST_SHOWN + _LAST_SHOWN:
            lines[_FIRST_SHOWN:-_LAST_SHOWN] = ["..."]
        if diagnosis.advice and diagnosis.advice != BY_CAUSE[diagnosis.cause]:  # That speaks of jobs files.
            lines.append(diagnosis.advice)
        add_note(error, "\n  ".join([f"{NOTE} on {self._name} after {plural(self.number, 'attempt')}:", *lines]))
