"""MariaDB and MySQL."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import islice
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from sqlalchemy import (
    URL,
    ColumnClause,
    Connection,
    CursorResult,
    Insert,
    Select,
    Table,
    TableClause,
    insert,
    update,
)
from sqlalchemy.exc import DBAPIError

from etlmanage.errors import Locked
from etlmanage.servers.base import (
    IDLE_LIMIT,
    LOCK_WAIT,
    Constraint,
    Control,
    Fault,
    Loading,
    Server,
    within,
)
from etlmanage.servers.sql_text import NamePart, Syntax
from etlmanage.servers.transaction import LoadTransaction
from etlmanage.values.exact import Interval

if TYPE_CHECKING:
    from etlmanage.servers.inserts import Inserter
    from etlmanage.servers.probe import Probe
    from etlmanage.servers.reads import Reader
    from etlmanage.values.rules import Zone

_CODES: dict[object, Fault] = {
    1205: Fault.LOCKED,
    **dict.fromkeys((1020, 1213, 1614), Fault.CONFLICT),
    1146: Fault.NO_TABLE,
    **dict.fromkeys((1044, 1045, 1049, 1698), Fault.NO_LOGIN),
    **dict.fromkeys((1036, 1142, 1143, 1227, 1290), Fault.NO_RIGHT),
    **dict.fromkeys((0, 1021, 1040, 1053, 1114, 1927, 2002, 2003, 2006, 2013, 4031), Fault.OUTAGE),
}
_WRONG_XA_STATE = 1399
# These count the statements in procedures, functions and triggers too.
_WRITES = """
    SHOW SESSION STATUS WHERE variable_name IN (
        'Com_insert', 'Com_insert_select', 'Com_replace', 'Com_replace_select', 'Com_load',
        'Com_update', 'Com_update_multi', 'Com_delete', 'Com_delete_multi',
        'Com_create_table', 'Com_create_temporary_table', 'Com_drop_temporary_table')
"""
_WRITTEN_TABLE = re.compile(
    r"(?:(?:insert|replace|update|delete)(?:\s+(?:low_priority|high_priority|delayed|quick|ignore"
    r"|into|from)\b)*|load\s+data\b.*?\binto\s+table)\s*((?:`[^`]+`|[\w$.])+)",
    re.IGNORECASE | re.DOTALL,
)
_CROSSING_KEYS = """
    SELECT DISTINCT constraint_schema FROM information_schema.referential_constraints
    WHERE unique_constraint_schema <> constraint_schema
