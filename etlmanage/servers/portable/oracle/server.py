"""Oracle's `Server`."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import sqlalchemy as sa

from etlmanage.servers.faults import Fault
from etlmanage.servers.portable.oracle.target import OracleTargetPart
from etlmanage.servers.portable.server import Portable

if TYPE_CHECKING:
    from etlmanage.servers.portable.columns import TableColumns
    from etlmanage.servers.portable.reads import PortableReader

_FAULTS = {
    **dict.fromkeys((54, 2049, 4021, 30006), Fault.LOCKED),
    **dict.fromkeys((60, 8177), Fault.CONFLICT),
    942: Fault.NO_TABLE,
    1017: Fault.NO_LOGIN,
    **dict.fromkeys((1031, 1950, 41900), Fault.NO_RIGHT),
    **dict.fromkeys((1536, 1652, 1653, 1654, 1688, 1691, 30036), Fault.OUTAGE),  # out of space
    **dict.fromkeys((1013, 1033, 1034, 1090, 12514, 12541), Fault.OUTAGE),  # cancelled, or away
}


class Oracle(Portable):
    name = "oracle"
    now = "SYS_EXTRACT_UTC(SYSTIMESTAMP)", "(SYS_EXTRACT_UTC(SYSTIMESTAMP) + {} / 86400)"
    target_class = OracleTargetPart

    def columns(self, connection: sa.Connection, table: sa.TableClause) -> TableColumns:
        from etlmanage.servers.portable.oracle.columns import OracleColumns

        return OracleColumns(connection, table)

    def reader_class(self) -> type[PortableReader]:
        from etlmanage.servers.portable.oracle.columns import OracleReader

        return OracleReader

    def fault(self, error: BaseException) -> Fault:
        if str(error).startswith("DPY-6005"):  # python-oracledb could not connect
            return Fault.OUTAGE
        match = re.match(r"ORA-(\d+)", str(error))
        return _FAULTS.get(int(match[1]), Fault.OTHER) if match else Fault.OTHER

    def offline_dialect(self, backend: str) -> sa.Dialect:
        dialect = super().offline_dialect(backend)
        dialect.supports_native_boolean = False  # before version 23
        return dialect


server = Oracle()
