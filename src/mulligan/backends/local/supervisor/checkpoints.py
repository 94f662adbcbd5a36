"""Each attempt finds its checkpoint directory, which is kept only if it was used.

Making and removing a directory can take as long as a brief job. So an unused one is renamed for the next attempt.
"""

import os
from contextlib import suppress

from mulligan.backends.local.supervisor.places import make_directory


class Checkpoints:
    def __init__(self, home: int) -> None:
        """Spare ones wait in the directory `home`, and go when it does."""
        self._home, self._spares = home, 0
        self._usual_mode: int | None = None

    def provide(self, path: str, root: str) -> None:
        if self._spares:
            with suppress(OSError):  # An earlier attempt has left something there.
                os.rename(f"spare.{self._spares - 1}", path, src_dir_fd=self._home)
                self._spares -= 1
                return
        if not os.path.isdir(path):
            make_directory(path, root)
            self._usual_mode = os.lstat(path).st_mode

    def take_back_if_unused(self, path: str) -> None:
        with suppress(OSError):
            if os.lstat(path).st_mode != self._usual_mode:
                os.rmdir(path)
            elif not os.listdir(path):
                os.rename(path, f"spare.{self._spares}", dst_dir_fd=self._home)
                self._spares += 1
