"""Finding the windows whose ids SQLite has given to new rows, and replaying them or stopping.

An id is used again only after its row and all newer ones were deleted. So the windows are looked
at from the newest back, as far as the first whose last row is still there.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sqlalchemy import ColumnElement, Connection, select

from etlmanage.db import Database
from etlmanage.db.probes.rowids import Rows
from etlmanage.errors import ReplayRefused, SourceError
from etlmanage.increment.run import Run
from etlmanage.records import (
    Action,
    Clearing,
    IncrementRecord,
    IncrementStatus,
    Piece,
    SourceRecord,
)
from etlmanage.sources.base import Due
from etlmanage.sources.fingerprints import Fingerprint, Likeness, row_digest
from etlmanage.sources.horizon import consult
from etlmanage.store import jobs, ledger, upstream
from etlmanage.store.rows import batches
from etlmanage.store.tables import request

REASON = "Its last row has changed, and SQLite may have given that id to a new row."
_CANNOT_CLEAR = "the job declares no tables= or cleanup= with which to clear it"


@dataclass(frozen=True, kw_only=True)
class Doubt:
    """A window that may hold rows which were never loaded."""

    record: IncrementRecord
    reason: str
    """Names the row as it is now, so that a skip accepts that row and no later one."""
    is_likely_update: bool
    obstacle: str | None = None
    """Why it is not replayed unasked."""


class ReusedIds:
    """Watches one source's table during a run."""

    def __init__(
        self, run: Run, database: Database, column: ColumnElement[Any], source: SourceRecord
    ) -> None:
        self._run, self._database, self._column, self._source = run, database, column, source

    def with_fingerprint(self, piece: Piece) -> Piece:
        assert isinstance(piece.start, int) and isinstance(piece.end, int)
        with consult(self._database) as probe:
            found = Fingerprint.take(Rows(probe, self._column), piece.start, piece.end)
        return replace(piece, content_hash=str(found)) if found else piece

    def due(self, frontier: int) -> list[Due]:
        """Also those that cannot be replayed: in the queue they stay until someone decides."""
        return [Due(record=one.record, reason=one.reason) for one in self._finished(frontier)]

    def has_doubt_before(self, piece: Piece) -> bool:
        return any(not one.is_likely_update for one in self._finished(piece.start))

    def check_replay(self, record: IncrementRecord) -> None:
        """Raise SourceError if this is a replay that `due` asked for, and it could do harm."""
        if _was_due(record):
            doubt = next(iter(self._doubts(record.end)), None)
            obstacle = doubt.obstacle if doubt else "its rows have changed again since"
            if obstacle:
                raise self._stop(record, obstacle)

    def _finished(self, end: Any) -> list[Doubt]:
        return [one for one in self._doubts(end) if one.record.status is IncrementStatus.DONE]

    def _doubts(self, end: int) -> list[Doubt]:
        """Among the windows before `end`, newest first."""
        with consult(self._database) as probe:
            table = Rows(probe, self._column)
            found, older_rows_stand = self._walk_back(table, end)
            judged = (
                replace(one, obstacle=self._obstacle(table, one.record, older_rows_stand))
                for one in found
            )
            return [one for one in judged if not (one.is_likely_update and one.obstacle)]

    def _walk_back(self, table: Rows, end: int) -> tuple[list[Doubt], bool]:
        """The doubts, and whether an older row shows that the table was not emptied."""
        found: list[Doubt] = []
        for record in self._windows_before(end):
            if not record.piece.content_hash:
                break
            then = Fingerprint.parse(record.piece.content_hash)
            id = record.end - then.gap
            last = table.last(id, record.end)
            if last is None:  # had any id up to here been used again, this one would have been too
                return found, True
            is_newcomer = last[0] > id
            same_id = table.last(id, id + 1) if is_newcomer else last
            likeness = then.likeness(*same_id) if same_id else Likeness.UNKNOWN
            if is_newcomer or likeness is not Likeness.SAME:
                reason = f"{REASON} It is now {row_digest(*last)}."
                if self._was_accepted(record, reason):
                    return found, True
                is_update = likeness is Likeness.LIKELY and not is_newcomer
                found.append(Doubt(record=record, reason=reason, is_likely_update=is_update))
            first = table.first(record.start, record.end)
            if likeness is not Likeness.UNKNOWN or (first and row_digest(*first) == then.first):
                return found, True
        return found, False

    def _obstacle(self, table: Rows, record: IncrementRecord, older_rows_stand: bool) -> str | None:
        read = self._run.instance.read
        then = Fingerprint.parse(record.piece.content_hash or "")
        if self._run.output.clearing is Clearing.NONE:
            return _CANNOT_CLEAR
        if not older_rows_stand or table.count(record.start, record.end) < then.rows:
            return "the target may hold older rows of it that the source no longer has"
        if read(lambda db: _was_refused(db, self._source)):
            return "such a replay has been refused"
        consumer = read(lambda db: _consumer_that_cannot_clear(db, record.id))
        return consumer and f"its consumer {consumer} cannot clear what it took"

    def _windows_before(self, end: int) -> Iterator[IncrementRecord]:
        while found := self._run.instance.read(partial(_window_before, self._source, end)):
            yield found
            end = found.start

    def _was_accepted(self, record: IncrementRecord, reason: str) -> bool:
        if record.reason != reason or record.status is not IncrementStatus.DONE:
            return False
        return self._run.instance.read(lambda db: _last_request(db, record)) in ("skip", "cancel")

    def _stop(self, record: IncrementRecord, obstacle: str) -> SourceError:
        me = self._run.instance
        waiting = me.read(lambda db: ledger.claimable(db, me.job.family_id, self._source.id))
        these = " ".join(
            [me.job.arguments, *(f"--increment {one.id}" for one in waiting if _was_due(one))]
        )
        reload = (
            "pass tables= or cleanup= to job_instance"
            if obstacle == _CANNOT_CLEAR
            else f"run: etlmanage replay {these} --allow-shrink"
        )
        return SourceError(
            f"The last row of {record.label} of source {self._source.name!r} is not the one that "
            "was loaded. Either it was updated, or it was deleted and SQLite gave its id to a new "
            f"row, which is not loaded. The window is not replayed unasked, because {obstacle}. "
            f"To replace its rows in the target with those of the source, {reload}. If all its "
            "rows are new, replay it with --keep-rows. If the row was only updated, or once you "
            f"have loaded the new ones by hand, run: etlmanage skip {these} --reason ... "
            "With AUTOINCREMENT on the table's key, no id is used twice."
        )


