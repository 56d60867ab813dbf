"""What time windows and offset windows have in common."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

from sqlalchemy import ColumnElement, Connection, and_, func, select

from etlmanage.db import Database, DatabaseSpec, Role, open_database
from etlmanage.db.types import now
from etlmanage.errors import UsageError
from etlmanage.ledger import increments, sources
from etlmanage.ledger.redo import backfills
from etlmanage.model.places import Places
from etlmanage.model.records import IncrementRecord, Piece, SourceRecord, bound_text
from etlmanage.model.times import Duration, parse_duration
from etlmanage.secrets.error_text import safe_text
from etlmanage.servers.conditions import number_between
from etlmanage.servers.probe import ColumnFacts, table_columns
from etlmanage.sources.base import Run, Source
from etlmanage.sources.column_names import ColumnName
from etlmanage.sources.columns import (
    ColumnSpec,
    as_in_catalog,
    as_text,
    detached,
    expression,
    named_column,
)
from etlmanage.sources.windows.counts import CountedWindow, RecountState
from etlmanage.sources.windows.horizon import Horizon, consult
from etlmanage.sources.windows.start import begin_source
from etlmanage.sources.windows.table.counting import Bounds
from etlmanage.sources.windows.table.inspection import inspect_column
from etlmanage.sources.windows.table.row_filter import FilterSpec, fingerprint, row_filter
from etlmanage.sources.windows.table.tracked import TrackedTable
from etlmanage.values.rules import Zone

log = logging.getLogger("etlmanage")


class Windows(Source):
    """A source whose increments are intervals, each of which begins where the last one ended."""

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
        self.where_column = None if column is None else named_column(column)
        """The tracked column as it goes into a query of the script's: the default of `where()`."""
        self.column = None if column is None else expression(column)
        """The tracked column with its table, for etlmanage's own queries."""
        self.database: Database | None = None if db is None else open_database(db, Role.SOURCE)
        if self.column is not None:
            self.tracked_by = as_text(self.column)
        if self.database:
            self._require_one_table()
        self.column_name = self.tracked_by
        """For messages. Unlike `tracked_by`, it never includes a unit."""
        self.tracked: TrackedTable | None = None
        """Set by `check_source`, if there is a `db`."""
        self.is_counted = recount and db is not None
        self.row_filter = None if where is None else self._parse_filter(where)
        self.filter_fingerprint = fingerprint(self.row_filter)
        self.replay_late = (
            None if replay_late is None else parse_duration(replay_late, "replay_late")
        )
        if replay_late is not None and not self.is_counted:
            raise UsageError(
                "replay_late= acts on what the recount finds. Pass db= and column=, and leave "
                "recount= on."
            )

    def _require_one_table(self) -> None:
        if self.column is None or not table_columns(self.column):
            raise UsageError(
                f"With db=, {self.name!r} needs a column and its table: "
                'column="table.column", or a SQLAlchemy column or expression.'
            )
        if len(select(self.column).get_final_froms()) > 1:
            raise UsageError(
                f"{self.tracked_by} reads several tables, and nothing says how they are "
                "joined. Create a view that joins them and has this expression as a column, "
                "and track that."
            )

    def _parse_filter(self, where: FilterSpec) -> ColumnElement[bool]:
        if self.column is None:
            raise UsageError("where= narrows the tracked table. Pass column= too.")
        columns = table_columns(self.column)
        table_name = getattr(columns[0].table, "name", None) if columns else None
        return row_filter(where, table_name)

    def __getstate__(self) -> dict[str, Any]:
        where_column = None if self.where_column is None else detached(self.where_column)
        return {**vars(self), "column": None, "where_column": where_column}

    # Opening.

    def inspect_table(self, *, numbers: bool) -> ColumnFacts:
        """Check the tracked column in the source, and set `tracked`.

        `numbers` says whether the script expects numbers there.
        """
        assert self.database and self.column is not None
        with consult(self.database) as probe:
            if isinstance(self.where_column, ColumnName):
                self.column = as_in_catalog(probe.connection, self.column)
                self.where_column = ColumnName(self.column.name, self.where_column.owner)
            facts = inspect_column(
                probe,
                self.column,
                name=str(self.column_name),
                row_filter=self.row_filter,
                numbers=numbers,
            )
        self.tracked = TrackedTable(
            self.database,
            column=self.column,
            where_column=self.where_column,
            row_filter=self.row_filter,
            is_counted=self.is_counted,
        )
        return facts

    def open(self, run: Run) -> None:
        tracked = self.tracked
        if tracked is None or not self.is_counted:
            self.change_if_different(run, recount_percent=None)
            return
        state = RecountState.parse(self.record.recount)
        if state.is_indexed:
            tracked.is_indexed = True
        else:
            tracked.find_index(has_warned=state.is_indexed is False)
            self.change_if_different(
                run, recount=str(replace(state, is_indexed=tracked.is_indexed))
            )

    def record_horizon(self, run: Run, horizon: Horizon) -> None:
        """Store what the next run needs of the horizon, and warn if the source is held back."""
        values = horizon.stored_values()
        held_since = None
        if horizon.held_by:
            values["held_by"] = safe_text(horizon.held_by)
            held_since = self.record.held_since or now()
            log.warning(
                "Source %r of %s is held back by open transactions: %s. A later run loads the "
                "rest.",
                self.name,
                run.ledger.job.label,
                values["held_by"],
            )
        if self.differs_from_record(values):
            self.change(run, **values, held_since=held_since)

    def record_start(self, run: Run, **settings: Any) -> None:
        """Store the script's start and these further settings, if any of them is new."""
        settings["script_start"] = bound_text(self.start)
        if self.differs_from_record(settings):
            self.record = run.ledger.write_if_alive(
                begin_source, run.ledger, self.record.id, start=self.start, settings=settings
            )

    # Handing windows out.

    def frontier(self, run: Run) -> Any:
        """Read anew how far windows have been handed out, by this run or any other."""
        return run.ledger.read(sources.get, self.record.id).frontier

    def reserve(self, connection: Connection, piece: Piece) -> bool:
        assert piece.start is not None and piece.end is not None
        return sources.advance(connection, self.record.id, piece.start, piece.end)

    def describe(self, piece: Piece) -> dict[str, Any]:
        return {"start": piece.start, "end": piece.end}

    # A window's rows in the source.

    def between(
        self, column: ColumnElement[Any], piece: Any, *, is_tracked: bool
    ) -> ColumnElement[bool]:
        """The condition that a column, be it the tracked one or another, lies in the window."""
        return number_between(column, piece.start, piece.end)

    def row_condition(self, column: ColumnElement[Any], piece: Piece) -> ColumnElement[bool]:
        """The condition for the rows that a window reads, by the tracked column and `where=`."""
        between = self.between(column, piece, is_tracked=True)
        return between if self.row_filter is None else and_(between, self.row_filter)

    def bounds_to_count(self, window: Any, lookback: timedelta) -> Bounds:
        """The window's bounds as the column compares with them, both moved back by `lookback`."""
        return window.start, window.end

    def count(self, windows: Sequence[CountedWindow | IncrementRecord]) -> list[int]:
        """Count the rows that these windows have now, as at their loads. Raises DatabaseError."""
        assert self.tracked
        ranges = [
            self.bounds_to_count(window, timedelta(microseconds=window.lookback_us or 0))
            for window in windows
        ]
        return self.tracked.count(ranges) if ranges else []

    def holds_newest_row(self, piece: Piece) -> bool:
        """Whether the table's newest row lies in this range. Raises DatabaseError."""
        assert self.tracked
        column = self.tracked.column
        table = self.tracked.table
        newest = select(func.max(column)).select_from(table).correlate(None).scalar_subquery()
        return self.tracked.has_row(column == newest, self.between(column, piece, is_tracked=True))

    def given_zones(self) -> list[Zone]:
        """The time zone that the script gives for the windows, if it gives one."""
        return []

    # Comparing it with the ledger of another source.

    def count_as_before(self, old: SourceRecord, records: list[IncrementRecord]) -> dict[int, int]:
        if not self._reads_same_rows_as(old):
            return {}
        counted = [record for record in records if record.source_rows]
        counts = self.count(counted)
        return {record.id: rows for record, rows in zip(counted, counts, strict=True)}

    def _reads_same_rows_as(self, old: SourceRecord) -> bool:
        if self.tracked is None or self.tracked.place is None:
            return False
        return (
            old.kind == self.kind
            and old.tracked_by == self.tracked_by
            and self.has_zone_of(old)
            and (old.row_filter or "") == self.filter_fingerprint
            and not Places.parse(old.places).is_other(self.tracked.place)
        )

    def has_zone_of(self, old: SourceRecord) -> bool:
        return True

    def same_input(self, run: Run, other: SourceRecord) -> list[int]:
        if not self._may_have_same_column(other):
            return []
        start: Any = self.record.frontier
        end: Any = other.frontier if self.record.end is None else self.record.end
        queued: list[Any] = run.ledger.read(backfills.waiting, self.record)
        if queued:
            start = min(backfill.start for backfill in queued)
            end = max(backfill.end for backfill in queued)
        if start is None or end is None or start >= end:
            return []
        overlapping = run.ledger.read(increments.overlapping, other.id, start, end)
        return [record.id for record in overlapping]

    def _may_have_same_column(self, other: SourceRecord) -> bool:
        """Whether both track one column of one database. Where that is unknown, names decide."""
        columns = [record.tracked_by for record in (self.record, other) if record.tracked_by]
        if len(columns) == 2:
            # One of the two may be written with its table or schema, and the other without.
            shorter, longer = sorted(columns, key=len)
            if not f".{longer}".endswith(f".{shorter}"):
                return False
        database = Places.parse(self.record.places).description
        other_database = Places.parse(other.places).description
        if database and other_database and len(columns) == 2:
            return database == other_database
        return other.name == self.name
