"""Faults of the cheaper runs."""

import sqlite3
import time
from contextlib import closing, suppress

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, EtlManageError, LedgerMismatch, NotFound, job_instance
from etlmanage.db import close_all
from etlmanage.db.database import Role, open_database
from etlmanage.ledger import entries, moves
from tests.support import sql
from tests.support.loads import Boom, consume, load_one, load_windows, read
from tests.support.rows import create_table, numbers, put


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
def test_a_driver_that_came_by_a_result_is_guarded_after_a_checkpoint(target):
    def body(item):
        driver = item.connection.execute(sa.text("SELECT 1")).cursor.connection
        put(item, [1])
        item.checkpoint(1)
        with suppress(Exception):
            driver.cursor().execute("INSERT INTO loaded VALUES (2, 1)")
            driver.commit()
        raise Boom

    with pytest.raises(Boom):
        load_one(target, body, tables=["loaded"])
    assert numbers(target) == [1]


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
def test_len_inside_the_loop_does_not_switch_off_the_check_for_a_restore(target, backups):
    def take(fails=False):
        with job_instance("core", target=target, tables=["core"]) as job:
            plan = job.upstream("load")
            for increment in plan:
                with increment:
                    if fails:
                        raise Boom
                    put(increment, read(increment, "loaded"), "core")
                print(len(plan), "left")

    create_table(target, "core")
    load_windows(target, 10)
    with pytest.raises(Boom):
        take(fails=True)
    restore = backups.take(target)
    load_windows(target, 20)
    close_all()
    restore()
    with pytest.raises(LedgerMismatch):
        take()


@pytest.mark.servers("sqlite")
def test_a_table_that_is_emptied_between_two_steps_is_noticed(target):
    def load(step, end):
        for window in step.offset_windows("ids", start=0, end=end, size=10):
            with window:
                put(window, range(window.start, window.end))

    def run(end, between=lambda: None):
        with job_instance("load", target=target, tables=["loaded"]) as job:
            job.step("a", load, end)
            between()
            job.step("b", load, end)

    sql(target, "CREATE INDEX by_id ON loaded (increment_id)")
    run(10)
    with pytest.raises(EtlManageError, match="emptied"):
        run(20, between=lambda: sql(target, "DELETE FROM loaded"))
        run(30)


CONSUME = """
    import sys
    from tests.support.loads import consume
    consume(sys.argv[1], "core")
"""
DIE_AFTER_THE_FIRST_COMMIT = """
    import os, sys
    from etlmanage.ledger.run_ledger import RunLedger
    from tests.support.loads import load_windows
    RunLedger.record = lambda *_: os._exit(9)
    load_windows(sys.argv[1], 10)
"""


@pytest.mark.servers("postgresql", "mariadb")
@pytest.mark.parametrize("how", ["recovery", "cancel"])
def test_a_consumer_that_begins_while_an_old_epoch_is_finished_gets_it(
    target, script, monkeypatch, request, how
):
    def stall(module, name):
        """The consumer's first run falls between that change and its commit."""
        real = getattr(module, name)

        def slowly(*args, **kwargs):
            result = real(*args, **kwargs)
            started.append(script.spawn(CONSUME, target, env=env))
            time.sleep(5)  # it may wait for the commit
            return result

        monkeypatch.setattr(module, name, slowly)

    started, env = [], {"PYTHONPATH": str(request.config.rootpath)}
    create_table(target, "core")
    if how == "recovery":
        script.run(DIE_AFTER_THE_FIRST_COMMIT, target, check=False, env=env)
        stall(entries, "settle")
    else:
        load_windows(target, 10)
        ControlDb().replay("load", all=True)
        stall(moves, "put_back")
        ControlDb().replay("load", all=True, cancel=True)
    load_windows(target, 20)
    started[0].wait()
    assert started[0].returncode == 0, started[0].output
    consume(target, "core")
    assert numbers(target, "core") == numbers(target) == list(range(20))


@pytest.mark.servers("postgresql")
def test_a_rollback_leaves_no_prepared_statements_behind(control_url):
    for _ in range(20):
        for _ in range(6):
            with job_instance("empty"):
                pass
        with pytest.raises(NotFound):
            ControlDb().retire("no such job")
    with open_database(control_url, Role.CONTROL).engine.connect() as connection:
        assert connection.scalar(sa.text("SELECT count(*) FROM pg_prepared_statements")) < 30


@pytest.mark.servers("sqlite")
def test_a_result_is_read_on_across_checkpoints_while_others_write(target, monkeypatch):
    def body(item):
        for (n,) in item.connection.execute(sa.text("SELECT n FROM input")):
            put(item, [n])
            item.checkpoint(n)
            with suppress(sqlite3.OperationalError), closing(sqlite3.connect(file, 0)) as other:
                other.execute("INSERT INTO other VALUES (1, 1)")
                other.commit()

    monkeypatch.setattr("etlmanage.targets.sql.load.TURN_WAIT", 3)  # or it waits ten minutes
    file = sa.make_url(target).database
    sql(target, "PRAGMA journal_mode = WAL")
    create_table(target, "input")
    create_table(target, "other")
    sql(target, "INSERT INTO input (n) VALUES (1), (2), (3), (4)")
    load_one(target, body, tables=["loaded"])
    assert numbers(target) == [1, 2, 3, 4]


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
def test_a_driver_that_came_by_a_result_keeps_its_rows_after_a_checkpoint(target):
    def body(item):
        driver = item.connection.execute(sa.text("SELECT 1")).cursor.connection
        put(item, [1])
        item.checkpoint(1)
        driver.cursor().execute("INSERT INTO loaded VALUES (2, 1)")

    load_one(target, body, tables=["loaded"])
    assert numbers(target) == [1, 2]
