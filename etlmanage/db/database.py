"""A database as etlmanage uses it: an engine, its kind of server, and transactions that retry."""

from __future__ import annotations

import logging
import os
import random
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from enum import Enum
from functools import cached_property
from typing import Any, TypeVar
from weakref import WeakSet, WeakValueDictionary, finalize

from sqlalchemy import URL, Connection, Engine
from sqlalchemy.exc import DBAPIError, PendingRollbackError, SQLAlchemyError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from etlmanage.db import pools, urls
from etlmanage.db.advice import next_move
from etlmanage.db.statements import Batching
from etlmanage.errors import DatabaseError, Locked, UsageError
from etlmanage.model.places import Place
from etlmanage.secrets.masking import mask
from etlmanage.servers.base import C
from etlmanage.servers.faults import Fault
from etlmanage.system.retrying import retrying

T = TypeVar("T")
DatabaseSpec = str | URL | Engine
log = logging.getLogger("etlmanage")

LOCK_PATIENCE = 40.0
"""Seconds for which a lock on the control database is waited for, over all retries."""

_PREPARED = "etlmanage"
"""Set in the `info` of a connection once its server has prepared it."""


class Role(Enum):
    CONTROL = "the control database"
    TARGET = "the target"
    SOURCE = "the source"


class Database:
    """One database in one role. `open_database` gives the one that this process shares."""

    def __init__(self, spec: URL | Engine, role: Role) -> None:
        self.role = role
        self.url = spec.url if isinstance(spec, Engine) else spec
        self.server = urls.server_for(self.url)
        self.name = urls.shown(self.url)
        self._is_users_engine = isinstance(spec, Engine)
        self._check_role()
        if isinstance(spec, Engine):
            self.engine = spec
        else:
            self.engine = urls.new_engine(spec, role.value, writes=role is not Role.SOURCE)
        urls.check_driver(self.engine, role.value)
        self.path = self.server.path(self.url)
        self.facts: dict[str, Any] = {}
        """What upper layers have verified about this database; forgotten when it is replaced."""
        self._inode = self._find_inode()
        self._file_lock = threading.RLock() if self.path and role is Role.CONTROL else None
        """Held for each transaction on a control database that is a file, and during a fork."""
        self._in_use: WeakSet[Connection] = WeakSet()
        _all.add(self)
        if not self._is_users_engine:
            finalizer = finalize(self, self.engine.dispose)
            finalizer.atexit = False

    def _check_role(self) -> None:
        """Refuse a database that cannot serve in its role."""
        if self.role is Role.SOURCE and self._is_users_engine:
            return
        if self.role is Role.CONTROL and not hasattr(self.server, "control"):
            raise UsageError(
                f"{self.name} cannot be {self.role.value}. Use SQLite, PostgreSQL or MariaDB/MySQL."
            )
        if self.server.embedded and not urls.is_file(self.url):
            raise UsageError(
                f"{self.role.value.capitalize()} is in memory, so nothing would outlast the run. "
                f"Name a file: {self.server.name}:///path/to/file.db"
            )

    def __str__(self) -> str:
        return f"{self.role.value} {self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return open_database, (self.full_url, self.role)

    @cached_property
    def full_url(self) -> str:
        """The URL with its password: for other processes, never for a record or a message."""
        return urls.parse(self.url, self.role.value).render_as_string(hide_password=False)

    @cached_property
    def secrets(self) -> list[str]:
        return urls.secrets(self.url)

    @cached_property
    def url_without_secrets(self) -> str:
        return urls.without_secrets(urls.parse(self.url, self.role.value)).render_as_string()

    def is_same(self, other: Database) -> bool:
        if self.path or other.path:
            return self.path == other.path
        return self.name == other.name

    def place(self) -> Place:
        """What tells this database from others, also at another address.

        A file is known by its inode, which it keeps when moved. A server is asked once a process.
        """
        if self.path and urls.is_file(self.url):
            return Place.of_file(self.name, self._find_inode(), self.path)
        if self.path:  # in memory
            return Place.of_server(self.name, None, None)
        if "place" not in self.facts:
            try:
                self.facts["place"] = self.retry(self._ask_for_place, outage=2, lock=0)
            except DatabaseError as error:
                if self.fault(error) in (Fault.OUTAGE, Fault.NO_LOGIN, Fault.POOL):
                    raise
                self.facts["place"] = Place.of_server(self.name, None, None)
        place: Place = self.facts["place"]
        return place

    def _ask_for_place(self) -> Place:
        with self.connection() as connection:
            return Place.of_server(self.name, *self.server.describe(connection))

    def refresh(self) -> None:
        """Let go of a file that was deleted or replaced while this process had it open."""
        inode = self._find_inode()
        if inode != self._inode:
            if self._inode is not None:
                self.close()
            self._inode = inode

    def _find_inode(self) -> int | None:
        if not self.path:
            return None
        try:
            return os.stat(self.path).st_ino
        except OSError:
            return None

    # Connections.

    def close(self) -> None:
        self.engine.dispose()
        self.facts.clear()

    def close_if_source_file(self) -> None:
        if self.role is Role.SOURCE and self.path and not self._is_users_engine:
            self.engine.pool.dispose()

    def connect(self, kind: type[C] = Connection) -> C:  # type: ignore[assignment]
        """A connection that is in a real transaction, even if its engine autocommits."""

        def new_connection() -> C:
            if self._is_users_engine:
                return pools.borrow(self.engine, kind)
            return kind(self.engine)

        connection = self.server.connect(new_connection, self.path)
        self._in_use.add(connection)
        try:
            driver = connection.connection.driver_connection
            may_autocommit = self._is_users_engine and not self.server.embedded
            if may_autocommit and self.server.autocommits(driver):
                connection.execution_options(isolation_level="READ COMMITTED")
            if _PREPARED not in connection.info:
                self.server.prepare(connection)
                connection.info[_PREPARED] = True
            # Called on the base class, also in `release`: a subclass may guard its transaction.
            Connection.begin(connection)
        except BaseException:
            connection.invalidate()
            Connection.close(connection)
            raise
        return connection

    def release(
        self,
        connection: Connection,
        *,
        first: Callable[[], None] = lambda: None,
        disconnect: bool = False,
    ) -> None:
        """Roll back what is open and give the connection back. Never raises a database's error.

        `first` is called before the rollback, unless the connection is broken.
        """
        if connection not in self._in_use:  # it is the parent's, in a forked child
            return
        self._in_use.discard(connection)
        try:
            if not connection.invalidated:
                first()
                was_open = connection.in_transaction()
                Connection.rollback(connection)
                self.server.release(connection, borrowed=self._is_users_engine, was_open=was_open)
                if disconnect or pools.UNPOOLED in connection.info:
                    connection.invalidate()
            Connection.close(connection)
        except Exception:
            with suppress(Exception):
                connection.invalidate()
                Connection.close(connection)

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        """A connection for reading or for DDL, with no retry."""
        with self.explained():
            connection: Connection = self.connect()
            try:
                yield connection
            finally:
                self.release(connection)

    # Retries.

    def transact(
        self,
        action: Callable[[Connection], T],
        *,
        write: bool = True,
        patience: float = 2.0,
        was_committed: Callable[[Connection, T], bool] | None = None,
    ) -> T:
        """Run `action` in a transaction, again after a conflict or an outage of `patience` seconds.

        When the connection breaks during the commit, nobody knows whether it took effect. An action
        that must not run twice passes `was_committed`, which is given its result and finds out.
        """
        results: list[T] = []  # of the tries that got as far as their commit

        def try_once() -> T:
            with self._file_lock or nullcontext():
                connection = self.connect(Batching)
                try:
                    connection.start(write=write)
                    if results and was_committed and was_committed(connection, results[-1]):
                        return results[-1]
                    result = action(connection)
                    results.append(result)
                    connection.finish()
                    return result
                finally:
                    self.release(connection)

        return self.retry(try_once, outage=patience, lock=LOCK_PATIENCE)

    def retry(self, attempt: Callable[[], T], *, outage: float, lock: float) -> T:
        """Call `attempt` until it passes. Raises DatabaseError or Locked when time is up.

        `outage` and `lock` are the seconds for which each of these faults is put up with.
        """
        longest = max(lock, outage)
        limits = {Fault.OUTAGE: outage, Fault.LOCKED: lock, Fault.CONFLICT: longest}
        began = time.monotonic()

        def pause_after(error: Exception, failures: int) -> float | None:
            limit = limits.get(self.fault(error), 0)
            if limit and failures == 1:
                # A first try may have spent its time on a lock before the connection broke.
                limit = longest
            if time.monotonic() - began >= limit:
                return None
            log.debug("%s: %s; trying again", self, self.reason(error))
            return random.uniform(0, 0.01 * 2 ** min(failures, 7))

        with self.explained():
            return retrying(attempt, pause_after)

    # Errors.

    def fault(self, error: BaseException | None) -> Fault:
        """The kind of fault behind an error of the driver, of SQLAlchemy, or of `explained`."""
        while isinstance(error, DatabaseError):
            error = error.__context__
        if isinstance(error, PendingRollbackError):
            return Fault.OUTAGE
        if isinstance(error, PoolTimeout):
            return Fault.POOL
        if isinstance(error, DBAPIError) and error.orig:
            if error.connection_invalidated:
                return Fault.OUTAGE
            error = error.orig
        if error is None or not self.is_from_driver(error):
            return Fault.OTHER
        # By name, because not every driver's module has all the classes of the standard.
        if any(kind.__name__ == "IntegrityError" for kind in type(error).__mro__):
            return Fault.CONSTRAINT
        return self.server.fault(error)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn a driver's error into one that names the database and holds no password."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, SQLAlchemyError) and not self.is_from_driver(error):
                raise
            reason = self.reason(error)
            fault = self.fault(error)
            if fault is Fault.LOCKED:
                raise Locked(
                    f"Another process holds a lock in {self} ({reason}). Wait for it to finish, "
                    "or end it if it is frozen, then run again."
                ) from None
            move = next_move(
                fault,
                embedded=self.path is not None,
                is_source=self.role is Role.SOURCE,
                temporary_folder=self.server.temporary_folder(),
            )
            raise DatabaseError(f"Cannot use {self}: {reason}. {move}") from None

    @staticmethod
    def reason(error: BaseException) -> str:
        """The driver's message in one line, without secrets or a final full stop."""
        text = str(getattr(error, "orig", None) or error).strip()
        # Firebird goes on in lines that begin with a dash. One of them shows a row's values.
        lines = re.sub(r"\n-(?=\w)(?!Problematic)", ", ", text).splitlines()
        first_line = lines[0] if lines else type(error).__name__
        return mask(first_line).rstrip(".")

    def is_from_driver(self, error: BaseException) -> bool:
        return isinstance(error, self.engine.dialect.loaded_dbapi.Error)

    # Forks.

    def close_for_fork(self) -> None:
        """Close an embedded database's file, and hold back its transactions until `after_fork`.

        A child must inherit no open SQLite file: it would trust locks that it does not hold.
        """
        if self._file_lock:
            self._file_lock.acquire()
            _held_for_fork.append(self._file_lock)
        if self.path and urls.is_file(self.url):
            self.engine.dispose()

    def disown(self) -> None:
        """In a forked child, leave the parent's connections alone."""
        for connection in list(self._in_use):
            _keep_for_ever(connection)
            with suppress(SQLAlchemyError):
                self.server.disown(connection.connection.driver_connection)
        self._in_use.clear()
        if not self.path:
            _keep_for_ever(self.engine.pool)
            self.engine.dispose(close=False)
        if self._file_lock:
            self._file_lock = threading.RLock()


