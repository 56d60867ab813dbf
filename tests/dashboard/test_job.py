"""A job's page: its charts, calendars and tiles."""

import re

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, job_instance
from etlmanage.dashboard import create_app, limits, queries
from etlmanage.dashboard.drawing import ledgers
from etlmanage.dashboard.drawing import trend as trends
from etlmanage.ledger import ids
from etlmanage.ledger.schema import tables
from tests.dashboard.visits import (
    cells,
    get,
    job_path,
    link,
    load,
    only_sqlite,
    times,
    trend,
    words,
)
from tests.support import engine, sql
from tests.support.history import backdate, fail, succeed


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
    assert "no such customer" in page and "Done up to 2024-02-10 UTC" in words(page)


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
def test_paging_reaches_every_increment_and_leads_back(control_url, monkeypatch, plan):
    monkeypatch.setattr(ledgers, "MAX_TILES", 5)
    monkeypatch.setattr(ledgers, "MAX_WINDOWS", 13)
    monkeypatch.setattr(queries, "SEARCH_DEPTH", 7)
    load("a", plan)
    client, path, counts = create_app().test_client(), job_path(control_url, "a"), []
    seen = []
    while path:
        page = get(path, client=client)
        seen.append(re.findall(r"/increments/\d+", page))
        assert set(cells(page)) <= {"done", "-"}
        counts.append(int(re.search(r"(\d+) done", words(page.split('class="legend"')[1]))[1]))
        path = link(page, "Older")
    assert len(counts) > 1
    for expected in seen[-2::-1]:
        page = get(link(page, "Newer"), client=client)
        assert re.findall(r"/increments/\d+", page) == expected
    assert not link(page, "Newer")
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


@pytest.mark.parametrize("at", ["00:05", "03:00", "12:00"])
def test_daily_job_opens_on_days_whenever_it_runs(etl, at):
    for day in range(2, 11):
        etl.set_time(f"2024-03-{day:02} {at}")
        load("a", times("2024-03-01", None, lag=0), fail=[0] * (day == 10))
    page = get("/jobs/1")
    assert "One cell per day" in words(page)
    assert cells(page)[:11] == [*["done"] * 8, "failed", "done", "-"]


@only_sqlite
def test_one_long_catch_up_does_not_set_the_scale(control_url):
    for hour in range(1, 4):
        load("a", times("2024-01-01", f"2024-03-01 0{hour}:00", None))
    assert "One cell per hour" in words(get("/jobs/1"))


@only_sqlite
def test_failure_is_in_view_however_old_and_however_much_is_queued(control_url, monkeypatch):
    monkeypatch.setattr(limits, "SHORT_LIST", 2)
    load("a", times("2021-01-01", "2023-01-01", "1mo"))
    ControlDb().replay("a", start="2021-01-01", end="2021-06-01")
    last = sa.select(sa.func.max(tables.increment.c.id)).where(
        tables.increment.c.status == "queued"
    )
    sql(
        control_url,
        sa.update(tables.increment)
        .where(tables.increment.c.id == last.scalar_subquery())
        .values(status="failed"),
    )
    page = get("/jobs/1")
    assert "failed" not in cells(page) and "1 failed on other pages" in page
    assert re.findall(r'class="pill (\w+)', page.split('id="open"')[1])[:2] == ["failed", "queued"]


def test_window_is_in_its_sources_zone_on_every_page(control_url):
    run = load("a", times("2024-03-01", "2024-03-03", timezone="Asia/Tokyo"), fail=[1])
    load("b", lambda job: job.upstream("a"))
    first, _, consumer = (
        id for (id,) in sql(control_url, "SELECT id FROM etl_increment ORDER BY id")
    )
    job = get(job_path(control_url, "a"))
    others = [f"/instances/{run}", f"/increments/{first}", f"/increments/{consumer}"]
    for page in (job, *map(get, others)):
        assert "2024-03-01 to 2024-03-02 Asia/Tokyo" in page and "02-29" not in page
    assert "Done up to 2024-03-02 Asia/Tokyo" in job
    assert "2024-03-02 to 2024-03-03 Asia/Tokyo" in job.split('id="open"')[1]
    assert "2024-03-01 00:00:00+09:00 (Asia/Tokyo)" in words(get(others[1]))


