"""Offset windows: intervals of ids, or of a Kafka partition's offsets."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, func, literal, select

from etlmanage.db import DatabaseSpec
from etlmanage.errors import SourceError, UsageError
from etlmanage.ledger import ids, increments
from etlmanage.model import times
from etlmanage.model.limits import positive
from etlmanage.model.records import IncrementRecord, Piece, SourceKind
from etlmanage.model.times import Duration
from etlmanage.servers.probe import Probe, Shape
from etlmanage.servers.sqlite import rowids
from etlmanage.sources.base import Reading, Run
from etlmanage.sources.windows import horizon
from etlmanage.sources.windows.base import Interval, Windows
from etlmanage.sources.windows.columns import ColumnSpec, table_of
from etlmanage.sources.windows.last_row import LastRow, RawRow


class LastIds(NamedTuple):
    """Where the source's ids stood when it was opened."""

    mark: int
    back_to: int | None
    """The next id that the source would give, if that lies below the mark."""


class IdInterval(Interval):
    def evidence(self) -> dict[str, Any]:
        return {**super().evidence(), "last_row": self._piece.last_row}


class OffsetWindows(Windows):
    kind = SourceKind.OFFSET

    def __init__(
        self,
        name: str,
        db: DatabaseSpec | None,
        column: ColumnSpec | None,
        start: int,
        end: int | None,
        size: int | None,
        earliest: int | None,
        lag: Duration | None,
        **counting: Any,
    ) -> None:
        super().__init__(name, db, column, **counting)
        self.start = times.parse_offset(start, "start")
        self._end = None if end is None else times.parse_offset(end, "end")
        self._earliest = None if earliest is None else times.parse_offset(earliest, "earliest")
        self._size = None if size is None else positive(size, "size")
        self._lag = None if lag is None else times.parse_duration(lag, "lag")
        self._safe_end: int | None = None
        self.reuses_ids = False
        """Whether the ids of its newest rows are given out again once those are deleted."""
        self.shows_its_end = db is not None or earliest is not None
        """Whether its end comes from the source itself, and not only from the script."""
        self.last_ids: LastIds | None = None
        if db is None and end is None:
            raise UsageError(f"Nothing shows where {name!r} ends. Pass end=, or db= and column=.")

    def look(self, run: Run) -> None:
        facts = self.inspect(numbers=True) if self.database else None
        if facts and facts.shape not in (Shape.INTEGER, Shape.EMPTY):
            raise SourceError(
                f"{self.column_name} is {facts.shape.value}. Offset windows need whole numbers. "
                "For times, use time_windows()."
            )
        self.reuses_ids = bool(facts and facts.reuses_ids)

    def open(self, run: Run) -> None:
        super().open(run)
        self._check_earliest(run)
        if self.database:
            found = self._consult(run)
        else:
            assert self._end is not None
            self._note_last_ids(run, self._end)
            found = self._ripen(run, self._end)
        self.note(run, found)
        self._safe_end = found.end
        self.begin_at(run, size=self._size and str(self._size), end=self._end)

    def new_pieces(self, run: Run) -> Iterator[Piece]:
        if self._safe_end is not None:
            skips = self.first_id_from if self.database else None
            cuts = times.cut_offsets(self.frontier(run), self._safe_end, self._size, skips)
            for start, end in cuts:
                yield Piece(start=start, end=end)

    def count_new(self, run: Run) -> int:
        if self.database or not self._size or self._safe_end is None:
            return super().count_new(run)  # only the source knows which stretches are empty
        return len(range(self.frontier(run), self._safe_end, self._size))

    def complete(self, run: Run, piece: Piece) -> Piece | None:
        # Before the checks look, so that an id that is used again in between cannot hide.
        if self.reuses_ids and isinstance(piece.end, int) and (row := self.last_row(piece.end)):
            return replace(piece, last_row=str(row))
        return piece

    def current(self, run: Run, record: IncrementRecord) -> Piece | None:
        return self.complete(run, record.piece)

    def reading(self, run: Run, record: IncrementRecord) -> Reading:
        return IdInterval(self, record)

    def last_row(self, end: int) -> LastRow | None:
        """The last row before `end`, in a table that `reuses_ids`."""
        found = self.raw_last_row(end)
        return found and LastRow.of(*found)

    def raw_last_row(self, end: int) -> RawRow | None:
        assert self.database
        with horizon.consult(self.database) as probe:
            return rowids.Rows(probe, self.column).last_below(end)

    def _consult(self, run: Run) -> horizon.Horizon:
        assert self.database and self.column is not None
        with horizon.consult(self.database) as probe:
            highest = probe.value(select(func.max(self.column)))
            if highest is None:
                self._note_last_ids(run, self.start, probe)
                return horizon.Horizon()
            end = times.parse_offset(math.floor(highest) + 1, "The highest id")
            self._note_last_ids(run, end, probe)
            end = end if self._end is None else min(end, self._end)
            now, lag = run.ledger.read(ids.clock), self._lag or timedelta(0)
            return horizon.find(
                probe, self.column, self.record, end, now, lag, lag_given=self._lag is not None
            )

    def _ripen(self, run: Run, end: int) -> horizon.Horizon:
        if not self._lag:
            return horizon.Horizon(end=end)
        return horizon.wait(self.record, end, run.ledger.read(ids.clock), self._lag)

    def first_id_from(self, start: int) -> int | None:
        assert self.database and self.column is not None
        with horizon.consult(self.database) as probe:
            first = probe.value(
                select(func.min(self.column)).where(self.column >= literal(start, BigInteger))
            )
        return None if first is None else math.floor(first)

    def _note_last_ids(self, run: Run, end: int, probe: Probe | None = None) -> None:
        mark = self.record.frontier
        # A fellow worker may have been given a later end since this one read its own.
        if not isinstance(mark, int) or (run.concurrent and not probe):
            return
        self.last_ids = LastIds(mark, back_to=None)
        if end >= mark or not run.ledger.read(increments.has_any, self.record):
            return
        column: Any = self.column
        next_id = probe.next_id(column) if probe and table_of(column) is not None else None
        if next_id is None or next_id < mark:
            self.last_ids = LastIds(mark, back_to=end)

    def is_standby(self) -> bool:
        if self.database is None:
            return False
        with horizon.consult(self.database) as probe:
            return probe.is_standby()

    def _check_earliest(self, run: Run) -> None:
        if self._earliest is None:
            return
        job, first_run = run.ledger.job, self.record.start is None
        mark = self.start if first_run else run.ledger.read(increments.mark, self.record)
        if self._earliest > mark:
            source = shlex.quote(self.name)
            command = f"etlmanage mark {job.arguments} --source {source} --set {self._earliest}"
            move = f"pass start={self._earliest}" if first_run else f"run: {command}"
            raise SourceError(
                f"Source {self.name!r} now begins at {self._earliest}, above the mark {mark}: the "
                f"offsets between were lost before they were loaded. To go on without them, {move}"
            )
