"""SQLite as a mirror reads it. It has no hash function, so Python hashes its rows."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import sqlalchemy as sa

from etlmanage.servers import server_of
from etlmanage.servers.snapshots import NativeSnapshot, Origin, Relation
from etlmanage.servers.sqlite import types
from etlmanage.values.types import ColumnType, Family

# A virtual table has no page of its own. Its rows are in tables that are named after it.
_RELATIONS = """
    SELECT name, type = 'table' AND NOT EXISTS (
        SELECT 1 FROM {0}.sqlite_master v WHERE v.type = 'table' AND v.rootpage = 0
        AND (v.name = t.name OR t.name IN (SELECT v.name || '_' || value FROM json_each(?))))
    FROM {0}.sqlite_master t WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'
"""
_SHADOW_TABLES = (
    '["config", "content", "data", "docsize", "idx", "segdir", "segments", "stat", "node",'
    ' "parent", "rowid"]'
)
"""How those of full-text search and of R-trees end."""
_PRIMARY_KEY = "SELECT name FROM pragma_table_info(?, ?) WHERE pk ORDER BY pk"
_VIEW = "etlmanage_query"


class SqliteSnapshot(NativeSnapshot):
    sums = "sum({0} >> 32), sum({0} & 4294967295)"  # one sum would overflow

    def begin(self, origins: Sequence[Origin]) -> None:
        server_of(self.connection).begin_read(self.connection)
        self.connection.exec_driver_sql("PRAGMA schema_version").all()  # the first read begins it

    def relations(self, schema: str | None) -> list[Relation]:
        sql = _RELATIONS.format(self.quote(schema or "main"))
        rows = self.connection.exec_driver_sql(sql, (_SHADOW_TABLES,))
        return [Relation(schema=schema, name=name, is_table=bool(table)) for name, table in rows]

    def columns(self, origin: Origin) -> list[tuple[str, ColumnType]]:
        if isinstance(origin, Relation):
            fields = types.fields(self.connection, origin.clause)
            return [(field.name, field.type) for field in fields]
        without_types = super().columns(origin)
        # The driver does not tell a result's declared types, but the catalog tells a view's. A
        # parameter that has no literal, or a session that may not write, leaves them unknown.
        with suppress(sa.exc.CompileError, sa.exc.OperationalError):
            sql = self.no_rows(origin).compile(
                self.connection, compile_kwargs={"literal_binds": True}
            )
            self.connection.exec_driver_sql(f"CREATE TEMPORARY VIEW {_VIEW} AS {sql}")
            try:
                return self.columns(Relation(schema="temp", name=_VIEW))
            finally:
                self.connection.exec_driver_sql(f"DROP VIEW temp.{_VIEW}")
        return without_types

    def primary_key(self, table: Relation) -> list[str]:
        rows = self.connection.exec_driver_sql(_PRIMARY_KEY, (table.name, table.schema))
        return list(rows.scalars())

    def quote(self, name: str) -> str:
        return str(server_of(self.connection).quoted(name))

    def as_text(self, name: str, kind: ColumnType) -> str:
        column = self.quote(name)
        form = "BLOB" if kind.family is Family.TEXT else "TEXT"
        # A cast would keep only 15 digits of a float, and take any bytes for UTF-8.
        quoted = "'real'" if kind.family is Family.TEXT else "'real', 'blob'"
        whole = f"CASE WHEN typeof({column}) IN ({quoted}) THEN quote({column}) ELSE {column} END"
        return f"CAST({whole} AS {form})"
