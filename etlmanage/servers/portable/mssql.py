"""What the portable path knows of SQL Server, from its manual. No test has run it."""

from __future__ import annotations

import re

import sqlalchemy as sa

from etlmanage.servers.base import LOCK_WAIT, Fault
from etlmanage.servers.portable import ENDINGS, Portable, PortableLoading
from etlmanage.servers.portable.transaction import FlaggedTransaction

_CODES = {
    1222: Fault.LOCKED,
    **dict.fromkeys((1205, 3960), Fault.CONFLICT),
    208: Fault.NO_TABLE,
    **dict.fromkeys((4060, 18456), Fault.NO_LOGIN),
    **dict.fromkeys((229, 230, 262), Fault.NO_RIGHT),
    **dict.fromkeys((1101, 1105, 9002), Fault.OUTAGE),
}
_CODE = re.compile(r"\((\d+)\) \(SQL\w+\)")
"""As pyodbc gives it. pymssql's is the first argument."""


def _bound(connection: sa.Connection, seconds: float | None) -> None:
    if connection.info.get("etlmanage.wait") != seconds:
        connection.exec_driver_sql(f"SET LOCK_TIMEOUT {int(seconds * 1000) if seconds else -1}")
        connection.info["etlmanage.wait"] = seconds


class _Transaction(FlaggedTransaction):
    def start(self, lock_wait: float | None) -> None:
        _bound(self.connection, lock_wait)


class _Loading(PortableLoading):
    errors_abort = False
    ends_transaction = re.compile(ENDINGS, re.IGNORECASE)  # its DDL is part of the transaction

    def transaction(self, connection: sa.Connection) -> FlaggedTransaction:
        return _Transaction(connection, self._server)


class SqlServer(Portable):
    name = "mssql"
    now = "SYSUTCDATETIME()", "DATEADD(second, {}, SYSUTCDATETIME())"
    loading = _Loading

    def fault(self, error: BaseException) -> Fault:
        found = _CODE.search(str(error))
        code = int(found[1]) if found else next(iter(error.args), None)
        return (_CODES.get(code) if isinstance(code, int) else None) or super().fault(error)

    def begin_read(self, connection: sa.Connection) -> None:
        _bound(connection, LOCK_WAIT)  # by default a reader waits for writers

    def release(self, connection: sa.Connection, *, borrowed: bool) -> None:
        if borrowed:
            _bound(connection, None)

    def offline_dialect(self, backend: str) -> sa.Dialect:
        dialect = super().offline_dialect(backend)
        dialect.server_version_info = (13,)
        vars(dialect).update(deprecate_large_types=True, _supports_offset_fetch=True)
        return dialect


server = SqlServer()
