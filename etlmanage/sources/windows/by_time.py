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
from etlmanage.model.records import IncrementRecord, Piece, SourceKind, SourceRecord
from etlmanage.model.times import Duration, Moment
from etlmanage.servers.conditions import TimeBound, number_between, time_between
from etlmanage.servers.probe import ColumnFacts, Probe, Shape
from etlmanage.sources.base import Reading, Run
from etlmanage.sources.columns import ColumnSpec
from etlmanage.sources.windows import horizon
from etlmanage.sources.windows.base import Windows
from etlmanage.sources.windows.horizon import Horizon
from etlmanage.sources.windows.reading.window import WindowReading
from etlmanage.sources.windows.table.counting import Bounds
from etlmanage.sources.windows.table.inspection import stray_value_error
from etlmanage.sources.windows.table.row_filter import FilterSpec
from etlmanage.sources.windows.unix_time import check_unit
from etlmanage.values.rules import Zone

DEFAULT_LAG = timedelta(seconds=5)
_DAY = timedelta(days=1)
_ZONELESS = (Shape.NAIVE, Shape.DATE)
_NUMBERS = (Shape.INTEGER, Shape.FRACTIONAL)


def _declared_shape(column: ColumnElement[Any]) -> Shape | None:
    """The kind of time that a column's SQLAlchemy type stands for, if it stands for one."""
    if isinstance(column.type, DateTime):
        return Shape.AWARE if column.type.timezone else Shape.NAIVE
    return Shape.DATE if isinstance(column.type, Date) else None


def _is_wall_time(facts: ColumnFacts) -> bool:
    """Whether only the script's zone says which instant a value of the column means."""
    return facts.shape in _ZONELESS and not facts.shown_at


