"""Firebird's columns, and its values as firebird-driver gives them."""

from __future__ import annotations

import re
from datetime import datetime
from decimal import Decimal
from typing import Any

import sqlalchemy as sa
from sqlalchemy.types import TypeEngine

from etlmanage.servers.portable import time_text
from etlmanage.servers.portable.columns import TableColumns, Transfer
from etlmanage.servers.portable.reads import SINGLE_FLOAT, Description, PortableReader
from etlmanage.servers.reflected import type_of
from etlmanage.values.spelling import scalar_text
from etlmanage.values.types import SINGLE, UNKNOWN, ColumnType, Family, integer

_BITS = {"SMALLINT": 16, "INTEGER": 32, "BIGINT": 64, "INT128": 128}
_DAY_ZERO = datetime(1858, 11, 17)
_CHARSETS = re.compile(r"ASCII|ISO8859_\d+|WIN125\d")


class FirebirdColumns(TableColumns):
    def type_of(self, column: Any) -> ColumnType:
        kind = column["type"]
        name, charset = kind.__visit_name__, getattr(kind, "charset", None)
        if name in _BITS:
            return integer(name, _BITS[name])
        if name in ("NUMERIC", "DECIMAL"):
            return type_of(kind, **_range(name, kind.precision))
        if isinstance(kind, sa.Float):
            bits = {"precision": SINGLE} if name == "FLOAT" else {}
            return type_of(kind, sql=name, has_nan=True, has_infinity=True, **bits)
        if name == "DECFLOAT":
            digits = {"precision": None, "significant": kind.precision}
            return type_of(kind, has_nan=True, has_infinity=True, **digits)
        if isinstance(kind, (sa.DateTime, sa.Time)):
            return type_of(kind, scale=4)
        if charset == "OCTETS":
            return type_of(kind, family=Family.BYTES)
        if isinstance(kind, sa.String):
            return type_of(
                kind, counts_bytes=charset == "NONE", encoding=_codec(charset), spell=_spell
            )
        return type_of(kind)

    def transfer(self, kind: ColumnType, native: TypeEngine[Any]) -> Transfer:
        """The dialect would cast each value to the reflected type, less a NUMERIC's scale."""
        return Transfer(to_driver=_timestamp) if kind.family is Family.TIMESTAMP else Transfer()


class FirebirdReader(PortableReader):
    def run(self, query: sa.Select[Any]) -> None:
        super().run(query)
        cursor: Any = self._result.cursor
        cursor.stream_blob_threshold = -1  # or a large BLOB would come as an open file

    def type_in_result(self, column: Description) -> ColumnType:
        return SINGLE_FLOAT if column[1] is float and column[3] == 4 else UNKNOWN


def _range(name: str, precision: int | None) -> dict[str, Any]:
    """The precision only chooses an integer, and the column holds all that this holds."""
    digits = precision or 18
    if name == "DECIMAL":
        digits = max(digits, 9)
    bits = next(bits for most, bits in ((4, 16), (9, 32), (18, 64), (38, 128)) if digits <= most)
    stored = integer(name, bits)
    return {"low": stored.low, "high": stored.high, "precision": len(str(stored.high))}


def _timestamp(value: datetime | str) -> datetime | str:
    """The driver fails on one before the server's day zero."""
    is_early = isinstance(value, datetime) and value < _DAY_ZERO
    return time_text.of_moment(value, digits=4) if is_early else value


def _codec(charset: str | None) -> str | None:
    """The server too refuses a character that a set lacks, but does not say in which row."""
    if charset and _CHARSETS.fullmatch(charset):
        return charset.lower().replace("win", "cp")
    return None


def _spell(value: Any) -> str:
    """As the driver spells a value for a column of text."""
    return str(value) if isinstance(value, (bool, Decimal)) else scalar_text(value)
