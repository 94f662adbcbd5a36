"""Files that an attempt's wrapper keeps instead of delivering, and the note in which it lists them."""

import os


def note_of(log: str) -> str:
    """Return the path of an attempt's note. It holds pairs of a path and a phrase, each ended by a NUL."""
    return f"{log}.kept"


def attempt_name(log: str) -> str:
    """Return the name of an attempt's folder of kept files."""
    return os.path.basename(log).removesuffix(".log")


def read_note(note: str) -> list[tuple[str, str]]:
    """Return the paths in a note that exist, with their phrases. A path is listed before anything is put there."""
    try:
        with open(note, "rb") as file:
            fields = os.fsdecode(file.read()).split("\0")[:-1]
    except OSError:
        return []
    listed = dict(zip(fields[::2], fields[1::2], strict=False))
    return [(path, phrase) for path, phrase in listed.items() if os.path.lexists(path)]


def keep(source: str, folder: str, name: str, note: str, phrase: str) -> None:
    """Move a file or directory to `name` in the attempt's `folder` of kept files, and list it in the note."""
    import shutil

    target = os.path.join(folder, name)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    ignore_file = os.path.join(os.path.dirname(folder), ".gitignore")
    if not os.path.exists(ignore_file):
        with open(ignore_file, "w") as ignore:
            ignore.write("*\n")
    with open(note, "ab") as file:
        file.write(os.fsencode(f"{target}\0{phrase}\0"))
    shutil.move(source, target)
