"""A database as etlmanage uses it: an engine, its kind of server, and transactions that retry."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from functools import cached_property, lru_cache
from typing import Any, TypeVar
from weakref import WeakSet

from sqlalchemy import URL, Connection, Engine
from sqlalchemy.exc import DBAPIError, PendingRollbackError, SQLAlchemyError

from etlmanage.db import urls
from etlmanage.db.server import Fault
from etlmanage.errors import DatabaseError, Locked, UsageError
from etlmanage.masking import mask

T = TypeVar("T")
DatabaseSpec = str | URL | Engine
log = logging.getLogger("etlmanage")

LOCK_PATIENCE = 40.0
"""Seconds for which a lock on the control database is waited for, over all retries."""


class Role(Enum):
    CONTROL = "the control database"
    TARGET = "the target"
    SOURCE = "the source"


class Database:
    def __init__(self, spec: URL | Engine, role: Role) -> None:
        self.role = role
        self.url = spec.url if isinstance(spec, Engine) else spec
        self.server = urls.server_for(self.url)
        self.name = urls.shown(self.url)
        self._check_role(spec)
        self._borrowed = isinstance(spec, Engine)
        if not isinstance(spec, Engine):
            spec = urls.new_engine(spec, role.value, writes=role is not Role.SOURCE)
        self.engine = spec
        self.path = self.server.path(self.url)
        self.facts: dict[str, Any] = {}
        """What upper layers have verified about this database; forgotten when it is replaced."""
        self._inode = self._find_inode()
        self._busy = threading.RLock() if self.path and role is Role.CONTROL else None
        _open.add(self)

    def __str__(self) -> str:
        return f"{self.role.value} {self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return open_database, (self.full_url, self.role)

    @cached_property
    def full_url(self) -> str:
        """With the password: for other processes, never for a record or a message."""
        return urls.parse(self.url, self.role.value).render_as_string(hide_password=False)

    def is_same(self, other: Database) -> bool:
        if self.path or other.path:
            return self.path == other.path
        return self.name == other.name

    def refresh(self) -> None:
        """Let go of a file that was deleted or replaced while this process had it open."""
        inode = self._find_inode()
        if inode != self._inode:
            if self._inode is not None:
                self.close()
            self._inode = inode

    def _find_inode(self) -> int | None:
        with suppress(OSError):
            return os.stat(self.path).st_ino if self.path else None
        return None

    def close(self) -> None:
        self.engine.dispose()
        self.facts.clear()

    def connect(self, kind: type[Connection] = Connection) -> Connection:
        """A connection that is in a real transaction, even if its engine autocommits."""
        connection = kind(self.engine)
        try:
            if self._borrowed and not self.server.embedded and self._autocommits(connection):
                connection.execution_options(isolation_level="READ COMMITTED")
            if "etlmanage" not in connection.info:
                self.server.prepare(connection)
                connection.info["etlmanage"] = True
            Connection.begin(connection)
        except BaseException:
            connection.invalidate()
            Connection.close(connection)
            raise
        return connection

    def release(self, connection: Connection) -> None:
        """Roll back what is open and give the connection back. Never raises a database's error."""
        try:
            if not connection.invalidated:
                self.server.abort_load(connection)
                Connection.rollback(connection)
                self.server.release(connection, borrowed=self._borrowed)
            Connection.close(connection)
        except Exception:
            with suppress(Exception):
                connection.invalidate()
                Connection.close(connection)

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        """A connection for reading or for DDL, with no retry."""
        with self.explained():
            connection = self.connect()
            try:
                yield connection
            finally:
                self.release(connection)

    def transact(
        self,
        work: Callable[[Connection], T],
        *,
        write: bool = True,
        patience: float = 2.0,
        landed: Callable[[Connection, T], bool] | None = None,
    ) -> T:
        """Run `work` in one transaction, again after a conflict or an outage of `patience` seconds.

        When the connection breaks during the commit, nobody knows whether it took effect. Work that
        must not run twice passes `landed`, which looks.
        """
        unsure: list[T] = []

        def once() -> T:
            connection = self.connect()
            try:
                self.server.begin_control(connection, write=write)
                if unsure and landed and landed(connection, unsure[-1]):
                    return unsure[-1]
                result = work(connection)
                unsure.append(result)
                Connection.commit(connection)
                return result
            finally:
                self.release(connection)

        def in_turn() -> T:
            assert self._busy
            with self._busy:
                return once()

        return self.retry(in_turn if self._busy else once, outage=patience, lock=LOCK_PATIENCE)

    def retry(self, attempt: Callable[[], T], *, outage: float, lock: float) -> T:
        """Call `attempt` until it passes. Raises DatabaseError or Locked when time is up."""
        limits = {Fault.OUTAGE: outage, Fault.LOCKED: lock, Fault.CONFLICT: max(lock, outage)}
        began = time.monotonic()
        with self.explained():
            try:
                return attempt()
            except Exception as error:
                if not limits.get(self.fault(error)) or time.monotonic() - began >= max(
                    lock, outage
                ):
                    raise
                log.debug("%s: %s; trying again", self, self.reason(error))
            import tenacity  # most runs never need it

            def give_up(state: tenacity.RetryCallState) -> bool:
                error = state.outcome.exception() if state.outcome else None
                return time.monotonic() - began >= limits.get(self.fault(error), 0)

            wait = tenacity.wait_random_exponential(0.02, max=1)
            return tenacity.Retrying(stop=give_up, wait=wait, reraise=True)(attempt)

    def fault(self, error: BaseException | None) -> Fault:
        while isinstance(error, DatabaseError):
            error = error.__context__
        if isinstance(error, PendingRollbackError):
            return Fault.OUTAGE
        if isinstance(error, DBAPIError) and error.orig:
            fault = self.server.fault(error.orig)
            return Fault.OUTAGE if error.connection_invalidated else fault
        return self.server.fault(error) if error and self._from_driver(error) else Fault.OTHER

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn a driver's error into one that names the database and holds no password."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, SQLAlchemyError) and not self._from_driver(error):
                raise
            reason = self.reason(error)
            if self.fault(error) is Fault.LOCKED:
                raise Locked(
                    f"Another process holds a lock in {self} ({reason}). Wait for it to finish, "
                    "or end it if it is frozen, then run again."
                ) from None
            check = (
                "its folder exists and that this user may write to the file and the folder"
                if self.path
                else "the server is up, that the URL is right and that this user has the rights"
            )
            raise DatabaseError(f"Cannot use {self}: {reason}. Check that {check}.") from None

    @staticmethod
    def reason(error: BaseException) -> str:
        lines = str(getattr(error, "orig", None) or error).strip().splitlines()
        return mask(lines[0] if lines else type(error).__name__).rstrip(".")

    def _from_driver(self, error: BaseException) -> bool:
        return isinstance(error, self.engine.dialect.loaded_dbapi.Error)

    @staticmethod
    def _autocommits(connection: Connection) -> bool:
        driver: Any = connection.connection.driver_connection
        getter = getattr(driver, "get_autocommit", None)
        return bool(getter() if getter else driver is not None and getattr(driver, "autocommit", 0))

    def _check_role(self, spec: URL | Engine) -> None:
        if self.role is Role.SOURCE and isinstance(spec, Engine):
            return
        control = self.role is Role.CONTROL
        able = self.server.can_control if control else self.server.can_target
        if not able and self.role is not Role.SOURCE:
            kinds = "SQLite, PostgreSQL or MariaDB/MySQL"
            move = (
                "" if control else ", or DuckDB. For any other, leave target= out and pass cleanup="
            )
            raise UsageError(f"{self.name} cannot be {self.role.value}. Use {kinds}{move}.")
        if self.server.embedded and not urls.is_file(self.url):
            raise UsageError(
                f"{self.role.value.capitalize()} is in memory, so nothing would outlast the run. "
                f"Name a file: {self.server.name}:///path/to/file.db"
            )


