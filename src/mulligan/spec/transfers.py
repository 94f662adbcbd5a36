"""Reading the keys that get code and data to an attempt: `bundle:`, `inputs:` and `outputs:`."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.util import find_spec
from itertools import permutations

from msgspec.structs import replace

from mulligan.bundles.paths import path_in_bundle
from mulligan.model.commands import fill
from mulligan.model.disks import (
    CHECKPOINT_ADVICE,
    CHECKPOINT_PLACEHOLDER,
    LASTING_OUTPUT_ADVICE,
    OwnDisk,
    is_in_checkpoint,
    needs_checkpoint,
)
from mulligan.model.errors import InputError
from mulligan.model.jobs import Bundle, Job, JobSpec, Script
from mulligan.model.pools import BackendCapabilities
from mulligan.model.settings import TEXT, TEXT_OR_LIST, Key, any_of, mapping_schema, named_values_schema
from mulligan.model.text import quoted
from mulligan.model.transfers import NO_STAGING, Staging, Transfer, is_url, redact_url, validation_error
from mulligan.spec.files import Folder, expand_home
from mulligan.spec.nodes import YamlNode
from mulligan.spec.tables.table import Table

_VARIES_BY_JOB = re.compile(r"\{mulligan\.(?!run\})")
VARIABLE_NAME = r"[A-Za-z_][A-Za-z0-9_]*"

# The first job to name each output that the controller cannot see, by its URL or its name on its volume.
Writers = dict[str, Job]


def read_bundle(node: YamlNode, folder: Folder) -> Bundle | None:
    """Read `bundle:`, which is true or false, a directory, or a mapping. The paths that it names must exist."""
    if isinstance(node.value, str):
        try:
            return Bundle() if node.boolean() else None
        except InputError:
            _require_root(node, folder)
            return Bundle(_read_path(node))
    written = node.read(_BUNDLE_KEYS, "{exclude: [docs], install: pip install .}")
    if "root" in written:
        _require_root(node.mapping()["root"], folder)
    if "extra" in written:
        _require_extras(node.mapping()["extra"], folder)
    if "fetch" in written and "store" not in written:
        raise node.error('"fetch" reads from a store, and this bundle has none. Add "store", or remove "fetch".')
    return Bundle(**written)


def with_bundle(spec: JobSpec, bundle: Bundle, job_node: YamlNode, folder: Folder) -> JobSpec:
    """Return a spec that runs from a snapshot of the code. Its script, if it has one, must be in that snapshot."""
    if not isinstance(spec.command, Script):
        return replace(spec, bundle=bundle)
    path = spec.command.path
    if path_in_bundle(path, bundle, folder.path) is None:
        raise job_node.error(f'the script {quoted(path)} is outside the bundle. Move it, or change "root".')
    # The digest ignores the script's contents here, since comparing the code with the snapshot finds any edit.
    return replace(spec, bundle=bundle, command=replace(spec.command, digest=path))


def _read_path(node: YamlNode) -> str:
    return os.path.normpath(node.nonblank_text())


def _require_root(node: YamlNode, folder: Folder) -> None:
    if not os.path.isdir(folder.locate(node.nonblank_text())):
        shown = quoted(folder.show(node.text()))
        raise node.error(f"there is no directory {shown} to bundle. Write `bundle: true`, or name one.")


def _require_extras(node: YamlNode, folder: Folder) -> None:
    for item in node.items():
        if not os.path.exists(folder.locate(item.text())):
            shown = quoted(folder.show(item.text()))
            raise item.error(f'{shown} does not exist. Correct it, or remove it from "extra".')


def _read_store(node: YamlNode) -> str:
    store = node.nonblank_text()
    if redact_url(store) != store:
        raise node.error(f"{quoted(redact_url(store))} has a secret in it. Put that in fsspec's configuration.")
    return store


def _read_links(node: YamlNode) -> tuple[str, ...]:
    """Read `link:`, and refuse a link inside another, which would be made among the user's live files."""
    links = tuple(dict.fromkeys(map(_read_link, node.items())))
    for inner, outer in permutations(links, 2):
        if f"{inner}/".startswith(f"{outer.rstrip('/')}/"):
            raise node.error(f'{quoted(inner)} is already linked, as part of {quoted(outer)}. Remove it from "link".')
    return links


