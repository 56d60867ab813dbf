"""Laying a source's increments out as cells: by the calendar for time, else in a row. No I/O."""

from __future__ import annotations

import cmath
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone, tzinfo
from itertools import accumulate
from statistics import median_high
from typing import Any

from dateutil.relativedelta import relativedelta

from etlmanage.dashboard.states import WORST_FIRST
from etlmanage.dashboard.wording import piece
from etlmanage.ledger.rows import Values
from etlmanage.model import times
from etlmanage.model.frozen import frozen
from etlmanage.model.records import SourceRecord

SHADES = 4
"""A cell with rows has a shade from 1 to this. One without has 0."""

_START_OF_LINE: dict[str, dict[str, Any]] = {
    "day": {"day": 1, "hour": 0, "minute": 0, "second": 0, "microsecond": 0},
    "hour": {"hour": 0, "minute": 0, "second": 0, "microsecond": 0},
    "minute": {"minute": 0, "second": 0, "microsecond": 0},
}
"""By the unit of a line's cells, what to replace in a time to get to the line's start."""


@dataclass
class Cell:
    """A stretch of time, or one increment. It takes the look of the worst that it holds."""

    label: str
    held: list[Values] = field(default_factory=list)
    """The increments in it, and stand-ins without an id for what none covers."""
    rows: float = 0
    shade: int = SHADES - 1

    @property
    def worst(self) -> Values | None:
        return _worst(self.held)

    @property
    def opens(self) -> Values | None:
        """The increment to which a click leads."""
        return _worst(row for row in self.held if row["id"])


def _worst(rows: Iterable[Values]) -> Values | None:
    return min(rows, key=lambda row: WORST_FIRST.index(row["state"]), default=None)


Line = tuple[str, list[Cell]]
"""A line of a calendar: its label and its cells."""


@frozen
class Scale:
    """A calendar whose lines are one `line` long, such as a month, and hold one cell a `unit`."""

    unit: str
    line: str
    lines: int
    """How many lines a page has."""
    columns: range
    """The numbers above the cells."""
    line_format: str
    cell_format: str

    @property
    def cell_length(self) -> timedelta:
        return timedelta(**{f"{self.unit}s": 1})

    def zone(self, source_zone: tzinfo, at: datetime) -> tzinfo:
        """The zone in which the page at that time is laid out.

        A clock change would tear a line of minutes apart, so their page keeps one offset.
        """
        if self.unit != "minute" or isinstance(source_zone, timezone):
            return source_zone
        offset = at.astimezone(source_zone).utcoffset() or timedelta(0)
        return timezone(offset, f"{source_zone} ({timezone(offset)})")

    def line_start(self, wall: datetime) -> datetime:
        """The start of the line that holds the instant just before `wall`."""
        return (wall - timedelta.resolution).replace(**_START_OF_LINE[self.unit])

    def after(self, wall: datetime, lines: int) -> datetime:
        """The time that many lines later."""
        length: dict[str, Any] = {f"{self.line}s": lines}
        return wall + relativedelta(**length)

    def page(self, end: datetime, zone: tzinfo) -> tuple[datetime, datetime]:
        """The bounds, in UTC, of the page whose last line holds `end`."""
        last = self.line_start(end.astimezone(zone))
        return _utc(self.after(last, 1 - self.lines)), _utc(self.after(last, 1))


DAYS = Scale(
    unit="day",
    line="month",
    lines=12,
    columns=range(1, 32),
    line_format="%b %Y",
    cell_format="%a %Y-%m-%d",
)
HOURS = Scale(
    unit="hour",
    line="day",
    lines=14,
    columns=range(24),
    line_format="%a %d %b",
    cell_format="%Y-%m-%d %H:%M",
)
MINUTES = Scale(
    unit="minute",
    line="hour",
    lines=12,
    columns=range(60),
    line_format="%d %b %H:%M",
    cell_format="%Y-%m-%d %H:%M",
)


def scale_for(windows: Sequence[Values], *, is_cut: bool) -> Scale:
    """The scale at which a usual one of these windows is about a cell long.

    Where windows are cut to a size, each run also ends on a sliver. So there the usual one is
    that in which most time passes. Elsewhere a single long window is only a catch-up.
    """
    lengths = sorted(
        (window["time_end"] - window["time_start"]).total_seconds() for window in windows
    )
    if is_cut:
        time_passed = list(accumulate(lengths))
        usual = lengths[bisect_left(time_passed, time_passed[-1] / 2)]
    else:
        usual = median_high(lengths)
    if usual >= 11 * 3600:
        return DAYS
    return HOURS if usual >= 600 else MINUTES


def with_gaps(windows: Iterable[Values], kind: str) -> list[Values]:
    """Sort windows, and put a stand-in that is `missing` between two that do not touch.

    `kind` is "time" or "offset". Empty windows are left out.
    """
    start = f"{kind}_start"
    end = f"{kind}_end"
    in_order: list[Values] = []
    for window in sorted(windows, key=lambda window: (window[start], window[end])):
        if in_order and in_order[-1][end] < window[start]:
            gap = {start: in_order[-1][end], end: window[start]}
            in_order.append({"id": None, "state": "missing", "zone": window["zone"], **gap})
        if window[start] < window[end]:
            in_order.append(window)
    return in_order


