"""A log is read for its structure: what caused what, what was got past, and what is only mentioned."""

import pytest

from mulligan.diagnosis import diagnose
from mulligan.model.evidence import Evidence


def traceback(ending: str, source: str = "step()", prefix: str = "") -> str:
    lines = ["Traceback (most recent call last):", '  File "/srv/app/run.py", line 9, in main', f"    {source}", ending]
    return "".join(f"{prefix}{line}\n" for line in lines)


def cause_of(log: str, exit_code: int = 1) -> str:
    return diagnose(Evidence(exit_code=exit_code, log=log)).cause


BUG = traceback("RuntimeError: no samples passed the filter")
DIRECT = "\nThe above exception was the direct cause of the following exception:\n\n"
DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
FRAME = "\tat org.example.Main.run(Main.java:12)\n"
PEER_GONE = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.4]:4021"
STEP_CANCELLED = "slurmstepd: error: *** STEP 4.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***\n"
TIME_LIMIT = "slurmstepd: error: *** JOB 4 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***\n"


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (traceback("OSError: [Errno 28] No space left on device") + DIRECT + BUG, "disk"),
        (traceback("MemoryError") + DURING + traceback("AttributeError: 'NoneType' has no attribute 'x'"), "memory"),
        (traceback("KeyError: 'a'") + DURING + traceback("ConnectionResetError: [Errno 104]"), "transient"),
        (traceback("TimeoutError: timed out") + DURING + traceback("KeyboardInterrupt"), "cancelled"),
        (
            traceback("socket.gaierror: [Errno -3] Temporary failure in name resolution")
            + DIRECT
            + traceback("FileNotFoundError: could not get the model"),
            "transient",
        ),
        (f"java.lang.IllegalArgumentException: bad\n{FRAME}Caused by: java.net.ConnectException\n{FRAME}", "transient"),
        (f"java.io.FileNotFoundException: /tmp/a (No space left on device)\n{FRAME}", "disk"),
        (f"java.lang.NoClassDefFoundError: A\n{FRAME}Caused by: java.lang.OutOfMemoryError: Metaspace\n", "memory"),
        ("Error: failed to load the index\n\nCaused by:\n    0: read\n    1: Connection reset by peer\n", "transient"),
        ("ValueError: Out of memory while reading the table", "memory"),
        ("ValueError: timeout must be a positive number", "error"),
        ("ValueError: the server name is unavailable in this template", "error"),
    ],
)
def test_a_chain_is_followed_to_its_root(log, expected):
    assert cause_of(log) == expected


@pytest.mark.parametrize(
    ("log", "exit_code", "expected"),
    [
        (traceback("ValueError: x", prefix="[rank1]: ") + traceback(PEER_GONE, prefix="[rank0]: "), 1, "error"),
        (traceback("RuntimeError: x", prefix="[rank1]: ") + traceback(PEER_GONE, prefix="[rank0]: "), 1, "error"),
        (traceback(PEER_GONE, prefix="[rank0]: ") + traceback("MemoryError", prefix="[rank1]: "), 1, "memory"),
        (BUG + traceback(PEER_GONE), 1, "error"),
        (traceback(PEER_GONE), 1, "node"),
        (traceback(PEER_GONE) + "ERROR: failed (exitcode: -9) local_rank: 1 (pid: 4)\n", 1, "memory"),
        ("MPI_ABORT was invoked on rank 3\n" + STEP_CANCELLED + "srun: error: n1: tasks 0-2: Killed\n", 137, "error"),
        (BUG + STEP_CANCELLED, 143, "error"),
        (BUG + "srun: error: n1: task 0: Exited with exit code 1\n" + TIME_LIMIT, 143, "error"),
        (traceback("torch.OutOfMemoryError: CUDA out of memory.") + TIME_LIMIT, 143, "gpu_memory"),
        (TIME_LIMIT + traceback("RuntimeError: DataLoader worker (pid 4) is killed by signal: Killed"), 1, "timeout"),
        ("run.sh: line 2: 77 Killed  bwa mem\n[W::sam_read1] Parse error at line 9\ntruncated file\n", 1, "memory"),
        ("curl: (56) Recv failure: Connection reset by peer\ngzip: stdin: unexpected end of file\n", 2, "transient"),
        ("WARNING: Retrying after ReadTimeoutError\nERROR: No matching distribution found for a\n", 1, "transient"),
        (
            traceback("ValueError: x") + "Exception ignored in: <f>\n" + traceback("OSError: Stale file handle"),
            1,
            "error",
        ),
        (traceback("KeyError: 'a'") + "upload of the logs failed: Connection refused\n", 1, "error"),
        ("Segmentation fault (core dumped)\ncp: cannot stat 'out.txt': No such file or directory\n", 1, "error"),
    ],
)
def test_the_first_failure_outranks_its_cascade(log, exit_code, expected):
    assert cause_of(log, exit_code) == expected


