"""The dashboard: its pages on each server, its guards, and a real browser."""

import html
import json
import os
import re
import signal
import socket
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from functools import lru_cache

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, EtlManageError, WorkFailed, job_instance
from etlmanage.dashboard import create_app, ledgers, pages
from etlmanage.ledger import charts, tables
from tests.support import MissingProgram, cli, engine, sql, wait_until
from tests.support.browser import address, chromium

only_sqlite = pytest.mark.servers("sqlite")
HOLDS = """
    from etlmanage import job_instance
    with job_instance("held") as job:
        for item in job.items("keys", ["k"]):
            with item:
                print(job.id, item.id)
                input()
"""


@lru_cache(maxsize=1)
def client_for(url):
    return create_app(url).test_client()


def get(path, status=200, client=None):
    response = (client or client_for(os.environ["ETLMANAGE_URL"])).get(path, follow_redirects=True)
    assert response.status_code == status, response.text
    return response.text


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def job_path(url, name):
    return f"/jobs/{sql(url, 'SELECT id FROM etl_job WHERE name = :name', name=name)[0][0]}"


def cells(page):
    """The state of each cell of the first ledger, "-" for an empty one."""
    drawn = page.split('class="legend"')[0]
    return [state or "-" for state in re.findall(r'class="cell ?(\w*)', drawn)]


def older(page):
    found = re.search(r'href="([^"#]*)#source-\d+">Older', page)
    return found and html.unescape(found[1])


def trend(page):
    return json.loads(re.search(r'id="trend-data"[^>]*>(.*?)</script>', page, re.DOTALL)[1])


def load(name, plan, *, fail=(), skip=()):
    """Work through a plan, failing or skipping the increments at these places."""
    with suppress(WorkFailed), job_instance(name, cleanup=lambda _: None) as job:
        for place, one in enumerate(plan(job)):
            with suppress(KeyError), one:
                if place in fail:
                    raise KeyError("no such customer")
                if place in skip:
                    one.skip("a holiday")
                else:
                    one.count(output=10)
    return job.id


def times(start, end, size="1d", **options):
    return lambda job: job.time_windows("s", start=start, end=end, size=size, **options)


def everything(url):
    with engine(url).connect() as connection:
        return [connection.execute(table.select()).all() for table in tables.metadata.sorted_tables]


def test_overview_puts_the_worst_first_and_says_what_check_says(control_url):
    for name in ("a_fine", "b_gone"):
        with job_instance(name):
            pass
    ControlDb().retire("b_gone")
    with job_instance("y_late", expect_every=1):
        pass
    sql(control_url, "UPDATE etl_job SET expect_seconds = 0 WHERE name = 'y_late'")
    with suppress(ValueError), job_instance("z_broken", work_item="DE"):
        raise ValueError("bad row")
    with job_instance("m_busy"):
        page, problems = words(get("/")), ControlDb().check()
    assert re.findall(r"\b[a-z]_[a-z]+", page)[0] == "z_broken"
    order = ["z_broken", "y_late", "m_busy", "a_fine", "b_gone"]
    assert sorted(order, key=page.index) == order
    assert [one.kind for one in problems] == ["overdue", "failed"]
    assert all(one.text in page and one.move in page for one in problems)
    assert "2 jobs need attention" in page
    assert "z_broken" in get("/?q=+BROKEN+de") and "y_late" not in get("/?q=broken")
    assert "y_late" in get("/?health=late") and "z_broken" not in get("/?health=late")


def test_calendar_shows_gaps_failures_and_replays(control_url):
    days = times("2024-02-05", "2024-02-10")
    load("a", days, skip=[1])
    ControlDb().replay("a", start="2024-02-07", end="2024-02-08")
    ControlDb().replay("a", start="2024-02-02", end="2024-02-03")
    load("a", days)
    load("a", times("2024-02-05", "2024-02-12"), fail=[0])
    ControlDb().replay("a", start="2024-02-09", end="2024-02-10")
    page = get(job_path(control_url, "a"))
    assert cells(page) == [
        *("-", "replayed", "missing", "missing", "done", "skipped", "replayed", "done", "queued"),
        *("failed", "done", *"-" * 18),
    ]
    assert "no such customer" in page and "Done up to 2024-02-10 00:00:00" in words(page)


@only_sqlite
@pytest.mark.parametrize(
    ("day", "next_day", "windows", "empty"),
    [("2024-03-31", "2024-04-01", 23, [2]), ("2024-10-27", "2024-10-28", 25, [])],
)
def test_calendar_follows_the_sources_zone(control_url, day, next_day, windows, empty):
    load("a", times(day, next_day, "1h", timezone="Europe/Berlin"), fail=[windows - 1])
    page = get(job_path(control_url, "a"))
    assert cells(page) == ["-" if hour in empty else "done" for hour in range(23)] + ["failed"]
    assert f"{windows - 1} done 1 failed" in words(page)


