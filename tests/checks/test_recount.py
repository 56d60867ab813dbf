"""Rows that appear behind the mark are loaded, or reported."""

import logging
import os
import sys
from datetime import datetime, timezone

import pytest

from etlmanage import ControlDb, ReplayRefused, job_instance
from etlmanage.sources.windows import recount
from tests.support import cli, sql
from tests.support.history import ok
from tests.support.loads import Boom, consume
from tests.support.loads import ledger as increments
from tests.support.orders import by_hand, create_copy, kinds
from tests.support.rows import create_table

pytest_plugins = ["tests.support.orders", "tests.support.shop_fixtures"]
on_sources = pytest.mark.servers("sqlite", "postgresql", "mariadb")


def test_a_late_row_and_an_equal_integer_are_loaded_once_and_consumers_follow(orders):
    create_table(orders.target, "core")
    orders.load()
    consume(orders.target, "core", "orders", "copy")
    orders.add(5, 21, first_id=100)
    assert orders.load() == [0, 20]
    assert orders.load() == []
    consume(orders.target, "core", "orders", "copy")
    assert orders.copied() == orders.copied("core") == [1, 5, 11, 21, 21]
    first = increments("orders")[0]
    assert (first["source_rows"], first["target_rows"], kinds()) == (2, 2, [])
    assert "1 more row in" in first["reason"]


@on_sources
@pytest.mark.parametrize("kind", ["time", "seconds", "DATE", "unix"])
def test_each_kind_of_time_is_counted_as_it_is_read(shop, kind):
    def at(day):
        return (
            int(datetime(2024, 1, day, tzinfo=timezone.utc).timestamp())
            if kind == "unix"
            else f"2024-01-0{day}"
        )

    shop.create("BIGINT" if kind == "unix" else kind, {1: at(1), 2: at(2), 3: at(2)})
    how = {"size": "1d", "end": "2024-01-04", "unit": "s" if kind == "unix" else None}
    shop.windows(**how)
    shop.add({4: at(3)})
    shop.windows(**how)
    counts = [(one["source_rows"], one["source_rows_now"]) for one in increments("load")]
    assert (counts, kinds()) == ([(1, 1), (2, 2), (0, 1)], ["late_rows"])


@on_sources
def test_the_whole_history_comes_round(orders, monkeypatch):
    monkeypatch.setattr(recount, "WINDOWS_PER_PORTION", 2)
    orders.add(*range(31, 80, 10))
    orders.load()
    seen = []
    orders.add(45, first_id=100)
    for _ in range(4):
        seen.append((orders.load(), ControlDb().status()[0]["recount_percent"]))
    assert seen == [([], 66), ([40], 100), ([], 33), ([], 66)]
    assert "66%" in ok("status")


@on_sources
def test_the_count_is_of_the_table_whatever_the_script_filters_and_outlasts_a_checkpoint(orders):
    def load(window, fail):
        for chunk in window.chunks(range(2), 1):
            window.write("copy", [{"id": 0, "n": window.start + chunk[0]}])
            if fail and chunk == [1]:
                raise Boom

    with pytest.raises(Boom):
        orders.load(body=lambda window: load(window, True))
    orders.add(2, first_id=100)
    orders.load(body=lambda window: load(window, False))
    assert [one["source_rows"] for one in increments("orders")] == [1, 1, 1]
    assert (orders.load(body=lambda window: load(window, False)), kinds()) == ([], ["late_rows"])


def test_an_update_is_no_late_row_and_hides_none(orders):
    sql(orders.target, "DROP TABLE copy")
    create_copy(orders.target, key="PRIMARY KEY")
    keys = {"keys": {"copy": "id"}}
    orders.load(**keys)
    sql(orders.source, "UPDATE orders SET n = 25 WHERE id = 1")
    assert orders.load(**keys) == [22]
    sql(orders.source, "UPDATE orders SET n = 26 WHERE id = 11")
    ControlDb().replay("orders", start=10, end=20)  # it keeps the row that has moved on
    assert orders.load(**keys) == [10, 26]
    assert orders.load(**keys) == []
    orders.add(2, first_id=100)
    assert orders.load(**keys) == [0]
    assert (orders.copied(), kinds()) == ([2, 21, 25, 26], [])


