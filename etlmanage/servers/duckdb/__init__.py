"""DuckDB, as a source and as a target."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from sqlalchemy import (
    URL,
    Connection,
    CursorResult,
    Index,
    Insert,
    NullPool,
    Select,
    Table,
    TableClause,
    insert,
)
from sqlalchemy.engine.cursor import FullyBufferedCursorFetchStrategy
from sqlalchemy.exc import DBAPIError

from etlmanage.servers.base import C, Fault, Loading, Server
from etlmanage.servers.sql_text import POSTGRESQL_SYNTAX, NamePart
from etlmanage.servers.transaction import LoadTransaction, ended, refusal

if TYPE_CHECKING:
    from etlmanage.servers.inserts import Inserter
    from etlmanage.servers.probe import Probe
    from etlmanage.servers.reads import Reader
    from etlmanage.values.rules import Zone

_ENDINGS = ("commit", "rollback", "begin", "close")
_RUNNERS = ("execute", "executemany", "sql", "query", "from_query", "append")
_WRITES = ("INSERT", "UPDATE", "DELETE", "MERGE_INTO", "COPY")
_READS = ("SELECT", "SET", "PRAGMA")
_HIDDEN_WRITE = re.compile(r"\b(insert|update|delete|merge)\b", re.IGNORECASE)  # in a SELECT
_TEMPORARY = re.compile(r"\btemp(orary)?\b", re.IGNORECASE)


class _Transaction(LoadTransaction):
    """DuckDB cannot refuse a COMMIT, so its parser is asked about each text before that runs.

    It numbers its queries, and each that is not known to have only read may have written.
    """

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._reads = self._writes = 0
        self._has_temporary_table = False

    def begin(self, lock_wait: float | None) -> None:
        self._id = self._ask("txid_current()")
        self._guard(self.driver, _ENDINGS)
        vars(self.driver)["cursor"] = partial(self._cursor, self.driver.cursor)
        self.writes_at_begin, self._possible_writes_at_begin = self._writes, self._possible_writes()

    def commit(self) -> None:
        self.unguard()
        if self._ask("txid_current()") != self._id:
            raise ended()
        self.connection.commit()

    def unguard(self) -> None:
        for name in (*_ENDINGS, *_RUNNERS, "cursor"):
            vars(self.driver).pop(name, None)

    def writes(self) -> object:
        return self._writes

    def is_dirty(self) -> bool:
        return self._possible_writes() != self._possible_writes_at_begin

    def may_discard(self) -> bool:
        if not self.is_dirty():
            return True
        try:  # a transaction may write to one database only, so this fails if it has written
            self.connection.exec_driver_sql(
                "ATTACH ':memory:' AS etlmanage_probe; CREATE TABLE etlmanage_probe.t (n INT)"
            )
        except DBAPIError:
            self.spoiled = refusal("The work on job.connection was not committed before a step")
            return False
        return True

    def _possible_writes(self) -> int:
        return self._ask("current_query_id()") - self._reads

    def _ask(self, what: str) -> int:
        return int(self.connection.exec_driver_sql(f"SELECT {what}").one()[0])

    def _cursor(self, make: Callable[[], Any]) -> Any:
        cursor = make()
        self._guard(cursor, [name for name in _ENDINGS if name != "close"])
        return cursor

    def _guard(self, handle: Any, refused: Iterable[str]) -> None:
        """Hide the methods of a connection or cursor behind attributes of the instance."""
        vars(handle).update(
            {name: partial(self._refuse, name) for name in refused},
            **{name: partial(self._run, getattr(handle, name)) for name in _RUNNERS},
        )

    def _run(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.get("query", "")
        kinds = ["INSERT"] if method.__name__ == "append" else self._kinds(given)
        # DuckDB looks for a table among its caller's variables, so the call is made with those.
        caller, call = sys._getframe(1), partial(method, *args, **kwargs)  # noqa: SLF001
        result = eval("_etlmanage()", caller.f_globals, {**caller.f_locals, "_etlmanage": call})
        if method.__name__ == "execute":  # the others run a SELECT later, or many times
            self._reads += sum(kind in _READS for kind in kinds)
        self._writes += not self._has_temporary_table and any(kind in _WRITES for kind in kinds)
        return result

    def _kinds(self, query: Any) -> list[str]:
        """Of its statements. Refuses one that would end the transaction."""
        if isinstance(query, str) and query.lower().startswith("register"):
            return []  # a word of the SQLAlchemy dialect's own
        kinds = []
        for one in self.driver.extract_statements(query) if isinstance(query, str) else [query]:
            kind = one.type.name
            if kind == "TRANSACTION":
                self._refuse("rollback" if re.search("(?i)rollback|abort", one.query) else "commit")
            self._has_temporary_table |= kind == "CREATE" and bool(_TEMPORARY.search(one.query))
            if kind not in _READS or not _HIDDEN_WRITE.search(one.query):
                kinds.append(kind)
        return kinds

    def _refuse(self, what: str, *_: object) -> NoReturn:
        error = refusal(f"A {what} would end the target's transaction")
        if what == "rollback":
            self.spoiled = error
        raise error


# In the order in which DuckDB looks for a table.
_NAMESAKES = """
    SELECT lower(database_name), lower(schema_name),
        temporary OR in_search_path(database_name, schema_name)
    FROM duckdb_tables() WHERE lower(table_name) = ?
    ORDER BY temporary DESC, database_name = current_database() DESC,
        list_position(current_schemas(false), schema_name) NULLS LAST
