"""The lists of files that jobs have written, which deliver.sh describes and adds to."""

import os
from collections.abc import Iterable
from contextlib import suppress


def as_lines(places: Iterable[str]) -> str:
    """Write relative paths as the shell scripts list them."""
    return "".join("./" + place.replace("\n", "\1") + "\n" for place in places)


def read_list(path: str) -> set[str]:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        lines = os.fsdecode(file.read()).split("\n")[:-1]
        return {line.removeprefix("./").replace("\1", "\n") for line in lines}
    return set()


def write_list(path: str, places: Iterable[str]) -> None:
    write_whole(path, as_lines(sorted(places)))


def write_whole(path: str, text: str) -> None:
    """Replace a file at once, since attempts may be reading it."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = f"{path}.{os.urandom(4).hex()}"
    with open(draft, "wb") as file:
        file.write(os.fsencode(text))
    os.replace(draft, path)


def made_list(state: str, home: str) -> str:
    """Return the path of the list of what jobs have made in `home`. Every run of the state directory shares it."""
    return os.path.join(state, "bundles", f"made-{key_of(os.path.relpath(home, state))}")


def read_changed(records: str) -> set[str]:
    folder = os.path.join(records, "changed")
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return {place for name in names for place in read_list(os.path.join(folder, name))}


def key_of(value: object) -> str:
    """Return a short name for a value. Runs keep these, so how it is computed must never change."""
    from hashlib import sha256

    return sha256(ascii(value).encode()).hexdigest()[:12]
