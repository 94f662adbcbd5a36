"""Packing attempts into a machine."""

# Thousandths of a CPU (or of a slot), bytes, and GPUs.
Need = tuple[int, int, int]
NOTHING: Need = (0, 0, 0)


class Room:
    def __init__(self, capacity: Need) -> None:
        self.capacity = capacity
        self._taken: dict[str, Need] = {}
        self._used = NOTHING

    @property
    def is_full(self) -> bool:
        return 0 < self._used[0] >= self.capacity[0]

    def fits(self, need: Need) -> bool:
        """What is too large for the machine may have it to itself."""
        if not (self._used[0] and need[0]):
            return True
        cpus, memory, gpus = self._with(need, 1)
        return cpus <= self.capacity[0] and memory <= self.capacity[1] and (not need[2] or gpus <= self.capacity[2])

    def take(self, key: str, need: Need) -> None:
        self.release(key)
        self._taken[key] = need
        self._used = self._with(need, 1)

    def release(self, key: str) -> None:
        self._used = self._with(self._taken.pop(key, NOTHING), -1)

    def _with(self, need: Need, sign: int) -> Need:
        cpus, memory, gpus = self._used
        return cpus + sign * need[0], memory + sign * need[1], gpus + sign * need[2]
