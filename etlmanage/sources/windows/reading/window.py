"""One attempt's access to its window in the source."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from sqlalchemy import ColumnElement, Connection, Select
from sqlalchemy.exc import SQLAlchemyError

from etlmanage.errors import DatabaseError, UsageError
from etlmanage.model.records import IncrementRecord, Piece
from etlmanage.sources.base import Copy, Reading
from etlmanage.sources.column_names import ColumnName
from etlmanage.sources.columns import ColumnSpec, named_column
from etlmanage.sources.windows.table.tracked import TrackedTable
from etlmanage.values.rules import Zone

if TYPE_CHECKING:
    from etlmanage.sources.windows.base import Windows

log = logging.getLogger("etlmanage")


class WindowReading(Reading):
    """What lies behind the script's `window.source`, `window.where()` and `window.read()`."""

    def __init__(self, windows: Windows, record: IncrementRecord) -> None:
        self._windows = windows
        self._piece = record.piece
        bounds = windows.describe(record.piece)
        self.start = bounds["start"]
        self.end = bounds["end"]
        self._is_mending = record.is_mending
        if record.is_mending:  # it must read just what was counted
            self._lookback = timedelta(microseconds=record.lookback_us or 0)
        else:
            self._lookback = windows.lookback
        self._copies: dict[object, Copy] = {}
        """For each result of `read()` that has only the table's own columns, what it is."""
        self._connection: Connection | None = None
        self._until_end = ExitStack()

    def connection(self) -> Connection:
        self.uses += 1
        return self._connect()

    def _connect(self) -> Connection:
        database = self._windows.database
        if database is None:
            raise UsageError("window.source is a connection to the source. Pass db= and column=.")
        if self._connection is None:
            self._connection = database.retry(database.connect, outage=2, lock=0)
        return self._connection

    def where(self, given: ColumnSpec | None) -> ColumnElement[bool]:
        """The window's condition on the given column, or on the tracked one with `where=`."""
        tracked_column = self._windows.where_column
        column = tracked_column if given is None else named_column(given)
        if column is None:
            raise UsageError(
                "where() needs a column. Pass one to it, or pass column= to the source."
            )
        if (
            isinstance(column, ColumnName)
            and isinstance(tracked_column, ColumnName)
            and str(column.name).lower() == str(tracked_column.name).lower()
        ):
            # The tracked column's name is spelled as in the catalog.
            column = ColumnName(tracked_column.name, column.owner or tracked_column.owner)
        if given is None:
            return self._windows.row_condition(column, self._piece)
        return self._windows.between(column, self._piece, is_tracked=False)

    def read(self, query: Any, count: Callable[[int], None], check: Callable[[], None]) -> Any:
        """The window's rows as `WindowRows`: those of the script's query, or of the whole table.

        `count` is called with the number of rows as they are handed on. `check` raises once the
        script has left the block.
        """
        from etlmanage.sources.windows.reading.rows import WindowRows, in_order, read_types

        def connect() -> Connection:
            check()
            return self._connect()

        tracked = self._readable_table()
        if query is not None and not isinstance(query, Select):
            raise UsageError(
                f"read() takes a select(), not a {type(query).__name__}. For SQL text, use "
                'sa.select(sa.text("a, b")).select_from(sa.text("orders")), which can be given a '
                "condition."
            )
        self.uses += 1
        is_default_query = query is None
        key: Sequence[str] = ()
        if is_default_query:
            key = tracked.primary_key
            query = tracked.select_all()
        # A declared table may list only some of its columns.
        is_whole = is_default_query and not tracked.is_declared
        own_columns = tracked.columns if is_whole else tracked.own_columns(query)

        types = partial(read_types, tracked.database, connect, query, tracked.table)
        query = query.where(self._windows.row_condition(tracked.column, self._piece_to_read()))
        # In order, so that chunks() can resume.
        query = in_order(query, tracked.column, *map(ColumnName, key))

        copy = None
        if own_columns is not None:
            copy = Copy(
                columns=own_columns,
                is_whole=is_whole,
                primary_key=tracked.primary_key,
                may_overlap=self._may_overlap,
                server=tracked.database.server.name,
                read_types=types,
            )
        rows = WindowRows(
            query,
            database=tracked.database,
            connect=connect,
            count=count,
            until_end=self._until_end,
            is_default_query=is_default_query,
            copied_table=tracked.table if copy else None,
            unique_by=copy.key if copy else key,
            is_same_key=tracked.is_same_key,
        )
        if copy:
            self._copies[rows] = copy
        return rows

    def _readable_table(self) -> TrackedTable:
        tracked = self._windows.tracked
        if tracked is None or tracked.table is None:
            raise UsageError(
                "read() reads the tracked table. Pass db= and column= to the source, and for a "
                'worker in another process as text: column="table.column".'
            )
        return tracked

    @property
    def _may_overlap(self) -> bool:
        return bool(self._windows.lookback or self._lookback)

    def _piece_to_read(self) -> Piece:
        """The window. For a mending with a lookback, the stretch that no later window has read."""
        if not (self._is_mending and self._may_overlap):
            return self._piece
        piece: Any = self._piece
        # The condition will take the source's present lookback off the start again.
        start = piece.start + self._windows.lookback - self._lookback
        return replace(self._piece, start=start, end=piece.end - self._lookback)

    def describe_copy(self, rows: object) -> Copy | None:
        for read_rows, copy in self._copies.items():  # the script's rows may not be hashable
            if read_rows is rows:
                return copy
        return None

    def add_nulls(self, rows: Any, columns: Sequence[str]) -> None:
        rows.add_nulls(columns)

    def zones(self) -> list[Zone]:
        zones = self._windows.given_zones()
        database = self._windows.database
        if database:
            with database.explained():
                session_zone = database.server.session_zone(self._connect(), "the source's session")
            if session_zone:
                zones.append(session_zone)
        return zones

    def evidence(self) -> dict[str, Any]:
        lookback_us = self._lookback // timedelta(microseconds=1)
        fields: dict[str, Any] = {
            "row_filter": self._windows.filter_fingerprint,
            "lookback_us": lookback_us or None,
        }
        tracked = self._windows.tracked
        if tracked is None or tracked.table is None or not tracked.is_counted:
            return fields
        fields["place"] = None if tracked.place is None else tuple(tracked.place)
        bounds = self._windows.bounds_to_count(self._piece, self._lookback)
        try:
            [rows] = tracked.count([bounds])
        except DatabaseError as error:
            log.warning(
                "A window is loaded uncounted, so a late row there may go unseen. %s", error
            )
        else:
            fields["source_rows"] = rows
        return fields

    def close(self) -> None:
        connection = self._connection
        self._connection = None
        with suppress(SQLAlchemyError):
            self._until_end.close()
        if connection and self._windows.database:
            self._windows.database.release(connection)
