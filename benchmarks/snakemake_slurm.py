"""Snakemake under mulligan and under its own Slurm plugin, on the cluster that this shell reaches.

24 jobs ask for 400M and need 900M, and three of them then meet a bug. The `snakemake` on PATH needs both executors,
the cluster needs accounting, and its nodes must share the current directory.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOBS = 24
WITH_A_BUG = (5, 13, 21)
WORK = f"""
import sys, time
data = b"x" * (900 << 20)
time.sleep(2)
if int(sys.argv[1]) in {WITH_A_BUG}:
    raise KeyError("depth")
"""
RULES = f"""
rule all:
    input: expand("out/{{n}}", n=range({JOBS}))
rule work:
    output: "out/{{n}}"
    log: "logs/{{n}}"
    resources: runtime=10, mem_mb=MEMORY
    shell: "{sys.executable} work.py {{wildcards.n}} 2> {{log}}; touch {{output}}"
"""
DOUBLING = "lambda wildcards, attempt: 400 * 2 ** (attempt - 1)"
OFFICIAL = ["--executor", "slurm", "--retries", "3"]
QUICK_POLLS = ["--slurm-init-seconds-before-status-checks", "1", "--seconds-between-status-checks", "1"]
WAYS = {
    "mulligan": ("400", ["--executor", "mulligan"]),
    "slurm plugin": (DOUBLING, OFFICIAL),
    "slurm plugin, polling every second": (DOUBLING, OFFICIAL + QUICK_POLLS),
}


def environment_for(directory):
    """Return an environment whose srun still finds SLURM_CONF, which the Slurm plugin hides from it."""
    if "SLURM_CONF" not in os.environ:
        return os.environ
    srun = Path(directory, "srun").absolute()
    command = shlex.join(["env", f"SLURM_CONF={os.environ['SLURM_CONF']}", shutil.which("srun")])
    srun.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    srun.chmod(0o755)
    return os.environ | {"PATH": f"{srun.parent}:{os.environ['PATH']}"}


def measure(directory, memory, flags):
    """Run the workflow, and return its seconds and the number of its Slurm jobs that started and failed."""
    Path(directory, "work.py").write_text(WORK)
    Path(directory, "Snakefile").write_text(RULES.replace("MEMORY", memory))
    since = time.strftime("%Y-%m-%dT%H:%M:%S")
    began = time.monotonic()
    command = ["snakemake", "--jobs", str(JOBS), "--keep-going", *flags]
    done = subprocess.run(command, cwd=directory, env=environment_for(directory), capture_output=True, text=True)
    seconds = time.monotonic() - began
    made = {int(path.name) for path in Path(directory).glob("out/*")}
    assert made == set(range(JOBS)) - set(WITH_A_BUG), done.stderr
    sacct = ["sacct", "-DnXP", "--starttime", since, "-o", "NodeList,WorkDir"]
    rows = subprocess.run(sacct, check=True, capture_output=True, text=True).stdout.splitlines()
    started = [row for row in rows if os.path.basename(directory) in row and not row.startswith("None assigned")]
    return seconds, len(started) - len(made)


results = {}
for way, (memory, flags) in WAYS.items():
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        seconds, failures = results[way] = measure(scratch, memory, flags)
    our_seconds, our_failures = results["mulligan"]
    ratios = f"mulligan's ratios {our_failures / failures:.2f} and {our_seconds / seconds:.2f}"
    print(f"{way}: {failures} failed attempts in {seconds:.0f} s; {ratios}; load {os.getloadavg()[0]:.1f}", flush=True)
