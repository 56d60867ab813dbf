"""Cutting a range into windows. Instants come in and go out in UTC."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from typing import Any

from etlmanage.model.times.durations import Span

UTC = timezone.utc
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DAY = timedelta(days=1)
_LONGEST_REPEAT = timedelta(hours=3)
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
    """Cut a range into windows that touch each other and end on calendar boundaries of `zone`.

    With `whole`, a last window that would be cut short is left out.
    With `wall_clock`, none ends inside an hour that a clock change repeats.
    """
    if wall_clock:
        end = unrepeated(end, zone)
    while start < end:
        cut = _next_cut(start, size, zone) if size else end
        while size and wall_clock and unrepeated(cut, zone) != cut:
            cut = _next_cut(cut, size, zone)
        if cut > end and whole:
            return
        window_end = min(cut, end)
        yield start, window_end
        start = window_end


def count_time(
    start: datetime,
    end: datetime,
    size: Span | None,
    zone: tzinfo,
    *,
    whole: bool = False,
    wall_clock: bool = False,
) -> int:
    """Count the windows that `cut_time` gives, without cutting each of them."""
    count = 0
    while True:
        windows = cut_time(start, end, size, zone, whole=whole, wall_clock=wall_clock)
        first_window = next(windows, None)
        if first_window is None:
            return count
        _, start = first_window
        count += 1
        if size and not size.months and not size.days:
            skipped = _count_even_windows(start, end, size.length, zone)
            start += skipped * size.length
            count += skipped


def _count_even_windows(start: datetime, end: datetime, length: timedelta, zone: tzinfo) -> int:
    """How many windows from `start` on, a day's at most, are clear of any clock change."""
    stretch = min(_DAY, end - start - _LONGEST_REPEAT)
    count = max(stretch // length, 0)
    while count and _clocks_change(start, start + count * length, zone):
        count //= 2
    return count


def _clocks_change(start: datetime, end: datetime, zone: tzinfo) -> bool:
    """Whether the clocks change by `end`, or soon enough after it to repeat it."""
    offsets = {_offset(moment, zone) for moment in (start, end, end + _LONGEST_REPEAT)}
    return len(offsets) > 1


def cut_offsets(
    start: int, end: int, size: int | None, first_from: Callable[[int], int | None] | None = None
) -> Iterator[tuple[int, int]]:
    """Cut a range of ids into windows that touch each other.

    `first_from` finds the next id that exists. An empty stretch then goes into the window that
    follows it.
    """
    while start < end:
        first = first_from(start) if first_from else start
        if first is None or first >= end:
            return
        if size:
            empty_windows = (first - start) // size
            cut = start + (empty_windows + 1) * size
        else:
            cut = end
        window_end = min(cut, end)
        yield start, window_end
        start = window_end


def uncovered(start: Any, end: Any, spans: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
    """The stretches from `start` to `end` that lie in none of `spans`."""
    for span_start, span_end in sorted(spans):
        gap_end = min(span_start, end)
        if start < gap_end:
            yield start, gap_end
        start = max(start, span_end)
    if start < end:
        yield start, end


def floor_time(moment: datetime, unit: timedelta, zone: tzinfo) -> datetime:
    """The start of the local day, or of the smaller unit, that `moment` lies in."""
    if unit >= _DAY:
        return _midnight(moment.astimezone(zone).date(), zone)
    since_local_epoch = moment + _offset(moment, zone) - _EPOCH
    return moment - since_local_epoch % unit


def unrepeated(moment: datetime, zone: tzinfo) -> datetime:
    """`moment` or, if the clocks show its time twice, the first moment of that doubled stretch."""
    local = moment.astimezone(zone)
    before = local.replace(fold=0).astimezone(UTC)
    after = local.replace(fold=1).astimezone(UTC)
    repeat = after - before
    if not repeat:
        return moment
    # The clock change lies between the two. Find it by halving.
    while after - before > timedelta.resolution:
        middle = before + (after - before) // 2
        if middle.astimezone(zone).fold:
            after = middle
        else:
            before = middle
    return after - repeat


def wall_time(moment: datetime, zone: tzinfo) -> datetime:
    """A naive bound that never runs backwards, for a column written in `zone`."""
    return unrepeated(moment, zone).astimezone(zone).replace(tzinfo=None)


def _next_cut(after: datetime, size: Span, zone: tzinfo) -> datetime:
    """The first calendar boundary of that size that is later than `after`."""
    if not size.months and not size.days:
        return _next_multiple(after, size.length, zone)
    day = after.astimezone(zone).date()
    while True:
        day = _next_first_day(day, size)
        cut = _midnight(day, zone)
        if cut > after:
            return cut


def _next_first_day(day: date, size: Span) -> date:
    """The first day of the next window, for a size of whole months or days."""
    if size.months:
        months_since_year_0 = day.year * 12 + day.month - 1
        next_start = (months_since_year_0 // size.months + 1) * size.months
        year, months_since_january = divmod(next_start, 12)
        return date(year, months_since_january + 1, 1)
    days_since_day_1 = day.toordinal() - 1  # day 1 was a Monday, so weeks begin on Mondays
    next_start = (days_since_day_1 // size.days + 1) * size.days
    return date.fromordinal(next_start + 1)


def _next_multiple(after: datetime, length: timedelta, zone: tzinfo) -> datetime:
    """The next instant at which the local clock shows a multiple of `length`."""

    def next_with_offset(offset: timedelta) -> datetime:
        return after + length - (after + offset - _EPOCH) % length

    old_offset = _offset(after, zone)
    cut = next_with_offset(old_offset)
    new_offset = _offset(cut, zone)
    if new_offset == old_offset:
        return cut
    # The clocks change before that cut, so take the first multiple on the new clock.
    shifted = next_with_offset(new_offset)
    for candidate in (shifted, shifted + length):
        if _offset(candidate, zone) == new_offset:
            return candidate
    return cut


def _offset(moment: datetime, zone: tzinfo) -> timedelta:
    return moment.astimezone(zone).utcoffset() or timedelta(0)


def _midnight(day: date, zone: tzinfo) -> datetime:
    return datetime.combine(day, time(), zone).astimezone(UTC)
