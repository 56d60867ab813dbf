"""Telling a plain copy's rows apart by the source's primary key, which is held in Arrow tables."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from etlmanage.targets.delta.columns import Columns
from etlmanage.targets.delta.spool import Spool
from etlmanage.targets.delta.table import Table

_HOLDER, _PLACE = "etlmanage holder", "etlmanage place"
_LEAST_JOINED = 2**17


class Found(NamedTuple):
    own: Any
    """The keys of all rows that the increment has."""
    holders: set[int | None]
    """The `increment_id` of each row that has one of the given keys."""


def keys_in(spool: Spool, columns: Columns, key: Sequence[str]) -> Any:
    """The keys of its rows, in their order and with the table's types."""
    fields = {field.name.lower(): field for field in columns.schema_for(spool.schemas())}
    # A column is not in the table until it has a value. Any type will do for its NULLs.
    known = (fields.get(name.lower(), pa.field(name, pa.int64())) for name in key)
    schema = pa.schema([(field.name, field.type) for field in known])
    return pa.Table.from_batches((columns.complete(batch, schema) for batch in spool), schema)


def look_up(table: Table, id: int, given: Any) -> Found:
    """In one scan, of which it holds at a time no more rows than are given, or a fixed number."""
    columns, own = table.columns(), [given.schema.empty_table()]
    holders: set[int | None] = set()
    if not table.exists or not columns.id_name:
        return Found(own[0], holders)
    names, holder = given.schema.names, _quoted(columns.id_name)
    selected = [_quoted(name) if columns.has(name) else "NULL" for name in names]
    named = (f"{text} AS k{place}" for place, text in enumerate([*selected, holder]))
    query = f"SELECT {', '.join(named)} FROM t WHERE {holder} = {id}"
    if len(given) and all(map(columns.has, names)):
        query += f" OR ({_may_match(given)})"
    schema = given.schema.append(pa.field(_HOLDER, pa.int64()))
    for part in _parts(table.select(query), max(len(given), _LEAST_JOINED)):
        rows = part.rename_columns(schema.names).cast(schema)
        own.append(rows.filter(pc.equal(rows[_HOLDER], id)).select(names))
        matches = rows.join(given, names, join_type="left semi", use_threads=False)
        holders.update(pc.unique(matches[_HOLDER]).to_pylist())
    return Found(pa.concat_tables(own), holders)


def can_compare(keys: Any) -> bool:
    return not any(pa.types.is_nested(field.type) for field in keys.schema)


def has_null(keys: Any) -> bool:
    return any(column.null_count for column in keys.columns)


def lacking(keys: Any, others: Any) -> Any:
    """For each of `keys`, whether it is not among `others`."""
    places = pa.array(range(len(keys)), pa.int64())
    numbered = keys.append_column(_PLACE, places)
    left = numbered.join(others, keys.schema.names, join_type="left anti", use_threads=False)
    return pc.is_in(places, left[_PLACE].combine_chunks())


def _may_match(keys: Any) -> str:
    """A condition by which Delta passes over files. Only its bounds of integers are never cut."""
    conditions = ["true"]
    for field in keys.schema:
        if pa.types.is_integer(field.type):
            bounds = pc.min_max(keys[field.name]).as_py()
            conditions.append(f"{_quoted(field.name)} BETWEEN {bounds['min']} AND {bounds['max']}")
    return " AND ".join(conditions)


def _parts(batches: Iterable[Any], size: int) -> Iterator[Any]:
    """Tables of about that many rows, since each join goes through all given keys."""
    held, rows = [], 0
    for batch in batches:
        held.append(batch)
        rows += len(batch)
        if rows >= size:
            yield pa.Table.from_batches(held)
            held, rows = [], 0
    if rows:
        yield pa.Table.from_batches(held)


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
