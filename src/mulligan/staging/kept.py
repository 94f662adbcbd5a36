"""Files that an attempt's wrapper keeps instead of delivering, and the note in which it lists them."""

import os

KEPT_DIRECTORY = ".mulligan-kept"


def note_of(log: str) -> str:
    """Return the path of an attempt's note. It holds pairs of a path and a phrase, each ended by a NUL."""
    return f"{log}.kept"


def read_note(note: str) -> list[tuple[str, str]]:
    """Return the paths in a note that exist, with their phrases. A path is listed before anything is put there."""
    try:
        with open(note, "rb") as file:
            fields = os.fsdecode(file.read()).split("\0")[:-1]
    except OSError:
        return []
    listed = dict(zip(fields[::2], fields[1::2], strict=False))
    return [(path, phrase) for path, phrase in listed.items() if os.path.lexists(path)]
