"""Counting finished windows again, and keeping their lowest counts. See docs/checks.md."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection

from etlmanage.db.types import now
from etlmanage.ledger import ids, sources
from etlmanage.ledger.rows import read_bound
from etlmanage.model.records import Piece, bound_text
from etlmanage.sources.base import Run
from etlmanage.sources.windows import counts
from etlmanage.sources.windows.counts import Counted, RecountState

if TYPE_CHECKING:
    from etlmanage.sources.windows.base import Windows

WINDOWS, ROWS = 32, 20_000
"""A run recounts this much of the newest, and as much again in turn; and one window at least."""
LARGE, REST = 100_000, timedelta(days=1)
"""A window of more rows is recounted at most once in that time."""
PAGE = 1000
"""How many windows a recount of a whole range holds at a time."""


class Recount:
    """Each window that it gives has its new count in `source_rows_now`.

    The ledger is read first, so a row that it has as moved has left before it is counted.
    Every method raises DatabaseError if the source cannot be counted.
    """

    def __init__(self, run: Run, source: Windows) -> None:
        self._ledger, self._source = run.ledger, source

    def in_turn(self) -> list[Counted]:
        """Recount the newest windows, and the next of the older ones."""
        windows, progress = self._ledger.read(self._choose)
        return self._recount(windows, progress) if progress else []

    def of_range(self, since: Any = None, until: Any = None) -> Iterator[list[Counted]]:
        """Recount every window that overlaps the range, a page at a time."""
        record = self._source.record
        start = None if since is None else self._ledger.read(counts.start_around, record, since)
        while page := self._ledger.read(counts.windows, record, start, until, limit=PAGE):
            yield self._recount(page, {})
            start = page[-1].end
        if since is None and until is None:
            whole: Any = {"recounted_at": now(), "recount_percent": 100}
            self._ledger.write_if_alive(sources.change, record.id, **whole)

    def matches_from(self, since: Any) -> bool:
        """Whether the windows that reach past that point have as many rows as they had."""
        record = self._source.record
        start = self._ledger.read(counts.start_around, record, since)
        windows = self._ledger.read(counts.windows, record, start)
        return self._source.count(windows) == [window.expected_rows for window in windows]

    def _choose(self, connection: Connection) -> tuple[list[Counted], dict[str, Any]]:
        """The windows whose turn it is, and what the source's row is to say afterwards."""
        record = sources.get(connection, self._source.record.id)
        state = RecountState.parse(record.recount)
        newest = counts.windows(connection, record, newest=True, limit=WINDOWS)
        if not newest:
            return [], {}
        due, last = self._portion(connection, newest)
        until, turn = last.start, read_bound(state.turn)
        next_turn = None
        if older := counts.windows(connection, record, turn, until, limit=WINDOWS):
            older, last = self._portion(connection, older)
            due, next_turn = [*older, *due], last.end
        if next_turn is None or next_turn >= until:
            progress = {"recounted_at": now(), "recount_percent": 100}
            return due, {**progress, "recount": str(state._replace(turn=None))}
        first: Any = record.start
        share = (next_turn - first) / (until - first) if next_turn > first else 0
        state = state._replace(turn=bound_text(next_turn))
        return due, {"recount_percent": min(int(100 * share), 99), "recount": str(state)}

    def _portion(
        self, connection: Connection, windows: list[Counted]
    ) -> tuple[list[Counted], Counted]:
        """The first of these that are due and fit into a run, and the last that was looked at."""
        due: list[Counted] = []
        rows, last = 0, windows[0]
        for window in windows:
            size = window.latest_rows or 0
            is_resting = (
                size > LARGE
                and window.counted_at is not None
                and ids.clock(connection) - window.counted_at < REST
            )
            was_just_loaded = window.instance_id == self._ledger.id
            if not is_resting:
                if rows and rows + size > ROWS:
                    break
                rows += size
                if not was_just_loaded:
                    due.append(window)
            last = window
        return due, last

    def _recount(self, windows: list[Counted], progress: dict[str, Any]) -> list[Counted]:
        source = self._source
        assert source.tracked
        found, is_empty = source.count(windows), False
        if not any(found) and any(window.expected_rows != 0 for window in windows):
            # A table that is emptied and filled again has lost nothing.
            is_empty = source.tracked.is_empty()
            found = found if is_empty else source.count(windows)
        counted = []
        for window, rows in zip(windows, found, strict=True):
            new = replace(window, source_rows_now=rows)
            counted.append(new if is_empty else _with_lowest(new, rows))
        if not is_empty and any(map(_has_lost_rows, counted)) and self._knows_all_moves(counted):
            counted = [
                replace(window, lowest_with_moved=window.now_with_moved)
                if _has_lost_rows(window)
                else window
                for window in counted
            ]
        changed = [
            new
            for old, new in zip(windows, counted, strict=True)
            if new != old or (new.source_rows_now or 0) > LARGE
        ]

        def note_counts(connection: Connection) -> None:
            if progress:
                sources.change(connection, source.record.id, **progress)
            counts.note_recounted(connection, changed)

        self._ledger.write_if_alive(note_counts)
        return counted

    def _knows_all_moves(self, counted: list[Counted]) -> bool:
        """Whether no row waits to be loaded, as far as a look shows. One might have moved."""
        if any(window.has_grown for window in counted):
            return False
        record = self._ledger.read(sources.get, self._source.record.id)
        return self._source.holds_newest_row(Piece(start=record.start, end=record.frontier))


def _has_lost_rows(window: Counted) -> bool:
    return window.knows_keys and window.now_with_moved < window.least_with_moved


def _with_lowest(window: Counted, rows: int) -> Counted:
    if window.source_rows is None:  # this is its first count
        kept, with_moved = max(window.rows_kept, window.moved), window.now_with_moved
        return replace(window, source_rows=rows, rows_kept=kept, lowest_with_moved=with_moved)
    return replace(window, lowest_rows=rows) if rows < window.lowest else window