def _was_due(record: IncrementRecord) -> bool:
    return record.action is Action.REPLAY and (record.reason or "").startswith(REASON)


def _window_before(
    source: SourceRecord, end: int, connection: Connection
) -> IncrementRecord | None:
    c = ledger.c
    mine = (c.source_id == source.id, c.offset_start < end, c.offset_start < c.offset_end)
    start = select(c.offset_start).where(*mine).order_by(c.offset_start.desc()).limit(1)
    newest = c.offset_start == start.correlate(None).scalar_subquery()
    return next(iter(ledger.where(connection, *mine, newest)), None)


def _was_refused(connection: Connection, source: SourceRecord) -> bool:
    c = ledger.c
    refused = (c.reason.startswith(REASON), c.message.startswith(ReplayRefused.__name__))
    return bool(ledger.where(connection, c.source_id == source.id, *refused))


def _last_request(connection: Connection, record: IncrementRecord) -> str | None:
    c = request.c
    about = select(c.action).where(c.job_id == record.job_id, c.increment_id == record.id)
    action: str | None = connection.scalar(about.order_by(c.id.desc()).limit(1))
    return action


def _consumer_that_cannot_clear(connection: Connection, id: int) -> str | None:
    ids = [id]
    while ids := [
        one for batch in batches(ids) for one in upstream.consumers_of(connection, batch)
    ]:
        for job_id in {one.job_id for one in ledger.by_ids(connection, ids)}:
            if (job := jobs.get(connection, job_id)).clearing is Clearing.NONE:
                return job.label
    return None
