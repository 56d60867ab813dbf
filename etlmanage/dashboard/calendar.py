"""Laying a source's increments out as cells: by the calendar for time, else in a row. No I/O."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone, tzinfo
from itertools import accumulate, pairwise
from statistics import median_high
from typing import Any

from dateutil.relativedelta import relativedelta

from etlmanage.dashboard.states import WORST_FIRST
from etlmanage.dashboard.wording import piece
from etlmanage.ledger.rows import Values

SHADES = 4


@dataclass
class Cell:
    """A stretch of time, or one increment. It takes the look of the worst that it holds."""

    label: str
    held: list[Values] = field(default_factory=list)
    rows: float = 0
    shade: int = SHADES - 1

    @property
    def worst(self) -> Values | None:
        return min(self.held, key=lambda one: WORST_FIRST.index(one["state"]), default=None)


@dataclass(frozen=True)
class Scale:
    """A calendar whose lines are one `line` long, such as a month, and hold one cell a `unit`."""

    unit: str
    line: str
    lines: int
    columns: range
    line_format: str
    cell_format: str

    def zone(self, own: tzinfo, at: datetime) -> tzinfo:
        """A clock change would tear a line of minutes apart, so their page keeps one offset."""
        if self.unit != "minute" or isinstance(own, timezone):
            return own
        offset = at.astimezone(own).utcoffset() or timedelta(0)
        return timezone(offset, f"{own} ({timezone(offset)})")

    def line_start(self, wall: datetime) -> datetime:
        """The start of the line that holds the instant just before `wall`."""
        first = {"day": 1, "hour": 0, "minute": 0, "second": 0, "microsecond": 0}
        reset: dict[str, Any] = dict(list(first.items())[list(first).index(self.unit) :])
        return (wall - timedelta.resolution).replace(**reset)

    def after(self, wall: datetime, lines: int) -> datetime:
        length: dict[str, Any] = {f"{self.line}s": lines}
        return wall + relativedelta(**length)

    def page(self, end: datetime, zone: tzinfo) -> tuple[datetime, datetime]:
        """The bounds, in UTC, of the page whose last line holds `end`."""
        last = self.line_start(end.astimezone(zone))
        return _utc(self.after(last, 1 - self.lines)), _utc(self.after(last, 1))


DAYS = Scale("day", "month", 12, range(1, 32), "%b %Y", "%a %Y-%m-%d")
HOURS = Scale("hour", "day", 14, range(24), "%a %d %b", "%Y-%m-%d %H:%M")
MINUTES = Scale("minute", "hour", 12, range(60), "%d %b %H:%M", "%Y-%m-%d %H:%M")


def scale_for(windows: Sequence[Values], *, is_cut: bool) -> Scale:
    """The scale at which a usual one of these windows is about a cell long.

    Where windows are cut to a size, each run also ends on a sliver. So there the usual one is
    that in which most time passes. Elsewhere a single long window is only a catch-up.
    """
    lengths = sorted((one["time_end"] - one["time_start"]).total_seconds() for one in windows)
    passed = list(accumulate(lengths))
    usual = lengths[bisect_left(passed, passed[-1] / 2)] if is_cut else median_high(lengths)
    return DAYS if usual >= 11 * 3600 else HOURS if usual >= 600 else MINUTES


def with_gaps(windows: Iterable[Values], unit: str) -> list[Values]:
    """The windows in order, and between two that do not touch, a stand-in that is `missing`."""
    start, end = f"{unit}_start", f"{unit}_end"
    found: list[Values] = []
    for one in sorted(windows, key=lambda one: (one[start], one[end])):
        if found and found[-1][end] < one[start]:
            gap = {start: found[-1][end], end: one[start]}
            found.append({"id": None, "state": "missing", "zone": one["zone"], **gap})
        if one[start] < one[end]:
            found.append(one)
    return found


def calendar(
    windows: Sequence[Values], scale: Scale, zone: tzinfo, start: datetime, end: datetime
) -> list[tuple[str, list[Cell]]]:
    """Labelled lines of cells from `start` to `end`. Empty lines at either end are left out."""
    lines: list[tuple[str, list[Cell]]] = []
    edges: list[datetime] = []
    line = scale.line_start((start + timedelta.resolution).astimezone(zone))
    while _utc(line) < end:
        steps = (line + timedelta(**{f"{scale.unit}s": n}) for n in range(len(scale.columns)))
        following = scale.after(line, 1)
        walls = [wall for wall in steps if wall < following]
        cells = [Cell(f"{wall:{scale.cell_format}}") for wall in walls]
        lines.append((f"{line:{scale.line_format}}", cells))
        edges += map(_utc, walls)
        line = following
    cells = [cell for _, some in lines for cell in some]
    spans = list(pairwise([*edges, _utc(line)]))
    for one in windows:
        begins, ends = one["time_start"], one["time_end"]
        for n in range(max(bisect_right(edges, begins) - 1, 0), bisect_left(edges, ends)):
            shared = min(ends, spans[n][1]) - max(begins, spans[n][0])
            if shared > timedelta(0):  # not in the hour that a clock change leaves out
                cells[n].held.append(one)
                cells[n].rows += (one.get("count_output") or 0) * (shared / (ends - begins))
    _shade(cells)
    used = [n for n, (_, some) in enumerate(lines) if any(cell.held for cell in some)]
    return lines[used[0] : used[-1] + 1] if used else []


def tiles(increments: Iterable[Values]) -> list[Cell]:
    cells = [Cell(piece(one), [one], one.get("count_output") or 0) for one in increments]
    _shade(cells)
    return cells


def _shade(cells: Sequence[Cell]) -> None:
    """Deeper for more rows. The palest is for none, unless the job counts none at all."""
    if counted := sorted(cell.rows for cell in cells if cell.rows > 0):
        most = counted[len(counted) * 9 // 10]  # one huge load must not bleach the rest
        for cell in cells:
            cell.shade = min(SHADES, 1 + int(SHADES * cell.rows / most)) if cell.rows > 0 else 0


def _utc(wall: datetime) -> datetime:
    return wall.astimezone(timezone.utc)
