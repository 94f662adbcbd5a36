import shlex
import subprocess
import time

import pytest

from mulligan.model.evidence import Cause, Refund
from mulligan.model.growth import Growth
from mulligan.model.jobs import PlanSource
from mulligan.model.resources import GIB, HOUR, Resources
from mulligan.model.states import JobState
from support import until, wait_until

pytestmark = pytest.mark.browser

MARKUP = """</script><!--<img src=x onerror="document.title='run'">&amp;$data"""


@pytest.fixture
def varied(recorded):
    bug = {"cause": "error", "evidence": "KeyError: 'depth'", "fingerprint": "abc", "advice": "Fix `it`."}
    outage = {"cause": "transient", "refund": Refund.OUTAGE, "decision": "retry when it is over"}
    grown = {"memory": 8 * GIB, "peak_memory": 6 * GIB, "lesson": "with 8G, since 4G was too little for 2 rows"}
    recorded.job("align/a", {"cause": "memory"}, outage, grown)
    recorded.job("align/b", {"peak_memory": 3 * GIB}, at=60)
    recorded.job("call/a", bug, {**bug, "decision": "give up: it failed in the same way twice"}, at=120)
    recorded.job("call/b", {**bug, "evidence": "KeyError: 'depth' in b"}, at=180)
    recorded.job("publish", state=JobState.BLOCKED, note='it depends on "call/a", which failed')
    return recorded


def text(page, selector):
    return " ".join(page.inner_text(selector).split())


def listed(page):
    return page.locator("#jobs td.job").all_inner_texts()


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_first_screen_answers_the_mornings_questions(visit, varied):
    page = visit(varied)
    assert text(page, ".states") == "2 succeeded 2 gave up 1 blocked"
    assert "Cost $10.20 over 7 attempts Wasted on failures $7.00 69% of the cost · 5h" in text(page, "#figures")
    assert "2 jobs · it failed in the same way twice KeyError: 'depth' Fix it." in text(page, "#gave-up")
    assert "Raise align to memory: 8G" in text(page, "#changes")
    assert page.evaluate("document.getElementById('findings').getBoundingClientRect().bottom < innerHeight")
    assert text(page, "#failures summary") == "error KeyError: 'depth' 3 attempts 2 gave up $4.20 wasted"
    assert "asked 4G median 4.5G most 6G ran out 1" in text(page, "#memory")


def test_a_programs_jobs_are_run_again_by_that_program(visit, varied):
    varied.source = PlanSource(".", document="{}", is_from_program=True)
    assert text(visit(varied), "#gave-up .next") == "Once fixed: run its program again"


def test_filters_narrow_every_section(visit, varied):
    page = visit(varied)
    page.select_option("#by-table", "align")
    assert listed(page) == ["align/a", "align/b"]
    assert "KeyError" not in text(page, "#failures")
    assert "Of $6.00" in text(page, "#spending")
    page.click("#legend-memory")
    assert listed(page) == ["align/a"]
    page.click("#clear")
    page.keyboard.type("CALL/B")
    wait_until(lambda: listed(page) == ["call/b"])
    page.keyboard.type("?")
    wait_until(lambda: "No job matches" in text(page, "#jobs"))
    page.click(".states .blocked")
    assert listed(page) == ["publish"]


def in_sight(page, selector):
    box = page.locator(selector).first.bounding_box()
    toolbar = page.locator("#toolbar").bounding_box()
    return toolbar["y"] + toolbar["height"] <= box["y"] <= page.viewport_size["height"] - box["height"]


@pytest.mark.parametrize("width", [1280, 375])
def test_a_search_takes_globs_and_shows_what_it_finds(visit, varied, width):
    varied.job("odd[1]+(x)")
    page = visit(varied, width)
    searches = {
        "align/*": ["align/a", "align/b"],
        "*/[!a]": ["call/b", "align/b"],
        "[1]+(": ["odd[1]+(x)"],
        "c?ll/[a-a]": ["call/a"],
    }
    for typed, names in searches.items():
        page.fill("#by-name", typed)
        wait_until(lambda names=names: listed(page) == names)
        assert in_sight(page, "#jobs td.job")
    page.fill("#by-name", "[z-a]")
    wait_until(lambda: "No job matches" in text(page, "#jobs"))


