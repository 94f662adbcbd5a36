"""The audit's page, in a browser."""

import pytest

from support.accounting import Accounting

pytestmark = pytest.mark.browser

MARKUP = """</pre><img src=x onerror="document.title='run'">&amp;$style"""


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_shows_causes_and_advice_with_users_text_as_text(tab, tmp_path, monkeypatch, width):
    history = Accounting(tmp_path, monkeypatch)
    history.add(MARKUP, "FAILED", log=f"KeyError: {MARKUP}\n")
    history.add(state="OUT_OF_MEMORY")
    history.run("-o", str(tmp_path / "audit.html"))
    tab.problems.clear()
    tab.set_viewport_size({"width": width, "height": 800})
    tab.goto((tmp_path / "audit.html").as_uri())
    assert sorted(tab.locator("summary strong").all_inner_texts()) == [MARKUP, "fit"]
    assert f"KeyError: {MARKUP}" in tab.locator(".evidence").all_inner_texts()
    assert tab.inner_text("pre") == "#SBATCH --mem=4G"
    assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert not tab.problems
