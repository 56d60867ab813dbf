"""Reading the two sides of a mirror: in snapshots of their own, or through a job's transaction."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from sqlalchemy import Connection
from sqlalchemy.exc import SQLAlchemyError

from etlmanage.db import Database
from etlmanage.errors import SourceError, UsageError
from etlmanage.servers.base import TURN_WAIT
from etlmanage.servers.snapshots import Origin, Snapshot
from etlmanage.targets.base import Target
from etlmanage.targets.sql.target import AtomicTarget, SqlTarget

Borrow = Callable[[], AbstractContextManager[Connection]]
"""Gives the connection of a transaction that writes to the target."""


class Sides:
    """The source and the target of one call. Outside an atomic job it can be pickled."""

    def __init__(self, source: Database, target: Target) -> None:
        target = checked_target(target)
        if source.path and source.url.database == source.path and not os.path.exists(source.path):
            raise SourceError(f"The source {source.path} does not exist. Check the URL.")
        self.source = source
        self.target = target
        self.are_same = _are_same(source, target.database)
        self._shared: Snapshot | None = None

    @property
    def is_atomic(self) -> bool:
        return isinstance(self.target, AtomicTarget)

    @property
    def has_shared_transaction(self) -> bool:
        """Whether an atomic job has begun its transaction in the target."""
        return isinstance(self.target, AtomicTarget) and self.target.has_begun

    @contextmanager
    def one_snapshot(self, origins: Sequence[Origin]) -> Iterator[None]:
        """In this block, all tables of the source are read as of one moment."""
        with nullcontext() if self.are_same else snapshot_of(self.source, origins) as self._shared:
            try:
                yield
            finally:
                self._shared = None

    def read_source(
        self, origins: Sequence[Origin] = (), writing: Borrow | None = None
    ) -> AbstractContextManager[Snapshot]:
        """Read the source. `writing` is the transaction that the rows are for, if there is one."""
        if self._shared:
            return nullcontext(self._shared)
        if self.are_same and self.has_shared_transaction:
            return self.read_target()
        if self.are_same and self.source.path and writing:  # a reader would hold its commit up
            return self.read_target(writing)
        return snapshot_of(self.source, origins)

    def read_target(self, writing: Borrow | None = None) -> AbstractContextManager[Snapshot]:
        """Read the target, through the transaction `writing` if there is one."""
        target = self.target
        if writing:
            return _borrowed(target.database, writing)
        if isinstance(target, AtomicTarget) and target.has_begun:
            return _borrowed(target.database, target.shared_load(None).unguarded)
        return snapshot_of(target.database)

    @contextmanager
    def hanging_up_on_error(self, source: Snapshot) -> Iterator[None]:
        """Leave a read that is half done. MariaDB's drivers would fetch all of its other rows."""
        try:
            yield
        except BaseException:
            if not source.is_shared and not self.source.server.embedded:
                source.connection.invalidate()
            raise


def checked_target(target: Target) -> SqlTarget:
    """Raises UsageError if no mirror can be made there."""
    if not isinstance(target, SqlTarget) or not target.database.server.target.makes_tables:
        raise UsageError(
            "A mirror's target is PostgreSQL, MariaDB, SQLite or DuckDB. Pass one as the job's "
            "target. For another, use windows and write()."
        )
    return target


def _are_same(source: Database, target: Database) -> bool:
    if source.is_same(target):
        return True
    if source.path or source.server is not target.server:
        return False
    description = source.place().description
    return description is not None and description == target.place().description


@contextmanager
def snapshot_of(database: Database, origins: Sequence[Origin] = ()) -> Iterator[Snapshot]:
    """A transaction that only reads. A driver's error in the block is taken for this database's."""

    def begin() -> Snapshot:
        snapshot = database.server.snapshot(database.connect())
        try:
            snapshot.begin(origins)
        except BaseException:
            _end(database, snapshot)
            raise
        return snapshot

    snapshot = database.retry(begin, outage=2, lock=TURN_WAIT if database.path else 0)
    try:
        with database.explained():
            yield snapshot
    finally:
        _end(database, snapshot)


def _end(database: Database, snapshot: Snapshot) -> None:
    with suppress(SQLAlchemyError):  # then its connection is broken, and is not used again
        snapshot.end()
    database.release(snapshot.connection)


@contextmanager
def _borrowed(database: Database, borrow: Borrow) -> Iterator[Snapshot]:
    with borrow() as connection:
        snapshot = database.server.snapshot(connection)
        snapshot.share()
        yield snapshot
