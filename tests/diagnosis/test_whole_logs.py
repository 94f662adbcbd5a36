"""A whole log holds much besides its failure: start-up noise, earlier runs, survived trouble and an aftermath."""

import json
from pathlib import Path

import pytest

from mulligan.diagnosis import diagnose
from mulligan.model.evidence import Diagnosis, Evidence

CASES = [
    json.loads(line)
    for line in (Path(__file__).parent / "labelled" / "tuned_on_whole_logs.jsonl").read_bytes().splitlines()
]
BUG = 'Traceback (most recent call last):\n  File "run.py", line 9, in main\n    step()\nRuntimeError: no samples\n'
WORK = "".join(f"epoch {number} loss 0.4\n" for number in range(12))
RESULTS = "".join(f"  {number}  -1.2e-3  0.75\n" for number in range(30))
NO_GPU_MEMORY = BUG.replace("RuntimeError: no samples", "RuntimeError: CUDA out of memory")
NO_FILE = BUG.replace("RuntimeError: no samples", "FileNotFoundError: [Errno 2] No such file or directory: 'fit.pt'")
NO_PEER = BUG.replace("RuntimeError: no samples", "ConnectionResetError: [Errno 104] Connection reset by peer")
START = "Job started on node{0} at Mon Mar {0} 10:00:01 2026\n".format
NO_MODULE = "Lmod has detected the following error: The following module(s) are unknown: 'gcc/4'\n"
LSF_START = "Sender: LSF System <lsf@n1>\nSubject: Job 7: <a> Exited\n{}\nThe output (if any) follows:\n"
SLURM_END = "slurmstepd: error: *** JOB 4 ON n1 CANCELLED AT 2026-01-0{}T00:00:00 DUE TO {} ***\n"


def read(log: str, *successful_logs: str, exit_code: int = 1) -> Diagnosis:
    return diagnose(Evidence(exit_code=exit_code, log=log), successful_logs=successful_logs)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_each_case_gets_its_cause_and_its_line(case):
    found = read(case["log"], exit_code=case["exit_code"])
    assert found.cause in {case["cause"], *case["also"]}
    assert (case["evidence"] or "") in found.evidence


@pytest.mark.parametrize(
    "log",
    [
        WORK,
        "Done.\n",
        NO_MODULE + WORK,
        "run.sh: line 3: nvidia-smi: command not found\n" + WORK,
        "ERROR: 503 Service Unavailable\nepoch 2\n",
        WORK + "[Thread 1] DEBUG Collector - Process FIT is unable to find /work/a.txt\n",
        WORK + "UserWarning: this flag is invalid in greedy mode, so it has no effect\n",
        "WARNING: low on memory\n" + "0.25 0.75\n" * 12,
        "CondaError: Run 'conda init' before 'conda activate'\n" + WORK,
        "run.sh: line 3: nvcc: command not found\n" + RESULTS,
        "slurmstepd: error: couldn't chdir to `/a': No such file or directory: going to /tmp instead\n" + RESULTS,
        "a.py:3: RuntimeWarning: invalid value encountered in less\n  mask = a < b\n",
        RESULTS + "Norm of error: 2.6e-04\n",
        "Namespace(out_of_memory='skip')\n" + RESULTS,
        "wandb: Currently logged in as: ana. Use `wandb login --relogin` to force relogin\n" + RESULTS,
        "(file tmp/a.dta not found)\n" + "0.25 0.75\n" * 6,
        "DEBUG Session - Script base path does not exist: /w/bin\n" + "0.25 0.75\n" * 6,
        "Total Memory Required : 0.157 [GiB]\n" + "0.25 0.75\n" * 6,
        WORK + "~> TaskHandler[id: 1; status: RUNNING; exit: -; error: -; workDir: /w]\n",
        WORK + "Name    State    Time limit\nfit     ended    05:00:00\n",
    ],
)
def test_a_log_that_explains_nothing_is_unknown(log):
    found = read(log)
    assert (found.cause, found.basis) == ("unknown", "nothing")


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (NO_MODULE, "config"),
        (NO_MODULE + BUG, "error"),
        ("cannot open /home/INFO8010/a.py: No such file or directory\n", "config"),
        ("run.sh: line 2: nvidia-smi: command not found\n" + BUG, "error"),
        (BUG + "Job ID,Time limit,Node fail\n4,1:00,0\n", "error"),
        (WORK + 'Traceback (most recent call last):\n  File "a.py", line 3, in f\n    raise Odd(1)\nOdd: 1\n', "error"),
        (WORK + "the header has too few fields\n", "error"),
        ("ModuleNotFoundError: No module named 'torch'\n" + WORK, "config"),
        ("run.sh: line 2: 77 Killed  bwa mem\n" + WORK, "memory"),
        ("curl: (7) Connection refused\nprocessed 2 of 9\nmake: *** [all] Error 7\n", "transient"),
    ],
)
def test_a_failure_still_counts_among_other_output(log, expected):
    assert read(log).cause == expected


