"""Time `mulligan report` and its page on a real run of each size: report.py [ROWS...]

Every fifth row fails once. The page is opened in the `chromium` that is on PATH, through Playwright.
"""

import shutil
import sys
import time
from pathlib import Path

from playwright.sync_api import sync_playwright
from speed import LARGE_RUN_TIMEOUT, MULLIGAN, RUN, directory_with, format_cell, measure, print_header, print_row

ROUNDS = 3
JOBS = """
jobs:
  a:
    each: 1..{rows}
    run: '(( item % 5 || MULLIGAN_ATTEMPT > 1 )) || {{ echo "ValueError: bad record" >&2; exit 1; }}'
    retry: {{backoff: 0s}}
"""
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND"]


def time_page(browser, report, rows):
    """Return the seconds until the page is drawn, and then until a search for the last row shows it alone."""
    page = browser.new_page()
    began = time.monotonic()
    page.goto(report.as_uri())
    page.wait_for_selector("#jobs td.job", state="attached")
    opened = time.monotonic()
    page.fill("#by-name", f"a/{rows}")
    page.wait_for_function("() => document.querySelectorAll('#jobs td.job').length == 1")
    return opened - began, time.monotonic() - opened


def main(*sizes):
    print_header("Jobs", "File", "`mulligan report`", "Opening it", "A search")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS)
        for rows in map(int, sizes or (10_000, 100_000)):
            directory = directory_with({"jobs.yaml": JOBS.format(rows=rows)})
            measure(RUN, directory, LARGE_RUN_TIMEOUT)
            command = format_cell([measure([MULLIGAN, "report"], directory) for _ in range(ROUNDS)], with_memory=True)
            report = Path(directory, "mulligan-report.html")
            in_browser = (f"{seconds:.1f}" for seconds in time_page(browser, report, rows))
            print_row(f"{rows:,}", f"{report.stat().st_size / 1e6:.1f} MB", command, *in_browser)


if __name__ == "__main__":
    main(*sys.argv[1:])