"""


def _catalog(connection: Connection) -> str:
    return str(connection.exec_driver_sql("SELECT lower(current_database())").scalar())


class _Loading(Loading):
    has_savepoints = has_row_locks = False
    has_search_path = True
    row_address = ("rowid",)
    syntax = POSTGRESQL_SYNTAX

    def identify(self, connection: Connection, name: Sequence[NamePart]) -> object:
        *above, table = (part.text.lower() for part in name)
        for catalog, schema, is_searched in connection.exec_driver_sql(_NAMESAKES, (table,)).all():
            if above == [catalog, schema] or (is_searched and not above):
                return catalog, schema, table
            if above == [catalog] and schema == "main":
                return catalog, schema, table
            if above == [schema] and (is_searched or catalog == _catalog(connection)):
                return catalog, schema, table
        return None

    def has_index(self, connection: Connection, index: Index) -> bool:
        return True  # it has none: DuckDB scans fast, and its indexes trip over repeated updates

    def kept(self, result: CursorResult[Any]) -> CursorResult[Any]:
        # A connection has one result at a time: the next statement would end this one in silence.
        if getattr(result, "cursor", None) is not None and result.returns_rows:
            result.cursor_strategy = FullyBufferedCursorFetchStrategy(result.cursor)
        return result

    def rows_changed(self, result: CursorResult[Any]) -> int:
        return int(result.one()[0])

    def transaction(self, connection: Connection) -> LoadTransaction:
        return _Transaction(connection)

    def inserter(self, connection: Connection, table: TableClause) -> Inserter:
        from etlmanage.servers.duckdb.inserts import DuckInserter

        return DuckInserter(connection, table)

    def foreign_keys(self, connection: Connection, schema: str | None) -> dict[str, list[Any]]:
        return {}  # it cannot delete a parent and its child in one transaction in any order


_opening: dict[int, threading.Lock] = {}
"""By process, since a fork may copy one that is held."""


def _state(path: str | None) -> object:
    """A checkpoint changes the time or, within one tick of the clock, removes the log."""
    with suppress(OSError):
        found = os.stat(path or "")
        return found.st_mtime_ns, found.st_size, os.path.exists(f"{path}.wal")
    return None


class DuckDB(Server):
    name = "duckdb"
    extra = "duckdb"
    embedded = True
    now = "now()", "(now() + to_seconds({}))"
    target = _Loading()

    def engine_options(self, url: URL, *, writes: bool) -> dict[str, Any]:
        return {"poolclass": NullPool}  # an open connection locks every other process out

    def connect(self, make: Callable[[], C], path: str | None) -> C:
        """DuckDB 2.0 reads the file's header before it takes the lock.

        If another process closes the file in between, our next checkpoint would undo its commits.
        """
        with _opening.setdefault(os.getpid(), threading.Lock()):  # threads share what is opened
            while True:
                before = _state(path)
                try:
                    connection = make()
                except DBAPIError as error:
                    if _state(path) == before or self.fault(error.orig or error) is Fault.LOCKED:
                        raise
                else:
                    if _state(path) == before:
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
        missing = text.startswith("Catalog Error: Table") and "does not exist" in text
        return Fault.NO_TABLE if missing else Fault.OTHER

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
        from etlmanage.servers.duckdb.source import ServerProbe

        return ServerProbe(connection)

    def reader(
        self, connection: Connection, query: Select[Any], table: TableClause | None
    ) -> Reader:
        from etlmanage.servers.duckdb.reads import DuckReader

        return DuckReader(connection, query, table)

    def session_zone(self, connection: Connection, owner: str) -> Zone:
        from etlmanage.servers.duckdb.types import session_zone

        return session_zone(connection, owner)

    def insert_if_absent(self, table: Table) -> Insert:
        return insert(table).prefix_with("OR IGNORE")

    def quoted(self, name: str) -> str:
        return '"{}"'.format(name.replace('"', '""'))  # it has more keywords than its dialect knows


server = DuckDB()
