"""The flags that come from dsub, which takes several values after one flag."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import click

from mulligan.model.errors import InputError

_LISTS = {
    "env": ("NAME=VALUE", "Variables for the command."),
    "input": ("[NAME=]URL", "Files to copy in first. $NAME is the copy's path."),
    "output": ("[NAME=]URL", "Files to publish on success. Write each to $NAME."),
    "input-recursive": ("[NAME=]URL", "The same, for directories to copy in."),
    "output-recursive": ("[NAME=]URL", "The same, for directories to publish."),
    "label": ("NAME=VALUE", "Labels, on Google Batch."),
    "regions": ("REGION", "Google's regions, in order of preference."),
    "set": ("KEY=VALUE", "Settings of the pool, like machine_type=n2-standard-4."),
}
_SINGLES = {
    "command": ("TEXT", "In place of -- COMMAND: bash to run in an empty directory."),
    "script": ("FILE", "In place of -- COMMAND: a file to run in an empty directory."),
    "project": ("ID", "The Google Cloud project."),
}
_SPAN = "tasks-range"
_AS_SETTINGS = "machine-type cpu-platform disk-type network subnetwork service-account zones"
_NOT_SUPPORTED = "mount user-project scopes ssh block-external-network enable-stackdriver-monitoring"
_INSTEAD = {
    **{flag: f"Write --set {flag.replace('-', '_')}=VALUE" for flag in _AS_SETTINGS.split()},
    **dict.fromkeys(_NOT_SUPPORTED.split(), "mulligan has nothing like it"),
    **dict.fromkeys(["wait", "summary", "poll-interval"], "Leave it out: mulligan waits, unless it is given --once"),
    **dict.fromkeys(["logging", "log-interval"], "Leave it out, and read the logs with `mulligan logs`"),
    **dict.fromkeys(["user", "unique-job-id"], "Leave it out, or name the run with --name"),
    "provider": "Write --backend local or --backend google-batch",
    "location": "Write --regions REGION",
    "min-cores": "Write --cpus N",
    "min-ram": "Write --memory, with a unit: --memory 8G",
    "disk-size": "Write --disk, with a unit: --disk 200G",
    "timeout": "Write --time, with a unit: --time 6h",
    "boot-disk-size": "Write --set boot_disk=50G",
    "boot-disk-image": "Write --set boot_image=IMAGE",
    "accelerator-type": "Write --set gpu_type=TYPE",
    "accelerator-count": "Write --gpus N",
    "install-gpu-drivers": "Leave it out: a machine with GPUs gets its drivers",
    "use-private-address": "Write --set external_ip=false",
    "credentials-file": "Set GOOGLE_APPLICATION_CREDENTIALS to the file",
    "dry-run": "Use `mulligan check --show-requests`",
    "skip": "Leave it out: running the same command again skips what has succeeded",
    "after": "Put both in a jobs file, and write `needs:`",
}

FLAGS = ("tasks", "preemptible", *_SINGLES, *_LISTS)
OPTIONS = (
    click.option("--tasks", metavar="FILE [M-N]", help="Run the command for each task of a dsub tasks file."),
    click.option(f"--{_SPAN}", hidden=True),
    click.option(
        "--preemptible", is_flag=False, flag_value="", metavar="[N]", help="Use spot machines, or for N attempts."
    ),
    *(click.option(f"--{flag}", metavar=value, help=text) for flag, (value, text) in _SINGLES.items()),
    *(click.option(f"--{f}", multiple=True, metavar=f"{value}...", help=text) for f, (value, text) in _LISTS.items()),
)


def spread(args: Sequence[str]) -> Iterator[str]:
    """`--env A=1 B=2` as `--env A=1 --env B=2`, and the range after `--tasks FILE` as an option of its own."""
    _refuse_several(args)
    flag, values = "", 0
    for word in args:
        if word.startswith("-"):
            flag, equals, _ = word.removeprefix("--").partition("=")
            values = len(equals)
        elif (values := values + 1) > 1 and flag in _LISTS and not re.fullmatch(r"[^=:]*\.ya?ml", word):
            yield f"--{flag}"
        elif values == 2 and flag == "tasks" and word[:1].isdigit():
            yield f"--{_SPAN}"
        yield word


def _refuse_several(args: Sequence[str]) -> None:
    """Click stops at the first, and a line pasted from dsub has many."""
    given = dict.fromkeys(word[2:].partition("=")[0] for word in args if word.startswith("--"))
    lines = [f"  --{flag}: {_INSTEAD[flag]}." for flag in given if flag in _INSTEAD]
    if lines[1:]:
        raise click.UsageError("\n".join(["These options are dsub's:", *lines]), click.get_current_context(silent=True))


def translation(option: str) -> str | None:
    advice = _INSTEAD.get(option.removeprefix("--"))
    return advice and f"There is no option {option}, which dsub has. {advice}."


def take(flags: dict[str, Any]) -> tuple[tuple[str, str], ...]:
    """Removes those of OPTIONS from click's values. The tasks file becomes the table."""
    tasks, span = flags.pop("tasks"), flags.pop(_SPAN.replace("-", "_"))
    if tasks is not None and (flags["table"] or flags["key"]):
        raise InputError("--tasks has its own rows, which are numbered. Remove --each and --key.")
    flags["table"] = flags["table"] if tasks is None else tasks
    given = [] if tasks is None else [("tasks", span or "")]
    given += [(flag, value) for flag in ("preemptible", *_SINGLES) if (value := flags.pop(flag)) is not None]
    return (*given, *((flag, value) for flag in _LISTS for value in flags.pop(flag.replace("-", "_"))))