_all: WeakSet[Database] = WeakSet()
_by_url: WeakValueDictionary[object, Database] = WeakValueDictionary()
_recent: deque[Database] = deque(maxlen=8)
"""These keep their connections for a later run. A loop over many tenants must not keep all."""
_held_for_fork: list[threading.RLock] = []


def open_database(spec: DatabaseSpec | Database, role: Role) -> Database:
    """The one Database of this process for a URL or an engine. Does not connect."""
    if isinstance(spec, Database):
        return spec
    if not isinstance(spec, (str, URL, Engine)):
        kind = type(spec).__name__
        move = " Pass its URL without the async driver." if kind.startswith("Async") else ""
        raise UsageError(
            f"{role.value.capitalize()} must be given as a URL or a SQLAlchemy Engine, "
            f"not as {kind}.{move}"
        )
    database = _of_engine(spec, role) if isinstance(spec, Engine) else _of_url(spec, role)
    database.refresh()
    return database


def _of_engine(engine: Engine, role: Role) -> Database:
    # Kept on the engine, so that both go, with their connections, when the script drops it.
    by_role: dict[Role, Database] = vars(engine).setdefault("_etlmanage", {})
    if role not in by_role:
        by_role.setdefault(role, Database(engine, role))  # another thread may have been faster
    return by_role[role]


