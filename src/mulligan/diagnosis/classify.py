"""Turning the evidence about a failed attempt into a diagnosis.

The kinds of evidence are tried strongest first: the user's rules, the platform's verdict, the measured peak, a missing
output, the exit status, and the log.
"""

import re
from collections.abc import Sequence
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from mulligan.diagnosis.findings import Weight
from mulligan.diagnosis.fingerprints import fingerprint
from mulligan.diagnosis.lines import Environments, clean, quote, shorten
from mulligan.diagnosis.root_cause import RootCause, find_root_cause
from mulligan.diagnosis.rules import RuleResult, apply_rules
from mulligan.diagnosis.snakemake_logs import rule_status
from mulligan.model.evidence import Basis, Cause, Diagnosis, Evidence
from mulligan.model.exit_statuses import SIGNAL_EXIT_BASE
from mulligan.model.resources import format_size
from mulligan.model.retry import Rule
from mulligan.model.text import mask

# What to do about each cause, when nothing more exact is known.
ADVICE_BY_CAUSE = {
    Cause.PREEMPTED: "The machine was taken back. Save progress under $MULLIGAN_CHECKPOINT, and end the `ladder:` "
    "with a pool that is not spot.",
    Cause.NODE: "The machine or its runtime was faulty. If the same node keeps failing, tell its administrator.",
    Cause.CAPACITY: "No machine could be had. Add another zone or machine type to the `ladder:`, or ask for less.",
    Cause.MEMORY: "Raise `memory` under `resources:`. If the tool has a memory setting of its own, "
    "derive it from $MULLIGAN_MEMORY_MB.",
    Cause.GPU_MEMORY: "Use a smaller batch or model, or add a step with more `gpu_memory` to the `ladder:`. "
    "More host memory will not help.",
    Cause.DISK: "Free some space or raise `disk` under `resources:`, and check that TMPDIR is on the large disk.",
    Cause.TIMEOUT: "Raise `time` under `resources:`, or save progress under $MULLIGAN_CHECKPOINT "
    "so that a retry resumes.",
    Cause.TRANSIENT: "A service or the network failed, which usually passes. If it lasts, check the address "
    "and the service's health.",
    Cause.UNKNOWN: "Make the command print why it fails, or say what its exit code means under `rules:`.",
    Cause.ERROR: "Fix the program or its input. If this failure passes by itself, give its cause under `rules:`.",
    Cause.CONFIG: "Retrying will not help: fix the command, its environment or its permissions.",
    Cause.CANCELLED: "Someone stopped it, so it runs again only when you ask for that.",
}
GUESS_ADVICE = "The log only hints at this cause; `rules:` can correct it."
_MISSING_OUTPUT_ADVICE = (
    "Check that `outputs:` names what the command writes, and that the command does not hide a failure."
)
_KILLED_WITH_ROOM_ADVICE = (
    "Something other than its memory limit killed it: a person, a watchdog, or a machine short of memory. "
    "The machine's kernel log may say which."
)
_CRASH_ADVICE = (
    "The program crashed. Run it on this input under a debugger; if it passes on another node, suspect the first."
)

# Shares of the memory limit. A sampled peak misses the last moments, so both leave room.
_NEAR_THE_LIMIT = 0.85
_FAR_BELOW_THE_LIMIT = 0.5

_FAILED_TO_LOAD = re.compile(
    r"(?i)input/output error|stale (?:nfs )?file|transport endpoint|allocate memory$|map segment"
)
_REASONS_TO_KILL = frozenset({Cause.PREEMPTED, Cause.NODE, Cause.MEMORY, Cause.DISK, Cause.TIMEOUT, Cause.CANCELLED})

_SIGKILL = 9
_PBS_SIGNAL_OFFSET = 256
_WRAPPED_SIGKILL = 247  # Python reports a SIGKILL as -9, which becomes this when it is passed on to `exit`.
_AMBIGUOUS_NEGATIVE_CODES = (-1, -2)  # These are more often a program's own choice than a signal.


