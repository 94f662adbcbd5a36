"""Which files a bundle holds."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from msgspec import Struct

from mulligan.bundles.ignoring import Patterns, inherited, is_ignored, within
from mulligan.bundles.places import root_of, store_of
from mulligan.model.errors import InputError
from mulligan.model.jobs import Bundle
from mulligan.model.text import printable
from mulligan.model.units import GIB, format_size

_NEVER = frozenset({".git", ".hg", ".mulligan", "__pycache__"})
_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")  # They would not work anywhere else.
_LARGEST = GIB


class Member(Struct, frozen=True):
    name: str  # In the archive.
    path: str
    size: int = 0
    link: str | None = None  # Only a link to a directory stays a link.

    @property
    def place(self) -> str:
        return self.name.rstrip("/")

    @property
    def is_directory(self) -> bool:
        return self.name.endswith("/")


def contents(bundle: Bundle, directory: str, skipped: Collection[str] = ()) -> list[Member]:
    """In a fixed order. `skipped` are mulligan's own directories."""
    root, store = os.path.realpath(root_of(bundle, directory)), store_of(bundle, directory)
    links = [os.path.join(root, os.path.normpath(link)) for link in bundle.link]
    walker = _Walker(root, bundle.exclude, {*map(os.path.realpath, [*skipped, *filter(None, [store])]), *links})
    try:
        members = {member.place: member for member in walker.inside(root, "", inherited(root))}
        for extra in bundle.extra:
            for member in walker.extra(os.path.join(directory, extra)):
                _add_extra(members, member)
    except OSError as error:
        raise unreadable(error) from None
    for link in bundle.link:
        _check_link(link, members)
    return _checked(sorted(members.values(), key=lambda member: member.name), root)


def _add_extra(members: dict[str, Member], extra: Member) -> None:
    """It takes the place of a link, through which unpacking would write to the live files."""
    for place in [*_parents(extra.place), extra.place]:
        there, needs_directory = members.get(place), extra.is_directory or place != extra.place
        if there is None or (there.is_directory and needs_directory):
            continue
        if not there.link and os.path.realpath(there.path) != os.path.realpath(extra.path):
            clash = f'{there.path} and {extra.path} would both be at "{place}" in the bundle.'
            raise InputError(printable(f'{clash} Put the first under "exclude", or rename one.'))
        del members[place]
    members[extra.place] = extra


def _check_link(link: str, members: dict[str, Member]) -> None:
    place = link.rstrip("/")
    if above := next((name for name in _parents(place) if name in members and not members[name].is_directory), None):
        raise InputError(printable(f'"{above}" is not a real directory. Under "link", name it in place of "{link}".'))
    if inside := next((name for name in members if f"{name}/".startswith(f"{place}/")), None):
        raise InputError(printable(f'"{inside}" is under both "extra" and "link". Remove it from one of them.'))


def _parents(place: str) -> list[str]:
    return list(accumulate(place.split("/")[:-1], os.path.join))


def unreadable(error: OSError) -> InputError:
    return InputError(printable(f'Cannot bundle {error.filename}: {error.strerror}. Fix that, or "exclude" it.'))


def largest(members: Sequence[Member]) -> str:
    """For a message: where most of the size is."""
    sizes: dict[str, int] = {}
    for member in members:
        top = member.name.partition("/")[0]
        sizes[top] = sizes.get(top, 0) + member.size
    return ", ".join(
        f"{printable(top)} ({format_size(sizes[top])})" for top in sorted(sizes, key=lambda top: -sizes[top])[:3]
    )


def _checked(members: list[Member], root: str) -> list[Member]:
    if not members:
        raise InputError(f'The bundle of {root} would be empty. Check its "root" and "exclude", and .gitignore.')
    if (size := sum(member.size for member in members)) > _LARGEST:
        raise InputError(
            f"The bundle of {root} has {format_size(size)}, and the limit is {format_size(_LARGEST)}. "
            f'Put data under "link" or "exclude". The largest are {largest(members)}.'
        )
    return members


class _Walker:
    def __init__(self, root: str, exclude: Sequence[str], skipped: Collection[str]) -> None:
        self._root, self._skipped = root, skipped
        self._exclude = Patterns(root, map(os.fsencode, exclude))

    def inside(self, path: str, name: str, ignores: Sequence[Patterns]) -> Iterator[Member]:
        ignores = within(path, ignores)
        with os.scandir(path) as scan:
            entries = list(scan)
        for entry in entries:
            inner = os.path.join(name, entry.name)
            if not self._is_left_out(entry, inner, ignores):
                with suppress(FileNotFoundError):  # An editor or a live job has just removed it.
                    yield from self._members(entry.path, inner, ignores)

    def extra(self, written: str) -> Iterator[Member]:
        """It keeps its place if it is under the root, and otherwise goes to the top."""
        path = Path(os.path.abspath(written))
        top = next((top for top in (*reversed(path.parents), path) if str(top.resolve()) == self._root), path.parent)
        if top == path:
            return self.inside(self._root, "", ())
        return self._members(str(path.resolve()), str(path.relative_to(top)), ())

    def _members(self, path: str, name: str, ignores: Sequence[Patterns]) -> Iterator[Member]:
        if os.path.isfile(path):
            yield Member(name, path, os.path.getsize(path))
        elif os.path.islink(path):
            yield Member(name, path, link=self._target(path))
        elif os.path.isdir(path):
            yield Member(f"{name}/", path)
            yield from self.inside(path, name, ignores)

    def _target(self, link: str) -> str:
        target = os.path.realpath(link)
        return os.path.relpath(target, os.path.dirname(link)) if f"{target}/".startswith(f"{self._root}/") else target

    def _is_left_out(self, entry: os.DirEntry[str], name: str, ignores: Sequence[Patterns]) -> bool:
        is_directory = entry.is_dir(follow_symlinks=False)
        if entry.name in _NEVER or entry.path in self._skipped:
            return True
        if is_directory and any(os.path.exists(f"{entry.path}/{mark}") for mark in _ENVIRONMENTS):
            return True
        by_user = self._exclude.ignore(f"{self._root}/{name}", is_directory)
        return is_ignored(entry.path, is_directory, ignores) if by_user is None else by_user
