"""A mirror that is stopped, frozen, or cut off halfway. Kills are in tests/end_to_end."""

import os
import signal
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing import get_context

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, WorkFailed
from etlmanage.mirror import feed
from etlmanage.system import faults
from etlmanage.values.rows import feeds
from tests.mirror.marks import on
from tests.support import cli, wait_until
from tests.support.mirrors import Pair, increments, key, problems, series
from tests.support.proxy import Proxy

MANY = 1000
"""Rows that make several parts."""

MIRROR = """
    import os, signal, sys
    from etlmanage import job_instance
    from etlmanage.mirror import feed
    from etlmanage.system import faults
    from etlmanage.values.rows import feeds

    source, target, table, workers, point, number = sys.argv[1:]

    def at_point(name):
        if name == point:
            faults.hooks.clear()
            print("there")
            os.kill(os.getpid(), int(number))

    faults.hooks.append(at_point)
    feed.PART_BYTES = 1
    feeds._MOST_ROWS = 100
    with job_instance("shop", target=target) as job:
        job.mirror(source, {"orders": table}, workers=int(workers))
"""


def spawn(script, pair, table="orders", *, workers=1, point="", number=0, env=None):
    """Start a mirror that sends itself a signal when it comes to that crash point."""
    return script.spawn(
        MIRROR, pair.source, pair.target, table, workers, point, int(number), env=env
    )


def statuses():
    return [instance["status"] for instance in ControlDb().instances(job="shop")]


def with_long_orders(pair, width=2000):
    pair.change(
        "CREATE TABLE orders (id INTEGER PRIMARY KEY, v INTEGER, note TEXT)",
        f"INSERT INTO orders SELECT i, 1, repeat('x', {width}) FROM {series(MANY)}",
    )


def assert_goes_on_where_it_was(pair):
    [(before,)] = pair.in_target("SELECT count(*) FROM orders")
    assert 0 < before < MANY
    assert pair.moved() == {"orders": (MANY - before, 0)}
    assert pair.in_target("SELECT count(DISTINCT id), count(*) FROM orders") == [(MANY, MANY)]
    assert (pair.total(), len(increments()), problems()) == (MANY, 1, [])


# Stops.

ENDLESS = {"postgresql": "pg_sleep(3600) IS NULL", "mariadb": "SLEEP(3600)"}
SLEEPERS = {
    "postgresql": "SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    " AND datname = current_database()",
    "mariadb": "SELECT id FROM information_schema.processlist WHERE state = 'User sleep'"
    " AND db = database()",
}
END_SESSION = {"postgresql": "SELECT pg_terminate_backend({})", "mariadb": "KILL {}"}


@contextmanager
def endless_last_row(pair, on):
    """In this block, a read of the orders never comes to its end."""
    pair.change(
        "ALTER TABLE orders RENAME TO kept",
        f"CREATE VIEW orders AS SELECT * FROM kept WHERE id < {MANY} OR {ENDLESS[on]}",
    )
    yield
    for (session,) in pair.change(SLEEPERS[on]):
        with suppress(sa.exc.OperationalError):  # it has just ended
            pair.change(END_SESSION[on].format(session))
    pair.change("DROP VIEW orders", "ALTER TABLE kept RENAME TO orders")


@pytest.mark.each_server
@on("postgresql", "mariadb")
@pytest.mark.parametrize("workers", [1, 2])
def test_a_stop_does_not_wait_for_a_long_scan(pair, on, script, workers):
    pair.with_orders().change(f"INSERT INTO orders VALUES ({MANY}, 0, 'last')")
    pair.mirror({"orders": "SELECT * FROM orders"})
    with endless_last_row(pair, on):
        stopped = spawn(script, pair, "SELECT * FROM orders", workers=workers)
        wait_until(lambda: pair.change(SLEEPERS[on]))
        stopped.signal(signal.SIGTERM)
        wait_until(lambda: "stopped" in statuses())
        if workers == 1:  # Python waits for its threads
            assert stopped.wait() == 143, stopped
    assert stopped.wait() == 143, stopped
    assert pair.moved({"orders": "SELECT * FROM orders"}) == {"orders": (0, 0)}


@pytest.mark.each_server
@on("postgresql", "mariadb")
def test_a_stopped_first_load_reads_no_further_and_goes_on_where_it_was(pair, on, script):
    with_long_orders(pair)
    with endless_last_row(pair, on):
        stopped = spawn(script, pair, point="after target checkpoint", number=signal.SIGTERM)
        assert (stopped.wait(), stopped.stderr) == (143, "")
    assert_goes_on_where_it_was(pair)


@pytest.mark.exhaustive
@on("postgresql", "mariadb")
def test_the_command_stops_a_first_load_that_waits_for_its_source(pair, on, script):
    with_long_orders(pair)
    with endless_last_row(pair, on):
        stopped = spawn(script, pair, env={"ETLMANAGE_LEASE": 3})
        wait_until(lambda: pair.change(SLEEPERS[on]))
        wait_until(lambda: pair.in_target("SELECT count(*) FROM orders") != [(0,)])
        [instance] = ControlDb().instances("shop")
        assert cli("stop", instance["id"]).exit_code == 0
        assert (stopped.wait(), stopped.stderr) == (143, "")
    assert_goes_on_where_it_was(pair)


