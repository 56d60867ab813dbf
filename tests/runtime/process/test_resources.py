"""Connections, memory and processes: what a job holds, and what it must leave alone."""

import gc
import logging
import threading
import weakref
from contextlib import suppress

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, WorkFailed, job_instance
from etlmanage.targets.sql import transactions
from tests.support import engine, sql, wait_until
from tests.support.loads import ledger, load_one
from tests.support.rows import create_table, numbers, put

on_servers = pytest.mark.servers("postgresql", "mariadb")


def pooled(url, **options):
    return engine(url, poolclass=sa.QueuePool, **options)


def test_an_engine_that_the_script_drops_is_not_kept(control_url, target):
    engines = weakref.WeakSet()
    for n in range(12):
        given = {"url": pooled(control_url), "target": pooled(target)}
        engines.update(given.values())
        with job_instance("load", **given) as job:
            put(job, [n])
    del given, job
    wait_until(lambda: gc.collect() >= 0 and not engines)


@pytest.mark.servers("postgresql")
def test_a_loop_over_many_urls_keeps_few_connections(control_url, target):
    for n in range(30):
        with job_instance("load", target=f"{target}?application_name=tenant_{n}") as job:
            put(job, [n])
    gc.collect()
    tenants = "SELECT count(*) FROM pg_stat_activity WHERE application_name LIKE 'tenant%'"
    wait_until(lambda: sql(target, tenants)[0][0] < 10)


class Frame:
    """Stands for a large local variable."""


@pytest.mark.parametrize("how", ["caught", "mapped"])
def test_failures_do_not_keep_their_data(control_url, how):
    frames = weakref.WeakSet()

    def parse(item):
        frames.add(frame := Frame())
        try:
            raise KeyError(len(str(frame)))
        except KeyError as error:
            raise ValueError(item.key) from error

    with pytest.raises(WorkFailed) as raised, job_instance("load") as job:
        plan = job.items("keys", range(20))
        if how == "mapped":
            job.map(parse, plan, workers=1)
        for item in plan:
            with suppress(ValueError), item:
                parse(item)
    gc.collect()
    assert len(frames) <= 5
    errors = list(raised.value.failures.values())
    assert [error.args[0] for error in errors] == list(range(20))
    assert "in parse" in errors[10].__notes__[0]


@pytest.mark.each_server
@on_servers
def test_many_workers_on_one_engine_as_source_and_target_finish(control_url, target):
    create_table(target, "source")
    sql(target, "INSERT INTO source VALUES " + ", ".join(f"({n}, 0)" for n in range(20)))
    shared, all_reading = pooled(target, pool_timeout=5), threading.Barrier(20, timeout=60)

    def copy(window):
        query = sa.select(sa.column("n")).select_from(sa.table("source")).where(window.where())
        found = window.source.scalars(query).all()
        all_reading.wait()
        put(window, found)

    with job_instance("load", target=shared) as job:
        plan = job.offset_windows("n", db=shared, column="source.n", start=0, size=1, lag=0)
        job.map(copy, plan, workers=20)
    assert numbers(target) == list(range(20))
    assert shared.pool.checkedout() == 0


@pytest.mark.each_server
@pytest.mark.servers("postgresql", "pgbouncer")
def test_a_script_that_waits_for_its_own_replay_is_told_so(target, monkeypatch, caplog):
    monkeypatch.setattr(transactions, "LOCK_WATCH", 0.05)
    sql(target, "CREATE UNIQUE INDEX once ON loaded (n)")
    load_one(target, lambda item: put(item, [1]), tables=["loaded"])
    ControlDb().replay("load", increment=(id := ledger("load")[0]["id"]))
    own = threading.Thread(target=sql, args=[target, "UPDATE loaded SET n = 1"])

    def body(item):
        own.start()
        wait_until(lambda: f"waits for a lock of increment {id}" in caplog.text)
        put(item, [1])

    with caplog.at_level(logging.WARNING):
        load_one(target, body, tables=["loaded"])
    own.join()


FORKS = """
    import os, sys
    import sqlalchemy as sa
    from etlmanage import UsageError, job_instance

    INSERT = sa.text("INSERT INTO wide VALUES (:n, :pad)")

    def write(item, ns):
        item.connection.execute(INSERT, [{"n": n, "pad": "x" * 20_000} for n in ns])

    def fork(child):
        if (pid := os.fork()) == 0:
            child()
            sys.exit(0)
        # With or without etlmanage, DuckDB's library crashes as a forked process ends.
        assert os.waitpid(pid, 0)[1] == 0 or sys.argv[1].startswith("duckdb")

    def refused():
        try:
            kept.execute(INSERT, {"n": -1, "pad": ""})
        except UsageError:
            return
        print("the child wrote")

    with job_instance("load", target=sys.argv[1]) as job:
        for item in job.items("keys", [1]):
            with item:
                kept = item.connection
                write(item, range(200))  # more than SQLite's cache holds
                fork(lambda: None)
                fork(refused)
                write(item, range(200, 400))
"""


@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb")
def test_a_forked_child_that_exits_normally_leaves_the_parents_work_alone(target, script):
    sql(target, "CREATE TABLE wide (n INTEGER, pad TEXT)")
    assert script.run(FORKS, target).lines == []
    assert numbers(target, "wide") == list(range(400))


STREAMS = """
    import os, sys
    import sqlalchemy as sa
    from etlmanage import job_instance

    with job_instance("load") as job:
        for window in job.offset_windows("n", db=sys.argv[1], column="loaded.n", start=0, lag=0):
            with window:
                source = window.source.execution_options(yield_per=10)
                rows = source.execute(sa.text("SELECT n, REPEAT('x', 1000) FROM loaded"))
                next(rows)
                if (pid := os.fork()) == 0:
                    sys.exit(0)
                os.waitpid(pid, 0)
                print(1 + sum(1 for _ in rows))
"""


@pytest.mark.each_server
@on_servers
def test_a_forked_child_takes_no_rows_from_the_parents_stream(target, script):
    sql(target, "INSERT INTO loaded VALUES " + ", ".join(f"({n}, 0)" for n in range(2000)))
    assert script.run(STREAMS, target).lines == ["2000"]
