"""SQLite."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import URL, Connection

from etlmanage.db.server import LOCK_WAIT, OWNED, TURN_WAIT, Fault, Server
from etlmanage.errors import UsageError

_FAULTS = {
    "database is locked": Fault.LOCKED,
    "database table is locked": Fault.LOCKED,
    "locking protocol": Fault.CONFLICT,
    "database or disk is full": Fault.OUTAGE,
    "disk I/O error": Fault.OUTAGE,
    "no such table": Fault.NO_TABLE,
}


def _deny_transactions(action: int, *_: object) -> int:
    return sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_TRANSACTION else sqlite3.SQLITE_OK


def _driver(connection: Connection) -> sqlite3.Connection:
    return connection.connection.driver_connection  # type: ignore[return-value]


class SQLite(Server):
    name = "sqlite"
    can_control = can_target = embedded = True

    def engine_options(self, url: URL, *, writes: bool) -> dict[str, Any]:
        return {"max_overflow": -1}

    def fault(self, error: BaseException) -> Fault:
        return next((f for text, f in _FAULTS.items() if str(error).startswith(text)), Fault.OTHER)

    def begin_control(self, connection: Connection, *, write: bool) -> None:
        if not connection.info.get("etlmanage.control"):
            self._wait(connection, LOCK_WAIT)
            self._leave_transaction(connection).execute("PRAGMA foreign_keys = ON")
            _driver(connection).execute("PRAGMA synchronous = FULL")  # some builds default to less
            connection.info["etlmanage.control"] = True
        self._begin(connection, "BEGIN IMMEDIATE" if write else "BEGIN")

    @contextmanager
    def schema_lock(self, connection: Connection, *, control: bool) -> Iterator[None]:
        self._wait(connection, LOCK_WAIT)
        if control:  # so that a slow report never holds up a job
            self._leave_transaction(connection).execute("PRAGMA journal_mode = WAL")
        self._begin(connection, "BEGIN IMMEDIATE")
        yield
        connection.commit()

    def begin_read(self, connection: Connection) -> None:
        self._wait(connection, 1)
        self._begin(connection, "BEGIN")

    def begin_load(self, connection: Connection, lock_wait: float | None) -> None:
        self._wait(connection, 1)  # in slices, which the caller repeats: signals wait meanwhile
        self._begin(connection, "BEGIN IMMEDIATE")
        self._wait(connection, lock_wait or TURN_WAIT)
        driver = _driver(connection)
        connection.info["etlmanage.load"] = (driver.isolation_level, self._changes(driver))
        # If SQLite rolls back by itself, the driver's implicit BEGIN then fails the next write.
        driver.isolation_level = "IMMEDIATE"
        driver.set_authorizer(_deny_transactions)

    def commit_load(self, connection: Connection) -> None:
        self.abort_load(connection)
        if not _driver(connection).in_transaction:
            raise UsageError(f"SQLite rolled the transaction back after an error ({OWNED}).")
        connection.commit()

    def abort_load(self, connection: Connection) -> None:
        if began := connection.info.pop("etlmanage.load", None):
            driver = _driver(connection)
            driver.set_authorizer(lambda *_: sqlite3.SQLITE_OK)  # None needs Python 3.11
            if began[0] is not None:  # setting None would commit
                driver.isolation_level = began[0]
            else:
                connection.info["etlmanage.autocommit"] = True

    def release(self, connection: Connection, *, borrowed: bool) -> None:
        if connection.info.pop("etlmanage.autocommit", False):
            _driver(connection).isolation_level = None

    def has_written(self, connection: Connection) -> bool:
        return bool(self._changes(_driver(connection)) != connection.info["etlmanage.load"][1])

    @staticmethod
    def _changes(driver: sqlite3.Connection) -> tuple[int, int]:
        return driver.total_changes, driver.execute("PRAGMA schema_version").fetchone()[0]

    @staticmethod
    def _wait(connection: Connection, seconds: float) -> None:
        if connection.info.get("etlmanage.wait") != seconds:
            _driver(connection).execute(f"PRAGMA busy_timeout = {int(seconds * 1000)}")
            connection.info["etlmanage.wait"] = seconds

    @staticmethod
    def _leave_transaction(connection: Connection) -> sqlite3.Connection:
        driver = _driver(connection)
        if driver.in_transaction:  # a user's engine may emit its own, deferred BEGIN
            driver.execute("ROLLBACK")
        return driver

    def _begin(self, connection: Connection, statement: str) -> None:
        self._leave_transaction(connection).execute(statement)