def _read_link(node: YamlNode) -> str:
    path = _read_path(node)
    if os.path.isabs(path) or path.split("/")[0] in (".", "..", "~"):
        raise node.error(f'{quoted(node.text())} is not inside the bundle. Under "link", write a path like "out/".')
    return f"{path}/" if node.text().endswith("/") else path


_BUNDLE_KEYS = {
    "root": Key("The directory to snapshot. The default is that of the jobs file.", _read_path),
    "exclude": Key(
        "Patterns of files to leave out, as in .gitignore.",
        lambda node: tuple(item.nonblank_text() for item in node.items()),
        TEXT_OR_LIST,
    ),
    "extra": Key(
        "More files and directories to put in the snapshot.",
        lambda node: tuple(expand_home(item.nonblank_text()) for item in node.items()),
        TEXT_OR_LIST,
    ),
    "link": Key("Paths that the snapshot links to, and does not copy.", _read_links, TEXT_OR_LIST),
    "install": Key("A command that installs the snapshot before the job runs.", YamlNode.nonblank_text),
    "store": Key("The URL under which snapshots are kept for remote machines.", _read_store),
    "fetch": Key("A command that gets a snapshot from the store.", YamlNode.nonblank_text),
}
BUNDLE_SCHEMA = any_of(TEXT, mapping_schema(_BUNDLE_KEYS))
FILES_SCHEMA = any_of(TEXT_OR_LIST, named_values_schema(TEXT))


def read_outputs_in_place(node: YamlNode) -> tuple[str, ...]:
    """Return the outputs that the command writes where they belong. URLs and named outputs are staged instead."""
    if isinstance(node.value, dict):
        return ()
    paths = (item.nonblank_text() for item in node.items())
    return tuple(dict.fromkeys(path for path in paths if not is_url(path)))


def read_staging(inputs: YamlNode | None, outputs: YamlNode | None, env: Mapping[str, str]) -> Staging:
    """Return the inputs, and those outputs that are staged. Each needs a variable that nothing else has."""
    input_nodes = _staged_files(inputs, "INPUT")
    output_nodes = _staged_files(outputs, "OUTPUT")
    if not (input_nodes or output_nodes):
        return NO_STAGING
    taken = set(env)
    for name, node in [*input_nodes.items(), *output_nodes.items()]:
        if not re.fullmatch(VARIABLE_NAME, name):
            raise node.error(f"{quoted(name)} cannot name a variable. Use letters, digits and _, as in `NAME: URL`.")
        if name in taken:
            raise node.error(f"{name} is given twice among the variables, inputs and outputs. Rename one.")
        taken.add(name)
    return Staging(
        inputs=tuple(Transfer(name, node.text()) for name, node in input_nodes.items()),
        outputs=tuple(Transfer(name, node.text()) for name, node in output_nodes.items()),
    )


def _staged_files(node: YamlNode | None, prefix: str) -> dict[str, YamlNode]:
    """Return the files to stage, by variable. Those in a list are numbered, as in INPUT_0."""
    if node is None or node.value is None:
        return {}
    if isinstance(node.value, dict):
        return {name: field for name, field in node.value.items() if field.value is not None}
    staged = (item for item in node.items() if prefix == "INPUT" or is_url(item.nonblank_text()))
    return {f"{prefix}_{number}": item for number, item in enumerate(staged)}