@only_sqlite
def test_minutes_and_a_repeated_hour_are_in_the_sources_zone_too(control_url):
    load("a", times("2024-03-01 00:00", "2024-03-01 00:02", "1m", timezone="Asia/Kolkata"))
    page = get("/jobs/1")
    assert cells(page)[:3] == ["done", "done", "-"]
    assert "01 Mar 00:00" in page and "Asia/Kolkata (UTC+05:30)" in page
    load("b", times("2024-10-27 01:00", "2024-10-27 04:00", "1h", timezone="Europe/Berlin"))
    assert "02:00+0200 to 2024-10-27 02:00+0100 Europe/Berlin" in get("/jobs/2")


def outputs(page):
    return [point["count_output"] for point in trend(page)["runs"]]


def test_charts_page_both_ways_and_the_median_stays(control_url, monkeypatch):
    monkeypatch.setattr(trends, "RUNS", 4)
    monkeypatch.setattr(limits, "MEDIAN_OF", 5)
    for rows in range(10):
        backdate(control_url, [succeed("a", {"output": rows})], days=20 - rows, seconds=10 + rows)
    seen = [get(job_path(control_url, "a"))]
    for button in ("Older", "Older", "Newer", "Newer", "All time"):
        seen.append(get(link(seen[-1], button)))
    latest, middle = [6, 7, 8, 9], [2, 3, 4, 5]
    assert list(map(outputs, seen)) == [latest, middle, [0, 1], middle, latest, list(range(10))]
    assert all("Median duration 17s of the last 5 successful runs" in words(page) for page in seen)


def test_all_time_has_every_run_and_every_failure(control_url, monkeypatch):
    def run(number):
        if number in (0, 2, 5, 8, 9):
            return fail("a")
        return succeed("a", {"output": number})

    runs = []
    for number in range(12):
        runs.append(run(number))
        if number == 6:  # as if another job had been busy
            with engine(control_url).begin() as connection:
                ids.raise_counter(connection, 10**6)
    days = [
        backdate(control_url, runs[:1], days=50),
        backdate(control_url, runs[1:4], days=40, seconds=8),
    ]
    ControlDb().purge("30d")

    def drawn():
        page = get(job_path(control_url, "a") + "?span=all")
        assert "12 runs, 5 unsuccessful, 4 purged." in words(page)
        points = trend(page)
        assert [(day["at"][:10], day["seconds"]) for day in points["purged"]] == [
            (f"{days[0]:%F}", None),
            (f"{days[1]:%F}", pytest.approx(8)),
        ]
        assert [mark["text"] for mark in points["marks"][-2:]] == ["1 unsuccessful"] * 2
        return outputs(page), [mark["href"] for mark in points["marks"][:-2]]

    failed = [f"/instances/{runs[number]}" for number in (5, 8, 9)]
    assert drawn() == ([4, 0, 6, 7, 0, 0, 10, 11], failed)
    monkeypatch.setattr(trends, "GROUPS", 2)
    monkeypatch.setattr(trends, "MOST_RUNS", 3)
    assert drawn() == ([17 / 4, 21 / 4], failed)
    monkeypatch.setattr(trends, "MOST_RUNS", 2)
    assert drawn() == ([17 / 4, 21 / 4], [failed[0], failed[2]])


@only_sqlite
def test_first_run_has_no_empty_charts_and_one_row_is_singular(control_url):
    with job_instance("a") as job:
        for item in job.items("s", ["k"]):
            with item:
                item.count(output=1)
        page = get("/jobs/1")
    assert 'class="chart"' not in page and f"Instance {job.id} is still running" in words(page)
    assert 'done, 1 row"' in page and "1 row " in words(get(f"/increments/{item.id}"))
    assert "1 run." in words(get("/jobs/1"))


@only_sqlite
@pytest.mark.parametrize(
    ("successes", "failures", "longest"),
    [
        ([10, 12, 11], [1200], 12),
        ([10, 12, 11, 1200], [], 12),
        ([10, 12, 11], [40], 40),
        ([10, 10, 600, 600], [], 600),
        ([60], [1, 1, 1, 1], 60),
        ([], [3, 4], 4),
    ],
)
def test_axis_fits_the_usual_runs(control_url, successes, failures, longest):
    for seconds in successes:
        backdate(control_url, [succeed("a")], days=2, seconds=seconds)
    for seconds in failures:
        backdate(control_url, [fail("a")], days=1, seconds=seconds)
    assert trend(get("/jobs/1"))["most_seconds"] == longest
