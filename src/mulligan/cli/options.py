"""The options that several commands share: their types, their completion in a shell, and their checks.

They include the flags that mulligan takes from dsub, and advice about those that it does not.
"""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

import click
from msgspec.structs import replace

from mulligan.model.errors import InputError, MulliganError
from mulligan.model.jobs import PlanSource
from mulligan.model.resources import Resources, parse_duration, parse_size
from mulligan.model.text import printable, quoted

_Function = TypeVar("_Function", bound=Callable[..., Any])

_COMMAND_KEY = "mulligan.command"  # Where click's context keeps the words after `--`.
_PROCESS_SUBSTITUTION = re.compile(r"^(?:[^\s=]*=)?/(?:dev|proc/self)/fd/[1-9][0-9]+$")  # What `<(...)` becomes.
_MAX_COMPLETIONS = 1000
_AUTO = "auto"
_RESOURCE_FLAGS = ("cpus", "memory", "time", "disk", "gpus")

# The flags that are taken from dsub, each with its metavar and its help.
_DSUB_LIST_FLAGS = {
    "env": ("NAME=VALUE", "Variables for the command."),
    "input": ("[NAME=]URL", "Files to copy in first. $NAME is the copy's path."),
    "output": ("[NAME=]URL", "Files to publish on success. Write each to $NAME."),
    "input-recursive": ("[NAME=]URL", "The same, for directories to copy in."),
    "output-recursive": ("[NAME=]URL", "The same, for directories to publish."),
    "label": ("NAME=VALUE", "Labels, on Google Batch."),
    "regions": ("REGION", "Google's regions, in order of preference."),
    "set": ("KEY=VALUE", "Settings of the pool, like machine_type=n2-standard-4."),
}
_DSUB_SINGLE_FLAGS = {
    "command": ("TEXT", "In place of -- COMMAND: bash to run in an empty directory."),
    "script": ("FILE", "In place of -- COMMAND: a file to run in an empty directory."),
    "project": ("ID", "The Google Cloud project."),
}
_TASKS_RANGE_FLAG = "tasks-range"  # A hidden option, which receives the M-N of `--tasks FILE M-N`.
_JOBS_FILE = r"[^=:]*\.ya?ml"