@on_sources
def test_a_row_that_may_have_moved_is_reported_and_retention_is_not_in_the_way(orders):
    orders.add(0)
    orders.load()
    sql(orders.source, "UPDATE orders SET n = 20 WHERE id = 11")
    assert (orders.load(), orders.load()) == ([20], [])
    [problem] = ControlDb().check()
    assert problem.kind == "late_rows" and "have moved" in problem.text
    assert orders.copied() == [0, 1, 11, 21]
    ok("replay", "orders", "--from", 10, "--to", 30, "--allow-shrink")
    orders.load()
    assert (orders.copied(), kinds()) == ([0, 1, 20, 21], [])
    sql(orders.source, "DELETE FROM orders WHERE n < 10")
    orders.add(21, first_id=100)
    assert (orders.load(), kinds()) == ([20], [])
    assert orders.copied() == [0, 1, 20, 21, 21]


def history(orders):
    with job_instance("history", target=orders.target) as job:
        for taken in job.upstream("orders", follow_replays=False):
            with taken:
                pass


@on_sources
@pytest.mark.parametrize(
    ("prepare", "options", "why"),
    [
        (None, {"body": by_hand}, "not known to be a plain copy"),
        (history, {}, "history does not follow"),
        (None, {"transient": ["copy"]}, "others delete"),
        (None, {"tables": [], "body": by_hand, "plan": {"replay_late": "1d"}}, "no way to take"),
    ],
)
def test_what_is_not_replayed_is_reported_until_it_is_accepted(orders, prepare, options, why):
    orders.load(**options)
    prepare and prepare(orders)
    orders.add(2, first_id=100)
    assert orders.load(**options) == []
    result = cli("check")
    assert result.exit_code == 1 and why in result.stdout and "1 more row in" in result.stdout
    assert "Accepted late_rows" in ok("accept", "orders", "--reason", "a test order")
    assert (orders.load(**options), kinds()) == ([], [])
    orders.add(3, first_id=101)
    assert (orders.load(**options), kinds()) == ([], ["late_rows"])
    sql(orders.source, "DELETE FROM orders WHERE id >= 100")
    assert (orders.load(**options), kinds()) == ([], [])


@on_sources
def test_there_is_one_try_for_each_count(orders):
    def failing(window):
        raise Boom

    orders.load()
    orders.add(2, first_id=100)
    assert orders.load(body=lambda window: None) == [0]  # rolled back, and the run goes on
    assert (orders.load(), kinds()) == ([], ["late_rows"])
    orders.add(3, first_id=101)
    with pytest.raises(Boom):
        orders.load(body=failing)
    assert (orders.load(), kinds(), orders.copied()) == ([], ["late_rows"], [1, 11, 21])


@on_sources
def test_a_missing_count_is_filled_in_and_causes_no_replay(orders):
    orders.load(plan={"recount": False})
    assert [one["source_rows"] for one in increments("orders")] == [None] * 3
    orders.add(2, first_id=100)
    assert orders.load() == []
    assert [one["source_rows"] for one in increments("orders")] == [2, 1, 1]
    orders.add(3, first_id=101)
    assert orders.load() == [0]


@pytest.mark.each_server
@on_sources
def test_a_view_and_a_column_without_an_index_are_counted_and_the_index_is_named_once(
    orders, server, caplog
):
    sql(orders.source, "DROP INDEX by_n" + " ON orders" * (server.name == "mariadb"))
    sql(orders.source, "CREATE VIEW seen AS SELECT * FROM orders")
    create_copy(orders.target, "bare", is_indexed=False)
    viewed = {
        "plan": {"column": "seen.n", "replay_late": "1d"},
        "tables": ["bare"],
        "body": lambda w: by_hand(w, "bare"),
    }
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            orders.load(), orders.load("viewed", **viewed)
    assert [one.partition("Run: ")[2] for one in caplog.messages] == [
        "CREATE INDEX orders_n ON orders (n)",
        "CREATE INDEX bare_increment_id ON bare (increment_id)",
    ]
    orders.add(12, first_id=100)
    assert orders.load() == orders.load("viewed", **viewed) == [10]


@on_sources
def test_cleanup_is_not_called_for_a_window_that_has_expired(orders):
    cleaned = []
    lake = {"tables": [], "cleanup": lambda window: cleaned.append(window.start), "body": str}
    orders.load(**lake)
    sql(orders.source, "DELETE FROM orders WHERE n = 1")
    ControlDb().replay("orders", start=0, end=10)
    with pytest.raises(ReplayRefused, match="has lost 1 row since"):
        orders.load(**lake)
    assert (orders.load(**lake), cleaned) == ([], [])
    ControlDb().replay("orders", start=0, end=10, allow_shrink=True)
    assert orders.load(**lake) == cleaned == [0]