def due(source: SourceRecord, scale: Scale, now: datetime) -> Values | None:
    """A stand-in for the time that has passed since a source's last window, if there is any.

    Only whole windows count or, without a size, whole cells.
    """
    start = source.frontier
    if not isinstance(start, datetime):
        return None
    until = min(now, source.end) if isinstance(source.end, datetime) else now
    if source.size is None:
        end = until - (until - start) % scale.cell_length
    else:
        shortly_before = max(start, until - 3 * times.parse_duration(source.size, "size"))
        size = times.parse_size(source.size)
        zone = times.parse_zone(source.timezone)
        whole_windows = times.cut_time(shortly_before, until, size, zone, whole=True)
        end = max((end for _, end in whole_windows), default=start)
    if end <= start:
        return None
    bounds = {"time_start": start, "time_end": end}
    return {"id": None, "state": "due", "zone": source.timezone, **bounds}


def calendar(
    windows: Sequence[Values], scale: Scale, zone: tzinfo, start: datetime, end: datetime
) -> list[Line]:
    """Lay windows out in lines from `start` to `end`. Empty lines at either end are left out."""
    lines, edges = _empty_lines(scale, zone, start, end)
    cells = [cell for _, line_cells in lines for cell in line_cells]
    shift = _usual_shift(windows, edges)
    for window in windows:
        _spread(window, [cells[place] for place in _places(window, edges, shift)], edges)
    _shade(cells)
    used = [
        place
        for place, (_, line_cells) in enumerate(lines)
        if any(cell.held for cell in line_cells)
    ]
    return lines[used[0] : used[-1] + 1] if used else []


def _empty_lines(
    scale: Scale, zone: tzinfo, start: datetime, end: datetime
) -> tuple[list[Line], list[datetime]]:
    """The lines, and the edges of their cells in UTC: each one's start, and the last one's end."""
    lines: list[Line] = []
    edges: list[datetime] = []
    line_start = scale.line_start((start + timedelta.resolution).astimezone(zone))
    while _utc(line_start) < end:
        line_end = scale.after(line_start, 1)
        cells = []
        for column in range(len(scale.columns)):
            cell_start = line_start + column * scale.cell_length
            if cell_start < line_end:  # a month may be short
                cells.append(Cell(label=f"{cell_start:{scale.cell_format}}"))
                edges.append(_utc(cell_start))
        lines.append((f"{line_start:{scale.line_format}}", cells))
        line_start = line_end
    edges.append(_utc(line_start))
    return lines, edges


def _position(when: datetime, edges: list[datetime]) -> float:
    """How many cells lie before that time, such as 3.5. Times off the page are at its ends."""
    if when <= edges[0]:
        return 0
    if when >= edges[-1]:
        return len(edges) - 1
    place = bisect_right(edges, when) - 1
    return place + (when - edges[place]) / (edges[place + 1] - edges[place])


def _usual_shift(windows: Sequence[Values], edges: list[datetime]) -> float:
    """How far from a cell's edge the windows that cross one usually end, from -0.5 to 0.5 cells.

    It is 0.125 for a daily job without `size=` that runs at 03:00. The mean is taken around a
    circle, where 23:59 and 00:01 lie close together.
    """
    total = 0j
    for window in windows:
        start = _position(window["time_start"], edges)
        end = _position(window["time_end"], edges)
        if end > math.floor(start) + 1:
            total += cmath.rect(1, end * math.tau)
    return cmath.phase(total) / math.tau


def _places(window: Values, edges: list[datetime], shift: float) -> list[int]:
    """The cells of a window: about as many as it is long, and at least the one at its middle.

    Its bounds are rounded after the `shift` is taken off. So a run that starts a little early or
    late neither shares a cell with its neighbour nor leaves one empty.
    """
    start = _position(window["time_start"], edges)
    end = _position(window["time_end"], edges)
    cell_count = len(edges) - 1
    first = max(round(start - shift), math.floor(start))
    after_last = min(round(end - shift), math.ceil(end))
    # A clock change may leave an hour out.
    places = [place for place in range(first, after_last) if edges[place] < edges[place + 1]]
    return places or [min(int((start + end) / 2), cell_count - 1)]


def _spread(window: Values, cells: list[Cell], edges: list[datetime]) -> None:
    """Add a window to its cells, which share the rows of its part on this page."""
    start = window["time_start"]
    end = window["time_end"]
    share_on_page = (min(end, edges[-1]) - max(start, edges[0])) / (end - start)
    for cell in cells:
        cell.held.append(window)
        cell.rows += (window.get("count_output") or 0) * share_on_page / len(cells)


def tiles(increments: Iterable[Values]) -> list[Cell]:
    """Make a cell of each increment."""
    cells = [
        Cell(label=piece(increment), held=[increment], rows=increment.get("count_output") or 0)
        for increment in increments
    ]
    _shade(cells)
    return cells


def _shade(cells: Sequence[Cell]) -> None:
    """Shade cells deeper for more rows. The palest is for none, unless no cell has any."""
    counts = sorted(cell.rows for cell in cells if cell.rows > 0)
    if not counts:
        return
    ninth_decile = counts[len(counts) * 9 // 10]  # not the most: one huge load would pale the rest
    for cell in cells:
        if cell.rows > 0:
            cell.shade = min(SHADES, 1 + int(SHADES * cell.rows / ninth_decile))
        else:
            cell.shade = 0


def _utc(wall: datetime) -> datetime:
    return wall.astimezone(timezone.utc)
