"""What PostgreSQL's types hold, and its text for their values."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from etlmanage.model.frozen import frozen
from etlmanage.servers.postgresql import modifiers
from etlmanage.values.exact import Bits, IntervalParts, JsonNumber
from etlmanage.values.rules import Zone
from etlmanage.values.spelling import scalar_text
from etlmanage.values.temporal import intervals, moments, zones
from etlmanage.values.temporal.moments import DAY, Moment, since_epoch
from etlmanage.values.types import DOUBLE, SINGLE, ColumnType, Family, integer

FIRST_USER_OID = 10_000
"""From here on, the same number may mean different types in two databases."""

# An array whose elements are not set apart by commas is known only by its text.
_TYPES = """
    SELECT t.oid::bigint, t.typname::text, format_type(t.oid, -1),
           (SELECT array_agg(enumlabel::text) FROM pg_enum WHERE enumtypid = t.oid),
           t.typbasetype::bigint, t.typtypmod,
           CASE WHEN t.typinput = 'array_in'::regproc AND t.typdelim = ','
                THEN t.typelem::bigint END
    FROM pg_type t WHERE t.oid::bigint = ANY (%(oids)s)
"""
_ZONE_AND_OFFSETS = """
    SELECT current_setting('TimeZone'),
           array_agg(extract(timezone FROM to_timestamp(s))::int ORDER BY s)
    FROM unnest(%(seconds)s::bigint[]) s
"""

# Fields of a `ColumnType`.
_NOT_FINITE: dict[str, Any] = {"has_nan": True, "has_infinity": True}
_TIMESTAMP_RANGE: dict[str, Any] = {
    "low": since_epoch(-4713, 11, 24),
    "high": since_epoch(294_277) - 1,
    "has_infinity": True,
}
_FACTS_WITHOUT_MODIFIER: dict[str, dict[str, Any]] = {
    "bool": {"family": Family.BOOLEAN},
    "float4": {"family": Family.FLOAT, "precision": SINGLE, **_NOT_FINITE},
    "float8": {"family": Family.FLOAT, "precision": DOUBLE, **_NOT_FINITE},
    "bytea": {"family": Family.BYTES},
    "uuid": {"family": Family.UUID},
    "json": {"family": Family.JSON},
    "jsonb": {"family": Family.JSON},
    "date": {**_TIMESTAMP_RANGE, "family": Family.DATE, "high": since_epoch(5_874_898) - 1},
    "name": {"family": Family.TEXT, "length": 63, "counts_bytes": True},
    "char": {"family": Family.TEXT, "length": 1, "counts_bytes": True},
}
_FACTS_OF_TIMES: dict[str, dict[str, Any]] = {
    "time": {"family": Family.TIME, "high": DAY},
    "timetz": {"family": Family.TIME_WITH_ZONE, "high": DAY},
    "timestamp": {"family": Family.TIMESTAMP, **_TIMESTAMP_RANGE},
    "timestamptz": {"family": Family.INSTANT, **_TIMESTAMP_RANGE},
}
_INTEGER_BITS = {"int2": 16, "int4": 32, "int8": 64}
_TEXT_TYPES = ("text", "varchar", "bpchar", "citext")


@frozen
class NativeType:
    """A type as the catalog describes it."""

    oid: int
    name: str
    sql: str
    labels: list[str] | None
    """The values of an enum."""
    base_oid: int
    """The type that a domain is based on. 0 if this is no domain."""
    modifier: int
    element_oid: int | None
    """The type of an array's elements."""


