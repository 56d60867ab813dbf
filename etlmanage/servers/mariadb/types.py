"""What MariaDB's types hold, and its text for their values."""

from __future__ import annotations

import re
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from etlmanage.model.frozen import frozen
from etlmanage.values.exact import MICROSECOND, IntervalParts, JsonNumber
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
_JSON_CHECK = re.compile(r'json_valid\([`"]?(.+?)[`"]?\)')
_LABEL = re.compile(r"'((?:[^']|'')*)'")
_ESCAPE = re.compile(r"''|\\.")
_CONTROL_CHARACTERS = {"\\0": "\0", "\\n": "\n", "\\r": "\r"}

_INTEGER_BITS = {"tinyint": 8, "smallint": 16, "mediumint": 24, "int": 32, "bigint": 64}
_LONGEST_TIME = 839 * 3600 * 10**6 - 1  # 838:59:59.999999
_FACTS_WITHOUT_SIZE: dict[str, dict[str, Any]] = {
    "year": {"family": Family.INTEGER, "low": 0, "high": 2155, "gap": range(1, 1901)},
    "date": {"family": Family.DATE},
    "uuid": {"family": Family.UUID},
    "json": {"family": Family.JSON},
}


@frozen
class NativeColumn:
    """A column as the catalog describes it."""

    name: str
    kind: str
    """The bare name of its type, such as "int"."""
    sql: str
    """Its whole type, such as "int(10) unsigned"."""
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


def columns_of(connection: sa.Connection, table: sa.TableClause) -> list[NativeColumn]:
    """Read a table's columns. A text that must be valid JSON has the kind "json", as on MySQL."""
    columns = [_native_column(row) for row in _query_catalog(connection, _COLUMNS, table)]
    may_have_json = is_mariadb(connection) and any(column.kind == "longtext" for column in columns)
    if not may_have_json:
        return columns
    json_names = _checked_as_json(connection, table)
    for place, column in enumerate(columns):
        if column.kind == "longtext" and column.name in json_names:
            columns[place] = replace(column, kind="json", sql="json")
    return columns


def _native_column(row: list[Any]) -> NativeColumn:
    name, kind, sql, length, charset, precision, scale, digits, is_required, is_key, extra = row
    return NativeColumn(
        name=name,
        kind=kind,
        sql=sql,
        length=length,
        charset=charset,
        precision=precision,
        scale=scale,
        second_digits=digits,
        is_required=bool(is_required),
        is_key=bool(is_key),
        extra=extra,
    )


def _checked_as_json(connection: sa.Connection, table: sa.TableClause) -> set[str]:
    """Name the columns that have a check for valid JSON."""
    names = set()
    for (clause,) in _query_catalog(connection, _CHECKS, table):
        if match := _JSON_CHECK.fullmatch(clause):
            names.add(match[1])
    return names


def _query_catalog(connection: sa.Connection, sql: str, table: sa.TableClause) -> list[list[Any]]:
    """Run a query about a table. MySQL gives some of its catalog's texts as bytes."""
    schema = None if table.schema is None else str(table.schema)
    rows = connection.exec_driver_sql(sql, (schema, str(table.name)))
    return [
        [value.decode() if isinstance(value, bytes) else value for value in row] for row in rows
    ]


def is_mariadb(connection: sa.Connection) -> bool:
    """Whether the server is MariaDB and not MySQL."""
    return bool(getattr(connection.dialect, "is_mariadb", False))


def type_of(connection: sa.Connection, column: NativeColumn) -> ColumnType:
    if column.kind in _INTEGER_BITS:
        is_signed = "unsigned" not in column.sql
        return integer(column.sql, _INTEGER_BITS[column.kind], is_signed=is_signed)
    facts = _timestamp_facts(connection, column) if column.kind == "timestamp" else _facts(column)
    sql = column.kind if column.kind in ("enum", "set") else column.sql  # without all the labels
    return ColumnType(sql=sql, spell=as_text, **facts)


def _facts(column: NativeColumn) -> dict[str, Any]:
    """Return the fields of a `ColumnType` for a type that is no integer and no TIMESTAMP."""
    kind = column.kind
    if kind in _FACTS_WITHOUT_SIZE:
        return _FACTS_WITHOUT_SIZE[kind]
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
        return {
            "family": Family.INTERVAL,
            "scale": column.second_digits,
            "low": -_LONGEST_TIME,
            "high": _LONGEST_TIME,
        }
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


def _timestamp_facts(connection: sa.Connection, column: NativeColumn) -> dict[str, Any]:
    """Return the fields for a TIMESTAMP, which counts seconds since 1970. 0 is the zero date."""
    version = connection.dialect.server_version_info or ()
    bits = 32 if is_mariadb(connection) and version >= (11, 5) else 31
    holds_part_of_first_second = column.second_digits and is_mariadb(connection)
    return {
        "family": Family.INSTANT,
        "low": 1 if holds_part_of_first_second else 10**6,
        "high": 2**bits * 10**6 - 1,
        "scale": column.second_digits,
        "replaces_null": column.is_required,  # by the current time
    }


def _labels(sql: str) -> frozenset[str] | None:
    """Read the labels from the type of an ENUM or a SET.

    None if they are not known: the catalog shows a character of four bytes as "?".
    """
    if "?" in sql:
        return None
    return frozenset(_ESCAPE.sub(_unescaped, label) for label in _LABEL.findall(sql))


def _unescaped(match: re.Match[str]) -> str:
    escape = match[0]
    return _CONTROL_CHARACTERS.get(escape, escape[1])


def as_text(value: Any) -> str:
    """Spell a value as the server does when it is inserted into a text column."""
    if isinstance(value, float) and not isinstance(value, JsonNumber):
        return _float_text(value)
    if isinstance(value, timedelta) and not IntervalParts.of(value).months:
        return time_text(value)
    return scalar_text(value)


def time_text(value: timedelta) -> str:
    """Spell a duration as a TIME."""
    seconds, microseconds = divmod(abs(value) // MICROSECOND, 10**6)
    sign = "-" if value < timedelta(0) else ""
    fraction = f".{microseconds:06}" if microseconds else ""
    return sign + clock_text(seconds * 10**6) + fraction


def _float_text(value: float) -> str:
    number = Decimal(repr(value)).normalize()
    if not number.is_finite():
        return scalar_text(value)
    exponent = number.adjusted()
    is_tiny = exponent < -15
    is_huge_and_whole = exponent >= 15 and value.is_integer()
    if is_tiny or is_huge_and_whole:
        return f"{number:e}".replace("+", "")
    return f"{number:f}"
