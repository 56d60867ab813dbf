"""The tables that etlmanage makes in SQLite."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar
from uuid import uuid4

from etlmanage.errors import UsageError
from etlmanage.servers.definitions import INCREMENT_ID, MARK, Declared, RebuiltDefinition, signed
from etlmanage.servers.sqlite.inserts import SqliteInserter
from etlmanage.values.types import ColumnType, Family

_BY_FAMILY = {
    Family.BOOLEAN: "BOOLEAN",
    Family.FLOAT: "REAL",
    Family.BYTES: "BLOB",
    Family.DATE: "DATE",
    Family.TIME: "TIME",
    Family.TIMESTAMP: "DATETIME",
    Family.INSTANT: "DATETIME",
    Family.JSON: "JSON",
    Family.ARRAY: "JSON",
    Family.STRUCT: "JSON",
    Family.MAP: "JSON",
}
_ATTACHMENTS = """
    SELECT sql FROM {}.sqlite_master
    WHERE tbl_name = ? COLLATE NOCASE AND type IN ('index', 'trigger') AND sql IS NOT NULL
"""
_DEFINITION = "SELECT sql FROM {}.sqlite_master WHERE name = ? COLLATE NOCASE AND type = 'table'"
_CASCADES_TO = """
    SELECT DISTINCT t.name FROM {}.sqlite_master t, pragma_foreign_key_list(t.name, ?) k
    WHERE t.type = 'table' AND k."table" = ? COLLATE NOCASE
    AND k.on_delete IN ('CASCADE', 'SET NULL', 'SET DEFAULT')
    AND (SELECT * FROM pragma_foreign_keys)
"""


class SqliteDefinition(RebuiltDefinition):
    inserter = SqliteInserter
    integers: ClassVar = {"BIGINT": signed(64)}  # an INTEGER key would number a NULL

    @property
    def _schema(self) -> str:
        return self.table.schema or "main"

    def cascades_to(self) -> list[str]:
        sql = _CASCADES_TO.format(self.quote(self._schema))
        return list(self.connection.exec_driver_sql(sql, (self._schema, self.table.name)).scalars())

    def is_marked(self) -> bool:
        sql = _DEFINITION.format(self.quote(self._schema))
        return MARK in (self.connection.exec_driver_sql(sql, (self.table.name,)).scalar() or "")

    def create_marked(self, columns: Declared, key: Sequence[str]) -> list[str]:
        return [f"CREATE TABLE {self.name} (/* {MARK} */ {self.body(columns, key)})"]

    def attachments(self) -> list[str]:
        sql = _ATTACHMENTS.format(self.quote(self._schema))
        return list(self.connection.exec_driver_sql(sql, (self.table.name,)).scalars())

    def decimal(self, whole: int | None, scale: int | None) -> str:
        if whole is None or scale is None:
            return "NUMERIC"
        return f"NUMERIC({whole + scale}, {scale})"

    def other(self, kind: ColumnType, *, is_key: bool) -> str:
        if self.is_same_server and kind.family is Family.OTHER:
            return ""  # a column without a type keeps each value as it is
        return _BY_FAMILY.get(kind.family, "TEXT")

    def create_schema(self) -> list[str]:
        if self._schema in self.connection.dialect.get_schema_names(self.connection):
            return []
        raise UsageError(
            f"SQLite has no schemas, so it cannot have a table in {self._schema!r}. Leave the "
            "schema out, or give it a file of its own as the target."
        )

    def complete(self, key: Sequence[str], *, is_indexed: bool) -> list[str]:
        if is_indexed:
            return []
        # A table that was renamed keeps its index, so the name must not follow from the table's.
        index = f"{self.quote(self._schema)}.etl_{uuid4().hex[:12]}_{INCREMENT_ID}"
        return [f"CREATE INDEX {index} ON {self.quote(self.table.name)} ({INCREMENT_ID})"]