class _ExitStatus(Struct, frozen=True):
    """An _ExitStatus holds what a signal or a special exit code says by itself."""

    cause: Cause
    text: str
    advice: str | None = None
    is_certain: bool = False  # Otherwise a clear log outranks it.
    is_deliberate: bool = False  # The program chose it, so even a hint in its last words is the reason.


# The numbers are Linux's, since that is where jobs run, wherever their logs are read.
_STATUS_BY_SIGNAL = {
    1: _ExitStatus(Cause.UNKNOWN, "ended by SIGHUP, and nothing says why", "Its terminal or session may have closed."),
    2: _ExitStatus(Cause.CANCELLED, "interrupted by SIGINT"),
    4: _ExitStatus(
        Cause.NODE,
        "crashed with SIGILL, an instruction that this CPU lacks",
        "The program was probably built for a newer CPU. Rebuild it without -march=native, or keep to newer nodes.",
    ),
    5: _ExitStatus(Cause.ERROR, "crashed with SIGTRAP", _CRASH_ADVICE),
    6: _ExitStatus(Cause.ERROR, "aborted with SIGABRT", _CRASH_ADVICE, is_deliberate=True),
    7: _ExitStatus(
        Cause.ERROR, "crashed with SIGBUS", "Look for a full /dev/shm, or a mapped file that changed in use."
    ),
    8: _ExitStatus(Cause.ERROR, "crashed with SIGFPE, an arithmetic fault", _CRASH_ADVICE),
    _SIGKILL: _ExitStatus(Cause.MEMORY, "killed by SIGKILL, which is usually the out-of-memory killer"),
    11: _ExitStatus(Cause.ERROR, "crashed with SIGSEGV, a segmentation fault", _CRASH_ADVICE),
    12: _ExitStatus(Cause.TIMEOUT, "ended by SIGUSR2, which schedulers send at a time limit"),
    13: _ExitStatus(
        Cause.ERROR,
        "ended by SIGPIPE: the reader of its output had gone",
        "Under pipefail, a reader that stops early, such as `head`, fails the pipeline. Let it read everything.",
    ),
    14: _ExitStatus(
        Cause.TIMEOUT, "ended by SIGALRM, its own alarm", "The limit is the program's own: raise it there."
    ),
    15: _ExitStatus(
        Cause.UNKNOWN,
        "ended by SIGTERM, and nothing says who sent it or why",
        "If machines in this pool can be taken back, mark it `spot: true`, so that this counts as a preemption.",
    ),
    24: _ExitStatus(
        Cause.TIMEOUT, "ended by SIGXCPU, at its limit of CPU time", "Check `ulimit -t` and the queue's limits."
    ),
    25: _ExitStatus(
        Cause.DISK, "ended by SIGXFSZ, at the limit on a file's size", "More disk will not help: raise `ulimit -f`."
    ),
}
_STATUS_BY_CODE = {
    124: _ExitStatus(
        Cause.TIMEOUT,
        "the status that `timeout` gives at its limit",
        'If the command sets its own limit, write `timeout "$MULLIGAN_TIME_S"`, so that it grows with the job\'s.',
    ),
    126: _ExitStatus(Cause.CONFIG, "the command could not be executed", "Check its mode, its #! line and its format."),
    127: _ExitStatus(Cause.CONFIG, "a command was not found", "Check its spelling, and the PATH where the job runs."),
    -26: _ExitStatus(Cause.MEMORY, "PBS's code for a job over its limit of virtual memory"),
    -27: _ExitStatus(Cause.MEMORY, "PBS's code for a job over its limit of memory"),
    -28: _ExitStatus(Cause.TIMEOUT, "PBS's code for a job over its limit of CPU time"),
    -29: _ExitStatus(Cause.TIMEOUT, "PBS's code for a job over its wall time"),
    50001: _ExitStatus(Cause.PREEMPTED, "Google Batch's code for a preempted VM", is_certain=True),
    50002: _ExitStatus(Cause.NODE, "Google Batch's code for a VM that stopped reporting"),
    50003: _ExitStatus(Cause.NODE, "Google Batch's code for a VM that rebooted", is_certain=True),
    50004: _ExitStatus(Cause.NODE, "Google Batch's code for a task that could not be cancelled"),
    50005: _ExitStatus(Cause.TIMEOUT, "Google Batch's code for a task that ran too long", is_certain=True),
    50006: _ExitStatus(Cause.NODE, "Google Batch's code for a VM that was recreated", is_certain=True),
    0xC0000005: _ExitStatus(Cause.ERROR, "Windows' code for an access violation", _CRASH_ADVICE),
    0xC0000017: _ExitStatus(Cause.MEMORY, "Windows' code for a lack of memory"),
    0xC0000135: _ExitStatus(Cause.CONFIG, "Windows' code for a missing DLL"),
    0xC000013A: _ExitStatus(Cause.CANCELLED, "Windows' code for Ctrl-C"),
}


