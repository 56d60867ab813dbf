"""DuckDB as a target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, CursorResult, Index, TableClause
from sqlalchemy.engine.cursor import FullyBufferedCursorFetchStrategy

from etlmanage.servers.duckdb.transaction import DuckTransaction
from etlmanage.servers.sql_text import POSTGRESQL_SYNTAX, NamePart
from etlmanage.servers.target import TargetPart
from etlmanage.servers.transaction import LoadTransaction

if TYPE_CHECKING:
    from etlmanage.servers.definitions import Definition
    from etlmanage.servers.inserts import Inserter

# In the order in which DuckDB looks for a table.
_TABLES_NAMED = """
    SELECT lower(database_name), lower(schema_name),
        temporary OR in_search_path(database_name, schema_name)
    FROM duckdb_tables() WHERE lower(table_name) = ?
    ORDER BY temporary DESC, database_name = current_database() DESC,
        list_position(current_schemas(false), schema_name) NULLS LAST
"""


def _current_catalog(connection: Connection) -> str:
    return str(connection.exec_driver_sql("SELECT lower(current_database())").scalar())


class DuckTargetPart(TargetPart):
    has_savepoints = False
    has_row_locks = False
    has_search_path = True
    row_address = ("rowid",)
    syntax = POSTGRESQL_SYNTAX

    def identify(self, connection: Connection, name: Sequence[NamePart]) -> object:
        *qualifiers, table = (part.text.lower() for part in name)
        candidates = connection.exec_driver_sql(_TABLES_NAMED, (table,)).all()
        for catalog, schema, is_searched in candidates:
            if qualifiers == [catalog, schema] or (is_searched and not qualifiers):
                return catalog, schema, table
            if qualifiers == [catalog] and schema == "main":
                return catalog, schema, table
            if qualifiers == [schema] and (is_searched or catalog == _current_catalog(connection)):
                return catalog, schema, table
        return None

    def has_index(self, connection: Connection, index: Index) -> bool:
        return True  # so that none is made: scans are fast, and indexes fail on repeated updates

    def durable_result(self, result: CursorResult[Any]) -> CursorResult[Any]:
        # A connection has one result at a time: the next statement would end this one in silence.
        has_rows = getattr(result, "cursor", None) is not None and result.returns_rows
        if has_rows and "etlmanage_from_cursor" not in result.context.execution_options:
            result.cursor_strategy = FullyBufferedCursorFetchStrategy(result.cursor)
        return result

    def rows_changed(self, result: CursorResult[Any]) -> int:
        return int(result.one()[0])

    def transaction(self, connection: Connection) -> LoadTransaction:
        return DuckTransaction(connection)

    def inserter(self, connection: Connection, table: TableClause) -> Inserter:
        from etlmanage.servers.duckdb.inserts import DuckInserter

        return DuckInserter(connection, table)

    def definition(
        self, connection: Connection, table: TableClause, *, is_same_server: bool
    ) -> Definition:
        from etlmanage.servers.duckdb.definitions import DuckDefinition

        return DuckDefinition(connection, table, is_same_server=is_same_server)

    def foreign_keys(self, connection: Connection, schema: str | None) -> dict[str, list[Any]]:
        return {}  # it cannot delete a parent and its child in one transaction in any order
