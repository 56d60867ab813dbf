"""What time windows and offset windows have in common."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    FromClause,
    Select,
    Table,
    TableClause,
    literal_column,
    select,
)
from sqlalchemy import table as sa_table
from sqlalchemy.exc import CompileError, SQLAlchemyError

from etlmanage.db import Database, DatabaseSpec, Role, open_database
from etlmanage.db.types import now
from etlmanage.error_text import safe_text
from etlmanage.errors import DatabaseError, SourceError, UsageError
from etlmanage.ledger import increments, sources
from etlmanage.records import Bound, IncrementRecord, Piece
from etlmanage.servers.conditions import number_between
from etlmanage.servers.probe import ColumnFacts, Probe, Shape, table_columns
from etlmanage.sources.base import Reading, Run, Source
from etlmanage.sources.columns import ColumnSpec, as_in_catalog, detached, expression, named_column
from etlmanage.sources.horizon import Horizon, consult
from etlmanage.sources.names import Name

log = logging.getLogger("etlmanage")


class Interval(Reading):
    def __init__(self, windows: Windows, piece: Piece) -> None:
        self._windows, self._piece = windows, piece
        self.start, self.end = windows.describe(piece).values()
        self._connection: Connection | None = None
        self._until_end = ExitStack()

    def connection(self) -> Connection:
        database = self._windows.database
        if database is None:
            raise UsageError("window.source is a connection to the source. Pass db= and column=.")
        if self._connection is None:
            self._connection = database.retry(database.connect, outage=2, lock=0)
        return self._connection

    def where(self, given: ColumnSpec | None) -> ColumnElement[bool]:
        own = self._windows.own_column
        found = own if given is None else named_column(given)
        if found is None:
            raise UsageError(
                "where() needs a column. Pass one to it, or pass column= to the source."
            )
        if isinstance(found, Name) and isinstance(own, Name):
            is_own = found.name.lower() == own.name.lower()  # which is spelled as in the catalog
            found = Name(own.name, found.owner or own.owner) if is_own else found
        return self._windows.between(found, self._piece, is_own=given is None)

    def read(self, query: Any, count: Callable[[int], None], check: Callable[[], None]) -> Any:
        """`count` is told of the rows as they are handed on. `check` raises after the block."""
        from etlmanage.sources.window_rows import WindowRows, in_order

        def connect() -> Connection:
            check()
            return self.connection()

        windows = self._windows
        if windows.database is None or windows.table is None:
            raise UsageError(
                "read() reads the tracked table. Pass db= and column= to the source, and for a "
                'worker in another process as text: column="table.column".'
            )
        if query is not None and not isinstance(query, Select):
            raise UsageError(
                f"read() takes a select(), not a {type(query).__name__}. For SQL text, use "
                'sa.select(sa.text("a, b")).select_from(sa.text("orders")), which can be given a '
                "condition."
            )
        assert windows.own_column is not None
        column = detached(windows.own_column)  # so that it cannot add a table to the query
        order = [column]
        if query is None:
            table = windows.table
            everything: Any = table if isinstance(table, Table) else literal_column("*")
            query = select(everything).select_from(table)
            order += map(Name, windows.primary_key())  # so that chunks() can resume
        query = in_order(query.where(windows.between(column, self._piece, is_own=True)), *order)
        return WindowRows(windows.database, connect, query, count, self._until_end)

    def is_unique_by(self, key: Sequence[str]) -> bool:
        windows = self._windows
        if windows.database is None or windows.lookback:
            return False
        return set(map(str.lower, key)) == set(map(str.lower, windows.primary_key()))

    def close(self) -> None:
        connection, self._connection = self._connection, None
        with suppress(SQLAlchemyError):
            self._until_end.close()
        if connection and self._windows.database:
            self._windows.database.release(connection)


class Windows(Source):
    is_sequence = True
    lookback = timedelta(0)

    def __init__(self, name: str, db: DatabaseSpec | None, column: ColumnSpec | None) -> None:
        super().__init__(name)
        self.own_column = None if column is None else named_column(column)
        """The default of `where()`."""
        self.column = None if column is None else expression(column)
        self.database: Database | None = None if db is None else open_database(db, Role.SOURCE)
        if self.database and (self.column is None or not table_columns(self.column)):
            raise UsageError(
                f'With db=, {name!r} needs a column and its table: column="table.column", or a '
                "SQLAlchemy column or expression."
            )
        if self.column is not None:
            self.tracked_by = _spelled(self.column)
            if self.database and len(select(self.column).get_final_froms()) > 1:
                raise UsageError(
                    f"{self.tracked_by} reads several tables, and nothing says how they are "
                    "joined. Create a view that joins them and has this expression as a column, "
                    "and track that."
                )
        self.column_name = self.tracked_by
        self.table = _table_of(self.column)
        self._primary_key: list[str] | None = None

    def primary_key(self) -> list[str]:
        """Of the tracked table. Empty if it has none, or this user cannot see it."""
        if self._primary_key is None:
            assert self.database
            self._primary_key = []
            if isinstance(self.table, TableClause):
                with suppress(DatabaseError), consult(self.database) as probe:
                    self._primary_key = probe.primary_key(self.table)
        return self._primary_key

    def __getstate__(self) -> dict[str, Any]:
        own = None if self.own_column is None else detached(self.own_column)
        table = self.table if isinstance(self.table, Table) else _by_name(self.table)
        try:
            pickle.dumps(table)
        except Exception:  # only read() needs it
            table = None
        return {**vars(self), "column": None, "own_column": own, "table": table}

    def inspect(self, *, numbers: bool) -> ColumnFacts:
        """Call it before `open`, so that a column that is refused does not go on record."""
        assert self.database and self.column is not None
        with consult(self.database) as probe:
            if isinstance(self.own_column, Name):
                self.column = as_in_catalog(probe.connection, self.column)
                self.own_column = Name(self.column.name, self.own_column.owner)
                self.table = _table_of(self.column)
            facts = probe.facts(self.column, numbers=numbers)
            if facts.stray:  # before NULL, for which MariaDB may take a zero date
                raise self.cannot_hold(facts.stray)
            if facts.shape is Shape.OTHER:
                raise SourceError(
                    f"{self.column_name} is {facts.shape.value} (on SQLite, a time is ISO text in "
                    "every row), so it does not show which rows are new. Track a column with the "
                    "time of writing or a rising id, and add one if there is none. Or pass all "
                    "keys to job.items(name, keys), which hands out each key once."
                )
            if _has_nulls(probe, self.column):
                raise self.cannot_hold("NULL")
            return facts

    def cannot_hold(self, value: str) -> SourceError:
        value = value if len(value) < 80 else f"{value[:70]}..."
        known, rule = "updated_at", ""
        if value != "NULL":
            known = f"sa.func.nullif(updated_at, sa.literal_column({value!r}))"
            rule = " (a number must be finite and a date exist; on SQLite, ISO text in every row)"
        return SourceError(
            f"{self.column_name} is {value} in at least one row, which no window would ever "
            f"hold{rule}. Give those rows the value that a new row would get, or their true one "
            "and then replay its window if that lies below the mark. Or track an expression such "
            f"as sa.func.coalesce({known}, created_at), under a new source name if this one has "
            "run before."
        )

    def between(
        self, column: ColumnElement[Any], piece: Any, *, is_own: bool
    ) -> ColumnElement[bool]:
        return number_between(column, piece.start, piece.end)

    def describe(self, piece: Piece) -> dict[str, Any]:
        return {"start": piece.start, "end": piece.end}

    def reading(self, run: Run, record: IncrementRecord) -> Reading:
        return Interval(self, record.piece)

    def frontier(self, run: Run) -> Any:
        return run.ledger.read(sources.get, self.record.id).frontier

    def reserve(self, connection: Connection, piece: Piece) -> bool:
        assert piece.start is not None and piece.end is not None
        return sources.advance(connection, self.record.id, piece.start, piece.end)

    def begin_at(self, run: Run, start: Any, **settings: Any) -> None:
        """Fix the start on the first run. Until a window is handed out it may still move back."""

        def moves_start() -> bool:
            record = self.record
            return record.start is None or (
                record.start == record.frontier and start < record.start
            )

        def begin_source(connection: Connection) -> None:
            self.record = sources.get(connection, self.record.id, lock=True)
            moves = moves_start() and not increments.has_any(connection, self.record)
            bounds: dict[str, Bound] = {"start": start, "frontier": start} if moves else {}
            sources.change(connection, self.record.id, **bounds, **settings)
            self.record = sources.get(connection, self.record.id)

        if moves_start() or any(
            getattr(self.record, name) != value for name, value in settings.items()
        ):
            run.ledger.write_if_alive(begin_source)

    def note(self, run: Run, horizon: Horizon) -> None:
        values = horizon.values()
        if horizon.held_by:
            values["held_by"] = safe_text(horizon.held_by)
            log.warning(
                "Source %r of %s is held back by open transactions: %s. A later run loads the "
                "rest.",
                self.name,
                run.ledger.job.label,
                values["held_by"],
            )
        if any(getattr(self.record, name) != value for name, value in values.items()):
            since = (self.record.held_since or now()) if horizon.held_by else None
            self.change(run, **values, held_since=since)


def _table_of(column: ColumnElement[Any] | None) -> FromClause | None:
    froms = [] if column is None else select(column).get_final_froms()
    found = froms[0] if froms else None
    return found.metadata.tables.get(found.key, found) if isinstance(found, Table) else found


def _by_name(table: FromClause | None) -> FromClause | None:
    return sa_table(table.name, schema=table.schema) if isinstance(table, TableClause) else table


def _has_nulls(probe: Probe, column: ColumnElement[Any]) -> bool:
    # Ordered, or a planner that expects a NULL early on would scan the table for it.
    nulls = select(column.is_(None)).where(column.is_(None)).order_by(column).limit(1)
    return probe.value(nulls) is not None


def _spelled(column: ColumnElement[Any]) -> str:
    try:
        text = str(column.compile(compile_kwargs={"literal_binds": True}))
    except CompileError:
        text = str(column)
    return text.replace('"', "").lower()