@pytest.mark.parametrize(
    "past",
    [
        "WARNING: connection reset by peer, retrying\ndownloaded 40 files\n",
        "CUDA out of memory, halving the batch size\nepoch 1 loss 0.4\n",
        "torch.OutOfMemoryError: CUDA out of memory.\nRetrying with a batch of 8\nstep 1 loss 0.4\n",
        "ERROR: 503 Service Unavailable\nattempt 2 succeeded\n",
        traceback("ConnectionError: reset") + "processed 10 of 20\n",
        "Resuming after the previous job was preempted\nepoch 4\n",
        "WARN TaskSetManager: Lost task 1.0: java.lang.OutOfMemoryError: Java heap space\nFinished task 1.1 (9/9)\n",
        "W tensorflow/bfc_allocator.cc:245] Allocator (GPU_0_bfc) ran out of memory trying to allocate 2GiB. "
        "The caller indicates that this is not a failure\n",
        "WARNING: memory usage is too high\n",
        "UserWarning: Can't initialize NVML\n",
        "mkdir: cannot create directory '/cache': Permission denied, using /tmp instead\n",
    ],
)
def test_trouble_that_was_got_past_is_not_the_cause(past):
    assert cause_of(past + BUG) == "error"


@pytest.mark.parametrize(
    "mention",
    [
        "+ ./solve --on-oom retry || echo 'out of memory'",
        "tests/test_net.py::test_connection_refused PASSED",
        "FAILED tests/test_oom.py::test_out_of_memory - assert 1 == 2",
        "--- FAIL: TestDiskFull (0.01s)",
        "  ✓ retries when the connection is reset",
        "  1) reports no space left on device",
        'raise MemoryError("out of memory")',
        '  12 |     panic!("no space left on device");',
        "retry_on_oom: true",
        "OOMKilled: false",
        "timeout=600 preemptible=True max_time_limit=2h",
        "Namespace(memory_limit='4G', oom_retry=True, time_limit=3600)",
        "Picked up JAVA_TOOL_OPTIONS: -XX:+ExitOnOutOfMemoryError",
        "If you run out of memory, lower --threads.",
        "Set PYTORCH_CUDA_ALLOC_CONF to avoid out of memory errors",
        "reading /data/oom/part-1",
        "GET https://example.org/v1/out-of-memory?page=2 took 3 ms",
        "fetching 'https://example.org/help/why-oom-killed'",
        "Out of memory events: 0",
        "Registered the spot interruption handler",
        "Time limit: 02:00:00",
        "Memory limit: 4G",
        "checking for disk space... 40G available",
        "AssertionError: 'Connection refused' not found in 'ok'",
        'Expected: "out of memory"',
    ],
)
def test_a_mention_is_not_a_failure(mention):
    assert cause_of(f"{mention}\n{BUG}") == "error"
    assert cause_of(mention) in ("error", "unknown")


def test_a_quoted_source_line_is_not_a_failure():
    assert cause_of(traceback("NameError: name 'e' is not defined", source='report("disk full", e)')) == "error"


def test_a_workflow_manager_s_copy_of_the_script_is_not_a_failure():
    assert (
        cause_of("Command executed:\n\n  tool || die no space left on device\n\nCommand error:\n  bad header\n")
        == "error"
    )


def test_a_list_of_possible_reasons_names_none():
    log = "UNAVAILABLE: Task worker/3 heartbeat timeout. This indicates that it has failed, got preempted, or crashed."
    assert cause_of(log) == "node"


@pytest.mark.parametrize(
    "log",
    [
        "MemoryError: Unable to allocate 8.00 EiB for an array with shape (1152921504606846976,)",
        "memory allocation of 18446744073709551613 bytes failed",
        "Error: cannot allocate vector of size 134217728.0 Gb",
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory.",
    ],
)
def test_a_size_that_no_machine_has_is_a_bug(log):
    found = diagnose(Evidence(exit_code=1, log=log))
    assert found.cause == "error"
    assert "more memory will not help" in found.advice


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("java.lang.OutOfMemoryError: Java heap space", "-Xmx"),
        ("FATAL ERROR: Allocation failed - JavaScript heap out of memory", "--max-old-space-size"),
        ("OSError: [Errno 28] No space left on device: '/dev/shm/a'", "/dev/shm is too small"),
        ("write error: Disk quota exceeded", "every node"),
        ("OSError: [Errno 24] Too many open files", "ulimit -n"),
        ("HTTP Error 429: Too Many Requests", "max_running"),
    ],
)
def test_advice_names_the_real_cure(log, words):
    assert words in diagnose(Evidence(exit_code=1, log=log)).advice
