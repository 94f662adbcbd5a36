"""The project's real files, with virtual times, since the engine compares those with the times of attempts."""

import os
import shutil
import stat

from faults.model.scheduler import EPOCH

_LONG_AGO = EPOCH - 3600
_SECOND_NS = 10**9


class Disk:
    """Paths are relative to the project, except those that come from the engine."""

    def __init__(self, directory, scheduler):
        self._directory = directory
        self._scheduler = scheduler
        self._changed_at = {}  # By absolute path. A real change time cannot be set.

    def exists(self, path):
        return os.path.lexists(self._absolute(path))

    def read(self, path):
        """Return the text of the file at a path, or of each file below it, by path."""
        whole = self._absolute(path)
        if os.path.isdir(whole):
            names = sorted(os.listdir(whole))
            return {file: text for name in names for file, text in self.read(f"{path}/{name}").items()}
        if not os.path.exists(whole):
            return {}
        with open(whole) as file:
            return {path: file.read()}

    def write(self, path, text):
        whole = self._absolute(path)
        os.makedirs(os.path.dirname(whole), exist_ok=True)
        with open(whole, "w") as file:
            file.write(text)
        os.utime(whole, (self._scheduler.now, self._scheduler.now))
        self.note_change(whole)

    def delete(self, path):
        whole = self._absolute(path)
        if os.path.isdir(whole):
            shutil.rmtree(whole)
        else:
            os.unlink(whole)
        self.note_change(whole)

    def note_change(self, whole):
        self._changed_at[whole] = self._changed_at[os.path.dirname(whole)] = self._scheduler.now

    def stat(self, whole, **options):
        """Do what `os.stat` does, but give the virtual change time."""
        real = os.stat(whole, **options)
        changed = self._changed_at.get(whole, _LONG_AGO if stat.S_ISDIR(real.st_mode) else real.st_mtime)
        times = {"st_mtime": real.st_mtime, "st_mtime_ns": real.st_mtime_ns}
        return os.stat_result(real, times | {"st_ctime": changed, "st_ctime_ns": round(changed * _SECOND_NS)})

    def _absolute(self, path):
        return os.path.join(self._directory, path)