def open_database(spec: DatabaseSpec | Database, role: Role) -> Database:
    """The one Database of this process for a URL or an engine. Does not connect."""
    if isinstance(spec, Database):
        return spec
    if not isinstance(spec, (str, URL, Engine)):
        raise UsageError(
            f"{role.value.capitalize()} must be given as a URL or a SQLAlchemy Engine, "
            f"not as a {type(spec).__name__}."
        )
    return _cached(spec, role, "" if isinstance(spec, Engine) else os.getcwd())


@lru_cache(maxsize=64)
def _cached(spec: DatabaseSpec, role: Role, folder: str) -> Database:
    if isinstance(spec, Engine):
        return Database(spec, role)
    url = urls.parse(spec, role.value)
    return Database(url, role) if url == spec and not folder else _cached(url, role, "")


def close_all() -> None:
    """Close every pooled connection, and forget what is known about each database."""
    for database in list(_open):
        database.close()
    _cached.cache_clear()


_open: WeakSet[Database] = WeakSet()
_forking: list[threading.RLock] = []


def _before_fork() -> None:
    # A child must inherit no open SQLite file: it would trust locks that it does not hold.
    for database in list(_open):
        if database._busy:
            database._busy.acquire()
            _forking.append(database._busy)
        if database.path and urls.is_file(database.url):
            database.engine.dispose()


def _after_fork() -> None:
    while _forking:
        _forking.pop().release()


def _in_child() -> None:
    _forking.clear()
    for database in list(_open):
        if not database.path:
            database.engine.dispose(close=False)
        if database._busy:
            database._busy = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
