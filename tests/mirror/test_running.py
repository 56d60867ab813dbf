"""Atomic jobs, workers, the target as its own source, and what a mirror refuses."""

import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from etlmanage import ControlDb, UsageError, WorkFailed, job_instance
from etlmanage.db import Role, open_database
from etlmanage.mirror.sides import snapshot_of
from tests.mirror.marks import each, on
from tests.support import engine, sql, wait_until
from tests.support.loads import Boom
from tests.support.mirrors import Pair, columns, increments, key, problems

SUMS = {"by_note": "SELECT note, sum(v) AS v FROM orders GROUP BY note"}


@pytest.fixture
def two(pair):
    pair.with_orders().change("CREATE TABLE users (v INTEGER)", "INSERT INTO users VALUES (1)")
    return pair


class Meddler:
    """Runs `action` when the mirror comes to a table."""

    begins = is_done_with = lambda *_: None

    def __init__(self, table, action):
        self.table, self.action = table, action

    def works_on(self, name, rows=0):
        if name == self.table and not rows:
            self.action()


@pytest.mark.each_server
@each
def test_an_atomic_job_commits_its_ddl_first_and_all_rows_or_none(two):
    with pytest.raises(Boom), job_instance("shop", target=two.target, atomic=True) as job:
        job.mirror(two.source)
        raise Boom
    assert two.in_target("SELECT count(*) FROM orders") == [(0,)]
    two.change("DROP TABLE users", "CREATE TABLE users (v VARCHAR(9) PRIMARY KEY)")
    two.change("INSERT INTO users VALUES ('a')", "ALTER TABLE orders ADD COLUMN more INTEGER")
    for _ in range(2):
        two.mirror(job={"atomic": True})
        two.assert_equal()
        two.assert_equal("users")
    assert (key(two.target, "orders"), key(two.target, "users")) == (["id"], ["v"])
    assert two.total() == 6
    assert problems() == []


@pytest.mark.each_server
@on("postgresql", "mariadb")
@pytest.mark.parametrize("atomic", [True, False])
def test_in_an_atomic_job_all_tables_share_the_snapshot(two, monkeypatch, atomic):
    monkeypatch.setenv("ETLMANAGE_ATOMIC", str(int(atomic)))
    meddler = Meddler("users", lambda: two.change("UPDATE users SET v = 2"))
    ControlDb().mirror("shop", two.source, two.target, watcher=meddler)
    assert two.in_target("SELECT v FROM users") == [(1 if atomic else 2,)]


@each
@pytest.mark.parametrize("atomic", [False, True])
def test_a_query_on_the_target_sees_what_the_run_has_mirrored(pair, atomic):
    def run():
        with job_instance("shop", target=pair.target, atomic=atomic) as job:
            job.mirror(pair.source)
            return job.mirror(pair.target, SUMS)["by_note"]

    pair.with_orders()
    run()
    pair.change("INSERT INTO orders VALUES (4, 4, 'old')")
    result = run()
    assert (result.inserted, result.deleted) == (1, 0)
    pair.change("UPDATE orders SET v = 5 WHERE id = 4")
    run()
    Pair(pair.target, pair.target).assert_equal("by_note", SUMS["by_note"])
    assert pair.total("by_note") == 11


@on("postgresql")
def test_patterns_on_the_target_skip_etlmanages_tables_and_the_calls_own(shop):
    within = Pair(shop.target, shop.target)
    for _ in range(2):
        results = within.mirror("*.*", target_schema="copies", job={"name": "again"})
        assert list(results) == ["copies.orders"]
    assert "source_row_hash" in columns(shop.target, "copies.orders")


@pytest.mark.parametrize("workers", [None, 3])
def test_one_tables_failure_stops_no_other(two, workers):
    with pytest.raises(WorkFailed, match=r"1 failed\. broken: .*no such table") as failure:
        two.mirror([{"broken": "SELECT * FROM nowhere"}, "*"], workers=workers)
    assert list(failure.value.failures) == ["broken"]
    two.assert_equal()
    two.assert_equal("users")


