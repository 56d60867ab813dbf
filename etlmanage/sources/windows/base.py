"""What time windows and offset windows have in common."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, Table, and_, func, literal_column, select
from sqlalchemy.exc import CompileError, DBAPIError, SQLAlchemyError

from etlmanage.db import Database, DatabaseSpec, Role, open_database
from etlmanage.db.types import now
from etlmanage.errors import DatabaseError, SourceError, UsageError
from etlmanage.ledger import increments, sources
from etlmanage.ledger.redo import backfills
from etlmanage.ledger.redo.backfills import Range
from etlmanage.ledger.rows import read_bound
from etlmanage.model.places import Places
from etlmanage.model.records import Bound, IncrementRecord, Piece, SourceRecord, bound_text
from etlmanage.model.times import Duration, parse_duration
from etlmanage.secrets.error_text import safe_text
from etlmanage.servers.conditions import number_between
from etlmanage.servers.probe import ColumnFacts, Probe, Shape, table_columns
from etlmanage.sources.base import Copy, Reading, Run, Source
from etlmanage.sources.windows.columns import (
    ColumnSpec,
    as_in_catalog,
    detached,
    expression,
    named_column,
)
from etlmanage.sources.windows.counts import Counted, RecountState
from etlmanage.sources.windows.horizon import Horizon, consult
from etlmanage.sources.windows.names import Name
from etlmanage.sources.windows.row_filter import FilterSpec, fingerprint, row_filter
from etlmanage.sources.windows.tracked import Tracked
from etlmanage.values.rules import Zone

log = logging.getLogger("etlmanage")


class Interval(Reading):
    def __init__(self, windows: Windows, record: IncrementRecord) -> None:
        self._windows, self._piece = windows, record.piece
        self.start, self.end = windows.describe(record.piece).values()
        self._is_mending, self._lookback = record.is_mending, windows.lookback
        if record.is_mending:  # it must read just what was counted
            self._lookback = timedelta(microseconds=record.lookback_us or 0)
        self._copies: dict[object, Copy] = {}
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
        own = self._windows.own_column
        found = own if given is None else named_column(given)
        if found is None:
            raise UsageError(
                "where() needs a column. Pass one to it, or pass column= to the source."
            )
        if isinstance(found, Name) and isinstance(own, Name):
            is_own = found.name.lower() == own.name.lower()  # which is spelled as in the catalog
            found = Name(own.name, found.owner or own.owner) if is_own else found
        if given is None:
            return self._windows.holding(found, self._piece)
        return self._windows.between(found, self._piece, is_own=False)

    def read(self, query: Any, count: Callable[[int], None], check: Callable[[], None]) -> Any:
        """`count` is told of the rows as they are handed on. `check` raises after the block."""
        from etlmanage.sources.windows.rows import WindowRows, in_order

        def connect() -> Connection:
            check()
            return self._connect()

        windows, tracked = self._windows, self._windows.tracked
        if tracked is None or tracked.table is None:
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
        self.uses += 1
        key = tracked.primary_key if query is None else None
        is_whole = query is None and not isinstance(tracked.table, Table)
        if query is None:
            everything: Any = literal_column("*") if is_whole else tracked.table
            invisible = tracked.invisible_columns if is_whole else []
            query = select(everything, *map(Name, invisible)).select_from(tracked.table)
        columns = tracked.columns if is_whole else tracked.own_columns(query)
        piece: Any = self._piece
        may_overlap = bool(windows.lookback or self._lookback)
        if self._is_mending and may_overlap:  # later windows have read the rest
            start = piece.start + windows.lookback - self._lookback
            piece = replace(piece, start=start, end=piece.end - self._lookback)
        query = query.where(windows.holding(tracked.column, piece))
        # In order, so that chunks() can resume.
        query = in_order(query, tracked.column, *map(Name, key or ()))
        table = None if columns is None else tracked.table
        rows = WindowRows(tracked.database, connect, query, count, self._until_end, key, table)
        rows.is_same_key = tracked.is_same_key
        if columns is not None:
            self._copies[rows] = copy = Copy(
                columns=columns,
                is_whole=is_whole,
                primary_key=tracked.primary_key,
                may_overlap=may_overlap,
            )
            rows.unique_by = set(copy.key)
        return rows

    def zones(self) -> list[Zone]:
        found, database = self._windows.given_zones(), self._windows.database
        if database:
            with database.explained():
                session = database.server.session_zone(self._connect(), "the source's session")
            found += [session] if session else []
        return found

    def copy_in(self, rows: object) -> Copy | None:
        return next((copy for made, copy in self._copies.items() if made is rows), None)

    def add_nulls(self, rows: Any, columns: Sequence[str]) -> None:
        rows.add_nulls(columns)

    def evidence(self) -> dict[str, Any]:
        windows, tracked = self._windows, self._windows.tracked
        found: dict[str, Any] = {"row_filter": windows.filter_print}
        found.update(lookback_us=self._lookback // timedelta(microseconds=1) or None)
        if tracked is None or tracked.table is None or not tracked.is_counted:
            return found
        found.update(place=tracked.place and tuple(tracked.place))
        try:
            [found["source_rows"]] = tracked.count([windows.bounds(self._piece, self._lookback)])
        except DatabaseError as error:
            log.warning(
                "A window is loaded uncounted, so a late row there may go unseen. %s", error
            )
        return found

    def close(self) -> None:
        connection, self._connection = self._connection, None
        with suppress(SQLAlchemyError):
            self._until_end.close()
        if connection and self._windows.database:
            self._windows.database.release(connection)


class Windows(Source):
    is_sequence = True
    lookback = timedelta(0)

    def __init__(
        self,
        name: str,
        db: DatabaseSpec | None,
        column: ColumnSpec | None,
        *,
        where: FilterSpec | None,
        recount: bool,
        replay_late: Duration | None,
    ) -> None:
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
        self.tracked: Tracked | None = None
        self.is_counted = recount and db is not None
        self.row_filter = None if where is None else self._filter(where)
        self.filter_print = fingerprint(self.row_filter)
        self.replay_late = (
            None if replay_late is None else parse_duration(replay_late, "replay_late")
        )
        if replay_late is not None and not self.is_counted:
            raise UsageError(
                "replay_late= acts on what the recount finds. Pass db= and column=, and leave "
                "recount= on."
            )

    def _filter(self, where: FilterSpec) -> ColumnElement[bool]:
        if self.column is None:
            raise UsageError("where= narrows the tracked table. Pass column= too.")
        tracked = [column.table for column in table_columns(self.column)]
        return row_filter(where, getattr(tracked[0], "name", None) if tracked else None)

    def __getstate__(self) -> dict[str, Any]:
        own = None if self.own_column is None else detached(self.own_column)
        return {**vars(self), "column": None, "own_column": own}

    def open(self, run: Run) -> None:
        tracked = self.tracked
        if tracked is None or not self.is_counted:
            self.keep(run, recount_percent=None)
            return
        state = RecountState.parse(self.record.recount)
        if state.is_indexed:
            tracked.is_indexed = True
        else:
            tracked.look_for_index(was_told=state.is_indexed is False)
            self.keep(run, recount=str(state._replace(is_indexed=tracked.is_indexed)))

    def bounds(self, window: Any, back: timedelta) -> tuple[Any, Any]:
        """As the column compares with them, and both moved back by that much."""
        return window.start, window.end

    def count(self, windows: Sequence[Counted | IncrementRecord]) -> list[int]:
        """The rows that these have now, counted as at their loads. Raises DatabaseError."""
        assert self.tracked
        ranges = [
            self.bounds(window, timedelta(microseconds=window.lookback_us or 0))
            for window in windows
        ]
        return self.tracked.count(ranges) if ranges else []

    def holds_newest_row(self, piece: Piece) -> bool:
        """Raises DatabaseError."""
        assert self.tracked
        column, table = self.tracked.column, self.tracked.table
        newest = select(func.max(column)).select_from(table).correlate(None).scalar_subquery()
        inside = (column == newest, self.between(column, piece, is_own=True))
        row: Any = select(literal_column("1")).select_from(table).where(*inside).limit(1)
        with consult(self.tracked.database) as probe:
            return probe.value(row) is not None

    def count_as_before(self, old: SourceRecord, records: list[IncrementRecord]) -> dict[int, int]:
        tracked = self.tracked
        is_alike = (old.kind, old.tracked_by) == (self.kind, self.tracked_by)
        if not (is_alike and tracked and tracked.place and self.has_zone_of(old)):
            return {}
        has_other_rows = (old.row_filter or "") != self.filter_print
        if has_other_rows or Places.parse(old.places).is_other(tracked.place):
            return {}
        counted = [record for record in records if record.source_rows]
        return dict(zip((record.id for record in counted), self.count(counted), strict=True))

    def given_zones(self) -> list[Zone]:
        return []

    def has_zone_of(self, old: SourceRecord) -> bool:
        return True

    def holding(self, column: ColumnElement[Any], piece: Piece) -> ColumnElement[bool]:
        """The condition for the rows that a window reads, by the tracked column and `where=`."""
        between = self.between(column, piece, is_own=True)
        return between if self.row_filter is None else and_(between, self.row_filter)

    def same_input(self, run: Run, other: SourceRecord) -> list[int]:
        mine, theirs = (Places.parse(one.places).description for one in (self.record, other))
        columns = [one.tracked_by for one in (self.record, other) if one.tracked_by]
        short, long = (min(columns, key=len), max(columns, key=len)) if columns else ("", "")
        is_known = mine and theirs and len(columns) == 2
        if not f".{long}".endswith(f".{short}") or (
            mine != theirs if is_known else other.name != self.name
        ):
            return []
        start: Any = self.record.frontier
        end: Any = other.frontier if self.record.end is None else self.record.end
        spans: list[Any] = run.ledger.read(backfills.waiting, self.record)
        if spans:
            start, end = min(one.start for one in spans), max(one.end for one in spans)
        if start is None or end is None or start >= end:
            return []
        return [one.id for one in run.ledger.read(increments.overlapping, other.id, start, end)]

    def inspect(self, *, numbers: bool) -> ColumnFacts:
        """For `look`."""
        assert self.database and self.column is not None
        with consult(self.database) as probe:
            if isinstance(self.own_column, Name):
                self.column = as_in_catalog(probe.connection, self.column)
                self.own_column = Name(self.column.name, self.own_column.owner)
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
            if self.row_filter is not None:
                _try_filter(probe, self.column, self.row_filter)
            if _has_nulls(probe, self.column, self.row_filter):
                raise self.cannot_hold("NULL")
        named = (self.database, self.column, self.own_column, self.row_filter)
        self.tracked = Tracked(*named, is_counted=self.is_counted)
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
            f"as sa.func.coalesce({known}, created_at); if the job has run before, after "
            "etlmanage reset."
        )

    def between(
        self, column: ColumnElement[Any], piece: Any, *, is_own: bool
    ) -> ColumnElement[bool]:
        return number_between(column, piece.start, piece.end)

    def describe(self, piece: Piece) -> dict[str, Any]:
        return {"start": piece.start, "end": piece.end}

    def reading(self, run: Run, record: IncrementRecord) -> Reading:
        return Interval(self, record)

    def frontier(self, run: Run) -> Any:
        return run.ledger.read(sources.get, self.record.id).frontier

    def reserve(self, connection: Connection, piece: Piece) -> bool:
        assert piece.start is not None and piece.end is not None
        return sources.advance(connection, self.record.id, piece.start, piece.end)

    def begin_at(self, run: Run, **settings: Any) -> None:
        """Fix the start on the first run. One that moves back later is a backfill."""
        start, me = self.start, run.ledger
        settings["script_start"] = bound_text(start)

        def begin_source(connection: Connection) -> None:
            record: Any = sources.get(connection, self.record.id, lock=True)
            bounds: dict[str, Bound] = {}
            if record.start is None or start < record.start:
                if not increments.has_any(connection, record):
                    bounds = {"start": start, "frontier": start}
                elif record.script_start and start < read_bound(record.script_start):
                    _backfill(
                        connection,
                        Range(me.job, replace(record, **settings), start, record.start),
                        me.id,
                    )
                    bounds = {"start": start}
            sources.change(connection, record.id, **bounds, **settings)
            self.record = sources.get(connection, record.id)

        if any(getattr(self.record, name) != value for name, value in settings.items()):
            me.write_if_alive(begin_source)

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


def _backfill(connection: Connection, chosen: Range, by: int) -> None:
    if marked := backfills.behind_mark(connection, backfills.missing(connection, chosen)):
        stretch = f"--from {bound_text(chosen.start)} --to {bound_text(chosen.end)}"
        raise SourceError(
            f"The script's start has moved back, which is a backfill. {marked} Undo the change or, "
            f"if they are not there: etlmanage replay {chosen.job.with_source(chosen.source.name)} "
            f"{stretch} --keep-rows"
        )
    backfills.add(connection, chosen, f"instance {by}", "The script's start has moved back.")


def _has_nulls(
    probe: Probe, column: ColumnElement[Any], condition: ColumnElement[bool] | None
) -> bool:
    # Ordered, or a planner that expects a NULL early on would scan the table for it.
    nulls = select(column.is_(None)).where(column.is_(None)).order_by(column).limit(1)
    return probe.value(nulls if condition is None else nulls.where(condition)) is not None


def _try_filter(probe: Probe, column: ColumnElement[Any], condition: ColumnElement[bool]) -> None:
    try:
        probe.value(select(column).where(condition).limit(0))
    except DBAPIError as error:
        raise SourceError(
            f"The source cannot apply where= ({Database.reason(error)}). Correct it: it is what "
            "would follow WHERE in a query of the tracked table."
        ) from None


def _spelled(column: ColumnElement[Any]) -> str:
    try:
        text = str(column.compile(compile_kwargs={"literal_binds": True}))
    except CompileError:
        text = str(column)
    return text.replace('"', "").lower()
