"""Offset windows: intervals of ids, or of a Kafka partition's offsets."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any

from sqlalchemy import BigInteger, func, literal, select

from etlmanage.db import DatabaseSpec
from etlmanage.errors import SourceError, UsageError
from etlmanage.ledger import ids, increments
from etlmanage.model import times
from etlmanage.model.frozen import frozen
from etlmanage.model.limits import checked_positive
from etlmanage.model.records import IncrementRecord, Piece, SourceKind
from etlmanage.model.times import Duration
from etlmanage.servers.probe import Probe, Shape
from etlmanage.servers.sqlite import rowids
from etlmanage.sources.base import Reading, Run
from etlmanage.sources.columns import ColumnSpec, table_of
from etlmanage.sources.windows import horizon
from etlmanage.sources.windows.base import Windows
from etlmanage.sources.windows.horizon import Candidate, Horizon
from etlmanage.sources.windows.last_row import LastRow, RawRow
from etlmanage.sources.windows.reading.window import WindowReading
from etlmanage.sources.windows.table.row_filter import FilterSpec


@frozen
class LastIds:
    """Where the source's ids stood when it was opened."""

    mark: int
    back_to: int | None
    """The next id that the source would give, if that lies below the mark."""


class _OffsetReading(WindowReading):
    def evidence(self) -> dict[str, Any]:
        return {**super().evidence(), "last_row": self._piece.last_row}


