"""Finding and writing rows by their key, without MERGE, temporary tables or locking reads.

Only the server says which stored key a given one is. Python compares stored ones.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from etlmanage.servers.portable.inserts import PortableInserter, Row
from etlmanage.servers.portable.target import READ_AT_ONCE
from etlmanage.values.temporal.moments import Moment
from etlmanage.values.types import ColumnType, Family

Key = tuple[Any, ...]


class StoredRow(NamedTuple):
    """A row that is in the table. It is a tuple, since one is made for each row."""

    key: Key
    """As the table has it, and so equal for all spellings that the server takes for one."""
    holder: int | None
    """The id of its increment."""


class KeyedRows:
    """One table's rows by their key. `holder` is the column with the id of a row's increment."""

    def __init__(self, inserter: PortableInserter, key: Sequence[str], holder: str) -> None:
        self._inserter = inserter
        self._connection = inserter.connection
        self._table = inserter.rows
        self._key = [self._table.c[name] for name in key]
        self._types = [inserter.fields[name].type for name in key]
        self._transfers = [inserter.transfers[name] for name in key]
        self._fetched_key = [
            transfer.to_result(column)
            for transfer, column in zip(self._transfers, self._key, strict=True)
        ]
        self._holder = self._table.c[holder]
        self.most_keys = min(100, 1000 // len(key))
        """The most keys in a statement: Firebird takes 255 selects, SQL Server 2,100 parameters."""
        self._lookups: dict[int, Any] = {}

    def key_of(self, values: Iterable[Any]) -> Key:
        """Make a key that is the same whether the values go to the table or come from it."""
        return tuple(map(_comparable, self._types, values))

    def find(self, keys: Sequence[Key]) -> list[StoredRow | None]:
        """The row of each key, or None. Takes up to `most_keys` keys."""
        if not keys:
            return []
        # Filled up to a power of two with the last key, so that there are few distinct statements.
        size = min(self.most_keys, 1 << (len(keys) - 1).bit_length())
        parameters = {
            f"etl_k{place}_{part}": value
            for place in range(size)
            for part, value in enumerate(keys[min(place, len(keys) - 1)])
        }
        rows: list[StoredRow | None] = [None] * len(keys)
        for place, *row in self._connection.execute(self._lookup(size), parameters):
            if place < len(keys):
                rows[int(place)] = self._stored(row)
        return rows

    def scan(self, holder: int | None = None) -> Iterator[StoredRow]:
        """Read the rows of that increment, or of any."""
        is_held = self._holder.is_not(None) if holder is None else self._holder == holder
        query = sa.select(*self._fetched_key, self._holder).where(is_held)
        return map(self._stored, self._connection.execute(query))

    def scan_around(self, keys: Collection[Key]) -> Iterator[StoredRow]:
        """Read all rows that may have one of these keys. Finish that before sending anything else.

        Only integers narrow it, since Python and the server may sort other values differently.
        """
        query = sa.select(*self._fetched_key, self._holder)
        for place, column in enumerate(self._key):
            values = [key[place] for key in keys]
            is_integer = self._inserter.fields[column.name].type.family is Family.INTEGER
            if is_integer and all(isinstance(value, int) for value in values):
                query = query.where(column.between(min(values), max(values)))
        result = self._connection.execute(query, execution_options={READ_AT_ONCE: True})
        return map(self._stored, result)

    def among(self, keys: Sequence[Key], rows: sa.FromClause) -> sa.ColumnElement[bool]:
        """The condition that a row has one of these keys. Takes up to `most_keys` keys."""

        def has_key(key: Key) -> sa.ColumnElement[bool]:
            equalities = [
                rows.c[column.name] == sa.type_coerce(value, column.type)
                for column, value in zip(self._key, key, strict=True)
            ]
            return sa.and_(*equalities)

        return sa.or_(*map(has_key, keys))

    def update(self, names: Sequence[str], rows: Sequence[tuple[StoredRow, Row]], id: int) -> None:
        """Give stored rows new values for these columns, and the increment `id`.

        It passes over the rows that another increment has taken since they were found.
        """
        if not rows:
            return
        holder = self._holder
        columns = [self._table.c[name] for name in names]
        values = {column: _parameter(f"v{place}", column) for place, column in enumerate(columns)}
        is_free = sa.or_(holder.is_(None), holder == _parameter("was", holder), holder == id)
        change = sa.update(self._table).where(*self._has_key("k"), is_free)
        parameters = [
            {"etl_was": stored.holder or 0}
            | {f"etl_v{place}": value for place, value in enumerate(row)}
            | {f"etl_k{part}": value for part, value in enumerate(stored.key)}
            for stored, row in rows
        ]
        self._connection.execute(change.values({**values, holder: id}), parameters)

    def insert(self, names: Sequence[str], rows: Sequence[Row], id: int) -> DBAPIError | None:
        """Insert all of the rows. If they break a constraint, insert none and return the error."""
        try:
            if rows:
                with self._connection.begin_nested():
                    self._inserter.add([*names, self._holder.name], [(*row, id) for row in rows])
        except DBAPIError as error:
            if not self._inserter.server.breaks_constraint(error):
                raise
            return error
        return None

    def _stored(self, row: Sequence[Any]) -> StoredRow:
        *fetched, holder = row
        key = self.key_of(
            None if value is None else transfer.from_driver(value)
            for transfer, value in zip(self._transfers, fetched, strict=True)
        )
        return StoredRow(key, None if holder is None else int(holder))

    def _has_key(self, prefix: str) -> list[sa.ColumnElement[bool]]:
        """The conditions that a row has the key in the parameters with that prefix."""
        return [
            column == _parameter(f"{prefix}{part}", column) for part, column in enumerate(self._key)
        ]

    def _lookup(self, size: int) -> Any:
        """The query for that many keys. Each row of its result begins with the place of its key."""
        if size not in self._lookups:
            selects = [self._select_key_at(place) for place in range(size)]
            self._lookups[size] = sa.union_all(*selects) if size > 1 else selects[0]
        return self._lookups[size]

    def _select_key_at(self, place: int) -> Any:
        label: Any = sa.literal_column(str(place)).label("etl_place")
        query = sa.select(label, *self._fetched_key, self._holder)
        return query.where(*self._has_key(f"k{place}_"))


def _parameter(name: str, column: sa.Column[Any]) -> sa.BindParameter[Any]:
    return sa.bindparam(f"etl_{name}", type_=column.type)


def _comparable(kind: ColumnType, value: Any) -> Any:
    """Give a value of a key the form in which Python's == agrees with the server's."""
    if getattr(value, "nanosecond", 0):  # which a datetime's == overlooks
        return Moment.of(value).at_offset_zero().text()
    if not isinstance(value, str):
        return value
    if kind.family is Family.UUID:
        return UUID(value)
    if kind.is_padded:
        return value.rstrip(" ") or " "  # to Oracle, empty text is NULL
    return value
