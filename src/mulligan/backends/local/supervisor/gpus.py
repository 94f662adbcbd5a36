"""Give each attempt GPUs that no other attempt has."""

import errno
import os
import socket
import sys
from zlib import crc32

from mulligan.backends.local.supervisor import KEY_VARIABLE

# A run inside another attempt, or inside a Slurm job, divides devices that are already its own.
_SCOPES = (KEY_VARIABLE, "SLURM_JOB_ID")


class Gpus:
    """The devices in use. On Linux each is also locked against this user's other runs."""

    def __init__(self) -> None:
        self._taken: dict[str, dict[str, socket.socket]] = {}

    def take(self, key: str, count: int, devices: list[str]) -> bool:
        """Take that many of these devices, or none at all."""
        busy = {device for held in self._taken.values() for device in held}
        held = self._taken[key] = {}
        for device in devices:
            if len(held) < count and device not in busy and (lock := _lock(device)):
                held[device] = lock
        if len(held) < count:
            self.release(key)
        return key in self._taken

    def of(self, key: str) -> list[str]:
        return list(self._taken.get(key, ()))

    def release(self, key: str) -> None:
        for lock in self._taken.pop(key, {}).values():
            lock.close()


def _lock(device: str) -> socket.socket | None:
    """Bind an abstract socket, which needs no file and is freed when its process dies. Nothing can connect to it."""
    lock = socket.socket(socket.AF_UNIX)
    name = repr([device, *map(os.environ.get, _SCOPES)])
    try:
        if sys.platform == "linux":
            lock.bind(f"\0mulligan-gpu-{os.getuid()}-{crc32(name.encode())}")
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            lock.close()
            return None
    return lock
