"""Packing attempts into a machine."""

# Thousandths of a CPU (or of a slot), and bytes.
Need = tuple[int, int]


class Room:
    def __init__(self, capacity: Need) -> None:
        self.capacity = capacity
        self._taken: dict[str, Need] = {}
        self._cpus = self._memory = 0

    @property
    def is_full(self) -> bool:
        return 0 < self._cpus >= self.capacity[0]

    def fits(self, need: Need) -> bool:
        """What is too large for the machine may have it to itself."""
        cpus, memory = self.capacity
        return not (self._cpus and need[0]) or (self._cpus + need[0] <= cpus and self._memory + need[1] <= memory)

    def take(self, key: str, need: Need) -> None:
        self.release(key)
        self._taken[key] = need
        self._cpus += need[0]
        self._memory += need[1]

    def release(self, key: str) -> None:
        cpus, memory = self._taken.pop(key, (0, 0))
        self._cpus -= cpus
        self._memory -= memory
