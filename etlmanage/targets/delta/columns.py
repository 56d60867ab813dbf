"""Matching a script's rows to a Delta table's columns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from functools import cache
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa
from pyarrow import types

from etlmanage.errors import RowsRefused, UsageError
from etlmanage.secrets.error_text import safe_text
from etlmanage.targets.delta import new_columns
from etlmanage.values import arrow
from etlmanage.values.fitting import Fitter
from etlmanage.values.rows.feeds import ArrowBatch, Batch, Feed
from etlmanage.values.rules import ADVICE_TO_CONVERT, WriteRules
from etlmanage.values.shortcuts import kinds_in
from etlmanage.values.spelling import scalar_text
from etlmanage.values.types import ColumnType

_ID = "increment_id"
ID_ONLY = pa.schema([(_ID, pa.int64())])
"""The schema with which etlmanage creates a table."""
_GENERATED = b"delta.generationExpression"
_CONVERSION_ERRORS = (pa.ArrowException, ValueError, OverflowError)


class Columns:
    """The columns of one table. With `may_add`, new ones are added to it."""

    def __init__(
        self, table: str, schema: Any, partitions: Sequence[str] = (), *, may_add: bool
    ) -> None:
        self._table = table
        self._schema = schema
        self._partitions = partitions
        self.may_add = may_add
        self._fields = {field.name.lower(): field for field in schema}
        self.id_name: str | None = self._fields[_ID].name if _ID in self._fields else None
        """`increment_id` as the table spells it, if it has that column."""

    def has(self, name: str) -> bool:
        return name.lower() in self._fields

    def lacks_any_of(self, schema: Any) -> bool:
        return not all(map(self.has, schema.names))

    def would_add_any_of(self, names: Iterable[str]) -> bool:
        return self.may_add and not all(map(self.has, names))

    def widened(self, source_types: Mapping[str, ColumnType]) -> Any:
        """Return the schema that also holds a plain copy's numbers. None if this one does."""
        kinds = {name.lower(): kind for name, kind in source_types.items() if name.lower() != _ID}
        fields = []
        for field in self._schema:
            kind = kinds.get(field.name.lower())
            fields.append(field.with_type(new_columns.widened(field.type, kind)) if kind else field)
        schema = pa.schema(fields)
        return None if schema == self._schema else schema

    def without_rows(self, source_types: Mapping[str, ColumnType]) -> Any:
        """Make an empty record batch, which gives the table the columns of a plain copy."""
        fields = [
            (name, new_columns.type_without_values(kind))
            for name, kind in source_types.items()
            if not self.has(name)
        ]
        return pa.RecordBatch.from_pylist([], pa.schema(fields))

    def fitted(self, feed: Feed, increment_id: int, declared: sa.Table | None) -> Iterator[Any]:
        """Yield the rows as record batches with the table's names and types. Raises RowsRefused."""
        fitter = Fitter(self._table, feed.rules)
        declared_columns = {}
        if declared is not None:
            declared_columns = {str(column.name).lower(): column for column in declared.c}
        for batch in feed.batches():
            arrays = self._id_array(increment_id, len(batch))
            for place, name in _columns_to_write(batch):
                declared_column = declared_columns.get(name.lower())
                field = self._field(name)
                if field is None:
                    with self._refusing_new_column(name):
                        new_type = new_columns.type_for(
                            batch, place, declared_column, is_copy=feed.rules.is_copy
                        )
                    field = pa.field(name, new_type)
                is_exact = (
                    self.may_add
                    and declared_column is None
                    and not _floats_have_scale(batch, place)
                )
                arrays[field.name] = _to_array(fitter, batch, place, field, is_exact=is_exact)
            self._require_values(fitter, batch, arrays)
            yield pa.record_batch(arrays)
            fitter.rows_before += len(batch)

    def schema_for(self, schemas: Iterable[Any]) -> Any:
        """Return the table's schema, with the new columns of batches that `fitted` has made.

        A generated column is left out unless a batch gives it.
        """
        given_names = set()
        new_fields: dict[str, Any] = {}
        for field in chain.from_iterable(schemas):
            lower = field.name.lower()
            given_names.add(lower)
            if self._field(field.name) is None and not types.is_null(field.type):
                earlier = new_fields.get(lower, field)
                with self._refusing_new_column(field.name):
                    common_type = new_columns.common_type(earlier.type, field.type)
                new_fields[lower] = earlier.with_type(common_type)
        kept_fields = [
            field
            for field in self._schema
            if field.name.lower() in given_names or not _is_generated(field)
        ]
        return pa.schema([*kept_fields, *new_fields.values()])

    def conformed(self, batch: Any, schema: Any) -> Any:
        """Give a record batch the columns and types of a schema from `schema_for`.

        Its types may have to change, because another writer may have added its columns meanwhile.
        """
        if batch.schema == schema:
            return batch
        given = dict(zip(map(str.lower, batch.schema.names), batch.columns, strict=True))
        arrays = []
        for field in schema:
            array = given.get(field.name.lower(), pa.nulls(len(batch)))
            arrays.append(self._as_type_of(field, array))
        return pa.RecordBatch.from_arrays(arrays, schema=schema)

    def _as_type_of(self, field: Any, array: Any) -> Any:
        if array.type == field.type:
            return array
        batch = ArrowBatch(pa.record_batch({field.name: array}))
        return _to_array(Fitter(self._table, WriteRules()), batch, 0, field, is_exact=True)

    def _id_array(self, increment_id: int, rows: int) -> dict[str, Any]:
        """Return the `increment_id` of that many rows, under the column's name."""
        field = self._fields.get(_ID)
        if not field or not types.is_integer(field.type):
            raise UsageError(
                f"The Delta table {self._table} needs a column {_ID} of type long, by which a "
                "replay finds its rows. Add it."
            )
        return {field.name: pa.repeat(pa.scalar(increment_id, field.type), rows)}

    def _require_values(self, fitter: Fitter, batch: Batch, arrays: dict[str, Any]) -> None:
        """Raise for NULL in a column that cannot be NULL, and for empty text that would be NULL."""
        for name in self._partitions:
            if name not in arrays or not types.is_string(arrays[name].type):
                continue
            row = pc.index(arrays[name], "").as_py()
            if row >= 0:
                why = "it partitions the table, and Delta takes an empty text there for NULL"
                raise fitter.refusal(batch, row, name, why, "Give None, or another value.")
        for field in self._schema:
            if field.nullable or _is_generated(field):
                continue
            array = arrays.get(field.name, pa.nulls(1))
            if array.null_count:
                row = pc.index(array.is_null(), True).as_py()
                why = "it cannot be NULL, and the row has no value for it"
                raise fitter.refusal(batch, row, field.name, why, "Give it one.")

    def _field(self, name: str) -> Any:
        """Find the column of that name. None if it is new, and may be added."""
        if not self.has(name) and not self.may_add:
            raise RowsRefused(
                f"The Delta table {self._table} has no column {name!r}. Add it, or leave it out of "
                f"the rows. It has: {', '.join(self._schema.names)}."
            )
        return self._fields.get(name.lower())

    @contextmanager
    def _refusing_new_column(self, name: str) -> Iterator[None]:
        try:
            yield
        except new_columns.NoType as error:
            raise RowsRefused(
                f"Column {name} of {self._table} cannot be added: {error}. Convert the values, or "
                "make the table beforehand with a type that holds them."
            ) from None


