"""The SHA-256 of each file in a snapshot."""

import hashlib
import json
import os
import tarfile
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

from mulligan.bundles.places import place_of, root_of
from mulligan.model.jobs import Bundle


@lru_cache(maxsize=16)
def by_live_path(archive: str, bundle: Bundle, directory: str) -> Mapping[str, str]:
    """Map the absolute path that each file was taken from to its digest."""
    root = root_of(bundle, directory)
    outside = [extra for extra in bundle.extra if place_of(extra, bundle, directory) is None]
    paths = [os.path.abspath(os.path.join(directory, extra)) for extra in outside]
    parents = {os.path.basename(path): os.path.dirname(path) for path in paths}
    return {
        os.path.join(parents.get(name.partition("/")[0], root), name): digest
        for name, digest in _by_name(archive).items()
    }


def _by_name(archive: str) -> dict[str, str]:
    """Read the digests from a file beside the archive, which the first call writes."""
    saved = f"{archive}.json"
    with suppress(OSError, ValueError), open(saved) as file:
        return dict(json.load(file))
    with tarfile.open(archive) as tar:
        files = ((member.name, tar.extractfile(member)) for member in tar if member.isfile())
        digests = {name: hashlib.sha256(file.read()).hexdigest() for name, file in files if file}
    with suppress(OSError), open(saved, "w") as file:
        json.dump(digests, file)
    return digests
