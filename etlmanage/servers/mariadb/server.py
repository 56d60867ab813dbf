"""MariaDB's `Server`, which is also MySQL's."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from sqlalchemy import URL, Connection, Insert, Select, Table, TableClause, insert

from etlmanage.errors import Locked
from etlmanage.servers.base import LOCK_WAIT, Server, range_template
from etlmanage.servers.control import ControlPart
from etlmanage.servers.faults import Constraint, Fault
from etlmanage.servers.mariadb.connections import set_timeouts
from etlmanage.servers.mariadb.target import MariaTargetPart
from etlmanage.servers.mariadb.transaction import WRONG_XA_STATE
from etlmanage.values.exact import Interval

if TYPE_CHECKING:
    from etlmanage.servers.probe import Probe
    from etlmanage.servers.reads import Reader
    from etlmanage.servers.snapshots import Snapshot
    from etlmanage.values.rules import Zone

_FAULT_BY_CODE: dict[object, Fault] = {
    1205: Fault.LOCKED,
    1020: Fault.CONFLICT,  # the row has changed since it was read
    1213: Fault.CONFLICT,  # a deadlock
    1614: Fault.CONFLICT,  # a deadlock has rolled the XA transaction back
    1146: Fault.NO_TABLE,
    1044: Fault.NO_LOGIN,  # no access to the database
    1046: Fault.NO_LOGIN,  # the URL names no database
    1045: Fault.NO_LOGIN,  # a wrong user or password
    1049: Fault.NO_LOGIN,  # no such database
    1698: Fault.NO_LOGIN,  # refused by a plugin that takes no password
    1036: Fault.NO_RIGHT,  # the table is read-only
    1142: Fault.NO_RIGHT,  # for a table
    1143: Fault.NO_RIGHT,  # for a column
    1227: Fault.NO_RIGHT,  # a global privilege is missing
    1290: Fault.NO_RIGHT,  # an option such as read_only forbids it
    0: Fault.OUTAGE,  # the driver has closed the connection
    1021: Fault.OUTAGE,  # the disk is full
    1040: Fault.OUTAGE,  # too many connections
    1053: Fault.OUTAGE,  # the server is shutting down
    1114: Fault.OUTAGE,  # the table is full
    1927: Fault.OUTAGE,  # the connection was killed
    2002: Fault.OUTAGE,  # cannot connect by a socket
    2003: Fault.OUTAGE,  # cannot connect to the host
    2006: Fault.OUTAGE,  # the server has gone away
    2013: Fault.OUTAGE,  # the connection was lost during a query
    4031: Fault.OUTAGE,  # MySQL has closed an idle connection
}
_CONSTRAINT_BY_CODE: dict[object, Constraint] = {
    1062: Constraint.UNIQUE,
    1586: Constraint.UNIQUE,
    1216: Constraint.FOREIGN_KEY,
    1217: Constraint.FOREIGN_KEY,
    1451: Constraint.FOREIGN_KEY,
    1452: Constraint.FOREIGN_KEY,
}


class MariaDB(Server):
    name = "mariadb"
    driver = "mysql+pymysql"
    drivers = ("pymysql", "mysqldb", "mysqlconnector")
    extra = "mysql"
    now = "UTC_TIMESTAMP(6)", "(UTC_TIMESTAMP(6) + INTERVAL {} SECOND)"
    control = ControlPart()
    target = MariaTargetPart()

    # As a source

    def probe(self, connection: Connection) -> Probe:
        from etlmanage.servers.mariadb.source import MariaProbe

        return MariaProbe(connection)

    def reader(
        self, connection: Connection, query: Select[Any], table: TableClause | None
    ) -> Reader:
        from etlmanage.servers.mariadb.reads import MariaReader

        return MariaReader(connection, query, table)

    def snapshot(self, connection: Connection) -> Snapshot:
        from etlmanage.servers.mariadb.snapshots import MariaSnapshot

        return MariaSnapshot(connection, self.reader)

    # Facts about a database

    def describe(self, connection: Connection) -> tuple[str | None, str | None]:
        description, folder = connection.exec_driver_sql(
            "SELECT CONCAT_WS(' ', @@hostname, @@port, @@datadir, DATABASE()), "
            "CONCAT_WS(' ', @@hostname, @@datadir, DATABASE())"
        ).one()
        return description, folder

    def session_zone(self, connection: Connection, owner: str) -> Zone:
        from etlmanage.servers.mariadb.session import session_zone

        return session_zone(connection, owner)

    # Errors

    def fault(self, error: BaseException) -> Fault:
        code = _error_code(error)
        if code == WRONG_XA_STATE and "ROLLBACK ONLY" in str(error):
            return Fault.ABORTED
        return _FAULT_BY_CODE.get(code, Fault.OTHER)

    def broken_constraint(self, error: BaseException) -> Constraint | None:
        return _CONSTRAINT_BY_CODE.get(_error_code(error))

    # Connections

    def engine_options(self, url: URL, *, writes: bool) -> dict[str, Any]:
        options: dict[str, Any] = {"max_overflow": -1, "pool_pre_ping": not writes}
        if writes:  # gap locks would make workers that share a table wait for each other
            options["isolation_level"] = "READ COMMITTED"
        return options

    def prepare(self, connection: Connection) -> None:
        # MySQL alone runs this comment. Its default bars temporary tables from XA transactions.
        with connection.connection.cursor() as cursor:  # type: ignore[attr-defined]
            cursor.execute("SET @etlmanage = NULL /*!80029 , xa_detach_on_prepare = OFF */")
        # A script may pass on what read() gave it, and an encoder is found by the exact type.
        encoders = getattr(connection.connection.driver_connection, "encoders", {})
        if timedelta in encoders:
            encoders[Interval] = encoders[timedelta]

    def disown(self, driver: Any) -> None:
        # An unbuffered cursor of PyMySQL reads its remaining rows when it is freed.
        if force_close := getattr(driver, "_force_close", None):
            force_close()

    def release(self, connection: Connection, *, borrowed: bool, was_open: bool) -> None:
        if borrowed:
            set_timeouts(connection, lock_wait=None)

    def autocommits(self, driver: Any) -> bool:
        if hasattr(driver, "get_autocommit"):
            return bool(driver.get_autocommit())
        return super().autocommits(driver)  # mysql-connector has an attribute

    # Transactions

    def begin(self, connection: Connection, *, write: bool) -> None:
        if write:
            set_timeouts(connection, lock_wait=LOCK_WAIT, limit_idling=True)
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")

    @contextmanager
    def schema_lock(self, connection: Connection, *, control: bool) -> Iterator[None]:
        set_timeouts(connection, lock_wait=LOCK_WAIT)
        # DDL commits here, so the lock must belong to the session.
        lock = _schema_lock_name(connection)
        if not connection.exec_driver_sql(f"SELECT GET_LOCK('{lock}', 60)").scalar():
            raise Locked("Another process has been changing the schema for a minute. Try again.")
        try:
            yield
            connection.commit()
        finally:
            connection.exec_driver_sql(f"SELECT RELEASE_LOCK('{lock}')").close()

    # Spelling SQL

    def insert_if_absent(self, table: Table) -> Insert:
        return insert(table).prefix_with("IGNORE")

    def time_range_template(self) -> str:
        return range_template("{column}", form="zoneless")


def _error_code(error: BaseException) -> object:
    return error.args[0] if error.args else None


def _schema_lock_name(connection: Connection) -> str:
    # Hashed here, because a lock's name has at most 64 characters, and MySQL may lack MD5().
    database = str(connection.exec_driver_sql("SELECT DATABASE()").scalar())
    digest = hashlib.md5(database.encode(), usedforsecurity=False).hexdigest()
    return f"etlmanage.{digest}"


server = MariaDB()