def _columns_to_write(batch: Batch) -> list[tuple[int, str]]:
    """List the place and name of each column but `increment_id`. Raises if one is there twice."""
    earlier_names = set()
    for name in batch.names:
        if name.lower() in earlier_names:
            raise RowsRefused(f"The rows have two columns called {name!r}. Rename one.")
        earlier_names.add(name.lower())
    return [(place, name) for place, name in enumerate(batch.names) if name.lower() != _ID]


def _is_generated(field: Any) -> bool:
    return _GENERATED in (field.metadata or {})


def _floats_have_scale(batch: Batch, place: int) -> bool:
    """Whether the values are SQLite's floats from a column of decimals, which has a scale."""
    source_type = batch.source_columns.types.get(batch.names[place])
    has_scale = (
        source_type is not None
        and source_type.scale is not None
        and source_type.affinity is not None
    )
    return has_scale and float in kinds_in(batch.columns[place])


def _to_array(fitter: Fitter, batch: Batch, place: int, field: Any, *, is_exact: bool) -> Any:
    """Convert that column of the batch to an array of the field's type. Raises RowsRefused."""
    name = field.name
    arrow_type = field.type
    if types.is_null(arrow_type):
        return pa.nulls(len(batch))
    column_type = _column_type(arrow_type)

    if batch.arrow is not None:
        given = batch.arrow.column(place)
        if arrow.can_cast_to(column_type, given):
            with suppress(pa.ArrowException):  # it lacks some casts of nested types
                if types.is_null(given.type):
                    return pa.nulls(len(given), arrow_type)
                return given.cast(arrow_type)

    try:
        return pa.array(fitter.fit(batch, place, name, column_type, is_exact=is_exact), arrow_type)
    except _CONVERSION_ERRORS:
        # Go through the values one by one, to convert each or to find the one at fault.
        values = fitter.fit(
            batch, place, name, column_type, check_every_value=True, is_exact=is_exact
        )
    for row, value in enumerate(values):
        try:
            pa.array([value], arrow_type)
        except _CONVERSION_ERRORS as error:
            raise fitter.refusal(
                batch, row, name, safe_text(str(error)), ADVICE_TO_CONVERT
            ) from None
    return pa.array(values, arrow_type)


@cache
def _column_type(arrow_type: Any) -> ColumnType:
    return arrow.type_of(arrow_type, reads_text=False, spell=_spell)


def _spell(value: Any) -> str:
    """Write the value as text, the way Arrow's cast does where that loses nothing."""
    if type(value) in (bool, float):
        return str(pa.scalar(value).cast(pa.string()).as_py())
    if type(value) is datetime and value.tzinfo is None:
        return value.isoformat(" ", "microseconds")
    return str(value) if type(value) is timedelta else scalar_text(value)
