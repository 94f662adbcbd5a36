"""How much later `mulligan sbatch` returns than sbatch, on the Slurm cluster that this shell reaches.

sbatch.py [SUBMISSIONS]

The two take turns to submit held jobs, which are cancelled afterwards. The nodes need not share the directory.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MULLIGAN = str(Path(sys.executable).with_name("mulligan"))
COMMANDS = {"sbatch": ["sbatch"], "mulligan sbatch": [MULLIGAN, "sbatch"]}


def submit(command, directory):
    """Return the seconds that one submission takes, and its job's id."""
    began = time.perf_counter()
    done = subprocess.run([*command, "--parsable", "--hold", "job.sh"], cwd=directory, check=True, capture_output=True)
    return time.perf_counter() - began, done.stdout.decode().strip()


def main(count):
    times = {name: [] for name in COMMANDS}
    job_ids = []
    with tempfile.TemporaryDirectory(dir=".", ignore_cleanup_errors=True) as directory:
        Path(directory, "job.sh").write_text("#!/bin/bash\n#SBATCH --mem=100\ntrue\n")
        try:
            for _ in range(count):
                for name, command in COMMANDS.items():
                    seconds, job_id = submit(command, directory)
                    times[name].append(seconds)
                    job_ids.append(job_id)
        finally:
            subprocess.run(["scancel", *job_ids])
    for name, seconds in times.items():
        first, median, last = seconds[0], statistics.median(seconds), statistics.median(seconds[-100:])
        print(
            f"{name:16} first {first:.3f} s   median {median:.3f} s   last 100 {last:.3f} s   most {max(seconds):.3f} s"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
