"""`mulligan simulate`: its scenarios, and its replays of traces and past runs."""

import json
import signal

import pytest
from msgspec.structs import replace

from mulligan.model.errors import InputError
from mulligan.model.resources import Resources
from mulligan.simulation.comparison import compare
from mulligan.simulation.memory import MemoryUse, resizes
from mulligan.simulation.replay import read_trace
from mulligan.simulation.scenarios import scenario
from mulligan.simulation.workload import Lifetimes, Task, Workload
from support import allocate, wait_until

G = 1 << 30
SCATTER = 1.03  # One seed wanders by a few percent around the mean that the targets are for.


def cost(name, policy):
    [result] = compare([scenario(name, 50, Lifetimes())], [policy])
    assert result.finished >= 0.999
    return result.matched_cost


@pytest.mark.slow
def test_learning_costs_nothing_where_there_is_nothing_to_learn():
    assert cost("calm", "mulligan") <= min(1.01 * cost("calm", "per-job"), SCATTER * 1.65)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "policy", "target"),
    [
        ("spot-storm", "mulligan", 2.1),
        ("undersized", "mulligan", 1.5),
        ("bad-day", "mulligan", 1.72),
        ("bad-day", "memory-auto", 1.58),
        ("calm", "memory-auto-growing", 1.27),
        ("undersized", "memory-auto-growing", 1.25),
    ],
)
def test_learning_finishes_everything_at_targets_that_the_per_job_policy_misses(name, policy, target):
    assert cost(name, policy) <= SCATTER * target


@pytest.mark.parametrize(
    ("use", "refusals", "limits"),
    [
        (MemoryUse(peak=350, peaks_after=1000, jumps=False), [False, False], [200, 400]),
        (MemoryUse(peak=350, peaks_after=1000, jumps=False), [False, True], [200]),
        (MemoryUse(peak=350, peaks_after=1000, jumps=True), [], []),
        (MemoryUse(peak=350, peaks_after=10, jumps=False), [], []),
        (MemoryUse(peak=95, peaks_after=1000, jumps=True), [False], [200]),
        (MemoryUse(peak=85, peaks_after=1000, jumps=False), [], []),
    ],
)
def test_only_a_slow_enough_climb_is_followed_and_only_until_a_refusal(use, refusals, limits):
    granted = resizes(use, 100, (200, 400, 800), iter(refusals).__next__)
    assert [limit for _, limit in granted] == limits


def test_pools_that_grow_save_kills_unless_every_job_jumps_or_every_resize_is_refused():
    tasks = [Task(f"job{number}", Resources(memory=8 * G), duration=600, peak=12 * G) for number in range(5)]
    workload = Workload(tasks, lifetimes=Lifetimes(((0, 1), (1e9, 0))))

    def killed(policy, **shares):
        return compare([replace(workload, **shares)], [policy])[0].killed

    assert killed("mulligan-growing", jump_share=0, refusal_share=0) == 0
    assert killed("mulligan", jump_share=0, refusal_share=0) == 1
    assert killed("mulligan-growing", jump_share=1) == killed("mulligan-growing", refusal_share=1) == 1


def test_the_same_seed_gives_the_same_result():
    workload = scenario("bad-day", 1, Lifetimes())
    small = [replace(workload, tasks=workload.tasks[::16], slots=10)]
    assert compare(small, ["memory-auto"]) == compare(small, ["memory-auto"])


def test_lifetimes_come_from_a_file(project):
    curve = Lifetimes.read(project.write("l.csv", "lifetime_s,preempted\n100,1\n150,0\n200,1\n400,1\n"))
    assert curve.points == ((0, 1), (100, 0.75), (200, 0.375), (400, 0))
    assert (curve.draw(0.875), curve.draw(0)) == (50, 400)
    assert curve.odds_and_mean(100) == (0.75, 87.5)
    project.write("bad.csv", "hours\n1\n")
    assert "lifetime_s" in project("simulate", "calm", "--lifetimes", "bad.csv", expect=2).stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_lifetimes_are_decoded_as_tables_are(tmp_path, encoding):
    path = tmp_path / "l.csv"
    path.write_bytes("lifetime_s,preempted\r\n100,1\r\n".encode(encoding))
    assert Lifetimes.read(str(path)).points == ((0, 1), (100, 0))


def test_a_trace_reads_alike_in_either_of_nextflows_forms(project):
    readable = """\
        name\tstatus\tcpus\tmemory\ttime\tstart\trealtime\tpeak_rss
        QC:TRIM (a)\tCOMPLETED\t2\t12 GB\t4h\t2025-01-01 00:00:00.000\t1m 30s\t1.5 GB
        QC:TRIM (b)\tFAILED\t2\t12 GB\t4h\t2025-01-01 00:00:01.000\t-\t-
        QC:TRIM (b)\tCACHED\t2\t12 GB\t4h\t2025-01-01 00:01:00.000\t500ms\t512 MB
    """
    raw = f"""\
        process,cpus,memory,time,complete,realtime,peak_rss
        QC:TRIM,2.0,{12 * G},14400000,1735689690000,90000,{3 * G // 2}
        QC:TRIM,2,{12 * G},14400000,1735689660500,500,{G // 2}
    """
    for text in readable, raw:
        workload = read_trace(str(project.write("trace.txt", text)), [])
        facts = [
            (task.table, task.asked.memory, task.asked.time, task.duration, task.peak, task.released)
            for task in workload.tasks
        ]
        assert facts == [("QC:TRIM", 12 * G, 14400, 90, 1.5 * G, 0), ("QC:TRIM", 12 * G, 14400, 0.5, G / 2, 60)]


