"""Telling a plain copy's rows apart by the source's primary key, which is held in Arrow tables."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from etlmanage.model.frozen import frozen
from etlmanage.targets.delta.columns import Columns
from etlmanage.targets.delta.spool import Spool
from etlmanage.targets.delta.table import Table

_HOLDER = "etlmanage holder"
_PLACE = "etlmanage place"
_LEAST_JOINED = 2**17
"""How many of the table's rows are gathered, at least, for one join with the given keys."""


@frozen
class Lookup:
    """What a table has to say about an increment and some given keys."""

    own_keys: Any
    """The keys of all rows that the increment has."""
    holders: set[int | None]
    """The `increment_id` of each row that has one of the given keys."""


def keys_in(spool: Spool, columns: Columns, key: Sequence[str]) -> Any:
    """Take the keys out of the spool's rows, in their order and with the table's types."""
    fields = {field.name.lower(): field for field in columns.schema_for(spool.schemas())}
    # A column is not in the table until it has a value. Any type will do for its NULLs.
    key_fields = [fields.get(name.lower(), pa.field(name, pa.int64())) for name in key]
    schema = pa.schema([(field.name, field.type) for field in key_fields])
    return pa.Table.from_batches((columns.conformed(batch, schema) for batch in spool), schema)


def look_up(table: Table, increment_id: int, given: Any) -> Lookup:
    """Find the increment's keys, and the holders of the given ones, in one scan.

    It keeps in memory no more of the scanned rows than there are given keys, or a fixed number.
    """
    columns = table.columns()
    no_keys = given.schema.empty_table()
    if not table.exists or not columns.id_name:
        return Lookup(own_keys=no_keys, holders=set())
    query = _lookup_query(columns, _quoted(columns.id_name), increment_id, given)
    names = given.schema.names
    schema = given.schema.append(pa.field(_HOLDER, pa.int64()))
    own_keys = [no_keys]
    holders: set[int | None] = set()
    for part in _gathered(table.select(query), max(len(given), _LEAST_JOINED)):
        rows = part.rename_columns(schema.names).cast(schema)
        own_keys.append(rows.filter(pc.equal(rows[_HOLDER], increment_id)).select(names))
        matches = rows.join(given, names, join_type="left semi", use_threads=False)
        holders.update(pc.unique(matches[_HOLDER]).to_pylist())
    return Lookup(own_keys=pa.concat_tables(own_keys), holders=holders)


def _lookup_query(columns: Columns, holder: str, increment_id: int, given: Any) -> str:
    """Select the key and holder of the increment's rows, and of all that may have a given key."""
    names = given.schema.names
    key = [_quoted(name) if columns.has(name) else "NULL" for name in names]
    selected = [f"{column} AS k{place}" for place, column in enumerate([*key, holder])]
    query = f"SELECT {', '.join(selected)} FROM t WHERE {holder} = {increment_id}"
    if len(given) and all(map(columns.has, names)):
        query += f" OR ({_may_match(given)})"
    return query


def can_compare(keys: Any) -> bool:
    return not any(pa.types.is_nested(field.type) for field in keys.schema)


def has_null(keys: Any) -> bool:
    return any(column.null_count for column in keys.columns)


def lacking(keys: Any, others: Any) -> Any:
    """Return an array that says, for each of `keys`, whether it is not among `others`."""
    places = pa.array(range(len(keys)), pa.int64())
    numbered = keys.append_column(_PLACE, places)
    unmatched = numbered.join(others, keys.schema.names, join_type="left anti", use_threads=False)
    return pc.is_in(places, unmatched[_PLACE].combine_chunks())


def _may_match(keys: Any) -> str:
    """Return a condition by which Delta passes over files that have none of these keys.

    It uses only integers, because Delta may cut short the bounds that it keeps of other values.
    """
    conditions = ["true"]
    for field in keys.schema:
        if pa.types.is_integer(field.type):
            bounds = pc.min_max(keys[field.name]).as_py()
            conditions.append(f"{_quoted(field.name)} BETWEEN {bounds['min']} AND {bounds['max']}")
    return " AND ".join(conditions)


def _gathered(batches: Iterable[Any], size: int) -> Iterator[Any]:
    """Gather batches into tables of about that many rows: each join goes through all given keys."""
    gathered = []
    rows = 0
    for batch in batches:
        gathered.append(batch)
        rows += len(batch)
        if rows >= size:
            yield pa.Table.from_batches(gathered)
            gathered = []
            rows = 0
    if rows:
        yield pa.Table.from_batches(gathered)


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
