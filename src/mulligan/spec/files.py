"""Reading the files that the user names, and turning them into text."""

import codecs
import json
import os
import re
import stat

from msgspec import Struct

from mulligan.model.errors import input_error
from mulligan.model.resources import format_size
from mulligan.model.text import did_you_mean, quoted

ZIP_SIGNATURE = b"PK\x03\x04"
SAVE_AS_UTF_8 = 'Save the file as UTF-8, which Excel calls "CSV UTF-8".'

# Files that are not text at all, by their first bytes, each with its own fix.
_BINARY_FORMATS = {
    b"\x1f\x8b": "is compressed. Unpack it with gunzip",
    b"\xd0\xcf\x11\xe0": "is an old or password-protected Excel file. Save it as plain .xlsx or CSV",
    ZIP_SIGNATURE: "is a zip archive or a workbook. Save it as UTF-8 text",
    b"PAR1\x15": "is a Parquet file. Export it as CSV",
}
# The kernel looks for `#!` in a script's first two bytes. The last two of these are `#!` in UTF-16 without a mark.
_UNRUNNABLE_STARTS = (codecs.BOM_UTF8, codecs.BOM_LE, codecs.BOM_BE, codecs.BOM_UTF32_BE, b"#\0!\0", b"\0#\0!")
_SHELL_SCRIPT_WITH_CR = rb"#![^\r\n]*sh\b[^\r\n]*\r"


class PlainPath(str):
    """A path that is never taken for a glob, since any wildcard in it came from a param's value."""


class Folder(Struct, frozen=True):
    """The directory at which relative paths start."""

    path: str
    shown: str = ""  # The same directory, as the user would type it.

    def locate(self, name: str) -> str:
        """Return the path at which to open a file."""
        return os.path.join(self.path, expand_home(name))

    def show(self, name: str) -> str:
        """Return a file's path for a message, as the user would type it."""
        return name if name.startswith("~/") else os.path.join(self.shown, name)

    def read(self, name: str, max_bytes: int) -> bytes:
        """Return a regular file's contents, or raise ValueError, to which the caller adds the line that names it."""
        path = self.locate(name)
        shown = quoted(self.show(name))
        try:
            _check_readable(os.stat(path), shown, max_bytes)
            with open(path, "rb") as file:
                return file.read()
        except FileNotFoundError:
            raise ValueError(f"{shown} does not exist.{_suggest_neighbour(path, name)}") from None
        except OSError as error:
            raise ValueError(f"{shown} cannot be read: {error.strerror}.") from None
        except UnicodeError:
            raise ValueError(f"{shown} cannot be named in this locale. Set LC_ALL=C.UTF-8.") from None

    def read_script(self, name: str, max_bytes: int) -> bytes:
        """Return a script's contents as `read` does, but refuse one that was saved in a form that cannot run.

        A script is run as it is, so what `decode` forgives would fail on the node, with a baffling message.
        """
        data = self.read(name, max_bytes)
        shown = quoted(self.show(name))
        if data.startswith(_UNRUNNABLE_STARTS):
            raise ValueError(f"{shown} is UTF-16 or has a byte-order mark, so it cannot run. Save it as plain UTF-8.")
        if re.match(_SHELL_SCRIPT_WITH_CR, data):
            raise ValueError(f"{shown} has Windows or old Mac line endings, which no shell reads. Save it with LF.")
        return data


def decode(data: bytes, file: str) -> str:
    """Return a Unicode file's text, with CRLF turned into LF, or raise InputError with the fix.

    Older encodings such as Windows-1252 are refused. The same bytes are valid in many of them, and on a short table a
    statistical detector garbles Cyrillic, Japanese and even some UTF-8, which would then reach the user's commands.
    """
    for signature, problem in _BINARY_FORMATS.items():
        if data.startswith(signature):
            raise input_error(f"this {problem}.", file, 1)
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8, UTF-16 or UTF-32, as JSON and YAML define them.
    except UnicodeDecodeError as error:
        line = line_at(error.object.decode("latin-1"), error.start)
        message = f"this line is damaged, or its encoding is not UTF-8 or UTF-16. {SAVE_AS_UTF_8}"
        raise input_error(message, file, line) from None
    if "\0" in text:
        message = f"this line has a NUL character, which no command can be given. Remove it. {SAVE_AS_UTF_8}"
        raise input_error(message, file, line_at(text, text.index("\0")))
    text = text.lstrip("\ufeff").replace("\r\n", "\n")  # Some programs add a byte-order mark to a file that has one.
    if text.startswith("```"):
        raise input_error("this is a Markdown code fence. Remove the ``` lines at the top and the bottom.", file, 1)
    return text


def line_at(text: str, position: int) -> int:
    """Return the number of the line that a position is on. Lines may end in LF, or as on old Macs, in CR."""
    return 1 + (text.count("\n", 0, position) or text.count("\r", 0, position))


def expand_home(name: str) -> str:
    """Expand a leading `~/`. A name such as `~draft.csv` is an ordinary file's, and stays."""
    return os.path.expanduser(name) if name.startswith("~/") else name


def _check_readable(status: os.stat_result, shown: str, max_bytes: int) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise ValueError(f"{shown} is a directory. Name a file in it.")
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{shown} is a pipe or a device, so it could not be read again later. Save it to a file.")
    if status.st_size > max_bytes:
        raise ValueError(f"{shown} is larger than the limit of {format_size(max_bytes)}. Split it.")


def _suggest_neighbour(path: str, name: str) -> str:
    """Return a sentence that offers a similar name from the same directory as a missing file, or ""."""
    try:
        neighbours = sorted(os.listdir(os.path.dirname(path)))
    except OSError:
        return ""
    return did_you_mean(name, (os.path.join(os.path.dirname(name), other) for other in neighbours))