def test_back_undoes_one_step_at_a_time_and_stays_on_the_page(visit, varied):
    page = visit(varied)
    page.click(".states .failed")
    page.click("nav a >> text=Memory")
    page.click("#jobs td.job button")
    page.go_back()
    wait_until(lambda: not page.is_visible("#job-dialog"))
    assert listed(page) == ["call/a", "call/b"]
    page.go_forward()
    wait_until(lambda: page.is_visible("#job-dialog"))
    with page.expect_navigation():
        page.keyboard.press("Escape")  # This takes the story's entry back too.
    page.go_back()
    page.go_back()
    wait_until(lambda: len(listed(page)) == 5 and page.evaluate("scrollY") == 0)
    assert page.input_value("#by-state") == ""


def test_choosing_a_cause_keeps_the_zoom(visit, varied):
    page = visit(varied)
    picture = "canvas => canvas.toDataURL()"
    page.click("#zoom-in")
    zoomed = page.locator("canvas").evaluate(picture)
    page.click("#legend-error")
    assert page.get_attribute("#zoom-reset", "aria-disabled") == "false"
    page.click("#legend-error")
    assert page.locator("canvas").evaluate(picture) == zoomed
    page.click("#zoom-reset")
    assert page.locator("canvas").evaluate(picture) != zoomed


def test_a_group_quotes_the_limit_at_which_it_gave_up_and_its_advice_is_not_called_certain(visit, recorded):
    kills = [{"cause": "memory", "memory": size * GIB, "evidence": f"over {size}G"} for size in (4, 8)]
    recorded.job("fit", *kills)
    page = visit(recorded)
    assert text(page, "#failures summary").startswith("memory over 8G 2 attempts 1 gave up")
    assert "Raise fit to more than 8G. Try memory: 16G" in text(page, "#changes")
    page.click("#changes h3 button")
    assert "Next time, ask for more than 8G. Try memory: 16G" in text(page, "#job-dialog")


def test_a_cheap_run_shows_the_time_that_it_wasted(visit, recorded):
    recorded.job("fit", {"cause": "transient", "took": 3}, {"took": 1})
    page = visit(recorded)
    assert "Run time 4s over 2 attempts · $0.0016 Wasted on failures 3s 75% of the run time" in text(page, "#figures")
    assert "3s wasted" in text(page, "#failures")
    assert "Give each pool" not in text(page, "#spending")


def test_running_attempts_count_towards_the_cost(visit, recorded):
    recorded.job("fit", {"started": time.time() - 2 * HOUR, "ended": None}, state=JobState.RUNNING)
    page = visit(recorded)
    assert "Cost so far $2.80" in text(page, "#figures")
    assert "Of $2.80, failures wasted none. This includes 1 attempt still running." in text(page, "#spending")


def test_a_story_has_the_end_of_the_log_without_the_secrets_that_only_the_run_knew(visit, project):
    run = f'seq 100; echo "$API_TOKEN $DB_PASSWORD" {shlex.quote(MARKUP)}; printf "\\033[31mthe end\\n"; exit 1'
    project.jobs({"fit": {"run": run, "env": {"API_TOKEN": "from-the-file"}, "retry": 0}})
    project.env["DB_PASSWORD"] = "from-the-shell"
    project("run", "jobs.yaml", expect=1)
    del project.env["DB_PASSWORD"]
    project("report")
    page = visit(project.path / "mulligan-report.html", width=375)
    page.click("#gave-up .links button")
    lines = page.locator("#job-dialog .log .lines div").all_inner_texts()
    assert lines == [*map(str, range(83, 101)), f"*** *** {MARKUP}", "the end"]


def test_the_keyboard_reaches_a_jobs_dialog_and_comes_back(visit, varied):
    page = visit(varied)
    page.focus("canvas")
    for key in ["ArrowRight", "ArrowDown", "ArrowUp", "+"]:
        page.keyboard.press(key)
    assert text(page, "#tip").startswith("align/a transient · attempt 2")
    page.keyboard.press("Enter")
    dialog = text(page, "#job-dialog")
    assert "evidence of transient Decision Retry when it is over Refund It was part of an outage" in dialog
    assert "Lesson Launched with 8G, since 4G was too little" in dialog
    page.keyboard.press("Escape")
    assert page.evaluate("document.activeElement.tagName") == "CANVAS"
    page.keyboard.press("/")
    assert page.evaluate("document.activeElement.id") == "by-name"


def test_a_jobs_dialog_lists_each_growth(visit, recorded):
    growth = Growth(recorded.started_at + 600, Resources(memory=4 * GIB), Resources(memory=8 * GIB))
    recorded.job("align", {"memory": 8 * GIB, "grown": (growth,)})
    page = visit(recorded)
    page.click("#jobs td.job button")
    assert "Given memory: 8G Grew After 10m, memory from 4G to 8G" in text(page, "#job-dialog")


