"""Matching a script's rows to a table's columns, and finding the types of new ones."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa
from pyarrow import types

from etlmanage.error_text import safe_text
from etlmanage.errors import RowsRefused, UsageError
from etlmanage.feeds import Batch
from etlmanage.values import plain as as_json
from etlmanage.writing.exact import plain
from etlmanage.writing.shortcuts import kinds_in

ID = "increment_id"
_NATIVE = {bool, int, float, str, bytes, Decimal, date, datetime}
_DECIMAL = pa.decimal128(38, 18)
_GENERATED = b"delta.generationExpression"


class Columns:
    """The columns of one table. With `may_add`, a new one is added with its first value."""

    def __init__(
        self, table: str, schema: Any, partitions: Sequence[str] = (), *, may_add: bool
    ) -> None:
        self._partitions = partitions
        self._table, self._schema, self._may_add = table, schema, may_add
        self._fields = {one.name.lower(): one for one in schema}
        self.id_name: str | None = self._fields[ID].name if ID in self._fields else None

    def convert(self, batch: Batch, id: int, declared: sa.Table | None) -> Any:
        """A record batch with the table's names and types. Raises RowsRefused."""
        if ID not in self._fields or not types.is_integer(self._fields[ID].type):
            raise UsageError(
                f"The Delta table {self._table} needs a column {ID} of type long, by which a "
                "replay finds its rows. Add it."
            )
        ids = pa.repeat(pa.scalar(id, self._fields[ID].type), len(batch))
        arrays, seen = {self._fields[ID].name: ids}, set()
        for place, name in enumerate(batch.names):
            if name.lower() in seen:
                raise RowsRefused(f"The rows have two columns called {name!r}. Rename one.")
            seen.add(name.lower())
            if name.lower() != ID:
                field = self._field(name)
                with self._refusing(name):
                    kind = field.type if field else _declared_type(declared, name)
                    if batch.arrow is None:
                        array = _array(batch.columns[place], kind)
                    else:
                        array = batch.arrow.column(place)
                    arrays[field.name if field else name] = _cast(
                        array, kind or _stored(array.type)
                    )
        for name in (one for one in self._partitions if one in arrays):
            if types.is_string(arrays[name].type) and "" in pc.unique(arrays[name]).to_pylist():
                raise RowsRefused(
                    f"Column {name} partitions {self._table}, and Delta takes an empty text there "
                    "for NULL. Give None, or another value."
                )
        for field in self._schema:
            has_gaps = field.name not in arrays or arrays[field.name].null_count
            if not field.nullable and has_gaps and not _is_generated(field):
                raise RowsRefused(
                    f"Column {field.name} of {self._table} cannot be NULL, and a row has no value "
                    "for it. Give it one."
                )
        return pa.record_batch(arrays)

    def schema_for(self, schemas: Iterable[Any]) -> Any:
        """The table's, with the new columns of batches that `convert` has made."""
        given, new = set(), dict[str, Any]()
        for one in (field for schema in schemas for field in schema):
            given.add(key := one.name.lower())
            if not self._field(one.name) and not types.is_null(one.type):
                with self._refusing(one.name):
                    known = new.setdefault(key, one)
                    both = [pa.schema([known]), pa.schema([known.with_type(one.type)])]
                    new[key] = pa.unify_schemas(both, promote_options="permissive").field(0)
        kept = (one for one in self._schema if one.name.lower() in given or not _is_generated(one))
        return pa.schema([*kept, *new.values()])

    def has(self, name: str) -> bool:
        return name.lower() in self._fields

    def lacks(self, schema: Any) -> bool:
        return not all(map(self.has, schema.names))

    def complete(self, batch: Any, schema: Any) -> Any:
        """In the form of `schema_for`. Another writer may have added its columns meanwhile."""
        if batch.schema == schema:
            return batch
        given = {name.lower(): one for name, one in zip(batch.schema.names, batch, strict=True)}
        arrays = []
        for field in schema:
            with self._refusing(field.name):
                array = given.get(field.name.lower())
                arrays.append(_cast(pa.nulls(len(batch)) if array is None else array, field.type))
        return pa.RecordBatch.from_arrays(arrays, schema=schema)

    def _field(self, name: str) -> Any:
        if name.lower() not in self._fields and not self._may_add:
            raise RowsRefused(
                f"The Delta table {self._table} has no column {name!r}. Add it, or leave it out of "
                f"the rows. It has: {', '.join(self._schema.names)}."
            )
        return self._fields.get(name.lower())

    @contextmanager
    def _refusing(self, name: str) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            field = self._fields.get(name.lower())
            raise RowsRefused(
                f"Column {name} of {self._table}{f' ({field.type})' if field else ''} cannot hold "
                f"a value: {safe_text(str(error))}. Convert it, or make the table beforehand with "
                "a type that can."
            ) from None


def _is_generated(field: Any) -> bool:
    return _GENERATED in (field.metadata or {})


def _declared_type(table: sa.Table | None, name: str) -> Any:
    """Where the values alone would not tell."""
    columns = () if table is None else table.columns
    kind = next((one.type for one in columns if one.name.lower() == name.lower()), None)
    if isinstance(kind, sa.Float):
        return pa.float64()
    if isinstance(kind, sa.Numeric):
        return pa.decimal128(kind.precision, kind.scale or 0) if kind.precision else _DECIMAL
    if isinstance(kind, sa.DateTime):
        return pa.timestamp("us", "UTC" if kind.timezone else None)
    simple = {
        sa.Integer: pa.int64(),
        sa.Boolean: pa.bool_(),
        sa.Date: pa.date32(),
        sa.String: pa.string(),
    }
    return next((simple[one] for one in simple if isinstance(kind, one)), None)


