"""The rows of a window, as `read()` streams them."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql.visitors import iterate

from etlmanage import feeds
from etlmanage.db import Database
from etlmanage.errors import UsageError
from etlmanage.row import Row, row_class
from etlmanage.temporary import SpoolFile

Portion = list[Sequence[Any]]
"""Some rows, column by column."""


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
    ) -> None:
        """`key` is that of the tracked table, and None for a query of the script's."""
        self._database, self._connect, self._query = database, connect, query
        self._count, self._until_end = count, until_end
        self._is_used, self._is_whole = False, key is not None
        self.unique_by = set(map(str.lower, key or ()))

    def __iter__(self) -> Iterator[Row]:
        # The script may use the connection meanwhile, which on most servers would end the result.
        names, portions = self._fetch(self._query, at_once=not self._database.server.has_cursors)
        if twice := next((one for one in names if names.count(one) > 1), None):
            raise UsageError(f"The query has two columns called {twice!r}. Give one a label.")
        make_row = row_class(names)
        for portion in portions:
            for values in zip(*portion, strict=True):
                self._count(1)
                yield make_row(zip(names, values, strict=True))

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
        # A reader of a file would keep its writers waiting, this job too if it is the target.
        server, connection = self._database.server, self._connect()

        def as_stored(_: object, cursor: Any, *__: object) -> None:
            server.fetch_as_stored(cursor)

        sa.event.listen(connection, "before_cursor_execute", as_stored)
        try:
            names, portions = self._fetch(_as_stored(self._query), at_once=server.embedded)
        finally:
            sa.event.remove(connection, "before_cursor_execute", as_stored)
        for portion in portions:
            self._count(len(portion[0]))
            batch = feeds.Batch(names, portion)
            batch.is_as_stored = True
            yield batch

    def _require_unused(self) -> None:
        if self._is_used:
            raise UsageError(
                "The rows of read() can be gone through only once. Call read() again, or keep "
                "them: rows = list(window.read())."
            )

    def _fetch(
        self, query: sa.Select[Any], *, at_once: bool
    ) -> tuple[list[str], Iterator[Portion]]:
        self._require_unused()
        self._is_used = True
        with self._database.explained():
            result = self._connect().execute(query, execution_options={"stream_results": True})
        portions = self._portions(self._until_end.enter_context(result))
        return list(result.keys()), self._from_file(portions) if at_once else portions

    def _portions(self, result: sa.CursorResult[Any]) -> Iterator[Portion]:
        size = feeds.FIRST_ROWS
        while True:
            self._connect()  # which raises once the block is left
            with self._database.explained():
                rows = result.fetchmany(size)
            if not rows:
                return
            size = feeds.next_size(rows)
            yield list(zip(*rows, strict=True))

    def _from_file(self, portions: Iterator[Portion]) -> Iterator[Portion]:
        with SpoolFile(2**21) as file:
            number = 0
            for portion in portions:
                pickle.dump(portion, file)
                number += 1
            file.seek(0)
            for _ in range(number):
                self._connect()
                yield pickle.load(file)


def _as_stored(query: sa.Select[Any]) -> sa.Select[Any]:
    """Without the types that would change a value on its way to the target."""
    columns: list[Any] = list(query.selected_columns)
    has_text = any(isinstance(one, sa.TextClause) for one in query._raw_columns)  # noqa: SLF001
    lossy = [isinstance(one.type, (sa.Enum, sa.JSON, sa.Float)) for one in columns]
    if not any(lossy) or has_text or not all(getattr(one, "name", None) for one in columns):
        return query
    raw = (
        sa.type_coerce(one, sa.types.NullType()).label(one.name) if is_lossy else one
        for one, is_lossy in zip(columns, lossy, strict=True)
    )
    return query.with_only_columns(*raw, maintain_column_froms=True)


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
