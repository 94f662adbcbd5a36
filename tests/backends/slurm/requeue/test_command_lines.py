"""`mulligan sbatch` gives Slurm the job that sbatch would, and answers as sbatch does."""

import json
import random
import re
import shlex

import pytest

from support.sbatch import put_on_path, shell

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(300)]

# Options of which a command line has at most one from each list.
CHOICES = [
    ["-p bigmem", "--partition=ondemand", "-pspot,ondemand", "--part spot-cancel"],
    ["--mem=200", "--mem 1G", "--mem-per-cpu=64M", "--mem-per-c 100"],
    ["-t 5", "--time=1:00", "-t0:20:00", "--time 0-0:30", "--time-min=2 --time=10"],
    ["-c 2", "--cpus-per-task=3", "-n2", "--ntasks 3", "-N1 --ntasks-per-node=2", "-N 1-2"],
    ["-J 'a name'", "--job-name=plain.sh", "-J plain.sh", "--job 'it'\\''s|odd'", "-Jété"],
    ["-o out-%j.txt", "--output='a b.%x.log'", "-o /dev/null -e err.%A_%a", "--open-mode=append", "-i plain.sh"],
    ["-a 1-3", "--array=0-9:3%2", "-a5"],
    ["-D /tmp", "--chdir=sub", "--comment='--wrap x'", "--comment plain.sh"],
    ["--export=NONE", "--export ALL,A=1", "--export=A,B=2", "--get-user-env", "--propagate"],
    ["--exclusive", "--exclusive=user", "-s", "-O", "--contiguous", "--spread-job", "--use-min-nodes"],
    ["--nice", "--nice=10", "-k", "--no-kill=off", "--no-requeue", "--requeue", "--no-req"],
    ["--mail-type=FAIL,END", "--mail-user a@example.org --mail-type ALL", "--signal=B:USR1@30", "--wait-all-nodes=1"],
    ["--begin=2035-01-01", "-b 2035-06-01T02:00", "--deadline=2036-01-01", "-d singleton", "--kill-on-invalid-dep=yes"],
    ["-x n3", "--exclude=n[3]", "-q normal", "-A root", "--switches=1@10", "-m cyclic", "--ignore-pbs", "-v"],
]
SCRIPTS = [
    "plain.sh",
    "./plain.sh one 'two words' --mem=9G -h",
    "-- plain.sh --wrap",
    "$PWD/sub/directives.sh",
    "sub/directives.sh --array=1-2",
    "pbs.sh",
    "on-path.py",
    "--wrap 'echo \"$HOME\" # it'\\''s'",
    "--wrap=true",
    "--wrap ./plain.sh",
    "--wr 'sleep 1; exit 2'",
    "< plain.sh",
    "< sub/directives.sh",
    "<(cat plain.sh)",
]
VARIABLES = ["", "", "", "SBATCH_PARTITION=bigmem", "SBATCH_TIMELIMIT=7", "SBATCH_JOB_NAME=v", "SBATCH_NO_REQUEUE=1"]
BAD_LINES = [
    "--no-such-option plain.sh",
    "--mem=1.5G plain.sh",
    "--mem=100G plain.sh",
    "-p nowhere --wrap true",
    "-t soon plain.sh",
    "--array=3-1 plain.sh",
    "-d afterwards:1 plain.sh",
    "--m 1 plain.sh",
    "-Z plain.sh",
    "--mem",
    "--wrap",
    "--wrap true plain.sh",
    "--hold=yes plain.sh",
    "missing.sh",
    "sub",
    "empty.sh",
    "no-shebang.sh",
    "windows.sh",
    "with-bom.sh",
    "bad-directive.sh",
    "open-quote.sh",
    "< no-shebang.sh",
    "< /dev/null",
    "--version",
    "--usage",
    "-h",
]
# These are of the moment, or are among the differences that the manual lists.
NOT_COMPARED = r"\b(JobId|ArrayJobId|Priority|SubmitTime|LastSchedEval|AllocNode:Sid|Scheduler)=\S+|Command=.*"


