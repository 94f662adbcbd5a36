"""One attempt of a Snakemake job: `python -m mulligan.integrations.snakemake.attempt REQUEST`.

It runs Snakemake for that job alone, as other executors do. But it tells the rule the size that the job has grown to,
and passes on the rule's log and exit status, which Snakemake would hide. No wildcard passes through a shell.
"""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from math import ceil

from snakemake import cli
from snakemake.dag import DAG
from snakemake.logging import logger
from snakemake_interface_executor_plugins.utils import TargetSpec

from mulligan.integrations.snakemake import originals, requests
from mulligan.model.evidence import LOG_END_BYTES

_SET_RESOURCES = "--set-resources"


def run(request: requests.Request) -> int:
    """Run a request, and return the exit status of its rule."""
    originals.keep_or_restore(request)
    # The waiting Snakemake protects outputs as it records them. Any sooner, and it could not ask for this job again.
    DAG.handle_protected = lambda dag, job: None
    os.chdir(request.directory)
    arguments = list(request.arguments)
    if grown := list(_grown_resources(request)):
        if _SET_RESOURCES not in arguments:  # Snakemake would heed only the last of two such flags.
            arguments.append(_SET_RESOURCES)
        end = arguments.index(_SET_RESOURCES) + 1
        while end < len(arguments) and not arguments[end].startswith("--"):
            end += 1
        arguments[end:end] = grown
    parser, options = cli.parse_args(arguments)
    options.target_jobs = [TargetSpec(*target) for target in request.targets]  # The flag cannot hold a comma.
    options.printshellcmds = False
    errors = _Errors()
    logger.addFilter(errors)
    old_logs = _stamped(request.logs)
    if cli.args_to_api(options, parser):
        return 0
    from mulligan.diagnosis.snakemake_logs import rule_status

    _show_logs([path for _, path in sorted(_stamped(request.logs) - old_logs)])
    return rule_status("\n".join(errors.messages)) or 1


class _Errors(logging.Filter):
    """An _Errors is a filter that keeps Snakemake's error messages, and lets everything through."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            self.messages.append(str(record.msg))
        return True


def _grown_resources(request: requests.Request) -> Iterator[str]:
    """Yield `RULE:RESOURCE=VALUE` for each amount, scaled by how much more this attempt has than was asked for."""
    memory = _growth("MULLIGAN_MEMORY_MB", request.memory_mb)
    time = _growth("MULLIGAN_TIME_S", request.time_s)
    for rule, amounts in request.amounts.items():
        for resource, amount in amounts.items():
            factor = time if resource == "runtime" else memory
            if factor != 1:
                yield f"{rule}:{resource}={ceil(round(amount * factor, 3))}"


def _growth(variable: str, asked: int | None) -> float:
    given = os.environ.get(variable)
    return int(given) / asked if given and asked else 1


def _stamped(paths: list[str]) -> set[tuple[int, str]]:
    """Return each file that exists with its time, so that an earlier attempt's log is not taken for this one's."""
    return {(os.stat(path).st_mtime_ns, path) for path in paths if os.path.isfile(path)}


def _show_logs(paths: list[str]) -> None:
    """Print the end of each log. They can be far too large to print whole."""
    for path in paths:
        with suppress(OSError), open(path, "rb") as log:
            log.seek(max(os.path.getsize(path) - LOG_END_BYTES // 2 // len(paths), 0))
            print(f"Logfile {path}:\n{log.read().decode(errors='replace')}", file=sys.stderr)


if __name__ == "__main__":
    try:
        asked_for = requests.read(requests.path_of(sys.argv[1]))
    except FileNotFoundError:
        sys.exit(requests.CLOSED)
    sys.exit(run(asked_for))
