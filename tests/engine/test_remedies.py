"""Each cause gets its own cure."""

import json

import pytest

from support import allocate, until, wait_until

M = 1 << 20
POOLS = {"spot": {"spot": True}, "regular": {}}
AT_ONCE = {"retry": {"backoff": "0s"}}


def test_spot_then_regular(project):
    project.jobs(
        {
            "preempted": {"run": "kill -TERM $$"},
            "bug": {"run": "echo 'KeyError: sample' >&2; exit 1"},
        },
        pools=POOLS,
        defaults={
            "ladder": [{"pool": "spot", "tries": 3}, {"pool": "regular", "tries": 2}],
            "retry": {"only": ["preempted", "node"]},
            "rules": [{"exit_code": 143, "cause": "preempted"}],
        },
    )
    project("run", "jobs.yaml", expect=1)
    assert project.history("preempted", "pool") == ["spot"] * 3 + ["regular"] * 2
    assert project.history("preempted", "cause") == ["preempted"] * 5
    assert project.history("bug", "cause") == ["error"]


def test_a_term_from_outside_is_a_preemption_only_on_spot(project):
    run = "echo $$ >> pids; exec sleep 60"
    project.jobs({"job": {"run": run, "ladder": [{"pool": "spot", "tries": 1}, "regular"], "retry": 1}}, pools=POOLS)
    controller = project.start("run", "jobs.yaml")
    for number in 1, 2:
        wait_until(lambda: len(project.lines("pids")) == number)  # noqa: B023
        [sleeper] = [process for process in project.processes() if str(process.pid) == project.lines("pids")[-1]]
        sleeper.terminate()
    assert controller.wait() == 1
    assert project.history("job", "cause") == ["preempted", "unknown"]


@pytest.mark.parametrize("env", [{}, {"MULLIGAN_CGROUP": "off"}, {"MULLIGAN_CGROUP": "off", "_MULLIGAN_PORTABLE": "1"}])
@pytest.mark.slow
def test_memory_doubles_until_it_is_enough(project, env):
    project.env |= env
    run = f"echo $MULLIGAN_MEMORY_MB $MULLIGAN_LAST_CAUSE >> seen; {allocate(300)}"
    project.jobs({"job": {"run": run, "resources": {"memory": "100M", "time": "1m"}}})
    project("run", "jobs.yaml")
    assert project.lines("seen") == ["100", "200 memory", "400 memory"]
    assert project.sizes("job", "memory") == [100 * M, 200 * M, 400 * M]
    assert project.sizes("job", "time") == [60] * 3
    assert 300 * M < project.history("job", "peak_memory")[-1] < 400 * M
    assert "Next time, ask for memory: 400M" in project("why", "job").stdout


@pytest.mark.slow
def test_a_timeout_grows_only_time_and_a_preemption_nothing(project):
    run = "case $MULLIGAN_ATTEMPT in 1) sleep 60;; 2) kill $$;; esac"
    project.jobs({"job": {"run": run, "resources": {"memory": "100M", "time": "1s"}}}, pools={"spot": {"spot": True}})
    project("run", "jobs.yaml")
    assert project.history("job", "cause") == ["timeout", "preempted", None]
    assert project.sizes("job", "time") == [1, 2, 2]
    assert project.sizes("job", "memory") == [100 * M] * 3


def test_growth_stops_at_what_the_ladder_can_give(project):
    pools = {"small": {"max": {"memory": "60M"}}, "large": {"max": {"memory": "150M"}}}
    project.jobs({"job": {"run": allocate(300), "resources": {"memory": "50M"}, "ladder": list(pools)}}, pools=pools)
    project("run", "jobs.yaml", expect=1)
    assert project.history("job", "pool") == ["small", "large", "large"]
    assert project.sizes("job", "memory") == [50 * M, 100 * M, 150 * M]
    assert "150M is the most" in project.history("job", "decision")[-1]


def test_more_than_the_machine_has_fails_that_job_alone_until_it_is_edited(project):
    project.jobs({"huge": {"run": "true", "resources": {"memory": "900T"}}, "other": {"run": "true"}})
    assert "no step can give memory: 900T" in project("run", "jobs.yaml", expect=1).stdout
    assert project.states() == {"huge": "failed", "other": "succeeded"}
    project.jobs({"huge": {"run": "true", "resources": {"memory": "90M"}}, "other": {"run": "true"}})
    project("run", "jobs.yaml")


