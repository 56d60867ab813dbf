"""The portable path: what it refuses, what it notices, and what Firebird makes of it.

The conformance suite runs on it too, and `--firebird` adds every test that takes any target.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import date, datetime, timezone
from decimal import Decimal
from threading import Barrier

import pytest
import sqlalchemy as sa

from etlmanage import CannotClear, ControlDb, Locked, RowsRefused, UsageError, job_instance
from etlmanage.db import close_all
from etlmanage.targets import sql as sql_target
from etlmanage.targets.sql import receipts
from tests.support import ROOT, engine, sql
from tests.support.dialects import unknown
from tests.support.loads import Boom, load_one, load_windows, statuses
from tests.support.manual import readme_script
from tests.support.rows import create_table, numbers, put
from tests.targets import test_conformance as conformance

pytestmark = pytest.mark.each_server

on_firebird = pytest.mark.servers("firebird")
RECIPE = "leave target= out and pass cleanup="


# The trial.


@pytest.mark.servers("mariadb")
def test_a_server_that_does_not_roll_back_is_refused_and_belongs_to_nobody(target):
    myisam = unknown(target, init_command="SET default_storage_engine = MyISAM")
    for _ in range(2):
        with pytest.raises(UsageError, match=f"does not roll back.*{RECIPE}"):
            load_windows(myisam)
    for table in ("loaded", "etl_receipt", "etl_receipt_owner", "etl_receipt_open"):
        assert sql(target, f"SELECT * FROM {table}") == []


@pytest.mark.servers("mariadb")
def test_a_url_that_autocommits_and_a_table_of_another_engine_are_refused_later_too(target):
    load_windows(unknown(target), 10)
    with pytest.raises(UsageError, match="does not roll back"):
        load_windows(engine(unknown(target), isolation_level="AUTOCOMMIT"))
    sql(target, "ALTER TABLE loaded ENGINE=MyISAM")
    with pytest.raises(UsageError, match="loaded has an engine without transactions"):
        load_windows(unknown(target))
    assert numbers(target) == list(range(10))


@pytest.mark.servers("postgresql")
@pytest.mark.parametrize("table", ["etl_receipt", "etl_receipt_open"])
def test_a_server_that_does_not_enforce_a_primary_key_is_refused(target, table):
    load_windows(unknown(target), 10)
    sql(target, f"ALTER TABLE {table} DROP CONSTRAINT {table}_pkey")
    close_all()
    with pytest.raises(UsageError, match=f"not enforce the primary key of {table}:.*{RECIPE}"):
        load_windows(unknown(target))
    assert numbers(target) == list(range(10))


@on_firebird
def test_first_uses_at_the_same_moment_agree_on_one_owner(target_url):
    targets, together = [sql_target.open_target(engine(target_url)) for _ in "abcd"], Barrier(4)

    def own(target, guid):
        together.wait(30)
        return target.owner(guid)

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(own, targets, "abcd"))) == 1


# A transaction that ends behind etlmanage's back.


@pytest.mark.servers("mariadb")
def test_a_rollback_that_nothing_could_refuse_fails_the_increment(target):
    sql(target, "CREATE PROCEDURE undoes() ROLLBACK")

    def body(item):
        put(item, [1])
        item.connection.exec_driver_sql("CALL undoes()")
        put(item, [2])

    with pytest.raises(UsageError, match="Its work is lost"):
        load_one(unknown(target), body)
    assert (numbers(target), statuses("load")) == ([], ["failed"])


@pytest.mark.servers("mariadb")
def test_a_commit_that_nothing_could_refuse_starts_the_increment_over(target):
    sql(target, "CREATE PROCEDURE commits() COMMIT")

    def load(fails=False, **options):
        def body(item):
            if item.position is None:
                put(item, [1])
                item.checkpoint(1)
            put(item, [2])
            if fails:
                with pytest.raises(UsageError, match="TRUNCATE would end"):
                    item.connection.exec_driver_sql("TRUNCATE loaded")
                item.connection.exec_driver_sql("CALL commits()")
                raise Boom

        load_one(unknown(target), body, **options)

    with pytest.raises(Boom):
        load(fails=True)
    for _ in range(2):
        with pytest.raises(CannotClear, match="without its receipt"):
            load()
    load(tables=["loaded"])
    assert (numbers(target), statuses("load")) == ([1, 2], ["done"])
    assert sql(target, "SELECT * FROM etl_receipt_open") == []


@on_firebird
def test_a_select_that_writes_is_not_dropped_and_a_temporary_table_is_no_output(target):
    body = "INSERT INTO loaded VALUES (7, 0); n = 1; SUSPEND;"
    sql(target, f"CREATE PROCEDURE writes RETURNS (n INT) AS BEGIN {body} END")
    sql(target, "CREATE GLOBAL TEMPORARY TABLE stage (n INT) ON COMMIT PRESERVE ROWS")
    with pytest.raises(UsageError, match="uncommitted work"):
        with job_instance("hidden", target=target) as job:
            job.connection.exec_driver_sql("SELECT n FROM writes")
            job.step("next", lambda step: None)
    for fail_at in (4, None):
        with suppress(Boom), job_instance("staged", target=target) as job:
            kept = []
            for chunk in job.chunks(range(6), 2):
                if fail_at in chunk:
                    raise Boom
                kept += chunk
                job.connection.exec_driver_sql("INSERT INTO stage VALUES (1)")
            put(job, kept)
    assert numbers(target) == list(range(6))


@on_firebird
def test_a_takeover_waits_only_so_long_for_a_frozen_commit(target, monkeypatch):
    monkeypatch.setattr("etlmanage.targets.sql.target.TAKEOVER_WAIT", 1)
    place, old, new = sql_target.open_target(target), *map(conformance.receipt, (5, 5), (5, 8))
    place.owner("ours")
    with engine(target).connect() as frozen:
        for exists in (False, True):
            assert receipts.write(frozen, old, exists=exists)
            with pytest.raises(Locked):
                place.take_over(new, conformance.record_of(new), 1)
            frozen.commit()
    assert place.take_over(new, conformance.record_of(new), 1).epoch == 8


# Values and keys.


@on_firebird
def test_values_arrive_whole_under_any_name(target):
    columns = """"POSITION" NUMERIC(10, 2), "note" VARCHAR(2), doc BLOB SUB_TYPE TEXT, raw BLOB,
        stamp TIMESTAMP, born DATE, yes BOOLEAN, increment_id BIGINT"""
    sql(target, f"CREATE TABLE t ({columns})")
    noon = datetime(2025, 1, 2, 12, 0, 0, 123400)
    first = (
        0.29,
        "漢😀",
        {"a": 1},
        b"\0\xff",
        noon.replace(tzinfo=timezone.utc),
        noon.date(),
        True,
    )
    second = (Decimal("1.005"), "", None, None, "2025-01-02 03:04:05", None, False)
    names = ("position", "NOTE", "doc", "raw", "stamp", "born", "yes")
    with job_instance("load", target=target, tables=["T"]) as job:
        job.write("t", [dict(zip(names, row, strict=True)) for row in (first, second)])
    assert [row[:-1] for row in sql(target, "SELECT * FROM t ORDER BY 1")] == [
        (Decimal("0.29"), "漢😀", '{"a": 1}', b"\0\xff", noon, date(2025, 1, 2), True),
        (Decimal("1.01"), "", None, None, datetime(2025, 1, 2, 3, 4, 5), None, False),
    ]


@on_firebird
def test_the_server_says_which_keys_are_one(target, tmp_path):
    key = "id VARCHAR(9) NOT NULL PRIMARY KEY COLLATE UNICODE_CI"
    sql(target, f"CREATE TABLE names ({key}, n INT, increment_id BIGINT)")
    sql(shop := f"sqlite:///{tmp_path}/shop.db", "CREATE TABLE names (id TEXT PRIMARY KEY, n INT)")
    sql(shop, "INSERT INTO names VALUES ('x', 1), ('X', 2)")

    def stored():
        return dict(map(tuple, sql(target, "SELECT id, n FROM names")))

    for ids, written in ("aAbac", 3), ("Bb" * 60 + "B", 1):
        with job_instance("load", target=target, keys={"names": "id"}) as job:
            assert job.write("names", [{"id": id, "n": n} for n, id in enumerate(ids)]) == written
    with job_instance("load", target=target, keys={"names": "id"}) as job:
        assert job.delete_missing("names", ["A", "b", None]) == 1
    assert stored() == {"a": 3, "B": 120}
    with pytest.raises(RowsRefused, match="would be one in names"):
        with job_instance("copy", target=target, keys={"names": "id"}) as job:
            for window in job.offset_windows("n", db=shop, column="names.n", start=0):
                with window:
                    window.write("names", window.read())
    assert stored() == {"a": 3, "B": 120}


@pytest.mark.servers("postgresql")
def test_a_key_that_another_writer_commits_meanwhile_is_asked_about_again(target):
    sql(target, "CREATE TABLE t (id INT PRIMARY KEY, n INT, increment_id BIGINT)")
    sql(target, "INSERT INTO t VALUES (1, 0, NULL)")
    rivals = {
        "INSERT INTO t": "INSERT INTO t VALUES (2, 0, NULL)",
        "UPDATE t": "UPDATE t SET increment_id = 987654 WHERE id = 1",
    }
    dwh = engine(unknown(target))

    @sa.event.listens_for(dwh, "before_cursor_execute")
    def race(connection, cursor, statement, *_):
        if first := next((one for one in rivals if statement.startswith(one)), None):
            sql(target, rivals.pop(first))

    with job_instance("load", target=dwh, keys={"t": "id"}) as job:
        assert job.write("t", [{"id": 1, "n": 1}, {"id": 2, "n": 2}]) == 2
    assert rivals == {}
    assert sql(target, "SELECT * FROM t ORDER BY id") == [(n, n, job.increment_id) for n in (1, 2)]


# From the outside.


@on_firebird
def test_the_readmes_script_runs_on_tables_that_a_dba_has_made(target_url, script, tmp_path):
    made = ControlDb("sqlite:///unused.db").schema_sql("firebird", receipts=True)
    for statement in made.split(";")[:-1]:
        sql(target_url, statement)
    sql(
        target_url,
        "CREATE TABLE orders (id INT PRIMARY KEY, updated_at TIMESTAMP, increment_id BIGINT)",
    )
    script.run(readme_script(target=target_url))
    assert sql(target_url, "SELECT id, updated_at FROM orders ORDER BY id") == [
        (1, datetime(2025, 1, 1, 9)),
        (2, datetime(2025, 2, 2, 10)),
    ]


def test_the_suite_runs_on_a_users_database_and_drops_only_its_own_tables(firebird, script):
    def suite():
        chosen = ("tests/targets/test_conformance.py", "-k", "late_takeover or newest_attempt")
        options = ("-q", "-p", "no:cacheprovider", f"--target-url={url}")
        run = script.command(sys.executable, "-m", "pytest", *options, *chosen, cwd=ROOT)
        run.wait()
        return run.output

    url = firebird.new_database()
    assert "2 passed" in suite()
    create_table(url)
    assert "has the table loaded" in suite()
    assert numbers(url) == []
