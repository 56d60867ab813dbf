"""`etlmanage verify` on a mirror: comparing values, where a run compares only hashes."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from datetime import datetime
from decimal import MAX_PREC, Context, Decimal
from typing import Any

from sqlalchemy import Connection

from etlmanage.ledger import sources
from etlmanage.mirror import tables
from etlmanage.mirror.copies import Copy
from etlmanage.mirror.feed import MirrorFeed
from etlmanage.mirror.hashes import HashSorter, hashes_of
from etlmanage.mirror.originals import original_of
from etlmanage.mirror.source import Work
from etlmanage.mirror.tables import ROW_HASH
from etlmanage.model.records import SourceRecord
from etlmanage.runtime.moments import EditedRows
from etlmanage.servers import server_of
from etlmanage.servers.inserts import Field, Inserter
from etlmanage.servers.snapshots import Snapshot
from etlmanage.sources.windows import counts
from etlmanage.targets.sql.own.tables import Shape
from etlmanage.values.exact import JsonText, as_python_value
from etlmanage.values.fitting import Fitter, shown
from etlmanage.values.rows.feeds import Batch
from etlmanage.values.rules import WriteRules
from etlmanage.values.temporal.moments import Moment
from etlmanage.values.types import SourceColumns

_MOST_NAMED = 10
_ALL_DIGITS = Context(prec=MAX_PREC)


def compare_values(work: Work) -> EditedRows:
    """Find the rows of the copy that lack the values which their hash stands for.

    A row whose hash the source no longer has is passed over: it has changed there since the load.
    """
    sides = work.sides
    table = work.table
    with (
        sides.read_source([table.origin]) as source,
        original_of(sides.source, source, table) as original,
        sides.read_target() as target,
        HashSorter() as row_hashes,
        HashSorter() as value_hashes,
    ):
        with sides.source.explained():
            target.spell_like(source)
        shape = original.shape(sides.target.database)
        copy = Copy(target.connection, table, sides.source.server.name)
        with closing(MirrorFeed(original, shape, None)) as feed:
            feed.take_rules(WriteRules())
            values = _Values(copy, shape, feed.rules)
            for batch in feed.batches():
                row_hashes.add(batch.columns[0])
                value_hashes.add(values.hash_as_written(batch))

        in_source = row_hashes.sorted()
        with_right_values = value_hashes.sorted()
        edited = 0
        names: list[str] = []
        for batch in values.read(target):
            hashes = zip(batch.columns[0], values.hash_as_stored(batch), strict=True)
            for place, (row_hash, value_hash) in enumerate(hashes):
                if (
                    value_hash not in with_right_values
                    and row_hash is not None
                    and row_hash in in_source
                ):
                    edited += 1
                    if len(names) < _MOST_NAMED:
                        names.append(_row_name(batch, place, copy.key_for(shape)))
    return EditedRows(rows=edited, names=names)


def note_verified(connection: Connection, source: SourceRecord) -> None:
    """End the request, and note it in the increments that have rows."""
    holders = tables.holders_on_record(connection, source)
    rows_now = [
        {"id": id, "generation": holder.generation, "target_rows_now": holder.rows}
        for id, holder in holders.items()
    ]
    counts.change(connection, rows_now)
    counts.note_verified(connection, list(holders))
    sources.change(connection, source.id, verify=None, verify_begun=False)


class _Values:
    """Hashes rows of either side by their values, in the form that the copy's columns give them."""

    def __init__(self, copy: Copy, shape: Shape, rules: WriteRules) -> None:
        self._copy = copy
        self._fitter = Fitter(copy.name, rules, shape.key)
        server = server_of(copy.connection).target
        self._inserter: Inserter = server.inserter(copy.connection, copy.definition.table)
        # A column that the source has dropped must be NULL.
        names = [ROW_HASH, *shape.columns, *copy.dropped_columns(shape, excluded=())]
        self._fields = [field for name in names if (field := copy.field(name))]

    def read(self, target: Snapshot) -> Iterator[Batch]:
        types = {field.name: field.type for field in self._fields}
        with closing(target.reader(self._copy.relation, types)) as reader:
            for portion in reader.portions():
                yield Batch(types, portion, SourceColumns(types=types))

    def hash_as_written(self, batch: Batch) -> list[int]:
        """Hash rows of the source as a load would write them."""
        columns = {}
        for place, name in enumerate(batch.names):
            if field := self._copy.field(name):
                values = self._fit(batch, place, field)
                takes_any_value = field.type.affinity is not None
                columns[field.name] = (
                    self._inserter.for_driver(field, values) if takes_any_value else values
                )
        return self._hash(columns)

    def hash_as_stored(self, batch: Batch) -> list[int]:
        columns = {}
        for place, field in enumerate(self._fields):
            takes_any_value = field.type.affinity is not None
            columns[field.name] = (
                batch.columns[place] if takes_any_value else self._fit(batch, place, field)
            )
        return self._hash(columns)

    def _fit(self, batch: Batch, place: int, field: Field) -> Sequence[Any]:
        return self._fitter.fit(batch, place, field.name, field.type)

    def _hash(self, columns: Mapping[str, Sequence[Any]]) -> list[int]:
        meanings = []
        for name, values in columns.items():
            keeps_text = self._inserter.fields[name].type.affinity is not None
            meanings.append([_meaning(value, keeps_text=keeps_text) for value in values])
        return hashes_of(list(columns), meanings)


def _meaning(value: Any, *, keeps_text: bool = False) -> Any:
    """One form for all values that mean the same, such as 1.5 and 1.50, or a document's layouts."""
    try:
        form = _form(value, keeps_text=keeps_text)
        return repr(form) if isinstance(form, (list, dict)) else form
    except (ValueError, RecursionError):  # a document that Python cannot read
        return str(value)


def _form(value: Any, *, keeps_text: bool = False) -> Any:
    """Parts stay parts: a text of texts would double its escapes with each level."""
    if value is None or type(value) in (str, bytes, int):
        return value
    value = as_python_value(value)
    if isinstance(value, JsonText) and not keeps_text:
        document = json.loads(value, parse_float=Decimal, parse_int=Decimal)
        return [_form(document)]  # in a list, since its null is not NULL
    if isinstance(value, (bool, float, Decimal)):
        return _number(value) if keeps_text or not isinstance(value, bool) else value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, datetime):
        return Moment.of(value).at_offset_zero().text()
    if isinstance(value, Mapping):
        return {str(name): _form(value[name]) for name in sorted(value, key=str)}
    if isinstance(value, (list, tuple)):
        return list(map(_form, value))
    return value


def _number(value: bool | float | Decimal) -> int | tuple[str]:
    number = Decimal(repr(value)) if isinstance(value, float) else Decimal(value)
    if number.is_finite() and number == number.to_integral_value() and number.adjusted() < 40:
        return int(number)
    return (str(number.normalize(_ALL_DIGITS)),)  # unlike a text with these characters


def _row_name(batch: Batch, place: int, key: Sequence[str]) -> str:
    values = dict(zip(batch.names, batch.columns, strict=True))
    return ", ".join(f"{name}={shown(values[name][place])}" for name in key or [ROW_HASH])
