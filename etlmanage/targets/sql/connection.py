"""The connection that a job is handed: it does everything but end its transaction."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from enum import Enum, auto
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
from etlmanage.servers.faults import Fault
from etlmanage.servers.transaction import ended_error, refusal_error
from etlmanage.targets.sql.keys.own_inserts import InsertGuard
from etlmanage.targets.sql.orm_sessions import OrmSessions

_SAVEPOINTS = (SavepointClause, RollbackToSavepointClause, ReleaseSavepointClause)
_BEFORE_FIRST_WORD = re.compile(r"(\s+|--[^\n]*|/\*.*?\*/|\()*", re.DOTALL)
_ONLY_READS = re.compile(r"(?is)[\s(]*select\b(?!.*\binto\b)(?=.*\bfrom\b).*")


class RowChanges(Enum):
    """What the statements of a transaction have reported about the rows that they changed."""

    UNKNOWN = auto()
    REPORTED = auto()
    """A statement has reported a row count."""
    UNDONE = auto()
    """A rollback to a savepoint has undone the last such statement."""


class TargetConnection(Connection):
    """A SQLAlchemy connection in a transaction that etlmanage commits together with the receipt.

    The checks here give early, clear errors. What makes a stray commit impossible is each server's
    own guard (`LoadTransaction`).
    """

    __module__ = Connection.__module__  # Polars knows a connection by its class's module

    def __init__(self, engine: Engine, connection: PoolProxiedConnection | None = None) -> None:
        self.guarded = False
        """True while the script has the connection, and False for etlmanage's own statements."""
        super().__init__(engine, connection)
        self._server = server_of(self).target
        self.load_transaction = self._server.transaction(self)
        self.sessions = OrmSessions(was_undone=lambda: self.row_changes is RowChanges.UNDONE)
        self.unsafe_tables: frozenset[str] = frozenset()
        """The tables whose engine has no transactions, in lower case."""
        self.row_changes = RowChanges.UNKNOWN
        self.was_written = False
        """Whether the script may have written through it."""
        self.destinations: dict[object, Any] = {}
        """Each table's `Destination`, until the script sends a statement that may change one."""
        self._insert_guard: InsertGuard | None = None
        self._ended_by: BaseException | None = None
        self._stream: CursorResult[Any] | None = None
        self._pid = os.getpid()
        self._deferred_begin: Callable[[], None] | None = None

    @property
    def dbapi(self) -> Any:
        """The driver's own connection, in the same transaction: for COPY and the like."""
        self.was_written = True
        return self.load_transaction.handed_out(super().connection.driver_connection)

    @property
    def connection(self) -> PoolProxiedConnection:
        pooled = super().connection
        return self.load_transaction.handed_out(pooled) if self.guarded else pooled

    # What the script calls.

    def begin(self) -> Any:
        if self.guarded:
            self._refuse("begin()")
        return super().begin()

    def commit(self) -> None:
        if self.guarded:
            self._refuse("commit()")
        super().commit()

    def rollback(self) -> None:
        if self.guarded:
            self._refuse("rollback()", spoil=True)
        super().rollback()

    def close(self) -> None:
        """Does nothing, so that `with increment.connection as connection:` is harmless."""

    def execute(self, statement: Any, *args: Any, **kwargs: Any) -> Any:
        if self.guarded:
            self.require_transaction()
            if isinstance(statement, _SAVEPOINTS):
                return self._execute_savepoint(statement, *args, **kwargs)
            self._check_statement(statement)
        return self._send(super().execute, statement, *args, **kwargs)

    def exec_driver_sql(self, statement: str, *args: Any, **kwargs: Any) -> Any:
        if self.guarded:
            self.require_transaction()
            self._check_sql(statement)
        return self._send(super().exec_driver_sql, statement, *args, **kwargs)

    def scalar(self, statement: Any, *args: Any, **kwargs: Any) -> Any:
        # SQLAlchemy's own does not go through `execute`.
        result = self.execute(statement, *args, **kwargs)
        return result.scalar() if isinstance(result, Result) else result

    # Beginning at the next use.

    def defer_begin(self, begin: Callable[[], None]) -> None:
        """Call `begin` before the next use or, if the driver could be used unseen, at once."""
        if self.load_transaction.begin_on_use(self.begin_if_deferred):
            self._deferred_begin = begin
        else:
            begin()

    def cancel_deferred_begin(self) -> None:
        if self.load_transaction.begin_on_use(None):
            self._deferred_begin = None

    def begin_if_deferred(self) -> None:
        begin = self._deferred_begin
        if begin is None:
            return
        self.cancel_deferred_begin()
        try:
            begin()
        except BaseException:
            self.defer_begin(begin)  # or what follows would run unguarded
            raise

    # Checks before a statement is sent.

    def require_transaction(self) -> None:
        """Raise unless the load's transaction is still open, and this process's to use."""
        if os.getpid() != self._pid:
            raise UsageError(
                "This connection belongs to the parent of this forked process. For work in other "
                "processes, use job.map() or job.partitions() with an executor."
            )
        self.begin_if_deferred()
        if self._has_transaction_ended():
            raise ended_error(self._ended_by)

    def require_safe_table(self, name: str) -> None:
        """Raise if the table's engine has no transactions."""
        if name.lower() in self.unsafe_tables:
            raise no_transactions(name)

    def guard_inserts(self, guard: InsertGuard | None) -> None:
        """Refuse the script's own inserts into the guard's tables. None allows them again."""
        if guard and not self._insert_guard:
            # Only there is a statement final, with its CTEs and its translated schemas.
            event.listen(self, "before_cursor_execute", TargetConnection._check_inserts)
        self._insert_guard = guard

    def _has_transaction_ended(self) -> bool:
        return not self.invalidated and not self.load_transaction.is_open()

    def _check_statement(self, statement: Any) -> None:
        if isinstance(statement, TextClause):
            self._check_sql(statement.text)
        elif isinstance(statement, ExecutableDDLElement):
            self._check_sql(str(statement.compile(dialect=self.dialect)))
        elif getattr(statement, "is_dml", False):
            self.require_safe_table(getattr(statement.table, "fullname", ""))

    def _check_sql(self, sql: str) -> None:
        """Refuse SQL that would end the transaction, or write to a table without transactions."""
        prefix = _BEFORE_FIRST_WORD.match(sql)
        start = prefix.end() if prefix else 0
        if ending := self._server.ends_transaction.match(sql, start):
            word = ending[0].split()[0].upper()
            self._refuse(word, spoil=word in ("ROLLBACK", "ABORT"))
        if self.unsafe_tables and (table := self._server.written_table(sql, start)):
            self.require_safe_table(table)

    def _check_inserts(self, _cursor: object, sql: str, *_: object) -> None:
        guard = self._insert_guard
        if self.guarded and guard and guard.may_concern(sql):
            self.guarded = False  # for the query of the catalog
            try:
                guard.refuse_inserts(self, sql)
            finally:
                self.guarded = True

    def _refuse(self, what: str, *, spoil: bool = False) -> NoReturn:
        """Raise for a call that would end the transaction. With `spoil`, it can never commit."""
        error = refusal_error(f"{what} would end the target's transaction")
        if spoil:  # the script believes that its work is undone
            self.load_transaction.spoiled = error
        raise error

    # Sending.

    def _send(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        stream = self._stream
        if stream is not None:
            self._stream = None
            self._server.finish_stream(stream)
        try:
            result = method(*args, **kwargs)
        except DBAPIError as error:
            if self._has_transaction_ended():
                self._ended_by = error.orig
            raise
        if self.guarded and isinstance(result, CursorResult):
            self._note_result(result)
        return self._server.durable_result(result)

    def _note_result(self, result: CursorResult[Any]) -> None:
        """Note what a statement of the script's has done, or may have done."""
        if not _ONLY_READS.fullmatch(result.context.statement or ""):
            self.was_written = True
        if not result.returns_rows:
            self.destinations.clear()
            if result.rowcount >= 0:
                self.row_changes = RowChanges.REPORTED
        elif result.context.execution_options.get("stream_results"):
            self._stream = result

    def _execute_savepoint(self, statement: Any, *args: Any, **kwargs: Any) -> Any:
        """Send a statement about a savepoint, and ignore the row count that MariaDB gives it."""
        before = self.row_changes
        result = self._send(super().execute, statement, *args, **kwargs)
        is_rollback = isinstance(statement, RollbackToSavepointClause)
        self.row_changes = RowChanges.UNDONE if is_rollback else before
        return result

    # SQLAlchemy's own rollbacks.

    def _rollback_impl(self) -> None:
        if self.guarded:  # an ORM session's, after a failed flush
            self.load_transaction.allow_rollback()
        super()._rollback_impl()

    def _rollback_to_savepoint_impl(self, name: str) -> None:
        try:
            super()._rollback_to_savepoint_impl(name)
        except DBAPIError as error:
            # On MariaDB a deadlock ends the whole transaction. That error is the one to report.
            if not self._follows_conflict(error):
                raise

    def _follows_conflict(self, error: BaseException) -> bool:
        """Whether the error was raised while a conflict, such as a deadlock, was being handled."""
        server = server_of(self)
        driver_error = self.dialect.loaded_dbapi.Error
        cause = error.__context__
        while cause is not None:
            if isinstance(cause, driver_error) and server.fault(cause) is Fault.CONFLICT:
                return True
            cause = cause.__context__
        return False


def no_transactions(table: str) -> UsageError:
    return UsageError(
        f"The target table {table} has an engine without transactions, so a killed run would leave "
        f"rows behind and load them twice. Run: ALTER TABLE {table} ENGINE=InnoDB"
    )
