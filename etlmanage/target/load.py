"""A load: the transactions on the target in which a job's rows and their receipt commit."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from sqlalchemy import Connection

from etlmanage.db import Database
from etlmanage.db.server import TURN_WAIT
from etlmanage.errors import Locked, UsageError
from etlmanage.target.connection import TargetConnection

TAKEOVER_WAIT = 10.0
"""Seconds that an attempt waits for locks which a frozen predecessor may hold."""


class _Turn:
    """Threads of one process queue here for an embedded target, instead of polling its file."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holder: int | None = None


_turns: dict[str, _Turn] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_turns.clear)


class Load:
    def __init__(self, target: Database, lock_wait: float | None = None) -> None:
        self.target = target
        self.lock_wait = lock_wait
        self._turn = _turns.setdefault(target.path, _Turn()) if target.path else None
        self._turn_wait = (lock_wait or TURN_WAIT) if target.path else 0
        self._take_turn()
        try:
            self.connection = target.retry(self._connect, outage=2, lock=self._turn_wait)
        except BaseException:
            self._end_turn()
            raise

    @property
    def has_written(self) -> bool:
        with self.own() as connection:
            known = self.target.server.has_written(connection)
        return self.connection.maybe_written if known is None else known

    @contextmanager
    def own(self) -> Iterator[Connection]:
        """For etlmanage's own statements, with errors that name the target."""
        self.connection.guarded = False
        try:
            with self.target.explained():
                yield self.connection
        finally:
            self.connection.guarded = True

    def check(self) -> None:
        if self.connection.spoiled:
            raise UsageError(self.connection.spoiled)
        if not self.connection.in_transaction():
            raise UsageError(
                "The target's transaction was ended behind etlmanage's back, as an ORM session's "
                "rollback does, so nothing was committed. Let the exception leave the block."
            )

    def commit(self) -> None:
        self.check()
        with self.own() as connection:
            self.target.server.commit_load(connection)

    def rollback(self) -> None:
        with self.own() as connection:
            self.target.server.abort_load(connection)
            connection.rollback()

    def begin(self) -> None:
        """Go on after `commit` or `rollback`, on the connection that the script holds."""
        with self.own() as connection:
            connection.begin()
            start = partial(self.target.server.begin_load, connection, self.lock_wait)
            self.target.retry(start, outage=0, lock=self._turn_wait)
        self.connection.maybe_written = False

    def close(self) -> None:
        """Roll back whatever is not committed."""
        self.connection.guarded = False
        try:
            self.target.release(self.connection)
        finally:
            self._end_turn()

    def _connect(self) -> TargetConnection:
        connection = self.target.connect(TargetConnection)
        assert isinstance(connection, TargetConnection)
        server, facts = self.target.server, self.target.facts
        try:
            server.begin_load(connection, self.lock_wait)
            if "unsafe_tables" not in facts:
                facts["unsafe_tables"] = server.tables_without_transactions(connection)
        except BaseException:
            self.target.release(connection)
            raise
        connection.unsafe_tables = facts.get("unsafe_tables", frozenset())
        connection.guarded = True
        return connection

    def _take_turn(self) -> None:
        if self._turn is None:
            return
        if self._turn.holder == threading.get_ident():
            raise UsageError(
                f"This thread has work open in {self.target}, which allows one writer at a time, "
                "so it would wait for itself. Finish that increment first, or pass atomic=True."
            )
        if not self._turn.lock.acquire(timeout=TURN_WAIT):
            raise Locked(
                f"Another thread has been writing to {self.target} for {TURN_WAIT} s, and it "
                "allows one writer at a time. Use smaller increments, or fewer workers."
            )
        self._turn.holder = threading.get_ident()

    def _end_turn(self) -> None:
        if self._turn:
            turn, self._turn = self._turn, None
            turn.holder = None
            turn.lock.release()