class OffsetWindows(Windows):
    kind = SourceKind.OFFSET

    def __init__(
        self,
        name: str,
        *,
        db: DatabaseSpec | None,
        column: ColumnSpec | None,
        start: int,
        end: int | None,
        size: int | None,
        earliest: int | None,
        lag: Duration | None,
        where: FilterSpec | None,
        recount: bool,
        replay_late: Duration | None,
    ) -> None:
        super().__init__(name, db, column, where=where, recount=recount, replay_late=replay_late)
        self.start = times.parse_offset(start, "start")
        self._end = None if end is None else times.parse_offset(end, "end")
        self._earliest = None if earliest is None else times.parse_offset(earliest, "earliest")
        self._size = None if size is None else checked_positive(size, "size")
        self._lag = None if lag is None else times.parse_duration(lag, "lag")
        self._safe_end: int | None = None
        """How far this run may load. None if nothing new is safe."""
        self._safe_end_seen_by: int | None = None
        """The run at whose start the source had no id from `_safe_end` on, if there is one."""
        self.reuses_ids = False
        """Whether the ids of its newest rows are given out again once those are deleted."""
        self.shows_its_end = db is not None or earliest is not None
        """Whether its end comes from the source itself, and not only from the script."""
        self.last_ids: LastIds | None = None
        if db is None and end is None:
            raise UsageError(f"Nothing shows where {name!r} ends. Pass end=, or db= and column=.")

    # Opening.

    def check_source(self, run: Run) -> None:
        if not self.database:
            return
        facts = self.inspect_table(numbers=True)
        if facts.shape not in (Shape.INTEGER, Shape.EMPTY):
            raise SourceError(
                f"{self.column_name} is {facts.shape.value}. Offset windows need whole numbers. "
                "For times, use time_windows()."
            )
        self.reuses_ids = bool(facts.reuses_ids)

    def open(self, run: Run) -> None:
        super().open(run)
        self._check_earliest(run)
        safe = self._horizon_of_table(run) if self.database else self._horizon_of_script(run)
        self._safe_end_seen_by = self._seen_by(run, safe)
        if safe.candidate and safe.candidate.seen_by is None:
            candidate = replace(safe.candidate, seen_by=run.ledger.looks.job_run_id)
            safe = replace(safe, candidate=candidate)
        self.record_horizon(run, safe)
        self._safe_end = safe.end
        size = None if self._size is None else str(self._size)
        self.record_start(run, size=size, end=self._end)

    def _seen_by(self, run: Run, safe: Horizon) -> int | None:
        """This run if nothing is held back, or else an earlier one whose end has become safe."""
        if safe.candidate is None:
            return run.ledger.looks.job_run_id
        earlier = Candidate.stored_in(self.record)
        if earlier and safe.end is not None and safe.end >= earlier.end:
            return earlier.seen_by or None
        return None

    def as_of_run(self, run: Run) -> int | None:
        return self._safe_end_seen_by

    def _check_earliest(self, run: Run) -> None:
        """Raise SourceError if the source has dropped offsets that were not loaded yet."""
        if self._earliest is None:
            return
        is_first_run = self.record.start is None
        mark = self.start if is_first_run else run.ledger.read(increments.mark, self.record)
        if self._earliest <= mark:
            return
        if is_first_run:
            advice = f"pass start={self._earliest}"
        else:
            advice = (
                f"run: etlmanage mark {run.ledger.job.arguments} "
                f"--source {shlex.quote(self.name)} --set {self._earliest}"
            )
        raise SourceError(
            f"Source {self.name!r} now begins at {self._earliest}, above the mark {mark}: the "
            f"offsets between were lost before they were loaded. To go on without them, {advice}"
        )

    def _horizon_of_table(self, run: Run) -> Horizon:
        """How far it is safe to load, up to the highest id in the tracked table."""
        assert self.database and self.column is not None
        with horizon.consult(self.database) as probe:
            highest = probe.value(select(func.max(self.column)))
            if highest is None:
                self._note_last_ids(run, self.start, probe)
                return Horizon()
            end = times.parse_offset(math.floor(highest) + 1, "The highest id")
            self._note_last_ids(run, end, probe)
            if self._end is not None:
                end = min(end, self._end)
            return horizon.find(
                probe,
                self.column,
                self.record,
                end=end,
                now=run.ledger.read(ids.clock),
                lag=self._lag or timedelta(0),
                is_lag_given=self._lag is not None,
            )

    def _horizon_of_script(self, run: Run) -> Horizon:
        """How far it is safe to load, up to the end that the script gives."""
        assert self._end is not None
        self._note_last_ids(run, self._end)
        if not self._lag:
            return Horizon(end=self._end)
        now = run.ledger.read(ids.clock)
        return horizon.wait(self.record, end=self._end, now=now, lag=self._lag)

    def _note_last_ids(self, run: Run, end: int, probe: Probe | None = None) -> None:
        """Set `last_ids`, from which a check tells whether the source has gone back."""
        mark = self.record.frontier
        if not isinstance(mark, int):
            return
        if run.concurrent and probe is None:
            return  # a fellow worker may have been given a later end since this one read its own
        has_gone_back = (
            end < mark
            and run.ledger.read(increments.has_any, self.record)
            and not self._sequence_has_reached(mark, probe)
        )
        self.last_ids = LastIds(mark=mark, back_to=end if has_gone_back else None)

    def _sequence_has_reached(self, mark: int, probe: Probe | None) -> bool:
        """Whether the column's sequence is known to give no more ids below the mark."""
        column: Any = self.column
        if probe is None or table_of(column) is None:
            return False
        next_id = probe.next_id(column)
        return next_id is not None and next_id >= mark

    # Handing windows out.

    def new_pieces(self, run: Run) -> Iterator[Piece]:
        if self._safe_end is None:
            return
        skip_to = self.first_id_from if self.database else None
        cuts = times.cut_offsets(self.frontier(run), self._safe_end, self._size, skip_to)
        for start, end in cuts:
            yield Piece(start=start, end=end)

    def count_new(self, run: Run) -> int:
        if self.database or not self._size or self._safe_end is None:
            return super().count_new(run)  # only the source knows which stretches are empty
        return len(range(self.frontier(run), self._safe_end, self._size))

    def complete_piece(self, run: Run, piece: Piece) -> Piece | None:
        if not self.reuses_ids or not isinstance(piece.end, int):
            return piece
        # Before the checks run, so that an id that is used again in between cannot hide.
        row = self.last_row(piece.end)
        return replace(piece, last_row=str(row)) if row else piece

    def current_piece(self, run: Run, record: IncrementRecord) -> Piece | None:
        return self.complete_piece(run, record.piece)

    def reading(self, run: Run, record: IncrementRecord) -> Reading:
        return _OffsetReading(self, record)

    # Questions to the source.

    def first_id_from(self, start: int) -> int | None:
        """The lowest id in the table from `start` on, if there is one."""
        assert self.database and self.column is not None
        query = select(func.min(self.column)).where(self.column >= literal(start, BigInteger))
        with horizon.consult(self.database) as probe:
            first = probe.value(query)
        return None if first is None else math.floor(first)

    def last_row(self, end: int) -> LastRow | None:
        """The digests of the last row before `end`, in a table that `reuses_ids`."""
        row = self.raw_last_row(end)
        return None if row is None else LastRow.of(*row)

    def raw_last_row(self, end: int) -> RawRow | None:
        assert self.database
        with horizon.consult(self.database) as probe:
            return rowids.RowsById(probe, self.column).last_below(end)

    def is_standby(self) -> bool:
        if self.database is None:
            return False
        with horizon.consult(self.database) as probe:
            return probe.is_standby()