def diagnose(
    evidence: Evidence,
    rules: Sequence[Rule] = (),
    own_values: Sequence[str] = (),
    environments: Environments = (),
    successful_logs: Sequence[str] = (),
    is_one_run: bool = False,
) -> Diagnosis:
    """Find the cause of a failure. Whatever the result quotes has its secrets masked.

    `own_values` are the job's name and its row's values, which the fingerprint ignores. `environments` hold the
    variables that the job could read, so that the values of the secret ones are masked too. `successful_logs` come
    from jobs of the same kind that succeeded, so a line that they show too is not why this one failed.
    `is_one_run` says that the log is one attempt's own, so that steps which begin alike are not taken for several runs.
    """
    classifier = _Classifier(evidence, own_values, environments, successful_logs, is_one_run)
    rule_result = apply_rules(rules, evidence.exit_code, classifier.log, environments)
    diagnosis = (
        classifier.by_rule(rule_result)
        or classifier.by_verdict()
        or classifier.by_peak_memory()
        or classifier.by_missing_output()
        or classifier.by_exit_status()
        or classifier.by_log()
    )
    advice = " ".join([diagnosis.advice or ADVICE_BY_CAUSE[diagnosis.cause], *rule_result.skipped])
    return replace(diagnosis, evidence=shorten(diagnosis.evidence), advice=advice, lasts=classifier.lasts(diagnosis))


