"""What only a real browser shows."""

import os
import signal
from contextlib import suppress

import pytest

from etlmanage import job_instance
from tests.dashboard.visits import (
    job_path,
    only_sqlite,
)
from tests.support import MissingProgram, wait_until
from tests.support.browser import address, chromium


@pytest.fixture
def browser():
    try:
        with chromium() as started:
            yield started
    except MissingProgram as missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(missing))


@only_sqlite
def test_in_a_browser_text_stays_text_and_charts_are_drawn(control_url, script, browser):
    markup = "\"'></script></title><img src=x onerror=window.ran=1><script>window.ran=1</script>"
    name = markup.replace("/", "")

    def step(step):
        step.count(output=3, **{name: 1})

    for fails in (False, False, True):
        options = {"work_item": markup, "version": markup, "params": {markup: markup, "f": fails}}
        with suppress(ValueError), job_instance(name, **options) as job:
            job.step(name, step)
            for item in job.items(name, [markup] * fails):
                with item:
                    raise ValueError(markup)
    dashboard = script.command("etlmanage", "dashboard", "--port", 0)
    base = address(dashboard)
    assert base.startswith("http://127.0.0.1:")
    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    # Errors only: whether plotly warns of redrawing a margin depends on this run's tick labels.
    page.on("console", lambda said: said.type == "error" and complaints.append(said.text))
    page.on("pageerror", complaints.append)

    page.set_viewport_size({"width": 360, "height": 2400})
    for path in (
        "/",
        f"/instances/{job.id}",
        f"/increments/{item.id}",
        job_path(control_url, name),
    ):
        page.goto(base + path)
        assert markup in page.inner_text("main")
        assert page.locator("main img, main script:not([type])").count() == 0
        assert page.evaluate("window.ran") is None
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

    points = page.locator("#duration .scatterlayer .point")
    wait_until(lambda: points.count() == 3 and page.locator("#rows .js-line").count() > 0)
    assert page.evaluate("document.getElementById('plotly.js-style-global').sheet.cssRules.length")

    def stroke():
        return page.locator("#rows .js-line").first.evaluate("line => line.style.stroke")

    light = stroke()
    page.emulate_media(color_scheme="dark")
    wait_until(lambda: stroke() != light)
    points.last.hover(force=True)
    page.wait_for_selector("#duration .hoverlayer .legend")
    points.last.click(force=True)
    page.wait_for_url(f"{base}/instances/{job.id}")
    assert [text for text in complaints if "inline style" not in text] == []  # plotly's map styles
    assert any("plotly" in url for url in requests)
    assert all(url.startswith(f"{base}/") for url in requests)

    page.evaluate("document.body.appendChild(document.createElement('script')).text = 'ran = 1'")
    assert page.evaluate("window.ran") is None  # the policy would stop what escaping missed
    dashboard.signal(signal.SIGINT)
    assert dashboard.wait() == 0 and dashboard.stderr == ""
