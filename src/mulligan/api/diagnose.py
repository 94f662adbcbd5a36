"""`mulligan.diagnose`: find the cause of an exception or a log, by the user's rules and then the built-in ones."""

import inspect
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeGuard

from msgspec import Struct
from msgspec.structs import replace

from mulligan.api import types
from mulligan.api.exceptions import evidence_from_exception, evidence_from_status, summarize, unwrap, verdict_by_type
from mulligan.backends.files import read_tail
from mulligan.model.errors import InputError
from mulligan.model.evidence import LOG_END_BYTES, Basis, Cause, Diagnosis, Evidence, Verdict
from mulligan.model.retry import Rule
from mulligan.spec.nodes import YamlNode, node_of
from mulligan.spec.retries import read_rules

_WHEN_IS_ASYNC = 'A rule\'s "when" must return true or false, so it cannot be async or a generator. Use a plain def'
_EXAMPLE_RULES = '[{"exception": KeyError, "cause": "config"}]'

_log = logging.getLogger("mulligan")


class PythonRule(Struct, frozen=True):
    """A PythonRule is a jobs file's rule with two more conditions: an exception's type, and a predicate."""

    rule: Rule
    exception: tuple[type[BaseException], ...] | None
    when: Callable[[Any], object] | None

    def applies_to(self, error: BaseException | None) -> bool:
        """Say whether the type and the predicate both hold for the error, or for one that it wraps.

        `error` is None for a log. The conditions of `rule` itself are left for the diagnosis to test.
        """
        if self.exception is None and self.when is None:
            return True
        if error is None:
            return False
        wanted = self.exception or BaseException
        return any(isinstance(inner, wanted) and self._predicate_holds(inner) for inner in unwrap(error))

    def _predicate_holds(self, error: BaseException) -> bool:
        """Call `when`. If it raises, log that and answer no, so as not to hide the failure that it was asked about."""
        if self.when is None:
            return True
        try:
            answer = self.when(error)
            if inspect.iscoroutine(answer):
                answer.close()
            if inspect.isawaitable(answer) or inspect.isgenerator(answer):
                raise TypeError(_WHEN_IS_ASYNC)
            return bool(answer)
        except Exception as predicate_error:
            _log.warning('A rule was skipped, since its "when" raised %s.', summarize(predicate_error))
            return False


def diagnose(
    failure: BaseException | str | bytes | os.PathLike[str],
    /,
    *,
    exit_code: int | None = None,
    rules: Sequence[types.Rule] = (),
) -> types.Diagnosis:
    """Say why something failed, from its exception, its log's text, or its log's path as a `pathlib.Path`."""
    if not isinstance(exit_code, int | None):
        raise TypeError(f"exit_code must be a whole number, not {type(exit_code).__name__}.")
    python_rules = read_python_rules(rules)
    if isinstance(failure, BaseException):
        evidence = evidence_from_exception(failure)
        if exit_code is not None:
            evidence = evidence_from_status(exit_code, evidence.log)
        diagnosis = diagnose_exception(failure, evidence, python_rules)
    else:
        evidence = evidence_from_status(exit_code, _read_log(failure))
        log_rules = [python_rule.rule for python_rule in python_rules if python_rule.applies_to(None)]
        diagnosis = _diagnose_evidence(evidence, log_rules)
    return types.Diagnosis(
        cause=diagnosis.cause, evidence=diagnosis.evidence, fingerprint=diagnosis.fingerprint, advice=diagnosis.advice
    )


def diagnose_exception(error: BaseException, evidence: Evidence, python_rules: Sequence[PythonRule]) -> Diagnosis:
    """Diagnose an exception by the user's rules, then by its text, and then by its type."""
    log_rules: list[Rule] = []
    for python_rule in python_rules:
        if not python_rule.applies_to(error):
            continue
        rule = python_rule.rule
        if rule.log is None and rule.exit_codes is None:  # It has matched, so only earlier rules can outrank it.
            verdict = Verdict(rule.cause, summarize(error), rule.advice)
            diagnosis = _diagnose_evidence(replace(evidence, verdict=verdict), log_rules)
            return replace(diagnosis, basis=Basis.RULE)
        log_rules.append(rule)

    diagnosis = _diagnose_by_text_or_type(error, evidence, log_rules)
    # In `except FileNotFoundError: download()`, the missing file is not why the download failed.
    handled = unwrap(error)[-1].__context__
    if diagnosis.cause is Cause.CONFIG and diagnosis.basis is Basis.LOG and handled:
        without_handled = _diagnose_by_text_or_type(error, evidence_from_exception(error, handled), ())
        if without_handled.cause is Cause.TRANSIENT:
            return without_handled
    return diagnosis


