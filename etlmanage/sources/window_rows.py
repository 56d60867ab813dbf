"""The rows of a window, as `read()` streams them."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from tempfile import SpooledTemporaryFile
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql.visitors import iterate

from etlmanage import feeds
from etlmanage.db import Database
from etlmanage.errors import UsageError

Portion = Sequence[Sequence[Any]]


class Row(dict[str, Any]):
    """A dict whose keys can also be read as attributes."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The row has no column {name!r}. It has: {', '.join(self)}.")
        return self[name]


class WindowRows(feeds.Feed):
    """Pass it to `write()` as it is, or iterate over it once, for a dict of each row."""

    def __init__(
        self,
        database: Database,
        connect: Callable[[], sa.Connection],
        query: sa.Select[Any],
        count: Callable[[int], None],
        until_end: ExitStack,
    ) -> None:
        self._database, self._connect, self._query = database, connect, query
        self._count, self._until_end = count, until_end
        self._is_used = False

    def __iter__(self) -> Iterator[Row]:
        # The script may use the connection meanwhile, which on most servers would end the result.
        names, portions = self._fetch(at_once=not self._database.server.has_cursors)
        if twice := next((one for one in names if names.count(one) > 1), None):
            raise UsageError(f"The query has two columns called {twice!r}. Give one a label.")
        for portion in portions:
            for values in portion:
                self._count(1)
                yield Row(zip(names, values, strict=True))

    def query(self) -> tuple[sa.Connection, sa.Select[Any]] | None:
        self._require_unused()
        own_types = (sa.TypeDecorator, sa.Enum)  # these change values on their way
        if any(isinstance(one.type, own_types) for one in self._query.selected_columns):
            return None
        return self._connect(), self._query

    def fetched(self, rows: int) -> None:
        self._is_used = True
        self._count(rows)

    def batches(self) -> Iterator[feeds.Batch]:
        # A reader of a file would keep its writers waiting, this job too if it is the target.
        names, portions = self._fetch(at_once=self._database.server.embedded)
        for portion in portions:
            self._count(len(portion))
            yield feeds.Batch(names, list(zip(*portion, strict=True)))

    def _require_unused(self) -> None:
        if self._is_used:
            raise UsageError(
                "The rows of read() can be gone through only once. Call read() again, or keep "
                "them: rows = list(window.read())."
            )

    def _fetch(self, *, at_once: bool) -> tuple[list[str], Iterator[Portion]]:
        self._require_unused()
        self._is_used = True
        with self._database.explained():
            result = self._connect().execute(
                self._query, execution_options={"stream_results": True}
            )
        portions = self._portions(self._until_end.enter_context(result))
        return list(result.keys()), self._from_file(portions) if at_once else portions

    def _portions(self, result: sa.CursorResult[Any]) -> Iterator[Portion]:
        size = feeds.FIRST_ROWS
        while True:
            self._connect()  # which raises once the block is left
            with self._database.explained():
                portion = list(map(tuple, result.fetchmany(size)))
            if not portion:
                return
            size = feeds.next_size(portion)
            yield portion

    def _from_file(self, portions: Iterator[Portion]) -> Iterator[Portion]:
        with SpooledTemporaryFile(2**21) as file:
            number = 0
            for portion in portions:
                pickle.dump(portion, file)
                number += 1
            file.seek(0)
            for _ in range(number):
                self._connect()
                yield pickle.load(file)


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
