"""The transaction of a load on MariaDB."""

from __future__ import annotations

from contextlib import suppress
from uuid import uuid4

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from etlmanage.servers.mariadb.connections import set_timeouts
from etlmanage.servers.transaction import LoadTransaction

WRONG_XA_STATE = 1399
"""The code of the error for a statement that an XA transaction does not allow."""

# These count the statements in procedures, functions and triggers too.
_WRITE_COUNTERS = """
    SHOW SESSION STATUS WHERE variable_name IN (
        'Com_insert', 'Com_insert_select', 'Com_replace', 'Com_replace_select', 'Com_load',
        'Com_update', 'Com_update_multi', 'Com_delete', 'Com_delete_multi',
        'Com_create_table', 'Com_create_temporary_table', 'Com_drop_temporary_table')
"""


class MariaTransaction(LoadTransaction):
    """An XA transaction, inside which the server refuses COMMIT and all that commits by itself."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._xid: str | None = None
        """The open transaction's id, as SQL."""
        self._counters_at_begin: dict[str, int] = {}
        self._lasting_writes = 0

    def begin(self, lock_wait: float | None) -> None:
        set_timeouts(self.connection, lock_wait=lock_wait)
        xid = f"'etlmanage-{uuid4().hex}'"
        self.connection.exec_driver_sql(f"XA START {xid}")
        self._xid = xid
        self._counters_at_begin = self._read_counters()
        self.writes_at_begin = self._count_lasting_writes(self._counters_at_begin)

    def commit(self) -> None:
        self.connection.exec_driver_sql(f"XA END {self._xid}")
        self.connection.exec_driver_sql(f"XA COMMIT {self._xid} ONE PHASE")
        self._xid = None
        self.connection.commit()

    def unguard(self) -> None:
        xid = self._xid
        if xid is None:
            return
        self._xid = None
        with suppress(DBAPIError):  # a deadlock has ended it already
            self.connection.exec_driver_sql(f"XA END {xid}")
        self.connection.exec_driver_sql(f"XA ROLLBACK {xid}")

    def is_refusal(self, error: BaseException) -> bool:
        return bool(error.args) and error.args[0] == WRONG_XA_STATE

    def writes(self) -> object:
        return self._count_lasting_writes(self._read_counters())

    def is_dirty(self) -> bool:
        return self._read_counters() != self._counters_at_begin

    def _read_counters(self) -> dict[str, int]:
        rows = self.connection.exec_driver_sql(_WRITE_COUNTERS)
        return {name: int(count) for name, count in rows}

    def _count_lasting_writes(self, counters: dict[str, int]) -> int:
        """Count the session's statements that write.

        The count stands still while the session has a temporary table, which any write may be to.
        """
        created = counters.get("Com_create_temporary_table", 0)
        dropped = counters.get("Com_drop_temporary_table", 0)
        if created <= dropped:
            self._lasting_writes = sum(counters.values()) - created - dropped
        return self._lasting_writes