def test_a_typo_is_not_retried(project):
    project.jobs({"shell": {"run": "no-such-tool"}, "list": {"run": ["no-such-tool"]}})
    project("run", "jobs.yaml", expect=1)
    for name in "shell", "list":
        assert project.history(name, "cause") == ["config"]
        assert project.history(name, "exit_code") == [127]


def test_an_error_stops_when_it_repeats_unless_a_count_was_written(project):
    run = "echo 'ValueError: bad' >&2; exit 1"
    project.jobs({"default": {"run": run}, "written": {"run": run, "retry": {"error": 3}}}, defaults=AT_ONCE)
    project("run", "jobs.yaml", expect=1)
    assert [len(job["attempts"]) for job in project.status()["jobs"]] == [2, 4]


def test_exit_0_without_its_outputs_is_a_failure(project):
    run = '[ "$MULLIGAN_ATTEMPT" = 1 ] || touch "$item.out"'
    project.jobs({"job": {"each": ["a b"], "run": run, "outputs": ["{item}.out"]}}, defaults=AT_ONCE)
    project("run", "jobs.yaml")
    assert project.history("job/a b", "exit_code") == [0, 0]
    assert "a b.out" in project.history("job/a b", "evidence")[0]


def test_a_rule_outranks_the_log_and_backoff_is_waited_for(project):
    run = "date +%s.%N >> times; [ $MULLIGAN_ATTEMPT = 2 ] || { echo 'MemoryError: licence busy'; exit 1; }"
    rules = [{"log": "licen[cs]e busy", "cause": "transient"}]
    project.jobs({"job": {"run": run, "rules": rules, "retry": {"transient": {"backoff": "0.5s"}}}})
    project("run", "jobs.yaml")
    first, second = map(float, project.lines("times"))
    assert project.history("job", "cause") == ["transient", None]
    assert second - first >= 0.5


def test_the_checkpoint_directory_outlasts_attempts(project):
    run = 'echo x >> "$MULLIGAN_CHECKPOINT/n"; [ "$(wc -l < "$MULLIGAN_CHECKPOINT/n")" = 3 ] || kill $$'
    project.jobs({"job": {"run": run}}, pools={"spot": {"spot": True}})
    project("run", "jobs.yaml")
    assert project.history("job", "cause") == ["preempted", "preempted", None]


def test_a_job_past_max_wait_moves_on_only_if_it_can(project):
    pools = {"small": {"max_running": 1, "max_wait": "0.2s"}, "other": {}}
    jobs = {
        "holder": {"run": until("moved"), "pool": "small"},
        "stays": {"run": "true", "pool": "small"},
        "moves": {"run": "touch moved", "ladder": ["small", "other"]},
    }
    project.jobs(jobs, pools=pools)
    project("run", "jobs.yaml", "-j", "4")
    assert project.history("stays", "pool") == ["small"]
    assert project.history("moves", "pool") == ["small", "other"]
    assert project.history("moves", "cause") == ["capacity", None]


def test_the_json_has_the_documented_fields(project):
    project.jobs({"job": {"run": "true", "resources": {"cpus": 1, "time": "30m"}}}, pools={"p": {"price": {"cpu": 9}}})
    document = json.loads(project("run", "jobs.yaml", "--json").stdout)
    assert document == project.status("job")
    assert (document["run"], document["state"]) == ("jobs", "succeeded")
    [attempt] = document["jobs"][0]["attempts"]
    expected = {"number": 1, "pool": "p", "exit_code": 0, "cause": None, "evidence": None, "decision": None}
    assert attempt.items() >= expected.items()
    assert attempt["resources"].items() >= {"cpus": 1, "time": 1800, "memory": None}.items()
    assert attempt["started"].endswith("Z")
    assert attempt["started"] <= attempt["ended"]
    assert all(attempt[field] for field in ("node", "backend_id", "peak_memory", "cost"))


@pytest.mark.slow
def test_a_line_that_a_successful_row_printed_is_not_the_cause(project):
    """The first run sees the sibling succeed, and the second finds it in the ledger."""
    run = "echo 'cache: Permission denied'; test $n = 1 || (echo 'RuntimeError: no samples'; exit 1)"
    project.jobs({"fit": {"run": run, "each": "rows.csv", "retry": 0}}, pools={"local": {"max_running": 1}})
    (project.path / "rows.csv").write_text("n\n1\n2\n")
    project("run", "jobs.yaml", expect=1)
    project("retry", expect=1)
    assert project.history("fit/2", "cause") == ["error", "error"]