def check_checkpoints(spec: JobSpec, backends: Mapping[str, BackendCapabilities], job_node: YamlNode) -> None:
    """Refuse a job that would save its progress where its next attempt cannot find it."""
    for name, disk in _own_disks(spec, backends).items():
        if disk.checkpoints and disk.is_sure_to_lose(disk.checkpoints):
            problem = f"the `checkpoints` of the pool {quoted(name)} are on no volume that outlasts this job's pod"
            raise job_node.error(f"{problem}. Mount a claim at {disk.checkpoints}, or above it, with `volumes`.")
        if not disk.checkpoints and needs_checkpoint("\n".join(_texts_of(spec))):
            problem = f"job {quoted(spec.name)} uses its checkpoint directory, and has none in the pool {quoted(name)}"
            raise job_node.error(f"{problem}. {CHECKPOINT_ADVICE}")


def _texts_of(spec: JobSpec) -> list[str]:
    """Return the pieces of a job's keys that can name a path."""
    words = spec.command if isinstance(spec.command, tuple) else (spec.command,)
    urls = (transfer.url for transfer in spec.staging.inputs + spec.staging.outputs)
    return [*(word for word in words if isinstance(word, str)), *spec.env.values(), spec.workdir, *spec.outputs, *urls]


def _own_disks(spec: JobSpec, backends: Mapping[str, BackendCapabilities]) -> dict[str, OwnDisk]:
    """Return the job's disk in each pool of its ladder whose backend describes one, by the pool's name."""
    disks = {}
    for step in spec.ladder:
        pool = step.pool
        if describe := backends[pool.backend].own_disk:
            disks[pool.name] = describe(pool, spec.settings.get(pool.backend, {}))
    return disks


