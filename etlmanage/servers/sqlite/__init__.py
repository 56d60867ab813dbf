"""SQLite."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from sqlalchemy import URL, Connection, Insert, Table, TableClause, insert

from etlmanage.servers.base import (
    LOCK_WAIT,
    TURN_WAIT,
    Control,
    Fault,
    Indexes,
    Loading,
    Server,
    within,
)
from etlmanage.servers.sql_text import NamePart, Syntax
from etlmanage.servers.transaction import LoadTransaction, ended, refusal

if TYPE_CHECKING:
    from sqlalchemy import Select

    from etlmanage.servers.inserts import Inserter
    from etlmanage.servers.probe import Probe
    from etlmanage.servers.reads import Reader

_FAULTS = {
    "database is locked": Fault.LOCKED,
    "database table is locked": Fault.LOCKED,
    "locking protocol": Fault.CONFLICT,
    "database or disk is full": Fault.OUTAGE,
    "disk I/O error": Fault.OUTAGE,
    "no such table": Fault.NO_TABLE,
    "unable to open database file": Fault.NO_LOGIN,
    "attempt to write a readonly database": Fault.NO_RIGHT,
}
_INDEXES = """
    SELECT '', name, true FROM pragma_table_info(?1, ?2) WHERE pk = 1
    AND NOT EXISTS (SELECT 1 FROM pragma_index_list(?1, ?2) WHERE origin = 'pk')
    UNION ALL SELECT * FROM (
        SELECT i.name, c.name, i."unique" FROM pragma_index_list(?1, ?2) i
        JOIN pragma_index_info(i.name, ?2) c WHERE NOT i.partial ORDER BY i.name, c.seqno)
"""
_WRITES = (sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE)


def _driver(connection: Connection) -> sqlite3.Connection:
    return connection.connection.driver_connection  # type: ignore[return-value]


def _wait(connection: Connection, seconds: float) -> None:
    if connection.info.get("etlmanage.wait") != seconds:
        _driver(connection).execute(f"PRAGMA busy_timeout = {int(seconds * 1000)}")
        connection.info["etlmanage.wait"] = seconds


def _leave_transaction(connection: Connection) -> sqlite3.Connection:
    driver = _driver(connection)
    if driver.in_transaction:  # a user's engine may emit its own, deferred BEGIN
        driver.execute("ROLLBACK")
    return driver


def _begin(connection: Connection, statement: str) -> None:
    _leave_transaction(connection).execute(statement)


class _Transaction(LoadTransaction):
    """An authorizer denies its end and, once SQLite has rolled it back by itself, all else."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._mode = self.driver.isolation_level
        self._prepared_writes = 0
        self._has_refused = self._traces = False

    def begin(self, lock_wait: float | None) -> None:
        _wait(self.connection, 1)  # in slices, which the caller repeats: signals wait meanwhile
        _begin(self.connection, "BEGIN IMMEDIATE")
        _wait(self.connection, lock_wait or TURN_WAIT)
        self._changes_at_begin = self._changes()
        self.writes_at_begin = self._prepared_writes
        # A cached statement is not authorized again, and the driver's implicit BEGIN before it is.
        self.driver.isolation_level = "IMMEDIATE"
        self.driver.set_authorizer(self._authorize)

    def commit(self) -> None:
        self.unguard()
        if not self.is_open():
            raise ended()
        self.connection.commit()

    def unguard(self) -> None:
        self.driver.set_authorizer(lambda *_: sqlite3.SQLITE_OK)  # None needs Python 3.11
        if self._traces:
            self._traces = False
            self.driver.set_trace_callback(None)
        if self._mode is not None:  # setting None would commit
            self.driver.isolation_level = self._mode
        else:
            self.connection.info["etlmanage.autocommit"] = True

    def is_open(self) -> bool:
        return bool(self.driver.in_transaction)

    def is_refusal(self, error: BaseException) -> bool:
        return self._has_refused and str(error) in ("not authorized", "interrupted")

    def writes(self) -> object:
        self.driver.set_authorizer(self._authorize)  # so that each statement is prepared anew
        return self._prepared_writes

    def is_dirty(self) -> bool:
        return self._changes() != self._changes_at_begin

    def _changes(self) -> tuple[int, int]:
        """Of rows, and of the schemas: the file's own, the temporary one and attached ones."""
        run = self.driver.execute
        names = [name.replace('"', '""') for _, name, _ in run("PRAGMA database_list")]
        versions = (run(f'PRAGMA "{name}".schema_version').fetchone()[0] for name in names)
        return self.driver.total_changes, sum(versions)

    def _authorize(
        self, action: int, detail: str | None, _: object, schema: object, __: object
    ) -> int:
        if action == sqlite3.SQLITE_TRANSACTION or not self.driver.in_transaction:
            self._has_refused = True
            if detail == "ROLLBACK":
                self.spoiled = refusal("The script asked for a rollback")
            return sqlite3.SQLITE_DENY
        if action in _WRITES:
            self._prepared_writes += schema != "temp" and not str(detail).startswith("sqlite_")
        elif action == sqlite3.SQLITE_SAVEPOINT and not self._traces:
            # Outside a transaction a cached SAVEPOINT begins one, which RELEASE commits. Only a
            # trace sees that, and it slows every row, so it waits for the first savepoint.
            self._traces = True
            self.driver.set_trace_callback(self._interrupt_if_ended)
        return sqlite3.SQLITE_OK

    def _interrupt_if_ended(self, _: str) -> None:
        if not self.driver.in_transaction:
            self._has_refused = True
            self.driver.interrupt()


