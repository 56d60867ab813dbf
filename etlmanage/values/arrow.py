"""Arrow's types and arrays, to and from those of this package. It imports pyarrow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from etlmanage.values.exact import JsonText, as_mapping
from etlmanage.values.temporal import moments, ticks
from etlmanage.values.types import DOUBLE, SINGLE, ColumnType, Family, integer

_SCALES = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_COARSE_UNITS: dict[int | None, str] = {0: "s", 3: "ms"}
_TEXTS = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())
_EXTENSIONS = {"arrow.json": Family.JSON, "arrow.uuid": Family.UUID, "arrow.bool8": Family.BOOLEAN}
_BY_FAMILY = {
    Family.BOOLEAN: pa.bool_(),
    Family.BYTES: pa.binary(),
    Family.DATE: pa.date32(),
    Family.TIMESTAMP: pa.timestamp("us"),
    Family.INSTANT: pa.timestamp("us", "UTC"),
}
_INTEGERS = (pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.uint64())
_SINGLES = (pa.float16(), pa.float32())
MOST_DIGITS = 38
"""The most digits of a decimal of 16 bytes."""


def type_of(kind: Any, **facts: Any) -> ColumnType:
    """Describe a column of that Arrow type. `facts` are set on it and on all its parts."""
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return type_of(kind.value_type, **facts)
    if types.is_integer(kind):
        integer_type = integer(str(kind), kind.bit_width, is_signed=types.is_signed_integer(kind))
        return replace(integer_type, **facts)
    return ColumnType(sql=str(kind), **_describe(kind, partial(type_of, **facts)), **facts)


def _describe(kind: Any, type_of_part: Callable[[Any], ColumnType]) -> dict[str, Any]:
    """The fields of the ColumnType for an Arrow type that is no integer."""
    if types.is_floating(kind):
        bits = SINGLE if kind in _SINGLES else DOUBLE
        return {"family": Family.FLOAT, "precision": bits, "has_nan": True, "has_infinity": True}
    if types.is_decimal(kind):
        return {"family": Family.DECIMAL, "precision": kind.precision, "scale": kind.scale}
    if types.is_timestamp(kind):
        family = Family.INSTANT if kind.tz else Family.TIMESTAMP
        return {"family": family, "scale": _SCALES[kind.unit]}
    if types.is_struct(kind):
        fields = tuple((field.name, type_of_part(field.type)) for field in kind)
        return {"family": Family.STRUCT, "fields": fields}
    if types.is_map(kind):
        return {
            "family": Family.MAP,
            "key": type_of_part(kind.key_type),
            "element": type_of_part(kind.item_type),
        }
    if _is_list(kind):
        return {"family": Family.ARRAY, "element": type_of_part(kind.value_type)}
    return {"family": _simple_family(kind)}


def _simple_family(kind: Any) -> Family:
    """The family of an Arrow type of which nothing else need be known."""
    if types.is_boolean(kind):
        return Family.BOOLEAN
    if kind in _TEXTS:
        return Family.TEXT
    if kind in _BYTES or types.is_fixed_size_binary(kind):
        return Family.BYTES
    if types.is_date(kind):
        return Family.DATE
    if types.is_time(kind):
        return Family.TIME
    if types.is_duration(kind) or types.is_interval(kind):
        return Family.INTERVAL
    return _EXTENSIONS.get(getattr(kind, "extension_name", ""), Family.OTHER)


def arrow_type(kind: ColumnType) -> Any:
    """The Arrow type for the values of a column that is not nested. Text where Arrow has none."""
    if kind.family is Family.INTEGER and kind.low is not None and kind.high is not None:
        for candidate in _INTEGERS:
            if type_of(candidate).covers(kind):
                return candidate
        return pa.string()
    if kind.family is Family.FLOAT:
        return pa.float32() if kind.precision == SINGLE else pa.float64()
    if kind.family is Family.DECIMAL and kind.precision and kind.precision <= MOST_DIGITS:
        return pa.decimal128(kind.precision, kind.scale or 0)
    return _BY_FAMILY.get(kind.family, pa.string())


def nested_type(kind: ColumnType, of_part: Callable[[ColumnType], Any]) -> Any:
    """The Arrow type of an array, struct or map. `of_part` gives that of each of its parts."""
    parts = list(map(of_part, kind.parts))
    if kind.family is Family.STRUCT:
        return pa.struct([(name, part) for (name, _), part in zip(kind.fields, parts, strict=True)])
    return pa.map_(*parts) if kind.family is Family.MAP else pa.list_(*parts)


def can_cast_to(column: ColumnType, array: Any) -> bool:
    """Whether a cast gives that column what converting each value would. False if not certain."""
    if types.is_dictionary(array.type):
        return can_cast_to(column, array.dictionary)
    kind = type_of(array.type)
    if types.is_null(array.type):
        return True
    if kind.family is not column.family or not _is_ordinary(array.type):
        return False
    if kind.parts:
        has_same_fields = list(dict(kind.fields)) == list(dict(column.fields))
        has_same_shape = has_same_fields and column.length is None
        return has_same_shape and all(map(can_cast_to, column.parts, _inner_arrays(array)))
    if kind.family is Family.INTEGER:
        return _is_within(array, column.low, column.high)
    if kind.family in (Family.DATE, Family.TIMESTAMP, Family.INSTANT):
        return _can_cast_times(column, array)
    if kind.family is Family.FLOAT:  # a float of four bytes stands for its shortest text
        return kind.precision == column.precision and column.covers(kind)
    is_plain = kind.family in (Family.BOOLEAN, Family.DECIMAL, Family.TEXT, Family.BYTES)
    return is_plain and column.covers(kind)


def _is_ordinary(kind: Any) -> bool:
    """Whether every reader of Arrow data knows it, and pyarrow can cast it."""
    is_view = types.is_list_view(kind) or types.is_large_list_view(kind)
    is_encoded = isinstance(kind, pa.BaseExtensionType) or types.is_run_end_encoded(kind)
    is_odd_decimal = types.is_decimal(kind) and (not types.is_decimal128(kind) or kind.scale < 0)
    return not (is_view or is_encoded or is_odd_decimal or kind == pa.float16())


def _can_cast_times(column: ColumnType, array: Any) -> bool:
    unit = _COARSE_UNITS.get(column.scale, "us")
    try:  # the cast fails rather than cut a fraction off
        coarse = array.cast(pa.timestamp(unit, getattr(array.type, "tz", None)))
        microseconds = coarse.cast(pa.timestamp("us", coarse.type.tz)).cast(pa.int64())
    except pa.ArrowInvalid:
        return False
    low = moments.FIRST if column.low is None else column.low
    high = moments.LAST if column.high is None else column.high
    return _is_within(microseconds, low, high)


def _is_within(numbers: Any, low: int | None, high: int | None) -> bool:
    extremes = pc.min_max(numbers).as_py()
    lowest = extremes["min"]
    highest = extremes["max"]
    if lowest is None:
        return True
    return (low is None or lowest >= low) and (high is None or highest <= high)


def values_of(array: Any) -> list[Any]:
    """The array's values as `conversion.py` takes them.

    `to_pylist()` would change some, and fail on others.
    """
    kind = array.type
    if types.is_dictionary(kind):
        return values_of(array.dictionary_decode())
    if types.is_run_end_encoded(kind):
        return values_of(pc.run_end_decode(array))
    if type_of(kind).parts:
        return _nested_values(array)
    if kind in _SINGLES:
        return _load_each(float, array.cast(pa.float32()).cast(pa.string()))
    if types.is_interval(kind):
        return _load_each(lambda parts: ticks.as_interval(*parts), array)
    if types.is_temporal(kind):
        return _time_values(array)
    if type_of(kind).family is Family.JSON:
        return _load_each(JsonText, array.storage)
    if type_of(kind).family is Family.UUID:
        return _load_each(lambda data: UUID(bytes=data), array.storage)
    values: list[Any] = array.to_pylist()
    return values


def _nested_values(array: Any) -> list[Any]:
    parts = list(map(values_of, _inner_arrays(array)))
    if types.is_struct(array.type):
        names = [field.name for field in array.type]
        rows = zip(array.is_valid().to_pylist(), *parts, strict=True)
        return [dict(zip(names, row, strict=True)) if is_valid else None for is_valid, *row in rows]
    is_map = types.is_map(array.type)
    items = list(zip(*parts, strict=True)) if is_map else parts[0]
    values: list[Any] = []
    start = 0
    for length in pc.list_value_length(_as_list(array)).to_pylist():
        if length is None:
            values.append(None)
        else:
            row_items = items[start : start + length]
            values.append(as_mapping(row_items) if is_map else row_items)
            start += length
    return values


def _time_values(array: Any) -> list[Any]:
    kind = array.type
    if types.is_date64(kind):
        return _time_values(array.cast(pa.date32()))
    numbers = array.view(pa.int64() if kind.bit_width == 64 else pa.int32())
    if types.is_time(kind):
        return _load_each(partial(ticks.as_time, unit=kind.unit), numbers)
    if types.is_duration(kind):
        return _load_each(partial(ticks.as_duration, unit=kind.unit), numbers)
    load: Callable[[int], Any] = ticks.as_date
    if types.is_timestamp(kind):
        zone = pa.scalar(0, pa.timestamp("s", kind.tz)).as_py().tzinfo
        load = partial(ticks.as_datetime, unit=kind.unit, zone=zone)
    largest = 2 ** (kind.bit_width - 1) - 1
    infinities = {largest: "infinity", -largest: "-infinity"}  # as DuckDB hands them out
    return _load_each(lambda number: infinities.get(number) or load(number), numbers)


def size_of(array: Any) -> int:
    """Estimate the bytes of its values. `nbytes` counts buffers, which its slices may share."""
    kind = array.type
    if type_of(kind).parts and not hasattr(array, "dictionary"):
        with suppress(pa.ArrowNotImplementedError, AttributeError):
            return 8 * len(array) + sum(map(size_of, _inner_arrays(array)))
    if types.is_dictionary(kind):
        if type_of(kind).family not in (Family.TEXT, Family.BYTES):
            return 16 * len(array)
        lengths = pc.binary_length(array.dictionary.cast(pa.large_binary()))
        return 8 * len(array) + int(pc.sum(lengths.take(array.indices)).as_py() or 0)
    if kind in (pa.string_view(), pa.binary_view()) and len(array):
        views = memoryview(array.buffers()[1])[16 * array.offset :][: 16 * len(array)]
        return 16 * len(array) + sum(views.cast("I")[::4])  # each begins with its length
    return int(array.nbytes)


def _inner_arrays(array: Any) -> Sequence[Any]:
    """The arrays inside a nested one, in the order of `ColumnType.parts`.

    What lies under a NULL or outside a slice is left out.
    """
    if types.is_struct(array.type):
        return list(array.flatten())
    items = _as_list(array).flatten()
    return list(items.flatten()) if types.is_map(array.type) else [items]


def _as_list(array: Any) -> Any:
    """View a map as a list of its entries. A list stays as it is."""
    if not types.is_map(array.type):
        return array
    entry = pa.struct([array.type.key_field, array.type.item_field])
    return array.view(pa.list_(entry))


def _is_list(kind: Any) -> bool:
    return types.is_nested(kind) and hasattr(kind, "value_type")


def _load_each(load: Callable[[Any], Any], array: Any) -> list[Any]:
    return [None if value is None else load(value) for value in array.to_pylist()]
