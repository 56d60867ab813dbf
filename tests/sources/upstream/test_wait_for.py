"""`upstream(wait_for=)`: revenue joins orders to exchange rates, which come late."""

import os

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, SourceError, job_instance
from tests.dashboard.visits import get, job_path
from tests.support import history, sql
from tests.support.history import ok
from tests.support.loads import consume, load_windows
from tests.support.rows import create_table, numbers


@pytest.fixture
def dwh(target):
    for name in ("orders", "fx", "core"):
        create_table(target, name)
    return target


def load(dwh, name, until, factor=1, size="1d"):
    """A row for each day of March before `until`. An order is its day; a rate 100 times that."""
    with job_instance(name, target=dwh, tables=[name]) as job:
        for window in job.time_windows(
            name, start="2024-03-01", end=f"2024-03-0{until}", size=size
        ):
            with window:
                days = range(window.start.day, window.end.day)
                window.write(
                    name, [{"n": day * 100 + factor if name == "fx" else day} for day in days]
                )


def revenue(dwh, of="orders", wait_for=("fx",)):
    joined = f"SELECT fx.n FROM {of} o JOIN fx ON fx.n BETWEEN o.n * 100 AND o.n * 100 + 99"
    with job_instance("revenue", target=dwh, tables=["loaded"]) as job:
        for taken in job.upstream(of, wait_for=wait_for):
            with taken:
                query = sa.text(f"{joined} WHERE o.increment_id = {taken.key}")
                taken.write("loaded", taken.connection.execute(query))
    return numbers(dwh)


def test_a_day_waits_for_its_rates_and_is_done_again_with_them(dwh):
    load(dwh, "orders", 4)
    consume(dwh, "core", "orders", "orders")  # the window may lie further up
    assert revenue(dwh, "core") == []
    [problem] = ControlDb().check()
    assert "waits for the job 'fx', which is retired or has never run" in problem.text
    load(dwh, "fx", 3)
    assert revenue(dwh, "core") == [101, 201]
    assert "Waits for fx to reach 2024-03-04 00:00 UTC." in ok("status")
    load(dwh, "fx", 4)
    ControlDb().replay("fx", start="2024-03-02", end="2024-03-03")
    load(dwh, "fx", 4, factor=2)
    assert revenue(dwh, "core") == [101, 202, 301]
    assert "Waits" not in ok("status")
    ControlDb().retract("fx", start="2024-03-01", end="2024-03-02")
    load(dwh, "fx", 4)
    assert revenue(dwh, "core") == [202, 301]
    generations = "SELECT generation FROM etl_increments WHERE job = 'revenue' ORDER BY id"
    assert sql(os.environ["ETLMANAGE_URL"], generations) == [(2,), (2,), (1,)]


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
def test_a_job_that_begins_to_wait_or_has_lost_its_ledger_catches_up(dwh, new_database):
    load(dwh, "orders", 3)
    load(dwh, "fx", 2)
    assert revenue(dwh, wait_for=[]) == [101]
    load(dwh, "fx", 3)
    assert revenue(dwh) == [101, 201]
    ControlDb().replay("fx", start="2024-03-01", end="2024-03-02")
    load(dwh, "fx", 3, factor=2)
    os.environ["ETLMANAGE_URL"] = new_database()
    for name in ("revenue", "fx", "orders"):
        ControlDb().reconcile(name, dwh)
    assert revenue(dwh) == [102, 201]


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
def test_both_sides_need_time_windows(dwh):
    load_windows(dwh, 10, name="core")
    load(dwh, "orders", 2)
    with pytest.raises(SourceError, match="stems from no time window"):
        revenue(dwh, "core", "orders")
    with pytest.raises(SourceError, match="core, which has no time windows"):
        revenue(dwh, "orders", "core")


@pytest.mark.servers("sqlite")
def test_the_dashboard_says_what_it_waits_for(dwh):
    load(dwh, "orders", 4)
    load(dwh, "fx", 2)
    revenue(dwh)
    for path in ("/", job_path(os.environ["ETLMANAGE_URL"], "revenue")):
        assert "It waits for fx to reach 2024-03-03 00:00 UTC." in get(path)


def test_the_lineage_has_the_windows_that_were_waited_for(control_url):
    def ids_of(name):
        return sorted(row["id"] for row in ControlDb().increments(name))

    def load_windows_of(name, size):
        with job_instance(name) as job:
            for window in job.time_windows("time", start="2024-03-01", end="2024-03-03", size=size):
                with window:
                    pass
        return ids_of(name)

    orders = load_windows_of("orders", "1d")
    rates = load_windows_of("rates", "12h")
    history.consume("revenue", "orders", wait_for="rates")
    history.consume("report", "revenue")
    second, report = ids_of("revenue")[1], ids_of("report")[1]
    traced = history.listed("trace", report)
    assert history.pick(traced, "increment_id", "awaited_jobs", "awaited_by") == [
        (report, None, None),
        (second, "rates", None),
        (orders[1], None, None),
        (rates[2], None, second),
        (rates[3], None, second),
    ]
    assert f"Increment {second} waited for increment {rates[2]} of rates" in ok("trace", report)
    consumers = f"SELECT increment_id FROM etl_waits WHERE awaited_id = {rates[3]}"
    assert sql(control_url, consumers) == [(second,)]
