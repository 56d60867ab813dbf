"""Time windows: intervals from the mark to a clock, cut by a calendar."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from datetime import date, datetime, timedelta, tzinfo
from datetime import timezone as fixed_zone
from typing import Any

from sqlalchemy import ColumnElement, Date, DateTime

from etlmanage.db import DatabaseSpec
from etlmanage.errors import SourceError, UsageError
from etlmanage.ledger import ids
from etlmanage.model import times
from etlmanage.model.records import Piece, SourceKind, SourceRecord
from etlmanage.model.times import Duration, Moment
from etlmanage.servers.conditions import TimeBound, number_between, time_between
from etlmanage.servers.probe import ColumnFacts, Probe, Shape
from etlmanage.sources.base import Run
from etlmanage.sources.windows import horizon
from etlmanage.sources.windows.base import Windows
from etlmanage.sources.windows.columns import ColumnSpec
from etlmanage.sources.windows.unix_time import check_unit
from etlmanage.values.rules import Zone

DEFAULT_LAG = timedelta(seconds=5)
_DAY = timedelta(days=1)
_ZONELESS = (Shape.NAIVE, Shape.DATE)
_NUMBERS = (Shape.INTEGER, Shape.FRACTIONAL)


def _declared_shape(column: ColumnElement[Any]) -> Shape | None:
    if isinstance(column.type, DateTime):
        return Shape.AWARE if column.type.timezone else Shape.NAIVE
    return Shape.DATE if isinstance(column.type, Date) else None


class TimeWindows(Windows):
    kind = SourceKind.TIME

    def __init__(
        self,
        name: str,
        db: DatabaseSpec | None,
        column: ColumnSpec | None,
        start: Moment,
        end: Moment | None,
        size: Duration | None,
        whole: bool,
        lag: Duration | None,
        lookback: Duration | None,
        timezone: str | tzinfo | None,
        unit: str | None,
        **counting: Any,
    ) -> None:
        super().__init__(name, db, column, **counting)
        self.unit = None if unit is None else times.parse_unit(unit)
        if self.unit and self.tracked_by:
            self.tracked_by += f" in Unix {self.unit}"
        self.zone = times.parse_zone(timezone)
        self.shape = Shape.AWARE
        self.lookback = (
            timedelta(0) if lookback is None else times.parse_duration(lookback, "lookback")
        )
        self._zone_given = timezone is not None
        self.start = times.parse_moment(start, self.zone, "start")
        self._end = None if end is None else times.parse_moment(end, self.zone, "end")
        self._size = None if size is None else times.parse_size(size)
        self._lag = None if lag is None else times.parse_duration(lag, "lag")
        self._whole = whole
        self._safe_end: datetime | None = None
        if db is None and lag is None and end is None:
            raise UsageError(
                f"Nothing shows how late a row of {name!r} may come. Pass db= and column= to ask "
                "the source, lag= for the longest delay, or end=."
            )
        if whole and size is None:
            raise UsageError("whole=True keeps back a partial window, so it needs size=.")
        if self._end and self._end < self.start:
            raise UsageError(f"end ({end}) lies before start ({start}). Swap or correct them.")

    def look(self, run: Run) -> None:
        if self.lookback and not run.output.overwrites:
            raise UsageError(
                "lookback= reads rows again, so the job must overwrite them. Declare each table in "
                "keys=, or write with an upsert and pass upserts=True to job_instance."
            )
        facts = self.inspect(numbers=bool(self.unit)) if self.database else self._declared_facts()
        if self.unit and facts.shape is not Shape.EMPTY:
            facts = self._as_times(facts, self.unit)
        self._take_shape(facts)
        self._facts = facts

    def open(self, run: Run) -> None:
        super().open(run)
        facts = self._facts
        zone, handed_out = times.zone_name(self.zone), self.record.frontier != self.record.start
        is_wall_time = self.shape in _ZONELESS and not facts.shown_at
        if is_wall_time and handed_out and self.record.timezone not in (None, zone):
            raise self.changed(run, f"in {self.record.timezone}", f"in {zone}")
        found = horizon.Horizon() if facts.shape is Shape.EMPTY else self._horizon(run, facts)
        self.note(run, found)
        self._safe_end = found.end
        size = self._size and str(self._size)
        self.begin_at(run, timezone=zone, size=size, end=self._end)

    def new_pieces(self, run: Run) -> Iterator[Piece]:
        if self._safe_end is not None:
            cuts = self._cuts(self.frontier(run), self._safe_end)
            yield from (Piece(start=start, end=end) for start, end in cuts)

    def count_new(self, run: Run) -> int:
        if self._safe_end is None:
            return 0
        start, end = self.frontier(run), self._safe_end
        return times.count_time(start, end, self._size, self.zone, **self._how_cut)

    def bound(self, instant: datetime, shape: Shape) -> TimeBound:
        wall, local = times.wall_time(instant, self.zone), instant.astimezone(self.zone)
        # A fixed offset, because Python subtracts two times of one zone by their wall clocks.
        aware = local.replace(tzinfo=fixed_zone(local.utcoffset() or timedelta(0)), fold=0)
        value: date = (
            wall.date() if shape is Shape.DATE else wall if shape is Shape.NAIVE else aware
        )
        return TimeBound(instant, wall, value)

    def given_zones(self) -> list[Zone]:
        given = Zone("the windows' timezone=", times.zone_name(self.zone), self.zone)
        return [given] if self._zone_given else []

    def has_zone_of(self, old: SourceRecord) -> bool:
        return old.timezone == times.zone_name(self.zone)

    def bounds(self, window: Any, back: timedelta) -> tuple[Any, Any]:
        start, end = window.start - back, window.end - back
        if self.unit:
            return self.unit.number(start), self.unit.number(end)
        return self.bound(start, self.shape), self.bound(end, self.shape)

    def describe(self, piece: Piece) -> dict[str, Any]:
        bounds: dict[str, Any] = {"start": piece.start, "end": piece.end}
        return {name: self.bound(instant, self.shape).value for name, instant in bounds.items()}

    def between(
        self, column: ColumnElement[Any], piece: Any, *, is_own: bool
    ) -> ColumnElement[bool]:
        start, end = piece.start - self.lookback, piece.end
        declared = None if is_own else _declared_shape(column)
        if self.unit and not declared:
            return number_between(column, self.unit.number(start), self.unit.number(end))
        shape = declared or self.shape
        return time_between(column, self.bound(start, shape), self.bound(end, shape))

    @property
    def _how_cut(self) -> dict[str, bool]:
        return {"whole": self._whole, "wall_clock": self.shape is Shape.NAIVE}

    def _cuts(self, start: datetime, end: datetime) -> Iterator[tuple[datetime, datetime]]:
        return times.cut_time(start, end, self._size, self.zone, **self._how_cut)

    def _declared_facts(self) -> ColumnFacts:
        shape = None if self.column is None else _declared_shape(self.column)
        undeclared = Shape.INTEGER if self.unit else Shape.AWARE
        return ColumnFacts(shape or undeclared, timedelta.resolution)

    def _as_times(self, facts: ColumnFacts, unit: times.Unit) -> ColumnFacts:
        """The facts of the instants that a column of Unix time stands for."""
        if facts.shape not in _NUMBERS:
            raise SourceError(
                f"{self.column_name} is {facts.shape.value}, and a unit is for Unix time in a "
                "column of numbers. Leave out unit=."
            )
        if self.database and self.column is not None:
            with horizon.consult(self.database) as probe:
                check_unit(probe, self.column, str(self.column_name), unit, self.start)
        return ColumnFacts(Shape.AWARE, unit.resolution)

    def _horizon(self, run: Run, facts: ColumnFacts) -> horizon.Horizon:
        def finished(moment: datetime) -> datetime:
            """A row may yet come with the second, or the day, that is under way."""
            moment = min(times.floor_time(moment, facts.resolution, self.zone), self._end or moment)
            return (
                times.floor_time(moment, _DAY, self.zone) if facts.shape is Shape.DATE else moment
            )

        if self.database is None or self.column is None:
            now = run.ledger.read(ids.clock)
            return horizon.Horizon(end=finished(now - (self._lag or timedelta(0))))
        lag, given = (DEFAULT_LAG, False) if self._lag is None else (self._lag, True)
        with horizon.consult(self.database) as probe:
            now = (probe.clock() or run.ledger.read(ids.clock)).astimezone(fixed_zone.utc)
            end = finished(now - lag)
            found = horizon.find(probe, self.column, self.record, end, now, lag, lag_given=given)
            if found.end not in (None, end):
                found = replace(found, end=finished(found.end))
            if found.end and not self.unit:
                self._check_rows(probe, self.column, found.end)
        return found

    def _check_rows(self, probe: Probe, column: ColumnElement[Any], end: datetime) -> None:
        """Only the rows that this run is about to pass, all of which are committed by now."""
        start: Any = self.record.frontier or self.start
        if self.record.frontier == self.record.start:  # the start may yet move back
            start = min(start, self.start)
        if any(self._cuts(start, end)) and (stray := probe.stray_between(column, start, end)):
            raise self.cannot_hold(stray)

    def _take_shape(self, facts: ColumnFacts) -> None:
        column = self.column_name
        if facts.shape is Shape.EMPTY:
            return
        if facts.shape in _NUMBERS:
            ids = " For ids, use offset_windows()." if facts.shape is Shape.INTEGER else ""
            raise SourceError(
                f'{column} is {facts.shape.value}. If it is Unix time, pass unit="s", "ms", "us" '
                f'or "ns".{ids}'
            )
        self.shape = facts.shape
        for moment, offset in facts.shown_at.items():
            if offset != moment.astimezone(self.zone).utcoffset():
                raise SourceError(
                    f"On {moment:%d %B} the server shows {column} at {fixed_zone(offset)}, which "
                    f"is not the time in {times.zone_name(self.zone)}. Pass timezone= with the "
                    "zone of the server's sessions."
                )
        if facts.shape in _ZONELESS and not facts.shown_at and not self._zone_given:
            raise UsageError(
                f"{column} is {facts.shape.value}, so nothing says which instant a value means. "
                'Pass timezone= with the zone that it is written in, such as timezone="UTC".'
            )
        if facts.shape is Shape.DATE and self._size and not (self._size.days or self._size.months):
            raise UsageError(f"{column} is a date, so size must be whole days, weeks or months.")
