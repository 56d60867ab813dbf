"""What the portable path knows of Firebird and of firebird-driver."""

from __future__ import annotations

import re
import signal
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from etlmanage.servers.base import LOCK_WAIT, Fault
from etlmanage.servers.portable import ENDINGS, Portable, PortableLoading
from etlmanage.servers.portable.transaction import FlaggedTransaction

if TYPE_CHECKING:
    from etlmanage.servers.portable.columns import TableColumns
    from etlmanage.servers.portable.reads import PortableReader
    from etlmanage.values.rules import Zone

_CODES = {335544510: Fault.LOCKED, 335544451: Fault.LOCKED, 335544352: Fault.NO_RIGHT}
"""The second is "update conflicts", which is also how a wait for a row times out."""


def _start(driver: Any, lock_wait: float | None) -> None:
    """The driver's default is a snapshot, which cannot update a row that was just committed."""
    api = import_module("firebird.driver")
    # By default it commits a transaction that is garbage collected, or that a begin() follows.
    driver.main_transaction.default_action = api.DefaultAction.ROLLBACK
    wait = max(1, int(lock_wait)) if lock_wait else -1
    driver.begin(api.tpb(api.Isolation.READ_COMMITTED_RECORD_VERSION, wait))


class _Transaction(FlaggedTransaction):
    """A SELECT from a procedure may write, so the server's counts of rows are asked as well."""

    def start(self, lock_wait: float | None) -> None:
        _start(self.driver, lock_wait)

    def begin(self, lock_wait: float | None) -> None:
        super().begin(lock_wait)
        self._changes_at_begin = self._changes()

    def is_dirty(self) -> bool:
        return super().is_dirty() or self._changes() != self._changes_at_begin

    def _changes(self) -> int:
        codes = import_module("firebird.driver").DbInfoCode
        kinds = (codes.INSERT_COUNT, codes.UPDATE_COUNT, codes.DELETE_COUNT)
        rows: int = sum(sum(self.driver.info.get_info(kind).values()) for kind in kinds)
        return rows - len(self._attempts)


class _Loading(PortableLoading):
    errors_abort = False
    ends_transaction = re.compile(rf"{ENDINGS}|set\s+transaction\b", re.IGNORECASE)

    def transaction(self, connection: sa.Connection) -> FlaggedTransaction:
        return _Transaction(connection, self._server)

    def keeps_snapshot(self, connection: sa.Connection) -> bool:
        return False


class Firebird(Portable):
    name = "firebird"
    loading = _Loading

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
        known = (_CODES[one] for one in getattr(error, "gds_codes", ()) if one in _CODES)
        return next(known, None) or super().fault(error)

    def prepare(self, connection: sa.Connection) -> None:
        driver: Any = connection.connection.driver_connection
        if not hasattr(driver, "terminate"):  # the dialect calls it to discard a connection
            type(driver).terminate = type(driver).close
        # On its first connection the client library takes these, to close all connections.
        for number in (signal.SIGTERM, signal.SIGINT):
            if callable(handler := signal.getsignal(number)):
                with suppress(ValueError):  # not on the main thread
                    signal.signal(number, handler)

    def begin_read(self, connection: sa.Connection) -> None:
        _start(connection.connection.driver_connection, LOCK_WAIT)

    def offline_dialect(self, backend: str) -> sa.Dialect:
        dialect: Any = super().offline_dialect(backend)
        dialect.server_version_info = (3, 0)  # it learns these two by connecting
        words = import_module("sqlalchemy_firebird.fb_info30").RESERVED_WORDS
        dialect.identifier_preparer.reserved_words = words
        return dialect  # type: ignore[no-any-return]


server = Firebird()
