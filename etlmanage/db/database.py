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
from contextlib import contextmanager, suppress
from enum import Enum
from functools import cached_property, partial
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
from etlmanage.servers.base import C, Fault
from etlmanage.system.retrying import retrying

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
        urls.check_driver(spec, role.value)
        self.engine = spec
        self.path = self.server.path(self.url)
        self.facts: dict[str, Any] = {}
        """What upper layers have verified about this database; forgotten when it is replaced."""
        self._inode = self._find_inode()
        self._busy = threading.RLock() if self.path and role is Role.CONTROL else None
        self._in_use: WeakSet[Connection] = WeakSet()
        _open.add(self)
        if not self._borrowed:
            finalize(self, self.engine.dispose).atexit = False

    def __str__(self) -> str:
        return f"{self.role.value} {self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return open_database, (self.full_url, self.role)

    @cached_property
    def full_url(self) -> str:
        """With the password: for other processes, never for a record or a message."""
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
        """Its server is asked once in a process. A file that is moved keeps its inode."""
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
        with suppress(OSError):
            return os.stat(self.path).st_ino if self.path else None
        return None

    def close(self) -> None:
        self.engine.dispose()
        self.facts.clear()

    def close_if_source_file(self) -> None:
        if self.role is Role.SOURCE and self.path and not self._borrowed:
            self.engine.pool.dispose()

    def connect(self, kind: type[C] = Connection) -> C:  # type: ignore[assignment]
        """A connection that is in a real transaction, even if its engine autocommits."""
        make = partial(pools.borrow, kind=kind) if self._borrowed else kind
        connection = self.server.connect(lambda: make(self.engine), self.path)
        self._in_use.add(connection)
        try:
            driver = connection.connection.driver_connection
            if self._borrowed and not self.server.embedded and self.server.autocommits(driver):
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

    def release(
        self,
        connection: Connection,
        *,
        first: Callable[[], None] = lambda: None,
        disconnect: bool = False,
    ) -> None:
        """Roll back what is open and give the connection back. Never raises a database's error."""
        if connection not in self._in_use:  # it is the parent's, in a forked child
            return
        self._in_use.discard(connection)
        try:
            if not connection.invalidated:
                first()
                was_open = connection.in_transaction()
                Connection.rollback(connection)
                self.server.release(connection, borrowed=self._borrowed, was_open=was_open)
                if disconnect or "etlmanage.unpooled" in connection.info:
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

    def transact(
        self,
        work: Callable[[Connection], T],
        *,
        write: bool = True,
        patience: float = 2.0,
        was_committed: Callable[[Connection, T], bool] | None = None,
    ) -> T:
        """Run `work` in one transaction, again after a conflict or an outage of `patience` seconds.

        When the connection breaks during the commit, nobody knows whether it took effect. Work that
        must not run twice passes `was_committed`, which looks.
        """
        unsure: list[T] = []

        def once() -> T:
            connection = self.connect(Batching)
            try:
                connection.start(write=write)
                if unsure and was_committed and was_committed(connection, unsure[-1]):
                    return unsure[-1]
                result = work(connection)
                unsure.append(result)
                connection.finish()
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

        def pause_after(error: Exception, failures: int) -> float | None:
            limit = limits.get(self.fault(error), 0)
            # A first try may have spent its time on a lock before the connection broke.
            if time.monotonic() - began >= (
                max(lock, outage) if limit and failures == 1 else limit
            ):
                return None
            log.debug("%s: %s; trying again", self, self.reason(error))
            return random.uniform(0, 0.01 * 2 ** min(failures, 7))

        with self.explained():
            return retrying(attempt, pause_after)

    def fault(self, error: BaseException | None) -> Fault:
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
            reason, fault = self.reason(error), self.fault(error)
            if fault is Fault.LOCKED:
                raise Locked(
                    f"Another process holds a lock in {self} ({reason}). Wait for it to finish, "
                    "or end it if it is frozen, then run again."
                ) from None
            move = next_move(
                fault,
                embedded=self.path is not None,
                temporary_folder=self.server.temporary_folder(),
            )
            raise DatabaseError(f"Cannot use {self}: {reason}. {move}") from None

    @staticmethod
    def reason(error: BaseException) -> str:
        text = str(getattr(error, "orig", None) or error).strip()
        # Firebird goes on in lines that begin with a dash. One of them shows a row's values.
        lines = re.sub(r"\n-(?=\w)(?!Problematic)", ", ", text).splitlines()
        return mask(lines[0] if lines else type(error).__name__).rstrip(".")

    def is_from_driver(self, error: BaseException) -> bool:
        return isinstance(error, self.engine.dialect.loaded_dbapi.Error)

    def close_for_fork(self) -> None:
        """A child must inherit no open SQLite file: it would trust locks that it does not hold."""
        if self._busy:
            self._busy.acquire()
            _forking.append(self._busy)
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
        self._busy = self._busy and threading.RLock()

    def _check_role(self, spec: URL | Engine) -> None:
        if self.role is Role.SOURCE and isinstance(spec, Engine):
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
    if isinstance(spec, Engine):
        # Kept on the engine, so that both go, with their connections, when the script drops it.
        kept: dict[Role, Database] = vars(spec).setdefault("_etlmanage", {})
        borrowed = kept.get(role) or kept.setdefault(role, Database(spec, role))
        borrowed.refresh()
        return borrowed
    typed = (spec, role, os.getcwd())
    if (database := _by_url.get(typed)) is None:
        url = urls.parse(spec, role.value)
        database = _by_url.get((url, role)) or _by_url.setdefault((url, role), Database(url, role))
        _by_url[typed] = database
    if database not in _recent.copy():
        _recent.append(database)
    database.refresh()
    return database


def close_source_files() -> None:
    """Close idle connections to sources that are files, which may be replaced before the next run.

    An open one keeps SQLite's write-ahead log alive, and that would be applied to the new file.
    """
    for database in list(_open):
        database.close_if_source_file()


def close_all() -> None:
    """Close every pooled connection, and forget what is known about each database."""
    for database in list(_open):
        database.close()
    _by_url.clear()
    _recent.clear()


_open: WeakSet[Database] = WeakSet()
_by_url: WeakValueDictionary[object, Database] = WeakValueDictionary()
_recent: deque[Database] = deque(maxlen=8)
"""These keep their connections for a later run. A loop over many tenants must not keep all."""
_forking: list[threading.RLock] = []


def before_fork() -> None:
    for database in list(_open):
        database.close_for_fork()


def after_fork() -> None:
    while _forking:
        _forking.pop().release()


def in_child() -> None:
    _forking.clear()
    pools.forget()
    for database in list(_open):
        database.disown()


def _keep_for_ever(inherited: object) -> None:
    """Freeing a connection, also at exit, would roll back and close what the parent is using."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
