"""The type of a column that etlmanage adds to a Delta table."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime
from decimal import Decimal
from functools import partial, reduce
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from etlmanage.servers import reflected
from etlmanage.values import arrow, widening
from etlmanage.values.arrow import MOST_DIGITS
from etlmanage.values.exact import as_python_value
from etlmanage.values.rows.feeds import Batch
from etlmanage.values.temporal.moments import Moment
from etlmanage.values.types import ColumnType, Family

_PLACES = 18
"""The decimal places of a column whose scale is not known."""
_LARGEST_LONG = 2**63 - 1
_NARROW_INTEGERS = (pa.int16(), pa.int32())
_CLASSES_OF_VALUES: dict[Family, tuple[type, ...]] = {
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
"""What the values from a source's column of each family may be."""
_TYPE_OF_CLASS = {  # bool comes before int, of which it is a subclass
    type(None): pa.null(),
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    Decimal: pa.decimal128(MOST_DIGITS, _PLACES),
    bytes: pa.binary(),
    date: pa.date32(),
}


class NoType(Exception):
    """Says why no type suits the values."""


def type_for(batch: Batch, place: int, declared: sa.Column[Any] | None, *, is_copy: bool) -> Any:
    """Choose the Arrow type for that column of the batch. Raises NoType.

    It goes by the source's column, or else by the script's `Table`, or else by the values.
    """
    source_type = batch.source_columns.types.get(batch.names[place])
    if source_type and (confirmed := _confirmed_by_values(source_type, batch.columns[place])):
        return _delta_type(confirmed, is_copy=is_copy)
    if declared is not None:
        declared_type = reflected.type_of(declared.type)
        if declared_type.family is not Family.OTHER:
            return _delta_type(declared_type)
    if batch.arrow is None:
        return _type_of_values(batch.columns[place])
    given = batch.arrow.column(place).type
    if given == pa.null():
        return given
    return _delta_type(_with_widest_decimals(arrow.type_of(given)))


def type_without_values(kind: ColumnType) -> Any:
    """Choose the type for a column of a plain copy that has no row. Null if values must show it."""
    # SQLite's times may be numbers or have a zone.
    may_be_another = kind.affinity and kind.family in (Family.DATE, Family.TIMESTAMP)
    if may_be_another or kind.family is Family.OTHER:
        return pa.null()
    return _delta_type(kind, is_copy=True)


def widened(present: Any, kind: ColumnType) -> Any:
    """Choose the type that holds both a column's numbers and the source's. Else the present one."""
    old = arrow.type_of(present)
    common = widening.common_type(old, kind)
    if common is None:
        return present
    wider = _delta_type(common, is_copy=True)
    return wider if _holds(arrow.type_of(wider), old) else present


def _holds(new: ColumnType, old: ColumnType) -> bool:
    """Whether the type that `widened` has found takes each of the old numbers as it is."""
    if new.element and old.element:
        return _holds(new.element, old.element)
    if (old.family, new.family) == (Family.INTEGER, Family.DECIMAL):
        whole, _ = widening.digits(old)
        return new.covers(ColumnType(family=Family.DECIMAL, precision=whole, scale=0))
    return old.family in (Family.INTEGER, Family.DECIMAL, Family.FLOAT) and new.covers(old)


def common_type(first: Any, second: Any) -> Any:
    """Find the type for a column to which different rows would give these two. Raises NoType."""
    try:
        schemas = [pa.schema([("v", first)]), pa.schema([("v", second)])]
        common = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        common = None
    if common is None or {first, second} == {pa.string(), pa.binary()}:
        raise NoType(f"it has values of the types {first} and {second}")
    if pa.types.is_decimal256(common):
        return pa.decimal128(MOST_DIGITS, common.scale)
    return common


# By the type of a column.