_DSUB_POOL_SETTINGS = "machine-type cpu-platform disk-type network subnetwork service-account zones"
_DSUB_UNSUPPORTED = "mount user-project scopes ssh block-external-network enable-stackdriver-monitoring"
# What to do about each of dsub's flags that mulligan lacks.
_DSUB_ADVICE = {
    **{flag: f"Write --set {flag.replace('-', '_')}=VALUE" for flag in _DSUB_POOL_SETTINGS.split()},
    **dict.fromkeys(_DSUB_UNSUPPORTED.split(), "mulligan has nothing like it"),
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

_DSUB_FLAGS = ("tasks", "preemptible", *_DSUB_SINGLE_FLAGS, *_DSUB_LIST_FLAGS)
_DSUB_OPTIONS = (
    click.option("--tasks", metavar="FILE [M-N]", help="Run the command for each task of a dsub tasks file."),
    click.option(f"--{_TASKS_RANGE_FLAG}", hidden=True),
    click.option(
        "--preemptible", is_flag=False, flag_value="", metavar="[N]", help="Use spot machines, or for N attempts."
    ),
    *(click.option(f"--{flag}", metavar=metavar, help=text) for flag, (metavar, text) in _DSUB_SINGLE_FLAGS.items()),
    *(
        click.option(f"--{flag}", multiple=True, metavar=f"{metavar}...", help=text)
        for flag, (metavar, text) in _DSUB_LIST_FLAGS.items()
    ),
)

_DEFAULT_HELP_SECTION = "Options"
_HELP_SECTIONS = {
    "Sizes and retries": (*_RESOURCE_FLAGS, "retries", "delay", "no-learn"),
    "From dsub": _DSUB_FLAGS,
}


class _Amount(click.ParamType):  # type: ignore[type-arg]  # Generic only in later releases of click.
    """The type of an option whose value has a unit, such as `4G` or `1h30m`."""

    def __init__(self, name: str, parse: Callable[[str], float], may_be_zero: bool = False) -> None:
        self.name = name
        self._parse = parse
        self._may_be_zero = may_be_zero

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            amount = self._parse(value)
        except ValueError as error:
            self.fail(printable(str(error)), param, ctx)
        if not (amount or self._may_be_zero):
            self.fail("it must be more than zero. Leave it out for no limit.", param, ctx)
        return amount


class BoundedInt(click.ParamType):  # type: ignore[type-arg]
    """A whole number whose bounds only catch slips, so unlike those of `click.IntRange` they stay out of the help."""

    name = "n"

    def __init__(self, minimum: int, maximum: int = 10**6) -> None:
        self._minimum = minimum
        self._maximum = maximum

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        number = click.INT.convert(value, param, ctx)
        if not self._minimum <= number <= self._maximum:
            self.fail(f"it must be from {self._minimum:,} to {self._maximum:,}.", param, ctx)
        return int(number)


class _SizeOrAuto(_Amount):
    """The type of `--memory`, which is a size or `auto`."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return _AUTO if value.lower() == _AUTO else super().convert(value, param, ctx)


SIZE = _Amount("size", parse_size)
TIME_LIMIT = _Amount("duration", parse_duration)
DURATION = _Amount("duration", parse_duration, may_be_zero=True)


def complete_job_names(ctx: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """Return the jobs that a shell may offer. A table is offered as one word until its name has been typed.

    Any trouble means no offers, since a message would land in the middle of the user's line.
    """
    from mulligan.cli.lookup import view_run  # Commands such as `diagnose` never load the ledger.

    with (
        suppress(MulliganError, OSError),
        view_run(ctx.params.get("state"), ctx.params.get("run_name")) as (_ledger, store),
    ):
        names = [name if table is None or typed.startswith(table) else table for name, table in store.names()]
        return _completions(names, typed)
    return []


def complete_run_names(ctx: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """Return the runs that a shell may offer, newest first, or none if there is any trouble."""
    from mulligan.cli.lookup import view_ledger

    with suppress(MulliganError, OSError), view_ledger(ctx.params.get("state")) as ledger:
        return _completions((run.name for run in reversed(ledger.runs())), typed)
    return []


def _completions(names: Iterable[str], typed: str) -> list[str]:
    """Return the names that start with `typed`. Bash inserts them unquoted, so those that need quotes are left out."""
    matching = dict.fromkeys(name for name in names if name.startswith(typed))
    return list(islice((name for name in matching if shlex.quote(name) == name), _MAX_COMPLETIONS))


def _read_params(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    params: dict[str, str] = {}
    for pair in pairs:
        name, equals_sign, value = pair.partition("=")
        if not (name and equals_sign):
            raise click.BadParameter(f"write it as NAME=VALUE, and not as {quoted(pair)}.")
        if params.setdefault(name, value) != value:
            raise click.BadParameter(f"{quoted(name)} is given two values. For each of several, start a run.")
    return params


def _combine(*options: Callable[[Any], Any]) -> Callable[[_Function], _Function]:
    """Return one decorator that adds all of these options, in this order."""

    def decorate(function: _Function) -> _Function:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


state = click.option(
    "--state",
    metavar="DIR",
    envvar="MULLIGAN_STATE",
    help="Where the ledger and logs are kept, if not in .mulligan. Also MULLIGAN_STATE.",
)
which_run = _combine(
    click.option(
        "--run",
        "run_name",
        metavar="RUN",
        shell_complete=complete_run_names,
        help="A run's name, jobs file, id or PARAM=VALUE. Default: the latest.",
    ),
    state,
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
once = click.option("--once", is_flag=True, help="Do what is due now and return, leaving attempts running. For cron.")
quiet = click.option("-q", "--quiet", is_flag=True, help="Print no progress.")
# For the commands that start a controller.
controller = _combine(
    click.option(
        "-j",
        "--jobs",
        "slots",
        type=BoundedInt(1, 100_000),
        help="Run N local jobs at a time, instead of packing them by CPUs and memory.",
    ),
    once,
    click.option("--detach", is_flag=True, help="Return once the run is under way. It goes on after you log out."),
    quiet,
    as_json,
)
# What to run. `source_from` turns their values into a PlanSource.
plan_source = _combine(
    click.argument(
        "file",
        required=False,
        metavar="[JOBS.yaml | SCRIPT [ARG]... | -- COMMAND [ARG]...]",
        nargs=-1,
        type=click.Path(),
    ),
    click.option("--each", "table", metavar="TABLE", help="Run the command once for each row; {column} is its value."),
    click.option(
        "--key", metavar="COLUMN", help="The columns that name the rows, like sample,lane. Default: the first."
    ),
    click.option(
        "--only", metavar="GLOB", multiple=True, help="Run only these jobs, and what they need. May be repeated."
    ),
    click.option("--allow-empty", is_flag=True, help="Succeed even if a table has no rows."),
    click.option("--name", metavar="NAME", help="The run's name. Put the date in it for recurring work."),
    click.option(
        "--param",
        "params",
        metavar="NAME=VALUE",
        multiple=True,
        callback=_read_params,
        help="A value that every job gets, as it would a column. May be repeated.",
    ),
    click.option("--retries", type=BoundedInt(0), help="At most N retries, for any cause."),
    click.option("--delay", type=DURATION, help="Wait this long before each retry, like 5s."),
    click.option("--cpus", type=BoundedInt(1), help="CPUs for each job."),
    click.option(
        "--memory", type=_SizeOrAuto("size", parse_size), help="Memory for a first attempt, like 4G, or auto."
    ),
    click.option("--time", type=TIME_LIMIT, help="Time for a first attempt, like 1h30m."),
    click.option("--disk", type=SIZE, help="Disk for a first attempt, like 200G."),
    click.option("--gpus", type=BoundedInt(1), help="GPUs for each job."),
    click.option("--backend", metavar="NAME", help="What runs the attempts. Default: local."),
    click.option("--image", metavar="IMAGE", help="The container image, for a backend that runs them."),
    click.option("--bundle", is_flag=True, help="Run every attempt in a snapshot of the code as it is now."),
    click.option("--no-learn", "learn", flag_value=False, default=True, help="Treat each job alone."),
    click.option("--notify", metavar="COMMAND", help="Gets JSON when a job gives up and when the run ends."),
    *_DSUB_OPTIONS,
)


class PlanCommand(click.Command):
    """A command that has the `plan_source` options. What follows `--` is the user's command, and is never parsed."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the help for the options in sections, since there are so many."""
        section_of = {flag: title for title, flags in _HELP_SECTIONS.items() for flag in flags}
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in (_DEFAULT_HELP_SECTION, *_HELP_SECTIONS)}
        for parameter in self.get_params(ctx):
            row = parameter.get_help_record(ctx)
            if row and isinstance(parameter, click.Option):
                flag = parameter.opts[-1].removeprefix("--")
                sections[section_of.get(flag, _DEFAULT_HELP_SECTION)].append(row)
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Set the user's command aside and parse the rest, with advice on an unknown option."""
        if "--" in args:
            separator = args.index("--")
            ctx.meta[_COMMAND_KEY] = tuple(args[separator + 1 :])
            args = args[:separator]
        _refuse_several_dsub_flags(args)
        try:
            return super().parse_args(ctx, list(_repeat_dsub_flags(args)))
        except click.NoSuchOption as error:
            if advice := _explain_dsub_flag(error.option_name):
                ctx.fail(advice)
            if _COMMAND_KEY not in ctx.meta and not error.possibilities:
                ctx.fail(f"There is no option {error.option_name}. If it is your command's, put -- before the command.")
            raise


