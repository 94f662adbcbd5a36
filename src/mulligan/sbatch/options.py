"""mulligan's own options for a Slurm job, which come from `#MULLIGAN` lines and from `MULLIGAN_*` variables."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from mulligan.model.errors import input_error
from mulligan.model.text import did_you_mean, listed

# Each option, with an example of its value.
OPTIONS = {"retries": "3", "delay": "5m", "max-memory": "64G", "max-time": "12h", "fallback": "regular"}
RUN_NAME = "sbatch"
MAIN_POOL = "slurm"
FALLBACK_POOL = "fallback"
_TRIES_BEFORE_FALLBACK = 3


def read_options(environment: Mapping[str, str], header: bytes = b"", file: str = "") -> dict[str, str]:
    """Return the options that are set, or raise InputError. As with sbatch's, a variable wins over a script's line."""
    options: dict[str, str] = {}
    for number, line in enumerate(os.fsdecode(header).split("\n"), 1):
        if re.match(r"#MULLIGAN\b", line):
            try:
                options |= dict(_options_in_line(line))
            except ValueError as error:
                raise input_error(str(error), file, number) from None
    for name in OPTIONS:
        variable = f"MULLIGAN_{name.upper().replace('-', '_')}"
        if environment.get(variable):
            try:
                options[name] = _checked(name, environment[variable])
            except ValueError as error:
                raise input_error(str(error), variable) from None
    return options


def job_keys(options: Mapping[str, str]) -> dict[str, Any]:
    """Return the keys of a jobs file that say the same as these options.

    Slurm requeues a preempted job without limit, and so may the job's own script. So by default nothing but each
    cause's budget limits the attempts.
    """
    retry: dict[str, Any] = {"retries": options["retries"]} if "retries" in options else {"max_attempts": "unlimited"}
    if "delay" in options:
        retry["backoff"] = options["delay"]
    for name, cause in ("max-memory", "memory"), ("max-time", "timeout"):
        if name in options:
            retry[cause] = {"max": options[name]}
    if "fallback" in options:
        return {"retry": retry, "ladder": [{"pool": MAIN_POOL, "tries": _TRIES_BEFORE_FALLBACK}, FALLBACK_POOL]}
    return {"retry": retry, "pool": MAIN_POOL}


def _options_in_line(line: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the value of each option in a `#MULLIGAN` line, or raise ValueError."""
    words = [word.strip("\"'") for word in re.split(r"[\s=]+", line.split("#")[1].strip())[1:]]
    while words:
        word = words.pop(0)
        name = word.removeprefix("--")
        if name == word or name not in OPTIONS:
            known = [f"--{option}" for option in OPTIONS]
            advice = did_you_mean(word, known) or f" They are {listed(known)}."
            raise ValueError(f'"{word}" is not one of mulligan\'s options.{advice}')
        if not words:
            raise ValueError(f"{word} has no value. Write it like {word}={OPTIONS[name]}.")
        yield name, _checked(name, words.pop(0))


def _checked(name: str, value: str) -> str:
    """Return an option's value, or raise ValueError with the fix."""
    if name == "retries":
        is_valid = re.fullmatch("[0-9]{1,9}|unlimited", value) is not None
    elif name == "fallback":
        is_valid = re.fullmatch(r"[\w.,-]+", value) is not None
    else:
        from mulligan.model.resources import parse_duration, parse_size  # Most submissions need not pay for this.

        amount = parse_size(value) if name == "max-memory" else parse_duration(value)
        is_valid = amount > 0 or name == "delay"
    if not is_valid:
        raise ValueError(f'"{value}" cannot be the value of --{name}. Write it like {OPTIONS[name]}.')
    return value
