"""Rows and their receipt commit together, and nothing else can commit or undo them."""

from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import uuid4

import pandas as pd
import polars as pl
import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from etlmanage import DatabaseError, LedgerMismatch, UsageError, job_instance
from tests.support import engine, sql
from tests.support.loads import Boom, load_one
from tests.support.rows import increment_ids, numbers, put

pytestmark = pytest.mark.each_server


def ledger(control_url):
    return sql(control_url, "SELECT status, attempts, count_output FROM etl_increment ORDER BY id")


def test_a_failed_increment_leaves_no_rows_and_is_handed_out_again_under_its_id(
    control_url, target
):
    seen = []

    def body(item):
        seen.append((item.id, item.attempt))
        put(item, [1, 2])
        if item.attempt == 1:
            raise Boom

    with pytest.raises(Boom):
        load_one(target, body)
    assert (numbers(target), ledger(control_url)) == ([], [("failed", 1, 0)])
    load_one(target, body)
    load_one(target, body)
    id = seen[0][0]
    assert seen == [(id, 1), (id, 2)]
    assert (numbers(target), increment_ids(target)) == ([1, 2], {id})
    assert ledger(control_url) == [("done", 2, 2)]


POSITION = {
    "at": datetime(2024, 10, 27, 2, 30, 0, 123456, timezone(timedelta(hours=1))),
    "key": (7, "Müller\0\udc80", date(2024, 2, 29)),
    "sum": Decimal("0.10"),
    "by_id": {1: uuid4(), 2: b"\xff"},
    "$type": [2**70, 0.1, None, True],
}


@pytest.mark.parametrize("with_target", [True, False])
def test_a_checkpoint_comes_back_equal_with_the_work_before_it(control_url, target, with_target):
    positions = []

    def body(item):
        positions.append(item.position)
        if item.position is None:
            put(item, [1]) if with_target else item.count(output=1)
            item.checkpoint(POSITION)
            put(item, [2]) if with_target else item.count(output=1)
            raise Boom

    with pytest.raises(Boom):
        load_one(target if with_target else None, body)
    load_one(target if with_target else None, body)
    assert positions == [None, POSITION]
    assert str(positions[1]["sum"]) == "0.10"
    assert numbers(target) == ([1] if with_target else [])
    assert ledger(control_url) == [("done", 2, 1)]
    assert sql(control_url, "SELECT count_output FROM etl_instance ORDER BY id") == [(1,), (0,)]


def test_a_killed_job_without_a_source_resumes_under_one_increment_id(target, script):
    source = f"""
        import os, sys
        from etlmanage import job_instance
        from tests.support.rows import put

        with job_instance("load", target={target!r}) as job:
            print(job.id, job.increment_id)
            for chunk in job.chunks(range(50), size=10):
                put(job, chunk)
                if chunk[0] == int(sys.argv[1]):
                    os.kill(os.getpid(), 9)
    """
    first_id, increment_id = script.run(source, 30, check=False).lines[0].split()
    assert (first_id, numbers(target)) == (increment_id, list(range(30)))
    second_id, resumed_id = script.run(source, -1).lines[0].split()
    assert second_id != resumed_id == increment_id
    assert (numbers(target), increment_ids(target)) == (list(range(50)), {int(increment_id)})


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
def test_a_savepoint_undoes_part_of_an_increment(target):
    def body(item):
        put(item, [1])
        with pytest.raises(Boom), item.connection.begin_nested():
            put(item, [2])
            raise Boom
        put(item, [3])

    load_one(target, body)
    assert numbers(target) == [1, 3]


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
def test_an_engine_that_autocommits_still_gets_one_transaction_and_keeps_its_setting(target):
    autocommitting = engine(target, isolation_level="AUTOCOMMIT", poolclass=sa.StaticPool)

    def body(item):
        put(item, [1])
        raise Boom

    with pytest.raises(Boom):
        load_one(autocommitting, body)
    with autocommitting.connect() as connection:
        connection.exec_driver_sql("INSERT INTO loaded VALUES (2, 0)")
    autocommitting.dispose()
    assert numbers(target) == [2]


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
def test_pandas_polars_and_the_orm_write_inside_the_transaction(target):
    def body(item):
        frame = {"n": [1], "increment_id": [item.id]}
        pd.DataFrame(frame).to_sql("loaded", item.connection, if_exists="append", index=False)
        pl.DataFrame(frame).write_database("loaded", item.connection, if_table_exists="append")
        with Session(item.connection) as session:
            session.execute(sa.text("INSERT INTO loaded VALUES (1, 0)"))
            session.commit()
        if item.attempt == 1:
            raise Boom

    with pytest.raises(Boom):
        load_one(target, body)
    assert numbers(target) == []
    load_one(target, body)
    assert numbers(target) == [1, 1, 1]


