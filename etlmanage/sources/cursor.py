"""A cursor: one increment for each run, which reads on from where the last one stopped."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from sqlalchemy import Connection

from etlmanage.ledger import increments
from etlmanage.model import encoding
from etlmanage.model.records import (
    Action,
    IncrementRecord,
    Piece,
    Progress,
    SourceKind,
    SourceRecord,
)
from etlmanage.sources.base import Reading, Run, Source

_KEY = encoding.digest("cursor")
"""All increments of a cursor have this key. Each has the next `key_version`."""


class _CursorReading(Reading):
    def __init__(self, inherited_position: str | None) -> None:
        self._inherited_position = inherited_position

    def first_position(self, progress: Progress) -> Any:
        return encoding.decode(self._inherited_position)


class Cursor(Source):
    kind = SourceKind.CURSOR

    def __init__(self, name: str, start: Any) -> None:
        super().__init__(name)
        self._start = encoding.encode(start, "start")
        self._read_id: int | None = None
        """The one increment that this run loads, once it has begun."""

    def unfinished(self, records: list[IncrementRecord]) -> list[IncrementRecord]:
        """Take every retraction, but only one read. A restored target may leave several open."""
        chosen = [record for record in records if not record.is_loading]
        reads = [record for record in records if record.is_loading]
        if reads and self._read_id in (None, reads[0].id):
            chosen.append(reads[0])
        return chosen

    def current_piece(self, run: Run, record: IncrementRecord) -> Piece | None:
        # Only the first may be worked on: two at once would start from one position.
        reads = run.ledger.read(self._open_reads, run)
        is_first = bool(reads) and reads[0].id == record.id
        return record.piece if is_first else None

    def new_pieces(self, run: Run) -> Iterator[Piece]:
        if self._read_id is not None:
            return
        version = run.ledger.read(self._next_version, run)
        if version is not None:
            yield Piece(key_hash=_KEY, key_version=version)

    def same_input(self, run: Run, other: SourceRecord) -> list[int]:
        if other.name != self.name:
            return []
        has_position = increments.c.position.is_not(None)
        last = run.ledger.read(increments.newest_version, other.id, _KEY, has_position)
        if last and last.progress.position == self._start:
            return []  # this cursor goes on where the other stopped
        return run.ledger.read(increments.ids_of, other)

    def reading(self, run: Run, record: IncrementRecord) -> Reading:
        if record.action is Action.LOAD:
            self._read_id = record.id
        is_earlier = increments.c.key_version < record.piece.key_version
        has_position = increments.c.position.is_not(None)
        last = run.ledger.read(
            increments.newest_version, self.record.id, _KEY, is_earlier, has_position
        )
        return _CursorReading(last.progress.position if last else self._start)

    def _next_version(self, connection: Connection, run: Run) -> int | None:
        """The `key_version` for a new read. None while an earlier read is open."""
        # In this order: a read that begins in between has the version that this one would get.
        last = increments.newest_version(connection, self.record.id, _KEY)
        if self._open_reads(connection, run):
            return None
        return last.piece.key_version + 1 if last else 0

    def _open_reads(self, connection: Connection, run: Run) -> list[IncrementRecord]:
        """This cursor's unfinished increments, oldest first."""
        in_family = increments.c.family_id == run.ledger.job.family_id
        return [
            record
            for record in increments.where(connection, in_family, increments.OPEN)
            if record.source_id == self.record.id and record.is_loading
        ]
