"""The connection that a job is handed: it does everything but end its transaction."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any, NoReturn

from sqlalchemy import (
    Connection,
    CursorResult,
    Engine,
    PoolProxiedConnection,
    ReleaseSavepointClause,
    Result,
    RollbackToSavepointClause,
    SavepointClause,
    TextClause,
    event,
)
from sqlalchemy.exc import DBAPIError
from sqlalchemy.sql.ddl import ExecutableDDLElement

from etlmanage.errors import UsageError
from etlmanage.servers import server_of
from etlmanage.servers.base import Fault
from etlmanage.servers.transaction import ended, refusal
from etlmanage.targets.sql.keys.own_inserts import KeyedTables
from etlmanage.targets.sql.sessions import Sessions

_SAVEPOINTS = (SavepointClause, RollbackToSavepointClause, ReleaseSavepointClause)
_COMMENTS = re.compile(r"(\s+|--[^\n]*|/\*.*?\*/|\()*", re.DOTALL)
_ONLY_READS = re.compile(r"(?is)[\s(]*select\b(?!.*\binto\b)(?=.*\bfrom\b).*")


class TargetConnection(Connection):
    """A SQLAlchemy connection in a transaction that etlmanage commits together with the receipt.

    The checks here give early, clear errors. What makes a stray commit impossible is each server's
    own guard (`LoadTransaction`).
    """

    __module__ = Connection.__module__  # Polars knows a connection by its class's module

    def __init__(self, engine: Engine, connection: PoolProxiedConnection | None = None) -> None:
        self.guarded = False
        super().__init__(engine, connection)
        self._server = server_of(self).target
        self.load_transaction = self._server.transaction(self)
        self.sessions = Sessions(lambda: self.changed_rows is False)
        self.unsafe_tables: frozenset[str] = frozenset()
        self.changed_rows: bool | None = None
        """True once a statement has reported a row count; False if a savepoint undid the last."""
        self.was_written = False
        """Whether the script may have written through it."""
        self.described: dict[object, Any] = {}
        """What is known of tables, until the script sends a statement that may change one."""
        self._keyed_tables: KeyedTables | None = None
        self._ended_by: BaseException | None = None
        self._stream: CursorResult[Any] | None = None
        self._pid = os.getpid()
        self._begin_later: Callable[[], None] | None = None

    @property
    def dbapi(self) -> Any:
        """The driver's own connection, in the same transaction: for COPY and the like."""
        self.was_written = True
        return self.load_transaction.handed_out(super().connection.driver_connection)

    @property
    def connection(self) -> PoolProxiedConnection:
        pooled = super().connection
        return self.load_transaction.handed_out(pooled) if self.guarded else pooled

    @property
    def keyed_tables(self) -> KeyedTables | None:
        """The tables that the script may not insert into."""
        return self._keyed_tables

    @keyed_tables.setter
    def keyed_tables(self, tables: KeyedTables | None) -> None:
        if tables and not self._keyed_tables:
            # Only there is a statement final, with its CTEs and its translated schemas.
            event.listen(self, "before_cursor_execute", TargetConnection._screen_keyed)
        self._keyed_tables = tables

    def sleep(self, begin: Callable[[], None] | None) -> None:
        """Call that before the next use or, if the driver could be used unseen, at once."""
        if self.load_transaction.begin_on_use(begin and self.wake):
            self._begin_later = begin
        elif begin:
            begin()

    def wake(self) -> None:
        if begin := self._begin_later:
            self.sleep(None)
            try:
                begin()
            except BaseException:
                self.sleep(begin)  # or what follows would run unguarded
                raise

    def begin(self) -> Any:
        return self._refuse("begin()") if self.guarded else super().begin()

    def commit(self) -> None:
        return self._refuse("commit()") if self.guarded else super().commit()

    def rollback(self) -> None:
        return self._refuse("rollback()", spoil=True) if self.guarded else super().rollback()

    def close(self) -> None:
        """Does nothing, so that `with increment.connection as connection:` is harmless."""

    def execute(self, statement: Any, *args: Any, **kwargs: Any) -> Any:
        if self.guarded:
            self.require_transaction()
            if isinstance(statement, TextClause):
                self._screen(statement.text)
            elif isinstance(statement, ExecutableDDLElement):
                self._screen(str(statement.compile(dialect=self.dialect)))
            elif isinstance(statement, _SAVEPOINTS):  # MariaDB gives these a row count too
                undoes = isinstance(statement, RollbackToSavepointClause)
                changed = False if undoes else self.changed_rows
                result = self._send(super().execute, statement, *args, **kwargs)
                self.changed_rows = changed
                return result
            elif getattr(statement, "is_dml", False):
                self.screen_table(getattr(statement.table, "fullname", ""))
        return self._send(super().execute, statement, *args, **kwargs)

    def exec_driver_sql(self, statement: str, *args: Any, **kwargs: Any) -> Any:
        if self.guarded:
            self.require_transaction()
            self._screen(statement)
        return self._send(super().exec_driver_sql, statement, *args, **kwargs)

    def scalar(self, statement: Any, *args: Any, **kwargs: Any) -> Any:
        """SQLAlchemy's own does not go through `execute`."""
        result = self.execute(statement, *args, **kwargs)
        return result.scalar() if isinstance(result, Result) else result

    def require_transaction(self) -> None:
        """Raise unless the load's transaction is still open, and this process's to use."""
        if os.getpid() != self._pid:
            raise UsageError(
                "This connection belongs to the parent of this forked process. For work in other "
                "processes, use job.map() or job.partitions() with an executor."
            )
        self.wake()
        if not self.invalidated and not self.load_transaction.is_open():
            raise ended(self._ended_by)

    def _rollback_impl(self) -> None:
        if self.guarded:  # an ORM session's, after a failed flush
            self.load_transaction.allow_rollback()
        super()._rollback_impl()

    def _rollback_to_savepoint_impl(self, name: str) -> None:
        try:
            super()._rollback_to_savepoint_impl(name)
        except DBAPIError as error:
            # On MariaDB a deadlock ends the whole transaction. That error is the one to tell.
            if not self._follows_conflict(error):
                raise

    def _follows_conflict(self, error: BaseException) -> bool:
        server, driver_error = server_of(self), self.dialect.loaded_dbapi.Error
        cause = error.__context__
        while cause is not None:
            if isinstance(cause, driver_error) and server.fault(cause) is Fault.CONFLICT:
                return True
            cause = cause.__context__
        return False

    def _send(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        stream, self._stream = self._stream, None
        if stream is not None:
            self._server.finish_stream(stream)
        try:
            result = method(*args, **kwargs)
        except DBAPIError as error:
            if not self.invalidated and not self.load_transaction.is_open():
                self._ended_by = error.orig
            raise
        if self.guarded and isinstance(result, CursorResult):
            self.was_written |= not _ONLY_READS.fullmatch(result.context.statement or "")
            if not result.returns_rows:
                self.described.clear()
                self.changed_rows = result.rowcount >= 0 or self.changed_rows
            elif result.context.execution_options.get("stream_results"):
                self._stream = result
        return self._server.kept(result)

    def _screen(self, sql: str) -> None:
        begins = _COMMENTS.match(sql)
        at = begins.end() if begins else 0
        if found := self._server.ends_transaction.match(sql, at):
            word = found[0].split()[0].upper()
            self._refuse(word, spoil=word in ("ROLLBACK", "ABORT"))
        if self.unsafe_tables and (written := self._server.written_table(sql, at)):
            self.screen_table(written)

    def _screen_keyed(self, _cursor: object, sql: str, *_: object) -> None:
        if self.guarded and self._keyed_tables and self._keyed_tables.may_be_in(sql):
            self.guarded = False  # for the look into the catalog
            try:
                self._keyed_tables.refuse_inserts(self, sql)
            finally:
                self.guarded = True

    def screen_table(self, name: str) -> None:
        if name.lower() in self.unsafe_tables:
            raise no_transactions(name)

    def _refuse(self, what: str, *, spoil: bool = False) -> NoReturn:
        error = refusal(f"{what} would end the target's transaction")
        if spoil:  # the script believes that its work is undone
            self.load_transaction.spoiled = error
        raise error


def no_transactions(table: str) -> UsageError:
    return UsageError(
        f"The target table {table} has an engine without transactions, so a killed run would leave "
        f"rows behind and load them twice. Run: ALTER TABLE {table} ENGINE=InnoDB"
    )
