from pathlib import Path

from mulligan.cli.report import snapshot
from mulligan.ledger.ledger import Ledger


def test_a_large_run_keeps_the_ends_that_matter_most(recorded, monkeypatch):
    monkeypatch.setattr(snapshot, "_MAX_LOG_ENDS", 3)
    for row in range(5):
        recorded.job(f"cured/{row}", {"cause": "transient"}, {})
        recorded.job(f"common/{row}", {"cause": "error"}, {"cause": "error"})
    recorded.job("rare", {"cause": "config"})
    recorded.save()
    with Ledger(recorded.state) as ledger:
        store = ledger.store_of(ledger.runs()[0])
        for job, attempts in store.jobs_with_attempts():
            for attempt in attempts:
                path = Path(store.layout.log_end(job, attempt))
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(f"{job.name} {attempt.number}")
        assert list(snapshot.take_snapshot(store).log_ends.values()) == ["common/0 2", "rare 1", "common/1 2"]


def test_a_long_line_is_cut_without_showing_half_of_a_secret(project):
    run = 'printf "%s%01995d" "$API_TOKEN" 0; exit 1'
    project.jobs({"fit": {"run": run, "env": {"API_TOKEN": "abcdefghijklmnop"}, "retry": 0}})
    project("run", "jobs.yaml", expect=1)
    [end] = project.path.glob(".mulligan/runs/*/logs/*/*.end")
    assert end.read_text() == "***" + "0" * 1995
