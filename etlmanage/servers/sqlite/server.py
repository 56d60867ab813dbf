"""SQLite's `Server`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from sqlalchemy import URL, Connection, Insert, Select, Table, TableClause, insert

from etlmanage.servers.base import LOCK_WAIT, Indexes, Server, range_template
from etlmanage.servers.control import ControlPart
from etlmanage.servers.faults import Fault
from etlmanage.servers.sqlite.connections import (
    OWES_AUTOCOMMIT,
    driver_of,
    execute_outside_transaction,
    set_lock_wait,
    set_up_once,
)
from etlmanage.servers.sqlite.target import SqliteTargetPart

if TYPE_CHECKING:
    from etlmanage.servers.probe import Probe
    from etlmanage.servers.reads import Reader
    from etlmanage.servers.snapshots import Snapshot

_FAULT_BY_MESSAGE = {
    "database is locked": Fault.LOCKED,
    "database table is locked": Fault.LOCKED,
    "locking protocol": Fault.CONFLICT,
    "database or disk is full": Fault.OUTAGE,
    "disk I/O error": Fault.OUTAGE,
    "no such table": Fault.NO_TABLE,
    "unable to open database file": Fault.NO_LOGIN,
    "attempt to write a readonly database": Fault.NO_RIGHT,
}
# A row for each column of an index. The first part is for a key that is the rowid, and so has none.
_INDEXES = """
    SELECT '', name, true FROM pragma_table_info(?1, ?2) WHERE pk = 1
    AND NOT EXISTS (SELECT 1 FROM pragma_index_list(?1, ?2) WHERE origin = 'pk')
    UNION ALL SELECT * FROM (
        SELECT i.name, c.name, i."unique" FROM pragma_index_list(?1, ?2) i
        JOIN pragma_index_info(i.name, ?2) c WHERE NOT i.partial ORDER BY i.name, c.seqno)
"""


class SQLite(Server):
    name = "sqlite"
    drivers = ("pysqlite",)
    embedded = True
    # Padded to the six digits that SQLAlchemy writes, because SQLite compares times as text.
    now = (
        "strftime('%Y-%m-%d %H:%M:%f000', 'now')",
        "strftime('%Y-%m-%d %H:%M:%f000', 'now', {} || ' seconds')",
    )
    control = ControlPart()
    target = SqliteTargetPart()

    # As a source

    def probe(self, connection: Connection) -> Probe:
        from etlmanage.servers.sqlite.source import SqliteProbe

        return SqliteProbe(connection)

    def reader(
        self, connection: Connection, query: Select[Any], table: TableClause | None
    ) -> Reader:
        from etlmanage.servers.sqlite.reads import SqliteReader

        return SqliteReader(connection, query, table)

    def snapshot(self, connection: Connection) -> Snapshot:
        from etlmanage.servers.sqlite.snapshots import SqliteSnapshot

        return SqliteSnapshot(connection, self.reader)

    # Facts about a database

    def indexes(self, connection: Connection, table: TableClause) -> Indexes:
        indexes: dict[str, tuple[list[str], bool]] = {}
        rows = connection.exec_driver_sql(_INDEXES, (table.name, table.schema or "main"))
        for index_name, column, is_unique in rows:
            columns, _ = indexes.setdefault(index_name, ([], bool(is_unique)))
            columns.append(str(column))
        return list(indexes.values())

    def temporary_folder(self) -> str | None:
        folders = (  # in the order in which SQLite tries them
            os.environ.get("SQLITE_TMPDIR", ""),
            os.environ.get("TMPDIR", ""),
            "/var/tmp",
            "/usr/tmp",
            "/tmp",
        )
        for folder in folders:
            if os.access(folder, os.W_OK | os.X_OK):
                return folder
        return os.curdir

    # Errors

    def fault(self, error: BaseException) -> Fault:
        for beginning, fault in _FAULT_BY_MESSAGE.items():
            if str(error).startswith(beginning):
                return fault
        return Fault.OTHER

    # Connections

    def engine_options(self, url: URL, *, writes: bool) -> dict[str, Any]:
        return {"max_overflow": -1}

    def release(self, connection: Connection, *, borrowed: bool, was_open: bool) -> None:
        if connection.info.pop(OWES_AUTOCOMMIT, False):
            driver_of(connection).isolation_level = None

    # Transactions

    def begin(self, connection: Connection, *, write: bool) -> None:
        set_up_once(connection)
        execute_outside_transaction(connection, "BEGIN IMMEDIATE" if write else "BEGIN")

    def begin_read(self, connection: Connection) -> None:
        set_lock_wait(connection, seconds=1)
        execute_outside_transaction(connection, "BEGIN")

    @contextmanager
    def schema_lock(self, connection: Connection, *, control: bool) -> Iterator[None]:
        set_lock_wait(connection, LOCK_WAIT)
        if control:  # so that a slow report never holds up a job
            execute_outside_transaction(connection, "PRAGMA journal_mode = WAL")
        with _without_foreign_keys(connection) if control else nullcontext():
            execute_outside_transaction(connection, "BEGIN IMMEDIATE")
            yield
            connection.commit()

    # Spelling SQL

    def insert_if_absent(self, table: Table) -> Insert:
        return insert(table).prefix_with("OR IGNORE")

    def time_range_template(self) -> str:
        from etlmanage.servers.sqlite import iso_text

        return iso_text.template_for_any_spelling()

    def time_range_template_for_counts(
        self, connection: Connection, table: Any, column: Any, ranges: Any, notes: list[Any]
    ) -> str:
        from etlmanage.servers.sqlite.plain_days import are_plain

        if are_plain(connection, table, column, ranges, known_plain=notes):
            return range_template("{column}", form="wall")
        return self.time_range_template()

    def quoted(self, name: str) -> str:
        # In double quotes, SQLite would take a mistyped name for a string and find no rows.
        return "`" + name.replace("`", "``") + "`"


@contextmanager
def _without_foreign_keys(connection: Connection) -> Iterator[None]:
    """Switch them off for a migration, which can only be done before its transaction.

    SQLite changes a table by dropping it and making it anew. With foreign keys on, that would
    delete the rows that refer to it.
    """
    if not connection.exec_driver_sql("PRAGMA foreign_keys").scalar():
        yield
        return
    try:
        execute_outside_transaction(connection, "PRAGMA foreign_keys = OFF")
        yield
    finally:
        connection.invalidate()  # so that the pool does not hand it out like this


server = SQLite()