def _confirmed_by_values(source_type: ColumnType, values: Sequence[Any]) -> ColumnType | None:
    """Return the type of the source's column, with or without a zone as the values are.

    None if they are of another kind: SQLite takes any, and a script may have changed them.
    """
    samples = _samples(values)
    classes = _CLASSES_OF_VALUES.get(source_type.family, (object,))
    values_agree = all(isinstance(value, classes) for value in samples)
    if source_type.family is Family.OTHER or not values_agree:
        return None
    if source_type.has_dimensions and any(map(_is_list_of_lists, values)):
        return None
    if not samples or source_type.family not in (Family.TIMESTAMP, Family.INSTANT):
        return source_type
    with suppress(ValueError):
        sample = samples[0]
        moment = Moment.parse(sample) if isinstance(sample, str) else Moment.of(sample)
        if moment:
            family = Family.TIMESTAMP if moment.offset is None else Family.INSTANT
            return replace(source_type, family=family)
    return None if source_type.affinity else source_type


def _is_list_of_lists(array: Any) -> bool:
    return bool(array) and isinstance(array[0], list)


def _delta_type(kind: ColumnType, *, is_copy: bool = False) -> Any:
    """Choose the Arrow type in which Delta stores it. That is text where Delta has no such type."""
    if kind.sql == "null":  # the column could never take a value there
        raise NoType("a nested part has no value yet that would show its type")
    if kind.parts:
        return arrow.nested_type(kind, partial(_delta_type, is_copy=is_copy))
    if kind.family is Family.INTEGER:
        return _integer_type(kind, is_copy=is_copy)
    if kind.family is Family.DECIMAL:
        return _decimal_type(kind)
    return arrow.arrow_type(kind)


def _integer_type(kind: ColumnType, *, is_copy: bool) -> Any:
    if is_copy:  # else the script may compute larger values
        for narrow in _NARROW_INTEGERS:
            if arrow.type_of(narrow).covers(kind):
                return narrow
    if kind.high is None or kind.high <= _LARGEST_LONG:
        return pa.int64()
    digits = len(str(kind.high))
    return pa.decimal128(min(digits, MOST_DIGITS), 0)


def _decimal_type(kind: ColumnType) -> Any:
    if kind.precision is None:
        return pa.decimal128(MOST_DIGITS, _PLACES)
    scale = kind.scale or 0  # it may be negative, or more than the precision
    places = max(scale, 0)
    digits = max(kind.precision - scale, 0) + places
    if digits > MOST_DIGITS:
        return pa.decimal128(MOST_DIGITS, min(places, _PLACES))
    return pa.decimal128(digits, places)


def _with_widest_decimals(kind: ColumnType) -> ColumnType:
    """Widen every decimal: Arrow data may have just the digits of its own, and more may follow."""
    if kind.family is Family.DECIMAL:
        return replace(kind, precision=MOST_DIGITS, scale=max(kind.scale or 0, _PLACES))
    return replace(
        kind,
        key=_with_widest_decimals(kind.key) if kind.key else None,
        element=_with_widest_decimals(kind.element) if kind.element else None,
        fields=tuple((name, _with_widest_decimals(part)) for name, part in kind.fields),
    )


# By the values alone.


def _samples(values: Sequence[Any]) -> list[Any]:
    """Pick a value of each class, other than NULL."""
    by_class = dict(zip(map(type, values), values, strict=True))
    return [sample for sample in map(as_python_value, by_class.values()) if sample is not None]


def _type_of_values(values: Sequence[Any]) -> Any:
    arrow_types = set(map(_type_of_value, _samples(values)))
    if any(map(pa.types.is_timestamp, arrow_types)):  # one class has those with a zone and without
        by_is_naive = {
            getattr(value, "tzinfo", None) is None: value for value in values if value is not None
        }
        arrow_types.update(
            _type_of_value(as_python_value(sample)) for sample in by_is_naive.values()
        )
    common = reduce(common_type, sorted(arrow_types, key=str), pa.null())
    if not pa.types.is_decimal(common):
        return common
    places = max(_most_places(values), _PLACES)
    return pa.decimal128(MOST_DIGITS, min(places, MOST_DIGITS))


def _most_places(values: Sequence[Any]) -> int:
    decimals = (value for value in values if isinstance(value, Decimal) and value.is_finite())
    return max((-int(value.as_tuple().exponent) for value in decimals), default=0)


def _type_of_value(value: Any) -> Any:
    if isinstance(value, datetime):
        return pa.timestamp("us", "UTC" if value.tzinfo else None)
    for value_class, arrow_type in _TYPE_OF_CLASS.items():
        if isinstance(value, value_class):
            return arrow_type
    return pa.string()
