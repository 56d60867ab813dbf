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


class _Read(Reading):
    def __init__(self, inherited: str | None) -> None:
        self._inherited = inherited

    def first_position(self, progress: Progress) -> Any:
        return encoding.decode(self._inherited)


class Cursor(Source):
    kind = SourceKind.CURSOR

    def __init__(self, name: str, start: Any) -> None:
        super().__init__(name)
        self._start = encoding.encode(start, "start")
        self._read_id: int | None = None
        """The one increment that this run loads, once it has begun."""

    def unfinished(self, records: list[IncrementRecord]) -> list[IncrementRecord]:
        """Every retraction and one read. A restored target may have left several open."""
        reads = [one for one in records if one.is_loading][:1]
        mine = [one for one in reads if self._read_id in (None, one.id)]
        return [one for one in records if not one.is_loading] + mine

    def current(self, run: Run, record: IncrementRecord) -> Piece | None:
        first = run.ledger.read(self._open_reads, run)[:1]
        return record.piece if [one.id for one in first] == [record.id] else None

    def new_pieces(self, run: Run) -> Iterator[Piece]:
        def next_version(connection: Connection) -> int | None:
            # In this order: a read that begins in between has the version that this one would get.
            last = increments.newest_version(connection, self.record.id, _KEY)
            if self._open_reads(connection, run):
                return None
            return last.piece.key_version + 1 if last else 0

        if self._read_id is None and (version := run.ledger.read(next_version)) is not None:
            yield Piece(key_hash=_KEY, key_version=version)

    def same_input(self, run: Run, other: SourceRecord) -> list[int]:
        if other.name != self.name:
            return []
        has_token = increments.c.position.is_not(None)
        last = run.ledger.read(increments.newest_version, other.id, _KEY, has_token)
        goes_on = last and last.progress.position == self._start
        return [] if goes_on else run.ledger.read(increments.ids_of, other)

    def reading(self, run: Run, record: IncrementRecord) -> Reading:
        c = increments.c
        if record.action is Action.LOAD:
            self._read_id = record.id
        earlier = (c.key_version < record.piece.key_version, c.position.is_not(None))
        last = run.ledger.read(increments.newest_version, self.record.id, _KEY, *earlier)
        return _Read(last.progress.position if last else self._start)

    def _open_reads(self, connection: Connection, run: Run) -> list[IncrementRecord]:
        """Only the first of them may be worked on: two at once would start from one token."""
        mine = (increments.c.family_id == run.ledger.job.family_id, increments.OPEN)
        found = increments.where(connection, *mine)
        return [one for one in found if one.source_id == self.record.id and one.is_loading]