def source_from(file: tuple[str, ...], **flags: Any) -> PlanSource:
    """Check the values of the `plan_source` options, and return the source that they describe."""
    # Commands that only read the ledger never load the readers.
    from mulligan.spec.jobs_file import is_sbatch_source, with_array

    context = click.get_current_context()
    command = context.meta.get(_COMMAND_KEY, ())
    arguments: tuple[str, ...] = ()
    if file and (file[1:] or command) and is_sbatch_source(PlanSource(os.getcwd(), file[0])):
        arguments = (*file[1:], *command)
        file = file[:1]
        command = ()
    if flags["memory"] == _AUTO:
        flags |= {"memory": None, "has_auto_memory": True}
    resources = Resources(**{flag: flags.pop(flag) for flag in _RESOURCE_FLAGS})
    dsub_flags = _pop_dsub_flags(flags)
    _require_one_file_or_command(file, command, dict(dsub_flags), flags["table"], f"mulligan {context.info_name}")
    if flags["key"] and not flags["table"]:
        raise InputError("--key names a column of the table that --each gives. In a jobs file, write `key:`.")
    name = flags["name"]
    if name is not None and (not name.strip() or printable(name) != name):
        raise InputError("--name must be printable text, and not empty.")
    for word in *command, *arguments:
        if _PROCESS_SUBSTITUTION.search(word):
            raise InputError(f"{word} can be read only once, and only here. Use a file or a pipe in place of <(...).")
    path = file[0] if file else None
    source = PlanSource(os.getcwd(), path, command=command, resources=resources, dsub=dsub_flags, **flags)
    return with_array(replace(source, arguments=arguments))


