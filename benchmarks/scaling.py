"""Measure how the CPU time of each feature grows with its input, through each interface.

A case is a few files and a series of commands, which run in one directory: first at size 1, which shows the start-up,
then at the case's size and at ten times that. The ratio is of the last two, less the start-up, so linear growth gives
10. The exit status is 1 if a ratio is over 13. CPU time includes every descendant, which needs Linux.
"""

import argparse
import ctypes
import os
import random
import resource
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from heapq import heapreplace
from pathlib import Path
from typing import NamedTuple

from speed import ENV, directory_with, print_header, print_row

MAX_RATIO = 13
NOISE = 0.1  # Seconds. A smaller cost counts as this much, so that noise is never divided by noise.
PR_SET_CHILD_SUBREAPER = 36
RUN = "mulligan run jobs.yaml -j 2 --quiet"


class Case(NamedTuple):
    """A Case is some files, and the shell commands to run on them in order. Both find the size in `$N`."""

    size: int
    files: dict[str, str | Callable[[int], str]]
    steps: dict[str, str]  # By title. One whose title starts with "_" only prepares the next, and is not shown.
    needs: str = "true"  # A shell command. If it fails, the case is left out.


def lines(template, header=""):
    """Return a function that makes a file of so many lines. Each has its number, the one before, and its group of 4."""
    return lambda size: header + "".join(template.format(n=n, last=n - 1, group=n // 4) + "\n" for n in range(size))


def jobs(*entries):
    return "jobs:\n" + "".join(f"  {entry}\n" for entry in entries)


def python(code, imports="mulligan"):
    return f"python -c 'import {imports}\n{code}'"


def trace(size):
    """Return a Nextflow trace of 40 processes on 64 slots. Counts, memory and run times all have heavy tails."""
    draw = random.Random(0)
    processes = [(f"P{n}", draw.lognormvariate(21, 1.8), draw.lognormvariate(11, 1.5)) for n in range(40)]
    free_at = [1_700_000_000_000] * 64  # A heap, in milliseconds.
    text = "name,status,cpus,memory,time,start,realtime,peak_rss\n"
    for n, (name, memory, time) in enumerate(draw.choices(processes, [1 / n for n in range(1, 41)], k=size)):
        input_size = draw.lognormvariate(0, 0.7)
        asked = int(2 * memory * (input_size if name.endswith(("1", "2", "3")) else 1))
        peak = int(memory * input_size * draw.lognormvariate(0, 0.3))
        realtime = int(time * input_size * draw.lognormvariate(0, 0.7))
        start = heapreplace(free_at, free_at[0] + realtime)
        text += f"{name} ({n}),COMPLETED,2,{asked},{int(20 * time)},{start},{realtime},{peak}\n"
    return text


ROWS = lines("{n},{group},{last}", header="n,sample,last\n")
TABLE = "a: {each: rows.csv, run: 'true'}"
LOCAL = "pools: {here: {backend: local}}"
SCRIPT = "#!/bin/sh\n#SBATCH --array=1-$N\ntrue\n"
SNAKEFILE = """
rule all:
    input: expand("{n}.out", n=range($N))
rule a:
    output: "{n}.out"
    shell: "touch {output}"
"""
FLAKY = "test $MULLIGAN_ATTEMPT = $N || { echo Connection refused; exit 1; }"
FAIL_UNTIL_LAST = """
    failures.append(1)
    if len(failures) < $N: raise ConnectionError"""
MAP = "with mulligan.Executor(2, {}) as pool: list(pool.map(abs, range($N)))"

CASES = {
    "table": Case(
        500,
        {"rows.csv": ROWS, "jobs.yaml": jobs(TABLE)},
        {
            "run": RUN,
            "run --once, idle": f"{RUN} --once",
            "check": "mulligan check jobs.yaml",
            "status": "mulligan status",
            "report": "mulligan report",
        },
    ),
    "large": Case(
        4000,
        {
            "rows.csv": ROWS,
            "jobs.yaml": jobs(TABLE, "b: {each: rows.csv, needs: 'a/{n}', run: 'true'}"),
            "written.yaml": lines("  j{n}: {{run: 'true {n}'}}", header="jobs:\n"),
            "job.sbatch": SCRIPT,
        },
        {
            "check, written-out jobs": "mulligan check written.yaml",
            "check, an sbatch array": "mulligan check job.sbatch",
            "run --only": f"{RUN} --only b/0",
            "status": "mulligan status",
            "status --json": "mulligan status --json",
            "cancel": "mulligan cancel",
            "why": "mulligan why",
            "report": "mulligan report",
            "clean": "mulligan clean --all",
        },
    ),
    "glob": Case(
        200,
        {
            "jobs.yaml": jobs(
                "a: {each: in/*, key: stem, run: 'touch out/$stem', sources: '{item}', outputs: 'out/{stem}'}"
            )
        },
        {
            "_files": "mkdir in; cd in; seq $N | xargs touch",
            "run, with sources and outputs": RUN,
            "_edit": "for file in in/*; do echo a > $file; done",
            "check, all stale": "mulligan check jobs.yaml",
            "run, all stale": RUN,
            "_edit again": "for file in in/*; do echo b > $file; done",
            "accept": "mulligan accept",
        },
    ),
    "grid": Case(
        40, {"jobs.yaml": jobs("a: {each: {x: 1..$N, y: 1..10}, run: 'true'}")}, {"run, times 10 values": RUN}
    ),
    "needs": Case(
        200,
        {
            "rows.csv": ROWS,
            "jobs.yaml": jobs(
                "a: {each: rows.csv, key: [sample, n], run: 'true'}",
                "b: {each: rows.csv, key: [sample, n], needs: 'a/{sample}/{n}', run: 'true'}",
                "c: {each: rows.csv, group_by: sample, needs: 'b/{sample}', run: 'true'}",
                "d: {needs: c, run: 'true'}",
            ),
        },
        {"run, row by row and group_by": RUN, "retry --force": "mulligan retry --force a -j 2 --quiet"},
    ),
    "split": Case(
        100,
        {
            "rows.csv": ROWS,
            "jobs.yaml": jobs(
                "a: {each: rows.csv, run: 'touch parts/$n', outputs: 'parts/{n}'}",
                "b: {each: parts/*, key: stem, needs: 'a/{stem}', run: 'true'}",
            ),
        },
        {"run, a glob that other rows write": RUN},
    ),
    "chain": Case(
        200,
        {
            "jobs.yaml": lines(
                "  j{n}: {{run: 'touch {n}', outputs: '{n}', needs: j{last}}}", jobs("j-1: {run: 'true'}")
            )
        },
        {"run": RUN, "_delete": "rm [0-9]*", "run, outputs deleted": RUN},
    ),
    "failures": Case(
        200,
        {
            "rows.csv": ROWS,
            "jobs.yaml": jobs(
                "a: {each: rows.csv, retry: {backoff: 0s}, run: 'echo ValueError: $n; [ -e fixed ] || ((n % 3 < 2))'}",
                "b: {each: rows.csv, needs: 'a/{n}', run: 'true'}",
            ),
        },
        {
            "run, a third giving up": f"{RUN} || test $? = 1",
            "why": "mulligan why",
            "report": "mulligan report",
            "retry": "touch fixed; mulligan retry -j 2 --quiet",
        },
    ),
    "attempts": Case(
        150,
        {"jobs.yaml": jobs(f"a: {{run: '{FLAKY}', retry: {{transient: $N, backoff: 0s}}}}")},
        {"run, one job": RUN, "why": "mulligan why a"},
    ),
    "bundle": Case(
        2000,
        {
            "jobs.yaml": "bundle: {install: 'mkdir lib; cp src/1 lib'}\n"
            + jobs("a: {each: 1..4, run: 'touch $item.out'}")
        },
        {"_files": "mkdir src; cd src; seq $N | xargs touch", "run, 4 jobs on so many files": RUN},
    ),
    "dsub": Case(
        15,
        {"tasks.tsv": lines("{n}", header="--env A\n")},
        {"run --tasks": "mulligan run --tasks tasks.tsv --command true -j 2 --quiet"},
    ),
    "sbatch": Case(60, {"job.sbatch": SCRIPT}, {"run, an array": "mulligan run job.sbatch --quiet"}, needs="sinfo"),
    "diagnose": Case(
        100_000,
        {"log": lines("step {n}: warning: loss went up in group {group}")},
        {"lines of a log": "echo MemoryError >> log; mulligan diagnose log"},
    ),
    "simulate": Case(300, {"trace.csv": trace}, {"a trace": "mulligan simulate trace.csv"}),
    "python": Case(
        300,
        {},
        {
            "mulligan.run": python('assert mulligan.run({"jobs": {"a": {"each": "1..$N", "run": "true"}}}).succeeded'),
            "retry, attempts": python(
                f'failures = []\n@mulligan.retry(retries=$N, backoff="0s")\ndef call():{FAIL_UNTIL_LAST}\ncall()'
            ),
            "Executor.submit_command": python(
                'with mulligan.Executor(2) as pool: [pool.submit_command("true") for _ in range($N)]'
            ),
        },
    ),
    "Job": Case(
        15, {}, {"attempts": python(f'mulligan.Job(name="a", command="{FLAKY}", tries=$N, interval="0s").run()')}
    ),
    "executor": Case(
        20,
        {},
        {
            "map": python(MAP.format("")),
            "map, named": python(MAP.format('name="a"')),
            "map, named, again": python(MAP.format('name="a"')),
        },
    ),
    "submitit": Case(
        8,
        {"mulligan.yaml": LOCAL},
        {
            "map_array": python(
                'pool = submitit.AutoExecutor("logs", cluster="mulligan")\n'
                'pool.update_parameters(mulligan_settings="mulligan.yaml")\n'
                "[job.result() for job in pool.map_array(abs, range($N))]",
                imports="submitit",
            )
        },
    ),
    "snakemake": Case(
        4,
        {"Snakefile": SNAKEFILE, "mulligan.yaml": LOCAL},
        {"--executor mulligan": "snakemake --executor mulligan --jobs 2"},
        needs="snakemake --version",
    ),
}


def children_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cpu_seconds(command, directory):
    """Run a shell command, wait for every process that it left, and return the CPU time of them all."""
    before = children_seconds()
    environment = ENV | {"PATH": f"{Path(sys.executable).parent}:{ENV['PATH']}"}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    result = subprocess.run(["sh", "-ec", command], cwd=directory, env=environment, text=True, **streams)
    if result.returncode:
        sys.exit(f"{command}\nfailed with status {result.returncode}:\n{result.stderr[-2000:]}")
    with suppress(ChildProcessError):
        while True:
            os.wait()
    return children_seconds() - before


def measure(case, size):
    """Return the CPU time of each of a case's steps at one size."""
    texts = {name: text(size) if callable(text) else text.replace("$N", str(size)) for name, text in case.files.items()}
    directory = directory_with(texts)
    return [cpu_seconds(command.replace("$N", str(size)), directory) for command in case.steps.values()]


def print_case(name, scale, rounds):
    """Print a row for each of a case's steps, and return the largest ratio."""
    case = CASES[name]
    size = max(2, round(case.size * scale))
    sizes = 1, size, 10 * size
    turns = [[measure(case, each) for each in sizes] for _ in range(rounds)]
    ratios = []
    for step, title in enumerate(case.steps):
        if not title.startswith("_"):
            start_up, small, large = (min(turn[column][step] for turn in turns) for column in range(len(sizes)))
            each_of_few = max(small - start_up, NOISE) / (size - 1)
            each_of_many = (large - start_up) / (10 * size - 1)
            ratios.append(10 * each_of_many / each_of_few)
            print_row(name, title, f"{size:,}", f"{start_up:.2f}", f"{small:.2f}", f"{large:.2f}", f"{ratios[-1]:.1f}")
    return max(ratios)


def main():
    """Print the cases that the command line asks for."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES, help="run only these cases")
    parser.add_argument("--scale", type=float, default=1, help="multiply every size by this")
    parser.add_argument("--rounds", type=int, default=1, help="take the least time of so many rounds")
    arguments = parser.parse_args()

    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # So a detached supervisor becomes a child, and is counted.
    print_header("Case", "Step", "Size", "Seconds at size 1", "At that size", "At ten times that", "Ratio")
    too_costly = []
    for name in arguments.only:
        if subprocess.run(CASES[name].needs, shell=True, capture_output=True).returncode:
            print_row(name, f"Left out, since `{CASES[name].needs}` fails")
        elif print_case(name, arguments.scale, arguments.rounds) > MAX_RATIO:
            too_costly.append(name)
    if too_costly:
        sys.exit(f"Over {MAX_RATIO} times the cost at ten times the size: {', '.join(too_costly)}")


if __name__ == "__main__":
    main()