class _Loading(Loading):
    has_row_locks = False
    names_broken_foreign_key = False
    enforces_foreign_keys = "PRAGMA foreign_keys"
    row_address = ("rowid",)
    syntax = Syntax(
        quoted_name=r'"(?:[^"]|"")*"|`(?:[^`]|``)*`|\[[^\]]*\]', takes_literal_as_name=True
    )

    def identify(self, connection: Connection, name: Sequence[NamePart]) -> object:
        *above, table = (part.text.lower() for part in name)
        attached = [row.name for row in connection.exec_driver_sql("PRAGMA database_list")]
        has_columns = "SELECT count(*) FROM pragma_table_info(?, ?)"
        for schema in ["temp", *attached]:  # the order in which SQLite looks for a table
            is_meant = not above or above == [schema.lower()]
            if is_meant and connection.exec_driver_sql(has_columns, (table, schema)).scalar():
                return schema, table
        return None

    def transaction(self, connection: Connection) -> LoadTransaction:
        return _Transaction(connection)

    def inserter(self, connection: Connection, table: TableClause) -> Inserter:
        from etlmanage.servers.sqlite.inserts import SqliteInserter

        return SqliteInserter(connection, table)

    def foreign_keys(self, connection: Connection, schema: str | None) -> dict[str, list[Any]]:
        # SQLAlchemy reads ON DELETE out of the table's DDL, and not from every way to write that.
        found = super().foreign_keys(connection, schema)
        ask = 'SELECT "from", "table", on_delete FROM pragma_foreign_key_list(?, ?) WHERE seq = 0'
        for name, keys in found.items():
            rows = connection.exec_driver_sql(ask, (name, schema or "main"))
            actions = {(column, parent): action for column, parent, action in rows}
            for key in keys:
                first = (key["constrained_columns"][0], key["referred_table"])
                key["options"] = {"ondelete": actions[first]}
        return found

    def namesakes(self, connection: Connection, table: str) -> list[str]:
        return []  # a name means the same table throughout


class SQLite(Server):
    name = "sqlite"
    drivers = ("pysqlite",)
    embedded = True
    # Padded to the six digits that SQLAlchemy writes, because SQLite compares times as text.
    now = (
        "strftime('%Y-%m-%d %H:%M:%f000', 'now')",
        "strftime('%Y-%m-%d %H:%M:%f000', 'now', {} || ' seconds')",
    )
    control, target = Control(), _Loading()

    def engine_options(self, url: URL, *, writes: bool) -> dict[str, Any]:
        return {"max_overflow": -1}

    def fault(self, error: BaseException) -> Fault:
        return next((f for text, f in _FAULTS.items() if str(error).startswith(text)), Fault.OTHER)

    def begin(self, connection: Connection, *, write: bool) -> None:
        if not connection.info.get("etlmanage.control"):
            _wait(connection, LOCK_WAIT)
            _leave_transaction(connection).execute("PRAGMA foreign_keys = ON")
            _driver(connection).execute("PRAGMA synchronous = FULL")  # some builds default to less
            connection.info["etlmanage.control"] = True
        _begin(connection, "BEGIN IMMEDIATE" if write else "BEGIN")

    @contextmanager
    def schema_lock(self, connection: Connection, *, control: bool) -> Iterator[None]:
        _wait(connection, LOCK_WAIT)
        if control:  # so that a slow report never holds up a job
            _leave_transaction(connection).execute("PRAGMA journal_mode = WAL")
        _begin(connection, "BEGIN IMMEDIATE")
        yield
        connection.commit()

    def indexes(self, connection: Connection, table: TableClause) -> Indexes:
        found: dict[str, tuple[list[str], bool]] = {}
        rows = connection.exec_driver_sql(_INDEXES, (table.name, table.schema or "main"))
        for index, column, is_unique in rows:
            found.setdefault(index, ([], bool(is_unique)))[0].append(str(column))
        return list(found.values())

    def temporary_folder(self) -> str | None:
        named = (os.environ.get(name, "") for name in ("SQLITE_TMPDIR", "TMPDIR"))
        folders = (*named, "/var/tmp", "/usr/tmp", "/tmp")  # in SQLite's own order
        return next((path for path in folders if os.access(path, os.W_OK | os.X_OK)), os.curdir)

    def begin_read(self, connection: Connection) -> None:
        _wait(connection, 1)
        _begin(connection, "BEGIN")

    def release(self, connection: Connection, *, borrowed: bool, was_open: bool) -> None:
        if connection.info.pop("etlmanage.autocommit", False):
            _driver(connection).isolation_level = None

    def probe(self, connection: Connection) -> Probe:
        from etlmanage.servers.sqlite.source import ServerProbe

        return ServerProbe(connection)

    def reader(
        self, connection: Connection, query: Select[Any], table: TableClause | None
    ) -> Reader:
        from etlmanage.servers.sqlite.types import SqliteReader

        return SqliteReader(connection, query, table)

    def insert_if_absent(self, table: Table) -> Insert:
        return insert(table).prefix_with("OR IGNORE")

    def time_between(self) -> str:
        from etlmanage.servers.sqlite import iso_text

        return iso_text.between()

    def time_to_count(
        self, connection: Connection, table: Any, column: Any, ranges: Any, notes: list[Any]
    ) -> str:
        from etlmanage.servers.sqlite.plain_days import are_plain

        is_plain = are_plain(connection, table, column, ranges, notes)
        return within("{column}", "wall") if is_plain else self.time_between()

    def quoted(self, name: str) -> str:
        # In double quotes, SQLite would take a mistyped name for a string and find no rows.
        return "`{}`".format(name.replace("`", "``"))


server = SQLite()
