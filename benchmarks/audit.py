"""`mulligan audit` on 100,000 jobs, beside sacct alone and the peers that are on PATH (reportseff and slurmpast).

    audit.py LAB [ROUNDS]

LAB is the directory of a running `tests/labs/slurm-lab`. A month of history is written straight into its database,
since running that many jobs would take an hour. From there on all is real: MariaDB, slurmdbd, sacct and the logs.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOBS = 100_000
FIRST_ID = 1_000_000
SPACING = 25  # Seconds between submissions, so that they fill 29 days.
WORKLOADS = 40
COMPLETED, CANCELLED, FAILED, TIMEOUT, OUT_OF_MEMORY = 3, 4, 5, 6, 11
BATCH_STEP = -5
# Of every 101 jobs, 8 fail with a log, 3 run out of memory, 2 time out and 2 are cancelled.
STATE = f"""case when seq % 101 < 8 then {FAILED} when seq % 101 < 11 then {OUT_OF_MEMORY}
    when seq % 101 < 13 then {TIMEOUT} when seq % 101 < 15 then {CANCELLED} else {COMPLETED} end"""
PROGRESS = "".join(f"2027-01-01 03:{line % 60:02}:00 INFO finished tile {line} of 900\n" for line in range(500))
ENDINGS = [
    "Traceback (most recent call last):\n  File \"fit.py\", line 12, in <module>\nKeyError: 'depth'\n",
    "curl: (7) Failed to connect to archive port 443: Connection refused\n",
    "cp: error writing 'tile.fits': No space left on device\n",
]
SACCT_FIELDS = "JobID,State,ExitCode,ElapsedRaw,Timelimit,AllocTRES,TotalCPU,MaxRSS"


def load_history(lab, workdir):
    """Replace the made-up jobs in the lab's database, each with its batch step, and write the failed ones' logs."""
    began = int(time.time()) - JOBS * SPACING - 7200
    name = f"concat('stage-', char(97 + seq % {WORKLOADS} div 8), char(97 + seq % 8))"
    start = f"{began} + seq * {SPACING}"
    end = f"{start} + 300 + seq * 7919 % 3000"
    usage = "concat('1=', 200000 + seq % 90000, ',2=', 900000000 + seq * 7919, ',3=0,6=8167,7=3247923200,8=15')"
    script = f"""
    delete from lab_step_table where job_db_inx >= {FIRST_ID};
    delete from lab_job_table where job_db_inx >= {FIRST_ID};
    insert into lab_job_table (job_db_inx, id_job, account, cpus_req, job_name, id_assoc, id_qos, id_resv, id_wckey,
        id_user, id_group, het_job_id, het_job_offset, kill_requid, state_reason_prev, mem_req, nodelist, nodes_alloc,
        `partition`, priority, state, exit_code, timelimit, time_submit, time_eligible, time_start, time_end, work_dir,
        submit_line, tres_alloc, tres_req)
    select {FIRST_ID} + seq, {FIRST_ID} + seq, 'root', 4, {name}, 2, 1, 0, 0, 0, 0, 0, 4294967294,
        if({STATE} = {CANCELLED}, 0, null), 0, 4096, concat('n', 1 + seq % 4), 1, 'bigmem', 1, {STATE},
        if({STATE} = {FAILED}, 256, 0), 60, {start}, {start}, {start}, {end}, '{workdir}',
        concat('sbatch --parsable ', {name}, '.sh ', seq % 5000), '1=4,2=4096,4=1,5=4', '1=4,2=4096,4=1,5=4'
    from seq_1_to_{JOBS};
    insert into lab_step_table (job_db_inx, id_step, step_name, nodelist, nodes_alloc, task_cnt, state, time_start,
        time_end, user_sec, tres_alloc, tres_usage_in_ave, tres_usage_in_max, tres_usage_in_min, tres_usage_in_tot)
    select {FIRST_ID} + seq, {BATCH_STEP}, 'batch', concat('n', 1 + seq % 4), 1, 1, {STATE}, {start}, {end},
        200 + seq % 90, '1=4,2=4096,4=1', {usage}, {usage}, {usage}, {usage}
    from seq_1_to_{JOBS};
    select id_job, time_end from lab_job_table where job_db_inx >= {FIRST_ID} and state = {FAILED};
    """
    client = ["mariadb", "--no-defaults", f"--socket={lab}/run/mariadb.sock", "--skip-column-names", "slurm_acct_db"]
    failed = subprocess.run(client, input=script, check=True, stdout=subprocess.PIPE, text=True).stdout
    for job, ended in (map(int, line.split()) for line in failed.splitlines()):
        log = Path(workdir, f"slurm-{job}.out")
        log.write_text(PROGRESS + ENDINGS[job % len(ENDINGS)])
        os.utime(log, (ended, ended))


def measure(argv, output):
    """Run a command, and return its wall seconds, and the CPU seconds and peak MB of it and the sacct that it runs."""
    began = time.monotonic()
    with open(output, "w") as file:
        process = subprocess.Popen(argv, stdout=file, cwd=os.path.dirname(output))
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{' '.join(argv)} ended with status {process.returncode}")
    return time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main(lab, rounds="3"):
    os.environ["SLURM_CONF"] = f"{lab}/slurm.conf"
    audit = [sys.executable, "-m", "mulligan", "audit", "--user=root"]
    commands = {
        "mulligan audit": audit,
        "sacct alone": ["sacct", "-DnP", "--user=root", "--starttime=now-30days", f"--format={SACCT_FIELDS}"],
        "reportseff": ["reportseff", "--user=root", "--since=d=30", "--no-color"],
        "slurmpast": ["slurmpast", "--user=root", "--since=now-30days", "--overview", "--no-cache"],
    }
    commands = {name: argv for name, argv in commands.items() if shutil.which(argv[0])}
    with tempfile.TemporaryDirectory() as workdir:
        load_history(lab, workdir)
        output = f"{workdir}/output"
        results = {name: [] for name in commands}
        for _ in range(int(rounds)):
            for name, argv in commands.items():
                results[name].append(measure(argv, output))
        measure([*audit, "--json"], output)
        workloads = json.loads(Path(output).read_text())["workloads"]
        seen = sum(workload["attempts"] for workload in workloads if workload["name"].startswith("stage-"))
    if seen != JOBS:
        sys.exit(f"the audit saw {seen:,} attempts")
    print(f"{seen:,} attempts; load {os.getloadavg()[0]:.1f}")
    for name, runs in results.items():
        wall, cpu, megabytes = map(statistics.median, zip(*runs, strict=True))
        print(f"{name:16} {wall:6.1f} s, with {cpu:5.1f} s of CPU in the client, and {megabytes:5.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
