"""The transaction after a checkpoint may begin at the next use. No write gets past it."""

import sqlite3
import time
from contextlib import closing, suppress

import pytest
import sqlalchemy as sa

from etlmanage import DatabaseError, job_instance
from tests.support import engine, sql
from tests.support.loads import Boom, load_one
from tests.support.rows import create_table, numbers, put

pytestmark = pytest.mark.each_server


@pytest.mark.servers("postgresql")
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_no_transaction_is_open_between_a_checkpoint_and_the_next_write(target, driver):
    limit = {"options": "-c idle_in_transaction_session_timeout=700"}
    own = engine(sa.make_url(target).set(drivername=f"postgresql+{driver}"), connect_args=limit)
    with job_instance("load", target=own, tables=["loaded"]) as job:
        cursor = job.dbapi.cursor()
        job.checkpoint("begun")
        time.sleep(1)  # a slow API
        put(job, [0])
        job.checkpoint(0)
        time.sleep(1)
        cursor.execute("INSERT INTO loaded VALUES (1, %s)", [job.increment_id])
    assert numbers(target) == [0, 1]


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
def test_a_driver_that_came_by_a_result_keeps_its_rows_after_a_checkpoint(target):
    def body(item):
        driver = item.connection.execute(sa.text("SELECT 1")).cursor.connection
        put(item, [1])
        item.checkpoint(1)
        driver.cursor().execute("INSERT INTO loaded VALUES (2, 1)")

    load_one(target, body, tables=["loaded"])
    assert numbers(target) == [1, 2]


@pytest.mark.servers("sqlite")
def test_a_result_is_read_on_across_checkpoints_while_others_write(target, monkeypatch):
    def body(item):
        for (n,) in item.connection.execute(sa.text("SELECT n FROM input")):
            put(item, [n])
            item.checkpoint(n)
            with suppress(sqlite3.OperationalError), closing(sqlite3.connect(file, 0)) as other:
                other.execute("INSERT INTO other VALUES (1, 1)")
                other.commit()

    monkeypatch.setattr(
        "etlmanage.targets.sql.transactions.TURN_WAIT", 3
    )  # or it waits ten minutes
    file = sa.make_url(target).database
    sql(target, "PRAGMA journal_mode = WAL")
    create_table(target, "input")
    create_table(target, "other")
    sql(target, "INSERT INTO input (n) VALUES (1), (2), (3), (4)")
    load_one(target, body, tables=["loaded"])
    assert numbers(target) == [1, 2, 3, 4]


@pytest.mark.servers("postgresql")
def test_the_drivers_transaction_block_is_still_a_savepoint(target):
    with pytest.raises(Boom), job_instance("load", target=target, tables=["loaded"]) as job:
        driver = job.dbapi
        for n in range(3):
            job.checkpoint(n)
            with driver.transaction():
                driver.execute("INSERT INTO loaded VALUES (%s, %s)", [n, job.increment_id])
        raise Boom
    assert numbers(target) == [0, 1]


@pytest.mark.servers("postgresql")
def test_a_connection_that_was_lost_meanwhile_is_named_and_the_checkpoint_stays(target):
    def body(item):
        put(item, [1])
        pid = item.connection.scalar(sa.text("SELECT pg_backend_pid()"))
        item.checkpoint(1)
        sql(target, "SELECT pg_terminate_backend(:pid, 5000)", pid=pid)

    with pytest.raises(DatabaseError, match="Cannot use the target"):
        load_one(target, body, tables=["loaded"])
    assert numbers(target) == [1]
