"""What `status`, `why` and `logs` show of a night's work."""

import sqlite3
from contextlib import closing

import psutil
import pytest

from mulligan.backends.local.supervisor import GAP_MARK, LOG_START_BYTES
from mulligan.cli.terminal import Tail
from mulligan.model.backend_ids import is_meant_by
from support import until, wait_until

NO_WAITS = {"backoff": "0s"}


def change_ledger(project, sql):
    with closing(sqlite3.connect(project.path / ".mulligan/ledger.sqlite", timeout=30)) as ledger, ledger:
        ledger.execute(sql)


def listed(project, *args):
    """Return the words of each line of a list of jobs, by the job's name."""
    lines = project("status", *args).stdout.partition("\nJOB ")[2].splitlines()[1:]
    return {name: rest for name, *rest in map(str.split, lines)}


@pytest.mark.slow
def test_status_lists_chosen_rows_and_points_out_a_straggler(project):
    run = f"case $item in bad) echo 'KeyError: 7'; exit 1;; hung) {until('go')};; esac"
    rows = {"each": ["a", "b", "c", "bad", "hung"], "run": run, "retry": 0}
    project.jobs({"t": rows, "lone": {"run": until("go")}, "last": {"run": "true", "needs": "lone"}})
    project.start("run", "jobs.yaml", "-j", "3")
    expected = {"succeeded": 3, "failed": 1, "running": 2, "waiting": 1}
    wait_until(lambda: project.has(".mulligan/runs/1-jobs/logs") and project.status()["counts"] == expected)
    assert "siblings" not in project("status").stdout
    change_ledger(project, "UPDATE attempts SET started = started - 3600 WHERE ended IS NULL")
    [pid] = project.history("t/hung", "backend_id")

    assert f"1 row has run far longer than its siblings:\n  t/hung  {pid} " in project("status").stdout
    assert list(listed(project, "t")) == ["t/a", "t/b", "t/c", "t/bad", "t/hung"]
    assert list(listed(project, "last", "t/b*", pid)) == ["last", "t/b", "t/bad", "t/hung"]
    assert list(listed(project, "t", "--failed", "--running")) == ["t/bad", "t/hung"]
    assert listed(project, "--failed")["t/bad"][-2:] == ["KeyError:", "7"]
    running = listed(project, "--running")
    state, backend_id, _, run_time, *detail = running.pop("t/hung")
    assert (state, backend_id, run_time, detail[:2]) == ("running", pid, "1h", ["a", "straggler,"])
    assert [detail[4:] for detail in running.values()] == [["attempt", "1", "on", "local"]]
    assert "No job matches." in project("status", "lone", "--failed").stdout

    [job] = project.status("t", "--running")["jobs"]
    assert (job["name"], job["backend_id"], job["straggler"], job["observed"]) == ("t/hung", pid, True, None)
    assert 3600 < job["elapsed"] < 3700
    assert 'no job "tt"' in project("status", "tt", "--watch", expect=2).stderr


@pytest.mark.slow
def test_without_a_controller_status_asks_what_has_ended_and_records_nothing(project):
    run = f"{until('go-$item')}; [ $item = good ]"
    project.jobs({"t": {"each": ["good", "bad", "slow"], "run": run}})
    project("run", "jobs.yaml", "--once", "-j", "3")
    recorded = project.status()
    project.write("go-good")
    project.write("go-bad")
    wait_until(lambda: "1 running, 2 ended" in project("status").stdout)

    story = project("why").stdout
    assert "2 attempts have ended since it had one, 1 in failure" in story
    assert "Failed while there was no controller:\n  t/bad  unknown: exit 1" in story
    assert "t/bad has ended: exit 1" in project("why", "t/bad").stdout
    assert list(listed(project, "--running")) == ["t/slow"]
    assert list(listed(project, "--failed")) == ["t/bad"]
    seen = [job["observed"] for job in project.status("t")["jobs"]]
    assert [(it["state"], it["exit_code"], it["failed"]) for it in seen] == [
        ("ended", 0, False),
        ("ended", 1, True),
        ("running", None, False),
    ]
    assert project.status() == recorded
    project("run", "jobs.yaml", "--once")
    assert project.history("t/bad", "exit_code")[0] == 1


@pytest.mark.slow
def test_status_leaves_alone_an_attempt_whose_supervisor_has_died(project):
    project.jobs({"job": {"run": f"touch started; {until('go')}; touch finished"}})
    project("run", "jobs.yaml", "--once")
    wait_until(lambda: project.has("started"))
    supervisor = project.supervisor()
    supervisor.kill()
    wait_until(lambda: not supervisor.is_running() or supervisor.status() == psutil.STATUS_ZOMBIE)
    assert list(listed(project, "--running")) == ["job"]
    project.write("go")
    project.wait_for_rest()
    assert project.has("finished")
    assert "ended      its supervisor or machine died" in project("status").stdout


