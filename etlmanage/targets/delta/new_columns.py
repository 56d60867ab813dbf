"""The type of a column that etlmanage adds to a Delta table."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime
from decimal import Decimal
from functools import reduce
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from etlmanage.servers import reflected
from etlmanage.values import arrow
from etlmanage.values.arrow import MOST_DIGITS
from etlmanage.values.exact import plain
from etlmanage.values.rows.feeds import Batch
from etlmanage.values.temporal.moments import Moment
from etlmanage.values.types import ColumnType, Family

_PLACES = 18
"""Of a decimal whose scale is not known."""
_LARGEST_LONG = 2**63 - 1
_KINDS_OF_VALUE: dict[Family, tuple[type, ...]] = {
    Family.BOOLEAN: (int,),
    Family.INTEGER: (int,),
    Family.DECIMAL: (int, float, Decimal),
    Family.FLOAT: (int, float),
    Family.TEXT: (str,),
    Family.BYTES: (bytes,),
    Family.DATE: (date, str),
    Family.TIMESTAMP: (datetime, str),
    Family.INSTANT: (datetime, str),
    Family.ARRAY: (list, tuple),
    Family.STRUCT: (dict,),
    Family.MAP: (dict, list),
}


class NoType(Exception):
    """Says why no type suits the values."""


def type_for(batch: Batch, place: int, declared: sa.Column[Any] | None) -> Any:
    """By the source's column, else the script's Table, else the values. Raises NoType."""
    origin = batch.origin.types.get(batch.names[place])
    if origin and (shown := _as_its_values_are(origin, batch.columns[place])):
        return _stored(shown)
    if declared is not None:
        kind = reflected.type_of(declared.type)
        if kind.family is not Family.OTHER:
            return _stored(kind)
    if batch.arrow is not None:
        given = batch.arrow.column(place).type
        return given if given == pa.null() else _stored(_widened(arrow.type_of(given)))
    return _of_values(batch.columns[place])


def for_both(first: Any, second: Any) -> Any:
    """The type for a column to which different rows would give these two. Raises NoType."""
    try:
        schemas = [pa.schema([("v", kind)]) for kind in (first, second)]
        kind = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        kind = None
    if kind is None or {first, second} == {pa.string(), pa.binary()}:
        raise NoType(f"it has values of the types {first} and {second}")
    return pa.decimal128(MOST_DIGITS, kind.scale) if pa.types.is_decimal256(kind) else kind


def _as_its_values_are(origin: ColumnType, values: Sequence[Any]) -> ColumnType | None:
    """None if they are of another kind: SQLite takes any, and a script may have changed them."""
    samples = _samples(values)
    kinds = _KINDS_OF_VALUE.get(origin.family, (object,))
    if origin.family is Family.OTHER or not all(isinstance(value, kinds) for value in samples):
        return None
    if origin.has_dimensions and any(map(_has_lists, values)):
        return None
    if not samples or origin.family not in (Family.TIMESTAMP, Family.INSTANT):
        return origin
    with suppress(ValueError):
        first = samples[0]
        if moment := Moment.parse(first) if isinstance(first, str) else Moment.of(first):
            family = Family.TIMESTAMP if moment.offset is None else Family.INSTANT
            return replace(origin, family=family)
    return None if origin.affinity else origin


def _samples(values: Sequence[Any]) -> list[Any]:
    """A value of each class, other than NULL."""
    by_class = dict(zip(map(type, values), values, strict=True))
    return [sample for sample in map(plain, by_class.values()) if sample is not None]


def _has_lists(array: Any) -> bool:
    return bool(array) and isinstance(array[0], list)


def _stored(kind: ColumnType) -> Any:
    """Text where Delta has no such type."""
    if kind.sql == "null":  # the column could never take a value there
        raise NoType("a nested part has no value yet that would show its type")
    if kind.parts:
        return arrow.nested_type(kind, _stored)
    if kind.family is Family.INTEGER:  # a long, since a source's column may be widened
        if kind.high is None or kind.high <= _LARGEST_LONG:
            return pa.int64()
        return pa.decimal128(min(len(str(kind.high)), MOST_DIGITS), 0)
    if kind.family is not Family.DECIMAL:
        return arrow.arrow_type(kind)
    if kind.precision is None:
        return pa.decimal128(MOST_DIGITS, _PLACES)
    places = max(kind.scale or 0, 0)
    digits = max(kind.precision - (kind.scale or 0), 0) + places
    if digits > MOST_DIGITS:
        return pa.decimal128(MOST_DIGITS, min(places, _PLACES))
    return pa.decimal128(digits, places)


def _widened(kind: ColumnType) -> ColumnType:
    """Arrow data may have the digits of its own decimals, and later ones may be larger."""
    if kind.family is Family.DECIMAL:
        return replace(kind, precision=MOST_DIGITS, scale=max(kind.scale or 0, _PLACES))
    return replace(
        kind,
        key=kind.key and _widened(kind.key),
        element=kind.element and _widened(kind.element),
        fields=tuple((name, _widened(part)) for name, part in kind.fields),
    )


def _of_values(values: Sequence[Any]) -> Any:
    kinds = set(map(_of_value, _samples(values)))
    if any(map(pa.types.is_timestamp, kinds)):  # one class has those with a zone and without
        given = (value for value in values if value is not None)
        by_zone = {getattr(value, "tzinfo", None) is None: value for value in given}
        kinds.update(_of_value(plain(sample)) for sample in by_zone.values())
    kind = reduce(for_both, sorted(kinds, key=str), pa.null())
    if not pa.types.is_decimal(kind):
        return kind
    decimals = (value for value in values if isinstance(value, Decimal) and value.is_finite())
    places = max((-int(value.as_tuple().exponent) for value in decimals), default=0)
    return pa.decimal128(MOST_DIGITS, min(max(places, _PLACES), MOST_DIGITS))


def _of_value(value: Any) -> Any:
    if isinstance(value, datetime):
        return pa.timestamp("us", "UTC" if value.tzinfo else None)
    simple = {
        type(None): pa.null(),
        bool: pa.bool_(),
        int: pa.int64(),
        float: pa.float64(),
        Decimal: pa.decimal128(MOST_DIGITS, _PLACES),
        bytes: pa.binary(),
        date: pa.date32(),
    }
    return next((simple[kind] for kind in simple if isinstance(value, kind)), pa.string())