"""

_BROKEN: dict[object, Constraint] = {
    **dict.fromkeys((1062, 1586), Constraint.UNIQUE),
    **dict.fromkeys((1216, 1217, 1451, 1452), Constraint.FOREIGN_KEY),
}


def _code(error: BaseException) -> object:
    return error.args[0] if error.args else None


def _bound(connection: Connection, seconds: float | None, *, idle: bool = False) -> None:
    if connection.info.get("etlmanage.wait", (None, False)) != (seconds, idle):
        wait = max(1, int(seconds)) if seconds else "DEFAULT"
        connection.exec_driver_sql(
            f"SET innodb_lock_wait_timeout = {wait}, lock_wait_timeout = {wait}"
            f" /*M! , idle_transaction_timeout = {IDLE_LIMIT if idle else 'DEFAULT'} */"
        )
        connection.info["etlmanage.wait"] = (seconds, idle)


class _Transaction(LoadTransaction):
    """Inside an XA transaction the server refuses COMMIT and all that commits by itself."""

    _xid: str | None = None
    _writes = 0

    def begin(self, lock_wait: float | None) -> None:
        _bound(self.connection, lock_wait)
        xid = f"'etlmanage-{uuid4().hex}'"
        self.connection.exec_driver_sql(f"XA START {xid}")
        self._xid = xid
        self._counts_at_begin = self._counts()
        self.writes_at_begin = self._lasting(self._counts_at_begin)

    def commit(self) -> None:
        self.connection.exec_driver_sql(f"XA END {self._xid}")
        self.connection.exec_driver_sql(f"XA COMMIT {self._xid} ONE PHASE")
        self._xid = None
        self.connection.commit()

    def unguard(self) -> None:
        xid, self._xid = self._xid, None
        if xid:
            with suppress(DBAPIError):  # a deadlock has ended it already
                self.connection.exec_driver_sql(f"XA END {xid}")
            self.connection.exec_driver_sql(f"XA ROLLBACK {xid}")

    def is_refusal(self, error: BaseException) -> bool:
        return _code(error) == _WRONG_XA_STATE

    def writes(self) -> object:
        return self._lasting(self._counts())

    def is_dirty(self) -> bool:
        return self._counts() != self._counts_at_begin

    def _counts(self) -> dict[str, int]:
        return {name: int(count) for name, count in self.connection.exec_driver_sql(_WRITES)}

    def _lasting(self, counts: dict[str, int]) -> int:
        """It stands still while the session has a temporary table, which any write may be to."""
        made, dropped = (
            counts.get(f"Com_{what}_temporary_table", 0) for what in ("create", "drop")
        )
        if made <= dropped:
            self._writes = sum(counts.values()) - made - dropped
        return self._writes


class _Fetched:
    """Stands in for a streaming cursor, with the rows that it had left."""

    def __init__(self, cursor: Any) -> None:
        self._rows = iter(cursor.fetchall())
        self.close = cursor.close

    def fetchmany(self, size: int | None) -> list[Any]:
        return list(islice(self._rows, size))

    def fetchall(self) -> list[Any]:
        return self.fetchmany(None)


class _Loading(Loading):
    enforces_foreign_keys = "SELECT @@foreign_key_checks"
    ends_transaction = re.compile(
        Loading.ends_transaction.pattern.replace("begin", r"begin(?!\s+not\s+atomic)")
        + r"|(alter|rename|truncate|lock|grant|revoke|analyze|optimize|repair|flush|xa)\b"
        + r"|(create(\s+or\s+replace)?|drop)\b(?!(\s+or\s+replace)?\s+temporary\b)",
        re.IGNORECASE,
    )

    syntax = Syntax(
        literal=r"'(?:[^'\\]|''|\\.)*'",
        # In double quotes stands a literal or, with ANSI_QUOTES, a name.
        quoted_name=r'`(?:[^`]|``)*`|"(?:[^"\\]|""|\\.)*"',
        # What stands between /*! and */ is run, so only those marks are passed over.
        line_comment=r"(?:--(?=\s)|#)[^\n]*|/\*M?!\d*|\*/(?!\*)",
    )

    def identify(self, connection: Connection, name: Sequence[NamePart]) -> object:
        asked = connection.exec_driver_sql("SELECT DATABASE(), @@lower_case_table_names")
        current, ignores_case = asked.one()
        *above, table = (part.text for part in name)
        schema = above.pop() if above else None
        qualified = f"{schema or current}.{table}"
        return qualified.lower() if ignores_case else qualified

    def transaction(self, connection: Connection) -> LoadTransaction:
        return _Transaction(connection)

    def inserter(self, connection: Connection, table: TableClause) -> Inserter:
        from etlmanage.servers.mariadb.inserts import MariaInserter

        return MariaInserter(connection, table)

    def keeps_snapshot(self, connection: Connection) -> bool:
        return "COMMITTED" not in connection.get_isolation_level()

    def finish_stream(self, result: CursorResult[Any]) -> None:
        if result.cursor is not None:  # the driver would throw the remaining rows away
            rest: Any = _Fetched(result.cursor)
            result.cursor = rest

    def schemas_with_foreign_keys(self, connection: Connection) -> list[str]:
        return list(connection.exec_driver_sql(_CROSSING_KEYS).scalars())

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

    def written_table(self, sql: str, at: int) -> str | None:
        found = _WRITTEN_TABLE.match(sql, at)
        return found[1].replace("`", "") if found else None


class MariaDB(Server):
    name = "mariadb"
    driver = "mysql+pymysql"
    drivers = ("pymysql", "mysqldb", "mysqlconnector")
    extra = "mysql"
    now = "UTC_TIMESTAMP(6)", "(UTC_TIMESTAMP(6) + INTERVAL {} SECOND)"
    control, target = Control(), _Loading()

    def engine_options(self, url: URL, *, writes: bool) -> dict[str, Any]:
        options = {"max_overflow": -1, "pool_pre_ping": not writes}
        # Gap locks would make workers that share a table wait for each other.
        return {**options, "isolation_level": "READ COMMITTED"} if writes else options

    def fault(self, error: BaseException) -> Fault:
        if _code(error) == _WRONG_XA_STATE and "ROLLBACK ONLY" in str(error):
            return Fault.ABORTED
        return _CODES.get(_code(error), Fault.OTHER)

    def broken_constraint(self, error: BaseException) -> Constraint | None:
        return _BROKEN.get(_code(error))

    def begin(self, connection: Connection, *, write: bool) -> None:
        if write:
            _bound(connection, LOCK_WAIT, idle=True)
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")

    def release(self, connection: Connection, *, borrowed: bool, was_open: bool) -> None:
        if borrowed:
            _bound(connection, None)

    @contextmanager
    def schema_lock(self, connection: Connection, *, control: bool) -> Iterator[None]:
        # DDL commits here, so the lock must belong to the session.
        _bound(connection, LOCK_WAIT)
        # Hashed, because a lock's name has at most 64 characters, and MySQL may lack MD5().
        database = str(connection.exec_driver_sql("SELECT DATABASE()").scalar()).encode()
        name = f"'etlmanage.{hashlib.md5(database, usedforsecurity=False).hexdigest()}'"
        if not connection.exec_driver_sql(f"SELECT GET_LOCK({name}, 60)").scalar():
            raise Locked("Another process has been changing the schema for a minute. Try again.")
        try:
            yield
            connection.commit()
        finally:
            connection.exec_driver_sql(f"SELECT RELEASE_LOCK({name})").close()

    def insert_if_absent(self, table: Table) -> Insert:
        return insert(table).prefix_with("IGNORE")

    def describe(self, connection: Connection) -> tuple[str | None, str | None]:
        description, folder = connection.exec_driver_sql(
            "SELECT CONCAT_WS(' ', @@hostname, @@port, @@datadir, DATABASE()), "
            "CONCAT_WS(' ', @@hostname, @@datadir, DATABASE())"
        ).one()
        return description, folder

    def disown(self, driver: Any) -> None:
        # An unbuffered cursor of PyMySQL reads its remaining rows when it is freed.
        getattr(driver, "_force_close", lambda: None)()

    def prepare(self, connection: Connection) -> None:
        # MySQL alone runs this comment. Its default bars temporary tables from XA transactions.
        with connection.connection.cursor() as cursor:  # type: ignore[attr-defined]
            cursor.execute("SET @etlmanage = NULL /*!80029 , xa_detach_on_prepare = OFF */")
        # A script may pass on what read() gave it, and an encoder is found by the exact type.
        encoders = getattr(connection.connection.driver_connection, "encoders", {})
        if timedelta in encoders:
            encoders[Interval] = encoders[timedelta]

    def probe(self, connection: Connection) -> Probe:
        from etlmanage.servers.mariadb.source import ServerProbe

        return ServerProbe(connection)

    def reader(
        self, connection: Connection, query: Select[Any], table: TableClause | None
    ) -> Reader:
        from etlmanage.servers.mariadb.reads import MariaReader

        return MariaReader(connection, query, table)

    def session_zone(self, connection: Connection, owner: str) -> Zone:
        from etlmanage.servers.mariadb.session import session_zone

        return session_zone(connection, owner)

    def autocommits(self, driver: Any) -> bool:
        getter = getattr(driver, "get_autocommit", None)  # mysql-connector has the attribute
        return bool(getter()) if getter else super().autocommits(driver)

    def time_between(self) -> str:
        return within("{column}", "zoneless")


server = MariaDB()
