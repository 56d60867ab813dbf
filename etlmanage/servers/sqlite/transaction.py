"""The transaction of a load on SQLite."""

from __future__ import annotations

import sqlite3

from sqlalchemy import Connection

from etlmanage.servers.base import TURN_WAIT
from etlmanage.servers.sqlite.connections import (
    OWES_AUTOCOMMIT,
    execute_outside_transaction,
    set_lock_wait,
)
from etlmanage.servers.transaction import LoadTransaction, ended_error, refusal_error

_WRITING_ACTIONS = (sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE)


class SqliteTransaction(LoadTransaction):
    """A transaction whose guard is an authorizer, which SQLite asks as it prepares a statement.

    That denies the transaction's end and, once SQLite has rolled it back by itself, all else.
    """

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._original_isolation_level = self.driver.isolation_level
        self._prepared_writes = 0
        """How often a write to a lasting table has been authorized."""
        self._has_refused = False
        self._is_tracing = False

    def begin(self, lock_wait: float | None) -> None:
        # The caller repeats this short wait for its turn, since no signal is handled during one.
        set_lock_wait(self.connection, seconds=1)
        execute_outside_transaction(self.connection, "BEGIN IMMEDIATE")
        set_lock_wait(self.connection, lock_wait or TURN_WAIT)
        self._changes_at_begin = self._count_changes()
        self.writes_at_begin = self._prepared_writes
        # A cached statement is not authorized again, but the driver's implicit BEGIN before it is.
        self.driver.isolation_level = "IMMEDIATE"
        self.driver.set_authorizer(self._authorize)

    def commit(self) -> None:
        self.unguard()
        if not self.is_open():
            raise ended_error()
        self.connection.commit()

    def unguard(self) -> None:
        self.driver.set_authorizer(lambda *_: sqlite3.SQLITE_OK)  # None needs Python 3.11
        if self._is_tracing:
            self._is_tracing = False
            self.driver.set_trace_callback(None)
        if self._original_isolation_level is None:  # setting that now would commit
            self.connection.info[OWES_AUTOCOMMIT] = True
        else:
            self.driver.isolation_level = self._original_isolation_level

    def is_open(self) -> bool:
        return bool(self.driver.in_transaction)

    def is_refusal(self, error: BaseException) -> bool:
        return self._has_refused and str(error) in ("not authorized", "interrupted")

    def writes(self) -> object:
        self.driver.set_authorizer(self._authorize)  # so that each statement is prepared anew
        return self._prepared_writes

    def is_dirty(self) -> bool:
        return self._count_changes() != self._changes_at_begin

    def _count_changes(self) -> tuple[int, int]:
        """Count the changes of rows, and those of schemas: main, temporary and attached ones."""
        databases = self.driver.execute("PRAGMA database_list").fetchall()
        schema_changes = 0
        for _, name, _ in databases:
            escaped_name = name.replace('"', '""')
            version = self.driver.execute(f'PRAGMA "{escaped_name}".schema_version').fetchone()[0]
            schema_changes += version
        return self.driver.total_changes, schema_changes

    def _authorize(
        self, action: int, subject: str | None, _column: object, schema: object, _trigger: object
    ) -> int:
        """Allow or deny an action. `subject` is a write's table, or a word such as "ROLLBACK"."""
        if action == sqlite3.SQLITE_TRANSACTION or not self.driver.in_transaction:
            self._has_refused = True
            if subject == "ROLLBACK":
                self.spoiled = refusal_error("The script asked for a rollback")
            return sqlite3.SQLITE_DENY
        if action in _WRITING_ACTIONS:
            is_lasting_table = schema != "temp" and not str(subject).startswith("sqlite_")
            if is_lasting_table:
                self._prepared_writes += 1
        elif action == sqlite3.SQLITE_SAVEPOINT and not self._is_tracing:
            # Outside a transaction a cached SAVEPOINT begins one, which RELEASE commits. Only a
            # trace sees that, and it slows every row, so it waits for the first savepoint.
            self._is_tracing = True
            self.driver.set_trace_callback(self._interrupt_if_ended)
        return sqlite3.SQLITE_OK

    def _interrupt_if_ended(self, _statement: str) -> None:
        if not self.driver.in_transaction:
            self._has_refused = True
            self.driver.interrupt()
