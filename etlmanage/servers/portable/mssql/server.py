"""SQL Server's `Server`."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import sqlalchemy as sa

from etlmanage.servers.base import LOCK_WAIT
from etlmanage.servers.faults import Fault
from etlmanage.servers.portable.mssql.connections import set_lock_timeout
from etlmanage.servers.portable.mssql.target import SqlServerTargetPart
from etlmanage.servers.portable.server import Portable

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


class SqlServer(Portable):
    name = "mssql"
    now = "SYSUTCDATETIME()", "DATEADD(second, {}, SYSUTCDATETIME())"
    target_class = SqlServerTargetPart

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
        set_lock_timeout(connection, LOCK_WAIT)  # by default a reader waits for writers

    def release(self, connection: sa.Connection, *, borrowed: bool, was_open: bool) -> None:
        if borrowed:
            set_lock_timeout(connection, None)

    def offline_dialect(self, backend: str) -> sa.Dialect:
        dialect = super().offline_dialect(backend)
        dialect.server_version_info = (13,)
        vars(dialect).update(deprecate_large_types=True, _supports_offset_fetch=True)
        return dialect


server = SqlServer()
