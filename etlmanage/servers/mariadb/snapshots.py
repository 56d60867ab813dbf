"""MariaDB as a mirror reads it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from decimal import Decimal
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from etlmanage.servers import verbatim
from etlmanage.servers.mariadb import type_codes, types
from etlmanage.servers.mariadb.reads import MariaReader
from etlmanage.servers.mariadb.session import Session
from etlmanage.servers.snapshots import (
    NEVER_HAS_COMMA,
    HashingSnapshot,
    MakeReader,
    Origin,
    Relation,
)
from etlmanage.values.types import SINGLE, ColumnType, Family, integer

_SYSTEM_SCHEMAS = ("mysql", "information_schema", "performance_schema", "sys")
_RELATIONS = """
    SELECT CAST(table_name AS CHAR), table_type IN ('BASE TABLE', 'SYSTEM VERSIONED')
    FROM information_schema.tables WHERE table_schema = COALESCE(%s, DATABASE())
"""
_PRIMARY_KEY = """
    SELECT CAST(column_name AS CHAR) FROM information_schema.statistics
    WHERE table_schema = COALESCE(%s, DATABASE()) AND table_name = %s AND index_name = 'PRIMARY'
    ORDER BY seq_in_index
"""
_LONGEST_WRITE_TIMEOUT = 31_536_000
_LONGEST_INLINE = 255
"""A longer value is hashed by itself: CONCAT and CAST give NULL above `max_allowed_packet`."""
_BYTES_PER_LISTED_HASH = 25


class MariaSnapshot(HashingSnapshot):
    empty = "SPACE(0)"  # one sql_mode takes '' for NULL

    def __init__(self, connection: sa.Connection, reader: MakeReader) -> None:
        super().__init__(connection, reader)
        self._digest = "MD5({})" if types.is_mariadb(connection) else "SHA2({}, 256)"
        digest = self._digest.format("CONCAT_WS(',', {names}, {values})")
        self.hash_of = f"CAST(CONV(LEFT({digest}, 16), 16, -10) AS SIGNED)"
        self._write_timeout: int | None = None
        """The session's own, while it is raised."""

    def begin(self, origins: Sequence[Origin]) -> None:
        execute = self.connection.exec_driver_sql
        # The rows are streamed, and a slow target must not have the server hang up.
        self._write_timeout = execute("SELECT @@net_write_timeout").scalar_one()
        execute(f"SET net_write_timeout = {_LONGEST_WRITE_TIMEOUT}")
        execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        execute("START TRANSACTION READ ONLY, WITH CONSISTENT SNAPSHOT")

    def end(self) -> None:
        if self._write_timeout is not None:
            self.connection.exec_driver_sql(f"SET net_write_timeout = {self._write_timeout}")

    def relations(self, schema: str | None) -> list[Relation]:
        rows = self.connection.exec_driver_sql(_RELATIONS, (schema,))
        is_users = schema not in _SYSTEM_SCHEMAS
        return [
            Relation(schema=schema, name=name, is_table=is_users and bool(table))
            for name, table in rows
        ]

    def columns(self, origin: Origin) -> list[tuple[str, ColumnType]]:
        if isinstance(origin, Relation):
            natives = types.columns_of(self.connection, origin.clause)
            return [(column.name, types.type_of(self.connection, column)) for column in natives]
        with closing(MariaReader(self.connection, self.no_rows(origin), None)) as reader:
            signs = self._signs_of_types(origin, reader.names, reader.codes)
            kinds = map(_type_in_result, reader.types, reader.codes, signs)
            return list(zip(reader.names, kinds, strict=True))

    def _signs_of_types(self, query: Origin, names: Sequence[str], codes: Sequence[Any]) -> Any:
        """Ask for what not every driver tells of each column's type.

        That is -1 in a type that also holds a number's values, or else the character set.
        """
        no_rows = self.no_rows(query).limit(sa.literal_column("0")).subquery("r")
        one_row = sa.select(sa.literal_column("1")).subquery("n")
        signs = []
        for name, code in zip(names, codes, strict=True):
            column = f"r.{self.quote(name)}"
            is_number = code in (type_codes.BIGINT, type_codes.DECIMAL)
            sql = f"COALESCE({column}, -1)" if is_number else f"CHARSET({column})"
            signs.append(verbatim.expression(sql))
        return self.connection.execute(
            sa.select(*signs).outerjoin_from(one_row, no_rows, sa.text("TRUE"))
        ).one()

    def primary_key(self, table: Relation) -> list[str]:
        rows = self.connection.exec_driver_sql(_PRIMARY_KEY, (table.schema, table.name))
        return list(rows.scalars())

    def as_text(self, name: str, kind: ColumnType) -> str:
        form = "BINARY" if kind.family in (Family.TEXT, Family.JSON) else "CHAR"
        return f"CAST({self.quote(name)} AS {form})"

    def between_commas(self, column: str, kind: ColumnType) -> str:
        if kind.family is Family.FLOAT and kind.precision == SINGLE:
            return f"{column} * 1e0"  # its own text has only six digits
        if kind.family is Family.BITS:
            return f"{column} | 0"
        if kind.family is Family.INSTANT:
            return f"UNIX_TIMESTAMP({column})"
        if kind.family in NEVER_HAS_COMMA:
            return column
        if kind.family is Family.TEXT and kind.is_padded and self._pads_chars:
            column = f"RTRIM({column})"  # as it is read
        if kind.family is not Family.BYTES:
            column = f"CONVERT({column} USING utf8mb4)"
        if kind.length is None or kind.length > _LONGEST_INLINE:
            return self._digest.format(column)
        return f"CONCAT(LENGTH({column}), ':', CAST({column} AS BINARY))"

    @cached_property
    def _pads_chars(self) -> bool:
        return "PAD_CHAR_TO_FULL_LENGTH" in Session(self.connection).modes

    def most_listed(self) -> int:
        packet = self.connection.exec_driver_sql("SELECT @@max_allowed_packet").scalar_one()
        return min(super().most_listed(), int(packet) // 2 // _BYTES_PER_LISTED_HASH)


def _type_in_result(kind: ColumnType, code: Any, sign: Any) -> ColumnType:
    """Complete what the reader knows of a query's column."""
    if kind.family is Family.INTEGER:
        return integer("bigint", 64, is_signed=not isinstance(sign, Decimal))
    if code == type_codes.DECIMAL:
        return replace(kind, scale=-sign.as_tuple().exponent)
    if kind.family is Family.OTHER and sign == "binary":
        return ColumnType(family=Family.BYTES)
    if kind.family is Family.OTHER:
        return ColumnType(family=Family.TEXT, is_padded=code == type_codes.CHAR)
    return kind
