"""Which cells of a calendar a window gets, and the marks for what is not simply done."""

import re
from datetime import datetime, timedelta, timezone
from itertools import pairwise

import pytest

from etlmanage import job_instance
from etlmanage.dashboard.drawing import calendar
from tests.dashboard.visits import cells, get, load, times, words

MARCH = datetime(2024, 3, 1, tzinfo=timezone.utc)


def legend(page):
    return words(page.split('class="legend"')[1].split("</p>")[0])


def laid_out(bounds, scale):
    """For each cell of the first line, the numbers of the windows between these bounds in it."""
    windows = [
        {"id": number, "time_start": start, "time_end": end, "count_output": 10}
        for number, (start, end) in enumerate(pairwise(bounds))
    ]
    (_, line), *_ = calendar.calendar(windows, scale, timezone.utc, MARCH, scale.after(MARCH, 1))
    assert sum(cell.rows for cell in line) == pytest.approx(10 * len(windows))
    return [[window["id"] for window in cell.held] for cell in line if cell.held], line


@pytest.mark.parametrize("scale", [calendar.DAYS, calendar.HOURS, calendar.MINUTES])
def test_window_of_a_cells_length_gets_one_cell_whenever_its_job_runs(scale):
    early_or_late = [0.01, -0.01, -0.02, 0.03, 0, -0.01, 0.02]
    for part in range(48):
        starts = [1 + number + part / 48 + off for number, off in enumerate(early_or_late)]
        held, line = laid_out([MARCH + start * scale.cell_length for start in starts], scale)
        assert held == [[number] for number in range(6)]
        first = next(place for place, cell in enumerate(line) if cell.held)
        assert all(cell.held for cell in line[first : first + 6])
        if part != 24:  # it is the cell that has most of the window
            assert first == (1 if part < 24 else 2)


def test_long_window_gets_as_many_cells_as_it_is_long_and_a_short_one_stays_in_its_own():
    hours = [3, 27, 99, 110, 111, 123]
    held, _ = laid_out([MARCH + timedelta(hours=hour) for hour in hours], calendar.DAYS)
    assert held == [[0], [1], [1], [1], [2, 3, 4]]


def test_daily_windows_without_a_size_each_open_from_their_own_day(etl):
    for day in range(2, 6):
        etl.set_time(f"2024-03-0{day} 03:00")
        load("a", times("2024-03-01 03:00", None, None, lag=0), fail=[0] * (day == 5))
    page = get("/jobs/1")
    assert cells(page)[:5] == ["done", "done", "done", "failed", "-"]
    opened = re.findall(r'class="cell [^>]*title="2024-03-(\d\d)[^>]*/increments/(\d+)', page)
    assert [day for day, _ in opened] == ["01", "02", "03", "04"]
    assert len({id for _, id in opened}) == 4


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"size": "1d", "whole": True}, [*["done"] * 3, *["due"] * 7, "-"]),
        ({"size": "1d"}, [*["done"] * 3, *["due"] * 7, "-"]),
        ({"size": None}, [*["done"] * 3, *["due"] * 7, "-"]),
        ({"size": "1d", "end": "2024-03-06"}, [*["done"] * 3, "due", "due", *"-" * 6]),
        ({"size": "1d", "end": "2024-03-04"}, [*["done"] * 3, *"-" * 8]),
        ({"size": "1w", "whole": True}, [*["done"] * 3, *["due"] * 7, "-"]),
    ],
)
def test_days_that_have_passed_are_marked_until_they_are_loaded(etl, options, expected):
    plan = times("2024-03-01", **{"end": None, "lag": "5m", **options})
    for day in (2, 3, 4):
        etl.set_time(f"2024-03-0{day} 03:00")
        load("a", plan)
    etl.advance("20h")
    assert "due" not in cells(get("/jobs/1"))
    etl.set_time("2024-03-11 04:00")
    page = get("/jobs/1")
    assert cells(page)[:11] == expected
    assert ("not loaded yet: 2024-03-04" in legend(page)) == ("due" in expected)
    load("a", plan)
    assert "due" not in cells(get("/jobs/1"))


def test_last_windows_stay_in_view_and_nothing_is_due_of_a_retired_job(etl):
    etl.set_time("2024-03-01 00:03")
    load("a", times("2024-03-01", None, "1m", lag=0, whole=True))
    etl.set_time("2026-01-01")
    page = get("/jobs/1")
    assert cells(page)[:4] == ["done", "done", "done", "due"]
    assert "not loaded yet: 2024-03-01 00:03 to 2026-01-01" in legend(page)
    etl.retire("a")
    assert "due" not in cells(get("/jobs/1"))


@pytest.mark.parametrize("kind", ["time", "offset"])
def test_increment_with_an_open_finding_is_marked_until_that_is_accepted(etl, kind):
    etl.sql("CREATE TABLE shop (id INTEGER PRIMARY KEY, at TIMESTAMP)")
    etl.sql("INSERT INTO shop VALUES (1, '2024-03-01 09:00:00'), (15, '2024-03-02 09:00:00')")
    etl.sql("INSERT INTO shop VALUES (29, '2024-03-03 09:00:00')")

    def run():
        with job_instance("a") as job:
            if kind == "time":
                days = {"start": "2024-03-01", "end": "2024-03-04", "size": "1d", "timezone": "UTC"}
                plan = job.time_windows("s", db=etl.target, column="shop.at", **days)
            else:
                plan = job.offset_windows("s", db=etl.target, column="shop.id", start=0, size=10)
            for window in plan:
                with window:
                    window.count(output=len(list(window.read())))

    run()
    etl.sql("INSERT INTO shop VALUES (12, '2024-03-02 10:00:00')")
    etl.verify("a")
    run()
    page = get("/jobs/1")
    assert cells(page)[:3] == ["done", "finding", "done"]
    assert "2 done 1 with late_rows" in legend(page) and ': late_rows, 1 row"' in page
    etl.accept("a", reason="It does not matter.")
    assert cells(get("/jobs/1"))[:3] == ["done"] * 3