class Catalog:
    """Knows the given types, and the types that they are made of."""

    def __init__(self, connection: sa.Connection, oids: Collection[int]) -> None:
        self._types: dict[int, NativeType] = connection.info.setdefault("etlmanage.types", {})
        wanted = set(oids)
        while wanted:
            self._fetch(connection, wanted)
            inner_oids = set()
            for oid in wanted:
                native = self._types[oid]
                if inner_oid := native.base_oid or native.element_oid:
                    inner_oids.add(inner_oid)
            wanted = inner_oids

    def _fetch(self, connection: sa.Connection, oids: set[int]) -> None:
        # A type of the user's is fetched again, since it may have been renamed or changed.
        needed = [oid for oid in oids if oid >= FIRST_USER_OID or oid not in self._types]
        if not needed:
            return
        rows = connection.exec_driver_sql(_TYPES, {"oids": needed})
        for oid, name, sql, labels, base_oid, modifier, element_oid in rows:
            self._types[oid] = NativeType(
                oid=oid,
                name=name,
                sql=sql,
                labels=labels,
                base_oid=base_oid,
                modifier=modifier,
                element_oid=element_oid,
            )

    def native(self, oid: int, modifier: int = modifiers.NO_MODIFIER) -> NativeType:
        """Return a type with that modifier. For a domain, return the type that it is based on."""
        native = self._types[oid]
        if native.base_oid:
            return self.native(native.base_oid, max(modifier, native.modifier))
        return replace(native, modifier=modifier)

    def type_of(self, native: NativeType, sql: str = "") -> ColumnType:
        """Describe what a type holds. `sql` is its name in messages, if not the catalog's."""
        sql = sql or native.sql
        if native.name in _INTEGER_BITS:
            return integer(sql, _INTEGER_BITS[native.name])
        facts: dict[str, Any]
        if native.element_oid:
            element = self.type_of(self.native(native.element_oid, native.modifier))
            facts = {"family": Family.ARRAY, "element": element, "has_dimensions": True}
        else:
            facts = _facts(native)
        return ColumnType(sql=sql, takes_nul=False, spell=as_text, **facts)


def _facts(native: NativeType) -> dict[str, Any]:
    """Return the fields of a `ColumnType` for a type that is neither an integer nor an array."""
    name = native.name
    modifier = native.modifier
    if name in _FACTS_WITHOUT_MODIFIER:
        return _FACTS_WITHOUT_MODIFIER[name]
    if name in _FACTS_OF_TIMES:
        return {**_FACTS_OF_TIMES[name], "scale": modifier if modifier >= 0 else 6}
    if native.labels:
        return {"family": Family.TEXT, "labels": frozenset(native.labels)}
    if name in _TEXT_TYPES:
        length = modifiers.text_length(modifier)
        return {"family": Family.TEXT, "length": length, "is_padded": name == "bpchar"}
    if name in ("bit", "varbit"):
        length = modifier if modifier >= 0 else None
        return {"family": Family.BITS, "length": length, "is_padded": name == "bit"}
    if name == "numeric":
        return _numeric_facts(modifier)
    if name == "interval":
        return {
            "family": Family.INTERVAL,
            "has_months": True,
            "scale": modifiers.interval_scale(modifier),
            "least_unit": modifiers.interval_least_unit(modifier),
        }
    return {"family": Family.OTHER}


def _numeric_facts(modifier: int) -> dict[str, Any]:
    if modifier < 0:
        return {"family": Family.DECIMAL, **_NOT_FINITE}
    return {
        "family": Family.DECIMAL,
        "precision": modifiers.numeric_precision(modifier),
        "scale": modifiers.numeric_scale(modifier),
        "has_nan": True,
    }


def as_text(value: Any) -> str:
    """Spell a value as the server does by default, in UTC."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and not isinstance(value, JsonNumber):
        return _float_text(value)
    if isinstance(value, bytes) and not isinstance(value, Bits):
        return "\\x" + value.hex()
    if isinstance(value, date):
        return Moment.of(value).at_offset_zero().text(with_time=isinstance(value, datetime))
    if isinstance(value, time):
        clock = moments.clock_text(moments.since_midnight(value))
        return clock + moments.offset_text(value.utcoffset())
    if isinstance(value, timedelta):
        return intervals.as_text(IntervalParts.of(value))
    return scalar_text(value)


def _float_text(number: float) -> str:
    if not math.isfinite(number):
        return str(Decimal(number))
    if 1e15 <= abs(number) < 1e16:  # Python goes over to an exponent one digit later
        return f"{Decimal(repr(number)).normalize():e}"
    return repr(number).removesuffix(".0")


def session_zone(connection: sa.Connection, owner: str) -> Zone:
    seconds = [int(instant.timestamp()) for instant in zones.SAMPLES]
    name, offsets = connection.exec_driver_sql(_ZONE_AND_OFFSETS, {"seconds": seconds}).one()
    return zones.of_session(owner, name, offsets)