@pytest.mark.parametrize(
    "footer",
    ["JobID | Elapsed | Time limit\n4 | 00:01 | 05:00\n", "Elapsed Time limit\n------- ----------\n  00:01 05:00\n"],
)
def test_a_table_s_heading_does_not_outrank_a_bug(footer):
    assert read(BUG + footer).evidence == "RuntimeError: no samples"


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (LSF_START.format("TERM_MEMLIMIT: job killed") + WORK + LSF_START.format("") + BUG, "error"),
        (LSF_START.format("") + BUG + LSF_START.format("TERM_MEMLIMIT: job killed") + WORK, "memory"),
        (SLURM_END.format(1, "PREEMPTION") + WORK + SLURM_END.format(2, "TIME LIMIT"), "timeout"),
    ],
)
def test_only_the_last_run_in_a_file_is_read(log, expected):
    assert read(log).cause == expected


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (START(1) + NO_GPU_MEMORY + START(2) + BUG, "error"),
        (START(1) + BUG + START(2) + NO_GPU_MEMORY, "gpu_memory"),
        (START(1) + "=>> PBS: job killed: walltime 3620 exceeded limit 3600\n" + START(2) + BUG, "error"),
        (START(1) + NO_GPU_MEMORY + START(2) + WORK, "unknown"),
        (NO_GPU_MEMORY + BUG.replace("line 9", "line 40"), "error"),
    ],
)
def test_a_log_that_begins_again_holds_a_new_run(log, expected):
    assert read(log).cause == expected


@pytest.mark.parametrize(
    "log",
    [
        "Report for job 4411\n" + NO_GPU_MEMORY + "Report for job 4411\nState: FAILED\n",
        "Mon Mar  3 10:00:01 UTC 2026\nCUDA out of memory\nMon Mar  3 10:09:01 UTC 2026\n" + BUG,
        "Mesh tools version 4\n" + NO_GPU_MEMORY + "Mesh tools version 4\n" + NO_FILE,
        "[rank0]: Mesh tools version 4\n" + NO_GPU_MEMORY + "[rank1]: Mesh tools version 4\n" + BUG,
        NO_GPU_MEMORY + "During handling of the above exception, another exception occurred:\n" + BUG,
    ],
)
def test_a_footer_a_later_step_or_another_process_is_no_new_run(log):
    assert read(log).cause == "gpu_memory"


def test_an_attempt_s_own_log_is_one_run_however_its_steps_begin():
    log = START(1) + NO_GPU_MEMORY + START(2) + BUG
    assert diagnose(Evidence(exit_code=1, log=log), is_one_run=True).cause == "gpu_memory"


@pytest.mark.parametrize(
    "aftermath",
    [
        NO_FILE,
        "cp: cannot stat 'fit.pt': No such file or directory\n",
        "Exception in thread Thread-2:\n" + NO_PEER,
        "Process Worker-3:\n" + BUG.replace("RuntimeError: no samples", "KeyboardInterrupt"),
        "Error in atexit._run_exitfuncs:\n" + NO_PEER,
    ],
)
def test_an_exception_outranks_what_it_left_behind(aftermath):
    assert read(BUG + aftermath).evidence == "RuntimeError: no samples"


@pytest.mark.parametrize(
    ("failure", "aftermath"),
    [
        ("Error: cell 4 is inverted", "mv: cannot stat 'out.bed': No such file or directory"),
        ("Error: cell 4 is inverted", "mpirun noticed that process rank 1 exited on signal 9 (Killed)."),
        ("run.sh: line 3: 44 Aborted ./sim", NO_FILE),
    ],
)
def test_a_program_s_failure_outranks_what_it_left_behind(failure, aftermath):
    found = read(f"{failure}\n{aftermath}")
    assert (found.cause, found.evidence) == ("error", failure)


def test_a_missing_file_explains_the_complaint_that_introduces_it():
    assert read("Error: the model was not set up\n" + NO_FILE).cause == "config"


@pytest.mark.parametrize(
    ("log", "line"),
    [
        ("Error in f(x) : bad type\nWarning messages:\n1: a\n2: In rm(a) : object 'a' not found\n", "bad type"),
        ("FileNotFoundError: Caught it in DataLoader worker process 3.\nOriginal " + NO_FILE, "fit.pt"),
        (NO_PEER + "During handling of the above exception, another one occurred:\nKeyboardInterrupt\n", "Keyboard"),
    ],
)
def test_the_line_that_ended_the_program_is_quoted(log, line):
    assert line in read(log).evidence


