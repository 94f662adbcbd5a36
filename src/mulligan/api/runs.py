"""`mulligan.run`, which drives a whole run from Python."""

import json
import logging
import os
import signal
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import convert
from msgspec.structs import replace

from mulligan.api.logging_observer import LoggingObserver
from mulligan.api.types import JobResult, RunResult
from mulligan.engine.controller import Mode
from mulligan.engine.open_run import Caller, OpenRun, RunInterrupted
from mulligan.ledger import documents
from mulligan.ledger.directory import choose_state_directory
from mulligan.ledger.ledger import state_directory_for
from mulligan.ledger.run_store import RunStore
from mulligan.model.errors import InputError
from mulligan.model.jobs import PlanSource
from mulligan.model.text import printable
from mulligan.spec.nodes import as_written, node_of

_log = logging.getLogger("mulligan")


def run(
    jobs: Mapping[str, Any] | str | os.PathLike[str],
    /,
    *,
    name: str | None = None,
    params: Mapping[str, Any] | None = None,
    slots: int | None = None,
    once: bool = False,
    fresh: bool = False,
    state: str | os.PathLike[str] | None = None,
) -> RunResult:
    """Drive a run to its end, as `mulligan run` does. `jobs` is a jobs file's path, or what one would hold.

    The same call again continues its run. A job that gives up is in the result, and raises nothing.
    """
    if slots is not None and (type(slots) is not int or slots < 1):
        raise InputError(f"slots must be a whole number, 1 or more, but is {slots!r}.")
    source = replace(_source_of(jobs, name), params=_params_as_text(params))
    state_directory = choose_state_directory(state, state_directory_for(source))
    logger = LoggingObserver()
    caller = Caller(observer=logger, signals=_signals_to_handle())
    try:
        with OpenRun.open(source, state_directory, caller, slots=slots, once=once, fresh=fresh) as run:
            run.drive(Mode.ONCE if once else Mode.UNTIL_DONE, logger)
            if run.had_already_ended:
                _log.warning(
                    '"%s" had already finished, so nothing was run. fresh=True starts a new run.', run.plan.name
                )
            return _result_of(run.store)
    except RunInterrupted:
        raise KeyboardInterrupt from None


def _signals_to_handle() -> tuple[int, ...]:
    """Return SIGINT, so that Ctrl-C stops local attempts before it is raised, unless the program handles it itself."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return (signal.SIGINT,) if is_main_thread and is_default else ()


def _result_of(store: RunStore) -> RunResult:
    with store.transaction(writes=False):
        jobs = {job["name"]: job_result(job) for job in documents.job_documents(store)}
        return RunResult(name=store.name, state=store.run().state.value, cost=store.cost(), jobs=jobs)


def job_result(document: dict[str, Any]) -> JobResult:
    """Return the public form of a job, from its JSON document."""
    return convert(document | {"state": str(document["state"])}, JobResult, dec_hook=lambda _, path: Path(path))


def check_name(name: str | None) -> None:
    """Refuse a name that a run cannot have."""
    if name is not None and not (isinstance(name, str) and name.strip() and printable(name) == name):
        raise InputError("name must be printable text, and not empty.")


def _source_of(jobs: object, name: str | None) -> PlanSource:
    """Check the arguments that say what to run, and turn them into a source."""
    check_name(name)
    if isinstance(jobs, str | os.PathLike):
        return PlanSource(os.getcwd(), file=os.fspath(jobs), name=name)
    if not isinstance(jobs, Mapping):
        raise InputError('Give the path of a jobs file, or a mapping such as {"jobs": {"hi": {"run": "echo hi"}}}.')
    document = as_written(jobs, "the jobs")
    written_name = document["name"] if isinstance(document.get("name"), str) else None
    return PlanSource(os.getcwd(), document=json.dumps(document), name=name or written_name)


def _params_as_text(params: object) -> dict[str, str]:
    """Return each param as a jobs file would write it. One that is None is left to its default."""
    if not isinstance(params, Mapping | None):
        raise InputError('params must be a mapping, such as {"night": "2027-01-05"}.')
    given = node_of(params or {}, "params").mapping()
    return {name: node.text() for name, node in given.items() if node.value is not None}
