"""A load: the transactions on the target in which a job's rows and their receipt commit."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from etlmanage.db import Database, pools
from etlmanage.errors import DatabaseError, UsageError
from etlmanage.servers.base import TURN_WAIT
from etlmanage.servers.transaction import ended_error, refusal_error
from etlmanage.targets.sql.connection import RowChanges, TargetConnection

T = TypeVar("T")

LOCK_WATCH = 5.0
"""Seconds between two checks for sessions that wait for rows which a load has cleared."""

log = logging.getLogger("etlmanage")


class Load:
    """One connection, and on it one transaction after another. Making it begins the first."""

    def __init__(self, database: Database, lock_wait: float | None = None) -> None:
        self.database = database
        self.lock_wait = lock_wait
        self.scratch_tables: list[str] = []
        """The names of the temporary tables that are in use."""
        self._turn_wait = (lock_wait or TURN_WAIT) if database.path else 0
        """Seconds to wait for the other writers of a file, which allows one at a time."""
        self._closed = threading.Event()
        self._is_watching_locks = False
        self._has_begun = True
        """False from the end of one transaction until the next has begun on the server."""
        with ExitStack() as turn:
            if database.path:
                turn.enter_context(pools.turn_at(database.path, str(database)))
            self.connection = database.retry(self._connect, outage=2, lock=self._turn_wait)
            self._turn = turn.pop_all()
        self._transaction = self.connection.load_transaction

    @contextmanager
    def unguarded(self) -> Iterator[Connection]:
        """Give the connection for etlmanage's own statements, with errors that name the target."""
        self.connection.begin_if_deferred()
        was_guarded = self.connection.guarded
        self.connection.guarded = False
        try:
            with self.database.explained():
                yield self.connection
        finally:
            self.connection.guarded = was_guarded

    def work_for(self, increment_id: int, epoch: int) -> None:
        """Say that from now on the transactions hold the work of that attempt."""
        with self.unguarded():
            self._transaction.work_for(increment_id, epoch)

    # What the transaction holds.

    def is_dirty(self) -> bool:
        """Whether a rollback may lose work."""
        return self._has_begun and self._ask_transaction(self._transaction.is_dirty)

    def may_discard(self) -> bool:
        """Whether a rollback would lose nothing.

        Unlike `is_dirty` it is exact, but afterwards the load may be fit only to be closed.
        """
        self.require_committable()
        return self._ask_transaction(self._transaction.may_discard)

    def write_marker(self) -> object:
        """Return a value that changes only when a statement writes to a lasting table, or tries."""
        if not self._has_begun:
            return None
        return self._ask_transaction(self._transaction.writes)

    def wrote_since(self, marker: object) -> bool:
        """Whether anything was written since that `write_marker`; for None, in this transaction."""
        if marker is None:
            marker = self._transaction.writes_at_begin
        return self._has_begun and self.write_marker() != marker

    def require_committable(self) -> None:
        """Raise unless what the script has done can be committed whole."""
        if self._transaction.spoiled:
            raise self._transaction.spoiled
        self.connection.require_transaction()
        if not self.connection.in_transaction():
            raise ended_error()
        self.connection.sessions.require_flushed()

    def explain(self, error: BaseException) -> UsageError | None:
        """Put the error in plain words, if it is how the server refused a commit or a rollback."""
        if isinstance(error, DBAPIError) and error.orig and not error.statement:
            error = error.orig
        if not self.database.is_from_driver(error) or not self._transaction.is_refusal(error):
            return None
        if self.connection.invalidated or not self._transaction.is_open():
            return ended_error()
        return refusal_error("The server refused a call that would end the target's transaction")

    def _ask_transaction(self, question: Callable[[], T]) -> T:
        self.connection.require_transaction()
        with self.unguarded():
            return question()

    # From one transaction to the next.

    def commit(self) -> None:
        self.require_committable()
        with self.unguarded():
            self._transaction.commit()
        self._has_begun = False

    def roll_back(self) -> None:
        with self.unguarded() as connection:
            self._transaction.unguard()
            connection.rollback()
        self.connection.sessions.forget()
        self._has_begun = False

    def begin_next(self) -> None:
        """Begin a transaction after `commit` or `roll_back`; if possible, only at the next use.

        Until then the script may wait for a slow source, and a server ends idle transactions.
        """
        with self.unguarded() as connection:
            connection.begin()
        self.connection.row_changes = RowChanges.UNKNOWN
        self.connection.defer_begin(self._begin_on_server)

    def begin(self) -> None:
        """Make sure that a transaction is open on the server."""
        if not self._has_begun and not self.connection.in_transaction():
            self.begin_next()
        self.connection.begin_if_deferred()

    def _begin_on_server(self) -> None:
        with self.unguarded():
            begin = partial(self._transaction.begin, self.lock_wait)
            self.database.retry(begin, outage=0, lock=self._turn_wait)
        self._has_begun = True

    # Locks.

    def watch_locks(self, holder: str) -> None:
        """Log who waits for this load's locks: a script that waits for itself would hang unseen."""
        with self.unguarded():
            if self._is_watching_locks:
                return
            session_id = self._transaction.session_id()
        self._is_watching_locks = True
        if session_id:
            threading.Thread(target=self._watch, args=[session_id, holder], daemon=True).start()

    def _watch(self, session_id: int, holder: str) -> None:
        logged: set[str] = set()
        while not self._closed.wait(LOCK_WATCH):
            with suppress(DatabaseError), self.database.connection() as connection:
                waiters = set(
                    self.database.server.target.sessions_waiting_for(connection, session_id)
                )
                for waiter in waiters - logged:
                    logged.add(waiter)
                    log.warning(
                        "In %s, %s waits for a lock of %s (pid %s), which has deleted its old "
                        "rows. If that is a connection of this script's own, it will wait for "
                        "ever: stop the run, and write through the increment's connection.",
                        self.database,
                        waiter,
                        holder,
                        session_id,
                    )

    # The connection.

    def close(self, *, disconnect: bool = False) -> None:
        """Roll back whatever is not committed. With `disconnect`, no pool gets the connection."""
        self._closed.set()
        with self._turn:
            self._release(self.connection, disconnect=disconnect or bool(self.scratch_tables))

    def _connect(self) -> TargetConnection:
        connection = self.database.connect(TargetConnection)
        server = self.database.server
        facts = self.database.facts
        try:
            connection.load_transaction.begin(self.lock_wait)
            if "unsafe_tables" not in facts:
                facts["unsafe_tables"] = server.target.tables_without_transactions(connection)
        except BaseException:
            self._release(connection)
            raise
        connection.unsafe_tables = facts.get("unsafe_tables", frozenset())
        connection.guarded = True
        return connection

    def _release(self, connection: TargetConnection, *, disconnect: bool = False) -> None:
        connection.guarded = False
        connection.cancel_deferred_begin()
        unguard = connection.load_transaction.unguard
        self.database.release(connection, first=unguard, disconnect=disconnect)