def test_a_bar_is_coloured_by_cause_in_both_themes_and_opens_its_job(visit, recorded):
    recorded.job("fit", {"cause": "timeout"})
    page = visit(recorded)
    pixel = (
        "c => `rgb(${c.getContext('2d').getImageData(c.width - 50, c.height - 12, 1, 1).data.slice(0, 3).join(', ')})`"
    )
    legend = "swatch => getComputedStyle(swatch).backgroundColor"
    canvas, seen = page.locator("canvas"), set()
    for scheme in ["light", "dark"]:
        page.emulate_media(color_scheme=scheme)
        seen.add(colour := page.locator("#legend .swatch").evaluate(legend))
        wait_until(lambda: canvas.evaluate(pixel) == colour)
    assert len(seen) == 2
    canvas.click(position={"x": 600, "y": 36})
    assert text(page, "#job-dialog h2") == "fit"
    page.click("#job-dialog header button")
    canvas.drag_to(canvas, source_position={"x": 300, "y": 36}, target_position={"x": 500, "y": 36})
    assert page.get_attribute("#zoom-reset", "aria-disabled") == "false"
    assert not page.is_visible("#job-dialog")


def test_users_text_stays_text_and_fits_a_phone(visit, recorded):
    recorded.name, name = MARKUP, f"-{MARKUP}/it's\u202e\x1b{'long' * 60}"
    words = dict.fromkeys(["evidence", "advice", "decision", "lesson", "node", "fingerprint"], MARKUP)
    recorded.job(name, {"cause": "memory", **words}, {"cause": "error", **words})
    recorded.job("__proto__/constructor", state=JobState.HELD, note=MARKUP)
    page = visit(recorded, width=320)
    assert page.title() == f"{MARKUP}: failed · mulligan"
    assert MARKUP in text(page, "h1")
    assert fits(page)
    page.click("#gave-up .links button")
    assert "it's\\u202e\\x1b" in text(page, "#job-dialog h2")
    assert text(page, "#job-dialog").count(MARKUP) >= 10
    assert page.locator("img").count() == 0
    pasted = page.text_content("#job-dialog .command code").replace("mulligan", "printf '%s\\n'", 1)
    shell = subprocess.run(["bash", "-c", pasted], capture_output=True, text=True, env={"LC_ALL": "C.UTF-8"})
    assert shell.stdout.splitlines()[-2:] == ["--", name]


@pytest.mark.parametrize("could_not_launch", [False, True])
def test_the_last_attempts_advice_is_given_only_if_that_attempt_ended_the_job(visit, recorded, could_not_launch):
    recorded.job("fit", {"cause": "error", "advice": "Fix it."}, note="a note", could_not_launch=could_not_launch)
    page = visit(recorded)
    page.click("#jobs td.job button")
    assert ("Fix it." in text(page, "#job-dialog")) != could_not_launch


def test_a_run_without_jobs(visit, recorded):
    assert "This run has no jobs." in text(visit(recorded), "main")


def test_a_live_run_without_prices_or_requests(visit, project):
    project.jobs({"quick": {"run": "true"}, "slow": {"run": f"touch began; {until('go')}", "needs": ["quick"]}})
    project.start("run", "jobs.yaml")
    wait_until(lambda: project.has("began"))
    wait_until(lambda: project.states()["slow"] == "running")
    project("report")
    page = visit(project.path / "mulligan-report.html")
    assert text(page, ".states") == "1 succeeded 1 running"
    assert "Run time and waste" in text(page, "#spending")
    assert not {"NaN", "undefined", "$0.00"} & set(text(page, "main").split())
    page.click("#jobs td.job button")
    project(*shlex.split(page.text_content("#job-dialog .command code"))[1:])


def test_ten_thousand_jobs_make_a_small_page(visit, recorded, tmp_path):
    causes = list(Cause)
    for row in range(10_000):
        failures = [{"cause": causes[row // 5 % len(causes)], "fingerprint": str(row % 500)}] * (row % 5 == 0)
        recorded.job(f"table{row % 50}/{row}", *failures, {"peak_memory": GIB + row * 99_991}, at=row)
    page = visit(recorded)
    assert (tmp_path / "report.html").stat().st_size < 1_000_000
    assert page.locator("*").count() < 3000
    assert page.locator("#legend button").count() == len(causes)
    page.click("#jobs .more")
    assert len(listed(page)) == 120
    page.fill("#by-name", "/9999")
    wait_until(lambda: listed(page) == ["table49/9999"])