@pytest.mark.servers("postgresql", "pgbouncer")
def test_copy_goes_through_the_drivers_own_connection(target):
    def body(item):
        with item.dbapi.cursor().copy("COPY loaded FROM STDIN") as copy:
            copy.write_row((item.attempt, item.id))
        if item.attempt == 1:
            raise Boom

    with pytest.raises(Boom):
        load_one(target, body)
    load_one(target, body)
    assert numbers(target) == [2]


@pytest.mark.servers("mariadb")
def test_mariadb_refuses_ddl_and_tables_without_transactions(target):
    sql(target, "CREATE TABLE old (n BIGINT, increment_id BIGINT) ENGINE=MyISAM")
    sql(target, "CREATE PROCEDURE commits() COMMIT")
    old = sa.table("old", sa.column("n"))
    with pytest.raises(UsageError, match="ENGINE=InnoDB"):
        load_one(target, print, tables=["old"])
    for statement in (old.insert().values(n=1), sa.text("insert ignore into `old` values (1, 1)")):
        with pytest.raises(UsageError, match="ENGINE=InnoDB"):
            load_one(target, lambda item, statement=statement: item.connection.execute(statement))
    for text, error in [("TRUNCATE old", UsageError), ("CALL commits()", sa.exc.DBAPIError)]:
        with pytest.raises(error):
            load_one(
                target,
                lambda item, text=text: (put(item, [1]), item.connection.exec_driver_sql(text)),
            )
    load_one(
        target, lambda item: item.connection.exec_driver_sql("CREATE TEMPORARY TABLE t (n INT)")
    )
    assert numbers(target) == numbers(target, "old") == []


def test_work_on_the_jobs_connection_must_be_committed_before_an_increment(target):
    with pytest.raises(UsageError, match="uncommitted work"):
        with job_instance("load", target=target) as job:
            put(job, [1])
            for item in job.items("items", [2]):
                with item:
                    pass
    with job_instance("load", target=target) as job:
        put(job, [1])
        job.checkpoint()
        job.connection.execute(sa.text("SELECT * FROM loaded")).all()
        for item in job.items("items", [2]):
            with item:
                with pytest.raises(UsageError, match="increment's own connection"):
                    _ = job.connection
                put(item, [item.key])
    assert numbers(target) == [1, 2]


def test_a_second_control_database_is_refused_before_it_writes(target, new_database):
    load_one(target, lambda item: put(item, [1]))
    with pytest.raises(LedgerMismatch, match="etlmanage reconcile other --target"):
        load_one(target, lambda item: put(item, [2]), "other", url=new_database())
    assert numbers(target) == [1]


def test_receipts_of_a_newer_format_are_refused(target):
    load_one(target, lambda item: put(item, [1]))
    sql(target, "UPDATE etl_receipt_owner SET format = 99")
    with pytest.raises(DatabaseError, match="Upgrade etlmanage"):
        load_one(target, print)


def test_a_job_cannot_drop_its_target_while_only_a_receipt_knows_how_far_it_got(target):
    def body(item):
        put(item, [1])
        item.checkpoint(1)
        raise Boom

    with pytest.raises(Boom):
        load_one(target, body)
    with pytest.raises(UsageError, match="begun with a target"):
        load_one(None, print)


@pytest.mark.servers("postgresql")
def test_an_increment_can_be_skipped_after_its_first_commit_was_refused(control_url, target):
    def body(item):
        put(item, [1, 1])
        with pytest.raises(DatabaseError):
            item.checkpoint(1)
        item.skip("It holds duplicates.")

    sql(target, "ALTER TABLE loaded ADD UNIQUE (n) DEFERRABLE INITIALLY DEFERRED")
    load_one(target, body)
    assert (numbers(target), ledger(control_url)) == ([], [("skipped", 1, 0)])


@pytest.mark.servers("mariadb")
def test_a_refused_table_is_accepted_in_the_same_process_once_it_has_transactions(target):
    sql(target, "ALTER TABLE loaded ENGINE=MyISAM")
    with pytest.raises(UsageError, match="ENGINE=InnoDB"):
        load_one(target, print, tables=["loaded"])
    sql(target, "ALTER TABLE loaded ENGINE=InnoDB")
    load_one(target, lambda item: put(item, [1]), tables=["loaded"])
    assert numbers(target) == [1]
