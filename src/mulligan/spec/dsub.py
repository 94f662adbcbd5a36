"""Everything that reads dsub's syntax: its flags, and its tasks file.

The flags arrive in `PlanSource.dsub` as they were typed, and become the keys of a jobs file. The tasks file is
tab-separated, under a header of flags such as `--env SAMPLE` and `--input BAM`, and becomes a table.
"""

import io
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from mulligan.model.errors import input_error
from mulligan.model.jobs import JobSpec, PlanSource, TableSource
from mulligan.model.text import did_you_mean, plural, quoted
from mulligan.model.transfers import Transfer, is_url, redact_url, unused_name
from mulligan.spec import limits
from mulligan.spec.files import Folder, decode
from mulligan.spec.nodes import YamlNode
from mulligan.spec.pools import Pools
from mulligan.spec.tables.table import Row, Table

_GOOGLE_BATCH = "google-batch"  # Some of the flags mean something only there.
_LENIENT_SHELL = "set +e +o pipefail; "  # dsub gives --command to a plain bash.
_TASK_NUMBER = "DSUB_TASK"
_COLUMN_KINDS = ("--env", "--label", "--input", "--input-recursive", "--output", "--output-recursive")
_HEADER_ADVICE = 'The first line must name the columns, like "--env SAMPLE", with tabs between them.'


def has_own_command(source: PlanSource) -> bool:
    """Return True if the work is given by `--command` or `--script`, and so must behave as it does under dsub."""
    return bool(source.dsub_values("command", "script"))


def command_words(source: PlanSource) -> list[str]:
    """Return the script's path, or the words of `--command`."""
    return source.dsub_values("script") or " ".join(source.dsub_values("command")).split()


def command_keys(source: PlanSource) -> dict[str, Any]:
    """Return the job key for `--script` or `--command`, one of which must have been given."""
    if scripts := source.dsub_values("script"):
        return {"script": scripts[0]}
    return {"run": _LENIENT_SHELL + source.dsub_values("command")[0]}


def tasks_keys(source: PlanSource) -> dict[str, Any]:
    """Return the job key for `--tasks`, or no key if that flag was not given."""
    ranges = source.dsub_values("tasks")
    return {"tasks": [source.table, *filter(None, ranges)]} if ranges else {}