@only_sqlite
def test_cell_of_several_windows_shows_and_opens_the_worst(control_url):
    load("a", times("2024-01-01 00:00", "2024-01-01 02:00", "15m"), fail=[6])
    [(failed,)] = sql(control_url, "SELECT id FROM etl_increments WHERE status = 'failed'")
    page = get(job_path(control_url, "a"))
    assert cells(page)[:3] == ["done", "failed", "-"]
    assert re.search(rf'class="cell failed[^>]*/increments/{failed}"', page)


@pytest.mark.parametrize(
    "plan",
    [
        times("2021-11-01", "2023-12-01", "1mo"),
        times("2024-01-01 00:00:00", "2024-01-01 00:03:00", "10s"),
        lambda job: job.offset_windows("s", start=0, end=120, size=10),
        lambda job: job.items("s", range(12)),
    ],
    ids=["months", "seconds", "offsets", "items"],
)
def test_paging_back_reaches_every_increment(control_url, monkeypatch, plan):
    monkeypatch.setattr(ledgers, "MAX_TILES", 5)
    monkeypatch.setattr(ledgers, "MAX_WINDOWS", 13)
    monkeypatch.setattr(charts, "SEARCH_DEPTH", 7)
    load("a", plan)
    client, path, counts = create_app().test_client(), job_path(control_url, "a"), []
    while path:
        page = get(path, client=client)
        assert set(cells(page)) <= {"done", "-"}
        counts.append(int(re.search(r"(\d+) done", words(page.split('class="legend"')[1]))[1]))
        path = older(page)
    assert len(counts) > 1
    assert sum(counts) == sql(control_url, "SELECT count(*) FROM etl_increment")[0][0]


def test_tiles_show_a_hole_between_offsets(control_url):
    def offsets(job):
        return job.offset_windows("s", start=100, end=130, size=10)

    load("a", offsets)
    ControlDb().replay("a", start=50, end=60)
    ControlDb().retract("a", start=110, end=120)
    load("a", offsets)
    page = get(job_path(control_url, "a"))
    assert cells(page) == ["replayed", "missing", "done", "retracted", "done"]
    assert "No increment covers 60 to 100" in page


def test_trend_pages_back_and_samples_all_time(control_url, monkeypatch):
    monkeypatch.setattr(pages, "RUNS", 4)
    for rows in range(10):
        with job_instance("a") as job:
            job.count(output=rows)

    def outputs(arguments):
        return [run["count_output"] for run in trend(get(path + arguments))["runs"]]

    path = job_path(control_url, "a")
    assert outputs("") == [6, 7, 8, 9]
    assert outputs(re.search(r"\?runs_before=\d+", get(path))[0]) == [2, 3, 4, 5]
    assert outputs("?span=all") == [0, 3, 6, 9]
    then = datetime(2020, 1, 1, tzinfo=timezone.utc)
    old = sa.update(tables.instance).where(tables.instance.c.count_output < 3)
    sql(control_url, old.values(started_at=then, ended_at=then + timedelta(seconds=8)))
    ControlDb().purge("30d")
    [day] = trend(get(f"{path}?span=all"))["purged"]
    assert day == {"at": "2020-01-01 12:00", "seconds": pytest.approx(8), "count_output": 1}


