"""Saving an HTML page: privately, whole or not at all, and never over a file that is not an earlier page."""

import os
import re
import sys

from mulligan.model.errors import InputError
from mulligan.private_files import replace_file

STANDARD_OUTPUT = "-"

_REPORT_HEAD = re.compile(rb"<!doctype html>\s.*<title>[^<]* \xc2\xb7 mulligan</title>", re.DOTALL)
_HEAD_BYTES = 16 * 1024


def refuse_another_file(path: str) -> None:
    """Raise an InputError if saving a page there would destroy something else."""
    if path != STANDARD_OUTPUT and _is_another_file(path):
        raise InputError(f"{path} exists, and is not an earlier report. Delete it, or choose another file with -o.")


def save_page(path: str, html: bytes) -> None:
    """Write a page to a file, or to standard output."""
    if path == STANDARD_OUTPUT:
        sys.stdout.buffer.write(html)
        sys.stdout.flush()
    else:
        _write_privately(path, html)


def _is_another_file(path: str) -> bool:
    """Return whether writing there would destroy anything but an earlier report."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    return bool(head) and not _REPORT_HEAD.match(head)


def _write_privately(path: str, content: bytes) -> None:
    """Write a file that only its owner can read. The report quotes logs, so it is as private as they are."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # A pipe or a device must stay what it is.
            with open(path, "wb") as stream:
                stream.write(content)
        else:
            replace_file(os.path.realpath(path), content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another file with -o.") from error