def apply_flags(
    source: PlanSource, job: Mapping[str, Any], warnings: list[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a job's keys with the flags for variables, files and machines added, and the pools that it then needs."""
    added: dict[str, Any] = {
        "env": _read_pairs(source, "env"),
        "inputs": _read_files(source, "input"),
        "outputs": _read_files(source, "output"),
    }
    if labels := _read_pairs(source, "label"):
        added[_GOOGLE_BATCH] = {"labels": labels}
    pools, ladder = _read_pools(source, warnings)
    if len(ladder) > 1:
        added["ladder"] = ladder
    if source.dsub_values("preemptible"):  # dsub counts attempts, whatever ended them.
        added["retry"] = job.get("retry", {}) | {"climb_on": "any"}
    return {**job, **{key: value for key, value in added.items() if value}}, pools


def _read_pairs(source: PlanSource, flag: str) -> dict[str, str]:
    """Read the values of a flag that takes NAME=VALUE."""
    pairs: dict[str, str] = {}
    for text in source.dsub_values(flag):
        name, _, value = text.partition("=")
        _add_once(pairs, name, value, flag)
    return pairs


def _read_files(source: PlanSource, flag: str) -> dict[str, str]:
    """Return the URLs of `--input` or `--output` and of its recursive form, by variable. A directory's ends in /."""
    files: dict[str, str] = {}
    for kind in flag, f"{flag}-recursive":
        is_recursive = kind != flag
        for text in source.dsub_values(kind):
            named = re.fullmatch(r"(?s)([^/:=]*)=(.*)", text)
            name, url = map(str.strip, named.groups() if named else ("", text))
            if url.endswith("/") and not is_recursive:
                raise input_error(f"--{flag} {quoted(redact_url(url))} is a directory. Use --{flag}-recursive, or a *.")
            if url and is_recursive:
                url = url.removesuffix("/") + "/"
            _add_once(files, name or unused_name(flag.upper(), files), url, flag)
    return files


def _add_once(values: dict[str, str], name: str, value: str, flag: str) -> None:
    if name in values:
        raise input_error(f"--{flag} {name} is given twice. Remove one.")
    values[name] = value


def _read_pools(source: PlanSource, warnings: list[str]) -> tuple[dict[str, Any], list[dict[str, str]]]:
    """Return the pools that the flags ask for, and a ladder of them: spot before standard, each in every region."""
    backend = source.backend or "local"
    regions = list(dict.fromkeys(source.dsub_values("regions")))
    common = {"backend": backend} | _read_pairs(source, "set")
    unused = [f"--{flag}" for flag in ("project", "regions", "label") if source.dsub_values(flag)]
    if backend == _GOOGLE_BATCH:
        if projects := source.dsub_values("project"):
            common["project"] = projects[-1]
    elif unused:
        warnings.append(f"Only --backend {_GOOGLE_BATCH} reads {' and '.join(unused)}. This runs on {backend}.")
        regions = []
    places = [{"region": region} for region in regions] or [{}]
    pools: dict[str, Any] = {}
    ladder = []
    for kind, tries_by_region in _tries_by_kind(source, len(places)).items():
        for place, tries in zip(places, tries_by_region, strict=False):
            name = f"{kind}-{place['region']}" if len(places) > 1 else kind
            pools[name] = common | place | ({"spot": "true"} if kind == "spot" else {})
            ladder.append({"pool": name, "tries": tries})
    return pools, ladder


def _tries_by_kind(source: PlanSource, regions: int) -> dict[str, list[str]]:
    """Return the tries in each region, by kind of machine. Those on spot add up to the N of `--preemptible N`."""
    unlimited = ["unlimited"] * regions
    given = source.dsub_values("preemptible")
    if not given or given[-1] == "0":
        return {source.backend or "local": unlimited}
    if not given[-1]:
        return {"spot": unlimited}
    if not re.fullmatch("[0-9]{1,6}", given[-1]):
        raise input_error(f"--preemptible takes a number of attempts, or nothing, and not {quoted(given[-1])}.")
    count = int(given[-1])
    if source.retries is not None and count > source.retries:
        problem = f"--preemptible {count} leaves no attempt for a standard machine."
        raise input_error(f"{problem} Give --retries {count} or more.")
    # The tries are dealt to the regions in turn, like cards.
    shares = [len(range(region, count, regions)) for region in range(min(count, regions))]
    return {"spot": list(map(str, shares)), "standard": unlimited}


class _Column(Struct, frozen=True):
    """One column of a tasks file, such as `--input BAM`."""

    kind: str  # One of _COLUMN_KINDS.
    name: str
    variable: str  # The same as the name, except for a label.

    @property
    def is_file(self) -> bool:
        return self.kind not in ("--env", "--label")


def tasks_source(node: YamlNode, folder: Folder) -> TableSource | None:
    """Return the file that `tasks:` names, or None if it names nothing."""
    items = node.items()
    return TableSource(folder.locate(items[0].text()), None, is_numbered=True) if items else None


def read_tasks(node: YamlNode, spec: JobSpec, pools: Pools, folder: Folder) -> tuple[JobSpec, Table]:
    """Read `tasks:`, which is a file, or a file and a range.

    Return the spec with the file's inputs, outputs and labels added, and a table of the tasks, keyed by number.
    """
    path, *span = node.items() or [node.with_value("")]
    if is_url(path.nonblank_text()):
        raise path.error("the tasks file must be a local file. Copy it here first, as with `gcloud storage cp`.")
    file = folder.show(path.text())
    data = path.parsed(lambda name: folder.read(name, limits.TABLE_BYTES))
    rows = list(_read_rows(decode(data, file), file))
    if not rows:
        raise input_error(f"the file is empty. {_HEADER_ADVICE}", file, 1)
    header = rows.pop(0)
    columns = _read_header(header, file, taken=[*spec.env, *spec.staging.variables("")])
    if not rows:
        raise input_error("there are no tasks under the header. Add a line for each.", file, header.line)
    numbers = _read_range(span, len(rows), node)
    values = [(str(number), *_task_values(rows[number - 1], columns, file)) for number in numbers]
    lines = [rows[number - 1].line for number in numbers]
    names = [_TASK_NUMBER, *(column.variable for column in columns)]
    staging = replace(
        spec.staging,
        inputs=spec.staging.inputs + _transfers(columns, "--input"),
        outputs=spec.staging.outputs + _transfers(columns, "--output"),
    )
    spec = replace(spec, staging=staging, settings=_with_labels(spec.settings, columns, pools, file))
    return spec, Table(file, {name: name for name in names}, (0,), values, lines)


def _read_rows(text: str, file: str) -> Iterator[Row]:
    """Yield the lines of a tasks file that are not blank. Unlike a table's, a value cannot span lines."""
    import csv  # A single command starts faster without it.

    line = 1
    try:
        for cells in csv.reader(io.StringIO(text, newline=""), delimiter="\t"):
            if any("\n" in cell or "\r" in cell for cell in cells):
                raise input_error("a quote opens here and is not closed on this line. Close it.", file, line)
            if "".join(cells).strip():
                yield Row(line, cells)
            line += 1
            if line > limits.JOBS:
                raise input_error(f"this passes the limit of {limits.JOBS:,} tasks. Split it.", file, line)
    except csv.Error:
        raise input_error("a value here is too long. Check for a quote that is not closed.", file, line) from None


def _read_header(header: Row, file: str, taken: Collection[str]) -> list[_Column]:
    """Return the columns that the header names. `taken` has the variables that the job sets in other ways."""
    cells_without_trailing_blanks = "\t".join(header.cells).rstrip().split("\t")
    columns: dict[str, _Column] = {}
    for cell in cells_without_trailing_blanks:
        try:
            column = _read_column(" ".join(cell.split()), [*taken, *columns])
        except ValueError as error:
            raise input_error(str(error), file, header.line) from None
        columns[column.variable] = column
    return list(columns.values())


def _read_column(cell: str, taken: Collection[str]) -> _Column:
    """Read one cell of the header, or raise ValueError. A bare name is a variable, and a file need have no name."""
    kind, _, name = cell.partition(" ") if cell.startswith("-") else ("--env", "", cell)
    kind = kind.lower()
    if kind not in _COLUMN_KINDS and (guess := did_you_mean(kind, _COLUMN_KINDS)):
        raise ValueError(f"{quoted(kind)} is not a kind of column.{guess}")
    if not name and kind.startswith(("--input", "--output")):
        name = unused_name("INPUT" if kind.startswith("--input") else "OUTPUT", taken)
    is_label = kind == "--label"
    if kind not in _COLUMN_KINDS or not re.fullmatch(r"[a-z][-\w]*" if is_label else r"[^\W\d]\w*", name, re.ASCII):
        rule = "A label's name starts with a lower-case letter." if is_label else _HEADER_ADVICE
        raise ValueError(f"{quoted(cell)} cannot head a column. {rule}")
    variable = f"DSUB_LABEL_{name.replace('-', '_')}" if is_label else name
    if variable in taken or variable == _TASK_NUMBER:
        raise ValueError(f"{name} is given twice, here or in the job's own settings. Remove or rename one.")
    return _Column(kind, name, variable)


def _task_values(row: Row, columns: list[_Column], file: str) -> list[str]:
    """Return one line of a tasks file as a value for each column. Refuse a line with too few or too many."""
    width = len(columns)
    if len(row.cells) < width or "".join(row.cells[width:]).strip():
        message = f"this line has {plural(len(row.cells), 'value')}, and the header has {width}."
        raise input_error(f"{message} Separate them with one tab each, blank ones too.", file, row.line)
    return [cell.strip() if column.is_file else cell for column, cell in zip(columns, row.cells, strict=False)]


def _read_range(span: list[YamlNode], total: int, node: YamlNode) -> range:
    """Return the numbers of the tasks that `M`, `M-` or `M-N` chooses. They count from 1, and the default is all."""
    written = " ".join(part.text() for part in span) or "1-"
    bounds = re.fullmatch(r"([1-9][0-9]{0,8})(-?)([1-9][0-9]{0,8})?", written)
    if not bounds:
        raise node.error(f"{quoted(written)} is not a range of tasks, which count from 1. Write 3, 3- or 3-10.")
    first, dash, last = bounds.groups()
    if last is None:
        last = total if dash else first
    numbers = range(int(first), min(int(last), total) + 1)
    if not numbers:
        raise node.error(f"no task is in the range {written}: the file has {plural(total, 'task')}.")
    return numbers


def _transfers(columns: list[_Column], kind: str) -> tuple[Transfer, ...]:
    """Return a transfer for each column of this kind or of its recursive form. Its URL is the column's placeholder."""
    matching = (column for column in columns if column.kind.startswith(kind))
    return tuple(Transfer(column.name, f"{{{column.name}}}", is_recursive=column.kind != kind) for column in matching)


def _with_labels(settings: Mapping[str, Any], columns: list[_Column], pools: Pools, file: str) -> Mapping[str, Any]:
    """Add the `--label` columns to a job's settings for Google Batch, whose own reader checks them."""
    added = {column.name: f"{{{column.variable}}}" for column in columns if column.kind == "--label"}
    if not added:
        return settings
    own = settings.get(_GOOGLE_BATCH, {})
    labels = {name: YamlNode(text, name, file, 1) for name, text in (own.get("labels", {}) | added).items()}
    written = YamlNode({"labels": YamlNode(labels, "labels", file, 1)}, _GOOGLE_BATCH)
    return {**settings, _GOOGLE_BATCH: {**own, **pools.read_job_settings(written)}}