def test_instance_shows_steps_counters_skipped_items_and_traceback(control_url):
    with suppress(ZeroDivisionError), job_instance("a", params={"password": "hunter22"}) as job:
        job.step("extract", lambda step: step.count(output=1234, pages=7))
        job.chunked(
            "clean",
            read=lambda _: ["1", "eleven"],
            process=int,
            write=lambda *_: None,
            skip=ValueError,
        )
        job.count(output=1 // 0)
    page = get(f"/instances/{job.id}")
    assert re.findall(r'class="name depth(\d)">(\w+)', page) == [
        ("0", "a"),
        ("1", "extract"),
        ("1", "clean"),
    ]
    bars = [tuple(map(float, bar)) for bar in re.findall(r'x="(.*)%" width="(.*)%"', page)]
    assert bars[0] == (0, 100) and 0 < bars[1][0] < bars[2][0] < 100
    for text in ("Output 1,23", "pages 7", "eleven", "invalid literal", "job.count(output=1 // 0)"):
        assert text in words(page)
    assert "Parameter password" in page and "hunter22" not in page
    assert "extract" in get(job_path(control_url, "a/extract"))


def test_failed_run_keeps_its_increment_after_a_retry(control_url):
    first = load("a", lambda job: job.items("s", ["k"]), fail=[0])
    load("a", lambda job: job.items("s", ["k"]))
    assert re.search(r'title="k: increment \d+, failed"', get(f"/instances/{first}"))


def test_lineage_leads_up_and_down_from_the_id_in_a_row(control_url):
    load("staging", times("2024-01-01", "2024-01-02"))
    load("core", lambda job: job.upstream("staging"))
    run = load("summary", lambda job: job.upstream("core"))
    ControlDb().replay("staging", start="2024-01-01", end="2024-01-02", reason="VAT fix")
    load("staging", times("2024-01-01", "2024-01-02"))
    staging, core, _ = sorted(id for (id,) in sql(control_url, "SELECT id FROM etl_increment"))
    page = get(f"/?q=+%23{core}+")
    assert re.findall(r"<b>(\w+)</b>", page) == ["staging", "core", "summary"]
    assert "2024-01-01 to 2024-01-02" in page and "has been replayed since" in page
    assert "Replay requested" in get(f"/increments/{staging}")
    assert f"<title>Instance {run} " in get(f"/increments/{run}")


def test_death_is_shown_and_nothing_is_written(control_url, script):
    process = script.spawn(HOLDS)
    run, item = process.wait_for().split()
    paths = ["/", job_path(control_url, "held"), f"/instances/{run}", f"/increments/{item}"]

    client = create_app().test_client()

    def states():
        before = everything(control_url)
        found = [get(path, client=client) for path in paths]
        assert everything(control_url) == before
        attention = "needs attention" in found[0]
        return attention, [re.search(r'class="pill (\w+)', page)[1] for page in found]

    def set_lease(days):
        until = datetime.now(timezone.utc) + timedelta(days=days)
        sql(control_url, sa.update(tables.instance).values(lease_expires_at=until))

    process.signal(signal.SIGSTOP)
    set_lease(-1)
    assert states() == (False, ["running"] * 4)  # paused, not dead
    process.kill()
    for days in (1, -1):
        set_lease(days)
        assert states() == (True, ["dead", "dead", "dead", "failed"])


@pytest.mark.servers("postgresql", "mariadb")
def test_a_role_that_may_only_select_is_enough(server, control_url):
    run = load("a", times("2024-01-01", "2024-01-03"))
    client = create_app(server.new_role(control_url, "SELECT")).test_client()
    for path in ("/", job_path(control_url, "a"), f"/instances/{run}", f"/increments/{run + 1}"):
        get(path, client=client)


def test_database_is_neither_created_nor_migrated(control_url):
    with pytest.raises(EtlManageError, match="holds no control database"):
        create_app()
    if control_url.startswith("sqlite"):
        assert not os.path.exists(sa.make_url(control_url).database)
    sql(control_url, "CREATE TABLE etl_version (version_num VARCHAR(32))")
    sql(control_url, "INSERT INTO etl_version VALUES ('0000')")
    with pytest.raises(EtlManageError, match="etlmanage db upgrade"):
        create_app()
    assert sql(control_url, "SELECT * FROM etl_version") == [("0000",)]


@pytest.mark.servers("postgresql")
def test_outage_is_a_clear_page_without_the_password(server, control_url):
    load("a", lambda job: [])
    password = sa.make_url(control_url).password or "hunter22"
    client = create_app(sa.make_url(control_url).set(password=password)).test_client()
    server.stop()
    page = get("/", 503, client)
    assert "Check that the server is up" in page and password not in page
    server.start()
    assert "No job has a problem" in get("/", client=client)


def test_bad_addresses_get_clear_pages(control_url):
    load("a", times("2024-01-01", "2024-01-02", timezone="Pacific/Auckland"))
    client, job, huge = create_app().test_client(), job_path(control_url, "a"), 2**63 - 1
    for path, status, text in [
        (f"/jobs/{huge}", 404, "There is no job"),
        (f"/instances/{huge}", 404, "There is no instance"),
        (f"/increments/{huge}", 404, "No increment or instance"),
        (f"/increments/{huge + 1}", 404, "There is no page"),
        (f"/?q={huge + 1}", 200, "No job, increment or instance matches"),
        ("/?q=%00", 200, "No job, increment or instance matches"),
        (f"{job}?runs_before=soon", 400, "must be a whole number"),
        (f"{job}?source=1&before={huge}", 200, "No increments on this page"),
        (f"{job}?source=1&before=-{huge}", 200, "No increments on this page"),
    ]:
        assert text in get(path, status, client)
    assert "only reads" in client.post("/").text


@only_sqlite
def test_only_its_own_names_are_answered(control_url):
    load("secret_job", lambda job: [])
    client = create_app(allow_hosts=["ETL.example:8443"]).test_client()
    for host in ("localhost:1", "LOCALHOST.", "127.0.0.1:8765", "[::1]:8765", "etl.example"):
        assert "secret_job" in client.get("/", headers={"Host": host}).text
    for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example:80", ""):
        response = client.get("/", headers={"Host": host})
        assert response.status_code == 400 and "secret_job" not in response.text
        assert "--allow-host" in response.text
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]


@only_sqlite
def test_command_names_what_keeps_it_from_starting(control_url, script):
    assert "holds no control database" in cli("dashboard", "--port", 0).stderr
    load("a", lambda job: [])
    assert "--host is empty" in cli("dashboard", "--host", "", "--port", 0).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cli("dashboard", "--port", taken.getsockname()[1])
    assert result.exit_code == 1 and "Choose another with --port" in result.stderr
    without = """
        import sys
        sys.modules["waitress"] = None
        from etlmanage.cli import main
        main(["dashboard", "--port", "0"])
    """
    assert "pip install '.[dashboard]'" in script.run(without, check=False).stderr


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
