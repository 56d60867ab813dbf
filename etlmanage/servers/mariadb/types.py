"""What MariaDB's types hold, and its text for their values."""

from __future__ import annotations

import re
from datetime import timedelta
from decimal import Decimal
from typing import Any, NamedTuple

import sqlalchemy as sa

from etlmanage.values.exact import MICROSECOND, JsonNumber, Span
from etlmanage.values.spelling import scalar_text
from etlmanage.values.temporal.moments import clock_text
from etlmanage.values.types import DOUBLE, SINGLE, ColumnType, Family, integer

_COLUMNS = """
    SELECT column_name, data_type, column_type, character_maximum_length,
           character_set_name, numeric_precision, numeric_scale, datetime_precision,
           is_nullable = 'NO', column_key = 'PRI', extra
    FROM information_schema.columns
    WHERE table_schema = COALESCE(%s, DATABASE()) AND table_name = %s ORDER BY ordinal_position
"""
_CHECKS = """
    SELECT check_clause FROM information_schema.check_constraints
    WHERE constraint_schema = COALESCE(%s, DATABASE()) AND table_name = %s
"""
_IS_JSON = re.compile(r'json_valid\([`"]?(.+?)[`"]?\)')
_LABEL = re.compile(r"'((?:[^']|'')*)'")
_ESCAPE = re.compile(r"''|\\.")
_ESCAPED = {"\\0": "\0", "\\n": "\n", "\\r": "\r"}

_BITS = {"tinyint": 8, "smallint": 16, "mediumint": 24, "int": 32, "bigint": 64}
_LONGEST_TIME = 839 * 3600 * 10**6 - 1
_FIXED: dict[str, dict[str, Any]] = {
    "year": {"family": Family.INTEGER, "low": 0, "high": 2155, "gap": range(1, 1901)},
    "date": {"family": Family.DATE},
    "uuid": {"family": Family.UUID},
    "json": {"family": Family.JSON},
}


class Native(NamedTuple):
    """A column in the catalog."""

    name: str
    kind: str
    sql: str
    length: int | None
    charset: str | None
    precision: int | None
    scale: int | None
    second_digits: int | None
    is_required: bool
    is_key: bool
    extra: str | None

    @property
    def is_computed(self) -> bool:
        return " GENERATED" in (self.extra or "")  # not MySQL's DEFAULT_GENERATED

    @property
    def is_invisible(self) -> bool:
        return "INVISIBLE" in (self.extra or "")


def columns_of(connection: sa.Connection, table: sa.TableClause) -> list[Native]:
    """A text that must be valid JSON has the kind "json", as on MySQL."""
    columns = [Native(*row) for row in _ask(connection, _COLUMNS, table)]
    if not is_mariadb(connection) or all(column.kind != "longtext" for column in columns):
        return columns
    checks = (_IS_JSON.fullmatch(clause) for (clause,) in _ask(connection, _CHECKS, table))
    documents = {check[1] for check in checks if check}
    return [
        column._replace(kind="json", sql="json")
        if column.kind == "longtext" and column.name in documents
        else column
        for column in columns
    ]


def _ask(connection: sa.Connection, sql: str, table: sa.TableClause) -> list[list[Any]]:
    """MySQL gives some of its catalog's texts as bytes."""
    rows = connection.exec_driver_sql(sql, (table.schema and str(table.schema), str(table.name)))
    return [[part.decode() if isinstance(part, bytes) else part for part in row] for row in rows]


def is_mariadb(connection: sa.Connection) -> bool:
    return bool(getattr(connection.dialect, "is_mariadb", False))


def type_of(connection: sa.Connection, column: Native) -> ColumnType:
    if column.kind in _BITS:
        return integer(column.sql, _BITS[column.kind], is_signed="unsigned" not in column.sql)
    facts = _instant(connection, column) if column.kind == "timestamp" else _facts(column)
    sql = column.kind if column.kind in ("enum", "set") else column.sql
    return ColumnType(sql=sql, spell=as_text, **facts)


def _facts(column: Native) -> dict[str, Any]:
    kind = column.kind
    if kind in _FIXED:
        return _FIXED[kind]
    if kind == "decimal":
        return {"family": Family.DECIMAL, "precision": column.precision, "scale": column.scale}
    if kind in ("float", "double"):
        precision = SINGLE if kind == "float" else DOUBLE
        return {"family": Family.FLOAT, "precision": precision, "scale": column.scale}
    if kind == "bit":
        return {"family": Family.BITS, "length": column.precision, "is_padded": True}
    if kind == "datetime":
        return {"family": Family.TIMESTAMP, "scale": column.second_digits}
    if kind == "time":
        limits = {"low": -_LONGEST_TIME, "high": _LONGEST_TIME}
        return {"family": Family.INTERVAL, "scale": column.second_digits, **limits}
    if kind in ("enum", "set"):
        return {"family": Family.TEXT, "labels": _labels(column.sql), "is_set": kind == "set"}
    if kind.endswith(("binary", "blob")):
        return {"family": Family.BYTES, "length": column.length, "is_padded": kind == "binary"}
    if kind.endswith("char"):
        return {"family": Family.TEXT, "length": column.length, "is_padded": kind == "char"}
    if kind.endswith("text"):
        is_utf8 = (column.charset or "").startswith("utf8")
        return {"family": Family.TEXT, "length": column.length, "counts_bytes": is_utf8}
    if kind.startswith("inet"):
        return {"family": Family.OTHER}
    return {"family": Family.BYTES}  # a geometry


def _instant(connection: sa.Connection, column: Native) -> dict[str, Any]:
    version = connection.dialect.server_version_info or ()
    bits = 32 if is_mariadb(connection) and version >= (11, 5) else 31
    return {
        "family": Family.INSTANT,
        "low": 1 if column.second_digits and is_mariadb(connection) else 10**6,
        "high": 2**bits * 10**6 - 1,
        "scale": column.second_digits,
        "replaces_null": bool(column.is_required),  # by the current time
    }


def _labels(sql: str) -> frozenset[str] | None:
    """None if they are not known: the catalog shows a character of four bytes as "?"."""
    if "?" in sql:
        return None
    labels = _LABEL.findall(sql)
    return frozenset(_ESCAPE.sub(lambda m: _ESCAPED.get(m[0], m[0][1]), text) for text in labels)


def as_text(value: Any) -> str:
    """As an insert stores it in a text."""
    if isinstance(value, float) and not isinstance(value, JsonNumber):
        return _float_text(value)
    if isinstance(value, timedelta) and not Span.of(value).months:
        return time_text(value)
    return scalar_text(value)


def time_text(value: timedelta) -> str:
    seconds, fraction = divmod(abs(value) // MICROSECOND, 10**6)
    sign = "-" if value < timedelta(0) else ""
    return sign + clock_text(seconds * 10**6) + (f".{fraction:06}" if fraction else "")


def _float_text(value: float) -> str:
    number = Decimal(repr(value)).normalize()
    if not number.is_finite():
        return scalar_text(value)
    has_fraction = not value.is_integer()
    if number.adjusted() >= -15 and (number.adjusted() < 15 or has_fraction):
        return f"{number:f}"
    return f"{number:e}".replace("+", "")
