"""Time windows on a column of Unix time."""

import time

import pytest
import sqlalchemy as sa

from etlmanage import SourceError, UsageError, job_instance
from tests.support import sql
from tests.support.shop import IDS, utc

pytest_plugins = ["tests.support.shop_fixtures"]

MIDNIGHT = int(utc(2024, 1, 2).timestamp())
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
TWO_DAYS = {"size": "1d", "end": "2024-01-03", "timezone": None}


def test_each_unit_is_tracked_and_any_other_is_an_error(shop):
    shop.create("BIGINT")
    for unit, scale in PER_SECOND.items():
        sql(shop.url, "DELETE FROM events")
        shop.add({1: MIDNIGHT * scale - 1, 2: MIDNIGHT * scale})
        for wrong in PER_SECOND.keys() - {unit}:
            with pytest.raises(SourceError, match=f'Pass unit="{unit}"'):
                shop.load(name=unit, unit=wrong)
        assert shop.windows(name=unit, unit=unit, **TWO_DAYS) == [[1], [2]]
        assert shop.bounds[1] == (utc(2024, 1, 2), utc(2024, 1, 3))


def test_a_later_row_of_the_same_second_is_loaded_once(shop):
    shop.create("INTEGER", {1: int(time.time())})
    loaded = shop.load(unit="seconds")
    [(_, end)] = shop.bounds
    assert end.microsecond == 0
    shop.add({2: int(end.timestamp())})  # the second that was under way
    assert loaded + shop.load_until_found(unit="s") == [1, 2]


@pytest.mark.parametrize("type", ["DOUBLE PRECISION", "DECIMAL(16, 3)"])
def test_seconds_may_have_a_fraction(shop, type):
    shop.create(type, {1: MIDNIGHT - 0.25, 2: MIDNIGHT + 0.25})
    assert shop.windows(unit="s", **TWO_DAYS) == [[1], [2]]
    with pytest.raises(SourceError, match="need whole numbers"):
        shop.load("id", name="ids", column="events.at")


def test_a_number_needs_a_unit_and_a_time_takes_none(shop):
    shop.create("naive", {MIDNIGHT: "2024-01-01 10:00:00"})
    with pytest.raises(SourceError, match="pass unit="):
        shop.load(column="events.id")
    with pytest.raises(SourceError, match="Leave out unit="):
        shop.load(unit="s")
    assert shop.load(column="events.id", unit="s") == [MIDNIGHT]


def test_the_unit_cannot_change(shop):
    shop.create("BIGINT")
    assert shop.load(unit="milliseconds") == shop.load(unit=" MS") == []
    with pytest.raises(SourceError, match=r"tracked by events\.at in Unix milliseconds"):
        shop.load(unit="s")


def test_a_writer_that_changes_its_unit_is_noticed(shop):
    shop.create("BIGINT", {1: MIDNIGHT * 1000})
    assert shop.load(unit="ms") == [1]
    for other in (MIDNIGHT, MIDNIGHT * 10**6):
        shop.add({2: other})
        with pytest.raises(SourceError, match=f"is {other} in at least one row"):
            shop.load(unit="ms")
        sql(shop.url, "DELETE FROM events WHERE id = 2")


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize("values", [(1, 2), (20240101, 20240102), (20240101100000, 20240102100000)])
def test_numbers_that_are_unix_time_in_no_unit_are_an_error(shop, values):
    shop.create("BIGINT", dict(enumerate(values)))
    with pytest.raises(SourceError, match="is no Unix time"):
        shop.load(unit="s")


def test_placeholders_and_rows_before_the_start_are_no_wrong_unit(shop):
    shop.create("BIGINT", {1: 0})
    assert shop.load(unit="s", end="2024-01-02") == []
    shop.add({2: -1, 3: 253_402_300_799, 4: 2**63 - 1, 5: 10**12, 6: MIDNIGHT})
    assert shop.load(unit="s") == [6]


@pytest.mark.servers("sqlite")
def test_an_empty_table_works_whatever_type_it_declares(shop):
    shop.create("INTEGER")
    as_text = sa.func.datetime(sa.table("events", sa.column("at")).c.at, "unixepoch")
    assert shop.load(column=as_text, bare=True) == []
    shop.add({1: MIDNIGHT})
    assert shop.load(column=as_text, bare=True) == [1]

    sql(shop.url, "DROP TABLE events")
    shop.create("DATETIME")
    assert shop.load(name="numbers", unit="s") == []
    shop.add({1: MIDNIGHT})
    assert shop.load(name="numbers", unit="s") == [1]


def test_where_compares_another_column_by_its_declared_type(shop):
    shop.create("naive", {MIDNIGHT - 1: "2024-01-02 10:00:00"})
    found = []
    with job_instance("load") as job:
        for window in shop.plan(job, db=None, column="id", unit="s", **TWO_DAYS):
            with window:
                columns = (None, "events.id", sa.column("at", sa.DateTime))
                found.append([len(sql(shop.url, IDS.where(window.where(c)))) for c in columns])
    assert found == [[1, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize("unit", ["m", "days", "", 1000])
def test_an_unknown_unit_is_refused(ledger, unit):
    with job_instance("load") as job, pytest.raises(UsageError, match='"s", "ms", "us" or "ns"'):
        job.time_windows("t", start="2024-01-01", lag=0, unit=unit)
