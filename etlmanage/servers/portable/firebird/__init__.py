"""What the portable path knows of Firebird and of firebird-driver."""

from __future__ import annotations

import re
import signal
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from etlmanage.servers.base import LOCK_WAIT
from etlmanage.servers.faults import Fault
from etlmanage.servers.portable import Portable, PortableTargetPart
from etlmanage.servers.portable.statements import ENDINGS
from etlmanage.servers.portable.transaction import FlaggedTransaction

if TYPE_CHECKING:
    from etlmanage.servers.portable.columns import TableColumns
    from etlmanage.servers.portable.reads import PortableReader
    from etlmanage.values.rules import Zone

_FAULTS = {
    335544510: Fault.LOCKED,
    335544451: Fault.LOCKED,  # "update conflicts", which is also how a wait for a row times out
    335544352: Fault.NO_RIGHT,
}


def _begin_read_committed(driver: Any, lock_wait: float | None) -> None:
    """Begin a transaction that sees each commit, and waits that long for a lock.

    The driver's default is a snapshot, which cannot update a row that was just committed.
    """
    api = import_module("firebird.driver")
    # By default it commits a transaction that is garbage collected, or that a begin() follows.
    driver.main_transaction.default_action = api.DefaultAction.ROLLBACK
    wait = max(1, int(lock_wait)) if lock_wait else -1  # -1 is no limit
    driver.begin(api.tpb(api.Isolation.READ_COMMITTED_RECORD_VERSION, wait))


class _Transaction(FlaggedTransaction):
    """A SELECT from a procedure may write, so the server's counts of rows are asked as well."""

    def limit_lock_waits(self, lock_wait: float | None) -> None:
        _begin_read_committed(self.driver, lock_wait)

    def begin(self, lock_wait: float | None) -> None:
        super().begin(lock_wait)
        self._rows_changed_at_begin = self._rows_changed()

    def is_dirty(self) -> bool:
        return super().is_dirty() or self._rows_changed() != self._rows_changed_at_begin

    def _rows_changed(self) -> int:
        """The server's count of the rows that this connection has changed, less the open flags."""
        codes = import_module("firebird.driver").DbInfoCode
        kinds = (codes.INSERT_COUNT, codes.UPDATE_COUNT, codes.DELETE_COUNT)
        rows: int = sum(sum(self.driver.info.get_info(kind).values()) for kind in kinds)
        return rows - len(self._own_flags)


class _TargetPart(PortableTargetPart):
    errors_abort = False
    ends_transaction = re.compile(rf"{ENDINGS}|set\s+transaction\b", re.IGNORECASE)

    def transaction(self, connection: sa.Connection) -> FlaggedTransaction:
        return _Transaction(connection, self._server)

    def keeps_snapshot(self, connection: sa.Connection) -> bool:
        return False


class Firebird(Portable):
    name = "firebird"
    loading = _TargetPart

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
        _begin_read_committed(connection.connection.driver_connection, LOCK_WAIT)

    def offline_dialect(self, backend: str) -> sa.Dialect:
        dialect: Any = super().offline_dialect(backend)
        dialect.server_version_info = (3, 0)  # it learns these two by connecting
        words = import_module("sqlalchemy_firebird.fb_info30").RESERVED_WORDS
        dialect.identifier_preparer.reserved_words = words
        return dialect  # type: ignore[no-any-return]


server = Firebird()
