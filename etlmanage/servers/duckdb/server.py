"""DuckDB's `Server`."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from sqlalchemy import URL, Connection, Insert, NullPool, Select, Table, TableClause, insert
from sqlalchemy.exc import DBAPIError

from etlmanage.servers.base import C, Server
from etlmanage.servers.duckdb.target import DuckTargetPart
from etlmanage.servers.faults import Fault

if TYPE_CHECKING:
    from etlmanage.servers.probe import Probe
    from etlmanage.servers.reads import Reader
    from etlmanage.servers.snapshots import Snapshot
    from etlmanage.values.rules import Zone

_opening_locks: dict[int, threading.Lock] = {}
"""The lock for opening a file. There is one for each process id: a fork may copy it held."""


def _file_state(path: str | None) -> object:
    """A value that changes with each of DuckDB's checkpoints. None if there is no file.

    A checkpoint changes the time or, within one tick of the clock, removes the log.
    """
    with suppress(OSError):
        stat = os.stat(path or "")
        return stat.st_mtime_ns, stat.st_size, os.path.exists(f"{path}.wal")
    return None


class DuckDB(Server):
    name = "duckdb"
    extra = "duckdb"
    embedded = True
    now = "now()", "(now() + to_seconds({}))"
    target = DuckTargetPart()

    def engine_options(self, url: URL, *, writes: bool) -> dict[str, Any]:
        return {"poolclass": NullPool}  # an open connection locks every other process out

    def connect(self, make: Callable[[], C], path: str | None) -> C:
        """Open the file, and open it again if it has changed meanwhile.

        DuckDB 2.0 reads the file's header before it takes the lock. If another process closes the
        file in between, our next checkpoint would undo its commits.
        """
        lock = _opening_locks.setdefault(os.getpid(), threading.Lock())
        with lock:  # threads share what is opened
            while True:
                before = _file_state(path)
                try:
                    connection = make()
                except DBAPIError as error:
                    has_changed = _file_state(path) != before
                    if not has_changed or self.fault(error.orig or error) is Fault.LOCKED:
                        raise
                else:
                    if _file_state(path) == before:
                        return connection
                    connection.invalidate()
                    Connection.close(connection)

    def fault(self, error: BaseException) -> Fault:
        text = str(error)
        if "Could not set lock" in text:
            return Fault.LOCKED
        if "conflict" in text.lower():
            return Fault.CONFLICT
        if "transaction is aborted" in text:
            return Fault.ABORTED
        if text.startswith("IO Error: Cannot open file"):
            return Fault.NO_LOGIN
        is_missing = text.startswith("Catalog Error: Table") and "does not exist" in text
        return Fault.NO_TABLE if is_missing else Fault.OTHER

    @contextmanager
    def schema_lock(self, connection: Connection, *, control: bool) -> Iterator[None]:
        yield  # the connection itself locks the file
        connection.commit()

    def nullable_columns(self, connection: Connection, table: TableClause) -> list[str]:
        name = connection.dialect.identifier_preparer.format_table(table)
        columns = connection.exec_driver_sql(f"DESCRIBE {name}")
        return [column for column, _, takes_null, *_ in columns if takes_null == "YES"]

    def indexes(self, connection: Connection, table: TableClause) -> None:
        return None

    def probe(self, connection: Connection) -> Probe:
        from etlmanage.servers.duckdb.source import DuckProbe

        return DuckProbe(connection)

    def reader(
        self, connection: Connection, query: Select[Any], table: TableClause | None
    ) -> Reader:
        from etlmanage.servers.duckdb.reads import DuckReader

        return DuckReader(connection, query, table)

    def snapshot(self, connection: Connection) -> Snapshot:
        from etlmanage.servers.duckdb.snapshots import DuckSnapshot

        return DuckSnapshot(connection, self.reader)

    def session_zone(self, connection: Connection, owner: str) -> Zone:
        from etlmanage.servers.duckdb.types import session_zone

        return session_zone(connection, owner)

    def insert_if_absent(self, table: Table) -> Insert:
        return insert(table).prefix_with("OR IGNORE")

    def quoted(self, name: str) -> str:
        return '"{}"'.format(name.replace('"', '""'))  # it has more keywords than its dialect knows


server = DuckDB()