def test_a_run_fails_even_if_the_script_catches_that(two):
    with pytest.raises(WorkFailed), job_instance("shop", target=two.target) as job:
        with pytest.raises(WorkFailed):
            job.mirror(two.source, {"broken": "SELECT * FROM nowhere"})


def spread_twice(pair, **options):
    assert pair.moved(**options) == {"orders": (3, 0), "users": (1, 0)}
    pair.change("UPDATE orders SET v = 9 WHERE id = 1")
    assert pair.moved(**options) == {"orders": (1, 1), "users": (0, 0)}
    pair.assert_equal()
    assert pair.total() == 14
    assert len(increments()) == 3
    ControlDb().verify("shop")
    pair.in_target("UPDATE users SET v = 7")
    pair.mirror(**options)
    assert problems() == ["target_changed"]


@each
def test_on_threads(two):
    spread_twice(two, workers=2)


@on("postgresql")
def test_on_processes(two):
    with ProcessPoolExecutor(2, mp_context=get_context("fork")) as pool:
        spread_twice(two, executor=pool)


@on("postgresql")
def test_on_dask(two):
    from distributed import Client

    with Client(n_workers=1, host="127.0.0.1", dashboard_address=None) as client:
        spread_twice(two, executor=client.get_executor())


def test_in_a_step(shop):
    with job_instance("flow", target=shop.target) as job:
        job.step("copy", lambda step: len(step.mirror(shop.source, {"t": "orders"})))
    assert shop.total("t", job="flow") == 6


@on("postgresql")
def test_a_table_that_is_being_refilled_is_not_taken_for_empty(shop):
    with engine(shop.source).connect() as refilling:
        refilling.exec_driver_sql("TRUNCATE orders; INSERT INTO orders VALUES (7, 7, 'x')")
        mirroring = threading.Thread(target=shop.mirror)
        mirroring.start()
        wait_until(lambda: sql(shop.source, "SELECT FROM pg_locks WHERE NOT granted"))
        refilling.commit()
    mirroring.join()
    shop.assert_equal()
    assert [row["count_deleted"] for row in increments()].count(3) == 1
    assert sum(row["count_output"] for row in increments()) == 4


@pytest.mark.each_server
@on("postgresql", "mariadb")
def test_its_snapshot_holds_no_window_back(pair, on, request):
    if on == "mariadb":
        pair.source = request.getfixturevalue(on).admin_url(pair.source)
    pair.change("CREATE TABLE t (at TIMESTAMP(6))")

    def rows_of_a_run():
        tracked = {"db": pair.source, "column": "t.at", "timezone": "UTC"}
        with job_instance("windows") as job:
            for window in job.time_windows("t", start="2020-01-01", **tracked):
                with window:
                    return list(window.read())
        return []

    with snapshot_of(open_database(pair.source, Role.SOURCE)) as snapshot:
        snapshot.connection.exec_driver_sql("SELECT * FROM t").all()
        pair.change("INSERT INTO t VALUES (CURRENT_TIMESTAMP(6))")
        wait_until(rows_of_a_run)


def test_where_it_cannot_be_safe_it_is_refused(shop, tmp_path):
    with pytest.raises(UsageError, match="concurrent=True"):
        shop.mirror(job={"concurrent": True})
    with pytest.raises(UsageError, match="the job must not write to it"):
        shop.mirror(job={"tables": ["Orders"]})
    with pytest.raises(UsageError, match="A mirror's target is"):
        shop.mirror(job={"name": "nowhere", "target": None})
    with pytest.raises(UsageError, match="max_share is a share"):
        shop.mirror(max_share=50)
    with pytest.raises(UsageError, match="cannot be part of increment"):
        with job_instance("loop", target=shop.target) as job:
            for item in job.items("keys", [1]):
                with item:
                    job.mirror(shop.source)
