"""The transaction of a load on Firebird."""

from __future__ import annotations

from importlib import import_module

from etlmanage.servers.portable.firebird.connections import begin_read_committed
from etlmanage.servers.portable.transaction import FlaggedTransaction


class FirebirdTransaction(FlaggedTransaction):
    """A SELECT from a procedure may write, so the server's counts of rows are asked as well."""

    def limit_lock_waits(self, lock_wait: float | None) -> None:
        begin_read_committed(self.driver, lock_wait)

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