@on("mariadb")
@pytest.mark.parametrize("driver", ["pymysql", "mysqldb"])
def test_a_table_that_has_failed_is_read_no_further(pair, on, driver, monkeypatch):
    monkeypatch.setattr(feeds, "_MOST_ROWS", 100)
    with_long_orders(pair)
    monkeypatch.setattr(feed, "PART_BYTES", 1)

    def forbid_equal_values(point):
        if point == "after target ddl":
            pair.in_target("CREATE UNIQUE INDEX IF NOT EXISTS by_value ON orders (v)")

    monkeypatch.setattr(faults, "hooks", [forbid_equal_values])
    with endless_last_row(pair, on):
        url = sa.make_url(pair.source).set(drivername=f"mysql+{driver}")
        with pytest.raises(WorkFailed, match="Duplicate entry"):
            Pair(url, pair.target).mirror("orders")


# A frozen process that wakes after it was taken over.


def freeze_and_force(script, pair, point):
    frozen = spawn(script, pair, point=point, number=signal.SIGSTOP)
    frozen.wait_for("there")
    ControlDb().stop(max(one["id"] for one in ControlDb().instances(job="shop")), force=True)
    return frozen


def wake(frozen):
    frozen.signal(signal.SIGCONT)
    assert frozen.wait() == 1
    assert "Superseded" in frozen.stderr, frozen


@pytest.mark.each_server
@on("postgresql", "mariadb")
def test_a_first_load_that_wakes_adds_no_part(pair, script):
    with_long_orders(pair)
    frozen = freeze_and_force(script, pair, "after target checkpoint")
    assert_goes_on_where_it_was(pair)
    wake(frozen)
    assert pair.moved() == {"orders": (0, 0)}


@on("sqlite", "sqlite>postgresql", "sqlite>mariadb")
def test_a_run_that_wakes_does_not_give_the_table_the_types_that_it_saw(pair, script):
    pair.change("PRAGMA journal_mode = WAL")
    pair.change("CREATE TABLE orders (id INTEGER PRIMARY KEY, v BLOB)")
    frozen = freeze_and_force(script, pair, "before target ddl")
    pair.change("DROP TABLE orders")
    pair.with_orders().mirror()
    wake(frozen)
    pair.assert_equal()


# A worker that dies.


def die_at(point):
    faults.hooks.append(lambda name: name == point and os.kill(os.getpid(), signal.SIGKILL))


@on("postgresql")
@pytest.mark.parametrize("point", ["before target finish", "after target finish"])
def test_a_worker_that_dies_fails_the_run_and_the_next_one_finishes(shop, point):
    assert shop.total() == 6
    shop.change("UPDATE orders SET v = 10 WHERE id = 1", "CREATE TABLE users AS SELECT 1 AS v")
    shop.change("CREATE TABLE vendors AS SELECT 1 AS v")
    with ProcessPoolExecutor(1, get_context("fork"), die_at, [point]) as pool:
        with pytest.raises(WorkFailed, match="3 failed"):
            shop.mirror(executor=pool, workers=1)
    shop.mirror()
    shop.assert_equal()
    shop.assert_equal("users")
    assert (shop.total(), problems()) == (15, [])


def test_a_pool_that_breaks_while_it_looks_fails_each_table(shop):
    shop.change("CREATE TABLE users AS SELECT 1 AS v")
    with ProcessPoolExecutor(1, get_context("fork"), os._exit, [1]) as pool:
        with pytest.raises(WorkFailed) as failure:
            shop.mirror(executor=pool, workers=1)
    assert list(failure.value.failures) == ["orders", "users"]


# A lost connection.


@pytest.mark.each_server
@on("postgresql", "mariadb")
@pytest.mark.parametrize("side", ["source", "target"])
def test_a_first_load_that_is_cut_off_names_the_side_and_goes_on(pair, side, monkeypatch):
    with_long_orders(pair, width=20_000)  # more than fits into the buffers of a connection
    with Proxy(getattr(pair, side)) as proxy, monkeypatch.context() as patched:

        def cut(name):
            proxy.down = proxy.down or name == "after target checkpoint"

        patched.setattr(feed, "PART_BYTES", 1)
        patched.setattr(feeds, "_MOST_ROWS", 100)
        patched.setattr(faults, "hooks", [cut])
        proxied = Pair(**{**vars(pair), side: proxy.url})
        with pytest.raises(WorkFailed, match=f"Cannot (use|read) the {side}"):
            proxied.mirror()
    assert_goes_on_where_it_was(pair)


@pytest.mark.exhaustive
@on("postgresql", "mariadb")
@pytest.mark.parametrize("how", ["never", "before", "late"])
def test_a_commit_without_an_answer_is_counted_once(shop, how, monkeypatch):
    assert shop.total() == 6
    shop.change("UPDATE orders SET v = 10 WHERE id = 1")
    with Proxy(shop.target) as proxy, monkeypatch.context() as patched:

        def cut(name):
            if name == "before target finish":
                proxy.cut_at_commit(1, how)

        patched.setattr(faults, "hooks", [cut])
        with pytest.raises(WorkFailed):
            Pair(shop.source, proxy.url).mirror()
        assert proxy.has_cut
    shop.mirror()
    shop.assert_equal()
    assert (shop.total(), problems()) == (15, [])


# What a run that was cut short leaves for the next.


@on("sqlite>mariadb")
@pytest.mark.parametrize("atomic", [False, True])
def test_a_key_waits_until_the_rows_allow_it(pair, atomic):
    pair.change("CREATE TABLE orders (v INTEGER)", "INSERT INTO orders VALUES (1), (1), (NULL)")
    pair.mirror()
    pair.change("DROP TABLE orders", "CREATE TABLE orders (v INTEGER PRIMARY KEY)")
    pair.change("INSERT INTO orders VALUES (0), (1)")
    for _ in range(2):
        pair.mirror(job={"atomic": atomic})
        pair.assert_equal()
    assert key(pair.target, "orders") == ["v"]
