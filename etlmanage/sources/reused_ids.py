"""Stopping a job whose loaded ids SQLite may have given to new rows.

An id is used again only after its row and all newer ones were deleted. So the windows are looked
at from the newest back, as far as the first that still has its first or last row.

A replay would take the deleted rows out of the target, which may hold their only copy. So one is
queued, where `check` shows it, and no run takes it until a person has asked for it or skipped it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sqlalchemy import ColumnElement, Connection

from etlmanage.db import Database
from etlmanage.errors import SourceError
from etlmanage.ledger import increments, replays, requests
from etlmanage.records import IncrementRecord, Order, Piece, SourceRecord
from etlmanage.servers.sqlite.rowids import Rows
from etlmanage.sources.base import Run
from etlmanage.sources.fingerprints import Fingerprint
from etlmanage.sources.horizon import consult

_REASON = "Its last row has changed, and SQLite may have given that id to a new row."


class ReusedIds:
    """Watches one source's table during a run."""

    def __init__(
        self, run: Run, database: Database, column: ColumnElement[Any], source: SourceRecord
    ) -> None:
        self._me, self._database, self._column = run.ledger, database, column
        self._source = source

    def with_fingerprint(self, piece: Piece) -> Piece:
        assert isinstance(piece.start, int) and isinstance(piece.end, int)
        with consult(self._database) as probe:
            found = Fingerprint.take(Rows(probe, self._column), piece.start, piece.end)
        found = found or Fingerprint.parse(piece.content_hash)
        return replace(piece, content_hash=str(replace(found, stop_request=0))) if found else piece

    def check(self, end: int) -> None:
        """Raise SourceError if a finished window before `end` may hold rows that it never read."""
        with consult(self._database) as probe:
            doubtful = list(self._doubtful(Rows(probe, self._column), end))
        if found := [one for one in doubtful if one.is_closed]:
            # As the rows are now, so that a skip accepts these and no later ones.
            seen = [replace(one, piece=self.with_fingerprint(one.piece)) for one in found]
            self._me.write_if_alive(self._hold_back, seen)
            raise self._stop(found[0])

    def check_replay(self, record: IncrementRecord) -> None:
        if self._me.read(_is_held_back, record):
            raise self._stop(record)

    def _doubtful(self, table: Rows, end: int) -> Iterator[IncrementRecord]:
        """Newest first."""
        while record := self._me.read(increments.window_before, self._source.id, end):
            then = Fingerprint.parse(record.piece.content_hash)
            if then is None:
                return
            last = table.last(record.end - then.gap, record.end)
            if last is None:  # had any id up to here been used again, this one would have been too
                return
            was_refused = then.stop_request and not self._me.read(_was_accepted, record)
            if then.matches(last) and not was_refused:
                return
            yield record
            if was_refused or then.matches(table.first(record.start, record.end)):
                return
            end = record.start

    def _hold_back(self, connection: Connection, records: list[IncrementRecord]) -> None:
        by = f"instance {self._me.id}"
        for one in replays.queue(connection, records, Order(reason=_REASON), by):
            seen = Fingerprint.parse(one.piece.content_hash)
            assert seen
            marked = replace(seen, stop_request=requests.last_about(connection, one)[0])
            increments.set_fingerprint(connection, one.id, str(marked))

    def _stop(self, record: IncrementRecord) -> SourceError:
        def held_back(connection: Connection) -> list[int]:
            waiting = increments.claimable(connection, self._me.job.family_id, self._source.id)
            return [one.id for one in waiting if _is_held_back(connection, one)]

        ids = self._me.read(held_back) or [record.id]
        these = " ".join([self._me.job.arguments, *(f"--increment {id}" for id in ids)])
        return SourceError(
            f"The last row of {record.label} of source {self._source.name!r} is not the one that "
            "was loaded. Either it was updated, or it was deleted and SQLite gave its id to a new "
            "row, which is not loaded. To have the source's rows in the target, in place of any "
            f"that it has deleted, run: etlmanage replay {these} --allow-shrink (the job needs "
            "tables= or cleanup=). If all the rows are new, replay with --keep-rows instead. If "
            "the row was only updated, or once you have loaded the new ones by hand, run: "
            f"etlmanage skip {these} --reason ... With AUTOINCREMENT on the table's key, no id is "
            "used twice."
        )


def _is_held_back(connection: Connection, record: IncrementRecord) -> bool:
    """Whether a run has stopped at it, and nobody has asked for anything about it since."""
    then = Fingerprint.parse(record.piece.content_hash)
    if not then or not then.stop_request:
        return False
    return requests.last_about(connection, record)[0] == then.stop_request


def _was_accepted(connection: Connection, record: IncrementRecord) -> bool:
    return requests.last_about(connection, record)[1] in ("skip", "cancel")