class _Classifier:
    """A _Classifier diagnoses one failure. Each `by_` method tries one kind of evidence, and returns None to pass."""

    def __init__(
        self,
        evidence: Evidence,
        own_values: Sequence[str],
        environments: Environments,
        successful_logs: Sequence[str],
        is_one_run: bool,
    ) -> None:
        self.log = clean(evidence.log)
        # Snakemake exits 1 whatever its rule did, and only its log has the rule's own status.
        status = rule_status(self.log) if evidence.exit_code == 1 else None
        self._evidence = replace(evidence, exit_code=status) if status else evidence
        self._own_values = own_values
        self._environments = environments
        self._successful_logs = successful_logs
        self._is_one_run = is_one_run

    def by_rule(self, result: RuleResult) -> Diagnosis | None:
        """Take the cause from the user's rule that matched."""
        rule = result.rule
        if not rule:
            return None
        advice = rule.advice and self._mask(rule.advice)
        if result.line and result.line.strip():
            line = quote(result.line)
            return Diagnosis(rule.cause, line, Basis.RULE, fingerprint(line, self._own_values), advice)
        text = f"{self._describe_exit()}, which a rule calls {rule.cause}"
        return Diagnosis(rule.cause, text, Basis.RULE, self._log_fingerprint(), advice)

    def by_verdict(self) -> Diagnosis | None:
        """Take the cause that the platform gave."""
        verdict = self._evidence.verdict
        if not verdict:
            return None
        text = self._mask(verdict.text)
        digest = None
        if verdict.cause in (Cause.ERROR, Cause.CONFIG):
            digest = self._log_fingerprint() or fingerprint(text, self._own_values)
        advice = self._mask(verdict.advice) if verdict.advice else self._log_advice(verdict.cause)
        return Diagnosis(verdict.cause, text, Basis.PLATFORM, digest, advice)

    def by_peak_memory(self) -> Diagnosis | None:
        """Decide whether a SIGKILL was for memory, if the peak was either near the limit or far below it."""
        peak = self._evidence.peak_memory
        limit = self._evidence.limits.memory
        if _signal_of(self._evidence) != _SIGKILL or not peak or not limit:
            return None
        text = f"killed by SIGKILL at a peak of {format_size(peak)}, with a limit of {format_size(limit)}"
        if peak >= _NEAR_THE_LIMIT * limit:
            return Diagnosis(Cause.MEMORY, text, Basis.MEASUREMENT, None, self._log_advice(Cause.MEMORY))
        if peak < _FAR_BELOW_THE_LIMIT * limit and not self._log_explains_kill():
            return Diagnosis(Cause.UNKNOWN, text, Basis.MEASUREMENT, None, _KILLED_WITH_ROOM_ADVICE)
        return None

    def by_missing_output(self) -> Diagnosis | None:
        """Call an exit 0 without a declared output an error, unless the log clearly names another cause."""
        if not self._evidence.missing_outputs:
            return None
        root = self._root_cause
        if root and root.cause is not Cause.ERROR and root.weight >= Weight.CLEAR and not root.is_outlived:
            return self.by_log()
        first, *others = self._evidence.missing_outputs
        text = f"exit 0, but it did not write {self._mask(first)}"
        digest = fingerprint(text, self._own_values)
        if others:
            text += f" and {len(others):,} more"
        return Diagnosis(Cause.ERROR, text, Basis.EXIT_STATUS, digest, _MISSING_OUTPUT_ADVICE)

    def by_exit_status(self) -> Diagnosis | None:
        """Take the cause from a signal or a special exit code, unless the log says more. Quote a log that agrees."""
        status = _exit_status_of(self._evidence)
        if not status:
            return None
        root = self._root_cause
        text = f"{self._describe_exit()}: {status.text}"
        if not root:
            return Diagnosis(status.cause, text, Basis.EXIT_STATUS, None, status.advice)
        if not status.is_certain and _log_outranks(root, status):
            return None
        if root.cause is status.cause and root.weight >= Weight.COMPLAINT and not root.is_outlived:
            advice = root.advice or status.advice
            return Diagnosis(status.cause, root.evidence, Basis.EXIT_STATUS, self._log_fingerprint(), advice)
        digest = None
        if status.cause in (Cause.ERROR, Cause.CONFIG):
            digest = fingerprint(f"{status.text} {root.identity}", self._own_values)
        if status.cause is Cause.CONFIG:
            text = f"{text}: {root.evidence}"
        return Diagnosis(status.cause, text, Basis.EXIT_STATUS, digest, status.advice)

    def by_log(self) -> Diagnosis:
        """Take the log's root cause. This is the last resort, so a log that shows none is `unknown`."""
        root = self._root_cause
        if not root:
            return Diagnosis(Cause.UNKNOWN, f"{self._describe_exit()}, and the log is empty", Basis.NOTHING)
        if root.cause is Cause.UNKNOWN and root.weight is Weight.NONE:
            text = f"{self._describe_exit()}, and the log does not say why. It ends: {root.evidence}"
            return Diagnosis(Cause.UNKNOWN, text, Basis.NOTHING, self._log_fingerprint())
        return Diagnosis(root.cause, root.evidence, Basis.LOG, self._log_fingerprint(), root.advice)

    def lasts(self, diagnosis: Diagnosis) -> bool:
        """Tell whether a lack of disk is, by the log, one that no retry can cure. A user's rule is never overruled."""
        if diagnosis.cause is not Cause.DISK or diagnosis.basis is Basis.RULE:
            return False
        return self._root_cause is not None and self._root_cause.lasts

    @cached_property
    def _root_cause(self) -> RootCause | None:
        """Read the log, which is the slow part, only if it is needed."""
        root = find_root_cause(self.log, self._environments, self._successful_logs, self._is_one_run)
        if root and root.is_guess:
            return replace(root, advice=f"{GUESS_ADVICE} {root.advice or ADVICE_BY_CAUSE[root.cause]}")
        return root

    def _mask(self, text: str) -> str:
        return mask(clean(text), *self._environments)

    def _describe_exit(self) -> str:
        code = self._evidence.exit_code
        return "no exit status" if code is None else f"exit {code}"

    def _log_fingerprint(self) -> str | None:
        root = self._root_cause
        return fingerprint(root.identity, self._own_values, root.location) if root else None

    def _log_advice(self, cause: Cause) -> str | None:
        """Return the advice that the log suggests, if it points to the same cause."""
        root = self._root_cause
        return root.advice if root and root.cause is cause else None

    def _log_explains_kill(self) -> bool:
        """Tell whether the log gives a reason for a SIGKILL."""
        root = self._root_cause
        if not root or root.cause is Cause.UNKNOWN:
            return False
        if root.cause is Cause.MEMORY:  # A shell's "Killed" only repeats the status, so this takes a platform's word.
            return root.weight is Weight.PLATFORM
        return root.weight >= Weight.CLEAR and _log_outranks(root, _STATUS_BY_SIGNAL[_SIGKILL])


