"""The rows of a window, as `read()` streams them."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql.visitors import iterate

from etlmanage.db import Database
from etlmanage.errors import UsageError
from etlmanage.servers.reads import Reader
from etlmanage.sources.windows import declared
from etlmanage.system.temporary import SpoolFile
from etlmanage.values.rows import feeds
from etlmanage.values.rows.feeds import Columns
from etlmanage.values.rows.row import Row, row_class
from etlmanage.values.types import Family, Origin


class WindowRows(feeds.Feed):
    """Pass it to `write()` as it is, or iterate over it once, for a dict of each row."""

    def __init__(
        self,
        database: Database,
        connect: Callable[[], sa.Connection],
        query: sa.Select[Any],
        count: Callable[[int], None],
        until_end: ExitStack,
        key: Sequence[str] | None,
        table: sa.TableClause | None,
    ) -> None:
        """`key` is that of the tracked table, and None for a query of the script's.

        `table` is given if the query selects only that table's own columns.
        """
        self._table = table
        self._database, self._connect, self._query = database, connect, query
        self._count, self._until_end = count, until_end
        self._is_used, self._is_whole = False, key is not None
        self.unique_by = set(map(str.lower, key or ()))

    def __iter__(self) -> Iterator[Row]:
        reader, origin, portions = self._fetch()
        names = reader.names
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise UsageError(f"The query has two columns called {twice!r}. Give one a label.")
        make_row, loaders = row_class(names), declared.loaders(reader, for_script=True)
        documents = [
            place
            for place, kind in enumerate(reader.types)
            if kind.contains(Family.JSON) and loaders[place]
        ]
        for stored in portions:
            for number, values in enumerate(zip(*_loaded(stored, loaders), strict=True)):
                self._count(1)
                row = make_row(zip(names, values, strict=True))
                row.__origin__ = origin
                row.__documents__ = (
                    {names[at]: stored[at][number] for at in documents} if documents else None
                )
                yield row

    def add_nulls(self, columns: Sequence[str]) -> None:
        self._query = self._query.add_columns(*(sa.null().label(name) for name in columns))

    def query(self, *, any_order: bool) -> tuple[sa.Connection, sa.Select[Any]] | None:
        self._require_unused()
        if any(isinstance(one.type, sa.TypeDecorator) for one in self._query.selected_columns):
            return None  # the script's own code must see each value
        # A whole table's order matters only where the last of equal keys wins.
        is_free = self._is_whole and (any_order or self.unique_by)
        return self._connect(), self._query.order_by(None) if is_free else self._query

    def fetched(self, rows: int) -> None:
        self._is_used = True
        self._count(rows)

    def batches(self) -> Iterator[feeds.Batch]:
        reader, origin, portions = self._fetch()
        loaders = declared.loaders(reader, for_script=False)
        for stored in portions:
            self._count(len(stored[0]))
            yield feeds.Batch(reader.names, _loaded(stored, loaders), origin)

    def _require_unused(self) -> None:
        if self._is_used:
            raise UsageError(
                "The rows of read() can be gone through only once. Call read() again, or keep "
                "them: rows = list(window.read())."
            )

    def _fetch(self) -> tuple[Reader, Origin, Iterator[Columns]]:
        self._require_unused()
        self._is_used = True
        server = self._database.server
        with self._database.explained():
            reader = server.reader(self._connect(), self._query, self._table)
        portions = self._portions(self._until_end.enter_context(closing(reader)))
        types = dict(zip(reader.names, reader.types, strict=True))
        origin = Origin(types=types, key=tuple(sorted(self.unique_by)))
        # Without a cursor, a slow script or target would hold the source up, or be cut off by it.
        return reader, origin, portions if server.has_cursors else self._from_file(portions)

    def _portions(self, reader: Reader) -> Iterator[Columns]:
        portions = reader.portions()
        while True:
            self._connect()  # which raises once the block is left
            with self._database.explained():
                portion = next(portions, None)
            if portion is None:
                return
            yield portion

    def _from_file(self, portions: Iterator[Columns]) -> Iterator[Columns]:
        with SpoolFile(2**21) as file:
            number = 0
            for portion in portions:
                pickle.dump(portion, file)
                number += 1
            file.seek(0)
            for _ in range(number):
                self._connect()
                yield pickle.load(file)


def _loaded(columns: Columns, loaders: Sequence[declared.Loader | None]) -> Columns:
    pairs = zip(columns, loaders, strict=True)
    return [list(map(load, values)) if load else values for values, load in pairs]


def in_order(query: sa.Select[Any], *columns: sa.ColumnElement[Any]) -> sa.Select[Any]:
    """Unless it may merge rows, and so cannot be ordered by a column of theirs."""
    merges = query._group_by_clauses or query._distinct  # noqa: SLF001 (there is no public way)
    calls = (one for part in query.selected_columns for one in iterate(part))
    is_plain = any(_is_column(one) for one in query.selected_columns)
    may_sum = not is_plain and any(not _is_column(one) for one in calls)
    return query if merges or may_sum else query.order_by(*columns)


def _is_column(element: Any) -> bool:
    element = element.element if isinstance(element, sa.Label) else element
    return isinstance(element, sa.ColumnClause) and (not element.is_literal or element.name == "*")