@on_sources
def test_the_counts_come_back_with_the_receipts(orders, new_database):
    orders.load()
    orders.add(2, first_id=100)
    os.environ["ETLMANAGE_URL"] = new_database()
    ControlDb().reconcile("orders", orders.target)
    assert orders.load() == [0]


@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb")
def test_verify_gives_the_evidence_and_finds_a_changed_target(orders, script):
    loader = script.write(
        "from tests.support.orders import Orders\n"
        f"Orders({orders.source!r}, {orders.target!r}).load()"
    )
    orders.load()
    sql(orders.target, "DELETE FROM copy WHERE n = 11")
    sql(orders.source, "DELETE FROM orders WHERE n = 1")
    result = cli(
        "verify",
        "orders",
        "--",
        "python",
        loader,
        env={"PYTHONPATH": os.getcwd(), "PATH": os.path.dirname(sys.executable)},
    )
    assert result.exit_code == 1, result.output
    assert "The source had 3 rows when they were loaded, and has 2." in result.stdout
    assert "has 0 rows in copy, and left 1" in result.stdout
    names = ("source_rows", "source_rows_now", "target_rows", "target_rows_now")
    assert [
        [one[name] for name in names] for one in increments("orders") if one["verified_at"]
    ] == [
        [1, 0, 1, 1],
        [1, 1, 1, 0],
        [1, 1, 1, 1],
    ]
    assert kinds() == ["target_changed"]
    ok("replay", "orders", "--from", 10, "--to", 20)
    since = ControlDb().verify("orders", start=10, end=20)
    orders.load()
    found = ControlDb().verified("orders", since)
    assert (len(found.increments), found.findings, found.waiting) == (1, [], [])


def test_verify_knows_of_updates_deletions_staging_and_rows_written_by_hand(orders):
    create_copy(orders.target, "latest", key="PRIMARY KEY")
    create_copy(orders.target, "bare", is_indexed=False)

    def run():
        declared = {"keys": {"latest": "id"}, "tables": ["copy", "bare"], "transient": ["copy"]}
        with job_instance("orders", target=orders.target, **declared) as job:
            for window in job.offset_windows(
                "orders", db=orders.source, column="orders.n", start=0, size=10
            ):
                with window:
                    window.write("latest", window.read())
                    by_hand(window), by_hand(window, "bare")
            job.delete_missing("latest", sql(orders.source, "SELECT id FROM orders"))

    run()
    sql(orders.source, "UPDATE orders SET n = 25 WHERE id = 1")
    sql(orders.source, "DELETE FROM orders WHERE id = 11")
    sql(orders.target, "DELETE FROM copy")
    run()
    for expected in ([], ["target_changed"]):
        ControlDb().verify("orders")
        run()
        assert kinds() == expected
        sql(orders.target, "DELETE FROM bare WHERE n = 21")


@pytest.mark.servers("sqlite")
def test_a_late_row_with_an_offset_counts_in_the_window_of_its_instant(target, new_database):
    """Its text sorts into the day after."""

    def load():
        with job_instance("load", target=target, tables=["loaded"]) as job:
            days = {"start": "2024-03-01", "end": "2024-03-04", "size": "1d", "timezone": "UTC"}
            days["replay_late"] = "1d"
            for window in job.time_windows("days", db=source, column="orders.at", **days):
                with window:
                    window.write("loaded", [{"n": row.n} for row in window.read()])

    sql(source := new_database(), "CREATE TABLE orders (n INTEGER, at DATETIME)")
    sql(source, "CREATE INDEX by_time ON orders (at)")
    sql(source, "INSERT INTO orders VALUES (1, '2024-03-01 12:00:00'), (3, '2024-03-03 12:00:00')")
    load()
    sql(source, "INSERT INTO orders VALUES (2, '2024-03-02 01:00:00+05:00')")
    load()
    assert sorted(n for (n,) in sql(target, "SELECT n FROM loaded")) == [1, 2, 3]
    counted = "SELECT source_rows FROM etl_increments ORDER BY id"
    assert sql(os.environ["ETLMANAGE_URL"], counted) == [(2,), (0,), (1,)]
