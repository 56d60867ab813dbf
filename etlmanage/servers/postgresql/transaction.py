"""The transaction of a load on PostgreSQL, and the three guards that keep a script from ending it.

A cursor on the server fails any COMMIT. The driver refuses its own `commit()` and `rollback()`.
And after a ROLLBACK that was sent as text, the driver's cursors refuse all further statements.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from sqlalchemy import Connection

from etlmanage.servers.transaction import GUARD_MESSAGE, LoadTransaction, ended_error

# A WITH HOLD cursor is evaluated at COMMIT, and this one fails then. So no commit can pass, however
# it is sent, until `commit` has closed the cursor; and closing fails in any other transaction.
_DECLARE_GUARD = (
    "DECLARE etlmanage_guard CURSOR WITH HOLD FOR "
    f"SELECT ('{GUARD_MESSAGE}' || substr(random()::text, 1, 0))::int"
)
_WRITE_LOCKS = (
    "FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'relation'"
    " AND mode = 'RowExclusiveLock'"
)
_COUNT_WRITES = (
    "SELECT count(*), coalesce(sum(pg_stat_get_xact_tuples_inserted(relation)"
    " + pg_stat_get_xact_tuples_updated(relation)"
    f" + pg_stat_get_xact_tuples_deleted(relation)), 0) {_WRITE_LOCKS}"
    " AND (SELECT relkind = 'r' AND relpersistence <> 't' FROM pg_class WHERE oid = relation)"
)
# A write to a foreign table draws no transaction id here.
_IS_DIRTY = (
    "SELECT txid_current_if_assigned() IS NOT NULL OR EXISTS (SELECT FROM pg_foreign_table"
    f" WHERE ftrelid IN (SELECT relation {_WRITE_LOCKS}))"
)

_SENDING_METHODS = (
    "execute",
    "executemany",
    "stream",
    "copy",
    "copy_from",
    "copy_expert",
    "callproc",
)
"""The methods by which a cursor of psycopg or psycopg2 sends a statement."""

_deferred_begins: dict[int, Callable[[], None]] = {}
"""By the id of a driver's connection, the function that begins its next transaction."""


@cache
def _guarded_cursor_class(cursor_class: type) -> type:
    """Return a subclass whose cursors work only inside a transaction that is open already.

    Nothing stops the text ROLLBACK, and the driver would then begin one without a guard.
    """

    def guarded_method(name: str) -> Any:
        def method(cursor: Any, *args: Any, **kwargs: Any) -> Any:
            if begin := _deferred_begins.get(id(cursor.connection)):
                begin()
            if not cursor.connection.info.transaction_status:
                raise ended_error()
            return getattr(cursor_class, name)(cursor, *args, **kwargs)

        return method

    methods = {
        name: guarded_method(name) for name in _SENDING_METHODS if hasattr(cursor_class, name)
    }
    return type(cursor_class.__name__, (cursor_class,), methods)


class PostgresTransaction(LoadTransaction):
    """To the driver it is a two-phase transaction, whose `commit()` and `rollback()` it refuses."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._original_cursor_factory: Any = None
        self._guarded_cursor_factory: Any = None
        self._is_two_phase = False
        self.writes_at_begin = (0, 0)

    def begin(self, lock_wait: float | None) -> None:
        if not self.is_open():  # else a listener of the user's engine has begun it
            self.driver.tpc_begin("etlmanage")
            self._is_two_phase = True
        set_timeout = f"SET LOCAL lock_timeout = {int(lock_wait * 1000)};" if lock_wait else ""
        self.connection.exec_driver_sql(set_timeout + _DECLARE_GUARD)
        self._guard_cursors()

    def _guard_cursors(self) -> None:
        original: Any = self.driver.cursor_factory
        cursor_class: Any = original or type(self.driver.cursor())
        self._guarded_cursor_factory = _guarded_cursor_class(cursor_class)
        self._original_cursor_factory = original
        self.driver.cursor_factory = self._guarded_cursor_factory

    def begin_on_use(self, begin: Callable[[], None] | None) -> bool:
        driver = self.driver
        attributes = getattr(driver, "__dict__", {})  # psycopg2 has none, and no transaction()

        def transaction_after_begin(*args: Any, **kwargs: Any) -> Any:
            # Without this, the block would be a transaction of its own instead of a savepoint.
            # Beginning also puts the driver's own method back.
            _deferred_begins[id(driver)]()
            return driver.transaction(*args, **kwargs)

        if begin:
            _deferred_begins[id(driver)] = begin
            driver.cursor_factory = self._guarded_cursor_factory
            attributes["transaction"] = transaction_after_begin
        elif _deferred_begins.pop(id(driver), None):
            attributes.pop("transaction", None)
            driver.cursor_factory = self._original_cursor_factory
        return True

    def commit(self) -> None:
        self.connection.exec_driver_sql("CLOSE etlmanage_guard")
        if self._is_two_phase:
            self._is_two_phase = False
            self.driver.tpc_commit()  # in one phase, since nothing was prepared
        self.unguard()
        self.connection.commit()

    def unguard(self) -> None:
        if self.driver.cursor_factory is self._guarded_cursor_factory:
            self.driver.cursor_factory = self._original_cursor_factory
        self.allow_rollback()

    def allow_rollback(self) -> None:
        if self._is_two_phase:
            self._is_two_phase = False
            self.driver.tpc_rollback()

    def is_open(self) -> bool:
        return bool(self.driver.info.transaction_status)

    def is_refusal(self, error: BaseException) -> bool:
        return GUARD_MESSAGE in str(error) or "during a two-phase transaction" in str(error)

    def writes(self) -> object:
        return tuple(self.connection.exec_driver_sql(_COUNT_WRITES).one())

    def is_dirty(self) -> bool:
        return bool(self.connection.exec_driver_sql(_IS_DIRTY).scalar())

    def session_id(self) -> int:
        return int(self.connection.exec_driver_sql("SELECT pg_backend_pid()").one()[0])
