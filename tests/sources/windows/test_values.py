"""Values that no window can hold, and columns that no window can track."""

import re
import uuid

import pytest
import sqlalchemy as sa

from etlmanage import SourceError, job_instance
from tests.support import sql
from tests.support.shop import NOW

pytest_plugins = ["tests.support.shop_fixtures"]
pytestmark = pytest.mark.each_server

GOOD = {1: "2023-01-01 10:00:00", 2: "2024-06-01 10:00:00", 3: "2099-01-01 10:00:00"}
ODD = {
    "mariadb": [
        ("DATETIME NOT NULL", "'0000-00-00'"),
        ("DATETIME", "'2024-00-10'"),
        ("DATETIME(6)", "'2024-03-00'"),
        ("DATE NOT NULL", "'2024-02-30'"),
        ("DATE", "'2023-04-31'"),
    ],
    "postgresql": [("timestamptz", "'infinity'"), ("timestamp", "'-infinity'")],
    "sqlite": [
        ("DATETIME", "''"),
        ("DATETIME", "'2024-1-5'"),
        ("TEXT", "'2024-01-2 10:00:00'"),
        ("TEXT", "'2023-02-29'"),
        ("TEXT", "'2024-01-05 9:30'"),
        ("TEXT", "'2024-01-05 25:00:00'"),
        ("TEXT", "'2024-01-05 10:00:00 PM'"),
        ("DATETIME", "1706659200"),
        ("DATETIME", "x'00ff'"),
    ],
}


def insert(shop, id, literal):
    with shop.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        if shop.kind == "mariadb":
            connection.exec_driver_sql("SET sql_mode = 'ALLOW_INVALID_DATES'")
        connection.exec_driver_sql(f"INSERT INTO events (id, at) VALUES ({id}, {literal})")


def test_a_time_that_no_window_holds_is_an_error_and_the_advised_expression_works(shop):
    for n, (type, odd) in enumerate(ODD[shop.kind]):
        shop.create(type, GOOD)
        insert(shop, 4, odd)
        with pytest.raises(SourceError, match="no window would ever hold") as error:
            shop.load(name=f"plain {n}")
        assert odd.strip("'") in str(error.value)

        sql(shop.url, f"ALTER TABLE events ADD made {type.removesuffix(' NOT NULL')}")
        sql(shop.url, "UPDATE events SET made = '2024-01-02'")
        c = sa.table("events", sa.column("at"), sa.column("made")).c
        advice = re.search(r"sa\.func\.coalesce\(.*?created_at\)", str(error.value))[0]
        column = eval(advice, {"sa": sa, "updated_at": c.at, "created_at": c.made})
        assert shop.load(name=f"mended {n}", column=column, bare=True) == [2, 4]
        sql(shop.url, "DROP TABLE events")


def test_a_row_that_is_corrected_as_advised_is_loaded(shop):
    shop.create("naive", {1: "2024-01-01 10:00:00.000"})
    assert shop.load() == [1]
    insert(shop, 2, ODD[shop.kind][1][1])
    with pytest.raises(SourceError, match="the value that a new row would get"):
        shop.load()
    sql(shop.url, sa.text(f"UPDATE events SET at = {NOW[shop.kind]} WHERE id = 2"))
    assert shop.load_until_found() == [2]


@pytest.mark.servers("mariadb")
@pytest.mark.parametrize("type", ["TIMESTAMP NULL", "DATE NOT NULL"])
def test_coalesce_does_not_hide_a_zero_date(shop, type):
    shop.create(type, {1: "2024-01-01"})
    insert(shop, 2, "0")
    at = sa.table("events", sa.column("at")).c.at
    for column in (at, sa.func.coalesce(at, at)):
        with pytest.raises(SourceError, match=r"is '0000-00-00.*nullif"):
            shop.load(column=column)


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize("odd", ["2024-1-5", "2023-06-01 9:30"])
def test_without_an_index_each_row_is_checked(shop, odd):
    shop.create("TEXT", GOOD)
    assert shop.load() == [2]
    sql(shop.url, "DROP INDEX events_at")
    shop.add({4: odd})
    with pytest.raises(SourceError, match=odd):
        shop.load()


@pytest.mark.servers("sqlite", "postgresql")
def test_a_number_that_no_window_holds_is_an_error(shop):
    odd = {"sqlite": ["''", "'n/a'", "x'00'", "9e999"], "postgresql": ["'NaN'", "'-Infinity'"]}
    shop.create("NUMERIC", {1: 1706659200})
    for literal in odd[shop.kind]:
        insert(shop, 2, literal)
        for options in ({"by": "id", "column": "events.at"}, {"unit": "s"}):
            with pytest.raises(SourceError, match=f"is {literal} in at least one row"):
                shop.load(**options)
        sql(shop.url, "DELETE FROM events WHERE id = 2")


@pytest.mark.servers("duckdb")
def test_infinity_is_an_error_on_any_other_server(shop, target_url):
    sql(target_url, "CREATE TABLE events AS SELECT 1 AS id, TIMESTAMP 'infinity' AS \"at\"")
    with pytest.raises(SourceError, match="is 'infinity'"):
        shop.load(db=target_url)


def test_rows_before_the_start_or_in_the_future_are_no_error(shop):
    times = ["0001-01-01 00:00:00", "2024-02-29 23:59:59.999999", "9999-12-31 23:59:59"]
    if shop.kind == "postgresql":
        times += ["0044-03-15 BC", "20000-01-01"]
    shop.create("naive", dict(enumerate(times)))
    assert shop.load() == [1]


def test_a_key_that_is_no_time_and_no_number_is_told_what_works(shop):
    keys = [str(uuid.UUID(int=2**127 + n * 2**100)) for n in range(3)]
    shop.create("VARCHAR(36)" if shop.kind == "sqlite" else "UUID", dict(enumerate(keys[:2])))
    for by in ("time", "id"):
        with pytest.raises(SourceError, match=r"job\.items\(") as error:
            shop.load(by, column="events.at")
        assert "_windows" not in str(error.value)

    def load():
        found = []
        with job_instance("load") as job:
            for item in job.items(
                "events", [at for (at,) in sql(shop.db, "SELECT at FROM events")]
            ):
                with item:
                    found.append(str(item.key))
        return sorted(found)

    assert load() == keys[:2]
    shop.add({2: keys[2]})
    assert load() == keys[2:]