def _of_url(spec: str | URL, role: Role) -> Database:
    # Also kept under the URL as it was written, which saves parsing. That may be a relative path.
    as_written = (spec, role, os.getcwd())
    database = _by_url.get(as_written)
    if database is None:
        url = urls.parse(spec, role.value)
        database = _by_url.get((url, role))
        if database is None:
            database = _by_url.setdefault((url, role), Database(url, role))
        _by_url[as_written] = database
    if database not in _recent.copy():  # another thread may append meanwhile
        _recent.append(database)
    return database


def close_source_files() -> None:
    """Close idle connections to sources that are files, which may be replaced before the next run.

    An open one keeps SQLite's write-ahead log alive, and that would be applied to the new file.
    """
    for database in list(_all):
        database.close_if_source_file()


def close_all() -> None:
    """Close every pooled connection, and forget what is known about each database."""
    for database in list(_all):
        database.close()
    _by_url.clear()
    _recent.clear()


def before_fork() -> None:
    for database in list(_all):
        database.close_for_fork()


def after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()


def after_fork_in_child() -> None:
    _held_for_fork.clear()
    pools.forget()
    for database in list(_all):
        database.disown()


def _keep_for_ever(inherited: object) -> None:
    """Keep an object from ever being freed, also at exit.

    Freeing a connection would roll back and close what the parent is using.
    """
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
