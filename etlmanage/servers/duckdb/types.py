"""What DuckDB's columns can hold, and its own text of a time."""

from __future__ import annotations

import re
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from etlmanage.values.exact import IntervalParts
from etlmanage.values.rules import Unfit, Zone
from etlmanage.values.spelling import scalar_text
from etlmanage.values.temporal import zones
from etlmanage.values.temporal.moments import DAY, Moment, clock_text, since_epoch
from etlmanage.values.types import DOUBLE, SINGLE, ColumnType, Family, integer

_BITS_OF_INTEGER = {"TINYINT": 8, "SMALLINT": 16, "INTEGER": 32, "BIGINT": 64, "HUGEINT": 128}
_FLOATS = {"family": Family.FLOAT, "has_nan": True, "has_infinity": True}
_DATE_RANGE = {"low": -(2**31 - 2) * DAY, "high": (2**31 - 2) * DAY, "has_infinity": True}
_MICROSECOND_RANGE = {"low": since_epoch(-290_308, 12, 22), "high": 2**63 - 2, "has_infinity": True}
_NANOSECOND_RANGE = {
    "low": since_epoch(1677, 9, 22),
    "high": 2**63 // 1000 - 1,
    "has_infinity": True,
}
_FACTS: dict[str, dict[str, Any]] = {
    "BOOLEAN": {"family": Family.BOOLEAN},
    "BIGNUM": {"family": Family.INTEGER, "is_unbounded": True},
    "VARINT": {"family": Family.INTEGER, "is_unbounded": True},
    "FLOAT": {**_FLOATS, "precision": SINGLE},
    "DOUBLE": {**_FLOATS, "precision": DOUBLE},
    "VARCHAR": {"family": Family.TEXT},
    "BLOB": {"family": Family.BYTES},
    "BIT": {"family": Family.BITS, "low": 1},
    "UUID": {"family": Family.UUID},
    "JSON": {"family": Family.JSON},
    "DATE": {"family": Family.DATE, **_DATE_RANGE},
    "TIME": {"family": Family.TIME, "high": DAY, "scale": 6},
    "TIME_NS": {"family": Family.TIME, "high": DAY, "scale": 9},
    "TIME WITH TIME ZONE": {"family": Family.TIME_WITH_ZONE, "high": DAY, "scale": 6},
    "TIMESTAMP_S": {"family": Family.TIMESTAMP, **_MICROSECOND_RANGE, "scale": 0},
    "TIMESTAMP_MS": {"family": Family.TIMESTAMP, **_MICROSECOND_RANGE, "scale": 3},
    "TIMESTAMP": {"family": Family.TIMESTAMP, **_MICROSECOND_RANGE, "scale": 6},
    "TIMESTAMP_NS": {"family": Family.TIMESTAMP, **_NANOSECOND_RANGE, "scale": 9},
    "TIMESTAMP WITH TIME ZONE": {"family": Family.INSTANT, **_MICROSECOND_RANGE, "scale": 6},
    "TIMESTAMPTZ_NS": {"family": Family.INSTANT, **_NANOSECOND_RANGE, "scale": 9},
    "INTERVAL": {"family": Family.INTERVAL, "has_months": True, "scale": 6},
}
_OWN_KINDS = (bool, int, float, Decimal, bytes, date, datetime, time, timedelta)
_OFFSETS = """
    SELECT current_setting('TimeZone'), [timezone(to_timestamp(s)) FOR s IN {seconds}]
"""


def parsed(connection: sa.Connection, text: str) -> Any:
    """The driver's description of the type that is spelled so."""
    driver: Any = connection.connection.driver_connection
    return driver.sqltype(text)


def type_of(native: Any, *, is_part: bool = False) -> ColumnType:
    """Describe a type of the driver's. `is_part` is for one inside a list, map or struct."""
    sql = str(native)
    if bits := _BITS_OF_INTEGER.get(sql.removeprefix("U")):
        return integer(sql, bits, is_signed=not sql.startswith("U"))
    if sql in _FACTS:
        return ColumnType(sql=sql, spell=spell, **_FACTS[sql])
    kind = ColumnType(sql=sql, spell=spell, **_facts_of_composed(native))
    return replace(kind, reads_text=False) if is_part and kind.parts else kind


def _facts_of_composed(native: Any) -> dict[str, Any]:
    """The fields of the ColumnType for a type that has parameters or parts."""
    if native.id not in ("decimal", "enum", "list", "array", "map", "struct"):
        return {"family": Family.OTHER}
    children = dict(native.children)
    if native.id == "decimal":
        return {"family": Family.DECIMAL, **children}
    if native.id == "enum":
        return {"family": Family.TEXT, "labels": frozenset(children["values"])}
    if native.id == "struct":
        fields = tuple((name, type_of(part, is_part=True)) for name, part in native.children)
        return {"family": Family.STRUCT, "fields": fields}
    if native.id == "map":
        key, element = (type_of(part, is_part=True) for part in children.values())
        return {"family": Family.MAP, "key": key, "element": element}
    element = type_of(children["child"], is_part=True)
    return {"family": Family.ARRAY, "element": element, "length": children.get("size")}


def of_column(native: Any) -> ColumnType:
    """Describe a target's column. A UNION or VARIANT stores each value by its own kind."""
    kind = type_of(native)
    if native.id in ("union", "variant"):
        return replace(kind, spell=_spell_unless_own_kind)
    return kind


def _spell_unless_own_kind(value: Any) -> str:
    if type(value) in _OWN_KINDS:
        raise Unfit("is left as it is")  # `convert` then passes it on unchanged
    return spell(value)


def spell(value: Any) -> str:
    """Spell a value as DuckDB casts it to text, in UTC."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, datetime):
        return Moment.of(value).at_offset_zero().text()
    if isinstance(value, time) and not value.tzinfo:
        return value.isoformat("microseconds").rstrip("0").rstrip(".")
    if isinstance(value, timedelta):
        return _interval_text(IntervalParts.of(value))
    return scalar_text(value)


def _interval_text(span: IntervalParts) -> str:
    years = int(span.months / 12)  # towards zero
    counts = {"year": years, "month": span.months - 12 * years, "day": span.days}
    parts = []
    for unit, count in counts.items():
        if count:
            plural = "" if abs(count) == 1 else "s"
            parts.append(f"{count} {unit}{plural}")
    if span.microseconds or not parts:
        sign = "-" if span.microseconds < 0 else ""
        parts.append(sign + clock_text(abs(span.microseconds)))
    return " ".join(parts)


def with_era_after_date(text: str) -> str:
    """Move BC from the end, where PostgreSQL has it, to after the date, where DuckDB has it."""
    return re.sub(r"^(\S+)(.*) BC$", r"\1 (BC)\2", text)


def with_era_last(text: str) -> str:
    """Undo `with_era_after_date`."""
    return text.replace(" (BC)", "") + " BC" if "(BC)" in text else text


def session_zone(connection: sa.Connection, owner: str) -> Zone:
    seconds = [int(instant.timestamp()) for instant in zones.SAMPLES]
    name, offsets = connection.exec_driver_sql(_OFFSETS.format(seconds=seconds)).one()
    return zones.of_session(owner, name, offsets)