def _diagnose_by_text_or_type(error: BaseException, evidence: Evidence, rules: Sequence[Rule]) -> Diagnosis:
    """Diagnose the text, and fall back on the exception's type only where the text shows nothing specific.

    A type says less than a message: a ConnectionError can be about a bad certificate.
    """
    diagnosis = _diagnose_evidence(evidence, rules)
    is_vague = diagnosis.cause in (Cause.ERROR, Cause.UNKNOWN) and diagnosis.basis in (Basis.LOG, Basis.NOTHING)
    verdict = verdict_by_type(error) if is_vague else None
    if verdict is None:
        return diagnosis
    return _diagnose_evidence(replace(evidence, verdict=verdict), ())


def _diagnose_evidence(evidence: Evidence, rules: Sequence[Rule]) -> Diagnosis:
    """Diagnose as the engine does, and mask the secrets that are in this process's environment."""
    from mulligan import diagnosis  # A program in which nothing fails never pays for loading it.

    return diagnosis.diagnose(evidence, rules, environments=[os.environ])


def _read_log(failure: object) -> str:
    """Return the end of a log that was given as a path, as bytes or as text."""
    if isinstance(failure, os.PathLike):
        with open(failure, "rb") as file:
            return read_tail(file)
    if isinstance(failure, bytes):
        return failure[-LOG_END_BYTES:].decode(errors="replace")
    if isinstance(failure, str):
        if os.path.isfile(failure):
            _log.warning("%r was diagnosed as text. To read that file, give a Path.", failure)
        return failure[-LOG_END_BYTES:]
    raise TypeError(f"diagnose() takes an exception, a log's text or a Path, not {type(failure).__name__}.")


def read_python_rules(rules: object) -> tuple[PythonRule, ...]:
    """Validate one `mulligan.Rule`, or several. Raise InputError for a mistake."""
    entries: list[Any] = list(rules) if isinstance(rules, Iterable) and not isinstance(rules, Mapping) else [rules]
    if not all(isinstance(entry, Mapping) for entry in entries):
        raise InputError(f'"rules" must be a list of mappings, such as {_EXAMPLE_RULES}.')
    return tuple(map(_read_python_rule, entries))


def _read_python_rule(entry: Mapping[str, Any]) -> PythonRule:
    """Read the two conditions that only Python has, and leave the other keys to the reader of jobs files."""
    keys_only = YamlNode({key: YamlNode(None, key) for key in map(str, entry)}, "rules")
    keys_only.fields(types.Rule.__annotations__)  # Refuses an unknown key, and suggests the nearest.
    other_keys = dict(entry)
    exception = _read_exception_types(other_keys.pop("exception", None))
    when = _read_predicate(other_keys.pop("when", None))
    if other_keys.keys() & {"log", "exit_code"} or (exception is None and when is None):
        [rule] = read_rules(node_of(other_keys, "rules"))
    else:  # The reader insists on a condition that it knows, so it is given one, which is then removed.
        [rule] = read_rules(node_of(other_keys | {"exit_code": 1}, "rules"))
        rule = replace(rule, exit_codes=None)
    return PythonRule(rule, exception, when)


def _read_exception_types(value: Any) -> tuple[type[BaseException], ...] | None:
    if value is None:
        return None
    classes = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not classes or not all(map(is_exception_class, classes)):
        raise InputError(
            f'A rule\'s "exception" must be an exception class or a tuple of them, as in {_EXAMPLE_RULES}.'
        )
    return classes


def _read_predicate(when: object) -> Callable[[Any], object] | None:
    if when is None:
        return None
    if not callable(when) or is_exception_class(when):
        raise InputError('A rule\'s "when" must be a function that takes the exception. For a class, use "exception".')
    if _is_async_or_generator(when) or _is_async_or_generator(type(when).__call__):
        raise InputError(f"{_WHEN_IS_ASYNC}.")
    return when


def _is_async_or_generator(function: object) -> bool:
    checks = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    return any(check(function) for check in checks)


def is_exception_class(value: object) -> TypeGuard[type[BaseException]]:
    return isinstance(value, type) and issubclass(value, BaseException)
