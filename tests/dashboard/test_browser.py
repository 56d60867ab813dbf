"""What only a real browser shows."""

import os
import signal
from contextlib import suppress

import pytest

from etlmanage import WorkFailed, job_instance
from etlmanage.ledger import ids
from tests.dashboard.visits import job_path, load, only_sqlite, times
from tests.support import MissingProgram, engine, wait_until
from tests.support.browser import address, chromium
from tests.support.history import backdate, consume, fail, succeed
from tests.support.mirrors import Pair


@pytest.fixture(scope="module")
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

    for days_ago, fails in ((3, False), (2, False), (1, True)):
        options = {"work_item": markup, "version": markup, "params": {markup: markup, "f": fails}}
        with suppress(ValueError), job_instance(name, **options) as job:
            job.step(name, step)
            for item in job.items(name, [markup] * fails):
                with item:
                    raise ValueError(markup)
        backdate(control_url, [job.id], days=days_ago)  # or a slow run would be drawn as an outlier
    consume("consumer", name)
    dashboard = script.command("etlmanage", "dashboard", "--port", 0)
    base = address(dashboard)
    assert base.startswith("http://127.0.0.1:")
    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    # Errors only: whether plotly warns of redrawing a margin depends on this run's tick labels.
    page.on("console", lambda said: said.type == "error" and complaints.append(said.text))
    page.on("pageerror", complaints.append)

    page.set_viewport_size({"width": 360, "height": 2400})
    page.goto(f"{base}/graph")
    assert name in page.locator(".canvas .box b").all_text_contents()
    assert page.evaluate("window.ran") is None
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

    points = page.locator("#duration .scatterlayer .point")  # a failure has two
    wait_until(lambda: points.count() == 4 and page.locator("#rows .js-line").count() > 0)
    assert page.evaluate("document.getElementById('plotly.js-style-global').sheet.cssRules.length")

    def stroke():
        return page.locator("#rows .js-line").first.evaluate("line => line.style.stroke")

    light = stroke()
    page.emulate_media(color_scheme="dark")
    wait_until(lambda: stroke() != light)
    assert [text for text in complaints if "inline style" not in text] == []  # plotly's map styles
    assert any("plotly" in url for url in requests)
    assert all(url.startswith(f"{base}/") for url in requests)

    page.evaluate("document.body.appendChild(document.createElement('script')).text = 'ran = 1'")
    assert page.evaluate("window.ran") is None  # the policy would stop what escaping missed
    dashboard.signal(signal.SIGINT)
    assert dashboard.wait() == 0 and dashboard.stderr == ""