@pytest.mark.slow
def test_bare_why_leads_with_one_story_for_each_way_of_giving_up(project):
    flaky = "[ $MULLIGAN_ATTEMPT = 2 ] || { echo ConnectionResetError; exit 1; }"
    jobs = {
        "flaky": {"each": list("abcdefghijkl"), "run": flaky, "retry": {"transient": NO_WAITS}},
        "down": {"run": "echo ConnectionRefusedError; exit 1", "retry": {"transient": {"retries": 6, **NO_WAITS}}},
        "bug": {"each": list("xyz"), "run": 'echo "KeyError: $item"; exit 1', "retry": 0},
    }
    project.jobs(jobs)
    project("run", "jobs.yaml", "--no-learn", expect=1)
    lines = project("why").stdout.splitlines()
    stories = [line.split()[0] for line in lines if " failed on attempt " in line]
    assert stories == ["bug/x", "down"]
    assert lines[2].startswith("bug/x failed")
    assert "Failed in the same way: bug/y, bug/z" in lines
    assert any(line.endswith("(attempts 2 to 6: 5 transient)") for line in lines)
    assert "  flaky/a and 11 more  transient: ConnectionResetError" in lines
    assert len(lines) <= 24
    assert project("why", "down").stdout.count("ConnectionRefusedError") == 7


@pytest.mark.slow
def test_a_backends_id_names_its_job_and_its_attempt(project):
    project.jobs({"t": {"each": ["a", "77"], "run": "echo $item $MULLIGAN_ATTEMPT; exit 1", "retry": 1}})
    project("run", "jobs.yaml", "--delay", "0s", expect=1)
    change_ledger(project, "UPDATE attempts SET backend = 'slurm', backend_id = (75 + number) || '_' || job_id")
    assert project("logs", "76_1").stdout == "a 1\n"
    assert project("logs", "76_1", "--attempt", "2").stdout == "a 2\n"
    assert "  1  local  76_2  " in project("why", "77_2").stdout
    assert list(listed(project, "76")) == ["t/a", "t/77"]
    assert 'Did you mean "t/77"?' in project("cancel", "77", expect=2).stderr
    assert 'Retrying 1 job of "jobs": t/a' in project("retry", "76_1", expect=1).stderr
    project("run", "--", "true")
    assert "use --run id:1" in project("why", "76_1", expect=2).stderr


@pytest.mark.parametrize(
    ("backend_id", "meant", "not_meant"),
    [
        ("1234_7", ["1234_7", "1234"], ["123", "1234_70", "7", ""]),
        ("lab/align-k3f9", ["lab/align-k3f9", "align-k3f9", "align-k3f9-x7b2q"], ["lab", "align", "other/align-k3f9"]),
        ("projects/p/locations/l/jobs/a-1", ["a-1"], ["jobs", "a"]),
    ],
)
def test_the_ways_to_type_a_backends_id(backend_id, meant, not_meant):
    assert [typed for typed in meant + not_meant if is_meant_by(backend_id, typed)] == meant


@pytest.mark.slow
def test_tail_with_follow_starts_near_the_end_and_prints_a_retry_whole(project):
    run = f"seq ${{MULLIGAN_ATTEMPT}}0 ${{MULLIGAN_ATTEMPT}}4; touch started; {until('go')}; echo end; exit 1"
    project.jobs({"job": {"run": run, "retry": 1}})
    project.start("run", "jobs.yaml", "--delay", "0s")
    wait_until(lambda: project.has("started") and "14" in project("logs").stdout)
    follower = project.start("logs", "--follow", "--tail", "1")
    assert follower.stdout.readline() == "14\n"
    project.write("go")
    assert follower.stdout.read().split() == ["end", "20", "21", "22", "23", "24", "end"]
    assert project("logs", "-n", "2").stdout == "24\nend\n"


@pytest.mark.parametrize("line_count", [0, 1, 2, 3, 100])
@pytest.mark.parametrize(
    "log",
    [b"", b"\n", b"a\n\nb\n", b"a\nb", b"a\n" + b"x" * 600_000 + b"\nb\n"],
    ids=["empty", "blank", "plain", "unfinished", "long"],
)
def test_a_tail_is_the_last_lines(tmp_path, log, line_count):
    assert last_lines(tmp_path, log, line_count) == b"".join(log.splitlines(keepends=True)[::-1][:line_count][::-1])


def test_a_tail_of_a_log_whose_middle_was_cut_out(tmp_path):
    log = b"x" * LOG_START_BYTES + GAP_MARK % 10**9 + b"a\nb\nc\n"
    assert last_lines(tmp_path, log, 2) == b"b\nc\n"
    assert last_lines(tmp_path, log, 4) == GAP_MARK % 10**9 + b"a\nb\nc\n"


def last_lines(tmp_path, log, line_count):
    (tmp_path / "log").write_bytes(log)
    chunks = []
    tail = Tail(str(tmp_path / "log"), chunks.append)
    tail.skip_to_last(line_count)
    tail.drain()
    return b"".join(chunks)
