"""The snapshots of one run. A link for each bundle names the archive that its attempts get."""

import os
from collections.abc import Iterable, Mapping

from mulligan.model.jobs import Bundle


class Shelf:
    def __init__(self, run_directory: str, state: str) -> None:
        self._directory, self._state = os.path.join(run_directory, "bundles"), state

    def missing(self, bundles: Iterable[Bundle]) -> list[Bundle]:
        return [bundle for bundle in bundles if not os.path.lexists(self._link(bundle))]

    def pack(self, bundles: Iterable[Bundle], directory: str) -> dict[Bundle, str]:
        """No attempt gets these until they are pinned."""
        if not (bundles := distinct(bundles)):
            return {}
        from mulligan.bundles.archives import pack

        return {bundle: pack(bundle, directory, self._directory, self._state) for bundle in bundles}

    def pin(self, archives: Mapping[Bundle, str]) -> None:
        for bundle, archive in archives.items():
            new = f"{self._link(bundle)}.{os.urandom(4).hex()}"
            os.symlink(os.path.basename(archive), new)
            os.replace(new, self._link(bundle))
        if archives:
            descriptor = os.open(self._directory, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def archive(self, bundle: Bundle) -> str:
        return os.path.realpath(self._link(bundle))

    def copy(self, bundle: Bundle, archive: str, job_id: int) -> str:
        """Where it is unpacked. An install command changes the copy, so then each job has its own."""
        shared = f"{os.path.basename(archive)[:16]}-{_key(bundle)}"
        return os.path.join(self._directory, "copies", f"job-{job_id}" if bundle.install else shared)

    def _link(self, bundle: Bundle) -> str:
        return os.path.join(self._directory, _key(bundle))


def distinct(bundles: Iterable[Bundle]) -> list[Bundle]:
    """One for each archive. If any that share it has to travel, so has the one that stands for them."""
    return list({_key(bundle): bundle for bundle in sorted(bundles, key=lambda bundle: bundle.travels)}.values())


def _key(bundle: Bundle) -> str:
    """Runs keep it, so how it is computed must never change."""
    written = bundle.root, bundle.exclude, bundle.extra, bundle.link, bundle.store
    from hashlib import sha256

    return sha256(ascii(written).encode()).hexdigest()[:12]
