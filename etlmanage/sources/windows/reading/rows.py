"""The rows of a window, as `read()` streams them."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql.visitors import iterate

from etlmanage.db import Database
from etlmanage.errors import UsageError
from etlmanage.servers.reads import Reader
from etlmanage.sources.windows.reading import declared_types
from etlmanage.system.temporary import SpoolFile
from etlmanage.values.rows import feeds
from etlmanage.values.rows.feeds import Columns
from etlmanage.values.rows.row import Row, row_class
from etlmanage.values.types import ColumnType, Family, SourceColumns

_SPOOL_MEMORY = 2**21
"""How many bytes of rows are held in memory before they go to a temporary file."""


class WindowRows(feeds.Feed):
    """Pass it to `write()` as it is, or iterate over it once, for a dict of each row."""

    def __init__(
        self,
        query: sa.Select[Any],
        *,
        database: Database,
        connect: Callable[[], sa.Connection],
        count: Callable[[int], None],
        until_end: ExitStack,
        is_default_query: bool,
        copied_table: sa.TableClause | None,
        unique_by: Iterable[str],
        is_same_key: Callable[[str, Any, Any], bool],
    ) -> None:
        self._query = query
        self._database = database
        self._connect = connect
        """Raises once the script has left the block."""
        self._count = count
        self._until_end = until_end
        self._is_default_query = is_default_query
        """Whether the script gave no query of its own."""
        self._copied_table = copied_table
        """The tracked table, if the query selects only that table's own columns."""
        self._is_used = False
        self.unique_by = {name.lower() for name in unique_by}
        self.is_same_key = is_same_key

    def __iter__(self) -> Iterator[Row]:
        reader = self._open_reader()
        source_columns = self._source_columns(reader)
        names = reader.names
        repeated = [name for name in names if names.count(name) > 1]
        if repeated and repeated[0]:  # some servers give an expression no name
            raise UsageError(f"The query has two columns called {repeated[0]!r}. Give one a label.")
        make_row = row_class(names)
        loaders = declared_types.loaders(reader, for_script=True)
        # Of these columns, a row also keeps the source's own text.
        json_columns = [
            index
            for index, column_type in enumerate(reader.types)
            if column_type.contains(Family.JSON) and loaders[index]
        ]
        for stored in self._portions(reader):
            for number, values in enumerate(zip(*_loaded(stored, loaders), strict=True)):
                self._count(1)
                row = make_row(zip(names, values, strict=True))
                row.__source_columns__ = source_columns
                if json_columns:
                    row.__documents__ = {
                        names[index]: stored[index][number] for index in json_columns
                    }
                else:
                    row.__documents__ = None
                yield row

    def add_nulls(self, columns: Sequence[str]) -> None:
        self._query = self._query.add_columns(*(sa.null().label(name) for name in columns))

    def pipe(self, open_pipe: feeds.OpenPipe, *, any_order: bool) -> feeds.Pipe | None:
        self._require_unused()
        query = self._query
        if any(isinstance(column.type, sa.TypeDecorator) for column in query.selected_columns):
            return None  # the script's own code must see each value
        # A whole table's order matters only where the last of equal keys wins.
        if self._is_default_query and (any_order or self.unique_by):
            query = query.order_by(None)
        return open_pipe(self._connect(), query)

    def fetched(self, rows: int) -> None:
        self._is_used = True
        self._count(rows)

    def batches(self) -> Iterator[feeds.Batch]:
        reader = self._open_reader()
        source_columns = self._source_columns(reader)
        loaders = declared_types.loaders(reader, for_script=False)
        for stored in self._portions(reader):
            self._count(len(stored[0]))
            yield feeds.Batch(reader.names, _loaded(stored, loaders), source_columns)

    def _require_unused(self) -> None:
        if self._is_used:
            raise UsageError(
                "The rows of read() can be gone through only once. Call read() again, or keep "
                "them: rows = list(window.read())."
            )

    def _open_reader(self) -> Reader:
        """Send the query. The reader is closed when the attempt ends."""
        self._require_unused()
        self._is_used = True
        with self._database.explained():
            reader = self._database.server.reader(self._connect(), self._query, self._copied_table)
        return self._until_end.enter_context(closing(reader))

    def _source_columns(self, reader: Reader) -> SourceColumns:
        types = dict(zip(reader.names, reader.types, strict=True))
        return SourceColumns(types=types, key=tuple(sorted(self.unique_by)))

    def _portions(self, reader: Reader) -> Iterator[Columns]:
        """The rows as the source stores them, some at a time."""
        portions = self._from_source(reader)
        if self._database.server.has_cursors:
            return portions
        # Without a cursor, a slow script or target would hold the source up, or be cut off by it.
        return self._through_file(portions)

    def _from_source(self, reader: Reader) -> Iterator[Columns]:
        portions = reader.portions()
        while True:
            self._connect()  # which raises once the block is left
            with self._database.explained():
                portion = next(portions, None)
            if portion is None:
                return
            yield portion

    def _through_file(self, portions: Iterator[Columns]) -> Iterator[Columns]:
        """Fetch all portions into a temporary file, and then hand them on from there."""
        with SpoolFile(_SPOOL_MEMORY) as file:
            written = 0
            for portion in portions:
                pickle.dump(portion, file)
                written += 1
            file.seek(0)
            for _ in range(written):
                self._connect()  # which raises once the block is left
                yield pickle.load(file)


def _loaded(columns: Columns, loaders: Sequence[declared_types.Loader | None]) -> Columns:
    """Pass each column's values through its loader, if it has one."""
    return [
        list(map(load, values)) if load else values
        for values, load in zip(columns, loaders, strict=True)
    ]


def read_types(
    database: Database,
    connect: Callable[[], sa.Connection],
    query: sa.Select[Any],
    table: sa.TableClause,
) -> dict[str, ColumnType]:
    """Ask for the types of a query that selects only the table's own columns. No row is read."""
    no_rows = query.where(sa.text("1 = 0"))
    with database.explained(), closing(database.server.reader(connect(), no_rows, table)) as reader:
        return dict(zip(reader.names, reader.types, strict=True))


def in_order(query: sa.Select[Any], *columns: sa.ColumnElement[Any]) -> sa.Select[Any]:
    """Order a query by these columns, unless it may merge rows and so cannot be ordered by them."""
    is_grouped = query._group_by_clauses or query._distinct  # noqa: SLF001 (there is no public way)
    if is_grouped or _may_aggregate(query):
        return query
    return query.order_by(*columns)


def _may_aggregate(query: sa.Select[Any]) -> bool:
    """Whether it selects expressions, which may be like `sum(x)`, and no plain column."""
    selected = query.selected_columns
    if any(_is_column(element) for element in selected):
        return False
    return any(not _is_column(part) for element in selected for part in iterate(element))


def _is_column(element: Any) -> bool:
    if isinstance(element, sa.Label):
        element = element.element
    return isinstance(element, sa.ColumnClause) and (not element.is_literal or element.name == "*")