def _require_one_file_or_command(
    files: tuple[str, ...], command: tuple[str, ...], dsub_flags: dict[str, str], table: str | None, program: str
) -> None:
    """Refuse arguments that name nothing to run, or several things. `program` is as in `mulligan run`."""
    commands = [*command[:1], *(dsub_flags[flag] for flag in ("command", "script") if flag in dsub_flags)]
    if len(commands) > 1:
        raise InputError("Give only one of --command, --script and -- COMMAND.")
    if commands and files:
        raise InputError(f'Give a jobs file or a command, not both. Is "{files[0]}" meant to follow the --?')
    if len(files) > 1 or (files and table):
        raise InputError(f"Give one jobs file, or put -- before a command: {program} ... -- {' '.join(files)}")
    if not (files or any(commands)):
        raise InputError(f"Say what to run: `{program} JOBS.yaml` or `{program} -- COMMAND`.")
    if files and dsub_flags:
        flag = next(iter(dsub_flags))
        raise InputError(f"--{flag} is for a command after --. For a jobs file, write it in the file.")


def _repeat_dsub_flags(args: Sequence[str]) -> Iterator[str]:
    """Rewrite arguments so that each value has a flag of its own. dsub takes several after one, and click does not.

    `--env A=1 B=2` becomes `--env A=1 --env B=2`, and the range after `--tasks FILE` gets a hidden flag.
    """
    flag = ""
    earlier_values = 0
    for word in args:
        if word.startswith("-"):
            flag, equals_sign, _ = word.removeprefix("--").partition("=")
            earlier_values = 1 if equals_sign else 0
        else:
            if earlier_values and flag in _DSUB_LIST_FLAGS and not re.fullmatch(_JOBS_FILE, word):
                yield f"--{flag}"
            elif earlier_values == 1 and flag == "tasks" and word[:1].isdigit():
                yield f"--{_TASKS_RANGE_FLAG}"
            earlier_values += 1
        yield word


def _refuse_several_dsub_flags(args: Sequence[str]) -> None:
    """Fail with advice on each unsupported flag, if there is more than one.

    click stops at the first unknown flag, and a line that was pasted from dsub has many.
    """
    flags = dict.fromkeys(word.removeprefix("--").partition("=")[0] for word in args if word.startswith("--"))
    lines = [f"  --{flag}: {_DSUB_ADVICE[flag]}." for flag in flags if flag in _DSUB_ADVICE]
    if len(lines) > 1:
        raise click.UsageError("\n".join(["These options are dsub's:", *lines]), click.get_current_context(silent=True))


def _explain_dsub_flag(option: str) -> str | None:
    """Return the message for an option that only dsub has, or None if it is not one of dsub's."""
    advice = _DSUB_ADVICE.get(option.removeprefix("--"))
    return advice and f"There is no option {option}, which dsub has. {advice}."


def _pop_dsub_flags(values: dict[str, Any]) -> tuple[tuple[str, str], ...]:
    """Remove dsub's flags from the values that click parsed, and return those that were given, as (flag, value).

    The tasks file becomes `values["table"]`, and the value of `tasks` is its range.
    """
    given: list[tuple[str, str]] = []
    tasks_file = values.pop("tasks")
    tasks_range = values.pop(_parameter_name(_TASKS_RANGE_FLAG))
    if tasks_file is not None:
        if values["table"] or values["key"]:
            raise InputError("--tasks has its own rows, which are numbered. Remove --each and --key.")
        values["table"] = tasks_file
        given.append(("tasks", tasks_range or ""))
    for flag in "preemptible", *_DSUB_SINGLE_FLAGS:
        value = values.pop(flag)
        if value is not None:
            given.append((flag, value))
    for flag in _DSUB_LIST_FLAGS:
        given += [(flag, value) for value in values.pop(_parameter_name(flag))]
    return tuple(given)


def _parameter_name(flag: str) -> str:
    return flag.replace("-", "_")
