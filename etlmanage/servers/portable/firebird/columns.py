"""Firebird's columns, and its values as firebird-driver gives them."""

from __future__ import annotations

import re
from dataclasses import replace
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
_BITS_FOR_DIGITS = {4: 16, 9: 32, 18: 64, 38: 128}
_DAY_ZERO = datetime(1858, 11, 17)
_CHARSETS = re.compile(r"ASCII|ISO8859_\d+|WIN125\d")


class FirebirdColumns(TableColumns):
    def type_of(self, column: Any) -> ColumnType:
        kind = column["type"]
        name = kind.__visit_name__
        charset = getattr(kind, "charset", None)
        if name in _BITS:
            return integer(name, _BITS[name])
        if name in ("NUMERIC", "DECIMAL"):
            return _decimal_type(kind)
        if isinstance(kind, sa.Float):
            double = type_of(kind, sql=name, has_nan=True, has_infinity=True)
            return replace(double, precision=SINGLE) if name == "FLOAT" else double
        if name == "DECFLOAT":
            return type_of(
                kind, has_nan=True, has_infinity=True, precision=None, significant=kind.precision
            )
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
        """Send values untyped. The dialect would cast each to its type, less a NUMERIC's scale."""
        if kind.family is Family.TIMESTAMP:
            return Transfer(to_driver=_as_text_if_early)
        return Transfer()


class FirebirdReader(PortableReader):
    def run(self, query: sa.Select[Any]) -> None:
        super().run(query)
        cursor: Any = self._result.cursor
        cursor.stream_blob_threshold = -1  # or a large BLOB would come as an open file

    def type_in_result(self, column: Description) -> ColumnType:
        type_code = column[1]
        size_in_bytes = column[3]
        return SINGLE_FLOAT if type_code is float and size_in_bytes == 4 else UNKNOWN


def _decimal_type(kind: Any) -> ColumnType:
    """Describe a NUMERIC or DECIMAL.

    Its precision only chooses the integer that stores it, and it holds all that this holds.
    """
    name = kind.__visit_name__
    digits = kind.precision or 18
    if name == "DECIMAL":
        digits = max(digits, 9)
    bits = next(bits for most_digits, bits in _BITS_FOR_DIGITS.items() if digits <= most_digits)
    stored = integer(name, bits)
    return type_of(kind, low=stored.low, high=stored.high, precision=len(str(stored.high)))


def _as_text_if_early(value: datetime | str) -> datetime | str:
    """Spell a timestamp before the server's day zero, on which the driver would fail."""
    is_early = isinstance(value, datetime) and value < _DAY_ZERO
    return time_text.of_moment(value, digits=4) if is_early else value


def _codec(charset: str | None) -> str | None:
    """Python's name of a character set that lacks characters.

    The server refuses those too, but does not say in which row.
    """
    if charset and _CHARSETS.fullmatch(charset):
        return charset.lower().replace("win", "cp")
    return None


def _spell(value: Any) -> str:
    """Spell a value as the driver does for a column of text."""
    return str(value) if isinstance(value, (bool, Decimal)) else scalar_text(value)