def _signal_of(evidence: Evidence) -> int | None:
    """Return the signal that ended an attempt, whether it was reported as such or is hidden in the exit code."""
    code = evidence.exit_code
    if evidence.signal or code is None:
        return evidence.signal
    if code == _WRAPPED_SIGKILL:
        return _SIGKILL
    if code in _AMBIGUOUS_NEGATIVE_CODES:
        return None
    for signal in (code - SIGNAL_EXIT_BASE, code - _PBS_SIGNAL_OFFSET, -code):
        if signal in _STATUS_BY_SIGNAL:
            return signal
    return None


def _exit_status_of(evidence: Evidence) -> _ExitStatus | None:
    """Return what the signal or the exit code says, or None for an ordinary exit."""
    signal = _signal_of(evidence)
    if not signal:
        return _STATUS_BY_CODE.get(evidence.exit_code or 0)
    if signal in _STATUS_BY_SIGNAL:
        return _STATUS_BY_SIGNAL[signal]
    return _ExitStatus(Cause.UNKNOWN, f"ended by signal {signal}, and nothing says why")


def _log_outranks(root: RootCause, status: _ExitStatus) -> bool:
    """Tell whether the log's root cause says more than an exit status that is not certain."""
    if status.cause is Cause.CONFIG:  # A program also fails to load when its file system does, or memory is short.
        return root.weight >= Weight.CLEAR and bool(_FAILED_TO_LOAD.search(root.evidence))
    if root.weight is Weight.PLATFORM:
        return True
    if root.cause in (Cause.UNKNOWN, status.cause) or root.is_outlived:
        return False
    if root.weight >= Weight.CLEAR:
        return True
    if status.cause is Cause.ERROR:  # Libraries abort when they lose a peer or a device.
        min_weight = Weight.VAGUE if status.is_deliberate else Weight.SYMPTOM
        return root.weight >= min_weight and root.cause is not Cause.CONFIG
    if status.cause is Cause.UNKNOWN:
        return root.weight >= Weight.VAGUE or root.cause in _REASONS_TO_KILL
    if root.weight is Weight.VAGUE:  # A launcher kills the other ranks when one aborts.
        return root.cause in _REASONS_TO_KILL or root.cause is Cause.ERROR
    return root.weight >= Weight.WEAK and root.cause in _REASONS_TO_KILL
