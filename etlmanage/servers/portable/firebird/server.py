"""Firebird's `Server`."""

from __future__ import annotations

import signal
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from etlmanage.servers.base import LOCK_WAIT
from etlmanage.servers.faults import Fault
from etlmanage.servers.portable.firebird.connections import begin_read_committed
from etlmanage.servers.portable.firebird.target import FirebirdTargetPart
from etlmanage.servers.portable.server import Portable

if TYPE_CHECKING:
    from etlmanage.servers.portable.columns import TableColumns
    from etlmanage.servers.portable.reads import PortableReader
    from etlmanage.values.rules import Zone

_FAULTS = {
    335544510: Fault.LOCKED,
    335544451: Fault.LOCKED,  # "update conflicts", which is also how a wait for a row times out
    335544352: Fault.NO_RIGHT,
}


class Firebird(Portable):
    name = "firebird"
    target_class = FirebirdTargetPart

    def columns(self, connection: sa.Connection, table: sa.TableClause) -> TableColumns:
        from etlmanage.servers.portable.firebird.columns import FirebirdColumns

        return FirebirdColumns(connection, table)

    def reader_class(self) -> type[PortableReader]:
        from etlmanage.servers.portable.firebird.columns import FirebirdReader

        return FirebirdReader

    def session_zone(self, connection: sa.Connection, owner: str) -> Zone | None:
        has_zones = (connection.dialect.server_version_info or ()) >= (4,)
        return super().session_zone(connection, owner) if has_zones else None

    def fault(self, error: BaseException) -> Fault:
        for code in getattr(error, "gds_codes", ()):
            if code in _FAULTS:
                return _FAULTS[code]
        return super().fault(error)

    def prepare(self, connection: sa.Connection) -> None:
        driver: Any = connection.connection.driver_connection
        if not hasattr(driver, "terminate"):  # the dialect calls it to discard a connection
            type(driver).terminate = type(driver).close
        # On its first connection the client library takes these signals, to close all
        # connections. Setting Python's handlers again takes them back.
        for number in (signal.SIGTERM, signal.SIGINT):
            handler = signal.getsignal(number)
            if callable(handler):
                with suppress(ValueError):  # not on the main thread
                    signal.signal(number, handler)

    def begin_read(self, connection: sa.Connection) -> None:
        begin_read_committed(connection.connection.driver_connection, LOCK_WAIT)

    def offline_dialect(self, backend: str) -> sa.Dialect:
        dialect: Any = super().offline_dialect(backend)
        dialect.server_version_info = (3, 0)  # it learns these two by connecting
        words = import_module("sqlalchemy_firebird.fb_info30").RESERVED_WORDS
        dialect.identifier_preparer.reserved_words = words
        return dialect  # type: ignore[no-any-return]


server = Firebird()
