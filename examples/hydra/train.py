"""A Hydra program in which one job of a sweep runs out of memory.

python train.py --multirun +width=64,1024 hydra.launcher.mem_gb=1 hydra/launcher=mulligan
"""

import os

import hydra


@hydra.main(version_base=None)
def train(config):
    if config.width > 512 and os.environ.get("MULLIGAN_ATTEMPT") == "1":
        raise MemoryError
    print(f"width {config.width} fits in {os.environ.get('MULLIGAN_MEMORY_MB')}M")


if __name__ == "__main__":
    train()
