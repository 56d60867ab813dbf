"""A cursor: one increment for each run, which reads on from where the last one stopped."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from sqlalchemy import Connection

from etlmanage import values
from etlmanage.increment.attempt import Increment
from etlmanage.increment.claims import Claim
from etlmanage.increment.run import Run
from etlmanage.records import Action, IncrementRecord, IncrementStatus, Piece, SourceKind
from etlmanage.sources.base import Source
from etlmanage.store import ledger

_KEY = values.digest("cursor")
_FINISHED = (IncrementStatus.DONE, IncrementStatus.SKIPPED)


class CursorRead(Increment):
    """One run's read from a sync token."""

    _inherited: Any = None

    @property
    def position(self) -> Any:
        """This increment's last checkpoint; before its first, the previous increment's last."""
        own = self._commits.progress.position
        return self._inherited if own is None else values.decode(own)


class Cursor(Source[CursorRead]):
    kind = SourceKind.CURSOR

    def __init__(self, name: str, start: Any) -> None:
        super().__init__(name)
        self._start = values.encode(start, "start")
        self._was_read = False

    def unfinished(self, records: list[IncrementRecord]) -> list[IncrementRecord]:
        return [] if self._was_read and len(records) > 1 else records[:1]

    def new_pieces(self, run: Run) -> Iterator[Piece]:
        def next_version(connection: Connection) -> int | None:
            last = ledger.newest_version(connection, self.record.id, _KEY)
            if last is None:
                return 0
            # Two reads at once would start from one token.
            busy = ledger.claimable(connection, run.instance.job.family_id, self.record.id)
            return last.piece.key_version + 1 if last.status in _FINISHED and not busy else None

        if not self._was_read and (version := run.instance.read(next_version)) is not None:
            yield Piece(key_hash=_KEY, key_version=version)

    def increment(self, run: Run, claim: Claim) -> CursorRead:
        c = ledger.c
        self._was_read |= claim.record.action is Action.LOAD
        earlier = (c.key_version < claim.record.piece.key_version, c.position.is_not(None))
        last = run.instance.read(
            lambda db: ledger.newest_version(db, self.record.id, _KEY, *earlier)
        )
        read = CursorRead(run, claim)
        read._inherited = values.decode(last.progress.position if last else self._start)
        return read
