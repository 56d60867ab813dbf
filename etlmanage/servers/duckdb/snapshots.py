"""DuckDB as a mirror reads it."""

from __future__ import annotations

from collections.abc import Sequence

from etlmanage.servers.duckdb.reads import text_in_utc
from etlmanage.servers.snapshots import NEVER_HAS_COMMA, HashingSnapshot, Relation
from etlmanage.values.types import ColumnType, Family

_SCHEMAS = "SELECT schema_name FROM duckdb_schemas() WHERE database_name = current_database()"
_RELATIONS = """
    SELECT table_name, table_type = 'BASE TABLE' FROM information_schema.tables
    WHERE table_catalog = current_database() AND table_schema = coalesce(?, current_schema())
"""
_PRIMARY_KEY = """
    SELECT unnest(constraint_column_names) FROM duckdb_constraints()
    WHERE database_name = current_database() AND schema_name = coalesce(?, current_schema())
    AND table_name = ? AND constraint_type = 'PRIMARY KEY'
"""


class DuckSnapshot(HashingSnapshot):
    # Its own hash() changes between versions.
    hash_of = (
        "(md5_number_lower(concat({names}, ',', {values}))::HUGEINT - (1::HUGEINT << 63))::BIGINT"
    )

    def schemas(self) -> list[str]:
        return list(self.connection.exec_driver_sql(_SCHEMAS).scalars())

    @property
    def default_schema(self) -> str:
        return str(self.connection.exec_driver_sql("SELECT current_schema()").scalar())

    def relations(self, schema: str | None) -> list[Relation]:
        rows = self.connection.exec_driver_sql(_RELATIONS, (schema,))
        return [Relation(schema=schema, name=name, is_table=is_table) for name, is_table in rows]

    def primary_key(self, table: Relation) -> list[str]:
        rows = self.connection.exec_driver_sql(_PRIMARY_KEY, (table.schema, table.name))
        return list(rows.scalars())

    def as_text(self, name: str, kind: ColumnType) -> str:
        if kind.family is Family.TEXT:
            return f"encode({self.quote(name)})"
        return f"{self.quote(name)}::VARCHAR"

    def between_commas(self, column: str, kind: ColumnType) -> str:
        if kind.family in NEVER_HAS_COMMA:
            return f"{column}::VARCHAR"
        if kind.family is Family.INSTANT:
            return text_in_utc(column, kind)
        text = f"({_without_zone(column, kind)})::VARCHAR"
        return f"strlen({text})::VARCHAR || ':' || {text}"

    def is_among(self, hash_sql: str, hashes: Sequence[int]) -> str:
        listed = ",".join(map(str, hashes))  # as one text, which its parser need not take apart
        return f"{hash_sql} IN (SELECT unnest(string_split('{listed}', ','))::BIGINT)"


def _without_zone(sql: str, kind: ColumnType) -> str:
    """SQL for a value that tells as much, and in which each instant is its text in UTC."""
    if not kind.contains(Family.INSTANT):
        return sql
    item = f"item{len(kind.sql)}"  # another than that of a list inside, whose type is shorter
    if kind.key and kind.element:
        key = _without_zone(f"{item}.key", kind.key)
        value = _without_zone(f"{item}.value", kind.element)
        return f"[row({key}, {value}) FOR {item} IN map_entries({sql})]"
    if kind.element:
        return f"[{_without_zone(item, kind.element)} FOR {item} IN {sql}]"
    if kind.fields:
        fields = []
        for name, field in kind.fields:
            escaped = name.replace("'", "''")
            fields.append(_without_zone(f"struct_extract({sql}, '{escaped}')", field))
        return f"CASE WHEN {sql} IS NOT NULL THEN row({', '.join(fields)}) END"
    return text_in_utc(sql, kind)
