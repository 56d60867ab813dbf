"""The tables that etlmanage makes in DuckDB."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, ClassVar

import sqlalchemy as sa

from etlmanage.servers.definitions import MARK, RebuiltDefinition, signed
from etlmanage.servers.duckdb.inserts import DuckInserter
from etlmanage.servers.inserts import Field
from etlmanage.values.types import SINGLE, ColumnType, Family

_MOST_DIGITS = 38
_WIDEST_SCALE = 18
_BY_FAMILY = {
    Family.BOOLEAN: "BOOLEAN",
    Family.BYTES: "BLOB",
    Family.UUID: "UUID",
    Family.JSON: "JSON",
    Family.DATE: "DATE",
    Family.TIME: "TIME",
    Family.TIME_WITH_ZONE: "TIME WITH TIME ZONE",
    Family.TIMESTAMP: "TIMESTAMP",
    Family.INSTANT: "TIMESTAMP WITH TIME ZONE",
    Family.INTERVAL: "INTERVAL",
    Family.ARRAY: "JSON",
    Family.STRUCT: "JSON",
    Family.MAP: "JSON",
}
_IS_THIS = """
    {database} = current_database() AND lower({schema}) = lower(coalesce(?, current_schema()))
    AND lower(table_name) = lower(?)
"""
_EXISTS = "SELECT count(*) FROM information_schema.tables WHERE" + _IS_THIS.format(
    database="table_catalog", schema="table_schema"
)
_INDEXES = "SELECT sql FROM duckdb_indexes() WHERE" + _IS_THIS.format(
    database="database_name", schema="schema_name"
)
_COMMENTS = "SELECT comment FROM duckdb_columns() WHERE" + _IS_THIS.format(
    database="database_name", schema="schema_name"
)


class DuckDefinition(RebuiltDefinition):
    inserter = DuckInserter
    integers: ClassVar = {
        "SMALLINT": signed(16),
        "INTEGER": signed(32),
        "BIGINT": signed(64),
        "UBIGINT": range(2**64),
        "HUGEINT": signed(128),
    }

    @cached_property
    def fields(self) -> Mapping[str, Field]:
        exists = self._ask(_EXISTS).scalar()
        return super().fields if exists else {}

    def is_marked(self) -> bool:
        return MARK in self._ask(_COMMENTS).scalars().all()

    def rebuilds_to_widen(self, columns: Collection[str]) -> bool:
        return bool(self.attachments()) or not set(self.key).isdisjoint(columns)

    def attachments(self) -> list[str]:
        return list(self._ask(_INDEXES).scalars())

    def _ask(self, sql: str) -> sa.CursorResult[Any]:
        return self.connection.exec_driver_sql(sql, (self.table.schema, self.table.name))

    def declare(self, kind: ColumnType, *, is_key: bool = False) -> str:
        is_plain = not kind.contains(Family.OTHER) and kind.labels is None
        if self.is_same_server and kind.sql and is_plain:
            return kind.sql
        return super().declare(kind, is_key=is_key)

    def decimal(self, whole: int | None, scale: int | None) -> str:
        if whole is not None and scale is not None and whole + scale <= _MOST_DIGITS:
            return f"DECIMAL({whole + scale},{scale})"
        widest_scale = _WIDEST_SCALE if scale is None else min(scale, _WIDEST_SCALE)
        return f"DECIMAL({_MOST_DIGITS},{widest_scale})"

    def other(self, kind: ColumnType, *, is_key: bool) -> str:
        if kind.family is Family.FLOAT:
            return "FLOAT" if kind.precision == SINGLE else "DOUBLE"
        if kind.family is Family.ARRAY and kind.element and not kind.element.parts:
            return f"{self.declare(kind.element)}[]"
        if kind.family is Family.BITS and kind.is_padded:  # its BIT cannot be empty
            return "BIT"
        return _BY_FAMILY.get(kind.family, "VARCHAR")

    def create_schema(self) -> list[str]:
        schema = self.table.schema
        return [f"CREATE SCHEMA IF NOT EXISTS {self.quote(schema)}"] if schema else []
