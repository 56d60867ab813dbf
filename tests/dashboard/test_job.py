"""A job's page: its charts, calendars and tiles."""

import re
from datetime import datetime, timedelta, timezone

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, job_instance
from etlmanage.dashboard import create_app, ledgers, pages
from etlmanage.ledger import charts, tables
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
from tests.support import sql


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
        path = link(page, "Older")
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
