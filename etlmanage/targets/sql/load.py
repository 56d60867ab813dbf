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
from etlmanage.servers.transaction import ended, refusal
from etlmanage.targets.sql.connection import TargetConnection

T = TypeVar("T")

LOCK_WATCH = 5.0
"""Seconds between looks for sessions that wait for rows which a load has cleared."""

log = logging.getLogger("etlmanage")


class Load:
    """One connection, and on it one transaction after another. Making it begins the first."""

    def __init__(self, target: Database, lock_wait: float | None = None) -> None:
        self.database = target
        self.lock_wait = lock_wait
        self._turn_wait = (lock_wait or TURN_WAIT) if target.path else 0
        self.scratch_tables: list[str] = []
        self._closed = threading.Event()
        self._is_watched, self._is_begun = False, True
        with ExitStack() as turn:
            if target.path:
                turn.enter_context(pools.turn_at(target.path, str(target)))
            self.connection = target.retry(self._connect, outage=2, lock=self._turn_wait)
            self._turn = turn.pop_all()
        self._transaction = self.connection.load_transaction

    def work_for(self, increment_id: int, epoch: int) -> None:
        with self.own():
            self._transaction.work_for(increment_id, epoch)

    def is_dirty(self) -> bool:
        """Whether a rollback may lose work."""
        return self._is_begun and self._ask(self._transaction.is_dirty)

    def may_discard(self) -> bool:
        """As `is_dirty`, and exact. Afterwards the load may be fit only to be closed."""
        self.check()
        return self._ask(self._transaction.may_discard)

    def writes(self) -> object:
        """A value that changes only when a statement writes to a lasting table, or tries to."""
        return self._ask(self._transaction.writes) if self._is_begun else None

    def wrote_since(self, writes: object) -> bool:
        """Since that value of `writes` or, for None, in this transaction."""
        before = self._transaction.writes_at_begin if writes is None else writes
        return self._is_begun and self.writes() != before

    def explain(self, error: BaseException) -> UsageError | None:
        """The error in plain words, if it is how the server refused a commit or a rollback."""
        if isinstance(error, DBAPIError) and error.orig and not error.statement:
            error = error.orig
        if not self.database.is_from_driver(error) or not self._transaction.is_refusal(error):
            return None
        if self.connection.invalidated or not self._transaction.is_open():
            return ended()
        return refusal("The server refused a call that would end the target's transaction")

    def watch_locks(self, holder: str) -> None:
        """Log who waits for this load's locks: a script that waits for itself would hang unseen."""
        with self.own():
            session = None if self._is_watched else self._transaction.session_id()
        self._is_watched = True
        if session:
            threading.Thread(target=self._watch, args=[session, holder], daemon=True).start()

    @contextmanager
    def own(self) -> Iterator[Connection]:
        """For etlmanage's own statements, with errors that name the target."""
        self.connection.wake()
        was_guarded, self.connection.guarded = self.connection.guarded, False
        try:
            with self.database.explained():
                yield self.connection
        finally:
            self.connection.guarded = was_guarded

    def check(self) -> None:
        """Raise unless what the script has done can be committed whole."""
        if self._transaction.spoiled:
            raise self._transaction.spoiled
        self.connection.require_transaction()
        if not self.connection.in_transaction():
            raise ended()
        self.connection.sessions.require_flushed()

    def commit(self) -> None:
        self.check()
        with self.own():
            self._transaction.commit()
        self._is_begun = False

    def roll_back(self) -> None:
        with self.own() as connection:
            self._transaction.unguard()
            connection.rollback()
        self.connection.sessions.forget()
        self._is_begun = False

    def go_on(self) -> None:
        """After `commit` or `roll_back`. Where it can, it begins at the next use.

        Until then the script may wait for a slow source, and a server ends idle transactions.
        """
        with self.own() as connection:
            connection.begin()
        self.connection.changed_rows = None
        self.connection.sleep(self._begin_again)

    def begin(self) -> None:
        """Have a transaction open on the server."""
        if not self._is_begun and not self.connection.in_transaction():
            self.go_on()
        self.connection.wake()

    def _begin_again(self) -> None:
        with self.own():
            start = partial(self._transaction.begin, self.lock_wait)
            self.database.retry(start, outage=0, lock=self._turn_wait)
        self._is_begun = True

    def close(self, *, disconnect: bool = False) -> None:
        """Roll back whatever is not committed. With `disconnect`, no pool gets the connection."""
        self._closed.set()
        with self._turn:
            self._release(self.connection, disconnect=disconnect or bool(self.scratch_tables))

    def _ask(self, question: Callable[[], T]) -> T:
        self.connection.require_transaction()
        with self.own():
            return question()

    def _watch(self, session: int, holder: str) -> None:
        told: set[str] = set()
        while not self._closed.wait(LOCK_WATCH):
            with suppress(DatabaseError), self.database.connection() as connection:
                for waiter in (
                    set(self.database.server.target.waiting_for(connection, session)) - told
                ):
                    told.add(waiter)
                    log.warning(
                        "In %s, %s waits for a lock of %s (pid %s), which has deleted its old "
                        "rows. If that is a connection of this script's own, it will wait for "
                        "ever: stop the run, and write through the increment's connection.",
                        *(self.database, waiter, holder, session),
                    )

    def _connect(self) -> TargetConnection:
        connection = self.database.connect(TargetConnection)
        server, facts = self.database.server, self.database.facts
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
        connection.sleep(None)
        unguard = connection.load_transaction.unguard
        self.database.release(connection, first=unguard, disconnect=disconnect)
