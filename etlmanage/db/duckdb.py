"""DuckDB, as a target."""

from __future__ import annotations

from typing import Any, NoReturn

from sqlalchemy import URL, Connection, CursorResult, Index, NullPool
from sqlalchemy.engine.cursor import FullyBufferedCursorFetchStrategy

from etlmanage.db.server import OWNED, Fault, Server
from etlmanage.errors import UsageError

_ENDINGS = ("commit", "rollback", "begin", "close")


def _refuse(*_: object) -> NoReturn:
    raise UsageError(f"The target's transaction cannot be ended here: {OWNED}.")


class DuckDB(Server):
    name = "duckdb"
    extra = "duckdb"
    can_target = embedded = True
    has_savepoints = False

    def engine_options(self, url: URL, *, writes: bool) -> dict[str, Any]:
        return {"poolclass": NullPool}  # an open connection locks every other process out

    def fault(self, error: BaseException) -> Fault:
        text = str(error)
        if "Could not set lock" in text:
            return Fault.LOCKED
        if "conflict" in text.lower():
            return Fault.CONFLICT
        missing = text.startswith("Catalog Error: Table") and "does not exist" in text
        return Fault.NO_TABLE if missing else Fault.OTHER

    def has_index(self, connection: Connection, index: Index) -> bool:
        return True  # it has none: DuckDB scans fast, and its indexes trip over repeated updates

    def kept(self, result: CursorResult[Any]) -> CursorResult[Any]:
        # A connection has one result at a time: the next statement would end this one in silence.
        if getattr(result, "cursor", None) is not None and result.returns_rows:
            result.cursor_strategy = FullyBufferedCursorFetchStrategy(result.cursor)
        return result

    def rows_changed(self, result: CursorResult[Any]) -> int:
        return int(result.one()[0])

    def begin_load(self, connection: Connection, lock_wait: float | None) -> None:
        connection.info["etlmanage.txid"] = self._transaction(connection)
        vars(connection.connection.driver_connection).update(dict.fromkeys(_ENDINGS, _refuse))

    def commit_load(self, connection: Connection) -> None:
        self.abort_load(connection)
        if self._transaction(connection) != connection.info["etlmanage.txid"]:
            raise UsageError(f"A statement ended the target's transaction, but {OWNED}.")
        connection.commit()

    def abort_load(self, connection: Connection) -> None:
        for name in _ENDINGS:
            vars(connection.connection.driver_connection).pop(name, None)

    def foreign_keys(self, connection: Connection, schema: str | None) -> dict[str, list[Any]]:
        return {}  # it cannot delete a parent and its child in one transaction in any order

    @staticmethod
    def _transaction(connection: Connection) -> object:
        return connection.exec_driver_sql("SELECT txid_current()").scalar()
