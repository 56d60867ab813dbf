"""Counting finished windows again, and keeping their lowest counts.

See docs/reference/findings.md.
"""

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
from etlmanage.sources.windows.counts import CountedWindow, RecountState

if TYPE_CHECKING:
    from etlmanage.sources.windows.base import Windows

WINDOWS_PER_PORTION = 32
"""A run recounts at most this many of the newest windows, and as many older ones in turn."""
ROWS_PER_PORTION = 20_000
"""Each of these two portions has at most this many rows, but one window at least."""
LARGE_WINDOW_ROWS = 100_000
"""A window of more rows is recounted at most once in `LARGE_INTERVAL`."""
LARGE_INTERVAL = timedelta(days=1)
PAGE = 1000
"""How many windows a recount of a whole range holds at a time."""


class Recount:
    """Counts a source's finished windows again. Each comes back with `source_rows_now` set.

    The ledger is read first, so a row that it has as moved has left before it is counted.
    Every method raises DatabaseError if the source cannot be counted.
    """

    def __init__(self, run: Run, source: Windows) -> None:
        self._ledger = run.ledger
        self._source = source

    def in_turn(self) -> list[CountedWindow]:
        """Recount the newest windows, and the next of the older ones."""
        windows, progress = self._ledger.read(self._choose)
        return self._recount(windows, progress) if progress else []

    def of_range(self, since: Any = None, until: Any = None) -> Iterator[list[CountedWindow]]:
        """Recount every window that overlaps the range, a page at a time."""
        record = self._source.record
        start = None if since is None else self._ledger.read(counts.start_around, record, since)
        while page := self._ledger.read(counts.done_windows, record, start, until, limit=PAGE):
            yield self._recount(page, progress={})
            start = page[-1].end
        if since is None and until is None:
            self._ledger.write_if_alive(sources.change, record.id, **_round_finished())

    def matches_from(self, since: Any) -> bool:
        """Whether the windows that reach past that point have as many rows as they had."""
        record = self._source.record
        start = self._ledger.read(counts.start_around, record, since)
        windows = self._ledger.read(counts.done_windows, record, start)
        return self._source.count(windows) == [window.expected_rows for window in windows]

    def _choose(self, connection: Connection) -> tuple[list[CountedWindow], dict[str, Any]]:
        """The windows whose turn it is, and what the source's row is to say afterwards."""
        record = sources.get(connection, self._source.record.id)
        state = RecountState.parse(record.recount)
        newest = counts.done_windows(connection, record, newest=True, limit=WINDOWS_PER_PORTION)
        if not newest:
            return [], {}
        due, oldest_of_newest = self._portion(connection, newest)

        older_end = oldest_of_newest.start
        older = counts.done_windows(
            connection, record, read_bound(state.turn), older_end, limit=WINDOWS_PER_PORTION
        )
        next_turn = None
        if older:
            older_due, last_of_older = self._portion(connection, older)
            due = older_due + due
            next_turn = last_of_older.end

        if next_turn is None or next_turn >= older_end:
            return due, {**_round_finished(), "recount": str(replace(state, turn=None))}
        return due, {
            "recount_percent": _percent_done(next_turn, start=record.start, end=older_end),
            "recount": str(replace(state, turn=bound_text(next_turn))),
        }

    def _portion(
        self, connection: Connection, windows: list[CountedWindow]
    ) -> tuple[list[CountedWindow], CountedWindow]:
        """Take windows from the front of the list, as far as they fit into one run.

        Returns those of them that need counting, and the last one that was taken.
        """
        due: list[CountedWindow] = []
        total_rows = 0
        last_taken = windows[0]
        for window in windows:
            if not _is_large_and_just_counted(connection, window):
                rows = window.latest_rows or 0
                if total_rows and total_rows + rows > ROWS_PER_PORTION:
                    break
                total_rows += rows
                was_just_loaded = window.instance_id == self._ledger.id
                if not was_just_loaded:
                    due.append(window)
            last_taken = window
        return due, last_taken

    def _recount(
        self, windows: list[CountedWindow], progress: dict[str, Any]
    ) -> list[CountedWindow]:
        """Count the windows, and store their counts along with `progress` for the source's row."""
        counted, is_table_empty = self._count(windows)
        # A table that is emptied and filled again has lost nothing.
        if not is_table_empty:
            counted = self._with_lowest_counts(counted)
        # A large window is stored even if it is unchanged, for the time of its count.
        to_store = [
            new
            for old, new in zip(windows, counted, strict=True)
            if new != old or (new.source_rows_now or 0) > LARGE_WINDOW_ROWS
        ]

        def note_counts(connection: Connection) -> None:
            if progress:
                sources.change(connection, self._source.record.id, **progress)
            counts.note_recounted(connection, to_store)

        self._ledger.write_if_alive(note_counts)
        return counted

    def _count(self, windows: list[CountedWindow]) -> tuple[list[CountedWindow], bool]:
        """The windows with their new counts, and whether the whole table turned out to be empty."""
        source = self._source
        assert source.tracked
        row_counts = source.count(windows)
        is_table_empty = False
        if not any(row_counts) and any(window.expected_rows != 0 for window in windows):
            is_table_empty = source.tracked.is_empty()
            if not is_table_empty:  # it may have been filled again since that count
                row_counts = source.count(windows)
        counted = [
            replace(window, source_rows_now=rows)
            for window, rows in zip(windows, row_counts, strict=True)
        ]
        return counted, is_table_empty

    def _with_lowest_counts(self, counted: list[CountedWindow]) -> list[CountedWindow]:
        """Lower each window's lowest counts to its new one, where that is lower."""
        counted = [_with_lowest_rows(window) for window in counted]
        if any(map(_has_lost_rows, counted)) and self._knows_all_moves(counted):
            return [_with_lowest_with_moved(window) for window in counted]
        return counted

    def _knows_all_moves(self, counted: list[CountedWindow]) -> bool:
        """Whether no row seems to wait to be loaded. Such a row might be one that has moved."""
        if any(window.has_grown for window in counted):
            return False
        record = self._ledger.read(sources.get, self._source.record.id)
        return self._source.holds_newest_row(Piece(start=record.start, end=record.frontier))


def _round_finished() -> dict[str, Any]:
    """What the source's row says once every window has had its turn."""
    return {"recounted_at": now(), "recount_percent": 100}


def _percent_done(point: Any, *, start: Any, end: Any) -> int:
    """How far an unfinished round from `start` to `end` has got."""
    if point <= start:
        return 0
    share = (point - start) / (end - start)
    return min(int(100 * share), 99)


def _is_large_and_just_counted(connection: Connection, window: CountedWindow) -> bool:
    if (window.latest_rows or 0) <= LARGE_WINDOW_ROWS or window.counted_at is None:
        return False
    return ids.clock(connection) - window.counted_at < LARGE_INTERVAL


def _has_lost_rows(window: CountedWindow) -> bool:
    """Whether rows have left the window that are not known to have moved."""
    return window.knows_keys and window.now_with_moved < window.least_with_moved


def _with_lowest_rows(window: CountedWindow) -> CountedWindow:
    rows = window.source_rows_now or 0
    if window.source_rows is None:  # this is its first count
        return replace(
            window,
            source_rows=rows,
            rows_kept=max(window.rows_kept, window.moved),
            lowest_with_moved=window.now_with_moved,
        )
    return replace(window, lowest_rows=rows) if rows < window.lowest else window


def _with_lowest_with_moved(window: CountedWindow) -> CountedWindow:
    if not _has_lost_rows(window):
        return window
    return replace(window, lowest_with_moved=window.now_with_moved)