def _array(values: Sequence[Any], kind: Any) -> Any:
    """Of the values' own type if they have one, because Arrow cuts what it is told to convert."""
    if kind and types.is_map(kind):
        items = [item for one in values if one for item in dict(one).values()]
        _cast(_array(items, kind.item_type), kind.item_type)
    if kind and types.is_nested(kind):
        return pa.array(values, kind if types.is_map(kind) else None)
    if not (kinds := kinds_in(values)) <= _NATIVE:
        values = [_native(one) for one in values]
        kinds = kinds_in(values)
    if kinds == {int}:  # the usual column, for which Arrow need not go through the values again
        return pa.array(values, pa.int64())
    if len(kinds) < 2 or (not kind and kinds in ({int, float}, {int, Decimal})):
        return pa.array(values)
    if not kind:
        raise TypeError(f"it has {' and '.join(sorted(one.__name__ for one in kinds))} values")
    parts = ([one if type(one) is each else None for one in values] for each in kinds)
    return pc.coalesce(*(_cast(pa.array(part), kind) for part in parts))


def _native(value: Any) -> Any:
    value = plain(value)
    if isinstance(value, (dict, list, tuple)):
        return json.dumps(value, default=as_json, ensure_ascii=False)
    if value is None or isinstance(value, tuple(_NATIVE)):
        return value
    if type(value).__module__ in ("datetime", "uuid", "ipaddress"):  # Delta has no such types
        return str(value)
    raise TypeError(f"Delta has no type for a {type(value).__name__}")


def _cast(array: Any, kind: Any) -> Any:
    """Raises where Arrow would change a value without a word."""
    if types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    is_text = array.type in (pa.string(), pa.large_string())
    is_unlike = types.is_temporal(kind) != types.is_temporal(array.type)
    if is_unlike and not is_text and not types.is_string(kind):
        raise TypeError(f"it is of type {array.type}")
    _require_parts(array, kind)
    if is_text and types.is_timestamp(kind):  # with an offset or without, whichever the column has
        has_zone = pc.match_substring_regex(array, r":\d\d(\.\d+)?(Z|[+-]\d\d(:?\d\d)?)$")
        zoned = pc.if_else(has_zone, array, None).cast(pa.timestamp("us", "UTC"))
        naive = pc.if_else(has_zone, None, array).cast(pa.timestamp("us"))
        return pc.coalesce(zoned.cast(kind), naive.cast(kind))
    if types.is_integer(array.type) and types.is_decimal(kind):  # else Arrow wants 19 digits
        array = array.cast(pa.decimal128(38, 0))
    if types.is_floating(array.type) and types.is_decimal(kind):  # 19.99, not 19.98999...
        array = array.cast(pa.string())
    if types.is_decimal(array.type) and types.is_floating(kind):  # Arrow's own way is inexact
        result = array.cast(pa.string()).cast(kind)
    else:
        result = array.cast(kind)
    if types.is_floating(kind):
        _require_digits(array, result)
    is_narrowed = types.is_date(kind) or types.is_boolean(kind)
    if is_narrowed and not is_text and not result.cast(array.type).equals(array):
        raise ValueError(f"a {array.type} would be cut")
    return result


def _require_parts(array: Any, kind: Any) -> None:
    if types.is_struct(array.type) and types.is_struct(kind):
        for field, part in zip(array.type, array.flatten(), strict=True):
            if kind.get_field_index(field.name) < 0:
                raise ValueError(f"it has no field {field.name!r}")
            _cast(part, kind.field(field.name).type)
    elif hasattr(array.type, "value_type") and hasattr(kind, "value_type"):
        _cast(pc.list_flatten(array), kind.value_type)


def _require_digits(given: Any, floats: Any) -> None:
    if types.is_decimal(given.type):
        pairs = zip(given.to_pylist(), floats.cast(pa.string()).to_pylist(), strict=True)
        if any(one is not None and one != Decimal(text) for one, text in pairs):
            raise ValueError("a decimal would lose digits")
    elif types.is_floating(given.type) and not pc.is_inf(floats).equals(pc.is_inf(given)):
        raise ValueError("it is too large")


def _stored(kind: Any) -> Any:
    """The type of a new column for such values."""
    if types.is_dictionary(kind):
        return _stored(kind.value_type)
    if types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz and "UTC")
    if types.is_decimal(kind):  # the first values do not show how large later ones are
        return pa.decimal128(38, max(kind.scale, _DECIMAL.scale))
    if types.is_struct(kind):
        return pa.struct([(one.name, _part(one.type)) for one in kind])
    if types.is_map(kind):
        return pa.map_(_part(kind.key_type), _part(kind.item_type))
    if hasattr(kind, "value_type"):
        return pa.list_(_part(kind.value_type))
    if types.is_unsigned_integer(kind):
        return pa.int64()
    if types.is_date(kind):
        return pa.date32()
    if types.is_time(kind) or "string" in str(kind):
        return pa.string()
    if "binary" in str(kind):
        return pa.binary()
    if types.is_signed_integer(kind) or kind in (pa.null(), pa.bool_(), pa.float32(), pa.float64()):
        return kind
    raise TypeError(f"Delta has no type for {kind}")


def _part(kind: Any) -> Any:
    if types.is_null(kind):  # the column could never take a value there
        raise TypeError("a nested part has no value yet that would show its type")
    return _stored(kind)
