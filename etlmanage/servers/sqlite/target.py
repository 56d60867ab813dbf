"""SQLite as a target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, TableClause

from etlmanage.servers.sql_text import NamePart, Syntax
from etlmanage.servers.sqlite.transaction import SqliteTransaction
from etlmanage.servers.target import TargetPart
from etlmanage.servers.transaction import LoadTransaction

if TYPE_CHECKING:
    from etlmanage.servers.definitions import Definition
    from etlmanage.servers.inserts import Inserter

_COUNT_COLUMNS = "SELECT count(*) FROM pragma_table_info(?, ?)"
_DELETE_ACTIONS = (
    'SELECT "from", "table", on_delete FROM pragma_foreign_key_list(?, ?) WHERE seq = 0'
)


class SqliteTargetPart(TargetPart):
    has_row_locks = False
    names_broken_foreign_key = False
    enforces_foreign_keys = "PRAGMA foreign_keys"
    row_address = ("rowid",)
    syntax = Syntax(
        quoted_name=r'"(?:[^"]|"")*"|`(?:[^`]|``)*`|\[[^\]]*\]', takes_literal_as_name=True
    )

    def transaction(self, connection: Connection) -> LoadTransaction:
        return SqliteTransaction(connection)

    def inserter(self, connection: Connection, table: TableClause) -> Inserter:
        from etlmanage.servers.sqlite.inserts import SqliteInserter

        return SqliteInserter(connection, table)

    def definition(
        self, connection: Connection, table: TableClause, *, is_same_server: bool
    ) -> Definition:
        from etlmanage.servers.sqlite.definitions import SqliteDefinition

        return SqliteDefinition(connection, table, is_same_server=is_same_server)

    def identify(self, connection: Connection, name: Sequence[NamePart]) -> object:
        *qualifiers, table = (part.text.lower() for part in name)
        attached = [row.name for row in connection.exec_driver_sql("PRAGMA database_list")]
        for schema in ["temp", *attached]:  # the order in which SQLite looks for a table
            if qualifiers and qualifiers != [schema.lower()]:
                continue
            if connection.exec_driver_sql(_COUNT_COLUMNS, (table, schema)).scalar():
                return schema, table
        return None

    def foreign_keys(self, connection: Connection, schema: str | None) -> dict[str, list[Any]]:
        keys_by_table = super().foreign_keys(connection, schema)
        # SQLAlchemy reads ON DELETE out of the table's DDL, and not from every way to write that.
        for table, keys in keys_by_table.items():
            rows = connection.exec_driver_sql(_DELETE_ACTIONS, (table, schema or "main"))
            actions = {(first_column, parent): action for first_column, parent, action in rows}
            for key in keys:
                first_column = key["constrained_columns"][0]
                key["options"] = {"ondelete": actions[first_column, key["referred_table"]]}
        return keys_by_table

    def schemas_with_table(self, connection: Connection, table: str) -> list[str]:
        return []  # a name means the same table throughout
