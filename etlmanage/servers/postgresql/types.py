"""What PostgreSQL's types hold, and its text for their values."""

from __future__ import annotations

import math
from collections.abc import Collection
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

import sqlalchemy as sa

from etlmanage.values.exact import Bits, JsonNumber, Span
from etlmanage.values.rules import Zone
from etlmanage.values.spelling import scalar_text
from etlmanage.values.temporal import intervals, moments, zones
from etlmanage.values.temporal.moments import DAY, Moment, since_epoch
from etlmanage.values.types import DOUBLE, SINGLE, ColumnType, Family, integer

FIRST_OWN_OID = 10_000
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
_OFFSETS = """
    SELECT current_setting('TimeZone'),
           array_agg(extract(timezone FROM to_timestamp(s))::int ORDER BY s)
    FROM unnest(%(seconds)s::bigint[]) s
"""
_HEADER = 4
"""What the modifier of a text or a numeric has added to it."""
_NOT_FINITE: dict[str, Any] = {"has_nan": True, "has_infinity": True}
_STAMP: dict[str, Any] = {
    "low": since_epoch(-4713, 11, 24),
    "high": since_epoch(294_277) - 1,
    "has_infinity": True,
}
_FIXED: dict[str, dict[str, Any]] = {
    "bool": {"family": Family.BOOLEAN},
    "float4": {"family": Family.FLOAT, "precision": SINGLE, **_NOT_FINITE},
    "float8": {"family": Family.FLOAT, "precision": DOUBLE, **_NOT_FINITE},
    "bytea": {"family": Family.BYTES},
    "uuid": {"family": Family.UUID},
    "json": {"family": Family.JSON},
    "jsonb": {"family": Family.JSON},
    "date": {**_STAMP, "family": Family.DATE, "high": since_epoch(5_874_898) - 1},
    "name": {"family": Family.TEXT, "length": 63, "counts_bytes": True},
    "char": {"family": Family.TEXT, "length": 1, "counts_bytes": True},
}
_TIMES: dict[str, dict[str, Any]] = {
    "time": {"family": Family.TIME, "high": DAY},
    "timetz": {"family": Family.TIME_WITH_ZONE, "high": DAY},
    "timestamp": {"family": Family.TIMESTAMP, **_STAMP},
    "timestamptz": {"family": Family.INSTANT, **_STAMP},
}
_BITS = {"int2": 16, "int4": 32, "int8": 64}
_TEXTS = ("text", "varchar", "bpchar", "citext")
_ALL_FIELDS = 0x7FFF


class Native(NamedTuple):
    """A type in the catalog."""

    oid: int
    name: str
    sql: str
    labels: list[str] | None
    base: int
    """Of a domain."""
    modifier: int
    element: int | None


class Catalog:
    """These types, with those that they are made of."""

    def __init__(self, connection: sa.Connection, oids: Collection[int]) -> None:
        self._known: dict[int, Native] = connection.info.setdefault("etlmanage.types", {})
        wanted = set(oids)
        while wanted:
            # A type of the user's may have been renamed or changed since.
            if asked := [oid for oid in wanted if oid >= FIRST_OWN_OID or oid not in self._known]:
                found = connection.exec_driver_sql(_TYPES, {"oids": asked})
                self._known.update((row[0], Native(*row)) for row in found)
            parts = (self._known[oid].base or self._known[oid].element for oid in wanted)
            wanted = set(filter(None, parts))

    def native(self, oid: int, modifier: int = -1) -> Native:
        """For a domain, the type below it."""
        found = self._known[oid]
        if found.base:
            return self.native(found.base, max(modifier, found.modifier))
        return found._replace(modifier=modifier)

    def type_of(self, native: Native, sql: str = "") -> ColumnType:
        sql = sql or native.sql
        if native.name in _BITS:
            return integer(sql, _BITS[native.name])
        facts = _facts(native)
        if native.element:
            element = self.type_of(self.native(native.element, native.modifier))
            facts = {"family": Family.ARRAY, "element": element, "has_dimensions": True}
        return ColumnType(sql=sql, takes_nul=False, spell=as_text, **facts)


def _facts(native: Native) -> dict[str, Any]:
    name, modifier = native.name, native.modifier
    if name in _FIXED:
        return _FIXED[name]
    if name in _TIMES:
        return {**_TIMES[name], "scale": modifier if modifier >= 0 else 6}
    if native.labels:
        return {"family": Family.TEXT, "labels": frozenset(native.labels)}
    if name in _TEXTS:
        length = modifier - _HEADER if modifier >= 0 else None
        return {"family": Family.TEXT, "length": length, "is_padded": name == "bpchar"}
    if name in ("bit", "varbit"):
        length = modifier if modifier >= 0 else None
        return {"family": Family.BITS, "length": length, "is_padded": name == "bit"}
    if name == "numeric":
        return _numeric(modifier)
    return _interval(modifier) if name == "interval" else {"family": Family.OTHER}


def _numeric(modifier: int) -> dict[str, Any]:
    if modifier < 0:
        return {"family": Family.DECIMAL, **_NOT_FINITE}
    packed = modifier - _HEADER
    scale = ((packed & 0x7FF) ^ 0x400) - 0x400  # it may be negative
    return {"family": Family.DECIMAL, "precision": packed >> 16, "scale": scale, "has_nan": True}


def _interval(modifier: int) -> dict[str, Any]:
    """The modifier has the digits of the seconds, and above them a bit for each field it keeps."""
    facts = {"family": Family.INTERVAL, "has_months": True, "scale": min(modifier & 0xFFFF, 6)}
    fields = modifier >> 16 & _ALL_FIELDS
    units = {12: "second", 11: "minute", 10: "hour", 3: "day", 1: "month", 2: "year"}
    return {**facts, "least_unit": next(unit for bit, unit in units.items() if fields >> bit & 1)}


def as_text(value: Any) -> str:
    """As the server writes it by default, in UTC."""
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
        return intervals.as_text(Span.of(value))
    return scalar_text(value)


def _float_text(number: float) -> str:
    if not math.isfinite(number):
        return str(Decimal(number))
    if 1e15 <= abs(number) < 1e16:  # Python goes over to an exponent one digit later
        return f"{Decimal(repr(number)).normalize():e}"
    return repr(number).removesuffix(".0")


def session_zone(connection: sa.Connection, owner: str) -> Zone:
    seconds = [int(instant.timestamp()) for instant in zones.SAMPLES]
    name, offsets = connection.exec_driver_sql(_OFFSETS, {"seconds": seconds}).one()
    return zones.of_session(owner, name, offsets)
