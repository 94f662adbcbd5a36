import fcntl
import os
import shutil
import subprocess

import pytest

from mulligan.cli.report.page import render
from mulligan.cli.report.snapshot import take_snapshot
from mulligan.ledger.ledger import Ledger
from mulligan.ledger.records import AttemptRecord, JobRecord, RunRecord
from mulligan.model.evidence import Cause
from mulligan.model.jobs import PlanSource
from mulligan.model.pools import Pool, Price
from mulligan.model.resources import GIB, HOUR, Resources
from mulligan.model.states import JobState, RunState
from support import lab_is_unavailable

STARTED_AT = 1_800_000_000
OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-breakpad",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-first-run",
    "--no-pings",
]


class RecordedRun:
    """A run written straight into a ledger, since a real one of this size or variety would take hours."""

    def __init__(self, state):
        self.state, self.name, self.price = state, "nightly", Price(cpu=1, memory=0.1)
        self.started_at = STARTED_AT
        self.source = PlanSource(".", "jobs.yaml")
        self.most = Resources()
        self._jobs = []

    def job(self, name, *attempts, memory=4 * GIB, time=None, at=0, **fields):
        """Each attempt is a mapping of its fields, with `took` for its seconds and `memory` or `time` for its size."""
        fields.setdefault("state", JobState.FAILED if attempts and attempts[-1].get("cause") else JobState.SUCCEEDED)
        table = name.partition("/")[0] if "/" in name else None
        job = JobRecord(0, 1, name, table, 0, 0, Resources(memory=memory, time=time), attempts=len(attempts), **fields)
        records = []
        for number, attempt in enumerate(attempts, 1):
            records.append(self._attempt(number, STARTED_AT + at, **{"memory": memory, "time": time, **attempt}))
            at = (records[-1].ended or STARTED_AT) - STARTED_AT
        self._jobs.append((job, records))

    def _attempt(self, number, at, memory, time, took=HOUR, cause=None, backend="local", **fields):
        size = Resources(memory=memory, time=time)
        fields = {"started": at, "ended": at + took, "cost": self.price and self.price.of(size, took), **fields}
        if not fields["ended"]:
            fields["cost"] = None
        if cause:
            fields = {"cause": Cause(cause), "evidence": f"evidence of {cause}", **fields}
        return AttemptRecord(0, number, "key", "spot", "spot", backend, size, at, **fields)

    def save(self):
        run = RunRecord(
            0,
            self.name,
            "",
            self.source,
            None,
            RunState.FAILED,
            STARTED_AT,
            STARTED_AT,
            STARTED_AT + HOUR,
        )
        run.pools = {"spot": Pool("spot", price=self.price, max=self.most)}
        with Ledger.create(self.state) as ledger, ledger.transaction():
            store = ledger.add(run)
            store.add_jobs([job for job, _ in self._jobs])
            for job, attempts in self._jobs:
                for attempt in attempts:
                    attempt.job_id = job.id
                    store.add_attempt(attempt)

    def snapshot(self):
        self.save()
        with Ledger(self.state) as ledger:
            return take_snapshot(ledger.store_of(ledger.runs()[0]))


@pytest.fixture
def recorded(tmp_path):
    return RecordedRun(str(tmp_path / "state"))


def _chromium():
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # One test process installs it for all.
        if not shutil.which("chromium") and os.geteuid() == 0 and shutil.which("apt-get"):
            apt = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=60"]
            subprocess.run([*apt, "update"])
            subprocess.run([*apt, "install", "-y", "--no-install-recommends", "chromium", "fonts-dejavu-core"])
    return shutil.which("chromium") or lab_is_unavailable("there is no chromium, and installing it needs apt and root")


@pytest.fixture(scope="module")
def browser():
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        lab_is_unavailable("playwright is not installed")
    path = _chromium()
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=OFFLINE_FLAGS) as browser,
    ):
        yield browser


@pytest.fixture(scope="module")
def tab(browser):
    """Shared, since opening one takes longer than most tests."""
    page = browser.new_page(locale="en-GB", timezone_id="UTC")
    page.problems = []
    page.on("pageerror", lambda error: page.problems.append(error.stack))
    page.on("console", lambda message: message.type == "error" and page.problems.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or page.problems.append(request.url))
    return page


@pytest.fixture
def visit(tab, tmp_path):
    """Opens a file or a `RecordedRun`. Any error, request or breach of the page's policy fails the test."""

    def visit(report, width=1280):
        if isinstance(report, RecordedRun):
            recorded, report = report, tmp_path / "report.html"
            report.write_bytes(render(recorded.snapshot()))
        tab.set_viewport_size({"width": width, "height": 800})
        tab.emulate_media(color_scheme="light")
        tab.goto(report.as_uri())
        tab.wait_for_selector("#jobs h2", state="attached")
        return tab

    tab.problems.clear()
    yield visit
    assert not tab.problems
