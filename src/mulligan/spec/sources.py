"""Whatever the work was given as, read as the top of a jobs file."""

import os

from mulligan.model.jobs import Source
from mulligan.model.text import printable
from mulligan.spec import flags, limits, sbatch
from mulligan.spec.files import Folder, decode
from mulligan.spec.nodes import Node, merged
from mulligan.spec.wording import refusal

_TOP_KEYS = ("name", "pools", "defaults", "jobs", "notify", "learn", "deadline", "max_cost", "bundle")
_SMALLEST = "jobs: {hello: {run: echo hello}}"


def read_source(source: Source, warnings: list[str]) -> tuple[Folder, dict[str, Node]]:
    """Where its relative paths start, and its keys."""
    here = Folder(source.directory)
    if source.document is not None:
        return here, _read_document(source.document)
    if source.file is None:
        return here, flags.as_jobs_file(source, here, warnings)
    text = _read_text(source.file, here, warnings)
    if sbatch.is_script(source.file, text):
        return here, sbatch.as_jobs_file(source.file, text)
    path = os.path.abspath(os.path.join(source.directory, source.file))
    return Folder(os.path.dirname(path), os.path.dirname(source.file)), _read_file(source.file, text)


def _read_text(file: str, folder: Folder, warnings: list[str]) -> str:
    try:
        return decode(folder.read(file, limits.JOBS_FILE_BYTES), file, warnings)
    except ValueError as error:
        from shutil import which

        hint = f" To run the command, write `-- {file}`." if which(file) else ""
        raise refusal(f"the jobs file {error}{hint}") from None


def _read_file(file: str, text: str) -> dict[str, Node]:
    from mulligan.spec.document import parse_document

    root = parse_document(text, file)
    if isinstance(root.value, str):
        raise root.error(f"this is not a jobs file, which looks like `{_SMALLEST}`. To run a command, put -- first.")
    return {"name": root.holding(printable(os.path.splitext(os.path.basename(file))[0])), **_top(root)}


def _read_document(document: str) -> dict[str, Node]:
    import json

    from mulligan.spec.values import node_of

    top = _top(node_of(json.loads(document), "the jobs"))
    return {"name": Node(printable(next(iter(top["jobs"].mapping()))), "name"), **top}


def _top(root: Node) -> dict[str, Node]:
    top = {}
    for key, node in root.mapping(f"`{_SMALLEST}`").items():
        if key not in _TOP_KEYS and not key.startswith(("x-", ".")):
            is_job = isinstance(node.value, dict) and "run" in node.value
            raise node.unknown("at the top of the file", _TOP_KEYS, ' Indent jobs under "jobs".' if is_job else "")
        if node.value is not None:
            top[key] = node
    if "jobs" not in top or not top["jobs"].mapping("{hello: {run: echo hello}}"):
        raise top.get("jobs", root).error(f"there are no jobs in this file. The smallest is `{_SMALLEST}`.")
    if "bundle" in top:  # Short for the same key under `defaults`.
        short = Node({"bundle": top["bundle"]}, "defaults", root.file, top["bundle"].line)
        top["defaults"] = merged(short, top.get("defaults", short))
    return top
