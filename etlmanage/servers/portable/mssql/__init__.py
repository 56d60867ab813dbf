"""What the portable path knows of SQL Server, from its manual. No test has run it."""

from __future__ import annotations

import re
from contextlib import closing
from typing import TYPE_CHECKING

import sqlalchemy as sa

from etlmanage.servers.base import LOCK_WAIT
from etlmanage.servers.faults import Fault
from etlmanage.servers.portable import Portable, PortableTargetPart
from etlmanage.servers.portable.statements import ENDINGS
from etlmanage.servers.portable.transaction import FlaggedTransaction
from etlmanage.servers.sql_text import Syntax
from etlmanage.servers.transaction import ended_error

if TYPE_CHECKING:
    from etlmanage.servers.portable.columns import TableColumns
    from etlmanage.servers.portable.reads import PortableReader

_FAULTS = {
    1222: Fault.LOCKED,
    **dict.fromkeys((1205, 3960), Fault.CONFLICT),
    208: Fault.NO_TABLE,
    **dict.fromkeys((4060, 18456), Fault.NO_LOGIN),
    **dict.fromkeys((229, 230, 262), Fault.NO_RIGHT),
    **dict.fromkeys((1101, 1105, 1204, 9002), Fault.OUTAGE),  # out of space, or of locks
    **dict.fromkeys((20009, 40197, 40501, 40613), Fault.OUTAGE),  # FreeTDS's, and Azure's
}
_CODE = re.compile(r"^\((\d+), |\((\d+)\) \(SQL\w+\)")
"""Finds the code in the text of pymssql's errors, and of pyodbc's."""
_TO_SAVEPOINT = r"rollback\s+tran(saction)?[ \t]+[\w@\[]"
"""A rollback to a savepoint, for which T-SQL has no TO. The name cannot be a transaction's,
because a script cannot begin one."""


def _set_lock_timeout(connection: sa.Connection, seconds: float | None) -> None:
    if connection.info.get("etlmanage.wait") != seconds:
        milliseconds = int(seconds * 1000) if seconds else -1  # -1 is no limit
        connection.exec_driver_sql(f"SET LOCK_TIMEOUT {milliseconds}")
        connection.info["etlmanage.wait"] = seconds


class _Transaction(FlaggedTransaction):
    def limit_lock_waits(self, lock_wait: float | None) -> None:
        _set_lock_timeout(self.connection, lock_wait)

    def note_statement(self, sql: str) -> None:
        # Once the server has rolled back, as after a deadlock, pymssql begins no new transaction.
        # Each statement would commit by itself, and so would a receipt for the rows that are lost.
        if self.connection.dialect.driver == "pymssql":
            with closing(self.driver.cursor()) as cursor:
                cursor.execute("SELECT @@TRANCOUNT")
                open_transactions = cursor.fetchall()[0][0]
                if not open_transactions:
                    self.spoiled = ended_error()
                    raise self.spoiled
        super().note_statement(sql)


class _TargetPart(PortableTargetPart):
    syntax = Syntax(quoted_name=r'"(?:[^"]|"")*"|\[(?:[^\]]|\]\])*\]', nests_comments=True)
    errors_abort = False
    # Its DDL is part of the transaction.
    ends_transaction = re.compile(f"(?!{_TO_SAVEPOINT}){ENDINGS}", re.IGNORECASE)

    def transaction(self, connection: sa.Connection) -> FlaggedTransaction:
        return _Transaction(connection, self._server)


class SqlServer(Portable):
    name = "mssql"
    now = "SYSUTCDATETIME()", "DATEADD(second, {}, SYSUTCDATETIME())"
    loading = _TargetPart

    def columns(self, connection: sa.Connection, table: sa.TableClause) -> TableColumns:
        from etlmanage.servers.portable.mssql.columns import SqlServerColumns

        return SqlServerColumns(connection, table)

    def reader_class(self) -> type[PortableReader]:
        from etlmanage.servers.portable.mssql.columns import SqlServerReader

        return SqlServerReader

    def session_zone(self, connection: sa.Connection, owner: str) -> None:
        """Its sessions have none."""

    def fault(self, error: BaseException) -> Fault:
        if match := _CODE.search(str(error)):
            code = int(match[1] or match[2])
            if code in _FAULTS:
                return _FAULTS[code]
        return super().fault(error)

    def begin_read(self, connection: sa.Connection) -> None:
        _set_lock_timeout(connection, LOCK_WAIT)  # by default a reader waits for writers

    def release(self, connection: sa.Connection, *, borrowed: bool, was_open: bool) -> None:
        if borrowed:
            _set_lock_timeout(connection, None)

    def offline_dialect(self, backend: str) -> sa.Dialect:
        dialect = super().offline_dialect(backend)
        dialect.server_version_info = (13,)
        vars(dialect).update(deprecate_large_types=True, _supports_offset_fetch=True)
        return dialect


server = SqlServer()
