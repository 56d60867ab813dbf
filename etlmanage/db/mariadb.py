"""MariaDB and MySQL."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from uuid import uuid4

from sqlalchemy import URL, ColumnClause, Connection, Insert, Table, TableClause, insert, update
from sqlalchemy.exc import DBAPIError

from etlmanage.db.server import IDLE_LIMIT, LOCK_WAIT, Fault, Server
from etlmanage.errors import Locked

_CODES = {
    1205: Fault.LOCKED,
    **dict.fromkeys((1020, 1213, 1614), Fault.CONFLICT),
    1146: Fault.NO_TABLE,
    **dict.fromkeys((0, 1021, 1040, 1053, 1114, 1927, 2002, 2003, 2006, 2013, 4031), Fault.OUTAGE),
}
_SCHEMA_LOCK = "CONCAT('etlmanage.', MD5(DATABASE()))"


class MariaDB(Server):
    name = "mariadb"
    driver = "mysql+pymysql"
    extra = "mysql"
    can_control = can_target = True
    ends_transaction = re.compile(
        Server.ends_transaction.pattern.replace("begin", r"begin(?!\s+not\s+atomic)")
        + r"|(alter|rename|truncate|lock|grant|revoke|analyze|optimize|repair|flush|xa)\b"
        + r"|(create(\s+or\s+replace)?|drop)\b(?!(\s+or\s+replace)?\s+temporary\b)",
        re.IGNORECASE,
    )

    def engine_options(self, url: URL, *, writes: bool) -> dict[str, Any]:
        options = {"max_overflow": -1, "pool_pre_ping": not writes}
        # Gap locks would make workers that share a table wait for each other.
        return {**options, "isolation_level": "READ COMMITTED"} if writes else options

    def fault(self, error: BaseException) -> Fault:
        return _CODES.get(error.args[0], Fault.OTHER) if error.args else Fault.OTHER

    def begin_control(self, connection: Connection, *, write: bool) -> None:
        if write:
            self._bound(connection, LOCK_WAIT, idle=True)
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")

    def release(self, connection: Connection, *, borrowed: bool) -> None:
        if borrowed:
            self._bound(connection, None)

    @contextmanager
    def schema_lock(self, connection: Connection, *, control: bool) -> Iterator[None]:
        # DDL commits here, so the lock must belong to the session.
        self._bound(connection, LOCK_WAIT)
        if not connection.exec_driver_sql(f"SELECT GET_LOCK({_SCHEMA_LOCK}, 60)").scalar():
            raise Locked("Another process has been changing the schema for a minute. Try again.")
        try:
            yield
            connection.commit()
        finally:
            connection.exec_driver_sql(f"SELECT RELEASE_LOCK({_SCHEMA_LOCK})")

    def insert_if_absent(self, table: Table) -> Insert:
        return insert(table).prefix_with("IGNORE")

    def begin_load(self, connection: Connection, lock_wait: float | None) -> None:
        # Inside an XA transaction the server refuses COMMIT and all that commits by itself.
        self._bound(connection, lock_wait)
        connection.info["etlmanage.xid"] = xid = f"'etlmanage-{uuid4().hex}'"
        connection.exec_driver_sql(f"XA START {xid}")

    def commit_load(self, connection: Connection) -> None:
        xid = connection.info["etlmanage.xid"]
        connection.exec_driver_sql(f"XA END {xid}")
        connection.exec_driver_sql(f"XA COMMIT {xid} ONE PHASE")
        del connection.info["etlmanage.xid"]
        connection.commit()

    def abort_load(self, connection: Connection) -> None:
        if xid := connection.info.pop("etlmanage.xid", None):
            with suppress(DBAPIError):  # a deadlock has ended it already
                connection.exec_driver_sql(f"XA END {xid}")
            connection.exec_driver_sql(f"XA ROLLBACK {xid}")

    def prepare(self, connection: Connection) -> None:
        # MySQL alone runs this comment. Its default bars temporary tables from XA transactions.
        with connection.connection.cursor() as cursor:  # type: ignore[attr-defined]
            cursor.execute("SET @etlmanage = NULL /*!80029 , xa_detach_on_prepare = OFF */")

    def tables_without_transactions(self, connection: Connection) -> frozenset[str]:
        found = connection.exec_driver_sql(
            "SELECT t.table_schema, t.table_name, t.table_schema = DATABASE()"
            " FROM information_schema.tables t"
            " JOIN information_schema.engines e ON e.engine = t.engine"
            " WHERE e.transactions <> 'YES' AND t.table_schema NOT IN"
            " ('mysql', 'information_schema', 'performance_schema', 'sys')"
        ).all()
        names = {f"{schema}.{name}" for schema, name, _ in found}
        return frozenset(map(str.lower, names | {name for _, name, here in found if here}))

    def stamp(
        self,
        connection: Connection,
        table: TableClause,
        column: ColumnClause[Any],
        id: int,
        rows: int,
    ) -> None:
        limit = {f"{connection.dialect.name}_limit": rows}
        stamp = update(table).where(column.is_(None)).values({column: id})
        connection.execute(stamp.with_dialect_options(**limit))

    @staticmethod
    def _bound(connection: Connection, seconds: float | None, *, idle: bool = False) -> None:
        if connection.info.get("etlmanage.wait", (None, False)) != (seconds, idle):
            wait = max(1, int(seconds)) if seconds else "DEFAULT"
            connection.exec_driver_sql(
                f"SET innodb_lock_wait_timeout = {wait}, lock_wait_timeout = {wait}"
                f" /*M! , idle_transaction_timeout = {IDLE_LIMIT if idle else 'DEFAULT'} */"
            )
            connection.info["etlmanage.wait"] = (seconds, idle)
