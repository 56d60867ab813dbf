"""One page of a source's ledger, ready to draw."""

from __future__ import annotations

from collections import Counter
from dataclasses import field
from datetime import datetime, timedelta, timezone

from sqlalchemy import Connection

from etlmanage.dashboard import queries
from etlmanage.dashboard.drawing import calendar
from etlmanage.dashboard.drawing.calendar import Cell, Line, Scale
from etlmanage.dashboard.states import WORST_FIRST, States
from etlmanage.ledger.rows import Values
from etlmanage.model.frozen import frozen
from etlmanage.model.records import SourceKind, SourceRecord
from etlmanage.model.times import parse_zone

MAX_WINDOWS = 2100
"""Enough for a full calendar at each scale, unless windows are shorter than a minute."""

MAX_TILES = 240
_SAMPLE_SIZE = 50
"""The latest windows from whose lengths the calendar's scale is chosen."""
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_MICROSECOND = timedelta.resolution


@frozen
class LedgerPage:
    """Either a calendar, as `lines` on a `scale`, or a row of `tiles`."""

    shown: list[Values]
    """The increments on this page, and stand-ins for what none covers."""
    older: int | None
    """The `before` of the page behind this one, if there is one."""
    tiles: list[Cell] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    scale: Scale | None = None
    zone: str | None = None
    """The source's zone."""
    grid_zone: str | None = None
    """The zone of the calendar's labels."""
    due: Values | None = None
    """The time that has passed since the last window, of which the calendar may show a part."""

    @property
    def tally(self) -> list[tuple[str, int]]:
        counts = Counter(row["state"] for row in self.shown)
        return [(state, counts[state]) for state in reversed(WORST_FIRST) if counts[state]]

    @property
    def finding_kinds(self) -> list[str]:
        return sorted({kind for row in self.shown for kind in row.get("findings", [])})


def ledger_page(
    connection: Connection,
    states: States,
    source: SourceRecord,
    before: int | None,
    *,
    due_until: datetime | None,
) -> LedgerPage:
    """Read the page that ends at `before`, or the latest.

    `before` is a time in microseconds since 1970, an offset, or for other sources an epoch.
    `due_until` is the present, or None if no more windows are expected.
    """
    if source.kind is SourceKind.TIME:
        return _by_time(connection, states, source, _as_time(before), due_until)
    if source.kind is SourceKind.OFFSET:
        return _by_offset(connection, states, source, before)
    latest, older = queries.latest_increments(connection, source, MAX_TILES, before)
    shown = sorted(_judged(connection, states, source, latest), key=lambda row: row["id"])
    return LedgerPage(shown=shown, older=older, tiles=calendar.tiles(shown))


def _judged(
    connection: Connection, states: States, source: SourceRecord, rows: list[Values]
) -> list[Values]:
    """Give increments their state and the kinds of their open `findings`."""
    kinds = queries.finding_kinds(connection, source.job_id, by="increment_id")
    increments = states.increments(rows)
    for increment in increments:
        increment["findings"] = kinds.get(increment["id"], [])
        if increment["findings"]:
            increment["state"] = min(increment["state"], "finding", key=WORST_FIRST.index)
    return increments


def _by_offset(
    connection: Connection, states: States, source: SourceRecord, before: int | None
) -> LedgerPage:
    windows = queries.windows(connection, source, MAX_TILES + 1, before=before)
    shown = calendar.with_gaps(_judged(connection, states, source, windows), "offset")
    older = None
    if len(windows) > MAX_TILES:  # the extra window was read to see a gap behind the page
        shown = [row for row in shown if row["id"] != windows[-1]["id"]]
        older = windows[-2]["offset_start"]
    return LedgerPage(shown=shown, older=older, tiles=calendar.tiles(shown))


def _by_time(
    connection: Connection,
    states: States,
    source: SourceRecord,
    before: datetime | None,
    due_until: datetime | None,
) -> LedgerPage:
    recent = queries.windows(connection, source, _SAMPLE_SIZE, before=before)
    if not recent:
        return LedgerPage(shown=[], older=None, zone=source.timezone)
    scale = calendar.scale_for(recent, is_cut=source.size is not None)
    last = before or max(row["time_end"] for row in recent)
    due = calendar.due(source, scale, due_until) if due_until and not before else None
    if due:  # it gets half of the page at most, so that the last windows stay in view
        last = min(due["time_end"], scale.after(last, scale.lines // 2))
    zone = scale.zone(parse_zone(source.timezone), last)
    start, end = scale.page(last, zone)
    if before:
        end = min(end, before)
    windows = queries.windows(connection, source, MAX_WINDOWS, since=start, before=end)
    if len(windows) == MAX_WINDOWS:  # the page begins where they were cut off
        start = windows[-1]["time_start"]
    behind = queries.windows(connection, source, 2, before=start)
    if before:  # a gap may reach past the page
        windows += queries.next_window(connection, source.id, end)
    with_neighbours = calendar.with_gaps(
        _judged(connection, states, source, behind + windows), "time"
    )
    if due:
        with_neighbours.append(due)
    shown = [row for row in with_neighbours if row["time_end"] > start and row["time_start"] < end]
    return LedgerPage(
        shown=shown,
        older=(start - _EPOCH) // _MICROSECOND if behind else None,
        lines=calendar.calendar(shown, scale, zone, start, end),
        scale=scale,
        zone=source.timezone,
        grid_zone=str(zone),
        due=due,
    )


def _as_time(microseconds: int | None) -> datetime | None:
    """The time so long after 1970, kept well inside the years that a datetime can hold."""
    if microseconds is None:
        return None
    earliest = -62 * 10**15
    latest = 25 * 10**16
    return _EPOCH + _MICROSECOND * max(earliest, min(microseconds, latest))