def test_a_missing_file_counts_after_an_exception_that_was_got_past():
    assert read(BUG + WORK + NO_FILE).cause == "config"


@pytest.mark.parametrize("heading", ["Error using vertcat", "*** FATAL ERROR ***"])
def test_a_heading_is_quoted_with_its_message(heading):
    assert read(f"{heading}\nDimensions differ.\n").evidence == f"{heading}: Dimensions differ."


@pytest.mark.parametrize("wrapper", ["Error executing process > 'FIT'\nCaused by:\n  {}\n", WORK + "{}\nExiting.\n"])
def test_the_message_is_quoted_and_not_the_line_around_it(wrapper):
    found = read(wrapper.format("a.nii is not a 4D image"))
    assert (found.cause, found.evidence) == ("error", "a.nii is not a 4D image")


def test_a_line_that_a_successful_job_printed_is_noise():
    noise = "{} cannot open /scratch/{}/cache: Permission denied\n".format
    sibling = noise("10:00:01", 88231) + WORK
    failed = noise("11:42:07", 88407)
    assert read(failed + BUG).cause == "config"
    assert read(failed + BUG, sibling).evidence == "RuntimeError: no samples"
    assert read(failed, sibling).cause == "unknown"


def test_a_line_with_another_status_is_not_noise():
    assert read("HTTP status 503\n", "HTTP status 200\n").cause == "transient"


def test_a_scheduler_s_reason_is_never_noise():
    killed = "slurmstepd: error: Detected 1 oom_kill event in StepId=4.batch\n"
    assert read(killed, killed).cause == "memory"


@pytest.mark.parametrize("last_line", ["Fetching the index", "mesher 2.1 is available", "results are in /w/out"])
def test_a_short_log_that_only_narrates_is_unknown_and_keeps_its_line_and_fingerprint(last_line):
    found = read(f"hello\n{last_line}\n")
    assert found.cause == "unknown"
    assert found.evidence.endswith(last_line)
    assert found.fingerprint == read(last_line).fingerprint != read("Fetching the mesh").fingerprint


@pytest.mark.parametrize("reason", ["boom", "the input has zero reads", "checksum mismatch in /w/a", "nothing matched"])
def test_a_short_script_s_reason_is_an_error(reason):
    found = read(f"hello\n{reason}\n")
    assert (found.cause, found.evidence) == ("error", reason)


def test_a_wrapper_s_report_is_quoted_if_the_line_before_is_no_reason():
    assert read("fit --seed=3 /w/a\nmake: *** [all] Error 7\n").evidence == "make: *** [all] Error 7"


def test_a_heading_without_a_message_does_not_outrank_a_wrapper_s_report():
    assert read("Error in rule fit\n[ERROR]\nExecution halted\n").evidence == "Error in rule fit"


def test_a_remark_in_general_wording_is_survived_by_any_progress():
    remark = "the mirror is not configured to use a cache\n"
    assert read(remark).cause == "config"
    assert read(remark + "epoch 1\n").cause == "unknown"


@pytest.mark.parametrize(
    ("earlier", "is_root"),
    [
        ("fatal: Authentication failed for 'https://example.org/a.git'", False),
        ("setup.sh: line 4: activate_site: command not found", False),
        ("cat: list.txt: No such file or directory", True),
        ("cp: error writing 'a': No space left on device", True),
    ],
)
def test_an_exception_outranks_an_earlier_error_that_cannot_explain_it(earlier, is_root):
    found = read(f"{earlier}\nseed 3\n{BUG}")
    assert found.evidence == (earlier if is_root else "RuntimeError: no samples")


def test_an_exception_outranks_the_errors_of_the_shutdown_however_long_their_traces():
    failure = "org.example.PlanException: column 4 is ragged"
    frames = "".join(f"\tat org.example.{'A' * (number + 1)}.run(A.java:1)\n" for number in range(200))
    shutdown = "INFO Context: Invoking stop() from shutdown hook\njava.lang.NullPointerException\n"
    assert read(f"{failure}\n{frames}{shutdown}").evidence == failure


def test_a_task_that_a_closed_pool_rejected_is_not_the_root():
    rejected = (
        "java.util.concurrent.RejectedExecutionException: Task a rejected from ThreadPoolExecutor@1[Terminated]\n"
    )
    assert read(rejected + "org.example.PlanException: it was stopped\n").evidence.endswith("it was stopped")