class TimeWindows(Windows):
    kind = SourceKind.TIME

    def __init__(
        self,
        name: str,
        *,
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
        where: FilterSpec | None,
        recount: bool,
        replay_late: Duration | None,
    ) -> None:
        super().__init__(name, db, column, where=where, recount=recount, replay_late=replay_late)
        self.unit = None if unit is None else times.parse_unit(unit)
        if self.unit and self.tracked_by:
            self.tracked_by += f" in Unix {self.unit}"
        self.zone = times.parse_zone(timezone)
        self.shape = Shape.AWARE
        """The kind of time that the column holds, as far as `check_source` can tell."""
        if lookback is not None:
            self.lookback = times.parse_duration(lookback, "lookback")
        self._is_zone_given = timezone is not None
        self.start = times.parse_moment(start, self.zone, "start")
        self._end = None if end is None else times.parse_moment(end, self.zone, "end")
        self._size = None if size is None else times.parse_size(size)
        self._lag = None if lag is None else times.parse_duration(lag, "lag")
        self._whole = whole
        self._facts: ColumnFacts | None = None
        """Set by `check_source`. For Unix time, they describe the instants that it stands for."""
        self._safe_end: datetime | None = None
        """How far this run may load. None if nothing new is safe."""
        if db is None and lag is None and end is None:
            raise UsageError(
                f"Nothing shows how late a row of {name!r} may come. Pass db= and column= to ask "
                "the source, lag= for the longest delay, or end=."
            )
        if whole and size is None:
            raise UsageError("whole=True keeps back a partial window, so it needs size=.")
        if self._end and self._end < self.start:
            raise UsageError(f"end ({end}) lies before start ({start}). Swap or correct them.")

    # Checking the column.

    def check_source(self, run: Run) -> None:
        if self.lookback and not run.output.overwrites:
            raise UsageError(
                "lookback= reads rows again, so the job must overwrite them. Declare each table in "
                "keys=, or write with an upsert and pass upserts=True to job_instance."
            )
        if self.database:
            facts = self.inspect_table(numbers=bool(self.unit))
        else:
            facts = self._declared_facts()
        if facts.shape is not Shape.EMPTY:
            if self.unit:
                facts = self._unix_time_facts(facts, self.unit)
            self._require_times(facts)
            self.shape = facts.shape
        self._facts = facts

    def _declared_facts(self) -> ColumnFacts:
        """What the script says of the column, where there is no source to ask."""
        shape = None if self.column is None else _declared_shape(self.column)
        if shape is None:
            shape = Shape.INTEGER if self.unit else Shape.AWARE
        return ColumnFacts(shape=shape, resolution=timedelta.resolution)

    def _unix_time_facts(self, facts: ColumnFacts, unit: times.Unit) -> ColumnFacts:
        """Check a column of Unix time, and return the facts of the instants that it stands for."""
        if facts.shape not in _NUMBERS:
            raise SourceError(
                f"{self.column_name} is {facts.shape.value}, and a unit is for Unix time in a "
                "column of numbers. Leave out unit=."
            )
        if self.database and self.column is not None:
            name = str(self.column_name)
            with horizon.consult(self.database) as probe:
                check_unit(probe, self.column, name=name, unit=unit, start=self.start)
        return ColumnFacts(shape=Shape.AWARE, resolution=unit.resolution)

    def _require_times(self, facts: ColumnFacts) -> None:
        """Raise unless the column holds times that fit the script's zone and size."""
        name = self.column_name
        if facts.shape in _NUMBERS:
            hint = " For ids, use offset_windows()." if facts.shape is Shape.INTEGER else ""
            raise SourceError(
                f'{name} is {facts.shape.value}. If it is Unix time, pass unit="s", "ms", "us" '
                f'or "ns".{hint}'
            )
        for moment, offset in facts.shown_at.items():
            if offset != moment.astimezone(self.zone).utcoffset():
                raise SourceError(
                    f"On {moment:%d %B} the server shows {name} at {fixed_zone(offset)}, which "
                    f"is not the time in {times.zone_name(self.zone)}. Pass timezone= with the "
                    "zone of the server's sessions."
                )
        if _is_wall_time(facts) and not self._is_zone_given:
            raise UsageError(
                f"{name} is {facts.shape.value}, so nothing says which instant a value means. "
                'Pass timezone= with the zone that it is written in, such as timezone="UTC".'
            )
        if facts.shape is Shape.DATE and self._size and not (self._size.days or self._size.months):
            raise UsageError(f"{name} is a date, so size must be whole days, weeks or months.")

    # Opening.

    def open(self, run: Run) -> None:
        super().open(run)
        facts = self._facts
        assert facts is not None
        zone = times.zone_name(self.zone)
        has_other_zone = self.record.timezone not in (None, zone)
        if _is_wall_time(facts) and self._has_handed_out and has_other_zone:
            raise self.tracking_error(run, before=f"in {self.record.timezone}", now=f"in {zone}")
        safe = self._horizon(run, facts)
        self.record_horizon(run, safe)
        self._safe_end = safe.end
        size = None if self._size is None else str(self._size)
        self.record_start(run, timezone=zone, size=size, end=self._end)

    @property
    def _has_handed_out(self) -> bool:
        return bool(self.record.frontier != self.record.start)

    def _horizon(self, run: Run, facts: ColumnFacts) -> Horizon:
        """How far it is safe to load, up to the clock less the lag."""
        if facts.shape is Shape.EMPTY:
            return Horizon()
        if self.database is None or self.column is None:
            now = run.ledger.read(ids.clock)
            lag = self._lag or timedelta(0)
            return Horizon(end=self._latest_end(now - lag, facts))
        lag = DEFAULT_LAG if self._lag is None else self._lag
        with horizon.consult(self.database) as probe:
            clock = probe.clock() or run.ledger.read(ids.clock)
            now = clock.astimezone(fixed_zone.utc)
            end = self._latest_end(now - lag, facts)
            safe = horizon.find(
                probe,
                self.column,
                self.record,
                end=end,
                now=now,
                lag=lag,
                is_lag_given=self._lag is not None,
            )
            if safe.end not in (None, end):
                safe = replace(safe, end=self._latest_end(safe.end, facts))
            if safe.end and not self.unit:
                self._refuse_stray_values(probe, self.column, safe.end)
        return safe

    def _latest_end(self, moment: datetime, facts: ColumnFacts) -> datetime:
        """The latest point up to `moment` at which a window may end.

        A row may yet come with the second, or the day, that is under way.
        """
        end = times.floor_time(moment, facts.resolution, self.zone)
        end = min(end, self._end or moment)
        if facts.shape is Shape.DATE:
            return times.floor_time(end, _DAY, self.zone)
        return end

    def _refuse_stray_values(self, probe: Probe, column: ColumnElement[Any], end: datetime) -> None:
        """Raise SourceError for a value that no window can hold.

        It checks only the rows that this run is about to pass, all of which are committed by now.
        """
        start: Any = self.record.frontier or self.start
        if not self._has_handed_out:  # the start may yet move back
            start = min(start, self.start)
        has_new_windows = any(self._cut(start, end))
        if has_new_windows and (stray := probe.stray_between(column, start, end)):
            raise stray_value_error(str(self.column_name), stray)

    # Handing windows out.

    def new_pieces(self, run: Run) -> Iterator[Piece]:
        if self._safe_end is None:
            return
        for start, end in self._cut(self.frontier(run), self._safe_end):
            yield Piece(start=start, end=end)

    def count_new(self, run: Run) -> int:
        if self._safe_end is None:
            return 0
        return times.count_time(
            self.frontier(run),
            self._safe_end,
            self._size,
            self.zone,
            whole=self._whole,
            wall_clock=self.shape is Shape.NAIVE,
        )

    def _cut(self, start: datetime, end: datetime) -> Iterator[tuple[datetime, datetime]]:
        wall_clock = self.shape is Shape.NAIVE
        return times.cut_time(
            start, end, self._size, self.zone, whole=self._whole, wall_clock=wall_clock
        )

    def describe(self, piece: Any) -> dict[str, Any]:
        return {
            "start": self._bound(piece.start, self.shape).value,
            "end": self._bound(piece.end, self.shape).value,
        }

    # A window's rows in the source.

    def between(
        self, column: ColumnElement[Any], piece: Any, *, is_tracked: bool
    ) -> ColumnElement[bool]:
        start = piece.start - self.lookback
        declared = None if is_tracked else _declared_shape(column)
        if self.unit and not declared:
            return number_between(column, self.unit.number(start), self.unit.number(piece.end))
        shape = declared or self.shape
        return time_between(column, self._bound(start, shape), self._bound(piece.end, shape))

    def bounds_to_count(self, window: Any, lookback: timedelta) -> Bounds:
        start = window.start - lookback
        end = window.end - lookback
        if self.unit:
            return self.unit.number(start), self.unit.number(end)
        return self._bound(start, self.shape), self._bound(end, self.shape)

    def _bound(self, instant: datetime, shape: Shape) -> TimeBound:
        """An instant in the forms that a column of this shape is compared with."""
        wall = times.wall_time(instant, self.zone)
        value: date
        if shape is Shape.DATE:
            value = wall.date()
        elif shape is Shape.NAIVE:
            value = wall
        else:
            # A fixed offset, because Python subtracts two times of one zone by their wall clocks.
            local = instant.astimezone(self.zone)
            value = local.replace(tzinfo=fixed_zone(local.utcoffset() or timedelta(0)), fold=0)
        return TimeBound(instant=instant, wall=wall, value=value)

    def reading(self, run: Run, record: IncrementRecord) -> Reading:
        return WindowReading(self, record)

    def given_zones(self) -> list[Zone]:
        if not self._is_zone_given:
            return []
        name = times.zone_name(self.zone)
        return [Zone(owner="the windows' timezone=", name=name, rules=self.zone)]

    def has_zone_of(self, old: SourceRecord) -> bool:
        return old.timezone == times.zone_name(self.zone)
