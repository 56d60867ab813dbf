"""Finding and writing rows by their key, without MERGE, temporary tables or locking reads.

Only the server says which stored key a given one is. Python compares stored ones.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from etlmanage.servers.portable import READ_AT_ONCE
from etlmanage.servers.portable.inserts import PortableInserter, Row
from etlmanage.values.temporal.moments import Moment
from etlmanage.values.types import ColumnType, Family

Key = tuple[Any, ...]


class Stored(NamedTuple):
    key: Key
    """As the table has it, and so equal for all spellings that the server takes for one."""
    holder: int | None


class KeyedRows:
    """One table's rows by their key. `holder` is the column with the id of a row's increment."""

    def __init__(self, inserter: PortableInserter, key: Sequence[str], holder: str) -> None:
        self._inserter, self._db, self._table = inserter, inserter.db, inserter.rows
        self._key = [self._table.c[name] for name in key]
        self._types = [inserter.fields[name].type for name in key]
        self._transfers = [inserter.transfers[name] for name in key]
        self._fetched = [
            transfer.to_result(column)
            for transfer, column in zip(self._transfers, self._key, strict=True)
        ]
        self._holder = self._table.c[holder]
        self.at_once = min(100, 1000 // len(key))
        """Keys in a statement. Firebird allows 255 selects, and SQL Server 2,100 parameters."""
        self._lookups: dict[int, Any] = {}

    def key_of(self, values: Iterable[Any]) -> Key:
        """One form for a key as it is given to the table, and as it comes back."""
        return tuple(map(_comparable, self._types, values))

    def find(self, keys: Sequence[Key]) -> list[Stored | None]:
        """The row of each key, or None. Takes up to `at_once` keys."""
        found: list[Stored | None] = [None] * len(keys)
        if keys:
            size = min(self.at_once, 1 << (len(keys) - 1).bit_length())  # for few distinct texts
            given = {
                f"etl_k{place}_{n}": value
                for place in range(size)
                for n, value in enumerate(keys[min(place, len(keys) - 1)])
            }
            for place, *row in self._db.execute(self._lookup(size), given):
                if place < len(keys):
                    found[int(place)] = self._stored(row)
        return found

    def scan(self, holder: int | None = None) -> Iterator[Stored]:
        """The rows of that increment, or of any."""
        whose = self._holder.is_not(None) if holder is None else self._holder == holder
        query = sa.select(*self._fetched, self._holder).where(whose)
        return map(self._stored, self._db.execute(query))

    def scan_around(self, keys: Collection[Key]) -> Iterator[Stored]:
        """All rows that may have one of these keys, which must be read before anything is sent.

        Only integers narrow it, since Python and the server may sort other values differently.
        """
        query = sa.select(*self._fetched, self._holder)
        for place, column in enumerate(self._key):
            values = [key[place] for key in keys]
            is_integer = self._inserter.fields[column.name].type.family is Family.INTEGER
            if is_integer and all(isinstance(value, int) for value in values):
                query = query.where(column.between(min(values), max(values)))
        return map(self._stored, self._db.execute(query, execution_options={READ_AT_ONCE: True}))

    def among(self, keys: Sequence[Key], rows: sa.FromClause) -> sa.ColumnElement[bool]:
        """The condition that a row has one of these keys. Takes up to `at_once` keys."""

        def is_one(key: Key) -> sa.ColumnElement[bool]:
            pairs = zip(self._key, key, strict=True)
            return sa.and_(*(rows.c[c.name] == sa.type_coerce(v, c.type) for c, v in pairs))

        return sa.or_(*map(is_one, keys))

    def update(self, names: Sequence[str], rows: Sequence[tuple[Stored, Row]], id: int) -> None:
        """Passes over the rows that another increment has taken since they were found."""
        if not rows:
            return
        table, holder = self._table, self._holder
        values = {table.c[name]: _given(f"v{n}", table.c[name]) for n, name in enumerate(names)}
        is_free = sa.or_(holder.is_(None), holder == _given("was", holder), holder == id)
        change = sa.update(table).where(*self._is("k"), is_free).values({**values, holder: id})
        given = [
            {"etl_was": found.holder or 0}
            | {f"etl_v{n}": value for n, value in enumerate(row)}
            | {f"etl_k{n}": value for n, value in enumerate(found.key)}
            for found, row in rows
        ]
        self._db.execute(change, given)

    def insert(self, names: Sequence[str], rows: Sequence[Row], id: int) -> DBAPIError | None:
        """All or, if they break a constraint, none. Then it returns the error."""
        try:
            if rows:
                with self._db.begin_nested():
                    self._inserter.add([*names, self._holder.name], [(*row, id) for row in rows])
        except DBAPIError as error:
            if not self._inserter.server.breaks_constraint(error):
                raise
            return error
        return None

    def _stored(self, row: Sequence[Any]) -> Stored:
        *fetched, holder = row
        key = self.key_of(
            None if value is None else transfer.from_driver(value)
            for transfer, value in zip(self._transfers, fetched, strict=True)
        )
        return Stored(key, None if holder is None else int(holder))

    def _is(self, prefix: str) -> list[sa.ColumnElement[bool]]:
        return [one == _given(f"{prefix}{n}", one) for n, one in enumerate(self._key)]

    def _lookup(self, size: int) -> Any:
        if size not in self._lookups:
            each: list[Any] = [
                sa.select(
                    sa.literal_column(str(n)).label("etl_place"), *self._fetched, self._holder
                ).where(*self._is(f"k{n}_"))
                for n in range(size)
            ]
            self._lookups[size] = sa.union_all(*each) if size > 1 else each[0]
        return self._lookups[size]


def _given(name: str, column: sa.Column[Any]) -> sa.BindParameter[Any]:
    return sa.bindparam(f"etl_{name}", type_=column.type)


def _comparable(kind: ColumnType, value: Any) -> Any:
    if getattr(value, "nanosecond", 0):  # which a datetime's == overlooks
        moment = Moment.of(value)
        offset = None if moment.offset is None else timedelta(0)
        return Moment(moment.in_utc, moment.nanosecond, offset).text()
    if not isinstance(value, str):
        return value
    if kind.family is Family.UUID:
        return UUID(value)
    if kind.is_padded:
        return value.rstrip(" ") or " "  # to Oracle, empty text is NULL
    return value