def test_a_retried_task_asks_for_what_its_first_try_did(project):
    text = """\
        name|status|attempt|memory|time|realtime|peak_rss
        A (x)|FAILED|1|6 GB|1h|1m|-
        A (y)|FAILED|1|6 GB|1h|1m|-
        A (x)|FAILED|2|12 GB|2h|1m|-
        A (y)|COMPLETED|1|8 GB|1h|1d 2h|9 GB
        A (x)|COMPLETED|3|18 GB|3h|2h|13 GB
        B|ABORTED|1|1 GB|1h|-|-
    """
    tasks = read_trace(str(project.write("trace.txt", text)), warnings := []).tasks
    assert [(task.asked.memory / G, task.asked.time / 3600, task.peak / G) for task in tasks] == [
        (8, 26, 8),
        (6, 1, 13),
    ]
    assert warnings == ["Left out: 2 tasks that did not complete, or had no peak_rss."]


def test_the_default_fields_of_a_resumed_run(project):
    text = """\
        task_id\tname\tstatus\texit\tsubmit\tduration\trealtime\t%cpu\tpeak_rss
        1\tA (x)\tCACHED\t0\t2025-01-01 00:00:00.000\t1m 10s\t1m\t390.5%\t1 GB
        2\tB (x)\tCOMPLETED\t0\t2025-01-09 00:00:00.000\t77ms\t0ms\t12.0%\t0
    """
    tasks = read_trace(str(project.write("trace.txt", text)), warnings := []).tasks
    assert [(task.asked.cpus, task.peak, round(task.released)) for task in tasks] == [(4, G, 0), (1, 0, 60)]
    assert "only a guess" in warnings[0]


def test_auto_saves_most_even_where_peaks_are_near_the_request(project):
    rows = "".join(f"A,16 GB,2h,10.{n % 3} GB\n" if n % 8 else "A,16 GB,30m,7 GB\n" for n in range(1, 121))
    workload = read_trace(str(project.write("trace.txt", f"name,memory,realtime,peak_rss\n{rows}")), [])
    [result] = compare([replace(workload, slots=20)], ["memory-auto"])
    assert (result.wasted_memory < 0.25, result.killed) == (True, 0)


def test_auto_saves_most_of_what_a_trace_overasks(project):
    rows = "".join(f"ALIGN ({n})\t36 GB\t10m\t{3 + n % 7 / 10} GB\n" for n in range(60))
    project.write("trace.txt", f"name\tmemory\trealtime\tpeak_rss\n{rows}")
    document = json.loads(project("simulate", "trace.txt", "--json").stdout)
    by_policy = {result["policy"]: result for result in document["policies"]}
    assert by_policy["mulligan"]["wasted_memory"] == pytest.approx(1)
    assert by_policy["memory-auto"]["wasted_memory"] < 0.25
    assert by_policy["memory-auto"]["killed"] == 0


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b\n1,2\n", "trace.txt:1: this is not a Nextflow trace"),
        ("name,realtime,peak_rss\nx,1s,lots\n", "trace.txt:2:"),
        ("name,status,realtime,peak_rss\nA (x,y),COMPLETED,1s,1 GB\n", "trace.txt:2: this line cannot be read: it has"),
        ("name,status,realtime,peak_rss\nA,DONE,1s,1 GB\n", 'trace.txt:2: this task cannot be read: "DONE" is not'),
    ],
)
def test_a_bad_trace_gets_its_line(project, text, expected):
    path = project.write("trace.txt", text)
    with pytest.raises(InputError, match=expected):
        read_trace(str(path), [])


def test_a_past_run_is_replayed(project):
    project.jobs({"t": {"each": "1..3", "run": allocate(70), "resources": {"memory": "60M"}}})
    project("run", "jobs.yaml")
    rows = {line.split()[0]: line.split()[1] for line in project("simulate").stdout.splitlines()[3:12]}
    assert (rows["blind-spot"], rows["mulligan"]) == ("0.00%", "100.00%")
    assert 'Did you mean "calm"' in project("simulate", "clam", expect=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_command(project, number):
    command = project.start("simulate", "bad-day", "--seeds", "50", "--policy", "mulligan")
    wait_until(lambda: len(project.processes()) > 1)
    command.send_signal(number)
    command.wait()
    wait_until(lambda: not project.processes())
