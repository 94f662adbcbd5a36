"""Trivial calls through mulligan.Executor, beside submitit. Each way is a whole program, timed from start to exit.

executor.py local [ROUNDS]    200 calls on this machine, two at a time
executor.py slurm [ROUNDS]    1,000 calls on the Slurm that this shell reaches. The nodes must share this directory.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

MULLIGAN = """
import mulligan
with mulligan.Executor({keywords}) as pool:
    assert list(pool.map(lambda x: x + 1, range({calls}))) == list(range(1, {calls} + 1))
"""
# submitit's local executor starts whatever it is given, so the program keeps to two, and polls every 5 ms.
SUBMITIT_LOCAL = """
import submitit, time
executor = submitit.LocalExecutor("logs")
{setting}
jobs, live = [], []
for number in range(200):
    while len(live := [job for job in live if not job.done()]) >= 2:
        time.sleep(0.005)
    jobs.append(executor.submit(lambda x: x + 1, number))
    live.append(jobs[-1])
assert [job.result() for job in jobs] == list(range(1, 201))
"""
SUBMITIT_SLURM = """
import submitit
executor = submitit.AutoExecutor("logs", cluster="slurm")
executor.update_parameters(timeout_min=5, slurm_mem="100M", slurm_array_parallelism=1000)
assert [job.result() for job in executor.map_array(lambda x: x + 1, range(1000))] == list(range(1, 1001))
"""
ON_SLURM = 'pools={"p": {"backend": "slurm"}}, resources={"memory": "100M", "time": "5m"}'
PROGRAMS = {
    "local": {
        "mulligan": MULLIGAN.format(keywords="max_workers=2", calls=200),
        "submitit": SUBMITIT_LOCAL.format(setting=""),
        "submitit without its pause": SUBMITIT_LOCAL.format(setting="executor._throttling = 0"),
    },
    "slurm": {"mulligan": MULLIGAN.format(keywords=ON_SLURM, calls=1000), "submitit": SUBMITIT_SLURM},
}


def seconds_of(program):
    with tempfile.TemporaryDirectory(dir=".", ignore_cleanup_errors=True) as directory:
        began = time.monotonic()
        subprocess.run([sys.executable, "-c", program], cwd=directory, check=True)
        return time.monotonic() - began


def compare(programs, rounds):
    """Time each way in each round. They take turns to go first, since Slurm slows as it remembers more jobs."""
    times = {name: [] for name in programs}
    for number in range(rounds):
        for name in reversed(programs) if number % 2 else programs:
            times[name].append(seconds_of(programs[name]))
            print(f"{name}: {times[name][-1]:.1f} s, load {os.getloadavg()[0]:.1f}", flush=True)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    for name, median in medians.items():
        print(f"median for {name}: {median:.1f} s, of which mulligan takes {medians['mulligan'] / median:.2f}")


if not sys.argv[1:] or sys.argv[1] not in PROGRAMS:
    sys.exit(__doc__)
compare(PROGRAMS[sys.argv[1]], int(sys.argv[2]) if sys.argv[2:] else 2)
