"""One page of a source's ledger, ready to draw."""

from __future__ import annotations

from collections import Counter
from dataclasses import field
from datetime import datetime, timedelta, timezone

from sqlalchemy import Connection

from etlmanage.dashboard import calendar, queries
from etlmanage.dashboard.calendar import Cell, Scale
from etlmanage.dashboard.states import WORST_FIRST, States
from etlmanage.ledger.rows import Values
from etlmanage.model.frozen import frozen
from etlmanage.model.records import SourceKind, SourceRecord
from etlmanage.model.times import parse_zone

MAX_WINDOWS = 2100
"""Enough for a full calendar at each scale, unless windows are shorter than a minute."""

MAX_TILES = 240
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_TICK = timedelta.resolution


@frozen
class LedgerPage:
    """Either `lines` on a `scale`, or `tiles`. `older` is the `before` of the page behind it."""

    shown: list[Values]
    older: int | None
    tiles: list[Cell] = field(default_factory=list)
    lines: list[tuple[str, list[Cell]]] = field(default_factory=list)
    scale: Scale | None = None
    zone: str | None = None
    """The source's."""
    grid_zone: str | None = None
    """That of the calendar's labels."""

    @property
    def tally(self) -> list[tuple[str, int]]:
        counts = Counter(one["state"] for one in self.shown)
        return [(state, counts[state]) for state in reversed(WORST_FIRST) if counts[state]]


def ledger(
    connection: Connection, states: States, source: SourceRecord, before: int | None
) -> LedgerPage:
    """`before` is a time in microseconds since 1970, an offset, or else an epoch."""
    if source.kind is SourceKind.TIME:
        return _by_time(connection, states, source, _time(before))
    if source.kind is SourceKind.OFFSET:
        return _by_offset(connection, states, source, before)
    found, older = queries.latest_increments(connection, source, MAX_TILES, before)
    shown = sorted(states.increments(found), key=lambda one: one["id"])
    return LedgerPage(shown=shown, older=older, tiles=calendar.tiles(shown))


def _by_offset(
    connection: Connection, states: States, source: SourceRecord, before: int | None
) -> LedgerPage:
    found = queries.windows(connection, source, MAX_TILES + 1, before=before)
    shown = calendar.with_gaps(states.increments(found), "offset")
    older = None
    if len(found) > MAX_TILES:  # the extra one was read to see a gap behind the page
        shown = [one for one in shown if one["id"] != found[-1]["id"]]
        older = found[-2]["offset_start"]
    return LedgerPage(shown=shown, older=older, tiles=calendar.tiles(shown))


def _by_time(
    connection: Connection, states: States, source: SourceRecord, before: datetime | None
) -> LedgerPage:
    recent = queries.windows(connection, source, 50, before=before)
    if not recent:
        return LedgerPage(shown=[], older=None, zone=source.timezone)
    scale = calendar.scale_for(recent, is_cut=source.size is not None)
    last = before or max(one["time_end"] for one in recent)
    zone = scale.zone(parse_zone(source.timezone), last)
    start, end = scale.page(last, zone)
    end = min(end, before or end)
    found = queries.windows(connection, source, MAX_WINDOWS, since=start, before=end)
    if len(found) == MAX_WINDOWS:
        start = found[-1]["time_start"]
    behind = queries.windows(connection, source, 2, before=start)
    if before:  # a gap may reach past the page
        found += queries.next_window(connection, source.id, end)
    around = calendar.with_gaps(states.increments(behind + found), "time")
    shown = [one for one in around if one["time_end"] > start and one["time_start"] < end]
    return LedgerPage(
        shown=shown,
        older=(start - _EPOCH) // _TICK if behind else None,
        lines=calendar.calendar(shown, scale, zone, start, end),
        scale=scale,
        zone=source.timezone,
        grid_zone=str(zone),
    )


def _time(microseconds: int | None) -> datetime | None:
    """Kept well inside the years that a datetime can hold, whatever the address said."""
    if microseconds is None:
        return None
    return _EPOCH + _TICK * max(min(microseconds, 25 * 10**16), -62 * 10**15)
