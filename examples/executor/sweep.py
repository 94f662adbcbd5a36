"""A sweep in which one call runs out of memory. Run it twice: the second time, every value is there at once."""

import time

import mulligan


def fit(size):
    """Stand in for training a model that needs `size` megabytes."""
    weights = b"x" * (size << 20)
    time.sleep(1)
    return len(weights) >> 20


# For Slurm, add: pools={"cluster": {"backend": "slurm", "partition": "cpu"}}
with mulligan.Executor(name="sweep", resources={"memory": "100M"}, retry={"in_place": False}) as pool:
    print(list(pool.map(fit, [10, 20, 130])))
