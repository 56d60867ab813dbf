"""Cutting a range into windows. Instants come in and go out in UTC."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from typing import Any

from etlmanage.model.times.durations import Span

UTC = timezone.utc
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DAY = timedelta(days=1)
_REPEAT = timedelta(hours=3)
"""The most that a clock change sets back."""


def cut_time(
    start: datetime,
    end: datetime,
    size: Span | None,
    zone: tzinfo,
    *,
    whole: bool = False,
    wall_clock: bool = False,
) -> Iterator[tuple[datetime, datetime]]:
    """Windows that touch each other and end on calendar boundaries of `zone`.

    With `wall_clock`, none ends inside an hour that a clock change repeats.
    """
    end = unrepeated(end, zone) if wall_clock else end
    while start < end:
        cut = _next_cut(start, size, zone) if size else end
        while size and wall_clock and unrepeated(cut, zone) != cut:
            cut = _next_cut(cut, size, zone)
        if cut > end and whole:
            return
        yield start, (start := min(cut, end))


def count_time(start: datetime, end: datetime, size: Span | None, zone: tzinfo, **how: bool) -> int:
    """How many windows `cut_time` gives. Between clock changes it takes a day's at once."""
    count = 0
    while window := next(cut_time(start, end, size, zone, **how), None):
        start, count = window[1], count + 1
        if size and not size.months and not size.days:
            many = max(min(_DAY, end - start - _REPEAT) // size.length, 0)
            while many and _changes(start, start + many * size.length, zone):
                many //= 2
            start, count = start + many * size.length, count + many
    return count


def _changes(start: datetime, end: datetime, zone: tzinfo) -> bool:
    """Whether the clocks change by `end`, or soon enough after it to repeat it."""
    return len({_offset(moment, zone) for moment in (start, end, end + _REPEAT)}) > 1


def cut_offsets(
    start: int, end: int, size: int | None, first_from: Callable[[int], int | None] | None = None
) -> Iterator[tuple[int, int]]:
    """Windows that touch each other. `first_from` finds the next id that exists.

    An empty stretch goes into the window that follows it.
    """
    while start < end:
        first = first_from(start) if first_from else start
        if first is None or first >= end:
            return
        cut = start + ((first - start) // size + 1) * size if size else end
        yield start, (start := min(cut, end))


def uncovered(start: Any, end: Any, spans: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
    """The stretches from `start` to `end` that lie in none of `spans`."""
    for low, high in [*sorted(spans), (end, end)]:
        if start < min(low, end):
            yield start, min(low, end)
        start = max(start, high)


def floor_time(moment: datetime, unit: timedelta, zone: tzinfo) -> datetime:
    """The start of the local day, or of the smaller unit, that `moment` lies in."""
    if unit >= _DAY:
        return _midnight(moment.astimezone(zone).date(), zone)
    return moment - (moment + _offset(moment, zone) - _EPOCH) % unit


def unrepeated(moment: datetime, zone: tzinfo) -> datetime:
    """`moment` or, if the clocks show its time twice, the first moment of that doubled stretch."""
    local = moment.astimezone(zone)
    before, after = (local.replace(fold=fold).astimezone(UTC) for fold in (0, 1))
    repeat = after - before
    if not repeat:
        return moment
    while after - before > timedelta.resolution:  # the change lies between the two
        middle = before + (after - before) // 2
        before, after = (before, middle) if middle.astimezone(zone).fold else (middle, after)
    return after - repeat


def wall_time(moment: datetime, zone: tzinfo) -> datetime:
    """A naive bound that never runs backwards, for a column written in `zone`."""
    return unrepeated(moment, zone).astimezone(zone).replace(tzinfo=None)


def _next_cut(after: datetime, size: Span, zone: tzinfo) -> datetime:
    if not size.months and not size.days:
        return _next_multiple(after, size.length, zone)
    day = after.astimezone(zone).date()
    while True:
        if size.months:
            month = ((day.year * 12 + day.month - 1) // size.months + 1) * size.months
            day = date(month // 12, month % 12 + 1, 1)
        else:  # day 1 was a Monday, so weeks begin on Mondays
            day = date.fromordinal(((day.toordinal() - 1) // size.days + 1) * size.days + 1)
        if (cut := _midnight(day, zone)) > after:
            return cut


def _next_multiple(after: datetime, length: timedelta, zone: tzinfo) -> datetime:
    """The next instant at which the local clock shows a multiple of `length`."""

    def under(shift: timedelta) -> datetime:
        return after + length - (after + shift - _EPOCH) % length

    earlier = _offset(after, zone)
    cut = under(earlier)
    later = _offset(cut, zone)
    if later == earlier:
        return cut
    shifted = (under(later), under(later) + length)
    return next((one for one in shifted if _offset(one, zone) == later), cut)


def _offset(moment: datetime, zone: tzinfo) -> timedelta:
    return moment.astimezone(zone).utcoffset() or timedelta(0)


def _midnight(day: date, zone: tzinfo) -> datetime:
    return datetime.combine(day, time(), zone).astimezone(UTC)