def write_scripts(project):
    project.write("plain.sh", "#!/bin/bash\necho hello\n")
    directives = """\
        #!/usr/bin/env bash
        # It's a comment.

        #SBATCH --mem=300 --comment="from the script"  # and a remark
        #MULLIGAN --retries 2
          # An indented comment.
        #SBATCH -t 9
        echo 'a command'
        #SBATCH --mem=400
        """
    project.write("sub/directives.sh", directives)
    project.write("pbs.sh", "#!/bin/sh\n#PBS -N 'quoted'\n#PBS -l walltime=00:08:00\ntrue\n#PBS -q ondemand\n")
    project.write("bin/on-path.py", "#!/usr/bin/python3 -u\nprint('#SBATCH --mem=9G')")
    project.write("empty.sh")
    project.write("no-shebang.sh", "echo hello\n")
    project.write("windows.sh").write_bytes(b"#!/bin/bash\r\necho hello\r\n")
    project.write("with-bom.sh").write_bytes(b"\xef\xbb\xbf#!/bin/bash\necho hello\n")
    project.write("bad-directive.sh", "#!/bin/bash\n#SBATCH --mem 5 6\n")
    project.write("open-quote.sh", "#!/bin/bash\n\n#SBATCH -J 'open\n")


def run_both(project, lines):
    """Run each line with the real sbatch and with mulligan's, and return the pairs of status, output and error."""
    runner = """
        import json, subprocess, sys
        for line in json.load(open("lines.json")):
            for path in "/usr/bin:$PATH", "$PATH":
                done = subprocess.run(["bash", "-c", f"PATH={path}; {line}"], capture_output=True, text=True)
                print(json.dumps([done.returncode, done.stdout, done.stderr]))
        """
    project.write("lines.json", json.dumps(lines))
    project.write("runner.py", runner)
    results = [json.loads(line) for line in shell(project, "python3 runner.py").splitlines()]
    return list(zip(results[::2], results[1::2], strict=True))


def shown_jobs(slurm):
    """Return what scontrol shows of each job, by its id, without what cannot be the same for two jobs."""
    records = re.findall(r"(?ms)^JobId=(\d+) (.*?)(?=^JobId=|\Z)", slurm("scontrol", "show", "job"))
    return {
        job: re.sub(rf"(?<![=:])\b{job}(?=[._]|\n)", "ID", re.sub(NOT_COMPARED, "", text)).split()
        for job, text in records
    }


def test_two_hundred_command_lines_make_the_same_jobs(project, slurm):
    write_scripts(project)
    put_on_path(project)
    choose = random.Random(200)
    lines = []
    for number in range(200):
        options = [choose.choice(each) for each in choose.sample(CHOICES, choose.randint(0, 5))]
        held = choose.choice(["-H", "--hold", "-OH"])
        lines.append(f"{choose.choice(VARIABLES)} sbatch {held} {' '.join(options)} {SCRIPTS[number % len(SCRIPTS)]}")
    results = run_both(project, lines)
    shown = shown_jobs(slurm)
    accepted = 0
    for line, (real, ours) in zip(lines, results, strict=True):
        assert [ours[0], re.sub(r"\d+", "N", ours[1])] == [real[0], re.sub(r"\d+", "N", real[1])], (line, ours)
        if "-v" not in shlex.split(line):
            assert ours[2] == real[2], line
        if real[0] == 0:
            accepted += 1
            assert shown[ours[1].split()[-1]] == shown[real[1].split()[-1]], line
    assert accepted > 170
    assert len({name.partition("_")[0] for name in job_ids(project)}) == accepted


def job_ids(project):
    return [job["name"].rpartition("/")[2] for job in project.status("--run", "sbatch")["jobs"]]


def test_bad_input_gets_the_message_and_the_status_of_sbatch(project, slurm):
    write_scripts(project)
    put_on_path(project)
    for line, (real, ours) in zip(BAD_LINES, run_both(project, [f"sbatch {line}" for line in BAD_LINES]), strict=True):
        assert ours == real, line
    assert not slurm.queue()
    assert not list(project.path.glob(".mulligan/sbatch/*/*"))
