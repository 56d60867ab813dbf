"""What the drivers of SQL Server and Oracle are known to do, acted out on SQLite."""

import sqlite3
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from etlmanage import UsageError
from etlmanage.servers import server_named
from etlmanage.servers.faults import Fault

MSSQL = server_named("mssql")


class Cursor(sqlite3.Cursor):
    def execute(self, sql, *values):
        open_ones = str(int(self.connection.in_transaction))
        return super().execute(sql.replace("@@TRANCOUNT", open_ones), *values)

    def callproc(self, name):
        self.execute("INSERT INTO t DEFAULT VALUES")


class Pymssql(sqlite3.Connection):
    """With `isolation_level=None` it too begins no transaction by itself."""

    def cursor(self):
        return super().cursor(Cursor)

    def autocommit(self, status):
        self.rollback()


@pytest.fixture
def db():
    engine = sa.create_engine(
        "sqlite://", connect_args={"factory": Pymssql, "isolation_level": None}
    )
    engine.dialect.driver = "pymssql"
    with engine.connect() as connection:
        connection.exec_driver_sql("CREATE TABLE t (n INT)")
        connection.exec_driver_sql("BEGIN")
        yield connection
    engine.dispose()


def test_nothing_is_sent_by_pymssql_once_the_server_has_rolled_back(db):
    load, add = MSSQL.target.transaction(db), "INSERT INTO t DEFAULT VALUES"
    dbapi = load.handed_out(load.driver)
    db.exec_driver_sql(add)
    assert next(dbapi.cursor().execute("SELECT count(*) FROM t")) == (1,)
    with pytest.raises(UsageError, match="would end"):
        dbapi.autocommit(True)
    load.driver.rollback()  # as for the victim of a deadlock
    for send in (db.exec_driver_sql, dbapi.cursor().execute, dbapi.cursor().callproc):
        with pytest.raises(UsageError, match="Its work is lost"):
            send(add)
    assert load.spoiled and load.driver.execute("SELECT * FROM t").fetchall() == []


def test_a_missing_row_count_is_not_taken_for_a_takeover():
    with pytest.raises(UsageError, match="NOCOUNT"):
        MSSQL.target.rows_changed(SimpleNamespace(rowcount=-1))


def test_t_sql_may_roll_back_to_a_savepoint_and_no_further():
    ends = MSSQL.target.ends_transaction.match
    assert not any(map(ends, ["ROLLBACK TRAN here", "rollback transaction @name", "DROP TABLE t"]))
    assert all(map(ends, ["ROLLBACK", "ROLLBACK TRANSACTION;", "ROLLBACK TRAN\nSELECT 1"]))


def test_errors_are_known_in_the_form_that_each_driver_gives_them():
    for name, args, fault in [
        ("mssql", (1205, b"deadlocked"), Fault.CONFLICT),
        ("mssql", ((18456, b"Login failed"),), Fault.NO_LOGIN),  # pymssql's, on connecting
        ("mssql", ("42000", "[42000] timed out (1222) (SQLExecDirectW)"), Fault.LOCKED),
        ("mssql", ("08001", "[08001] no server (2) (SQLDriverConnect)"), Fault.OUTAGE),
        ("mssql", (102, b"syntax"), Fault.OTHER),
        ("oracle", ("ORA-00942: no such table",), Fault.NO_TABLE),
        ("oracle", ("ORA-41900: missing INSERT privilege",), Fault.NO_RIGHT),
        ("oracle", ("DPY-6005: cannot connect",), Fault.OUTAGE),
    ]:
        assert server_named(name).fault(Exception(*args)) is fault, args
