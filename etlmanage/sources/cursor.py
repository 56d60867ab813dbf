"""A cursor: one increment for each run, which reads on from where the last one stopped."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from sqlalchemy import Connection

from etlmanage import values
from etlmanage.errors import UsageError
from etlmanage.increment.attempt import Increment
from etlmanage.increment.claims import Claim
from etlmanage.increment.run import Run
from etlmanage.records import Action, IncrementRecord, Piece, SourceKind
from etlmanage.sources.base import Source
from etlmanage.store import ledger

_KEY = values.digest("cursor")


class CursorRead(Increment):
    """One run's read from a sync token."""

    _inherited: Any = None

    @property
    def position(self) -> Any:
        """This increment's last checkpoint; before its first, the previous increment's last."""
        own = self._commits.progress.position
        return self._inherited if own is None else values.decode(own)

    def checkpoint(self, value: Any = None) -> None:
        """Commit the work so far with the token to read on from. Raises UsageError for None."""
        if value is None and self.position is not None:
            raise UsageError(
                "A cursor's checkpoint needs the token to read on from: after None, the next run "
                "would load everything again. Pass the last token that the API gave."
            )
        super().checkpoint(value)


class Cursor(Source[CursorRead]):
    kind = SourceKind.CURSOR

    def __init__(self, name: str, start: Any) -> None:
        super().__init__(name)
        self._start = values.encode(start, "start")
        self._read_id: int | None = None

    def unfinished(self, records: list[IncrementRecord]) -> list[IncrementRecord]:
        """Every retraction and one read. A restored target may have left several open."""
        reads = [one for one in records if one.is_loading][:1]
        mine = [one for one in reads if self._read_id in (None, one.id)]
        return [one for one in records if not one.is_loading] + mine

    def current(self, run: Run, record: IncrementRecord) -> Piece | None:
        first = run.instance.read(lambda db: self._open_reads(db, run))[:1]
        return record.piece if [one.id for one in first] == [record.id] else None

    def new_pieces(self, run: Run) -> Iterator[Piece]:
        def next_version(connection: Connection) -> int | None:
            # In this order: a read that begins in between has the version that this one would get.
            last = ledger.newest_version(connection, self.record.id, _KEY)
            if self._open_reads(connection, run):
                return None
            return last.piece.key_version + 1 if last else 0

        if self._read_id is None and (version := run.instance.read(next_version)) is not None:
            yield Piece(key_hash=_KEY, key_version=version)

    def increment(self, run: Run, claim: Claim) -> CursorRead:
        c = ledger.c
        if claim.record.action is Action.LOAD:
            self._read_id = claim.record.id
        earlier = (c.key_version < claim.record.piece.key_version, c.position.is_not(None))
        last = run.instance.read(
            lambda db: ledger.newest_version(db, self.record.id, _KEY, *earlier)
        )
        read = CursorRead(run, claim)
        read._inherited = values.decode(last.progress.position if last else self._start)
        return read

    def _open_reads(self, connection: Connection, run: Run) -> list[IncrementRecord]:
        """Only the first of them may be worked on: two at once would start from one token."""
        mine = (ledger.c.family_id == run.instance.job.family_id, ledger.OPEN)
        found = ledger.where(connection, *mine)
        return [one for one in found if one.source_id == self.record.id and one.is_loading]
