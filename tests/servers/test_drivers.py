"""Each driver works or is refused by name, and a database's error comes with fitting advice."""

from contextlib import suppress

import pytest
import sqlalchemy as sa

from etlmanage import CannotClear, ControlDb, DatabaseError, UsageError, job_instance
from tests.support import engine, sql
from tests.support.history import ok
from tests.support.loads import Boom, failing_at, ledger, load_one, load_windows
from tests.support.rows import numbers, put

pytestmark = pytest.mark.each_server

on_servers = pytest.mark.servers("postgresql", "mariadb")
OTHER_DRIVERS = {"psycopg2": "psycopg2", "mysqlconnector": "mysql.connector", "mysqldb": "MySQLdb"}


@pytest.mark.parametrize("driver", OTHER_DRIVERS)
def test_other_drivers_serve_as_control_database_and_target(driver, request, monkeypatch):
    pytest.importorskip(OTHER_DRIVERS[driver])
    server = request.getfixturevalue("postgres" if driver == "psycopg2" else "mariadb")
    plain = server.new_database()
    control, target = (
        url.replace("://", f"+{driver}://", 1) for url in (server.new_database(), plain)
    )
    monkeypatch.setenv("ETLMANAGE_URL", control)
    sql(plain, "CREATE TABLE loaded (n BIGINT, increment_id BIGINT)")
    with pytest.raises(Boom):
        load_windows(target, rows=failing_at(10))
    load_windows(sa.create_engine(target))
    ControlDb().replay("load", start=0, end=10)
    load_windows(target)
    with suppress(Boom), job_instance("chunks", target=target) as job:
        for chunk in job.chunks([30, 31], 1):
            put(job, chunk)
            if chunk == [31]:
                raise Boom

    def commits_each_row(item):
        for _ in range(3):
            try:
                item.dbapi.cursor().execute("INSERT INTO loaded VALUES (-1, 0)")
                item.dbapi.commit()
            except Exception:
                item.dbapi.rollback()

    with pytest.raises(UsageError, match="do not commit"):
        load_one(target, commits_each_row, "commits")
    assert numbers(plain) == list(range(31))
    assert [problem.job for problem in ControlDb().check()] == ["chunks", "commits", "commits"]


def test_an_untested_driver_is_refused_by_name_in_every_role(control_url):
    url = "postgresql+pg8000://etl@127.0.0.1:1/dwh"
    for given in (url, sa.create_engine(url)):
        for role in ("url", "target"):
            with (
                pytest.raises(UsageError, match=r"pg8000.*psycopg"),
                job_instance("a", **{role: given}),
            ):
                pass
        with pytest.raises(UsageError, match=r"pg8000.*psycopg"), job_instance("a") as job:
            job.offset_windows("ids", db=given, column="t.id", start=0)


@pytest.mark.servers("mariadb")
def test_the_schema_lock_needs_no_hash_function_and_fits_a_long_name(server):
    name = "d" * 64
    sql(server.admin_url(), f"CREATE DATABASE {name}")
    sent, control = [], engine(server.url(name, "admin"))
    sa.event.listen(control, "before_cursor_execute", lambda *event: sent.append(event[2]))
    try:
        ControlDb(control).upgrade()
    finally:
        server.drop_database(server.url(name))
    [lock] = [statement for statement in sent if "GET_LOCK" in statement]
    assert "MD5" not in lock.upper().replace("GET_LOCK", "")
    assert len(lock.split("'")[1]) <= 64


@on_servers
def test_a_role_that_may_not_create_the_receipts_is_told_how_a_dba_can(target, server):
    writer = server.new_role(target, "SELECT, INSERT, UPDATE, DELETE")
    with pytest.raises(DatabaseError, match="etl_receipt and etl_receipt_owner") as raised:
        load_windows(writer, 10)
    command = str(raised.value).rpartition("etlmanage ")[2].split()
    for statement in ok(*command).split(";")[:-1]:
        sql(target, statement)
    load_windows(writer, 10)
    assert numbers(target) == list(range(10))


@on_servers
@pytest.mark.empty_control
def test_a_role_that_may_not_migrate_is_told_who_can(control_url, server):
    with pytest.raises(DatabaseError, match="owner run: etlmanage db upgrade"):
        with job_instance("load", url=server.new_role(control_url, "SELECT, INSERT")):
            pass


@pytest.mark.servers("postgresql", "duckdb")
def test_an_aborted_transaction_is_named(target):
    def body(item):
        put(item, [1])
        with suppress(sa.exc.DBAPIError):
            item.connection.execute(sa.text("INSERT INTO loaded VALUES ('text', 1)"))

    with pytest.raises(DatabaseError, match=r"earlier statement failed.*begin_nested"):
        load_one(target, body)


@pytest.mark.servers("postgresql")
def test_a_constraint_that_fails_at_the_commit_is_named(target):
    sql(target, "ALTER TABLE loaded ADD UNIQUE (n) DEFERRABLE INITIALLY DEFERRED")
    with pytest.raises(DatabaseError, match="break a constraint"):
        load_one(target, lambda item: put(item, [1, 1]))


def test_a_pool_that_other_code_has_emptied_is_named(target):
    small = engine(target, poolclass=sa.QueuePool, pool_size=1, max_overflow=0, pool_timeout=0.1)
    with small.connect(), pytest.raises(DatabaseError, match="pool_size"):
        load_one(small, print)
    small.dispose()


def test_a_dropped_table_is_named(target):
    load_windows(target, 10)
    ControlDb().replay("load", increment=ledger("load")[0]["id"])
    sql(target, "DROP TABLE loaded")
    with pytest.raises(CannotClear, match="If it was dropped, create it again"):
        load_windows(target, 10)
    sql(target, "DROP TABLE etl_receipt")
    with pytest.raises(DatabaseError, match=r"(?i)etl_receipt.*restore it"):
        load_windows(target, 10)


@pytest.mark.parametrize("tables", [5, None, [5], b"orders"])
def test_tables_that_are_no_names_are_refused_with_an_example(tables):
    with pytest.raises(UsageError, match=r'tables=\["orders"\]'):
        job_instance("load", target="sqlite:///dwh.db", tables=tables)
