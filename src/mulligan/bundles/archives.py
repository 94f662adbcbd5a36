"""Packing a bundle, so that the same files always give the same bytes, and copying it to its store."""

import gzip
import hashlib
import os
import tarfile
from collections.abc import Sequence
from contextlib import suppress
from tempfile import TemporaryFile, mkstemp
from typing import IO

from mulligan.bundles.contents import Member, contents, largest, unreadable
from mulligan.bundles.places import store_of
from mulligan.bundles.unpacking import LARGEST_INLINE, SUFFIX
from mulligan.model.errors import InputError
from mulligan.model.jobs import Bundle
from mulligan.model.text import printable
from mulligan.model.units import format_size

_YEAR_2000 = 946684800  # Tools that build wheels refuse dates before 1980.


def pack(bundle: Bundle, directory: str, into: str, state: str | None = None) -> str:
    """Returns the path of the archive, which is named after its SHA-256."""
    members = contents(bundle, directory, [into, state] if state else [into])
    archive = _write(members, into)
    if store := store_of(bundle, directory):
        _upload(archive, store)
    elif bundle.travels:
        _check_inline(os.path.getsize(archive), members)
    return archive


def rehearse(bundle: Bundle, directory: str) -> list[Member]:
    """Refuses what `pack` would, but keeps and uploads nothing."""
    members = contents(bundle, directory)
    if bundle.travels and not bundle.store:
        with TemporaryFile() as file:
            _compress(members, file)
            _check_inline(file.tell(), members)
    return members


def _check_inline(size: int, members: Sequence[Member]) -> None:
    if size > LARGEST_INLINE:
        raise InputError(
            f"The bundle packs to {format_size(size)}, and only {format_size(LARGEST_INLINE)} can be sent with an "
            f'attempt. Give it a "store" that its machines can read, or "exclude" more. '
            f"The largest are {largest(members)}."
        )


def _write(members: Sequence[Member], into: str) -> str:
    os.makedirs(into, exist_ok=True)
    descriptor, partial = mkstemp(".partial", dir=into)
    try:
        with open(descriptor, "w+b") as file:
            _compress(members, file)
            file.seek(0)
            os.fsync(descriptor)
            archive = os.path.join(into, hashlib.file_digest(file, "sha256").hexdigest() + SUFFIX)
        os.replace(partial, archive)
        return archive
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)


def _compress(members: Sequence[Member], file: IO[bytes]) -> None:
    with (
        gzip.GzipFile("", "wb", 6, file, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as tar,
    ):
        for member in members:
            _add(tar, member)


def _add(tar: tarfile.TarFile, member: Member) -> None:
    header = tarfile.TarInfo(member.name)
    header.mtime, header.mode = _YEAR_2000, 0o755
    if member.link or member.is_directory:
        header.type, header.linkname = tarfile.SYMTYPE if member.link else tarfile.DIRTYPE, member.link or ""
        tar.addfile(header)
        return
    try:
        file = open(member.path, "rb")  # noqa: SIM115  # A full disk below is not this file's fault.
    except FileNotFoundError:
        return  # An editor or a live job has just removed it.
    except OSError as error:
        raise unreadable(error) from None
    with file:
        status = os.fstat(file.fileno())
        header.size, header.mode = status.st_size, 0o755 if status.st_mode & 0o100 else 0o644
        try:
            tar.addfile(header, file)
        except OSError as error:
            if error.errno:
                raise
            problem = f"{member.path} shrank while it was being bundled."  # Only tarfile's own has no number.
            raise InputError(printable(f'{problem} Try again, or put it under "link" or "exclude".')) from None


def _upload(archive: str, store: str) -> None:
    try:
        import fsspec  # type: ignore[import-untyped]
    except ImportError:
        raise InputError("A bundle's \"store\" needs fsspec. Install it: pip install 'mulligan[bundles]'") from None
    try:
        system, folder = fsspec.core.url_to_fs(store)
        target = f"{folder.rstrip('/')}/{os.path.basename(archive)}"
        if not (system.exists(target) and system.size(target) == os.path.getsize(archive)):
            if "://" not in store:  # In an object store, this would try to make the bucket.
                system.makedirs(folder, exist_ok=True)
            with system.transaction, system.open(target, "wb") as stored, open(archive, "rb") as local:
                stored.writelines(iter(lambda: local.read(1 << 22), b""))
    except Exception as error:  # Each filesystem has its own.
        problem = str(error).rstrip(".") or type(error).__name__
        raise InputError(printable(f'Cannot store the bundle in {store}: {problem}. Check its "store".')) from error
