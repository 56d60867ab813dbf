"""Matching a script's rows to a Delta table's columns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from functools import cache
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
from etlmanage.values.rules import CONVERT, Rules
from etlmanage.values.shortcuts import kinds_in
from etlmanage.values.spelling import scalar_text
from etlmanage.values.types import ColumnType

ID = "increment_id"
_GENERATED = b"delta.generationExpression"


class Columns:
    """The columns of one table. With `may_add`, new ones are added to it."""

    def __init__(
        self, table: str, schema: Any, partitions: Sequence[str] = (), *, may_add: bool
    ) -> None:
        self._partitions = partitions
        self._table, self._schema, self._may_add = table, schema, may_add
        self._fields = {one.name.lower(): one for one in schema}
        self.id_name: str | None = self._fields[ID].name if ID in self._fields else None

    def fitted(self, feed: Feed, id: int, declared: sa.Table | None) -> Iterator[Any]:
        """Its rows as record batches with the table's names and types. Raises RowsRefused."""
        fitter = Fitter(self._table, feed.rules)
        own = {column.name.lower(): column for column in (() if declared is None else declared.c)}
        for batch in feed.batches():
            arrays = self._ids(id, len(batch))
            for place, name in self._places(batch):
                field, column = self._field(name), own.get(name.lower())
                with self._refusing(name):
                    kind = field.type if field else new_columns.type_for(batch, place, column)
                is_exact = self._may_add and column is None and not _floats_have_scale(batch, place)
                name = field.name if field else name
                arrays[name] = _array(fitter, batch, place, name, kind, is_exact=is_exact)
            self._require_values(fitter, batch, arrays)
            yield pa.record_batch(arrays)
            fitter.rows_before += len(batch)

    def schema_for(self, schemas: Iterable[Any]) -> Any:
        """The table's, with the new columns of batches that `fitted` has made."""
        given, new = set(), dict[str, Any]()
        for field in (field for schema in schemas for field in schema):
            given.add(key := field.name.lower())
            if not self._field(field.name) and not types.is_null(field.type):
                with self._refusing(field.name):
                    known = new.setdefault(key, field)
                    new[key] = known.with_type(new_columns.for_both(known.type, field.type))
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
        given = dict(zip(map(str.lower, batch.schema.names), batch.columns, strict=True))
        arrays = [
            self._as_type(given.get(field.name.lower(), pa.nulls(len(batch))), field)
            for field in schema
        ]
        return pa.RecordBatch.from_arrays(arrays, schema=schema)

    def _as_type(self, array: Any, field: Any) -> Any:
        if array.type == field.type:
            return array
        rows = ArrowBatch(pa.record_batch({field.name: array}))
        fitter = Fitter(self._table, Rules())
        return _array(fitter, rows, 0, field.name, field.type, is_exact=True)

    def _ids(self, id: int, rows: int) -> dict[str, Any]:
        field = self._fields.get(ID)
        if not field or not types.is_integer(field.type):
            raise UsageError(
                f"The Delta table {self._table} needs a column {ID} of type long, by which a "
                "replay finds its rows. Add it."
            )
        return {field.name: pa.repeat(pa.scalar(id, field.type), rows)}

    def _places(self, batch: Batch) -> list[tuple[int, str]]:
        """Of the columns that are to be written."""
        seen = set()
        for name in batch.names:
            if name.lower() in seen:
                raise RowsRefused(f"The rows have two columns called {name!r}. Rename one.")
            seen.add(name.lower())
        return [(place, name) for place, name in enumerate(batch.names) if name.lower() != ID]

    def _require_values(self, fitter: Fitter, batch: Batch, arrays: dict[str, Any]) -> None:
        for name in self._partitions:
            is_text = name in arrays and types.is_string(arrays[name].type)
            if is_text and (row := pc.index(arrays[name], "").as_py()) >= 0:
                why = "it partitions the table, and Delta takes an empty text there for NULL"
                raise fitter.refusal(batch, row, name, why, "Give None, or another value.")
        for field in self._schema:
            if not field.nullable and not _is_generated(field):
                array = arrays.get(field.name, pa.nulls(1))
                if array.null_count:
                    row = pc.index(array.is_null(), True).as_py()
                    why = "it cannot be NULL, and the row has no value for it"
                    raise fitter.refusal(batch, row, field.name, why, "Give it one.")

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
        except new_columns.NoType as error:
            raise RowsRefused(
                f"Column {name} of {self._table} cannot be added: {error}. Convert the values, or "
                "make the table beforehand with a type that holds them."
            ) from None


def _is_generated(field: Any) -> bool:
    return _GENERATED in (field.metadata or {})


def _floats_have_scale(batch: Batch, place: int) -> bool:
    """Whether they are SQLite's floats from a column of decimals, which declares their scale."""
    origin = batch.origin.types.get(batch.names[place])
    has_scale = origin is not None and origin.scale is not None and origin.affinity is not None
    return has_scale and float in kinds_in(batch.columns[place])


def _array(
    fitter: Fitter, batch: Batch, place: int, name: str, kind: Any, *, is_exact: bool
) -> Any:
    """That column of the batch, with the Arrow type `kind`."""
    if types.is_null(kind):
        return pa.nulls(len(batch))
    to = _column_type(kind)
    if batch.arrow is not None and arrow.holds(to, given := batch.arrow.column(place)):
        with suppress(pa.ArrowException):  # it lacks some casts of nested types
            return pa.nulls(len(given), kind) if types.is_null(given.type) else given.cast(kind)
    try:
        return pa.array(fitter.fit(batch, place, name, to, is_exact=is_exact), kind)
    except (pa.ArrowException, ValueError, OverflowError):
        values = fitter.fit(batch, place, name, to, each=True, is_exact=is_exact)
    for row, value in enumerate(values):
        try:
            pa.array([value], kind)
        except (pa.ArrowException, ValueError, OverflowError) as error:
            raise fitter.refusal(batch, row, name, safe_text(str(error)), CONVERT) from None
    return pa.array(values, kind)


@cache
def _column_type(kind: Any) -> ColumnType:
    return arrow.type_of(kind, reads_text=False, spell=_spell)


def _spell(value: Any) -> str:
    """As Arrow casts it to text, where that is whole."""
    if type(value) in (bool, float):
        return str(pa.scalar(value).cast(pa.string()).as_py())
    if type(value) is datetime and value.tzinfo is None:
        return value.isoformat(" ", "microseconds")
    return str(value) if type(value) is timedelta else scalar_text(value)