@only_sqlite
def test_charts_and_a_phone_behave_as_a_person_expects(control_url, script, browser):
    load("days", times("2024-01-01", "2024-02-01"), fail=[30])
    with engine(control_url).begin() as connection:
        ids.raise_counter(connection, 2**53 + 1)
    for days, seconds in [(90, 3 * 3600), (60, 75), (1, 80)]:
        backdate(control_url, [succeed("a")], days=days, seconds=seconds)
    failed, retry = fail("a"), succeed("a")
    backdate(control_url, [failed, retry], days=30, seconds=70)  # one on top of the other
    assert failed != int(float(failed))
    with suppress(WorkFailed), job_instance("paths") as paths:
        for item in paths.items("s", ["/data/incoming" * 12 + "/last.csv"]):
            with suppress(KeyError), item:
                raise KeyError("no such customer")
    base = address(script.command("etlmanage", "dashboard", "--port", 0))
    page = browser.new_page()
    page.clock.install()
    page.goto(here := base + job_path(control_url, "a"))
    points = page.locator("#duration .scatterlayer .trace:not(:last-child) .point")  # not the ring
    wait_until(lambda: points.count() == 6)

    def hover(point, text, above=1):
        """Until the chart has settled. Returns the place."""

        def is_labelled():
            if not (box := point.bounding_box()):
                return None
            place = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2 - above
            page.mouse.move(*place)  # beside the centre, which may be on the chart's edge
            return text in "".join(page.locator(".hovertext").all_text_contents()) and place

        return wait_until(is_labelled)

    def shown_range():
        return page.evaluate("document.getElementById('duration').layout.xaxis.range")

    top = page.evaluate("document.getElementById('duration').layout.yaxis.range[1]")
    assert 80 < top < 160 and "off the scale" in page.text_content("#duration .legend")
    x, y = hover(points.first, "succeeded, 3h", above=-1)
    ring = page.locator("#duration .scatterlayer .point").last.bounding_box()
    assert ring["x"] < x < ring["x"] + ring["width"] and ring["y"] < y < ring["y"] + ring["height"]

    x, y = hover(points.nth(1), "succeeded, 1m 15s")
    whole = shown_range()
    page.mouse.down()
    page.mouse.move(x + 240, y, steps=3)
    page.mouse.up()
    wait_until(lambda: shown_range() != whole)
    page.clock.run_for(2000)
    page.mouse.dblclick(*hover(points.last, f"Instance {failed}"))
    wait_until(lambda: shown_range() == whole)
    page.clock.run_for(2000)
    place = hover(points.last, f"Instance {failed}")
    assert page.url == here
    page.mouse.click(*place)
    page.wait_for_url(f"{base}/instances/{failed}")

    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(f"{base}/instances/{paths.id}")
    name = page.locator(".timeline .name").last
    assert name.evaluate("name => name.scrollWidth <= name.clientWidth")
    assert name.locator(".pill").is_visible()
    page.goto(base + job_path(control_url, "days"))
    box = page.locator(".calendar .cell.failed").bounding_box()
    assert min(box["width"], box["height"]) >= 24 and box["x"] + box["width"] <= 360


@only_sqlite
def test_graph_that_is_wider_than_a_phone_can_be_explored_by_touch(control_url, script, browser):
    load("job_0", times("2024-01-01", "2024-01-02"))
    for number in range(1, 7):
        consume(f"job_{number}", f"job_{number - 1}")
    fail("job_6")
    base = address(script.command("etlmanage", "dashboard", "--port", 0))
    page = browser.new_page(viewport={"width": 360, "height": 700}, has_touch=True)
    page.goto(base)
    page.locator(".top").get_by_text("Graph").tap()
    page.wait_for_url(f"{base}/graph")

    def place(name):
        return page.locator(f"[data-job={name}]").bounding_box()

    def in_view():
        places = {f"job_{number}": place(f"job_{number}") for number in range(7)}
        return [name for name, at in places.items() if 0 <= at["x"] <= 360 - at["width"]]

    assert in_view() == ["job_6"] and page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_role("button", name="Fit").tap()
    assert len(in_view()) == 7
    small = place("job_2")
    page.touchscreen.tap(small["x"] + small["width"] / 2, small["y"] + small["height"] / 2)
    wait_until(lambda: in_view() == ["job_2"])
    page.locator("[data-job=job_2] a").first.focus()
    assert page.locator(".link.lit").count() == 2
    ring = page.locator("[data-job=job_2] .narrow").bounding_box()
    assert min(ring["width"], ring["height"]) >= 24
    page.locator("[data-job=job_2] b").tap()
    page.wait_for_url(base + job_path(control_url, "job_2"))


@only_sqlite
def test_a_phone_shows_how_each_table_of_a_mirror_stands(control_url, tmp_path, script, browser):
    name = "customer_order_line_history_of_all_shops"
    pair = Pair(f"sqlite:///{tmp_path}/shop.db", f"sqlite:///{tmp_path}/dwh.db").with_orders()
    pair.change(f"CREATE TABLE {name} (v INTEGER)")
    pair.mirror()
    pair.change(f"DROP TABLE {name}")
    pair.mirror()
    base = address(script.command("etlmanage", "dashboard", "--port", 0))
    page = browser.new_page(viewport={"width": 360, "height": 700})
    page.goto(base + job_path(control_url, "shop"))
    row = page.locator("#tables tr", has_text=name)
    for part in (row.get_by_text(name), row.get_by_text("table_gone"), row.locator("time").first):
        place = part.bounding_box()
        assert place["x"] + place["width"] <= 360
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