class StagingCheck:
    """Checks that every pool on a job's ladder can copy the job's files and keep its outputs, row by row."""

    def __init__(
        self, spec: JobSpec, backends: Mapping[str, BackendCapabilities], job_node: YamlNode, writers: Writers
    ) -> None:
        """`writers` has the outputs of the plan's earlier jobs, and gains these jobs' own."""
        self._job_node = job_node
        self._transfers = [(each, False) for each in spec.staging.inputs] + [
            (each, True) for each in spec.staging.outputs
        ]
        self._outputs_in_place = spec.outputs
        # An output that starts with a column may turn out to be a URL, which cannot be written in place.
        self._possible_urls = [output for output in spec.outputs if output.startswith("{")]
        self._backends = {step.pool.backend: backends[step.pool.backend] for step in spec.ladder}
        for name, capabilities in self._backends.items():
            if spec.staging and not (capabilities.own_staging or capabilities.shares_a_disk):
                message = f"the {name} backend cannot stage inputs and outputs. Have the command copy them itself."
                raise job_node.error(message)
        self._own_disks = _own_disks(spec, backends)
        self._may_share_outputs = spec.keeps_outputs
        self._writers = writers
        self._workdir = spec.workdir

    def checked(self, jobs: Iterator[Job], table: Table | None) -> Iterator[Job]:
        """Pass the jobs through, and raise at the line of the first one whose files cannot be copied."""
        if not (self._transfers or self._possible_urls or self._own_disks):
            return jobs
        places = (YamlNode(None, "", table.file, line) for line in table.lines) if table else [self._job_node]
        return map(self._check, jobs, places)

    def _check(self, job: Job, place: YamlNode) -> Job:
        row = job.variables
        for template, is_output in self._transfers:
            transfer = template.at(fill(template.url, row))
            if transfer.url and (problem := validation_error(transfer) or self._unsupported(transfer, is_output)):
                raise place.error(f"{transfer.variable}: {quoted(redact_url(transfer.url))} {problem}.")
        for output in self._possible_urls:
            if is_url(fill(output, row)):
                raise place.error(f"{output} is a URL here. Give it a variable: `outputs: {{OUT: {quoted(output)}}}`.")
        for path in self._paths_in_place(row) if self._own_disks else ():
            if problem := self._loss_of(path):
                raise place.error(f"the output {quoted(path)} {problem}.")
        for path, file in () if self._may_share_outputs else self._unseen_outputs(row):
            writer = self._writers.setdefault(file, job)
            if writer.name != job.name:
                problem = f"the output {quoted(redact_url(path))} is also an output of {quoted(writer.name)}"
                advice = "Put a column in its name" if writer.spec.name == job.spec.name else "Give each its own"
                raise place.error(f"{problem}, and one would replace the other. {advice}.")
        return job

    def _unseen_outputs(self, row: Mapping[str, str]) -> Iterator[tuple[str, str]]:
        """Yield a row's outputs in buckets and on volumes, each with a name for its file that every job shares.

        Published directories and patterns are left out, since they are merged. The engine compares the outputs that
        are on the controller's disk.
        """
        published = (each.at(fill(each.url, row)) for each, is_output in self._transfers if is_output)
        files = [each.url.removeprefix("file://") for each in published if each.url and not each.is_many]
        for path in *files, *self._paths_in_place(row):
            if _VARIES_BY_JOB.search(path):
                continue
            names = [path] if is_url(path) else [disk.file_at(path) for disk in self._own_disks.values()]
            yield from ((path, name) for name in names if name)

    def _paths_in_place(self, row: Mapping[str, str]) -> list[str]:
        """Return the outputs that a row writes in place, as seen from where its attempt starts."""
        workdir = "" if self._workdir == "." else fill(self._workdir, row)
        paths = (fill(output, row) for output in self._outputs_in_place)
        return [os.path.join(workdir, path) for path in paths if path]

    def _loss_of(self, path: str) -> str | None:
        """Return why an output at this path would be lost in one of the pools, as a phrase that follows it, or None."""
        for name, disk in self._own_disks.items():
            if is_in_checkpoint(path) and not (disk.keeps_checkpoints or disk.allows_loss):
                advice = "Write it elsewhere, or remove `keep_checkpoints: false`"
                return f"would be deleted with its checkpoint in the pool {quoted(name)}. {advice}"
            if disk.is_sure_to_lose(path.replace(CHECKPOINT_PLACEHOLDER, disk.checkpoints or "")):
                return f"would be deleted with its pod in the pool {quoted(name)}. {LASTING_OUTPUT_ADVICE.rstrip('.')}"
        return None

    def _unsupported(self, transfer: Transfer, is_output: bool) -> str | None:
        """Return why one of the backends cannot copy this, as a phrase that follows its URL, or None if all can."""
        url = transfer.url
        for name, capabilities in self._backends.items():
            own = capabilities.own_staging
            if own and not url.startswith(own.scheme):
                return f"is not a {own.scheme} URL, and the {name} backend stages nothing else. Put it in a bucket"
            if own and (problem := own.objection(transfer, is_output)):
                return problem
            if not own and is_url(url) and not url.startswith("file://"):
                for protocol in re.findall(r"(?:^|::)([A-Za-z][\w+.-]*)(?=://|::)", url):
                    if problem := _missing_package(protocol):
                        return problem
        path = url.removeprefix("file://")
        return self._loss_of(path) if is_output and not is_url(path) else None


@cache
def _missing_package(protocol: str) -> str | None:
    """Return what must be installed before fsspec can use a protocol, as a phrase, or None if nothing.

    It is checked now, since for an output the lack would otherwise show only once the work is done.
    """
    if find_spec("fsspec") is None:
        return "needs a package: pip install fsspec"
    from fsspec.registry import known_implementations, registry  # type: ignore[import-untyped]

    if protocol in registry:
        return None
    if protocol not in known_implementations:
        return f"starts with {protocol}://, which fsspec does not know. Correct it, or install its package"
    is_http = protocol in ("http", "https")
    package = "aiohttp" if is_http else known_implementations[protocol]["class"].partition(".")[0]
    return None if find_spec(package) else f"needs a package: pip install {package}"
